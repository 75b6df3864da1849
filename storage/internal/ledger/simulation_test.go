package ledger

import (
	"bytes"
	"flag"
	"fmt"
	"testing"

	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

var schedules = flag.Uint64("schedules", 20_000, "how many seeds each simulation runs")

const simulatedEntries = 6

func payload(id int64) []byte { return bytes.Repeat([]byte{byte('a' + id)}, int(id)+1) }

// simulate has a writer append while two others take its ledger over and bookies
// restart. It returns the promise that was broken, if any. Recoverers reach the
// bookies through tamper.
func simulate(seed uint64, quorum Quorum, tamper func(Bookies) Bookies) (w *world, confirmed Point, err error) {
	w = newWorld(seed, quorum)
	opened := w.record
	writer := NewWriter(w.newNetwork(link{}, link{delay: 1500}, link{loss: 0.7}), opened, false, func() {})
	for id, at := int64(0), 0; id < simulatedEntries; id++ {
		at += w.random.IntN(200)
		w.at(at, func() {
			writer.Add(payload(id))
			writer.Flush()
		})
	}
	if w.chance(0.2) {
		w.at(w.random.IntN(1000), func() {
			end := writer.Stop()
			w.later(func() { w.swap(opened.ClosedAt(end)) })
		})
	}
	for range w.random.IntN(3) {
		w.at(w.random.IntN(1500), w.nodes[w.anyMember()].restart)
	}
	for range w.random.IntN(6) {
		n := w.nodes[w.anyMember()]
		w.at(w.random.IntN(1500), func() { n.bookie.Sweep() })
	}
	for range 2 {
		network := w.newNetwork(link{}, link{loss: 0.4}, link{loss: 0.4}, link{delay: 200})
		if w.chance(0.3) {
			network.suspected = w.anyMember()
		}
		w.at(w.troubleAt+w.random.IntN(1000), func() { takeOver(w, tamper(network)) })
	}
	w.run()

	confirmed, _ = writer.Confirmed()
	return w, confirmed, judge(w, confirmed)
}

// takeOver follows the steps of Client.Recover, with a delay around each use of the metadata.
func takeOver(w *world, bookies Bookies) {
	again := func() { w.later(func() { takeOver(w, bookies) }) }
	switch seen := w.record; seen.State {
	case Open:
		seen.State = Recovering
		w.later(func() { w.swap(seen); again() })
	case Recovering:
		findEnd(bookies, seen, Point{}, func(end Point, err error) {
			w.later(func() {
				if err == nil {
					w.swap(seen.ClosedAt(end))
				}
				again()
			})
		})
	case Closed:
	}
}

func judge(w *world, confirmed Point) error {
	if w.record.State != Closed {
		return fmt.Errorf("the ledger was left %s", w.record.State)
	}
	if confirmed.Entries > w.record.Entries {
		return fmt.Errorf("the writer confirmed %d entries, but the ledger was closed at %d", confirmed.Entries, w.record.Entries)
	}
	var size int64
	for id := range w.record.Entries {
		copies := 0
		for _, n := range w.nodes {
			if bytes.Equal(n.entries[id], payload(id)) {
				copies++
			}
		}
		if copies < w.record.AckQuorum {
			return fmt.Errorf("entry %d has %d copies", id, copies)
		}
		size += int64(len(payload(id)))
	}
	if size != w.record.Bytes {
		return fmt.Errorf("the ledger holds %d bytes, but its record says %d", size, w.record.Bytes)
	}
	return nil
}

func TestNoScheduleLosesAConfirmedEntry(t *testing.T) {
	for _, quorum := range []Quorum{{1, 1}, {3, 2}, {5, 3}, {3, 1}} {
		t.Run(fmt.Sprintf("%d of %d", quorum.Ack, quorum.Write), func(t *testing.T) {
			var cutShort, keptMore uint64
			for seed := range *schedules {
				w, confirmed, err := simulate(seed, quorum, func(b Bookies) Bookies { return b })
				if err != nil {
					t.Fatalf("seed %d: %v", seed, err)
				}
				if 0 < confirmed.Entries && confirmed.Entries < simulatedEntries {
					cutShort++
				}
				if w.record.Entries > confirmed.Entries {
					keptMore++
				}
			}
			// The schedules must reach the cases that matter.
			if cutShort < *schedules/10 || keptMore < *schedules/100 {
				t.Errorf("the writer was cut short %d times, and recovery kept an unconfirmed entry %d times", cutShort, keptMore)
			}
		})
	}
}

type withoutReadFencing struct{ Bookies }

func (b withoutReadFencing) Read(id bookie.ID, query bookie.Query, done func([][]byte, error)) {
	query.Fence = false
	b.Bookies.Read(id, query, done)
}

type withoutWriteBack struct{ Bookies }

func (withoutWriteBack) Restore(_ bookie.ID, _ volume.Batch, done func(error)) { done(nil) }

func TestSimulationNoticesAMissingRule(t *testing.T) {
	for rule, tamper := range map[string]func(Bookies) Bookies{
		"read fencing": func(b Bookies) Bookies { return withoutReadFencing{b} },
		"write-back":   func(b Bookies) Bookies { return withoutWriteBack{b} },
	} {
		t.Run(rule, func(t *testing.T) {
			for seed := range *schedules {
				if _, _, err := simulate(seed, Quorum{3, 2}, tamper); err != nil {
					t.Logf("seed %d: %v", seed, err)
					return
				}
			}
			t.Error("no schedule failed")
		})
	}
}
