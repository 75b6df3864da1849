package topic

import (
	"context"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/storage"
)

// How an admin moves a subscription. To skip is to ack, so on a replicated subscription
// it reaches other regions. To expire is what a time to live does, and stays here.

// Target is a message that an admin names, and perhaps one inside its batch.
type Target struct {
	Position   storage.Position
	BatchIndex int32 // or -1
	// Excluded leaves the message itself out: it is not expired, or not delivered again.
	Excluded bool
}

// moveCursor runs work while nothing else moves or deletes the subscription, and waits until the result is durable.
func (t *Topic) moveCursor(ctx context.Context, name string, work func(*subscription) error) error {
	if err := t.requirePersistent("skipped through or rewound"); err != nil {
		return err
	}
	if err := t.lockSubscriptions(ctx); err != nil {
		return err
	}
	sub, err := t.subscriptionNamed(name)
	if err == nil {
		err = work(sub)
	}
	t.unlockSubscriptions()
	if err != nil {
		return err
	}
	saved := make(chan error, 1)
	sub.cursor.Sync(func(err error) { saved <- err })
	select {
	case err = <-saved:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		return refuse(Unavailable, "saving subscription %q of %s: %v", name, t.name, err)
	}
	return nil
}

// indexAfter returns the index of the first entry that is beyond a position.
func (t *Topic) indexAfter(ctx context.Context, p storage.Position) (int64, error) {
	start, err := t.startIn(ctx, t.log.WithTrimmedSurvivors(), StartPosition{Position: p})
	if start.Exact {
		start.Index++
	}
	return start.Index, err
}

// Skip acks a subscription's entries up to and including one.
func (t *Topic) Skip(ctx context.Context, name string, through storage.Position) error {
	return t.moveCursor(ctx, name, func(sub *subscription) error {
		end, err := t.indexAfter(ctx, through)
		if err == nil {
			sub.cursor.AckThrough(end - 1)
			sub.Reconcile()
		}
		return err
	})
}

// ExpireOlder drops a subscription's backlog up to its first entry that is not older than a time, in Unix milliseconds.
func (t *Topic) ExpireOlder(ctx context.Context, name string, cutoff int64) error {
	return t.moveCursor(ctx, name, func(sub *subscription) error {
		return t.findOlder(ctx, new(timedIndex), sub.cursor.Floor(), cutoff, func(below int64) error {
			sub.Drop(below, dispatch.Expired)
			return nil
		})
	})
}

// ExpireThrough drops a subscription's backlog up to a message. A batch goes only as a whole.
func (t *Topic) ExpireThrough(ctx context.Context, name string, last Target) error {
	return t.moveCursor(ctx, name, func(sub *subscription) error {
		last.Excluded = !last.Excluded // what stays starts after the message, unless that is to stay
		below, _, err := t.startAt(ctx, t.log.WithTrimmedSurvivors(), last)
		if err == nil {
			sub.Drop(below.Index, dispatch.Expired)
		}
		return err
	})
}

// startAt returns the first entry from a target on, and which of its messages count if not all do.
func (t *Topic) startAt(ctx context.Context, log readable, to Target) (start messageid.Start, remaining []uint64, err error) {
	if to.Excluded && to.BatchIndex < 0 {
		to.Position = messageid.Excluding(to.Position)
	}
	if start, err = t.startIn(ctx, log, StartPosition{Position: to.Position}); !start.Exact {
		return start, nil, err
	}
	entry, err := t.entryIn(ctx, log, start.Index)
	if entry == nil {
		return start, nil, err
	}
	first := int64(max(to.BatchIndex, 0))
	if to.Excluded {
		first++
	}
	switch count := int64(entry.Count); {
	case first == 0:
	case first >= count || to.BatchIndex < 0:
		start.Index++
	default:
		remaining = make([]uint64, (count+63)/64)
		for i := first; i < count; i++ {
			remaining[i/64] |= 1 << (i % 64)
		}
	}
	return start, remaining, nil
}

// ResetTo makes a message the next that a subscription delivers. Its consumers are closed, and come back.
func (t *Topic) ResetTo(ctx context.Context, name string, to Target) error {
	return t.moveCursor(ctx, name, func(sub *subscription) error {
		log := t.seekableLog(sub)
		start, remaining, err := t.startAt(ctx, log, to)
		if err != nil {
			return err
		}
		return t.resetCursor(ctx, log, sub, nil, start, remaining)
	})
}

// ResetToTime is ResetTo for the first message that was published at or after a time, in Unix milliseconds.
func (t *Topic) ResetToTime(ctx context.Context, name string, millis int64) error {
	return t.moveCursor(ctx, name, func(sub *subscription) error {
		log := t.seekableLog(sub)
		index, err := t.searchIn(ctx, log, millis)
		if err != nil {
			return err
		}
		return t.resetCursor(ctx, log, sub, nil, messageid.Start{Index: index}, nil)
	})
}

// Truncate drops every backlog and deletes the ledgers, whatever the retention. What a peer has yet to get goes later.
func (t *Topic) Truncate(ctx context.Context) error {
	if t.rules.Load().system {
		return refuse(NotAllowed, "topic %s is written by the brokers, and cannot be truncated", t.name)
	}
	if err := t.requirePersistent("truncated"); err != nil {
		return err
	}
	resume := t.compactor.interrupt()
	defer resume()
	_, end := t.log.Bounds()
	for _, name := range t.Subscriptions() {
		err := t.moveCursor(ctx, name, func(sub *subscription) error {
			sub.Drop(end, dispatch.Expired)
			return nil
		})
		if err != nil && CodeOf(err) != NotFound {
			return err
		}
	}
	if err := t.DropCompacted(); err != nil {
		return err
	}
	if err := t.log.Truncate(ctx, end); err != nil {
		return refuse(Unavailable, "truncating topic %s: %v", t.name, err)
	}
	return nil
}
