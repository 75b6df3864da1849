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
func (lnk *link) leaseSession(node string) *session {
	if lnk.region == lnk.owner.self.Region {
		return lnk.session.Load()
	}
	lnk.lease.open.Do(func() {
		for i := range min(len(lnk.addresses), maxLeaseLinks) {
			side := newLink(lnk.owner, lnk.region, lnk.addresses[i:i+1], lnk.dial, func() {})
			side.isLeaseLink = true
			lnk.lease.links = append(lnk.lease.links, side)
			lnk.group.Go(side.runLeaseLink)
		}
	})
	var best *session
	for _, side := range lnk.lease.links {
		switch s := side.session.Load(); {
		case s == nil:
		case s.contact().node == node && s.silence() < 2*pingInterval:
			return ifVersion2(s)
		case best == nil || s.silence() < best.silence():
			best = s
		}
	}
	if main := lnk.session.Load(); best == nil || main != nil && best.silence() > 2*pingInterval && main.silence() < best.silence() {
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

// runLeaseLink keeps a lease link connected. It logs nothing, since the main link reports on the region.
func (lnk *link) runLeaseLink(ctx context.Context) {
	for s := lnk.connect(ctx); s != nil; s = lnk.connect(ctx) {
		s.adopt()
		_ = s.run(ctx)
		lnk.session.Store(nil)
		tasks.Sleep(ctx, minRetryDelay)
	}
}
