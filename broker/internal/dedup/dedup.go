// Package dedup takes out of a producer's entries the messages that its topic already holds.
//
// A log drops an entry whose first sequence id is not above the last of the entry before. That is right for a
// client library, which resends the same batches. An application that sends its messages again has them batched
// anew, and what a SEND shows of a batch depends on the client:
//
//	Java                             the first id and the last
//	C++, and Java batching by key    the last
//	Go                               the first
//
// Batching by key also interleaves the ids of batches. So a batch is opened unless its SEND shows that it follows on
// from the one before, and a message is taken out only on the evidence of ids that were seen to be stored.
//
// That is a Filter, which goes by one region's ids. A Session decides whether those hold for a producer.
package dedup

import (
	"context"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/sequence"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// batchesToVerify is how many batches in a row must have consecutive ids, after one that had not, before the ids in
	// a SEND are trusted without opening its batch. A wrong guess costs a read from the log.
	batchesToVerify = 64
	// logReadTimeout allows for the log giving up on a batch that it cannot read.
	logReadTimeout = 25 * time.Second
	// A batch that is compressed again may grow. It may not beyond this, or a consumer could refuse its frame.
	maxRewrittenSize = 1 << 20
)

type Outcome int

const (
	// Unchanged is an entry that the log stores as it came, or drops as a duplicate.
	Unchanged Outcome = iota
	// Filtered is a batch of which only the new messages are left.
	Filtered
	// Unsplittable is a batch that is stored as it came, though some of its messages may be stored already.
	Unsplittable
)

// sendIDKind says which id of a batch a client puts in its SEND.
type sendIDKind int

const (
	sendIDUnknown sendIDKind = iota
	sendIDFirst
	sendIDLast
	sendIDNone // its batches cannot be opened, or their messages have no ids
)

// Filter serves one attachment of a producer, and one goroutine.
type Filter struct {
	ProducerInfo
	log            *storage.Producers
	lastIDAtAttach int64

	sendID sendIDKind
	// last is the highest id shown by a SEND that came in order. The Go client lets
	// a delayed or addressed message overtake the batch that it is filling.
	last int64
	// highest is the highest id stored. highestEstimated says that this assumes the latest batch's ids to be
	// consecutive.
	highest             int64
	highestEstimated    bool
	batchesLeftToVerify int
	// skippedByKey says that ids have been skipped, perhaps by a batch by key. Those may still be to come.
	skippedByKey bool
	// dropped counts the entries that were duplicates.
	dropped int
}

// New returns the filter of a producer whose earlier appends have their outcomes.
func New(ctx context.Context, log *storage.Producers, producer ProducerInfo) (*Filter, error) {
	stored, err := log.StoredIDs(ctx, producer.Name)
	if err != nil {
		return nil, err
	}
	f := &Filter{
		ProducerInfo: producer, log: log,
		last: stored.Last, highest: max(stored.Last, stored.Highest()), skippedByKey: !producer.GoClient && len(stored.Ranges) > 1,
	}
	f.lastIDAtAttach = f.highest
	if stored.Estimated && !f.GoClient {
		f.lastIDAtAttach = stored.Last
	}
	return f, nil
}

// LastID returns the highest id that was stored when the producer attached. Any goroutine may call it.
func (f *Filter) LastID() int64 { return f.lastIDAtAttach }

// Apply readies an entry for its log, given the ids in its SEND. It may take messages out of it.
// It blocks only if the entry may overlap what is stored.
func (f *Filter) Apply(e *storage.Entry, m *wire.Metadata, id, highestID int64) (Outcome, error) {
	e.Producer, e.ProducerFirst, e.ProducerLast = f.Name, id, max(id, highestID)
	if m.Partial() {
		// The chunks of a message share a sequence id, which only the last uses up.
		e.ProducerLast, e.SequenceIDs = id-1, &sequence.Set{}
	}
	if id < 0 || f.acceptIfNext(e, m) {
		return Unchanged, nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), logReadTimeout)
	defer cancel()
	if e.Count == 1 {
		return Unchanged, f.applyToMessage(ctx, e, m)
	}
	return f.applyToBatch(ctx, e, m)
}

