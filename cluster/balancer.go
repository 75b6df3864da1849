package cluster

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/cluster/internal/balance"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	balanceInterval = time.Second
	// A broker sheds after it has had reason to for shedAfter rounds in a row, and what it sheds stays put for
	// shedCooldown. A move interrupts clients; a burst is no reason for one.
	shedAfter    = 5
	shedCooldown = 5 * time.Minute
)

// placement picks owners for bundles, from a snapshot of the serving brokers and their load.
type placement struct {
	host         Host
	brokers      []balance.Broker
	incarnations map[string]int64 // by broker
}

// newPlacement counts bundles from the records, which are fresher than gossip.
func (o *Ownership) newPlacement() placement {
	p := placement{host: o.host, incarnations: map[string]int64{}}
	owned := map[string]int{}
	o.mu.Lock()
	for c := range o.allRecords {
		owned[c.Node]++
	}
	o.mu.Unlock()
	for _, c := range o.node.liveNodes() {
		if c.Phase == phaseServing {
			weight := balance.Weigh(owned[c.Name], c.Load.Topics, c.Load.Rate)
			p.brokers = append(p.brokers, balance.Broker{Name: c.Name, Weight: weight, Overloaded: c.Load.Overloaded})
			p.incarnations[c.Name] = c.Incarnation
		}
	}
	return p
}

// awaitStartingBrokers gives brokers that are about to serve a moment to say so. When a
// region starts, its first namespaces would otherwise land on whichever was quickest.
func (o *Ownership) awaitStartingBrokers(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
	defer cancel()
	for {
		changed := o.node.membersChanged.Next()
		starting := slices.ContainsFunc(o.node.liveNodes(), func(c nodeInfo) bool { return c.Broker && c.Phase == "" })
		if !starting || !tasks.Await(ctx, changed) {
			return
		}
	}
}

func (p placement) without(broker string) placement {
	p.brokers = slices.DeleteFunc(p.brokers, func(b balance.Broker) bool { return b.Name == broker })
	return p
}

// place picks the owner of one more bundle.
func (p placement) place(bundle Bundle) (bundleRecord, error) {
	i := balance.Place(p.brokers, p.bundle(bundle.Namespace, Activity{}))
	if i < 0 {
		return bundleRecord{}, fmt.Errorf("no broker that may serve namespace %s is up", bundle.Namespace)
	}
	owner := p.brokers[i].Name
	return bundleRecord{bundle: bundle, Node: owner, Incarnation: p.incarnations[owner]}, nil
}

func (p placement) bundle(namespace string, a Activity) balance.Bundle {
	return balance.Bundle{
		Weight:   balance.Weigh(1, a.Topics, a.Rate),
		Eligible: func(broker string) bool { return p.host.Eligible(namespace, broker) },
	}
}

// balance gossips this broker's load, and sheds bundles if it has too much.
func (o *Ownership) balance(context.Context) {
	now, activity := time.Now(), o.host.Activity()
	var total Activity
	for _, a := range activity {
		total.Topics, total.Rate = total.Topics+a.Topics, total.Rate+a.Rate
	}
	load := o.meter.read(now, total)
	o.node.announce(func(c *nodeInfo) { c.Load = load })

	p := o.newPlacement()
	o.mu.Lock()
	defer o.mu.Unlock()
	var movable []*BundleLease
	var bundles []balance.Bundle
	for _, lease := range o.leases {
		c, a := o.records[lease.Bundle.Namespace][lease.Bundle.Low], activity[lease]
		switch namespace := lease.Bundle.Namespace; {
		case lease.Ended():
		case !o.host.Eligible(namespace, o.node.self.Name):
			// With nowhere else to go, it is served here meanwhile.
			if next, err := p.place(lease.Bundle); err == nil {
				o.transfer(lease, next)
			}
		case !c.Shed || now.Sub(c.seenAt) > shedCooldown:
			movable, bundles = append(movable, lease), append(bundles, p.bundle(namespace, a))
		}
	}
	moves := balance.Shed(p.brokers, o.node.self.Name, bundles)
	o.unbalancedRounds++
	if len(moves) > 0 && o.unbalancedRounds < shedAfter {
		return
	}
	o.unbalancedRounds = 0
	for _, move := range moves {
		lease := movable[move.Bundle]
		o.node.logger.Info("shedding a bundle", "namespace", lease.Bundle.Namespace, "bundle", lease.Bundle.String(), "to", move.To)
		o.transfer(lease, bundleRecord{bundle: lease.Bundle, Node: move.To, Incarnation: p.incarnations[move.To], Shed: true})
	}
}
