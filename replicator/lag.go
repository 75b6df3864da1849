package replicator

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// slowPeerAfter is how long a peer may leave a probe unanswered before stats say so.
const slowPeerAfter = 3 * time.Second

type PeerStats struct {
	// Backlog is how many of this region's entries the peer is not known to hold.
	Backlog int64
	// Measured says that the next three describe what is kept of those entries. It is
	// false while the log is being read to find out, as after a restart.
	Measured bool
	// BacklogMessages counts each message of a batch. Unless measured, BacklogBytes is an estimate.
	BacklogMessages, BacklogBytes int64
	// Delay is how old the oldest of them is.
	Delay time.Duration
	// RelayBacklog is how many entries of other origins the peer is not known to hold, and
	// Relaying says that it has stayed behind on some, so that this region passes them on.
	RelayBacklog int64
	Relaying     bool
	// KeptBytes estimates the part of the log that is kept for the peer, whatever the origin.
	KeptBytes int64
	// Incoming is how many entries the peer last said it had that this log lacks. It is -1 if there are none and the
	// peer is unreachable, since it may have more by now.
	Incoming int64
	// Connected is false while the stream is held up, and Waiting then says by what.
	Connected bool
	Waiting   string
	// Missing says which entry this region waits to get, if the peer is its origin or may have it.
	Missing string
	// Skipped is how many of the peer's entries were dropped before they could be copied here.
	Skipped uint64
	// These count from when the topic was loaded.
	MessagesOut, BytesOut, MessagesIn, BytesIn int64
}

type inboundCounters struct{ messages, bytes atomic.Int64 }

// lagTracker measures a peer's backlog of this log's own entries. Acked requests move it at no cost. The log is read
// only when there are none, as when the peer is unreachable.
type lagTracker struct {
	// point is where the entries above mark start.
	point storage.LocalOriginOffset
	mark  uint64
	valid bool
	// caughtUp says that nothing followed the point. timeEstimated says that the point's time is that of the entry
	// before it.
	caughtUp, timeEstimated bool
	pendingIO
}

func (lag *lagTracker) onAcked(f inflightRequest) {
	if lag.valid && lag.point.Sequence == f.after {
		tally := storage.MessageCount{Messages: lag.point.Messages + f.tally.Messages, Bytes: lag.point.Bytes + f.tally.Bytes}
		lag.point = storage.LocalOriginOffset{Sequence: f.end.sequence, MessageCount: tally, Index: f.end.index, Time: f.newest}
		lag.mark, lag.caughtUp, lag.timeEstimated = f.end.sequence, false, true
	}
}

func (s *sender) updateLag(now time.Time) {
	lag, ost, log := &s.lag, s.topic.protocol.ownProgress(s.stream), s.topic.log
	acked := ost.held
	if !ost.behind() {
		if end := log.Replication.End(); end.Sequence == acked {
			lag.point, lag.mark, lag.valid = end, acked, true
			lag.caughtUp, lag.timeEstimated = true, false
		}
		return
	}
	if lag.caughtUp && lag.mark == acked {
		lag.point.Time, lag.caughtUp = now.UnixMilli(), false // the entry has only just been written
	}
	current := lag.valid && lag.mark == acked
	dated := !lag.timeEstimated && (lag.point.Time != 0 || ost.through <= lag.point.Sequence)
	if lag.running || now.Before(lag.retryAt) {
		return
	}
	if current && (len(ost.inflight) > 0 || (dated && lag.point.Index >= log.Replication.ReadStartAfter(ost.origin, ost.acked.sequence))) {
		return
	}
	earlier := lag.point
	lag.running = s.tasks.Go(func(ctx context.Context) {
		point, err := log.Replication.Locate(ctx, acked, earlier)
		s.topic.update(func(pr *protocol, now time.Time) {
			lag.finish(now, err)
			if err == nil && (!lag.valid || lag.mark != pr.ownProgress(s.stream).held || lag.mark == acked) {
				lag.point, lag.mark, lag.valid = point, acked, true
				lag.caughtUp, lag.timeEstimated = false, false
			}
		})
	})
}

