package etcd

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime/debug"
	"time"

	"go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.etcd.io/etcd/server/v3/storage/wal/walpb"
	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/internal/pagecache"
)

// evictPageCache has the member read from the disk. etcd exits when a sync fails, and would then find in memory what it had failed to store.
func evictPageCache(dir string) error {
	paths, log := []string{datadir.ToBackendFileName(dir)}, datadir.ToWALDir(dir)
	segments, err := os.ReadDir(log)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, segment := range segments {
		paths = append(paths, filepath.Join(log, segment.Name()))
	}
	for _, path := range paths {
		if err := pagecache.Evict(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// clearIfBlank reports whether a member has never stored anything in Raft.
//
// A crash during the very first start can leave a log with nothing in it, which etcd takes for a cluster of no members,
// and waits on for ever. Such a folder is set aside.
func clearIfBlank(dir string) (blank bool, err error) {
	if err := evictPageCache(dir); err != nil {
		return false, fmt.Errorf("syncing the metadata in %s: %w", dir, err)
	}
	if log := datadir.ToWALDir(dir); wal.Exist(log) {
		// A log that has lost its beginning to compaction is an error here, and is not blank.
		state, err := wal.Verify(zap.NewNop(), log, &walpb.Snapshot{})
		if err != nil || !raft.IsEmptyHardState(state) {
			return false, nil
		}
	}
	return true, setAside(dir)
}

// setAside moves a member's data out of etcd's way, in place of whatever was set aside before.
func setAside(dir string) error {
	member := datadir.ToMemberDir(dir)
	if _, err := os.Stat(member); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	err := os.RemoveAll(member + ".unused")
	if err == nil {
		err = os.Rename(member, member+".unused")
	}
	if err != nil {
		return fmt.Errorf("setting aside the former metadata member: %w", err)
	}
	return nil
}

// keyspace is a member's keys after the entry of Raft's log that has the index applied.
type keyspace struct {
	keys     map[string]*mvccpb.KeyValue
	revision int64
	applied  uint64
}

// ReadStopped returns the keys of a member that is not running, without writing to its folder.
func ReadStopped(dir string) (keys map[string]*mvccpb.KeyValue, err error) {
	// Both the database and the log panic on some damage.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			keys, err = nil, fmt.Errorf("it is damaged: %v", cause)
		}
	}()
	db, err := bbolt.Open(datadir.ToBackendFileName(dir), 0o600, &bbolt.Options{ReadOnly: true, Timeout: time.Second})
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer func() { _ = db.Close() }()
	m := keyspace{keys: map[string]*mvccpb.KeyValue{}, revision: 1}
	if err := db.View(m.load); err != nil {
		return nil, err
	}
	return m.keys, m.replay(datadir.ToWALDir(dir))
}

func (m *keyspace) load(tx *bbolt.Tx) error {
	meta, keys := tx.Bucket(schema.Meta.Name()), tx.Bucket(schema.Key.Name())
	if meta == nil || keys == nil {
		return nil
	}
	if index := meta.Get(schema.MetaConsistentIndexKeyName); index != nil {
		m.applied = binary.BigEndian.Uint64(index)
	}
	if compacted := meta.Get(schema.FinishedCompactKeyName); compacted != nil {
		m.revision = mvcc.BytesToRev(compacted).Main
	}
	return keys.ForEach(func(revision, value []byte) error {
		kv := new(mvccpb.KeyValue)
		if err := proto.Unmarshal(value, kv); err != nil {
			return err
		}
		m.revision, m.keys[string(kv.Key)] = max(m.revision, mvcc.BytesToBucketKey(revision).Main), kv
		if mvcc.IsTombstone(revision) {
			delete(m.keys, string(kv.Key))
		}
		return nil
	})
}

// replay applies what a crash left only in the log: the database is written up to 100 ms later.
func (m *keyspace) replay(dir string) error {
	snapshots, err := wal.ValidSnapshotEntries(zap.NewNop(), dir)
	if err != nil || len(snapshots) == 0 {
		return err
	}
	log, err := wal.OpenForRead(zap.NewNop(), dir, snapshots[len(snapshots)-1])
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()
	_, _, entries, err := log.ReadAll()
	for _, entry := range entries {
		if entry.GetIndex() != m.applied+1 {
			continue
		}
		m.applied++
		var request etcdserverpb.InternalRaftRequest
		if entry.GetType() == raftpb.EntryNormal && proto.Unmarshal(entry.Data, &request) == nil && request.Txn != nil {
			m.apply(request.Txn)
		}
	}
	return err
}

// apply knows the one kind of write that a region makes: puts and deletes of single keys, guarded by revisions.
func (m *keyspace) apply(txn *etcdserverpb.TxnRequest) {
	for _, guard := range txn.Compare {
		revision := m.keys[string(guard.Key)].GetModRevision()
		holds := revision == guard.GetModRevision()
		if guard.Result == etcdserverpb.Compare_GREATER {
			holds = revision > guard.GetModRevision()
		}
		if !holds {
			return
		}
	}
	next := m.revision + 1
	for _, op := range txn.Success {
		if put := op.GetRequestPut(); put != nil {
			m.revision, m.keys[string(put.Key)] = next, &mvccpb.KeyValue{Key: put.Key, Value: put.Value, ModRevision: next}
		} else if key := string(op.GetRequestDeleteRange().GetKey()); m.keys[key] != nil {
			m.revision = next
			delete(m.keys, key)
		}
	}
}
