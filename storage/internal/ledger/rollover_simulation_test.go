package ledger

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/storage/internal/appendq"
)

const (
	ownerKey = "owner"
	// nextKey has the key of the ledger that was made ahead. All other ledgers are the log's chain.
	nextKey          = "next"
	simulatedAppends = 10
)

// rolloverFlaw takes a rule out, by changing what goes in and out of the real code.
type rolloverFlaw struct {
	// resendsAtOnce reports a ledger as closed before that is on record.
	resendsAtOnce bool
	// switchesAtOnce does the same when the log goes on in a ledger that was made ahead.
	switchesAtOnce bool
	// confirmsWhenSent reports all that was written as confirmed, and skipsResend does so once the writer has broken.
	confirmsWhenSent, skipsResend bool
	// ignoresOwner and ignoresRecovery commit without the guard of the ownership, or without any when closing a ledger.
	ignoresOwner, ignoresRecovery bool
	tamper                        func(Bookies) Bookies
}

// simulatedLog is the first owner of a log. It does the I/O that its real appendq.Queue asks for, with real writers.
type simulatedLog struct {
	world *world
	flaw  rolloverFlaw
	owner cluster.Guard
	queue appendq.Queue[int64]

	lastID             int64
	open, next         Ledger
	writer             *Writer // nil unless a ledger is open
	written            int64   // to that one
	failed, storeLost  bool
	outcomes           []int64
	receipts           map[int64]entryID
	confirmed          int64 // in the open ledger
	writes             map[int64]int
	resentAndConfirmed bool
	nextWriter         *Writer // nil unless a ledger has been made and not opened
	// writtenEarly says that a ledger made ahead got an entry before it was in the chain.
	writtenEarly bool
}

func (l *simulatedLog) append(n int64) {
	a := appendq.Append[int64]{Raw: payload(n), Value: n}
	if l.failed { // as an appender does, once one of its appends has failed
		a.Raw, a.Err = nil, errLost
	}
	l.queue.Push(a)
	l.advance()
}

func (l *simulatedLog) readProgress() {
	if l.writer != nil {
		confirmed, broken := l.writer.Confirmed()
		if l.flaw.confirmsWhenSent || l.flaw.skipsResend && broken != nil {
			confirmed.Entries = l.written
		}
		l.queue.Progress(confirmed.Entries, broken)
	}
}

// onProgress acts some time after the writer has called, as a worker does.
func (l *simulatedLog) onProgress() {
	l.world.later(func() {
		l.readProgress()
		l.advance()
	})
}

func (l *simulatedLog) advance() {
	for {
		switch action, a := l.queue.Next(); action {
		case appendq.Confirm:
			l.receipts[a.Value] = entryID{l.open.ID, l.confirmed}
			l.confirmed++
			l.outcomes = append(l.outcomes, a.Value)
			l.resentAndConfirmed = l.resentAndConfirmed || l.writes[a.Value] > 1
		case appendq.Answer, appendq.Fail:
			l.failed, l.outcomes = true, append(l.outcomes, a.Value)
		case appendq.Write:
			l.write(a)
		case appendq.CloseLedger:
			l.closeLedger(false)
		case appendq.SwitchLedger:
			l.closeLedger(true)
		case appendq.CreateLedger:
			l.createLedger(false, l.queue.Created)
		case appendq.CreateAhead:
			l.createLedger(true, l.queue.CreatedAhead)
		case appendq.OpenLedger:
			l.openNext()
		case appendq.Wait:
			if l.writer != nil {
				l.writer.Flush()
			}
			return
		}
	}
}

func (l *simulatedLog) network() simulatedNetwork {
	network := l.world.newNetwork(link{}, link{}, link{delay: 600}, link{loss: 0.5})
	if l.world.chance(0.05) {
		network.suspected = l.world.anyMember()
	}
	return network
}

func (l *simulatedLog) write(a *appendq.Append[int64]) {
	if l.world.chance(0.05) { // as a search for a duplicate does
		l.queue.HoldBack()
		l.world.later(l.advance)
		return
	}
	l.writer.Add(a.Raw)
	l.written++
	l.writtenEarly = l.writtenEarly || string(l.world.records[nextKey].Value) == Key(l.open.ID)
	l.writes[a.Value]++
	l.queue.Written()
}