func bypassesBatching(m *wire.Metadata) bool {
	return !m.Batched && (m.DeliverAt > 0 || len(m.ReplicateTo) > 0)
}

// interleaves reports whether the producer may be batching by key. Java sends a batch of one as a plain message.
func (f *Filter) interleaves() bool { return f.sendID == sendIDLast && f.batchesLeftToVerify > 0 }

// mayBeBatchByKey reports whether a plain message may be a batch of one from a producer that batches by key.
func (f *Filter) mayBeBatchByKey(e *storage.Entry, m *wire.Metadata) bool {
	if !f.JavaClient || m.Chunks > 1 {
		return false
	}
	h, err := batch.ReadHeader(e.Data)
	return err == nil && (h.Key != nil || h.OrderingKey != nil)
}

// beyondResends reports whether a batch can no longer have an id that was stored before the producer attached.
// Batching by key can put one in a batch whose size and last id look as if it followed on.
func (f *Filter) beyondResends() bool {
	return f.lastIDAtAttach < 0 || f.highest-f.lastIDAtAttach > sequence.MaxRanges
}

// acceptIfNext accepts an entry without reading anything if its SEND shows that it is new, and reports whether it did.
func (f *Filter) acceptIfNext(e *storage.Entry, m *wire.Metadata) bool {
	id, count := e.ProducerFirst, int64(e.Count)
	if id <= f.highest || f.highestEstimated && id != f.highest+1 {
		return false
	}
	switch trusted := f.batchesLeftToVerify == 0; {
	case m.Partial():
		return true
	case bypassesBatching(m):
		if f.highestEstimated {
			return false
		}
		f.highest = id
		return true
	case count == 1:
		f.skippedByKey = f.skippedByKey || id-1 > f.highest && f.mayBeBatchByKey(e, m)
		e.InOrder, f.highest, f.highestEstimated = !m.Batched && !f.interleaves() && !f.skippedByKey, id, false
	case e.ProducerLast > id:
		e.InOrder, f.highest, f.highestEstimated = true, e.ProducerLast, false
	case m.Encrypted || f.sendID == sendIDNone:
		e.SequenceIDs, f.highest, f.highestEstimated = f.estimate(e), id, false
	case trusted && f.sendID == sendIDFirst && id == f.highest+1 && !f.skippedByKey:
		e.InOrder, f.highest, f.highestEstimated = true, consecutive(id, e.Count).Last, true
	case trusted && f.sendID == sendIDLast && id-f.highest == count && f.beyondResends():
		e.InOrder, f.highest = true, id
	default:
		return false
	}
	f.last = e.ProducerLast
	return true
}

// estimate returns the ids of a batch that cannot be opened.
func (f *Filter) estimate(e *storage.Entry) *sequence.Set {
	if f.GoClient {
		return estimate(e.ProducerFirst, e.Count)
	}
	return &sequence.Set{Ranges: []sequence.Range{{First: e.ProducerFirst, Last: e.ProducerLast}}}
}

// lookUp asks the log, and has it refuse the entry if the answer no longer holds by then.
func (f *Filter) lookUp(ctx context.Context, e *storage.Entry) (storage.StoredIDs, error) {
	stored, err := f.log.StoredIDs(ctx, f.Name)
	if err == nil {
		// The last batch was guessed to have no gap, and this entry fills one. The log must not forget that batch unopened.
		f.skippedByKey = f.skippedByKey || f.highestEstimated && e.ProducerFirst > f.last && e.ProducerFirst < stored.Highest()
		e.ProducerRevision, f.highest, f.highestEstimated = stored.Revision, max(stored.Last, stored.Highest()), false
		if stored.Estimated {
			f.highest = stored.Last
		}
	}
	return stored, err
}

