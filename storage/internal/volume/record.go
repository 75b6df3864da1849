package volume

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"

	"github.com/geminga-mq/geminga/internal/stored"
)

// The store's own files (inventory, seal records, rosters) share one frame:
//
//	version (1) | kind (1) | body length (4) | body | CRC32C of all before it (4)
//
// No later version may change the frame: the checksum is what tells a newer version from a flipped bit.
const (
	formatVersion = 1
	frameOverhead = 10

	kindInventory = 'I'
	kindSeal      = 'S'
	kindRoster    = 'R'

	tempSuffix = ".tmp"
)

var errNewerFormat = errors.New("written by a newer Geminga")

func frame(dst []byte, kind byte, body []byte) []byte {
	start := len(dst)
	dst = binary.BigEndian.AppendUint32(append(dst, formatVersion, kind), uint32(len(body)))
	dst = append(dst, body...)
	return binary.BigEndian.AppendUint32(dst, crc32.Checksum(dst[start:], castagnoli))
}

// readFrame returns the body of the frame that starts a file, and whatever follows the frame.
func readFrame(path string, kind byte) (body, rest []byte, err error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, nil, err
	}
	return parseFrame(path, kind, data)
}

func parseFrame(path string, kind byte, data []byte) (body, rest []byte, err error) {
	if len(data) < frameOverhead || int64(binary.BigEndian.Uint32(data[2:])) > int64(len(data)-frameOverhead) {
		return nil, nil, fmt.Errorf("%w: %s is cut short", ErrDamaged, path)
	}
	end := 6 + int(binary.BigEndian.Uint32(data[2:]))
	if binary.BigEndian.Uint32(data[end:]) != crc32.Checksum(data[:end], castagnoli) {
		return nil, nil, fmt.Errorf("%w: %s fails its checksum", ErrDamaged, path)
	}
	if data[0] > formatVersion {
		return nil, nil, fmt.Errorf("%s was %w: it has volume format version %d, and this binary reads up to %d",
			path, errNewerFormat, data[0], formatVersion)
	}
	if data[1] != kind {
		return nil, nil, fmt.Errorf("%w: %s holds another kind of record", ErrDamaged, path)
	}
	return data[6:end], data[end+4:], nil
}

// writeRecord replaces a file atomically and durably.
func writeRecord(path string, data []byte) error {
	if err := writeFile(path, bytes.NewReader(data)); err != nil {
		return err
	}
	return stored.Sync(filepath.Dir(path))
}

func writeFile(path string, data io.Reader) error {
	f, err := os.OpenFile(path+tempSuffix, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, data)
	if err = errors.Join(err, f.Sync(), f.Close()); err != nil {
		return errors.Join(err, os.Remove(f.Name()))
	}
	return os.Rename(f.Name(), path)
}

func appendRanges(dst []byte, rs ranges) []byte {
	dst = stored.AppendInt(dst, int64(len(rs)))
	for _, r := range rs {
		dst = stored.AppendInts(dst, r.First, r.End-r.First)
	}
	return dst
}

// decoder reads a body, which is of unsigned varints. After a mistake it returns zeros, and finish reports it.
type decoder struct {
	stored.Fields
	badRange bool
}

func (d *decoder) ranges() ranges {
	var rs ranges
	for range d.Count() {
		first := d.Int()
		r := Range{first, first + d.Int()}
		if r.First < 0 || r.End < r.First {
			d.badRange = true
			return nil
		}
		rs = rs.add(r)
	}
	return rs
}

func (d *decoder) finish(path string) error {
	if d.badRange || d.Err() != nil || len(d.Rest()) > 0 {
		return fmt.Errorf("%w: %s is malformed", ErrDamaged, path)
	}
	return nil
}
