package messageid

import (
	"context"
	"fmt"
	"math"
	"sync/atomic"

	"github.com/geminga-mq/geminga/internal/wire"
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

// View is the ids of one attached consumer. An entry keeps its id for as long as that lasts, and ids rise along the log.
type View struct {
	// Sought says that the consumer is back from seeking to an id.
	Sought bool

	topic        *Topic
	epoch        int64
	highestOrder *atomic.Int64
	reportedLast *atomic.Int64
	compacted    bool

	// The entries below an index get their positions as ids, with the failover epoch. If awaitsPortable, that index is
	// Topic.portableFrom, and otherwise positionsBelow.
	awaitsPortable bool
	positionsBelow int64
	failoverEpoch  int

	// start is the portable id that the subscription began at, or nil. A client does not say whether it wants that id's
	// message: it drops it, or a part of its batch, if it comes under that very id. So that is how it is sent.
	start *Start

	lastLedger int64 // whose number the clock has been told
	hadChunk   atomic.Bool
}

func (v *View) startAt(start *Start) {
	switch p := start.requested; {
	case p.Portable():
		v.start, v.awaitsPortable = start, false
	case p.Ledger > 0 && p.Ledger != math.MaxInt64 && !v.awaitsPortable:
		_, v.failoverEpoch = p.SplitFailoverEpoch()
		v.positionsBelow = start.Index
		if start.Exact {
			v.positionsBelow++
		}
	}
}

func (v *View) showsPosition(index int64) bool {
	if v.awaitsPortable {
		return index < v.topic.portableFrom.Load()
	}
	return index < v.positionsBelow
}

func (v *View) idOf(index int64, position storage.Position, n entryKey) portableID {
	if s := v.start; s != nil && index == s.entryIndex && n == s.id.entryKey {
		return s.id.adjusted(unadjusted)
	}
	return v.topic.codec.idOf(index, position, n, v.epoch)
}

// IDToSend returns the id under which an entry is sent. It is for one goroutine at a time.
func (v *View) IDToSend(e *storage.Entry) storage.Position {
	if v.showsPosition(e.Index) {
		return e.Position.WithFailoverEpoch(v.failoverEpoch)
	}
	n := numberedKey(e.Origin, e.Sequence)
	if e.Local || v.compacted { // the log may have forgotten a survivor's number
		n = v.topic.codec.keyAt(e.Index)
	}
	i := v.idOf(e.Index, e.Position, n)
	raiseTo(v.highestOrder, i.order)
	if e.Position.Ledger != v.lastLedger {
		v.lastLedger = e.Position.Ledger
		v.topic.regions.clock.observe(e.Position.LedgerNumber())
	}
	if e.Count <= 1 && !v.hadChunk.Load() {
		if m, err := wire.ScanMetadata(e.Data); err == nil && m.Chunks > 1 {
			v.hadChunk.Store(true)
		}
	}
	return i.encode()
}

// IDOf returns the id for the position of a last or an acked entry. One that the start has passed is not above the start:
// a reader compares them to learn whether more is to come.
func (v *View) IDOf(p storage.Position) storage.Position {
	index, match := v.topic.log.WithTrimmedSurvivors().IndexOf(p)
	switch {
	case v.showsPosition(index):
		return p.WithFailoverEpoch(v.failoverEpoch)
	case match != storage.Exact:
		return storage.Position{Ledger: -1, Entry: -1}
	}
	i := v.idOf(index, p, v.topic.codec.keyAt(index))
	if s := v.start; s != nil && i.order > s.id.order && (index < s.Index || v.SeenElsewhere(index)) {
		i = s.id.adjusted(max(s.id.adjust-1, minusOne))
	}
	return i.encode()
}

// IDOfLast is IDOf for the topic's last entry, which a reader goes on comparing with after a seek.
func (v *View) IDOfLast(p storage.Position) storage.Position {
	last := v.IDOf(p)
	raiseTo(v.reportedLast, last.Ledger)
	return last
}

// SeenElsewhere reports whether an entry is not delivered because the consumer had it in another region.
func (v *View) SeenElsewhere(index int64) bool {
	if v.start == nil || v.start.seenMarks == nil || index < v.start.Index {
		return false
	}
	e, found := v.topic.log.Sequences.NumberedAt(index)
	return found && e.Index == index && e.Number <= v.start.seenMarks.Of(e.Origin)
}

// ResolveAck returns the position for an id that the consumer acks or gives back. Without an error,
// it reports false if the entry is gone, and so needs no ack.
func (v *View) ResolveAck(acked wire.ID, cumulative bool) (position storage.Position, held bool, err error) {
	p := storage.Position{Ledger: acked.Ledger, Entry: acked.Entry}
	// A client that gets a chunk again under another id takes the first for a producer's resend, and acks it.
	suspect := !cumulative && v.hadChunk.Load()
	if !p.Portable() {
		if suspect {
			if index, match := v.topic.log.WithTrimmedSurvivors().IndexOf(p); match == storage.Exact && !v.showsPosition(index) {
				return p, false, errSentAgain(p)
			}
		}
		return p, true, nil
	}
	i, err := decode(p)
	if err != nil {
		return p, false, err
	}
	f := v.topic.codec.find(i)
	switch {
	case !f.Held && (f.issuedHere || f.number != 0 && f.number <= f.Mark):
		return p, false, nil
	case !v.topic.codec.holds(&f, i) || i.adjust == plusOne || i.adjust == minusOne && !cumulative:
		return p, false, fmt.Errorf("no message in region %s has the id %d:%d", v.topic.regions.region, p.Ledger, p.Entry)
	case v.idOf(f.Next, f.Position, i.entryKey) == i.adjusted(unadjusted): // it is the id that this consumer was sent
	case suspect:
		return p, false, errSentAgain(p)
	case !f.issuedHere && (cumulative || v.compacted && len(acked.Remaining) > 0):
		// That region had other entries before this one, or compacted its batch otherwise.
		return p, false, fmt.Errorf("the id %d:%d is from another region, where it covers other messages; they are sent again", p.Ledger, p.Entry)
	}
	if i.adjust == minusOne {
		f.Position.Entry--
	}
	return f.Position, true, nil
}

func errSentAgain(p storage.Position) error {
	return fmt.Errorf("the message %d:%d is sent again under another id", p.Ledger, p.Entry)
}
