package replicator

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// skews are how wrong the regions' clocks are.
var skews = map[string]time.Duration{"a": 10 * time.Minute, "b": -10 * time.Minute, "c": time.Second}

// MarksBefore counts a gap from the origin's entry before it, as a log's numbering does.
func (l *memoryLog) MarksBefore(index int64) storage.Marks {
	marks := l.Marks()
	for i := l.end() - 1; i >= max(index, l.first); i-- {
		if e := &l.entries[i]; !e.Local && e.Kind != storage.Gap {
			marks.Set(e.Origin, e.Sequence-1)
		}
	}
	return marks
}

// appendReleases does what the Topic's does, but for the response.
func (w *world) appendReleases(s *site, sender string) {
	pr := s.exchange
	for r, found := pr.nextRelease(w.now); found; r, found = pr.nextRelease(w.now) {
		for _, e := range r.entries {
			// As with an appender, all that follow a failure fail too. The marks show what was refused.
			if !s.log.sequencer.Reached(r.after) {
				break
			}
			if err := w.append(s, e, func() {}); err != nil && !errors.Is(err, storage.ErrDuplicate) {
				break
			}
		}
		if r.from != sender {
			w.enqueue(s, func() { pr.releaseStored(r.from) })
		}
	}
	pr.keepHeldBack(w.room)
	if pr.heldBackSize() > 0 {
		w.audit.heldBack++
	}
}

// overtaking is an entry that some log has stored without all that its writer held of an origin.
type overtaking struct {
	number
	of storage.Origin
}

// auditWriting notes what a log holds as it writes an entry, which has to rank above all of that.
func (w *world) auditWriting(s *site, e *storage.Entry) {
	held := storage.Marks{}
	for i := range s.log.entries {
		if earlier := &s.log.entries[i]; earlier.Kind == storage.Message && !earlier.Local && earlier.Origin != e.Origin {
			held.Set(earlier.Origin, earlier.Sequence)
			if !w.mixed && earlier.Rank().Compare(e.Rank()) >= 0 {
				w.failf("rank: entry %d of %s is not above entry %d of %s", e.Sequence, s.name, earlier.Sequence, earlier.Origin.Region)
			}
		}
	}
	w.audit.writerHeld[number{e.Origin, e.Sequence}] = held
}

// auditCausalOrder checks that a log stores a message only after those that its writer held. It need not if they
// are not for its region, if it cannot get them for now, or if the message may have come by a log in that case.
func (w *world) auditCausalOrder(s *site, e *storage.Entry) {
	if e.Kind != storage.Message || w.mixed {
		return
	}
	for origin, mark := range w.audit.writerHeld[number{e.Origin, e.Sequence}].All() {
		this := overtaking{number{e.Origin, e.Sequence}, origin}
		switch {
		case s.log.marks.Of(origin) >= mark || w.audit.excused[this]:
		case !w.isFor(&storage.Entry{Origin: origin}, s.name) || w.cannotGet(s, origin.Region):
			w.audit.excused[this] = true
		default:
			w.failf("causal: %s stores entry %d of %s with %d of %d of %s", s.name, e.Sequence, e.Origin.Region, s.log.marks.Of(origin), mark, origin.Region)
		}
	}
}

// cannotGet reports whether a site may be unable to get its next entry from a region:
// some log has gone past that entry without keeping it, and some region is away.
func (w *world) cannotGet(s *site, region string) bool {
	away := w.lossy || w.now.Sub(w.audit.lossyAt) < unreachableAfter || slices.ContainsFunc(w.sites, func(other *site) bool {
		return other != s && (!w.linked(s.name, other.name) || w.now.Sub(w.audit.troubled[pair(s.name, other.name)]) < 3*time.Second)
	})
	return away && slices.ContainsFunc(w.audit.logs, func(l *memoryLog) bool {
		for origin, mark := range l.marks.All() {
			next := s.log.marks.Of(origin) + 1
			kept := slices.ContainsFunc(l.entries[min(max(l.first, l.expired), l.end()):], func(e storage.Entry) bool {
				return e.Origin == origin && e.Sequence == next && (e.Kind == storage.Message || e.Kind == storage.Placeholder && !w.isFor(&e, s.name))
			})
			if origin.Region == region && mark >= next && !kept {
				return true
			}
		}
		return false
	})
}

// calmWorld has regions that are caught up, 40 ms apart, and no faults but those that a test makes.
func calmWorld(t *testing.T, f flaw, names ...string) *world {
	w := newWorld(rand.New(rand.NewPCG(1, 0)), f, names)
	for _, s := range w.sites {
		w.start(s)
	}
	w.run(time.Second)
	t.Cleanup(func() {
		if w.failure != nil {
			t.Error(w.failure)
		}
	})
	return w
}

