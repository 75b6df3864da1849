package storage

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	searchEntries = 1024
	searchBytes   = 1 << 20
)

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
func (l *Log) searchSegment(ctx context.Context, s *Segment, q *timeSearch) (index int64, found bool, err error) {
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
			runEnd, lost := l.Losses.LostRun(ctx, next)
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
		entries, err := c.read(ctx, l.service, n, min(end, n+searchEntries), searchBytes)
		if err != nil {
			if l.chain.compacted.Load() == c {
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

// IndexTimes is called once, after Producers.SetFormat. A ledger has no timeIndex if it was recovered, or written by a node
// of version 1, and a search must then read all of it. If those are more than one ledger's worth, this indexes them
// in the background, and saves the indexes.
func (l *Log) IndexTimes() {
	l.mu.Lock()
	defer l.mu.Unlock()
	var unindexed []*Segment
	var bytes int64
	for _, s := range l.chain.segments {
		if s.Sealed && s.covered() < s.Entries {
			unindexed, bytes = append(unindexed, s), bytes+s.Bytes
		}
	}
	if bytes <= l.service.ledgerSize {
		return
	}
	l.tasks.Go(func(ctx context.Context) {
		for _, s := range unindexed {
			pauses := tasks.Backoff{Min: time.Second, Max: time.Minute}
			for l.indexSegment(ctx, s) != nil {
				if !pauses.Wait(ctx) {
					return
				}
			}
		}
	})
}

// indexSegment leaves a ledger that has lost entries as it is, since they may come back.
func (l *Log) indexSegment(ctx context.Context, s *Segment) error {
	if err := l.service.indexing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer l.service.indexing.Release(1)
	began := time.Now()
	if _, _, err := l.searchSegment(ctx, s, &timeSearch{millis: math.MaxInt64}); err != nil {
		return err
	}
	tasks.Sleep(ctx, time.Since(began)) // which leaves the disks to clients half of the time
	return l.whileOpen(ctx, func(ctx context.Context) error {
		l.mu.Lock()
		wanted := s.covered() == s.Entries && slices.Contains(l.chain.segments, s)
		record := s.record(l.records)
		l.mu.Unlock()
		if !wanted {
			return nil
		}
		_, err := l.records.commit(ctx, cluster.Change{Puts: []cluster.Record{record}})
		return err
	})
}

const (
	// A block of a timeIndex is closed at timeBlockBytes. Once there are timeBlocks, pairs are joined and the size doubles.
	timeBlockBytes = 1 << 20
	timeBlocks     = 16
)

// timeIndex divides a ledger's entries into blocks, and has the highest publish time of each. Producers'
// clocks and buffers put those times out of order, so a search cannot bisect, but it can pass over blocks.
type timeIndex struct {
	// Blocks has, for each, how many entries the ledger has up to its end, and the time in Unix milliseconds.
	Blocks [][2]int64 `json:"published,omitempty"`

	// filled is the size of the last block, and doublings how often the blocks have been joined.
	filled    int64
	doublings int
}

// covered returns how many of the ledger's entries are in the index.
func (x *timeIndex) covered() int64 {
	if len(x.Blocks) == 0 {
		return 0
	}
	return x.Blocks[len(x.Blocks)-1][0]
}

// add takes in the next entry.
func (x *timeIndex) add(published int64, size int) {
	if len(x.Blocks) == 0 || x.filled >= timeBlockBytes<<x.doublings {
		if len(x.Blocks) == timeBlocks {
			for i := range timeBlocks / 2 {
				x.Blocks[i] = [2]int64{x.Blocks[2*i+1][0], max(x.Blocks[2*i][1], x.Blocks[2*i+1][1])}
			}
			x.Blocks, x.doublings = x.Blocks[:timeBlocks/2], x.doublings+1
		}
		x.Blocks, x.filled = append(x.Blocks, [2]int64{x.covered(), published}), 0
	}
	last := &x.Blocks[len(x.Blocks)-1]
	last[0], last[1], x.filled = last[0]+1, max(last[1], published), x.filled+int64(size)
}

// next returns the first entry from one on that is not known to be older than a time.
func (x *timeIndex) next(from, millis int64) int64 {
	i := slices.IndexFunc(x.Blocks, func(b [2]int64) bool { return b[0] > from && b[1] >= millis })
	switch {
	case i < 0:
		return max(from, x.covered())
	case i == 0:
		return from
	}
	return max(from, x.Blocks[i-1][0])
}
