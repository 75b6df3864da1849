package storage

import (
	"testing"
	"time"
)

func TestALogKeepsUpWithAClockThatIsAhead(t *testing.T) {
	ahead, here, now := Origin{Region: "a"}, Origin{Region: "b"}, time.UnixMilli(1_000_000)
	const skew = 3_600_000
	var clock Clock
	clock.Receive(&Entry{Origin: ahead, Stamp: now.UnixMilli() + skew}, now)
	unsent := Entry{Origin: ahead, Stamp: now.UnixMilli() + skew + 100}
	later := Entry{Origin: here, Time: now.UnixMilli() + 3000}
	clock.Stamp(&later, here)
	if later.Rank().Compare(unsent.Rank()) <= 0 {
		t.Errorf("an entry that was written seconds later has the stamp %d, below %d", later.Stamp, unsent.Stamp)
	}
	if !clock.Receive(&unsent, now.Add(time.Minute)) {
		t.Error("the earlier entry is not late")
	}
}

func TestEntriesTellWhatTheirWriterHeld(t *testing.T) {
	service := startService(t, Options{}, defaultTiming)
	log := openLog(t, service)
	add := func(e Entry) (stored Entry) {
		t.Helper()
		must(t, appendAll(log, e)[0])
		_, end := log.Bounds()
		read, err := log.Read(t.Context(), end-1, 1, 1)
		must(t, err)
		return read[0]
	}
	alone := add(Entry{Data: []byte("x")})
	plain := alone
	plain.Stamp = 0
	if alone.Stamp == 0 || len(alone.encode()) != len(plain.encode()) {
		t.Errorf("an entry of the only origin takes %d bytes, and %d in version 1", len(alone.encode()), len(plain.encode()))
	}

	a, b, highest := Origin{Region: "a", Incarnation: 1}, Origin{Region: "b", Incarnation: 1}, int64(0)
	held := Marks{}
	for i := range 3 * seenInterval {
		if origin := map[int]Origin{0: a, 1: b, 5: b, 100: b}[i]; origin != (Origin{}) {
			held.Set(origin, held.Of(origin)+1)
			highest = add(Entry{Origin: origin, Sequence: held.Of(origin), Stamp: time.Now().Add(time.Duration(i+1) * time.Hour).UnixMilli()}).Stamp
		}
		if i == 101 {
			must(t, log.Close(t.Context()))
			log = openLog(t, service)
		}
		e := add(Entry{})
		seen, err := log.SeenBy(t.Context(), e.Index)
		must(t, err)
		if !seen.Equal(held) || e.Stamp <= highest {
			t.Fatalf("entry %d has seen %v of %v, and has the stamp %d after %d", e.Sequence, seen, held, e.Stamp, highest)
		}
	}
}

func TestAnOriginsFirstEntryTellsAllThatItsWriterHolds(t *testing.T) {
	far, before, after := Origin{"far", 1}, Origin{"here", 2}, Origin{"here", 3}
	sequencer := Sequencer{Stored: new(MarkOf(far, 7))}
	sequencer.Number(&Entry{Time: 1}, before, true)
	first := Entry{Time: 2}
	sequencer.Number(&first, after, true)
	if first.Seen.Of(far) != 7 || first.Seen.Of(before) != 1 {
		t.Errorf("it has seen %v", first.Seen)
	}
}
