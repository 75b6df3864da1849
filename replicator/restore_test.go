package replicator

import (
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/storage"
)

// restoreTime is how long a region is down when it is put back. No frame that it has sent outlasts that.
const restoreTime = 21 * time.Second

func (l *memoryLog) Own() storage.OwnOrigins          { return l.own }
func (l *memoryLog) OriginState() storage.OriginState { return l.state }

func (l *memoryLog) RegionsHolding(origin storage.Origin) []string {
	return l.heard.RegionsHolding(origin)
}
func (l *memoryLog) PendingMark(origin storage.Origin) uint64 { return l.sequencer.Pending.Of(origin) }

// copyOf returns what a copy of a log's folders would hold, whether or not its site is running.
func (w *world) copyOf(l *memoryLog) *memoryLog {
	c := &memoryLog{
		origin: l.origin, own: l.own, entries: slices.Clone(l.entries), first: l.first, expired: l.expired,
		marks: l.marks.Clone(), passed: l.passed.Clone(), saved: maps.Clone(l.saved), flaw: l.flaw,
		members: l.members, sequencer: storage.Sequencer{Clock: l.sequencer.Clock}, unneeded: l.unneeded, lists: l.lists,
	}
	if c.members == nil {
		c.members = w.members
	}
	c.sequencer.Pending, c.heard = c.marks.Clone(), maps.Clone(c.saved)
	for _, e := range c.entries {
		if at, stored := w.audit.storedAt[holding{l, e.Origin, e.Sequence}]; stored {
			w.audit.storedAt[holding{c, e.Origin, e.Sequence}] = at
		}
	}
	for _, p := range w.passengers {
		p.copied(l, c)
	}
	return c
}

// putBack stops a site and replaces its log with the copy, which can be used again.
func (w *world) putBack(s *site) {
	w.crash(s)
	if s.log.marks.Of(s.backup.origin) > s.backup.marks.Of(s.backup.origin) || s.log.origin != s.backup.origin {
		w.audit.restores++
	}
	s.log, s.waiting, s.downUntil = w.copyOf(s.backup), nil, w.now.Add(restoreTime)
	s.log.putBackAt = w.now
	w.audit.logs = append(w.audit.logs, s.log)
}

// store carries out a decision about the origin, which takes a moment.
func (w *world) store(s *site, v originDecision) {
	w.within(s, w.upTo(20*time.Millisecond), func() {
		switch l := s.log; v {
		case replaceOrigin:
			l.own = replaced(l.own, l.marks.Of(l.origin), w.random.Uint64()|1)
			l.origin = l.own.Current()
			w.audit.earlier[l.origin] = l.own[:len(l.own)-1]
		case recordReused:
			w.failf("reuse: %s finds out only after it was let go on", s.name)
		}
		s.log.state.Confirmed, s.log.members = true, nil
		s.exchange.originStored(w.now, nil)
	})
}

// auditNumber checks that a site gives out no number that means something else to one of its peers.
func (w *world) auditNumber(s *site, e *storage.Entry) {
	for _, name := range s.peers {
		peer := w.site(name)
		if peer.log == nil {
			continue
		}
		if peer.log.marks.Of(e.Origin) >= e.Sequence {
			w.failf("reuse: %s gives out number %d, which %s holds", s.name, e.Sequence, name)
		}
		for _, p := range w.passengers {
			if p.acked(peer.log).Of(e.Origin) >= e.Sequence {
				w.failf("acked reuse: %s gives out number %d, which %s takes for acked", s.name, e.Sequence, name)
			}
		}
	}
}

// auditOrderOfOrigins checks that a log stores a message only after all that its writer had written before.
func (w *world) auditOrderOfOrigins(s *site, e *storage.Entry) {
	for _, earlier := range w.audit.earlier[e.Origin] {
		if mark := s.log.marks.Of(earlier.Origin); e.Kind == storage.Message && mark < earlier.Last && !w.mixed {
			w.failf("overtaking: %s stores entry %d of a later origin of %s, with %d of %d of an earlier", s.name, e.Sequence, e.Origin.Region, mark, earlier.Last)
		}
	}
}

