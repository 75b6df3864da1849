package storage

import (
	"context"
	"math"
	"slices"
)

const (
	searchEntries = 1024
	searchBytes   = 1 << 20
)

// publishTime returns the time by which an entry is searched for. l.mu is held.
func (l *Log) publishTime(e *Entry) int64 {
	switch format := l.dedup.format; {
	case e.Kind != Message:
		return math.MinInt64
	case format == nil:
		return e.Time
	default:
		return format.PublishTime(e)
	}
}

// Search returns the index of the first message that was published at or after a time, or else the log's end.
func (l *Log) Search(ctx context.Context, millis int64) (int64, error) {
	return l.searchFrom(ctx, 0, millis)
}

// timeSearch is how far one has come.
type timeSearch struct {
	millis, from int64
	// An entry that has no sound copy is passed over, but it may come back. So it counts if the next one does.
	lostFrom, lostEnd int64
}

func (l *Log) searchFrom(ctx context.Context, from, millis int64) (int64, error) {
	l.mu.Lock()
	segments, end := slices.Clone(l.chain.segments), l.chain.end
	l.mu.Unlock()
	q := timeSearch{millis: millis, from: from}
	for _, s := range segments {
		if index, found, err := l.searchSegment(ctx, s, &q); found || err != nil {
			return min(index, end), err
		}
	}
	return end, nil
}

// searchSegment reads what the segment's index does not rule out, and extends the index by that.
func (l *Log) searchSegment(ctx context.Context, s *segment, q *timeSearch) (index int64, found bool, err error) {
	l.mu.Lock()
	stop := min(s.end(), l.chain.end)
	l.mu.Unlock()
	for {
		l.mu.Lock()
		next := s.Start + s.next(max(q.from, l.chain.first, s.Start)-s.Start, q.millis)
		l.mu.Unlock()
		if next >= stop {
			return 0, false, nil
		}
		entries, err := l.Read(ctx, next, int(min(stop-next, searchEntries)), searchBytes)
		if err != nil {
			runEnd, lost := l.LostRun(ctx, next)
			if !lost {
				return 0, false, err
			}
			if next != q.lostEnd {
				q.lostFrom = next
			}
			q.from, q.lostEnd = runEnd, runEnd
			continue
		}
		if len(entries) == 0 || entries[0].Index >= stop {
			return 0, false, nil // it has been trimmed
		}
		if index, found := l.firstPublished(&s.timeIndex, entries[0].Index-s.Start, entries, q.millis); found {
			if index == q.lostEnd {
				index = q.lostFrom
			}
			return index, true, nil
		}
		q.from = entries[len(entries)-1].Index + 1
	}
}

// firstPublished looks through a run of a ledger's entries from its nth, and adds to its index those that come next there.
func (l *Log) firstPublished(x *timeIndex, n int64, entries []Entry, millis int64) (index int64, found bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range entries {
		e := &entries[i]
		published := l.publishTime(e)
		if n+int64(i) == x.covered() {
			x.add(published, len(e.Data))
		}
		if !found && e.Kind == Message && published >= millis {
			index, found = e.Index, true
		}
	}
	return index, found
}

// Search is Log.Search, for the entries of the view.
func (v CompactedView) Search(ctx context.Context, millis int64) (int64, error) {
	l := v.log
	for from := int64(0); ; {
		c, boundary := v.parts()
		l.mu.Lock()
		n, end := c.next(c.before(from), millis), c.before(boundary)
		l.mu.Unlock()
		if n >= end {
			return l.searchFrom(ctx, boundary, millis)
		}
		entries, err := l.readSurvivors(ctx, c, n, min(end, n+searchEntries), searchBytes)
		if err != nil {
			if l.compacted.Load() == c {
				return 0, err
			}
			continue
		}
		if index, found := l.firstPublished(&c.timeIndex, n, entries, millis); found {
			return index, nil
		}
		from = entries[len(entries)-1].Index + 1
	}
}
