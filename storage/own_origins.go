package storage

import (
	"math"
	"slices"
)

// OwnOrigins are the origins under which a log has numbered entries itself, oldest first. The last is the
// present one. The entries of all of them are counted as one series, in which lag and receipts are reckoned.
// That count holds only while the log stays open. The list is never changed.
type OwnOrigins []OwnOrigin

// OwnOrigin is an origin, and the last number that the log gave out under it. Higher ones are copies: they were
// written after the point to which the log was put back.
type OwnOrigin struct {
	Origin
	Last uint64
}

// FirstOrigin returns the list of a log that has had only one origin.
func FirstOrigin(origin Origin) OwnOrigins { return OwnOrigins{{origin, math.MaxUint64}} }

// Current returns the origin of the entries that producers append.
func (own OwnOrigins) Current() Origin { return own[len(own)-1].Origin }

// Replaced returns the list after the present origin has ended at a number, and another incarnation has begun.
func (own OwnOrigins) Replaced(last, incarnation uint64) OwnOrigins {
	next, present := slices.Clone(own[:len(own)-1]), own.Current()
	if last > 0 {
		next = append(next, OwnOrigin{present, last})
	}
	return append(next, FirstOrigin(Origin{Region: present.Region, Incarnation: incarnation})...)
}

// Last returns the highest number of an origin that is the log's own, or zero.
func (own OwnOrigins) Last(origin Origin) uint64 {
	for _, o := range own {
		if o.Origin == origin {
			return o.Last
		}
	}
	return 0
}

// Count returns how many of the log's own entries there are up to a number, and whether that number is one of them.
func (own OwnOrigins) Count(origin Origin, number uint64) (count uint64, is bool) {
	for _, o := range own {
		if o.Origin == origin {
			return count + min(number, o.Last), number <= o.Last
		}
		count += o.Last
	}
	return 0, false
}

// Held returns how many of the log's own entries, from the first on, some marks cover.
func (own OwnOrigins) Held(marks Marks) (count uint64) {
	for _, o := range own {
		if mark := marks[o.Origin]; mark < o.Last {
			return count + mark
		}
		count += o.Last
	}
	return count
}

// Highest returns the count up to the latest of the log's own entries that some marks name.
func (own OwnOrigins) Highest(marks Marks) (count uint64) {
	for _, o := range slices.Backward(own) {
		if mark := marks[o.Origin]; mark > 0 {
			count, _ = own.Count(o.Origin, mark)
			break
		}
	}
	return count
}

// after returns the origin of the entry that follows a count, and the number before that entry's.
func (own OwnOrigins) after(count uint64) (Origin, uint64) {
	for _, o := range own[:len(own)-1] {
		if count < o.Last {
			return o.Origin, count
		}
		count -= o.Last
	}
	return own.Current(), count
}

// Own returns the origins under which the log has numbered entries.
func (l *Log) Own() OwnOrigins { return *l.own.Load() }

// StartedHere reports whether an entry is local or was numbered by this log, and so is no copy.
func (l *Log) StartedHere(e *Entry) bool {
	_, own := l.Own().Count(e.Origin, e.Sequence)
	return own || e.Local
}

// tallyOrigin returns the origin that summary.add is to take for the log's own, for an entry that is replayed.
func (l *Log) tallyOrigin(e *Entry) Origin {
	if !e.Local && l.StartedHere(e) {
		return e.Origin
	}
	return l.Origin()
}

// PendingMark returns where the mark of an origin will be once the appends under way are stored.
func (l *Log) PendingMark(origin Origin) uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.pendingMark(origin)
}
