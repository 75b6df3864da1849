package dispatch

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/throttle"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage"
)

// Log is what a subscription needs of a *storage.Log.
type Log interface {
	Bounds() (first, end int64)
	Read(ctx context.Context, from int64, maxEntries, maxBytes int) ([]storage.Entry, error)
	IndexOf(storage.Position) (int64, storage.Match)
}

// Cursor is what a subscription needs of a *storage.Cursor.
type Cursor interface {
	acks
	Durable() bool
	Floor() int64
	Holes() int64
	Remaining(index int64) []uint64
	Ack(indexes ...int64)
	AckPart(index int64, remaining []uint64) (whole bool)
	AckThrough(index int64)
	AckRange(from, end int64)
	SetReadCompacted(compacted bool)
	Drop(below int64)
	DropEach(indexes ...int64)
	Sync(done func(error))
	Footprint() (bytes, end int64)
	SharesMessages(index int64) bool
	Scatters(index int64, partly bool) bool
}

// ErrClosed means that the subscription or the consumer has been closed.
var ErrClosed = errors.New("the consumer was closed")

// ConflictError is a refusal because of an attached consumer. It counts only if that one's client is still alive: it
// may be the very client that is refused, back after losing its connection.
type ConflictError struct {
	error
	Holder *Consumer
}

// Conflict returns a refusal that the consumer is the cause of, with the same code and text.
func (c *Consumer) Conflict(refusal error) error {
	return errcode.Of(refusal).Wrap(&ConflictError{refusal, c})
}

type Options struct {
	Log       Log
	Cursor    Cursor
	Schedule  Schedule       // nil delivers delayed entries at once
	Partition int            // the topic's index in a partitioned topic, or -1
	Out       *Meter         // also counts what this subscription delivers
	Throttles throttle.Chain // that it has in common with other subscriptions
	// The tenant's accounts for what is acked and for what is not, or nil for no bound.
	Acks, Tracking *memory.Account
	Logger         *slog.Logger
	// NonPersistent counts an entry as acked once it is sent, and ignores delays.
	NonPersistent bool
}

// Subscription serves one cursor. It has a goroutine only while there is
// something to deliver and somebody to take it.
type Subscription struct {
	Options
	tasks   tasks.Group
	traffic traffic
	dropped [Evicted + 1]Meter
	rate    throttle.Throttle // its own, which New puts first in Throttles

	mu            sync.Mutex
	core          core
	tracking      trackingMemory
	ackState      ackState
	delayTimer    delayTimer
	expiry        expiryProgress
	masks         largeBatchAcks
	closed        bool
	lastLeft      time.Time // when a consumer did, or else when the subscription was loaded
	pumping       bool
	reading       Log     // what the pump last read; only the pump changes it
	dirty         bool    // something has changed since the pump last looked
	lastBatchSize int64   // messages in an entry, as last seen
	keptIndexesOf int64   // see NoteSeek
	seeker        string  // the name of the consumer that last sought
	ackScratch    []int64 // scratch for acks

	// announced is the view that the cursor was last told of, if any has been.
	announced *View
	// renumberedLog is nil for a reader, which has no backlog to be stuck with.
	renumberedLog *renumbering
	// acksBatchIndexes says that a consumer has acked a part of a batch, or sought past one.
	acksBatchIndexes bool
}

// New returns a subscription with no consumers and no limits.
func New(o Options) *Subscription {
	if o.NonPersistent {
		o.Schedule = nil
	}
	s := &Subscription{
		Options:       o,
		core:          core{coreConfig: coreConfig{acks: o.Cursor, schedule: o.Schedule, partition: o.Partition}},
		lastBatchSize: 1, keptIndexesOf: -1, lastLeft: time.Now(),
	}
	s.tracking.charge.Account, s.ackState.charge.Account = o.Tracking, o.Acks
	if o.Cursor.Durable() {
		s.renumberedLog = &renumbering{Log: o.Log, except: -1}
	}
	s.core.redeliveries = s.core.acks.Redeliveries()
	s.chargeTracking()
	s.measureAcks()
	s.Throttles = append(throttle.Chain{&s.rate}, o.Throttles...)
	return s
}

// Join adds a consumer, which starts with no permits. The error is ErrClosed, or has the code Busy or KeysTaken.
func (s *Subscription) Join(o ConsumerOptions) (*Consumer, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, ErrClosed
	}
	if !s.core.admits(o.Mode, o.Keys) {
		holder, kind := s.core.members[0].consumer, s.core.mode.String()
		if s.core.mode == KeyShared {
			kind += fmt.Sprintf(" (sticky: %t, out of order: %t)", holder.Keys.Sticky, holder.Keys.OutOfOrder)
		}
		return nil, holder.Conflict(errcode.Busy.Errorf("it is in use as %s by consumer %q at %s", kind, holder.Name, holder.Client.Address))
	}
	if err := s.core.ranges.admit(o.Keys); err != nil {
		return nil, err
	}
	s.tasks.Context() // kept from now on, since the pump starts for each burst
	c := &Consumer{ConsumerOptions: o, sub: s}
	s.renumberFor(c)
	c.member = member{name: o.Name, priority: o.Priority, keys: o.Keys, consumer: c}
	before := s.core.active
	s.core.join(&c.member, o.Mode)
	s.announceView()
	if !s.notifyActiveChange(before) && o.Mode == Failover {
		c.Sink.Activated(false)
	}
	s.wakePump()
	return c, nil
}

