package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// ErrAckIgnored is an ack that can never be applied.
var ErrAckIgnored = errors.New("the ack is ignored")

// Ack acknowledges entries, or parts of them, whichever consumer they were sent
// to. If it cannot apply one, it still applies the others.
func (c *Consumer) Ack(ids []wire.ID) error {
	return c.ack(int64(len(ids)), func(s *Subscription) (failure error) {
		whole := s.ackScratch[:0]
		for _, id := range ids {
			index, ok := s.find(id)
			if s.ackState.paused {
				// Whether this ack is refused may depend on those before it.
				s.Cursor.Ack(whole...)
				whole = whole[:0]
			}
			switch {
			case !ok:
				failure = cmp.Or(failure, s.checkGone(id))
			case !s.admitAck(index, len(id.Remaining)):
				if failure == nil {
					failure = fmt.Errorf("an ack was refused, and its message will be sent again: ack the oldest messages first, since %w", s.ackState.charge.Account.Refusal())
				}
			case len(id.Remaining) == 0:
				whole = append(whole, index)
				s.core.acked(index)
			default:
				failure = cmp.Or(failure, c.ackPart(index, id.Remaining))
			}
		}
		s.Cursor.Ack(whole...)
		if len(whole) > 0 {
			s.dropPartlyReadBatches(whole[len(whole)-1])
		}
		if cap(whole) <= 4*readEntries {
			s.ackScratch = whole
		}
		return failure
	})
}

// AckThrough acknowledges everything up to an id. Shared and Key_Shared refuse
// it, since it would cover what other consumers hold.
func (c *Consumer) AckThrough(id wire.ID) error {
	return c.ack(1, func(s *Subscription) error {
		// Clients name the entry before a batch that they have begun, also if that is its ledger's first.
		index, ok := s.find(wire.ID{Ledger: id.Ledger, Entry: max(id.Entry, 0)})
		switch {
		case s.core.mode.IsShared():
			return fmt.Errorf("%w: a %v subscription takes no cumulative ack", ErrAckIgnored, s.core.mode)
		case !ok:
			return s.checkGone(id)
		case id.Entry < 0:
			s.Cursor.AckThrough(index - 1)
		case len(id.Remaining) == 0:
			s.Cursor.AckThrough(index)
		default:
			s.Cursor.AckThrough(index - 1)
			return c.ackPart(index, id.Remaining)
		}
		return nil
	})
}

// ack applies acks under the subscription's lock, and counts them.
func (c *Consumer) ack(count int64, apply func(*Subscription) error) error {
	err := ErrClosed
	isMember := c.update(func(s *Subscription) {
		err = apply(s)
		if a := &s.ackState; a.paused && a.charge.Bytes() < smallAckState {
			s.measureAcks()
		}
	})
	if isMember {
		c.count(ackedMeter, count)
	}
	return err
}

// checkGone returns nil if an id that the log does not hold is from before its first entry, and so needs no ack.
func (s *Subscription) checkGone(id wire.ID) error {
	index, match := s.Log.IndexOf(storage.Position{Ledger: id.Ledger, Entry: id.Entry})
	switch first, _ := s.Log.Bounds(); {
	case s.NonPersistent, match == storage.Exact: // it was acked when it was sent, or compacted away
		return nil
	case match == storage.Foreign:
		return fmt.Errorf("%w: no message has the id %d:%d here, and each region has ids of its own", ErrAckIgnored, id.Ledger, id.Entry)
	case index > first:
		return fmt.Errorf("%w: no message of the topic has the id %d:%d", ErrAckIgnored, id.Ledger, id.Entry)
	}
	return nil
}

func (s *Subscription) find(id wire.ID) (int64, bool) {
	index, match := s.source().IndexOf(storage.Position{Ledger: id.Ledger, Entry: id.Entry})
	return index, match == storage.Exact
}

// An ack that was accepted is never dropped. So a subscription whose acks take too much memory is paused: it is sent
// only the entries that fill the holes between its acks. If acks for entries that it already has would still make more
// holes, those acks are refused.

