package storage

import (
	"context"
	"slices"
)

// Settlement tells which entries below a horizon are settled: no entry of a lower rank can be stored from the
// horizon on. A peer ranks all that it writes above what it holds. So an entry is settled once every peer holds
// it, and whatever they held by then lies below the horizon or is known to rank higher.
type Settlement struct {
	// confirmed is, for each origin, the lowest mark among the peers that it is replicated to. An origin that is
	// replicated to none is left out.
	confirmed Marks
	// outstanding are the other origins of which this log or a peer has entries that are not below the horizon.
	outstanding []Origin
	// highest has ranks that those entries are not below.
	highest map[Origin]Rank
	// before has each origin's last entry below the horizon, and seen what its writer held, as far as that has been read.
	before Marks
	seen   map[Origin]Marks
}

// Settlement returns what is known now of the entries below a horizon. Highest has the rank
// of the last of those entries, for any origins of which that is known.
func (rp *Replication) Settlement(horizon int64, highest map[Origin]Rank) *Settlement {
	rp.mu.Lock()
	defer rp.mu.Unlock()
	before := rp.summary.sequenceIndex.through(max(horizon, rp.chain.first))
	s := &Settlement{confirmed: Marks{}, highest: highest, before: before, seen: map[Origin]Marks{}}
	await := func(marks Marks) {
		for origin, mark := range marks {
			if mark > before[origin] && origin != rp.origins.current && rp.shouldReplicate(rp.origins.current.Region, origin) && !slices.Contains(s.outstanding, origin) {
				s.outstanding = append(s.outstanding, origin)
			}
		}
	}
	await(rp.summary.marks)
	for _, region := range rp.regions {
		theirs := rp.reports[region].Marks
		await(theirs)
		for origin := range rp.summary.marks {
			if lowest, found := s.confirmed[origin]; rp.shouldReplicate(region, origin) && (!found || theirs[origin] < lowest) {
				s.confirmed[origin] = theirs[origin]
			}
		}
	}
	return s
}

// Settled reports whether an entry is settled. One that has no stamp outranks nothing, and so is.
func (s *Settlement) Settled(e *Entry) bool {
	if e.Stamp == 0 {
		return true
	}
	if mark, owed := s.confirmed[e.Origin]; owed && mark < e.Sequence {
		return false
	}
	return !slices.ContainsFunc(s.outstanding, func(origin Origin) bool { return s.highest[origin].Compare(e.Rank()) < 0 })
}

// BeyondResend reports whether all that any peer wrote before it held an entry lies below the horizon. No region can
// then bring a part of the entry's message as a resend.
func (s *Settlement) BeyondResend(ctx context.Context, log *Log, e *Entry) (bool, error) {
	if e.Producer == "" || e.Stamp == 0 || e.Local {
		return true, nil // no resend of it is recognised
	}
	if mark, owed := s.confirmed[e.Origin]; owed && mark < e.Sequence {
		return false, nil
	}
	for _, origin := range s.outstanding {
		if origin == e.Origin {
			continue
		}
		seen, known := s.seen[origin]
		if !known && s.before[origin] > 0 {
			var err error
			seen, err = log.SeenBy(ctx, log.Sequences.IndexAfter(origin, s.before[origin]-1))
			if err != nil {
				return false, err
			}
			s.seen[origin] = seen
		}
		if seen[e.Origin] < e.Sequence {
			return false, nil
		}
	}
	return true, nil
}
