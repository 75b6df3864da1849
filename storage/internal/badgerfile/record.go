package badgerfile

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"os"
)

// Both of Badger's logs are a header followed by records:
//
//	flags (2) | key length | value length | expiry | key | inverted commit number (8) | value | CRC32C (4)
//
// The two lengths and the expiry are varints.
const (
	loggedKeySize   = KeySize + 8
	checksumSize    = 4
	maxRecordHeader = 2 + 3*binary.MaxVarintLen32
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// LoggedSize is exactly what a value of that size adds to the value log.
func LoggedSize(value int) int64 {
	var length [binary.MaxVarintLen64]byte
	return int64(4 + binary.PutUvarint(length[:], uint64(value)) + loggedKeySize + value + checksumSize)
}

// scanLog visits a log's records from an offset on, for as long as they are intact and visit takes
// them. It returns where it stopped. A log that is missing is empty.
func scanLog(path string, from int64, visit func(key, value []byte, offset, length int64) bool) (end int64, err error) {
	return walkLog(path, from, func(key, value []byte, offset, length int64, sound bool) bool {
		return sound && visit(key, value, offset, length)
	})
}

// EachRecord visits the values of a log's records, sound or not.
func EachRecord(path string, visit func(value []byte, sound bool) error) (err error) {
	// What cannot be read has nothing to salvage.
	_, _ = walkLog(path, LogHeaderSize, func(_, value []byte, _, _ int64, sound bool) bool {
		err = visit(value, sound)
		return err == nil
	})
	return err
}

// walkLog goes from one record to the next by their lengths, and never searches, since a message may hold bytes that
// pass for a record.
func walkLog(path string, from int64, visit func(key, value []byte, offset, length int64, sound bool) bool) (end int64, err error) {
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
		sound := binary.BigEndian.Uint32(record[sumAt:]) == crc32.Checksum(record[:sumAt], castagnoli)
		if !visit(record[keyAt:valueAt], record[valueAt:sumAt], end, int64(len(record)), sound) {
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
	return keyAt, keyAt + int(key), keyAt + int(key+value), key > 0 && key <= loggedKeySize && value <= MaxValueSize
}
