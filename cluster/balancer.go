package cluster

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/cluster/internal/balance"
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
	host    Host
	nodes   []nodeInfo
	brokers []balance.Broker
}

// newPlacement counts bundles from the records, which are fresher than gossip.
func (o *Ownership) newPlacement() placement {
	p := placement{host: o.host}
	owned := map[string]int{}
	o.mu.Lock()
	for c := range o.allRecords {
		owned[c.Node]++
	}
	o.mu.Unlock()
	p.nodes = slices.DeleteFunc(o.node.liveNodes(), func(c nodeInfo) bool { return c.Phase != phaseServing })
	for _, c := range p.nodes {
		p.brokers = append(p.brokers, balance.Broker{
			Name: c.Name, Weight: balance.Weigh(owned[c.Name], c.Load.Topics, c.Load.Rate), Overloaded: c.Load.Overloaded,
		})
	}
	return p
}

// awaitStartingBrokers gives brokers that are about to serve a moment to say so. When a
// region starts, its first namespaces would otherwise land on whichever was quickest.
func (o *Ownership) awaitStartingBrokers(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
	defer cancel()
	for ctx.Err() == nil {
		membersChanged := o.node.membersChanged()
		if !slices.ContainsFunc(o.node.liveNodes(), func(c nodeInfo) bool { return c.Broker && c.Phase == "" }) {
			return
		}
		select {
		case <-membersChanged:
		case <-ctx.Done():
		}
	}
}

// without leaves a broker out.
func (p placement) without(name string) placement {
	if i := slices.IndexFunc(p.nodes, func(c nodeInfo) bool { return c.Name == name }); i >= 0 {
		p.nodes = slices.Delete(p.nodes, i, i+1)
		p.brokers = slices.Delete(p.brokers, i, i+1)
	}
	return p
}

// place picks the owner of one more bundle of a namespace.
func (p placement) place(namespace string) (nodeInfo, error) {
	i := balance.Place(p.brokers, p.bundle(namespace, Activity{}))
	if i < 0 {
		return nodeInfo{}, fmt.Errorf("no broker that may serve namespace %s is up", namespace)
	}
	return p.nodes[i], nil
}

func (p placement) bundle(namespace string, a Activity) balance.Bundle {
	return balance.Bundle{
		Weight:   balance.Weigh(1, a.Topics, a.Rate),
		Eligible: func(broker string) bool { return p.host.Eligible(namespace, broker) },
	}
}

// balancer is the state of Ownership.balance between rounds.
type balancer struct {
	meter            loadMeter
	unbalancedRounds int // rounds in a row in which there was something to shed
}

// balance gossips this broker's load, and sheds bundles if it has too much.
func (o *Ownership) balance(context.Context) {
	now, activity := time.Now(), o.host.Activity()
	var total Activity
	for _, a := range activity {
		total.Topics, total.Rate = total.Topics+a.Topics, total.Rate+a.Rate
	}
	load := o.balancer.meter.read(now, total)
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
			if newOwner, err := p.place(namespace); err == nil {
				o.transfer(lease, bundleRecord{Node: newOwner.Name, Incarnation: newOwner.Incarnation})
			}
		case !c.Shed || now.Sub(c.seenAt) > shedCooldown:
			movable, bundles = append(movable, lease), append(bundles, p.bundle(namespace, a))
		}
	}
	moves := balance.Shed(p.brokers, o.node.self.Name, bundles)
	o.balancer.unbalancedRounds++
	if len(moves) > 0 && o.balancer.unbalancedRounds < shedAfter {
		return
	}
	o.balancer.unbalancedRounds = 0
	for _, move := range moves {
		lease := movable[move.Bundle]
		newOwner := p.nodes[slices.IndexFunc(p.nodes, func(c nodeInfo) bool { return c.Name == move.To })]
		o.node.logger.Info("shedding a bundle", "namespace", lease.Bundle.Namespace, "bundle", lease.Bundle.String(), "to", newOwner.Name)
		o.transfer(lease, bundleRecord{Node: newOwner.Name, Incarnation: newOwner.Incarnation, Shed: true})
	}
}