func (l *simulatedLog) openNext() {
	l.open, l.written, l.confirmed = l.next, 0, 0
	l.writer, l.nextWriter = l.nextWriter, nil
	l.readProgress()
}

func (l *simulatedLog) closeLedger(switching bool) {
	change := l.open.ClosedAt(l.writer.Stop()).Save()
	l.writer = nil
	if switching {
		change.Deletes = []string{nextKey}
		l.openNext()
	} else if l.nextWriter != nil {
		change.Deletes, l.nextWriter = []string{nextKey, Key(l.next.ID)}, nil
	}
	closed := func(_ int64, err error) {
		if err != nil && l.writer != nil {
			l.writer.Stop()
			l.writer = nil
		}
		l.queue.Closed(err)
	}
	if l.flaw.resendsAtOnce && !switching || l.flaw.switchesAtOnce && switching {
		l.queue.Closed(nil)
		closed = func(int64, error) {}
	}
	if l.flaw.ignoresRecovery {
		change.Guards = nil
	} else {
		change.Guards = append(change.Guards, l.owner)
	}
	l.commit(change, closed)
}

func (l *simulatedLog) createLedger(ahead bool, created func(time.Time, int64, error)) {
	l.lastID++
	l.next = l.world.newLedger(l.lastID)
	change := l.next.Save()
	if ahead {
		change.Puts = append(change.Puts, cluster.Record{Key: nextKey, Value: []byte(Key(l.next.ID))})
	}
	if !l.flaw.ignoresOwner {
		change.Guards = append(change.Guards, l.owner)
	}
	l.commit(change, func(revision int64, err error) {
		if err == nil {
			l.next.Revision = revision
			l.nextWriter = NewWriter(l.network(), l.next, false, l.onProgress)
		}
		if err == nil && ahead {
			l.nextWriter.Announce()
		}
		created(time.UnixMilli(int64(l.world.now)), 5+l.world.random.Int64N(30), err)
	})
}

// commit may fail whether or not the store has applied the change. Every later one then does, as a log's would.
func (l *simulatedLog) commit(change cluster.Change, done func(int64, error)) {
	w := l.world
	w.later(func() {
		revision, err := int64(0), errLost
		if !l.storeLost && !w.chance(0.02) {
			revision, err = w.commit(change)
		}
		if w.chance(0.02) {
			err = errLost
		}
		l.storeLost = l.storeLost || err != nil
		w.later(func() {
			done(revision, err)
			l.advance()
		})
	})
}

// simulateRollover has a log take appends through ledgers that fill up or break, until two others take it over in turn.
func simulateRollover(seed uint64, quorum Quorum, flaw rolloverFlaw) (*simulatedLog, error) {
	w := newWorld(seed, quorum)
	takeOwnership := cluster.Change{Puts: []cluster.Record{{Key: ownerKey}}}
	l := &simulatedLog{world: w, flaw: flaw, owner: cluster.Guard{Key: ownerKey}, receipts: map[int64]entryID{}, writes: map[int64]int{}}
	for n, at := int64(0), 0; n < simulatedAppends; n++ {
		at += w.random.IntN(200)
		w.at(at, func() { l.append(n) })
	}
	w.at(w.random.IntN(2000), func() {
		l.queue.RollOver()
		l.advance()
	})
	w.disturbBookies(2500)

	// found is what each later owner has read as the log.
	var found [][]Ledger
	for range 2 {
		var bookies Bookies = w.recoverersNetwork()
		if flaw.tamper != nil {
			bookies = flaw.tamper(bookies)
		}
		w.at(w.troubleAt+w.random.IntN(2500), func() {
			w.spawn(func(p *process) {
				owner, ids := cluster.Guard{Key: ownerKey}, []int64(nil)
				p.useStore(func() { owner.Revision, _ = w.commit(takeOwnership) }) // it has no guard
				var next []byte
				p.useStore(func() { ids, next = slices.Sorted(maps.Keys(w.ledgers)), w.records[nextKey].Value })
				if next != nil {
					if _, err := p.Commit(context.Background(), cluster.Change{Guards: []cluster.Guard{owner}, Deletes: []string{nextKey, string(next)}}); err != nil {
						return // the other has taken over
					}
					ids = slices.DeleteFunc(ids, func(id int64) bool { return Key(id) == string(next) })
				}
				var chain []Ledger
				for _, id := range ids {
					closed, err := p.recoverLedger(bookies, id, owner)
					if err != nil {
						return // the other has taken over
					}
					chain = append(chain, closed)
				}
				found = append(found, chain)
			})
		})
	}
	w.run()
	return l, l.judge(found)
}

