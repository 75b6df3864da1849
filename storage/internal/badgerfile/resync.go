package badgerfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"os"
)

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

// stray is an intact record beyond a bad record. at is the bytes logged before it, and committedAt those before its commit.
type stray struct {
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
func findStrays(dir string, index []pointer) (strays []stray, gap int64, err error) {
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
		asStray := func(key []byte, offset int64) (s stray, genuine bool) {
			s = stray{pointer: pointer{key: [loggedKeySize]byte(key), file: file, offset: uint32(offset)}, at: before + offset}
			s.committedAt = int64(s.commit() - base)
			return s, s.committedAt >= 0 && s.committedAt <= s.at && s.at-s.committedAt < maxCommitLogged
		}
		for file >= last.file {
			start, err := searchLog(path, from, func(key []byte, offset int64) bool {
				_, genuine := asStray(key, offset)
				return genuine
			})
			if err != nil {
				return nil, 0, err
			} else if start < 0 {
				break
			}
			end, err := scanLog(path, start, func(key, _ []byte, offset, length int64) bool {
				if len(key) != loggedKeySize {
					return false
				}
				s, genuine := asStray(key, offset)
				s.length = uint32(length)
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
