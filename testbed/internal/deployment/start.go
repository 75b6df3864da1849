package deployment

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

// metadataMembers is how many nodes of a region keep its metadata: the first three, or the only one.
const metadataMembers = 3

// start starts those of the nodes that are down, all at once, and waits until they serve. For those
// that cannot until other nodes are back, it waits only until they run, and says so in the remark.
func (d *Deployment) start(ctx context.Context, nodes []*node) (remark string, err error) {
	// Every port is checked first: a child that is being forked would hold on to the probe.
	for _, n := range nodes {
		if n.alive() && n.run.Paused() {
			return "", fmt.Errorf("%s is paused; resume it instead", n.name)
		} else if !n.alive() {
			if err := n.ports.free(); err != nil {
				return "", fmt.Errorf("cannot start %s: %w", n.name, err)
			}
		}
	}
	for _, n := range nodes {
		if n.alive() {
			continue
		}
		if err := n.spawn(d.options.Env); err != nil {
			return "", fmt.Errorf("cannot start %s: %w", n.name, err)
		}
		r := n.run
		d.watchers.Go(func() { d.watch(n, r) })
	}

	var remarks []string
	lacking := map[*node]string{}
	for _, n := range nodes {
		lacking[n] = d.lacks(n)
		if lacking[n] != "" {
			remarks = append(remarks, fmt.Sprintf("%s runs, but cannot serve until %s", n.name, lacking[n]))
		}
	}
	err = each(nodes, func(n *node) error {
		ctx, cancel := context.WithTimeoutCause(ctx, startTimeout,
			fmt.Errorf("%s did not serve within %v; see %s", n.name, startTimeout, n.logPath()))
		defer cancel()
		reached := n.healthy
		if lacking[n] != "" {
			reached = n.listening
		}
		err := n.await(ctx, n.run, reached)
		n.run.meantToLive.Store(err == nil)
		return err
	})
	return strings.Join(remarks, "\n"), err
}

// lacks says what a running node must wait for, if anything.
func (d *Deployment) lacks(n *node) string {
	members := d.listed(d.nodesOf(n.region))
	members = members[:min(len(members), metadataMembers)]
	var all []string
	var reachable, withData int
	for _, m := range members {
		all = append(all, m.name)
		if m.alive() && !m.run.Paused() && d.network.joins(n, m) {
			reachable++
			if !m.blank.Load() {
				withData++
			}
		}
	}
	blank := len(slices.DeleteFunc(slices.Clone(members), func(m *node) bool { return !m.blank.Load() }))
	switch list := strings.Join(all, ", "); {
	case 2*withData > len(members), blank == len(members) && reachable == blank:
		return ""
	case blank == len(members):
		return "all of " + list + " are up to found the region anew"
	case 2*blank > len(members):
		return "the whole region is wiped: most of " + list + " have lost their metadata"
	default:
		return "it reaches a majority of " + list + " that have their data"
	}
}

func (d *Deployment) watch(n *node, r *run) {
	// A node that start did not wait for stops being blank with nobody else looking.
	_ = n.await(context.Background(), r, func(ctx context.Context) bool { return !n.blank.Load() || n.healthy(ctx) })
	<-r.Ended()
	if r.meantToLive.Load() {
		fmt.Fprintf(d.options.Warnings, "geminga: %s has ended: %s\n", n.name, n.causeOfEnd(r))
	}
}
