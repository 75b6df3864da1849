package storage

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

// onlyCopy is a region of one bookie, whose files can be harmed while it is stopped.
type onlyCopy struct {
	*Service
	t    *testing.T
	opts Options
}

func startOnlyCopy(t *testing.T, ledgerSize int64) *onlyCopy {
	c := &onlyCopy{t: t, opts: Options{Node: regiontest.Node(t), Dir: t.TempDir(), LedgerSize: ledgerSize}}
	c.start()
	t.Cleanup(func() { must(t, c.Close()) })
	return c
}

func (c *onlyCopy) start() {
	var err error
	c.Service, err = open(c.t.Context(), c.opts, quickTiming)
	must(c.t, err)
}

func (c *onlyCopy) restartAfter(harm func()) {
	must(c.t, c.Close())
	harm()
	c.start()
}

// flip changes the byte at an offset from each place where a text is stored.
func (c *onlyCopy) flip(text string, offset int) {
	c.t.Helper()
	paths, err := filepath.Glob(filepath.Join(c.opts.Dir, "volumes", "*", "*.vlog"))
	must(c.t, err)
	hits := 0
	for _, path := range paths {
		file, err := os.OpenFile(path, os.O_RDWR, 0)
		must(c.t, err)
		data, err := io.ReadAll(io.LimitReader(file, 8<<20))
		must(c.t, err)
		if at := bytes.Index(data, []byte(text)); at >= 0 {
			_, err = file.WriteAt([]byte{data[at+offset] ^ 0x10}, int64(at+offset))
			hits++
		}
		must(c.t, errors.Join(err, file.Close()))
	}
	if hits == 0 {
		c.t.Fatalf("%q is not stored", text)
	}
}

// awaitLoss waits for the scrub, and returns the only loss.
func (c *onlyCopy) awaitLoss() (loss Loss) {
	c.t.Helper()
	regiontest.Eventually(c.t, "a loss is known", func() bool {
		losses, err := c.Losses(c.t.Context())
		must(c.t, err)
		if len(losses) == 1 {
			loss = losses[0]
		}
		return len(losses) == 1
	})
	return loss
}

func (c *onlyCopy) record() LossRecord {
	record, err := c.LossRecord(c.t.Context(), testLog)
	must(c.t, err)
	return record
}

func payloadOf(n int) string { return fmt.Sprintf("payload %04d.", n) }

// checksummed is an entry as producers send them.
func checksummed(n int) Entry {
	data := binary.BigEndian.AppendUint32([]byte{0x0e, 0x01}, crc32.Checksum([]byte(payloadOf(n)), crc32.MakeTable(crc32.Castagnoli)))
	return Entry{Count: 1, Data: append(data, payloadOf(n)...)}
}

// These are offsets from a payload: of its checksum, and of the log's own header.
const inChecksum, inHeader = -1, -8

func fillChecksummed(t *testing.T, l *Log, count int) {
	var entries []Entry
	for n := range count {
		entries = append(entries, checksummed(n))
	}
	must(t, cmp.Or(appendAll(l, entries...)...))
}

func fetchFrom(entries []Entry) Fetch {
	return func(_ context.Context, origin Origin, first, last uint64) []Entry {
		return slices.DeleteFunc(slices.Clone(entries), func(e Entry) bool { return e.Origin != origin || e.Sequence < first || e.Sequence > last })
	}
}

