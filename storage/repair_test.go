package storage

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

// bookies is a region that keeps three copies. Stopping a node's storage alone leaves its metadata member up.
type bookies struct {
	*regiontest.Region
	t        *testing.T
	opts     Options
	dirs     []string
	services []*Service
}

func startBookies(t *testing.T, opts Options, racks ...string) *bookies {
	opts.Copies, opts.LedgerSize = 3, 20_000
	b := &bookies{Region: regiontest.NewRegion(t, racks...), t: t, opts: opts, services: make([]*Service, len(racks))}
	for i := range racks {
		b.dirs = append(b.dirs, t.TempDir())
		b.openStorage(i)
	}
	t.Cleanup(func() {
		for i := range b.services {
			b.closeStorage(i)
		}
	})
	for _, s := range b.services {
		regiontest.Eventually(t, "the bookies know each other", func() bool { return s.bookieWatcher.Writable(ledger.Placement{}) == nil })
	}
	return b
}

func (b *bookies) openStorage(i int) {
	opts := b.opts
	opts.Node, opts.Dir = b.Nodes[i], b.dirs[i]
	var err error
	b.services[i], err = open(b.t.Context(), opts, quickTiming)
	must(b.t, err)
}

func (b *bookies) closeStorage(i int) {
	if s := b.services[i]; s != nil {
		b.services[i] = nil
		must(b.t, s.Close())
	}
}

func (b *bookies) stop(i int) {
	b.closeStorage(i)
	b.Stop(i)
}

func (b *bookies) start(i int) {
	b.Start(i)
	b.openStorage(i)
}

func (b *bookies) underReplicated(via int) bool {
	return slices.ContainsFunc(ledgersOf(b.t, b.services[via]), func(l LedgerInfo) bool { return l.UnderReplicated })
}

func (b *bookies) awaitRepair(via int) {
	b.t.Helper()
	regiontest.Eventually(b.t, "every ledger has its copies", func() bool { return !b.underReplicated(via) })
}

func (b *bookies) memberships(via, node int) (count int) {
	for _, l := range ledgersOf(b.t, b.services[via]) {
		if slices.Contains(l.Members, regiontest.NodeName(node)) {
			count++
		}
	}
	return count
}

func wantFilled(t *testing.T, l *Log, count int) {
	t.Helper()
	entries := readAll(t, l)
	if len(entries) != count {
		t.Fatalf("the log holds %d entries, want %d", len(entries), count)
	}
	for i, e := range entries {
		if !bytes.Equal(e.Data, message(int64(i)).Data) {
			t.Fatalf("entry %d is %q", i, e.Data)
		}
	}
}

// wantAlone closes the log, and reads it from one node's disk with the other bookies closed.
func (b *bookies) wantAlone(l *Log, node, count int) {
	b.t.Helper()
	must(b.t, l.Close(b.t.Context()))
	b.awaitRepair(node)
	for i := range b.services {
		if i != node {
			b.closeStorage(i)
		}
	}
	wantFilled(b.t, openLog(b.t, b.services[node]), count)
}

func TestHolesOfAMemberThatWasDownAreFilled(t *testing.T) {
	t.Parallel()
	b := startBookies(t, Options{}, "", "", "")
	l := openLog(t, b.services[0])
	fill(t, l, 100)
	b.stop(2)
	fill(t, l, 900)
	if !b.underReplicated(0) || b.memberships(0, 2) != len(ledgersOf(t, b.services[0])) {
		t.Errorf("with a member down, the ledgers are %+v", ledgersOf(t, b.services[0]))
	}
	b.start(2)
	b.awaitRepair(0)
	b.wantAlone(l, 2, 1000)
}

func TestNothingIsLostWhenEachOwnerIsWipedInTurn(t *testing.T) {
	t.Parallel()
	b := startBookies(t, Options{}, "", "", "")
	l := openLog(t, b.services[0])
	cursor := newCursor(t, l, "sub")
	for i := range 3 {
		fill(t, l, 300)
		cursor.Ack(int64(300*i + 7))
		syncCursor(t, cursor)
		crash(l)
		b.stop(i)
		b.Wipe(i)
		must(t, os.RemoveAll(b.dirs[i]))

		heir := (i + 1) % 3
		l = openLog(t, b.services[heir])
		cursor = l.Cursors()[0]
		b.start(i)
		b.awaitRepair(heir)
	}
	if cursor.Holes() != 3 {
		t.Errorf("%d of 3 acks are left", cursor.Holes())
	}
	b.wantAlone(l, 2, 900)
}

func TestFlippedBytesAreNeverReadAndAreRepaired(t *testing.T) {
	t.Parallel()
	b := startBookies(t, Options{}, "", "", "")
	l := openLog(t, b.services[0])
	fill(t, l, 1000)
	must(t, l.Close(t.Context()))
	b.awaitRepair(0)

	b.stop(0)
	files, _ := filepath.Glob(filepath.Join(b.dirs[0], "volumes", "*", "*.vlog"))
	flipped := false
	for _, path := range files {
		data, err := os.ReadFile(path)
		must(t, err)
		flipped = flipped || bytes.Contains(data, []byte("message 5"))
		must(t, os.WriteFile(path, bytes.ReplaceAll(data, []byte("message 5"), []byte("massage 5")), 0o600))
	}
	if !flipped {
		t.Fatal("found nothing to flip")
	}
	b.start(0)
	l = openLog(t, b.services[0])
	wantFilled(t, l, 1000)
	b.wantAlone(l, 0, 1000)
}

