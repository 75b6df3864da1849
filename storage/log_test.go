package storage

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
)

// Whatever the mix of appends, acks, seeks, trims, closes and crashes, the log
// holds every confirmed entry that a cursor needs, and every synced ack.
func TestLogMatchesModel(t *testing.T) {
	s := startService(t, Options{LedgerSize: 2000, CacheSize: 3000}, quickTiming)
	logs := 0
	rapid.Check(t, func(t *rapid.T) {
		ctx := context.Background()
		logs++
		reopen := func() *Log {
			l, err := s.OpenLog(ctx, fmt.Sprint("log-", logs), LogOptions{Create: true})
			must(t, err)
			l.Replication.SetPeers(nil)
			l.Trimmer.SetRetention(Retention{})
			return l
		}
		l := reopen()
		defer func() { must(t, l.Delete(ctx)) }()
		cursor, err := l.NewCursor(ctx, "sub", 0, true)
		must(t, err)
		origin := l.Origin()
		var acked []bool
		anIndex := func(t *rapid.T) int64 { return rapid.Int64Range(0, int64(len(acked))).Draw(t, "index") }

		t.Repeat(map[string]func(*rapid.T){
			"append": func(t *rapid.T) {
				count := rapid.IntRange(1, 40).Draw(t, "count")
				fill(t, l, int64(count))
				acked = append(acked, make([]bool, count)...)
			},
			"ack": func(t *rapid.T) {
				for i, end := anIndex(t), anIndex(t); i < end; i++ {
					cursor.Ack(i)
					acked[i] = true
				}
			},
			"seek": func(t *rapid.T) {
				to := anIndex(t)
				must(t, cursor.Seek(ctx, to))
				if first, _ := l.Bounds(); cursor.Floor() != max(to, first) {
					t.Fatalf("sought %d of a log from %d, and the floor is %d", to, first, cursor.Floor())
				}
				for i := range acked {
					acked[i] = int64(i) < cursor.Floor()
				}
			},
			"restart": func(t *rapid.T) {
				if rapid.Bool().Draw(t, "graceful") {
					must(t, l.Close(ctx))
				} else {
					syncCursor(t, cursor)
					crash(l)
				}
				l = reopen()
				cursor = l.Cursors()[0]
			},
			"": func(t *rapid.T) {
				first, end := l.Bounds()
				if end != int64(len(acked)) || first > cursor.Floor() || l.Origin() != origin || l.Sequences.Mark(origin) != uint64(end) {
					t.Fatalf("the log holds %d to %d with mark %d and floor %d; %d were appended", first, end, l.Sequences.Mark(origin), cursor.Floor(), len(acked))
				}
				var backlog int64
				for i, want := range acked {
					if cursor.Acked(int64(i)) != want {
						t.Fatalf("entry %d: acked is %v", i, !want)
					}
					if !want {
						backlog++
					}
				}
				if cursor.Backlog() != backlog {
					t.Fatalf("the backlog is %d, want %d", cursor.Backlog(), backlog)
				}
				for next := cursor.Floor(); next < end; {
					run, err := l.Read(ctx, next, 7, 1<<20)
					must(t, err)
					for _, e := range run {
						index, match := l.IndexOf(e.Position)
						if e.Index != next || index != next || match != Exact || l.PositionOf(next) != e.Position ||
							e.Sequence != uint64(next+1) || !bytes.Equal(e.Data, message(next).Data) {
							t.Fatalf("entry %d is %+v", next, e)
						}
						next++
					}
				}
			},
		})
	})
	if left := ledgersOf(t, s); len(left) != 0 {
		t.Errorf("deleted logs left %d ledgers behind", len(left))
	}
}

