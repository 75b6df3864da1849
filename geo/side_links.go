package geo

import (
	"context"
	"sync"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
)

// LeaseService carries the votes of automatic failover. Its datagrams may overtake each other, and go only where the link has version 2.
const LeaseService = "lease"

const maxSideLinks = 3

// sideLinks are further connections to a region, each to one of its servers, which carry only LeaseService. So a vote
// waits neither behind messages in a socket's buffer, nor for the link to give up on a server that has stalled.
type sideLinks struct {
	open  sync.Once // at the first datagram
	links []*link
}

// leaseSession returns the best way to a node, or nil: straight to it, or else by the server that was heard last.
func (k *link) leaseSession(node string) *session {
	if k.region == k.owner.self.Region {
		return k.session.Load()
	}
	k.side.open.Do(func() {
		for i := range min(len(k.addresses), maxSideLinks) {
			side := newLink(k.owner, k.region, k.addresses[i:i+1], k.dial, func() {})
			side.isSide = true
			k.side.links = append(k.side.links, side)
			k.group.Go(side.runAside)
		}
	})
	var best *session
	for _, side := range k.side.links {
		switch s := side.session.Load(); {
		case s == nil:
		case s.contact().node == node && s.silence() < 2*pingInterval:
			return ofVersion2(s)
		case best == nil || s.silence() < best.silence():
			best = s
		}
	}
	if main := k.session.Load(); best == nil || main != nil && best.silence() > 2*pingInterval && main.silence() < best.silence() {
		best = main
	}
	return ofVersion2(best)
}

func ofVersion2(s *session) *session {
	if s == nil || s.version() < version.V2 {
		return nil
	}
	return s
}

// runAside keeps a side link connected. The link itself reports on the region.
func (k *link) runAside(ctx context.Context) {
	for s := k.connect(ctx); s != nil; s = k.connect(ctx) {
		k.session.Store(s)
		_ = s.run(ctx)
		k.session.Store(nil)
		tasks.Sleep(ctx, firstRetry)
	}
}
