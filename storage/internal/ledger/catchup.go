package ledger

import (
	"context"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
)

const (
	catchingUpMethod = "bookie.catching-up"
	// A writer closes a ledger within a second or two of a member's restart. One that is left open has no writer.
	closeWaitTimeout = 10 * time.Second
)

// catchUp tells when a bookie that has started has fetched what it missed, as far as that can be done.
type catchUp struct {
	local   *Local
	client  *Client
	started time.Time
}

// CaughtUp is closed once repair has been through all that this bookie may have missed, whatever the outcome.
// It is closed earlier if all other bookies are catching up too, so that a region which starts has a node that is ready.
func (l *Local) CaughtUp() <-chan struct{} { return l.caughtUp.Done() }

func (l *Local) startCatchUp(c *Client) *catchUp {
	u := &catchUp{local: l, client: c, started: time.Now()}
	c.node.Handle(catchingUpMethod, func(_ []byte, reply func(error, ...[]byte)) {
		if l.caughtUp.Err() == nil {
			reply(nil, []byte{1})
		} else {
			reply(nil, []byte{0})
		}
	})
	l.tasks.Go(func(ctx context.Context) {
		for l.caughtUp.Err() == nil && tasks.Sleep(ctx, pollInterval) {
			if u.othersAreBehindToo(ctx) {
				l.markCaughtUp()
			}
		}
	})
	return u
}

// during runs a pass of repair, which is the last that is waited for if no ledger is left to close.
func (u *catchUp) during(ctx context.Context, pass func(context.Context)) {
	last := u.local.caughtUp.Err() == nil && (time.Since(u.started) > closeWaitTimeout || !u.awaitsClosing())
	pass(ctx)
	if last && ctx.Err() == nil {
		u.local.markCaughtUp()
	}
}

// awaitsClosing reports whether a ledger from before the start is still open. Only its close tells what this bookie lacks of it.
func (u *catchUp) awaitsClosing() bool {
	c, self := u.client, u.local.ID.Node()
	c.watcher.mu.Lock()
	started := c.watcher.registrations[self].revision
	c.watcher.mu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, l := range c.known {
		if l.State == Closed || len(l.Members) == 1 || l.State == Open && l.Revision > started {
			continue
		}
		if slices.ContainsFunc(l.Members, func(member bookie.ID) bool { return member.Node() == self }) {
			return true
		}
	}
	return false
}

func (u *catchUp) othersAreBehindToo(ctx context.Context) bool {
	for id := range u.client.watcher.up() {
		if id == u.local.ID {
			continue
		}
		reply, err := await(ctx, func(done func([]byte, error)) { u.client.node.Send(id.Node(), catchingUpMethod, nil, done) })
		if err != nil || !slices.Equal(reply, []byte{1}) {
			return false
		}
	}
	return true
}
