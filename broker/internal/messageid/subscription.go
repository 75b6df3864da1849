package messageid

import (
	"context"
	"sync/atomic"

	"github.com/geminga-mq/geminga/storage"
)

// Subscription is the ids of one subscription. Its methods are for one goroutine at a time.
type Subscription struct {
	topic  *Topic
	cursor *storage.Cursor
	// epoch and highestOrder are those of a subscription that is not durable, whose topic saves none.
	epoch        int64
	highestOrder atomic.Int64
	// reportedLast is the highest ledger id that its consumers were told is the topic's last.
	reportedLast atomic.Int64

	// start is the id that a consumer last named, or nil.
	start *Start
	// startEpoch is the subscription's epoch once it had been put there.
	startEpoch int64
	// seeker is the consumer that has sought, until it is back.
	seeker string
}

// Subscription returns the ids of a cursor's consumers.
func (t *Topic) Subscription(cursor *storage.Cursor) *Subscription {
	return &Subscription{topic: t, cursor: cursor}
}

// raiseEpoch gives the subscription at least an epoch, which may be acted on after save.
func (s *Subscription) raiseEpoch(least int64) (epoch int64, highest *atomic.Int64) {
	if s.cursor.Durable() {
		return s.topic.raiseEpoch(s.cursor.Name(), least)
	}
	s.epoch = max(s.epoch, least)
	return s.epoch, &s.highestOrder
}

func (s *Subscription) save(ctx context.Context) error {
	if !s.cursor.Durable() {
		return nil
	}
	return s.topic.Save(ctx)
}

// OnCursorMoved is called after the cursor has been put at a start. It acks what the start's id shows to have been
// consumed in another region.
func (s *Subscription) OnCursorMoved(to Start) {
	if len(to.seenMarks) > 0 {
		s.cursor.ApplyRemoteAcks(storage.SequencesThrough(to.seenMarks))
	}
	s.start, s.seeker = nil, ""
}

// OnStarted is called after OnCursorMoved for a reader's start or a seek. seeker is the Key of the consumer that has
// sought.
func (s *Subscription) OnStarted(ctx context.Context, at Start, seeker string) error {
	if at.requested == (storage.Position{}) {
		return nil
	}
	if s.belowReportedLast(at) {
		at.entryIndex = -1 // so it is sent under this subscription's id, and not the named one
	}
	epoch, highest := s.raiseEpoch(at.epoch)
	raiseTo(highest, at.id.order)
	s.start, s.startEpoch, s.seeker = &at, epoch, seeker
	return s.save(ctx)
}

// belowReportedLast reports whether a reader seeks to the last entry by a lower id than it was told that entry has. A client
// keeps what it was told through a seek, and would say that more is to come until it has had an id that high.
func (s *Subscription) belowReportedLast(to Start) bool {
	if s.cursor.Durable() || !to.Exact || !to.requested.Portable() || to.requested.Ledger >= s.reportedLast.Load() {
		return false
	}
	_, end := s.topic.log.Bounds()
	return s.topic.nextMessage(to.Index+1) == end
}

// ConsumerOptions describes a consumer that attaches.
type ConsumerOptions struct {
	// Key tells it from the others, and stays the same when it subscribes again on one connection.
	Key string
	// FailoverEpoch is encoded in the ids that are not portable.
	FailoverEpoch int
	// Epoch is what EpochNeeded returned, if the consumer may have come from another region.
	Epoch     int64
	Compacted bool
	// Filters says that its client may drop every id up to some that it had been sent, acked or not.
	Filters bool
}

// Attach returns the ids of a consumer that has joined the subscription.
func (s *Subscription) Attach(ctx context.Context, c ConsumerOptions) (*View, error) {
	t := s.topic
	v := &View{topic: t, reportedLast: &s.reportedLast, failoverEpoch: c.FailoverEpoch, compacted: c.Compacted, Sought: s.seeker != "" && s.seeker == c.Key}
	epoch, _ := s.raiseEpoch(0)
	_, end := t.log.Bounds()
	least, last := c.Epoch, t.log.PositionOf(end).LedgerNumber()
	if c.Filters && !v.Sought && s.cursor.Backlog() > 0 {
		least = max(least, epochAbove(orderOf(max(epoch, last), end), s.cursor.Floor()))
	}
	v.epoch, v.highestOrder = s.raiseEpoch(least)
	if err := s.save(ctx); err != nil {
		return nil, err
	}
	if v.epoch > max(epoch, last) && t.Portable() && t.regions.clock.observeSubscription(v.epoch) {
		t.log.SkipLedgerNumbers(v.epoch) // so that later receipts have the ids that this consumer gets
	}
	v.awaitsPortable = !t.Portable() && (!c.Filters || v.epoch == 0)

	// A consumer that has had higher ids since would drop the start's entry under the id that was named.
	if start := s.start; start != nil && (v.Sought || v.epoch == s.startEpoch) && s.cursor.Floor() >= start.Index {
		v.startAt(start)
	}
	if v.Sought {
		s.seeker = ""
	}
	return v, nil
}

func raiseTo(value *atomic.Int64, least int64) {
	for held := value.Load(); held < least && !value.CompareAndSwap(held, least); {
		held = value.Load()
	}
}
