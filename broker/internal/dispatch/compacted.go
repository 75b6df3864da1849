package dispatch

import (
	"context"
	"maps"
	"slices"

	"github.com/bits-and-blooms/bitset"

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

// view returns what the active consumer reads in place of the log, if anything. s.mu is held.
func (s *Subscription) view() View {
	if active := s.core.active; active != nil {
		return active.consumer.View
	}
	return nil
}

// source returns what is read for the present consumers. s.mu is held.
func (s *Subscription) source() Log {
	if r := s.renumbering(); r != nil {
		return r
	}
	if view := s.view(); view != nil {
		return view
	}
	return s.Log
}

// renumbering returns nil unless the present consumers are sent batches renumbered. s.mu is held.
func (s *Subscription) renumbering() *renumbering {
	if s.view() != nil {
		return s.core.active.consumer.renumberedView
	}
	return s.renumberedLog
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
	s.Cursor.SetReadCompacted(s.view() != nil)
}

// ackCompactedRanges goes past what was compacted away. That counts as acked: were other regions not told, they would
// deliver a key's old values after its latest.
func (s *Subscription) ackCompactedRanges(view View, from int64) {
	for {
		from = s.Cursor.NextUnacked(from)
		next := view.Next(from)
		if next == from {
			return
		}
		s.Cursor.AckRange(from, next)
		from = next
	}
}

// skipTrimmed moves the cursor up to the log's first entry if the consumers do not read compacted. An earlier consumer
// may have left it among entries that only the compacted ledger has.
func (s *Subscription) skipTrimmed(first int64) {
	if len(s.core.members) > 0 && s.view() == nil && s.Cursor.NextUnacked(0) < first {
		s.Cursor.Drop(first)
	}
}

// dropPartlyReadBatches runs after a reader's ack. Some clients never ack a batch of which they skipped a part, which
// would keep all that follows it in the log.
func (s *Subscription) dropPartlyReadBatches(acked int64) {
	if s.Cursor.Durable() {
		return
	}
	for floor := s.Cursor.Floor(); floor < acked && s.Cursor.Remaining(floor) != nil; floor = s.Cursor.Floor() {
		s.Cursor.DropEach(floor)
	}
}

// A client with no batch index acks may ack a batch only once its application has acked every message, including those
// that it was told to skip. So it is sent a batch without its duplicates or compacted-out messages, and its batch
// indexes count only the survivors.

// renumbering is a log or a view whose batches hold only their survivors, with what is needed to read their acks.
type renumbering struct {
	Log
	// except is the index of an entry that is left as it is, or -1.
	except int64
	// sent has the survivors of each batch that was sent renumbered, until some time after it is acked. The
	// subscription's lock guards it.
	sent    map[int64][]uint64
	pruneAt int
}

func (r *renumbering) Read(ctx context.Context, from int64, maxEntries, maxBytes int) ([]storage.Entry, error) {
	entries, err := r.Log.Read(ctx, from, maxEntries, maxBytes)
	for i, shared := 0, true; i < len(entries) && err == nil; i++ {
		if entries[i].Surviving == nil || entries[i].Index == r.except {
			continue
		}
		if shared { // with the log's cache
			entries, shared = slices.Clone(entries), false
		}
		err = renumber(ctx, &entries[i])
	}
	return entries, err
}

func renumber(ctx context.Context, e *storage.Entry) error {
	b, err := batch.TryOpen(ctx, e.Data)
	if b == nil {
		return err // of one that cannot be opened, its consumer may know better
	}
	defer b.Close()
	data, err := b.Select(func(i int) bool { return bitset.From(e.Surviving).Test(uint(i)) })
	if err == nil {
		e.Data, e.Count = data, int32(countBits(e.Surviving))
	}
	return err
}

// survivors returns the survivors' own batch indexes, by their new ones.
func survivors(surviving []uint64) []uint { return bitset.From(surviving).AppendTo(nil) }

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
	mask := bitset.New(uint(e.Count))
	for n, own := range survivors(e.Surviving) {
		mask.SetTo(uint(n), bitset.From(remaining).Test(own))
	}
	if mask.All() {
		return nil
	}
	return mask.Words()
}

// ownMask returns the mask of an ack of a renumbered batch in the batch's own indexes, and whether it fits the batch.
func ownMask(mask, surviving []uint64) ([]uint64, bool) {
	renumbered, own := bitset.From(mask), bitset.New(uint(64*len(surviving)))
	for n, i := range survivors(surviving) {
		own.SetTo(i, renumbered.Test(uint(n)))
	}
	return own.Words(), own.Count() == renumbered.Count()
}

