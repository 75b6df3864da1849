package storage

import (
	"context"
)

// MessageCount counts the messages in some entries, and their bytes.
type MessageCount struct {
	Messages int64 `json:"messages"`
	Bytes    int64 `json:"bytes"`
}

// Add counts one more entry.
func (t *MessageCount) Add(e *Entry) {
	if e.HasMessages() {
		t.Messages, t.Bytes = t.Messages+int64(e.Count), t.Bytes+int64(len(e.Data))
	}
}

func (t MessageCount) plus(more MessageCount) MessageCount {
	return MessageCount{t.Messages + more.Messages, t.Bytes + more.Bytes}
}

// OwnOffset is a place among the entries that a log has numbered itself. The difference
// between two counts is exactly what lies between their offsets.
type OwnOffset struct {
	// Sequence counts those entries before the offset, across its origins, and MessageCount their messages.
	Sequence uint64
	MessageCount
	// Index is at or before the next such entry, and Time is that entry's, or zero if there is none.
	Index, Time int64
}

// End returns the offset after the last entry.
func (rp *Replication) End() OwnOffset {
	rp.mu.Lock()
	defer rp.mu.Unlock()
	return rp.endOffset()
}

func (rp *Replication) endOffset() OwnOffset {
	return OwnOffset{Sequence: rp.origins.Own().Held(rp.summary.marks), MessageCount: rp.summary.ownCount, Index: rp.chain.end}
}

// Locate returns the offset before the first of the log's own entries above a count
// that is still to be copied. It reads about a ledger at most, and less from an earlier offset nearby.
func (rp *Replication) Locate(ctx context.Context, mark uint64, earlier OwnOffset) (OwnOffset, error) {
	const scanBytes = 1 << 20
	own := rp.origins.Own()
	for at, count := earlier, 1; ; count = min(4*count, 4096) {
		rp.mu.Lock()
		from, end := rp.readStartAfter(own.after(mark)), rp.endOffset()
		if from < end.Index {
			if s := rp.chain.segmentOf(from); at.Index <= s.Start || at.Sequence > mark && at.Index > from {
				at = OwnOffset{Index: s.Start, MessageCount: s.Before}
			}
		}
		rp.mu.Unlock()
		if from == end.Index || at.Index >= end.Index {
			return end, nil
		}
		entries, err := rp.reader.Read(ctx, at.Index, count, scanBytes)
		if err != nil {
			return OwnOffset{}, err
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
