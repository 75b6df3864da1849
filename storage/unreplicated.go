package storage

import (
	"context"
	"maps"
	"math/bits"
	"slices"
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
	unrestricted := func(index int64) bool { return !x.restricted.Contains(uint64(index)) }
	same := written.entries == len(members) && !slices.ContainsFunc(members, unrestricted)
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
	marks := make(Marks, 0, len(n))
	for i := range n {
		origin := n[i].origin
		marks.Set(origin, min(p.Marks.Of(origin), n[i].mark))
		if origin.Region == region && (p.Incarnation == 0 || p.Incarnation == origin.Incarnation) {
			marks.Set(origin, n[i].mark)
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
			return next > marks.Of(o.origin)
		}))
	}
	var before SequenceSet
	for origin, through := range v.through(cut).All() {
		if through > marks.Of(origin) {
			before.Add(origin, marks.Of(origin)+1, through)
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

func (e PeerComparison) MissingBacklog(c *Cursor, region string) MissingBacklog {
	m, lacks := MissingBacklog{Uncertain: c.Floor() < e.knownFrom}, e.peers[region]
	if lacks.all != nil && !lacks.all.IsEmpty() {
		unacked := c.unacked(int64(lacks.all.Minimum()), int64(lacks.all.Maximum())+1)
		m.Entries, m.Lost = int64(unacked.AndCardinality(lacks.all)), int64(unacked.AndCardinality(lacks.lost))
	}
	return m
}

// Compacted ledgers are not replicated, and regions compact at different times. So a peer counts as holding a survivor
// if it has the entry in its log, or had it when it compacted. It then has that value of the key, or a later one.

// survivorBlockBytes bounds what has to be read of a compacted ledger where what a peer holds begins or ends.
const survivorBlockBytes = 1 << 20

// compactedSpans returns the numbers of the entries that a compacted ledger stands for.
func (s *summary) compactedSpans(c *compactedLedger) (spans []Span) {
	if !c.exists() || c.directoryLost {
		return nil
	}
	if c.Covered != nil {
		return c.Covered
	}
	// Version 1 does not record them, so the ledger is taken to stand for all since the last gap.
	through := s.sequenceIndex.through(c.Horizon)
	for i := range s.sequenceIndex {
		origin := s.sequenceIndex[i].origin
		spans = appendSpan(spans, Span{origin, s.gapEnds.Of(origin) + 1, through.Of(origin)})
	}
	return spans
}

// appendSpan adds a span unless it is empty, and joins it to the last if they meet.
func appendSpan(spans []Span, s Span) []Span {
	if s.First > s.Last {
		return spans
	}
	if last := len(spans) - 1; last >= 0 && spans[last].Origin == s.Origin && s.First <= spans[last].Last+1 {
		spans[last].Last = max(spans[last].Last, s.Last)
		return spans
	}
	return append(spans, s)
}

// noteSurvivor keeps Survivors and Restricted up to date.
func (r *compactedRecord) noteSurvivor(e *Entry) {
	if e.Local || e.ReplicateTo != nil {
		r.Restricted = true
	} else if i := slices.IndexFunc(r.Survivors, func(s Span) bool { return s.Origin == e.Origin }); i >= 0 {
		r.Survivors[i].Last = e.Sequence
	} else {
		r.Survivors = append(r.Survivors, Span{e.Origin, e.Sequence, e.Sequence})
	}
}

func (s Span) within(other Span) bool {
	return s.Origin == other.Origin && other.First <= s.First && s.Last <= other.Last
}

func (s Span) overlaps(other Span) bool {
	return s.Origin == other.Origin && other.First <= s.Last && s.First <= other.Last
}

// holds reports whether a peer that has reached a mark holds all of a span, or none of it.
func (p Peer) holds(s Span, mark uint64) (all, none bool) {
	all, none = s.Last <= mark, s.First > mark
	report := p.retentionReport()
	for _, missing := range report.Missing {
		if trimmed := (Span{s.Origin, max(s.First, missing.First), min(s.Last, missing.Last)}); s.overlaps(missing) {
			all = all && slices.ContainsFunc(report.Compacted, trimmed.within)
			none = none || s.within(missing) && !slices.ContainsFunc(report.Compacted, s.overlaps)
		}
	}
	return all, none
}

// survivorComparison is what peers hold of the survivors whose entries the log no longer retains.
type survivorComparison struct {
	ledger *compactedLedger
	// count is how many survivors those are.
	count   int64
	reports Peers
	marks   map[string]Marks // of each peer
	// unreached are the log's own entries that no peer has reached, which are counted as a backlog.
	unreached SequenceSet
}

// survivorGroup is some survivors that have one origin and are meant for the same regions.
type survivorGroup struct {
	span        Span
	local       bool
	replicateTo []string
	stats       messageStats
}

// holds reports whether all of a group is held or counted elsewhere, or none of it. Both are false if that takes a closer look.
func (c *survivorComparison) holds(g survivorGroup) (all, none bool) {
	if g.local {
		return false, true
	}
	all, none = c.unreached.Has(g.span.Origin, g.span.First), !c.unreached.Has(g.span.Origin, g.span.Last)
	for region, marks := range c.marks {
		if g.replicateTo == nil || g.span.Origin.Region == region || slices.Contains(g.replicateTo, region) {
			peerAll, peerNone := c.reports[region].holds(g.span, marks.Of(g.span.Origin))
			all, none = all || peerAll, none && peerNone
		}
	}
	return all, none
}

// allHeld tells from the ledger's record alone that nothing is at risk. through is the numbers that the log no longer retains.
func (c *survivorComparison) allHeld(through Marks) bool {
	return c.ledger.Survivors != nil && !c.ledger.Restricted && !slices.ContainsFunc(c.ledger.Survivors, func(s Span) bool {
		s.Last = min(s.Last, through.Of(s.Origin))
		all, _ := c.holds(survivorGroup{span: s})
		return s.First <= s.Last && !all
	})
}

// survivorCounter counts the survivors that no peer holds. It reads a compacted ledger once, and after
// that only the blocks of which a part is held.
type survivorCounter struct {
	ledger *compactedLedger
	blocks []survivorBlock
}

// survivorBlock sums up the entries of a compacted ledger from the first up to the end.
type survivorBlock struct {
	first, end int64
	groups     []survivorGroup
}

func (b *survivorBlock) add(g survivorGroup) {
	i := slices.IndexFunc(b.groups, func(other survivorGroup) bool {
		return other.span.Origin == g.span.Origin && other.local == g.local && slices.Equal(other.replicateTo, g.replicateTo)
	})
	if i < 0 {
		b.groups = append(b.groups, g)
		return
	}
	b.groups[i].span.Last, b.groups[i].stats = g.span.Last, b.groups[i].stats.plus(g.stats)
}

// count goes on from where it was if it fails.
func (s *survivorCounter) count(ctx context.Context, service *Service, c *survivorComparison) (total messageStats, err error) {
	if s.ledger != c.ledger {
		*s = survivorCounter{ledger: c.ledger}
	}
	for i, next := 0, int64(0); next < c.count; i++ {
		if i == len(s.blocks) {
			entries, err := c.ledger.read(ctx, service, next, min(next+blockSpan, c.ledger.Entries), survivorBlockBytes)
			if err != nil {
				return messageStats{}, err
			}
			block := survivorBlock{first: next, end: next + int64(len(entries))}
			eachGroup(entries, block.add)
			s.blocks = append(s.blocks, block)
		}
		stats, err := c.countBlock(ctx, service, s.blocks[i])
		if err != nil {
			return messageStats{}, err
		}
		total, next = total.plus(stats), s.blocks[i].end
	}
	return total, nil
}

// eachGroup visits each entry of messages as a group of its own.
func eachGroup(entries []Entry, visit func(survivorGroup)) {
	for i := range entries {
		e := &entries[i]
		if e.Kind != Message {
			continue
		}
		g := survivorGroup{Span{e.Origin, e.Sequence, e.Sequence}, e.Local, e.ReplicateTo, statsOf(e)}
		if e.Surviving != nil {
			g.stats.Messages = 0
			for _, word := range e.Surviving {
				g.stats.Messages += int64(bits.OnesCount64(word))
			}
		}
		visit(g)
	}
}

func (c *survivorComparison) countBlock(ctx context.Context, service *Service, b survivorBlock) (total messageStats, err error) {
	certain := true
	add := func(g survivorGroup) {
		if all, none := c.holds(g); !all {
			total, certain = total.plus(g.stats), certain && none && b.end <= c.count
		}
	}
	for _, g := range b.groups {
		add(g)
	}
	if certain {
		return total, nil
	}
	total = messageStats{}
	for next, end := b.first, min(b.end, c.count); next < end; {
		entries, err := c.ledger.read(ctx, service, next, end, survivorBlockBytes)
		if err != nil {
			return messageStats{}, err
		}
		eachGroup(entries, add)
		next += int64(len(entries))
	}
	return total, nil
}
