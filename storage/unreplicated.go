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

// UnreplicatedCounter counts the messages that only this region holds. It keeps a count for each block of indexes, so
// that it has to read only the blocks that have changed.
type UnreplicatedCounter struct {
	*logEnv
	chain       *chain
	summary     *summary
	reader      entryReader
	cursors     *cursorSet
	snapshots   *snapshots
	origins     *Origins
	sequences   *Sequences
	replication *Replication
	trimmer     *Trimmer

	roundMu sync.Mutex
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

// Count counts the messages that losing the region would lose. It leaves out the log's own entries that no peer
// has reached yet, which the caller counts as the difference between two Points. oldest is in Unix milliseconds, or
// zero.
//
// It may have to read entries. If that takes more than a moment, known is false, and it reads on for the next call.
func (u *UnreplicatedCounter) Count(e ReplicationCoverage) (t Tally, oldest int64, known bool) {
	u.roundMu.Lock()
	if e.knownFrom == 0 && e.survivors == nil && (e.unreplicated == nil || e.unreplicated.IsEmpty()) {
		if u.round == nil {
			u.indexes, u.blocks, u.survivors = nil, nil, survivorCounter{}
		}
		u.roundMu.Unlock()
		return Tally{}, 0, true
	}
	if u.round == nil {
		round := &countRound{due: time.Now().Add(measureWait), done: make(chan struct{})}
		if u.tasks.Go(func(ctx context.Context) { u.measureRound(ctx, round, e) }) {
			u.round = round
		}
	}
	round := u.round
	u.roundMu.Unlock()
	if now := time.Now(); round == nil || now.After(round.due) || now.UnixNano() < u.service.measureBackoffUntil.Load() {
		return Tally{}, 0, false
	}
	select {
	case <-round.done:
		return round.total.Tally, round.total.oldest, round.err == nil
	case <-time.After(time.Until(round.due)):
		u.service.measureBackoffUntil.Store(time.Now().Add(measureBackoff).UnixNano())
		return Tally{}, 0, false
	}
}

func (u *UnreplicatedCounter) measureRound(ctx context.Context, round *countRound, e ReplicationCoverage) {
	if e.knownFrom > 0 {
		round.err = u.completeReplicateToIndex(ctx)
		e = u.CompareWithPeers()
	}
	if round.err == nil && e.unreplicated != nil {
		round.total, round.err = u.update(ctx, e.unreplicated)
	}
	if round.err == nil && e.survivors != nil {
		var survivors messageStats
		survivors, round.err = u.survivors.count(ctx, u.service, e.survivors)
		round.total = round.total.plus(survivors)
	}
	u.roundMu.Lock()
	defer u.roundMu.Unlock()
	u.round = nil
	close(round.done)
}

func (u *UnreplicatedCounter) update(ctx context.Context, indexes *roaring64.Bitmap) (total messageStats, err error) {
	if u.indexes == nil {
		u.indexes, u.blocks = roaring64.New(), map[int64]messageStats{}
	}
	members := make([]int64, 0, blockSpan)
	for changed, all := roaring64.Xor(indexes, u.indexes).Iterator(), indexes.Iterator(); changed.HasNext(); {
		block := int64(changed.PeekNext()) / blockSpan
		from, end := uint64(block*blockSpan), uint64((block+1)*blockSpan)
		changed.AdvanceIfNeeded(end)
		members = members[:0]
		for all.AdvanceIfNeeded(from); all.HasNext() && all.PeekNext() < end; {
			members = append(members, int64(all.Next()))
		}
		if len(members) == 0 {
			delete(u.blocks, block)
			continue
		}
		u.blocks[block], err = u.measureBlock(ctx, members, indexes)
		if err != nil {
			u.indexes = nil
			return messageStats{}, err
		}
	}
	u.indexes = indexes
	for _, block := range u.blocks {
		total = total.plus(block)
	}
	return total, nil
}

// measureBlock measures the members that a set has in one block.
func (u *UnreplicatedCounter) measureBlock(ctx context.Context, members []int64, set *roaring64.Bitmap) (m messageStats, err error) {
	u.mu.Lock()
	x := &u.summary.replicateTo
	written := x.blockStats[members[0]/blockSpan]
	same := written.entries == len(members)
	for _, index := range members {
		same = same && x.restricted.Contains(uint64(index))
	}
	u.mu.Unlock()
	if same {
		return written, nil
	}
	err = forEachEntry(ctx, u.reader, members[0], members[len(members)-1]+1, func(e *Entry) {
		if set.Contains(uint64(e.Index)) {
			m = m.plus(statsOf(e))
		}
	})
	return m, err
}

// completeReplicateToIndex reads, newest first, the retained entries that a snapshot of version 1 covered.
func (u *UnreplicatedCounter) completeReplicateToIndex(ctx context.Context) error {
	const step = 16 * blockSpan
	for {
		u.mu.Lock()
		end := u.summary.replicateTo.knownFrom
		from := max(u.trimmer.retained(), end-step)
		u.mu.Unlock()
		if from >= end {
			return nil
		}
		err := forEachEntry(ctx, u.reader, from, end, func(e *Entry) {
			u.mu.Lock()
			defer u.mu.Unlock()
			u.summary.replicateTo.add(e)
		})
		if err != nil {
			return err
		}
		u.mu.Lock()
		u.summary.replicateTo.knownFrom, u.snapshots.stale = from, true
		u.mu.Unlock()
	}
}

// forEachEntry reads the entries from one index up to another, as far as they are not trimmed.
func forEachEntry(ctx context.Context, l entryReader, from, end int64, each func(*Entry)) error {
	const readBytes = 1 << 20
	for from < end {
		entries, err := l.Read(ctx, from, int(end-from), readBytes)
		if len(entries) == 0 {
			return err
		}
		for i := range entries {
			from = entries[i].Index + 1
			if from <= end {
				each(&entries[i])
			}
		}
	}
	return nil
}
