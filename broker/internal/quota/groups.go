package quota

import (
	"context"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/throttle"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/policy"
)

const groupDemandMethod = "resource-group-demand"

// Groups hold the topics of this broker to their part of each resource group's rates.
type Groups struct {
	node   *cluster.Node
	limits func(group string) (policy.ResourceGroup, bool)
	demand *exchange[groupDemand]

	mu sync.Mutex
	// open has each group that a topic here has been in. None is dropped, since a topic may still hold its throttles.
	open     map[string]*group
	balanced time.Time
}

type group struct{ publish, dispatch throttle.Throttle }

type groupDemand struct{ Publish, Dispatch throttle.Demand }

// NewGroups starts answering the other brokers. limits reads a group in the catalog.
func NewGroups(node *cluster.Node, limits func(group string) (policy.ResourceGroup, bool)) *Groups {
	return &Groups{node: node, limits: limits, demand: newExchange[groupDemand](node, groupDemandMethod), open: map[string]*group{}, balanced: time.Now()}
}

// Throttles returns those that the topics of a group share on this broker, or nil if no group is named.
func (all *Groups) Throttles(name string) (publish, dispatch *throttle.Throttle) {
	if name == "" {
		return nil, nil
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	g := all.open[name]
	if g == nil {
		g = new(group)
		all.open[name] = g
		// Until the brokers have heard from each other, each takes an equal part.
		busy := throttle.Demand{Messages: throttle.Unbounded, Bytes: throttle.Unbounded}
		all.setShare(name, groupDemand{busy, busy}, make([]report[groupDemand], len(all.node.OtherBrokers())))
	}
	return &g.publish, &g.dispatch
}

// Rebalance is one round: it sets each group's demand against what the other brokers last said, and asks them again.
func (all *Groups) Rebalance(context.Context) {
	all.mu.Lock()
	defer all.mu.Unlock()
	elapsed, own := time.Since(all.balanced), map[string]groupDemand{}
	all.balanced = time.Now()
	for name, g := range all.open {
		if _, exists := all.limits(name); exists {
			own[name] = groupDemand{g.publish.Demand(elapsed), g.dispatch.Demand(elapsed)}
		}
	}
	others := all.demand.round(own)
	for name := range all.open {
		all.setShare(name, own[name], others)
	}
}

// setShare gives a group's throttles this broker's part. One that does not exist has no limit. all.mu is held.
func (all *Groups) setShare(name string, own groupDemand, others []report[groupDemand]) {
	limits, _ := all.limits(name)
	part := func(messages int32, bytes int64, of func(groupDemand) throttle.Demand) throttle.Limit {
		return throttle.Limit{
			Messages: share(int64(messages), name, own, others, func(d groupDemand) int64 { return of(d).Messages }),
			Bytes:    share(bytes, name, own, others, func(d groupDemand) int64 { return of(d).Bytes }),
		}
	}
	g := all.open[name]
	g.publish.Set(part(limits.PublishMessages, limits.PublishBytes, func(d groupDemand) throttle.Demand { return d.Publish }))
	g.dispatch.Set(part(limits.DispatchMessages, limits.DispatchBytes, func(d groupDemand) throttle.Demand { return d.Dispatch }))
}
