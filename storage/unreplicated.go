package storage

import (
	"context"
	"maps"
	"sort"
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
	cursors     *cursorSet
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
// has reached yet, which the caller counts as the difference between two OwnOffsets. oldest is in Unix milliseconds, or
// zero.
//
// It may have to read entries. If that takes more than a moment, known is false, and it reads on for the next call.
func (u *UnreplicatedCounter) Count(e PeerComparison) (t MessageCount, oldest int64, known bool) {
	u.roundMu.Lock()
	if e.knownFrom == 0 && e.survivors == nil && (e.unreplicated == nil || e.unreplicated.IsEmpty()) {
		if u.round == nil {
			u.indexes, u.blocks, u.survivors = nil, nil, survivorCounter{}
		}
		u.roundMu.Unlock()
		return MessageCount{}, 0, true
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
		return MessageCount{}, 0, false
	}
	select {
	case <-round.done:
		return round.total.MessageCount, round.total.oldest, round.err == nil
	case <-time.After(time.Until(round.due)):
		u.service.measureBackoffUntil.Store(time.Now().Add(measureBackoff).UnixNano())
		return MessageCount{}, 0, false
	}
}

func (u *UnreplicatedCounter) measureRound(ctx context.Context, round *countRound, e PeerComparison) {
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
	err = u.forEachEntry(ctx, members[0], members[len(members)-1]+1, func(e *Entry) bool {
		if set.Contains(uint64(e.Index)) {
			m = m.plus(statsOf(e))
		}
		return true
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
		err := u.forEachEntry(ctx, from, end, func(e *Entry) bool {
			u.mu.Lock()
			defer u.mu.Unlock()
			u.summary.replicateTo.add(e)
			return true
		})
		if err != nil {
			return err
		}
		u.mu.Lock()
		u.summary.replicateTo.knownFrom, u.summary.stale = from, true
		u.mu.Unlock()
	}
}

// PeerComparison says, for one moment, which of a log's messages each peer is not known to hold. It is worked out without I/O.
type PeerComparison struct {
	peers map[string]missingOnPeer
	// unreplicated has the messages that losing the region would lose, but for the log's own that no peer has reached yet.
	unreplicated *roaring64.Bitmap
	// knownFrom is the index below which some messages may be restricted without the log knowing, or zero.
	knownFrom int64
	// survivors is nil unless some that only the compacted ledger has may be at risk.
	survivors *survivorComparison
}

// missingOnPeer has all the messages that a peer does not hold. lost are those of them that were meant for it, and
// that it has trimmed or recorded as a gap, so that they will not be sent again.
type missingOnPeer struct{ all, lost *roaring64.Bitmap }

// CompareWithPeers compares the log with what its peers have last said.
func (u *UnreplicatedCounter) CompareWithPeers() PeerComparison {
	u.mu.Lock()
	peers := u.replication.view()
	if len(peers.Regions) == 0 {
		u.mu.Unlock()
		return PeerComparison{}
	}
	v, reports, hidden := u.sequences.view(), maps.Clone(peers.Reports), u.summary.hidden.Clone()
	v.first = u.trimmer.retained()
	compacted := u.chain.compacted.Load()
	withheld := make(map[string]*roaring64.Bitmap, len(peers.Regions))
	for _, region := range peers.Regions {
		withheld[region] = u.summary.replicateTo.withheld(region)
	}
	e := PeerComparison{peers: make(map[string]missingOnPeer, len(withheld)), unreplicated: indexRange(v.first, v.end)}
	if known := u.summary.replicateTo.knownFrom; known > v.first {
		e.knownFrom = known
	}
	u.mu.Unlock()

	own, reached, owed := u.origins.Own(), uint64(0), roaring64.New()
	marks := make(map[string]Marks, len(withheld))
	for region, restricted := range withheld {
		p := reports[region]
		marks[region] = p.heldMarks(region, v.sequenceIndex)
		all, lost := v.beyond(marks[region]), v.indexesOf(v.clip(p.retentionReport().Missing))
		all.AndNot(hidden)
		lost.AndNot(hidden)
		lost.AndNot(restricted)
		owed.Or(roaring64.AndNot(all, restricted))
		all.Or(lost)
		all.Or(restricted)
		e.peers[region], reached = missingOnPeer{all, lost}, max(reached, own.Held(p.Marks))
		e.unreplicated.And(all)
	}
	unreached := own.beyond(reached, v.sequenceIndex)
	if !e.unreplicated.IsEmpty() {
		e.unreplicated.AndNot(v.indexesOf(unreached))
	}
	if !e.unreplicated.IsEmpty() {
		owed.RemoveRange(0, uint64(peers.SkippedBelow))
		wanted := roaring64.Or(owed, u.wanted(v.first, v.end))
		if compacted.exists() {
			wanted.Or(v.survivorsNotCompactedBy(compacted, reports, withheld))
		}
		e.unreplicated.And(wanted)
	}
	c := &survivorComparison{compacted, compacted.before(v.first), reports, marks, unreached}
	if c.count > 0 && !compacted.directoryLost && !c.allHeld(v.through(v.first)) {
		e.survivors = c
	}
	return e
}

// survivorsNotCompactedBy returns the indexes of the survivors, but for those in the log that a peer's compacted ledger stands for.
func (v sequenceView) survivorsNotCompactedBy(c *compactedLedger, reports Peers, withheld map[string]*roaring64.Bitmap) *roaring64.Bitmap {
	indexes := c.indexes.Clone()
	for region, restricted := range withheld {
		covered := v.indexesOf(v.clip(reports[region].retentionReport().Compacted))
		indexes.AndNot(roaring64.AndNot(covered, restricted))
	}
	return indexes
}

func (v sequenceView) indexesOf(numbers SequenceSet) *roaring64.Bitmap {
	return v.toIndexes(numbers, v.first).Bitmap(v.first)
}

func indexRange(from, end int64) *roaring64.Bitmap {
	indexes := roaring64.New()
	indexes.AddRange(uint64(from), uint64(max(from, end)))
	return indexes
}

// heldMarks returns a peer's marks. Its own entries count as held, though they may have come by way of another region since it last spoke.
func (p Peer) heldMarks(region string, n sequenceIndex) Marks {
	marks := make(Marks, len(n))
	for i := range n {
		origin := n[i].origin
		marks[origin] = min(p.Marks[origin], n[i].mark)
		if origin.Region == region && (p.Incarnation == 0 || p.Incarnation == origin.Incarnation) {
			marks[origin] = n[i].mark
		}
	}
	return marks
}

// clip returns those numbers of some spans that the log has reached.
func (n sequenceIndex) clip(spans []Span) (numbers SequenceSet) {
	for _, s := range spans {
		if o := n.forOrigin(s.Origin); o != nil && s.First <= o.mark {
			numbers.Add(s.Origin, s.First, min(s.Last, o.mark))
		}
	}
	return numbers
}

// beyond returns the indexes of the entries above some marks, and of some local ones. It does not go through those that
// follow the last entry within the marks, which is nearly all that a peer lacks after a long absence.
func (v sequenceView) beyond(marks Marks) *roaring64.Bitmap {
	cut := v.first
	for i := range v.sequenceIndex {
		o, from := &v.sequenceIndex[i], cut
		cut += int64(sort.Search(int(v.end-from), func(offset int) bool {
			_, next := o.around(from + int64(offset))
			return next > marks[o.origin]
		}))
	}
	var before SequenceSet
	for origin, through := range v.through(cut) {
		if through > marks[origin] {
			before.Add(origin, marks[origin]+1, through)
		}
	}
	return roaring64.Or(v.indexesOf(before), indexRange(cut, v.end))
}

// beyond returns the numbers of the log's own entries that follow a count.
func (own OwnOrigins) beyond(count uint64, n sequenceIndex) (numbers SequenceSet) {
	for _, o := range own {
		if l := n.forOrigin(o.Origin); l != nil && count < min(o.Last, l.mark) {
			numbers.Add(o.Origin, count+1, min(o.Last, l.mark))
		}
		count -= min(count, o.Last)
	}
	return numbers
}

// wanted returns those of some indexes that retention keeps, or that a durable cursor has not acked.
func (u *UnreplicatedCounter) wanted(from, end int64) *roaring64.Bitmap {
	u.mu.Lock()
	retainedFrom, cursors := u.trimmer.retentionFrom(), u.cursors.all()
	u.mu.Unlock()
	wanted := indexRange(max(from, retainedFrom), end)
	for _, c := range cursors {
		if c.Durable() {
			wanted.Or(c.unacked(from, end))
		}
	}
	return wanted
}

// MissingBacklog counts the entries of a cursor's backlog that a peer does not hold.
type MissingBacklog struct {
	// Entries counts all of them, and Lost those that the peer has trimmed or passed over.
	Entries, Lost int64
	// Uncertain says that there may be more, until the log has been read.
	Uncertain bool
}

// MissingBacklog says what a peer lacks of a cursor's backlog.
func (e PeerComparison) MissingBacklog(c *Cursor, region string) MissingBacklog {
	m, lacks := MissingBacklog{Uncertain: c.Floor() < e.knownFrom}, e.peers[region]
	if lacks.all != nil && !lacks.all.IsEmpty() {
		unacked := c.unacked(int64(lacks.all.Minimum()), int64(lacks.all.Maximum())+1)
		m.Entries, m.Lost = int64(unacked.AndCardinality(lacks.all)), int64(unacked.AndCardinality(lacks.lost))
	}
	return m
}
