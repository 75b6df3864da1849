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

// Only the region that lacks entries decides to skip them, by appending a gap. A sender just reports an unavailable
// range, since it cannot know what other regions could supply.

// unreachableAfter is how long a region may leave probes unanswered before it counts as unreachable.
const unreachableAfter = 10 * time.Second

// stall is an origin on which this log is stuck: some region has reported the entry after mark as unavailable. It ends
// when another region supplies the entry, or with a gap once none can.
type stall struct {
	origin storage.Origin
	mark   uint64
	since  time.Time
	// firstSerial has each stream's first request since the stall began. Responses to earlier ones may be out of date,
	// and do not count.
	firstSerial map[*peerStream]uint64
	// probeAt is when to probe again, and gapAt the earliest time to try appending the gap again.
	probeAt, gapAt time.Time
	// awaited is the region that has to answer or send before the stall can end.
	awaited string
}

func (s *peerStream) unreachable(now time.Time) bool {
	return !s.silentSince.IsZero() && now.Sub(s.silentSince) > unreachableAfter
}

// unavailableAt returns the region's unavailable range that follows a stall's mark, if it has reported one.
func (s *peerStream) unavailableAt(stalled *stall) (unavailableRange, bool) {
	for _, h := range s.remote.unavailable {
		if h.origin == stalled.origin && h.blocks(stalled.mark) {
			return h, true
		}
	}
	return unavailableRange{}, false
}

