package geo

import (
	"context"
	"sync"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
)

// LeaseService carries the votes of automatic failover. Its datagrams may overtake each other, and go only where the link has version 2.
const LeaseService = "lease"

const maxLeaseLinks = 3

// leaseLinks are further connections to a region, each to one of its servers, which carry only LeaseService. So a vote
// waits neither behind messages in a socket's buffer, nor for the link to give up on a server that has stalled.
type leaseLinks struct {
	open  sync.Once // at the first datagram
	links []*link
}

// leaseSession returns the best way to a node, or nil: straight to it, or else by the server that was heard last.
func (k *link) leaseSession(node string) *session {
	if k.region == k.owner.self.Region {
		return k.session.Load()
	}
	k.lease.open.Do(func() {
		for i := range min(len(k.addresses), maxLeaseLinks) {
			side := newLink(k.owner, k.region, k.addresses[i:i+1], k.dial, func() {})
			side.isLeaseLink = true
			k.lease.links = append(k.lease.links, side)
			k.group.Go(side.runLeaseLink)
		}
	})
	var best *session
	for _, side := range k.lease.links {
		switch s := side.session.Load(); {
		case s == nil:
		case s.contact().node == node && s.silence() < 2*pingInterval:
			return ifVersion2(s)
		case best == nil || s.silence() < best.silence():
			best = s
		}
	}
	if main := k.session.Load(); best == nil || main != nil && best.silence() > 2*pingInterval && main.silence() < best.silence() {
		best = main
	}
	return ifVersion2(best)
}

func ifVersion2(s *session) *session {
	if s == nil || s.version() < version.V2 {
		return nil
	}
	return s
}

// runLeaseLink keeps a side link connected. The link itself reports on the region.
func (k *link) runLeaseLink(ctx context.Context) {
	for s := k.connect(ctx); s != nil; s = k.connect(ctx) {
		k.session.Store(s)
		_ = s.run(ctx)
		k.session.Store(nil)
		tasks.Sleep(ctx, minRetryDelay)
	}
}
