package ledger

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

const (
	shortfallMethod = "bookie.shortfall"
	// The slowest member of a sound ledger is behind for a moment, which is no shortfall.
	catchUpTime   = 500 * time.Millisecond
	followTimeout = 2 * time.Second
)

// Shortfall counts the ledgers that have fewer copies than they should.
type Shortfall struct {
	// Degraded ledgers have a member which is down, emptied or removed.
	Degraded int
	// TooFewMembers counts those that were made with fewer copies than are wanted now.
	TooFewMembers int
	// Incomplete has, by node, how many ledgers it is a member of and lacks entries of.
	Incomplete map[string]int
	// Silent are the nodes that count as up, and did not answer.
	Silent []string
}

// Shortfall makes one call to each bookie, however many ledgers there are. It reads no entries.
func (c *Client) Shortfall(ctx context.Context) Shortfall {
	up := c.watcher.up()
	s := Shortfall{Degraded: c.degraded(up), TooFewMembers: c.withTooFewMembers(), Incomplete: map[string]int{}}
	request := [][]byte{auditFormat.Marshal(shortfallQuery{Revision: c.newestRevision()})}
	var mu sync.Mutex
	tasks.Each(slices.Collect(maps.Keys(up)), len(up), func(id bookie.ID) {
		var answer auditResponse
		reply, err := await(ctx, func(done func([]byte, error)) { c.node.Send(id.Node(), shortfallMethod, request, done) })
		if err == nil {
			err = auditFormat.Unmarshal(reply, &answer)
		}
		mu.Lock()
		defer mu.Unlock()
		if err != nil {
			s.Silent = append(s.Silent, id.Node())
		} else if len(answer.Ledgers) > 0 {
			s.Incomplete[id.Node()] = len(answer.Ledgers)
		}
	})
	slices.Sort(s.Silent)
	return s
}

// shortfallQuery has a bookie answer only once it knows the records as well as the asker does.
// Otherwise one that has just been made a member would say that it lacks nothing.
type shortfallQuery struct{ Revision int64 }

func (c *Client) newestRevision() (revision int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, l := range c.known {
		revision = max(revision, l.Revision)
	}
	return revision
}

func (c *Client) awaitRevision(ctx context.Context, revision int64) error {
	ctx, cancel := context.WithTimeout(ctx, followTimeout)
	defer cancel()
	for {
		c.mu.Lock()
		followed := c.followed
		c.mu.Unlock()
		if followed >= revision {
			return nil
		}
		if !tasks.Sleep(ctx, followTimeout/100) {
			return errors.New("its view of the ledgers is behind")
		}
	}
}

// up returns the bookies that are registered and not down.
func (bw *BookieWatcher) up() map[bookie.ID]bool {
	up := map[bookie.ID]bool{}
	for _, b := range bw.snapshot().bookies {
		if !b.down {
			up[b.ID] = true
		}
	}
	return up
}

func (c *Client) degraded(up map[bookie.ID]bool) (count int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, l := range c.known {
		if slices.ContainsFunc(l.Members, func(member bookie.ID) bool { return !up[member] }) {
			count++
		}
	}
	return count
}

func (l *Local) serveShortfall(c *Client) {
	c.node.Handle(shortfallMethod, func(request []byte, reply func(error, ...[]byte)) {
		var q shortfallQuery
		if len(request) > 0 {
			if err := auditFormat.Unmarshal(request, &q); err != nil {
				reply(err)
				return
			}
		}
		if !l.tasks.Go(func(ctx context.Context) {
			if err := c.awaitRevision(ctx, q.Revision); err != nil {
				reply(err)
				return
			}
			reply(nil, auditFormat.Marshal(auditResponse{Ledgers: l.incomplete(ctx, c)}))
		}) {
			reply(volume.ErrClosed)
		}
	})
}

// incomplete returns the ledgers that this bookie has yet to fill.
func (l *Local) incomplete(ctx context.Context, c *Client) []int64 {
	c.mu.Lock()
	ledgers := slices.Collect(maps.Values(c.known))
	c.mu.Unlock()
	due := map[int64]int64{}
	for _, record := range ledgers {
		if !slices.Contains(record.Members, l.ID) {
			continue
		}
		if final, short := l.lacks(record); short {
			due[record.ID] = final
		}
	}
	if len(due) > 0 && tasks.Sleep(ctx, catchUpTime) {
		maps.DeleteFunc(due, func(id, final int64) bool {
			c.mu.Lock()
			_, known := c.known[id]
			c.mu.Unlock()
			return !known || len(lacking(l.disk.Holding(id).Ranges, final)) == 0
		})
	}
	return slices.Collect(maps.Keys(due))
}

// lacks returns how many of a ledger's entries are final, and whether this bookie lacks any of those.
func (l *Local) lacks(record Ledger) (final int64, short bool) {
	holding := l.disk.Holding(record.ID)
	// Of an open ledger, only what its writer has confirmed is final.
	final = holding.Confirmed.Entries
	if record.State == Closed {
		final = record.Entries
	}
	return final, len(lacking(holding.Ranges, final)) > 0
}
