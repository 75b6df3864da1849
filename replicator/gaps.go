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

// absence is how long a region is asked in vain before it counts as out of reach.
const absence = 10 * time.Second

// stall is an origin whose next number some region has said it cannot give.
type stall struct {
	origin storage.Origin
	mark   uint64
	since  time.Time
	// asked has each stream's first offer since then. Only answers from then on count.
	asked map[*stream]uint64
	// askAt is when to ask again, and passAt the earliest time to append the gap again.
	askAt, passAt time.Time
	// awaited is the region that has to answer or send before the stall can end.
	awaited string
}

func (s *stream) outOfReach(now time.Time) bool {
	return !s.silentSince.IsZero() && now.Sub(s.silentSince) > absence
}

// holeAt returns the hole that a region has after a stall's mark.
func (s *stream) holeAt(held *stall) (hole, bool) {
	for _, h := range s.theirs.holes {
		if h.origin == held.origin && h.blocks(held.mark) {
			return h, true
		}
	}
	return hole{}, false
}

// expected reports whether some region still counts on a stall's origin. This region may not have it as a
// peer: it may have a list of its own, or one that is out of date. The word of one that is out of reach
// stands until another has the hole too, which may have heard since that the origin's region was given up.
func (x *exchange) expected(now time.Time, held *stall) bool {
	if held.origin.Region == x.self.Region {
		return false
	}
	var formerly, denied bool
	for _, s := range x.streams {
		h, found := s.holeAt(held)
		switch {
		case s.peer && s.region == held.origin.Region:
			return true
		case !found:
		case s.outOfReach(now):
			formerly = formerly || h.expected
		case h.expected:
			return true
		default:
			denied = true
		}
	}
	return formerly && !denied
}

func (x *exchange) reviewStalls(now time.Time, marks storage.Marks, a *actions) {
	x.stalls = slices.DeleteFunc(x.stalls, func(held *stall) bool {
		blocked := false
		for _, s := range x.streams {
			if _, found := s.holeAt(held); found {
				if blocked = true; marks[held.origin] > held.mark {
					s.inquire(now) // so that it hears of the new mark, and sends on
				}
			}
		}
		return !blocked || marks[held.origin] > held.mark
	})
	for _, s := range x.streams {
		for _, h := range s.theirs.holes {
			listed := slices.ContainsFunc(x.stalls, func(held *stall) bool { return held.origin == h.origin })
			if mark := marks[h.origin]; !listed && h.blocks(mark) && h.origin != x.self {
				x.stalls = append(x.stalls, &stall{origin: h.origin, mark: mark, since: now, asked: map[*stream]uint64{}})
			}
		}
	}
	for _, held := range x.stalls {
		if x.expected(now, held) {
			x.ensureStream(held.origin.Region)
		}
		again := !now.Before(held.askAt)
		if again {
			held.askAt = now.Add(min(max(now.Sub(held.since), firstRetry), lastRetry))
		}
		maps.DeleteFunc(held.asked, func(s *stream, _ uint64) bool { return x.stream(s.region) != s })
		for _, s := range x.streams {
			if held.asked[s] == 0 {
				s.inquire(now)
				held.asked[s] = s.inquiry
			} else if again && !s.inquiring() {
				s.inquire(now)
			}
		}
		var through uint64
		if through, held.awaited = x.judge(now, held); held.awaited == "" && !now.Before(held.passAt) {
			held.passAt = now.Add(patience)
			a.gaps = append(a.gaps, storage.Entry{Kind: storage.Gap, Origin: held.origin, GapStart: held.mark + 1, Sequence: through, Time: now.UnixMilli()})
		}
		a.wakeAt(held.askAt)
	}
}

// judge returns how far a stall's numbers are to be had nowhere, or else a region to wait for.
// That is one within reach, if there is any.
func (x *exchange) judge(now time.Time, held *stall) (through uint64, awaited string) {
	dropped, limit := x.droppedThrough(held), uint64(math.MaxUint64)
	for _, s := range x.streams {
		h, lacks := s.holeAt(held)
		answered := s.answered >= held.asked[s]
		if lacks && (through == 0 || h.through < through) {
			through = h.through
		}
		switch {
		case answered && (lacks || s.theirs.marks[held.origin] <= held.mark):
		case s.region == held.origin.Region && x.expected(now, held):
			// However long an origin's region is away, it may come back with them. Retiring it ends that.
			if !s.outOfReach(now) {
				return 0, s.region
			}
			awaited = cmp.Or(awaited, s.region)
		case s.outOfReach(now) && (dropped > 0 || lacks):
			limit = cmp.Or(dropped, limit)
		case s.outOfReach(now):
			awaited = cmp.Or(awaited, s.region) // it may have the only copy
		case answered && !s.theirs.sends && (s.theirs.only != nil || now.Sub(held.since) > absence):
			// It has had time to hear that this region is on the replication list.
		default:
			awaited = s.region
		}
	}
	return min(through, limit), awaited
}

// waitsFor says what this log waits to get of a region's entries, if anything.
func (x *exchange) waitsFor(region string) string {
	for _, held := range x.stalls {
		if held.awaited != "" && (held.origin.Region == region || held.awaited == region) {
			return fmt.Sprintf("entry %d of %s is missing here, and %s may still have it", held.mark+1, held.origin.Region, held.awaited)
		}
	}
	return ""
}
