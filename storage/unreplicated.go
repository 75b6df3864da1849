package storage

import (
	"context"
	"sync"
	"time"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
)

const (
	// measureWait is how long a caller waits for entries to be read.
	measureWait = 250 * time.Millisecond
	// After a wait has timed out, no caller on the node waits for this long. Stats of many logs would otherwise wait
	// for each.
	measureBackoff = time.Second
)

// unreplicatedCounter counts the messages that only this region holds. It keeps a count for each block of indexes, so
// that it has to read only the blocks that have changed.
type unreplicatedCounter struct {
	mu sync.Mutex
	// round is the one under way, or nil. Only its task uses the rest.
	round     *countRound
	indexes   *roaring64.Bitmap
	blocks    map[int64]messageStats
	survivors survivorCounter
}

type countRound struct {
	due  time.Time
	done chan struct{}
	// These are final once done is closed.
	total messageStats
	err   error
}

// Unreplicated counts the messages that losing the region would lose. It leaves out the log's own entries that no peer
// has reached yet, which the caller counts as the difference between two Points. oldest is in Unix milliseconds, or
// zero.
//
// It may have to read entries. If that takes more than a moment, known is false, and it reads on for the next call.
func (l *Log) Unreplicated(e ReplicationCoverage) (t Tally, oldest int64, known bool) {
	m := &l.unreplicated
	m.mu.Lock()
	if e.knownFrom == 0 && e.survivors == nil && (e.unreplicated == nil || e.unreplicated.IsEmpty()) {
		if m.round == nil {
			m.indexes, m.blocks, m.survivors = nil, nil, survivorCounter{}
		}
		m.mu.Unlock()
		return Tally{}, 0, true
	}
	if m.round == nil {
		round := &countRound{due: time.Now().Add(measureWait), done: make(chan struct{})}
		if l.tasks.Go(func(ctx context.Context) { l.measureRound(ctx, round, e) }) {
			m.round = round
		}
	}
	round := m.round
	m.mu.Unlock()
	if now := time.Now(); round == nil || now.After(round.due) || now.UnixNano() < l.service.measureBackoffUntil.Load() {
		return Tally{}, 0, false
	}
	select {
	case <-round.done:
		return round.total.Tally, round.total.oldest, round.err == nil
	case <-time.After(time.Until(round.due)):
		l.service.measureBackoffUntil.Store(time.Now().Add(measureBackoff).UnixNano())
		return Tally{}, 0, false
	}
}

func (l *Log) measureRound(ctx context.Context, round *countRound, e ReplicationCoverage) {
	m := &l.unreplicated
	if e.knownFrom > 0 {
		round.err = l.completeReplicateToIndex(ctx)
		e = l.ReplicationCoverage()
	}
	if round.err == nil && e.unreplicated != nil {
		round.total, round.err = m.update(ctx, l, e.unreplicated)
	}
	if round.err == nil && e.survivors != nil {
		var survivors messageStats
		survivors, round.err = m.survivors.count(ctx, l, e.survivors)
		round.total = round.total.plus(survivors)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.round = nil
	close(round.done)
}

func (m *unreplicatedCounter) update(ctx context.Context, l *Log, indexes *roaring64.Bitmap) (total messageStats, err error) {
	if m.indexes == nil {
		m.indexes, m.blocks = roaring64.New(), map[int64]messageStats{}
	}
	members := make([]int64, 0, blockSpan)
	for changed, all := roaring64.Xor(indexes, m.indexes).Iterator(), indexes.Iterator(); changed.HasNext(); {
		block := int64(changed.PeekNext()) / blockSpan
		from, end := uint64(block*blockSpan), uint64((block+1)*blockSpan)
		changed.AdvanceIfNeeded(end)
		members = members[:0]
		for all.AdvanceIfNeeded(from); all.HasNext() && all.PeekNext() < end; {
			members = append(members, int64(all.Next()))
		}
		if len(members) == 0 {
			delete(m.blocks, block)
			continue
		}
		m.blocks[block], err = l.measureBlock(ctx, members, indexes)
		if err != nil {
			m.indexes = nil
			return messageStats{}, err
		}
	}
	m.indexes = indexes
	for _, block := range m.blocks {
		total = total.plus(block)
	}
	return total, nil
}

// measureBlock measures the members that a set has in one block.
func (l *Log) measureBlock(ctx context.Context, members []int64, set *roaring64.Bitmap) (m messageStats, err error) {
	l.mu.Lock()
	x := &l.summary.replicateTo
	written := x.blockStats[members[0]/blockSpan]
	same := written.entries == len(members)
	for _, index := range members {
		same = same && x.restricted.Contains(uint64(index))
	}
	l.mu.Unlock()
	if same {
		return written, nil
	}
	err = l.forEachEntry(ctx, members[0], members[len(members)-1]+1, func(e *Entry) {
		if set.Contains(uint64(e.Index)) {
			m = m.plus(statsOf(e))
		}
	})
	return m, err
}