func TestAFlippedByteCostsOneEntryAndNoNumber(t *testing.T) {
	t.Parallel()
	for _, victim := range []int{500, 999} {
		c := startOnlyCopy(t, 0)
		l := openLog(t, c.Service)
		newCursor(t, l, "sub")
		fillChecksummed(t, l, 1000)
		origin := l.Origin()
		crash(l)
		c.restartAfter(func() { c.flip(payloadOf(victim), 3) })

		l = openLog(t, c.Service)
		loss := c.awaitLoss()
		if want := []EntryRange{{int64(victim), int64(victim)}}; !slices.Equal(loss.Entries, want) || l.Sequences.Mark(origin) != 1000 {
			t.Fatalf("lost %v with the mark at %d, want %v and 1000", loss.Entries, l.Sequences.Mark(origin), want)
		}
		if _, err := l.Read(t.Context(), int64(victim), 1, 1); err == nil {
			t.Fatal("the damaged entry was read")
		}
		for range 2 {
			_, err := l.Losses.GiveUp(t.Context(), loss)
			must(t, err)
		}
		crash(l)
		c.restartAfter(func() {})
		l = openLog(t, c.Service)
		for i, e := range readAll(t, l) {
			if lost := i == victim; lost != (e.Kind == Gap) || e.Sequence != uint64(i+1) || !lost && !bytes.Equal(e.Data, checksummed(i).Data) {
				t.Fatalf("entry %d is %+v", i, e)
			}
		}
		if backlog, given := l.Cursors()[0].Backlog(), c.record().GivenUp; backlog != 999 || given != 1 {
			t.Fatalf("the backlog is %d with %d given up, want 999 and 1", backlog, given)
		}
	}
}

func TestADamagedChecksumCostsNothing(t *testing.T) {
	t.Parallel()
	c := startOnlyCopy(t, 0)
	l := openLog(t, c.Service)
	fillChecksummed(t, l, 100)
	crash(l)
	c.restartAfter(func() { c.flip(payloadOf(50), inChecksum) })
	for i, e := range readAll(t, openLog(t, c.Service)) {
		if !bytes.Equal(e.Data, checksummed(i).Data) {
			t.Fatalf("entry %d is %q", i, e.Data)
		}
	}
}

func TestALostPackIsRestoredUnderItsOwnIds(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		victim int
		stop   func(*Log)
	}{
		"in the middle of an open ledger": {1500, crash},
		"at the end of an open ledger":    {2999, crash},
		"in a closed ledger":              {1500, func(l *Log) { _ = l.Close(context.Background()) }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := startOnlyCopy(t, 0)
			l := openLog(t, c.Service)
			fillChecksummed(t, l, 3000)
			held := readAll(t, l)
			test.stop(l)
			c.restartAfter(func() { c.flip(payloadOf(test.victim), inHeader) })

			l = openLog(t, c.Service)
			must(t, appendAll(l, checksummed(3000))[0])
			loss := c.awaitLoss()
			restored, err := l.Losses.Restore(t.Context(), loss.Ledger, fetchFrom(held))
			must(t, err)
			now := readAll(t, l)
			if restored != loss.Count || len(now) != 3001 || now[3000].Sequence != 3001 {
				t.Fatalf("restored %d of %d; the last of %d entries is %+v", restored, loss.Count, len(now), now[len(now)-1])
			}
			for i, e := range held {
				if now[i].Position != e.Position || now[i].Sequence != e.Sequence || !bytes.Equal(now[i].Data, e.Data) {
					t.Fatalf("entry %d is %+v, and was %+v", i, now[i], e)
				}
			}
		})
	}
}

func TestACopyWhoseHeaderIsLostComesBackLateOrAsARepeat(t *testing.T) {
	t.Parallel()
	c := startOnlyCopy(t, 0)
	l := openLog(t, c.Service)
	var sent, copies []Entry
	for i := range 3 {
		e := checksummed(i)
		e.Origin, e.Sequence, e.Time, e.Stamp = Origin{Region: "far", Incarnation: 1}, uint64(i+1), 5, 5
		sent, copies = append(sent, e), append(copies, e)
	}
	copies[2].Kind, copies[2].DuplicateOf = DuplicateCopy, []OriginalRef{{Index: 1, Length: copies[2].Count, OriginalCount: copies[2].Count}}
	must(t, errors.Join(appendAll(l, append([]Entry{checksummed(9)}, copies...)...)...))

	r := &restorer{losses: &l.Losses, segment: &Segment{}}
	lost := r.describe(1, 4) // as if no header were sound
	found := r.find(t.Context(), lost, fetchFrom(sent))
	if len(found) != 3 || !found[0].Late || found[1].Kind != Message || found[2].Kind != DuplicateCopy || found[2].DuplicateOf[0].Index != 1 {
		t.Fatalf("found %+v", found)
	}
}