func (s *sender) stats(now time.Time) PeerStats {
	s.updateLag(now)
	pr, st, log, lag := &s.topic.protocol, s.stream, s.topic.log, &s.lag
	own := pr.ownProgress(st)
	stats := PeerStats{Waiting: s.waitReason(now), MessagesOut: st.messages, BytesOut: st.bytes}
	stats.Connected = stats.Waiting == ""
	stats.Missing = cmp.Or(s.topic.reusedProblem(now), pr.describeStall(st.region))
	for origin, mark := range st.remote.marks.All() {
		stats.Incoming += int64(mark - min(log.Sequences.Mark(origin), mark))
	}
	if stats.Incoming == 0 && !stats.Connected {
		stats.Incoming = -1
	}
	for _, ost := range st.originStreams {
		// A region that has never answered needs its own entries only if it turns out to have been rebuilt.
		if !ost.behind() || (ost.origin.Region == st.region && st.remote.incarnation == 0) {
			continue
		}
		size := log.BytesFrom(max(ost.acked.index, log.Replication.ReadStartAfter(ost.origin, ost.acked.sequence)))
		stats.KeptBytes = max(stats.KeptBytes, size)
		lastOwn := max(min(ost.mark, pr.origin.own.Last(ost.origin)), ost.acked.sequence)
		if lastOwn > ost.acked.sequence {
			stats.Backlog += int64(lastOwn - ost.acked.sequence)
			stats.BacklogBytes = max(stats.BacklogBytes, size)
		}
		if ost.mark > lastOwn {
			stats.RelayBacklog += int64(ost.mark - lastOwn)
			stats.Relaying = stats.Relaying || ost.open
		}
	}
	stats.Measured = !own.behind() || (lag.valid && lag.mark == own.held)
	if own.behind() && stats.Measured {
		end, oldest := log.Replication.End(), lag.point.Time
		stats.BacklogMessages = end.Messages - lag.point.Messages
		stats.BacklogBytes = end.Bytes - lag.point.Bytes
		if len(own.inflight) > 0 {
			oldest = own.inflight[0].oldest
		}
		stats.Measured = oldest != 0 || end.Sequence == lag.point.Sequence
		if oldest != 0 {
			stats.Delay = max(now.Sub(time.UnixMilli(oldest)), 0)
		}
	}
	return stats
}

// awaitingSubscriptionConfirm reports whether the stream is in the short pause that follows each new replicated subscription.
func (s *sender) awaitingSubscriptionConfirm(now time.Time) bool {
	if !s.stream.remotePaused && !s.topic.protocol.isPaused(s.stream.region) {
		s.confirmingSince = time.Time{}
		return false
	}
	s.confirmingSince = cmp.Or(s.confirmingSince, now)
	return now.Sub(s.confirmingSince) <= slowPeerAfter
}

func (s *sender) waitReason(now time.Time) string {
	st := s.stream
	switch {
	case !s.topic.service.links.Up(st.region):
		return "the link to " + st.region + " is down"
	case s.awaitingSubscriptionConfirm(now):
		return "" // no cause to refuse a failover, or to call the region unwell
	case s.topic.protocol.isPaused(st.region):
		return st.region + " has yet to confirm a replicated subscription"
	case st.refusal != "":
		return st.refusal
	case s.topic.protocol.origin.Unchecked != nil && !st.answeredAt.IsZero() && now.Sub(st.firstAnswerAt) > slowPeerAfter:
		return "the topic has just got its first peers, and sends nothing until each of them has answered"
	case st.awaitingResponse && !st.silentSince.IsZero() && now.Sub(st.silentSince) > slowPeerAfter:
		return fmt.Sprintf("%s has not answered for %s", st.region, now.Sub(st.silentSince).Round(time.Second))
	}
	for _, ost := range st.originStreams {
		if ost.received > ost.acked.sequence && now.Sub(ost.behindSince) > slowPeerAfter && len(st.remote.wants) > 0 {
			return fmt.Sprintf("%s holds entries back until it has earlier ones of %s", st.region, st.remote.wants[0].Region)
		}
		if ost.blocked() && len(ost.inflight) == 0 && now.Sub(ost.behindSince) > slowPeerAfter {
			return fmt.Sprintf("%s needs entry %d of %s, which this region cannot give it", st.region, ost.sent.sequence+1, ost.origin.Region)
		}
	}
	return ""
}

// Stats describes replication with each peer. It does no I/O.
func (t *Topic) Stats() map[string]PeerStats {
	t.mu.Lock()
	defer t.mu.Unlock()
	all := make(map[string]PeerStats, len(t.senders))
	if len(t.senders) == 0 {
		return all
	}
	now, skipped := time.Now(), t.log.Replication.Skipped()
	for region, s := range t.senders {
		stats := s.stats(now)
		if in := t.inbound[region]; in != nil {
			stats.MessagesIn, stats.BytesIn = in.messages.Load(), in.bytes.Load()
		}
		stats.Skipped = skipped[region]
		all[region] = stats
	}
	return all
}