// trusts reports whether the stored ids above the last one shown tell a duplicate from a new message.
func (f *Filter) trusts(stored *storage.StoredIDs) bool {
	return !stored.Estimated && (!stored.Replayed || !f.KeptCounting)
}

// markDuplicate has the log answer that an entry is a duplicate, once the original is safe.
func (f *Filter) markDuplicate(e *storage.Entry, stored *storage.StoredIDs) {
	f.dropped++
	e.ProducerFirst, e.ProducerLast = stored.Last, stored.Last
}

// markForStorage has the log take an entry whose ids are not those that its SEND shows, or are not in order.
// A first id above the last tells whoever replays the log to open the entry.
func markForStorage(e *storage.Entry, stored *storage.StoredIDs, ids *sequence.Set) {
	e.ProducerLast = max(e.ProducerLast, stored.Last)
	e.ProducerFirst, e.SequenceIDs = e.ProducerLast+1, ids
}

func (f *Filter) applyToMessage(ctx context.Context, e *storage.Entry, m *wire.Metadata) error {
	id := e.ProducerFirst
	stored, err := f.lookUp(ctx, e)
	if err != nil {
		return err
	}
	// Where batches go in the order of their last ids, one that is missing may come after higher ones. An application
	// that died in the middle of a flush may resend it in any form, before anything has shown that it batches by key.
	horizon := stored.Horizon
	switch {
	case f.GoClient && m.Batched:
		horizon = f.sentBelow(&stored, id)
	case f.GoClient || !m.Batched && !f.interleaves() && id >= f.lastIDAtAttach:
		horizon = f.last + 1
	}
	if id <= f.last && id < horizon || stored.Contains(id) && (id <= stored.Last || f.trusts(&stored)) {
		f.markDuplicate(e, &stored)
		return nil
	}
	if m.Partial() {
		if id <= stored.Last {
			markForStorage(e, &stored, e.SequenceIDs)
		}
		return nil
	}
	if id <= stored.Last {
		markForStorage(e, &stored, sequence.Of(id))
	}
	f.highest = max(f.highest, id)
	if !bypassesBatching(m) {
		f.last = max(f.last, id)
	}
	return nil
}

func (f *Filter) applyToBatch(ctx context.Context, e *storage.Entry, m *wire.Metadata) (Outcome, error) {
	// The log may open batches too, so this one is not kept open meanwhile.
	ids, err := idsInside(ctx, e.Data)
	if err != nil {
		return Unchanged, err
	}
	switch id := e.ProducerFirst; {
	case ids != nil && ids[0] == id:
		f.sendID = sendIDFirst
	case ids != nil && ids[len(ids)-1] == id:
		f.sendID = sendIDLast
	default:
		if m.PlainSize <= batch.MaxSize {
			f.sendID = sendIDNone
		}
		return f.applyToOpaqueBatch(ctx, e)
	}

	all := setOf(ids)
	if len(all.Ranges) > 1 || f.highest >= 0 && all.Ranges[0].First != f.highest+1 {
		f.batchesLeftToVerify = batchesToVerify
	} else if f.batchesLeftToVerify > 0 {
		f.batchesLeftToVerify--
	}
	if !f.highestEstimated && slices.Min(ids) > f.highest {
		e.SequenceIDs = all
		f.last, f.highest = e.ProducerLast, all.Highest()
		return Unchanged, nil
	}
	stored, err := f.lookUp(ctx, e)
	if err != nil {
		return Unchanged, err
	}
	if stored.Estimated {
		return f.applyToOpaqueBatch(ctx, e)
	}
	return f.removeDuplicates(ctx, e, &stored, ids)
}

