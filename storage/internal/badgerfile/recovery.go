package badgerfile

import (
	"bytes"
	"errors"
	"io"
	"log/slog"
	"path/filepath"

	"github.com/dgraph-io/badger/v4"
)

// decoyValueLog is above the number of any real value log.
const decoyValueLog = 900_000

// Recovery turns the files of an instance that may not have been closed into ones that Open can read.
type Recovery struct {
	Dir    string
	Logger *slog.Logger
	// Synced is a lower bound on the bytes of records that were synced to the value logs. The user keeps it
	// outside the instance, because the end of a damaged log looks just like that of a torn one.
	Synced int64
	// RaiseSynced durably records a higher bound, which the value logs have shown.
	RaiseSynced func(logged int64) error
	// MakeRoom fails unless so many bytes can be written.
	MakeRoom func(bytes int64) error
	// WriteFile replaces a file atomically, and syncs its contents.
	WriteFile func(path string, data io.Reader) error
}

// Run returns the bytes of records that are known to have been synced, and the size of the value logs.
func (r Recovery) Run() (synced, valueLogBytes int64, err error) {
	if err := RemoveUnneeded(r.Dir); err != nil {
		return 0, 0, err
	}
	valueLogs, err := repairLogHeaders(r.Dir, valueLogSuffix)
	if err != nil {
		return 0, 0, err
	}
	for _, path := range valueLogs {
		size, err := TrimLog(path)
		if err != nil {
			return 0, 0, err
		}
		valueLogBytes += size
	}
	if synced, err = r.replayWAL(); err != nil {
		return 0, 0, err
	}
	tables, err := filesWithSuffix(r.Dir, tableSuffix)
	if err != nil {
		return 0, 0, err
	}
	return synced, valueLogBytes, verifyTables(tables)
}

// replayWAL turns what a crash left in the logs into a table. This is the only time that Badger
// opens written data for writing. It returns the bytes that are known to have been synced.
func (r Recovery) replayWAL() (int64, error) {
	synced := r.Synced
	wals, err := repairLogHeaders(r.Dir, walSuffix)
	if err != nil {
		return synced, err
	}
	tables, err := filesWithSuffix(r.Dir, tableSuffix)
	if err != nil || len(wals) == 0 && len(tables) > 0 {
		return synced, err
	}
	// The first write-ahead log holds all of the index, so Badger can make the other files anew, whatever
	// state they are in. Once that log is gone, they are all there is.
	var stale []string
	if len(tables) == 0 || wals[0] == WALPath(r.Dir) {
		stale = append(tables, filepath.Join(r.Dir, badger.ManifestFilename))
	} else if err := verifyTables(tables); err != nil {
		return synced, err
	}
	if len(wals) == 0 || len(wals) == 1 && wals[0] == WALPath(r.Dir) {
		if synced, err = r.rebuildWAL(); err != nil {
			return synced, err
		}
		wals = []string{WALPath(r.Dir)}
	}
	var walBytes int64
	for _, path := range wals {
		size, err := TrimLog(path)
		if err != nil {
			return synced, err
		}
		walBytes += size
	}
	if err := r.MakeRoom(walBytes); err != nil {
		return synced, err
	}
	// Badger scans the newest value log and truncates it at the first bad checksum, with all the
	// intact entries behind. It is given an empty one to scan instead.
	decoys := []string{ValueLogPath(r.Dir, decoyValueLog), ValueLogPath(r.Dir, decoyValueLog+1)}
	if err := removeAll(append(stale, decoys...)...); err != nil {
		return synced, err
	}
	if err := r.WriteFile(decoys[0], bytes.NewReader(make([]byte, LogHeaderSize))); err != nil {
		return synced, err
	}
	db, err := Open(r.Dir, false, r.Logger)
	if err != nil {
		return synced, err
	}
	if err := db.Close(); err != nil {
		return synced, err
	}
	return synced, errors.Join(removeAll(decoys...), RemoveUnneeded(r.Dir))
}
