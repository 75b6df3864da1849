package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.uber.org/zap"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// joinAlone starts a one-node region. The caller closes it.
func joinAlone(t *testing.T, dir string) *Node {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	n, err := Join(t.Context(), Options{
		Region: "test", Self: Member{Name: "one", Address: listener.Addr().String(), Broker: true},
		Listener: listener, Dir: dir, Logger: slog.New(slog.DiscardHandler),
	})
	must(t, err)
	return n
}

func newStore(t *testing.T) *Store {
	t.Helper()
	n := joinAlone(t, t.TempDir())
	t.Cleanup(n.Close)
	return n.Store()
}

func put(key, value string, guards ...Guard) Change {
	return Change{Guards: guards, Puts: []Record{{Key: key, Value: []byte(value)}}}
}

func TestChangeAppliesOnlyWhileItsGuardsHold(t *testing.T) {
	s := newStore(t)
	first, err := s.Commit(t.Context(), put("a", "1", Guard{Key: "a"}))
	must(t, err)
	for _, stale := range []Guard{{Key: "a"}, {Key: "a", Revision: first + 1}, {Key: "b", Revision: first}} {
		change := put("a", "1", stale)
		change.Deletes = []string{"region"}
		if _, err := s.Commit(t.Context(), change); !errors.Is(err, ErrConflict) {
			t.Errorf("under %v: %v", stale, err)
		}
	}
	second, err := s.Commit(t.Context(), put("a", "2", Guard{Key: "a", Revision: first}))
	must(t, err)
	if got, err := s.Get(t.Context(), "a"); err != nil || string(got.Value) != "2" || got.Revision != second {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestRepeatedCommitKnowsItsOwnFirstAttempt(t *testing.T) {
	s := newStore(t)
	change := put("a", "mine", Guard{Key: "a"})
	applied, err := s.Commit(t.Context(), change)
	must(t, err)
	if revision, err := s.findEarlierAttempt(t.Context(), change, 0); err != nil || revision != applied {
		t.Errorf("its own write: revision %d, %v", revision, err)
	}
	for name, other := range map[string]Change{
		"another's write":       put("a", "theirs", Guard{Key: "a"}),
		"a value left as it is": put("a", "mine", Guard{Key: "a", Revision: applied}, Guard{Key: "b", Revision: 1}),
		"a delete":              {Deletes: []string{"a"}},
	} {
		if _, err := s.findEarlierAttempt(t.Context(), other, 0); !errors.Is(err, ErrConflict) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestListReadsPastOnePage(t *testing.T) {
	s := newStore(t)
	var want []string
	for i := range pageSize + 50 {
		want = append(want, fmt.Sprintf("many/%05d", i))
	}
	for keys := range slices.Chunk(want, 128) {
		var change Change
		for _, key := range keys {
			change.Puts = append(change.Puts, Record{Key: key})
		}
		_, err := s.Commit(t.Context(), change)
		must(t, err)
	}
	got, err := s.List(t.Context(), "many/")
	must(t, err)
	if !slices.EqualFunc(got, want, func(r Record, key string) bool { return r.Key == key }) {
		t.Errorf("got %d records, want %d in order", len(got), len(want))
	}
}

type mirror struct {
	sync.Mutex
	values map[string]string
}

func (m *mirror) apply(r Record) {
	m.Lock()
	defer m.Unlock()
	m.values[r.Key] = string(r.Value)
	if r.Value == nil {
		delete(m.values, r.Key)
	}
}

func (m *mirror) is(want map[string]string) bool {
	m.Lock()
	defer m.Unlock()
	return maps.Equal(m.values, want)
}

func TestFollowerCatchesUpAfterCompaction(t *testing.T) {
	s := newStore(t)
	commit := func(change Change) int64 {
		revision, err := s.Commit(t.Context(), change)
		must(t, err)
		return revision
	}
	commit(put("f/kept", "1"))
	commit(put("f/deleted", "1"))
	live, late := &mirror{values: map[string]string{}}, &mirror{values: map[string]string{}}
	stop, err := s.Watch(t.Context(), "f/", live.apply)
	must(t, err)
	defer stop()
	behind := watcher{store: s, prefix: "f/", apply: late.apply}
	must(t, behind.reload(t.Context()))

	commit(Change{Deletes: []string{"f/deleted"}})
	commit(put("other", "1"))
	_, err = s.client.Compact(t.Context(), commit(put("f/empty", "")))
	must(t, err)

	want := map[string]string{"f/kept": "1", "f/empty": ""}
	eventually(t, "the live follower has seen it all", func() bool { return live.is(want) })
	if !behind.watch(t.Context()) {
		t.Fatal("the follower that fell behind was not told of the compaction")
	}
	must(t, behind.reload(t.Context()))
	if !late.is(want) {
		t.Errorf("it has %v", late.values)
	}
}

// compactingKV compacts the store after its first read, and counts its reads.
type compactingKV struct {
	clientv3.KV
	reads int
}

func (kv *compactingKV) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	reply, err := kv.KV.Get(ctx, key, opts...)
	kv.reads++
	if kv.reads == 1 && err == nil {
		var written *clientv3.PutResponse
		if written, err = kv.Put(ctx, "other", ""); err == nil {
			_, err = kv.Compact(ctx, written.Header.Revision)
		}
	}
	return reply, err
}

func TestLongListTakesFewPagesAndOutlivesCompaction(t *testing.T) {
	const count = 15 * pageSize
	s := newStore(t)
	for first := 0; first < count; first += 125 {
		var change Change
		for i := range 125 {
			change.Puts = append(change.Puts, Record{Key: fmt.Sprint("many/", first+i)})
		}
		_, err := s.Commit(t.Context(), change)
		must(t, err)
	}
	kv := &compactingKV{KV: s.client.KV}
	reader := &Store{client: &clientv3.Client{KV: kv}, root: s.root, limiter: newCallLimiter(), cutOff: s.cutOff}
	got, err := reader.List(t.Context(), "many/")
	// It takes six reads, and a few more if some time out. Pages of one size would take fifteen.
	if err != nil || len(got) != count || kv.reads >= 15 {
		t.Errorf("got %d of %d records in %d reads: %v", len(got), count, kv.reads, err)
	}
}

func TestStartsAfterACrashInTheFirstStart(t *testing.T) {
	dir := t.TempDir()
	must(t, os.MkdirAll(filepath.Join(dir, "member", "snap"), 0o700))
	empty, err := wal.Create(zap.NewNop(), filepath.Join(dir, "member", "wal"), nil)
	must(t, err)
	must(t, empty.Close())
	joinAlone(t, dir).Close()
}

func TestRegionKeepsItsIdentityAndSequenceAcrossRestarts(t *testing.T) {
	dir := t.TempDir()
	before := joinAlone(t, dir)
	last, err := before.Store().NextRevision(t.Context())
	must(t, err)
	before.Close()

	after := joinAlone(t, dir)
	defer after.Close()
	if next, err := after.Store().NextRevision(t.Context()); err != nil || next <= last || after.RegionID() != before.RegionID() {
		t.Errorf("after %d came %d (%v), in region %s after %s", last, next, err, after.RegionID(), before.RegionID())
	}
}
