package replicator

import (
	"cmp"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// A log trims an entry only once every peer has declared it unneeded: see [storage.RetentionReport]. Every frame carries its
// sender's retention report, but only responses are known to be in order. So a request with a different report only prompts a
// probe.

// announceRetentionReport has every region hear of a change in the log's retention report.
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
