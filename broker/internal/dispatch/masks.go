package dispatch

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/wire"
)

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

// wideMasks is what a subscription keeps for such masks. s.mu guards it.
type wideMasks struct {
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
		maps.DeleteFunc(w.widths, func(index int64, _ int) bool { return s.cursor.NextUnacked(index) != index })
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
	if len(mask) <= narrowMask || s.cursor.NextUnacked(index) != index {
		s.applyMask(index, mask[:min(len(mask), narrowMask)])
		return nil
	}
	if words := max(w.widths[index], len(s.cursor.Remaining(index))); words > 0 {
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
	if s.cursor.AckPart(index, mask) {
		s.core.acked(index)
	} else {
		s.core.partlyAcked(index, countBits(s.cursor.Remaining(index)))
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
		s.cursor.Sync(done)
		return
	}
	s.cursor.Sync(func(error) { done(failure) })
}
