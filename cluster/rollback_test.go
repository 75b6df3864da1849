package cluster

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
)

func TestStoreBelowARevisionThatWasSeenIsUsedNoMore(t *testing.T) {
	for name, call := range map[string]func(*Store) error{
		"a read": func(s *Store) error { _, err := s.Get(t.Context(), "a"); return err },
		"a list": func(s *Store) error { _, err := s.List(t.Context(), "a"); return err },
		"an id":  func(s *Store) error { _, err := s.NextRevision(t.Context()); return err },
	} {
		n := joinAlone(t, t.TempDir())
		t.Cleanup(n.Close)
		last, err := n.store.NextRevision(t.Context())
		must(t, err)
		n.store.rollback.revision.Store(last + 1) // as if the store had lost one write
		if err := call(n.store); !errors.Is(err, ErrRolledBack) || !errors.Is(<-n.Failed(), ErrRolledBack) {
			t.Fatalf("%s gives %v", name, err)
		}
		_, err = n.store.client.Put(t.Context(), "other", "")
		must(t, err)
		if _, err := n.store.NextRevision(t.Context()); !errors.Is(err, ErrRolledBack) {
			t.Errorf("after %s, and once the revision has caught up, an id gives %v", name, err)
		}
	}
}

// A restore that raises the revision leaves old records under new numbers.
func TestStoreThatLacksTheHeartbeatTakesNoChangeAndProvesNoAbsence(t *testing.T) {
	for name, call := range map[string]func(*Node) error{
		"a change":    func(n *Node) error { _, err := n.store.Commit(t.Context(), put("a", "1")); return err },
		"an absence":  func(n *Node) error { return n.store.CheckNotRolledBack(t.Context()) },
		"a heartbeat": func(n *Node) error { return n.heartbeat.beat(t.Context()) },
	} {
		n := joinAlone(t, t.TempDir())
		t.Cleanup(n.Close)
		must(t, n.store.CheckNotRolledBack(t.Context()))
		_, err := n.store.client.Delete(t.Context(), n.store.root+n.heartbeat.key())
		must(t, err)
		if err := call(n); !errors.Is(err, ErrRolledBack) {
			t.Errorf("%s gives %v", name, err)
		}
		written, err := n.store.client.Get(t.Context(), n.store.root+"a", clientv3.WithCountOnly())
		must(t, err)
		if written.Count != 0 {
			t.Errorf("%s was written", name)
		}
	}
}

func TestCrashOrFullDiskBetweenTheStoreAndTheFileIsNoRestore(t *testing.T) {
	dir := t.TempDir()
	n := joinAlone(t, dir)
	defer n.Close()
	// With a folder in the place of its draft, the file cannot be written.
	draft := filepath.Join(dir, "heartbeat.json.new")
	must(t, os.Mkdir(draft, 0o700))
	for range 5 {
		must(t, n.heartbeat.beat(t.Context()))
		again, err := openHeartbeat(Options{Self: n.Self(), Dir: dir, Logger: n.logger})
		must(t, err)
		must(t, again.checkAgainstStore(t.Context(), n.store, n.regionID, false))
		if again.current().RestoredAt != 0 {
			t.Fatal("the folder was taken for an older copy")
		}
	}

	older, err := openHeartbeat(Options{Self: n.Self(), Dir: dir, Logger: n.logger})
	must(t, err)
	must(t, os.Remove(draft))
	must(t, n.heartbeat.beat(t.Context()))
	must(t, older.checkAgainstStore(t.Context(), n.store, n.regionID, false))
	if older.current().RestoredAt == 0 {
		t.Error("a folder that lacks two heartbeats was taken for the newest")
	}
}

// A node that is restarted against an emptied store founds a region there, long before anybody restores a backup.
func TestAnOlderStoreIsNoticedAfterAnEmptyOne(t *testing.T) {
	dir := t.TempDir()
	n := joinAlone(t, dir)
	defer n.Close()
	start := func(store *Store, regionID string) error {
		h, err := openHeartbeat(Options{Self: n.Self(), Dir: dir, Logger: n.logger})
		must(t, err)
		return h.checkAgainstStore(t.Context(), store, regionID, false)
	}
	empty := newStore(t)
	for _, regionID := range []string{"second", "second", "third"} {
		must(t, start(empty, regionID))
	}
	must(t, start(n.store, n.regionID))

	must(t, start(empty, "second"))
	_, err := n.store.client.Put(t.Context(), n.store.root+n.heartbeat.key(), string(heartbeatFormat.Marshal(heartbeatRecord{Count: 1})))
	must(t, err)
	if err := start(n.store, n.regionID); !errors.Is(err, ErrRolledBack) {
		t.Errorf("the backup gives %v", err)
	}
}

func TestANodeWithANewNameIsNoRestore(t *testing.T) {
	dir := t.TempDir()
	n := joinAlone(t, dir)
	defer n.Close()
	renamed, err := openHeartbeat(Options{Self: Member{Name: "another"}, Dir: dir, Logger: n.logger})
	must(t, err)
	must(t, renamed.checkAgainstStore(t.Context(), n.store, n.regionID, false))
}
