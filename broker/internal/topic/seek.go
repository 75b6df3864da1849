package topic

import (
	"context"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage"
)

// seekGracePeriod is how long a non-durable subscription keeps its place after a seek.
const seekGracePeriod = time.Minute

// Seek moves the subscription, and evicts all its consumers so that they drop
// what they have queued. Subscribing again waits until the move is done. If the
// entry is a batch, remaining may say which of its messages to deliver.
func (c *Consumer) Seek(ctx context.Context, to StartPosition, remaining []uint64) error {
	s, sub := c.set, c.sub
	if err := s.lockChanges(ctx); err != nil {
		return err
	}
	defer s.unlockChanges()
	start, err := s.messages.startIn(ctx, c.reads, to)
	if err != nil {
		return err
	}
	at, _ := s.ids.PositionOf(to.Position)
	exact := c.reads.PositionOf(start.Index) == at
	if !exact {
		remaining, to.BatchSize = nil, 0
	}
	remaining, err = dispatch.TrimMask(ctx, c.reads, start.Index, remaining)
	if err == nil {
		// C++ seeks by an entry's id alone, and then drops messages by batch index.
		remaining, err = c.noteSought(ctx, start.Index, to.BatchSize, remaining, exact && strings.HasPrefix(c.Client.Version, cppClient))
	}
	if err != nil {
		return err
	}
	if err := s.resetCursor(ctx, c.reads, sub, c.Consumer, start, remaining); err != nil {
		return err
	}
	if err := sub.ids.OnStarted(ctx, start, c.key); err != nil {
		return errcode.Unavailable.Errorf("moving subscription %q of %s: %v", sub.cursor.Name(), s.name, err)
	}
	return nil
}

// noteSought returns the mask to apply for an id that is sought. mayBeInBatch holds even if the id does not show it.
func (c *Consumer) noteSought(ctx context.Context, index int64, batchSize int32, remaining []uint64, mayBeInBatch bool) (_ []uint64, err error) {
	if batchSize == 0 && len(remaining) > 0 {
		batchSize = lastIndex(remaining, 0) + 1
	}
	var entry *storage.Entry
	if batchSize > 1 || len(remaining) > 0 {
		entry, err = c.set.messages.entryIn(ctx, c.reads, index)
	} else if mayBeInBatch {
		entry = &storage.Entry{Index: index}
	}
	if err != nil {
		return nil, err
	}
	return c.NoteSeek(entry, batchSize, remaining), nil
}

// resetCursor moves a subscription, for one of its consumers or else for an admin. changeLock is held.
func (s *Subscriptions) resetCursor(ctx context.Context, log readable, sub *Subscription, by *dispatch.Consumer, to messageid.Start, remaining []uint64) error {
	if err := s.requirePersistent("rewound"); err != nil {
		return err
	}
	if err := s.startSeekGrace(sub, by); err != nil {
		return err
	}
	sub.Reset()
	if err := log.Seek(ctx, sub.cursor, to.Index); err != nil {
		return errcode.Unavailable.Errorf("moving subscription %q of %s: %v", sub.cursor.Name(), s.name, err)
	}
	sub.ids.OnCursorMoved(to)
	if len(remaining) > 0 {
		sub.cursor.AckPart(to.Index, remaining)
	}
	return nil
}

// startSeekGrace keeps a non-durable subscription until its consumer is back,
// which may name a start that the seek has overtaken.
func (s *Subscriptions) startSeekGrace(sub *Subscription, by *dispatch.Consumer) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed.Load() || by != nil && by.Closed() {
		return errcode.Unavailable.Errorf("%v", dispatch.ErrClosed)
	}
	if !sub.cursor.Durable() {
		sub.soughtAt.Store(new(time.Now()))
		s.scanHandle.MarkActive() // Measure ends the wait
	}
	return nil
}

// How an admin moves a subscription. To skip is to ack, so on a replicated subscription
// it reaches other regions. To expire is what a time to live does, and stays here.

// Target is a message that an admin names, and perhaps one inside its batch.
type Target struct {
	Position   storage.Position
	BatchIndex int32 // or -1
	// Excluded leaves the message itself out: it is not expired, or not delivered again.
	Excluded bool
	Time     time.Time // if set, stands in for the rest, as in a StartPosition
}

// moveCursor runs work while nothing else moves or deletes the subscription, and waits until the result is durable.
func (s *Subscriptions) moveCursor(ctx context.Context, name string, work func(*Subscription) error) error {
	if err := s.requirePersistent("skipped through or rewound"); err != nil {
		return err
	}
	return s.changeAndSave(ctx, name, work)
}

