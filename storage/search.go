package storage

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"
)

const (
	searchEntries = 1024
	searchBytes   = 1 << 20

	// A ledger has no timeIndex if it was recovered, or written by a node of version 1, until a search has read it.
	// One reads so many bytes of those that were written before the time that it looks for, the newest first.
	unindexedBudget = 256 << 20
	// clockMargin is how far ahead of the broker's a producer's clock may then be, unless it always is.
	clockMargin = 5 * time.Second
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

func (l *Log) searchFrom(ctx context.Context, from, millis int64) (int64, error) {
	l.mu.Lock()
	segments, end := slices.Clone(l.chain.segments), l.chain.end
	l.mu.Unlock()
	trusted, err := l.unindexedFrom(ctx, segments, millis)
	if err != nil {
		return 0, err
	}
	// An entry that has no sound copy is passed over, but it may come back. So it counts if the next one does.
	var lostFrom, lostEnd int64
	for i, s := range segments {
		for {
			l.mu.Lock()
			next := s.Start + s.next(max(from, l.chain.first, s.Start)-s.Start, millis)
			stop, passed := min(s.end(), end), i < trusted && s.covered() < s.Entries
			l.mu.Unlock()
			if next >= stop || passed {
				break
			}
			entries, err := l.Read(ctx, next, int(min(stop-next, searchEntries)), searchBytes)
			if err != nil {
				runEnd, lost := l.LostRun(ctx, next)
				if !lost {
					return 0, err
				}
				if next != lostEnd {
					lostFrom = next
				}
				from, lostEnd = runEnd, runEnd
				continue
			}
			if len(entries) == 0 || entries[0].Index >= stop {
				break // it has been trimmed
			}
			if index, found := l.firstPublished(&s.timeIndex, entries[0].Index-s.Start, entries, millis); found {
				if index == lostEnd {
					return lostFrom, nil
				}
				return index, nil
			}
			from = entries[len(entries)-1].Index + 1
		}
	}
	return end, nil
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

// unindexedFrom returns the first of the segments that a search is to read if it has no index.
func (l *Log) unindexedFrom(ctx context.Context, segments []*segment, millis int64) (int, error) {
	l.mu.Lock()
	first := slices.IndexFunc(segments, func(s *segment) bool {
		return cmp.Or(s.Newest, s.Written) >= millis-clockMargin.Milliseconds()
	})
	l.mu.Unlock()
	if first < 0 {
		first = len(segments)
	}
	for budget := int64(unindexedBudget); first > 0; first-- {
		l.mu.Lock()
		s := *segments[first-1]
		indexed := s.covered() == s.Entries
		l.mu.Unlock()
		if indexed {
			continue
		}
		if budget -= s.Bytes; budget >= 0 {
			continue
		}
		last, err := l.Read(ctx, s.end()-1, 1, 1)
		if len(last) == 0 {
			if _, lost := l.LostRun(ctx, s.end()-1); lost {
				continue
			}
			return first, err
		}
		if _, ahead := l.firstPublished(&timeIndex{}, 0, last, millis); !ahead {
			break
		}
	}
	return first, nil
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