func TestEntryEncodingRoundTrips(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		e := Entry{
			Kind: Kind(rapid.IntRange(0, 2).Draw(t, "kind")), Time: rapid.Int64().Draw(t, "time"), Count: rapid.Int32().Draw(t, "count"),
			Local: rapid.Bool().Draw(t, "local"), Data: rapid.SliceOfN(rapid.Byte(), 1, 50).Draw(t, "data"),
		}
		if !e.Local {
			e.Origin, e.Sequence = Origin{rapid.String().Draw(t, "region"), rapid.Uint64().Draw(t, "incarnation")}, rapid.Uint64().Draw(t, "sequence")
			if e.Kind == Gap {
				e.GapStart = rapid.Uint64().Draw(t, "start")
			}
		}
		if rapid.Bool().Draw(t, "addressed") {
			e.ReplicateTo = rapid.SliceOfN(rapid.String(), 1, 3).Draw(t, "replicateTo")
		}
		e.Producer = rapid.String().Draw(t, "producer")
		if e.Producer != "" {
			e.ProducerFirst, e.ProducerLast = rapid.Int64().Draw(t, "first"), rapid.Int64().Draw(t, "last")
		}
		e.Stamp = rapid.OneOf(rapid.Just(e.Time), rapid.Just[int64](0), rapid.Int64()).Draw(t, "stamp")
		e.Resent = rapid.Bool().Draw(t, "resent")
		raw := e.encode()
		if needed := e.Stamp != 0 || e.Resent; (raw[0] == 2) != needed {
			t.Fatalf("%+v is written in version %d", e, raw[0])
		}
		if got, err := decodeEntry(raw); err != nil || !reflect.DeepEqual(got, e) {
			t.Fatalf("got %+v, %v", got, err)
		}
		if _, err := decodeEntry(raw[:rapid.IntRange(0, len(raw)-len(e.Data)-1).Draw(t, "cut")]); err == nil {
			t.Fatal("a header that was cut short was accepted")
		}
	})
}

func wantOutcomes(t *testing.T, got []error, want ...error) {
	t.Helper()
	for i := range want {
		if !errors.Is(got[i], want[i]) {
			t.Errorf("append %d: got %v, want %v", i, got[i], want[i])
		}
	}
}

func TestProducerIsDeduplicatedAcrossACrash(t *testing.T) {
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	batch := func(producer string, first, last int64) Entry {
		return Entry{Producer: producer, ProducerFirst: first, ProducerLast: last, Data: []byte("x")}
	}
	wantOutcomes(t, appendAll(l, batch("a", 0, 4), batch("a", 0, 4), batch("b", 0, 0), batch("a", 5, 5)), nil, ErrDuplicate, nil, nil)
	crash(l)
	l = openLog(t, s)
	if l.Producers.LastSequenceID("a") != 5 || l.Producers.LastSequenceID("c") != -1 {
		t.Errorf("the last ids are %d and %d", l.Producers.LastSequenceID("a"), l.Producers.LastSequenceID("c"))
	}
	wantOutcomes(t, appendAll(l, batch("a", 5, 5), batch("b", 1, 1)), ErrDuplicate, nil)
	if got := len(readAll(t, l)); got != 4 {
		t.Errorf("the log holds %d entries, want 4", got)
	}
}

func TestCopiesAreTakenOnceAndInOrder(t *testing.T) {
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	cursor := newCursor(t, l, "before")
	far := Origin{Region: "far", Incarnation: 7}
	copied := func(kind Kind, sequence uint64) Entry { return Entry{Origin: far, Kind: kind, Sequence: sequence} }
	gap := Entry{Origin: far, Kind: Gap, GapStart: 2, Sequence: 9}

	wantOutcomes(t, appendAll(l, copied(Message, 1), copied(Message, 1), copied(Placeholder, 2), copied(Message, 4), copied(Message, 3)),
		nil, ErrDuplicate, nil, ErrOutOfOrder, ErrOutOfOrder)
	wantOutcomes(t, appendAll(l, copied(Message, 3), gap, Entry{Local: true}, Entry{}, copied(Placeholder, 10)), nil, nil, nil, nil, nil)
	if cursor.Backlog() != 4 {
		t.Errorf("the backlog is %d: placeholders and gaps must not count", cursor.Backlog())
	}

	crash(l)
	l = openLog(t, s)
	wantOutcomes(t, appendAll(l, copied(Message, 10)), ErrDuplicate)
	if want := (map[Origin]uint64{far: 10, l.Origin(): 1}); !maps.Equal(maps.Collect(l.Sequences.Marks().All()), want) || l.Replication.Skipped()["far"] != 6 {
		t.Errorf("the marks are %v with %d skipped, want %v with 6", l.Sequences.Marks(), l.Replication.Skipped()["far"], want)
	}
	last, _ := l.LastMessage()
	if before, after := l.Cursors()[0], newCursor(t, l, "after"); before.Backlog() != 4 || after.Backlog() != 4 || last != 5 {
		t.Errorf("the backlogs are %d and %d, and the last message is %d", before.Backlog(), after.Backlog(), last)
	}
}

