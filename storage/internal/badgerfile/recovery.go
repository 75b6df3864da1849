package badgerfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/dgraph-io/badger/v4"

	"github.com/geminga-mq/geminga/internal/stored"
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
	if err := stored.ReplaceFile(decoys[0], draftSuffix, bytes.NewReader(make([]byte, LogHeaderSize))); err != nil {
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

// A commit syncs only the value log. So after a loss of power Badger's write-ahead log, which is the
// instance's index, may lack commits that were acknowledged, or point into one that was torn.
// Each value is logged with its key, so the end of the index is rebuilt from the value logs.
//
// In the write-ahead log a record's value is a pointer: file (4) | length (4) | offset (4), in the machine's byte order.
const (
	pointerSize = 12
	pointerFlag = 1 << 1
)

// pointer is a value's entry in the index.
type pointer struct {
	key                  [loggedKeySize]byte
	file, length, offset uint32
}

func (p *pointer) commit() uint64 { return ^binary.BigEndian.Uint64(p.key[KeySize:]) }

// rebuildWAL rewrites the write-ahead log to list exactly the records that are known to have
// been synced, and the intact ones that follow them. It returns r.Synced, or more if the
// value logs show that more was synced.
func (r Recovery) rebuildWAL() (int64, error) {
	index, err := readIndex(WALPath(r.Dir))
	if err != nil {
		return 0, err
	}
	if index, err = extendIndex(r.Dir, syncedPrefix(index, r.Synced)); err != nil {
		return 0, err
	}
	later, logged, err := recordsPastDamage(r.Dir, index)
	if err != nil {
		return 0, err
	}
	// The new index hides the gap, so the higher count has to be durable first.
	if logged > r.Synced {
		if err := r.RaiseSynced(logged); err != nil {
			return 0, err
		}
	}
	data := encodeIndex(append(index, later...))
	if err := r.MakeRoom(int64(len(data))); err != nil {
		return 0, err
	}
	return max(r.Synced, logged), stored.ReplaceFile(WALPath(r.Dir), draftSuffix, bytes.NewReader(data))
}

func readIndex(path string) (index []pointer, err error) {
	_, err = walkLog(path, LogHeaderSize, func(key, value []byte, _, _ int64, sound bool) bool {
		if sound && len(key) == loggedKeySize && len(value) == pointerSize { // the others mark a commit's end
			word := binary.NativeEndian.Uint32
			index = append(index, pointer{[loggedKeySize]byte(key), word(value), word(value[4:]), word(value[8:])})
		}
		return sound
	})
	return index, err
}

// syncedPrefix leaves out the last commit, unless it lies within the synced bytes. Any other was synced before the
// next began, so its records stay listed whatever has become of them: they are damaged, not absent.
func syncedPrefix(index []pointer, synced int64) []pointer {
	for i := range index {
		synced -= int64(index[i].length)
		if synced < 0 && index[i].commit() == index[len(index)-1].commit() {
			return index[:i]
		}
	}
	return index
}

// extendIndex adds the records that follow the index's last, up to the first that is not intact.
func extendIndex(dir string, index []pointer) ([]pointer, error) {
	file, from := uint32(1), int64(LogHeaderSize)
	if len(index) > 0 {
		last := index[len(index)-1]
		file, from = last.file, int64(last.offset)+int64(last.length)
	}
	for ; ; file, from = file+1, LogHeaderSize {
		end, err := scanValueLog(dir, file, from, func(p pointer) bool {
			index = append(index, p)
			return true
		})
		// Only a finished file is followed by another, and it ends with its last record.
		if err != nil || end <= valueLogSize {
			return index, err
		}
		if info, err := os.Stat(ValueLogPath(dir, int(file))); err != nil || info.Size() != end {
			return index, nil
		}
	}
}

// scanValueLog is walkLog for as long as the records are intact.
func scanValueLog(dir string, file uint32, from int64, visit func(pointer) bool) (end int64, err error) {
	return walkLog(ValueLogPath(dir, int(file)), from, func(key, _ []byte, offset, length int64, sound bool) bool {
		return sound && len(key) == loggedKeySize && visit(pointer{[loggedKeySize]byte(key), file, uint32(length), uint32(offset)})
	})
}

func encodeIndex(index []pointer) []byte {
	data := make([]byte, LogHeaderSize)
	for _, p := range index {
		start := len(data)
		data = append(append(data, pointerFlag, 0, loggedKeySize, pointerSize, 0), p.key[:]...)
		for _, word := range []uint32{p.file, p.length, p.offset} {
			data = binary.NativeEndian.AppendUint32(data, word)
		}
		data = binary.BigEndian.AppendUint32(data, crc32.Checksum(data[start:], castagnoli))
	}
	return data
}

// A commit begins only when all before it is synced. So an intact record shows that a bad record before its commit is
// damage and no torn write, even when a loss of power has taken the end of the index and the latest count of synced bytes.
//
// For that, a commit's number is the bytes that were logged before it, plus a random base that no producer can know:
// a message may hold bytes that pass for a record in every other way.

const (
	maxCommitLogged = MaxValueSize + MaxCommitBytes
	searchWindow    = 1 << 20
)

var recordStart = []byte{0, 0, loggedKeySize}

// CommitBase is taken from the nonce in the header of the first value log, which Badger draws and never uses.
func CommitBase(dir string) (uint64, error) {
	file, err := os.Open(ValueLogPath(dir, 1))
	if err != nil {
		return 0, err
	}
	var nonce [8]byte
	_, err = file.ReadAt(nonce[:], keyIDSize)
	return binary.BigEndian.Uint64(nonce[:])>>2 + 1, errors.Join(err, file.Close())
}

// recordAfterDamage is an intact record beyond a bad record. at is the bytes logged before it, and committedAt those before its commit.
type recordAfterDamage struct {
	pointer
	at, committedAt int64
}

// recordsPastDamage returns the records beyond the end of an index, if they show that what ends it had been synced,
// and the bytes logged up to the end of the last of them.
func recordsPastDamage(dir string, index []pointer) (records []pointer, logged int64, err error) {
	strays, gap, err := findStrays(dir, index)
	if err != nil || len(strays) == 0 {
		return nil, 0, err
	}
	synced := strays[len(strays)-1].committedAt
	if synced <= gap {
		return nil, 0, nil
	}
	for _, s := range strays {
		// The last commit may be torn, and counts only as far as it is whole.
		if s.at > max(synced, logged) {
			break
		}
		records, logged = append(records, s.pointer), s.at+int64(s.length)
	}
	return records, max(synced, logged), nil
}

// findStrays also returns the bytes logged up to the end of the index.
func findStrays(dir string, index []pointer) (strays []recordAfterDamage, gap int64, err error) {
	base, err := CommitBase(dir)
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, io.EOF) {
		return nil, 0, nil
	} else if err != nil {
		return nil, 0, err
	}
	last := pointer{file: 1, offset: LogHeaderSize}
	if len(index) > 0 {
		last = index[len(index)-1]
	}
	for file, before := uint32(1), int64(-LogHeaderSize); ; file++ {
		path, from := ValueLogPath(dir, int(file)), int64(LogHeaderSize)
		info, err := os.Stat(path)
		if errors.Is(err, os.ErrNotExist) {
			return strays, gap, nil
		} else if err != nil {
			return nil, 0, err
		}
		if file == last.file {
			from = int64(last.offset) + int64(last.length)
			gap = before + from
		}
		asStray := func(p pointer) (s recordAfterDamage, genuine bool) {
			s = recordAfterDamage{pointer: p, at: before + int64(p.offset)}
			s.committedAt = int64(s.commit() - base)
			return s, s.committedAt >= 0 && s.committedAt <= s.at && s.at-s.committedAt < maxCommitLogged
		}
		for file >= last.file {
			start, err := searchLog(path, from, func(key []byte, offset int64) bool {
				_, genuine := asStray(pointer{key: [loggedKeySize]byte(key), offset: uint32(offset)})
				return genuine
			})
			if err != nil {
				return nil, 0, err
			} else if start < 0 {
				break
			}
			end, err := scanValueLog(dir, file, start, func(p pointer) bool {
				s, genuine := asStray(p)
				if genuine {
					strays = append(strays, s)
				}
				return genuine
			})
			if err != nil {
				return nil, 0, err
			}
			from = max(end, start+1)
		}
		before += info.Size() - LogHeaderSize
	}
}

// searchLog returns the first offset from the given one at which a record may start whose key is wanted, or -1.
func searchLog(path string, from int64, wanted func(key []byte, offset int64) bool) (int64, error) {
	file, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer func() { _ = file.Close() }()
	buffer := make([]byte, searchWindow+maxRecordHeader+loggedKeySize)
	for ; ; from += searchWindow {
		n, err := file.ReadAt(buffer, from)
		if err != nil && !errors.Is(err, io.EOF) {
			return 0, err
		}
		for at := 0; ; at++ {
			next := bytes.Index(buffer[at:n], recordStart)
			if next < 0 {
				break
			}
			at += next
			record := buffer[at:n]
			if keyAt, valueAt, _, ok := parseRecordHeader(record); ok && valueAt <= len(record) && wanted(record[keyAt:valueAt], from+int64(at)) {
				return from + int64(at), nil
			}
		}
		if n < len(buffer) {
			return -1, nil
		}
	}
}
