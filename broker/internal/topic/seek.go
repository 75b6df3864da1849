package topic

import (
	"context"
	"math"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/compaction"
	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// seekGracePeriod is how long a non-durable subscription keeps its place after a seek.
const seekGracePeriod = time.Minute

// The two ends of every topic.
var (
	Earliest = storage.Position{Ledger: -1, Entry: -1}
	Latest   = storage.Position{Ledger: math.MaxInt64, Entry: math.MaxInt64}
)

// StartPosition says which entry is to be delivered next: the first that was published
// at or after Time if that is set, and otherwise the one whose id, as a client names it, is Position.
type StartPosition struct {
	Position storage.Position
	Time     time.Time
	// BatchSize is that of the message id which a client seeks, if it has one.
	BatchSize int32
}

// entryAt returns nil for an entry that has been trimmed.
func (t *Topic) entryAt(ctx context.Context, index int64) (*storage.Entry, error) {
	return t.entryIn(ctx, t.log, index)
}

func (t *Topic) entryIn(ctx context.Context, log dispatch.Log, index int64) (*storage.Entry, error) {
	entry, err := t.entryFrom(ctx, log, index)
	if entry == nil || entry.Index != index {
		return nil, err
	}
	return entry, nil
}

// Seek moves the subscription, and evicts all its consumers so that they drop
// what they have queued. Subscribing again waits until the move is done. If the
// entry is a batch, remaining may say which of its messages to deliver.
func (c *Consumer) Seek(ctx context.Context, to StartPosition, remaining []uint64) error {
	t, sub := c.topic, c.sub
	if err := t.lockSubscriptions(ctx); err != nil {
		return err
	}
	defer t.unlockSubscriptions()
	start, err := t.startIn(ctx, c.reads, to)
	if err != nil {
		return err
	}
	if at, _ := t.ids.Find(to.Position); c.reads.PositionOf(start.Index) != at {
		remaining, to.BatchSize = nil, 0
	}
	if remaining, err = dispatch.TrimMask(ctx, c.reads, start.Index, remaining); err != nil {
		return err
	}
	if err := c.noteSought(ctx, start.Index, to); err != nil {
		return err
	}
	if err := t.resetCursor(ctx, c.reads, sub, c.Consumer, start, remaining); err != nil {
		return err
	}
	if err := sub.ids.OnStarted(ctx, start, c.key); err != nil {
		return refuse(Unavailable, "moving subscription %q of %s: %v", sub.cursor.Name(), t.name, err)
	}
	return nil
}

// noteSought keeps a batch from being renumbered if the id that is sought counts its messages as the producer did.
func (c *Consumer) noteSought(ctx context.Context, index int64, to StartPosition) error {
	sought := int64(-1)
	if to.BatchSize > 1 {
		entry, err := c.topic.entryIn(ctx, c.reads, index)
		if err != nil {
			return err
		}
		if entry != nil && entry.Count == to.BatchSize {
			sought = index
		}
	}
	c.sub.KeepBatchIndexes(sought)
	return nil
}

// resetCursor moves a subscription, for one of its consumers or else for an admin. subscriptionLock is held.
func (t *Topic) resetCursor(ctx context.Context, log readable, sub *subscription, by *dispatch.Consumer, to messageid.Start, remaining []uint64) error {
	if err := t.requirePersistent("rewound"); err != nil {
		return err
	}
	if err := t.startSeekGrace(sub, by); err != nil {
		return err
	}
	sub.Reset()
	if err := log.Seek(ctx, sub.cursor, to.Index); err != nil {
		return refuse(Unavailable, "moving subscription %q of %s: %v", sub.cursor.Name(), t.name, err)
	}
	sub.ids.OnCursorMoved(to)
	if len(remaining) > 0 {
		sub.cursor.AckPart(to.Index, remaining)
	}
	return nil
}

// startSeekGrace keeps a non-durable subscription until its consumer is back,
// which may name a start that the seek has overtaken.
func (t *Topic) startSeekGrace(sub *subscription, by *dispatch.Consumer) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed || by != nil && by.Closed() {
		return refuse(Unavailable, "%v", dispatch.ErrClosed)
	}
	if !sub.cursor.Durable() {
		var timer *time.Timer
		timer = time.AfterFunc(seekGracePeriod, func() {
			t.mu.Lock()
			if sub.seekGraceTimer == timer {
				sub.seekGraceTimer = nil
			}
			t.mu.Unlock()
			t.dropIfUnused(sub)
		})
		sub.seekGraceTimer = timer
	}
	return nil
}

// Progress is what a reader needs to tell whether more is to come, in the ids that it sees.
type Progress struct {
	Last         storage.Position // of the last message, or Earliest if there is none
	BatchIndex   int32            // of the last message, or -1 if it is in no batch
	AckedThrough storage.Position
}

// Progress returns the end of the topic, and how far the subscription has come.
func (c *Consumer) Progress(ctx context.Context) (Progress, error) {
	progress := Progress{Last: Earliest, BatchIndex: -1, AckedThrough: c.IDs.Of(c.reads.PositionOf(c.sub.cursor.Floor() - 1))}
	entry, err := c.topic.lastEntry(ctx, unseenLog{c.reads, c.topic.log, c.IDs})
	if view, compacted := c.reads.(*compaction.View); compacted {
		for err == nil && entry != nil && (entry.Kind != storage.Message || c.IDs.SeenElsewhere(entry.Index)) {
			entry, err = view.LastEntry(ctx, entry.Index)
		}
	}
	if entry == nil {
		return progress, err
	}
	progress.Last = c.IDs.OfLast(entry.Position)
	if metadata, err := wire.ScanMetadata(entry.Data); err == nil && metadata.Batched {
		progress.BatchIndex = c.LastBatchIndex(entry)
	}
	return progress, nil
}