// originExpected reports whether some region still expects entries from a stall's origin. This region's own peers do
// not settle that, since it may have a local replication list or an outdated one. What an unreachable region last said
// counts until a reachable one with the same range says otherwise: that one may have heard since that the origin's
// region was retired.
func (pr *protocol) originExpected(now time.Time, stalled *stall) bool {
	if stalled.origin.Region == pr.self.Region {
		return false
	}
	var formerly, denied bool
	for _, s := range pr.streams {
		h, found := s.unavailableAt(stalled)
		switch {
		case s.isPeer && s.region == stalled.origin.Region:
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
	pr.stalls = slices.DeleteFunc(pr.stalls, func(stalled *stall) bool {
		blocked := false
		for _, s := range pr.streams {
			if _, found := s.unavailableAt(stalled); found {
				blocked = true
				if marks.Of(stalled.origin) > stalled.mark {
					s.requestProbe(now) // so that it hears of the new mark, and sends on
				}
			}
		}
		return !blocked || marks.Of(stalled.origin) > stalled.mark
	})
	for _, s := range pr.streams {
		for _, h := range s.remote.unavailable {
			listed := slices.ContainsFunc(pr.stalls, func(stalled *stall) bool { return stalled.origin == h.origin })
			if mark := marks.Of(h.origin); !listed && h.blocks(mark) && h.origin != pr.self {
				pr.stalls = append(pr.stalls, &stall{origin: h.origin, mark: mark, since: now, firstSerial: map[*peerStream]uint64{}})
			}
		}
	}
	for _, stalled := range pr.stalls {
		if pr.originExpected(now, stalled) {
			pr.ensureStream(stalled.origin.Region)
		}
		again := !now.Before(stalled.probeAt)
		if again {
			stalled.probeAt = now.Add(min(max(now.Sub(stalled.since), minRetryDelay), maxRetryDelay))
		}
		maps.DeleteFunc(stalled.firstSerial, func(s *peerStream, _ uint64) bool { return pr.stream(s.region) != s })
		for _, s := range pr.streams {
			if stalled.firstSerial[s] == 0 {
				s.requestProbe(now)
				stalled.firstSerial[s] = s.probeSerial
			} else if again && !s.probing() {
				s.requestProbe(now)
			}
		}
		var through uint64
		through, stalled.awaited = pr.resolveStall(now, stalled)
		if stalled.awaited == "" && !now.Before(stalled.gapAt) {
			stalled.gapAt = now.Add(responseTimeout)
			a.gaps = append(a.gaps, storage.Entry{
				Kind:     storage.Gap,
				Origin:   stalled.origin,
				GapStart: stalled.mark + 1,
				Sequence: through,
				Time:     now.UnixMilli(),
			})
		}
		a.wakeAt(stalled.probeAt)
	}
}

// resolveStall returns the sequence number through which no region can supply a stall's entries, or else a region to
// wait for. It prefers to name a reachable one.
func (pr *protocol) resolveStall(now time.Time, stalled *stall) (through uint64, awaited string) {
	dropped, limit := pr.droppedThrough(stalled), uint64(math.MaxUint64)
	for _, s := range pr.streams {
		h, lacks := s.unavailableAt(stalled)
		answered := s.answeredSerial >= stalled.firstSerial[s]
		if lacks && (through == 0 || h.through < through) {
			through = h.through
		}
		switch {
		case answered && (lacks || s.remote.marks.Of(stalled.origin) <= stalled.mark):
		case s.region == stalled.origin.Region && pr.originExpected(now, stalled):
			// However long an origin's region is away, it may come back with them. Retiring it ends that.
			if !s.unreachable(now) {
				return 0, s.region
			}
			awaited = cmp.Or(awaited, s.region)
		case s.unreachable(now) && (dropped > 0 || lacks):
			limit = cmp.Or(dropped, limit)
		case s.unreachable(now):
			awaited = cmp.Or(awaited, s.region) // it may have the only copy
		case answered && !s.remote.isSender && (s.remote.localList != nil || now.Sub(stalled.since) > unreachableAfter):
			// It has had time to hear that this region is on the replication list.
		default:
			awaited = s.region
		}
	}
	return min(through, limit), awaited
}

// describeStall says what this log waits to get of a region's entries, if anything.
func (pr *protocol) describeStall(region string) string {
	for _, stalled := range pr.stalls {
		if stalled.awaited != "" && (stalled.origin.Region == region || stalled.awaited == region) {
			return fmt.Sprintf("entry %d of %s is missing here, and %s may still have it", stalled.mark+1, stalled.origin.Region, stalled.awaited)
		}
	}
	return ""
}

// A log trims an entry only once every peer has declared it unneeded: see [storage.RetentionReport]. Every frame carries its
// sender's retention report, but only responses are known to be in order. So a request with a different report only prompts a
// probe.

func (pr *protocol) announceRetentionReport(now time.Time) {
	retentionReport := pr.log.RetentionReport()
	if pr.announcedRetentionReport != nil && !retentionReport.Equal(pr.announcedRetentionReport) {
		for _, s := range pr.streams {
			s.requestProbe(now)
		}
	}
	pr.announcedRetentionReport = retentionReport
}

// retentionReportAfter returns what to believe of a region's retention report after a request.
func (s *peerStream) retentionReportAfter(now time.Time, offered *storage.RetentionReport) *storage.RetentionReport {
	if known := s.remote.retentionReport; known != nil && !known.Equal(offered) {
		s.requestProbe(now)
	}
	return cmp.Or(s.remote.retentionReport, offered)
}

// droppedThrough returns how far some region has given up a stall's entries for good, or zero if none has. Such a
// region has waited for its own peers before it trimmed or skipped them, or a policy has dropped them. A region that
// has only placeholders proves nothing about who has the messages.
func (pr *protocol) droppedThrough(stalled *stall) (through uint64) {
	for _, s := range pr.streams {
		h, lacks := s.unavailableAt(stalled)
		if !lacks {
			continue
		}
		// An origin's region has no placeholders of it, and version 1 does not say.
		if s.region == stalled.origin.Region || s.remote.retentionReport == nil {
			through = max(through, h.through)
			continue
		}
		for _, span := range s.remote.retentionReport.Missing {
			if span.Origin == stalled.origin && span.First <= stalled.mark+1 && stalled.mark < span.Last {
				through = max(through, span.Last)
			}
		}
	}
	return through
}