func (l *simulatedLog) judge(found [][]Ledger) error {
	w := l.world
	if len(l.outcomes) != simulatedAppends || !slices.IsSorted(l.outcomes) {
		return fmt.Errorf("outcomes: they came for %v", l.outcomes)
	}
	if len(found) == 0 {
		return errors.New("stuck: no owner could open the log")
	}
	for _, chain := range found {
		if len(chain) != len(w.ledgers) || slices.ContainsFunc(chain, func(seen Ledger) bool { return seen.Entries != w.ledgers[seen.ID].Entries }) {
			return errors.New("changed: the log is no longer as an owner has read it")
		}
	}
	stored := map[int64]entryID{}
	for _, closed := range found[0] {
		entries, err := w.closedEntries(closed.ID)
		if err != nil {
			return fmt.Errorf("copies: %w", err)
		}
		for i, entry := range entries {
			n := int64(len(stored))
			if !bytes.Equal(entry, payload(n)) {
				return fmt.Errorf("order: entry %d of ledger %d is %q, where %q is due", i, closed.ID, entry, payload(n))
			}
			stored[n] = entryID{closed.ID, int64(i)}
		}
	}
	for n, position := range l.receipts {
		if stored[n] != position {
			return fmt.Errorf("lost: append %d has a receipt for %v, and is at %v", n, position, stored[n])
		}
	}
	return nil
}

// Each append is stored at most once, in order, and where its receipt says.
func TestNoScheduleOfRolloversLosesOrRepeatsAnAppend(t *testing.T) {
	for _, quorum := range []Quorum{{1, 1}, {3, 2}, {5, 3}} {
		t.Run(fmt.Sprintf("%d of %d", quorum.Ack, quorum.Write), func(t *testing.T) {
			seeds := *schedules / 10
			var resent, cutShort, early uint64
			for seed := range seeds {
				l, err := simulateRollover(seed, quorum, rolloverFlaw{})
				if err != nil {
					t.Fatalf("seed %d: %v", seed, err)
				}
				if l.resentAndConfirmed {
					resent++
				}
				if l.writtenEarly {
					early++
				}
				if 0 < len(l.receipts) && len(l.receipts) < simulatedAppends {
					cutShort++
				}
			}
			if resent < seeds/50 || cutShort < seeds/10 || early < seeds/20 {
				t.Errorf("of %d schedules, %d gave a receipt for an entry that was resent, %d were cut short, and %d wrote to a ledger before it was in the chain",
					seeds, resent, cutShort, early)
			}
		})
	}
}

func TestRolloverSimulationNoticesAMissingRule(t *testing.T) {
	for _, c := range []struct {
		rule, failure string
		rolloverFlaw
	}{
		{"entries are resent only once the old ledger's end is on record", "order", rolloverFlaw{resendsAtOnce: true}},
		{"a receipt waits until a ledger made ahead is in the chain", "lost", rolloverFlaw{switchesAtOnce: true}},
		{"a receipt waits for the ack quorum", "lost", rolloverFlaw{confirmsWhenSent: true}},
		{"what a broken ledger did not confirm is resent", "order", rolloverFlaw{skipsResend: true}},
		{"a deposed owner makes no ledger", "changed", rolloverFlaw{ignoresOwner: true}},
		{"a deposed owner closes no ledger", "changed", rolloverFlaw{ignoresRecovery: true}},
		{"recovery writes back what it keeps", "copies", rolloverFlaw{tamper: func(b Bookies) Bookies { return withoutWriteBack{b} }}},
	} {
		t.Run(c.rule, func(t *testing.T) {
			for seed := range uint64(20_000) {
				if _, err := simulateRollover(seed, Quorum{3, 2}, c.rolloverFlaw); err != nil && strings.HasPrefix(err.Error(), c.failure) {
					t.Logf("seed %d: %v", seed, err)
					return
				}
			}
			t.Error("no schedule failed")
		})
	}
}
