package storage

import (
	"errors"
	"maps"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/acks"
)

// SequenceSet is a set of entries, and of parts of batches, by origin and sequence number.
// Unlike indexes, these mean the same in every region. The zero value is empty.
// It is not safe for concurrent use, and a copy shares its contents.
type SequenceSet struct{ sets map[Origin]*acks.Set }

// firstSequence is what an origin gives its first entry.
const firstSequence = 1

// SequencesThrough returns every number up to some marks.
func SequencesThrough(marks Marks) (n SequenceSet) {
	for origin, mark := range marks.All() {
		n.Add(origin, firstSequence, mark)
	}
	return n
}

// of returns an origin's set, for reading.
func (n SequenceSet) of(origin Origin) *acks.Set {
	if set := n.sets[origin]; set != nil {
		return set
	}
	return acks.From(firstSequence)
}

func (n *SequenceSet) put(origin Origin, set *acks.Set) {
	if set != nil && (set.Floor() != firstSequence || set.HasAcksAboveFloor()) {
		setKey(&n.sets, origin, set)
	}
}

// Add adds an origin's numbers from first to last.
func (n *SequenceSet) Add(origin Origin, first, last uint64) {
	set := n.of(origin)
	set.AckRange(int64(first), int64(last)+1)
	n.put(origin, set)
}

// AddPart adds the messages of a batch that have a 0 in remaining.
func (n *SequenceSet) AddPart(origin Origin, number uint64, remaining []uint64) {
	set := n.of(origin)
	set.AckPart(int64(number), remaining)
	n.put(origin, set)
}

func (n *SequenceSet) AddAll(other SequenceSet) {
	for origin, theirs := range other.sets {
		set := n.of(origin)
		set.Union(theirs)
		n.put(origin, set)
	}
}

func (n SequenceSet) Empty() bool { return len(n.sets) == 0 }

// Has reports whether the set has the whole of an entry.
func (n SequenceSet) Has(origin Origin, number uint64) bool {
	set := n.sets[origin]
	return set != nil && set.Acked(int64(number))
}

func (n SequenceSet) Remaining(origin Origin, number uint64) []uint64 {
	if set := n.sets[origin]; set != nil {
		return set.Remaining(int64(number))
	}
	return nil
}

// Floors returns the number up to which the set has all of each origin's.
func (n SequenceSet) Floors() Marks {
	floors := Marks{}
	for origin, set := range n.sets {
		floors.Set(origin, uint64(set.Floor()-1))
	}
	return floors
}

// Highest returns the last number of each origin that the set has any part of.
func (n SequenceSet) Highest() Marks {
	highest := make(Marks, 0, len(n.sets))
	for origin, set := range n.sets {
		highest.Set(origin, uint64(set.Last()))
	}
	return highest
}

// Footprint returns about how many bytes of memory a replicated subscription spends on these acks, beyond their floors.
func (n SequenceSet) Footprint() (bytes int64) {
	for _, set := range n.sets {
		bytes += set.Footprint()
	}
	return replicatedAckCopies * bytes
}

func (n SequenceSet) HasAcksAboveFloor(origin Origin) bool { return n.of(origin).HasAcksAboveFloor() }

// With returns what is in either set.
func (n SequenceSet) With(other SequenceSet) (both SequenceSet) {
	both.AddAll(n)
	both.AddAll(other)
	return both
}

// Beyond returns a part of n that has all which another set lacks. It is empty if that lacks nothing.
func (n SequenceSet) Beyond(other SequenceSet) (news SequenceSet) {
	for origin, set := range n.sets {
		news.put(origin, set.Beyond(other.of(origin), firstSequence))
	}
	return news
}

// Common returns the whole entries that are in both sets.
func (n SequenceSet) Common(other SequenceSet) (both SequenceSet) {
	for origin, set := range n.sets {
		both.put(origin, set.Common(other.of(origin)))
	}
	return both
}

// Without returns the set less those of an origin's numbers, from first to last, that another set has any part of.
func (n SequenceSet) Without(other SequenceSet, origin Origin, first, last uint64) SequenceSet {
	theirs := other.of(origin)
	last = min(last, uint64(theirs.Last()))
	if first > last {
		return n
	}
	dropped := indexRange(int64(first), int64(last)+1)
	dropped.AndNot(theirs.Unacked(int64(first), int64(last)+1))
	for number := range theirs.Partial() {
		if first <= uint64(number) && uint64(number) <= last {
			dropped.Add(uint64(number))
		}
	}
	rest, set := SequenceSet{sets: maps.Clone(n.sets)}, n.of(origin).Clone()
	set.Unack(dropped)
	delete(rest.sets, origin)
	rest.put(origin, set)
	return rest
}

// Append encodes the set as a list of: region | u64 incarnation | size, the numbers as a cursor stores indexes.
func (n SequenceSet) Append(dst []byte) []byte {
	dst = stored.AppendInt(dst, int64(len(n.sets)))
	for origin, set := range n.sets {
		dst = stored.AppendBytes(origin.append(dst), set.Whole())
	}
	return dst
}

func ReadSequenceSet(fields *stored.Fields) (n SequenceSet, err error) {
	for range fields.Count() {
		origin, set := readOrigin(fields), acks.From(firstSequence)
		if err := errors.Join(set.Merge(fields.Bytes()), fields.Err()); err != nil {
			return SequenceSet{}, err
		}
		n.put(origin, set)
	}
	return n, fields.Err()
}
