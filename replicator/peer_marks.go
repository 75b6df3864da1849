package replicator

import (
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/geminga-mq/geminga/storage"
)

// PendingReceipt stands for a message of this region whose receipt waits for other regions.
type PendingReceipt struct {
	// Counted among the log's own entries, as [storage.Log.End] does, the message is above After and at most Through.
	After, Through uint64
	// ReplicateTo is its replication list, or nil.
	ReplicateTo []string
	// Duplicate says that it was stored earlier, under any number up to Through.
	Duplicate bool
	// Copies has the numbers of other origins up to which it may have been stored instead.
	Copies storage.Marks
}

// PeerMarks is how far each peer holds this log's own entries. It is never changed.
type PeerMarks []peerMark

type peerMark struct {
	region string
	// The peer has all that was meant for it above passed, up to mark.
	passed, mark uint64
	// These say the same of every origin.
	allPassed, allMarks storage.Marks
	// linkDown says that the link to it is down.
	linkDown bool
}

func (hs PeerMarks) equal(other PeerMarks) bool {
	return slices.EqualFunc(hs, other, func(a, b peerMark) bool {
		return a.region == b.region && a.passed == b.passed && a.mark == b.mark && a.linkDown == b.linkDown && maps.Equal(a.allMarks, b.allMarks)
	})
}

// withLinkState notes which of the peers are away, before the list is shared.
func (hs PeerMarks) withLinkState(up func(region string) bool) PeerMarks {
	for i := range hs {
		hs[i].linkDown = !up(hs[i].region)
	}
	return hs
}

// hasCopies reports whether the peer holds a claim's copies, and whether it ever can. The region that a producer
// has left does not count while it is away: it is the one that may have been lost.
func (h *peerMark) hasCopies(c *PendingReceipt) (holds, able bool) {
	holds = true
	for origin, number := range c.Copies {
		if c.ReplicateTo != nil && h.allPassed[origin] >= number {
			return false, false
		}
		holds = holds && h.allMarks[origin] >= number && (!h.linkDown || origin.Region != h.region)
	}
	return holds, true
}

func (pr *protocol) peerMarks() (all PeerMarks) {
	for _, s := range pr.streams {
		if h := (peerMark{region: s.region}); s.isPeer {
			// Marks from a snapshot come without the gaps below them.
			if !s.diverged && s.remote.passed != nil {
				h.passed, h.mark = pr.origin.own.Highest(s.remote.passed), pr.origin.own.Held(s.remote.marks)
				h.allPassed, h.allMarks = s.remote.passed, s.remote.marks
			}
			all = append(all, h)
		}
	}
	return all
}

// Confirm reports whether some number of peers hold a message's content. An error says that they never will.
//
// A mark alone does not say so: it also covers stubs, and numbers that the peer has passed over.
func (hs PeerMarks) Confirm(c PendingReceipt, needed int) (held bool, err error) {
	after := c.After
	switch {
	case c.Duplicate && c.ReplicateTo == nil:
		after = math.MaxUint64 // see Topic.Forfeit
	case c.Duplicate:
		after = 0
	}
	var meant, able, holding int
	for _, h := range hs {
		if c.ReplicateTo != nil && !slices.Contains(c.ReplicateTo, h.region) {
			continue
		}
		hasCopies, mayHaveCopies := h.hasCopies(&c)
		meant++
		if h.passed <= after && mayHaveCopies {
			able++
			if h.mark >= c.Through && hasCopies {
				holding++
			}
		}
	}
	switch {
	case len(hs) < needed:
		return false, fmt.Errorf("the number of regions that the topic is copied to is %d", len(hs))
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
		l := pr.ownProgress(s).originStream
		indexes = append(indexes, max(l.acked.index, pr.log.ReadStartAfter(l.origin, l.acked.sequence)))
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

// Covers reports whether they had seen an entry of that origin. They had only
// the number of one that they passed over, or that was not meant for them.
func (s SeenRange) Covers(e *storage.Entry) bool {
	return !e.Local && s.Passed < e.Sequence && e.Sequence <= s.Mark &&
		(e.ReplicateTo == nil || slices.ContainsFunc(s.Regions, func(region string) bool { return meantFor(e, region) }))
}