const (
	// ackAllowance is what a subscription's acks may take, however much its tenant holds.
	ackAllowance = 1 << 10
	// The acks are measured again once they may have grown by measureAcksAfter, or by a part of their size.
	measureAcksAfter, measureAcksPart = 1 << 10, 64
	// A paused subscription with less than smallAckState is measured after every ack, so that it resumes at once.
	smallAckState = 16 << 10
	// The most that an ack adds, besides the words of its mask.
	wholeAckCost, partAckCost = 2, 72
	// resendAfter is how long a consumer stays after an ack was refused. Few clients ask for a receipt, so
	// the application learns of the refusal only by getting the message again, for which it must reconnect.
	resendAfter = 10 * time.Second
)

// ackState tracks the memory that a subscription's cursor takes. Subscription.mu guards it.
type ackState struct {
	charge     memory.Charge
	unmeasured int64
	// While paused, no entry from end on is sent.
	paused bool
	end    int64

	refused   int64
	refusedAt time.Time // of the first refusal since the consumers were last closed
}

// measureAcks needs s.mu.
func (s *Subscription) measureAcks() {
	a := &s.ackState
	if a.charge.Account == nil {
		return
	}
	var bytes int64
	if !s.closed {
		bytes, a.end = s.Cursor.Footprint()
	}
	a.charge.Set(bytes)
	a.paused, a.unmeasured = a.charge.Account.BlocksHolder(bytes, ackAllowance), 0
}

// admitAck reports whether an ack is taken, given the words of its mask, if it has one. s.mu is held.
func (s *Subscription) admitAck(index int64, words int) bool {
	a, partly := &s.ackState, words > 0
	if a.unmeasured >= max(measureAcksAfter, a.charge.Bytes()/measureAcksPart) {
		s.measureAcks()
	}
	if a.paused && a.charge.Account.Full() && s.Cursor.Scatters(index, partly) {
		a.refused++
		if a.refusedAt.IsZero() {
			a.refusedAt = time.Now()
		}
		return false
	}
	a.unmeasured += wholeAckCost
	if partly {
		a.unmeasured += partAckCost + 8*int64(words)
	}
	return true
}

// CheckAckState takes in what has changed other than by a consumer's ack, and reports whether delivery is paused.
// It may close the consumers.
func (s *Subscription) CheckAckState(now time.Time) (paused bool) {
	s.mu.Lock()
	a := &s.ackState
	was := a.paused
	s.measureAcks()
	if was {
		s.wakePump()
	}
	paused = a.paused
	resend := !a.refusedAt.IsZero() && (!paused || now.Sub(a.refusedAt) >= resendAfter)
	if resend {
		a.refusedAt = time.Time{}
	}
	s.mu.Unlock()
	if resend {
		for _, c := range s.Members() {
			c.Evict()
		}
	}
	return paused
}

type AckState struct {
	Bytes   int64
	Paused  bool
	Refused int64 // acks, since the subscription was loaded
}

// AckState is as of the last measurement.
func (s *Subscription) AckState() AckState {
	s.mu.Lock()
	defer s.mu.Unlock()
	return AckState{Bytes: s.ackState.charge.Bytes(), Paused: s.ackState.paused, Refused: s.ackState.refused}
}

// The mask of a partly acked batch is kept, saved, copied to other regions and sent with each redelivery.
// So one that is wider than narrowMask words is first cut down to its batch. The size of a batch that was sent is
// remembered. Any other costs a read, for which only that ack waits, and not its connection.
const (
	narrowMask      = 16 // enough for a stock client's batch of 1,000
	trimMaskTimeout = 5 * time.Second
	// These bound the sizes that a subscription remembers, and the words of the masks that wait.
	maxWidths, maxDeferredWords = 1024, 4 * wire.MaxBatch / 64
)

// TrimMask returns a mask without the words that lie beyond the messages of its entry.
func TrimMask(ctx context.Context, log Log, index int64, mask []uint64) ([]uint64, error) {
	if len(mask) <= narrowMask {
		return mask, nil
	}
	ctx, cancel := context.WithTimeout(ctx, trimMaskTimeout)
	defer cancel()
	entries, err := log.Read(ctx, index, 1, readBytes)
	if err != nil {
		return nil, fmt.Errorf("reading a batch that is partly acked: %w", err)
	}
	if len(entries) == 0 || entries[0].Index != index {
		return nil, fmt.Errorf("entry %d, which is partly acked, is no longer in the log", index)
	}
	return mask[:min(len(mask), wordsFor(entries[0].Count))], nil
}

func wordsFor(messages int32) int { return max(1, (int(messages)+63)/64) }

var errRenumbered = fmt.Errorf("%w: its batch may have been compacted since it was sent, and comes again", ErrAckIgnored)

