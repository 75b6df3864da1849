package replicator

import (
	"context"
	"fmt"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	// A region that catches up waits catchUpAnswerWait for a peer to say what it holds, and catchUpStallWait for each
	// next entry. To go on out of order is then better than to serve nobody.
	catchUpAnswerWait, catchUpStallWait = 2 * responseTimeout, 10 * time.Second
	catchUpPoll                         = 20 * time.Millisecond
)

// catchUp is a wait until the log holds all that the peers within reach hold for it.
type catchUp struct {
	lease any
	began time.Time
	// held is the sum of the log's marks, which last rose at movedAt.
	held    uint64
	movedAt time.Time
	done    bool
}

// AwaitCatchUp comes before the first append of a region that has become a topic's only writer. The former one may
// have given receipts for entries that only a third region got, and their producers' next ones must not overtake them.
// It takes time once for each lease, which is any comparable value, and goes on where an earlier call gave up.
func (t *Topic) AwaitCatchUp(ctx context.Context, lease any) error {
	for {
		var done bool
		t.update(func(pr *protocol, now time.Time) { done = pr.caughtUp(now, lease, t.service.links.Up) })
		if done {
			return nil
		}
		if !tasks.Sleep(ctx, catchUpPoll) {
			return fmt.Errorf("fetching the messages that other regions had from the former home: %w", ctx.Err())
		}
	}
}

func (pr *protocol) caughtUp(now time.Time, lease any, up func(region string) bool) bool {
	if pr.catchUp == nil || pr.catchUp.lease != lease {
		pr.catchUp = &catchUp{lease: lease, began: now, movedAt: now}
		for _, s := range pr.streams {
			if s.isPeer {
				s.requestProbe(now)
			}
		}
	}
	c, marks := pr.catchUp, pr.log.Marks()
	if c.done {
		return true
	}
	var held uint64
	for _, mark := range marks {
		held += mark
	}
	if held > c.held {
		c.held, c.movedAt = held, now
	}
	for _, s := range pr.streams {
		if !s.isPeer || !up(s.region) {
			continue
		}
		if s.answeredAt.Before(c.began) && now.Sub(c.began) < catchUpAnswerWait {
			return false
		}
		for origin, mark := range s.remote.marks {
			owed := origin.Region != pr.self.Region && pr.log.ShouldReplicate(pr.self.Region, origin)
			if owed && mark > marks[origin] && now.Sub(c.movedAt) < catchUpStallWait {
				return false
			}
		}
	}
	c.done = true
	return true
}
