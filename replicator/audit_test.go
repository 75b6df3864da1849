package replicator

import (
	"bytes"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// audit is what really happened in a world. The checks rest on it, and not on what a region believes.
type audit struct {
	// logs has every incarnation of every region, oldest first.
	logs []*memoryLog
	// published has each origin's entries by number, from 1.
	published map[storage.Origin][]storage.Entry
	// earlier has the origins that a log had before each one.
	earlier map[storage.Origin]storage.OwnOrigins
	// lists has the replication list that each origin's region had for itself, and hadList that of each region's first disks.
	lists   map[storage.Origin][]string
	hadList map[string][]string
	// trimmedAmong has a log's peers at the time when it trimmed an entry.
	trimmedAmong map[holding][]string
	// storedAt is when a log got a message's content.
	storedAt map[holding]time.Time
	// troubled is when two regions last had their link come up, and lossyAt when frames were last at risk.
	troubled map[[2]string]time.Time
	lossyAt  time.Time
	// writerHeld has the messages of other origins that each entry's writer had, and excused those that it may overtake.
	writerHeld map[number]storage.Marks
	excused    map[overtaking]bool
	// remoteAcks is how many other regions a receipt needs.
	remoteAcks int
	// These show that a run got as far as the rules that it is to check.
	relayed, gaps, receipts, restores, heldBack, offered int
}

type holding struct {
	log      *memoryLog
	origin   storage.Origin
	sequence uint64
}

type unreceipted struct {
	PendingReceipt
	origin   storage.Origin
	sequence uint64
}

func (a *audit) saw(l *memoryLog, origin storage.Origin, sequence uint64) bool {
	_, stored := a.storedAt[holding{l, origin, sequence}]
	return stored
}

// isFor says who is to get a message, without the code under test.
func (w *world) isFor(e *storage.Entry, region string) bool {
	named := func(list []string) bool { return list == nil || slices.Contains(list, region) }
	return e.Origin.Region == region || (!e.Local && named(e.ReplicateTo) && named(w.audit.lists[e.Origin]))
}

// auditEntry checks that a log stores each message once, in order, and only where it is meant to be.
func (w *world) auditEntry(s *site, e *storage.Entry) {
	a, l := &w.audit, s.log
	if e.Local {
		return
	}
	if e.Origin == l.origin {
		// Numbers that were lost in every region may be given out again.
		w.auditNumber(s, e)
		a.lists[e.Origin] = s.only
		w.auditWriting(s, e)
		a.published[e.Origin] = append(a.published[e.Origin][:e.Sequence-1], *e)
	}
	w.auditOrderOfOrigins(s, e)
	w.auditCausalOrder(s, e)
	mark := l.marks.Of(e.Origin)
	if e.Sequence <= mark || (e.Kind != storage.Gap && e.Sequence != mark+1) || e.Sequence > uint64(len(a.published[e.Origin])) {
		w.failf("order: %s stores entry %d of %s after %d", s.name, e.Sequence, e.Origin.Region, mark)
		return
	}
	switch original := &a.published[e.Origin][e.Sequence-1]; {
	case e.Kind == storage.Gap:
		a.gaps++
	case e.Kind == storage.Placeholder && (w.isFor(original, s.name) || len(e.Data) > 0):
		w.failf("stub: %s has one for entry %d of %s", s.name, e.Sequence, e.Origin.Region)
	case e.Kind == storage.Placeholder:
	case !w.isFor(original, s.name) || !bytes.Equal(e.Data, original.Data):
		w.failf("leak: %s stores %q as entry %d of %s", s.name, e.Data, e.Sequence, e.Origin.Region)
	default:
		a.storedAt[holding{l, e.Origin, e.Sequence}] = w.now
	}
}

// auditGap checks that neither the origin nor a region within reach has what a site passes over.
func (w *world) auditGap(s *site, gap storage.Entry) {
	a := &w.audit
	for _, other := range w.sites {
		// One that has just been put back may have what it had lost when it last answered.
		if other == s || other.log == nil || !slices.Contains(w.members, other.name) || other.log.putBackAt.After(s.exchange.stalledSince(gap.Origin, w.now)) {
			continue
		}
		l := other.log
		quiet := w.now.Sub(a.troubled[pair(s.name, other.name)]) > 3*time.Second && w.now.Sub(a.lossyAt) > 3*time.Second
		inReach := quiet && !w.lossy && w.linked(s.name, other.name) && slices.Contains(other.peers, s.name) && slices.Contains(s.peers, other.name)
		for _, e := range l.entries[min(max(l.first, l.expired), l.end()):] {
			passed := e.Origin == gap.Origin && e.Sequence > s.log.sequencer.Pending.Of(e.Origin) && e.Sequence <= gap.Sequence
			if !passed || e.Kind != storage.Message || !w.isFor(&e, s.name) {
				continue
			}
			if e.Sequence <= l.own.Last(e.Origin) {
				w.failf("origin has it: %s passes over entry %d of %s", s.name, e.Sequence, other.name)
			} else if inReach && w.now.Sub(a.storedAt[holding{l, e.Origin, e.Sequence}]) > 3*time.Second {
				w.failf("peer has it: %s passes over entry %d of %s, which %s holds", s.name, e.Sequence, e.Origin.Region, other.name)
			} else if slices.Contains(other.peers, s.name) && slices.Contains(s.peers, other.name) && !w.dropped(e.Origin, e.Sequence) &&
				a.storedAt[holding{l, e.Origin, e.Sequence}].Before(s.exchange.stalledSince(gap.Origin, w.now)) {
				w.failf("absent peer has it: %s passes over entry %d of %s, which %s holds", s.name, e.Sequence, e.Origin.Region, other.name)
			}
		}
	}
}

// auditTrim checks that every peer has had, in some incarnation, what a site lets go.
func (w *world) auditTrim(s *site, e *storage.Entry) {
	for _, peer := range s.peers {
		had := slices.ContainsFunc(w.audit.logs, func(l *memoryLog) bool { return l.origin.Region == peer && l.marks.Of(e.Origin) >= e.Sequence })
		if e.Kind == storage.Message && w.isFor(e, peer) && !had {
			w.failf("trim: %s lets entry %d of %s go before %s has it", s.name, e.Sequence, e.Origin.Region, peer)
		}
	}
}

// auditIncarnation checks a request that a site has taken. Its sender's incarnation may have ended, if the site cannot know
// yet.
func (w *world) auditIncarnation(s *site, o *appendRequest, life uint64) {
	from := w.site(o.from.Region)
	if from.log != nil && life != from.log.origin.Incarnation && s.exchange.stream(from.name).remote.incarnation == from.log.origin.Incarnation {
		w.failf("former life: %s takes an offer from one of %s", s.name, from.name)
	}
	w.audit.offered += len(o.entries)
	if len(o.entries) > 0 && o.origin.Region != from.name {
		w.audit.relayed++
	}
}

// giveReceipts checks that a receipt means that enough other regions have stored the message.
func (w *world) giveReceipts(s *site) {
	a := &w.audit
	if len(s.waiting) == 0 {
		return
	}
	holders := s.exchange.peerMarks(func(string) bool { return true })
	s.waiting = slices.DeleteFunc(s.waiting, func(m unreceipted) bool {
		if w.flaw.claim != nil {
			w.flaw.claim(&m.PendingReceipt)
		}
		held, err := holders.Confirm(m.PendingReceipt, a.remoteAcks)
		if held {
			a.receipts++
			regions := map[string]bool{}
			for _, l := range a.logs {
				if l.origin.Region != s.name && a.saw(l, m.origin, m.sequence) {
					regions[l.origin.Region] = true
				}
			}
			if len(regions) < a.remoteAcks {
				w.failf("receipt: %s gives one for entry %d, which %d of %d regions hold", s.name, m.sequence, len(regions), a.remoteAcks)
			}
		}
		return held || err != nil
	})
}

// auditDelete checks that a delete in a site would discard nothing elsewhere that the site has not seen.
func (w *world) auditDelete(s *site) {
	for _, other := range w.sites {
		if other == s || other.log == nil {
			continue
		}
		for _, e := range other.log.entries[other.log.first:] {
			sight := SeenRange{Passed: s.log.passed.Of(e.Origin), Mark: s.log.marks.Of(e.Origin), Regions: []string{s.name}}
			if w.flaw.sight != nil {
				w.flaw.sight(&sight)
			}
			if e.Kind == storage.Message && sight.Covers(&e) && !w.audit.saw(s.log, e.Origin, e.Sequence) {
				w.failf("delete: one in %s discards entry %d of %s in %s", s.name, e.Sequence, e.Origin.Region, other.name)
			}
		}
	}
}

// auditEnd checks that the members have caught up, have released their disks, and have fallen silent.
func (w *world) auditEnd() {
	for _, name := range w.members {
		s := w.site(name)
		for _, peer := range s.peers {
			for origin, mark := range s.log.marks.All() {
				only := w.audit.lists[origin]
				if theirs := w.site(peer).log.marks.Of(origin); theirs < mark && (only == nil || slices.Contains(only, peer)) {
					w.failf("stall: %s has %d entries of %s, and %s only %d", name, mark, origin.Region, peer, theirs)
				}
			}
			if !s.log.heard.Holds(peer, s.log.lists.Narrow(peer, s.log.marks)) {
				w.failf("stall: %s keeps entries for %s", name, peer)
			}
		}
		if len(s.waiting)+s.unsent > 0 {
			w.failf("stall: %s owes %d receipts", name, len(s.waiting)+s.unsent)
		}
		w.auditDelete(s)
	}
	if w.now.Sub(w.lastPost) < 5*time.Second {
		w.failf("stall: regions that are level still send frames")
	}
	if len(w.passengers) == 0 {
		w.auditDisksAreReleased()
	}
}
