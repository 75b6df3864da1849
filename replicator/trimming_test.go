package replicator

import (
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

func (l *memoryLog) OriginLists() storage.OriginLists { return l.lists }

// through returns the numbers that lie before an index.
func (l *memoryLog) through(index int64) storage.Marks {
	marks := l.marks.Clone()
	for _, e := range slices.Backward(l.entries[index:]) {
		if !e.Local && e.Kind != storage.Gap {
			marks.Set(e.Origin, e.Sequence-1)
		}
	}
	return marks
}

func (l *memoryLog) RetentionReport() *storage.RetentionReport {
	if l.retentionReport != nil {
		return l.retentionReport
	}
	h := &storage.RetentionReport{Unneeded: l.through(l.unneeded), Independent: l.independent}
	trimmed := l.through(l.first)
	for _, origin := range trimmed.Origins() {
		if trimmed.Of(origin) > 0 {
			h.Missing = append(h.Missing, storage.Span{Origin: origin, First: 1, Last: trimmed.Of(origin)})
		}
	}
	for _, e := range l.entries[l.first:] {
		if e.Kind == storage.Gap {
			h.Missing = append(h.Missing, storage.Span{Origin: e.Origin, First: e.GapStart, Last: e.Sequence})
		}
	}
	l.retentionReport = h
	return h
}

// segments gives each entry that is not trimmed a sealed segment of its own.
func (l *memoryLog) segments() (segments []*storage.Segment) {
	marks := storage.Marks{}
	for i, e := range l.entries {
		if !e.Local && (!l.flaw.keepOnlyOwn || e.Origin == l.origin) {
			marks.Set(e.Origin, e.Sequence)
		}
		if index := int64(i); index >= l.first {
			s := &storage.Segment{Ledger: index + 1, Start: index, Entries: 1}
			s.Seal(marks)
			segments = append(segments, s)
		}
	}
	return segments
}

// trim does what the real rules decide for a log whose cursors have reached an index.
func (w *world) trim(s *site, below int64) {
	l := s.log
	for _, p := range w.passengers {
		below = min(below, p.hold(s))
	}
	rules := storage.TrimRules{
		Now: w.now, Needed: below, Unneeded: l.unneeded, Declared: l.unneeded,
		Retention: storage.Retention{Independent: l.independent},
		Peers:     storage.PeerView{Self: s.name, Regions: s.peers, Reports: l.heard, Lists: l.lists, SkippedBelow: l.forfeited},
	}
	expired := rules.Expired(l.segments())
	if w.flaw.declaresAtTrim {
		expired = rules.Trimmable(expired)
	}
	l.unneeded = max(l.unneeded, rules.ToDeclare(expired))
	rules.Retention.Independent = l.independent || w.flaw.keepsNothingForPeers
	for range rules.Trimmable(expired) {
		if e := &l.entries[l.first]; !e.Local && l.first >= l.forfeited {
			w.auditTrim(s, e)
			w.audit.trimmedAmong[holding{l, e.Origin, e.Sequence}] = s.peers
		}
		l.first++
	}
	l.unneeded, l.retentionReport = max(l.unneeded, l.first), nil
}

// storeLists takes a moment, in which the site may crash.
func (w *world) storeLists(s *site, lists storage.OriginLists) {
	delay := w.upTo(20 * time.Millisecond)
	if w.lossy {
		delay = w.upTo(2 * time.Second)
	}
	w.within(s, delay, func() {
		s.log.lists = lists
		s.exchange.lists.finish(w.now, nil)
	})
}

// dropped reports whether any log has ever trimmed, expired or skipped an entry.
func (w *world) dropped(origin storage.Origin, sequence uint64) bool {
	return slices.ContainsFunc(w.audit.logs, func(l *memoryLog) bool {
		return l.through(min(max(l.first, l.expired), l.end())).Of(origin) >= sequence || l.passed.Of(origin) >= sequence
	})
}

// auditBacklogIsKept checks that the peers still have all that a subscription, which starts at an index, can ask of them.
func (w *world) auditBacklogIsKept(s *site, start int64) {
	for _, e := range s.log.entries[start:] {
		// A region that has lost its folders may have given its word before.
		promised := func(l *memoryLog) bool {
			return l != s.log && l.origin.Region == s.name && l.through(l.unneeded).Of(e.Origin) >= e.Sequence
		}
		for _, peer := range s.peers {
			peers := w.audit.trimmedAmong[holding{w.site(peer).log, e.Origin, e.Sequence}]
			if e.Kind == storage.Message && !s.log.independent && slices.Contains(peers, s.name) && !slices.ContainsFunc(w.audit.logs, promised) &&
				(w.audit.hadList[s.name] == nil || slices.Contains(w.audit.hadList[s.name], peer)) {
				w.failf("backlog: %s has trimmed entry %d of %s, which a subscription of %s starts before", peer, e.Sequence, e.Origin.Region, s.name)
			}
		}
	}
}

// auditDisksAreReleased checks that regions which need nothing do not keep each other's entries.
func (w *world) auditDisksAreReleased() {
	for range 2 {
		for _, name := range w.members {
			s := w.site(name)
			w.trim(s, s.log.end())
			w.step(s)
		}
		w.run(5 * time.Second)
	}
	for _, name := range w.members {
		if l := w.site(name).log; l.first < l.end() {
			w.failf("pinned: %s keeps %d entries that no region needs", name, l.end()-l.first)
		}
	}
}
