package ledger

import (
	"bytes"
	"flag"
	"fmt"
	"testing"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

var schedules = flag.Uint64("schedules", 20_000, "how many seeds each simulation runs")

const simulatedLedger, simulatedEntries = 1, 6

func payload(id int64) []byte { return bytes.Repeat([]byte{byte('a' + id)}, int(id)+1) }

// simulate has a writer append while two others take its ledger over and bookies
// restart. It returns the promise that was broken, if any. Recoverers reach the
// bookies through tamper.
func simulate(seed uint64, quorum Quorum, tamper func(Bookies) Bookies) (w *world, confirmed Point, err error) {
	w = newWorld(seed, quorum)
	opened := w.newLedger(simulatedLedger)
	opened.Revision, _ = w.commit(opened.Save()) // nothing can conflict yet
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
			w.later(func() { _, _ = w.commit(opened.ClosedAt(end).Save()) }) // a recovery may have begun
		})
	}
	w.disturbBookies(1500)
	for range 2 {
		bookies := tamper(w.recoverersNetwork())
		w.at(w.troubleAt+w.random.IntN(1000), func() {
			// Each believes that it is the owner. The judge sees it if neither succeeds.
			w.spawn(func(p *process) { _, _ = p.recoverLedger(bookies, opened.ID, cluster.Guard{Key: ownerKey}) })
		})
	}
	w.run()

	confirmed, _ = writer.Confirmed()
	return w, confirmed, judge(w, confirmed)
}

func judge(w *world, confirmed Point) error {
	entries, err := w.closedEntries(simulatedLedger)
	if err != nil {
		return err
	}
	if confirmed.Entries > int64(len(entries)) {
		return fmt.Errorf("the writer confirmed %d entries, but the ledger was closed at %d", confirmed.Entries, len(entries))
	}
	for id, entry := range entries {
		if !bytes.Equal(entry, payload(int64(id))) {
			return fmt.Errorf("entry %d is %q", id, entry)
		}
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
				if w.ledgers[simulatedLedger].Entries > confirmed.Entries {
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