// removeDuplicates leaves in a batch the messages that are new.
func (f *Filter) removeDuplicates(ctx context.Context, e *storage.Entry, stored *storage.StoredIDs, ids []int64) (Outcome, error) {
	// A batch that overlaps what is remembered is taken to overlap what is forgotten too. One
	// that does not can have lower ids only because its key's turn came late.
	repeats := e.ProducerFirst <= f.last ||
		(f.trusts(stored) || e.ProducerFirst <= stored.Last) && slices.ContainsFunc(ids, stored.Contains)
	horizon := stored.Horizon
	if f.sendID == sendIDFirst {
		horizon = f.sentBelow(stored, e.ProducerFirst)
	}
	return f.keepOnly(ctx, e, stored, ids, func(i int) bool { return !repeats || ids[i] >= horizon && !stored.Contains(ids[i]) })
}

// sentBelow returns the id below which all count as stored, for a client that sends batches in the order of their first
// ids. id is that of the batch in hand.
func (f *Filter) sentBelow(stored *storage.StoredIDs, id int64) int64 {
	below := f.last + 1
	// The last id of an earlier attachment may be that of a message which overtook this batch. Then only the ids up to
	// the first that is remembered are certain.
	if f.GoClient && id < f.lastIDAtAttach {
		if stored.Horizon == 0 {
			return 0
		}
		if at := slices.IndexFunc(stored.Ranges, func(r sequence.Range) bool { return r.Last >= stored.Horizon }); at >= 0 {
			below = min(below, stored.Ranges[at].First)
		}
	}
	return max(below, stored.Horizon)
}

// keepOnly leaves in a batch, which has some ids, the messages that isNew chooses.
func (f *Filter) keepOnly(ctx context.Context, e *storage.Entry, stored *storage.StoredIDs, ids []int64, isNew func(int) bool) (Outcome, error) {
	var kept []int64
	for i, id := range ids {
		if isNew(i) {
			kept = append(kept, id)
		}
	}
	fresh, count := setOf(kept), int32(len(kept))
	if count == 0 {
		f.markDuplicate(e, stored)
		return Unchanged, nil
	}
	f.last, f.highest = max(f.last, e.ProducerLast), max(f.highest, fresh.Highest())
	if count == e.Count {
		e.SequenceIDs = fresh
		if e.ProducerFirst <= stored.Last {
			markForStorage(e, stored, fresh)
		}
		return Unchanged, nil
	}

	b, err := batch.Open(ctx, e.Data)
	if err != nil {
		return Unchanged, err
	}
	defer b.Close()
	data, err := b.Select(isNew)
	if err != nil {
		return Unchanged, err
	}
	markForStorage(e, stored, fresh)
	if len(data) > max(len(e.Data), maxRewrittenSize) {
		return Unsplittable, nil
	}
	e.Data, e.Count = data, count
	return Filtered, nil
}

// applyToOpaqueBatch takes a batch whose ids cannot be compared. It is dropped only if none of its messages can be new.
func (f *Filter) applyToOpaqueBatch(ctx context.Context, e *storage.Entry) (Outcome, error) {
	stored, err := f.lookUp(ctx, e)
	if err != nil {
		return Unchanged, err
	}
	ids, outcome := f.estimate(e), Unchanged
	span := ids.Ranges[0]
	if repeats := e.ProducerFirst <= f.last || e.ProducerFirst <= stored.Last && stored.Contains(e.ProducerFirst); repeats {
		remembered := sequence.Range{First: max(span.First, stored.Horizon), Last: span.Last}
		if span.Last < stored.Horizon || stored.Covers(remembered) || !f.GoClient && span.Last <= stored.Last {
			f.markDuplicate(e, &stored)
			return Unchanged, nil
		}
		outcome = Unsplittable
	}
	f.last, f.highest = max(f.last, e.ProducerLast), max(f.highest, e.ProducerLast)
	e.SequenceIDs = ids
	if e.ProducerFirst <= stored.Last {
		markForStorage(e, &stored, ids)
	}
	return outcome, nil
}
