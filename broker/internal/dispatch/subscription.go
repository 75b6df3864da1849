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
	Durable() bool
	Floor() int64
	Holes() int64
	NextUnacked(from int64) int64
	Remaining(index int64) []uint64
	Ack(indexes ...int64)
	AckPart(index int64, remaining []uint64) (whole bool)
	AckThrough(index int64)
	Drop(below int64)
	DropEach(indexes ...int64)
	Sync(done func(error))
	Footprint() (bytes, end int64)
	Scatters(index int64, partly bool) bool
}

// ErrClosed means that the subscription or the consumer has been closed.
var ErrClosed = errors.New("the consumer was closed")

// BusyError means that the present consumers leave no room for another.
type BusyError struct {
	Mode   Mode
	Holder *Consumer // one of them
}

func (e *BusyError) Error() string {
	kind := e.Mode.String()
	if keys := e.Holder.member.keys; e.Mode == KeyShared {
		kind += fmt.Sprintf(" (sticky: %t, out of order: %t)", keys.Sticky, keys.OutOfOrder)
	}
	return fmt.Sprintf("it is in use as %s by consumer %q at %s", kind, e.Holder.member.name, e.Holder.client.Address)
}

// Options configure a Subscription.
type Options struct {
	Log       Log
	Cursor    Cursor         // which may also implement RedeliveryCounts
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
	log           Log
	cursor        Cursor
	logger        *slog.Logger
	tasks         *tasks.Group
	nonPersistent bool
	topicOut      *Meter
	traffic       traffic
	dropped       [Evicted + 1]Meter

	rate      throttle.Throttle
	throttles throttle.Chain // rate, and those that it has in common with others

	mu            sync.Mutex
	core          core
	tracking      trackingMemory
	ackState      ackState
	delayTimer    delayTimer
	expiry        expiryProgress
	wide          wideMasks
	closed        bool
	lastLeft      time.Time // when a consumer did, or else when the subscription was loaded
	pumping       bool
	reading       Log     // what the pump last read; only the pump changes it
	dirty         bool    // something has changed since the pump last looked
	lastBatchSize int64   // messages in an entry, as last seen
	sought        int64   // see KeepBatchIndexes
	indexes       []int64 // scratch for acks

	// announced is the view that the cursor was last told of, if any has been.
	announced *View
}

// New returns a subscription with no consumers and no limits.
func New(o Options) *Subscription {
	if o.NonPersistent {
		o.Schedule = nil
	}
	s := &Subscription{
		log: o.Log, cursor: o.Cursor, logger: o.Logger, topicOut: o.Out, nonPersistent: o.NonPersistent,
		tasks:         tasks.NewGroup(),
		core:          core{coreConfig: coreConfig{acks: o.Cursor, schedule: o.Schedule, partition: o.Partition}},
		lastBatchSize: 1, sought: -1, lastLeft: time.Now(),
	}
	s.tracking.charge.Account, s.ackState.charge.Account = o.Tracking, o.Acks
	s.core.counts, _ = o.Cursor.(RedeliveryCounts)
	s.core.loadRedeliveries()
	s.chargeTracking()
	s.measureAcks()
	s.throttles = append(throttle.Chain{&s.rate}, o.Throttles...)
	return s
}

// Join adds a consumer, which starts with no permits. The error is ErrClosed, a *BusyError or a *RangeError.
func (s *Subscription) Join(o ConsumerOptions) (*Consumer, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, ErrClosed
	}
	if !s.core.admits(o.Mode, o.Keys) {
		return nil, &BusyError{Mode: s.core.mode, Holder: s.core.members[0].consumer}
	}
	if err := s.core.ranges.admit(o.Keys); err != nil {
		return nil, err
	}
	c := &Consumer{sub: s, sink: o.Sink, view: o.View, client: o.Client, epoch: o.Epoch}
	if o.Renumber && o.View != nil {
		c.renumbering = &renumbering{view: renumbered{o.View, s.sought}}
		c.view = c.renumbering.view
	}
	c.member = member{name: o.Name, priority: o.Priority, keys: o.Keys, consumer: c}
	before := s.core.active
	s.core.join(&c.member, o.Mode)
	if !s.notifyActiveChange(before) && o.Mode == Failover {
		c.sink.Activated(false)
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
		m.consumer.sink.Activated(m == s.core.active)
	}
	return true
}

// Consumers returns how many consumers there are.
func (s *Subscription) Consumers() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.core.members)
}

// Notify says that the log has grown. It does not block.
func (s *Subscription) Notify() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.wakePump()
}

// Reconcile says that entries, or parts of them, were acked in the cursor by
// somebody other than a consumer. They may be unsent, delayed or held. It takes
// time in proportion to what the consumers hold, so one call should follow many
// acks. Taking acks back needs a Reset first.
func (s *Subscription) Reconcile() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for index, h := range s.core.pendingAcks {
		if h.messages > 1 {
			if remaining := s.cursor.Remaining(index); remaining != nil {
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
		s.core.loadRedeliveries()
	}
	s.wide.resets++
	s.delayTimer.stop()
	s.chargeTracking()
	s.closed = s.closed || closing
	s.measureAcks()
	s.mu.Unlock()
	for _, m := range members {
		if m.consumer != except {
			m.consumer.sink.Evicted()
		}
	}
}