func (u *subscriber) copied(from, to *memoryLog) {
	d := u.desks[from]
	u.desks[to] = &desk{log: to, savedCursor: maps.Clone(d.savedCursor), records: slices.Clone(d.records), trimmed: d.trimmed}
	u.restore(u.desks[to])
}

func (u *subscriber) acked(l *memoryLog) storage.Marks {
	state := u.desks[l].progress.State()
	return mergeMarks(state.Start.Highest(), state.Acks.Highest())
}

func (pr *protocol) stalledSince(origin storage.Origin, now time.Time) time.Time {
	for _, held := range pr.stalls {
		if held.origin == origin {
			return held.since
		}
	}
	return now
}

func TestAGapWaitsForItsOriginWhenTheRegionThatToldOfItGoesAway(t *testing.T) {
	now, origin := time.Unix(3600, 0), storage.Origin{Region: "c", Incarnation: 1}
	told := &peerStream{region: "b", isPeer: true, silentSince: now.Add(-2 * unreachableAfter), remote: logState{unavailable: []unavailableRange{{origin: origin, through: 5, originExpected: true}}}}
	pr, held := &protocol{self: storage.Origin{Region: "a", Incarnation: 1}, streams: []*peerStream{told}}, &stall{origin: origin}
	if !pr.originExpected(now, held) {
		t.Error("c is given up because b is away")
	}
	pr.streams = append(pr.streams, &peerStream{region: "d", isPeer: true, remote: logState{unavailable: []unavailableRange{{origin: origin, through: 5}}}})
	if pr.originExpected(now, held) {
		t.Error("c is waited for, though d has given it up since")
	}
}

func TestWhatWentUncheckedWaitsForEveryPeerUnlessOneHasVersion1(t *testing.T) {
	now := time.Unix(3600, 0)
	onlyB := func(region string) bool { return region == "b" }
	for keepsOrder, want := range map[bool]originDecision{true: undecided, false: confirmOrigin} {
		pr := &protocol{streams: []*peerStream{{region: "b", isPeer: true, answeredAt: now, firstAnswerAt: now}, {region: "c", isPeer: true}}}
		pr.origin.Confirmed, pr.origin.Unchecked = true, new(uint64(7))
		pr.origin.keepsOrder = func() bool { return keepsOrder }
		if got := pr.decideOrigin(now, onlyB, &actions{}); got != want {
			t.Errorf("with c away and version 2 = %v, the verdict is %d, not %d", keepsOrder, got, want)
		}
	}
}

func TestAnEntryThatIsFetchedAgainSaysWhatItsWriterHeld(t *testing.T) {
	_, a, b := twoRegions(t)
	a.publish(storage.Entry{}, "first")
	first := a.load().log.Origin()
	regiontest.Eventually(t, "b has the first", func() bool { return b.load().log.Sequences.Mark(first) == 1 })
	b.publish(storage.Entry{}, "second")
	second := b.load().log.Origin()
	held, err := b.load().ReadForRestore(t.Context(), "a", second, 1, 1)
	if got := a.load().PrepareRestored(held, second); err != nil || len(got) != 1 || got[0].Seen.Of(first) != 1 {
		t.Errorf("got %+v and %v", got, err)
	}
}

// replaced returns the list after the present origin has ended at a number, and another incarnation has begun.
func replaced(own storage.OwnOrigins, last, incarnation uint64) storage.OwnOrigins {
	next, present := slices.Clone(own[:len(own)-1]), own.Current()
	if last > 0 {
		next = append(next, storage.OwnOrigin{Origin: present, Last: last})
	}
	return append(next, storage.FirstOrigin(storage.Origin{Region: present.Region, Incarnation: incarnation})...)
}
