package storage

import (
	"cmp"
	"fmt"
	"slices"
	"sort"

	"github.com/geminga-mq/geminga/internal/stored"
)

var segmentFormat = stored.Format{Name: "log segment record", Version: 1}

// segment is one ledger of a log. Until it is sealed, its record holds only the first three fields.
type segment struct {
	Ledger int64 `json:"ledger"`
	// Start is the index of its first entry.
	Start int64 `json:"start"`
	// Before counts the log's own numbered entries before that one.
	Before Tally `json:"before,omitzero"`

	Sealed  bool  `json:"sealed,omitempty"`
	Entries int64 `json:"entries,omitempty"`
	Bytes   int64 `json:"bytes,omitempty"`
	// Written is when its last entry was, in Unix milliseconds.
	Written int64 `json:"written,omitempty"`
	// Newest is the highest Time of its entries, or zero if it was recovered.
	Newest int64 `json:"newest,omitempty"`
	// Marks are the log's marks after its last entry, encoded as in a snapshot.
	Marks []byte `json:"marks,omitempty"`
	timeIndex

	// endUnknown says that it has just been recovered, and may have had more entries.
	endUnknown bool
}

func (s *segment) end() int64 { return s.Start + s.Entries }

func (s *segment) part() string { return fmt.Sprintf("%s%019d", segmentPart, s.Ledger) }

// marks returns those of a sealed segment.
func (s *segment) marks() Marks {
	fields := stored.Read(s.Marks)
	return readMarks(&fields)
}

// chain is a log's segments, oldest first, and the indexes that they hold.
type chain struct {
	segments   []*segment
	first, end int64
}

// segmentOf returns the segment of an index, which is between first and end.
func (c *chain) segmentOf(index int64) *segment {
	return c.segments[sort.Search(len(c.segments), func(i int) bool { return c.segments[i].end() > index })]
}

func (c *chain) positionOf(index int64) Position {
	index = min(index, c.end-1)
	switch {
	case index >= c.first:
		s := c.segmentOf(index)
		return Position{Ledger: s.Ledger, Entry: index - s.Start}
	case len(c.segments) > 0:
		return Position{Ledger: c.segments[0].Ledger, Entry: -1}
	}
	return Position{Ledger: -1, Entry: -1}
}

// indexOf returns the index of the first entry at or after a position.
func (c *chain) indexOf(p Position) (index int64, exact bool) {
	i, found := slices.BinarySearchFunc(c.segments, p.Ledger, func(s *segment, id int64) int { return cmp.Compare(s.Ledger, id) })
	if i == len(c.segments) {
		return c.end, false
	}
	s := c.segments[i]
	if !found || p.Entry < 0 {
		return s.Start, false
	}
	return s.Start + min(p.Entry, s.Entries), p.Entry < s.Entries
}

// IndexSince returns an index before which no entry has a Time at or after the given one.
// It is the start of the ledger that has the first such entry, or of an earlier one that was recovered.
func (l *Log) IndexSince(millis int64) int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.chain.segments {
		if cmp.Or(s.Newest, s.Written) >= millis {
			return s.Start
		}
	}
	return l.chain.end
}

// bytesFrom estimates the size of the entries from an index on, taking those of a ledger to be alike.
func (c *chain) bytesFrom(index int64) (size int64) {
	for _, s := range slices.Backward(c.segments) {
		if s.Start >= index {
			size += s.Bytes
			continue
		}
		if s.end() > index {
			size += int64(float64(s.Bytes) * float64(s.end()-index) / float64(s.Entries))
		}
		break
	}
	return size
}