func (w *world) write(region string, audience ...string) {
	_ = w.append(w.site(region), storage.Entry{Count: 1, Data: []byte("m"), ReplicateTo: audience}, func() {}) // a log refuses only copies
}

// writers returns the first letter of the region of each message in a site's log.
func (w *world) writers(region string) (letters string) {
	for _, e := range w.site(region).log.entries {
		if e.Kind == storage.Message {
			letters += e.Origin.Region
		}
	}
	return letters
}

func (w *world) wantWriters(t *testing.T, region, want string) {
	t.Helper()
	if got := w.writers(region); got != want {
		t.Fatalf("%s has messages of %q, want %q", region, got, want)
	}
}

func TestWhatAnEntryWaitsForIsRelayedAtOnce(t *testing.T) {
	w := calmWorld(t, flaw{}, "a", "b", "c")
	w.write("b")
	w.run(time.Second)
	w.cut[pair("a", "c")] = true
	w.write("a")
	w.run(150 * time.Millisecond)
	w.crash(w.site("a"))
	w.write("b")
	w.run(200 * time.Millisecond) // two round trips
	w.wantWriters(t, "c", "bab")
	if held := w.site("b").exchange.peerMarks(func(string) bool { return true }); held[1].mark != 2 {
		t.Errorf("b has not heard that c has its second message: %+v", held)
	}
}

func TestRegionsThatWriteAtOnceNeitherRelayNorWait(t *testing.T) {
	w := calmWorld(t, flaw{}, "a", "b", "c")
	// What b writes after one of a's entries reaches c before that entry does.
	w.extraDelay = map[[2]string]time.Duration{pair("a", "c"): 70 * time.Millisecond}
	burst := func(rounds int) {
		for range rounds {
			for _, s := range w.sites {
				w.write(s.name)
			}
			w.run(10 * time.Millisecond)
		}
	}
	burst(100)
	relayed, heldBack, offered := w.audit.relayed, w.audit.heldBack, w.audit.offered
	burst(200)
	w.run(130 * time.Millisecond) // the longest way, and the disks
	for _, s := range w.sites {
		if got := len(w.writers(s.name)); got != 900 {
			t.Errorf("%s has %d of 900 messages", s.name, got)
		}
	}
	relayed, heldBack, offered = w.audit.relayed-relayed, w.audit.heldBack-heldBack, w.audit.offered-offered
	if inFlight := 6 * 12; relayed > 0 || heldBack == 0 || offered > 2*600+inFlight {
		t.Errorf("600 messages took %d entries in offers and %d relayed offers, and %d were held back", offered, relayed, heldBack)
	}
}

func TestALostRegionDoesNotStopTheOthersWithWhatOnlyItHas(t *testing.T) {
	w := calmWorld(t, flaw{}, "a", "b", "c")
	w.cut[pair("a", "c")] = true
	w.write("a", "c")
	w.run(time.Second)
	w.crash(w.site("a"))
	w.write("b")
	w.run(unreachableAfter + 2*maxRetryDelay)
	w.wantWriters(t, "c", "b")
	w.heal()
	w.start(w.site("a"))
	w.run(5 * time.Second)
	w.wantWriters(t, "c", "ba")
}

func TestAnEntryWaitsForWhatItsWriterHasTrimmed(t *testing.T) {
	w := calmWorld(t, flaw{}, "a", "b", "c")
	w.cut[pair("a", "c")], w.cut[pair("b", "c")] = true, true
	w.write("a")
	w.run(time.Second)
	w.write("b")
	w.run(time.Second)
	b := w.site("b")
	b.log.forfeited, b.log.expired = 1, 1
	w.trim(b, 1)
	delete(w.cut, pair("b", "c"))
	w.linkUp(b, w.site("c"))
	w.run(unreachableAfter / 2)
	w.heal()
	w.run(5 * time.Second)
	w.wantWriters(t, "c", "ab")
}

// Each of a and b has its own entry first, and is the only one to have the other's once both have trimmed.
func TestSendersWithOppositeOrdersDoNotWaitForEachOther(t *testing.T) {
	w := calmWorld(t, flaw{}, "a", "b", "c")
	w.cut[pair("a", "c")], w.cut[pair("b", "c")] = true, true
	w.write("a")
	w.write("b")
	w.run(time.Second)
	w.wantWriters(t, "a", "ab")
	w.wantWriters(t, "b", "ba")
	for _, s := range w.sites[:2] {
		s.log.forfeited, s.log.expired = 1, 1
		w.trim(s, 1)
	}
	w.heal()
	w.run(5 * time.Second)
	w.wantWriters(t, "c", "ba")
}