func TestALogWhoseEndIsLostStartsANewOrigin(t *testing.T) {
	t.Parallel()
	c := startOnlyCopy(t, 0)
	l := openLog(t, c.Service)
	cursor := newCursor(t, l, "sub")
	fillChecksummed(t, l, 100)
	cursor.AckThrough(59)
	must(t, cursor.checkpointAndClose(t.Context()))
	former := l.Origin()
	crash(l)
	c.restartAfter(func() {
		paths, _ := filepath.Glob(filepath.Join(c.opts.Dir, "volumes", "0*"))
		for _, path := range paths {
			must(t, os.RemoveAll(path))
		}
	})
	l = openLog(t, c.Service)
	must(t, appendAll(l, checksummed(100))[0])
	if notices := c.record().Notices; l.Origin() == former || l.Cursors()[0].Backlog() != 1 || len(notices) != 1 || !strings.Contains(notices[0], "the end of ledger") {
		t.Fatalf("the origin went from %v to %v, with a backlog of %d and the notices %q", former, l.Origin(), l.Cursors()[0].Backlog(), notices)
	}
}

func TestLostAcksAreOnlyDeliveredAgain(t *testing.T) {
	t.Parallel()
	c := startOnlyCopy(t, 0)
	l := openLog(t, c.Service)
	cursor := newCursor(t, l, "sub")
	fill(t, l, 100)
	for index := range int64(10) {
		cursor.Ack(10*index + 1)
		syncCursor(t, cursor)
	}
	written, err := c.ledgers.Read(t.Context(), cursor.stateLog.record.Ledgers[0], 3, 4, 1)
	must(t, err)
	crash(l)
	c.restartAfter(func() { c.flip(string(written[0]), 4) })

	l = openLog(t, c.Service)
	cursor = l.Cursors()[0]
	if !cursor.Acked(1) || cursor.Acked(41) || !cursor.Acked(91) || cursor.Backlog() != 92 || len(c.record().Notices) != 1 {
		t.Fatalf("the backlog is %d, with the notices %q", cursor.Backlog(), c.record().Notices)
	}
	_, err = l.Losses.Restore(t.Context(), c.awaitLoss().Ledger, nil)
	must(t, err)
	if losses, err := c.Losses(t.Context()); err != nil || len(losses) > 0 {
		t.Fatalf("still lost: %v, %v", losses, err)
	}
}

func TestALostSnapshotIsMadeAgain(t *testing.T) {
	t.Parallel()
	c := startOnlyCopy(t, 20_000)
	l := openLog(t, c.Service)
	var entries []Entry
	for n := range 1000 {
		e := checksummed(n)
		e.Producer, e.ProducerFirst, e.ProducerLast = fmt.Sprint("producer ", n), 7, 7
		entries = append(entries, e)
	}
	must(t, cmp.Or(appendAll(l, entries...)...))
	origin := l.Origin()
	must(t, l.Close(t.Context()))
	written, err := c.ledgers.Read(t.Context(), l.snapshots.stateLog.record.Ledgers[0], 0, 1, 1)
	must(t, err)
	c.restartAfter(func() { c.flip(string(written[0][:200]), 100) })

	l = openLog(t, c.Service)
	if l.Origin() != origin || l.Sequences.Mark(origin) != 1000 || l.Producers.LastSequenceID("producer 3") != 7 || len(c.record().Notices) != 1 {
		t.Fatalf("the mark is %d, a producer is at %d, and the notices are %q", l.Sequences.Mark(origin), l.Producers.LastSequenceID("producer 3"), c.record().Notices)
	}
}

