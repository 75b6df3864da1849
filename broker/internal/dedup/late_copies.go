package dedup

import (
	"context"
	"slices"

	"github.com/geminga-mq/geminga/storage"
)

const (
	// maxComparisons bounds how often one batch is compared again, so that a stream of copies cannot hold it back.
	maxComparisons = 16
	// maxMisses is how many comparisons in a row may find nothing, before the copies are taken for another application's.
	maxMisses = 64
)

// lateCopies follows the copies of a producer's earlier messages that reach the log after it has attached, as they do
// while a region catches up.
type lateCopies struct {
	// passed is the log's count of copies when the producer was last seen to be beyond them all.
	passed uint64
	misses int
	// These are about the entry that Apply last readied. mayOverlap says that it is a batch that is to be stored.
	mayOverlap  bool
	compared    uint64
	comparisons int
}

// Append gives the log the entry that Apply last readied. It does nothing and reports false if the log has
// taken copies that the entry has not been compared with. Call CompareAgain then, and try again.
func (s *Session) Append(to *storage.Appender, e storage.Entry, done func(storage.Position, error)) bool {
	if c := &s.late; c.mayOverlap && c.comparisons < maxComparisons && c.misses < maxMisses {
		return to.AppendIfCompared(e, c.compared, done)
	}
	to.Append(e, done)
	return true
}

// CompareAgain takes out of a batch that Append has refused the messages whose ids and content are in usable copies,
// and adds that to the batch's verdict.
func (s *Session) CompareAgain(e *storage.Entry, v *Verdict, usable func(storage.Origin) bool) error {
	ctx, cancel := context.WithTimeout(context.Background(), logReadTimeout)
	defer cancel()
	copies, highest, err := s.log.AwaitCopies(ctx, s.Name)
	if err != nil {
		return err
	}
	digests, err := Format{}.Digests(ctx, e)
	if err != nil {
		return err
	}
	c := &s.late
	c.compared, c.comparisons, c.misses = copies, c.comparisons+1, c.misses+1
	if len(digests) != int(e.Count) {
		c.mayOverlap = false // it cannot be split
		return nil
	}
	ids := make([]int64, len(digests))
	for i, d := range digests {
		ids[i] = d.ID
	}
	if slices.Min(ids) > highest {
		c.passed = copies
		return nil
	}
	copied, found := make([]bool, len(ids)), 0
	for i, o := range s.log.Compare(ctx, e, digests, storage.Explicit).Originals {
		if o.Found && o.Sequence != 0 && usable(o.Origin) {
			copied[i], found, c.misses = true, found+1, 0
			v.dependOn(o.Origin, o.Sequence)
		}
	}
	// The log makes a duplicate copy of a batch that has nothing new.
	if found > 0 && found < len(ids) {
		e.InOrder = false
		var outcome Outcome
		outcome, err = s.filter.keepOnly(ctx, e, &storage.StoredIDs{Last: e.ProducerLast}, ids, func(i int) bool { return !copied[i] })
		if v.Outcome != Filtered {
			v.Outcome = outcome
		}
	}
	return err
}
