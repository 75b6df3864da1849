package replicator

import (
	"context"
	"fmt"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage"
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
	// marks are the log's, which last rose at movedAt.
	marks   storage.Marks
	movedAt time.Time
	done    bool
}

// AwaitCatchUp comes before the first append of a region that has become a topic's only writer. The former one may
// have given receipts for entries that only a third region got, and their producers' next ones must not overtake them.
// It takes time once for each lease, which is any comparable value, and goes on where an earlier call gave up.
func (t *Topic) AwaitCatchUp(ctx context.Context, lease any) error {
	for {
		var done bool
		var skipped []string
		t.update(func(pr *protocol, now time.Time) { done, skipped = pr.caughtUp(now, lease, t.service.links.Up) })
		if len(skipped) > 0 {
			t.service.logger.Warn("the new home takes messages without what some regions may hold, which will be stored after them",
				"topic", t.name, "peers", skipped)
		}
		if done {
			return nil
		}
		if !tasks.Sleep(ctx, catchUpPoll) {
			return fmt.Errorf("fetching the messages that other regions had from the former home: %w", ctx.Err())
		}
	}
}

// caughtUp reports whether the wait is over. As it ends, it also returns the peers within reach that were given up on.
func (pr *protocol) caughtUp(now time.Time, lease any, up func(region string) bool) (done bool, skipped []string) {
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
		return true, nil
	}
	if !marks.Equal(c.marks) {
		c.marks, c.movedAt = marks, now
	}
	for _, s := range pr.streams {
		if !s.isPeer || !up(s.region) {
			continue
		}
		silent, ahead := s.answeredAt.Before(c.began), false
		for origin, mark := range s.remote.marks.All() {
			ahead = ahead || mark > marks.Of(origin) && origin.Region != pr.self.Region && pr.log.ShouldReplicate(pr.self.Region, origin)
		}
		if silent && now.Sub(c.began) < catchUpAnswerWait || ahead && now.Sub(c.movedAt) < catchUpStallWait {
			return false, nil
		}
		if silent || ahead {
			skipped = append(skipped, s.region)
		}
	}
	c.done = true
	return true, skipped
}