func TestACompactedLedgerIsRestoredFromItsLogOrGivenUp(t *testing.T) {
	t.Parallel()
	c := startOnlyCopy(t, 0)
	l := openLog(t, c.Service)
	fillChecksummed(t, l, 10)
	compaction, err := l.Compactor.NewCompaction()
	must(t, err)
	must(t, compaction.Begin(t.Context(), 10, map[string]string{"component": "compacted-ledger"}))
	for i, e := range readAll(t, l) {
		// Other bytes than the log's, so that only these are hit. The fifth is a batch that was thinned.
		e.Data = checksummed(100 + i).Data
		if i == 5 {
			e.Surviving = []uint64{2}
		}
		must(t, compaction.Add(t.Context(), &e))
	}
	must(t, compaction.Commit(t.Context()))
	compaction.Close()
	must(t, l.Close(t.Context()))
	c.restartAfter(func() { c.flip(payloadOf(103), 1); c.flip(payloadOf(105), 1) })

	l = openLog(t, c.Service)
	regiontest.Eventually(t, "both are known", func() bool { return c.awaitLoss().Count == 2 })
	restored, err := l.Losses.Restore(t.Context(), c.awaitLoss().Ledger, fetchFrom(nil))
	must(t, err)
	given, err := l.Losses.GiveUp(t.Context(), c.awaitLoss())
	must(t, err)
	var read []Entry
	for len(read) < 10 {
		run, err := l.Compacted().Read(t.Context(), int64(len(read)), 10, 1<<20)
		must(t, err)
		read = append(read, run...)
	}
	if restored != 1 || given.Count != 1 || !bytes.Equal(read[3].Data, checksummed(3).Data) || read[5].Kind == Message || read[6].Kind != Message {
		t.Fatalf("restored %d and gave up %d, which leaves %+v", restored, given.Count, read)
	}
}

func TestInferenceNeverReusesANumberAndKeepsEachOriginInOrder(t *testing.T) {
	t.Parallel()
	origins := []Origin{{"own", 1}, {"b", 1}, {"c", 1}}
	rapid.Check(t, func(t *rapid.T) {
		var original, run []Entry
		var unknown []int
		marks := Marks{}
		for i := range rapid.IntRange(1, 30).Draw(t, "entries") {
			e := Entry{Local: true}
			if which := rapid.IntRange(0, 3).Draw(t, "origin"); which < 3 {
				marks.Set(origins[which], marks.Of(origins[which])+1)
				e = Entry{Origin: origins[which], Sequence: marks.Of(origins[which])}
			}
			original = append(original, e)
			if rapid.Bool().Draw(t, "lost") {
				e, unknown = Entry{Local: true}, append(unknown, i)
			}
			run = append(run, e)
		}
		n := sequenceInference{run: run, unknown: unknown, own: origins[0], marksKnown: true}
		if rapid.Bool().Draw(t, "sealed") {
			n.after = marks
		}
		exact, passed := n.number()
		reached := Marks{}
		for i, e := range run {
			if !e.Local {
				reached.Set(e.Origin, reached.Of(e.Origin)+1)
				if e.Sequence != reached.Of(e.Origin) {
					t.Fatalf("entry %d has number %d, where %d is due", i, e.Sequence, reached.Of(e.Origin))
				}
			}
			if exact && len(unknown) > 1 && (e.Origin != original[i].Origin || e.Sequence != original[i].Sequence) {
				t.Fatalf("entry %d is said to be %+v for certain, and was %+v", i, e, original[i])
			}
		}
		if len(passed) > 0 || reached.Of(origins[0]) < marks.Of(origins[0]) || reached.Of(origins[1]) > marks.Of(origins[1]) {
			t.Fatalf("the marks were %v, and are %v after passing over %v", marks, reached, passed)
		}
	})
}

