package etcd

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"runtime/debug"
	"time"

	"go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.etcd.io/raft/v3/raftpb"
	"go.uber.org/zap"
	"google.golang.org/protobuf/proto"
)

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