func TestDeposedOwnerConfirmsNothing(t *testing.T) {
	s := startService(t, Options{}, quickTiming)
	claim := func() cluster.Guard {
		revision, err := s.node.Store().Commit(t.Context(), cluster.Change{Puts: []cluster.Record{{Key: "owner"}}})
		must(t, err)
		return cluster.Guard{Key: "owner", Revision: revision}
	}
	failed := make(chan error, 1)
	old, err := s.OpenLog(t.Context(), testLog, LogOptions{Guard: claim(), Create: true, OnFail: func(err error) { failed <- err }})
	must(t, err)
	defer crash(old)
	fill(t, old, 3)

	heir, err := s.OpenLog(t.Context(), testLog, LogOptions{Guard: claim()})
	must(t, err)
	defer crash(heir)
	for _, err := range appendAll(old, message(-1), message(-2)) {
		if err == nil {
			t.Error("the old owner confirmed an entry")
		}
	}
	if err := <-failed; !strings.Contains(err.Error(), "another owner") {
		t.Errorf("the old owner was told: %v", err)
	}
	fill(t, heir, 2)
	for i, e := range readAll(t, heir) {
		if !bytes.Equal(e.Data, message(int64(i)).Data) {
			t.Errorf("entry %d is %q", i, e.Data)
		}
	}
}

func TestPositionsOfOtherRegionsMatchNothing(t *testing.T) {
	l := openLog(t, startService(t, Options{}, quickTiming))
	fill(t, l, 3)
	own := l.PositionOf(1)
	for position, want := range map[Position][2]int64{
		own: {1, int64(Exact)}, {own.Ledger, 9}: {3, int64(Near)}, {own.Ledger + 1, 1}: {3, int64(Foreign)},
		{-1, -1}: {0, int64(Near)}, {math.MaxInt64, math.MaxInt64}: {3, int64(Near)},
	} {
		if index, match := l.IndexOf(position); [2]int64{index, int64(match)} != want {
			t.Errorf("%v gives index %d and match %d, want %v", position, index, match, want)
		}
	}
}

func TestTailsShareOneBudget(t *testing.T) {
	const budget = 20_000
	s := startService(t, Options{CacheSize: budget}, quickTiming)
	var logs []*Log
	for i := range 5 {
		l, err := s.OpenLog(t.Context(), fmt.Sprint(i), LogOptions{Create: true})
		must(t, err)
		defer crash(l)
		for range 40 {
			fill(t, l, 5)
		}
		logs = append(logs, l)
	}
	regiontest.Eventually(t, "the tails fit", func() bool {
		size := 0
		for _, l := range logs {
			l.mu.Lock()
			for _, e := range l.tail.entries.Items() {
				size += len(e.raw)
			}
			l.mu.Unlock()
		}
		return size <= budget
	})
	if got := len(readAll(t, logs[0])); got != 200 {
		t.Errorf("%d entries can be read after eviction, want 200", got)
	}
}

func TestLedgersCarryTheirMetadata(t *testing.T) {
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	cursor := newCursor(t, l, "billing")
	fill(t, l, 10)
	cursor.Ack(4)
	syncCursor(t, cursor)

	ledgers := ledgersOf(t, s)
	want := map[string]string{"application": "pulsar", "component": "managed-ledger", "pulsar/managed-ledger": testLog}
	if m := ledgers[0]; len(ledgers) != 2 || !maps.Equal(m.Metadata, want) || m.Entries != 10 || m.Bytes != l.Stats().Size ||
		m.State != "OPEN" || m.UnderReplicated || m.Members[0] != "test-1" {
		t.Fatalf("the ledgers are %+v", ledgers)
	}
	want["pulsar/cursor"] = "billing"
	if !maps.Equal(ledgers[1].Metadata, want) {
		t.Errorf("the cursor's ledger has %v", ledgers[1].Metadata)
	}
}

func TestNewerFormatIsRefusedByName(t *testing.T) {
	node := regiontest.Node(t)
	_, err := node.Store().Commit(t.Context(), cluster.Change{Puts: []cluster.Record{{Key: "ledgers/1", Value: []byte(`{"version":99}`)}}})
	must(t, err)
	_, err = Open(t.Context(), Options{Node: node, Dir: t.TempDir()})
	if err == nil || !strings.Contains(err.Error(), "ledger record has format version 99") {
		t.Errorf("got %v", err)
	}
}

// Against empty metadata every ledger looks deleted, so starting would collect them all.
func TestLedgersAreKeptWhenTheMetadataIsLost(t *testing.T) {
	dir, node := t.TempDir(), regiontest.Node(t)
	s, err := Open(t.Context(), Options{Node: node, Dir: dir})
	must(t, err)
	l := openLog(t, s)
	fill(t, l, 3)
	must(t, errors.Join(l.Close(t.Context()), s.Close()))

	if _, err = Open(t.Context(), Options{Node: regiontest.Node(t), Dir: dir}); err == nil || !strings.Contains(err.Error(), "do not belong") {
		t.Fatalf("got %v", err)
	}
	if _, err := os.Stat(filepath.Join(dir, "identity.json")); err != nil {
		t.Fatal(err)
	}
	if got := len(readAll(t, openLog(t, startService(t, Options{Node: node, Dir: dir}, quickTiming)))); got != 3 {
		t.Errorf("%d entries are left, want 3", got)
	}
}

