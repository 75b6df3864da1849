package storage

import (
	"context"
)

// Tally counts the messages in some entries, and their bytes.
type Tally struct {
	Messages int64 `json:"messages"`
	Bytes    int64 `json:"bytes"`
}

// Add counts one more entry.
func (t *Tally) Add(e *Entry) {
	if e.HasMessages() {
		t.Messages, t.Bytes = t.Messages+int64(e.Count), t.Bytes+int64(len(e.Data))
	}
}

func (t Tally) plus(more Tally) Tally { return Tally{t.Messages + more.Messages, t.Bytes + more.Bytes} }

// Point is a place among the entries that a log has numbered itself. The difference
// between two tallies is exactly what lies between their points.
type Point struct {
	// Sequence counts those entries before the point, across its origins, and Tally their messages.
	Sequence uint64
	Tally
	// Index is at or before the next such entry, and Time is that entry's, or zero if there is none.
	Index, Time int64
}

// End returns the point after the last entry.
func (rp *Replication) End() Point {
	rp.mu.Lock()
	defer rp.mu.Unlock()
	return rp.endPoint()
}

func (rp *Replication) endPoint() Point {
	return Point{Sequence: rp.origins.Own().Held(rp.summary.marks), Tally: rp.summary.tally, Index: rp.chain.end}
}

// Locate returns the point before the first of the log's own entries above a count
// that is still to be copied. It reads about a ledger at most, and less from an earlier point nearby.
func (rp *Replication) Locate(ctx context.Context, mark uint64, earlier Point) (Point, error) {
	const scanBytes = 1 << 20
	own := rp.origins.Own()
	for at, count := earlier, 1; ; count = min(4*count, 4096) {
		rp.mu.Lock()
		from, end := rp.readStartAfter(own.after(mark)), rp.endPoint()
		if from < end.Index {
			if s := rp.chain.segmentOf(from); at.Index <= s.Start || at.Sequence > mark && at.Index > from {
				at = Point{Index: s.Start, Tally: s.Before}
			}
		}
		rp.mu.Unlock()
		if from == end.Index || at.Index >= end.Index {
			return end, nil
		}
		entries, err := rp.reader.Read(ctx, at.Index, count, scanBytes)
		if err != nil {
			return Point{}, err
		}
		for i := range entries {
			e := &entries[i]
			if e.Index != at.Index {
				break // they were trimmed meanwhile
			}
			if sequence, is := own.Count(e.Origin, e.Sequence); is {
				if sequence > mark && e.Index >= from {
					at.Sequence, at.Time = sequence-1, e.Time
					return at, nil
				}
				at.Sequence = sequence
				at.Add(e)
			}
			at.Index++
		}
	}
}
