package storage

import (
	"sync"
	"testing"
)

// unheard is the state of a replicated subscription whose other regions are told nothing.
type unheard struct{ sync.Mutex }

func (*unheard) CursorChanged()         {}
func (*unheard) Seeking(GlobalPosition) {}
func (*unheard) Encode(bool) []byte     { return []byte{0} }
func (*unheard) Acked() SequenceSet     { return SequenceSet{} }

func appendDuplicateOf(t *testing.T, l *Log, original int64) {
	e := message(original)
	e.Kind, e.DuplicateOf = DuplicateCopy, []OriginalRef{{Index: original, Length: e.Count, OriginalCount: e.Count}}
	must(t, appendAll(l, e)[0])
}

func TestOnlyACursorThatIsReadCompactedStopsAtADuplicateCopy(t *testing.T) {
	t.Parallel()
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	compacted, plain := newCursor(t, l, "compacted"), newCursor(t, l, "plain")
	compacted.SetReadCompacted(true)
	fill(t, l, 1)
	for _, c := range l.Cursors() {
		c.Ack(0)
		syncCursor(t, c)
	}
	appendDuplicateOf(t, l, 0)
	if compacted.Backlog() != 1 || plain.Backlog() != 0 {
		t.Errorf("the backlogs are %d and %d", compacted.Backlog(), plain.Backlog())
	}
	crash(l)
	l = openLog(t, s)
	compacted, plain = l.Cursors()[0], l.Cursors()[1]
	if compacted.Backlog() != 1 || plain.Backlog() != 0 {
		t.Errorf("after a crash the backlogs are %d and %d", compacted.Backlog(), plain.Backlog())
	}

	// The next consumer may find only the copy of an original that the last one has not acked.
	fill(t, l, 1)
	appendDuplicateOf(t, l, 2)
	compacted.Ack(1, 3)
	for _, c := range l.Cursors() {
		c.SetReadCompacted(true)
		if !c.Acked(1) || c.Acked(3) {
			t.Errorf("%s has acked the copies: %v, %v", c.Name(), c.Acked(1), c.Acked(3))
		}
	}
}

func TestOtherRegionsHearOfACopysAckOnceItsOriginalIsAcked(t *testing.T) {
	t.Parallel()
	l := openLog(t, startService(t, Options{}, quickTiming))
	c, err := l.NewReplicatedCursor(t.Context(), "sub", &unheard{})
	must(t, err)
	c.SetReadCompacted(true)
	fill(t, l, 2)
	appendDuplicateOf(t, l, 0)
	c.AckRange(1, 3)
	if acked := c.TakeAcks(); acked.Has(l.Origin(), 3) || !acked.Has(l.Origin(), 2) {
		t.Error("before the original is acked, only the other message is to count")
	}
	c.Ack(0)
	if acked := c.TakeAcks(); !acked.Has(l.Origin(), 1) || !acked.Has(l.Origin(), 3) {
		t.Error("the two copies do not count as acked")
	}
}
