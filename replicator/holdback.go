package replicator

import (
	"bytes"
	"math"
	"slices"
	"sort"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// Order is causal: an entry that a region wrote while it held another is stored after that one everywhere.
//
// With each entry, a sender names the marks that its log had before that entry, and the receiver holds the entry back
// until it has reached them too. That is true of the writer's log, and therefore of every log which relays the entry.
// Trimmed and skipped entries need no care, since a log keeps their sequence numbers. The sender once had all that it
// names, so it either relays that or reports it as unavailable, which starts a stall (see gaps.go).

const (
	// arrivalGrace is how long after an origin's last request its entries count as on their way. Regions that write at
	// once depend on each other all the time, and to relay for that would double their traffic.
	arrivalGrace = 200 * time.Millisecond
	// holdbackTimeout is how long entries are held back while nothing that they wait for comes. They are then sent again.
	holdbackTimeout = 5 * time.Second
)

// dependencies returns what a region is to store before some entries of one origin, which are among those read.
// The first entry has all of its dependencies, and the others those that have changed.
func (pr *protocol) dependencies(region string, read, entries []storage.Entry) (all []dependency) {
	if len(entries) == 0 {
		return nil
	}
	own := entries[0].Origin
	changed := pr.log.MarksBefore(entries[0].Index).Without(func(origin storage.Origin, _ uint64) bool { return origin == own })
	if len(changed) == 0 {
		return nil
	}
	// A region is never sent its current origin, but may have lost some of that in a restore.
	notReplicated := map[storage.Origin]bool{}
	for origin := range changed.All() {
		notReplicated[origin] = origin.Region != region && !pr.log.ShouldReplicate(region, origin)
	}
	for i := 0; len(entries) > 0; i++ {
		switch e := &read[i]; {
		case e.Index == entries[0].Index:
			for origin, mark := range changed.All() {
				if mark > 0 && !notReplicated[origin] {
					all = append(all, dependency{from: e.Sequence, origin: origin, mark: mark})
				}
			}
			changed = changed[:0]
			entries = entries[1:]
		case !e.Local && e.Origin != own:
			changed.Raise(e.Origin, e.Sequence)
		}
	}
	return all
}

// holdbackQueue has consecutive entries of one origin, from one sender, that wait for entries of other origins. It is
// never empty. It may be dropped at any time: the sender sees a loss in the next response, and sends them again.
type holdbackQueue struct {
	origin  storage.Origin
	entries []storage.Entry
	size    int
	// borrowed counts the entries at the end whose data still points into their request's buffer.
	borrowed int
	// dependencies are those that were not met when last looked at, and met has the others.
	dependencies []dependency
	met          storage.Marks

	// wants are the origins that the sender is asked to relay.
	wants []storage.Origin
	// progress is the sum of the marks that the first entry depends on, and since is when it last changed.
	progress uint64
	since    time.Time
	// timed is the sequence number that was last in the queue at timedAt. While it is still there, it shows how long
	// entries wait.
	timed   uint64
	timedAt time.Time
}

func (q *holdbackQueue) last() uint64 { return q.entries[len(q.entries)-1].Sequence }

type releasedEntries struct {
	// from is the region that sent them.
	from    string
	entries []storage.Entry
	// after has the marks that they depend on. The appends that reach those marks may yet fail.
	after storage.Marks
}

// holdBack takes a request's entries, and reports whether they need not have been sent: the log had all of them
// already, or is getting their origin from its own region. Its caller then appends each nextRelease until there is
// none, and calls keepHeldBack.
func (pr *protocol) holdBack(now time.Time, req *appendRequest) (redundant bool) {
	s := pr.stream(req.from.Region)
	if s == nil || len(req.entries) == 0 {
		return false
	}
	if req.origin.Region == s.region {
		s.arriving, s.arrivedAt = req.origin, now
	}
	mark, first := pr.log.PendingMark(req.origin), req.entries[0].Sequence
	q := s.holdback(req.origin)
	switch {
	case q == nil || first <= mark+1:
		s.heldBack = slices.DeleteFunc(s.heldBack, func(other *holdbackQueue) bool { return other == q })
		q = &holdbackQueue{origin: req.origin, entries: req.entries, since: now}
		s.heldBack = append(s.heldBack, q)
	case first == q.last()+1:
		q.entries = append(q.entries, req.entries...)
	default:
		return false
	}
	q.dependencies = append(q.dependencies, req.dependencies...)
	q.size, q.borrowed, pr.receiving = q.size+sizeOf(req.entries), len(req.entries), q
	return q.last() <= mark || (req.origin.Region != s.region && now.Before(pr.arrivingUntil(req.origin)))
}

// arrivingUntil returns when an origin's entries no longer count as on their way from its region.
func (pr *protocol) arrivingUntil(origin storage.Origin) time.Time {
	if home := pr.stream(origin.Region); home != nil && home.arriving == origin {
		return home.arrivedAt.Add(arrivalGrace)
	}
	return time.Time{}
}

// keepHeldBack copies the entries of the last request that still wait, or drops them if they take more than room bytes.
// A queue always keeps its first entry, without which two senders could wait for each other.
func (pr *protocol) keepHeldBack(room int) {
	q := pr.receiving
	pr.receiving = nil
	if q == nil {
		return
	}
	start := max(len(q.entries)-q.borrowed, 0)
	if sizeOf(q.entries[start:]) > room && len(q.entries) > 0 {
		kept := max(start, 1)
		q.size -= sizeOf(q.entries[kept:])
		q.entries = slices.Clone(q.entries[:kept])
		q.dependencies = slices.DeleteFunc(q.dependencies, func(d dependency) bool { return d.from > q.last() })
	}
	for i := start; i < len(q.entries); i++ {
		q.entries[i].Data = bytes.Clone(q.entries[i].Data)
	}
	q.borrowed = 0
}

func sizeOf(entries []storage.Entry) (size int) {
	for i := range entries {
		size += entrySize(&entries[i])
	}
	return size
}

func (s *peerStream) holdback(origin storage.Origin) *holdbackQueue {
	return find(s.heldBack, func(q *holdbackQueue) bool { return q.origin == origin })
}

func (pr *protocol) heldBackSize() (size int) {
	for _, s := range pr.streams {
		for _, q := range s.heldBack {
			size += q.size
		}
	}
	return size
}

func (pr *protocol) nextRelease(now time.Time) (releasedEntries, bool) {
	s, q, count := pr.findRelease(now)
	if q == nil {
		return releasedEntries{}, false
	}
	r := releasedEntries{from: s.region, entries: q.entries[:count:count], after: q.met.Clone()}
	q.entries, q.size = q.entries[count:], q.size-sizeOf(r.entries)
	if len(q.entries) == 0 {
		s.heldBack = slices.DeleteFunc(s.heldBack, func(other *holdbackQueue) bool { return other == q })
	}
	return r, true
}

func (pr *protocol) findRelease(now time.Time) (from *peerStream, queue *holdbackQueue, count int) {
	for _, s := range pr.streams {
		for _, q := range s.heldBack {
			if count := pr.releasable(now, q); count > 0 {
				return s, q, count
			}
		}
	}
	// A sender's log may have more before an entry than its writer's had. So two senders that have concurrent entries
	// in opposite orders, and can each no longer supply the one that comes first, would wait for each other. The
	// entries' ranks show that neither writer held the other's entry, which breaks the tie.
	for _, s := range pr.streams {
		for _, q := range s.heldBack {
			mayPrecede := func(origin storage.Origin) bool { return !pr.nextRanksAbove(origin, &q.entries[0]) }
			if !slices.ContainsFunc(pr.awaitedOrigins(now, q), mayPrecede) {
				return s, q, 1
			}
		}
	}
	return nil, nil, 0
}

// releasable returns how many of a queue's first entries wait for nothing. Those that the log
// has already, or that do not follow on from its mark, are left for it to refuse.
func (pr *protocol) releasable(now time.Time, q *holdbackQueue) int {
	next := pr.log.PendingMark(q.origin) + 1
	if q.entries[0].Sequence > next {
		return len(q.entries)
	}
	limit, seen := uint64(math.MaxUint64), 0
	var unmet []dependency
	for ; seen < len(q.dependencies) && limit == math.MaxUint64; seen++ {
		d := q.dependencies[seen]
		if pr.log.PendingMark(d.origin) >= d.mark {
			q.met.Raise(d.origin, d.mark)
			continue
		}
		unmet = append(unmet, d)
		if !pr.dependencyWaived(now, q, d.origin) {
			limit = max(d.from, next)
		}
	}
	q.dependencies = q.dependencies[seen-len(unmet):]
	copy(q.dependencies, unmet)
	return sort.Search(len(q.entries), func(i int) bool { return q.entries[i].Sequence >= limit })
}

// unmetOrigins returns the origins of which the log lacks entries that come before a queue's first.
func (pr *protocol) unmetOrigins(q *holdbackQueue) (origins []storage.Origin) {
	for _, d := range q.dependencies {
		if d.from > q.entries[0].Sequence {
			break
		}
		if pr.log.PendingMark(d.origin) < d.mark && !slices.Contains(origins, d.origin) {
			origins = append(origins, d.origin)
		}
	}
	slices.SortFunc(origins, storage.Origin.Compare)
	return origins
}

func (pr *protocol) awaitedOrigins(now time.Time, q *holdbackQueue) []storage.Origin {
	return slices.DeleteFunc(pr.unmetOrigins(q), func(origin storage.Origin) bool { return pr.dependencyWaived(now, q, origin) })
}

// dependencyWaived reports whether a queue goes on without an origin, since the next entry of that can come only from a
// region that is unreachable. A lost region would otherwise stop all the others. Its own later origins do wait.
func (pr *protocol) dependencyWaived(now time.Time, q *holdbackQueue, origin storage.Origin) bool {
	if len(pr.stalls) == 0 || origin.Region == q.origin.Region {
		return false
	}
	outOfReach := func(other storage.Origin) bool {
		return other.Region == origin.Region && slices.ContainsFunc(pr.stalls, func(stalled *stall) bool {
			awaited := pr.stream(stalled.awaited)
			return stalled.origin == other && stalled.mark == pr.log.PendingMark(other) && awaited != nil && awaited.unreachable(now)
		})
	}
	return outOfReach(origin) || slices.ContainsFunc(pr.streams, func(s *peerStream) bool {
		theirs := s.holdback(origin)
		return theirs != nil && slices.ContainsFunc(pr.unmetOrigins(theirs), outOfReach)
	})
}

// nextRanksAbove reports whether an origin's next entry is held back too, and ranks above another entry.
func (pr *protocol) nextRanksAbove(origin storage.Origin, e *storage.Entry) bool {
	return slices.ContainsFunc(pr.streams, func(s *peerStream) bool {
		q := s.holdback(origin)
		return q != nil && q.entries[0].Rank().Compare(e.Rank()) > 0
	})
}

// checkHoldbacks asks each sender for what its entries wait for, unless that is on its way and keeps up.
func (pr *protocol) checkHoldbacks(now time.Time, up func(region string) bool, a *actions) {
	if pr.receiving != nil {
		return
	}
	if _, q, _ := pr.findRelease(now); q != nil {
		a.release = true
		return
	}
	for _, s := range pr.streams {
		for _, q := range s.heldBack {
			asked, progress := q.wants, q.entries[0].Sequence
			q.wants = nil
			if q.entries[0].Sequence > q.timed {
				q.timed, q.timedAt = q.last(), now
			}
			for _, origin := range pr.awaitedOrigins(now, q) {
				progress += pr.log.PendingMark(origin)
				if until := pr.arrivingUntil(origin); now.Before(until) && up(origin.Region) && now.Sub(q.timedAt) < relayDelay {
					a.wakeAt(until)
					continue
				}
				q.wants = append(q.wants, origin)
				s.stateChanged = s.stateChanged || !slices.Contains(asked, origin)
			}
			if progress != q.progress {
				q.progress, q.since = progress, now
			}
			a.wakeAt(q.since.Add(holdbackTimeout))
		}
		s.heldBack = slices.DeleteFunc(s.heldBack, func(q *holdbackQueue) bool { return now.Sub(q.since) >= holdbackTimeout })
	}
}

// releaseStored is called once released entries are durable. Their sender awaits no response that would tell it, so it
// is sent the log's state.
func (pr *protocol) releaseStored(region string) {
	if s := pr.stream(region); s != nil {
		s.stateChanged = true
	}
}

// receivedMarks returns how far the log has what a request says was sent, counting what is held back or not yet
// durable. It leaves out the origins for which marks already cover all of that.
func (pr *protocol) receivedMarks(req *appendRequest, marks storage.Marks) (taken storage.Marks) {
	s := pr.stream(req.from.Region)
	for origin, sent := range req.sent.All() {
		if s == nil || sent <= marks.Of(origin) {
			continue
		}
		taken.Raise(origin, pr.log.PendingMark(origin))
		if q := s.holdback(origin); q != nil {
			taken.Raise(origin, q.last())
		}
	}
	return taken
}
