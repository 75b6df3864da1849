package etcd

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.etcd.io/etcd/server/v3/storage/wal/walpb"
	"go.etcd.io/raft/v3"
	"go.uber.org/zap"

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
	err = setAside(dir)
	return err == nil, err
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
