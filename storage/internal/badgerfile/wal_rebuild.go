package badgerfile

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"os"
)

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
	return max(r.Synced, logged), r.WriteFile(WALPath(r.Dir), bytes.NewReader(data))
}

func readIndex(path string) (index []pointer, err error) {
	_, err = scanLog(path, LogHeaderSize, func(key, value []byte, _, _ int64) bool {
		if len(key) == loggedKeySize && len(value) == pointerSize { // the others mark a commit's end
			word := binary.NativeEndian.Uint32
			index = append(index, pointer{[loggedKeySize]byte(key), word(value), word(value[4:]), word(value[8:])})
		}
		return true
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
		path := ValueLogPath(dir, int(file))
		end, err := scanLog(path, from, func(key, _ []byte, offset, length int64) bool {
			if len(key) == loggedKeySize {
				index = append(index, pointer{[loggedKeySize]byte(key), file, uint32(length), uint32(offset)})
			}
			return len(key) == loggedKeySize
		})
		// Only a finished file is followed by another, and it ends with its last record.
		if err != nil || end <= valueLogSize {
			return index, err
		}
		if info, err := os.Stat(path); err != nil || info.Size() != end {
			return index, nil
		}
	}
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