// changeAndSave is moveCursor for a change that a non-persistent topic allows too.
func (s *Subscriptions) changeAndSave(ctx context.Context, name string, work func(*Subscription) error) error {
	if err := s.lockChanges(ctx); err != nil {
		return err
	}
	sub, err := s.named(name)
	if err == nil {
		err = work(sub)
	}
	s.unlockChanges()
	if err != nil {
		return err
	}
	saved := make(chan error, 1)
	sub.cursor.Sync(func(err error) { saved <- err })
	if err := tasks.AwaitOutcome(ctx, saved); err != nil {
		return errcode.Unavailable.Errorf("saving subscription %q of %s: %v", name, s.name, err)
	}
	return nil
}

// Skip acks a subscription's entries up to and including one.
func (s *Subscriptions) Skip(ctx context.Context, name string, through storage.Position) error {
	return s.moveCursor(ctx, name, func(sub *Subscription) error {
		end, err := s.messages.startIn(ctx, s.log.WithTrimmedSurvivors(), StartPosition{Position: through})
		if err != nil {
			return err
		}
		if end.Exact {
			end.Index++
		}
		sub.cursor.AckThrough(end.Index - 1)
		sub.Reconcile()
		return nil
	})
}

// ExpireOlder drops a subscription's backlog up to its first entry that is not older than a time, in Unix milliseconds.
func (s *Subscriptions) ExpireOlder(ctx context.Context, name string, cutoff int64) error {
	return s.moveCursor(ctx, name, func(sub *Subscription) error {
		return s.messages.findOlder(ctx, new(timedIndex), sub.cursor.Floor(), cutoff, func(below int64) error {
			sub.Drop(below, dispatch.Expired)
			return nil
		})
	})
}

// ExpireThrough drops a subscription's backlog up to a message. A batch goes only as a whole.
func (s *Subscriptions) ExpireThrough(ctx context.Context, name string, last Target) error {
	return s.moveCursor(ctx, name, func(sub *Subscription) error {
		last.Excluded = !last.Excluded // what stays starts after the message, unless that is to stay
		below, _, err := s.messages.startAt(ctx, s.log.WithTrimmedSurvivors(), last)
		if err == nil {
			sub.Drop(below.Index, dispatch.Expired)
		}
		return err
	})
}

// ResetTo makes a message the next that a subscription delivers. Its consumers are closed, and come back.
func (s *Subscriptions) ResetTo(ctx context.Context, name string, to Target) error {
	return s.moveCursor(ctx, name, func(sub *Subscription) error {
		// What only the compacted ledger has counts, unless the consumers are known not to read that.
		var log readable = s.log.WithTrimmedSurvivors()
		if sub.readsOnlyLog.Load() {
			log = wholeLog{s.log}
		}
		start, remaining, err := s.messages.startAt(ctx, log, to)
		if err != nil {
			return err
		}
		return s.resetCursor(ctx, log, sub, nil, start, remaining)
	})
}

// Peek returns the nth entry of a subscription's backlog, counting from 1. For one that a client
// could make, it is what that would have if it began at the earliest.
func (s *Subscriptions) Peek(ctx context.Context, subscription string, n int64) (Message, error) {
	sub, err := s.named(subscription)
	if errcode.Of(err) == errcode.NotFound && !s.rules.Load().NoAutoSubscriptions {
		return s.messages.Examine(ctx, n)
	}
	if err != nil {
		return Message{}, err
	}
	index, found := s.messages.nthUnacked(sub.cursor, n)
	return s.messages.message(ctx, index, found)
}

// LocateUnacked is Peek without the message's data. It reads no entry.
func (s *Subscriptions) LocateUnacked(subscription string, n int64) (Message, error) {
	sub, err := s.named(subscription)
	if err != nil {
		return Message{}, err
	}
	index, found := s.messages.nthUnacked(sub.cursor, n)
	if !found {
		return Message{}, errcode.NotFound.Errorf("topic %s has no such message", s.name)
	}
	return Message{Position: s.log.WithTrimmedSurvivors().PositionOf(index)}, nil
}

// NextID returns the id of the place after all that the subscription has passed, whether or not an entry is there yet.
func (c *Consumer) NextID() storage.Position {
	id := c.IDs.IDOf(c.reads.PositionOf(c.sub.cursor.Floor() - 1))
	if id != Earliest {
		id.Entry++
	}
	return id
}
