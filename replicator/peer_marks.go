package replicator

import (
	"fmt"
	"math"
	"slices"

	"github.com/geminga-mq/geminga/replicator/internal/progress"
	"github.com/geminga-mq/geminga/storage"
)

// PendingReceipt identifies a message of this region whose receipt waits until other regions hold it.
type PendingReceipt struct {
	// Counted among the log's own entries, as [storage.Replication.End] does, the message is above After and at most Through.
	After, Through uint64
	// ReplicateTo is its replication list, or nil.
	ReplicateTo []string
	// Duplicate says that it was stored earlier, under any number up to Through.
	Duplicate bool
	// Copies has the numbers of other origins up to which it may have been stored instead.
	Copies storage.Marks
}

// PeerMarks is how far each peer holds this log's own entries. It is immutable.
type PeerMarks []peerMark

type peerMark struct {
	region string
	// The peer has all that was meant for it above the end of its last gap, up to mark.
	gapEnd, mark uint64
	// These say the same of every origin.
	allGapEnds, allMarks storage.Marks
	linkDown             bool
}

func (peers PeerMarks) equal(other PeerMarks) bool {
	return slices.EqualFunc(peers, other, func(a, b peerMark) bool {
		return a.region == b.region && a.gapEnd == b.gapEnd && a.mark == b.mark && a.linkDown == b.linkDown && a.allMarks.Equal(b.allMarks)
	})
}

// hasCopies reports whether the peer holds the entries in Copies, and whether it ever can. The region that a producer
// has left does not count while its link is down: it is the one that may have been lost.
func (peer *peerMark) hasCopies(receipt *PendingReceipt) (holds, able bool) {
	holds = true
	for origin, number := range receipt.Copies.All() {
		if receipt.ReplicateTo != nil && peer.allGapEnds.Of(origin) >= number {
			return false, false
		}
		holds = holds && peer.allMarks.Of(origin) >= number && (!peer.linkDown || origin.Region != peer.region)
	}
	return holds, true
}

func (pr *protocol) peerMarks(up func(region string) bool) PeerMarks {
	all := make(PeerMarks, 0, len(pr.streams))
	for _, s := range pr.streams {
		if peer := (peerMark{region: s.region, linkDown: !up(s.region)}); s.isPeer {
			// Marks from a snapshot come without the gaps below them.
			if !s.diverged && s.remote.gapEnds != nil {
				peer.gapEnd, peer.mark = pr.origin.own.Highest(s.remote.gapEnds), pr.origin.own.Held(s.remote.marks)
				peer.allGapEnds, peer.allMarks = s.remote.gapEnds, s.remote.marks
			}
			all = append(all, peer)
		}
	}
	return all
}

// Confirm reports whether some number of peers hold a message's content. An error says that they never will.
//
// A mark alone does not say so: it also covers placeholders, and numbers that the peer has skipped.
func (peers PeerMarks) Confirm(receipt PendingReceipt, needed int) (held bool, err error) {
	after := receipt.After
	switch {
	case receipt.Duplicate && receipt.ReplicateTo == nil:
		after = math.MaxUint64 // see Topic.SkipReplicationBelow
	case receipt.Duplicate:
		after = 0
	}
	var meant, able, holding int
	for _, peer := range peers {
		if receipt.ReplicateTo != nil && !slices.Contains(receipt.ReplicateTo, peer.region) {
			continue
		}
		hasCopies, mayHaveCopies := peer.hasCopies(&receipt)
		meant++
		if peer.gapEnd <= after && mayHaveCopies {
			able++
			if peer.mark >= receipt.Through && hasCopies {
				holding++
			}
		}
	}
	switch {
	case len(peers) < needed:
		return false, fmt.Errorf("the number of regions that the topic is copied to is %d", len(peers))
	case meant < needed:
		return false, fmt.Errorf("the message's replication list has %d of the topic's peers", meant)
	case able < needed:
		return false, fmt.Errorf("%d of the %d regions that it was for may have passed over it", meant-able, meant)
	}
	return holding >= needed, nil
}

// skippableBelow returns the index below which some number of peers have all of this log's own entries.
func (pr *protocol) skippableBelow(needed int) int64 {
	var indexes []int64
	for _, s := range pr.streams {
		if !s.isPeer {
			continue
		}
		ost := pr.ownProgress(s).originStream
		indexes = append(indexes, max(ost.acked.index, pr.log.ReadStartAfter(ost.origin, ost.acked.sequence)))
	}
	needed = min(needed, len(indexes))
	if needed == 0 {
		return math.MaxInt64
	}
	slices.Sort(indexes)
	return indexes[len(indexes)-needed]
}

// SeenRange is what some regions had of one origin when they deleted a topic.
type SeenRange struct {
	// Passed is where their last gap ended.
	Passed, Mark uint64
	Regions      []string
}

// Covers reports whether they had seen an entry of that origin. They had only the number of one that they skipped, or
// that was not meant for them.
func (s SeenRange) Covers(e *storage.Entry) bool {
	return !e.Local && s.Passed < e.Sequence && e.Sequence <= s.Mark &&
		(e.ReplicateTo == nil || slices.ContainsFunc(s.Regions, func(region string) bool { return meantFor(e, region) }))
}

// Barrier is what a move waits for a peer to hold: every entry and ack that a topic had at one moment, and all that its
// own region has added since. Later ones from other regions are left out. Their clients are still running, so the
// peer would be seen to have them all only by chance, and those regions send them to it anyway.
type Barrier struct {
	topic *Topic
	marks storage.Marks
}

func (t *Topic) NewBarrier() Barrier {
	t.subscriptions.each((*progress.Subscription).SetBarrier)
	marks := storage.Marks{}
	for origin := range t.log.Sequences.Marks().All() {
		marks.Set(origin, t.log.Sequences.PendingMark(origin))
	}
	return Barrier{t, marks}
}

// ReachedBy reports whether a peer durably holds all that is before the barrier. It does no I/O.
func (b Barrier) ReachedBy(region string) bool {
	self := b.topic.log.Origin().Region
	behind := func(ost *originStream) bool {
		return ost.behind() && (ost.origin.Region == self || ost.acked.sequence < b.marks.Of(ost.origin))
	}
	return b.topic.peerHolds(region, behind) &&
		!slices.ContainsFunc(b.topic.subscriptions.all(), func(sub *replicatedSubscription) bool { return !sub.peerStatus(region).ReachedBarrier })
}