func TestAnEntryIsNotGivenUpWhileItsCopyIsOnANodeThatIsDown(t *testing.T) {
	t.Parallel()
	b := startBookies(t, Options{}, "", "", "")
	l := openLog(t, b.services[0])
	fillChecksummed(t, l, 100)
	must(t, l.Close(t.Context()))
	b.awaitRepair(0)
	b.closeStorage(2)
	b.Stop(2)
	// Both at once, or each would be repaired from the other.
	b.closeStorage(0)
	b.closeStorage(1)
	for i := range 2 {
		(&onlyCopy{t: t, opts: Options{Dir: b.dirs[i]}}).flip(payloadOf(50), 1)
		b.openStorage(i)
	}
	c := &onlyCopy{Service: b.services[0], t: t}
	l = openLog(t, c.Service)
	regiontest.Eventually(t, "one node is named", func() bool {
		loss := c.awaitLoss()
		return loss.Count == 1 && len(loss.UnreachableNodes) == 1 && strings.HasPrefix(loss.UnreachableNodes[0], regiontest.NodeName(2))
	})
	if _, err := l.Losses.GiveUp(t.Context(), c.awaitLoss()); err == nil || c.record().GivenUp != 0 {
		t.Fatal("the entry was given up")
	}
	b.start(2)
	b.awaitRepair(0)
	if e := readAll(t, l)[50]; !bytes.Equal(e.Data, checksummed(50).Data) {
		t.Fatalf("the entry is %+v", e)
	}
}

func TestCopiesAreNotAbandonedOnANodeOfVersion1(t *testing.T) {
	t.Parallel()
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	fillChecksummed(t, l, 100)
	must(t, l.Close(t.Context()))
	id := l.chain.segments[0].Ledger
	// So it answers for a volume that it cannot open, and that a newer node would salvage.
	s.node.Handle("bookie.audit", func(_ []byte, reply func(error, ...[]byte)) { reply(nil, []byte(`{"version": 1}`)) })

	if err := s.AbandonCopies(t.Context(), id); !errors.Is(err, ErrOlderBookie) {
		t.Errorf("abandoning the copies gives %v", err)
	}
	losses, err := s.LossesIn(t.Context(), []int64{id})
	must(t, err)
	if len(losses) != 1 || len(losses[0].UnreachableNodes) != 1 {
		t.Fatalf("got %+v, want the node named as one that may have a copy", losses)
	}
}

func TestADamagedIndexCostsNothing(t *testing.T) {
	t.Parallel()
	c := startOnlyCopy(t, 0)
	l := openLog(t, c.Service)
	fill(t, l, 3000)
	must(t, l.Close(t.Context()))
	c.restartAfter(func() {
		tables, _ := filepath.Glob(filepath.Join(c.opts.Dir, "volumes", "*", "*.sst"))
		data, err := os.ReadFile(tables[0])
		must(t, err)
		data[len(data)/4] ^= 1
		must(t, os.WriteFile(tables[0], data, 0o600))
	})
	l = openLog(t, c.Service)
	_, _ = l.Read(t.Context(), 0, 1, 1) // comes upon the damage, unless the scrub has
	if losses, err := c.Losses(t.Context()); err != nil || len(losses) > 0 {
		t.Fatalf("lost: %v, %v", losses, err)
	}
	wantFilled(t, l, 3000)
}

func TestADelayedEntryWhoseHeaderIsLostKeepsItsTime(t *testing.T) {
	t.Parallel()
	c := startOnlyCopy(t, 0)
	l := openLog(t, c.Service)
	const count, victim, due = 3000, 1500, int64(1) << 45
	var entries []Entry
	for n := range count {
		entries = append(entries, checksummed(n))
	}
	entries[victim].Due, entries[count-1].Due = due+1, due
	must(t, cmp.Or(appendAll(l, entries...)...))
	held := readAll(t, l)
	crash(l)
	c.restartAfter(func() { c.flip(payloadOf(victim), inHeader) })

	l = openLog(t, c.Service)
	_, err := l.Losses.Restore(t.Context(), c.awaitLoss().Ledger, fetchFrom(held))
	must(t, err)
	if got := l.FirstDueAfter(0, count, due); got != victim {
		t.Errorf("once it is restored, the entry that is due last is %d", got)
	}
	crash(l)
	c.restartAfter(func() {})
	if got := openLog(t, c.Service).FirstDueAfter(0, count, due); got != victim {
		t.Errorf("after a crash, the entry that is due last is %d", got)
	}
}
