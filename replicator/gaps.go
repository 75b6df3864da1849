package replicator

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// Only the region that lacks numbers decides to pass over them. A sender just says
// that it has a hole, since it cannot know what the others could give.

// unreachableAfter is how long a region is asked in vain before it counts as out of reach.
const unreachableAfter = 10 * time.Second

// stall is an origin whose next number some region has said it cannot give.
type stall struct {
	origin storage.Origin
	mark   uint64
	since  time.Time
	// firstSerial has each stream's first offer since then. Only answers from then on count.
	firstSerial map[*peerStream]uint64
	// probeAt is when to ask again, and passAt the earliest time to append the gap again.
	probeAt, gapAt time.Time
	// awaited is the region that has to answer or send before the stall can end.
	awaited string
}

func (s *peerStream) unreachable(now time.Time) bool {
	return !s.silentSince.IsZero() && now.Sub(s.silentSince) > unreachableAfter
}

// unavailableAt returns the hole that a region has after a stall's mark.
func (s *peerStream) unavailableAt(held *stall) (unavailableRange, bool) {
	for _, h := range s.remote.unavailable {
		if h.origin == held.origin && h.blocks(held.mark) {
			return h, true
		}
	}
	return unavailableRange{}, false
}

// originExpected reports whether some region still counts on a stall's origin. This region may not have it as a
// peer: it may have a list of its own, or one that is out of date. The word of one that is out of reach
// stands until another has the hole too, which may have heard since that the origin's region was given up.
func (pr *protocol) originExpected(now time.Time, held *stall) bool {
	if held.origin.Region == pr.self.Region {
		return false
	}
	var formerly, denied bool
	for _, s := range pr.streams {
		h, found := s.unavailableAt(held)
		switch {
		case s.isPeer && s.region == held.origin.Region:
			return true
		case !found:
		case s.unreachable(now):
			formerly = formerly || h.originExpected
		case h.originExpected:
			return true
		default:
			denied = true
		}
	}
	return formerly && !denied
}

func (pr *protocol) checkStalls(now time.Time, marks storage.Marks, a *actions) {
	pr.stalls = slices.DeleteFunc(pr.stalls, func(held *stall) bool {
		blocked := false
		for _, s := range pr.streams {
			if _, found := s.unavailableAt(held); found {
				blocked = true
				if marks[held.origin] > held.mark {
					s.requestProbe(now) // so that it hears of the new mark, and sends on
				}
			}
		}
		return !blocked || marks[held.origin] > held.mark
	})
	for _, s := range pr.streams {
		for _, h := range s.remote.unavailable {
			listed := slices.ContainsFunc(pr.stalls, func(held *stall) bool { return held.origin == h.origin })
			if mark := marks[h.origin]; !listed && h.blocks(mark) && h.origin != pr.self {
				pr.stalls = append(pr.stalls, &stall{origin: h.origin, mark: mark, since: now, firstSerial: map[*peerStream]uint64{}})
			}
		}
	}
	for _, held := range pr.stalls {
		if pr.originExpected(now, held) {
			pr.ensureStream(held.origin.Region)
		}
		again := !now.Before(held.probeAt)
		if again {
			held.probeAt = now.Add(min(max(now.Sub(held.since), minRetryDelay), maxRetryDelay))
		}
		maps.DeleteFunc(held.firstSerial, func(s *peerStream, _ uint64) bool { return pr.stream(s.region) != s })
		for _, s := range pr.streams {
			if held.firstSerial[s] == 0 {
				s.requestProbe(now)
				held.firstSerial[s] = s.probeSerial
			} else if again && !s.probing() {
				s.requestProbe(now)
			}
		}
		var through uint64
		through, held.awaited = pr.resolveStall(now, held)
		if held.awaited == "" && !now.Before(held.gapAt) {
			held.gapAt = now.Add(responseTimeout)
			a.gaps = append(a.gaps, storage.Entry{Kind: storage.Gap, Origin: held.origin, GapStart: held.mark + 1, Sequence: through, Time: now.UnixMilli()})
		}
		a.wakeAt(held.probeAt)
	}
}

// resolveStall returns how far a stall's numbers are to be had nowhere, or else a region to wait for.
// That is one within reach, if there is any.
func (pr *protocol) resolveStall(now time.Time, held *stall) (through uint64, awaited string) {
	dropped, limit := pr.droppedThrough(held), uint64(math.MaxUint64)
	for _, s := range pr.streams {
		h, lacks := s.unavailableAt(held)
		answered := s.answeredSerial >= held.firstSerial[s]
		if lacks && (through == 0 || h.through < through) {
			through = h.through
		}
		switch {
		case answered && (lacks || s.remote.marks[held.origin] <= held.mark):
		case s.region == held.origin.Region && pr.originExpected(now, held):
			// However long an origin's region is away, it may come back with them. Retiring it ends that.
			if !s.unreachable(now) {
				return 0, s.region
			}
			awaited = cmp.Or(awaited, s.region)
		case s.unreachable(now) && (dropped > 0 || lacks):
			limit = cmp.Or(dropped, limit)
		case s.unreachable(now):
			awaited = cmp.Or(awaited, s.region) // it may have the only copy
		case answered && !s.remote.isSender && (s.remote.localList != nil || now.Sub(held.since) > unreachableAfter):
			// It has had time to hear that this region is on the replication list.
		default:
			awaited = s.region
		}
	}
	return min(through, limit), awaited
}

// describeStall says what this log waits to get of a region's entries, if anything.
func (pr *protocol) describeStall(region string) string {
	for _, held := range pr.stalls {
		if held.awaited != "" && (held.origin.Region == region || held.awaited == region) {
			return fmt.Sprintf("entry %d of %s is missing here, and %s may still have it", held.mark+1, held.origin.Region, held.awaited)
		}
	}
	return ""
}
