package home

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
)

// A region that was rebuilt, or put back from a copy, may have a namespace from its configuration or from the copy, and
// lack its policy. It would serve it beside the home until the catalog came. So a broker that starts asks the other regions.

const (
	policiesSubject = "auto-failover-namespaces"

	// startupAskTimeout bounds the wait for other regions, since one that is cut off must serve its other namespaces.
	startupAskTimeout = 3 * time.Second
	// policyWaitTimeout bounds the wait for a policy that they have named, which may be removed meanwhile.
	policyWaitTimeout = 30 * time.Second
	pollPause         = 10 * time.Millisecond
)

// startupCheck is what other regions have told a broker that has just started.
type startupCheck struct {
	Options
	started  time.Time
	asked    chan struct{} // closed once enough have answered, or the time is up
	expected sync.Map      // the namespaces that have the policy there, and have yet to get it here
}

func (c *startupCheck) answer(context.Context, struct{}) (all []string, err error) {
	for name := range c.Catalog.Terms.All() {
		all = append(all, name.String())
	}
	return all, nil
}

// ask returns once this region and those that have answered are a majority.
func (c *startupCheck) ask(ctx context.Context) {
	defer close(c.asked)
	others := slices.DeleteFunc(c.Catalog.Regions.Voters(), func(region string) bool { return region == c.Node.Region() })
	if len(others) < 2 || c.Node.RegionVersion() < version.V2 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, startupAskTimeout)
	var asking sync.WaitGroup
	defer asking.Wait()
	defer cancel()
	answered := make(chan struct{}, len(others))
	for _, region := range others {
		asking.Go(func() {
			c.askRegion(ctx, region)
			answered <- struct{}{}
		})
	}
	for range (len(others) + 1) / 2 {
		<-answered
	}
}

func (c *startupCheck) askRegion(ctx context.Context, region string) {
	for c.Links.Version(region) != version.V1 {
		expected, err := geo.Call[[]string](ctx, c.Links, geo.Address{Region: region}, policiesSubject, struct{}{})
		for _, name := range expected {
			c.expected.Store(name, true)
		}
		for name := range c.Catalog.Terms.All() {
			c.expected.Delete(name.String())
		}
		if err == nil || !tasks.Sleep(ctx, pollPause) {
			return
		}
	}
}

// AwaitPolicy returns once this region's catalog can be believed about whether a namespace has the policy. It takes
// time only just after a start.
func (k *Keeper) AwaitPolicy(ctx context.Context, name names.Namespace) {
	lacksPolicy := func() bool {
		return time.Since(k.startup.started) < policyWaitTimeout && k.Catalog.Failovers.Get(name).Term.Home == ""
	}
	if !lacksPolicy() || len(k.Catalog.Namespaces.OtherServingRegions(name)) == 0 {
		return
	}
	tasks.Await(ctx, k.startup.asked)
	for {
		if _, expected := k.startup.expected.Load(name.String()); !expected || !lacksPolicy() || !tasks.Sleep(ctx, pollPause) {
			return
		}
	}
}