// notifyActiveChange tells every Failover consumer where it stands, if the active one has changed.
func (s *Subscription) notifyActiveChange(before *member) bool {
	if s.core.mode != Failover || s.core.active == before {
		return false
	}
	for _, m := range s.core.members {
		m.consumer.Sink.Activated(m == s.core.active)
	}
	return true
}

func (s *Subscription) Consumers() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.core.members)
}

// Notify says that the log has grown. It does not block.
func (s *Subscription) Notify() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.deliverFewCached()
	s.wakePump()
}

// Reconcile says that entries, or parts of them, were acked in the cursor by
// somebody other than a consumer. They may be unsent, delayed or held. It takes
// time in proportion to what the consumers hold, so one call should follow many
// acks. Taking acks back needs a Reset first.
func (s *Subscription) Reconcile() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for index, pending := range s.core.pendingAcks {
		if pending.messages > 1 {
			if remaining := s.Cursor.Remaining(index); remaining != nil {
				s.core.partlyAcked(index, countBits(remaining))
			}
		}
	}
	s.measureAcks()
	s.reconcile()
}

func (s *Subscription) reconcile() {
	s.core.reconcile()
	s.wakePump()
}

// Reset evicts every consumer and forgets what was delivered, so that the
// cursor can be moved before the next one joins.
func (s *Subscription) Reset() { s.evict(nil, false) }

// Close closes every consumer, and calls Evicted on the sinks of all but the given one. It returns once the
// subscription has stopped reading the log.
func (s *Subscription) Close(except *Consumer) {
	s.evict(except, true)
	s.tasks.Stop()
}

func (s *Subscription) evict(except *Consumer, closing bool) {
	s.mu.Lock()
	members := slices.Clone(s.core.members)
	for _, m := range members {
		m.consumer.closed, s.lastLeft = true, time.Now()
	}
	s.core, s.expiry = core{coreConfig: s.core.coreConfig}, expiryProgress{}
	if !closing && !s.closed {
		s.core.redeliveries = s.core.acks.Redeliveries()
	}
	s.masks.resets++
	s.delayTimer.stop()
	s.chargeTracking()
	s.closed = s.closed || closing
	s.measureAcks()
	s.mu.Unlock()
	for _, m := range members {
		if m.consumer != except {
			m.consumer.Sink.Evicted()
		}
	}
}

// Limits are what policies ask of a subscription. Zero is no limit.
type Limits struct {
	Rate throttle.Limit
	// How many messages one consumer, and all together, may hold unacked. Delivery
	// goes on once half are acked. They are for durable Shared and Key_Shared subscriptions only.
	UnackedByConsumer, Unacked int64
	// IgnoreDelays delivers delayed entries at once. DelayTick is the least time
	// between two wake-ups for them, and so how late one may be.
	IgnoreDelays bool
	DelayTick    time.Duration
	// Paused delivers nothing more. Acks go on.
	Paused bool
}

// SetLimits also holds for the present consumers.
func (s *Subscription) SetLimits(l Limits) {
	s.rate.Set(l.Rate)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.Cursor.Durable() {
		s.core.limitUnacked(l.UnackedByConsumer, l.Unacked)
	}
	s.core.ignoreDelays, s.core.paused, s.delayTimer.tick = l.IgnoreDelays, l.Paused, l.DelayTick
	s.wakePump()
}

// Outstanding reports whether a present consumer was sent anything that is not acked.
func (s *Subscription) Outstanding() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.core.outstanding()
}

// IdleSince returns since when the subscription has had no consumer, if it has none.
func (s *Subscription) IdleSince() (since time.Time, idle bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lastLeft, len(s.core.members) == 0
}

// Owns reports whether a consumer is, or was, one of this subscription's.
func (s *Subscription) Owns(c *Consumer) bool { return c.sub == s }

// Members returns the consumers, in no particular order.
func (s *Subscription) Members() []*Consumer {
	s.mu.Lock()
	defer s.mu.Unlock()
	consumers := make([]*Consumer, len(s.core.members))
	for i, m := range s.core.members {
		consumers[i] = m.consumer
	}
	return consumers
}

// Lease is a right to deliver that can end at any instant, such as while the process is stopped.
type Lease interface{ Over() bool }

// SetLease has the subscription ask before each delivery, and make none once the lease is over.
func (s *Subscription) SetLease(l Lease) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.core.lease = l
	s.wakePump()
}