func TestMemberThatStaysDownIsReplacedAndLetsGoOnReturn(t *testing.T) {
	t.Parallel()
	b := startBookies(t, Options{RepairDelay: time.Millisecond}, "a", "b", "b", "c")
	l := openLog(t, b.services[0])
	fill(t, l, 1000)
	for _, info := range ledgersOf(t, b.services[0]) {
		for _, rack := range []string{`"a"`, `"b"`, `"c"`} {
			if placement := info.Metadata["EnsemblePlacementPolicyConfig"]; !strings.Contains(placement, rack) {
				t.Fatalf("ledger %d on %v is placed as %s", info.ID, info.Members, placement)
			}
		}
	}

	b.stop(3)
	regiontest.Eventually(t, "it is in no ledger", func() bool { return b.memberships(0, 3) == 0 })
	b.awaitRepair(0)
	b.start(3)
	regiontest.Eventually(t, "it has dropped its old copies", func() bool {
		return !slices.ContainsFunc(ledgersOf(t, b.services[0]), func(info LedgerInfo) bool { return b.services[3].local.Holds(info.ID) })
	})
	b.wantAlone(l, 1, 1000)
}

func TestDrainingMovesLedgersAway(t *testing.T) {
	t.Parallel()
	b := startBookies(t, Options{}, "", "", "", "")
	s := b.services[0]
	l := openLog(t, s)
	cursor := newCursor(t, l, "sub")
	fill(t, l, 1000)
	cursor.Ack(5)
	syncCursor(t, cursor)

	if err := s.RemoveBookie(t.Context(), regiontest.NodeName(0)); !errors.Is(err, ErrBookieNeeded) {
		t.Errorf("removing a bookie that holds ledgers: %v", err)
	}
	must(t, s.Drain(t.Context(), regiontest.NodeName(0), true))
	if err := b.services[2].Drain(t.Context(), regiontest.NodeName(1), true); !errors.Is(err, ErrBookieNeeded) {
		t.Errorf("draining down to two bookies: %v", err)
	}
	if err := s.Drain(t.Context(), "nobody", true); !errors.Is(err, ErrNoBookie) {
		t.Errorf("draining an unknown node: %v", err)
	}
	fill(t, l, 500)
	regiontest.Eventually(t, "it is in no ledger", func() bool { return b.memberships(1, 0) == 0 })
	b.wantAlone(l, 3, 1500)
}

func TestPlacementFollowsThePolicy(t *testing.T) {
	t.Parallel()
	b := startBookies(t, Options{}, "", "", "", "")
	l := openLog(t, b.services[0])
	newest := func() LedgerInfo {
		fill(t, l, 1)
		ledgers := ledgersOf(t, b.services[0])
		return ledgers[len(ledgers)-1]
	}
	newest()
	l.SetPlacement(Placement{Policy: "quiet", Bookies: func(node string) bool { return node != regiontest.NodeName(0) }})
	regiontest.Eventually(t, "all the allowed bookies are known", func() bool { return l.Writable() == nil })
	if info := newest(); slices.Contains(info.Members, regiontest.NodeName(0)) || !strings.Contains(info.Metadata["EnsemblePlacementPolicyConfig"], "quiet") {
		t.Errorf("under isolation the ledger is %+v", info)
	}
	l.SetPlacement(Placement{AckQuorum: 3})
	if info := newest(); info.AckQuorum != 3 || info.WriteQuorum != 4 {
		t.Errorf("with an ack quorum of 3 the ledger is %+v", info)
	}
	l.SetPlacement(Placement{AckQuorum: 5})
	if err := appendAll(l, message(0))[0]; err == nil || !strings.Contains(err.Error(), "too few bookies") {
		t.Errorf("with an ack quorum of 5: %v", err)
	}
}

func TestTooFewBookiesRefuseWritesUntilOneReturns(t *testing.T) {
	t.Parallel()
	b := startBookies(t, Options{}, "", "", "")
	l := openLog(t, b.services[0])
	cursor := newCursor(t, l, "sub")
	fill(t, l, 10)
	b.stop(1)
	b.closeStorage(2)

	for _, err := range appendAll(l, message(-1), message(-2)) {
		if err == nil {
			t.Fatal("an entry was confirmed on one bookie")
		}
	}
	regiontest.Eventually(t, "producers are told why", func() bool {
		err := l.Writable()
		return err != nil && strings.Contains(err.Error(), "too few bookies")
	})
	cursor.Ack(3)
	syncCursor(t, cursor)
	wantFilled(t, l, 10)

	b.start(1)
	regiontest.Eventually(t, "the log is writable", func() bool { return l.Writable() == nil })
	fill(t, l, 10)
	crash(l)
	l = openLog(t, b.services[1])
	wantFilled(t, l, 20)
	if !l.Cursors()[0].Acked(3) {
		t.Error("the ack is gone")
	}
}
