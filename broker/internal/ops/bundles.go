package ops

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
)

// Bundles moves and splits a namespace's bundles, and weighs them by their topics.
type Bundles struct {
	*Options
	reader *Reader
}

// A Measure is what a topic weighs.
type Measure int

const (
	ByCount    Measure = iota // 1
	ByMessages                // its messages a second, in and out
	ByBytes                   // its bytes a second, in and out
)

// Unload has the owners let the bundles of a scope go, to the named node if there is one.
func (o *Bundles) Unload(ctx context.Context, caller adminrpc.Caller, scope Scope, to string) error {
	if to != "" {
		if err := version.Require(o.Node.RegionVersion(), version.V2, "unloading to a destination"); err != nil {
			return errcode.Invalid.Wrap(err)
		}
	}
	return o.release(ctx, caller, scope, func(ctx context.Context, bundle cluster.Bundle) error { return o.Ownership.Unload(ctx, bundle, to) })
}

// Split cuts the bundle of a scope at some rising hashes. Its owner keeps the parts, or they are placed afresh.
func (o *Bundles) Split(ctx context.Context, caller adminrpc.Caller, scope Scope, at []uint32, keep bool) error {
	if !slices.Equal(at, []uint32{scope.Bundle.Middle()}) {
		if err := version.Require(o.Node.RegionVersion(), version.V2, "splitting a bundle elsewhere than in the middle"); err != nil {
			return errcode.Invalid.Wrap(err)
		}
	}
	return o.release(ctx, caller, scope, func(ctx context.Context, bundle cluster.Bundle) error {
		return o.Ownership.Split(ctx, bundle, at, keep)
	})
}

// release asks each bundle's owner to let it go, and asks again if that owner dies or is
// passing it on. A bundle that is no longer there has been split, which lets it go too.
func (o *Bundles) release(ctx context.Context, caller adminrpc.Caller, scope Scope, ask func(context.Context, cluster.Bundle) error) error {
	bundles, err := o.Ownership.Bundles(ctx, scope.Namespace.String())
	if err != nil {
		return err
	}
	if scope.Bundle != nil {
		bundles = []cluster.Bundle{*scope.Bundle}
	}
	err = tasks.All(bundles, func(bundle cluster.Bundle) error {
		return adminrpc.Retry(ctx, caller, func() error {
			err := ask(ctx, bundle)
			if err != nil {
				if now, readErr := o.Ownership.Bundles(ctx, bundle.Namespace); readErr == nil && !slices.Contains(now, bundle) {
					return nil
				}
			}
			return err
		})
	})
	// Reading the bundles brings a broker's view of their owners up to date.
	read := strings.Replace(BundlesRoute, "{tenant}/{namespace}", scope.Namespace.Path(), 1)
	adminrpc.AwaitVisible(ctx, o.RPC, caller, read, func(any) bool { return true })
	return err
}

// Topics returns the topics and partitions in a scope.
func (o *Bundles) Topics(ctx context.Context, scope Scope) ([]names.Topic, error) {
	topics, err := o.Directory.List(ctx, scope.Namespace)
	return slices.DeleteFunc(topics, func(name names.Topic) bool { return scope.Bundle != nil && !scope.Bundle.Contains(name.String()) }), err
}

type weighedTopic struct {
	hash   uint32
	weight float64
}

// weigh returns the topics of a scope that weigh anything.
func (o *Bundles) weigh(ctx context.Context, caller adminrpc.Caller, scope Scope, by Measure) ([]weighedTopic, error) {
	topics, err := o.Topics(ctx, scope)
	if err != nil {
		return nil, err
	}
	all, err := tasks.Map(topics, func(name names.Topic) (weighedTopic, error) {
		t := weighedTopic{cluster.Hash(name.String()), 1}
		if by == ByCount {
			return t, nil
		}
		stats, err := o.reader.Stats(ctx, caller, name)
		t.weight = stats.MsgRateIn + stats.MsgRateOut
		if by == ByBytes {
			t.weight = stats.MsgThroughputIn + stats.MsgThroughputOut
		}
		return t, errcode.Ignore(errcode.NotFound, err)
	})
	return slices.DeleteFunc(all, func(t weighedTopic) bool { return t.weight == 0 }), err
}

// Heaviest returns the bundle whose topics weigh most. Of bundles with no traffic, that is the one with most topics.
func (o *Bundles) Heaviest(ctx context.Context, caller adminrpc.Caller, namespace names.Namespace, by Measure) (Scope, error) {
	bundles, err := o.Ownership.Bundles(ctx, namespace.String())
	if err != nil {
		return Scope{}, err
	}
	topics, err := o.weigh(ctx, caller, Scope{Namespace: namespace}, by)
	switch {
	case err != nil:
		return Scope{}, err
	case len(topics) == 0 && by != ByCount:
		return o.Heaviest(ctx, caller, namespace, ByCount)
	case len(topics) == 0:
		return Scope{}, errcode.NotFound.Errorf("namespace %s has no topic by which to choose a bundle", namespace)
	}
	weights := map[cluster.Bundle]float64{}
	for _, bundle := range bundles {
		for _, t := range topics {
			if bundle.Holds(t.hash) {
				weights[bundle] += t.weight
			}
		}
	}
	return Scope{namespace, new(slices.MaxFunc(bundles, func(a, b cluster.Bundle) int { return cmp.Compare(weights[a], weights[b]) }))}, nil
}

// Median returns the hash that divides a bundle's weight most evenly, or nothing if that is all in one place.
func (o *Bundles) Median(ctx context.Context, caller adminrpc.Caller, scope Scope, by Measure) ([]uint32, error) {
	topics, err := o.weigh(ctx, caller, scope, by)
	return median(topics), err
}

func median(topics []weighedTopic) (at []uint32) {
	slices.SortFunc(topics, func(a, b weighedTopic) int { return cmp.Compare(a.hash, b.hash) })
	var total, below float64
	for _, t := range topics {
		total += t.weight
	}
	best := total // the weight of the heavier part
	for i := 1; i < len(topics); i++ {
		low, high := topics[i-1].hash, topics[i].hash
		below += topics[i-1].weight
		if heavier := max(below, total-below); low < high && heavier < best {
			best, at = heavier, []uint32{high - (high-low)/2}
		}
	}
	return at
}
