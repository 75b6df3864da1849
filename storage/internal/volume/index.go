package volume

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"os"
)

// A commit syncs only the value log, so after a loss of power Badger's write-ahead log, which is
// the volume's index, may lack commits that were acknowledged, or point into one that was torn.
// Each value is logged with its key, so the end of the index is made again from the values.
//
// Both of Badger's logs are runs of records:
//
//	flags (2) | key length | value length | expiry | key | inverted commit number (8) | value | CRC32C (4)
//
// In the write-ahead log a pack's value is a pointer: file (4) | length (4) | offset (4), in the machine's byte order.
const (
	loggedKeySize = keySize + 8
	checksumSize  = 4
	pointerSize   = 12
	pointerFlag   = 1 << 1

	maxRecordHeader = 2 + 3*binary.MaxVarintLen32
	maxRecordValue  = packHeaderSize + lengthSize + maxEntrySize
)

// pointer is a pack's entry in the index.
type pointer struct {
	key                  [loggedKeySize]byte
	file, length, offset uint32
}

func (p *pointer) commit() uint64 { return ^binary.BigEndian.Uint64(p.key[keySize:]) }

// mendIndex rewrites a volume's write-ahead log to list exactly the packs that are known to have
// been synced, and the intact ones that follow them. synced is from the roster, and what is
// returned is more if the values show that more was.
func mendIndex(v *volume, synced int64, makeRoom func(bytes int64) error) (int64, error) {
	index, err := readIndex(firstWALPath(v.dir))
	if err != nil {
		return 0, err
	}
	if index, err = extendIndex(v.dir, certain(index, synced)); err != nil {
		return 0, err
	}
	later, logged, err := packsPastDamage(v.dir, index)
	if err != nil {
		return 0, err
	}
	// The new index hides the gap, so the roster has to tell of it first.
	if logged > synced {
		if err := raiseRoster(v.rosterPath(), logged); err != nil {
			return 0, err
		}
	}
	data := encodeIndex(append(index, later...))
	if err := makeRoom(int64(len(data))); err != nil {
		return 0, err
	}
	return max(synced, logged), writeFile(firstWALPath(v.dir), bytes.NewReader(data))
}

func readIndex(path string) (index []pointer, err error) {
	_, err = scanLog(path, logHeaderSize, func(key, value []byte, _, _ int64) bool {
		if len(key) == loggedKeySize && len(value) == pointerSize { // the others mark a commit's end
			word := binary.NativeEndian.Uint32
			index = append(index, pointer{[loggedKeySize]byte(key), word(value), word(value[4:]), word(value[8:])})
		}
		return true
	})
	return index, err
}

// certain leaves out the last commit, unless the roster covers it. Any other was synced before the
// next began, so its packs stay listed whatever has become of them: they are damaged, not absent.
func certain(index []pointer, synced int64) []pointer {
	for i := range index {
		synced -= int64(index[i].length)
		if synced < 0 && index[i].commit() == index[len(index)-1].commit() {
			return index[:i]
		}
	}
	return index
}

// extendIndex adds the packs that follow the index's last, up to the first that is not intact.
func extendIndex(dir string, index []pointer) ([]pointer, error) {
	file, from := uint32(1), int64(logHeaderSize)
	if len(index) > 0 {
		last := index[len(index)-1]
		file, from = last.file, int64(last.offset)+int64(last.length)
	}
	for ; ; file, from = file+1, logHeaderSize {
		path := valueLogPath(dir, int(file))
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
	data := make([]byte, logHeaderSize)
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

// scanLog visits a log's records from an offset on, for as long as they are intact and visit takes
// them. It returns where it stopped. A log that is missing is empty.
func scanLog(path string, from int64, visit func(key, value []byte, offset, length int64) bool) (end int64, err error) {
	file, err := os.Open(path)
	if errors.Is(err, os.ErrNotExist) {
		return from, nil
	} else if err != nil {
		return from, err
	}
	defer func() { _ = file.Close() }()
	if _, err := file.Seek(from, io.SeekStart); err != nil {
		return from, err
	}
	reader := bufio.NewReaderSize(file, 256<<10)
	var buffer bytes.Buffer // grows with what is there, not with what a header claims
	for end = from; ; end += int64(buffer.Len()) {
		header, err := reader.Peek(maxRecordHeader)
		if err != nil && !errors.Is(err, io.EOF) {
			return end, err
		}
		keyAt, valueAt, sumAt, ok := parseRecordHeader(header)
		if !ok {
			return end, nil
		}
		buffer.Reset()
		if _, err := io.CopyN(&buffer, reader, int64(sumAt+checksumSize)); errors.Is(err, io.EOF) {
			return end, nil
		} else if err != nil {
			return end, err
		}
		record := buffer.Bytes()
		if binary.BigEndian.Uint32(record[sumAt:]) != crc32.Checksum(record[:sumAt], castagnoli) ||
			!visit(record[keyAt:valueAt], record[valueAt:sumAt], end, int64(len(record))) {
			return end, nil
		}
	}
}

func parseRecordHeader(header []byte) (keyAt, valueAt, sumAt int, ok bool) {
	var fields [3]uint64
	keyAt = 2
	for i := range fields {
		var width int
		fields[i], width = binary.Uvarint(header[min(keyAt, len(header)):])
		if width <= 0 {
			return 0, 0, 0, false
		}
		keyAt += width
	}
	key, value := fields[0], fields[1]
	return keyAt, keyAt + int(key), keyAt + int(key+value), key > 0 && key <= loggedKeySize && value <= maxRecordValue
}