func TestFullDiskRefusesMessagesButNotAcks(t *testing.T) {
	dir, node := t.TempDir(), regiontest.Node(t)
	s, err := Open(t.Context(), Options{Node: node, Dir: dir})
	must(t, err)
	l := openLog(t, s)
	newCursor(t, l, "sub")
	fill(t, l, 3)
	must(t, errors.Join(l.Close(t.Context()), s.Close()))

	s = startService(t, Options{Node: node, Dir: dir, DiskReserve: 1 << 60}, quickTiming)
	l = openLog(t, s)
	for _, err := range append(appendAll(l, message(3), message(4)), l.Writable()) {
		if err == nil || !strings.Contains(err.Error(), "disk is full") {
			t.Errorf("got %v", err)
		}
	}
	l.Cursors()[0].Ack(1)
	syncCursor(t, l.Cursors()[0])
	crash(l)
	l = openLog(t, s)
	if len(readAll(t, l)) != 3 || !l.Cursors()[0].Acked(1) {
		t.Error("the entries or the ack are gone")
	}
}

func TestARunOfCopiesHasOneOutcome(t *testing.T) {
	t.Parallel()
	l := openLog(t, startService(t, Options{}, quickTiming))
	appendCopies := func(numbers ...uint64) (stored MessageCount, err error) {
		var entries []Entry
		for _, n := range numbers {
			entries = append(entries, Entry{Origin: Origin{Region: "us", Incarnation: 1}, Sequence: n, Count: 2, Data: []byte("abc")})
		}
		done := make(chan struct{})
		l.NewAppender().AppendAll(entries, func(t MessageCount, failure error) {
			stored, err = t, failure
			close(done)
		})
		<-done
		return stored, err
	}
	if stored, err := appendCopies(1, 1, 2); stored != (MessageCount{4, 6}) || err != nil {
		t.Errorf("with a duplicate: %+v, %v", stored, err)
	}
	if stored, err := appendCopies(3, 5, 4); stored != (MessageCount{2, 3}) || !errors.Is(err, ErrOutOfOrder) {
		t.Errorf("with a hole: %+v, %v", stored, err)
	}
	if stored, err := appendCopies(); stored != (MessageCount{}) || err != nil {
		t.Errorf("with none: %+v, %v", stored, err)
	}
	if cached := l.ReadCached(1, 10, 1<<20); len(cached) != 2 || cached[0].Sequence != 2 || l.ReadCached(3, 10, 1<<20) != nil {
		t.Errorf("the cache has %+v", cached)
	}
}

func TestCorkedEntriesWaitForUncork(t *testing.T) {
	t.Parallel()
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	fill(t, l, 1) // so that a ledger is open
	// The bookie completes batches in order, so an append to another log waits for all that was sent before it.
	other, err := s.OpenLog(t.Context(), testLog+"-other", LogOptions{Create: true})
	must(t, err)
	defer crash(other)
	fill(t, other, 1)
	appender, outcomes := l.NewAppender(), make(chan error, 20)
	appender.Cork()
	for n := range int64(cap(outcomes)) {
		appender.Append(message(n+1), func(_ Position, err error) { outcomes <- err })
	}
	fill(t, other, 1)
	if len(outcomes) > 0 {
		t.Fatalf("%d entries were sent while corked", len(outcomes))
	}
	appender.Uncork()
	for range cap(outcomes) {
		must(t, <-outcomes)
	}
	if got := len(readAll(t, l)); got != 1+cap(outcomes) {
		t.Errorf("the log has %d entries", got)
	}
}

func TestALogThatIsBusyDelaysNoOtherLogsReceipts(t *testing.T) {
	t.Parallel()
	s := startService(t, Options{}, quickTiming)
	release := make(chan struct{})
	defer close(release)
	for i := range 2 * runtime.GOMAXPROCS(0) {
		busy, err := s.OpenLog(t.Context(), fmt.Sprint(i), LogOptions{Create: true})
		must(t, err)
		t.Cleanup(func() { crash(busy) })
		fill(t, busy, 1)
		delivering := make(chan struct{})
		go busy.NewAppender().Append(message(1), func(Position, error) {
			close(delivering)
			<-release
		})
		<-delivering
	}
	fill(t, openLog(t, s), 10)
}
