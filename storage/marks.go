package storage

import (
	"cmp"
	"encoding/binary"
	"iter"
	"slices"

	"github.com/geminga-mq/geminga/internal/stored"
)

// Marks holds the highest sequence number of each origin that a log has. An origin that it does not name has zero.
//
// Every replication frame has several, mostly of one or two origins. So they are a sorted list, which takes a tenth of
// a map's memory and no hashing. As with append, a copy may or may not see a later change: use Clone.
type Marks []originMark

type originMark struct {
	origin Origin
	mark   uint64
}

// MarkOf returns the marks of one origin.
func MarkOf(origin Origin, mark uint64) Marks { return Marks{{origin, mark}} }

// compare goes by the incarnation first, which nearly always decides.
func (m originMark) compare(origin Origin) int {
	if m.origin.Incarnation != origin.Incarnation {
		return cmp.Compare(m.origin.Incarnation, origin.Incarnation)
	}
	return cmp.Compare(m.origin.Region, origin.Region)
}

// Lookup returns an origin's mark, and whether the origin is named.
func (m Marks) Lookup(origin Origin) (mark uint64, named bool) {
	if i, named := slices.BinarySearchFunc(m, origin, originMark.compare); named {
		return m[i].mark, true
	}
	return 0, false
}

func (m Marks) Of(origin Origin) uint64 {
	mark, _ := m.Lookup(origin)
	return mark
}

func (m Marks) All() iter.Seq2[Origin, uint64] {
	return func(yield func(Origin, uint64) bool) {
		for _, each := range m {
			if !yield(each.origin, each.mark) {
				return
			}
		}
	}
}

// Origins returns those that are named, in the order of Origin.Compare.
func (m Marks) Origins() (origins []Origin) {
	for _, each := range m {
		origins = append(origins, each.origin)
	}
	slices.SortFunc(origins, Origin.Compare)
	return origins
}

func (m Marks) Equal(other Marks) bool { return slices.Equal(m, other) }

func (m Marks) Clone() Marks { return slices.Clone(m) }

// Without returns a copy that leaves some out.
func (m Marks) Without(leaveOut func(Origin, uint64) bool) Marks {
	return slices.DeleteFunc(m.Clone(), func(each originMark) bool { return leaveOut(each.origin, each.mark) })
}

func (m *Marks) Set(origin Origin, mark uint64) {
	if i, named := slices.BinarySearchFunc(*m, origin, originMark.compare); named {
		(*m)[i].mark = mark
	} else {
		*m = slices.Insert(*m, i, originMark{origin, mark})
	}
}

// Raise is Set, unless the origin's mark is higher.
func (m *Marks) Raise(origin Origin, mark uint64) { m.Set(origin, max(m.Of(origin), mark)) }

// Append encodes the marks as a list of: origin | number.
func (m Marks) Append(dst []byte, appendOrigin func([]byte, Origin) []byte) []byte {
	return stored.AppendList(dst, m, func(dst []byte, each originMark) []byte {
		return binary.AppendUvarint(appendOrigin(dst, each.origin), each.mark)
	})
}

// ReadMarks reads what Append wrote, in any order. The marks are never nil.
func ReadMarks(fields *stored.Fields, readOrigin func() Origin) Marks {
	marks := stored.ReadList(fields, func() originMark { return originMark{readOrigin(), fields.Uint()} })
	if marks == nil {
		return Marks{}
	}
	slices.SortFunc(marks, func(a, b originMark) int { return a.compare(b.origin) })
	return slices.CompactFunc(marks, func(a, b originMark) bool { return a.origin == b.origin })
}

// append and readMarks are for the form in which a log stores an origin.
func (m Marks) append(dst []byte) []byte {
	return m.Append(dst, func(dst []byte, o Origin) []byte { return o.append(dst) })
}

func readMarks(fields *stored.Fields) Marks {
	return ReadMarks(fields, func() Origin { return readOrigin(fields) })
}
