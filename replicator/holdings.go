package replicator

import (
	"cmp"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// A log trims an entry only once every peer has declared it unneeded: see [storage.Holdings]. Every frame carries its
// sender's holdings, but only reports are in order. So an offer with other holdings than the known ones is a cue to ask.

// announceHoldings has every region hear of a change in the log's holdings.
func (pr *protocol) announceHoldings(now time.Time) {
	holdings := pr.log.Holdings()
	if pr.announcedHoldings != nil && !holdings.Equal(pr.announcedHoldings) {
		for _, s := range pr.streams {
			s.requestProbe(now)
		}
	}
	pr.announcedHoldings = holdings
}

// holdingsAfter returns what to believe of a region's holdings after an offer.
func (s *peerStream) holdingsAfter(now time.Time, offered *storage.Holdings) *storage.Holdings {
	if known := s.remote.holdings; known != nil && !known.Equal(offered) {
		s.requestProbe(now)
	}
	return cmp.Or(s.remote.holdings, offered)
}

// droppedThrough returns how far some region has given up a stall's numbers for good, or zero if none has. Such a region
// has waited for its own peers before it trimmed or passed over them, or a policy has dropped them. One that has only
// stubs says nothing of who has the messages.
func (pr *protocol) droppedThrough(held *stall) (through uint64) {
	for _, s := range pr.streams {
		h, lacks := s.unavailableAt(held)
		if !lacks {
			continue
		}
		// An origin's region has no stubs of it, and version 1 does not say.
		if s.region == held.origin.Region || s.remote.holdings == nil {
			through = max(through, h.through)
			continue
		}
		for _, span := range s.remote.holdings.Missing {
			if span.Origin == held.origin && span.First <= held.mark+1 && held.mark < span.Last {
				through = max(through, span.Last)
			}
		}
	}
	return through
}