var errTooManyMasks = errors.New("too many acks of large batches are waiting for a read: try again")

// largeBatchAcks holds the acks that wait until the size of their batch has been read. s.mu guards it.
type largeBatchAcks struct {
	widths map[int64]int // of the large batches that were sent
	// waiting is served in order, by a task that runs while it is not empty.
	waiting []deferredAck
	words   int
	resets  int // an ack from before a seek must not be applied after it
}

// deferredAck is an ack whose batch has to be read, or a Sync that came after one.
type deferredAck struct {
	by     *Consumer
	log    Log
	index  int64
	mask   []uint64
	resets int
	synced func(error)
}

// noteWidth remembers the size of a batch that is being sent. s.mu is held.
func (s *Subscription) noteWidth(index int64, messages int32) {
	words, w := wordsFor(messages), &s.masks
	if words <= narrowMask {
		return
	}
	if len(w.widths) >= maxWidths {
		maps.DeleteFunc(w.widths, func(index int64, _ int) bool { return s.Cursor.NextUnacked(index) != index })
	}
	if len(w.widths) < maxWidths {
		put(&w.widths, index, words)
	}
}

// ackPart acks the messages of a batch that a mask leaves out, now or once the batch is read. s.mu is held.
func (c *Consumer) ackPart(index int64, mask []uint64) error {
	s, w := c.sub, &c.sub.masks
	s.acksBatchIndexes = true
	if r := s.renumbering(); r != nil && r.sent[index] != nil {
		own, fits := ownMask(mask, r.sent[index])
		if !fits {
			return errRenumbered
		}
		s.applyMask(index, own)
		return nil
	}
	if s.mayCountOtherwise(index) {
		return errRenumbered
	}
	words := narrowMask
	if len(mask) > narrowMask && s.Cursor.NextUnacked(index) == index {
		words = max(w.widths[index], len(s.Cursor.Remaining(index)))
	}
	if words > 0 {
		s.applyMask(index, mask[:min(len(mask), words)])
		return nil
	}
	if w.words+len(mask) > maxDeferredWords {
		return errTooManyMasks
	}
	if len(w.waiting) == 0 && !s.tasks.Go(s.applyDeferredAcks) {
		return ErrClosed
	}
	w.waiting = append(w.waiting, deferredAck{by: c, log: s.source(), index: index, mask: slices.Clone(mask), resets: w.resets})
	w.words += len(mask)
	return nil
}

func (s *Subscription) applyMask(index int64, mask []uint64) {
	if s.Cursor.AckPart(index, mask) {
		s.core.acked(index)
	} else {
		s.core.partlyAcked(index, countBits(s.Cursor.Remaining(index)))
	}
}

func (s *Subscription) applyDeferredAcks(ctx context.Context) {
	w := &s.masks
	for more := true; more; {
		s.mu.Lock()
		next := w.waiting[0]
		s.mu.Unlock()
		mask, err := TrimMask(ctx, next.log, next.index, next.mask)

		s.mu.Lock()
		switch {
		case next.synced != nil:
			err, next.by.ackFailure = next.by.ackFailure, nil
		case err != nil:
			next.by.ackFailure = err
		case next.resets != w.resets:
			next.by.ackFailure = ErrClosed
		default:
			s.applyMask(next.index, mask)
			s.wakePump()
		}
		w.waiting[0] = deferredAck{}
		w.waiting, w.words = w.waiting[1:], w.words-len(next.mask)
		more = len(w.waiting) > 0
		s.mu.Unlock()
		if next.synced != nil {
			s.syncAcks(err, next.synced)
		}
	}
}

// Sync calls done once every ack so far is durable, or with the reason why one is not. done must not block.
func (c *Consumer) Sync(done func(error)) {
	s := c.sub
	s.mu.Lock()
	if len(s.masks.waiting) > 0 {
		s.masks.waiting = append(s.masks.waiting, deferredAck{by: c, synced: done})
		s.mu.Unlock()
		return
	}
	failure := c.ackFailure
	c.ackFailure = nil
	s.mu.Unlock()
	s.syncAcks(failure, done)
}

// syncAcks saves the other acks even if one has failed, since a consumer that closes counts on that.
func (s *Subscription) syncAcks(failure error, done func(error)) {
	if failure == nil {
		s.Cursor.Sync(done)
		return
	}
	s.Cursor.Sync(func(error) { done(failure) })
}
