package dispatch

import (
	"context"
	"errors"
	"iter"
	"maps"
	"math/bits"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/storage"
)

// View is a log from which compaction has taken entries, such as a compaction.View.
type View interface {
	Log
	// Next returns the first index from the given one that the view may have.
	Next(from int64) int64
	// Compacts reports whether an index is in the part that compaction has been through.
	Compacts(index int64) bool
	// Footprint returns about how many bytes of memory it takes.
	Footprint() int64
}

// rangeAcker is a cursor that can go past what was compacted away. That counts as acked: were other regions
// not told, they would deliver a key's old values after its latest.
type rangeAcker interface {
	AckRange(from, end int64)
	SetReadCompacted(compacted bool)
}

// view returns what the active consumer reads in place of the log, if anything. s.mu is held.
func (s *Subscription) view() View {
	if active := s.core.active; active != nil {
		return active.consumer.view
	}
	return nil
}

// source returns what is read for the present consumers. s.mu is held.
func (s *Subscription) source() Log {
	if view := s.view(); view != nil {
		return view
	}
	return s.log
}

// nextToDispatch is core.nextToDispatch, after acking what was compacted away. s.mu is held.
func (s *Subscription) nextToDispatch() int64 {
	s.announceView()
	if view := s.view(); view != nil {
		// An entry may also be compacted away after it was sent, and its ack then names nothing.
		s.ackCompactedRanges(view, 0)
		s.ackCompactedRanges(view, s.core.nextToDispatch())
	}
	return s.core.nextToDispatch()
}

// announceView tells the cursor whether a new active consumer reads compacted. That
// consumer starts from the first unacked entry, so it meets what the cursor unacks. s.mu is held.
func (s *Subscription) announceView() {
	if len(s.core.members) == 0 || s.announced != nil && *s.announced == s.view() {
		return
	}
	s.announced = new(s.view())
	if cursor, ok := s.cursor.(rangeAcker); ok {
		cursor.SetReadCompacted(s.view() != nil)
	}
}

func (s *Subscription) ackCompactedRanges(view View, from int64) {
	cursor, ok := s.cursor.(rangeAcker)
	for ok {
		from = s.cursor.NextUnacked(from)
		next := view.Next(from)
		if next == from {
			return
		}
		cursor.AckRange(from, next)
		from = next
	}
}

// skipTrimmed moves the cursor up to the log's first entry if the consumers do not read compacted. An earlier consumer
// may have left it among entries that only the compacted ledger has.
func (s *Subscription) skipTrimmed(first int64) {
	if len(s.core.members) > 0 && s.view() == nil && s.cursor.NextUnacked(0) < first {
		s.cursor.Drop(first)
	}
}

// dropPartlyReadBatches runs after a reader's ack. Some clients never ack a batch of which they skipped a part, which
// would keep all that follows it in the log.
func (s *Subscription) dropPartlyReadBatches(acked int64) {
	if s.view() == nil || s.cursor.Durable() {
		return
	}
	for floor := s.cursor.Floor(); floor < acked && s.cursor.Remaining(floor) != nil; floor = s.cursor.Floor() {
		s.cursor.DropEach(floor)
	}
}

// The Go client acks a batch only once its application has acked every message, including those that it was told to
// skip. So it is sent a compacted batch without the compacted-out messages, and its batch indexes count only the
// survivors.

// renumbered is a view whose batches hold only the messages that survived compaction.
type renumbered struct {
	View
	// except is the index of an entry that is left as it is, or -1.
	except int64
}

func (v renumbered) Read(ctx context.Context, from int64, maxEntries, maxBytes int) ([]storage.Entry, error) {
	entries, err := v.View.Read(ctx, from, maxEntries, maxBytes)
	for i := range entries {
		// Only a compacted ledger has such entries, and its reader has them to itself.
		if e := &entries[i]; err == nil && e.Surviving != nil && e.Index != v.except {
			err = renumber(ctx, e)
		}
	}
	return entries, err
}

func renumber(ctx context.Context, e *storage.Entry) error {
	b, err := batch.Open(ctx, e.Data)
	if errors.Is(err, batch.ErrUnreadable) {
		return nil // its consumer may know better
	} else if err != nil {
		return err
	}
	defer b.Close()
	data, err := b.Select(func(i int) bool { return hasBit(e.Surviving, i) })
	if err == nil {
		e.Data, e.Count = data, int32(countBits(e.Surviving))
	}
	return err
}

func hasBit(words []uint64, i int) bool { return i/64 < len(words) && words[i/64]>>(i%64)&1 != 0 }

// survivors yields each survivor's new batch index, and its own.
func survivors(surviving []uint64) iter.Seq2[int, int] {
	return func(yield func(int, int) bool) {
		n := 0
		for i, word := range surviving {
			for ; word != 0; word &= word - 1 {
				if !yield(n, 64*i+bits.TrailingZeros64(word)) {
					return
				}
				n++
			}
		}
	}
}

// renumbering is what a consumer of a renumbered view needs to read its acks. The subscription's lock guards it.
type renumbering struct {
	view renumbered
	// sent has the survivors of each batch that was sent renumbered, until some time after it is acked.
	sent    map[int64][]uint64
	pruneAt int
}

// outgoing notes that an entry is being sent, and returns its mask as the client is to see it.
func (r *renumbering) outgoing(e *storage.Entry, remaining []uint64, cursor Cursor) []uint64 {
	if e.Surviving == nil || int64(e.Count) != countBits(e.Surviving) {
		delete(r.sent, e.Index)
		return remaining
	}
	if len(r.sent) >= r.pruneAt {
		maps.DeleteFunc(r.sent, func(index int64, _ []uint64) bool { return cursor.NextUnacked(index) != index })
		r.pruneAt = 2*len(r.sent) + readEntries
	}
	put(&r.sent, e.Index, e.Surviving)
	mask := make([]uint64, wordsFor(e.Count))
	for n, own := range survivors(e.Surviving) {
		if hasBit(remaining, own) {
			mask[n/64] |= 1 << (n % 64)
		}
	}
	if countBits(mask) == int64(e.Count) {
		return nil
	}
	return mask
}

// incoming returns the mask of an ack in the batch's own indexes. It reports false for one that may count otherwise,
// since the client had the batch from before it was thinned, or on an earlier connection. It is sent the batch again.
func (r *renumbering) incoming(index int64, mask []uint64, s *Subscription) ([]uint64, bool) {
	surviving, renumbered := r.sent[index]
	if !renumbered {
		return mask, index < s.core.sent || !r.view.Compacts(index)
	}
	own := make([]uint64, len(surviving))
	for n, i := range survivors(surviving) {
		if hasBit(mask, n) {
			own[i/64] |= 1 << (i % 64)
		}
	}
	return own, countBits(own) == countBits(mask)
}

// KeepBatchIndexes exempts one entry from renumbering, or with -1 none. A client that has sought a message drops those
// of that entry whose batch index is lower. It holds for consumers that join later.
func (s *Subscription) KeepBatchIndexes(index int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.keptIndexesOf = index
}

// LastBatchIndex returns the batch index of an entry's last message, as the consumer is sent it.
func (c *Consumer) LastBatchIndex(e *storage.Entry) int32 {
	last := e.Count - 1
	for n, own := range survivors(e.Surviving) {
		last = int32(own)
		if c.renumbering != nil && e.Index != c.renumbering.view.except {
			last = int32(n)
		}
	}
	return last
}