// mayCountOtherwise reports whether the ack of a batch that has not been sent may have renumbered indexes, since the
// client had it on an earlier connection. s.mu is held.
func (s *Subscription) mayCountOtherwise(index int64) bool {
	if index < s.core.sent || s.renumbering() == nil {
		return false
	}
	view := s.view()
	return view != nil && view.Compacts(index) || s.Cursor.SharesMessages(index)
}

// toDeliver returns a 1 for each message of a batch that is to be delivered, or nil for all. An ack of a resent batch
// may count for a part of another, which a consumer that acks only whole batches could then never ack. s.mu is held.
func (s *Subscription) toDeliver(entry *storage.Entry) []uint64 {
	remaining := s.Cursor.Remaining(entry.Index)
	if remaining != nil && !s.acksBatchIndexes && s.Cursor.Durable() && s.Cursor.SharesMessages(entry.Index) {
		return entry.Surviving
	}
	return remaining
}

// NoteSeek prepares for a consumer that comes back from a seek, and then drops the messages of an entry whose batch index
// is below its id's. Renumbering lowers indexes, so the entry keeps the producer's unless the id, which is of a batch of
// batchSize, is known to count only the survivors. It returns the id's mask in the producer's indexes, if it can tell.
func (c *Consumer) NoteSeek(e *storage.Entry, batchSize int32, mask []uint64) []uint64 {
	s := c.sub
	s.mu.Lock()
	defer s.mu.Unlock()
	s.seeker, s.keptIndexesOf = c.Name, -1
	switch {
	case e == nil:
	case e.Surviving != nil && int64(batchSize) == countBits(e.Surviving):
		if len(mask) > 0 {
			mask, _ = ownMask(mask, e.Surviving)
		}
	case batchSize < e.Count && (e.Surviving != nil || s.Cursor.SharesMessages(e.Index)):
		s.keptIndexesOf, mask = e.Index, nil
	default:
		s.keptIndexesOf = e.Index
	}
	s.acksBatchIndexes = s.acksBatchIndexes || len(mask) > 0
	return mask
}

// renumberFor exempts the entry that was sought only for the consumer that sought it, so that the next can ack it. s.mu is
// held.
func (s *Subscription) renumberFor(c *Consumer) {
	except := int64(-1)
	if c.Name == s.seeker {
		except = s.keptIndexesOf
	}
	if c.Renumber && c.View != nil {
		c.renumberedView = &renumbering{Log: c.View, except: except}
	}
	if r := s.renumberedLog; r != nil && except != r.except && (except >= 0 || len(s.core.members) == 0) {
		s.renumberedLog = &renumbering{Log: s.Log, except: except, sent: r.sent}
	}
}

// LastBatchIndex returns the batch index of an entry's last message, as the consumer is sent it.
func (c *Consumer) LastBatchIndex(e *storage.Entry) int32 {
	c.sub.mu.Lock()
	r := c.sub.renumberedLog
	c.sub.mu.Unlock()
	if c.View != nil {
		r = c.renumberedView
	}
	last := e.Count - 1
	for n, own := range survivors(e.Surviving) {
		last = int32(own)
		if r != nil && e.Index != r.except {
			last = int32(n)
		}
	}
	return last
}

// chunkReplay is how far a consumer has been sent the EarlierChunks of an entry.
type chunkReplay struct {
	index int64
	epoch uint64
	sent  int
}

// deliver gives an entry to the sink, and reports false if that is full. Any earlier chunks go first, under the entry's
// id, since a client drops an id that it has acked cumulatively. s.mu is held.
func (c *Consumer) deliver(d Delivery) bool {
	if d.EarlierChunks == nil {
		return c.Sink.Deliver(d)
	}
	r := &c.replay
	if r.index != d.Index || r.epoch != d.Epoch {
		*r = chunkReplay{index: d.Index, epoch: d.Epoch}
	}
	for ; r.sent < len(d.EarlierChunks); r.sent++ {
		chunk, earlier := *d.Entry, d
		chunk.Data, earlier.Entry = d.EarlierChunks[r.sent], &chunk
		if !c.Sink.Deliver(earlier) {
			return false
		}
	}
	if !c.Sink.Deliver(d) {
		return false
	}
	r.sent = 0
	return true
}
