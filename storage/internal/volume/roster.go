package volume

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
)

// A roster is a small file beside a volume. It names the ledgers written to the volume and counts
// the bytes that were synced, because the end of a damaged log looks just like that of a torn one.
//
//	frame of: bytes in the value logs (8) | ledgers named by then (8)
//	then for each ledger: id (8) | CRC32C of the id (4)
//
// A ledger is synced here before its first entry is written. The counts are rewritten after each
// commit, and synced at checkpoints: they are exact after a crash of the process, and a lower bound
// after a loss of power.
type roster struct {
	file    *os.File
	named   map[int64]struct{}
	pending []byte // names not yet written
	header  []byte
}

const (
	rosterHeaderSize = frameOverhead + 16
	rosterNameSize   = 12
)

func createRoster(path string) (*roster, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	r := &roster{file: file, named: map[int64]struct{}{}}
	// A listed volume without a roster would put every ledger in doubt.
	if err := errors.Join(r.count(0), file.Sync()); err != nil {
		_ = file.Close()
		return nil, err
	}
	return r, nil
}

// name adds a ledger, which is durable after flush.
func (r *roster) name(ledger int64) {
	if _, ok := r.named[ledger]; ok {
		return
	}
	r.named[ledger] = struct{}{}
	r.pending = binary.BigEndian.AppendUint64(r.pending, uint64(ledger))
	r.pending = binary.BigEndian.AppendUint32(r.pending, crc32.Checksum(r.pending[len(r.pending)-8:], castagnoli))
}

// written is how many names are in the file. A commit that was refused leaves others pending.
func (r *roster) written() int { return len(r.named) - len(r.pending)/rosterNameSize }

func (r *roster) flush() error {
	if len(r.pending) == 0 {
		return nil
	}
	at := rosterHeaderSize + rosterNameSize*r.written()
	if _, err := r.file.WriteAt(r.pending, int64(at)); err != nil {
		return asFull(err)
	}
	r.pending = r.pending[:0]
	return r.file.Sync()
}

func (r *roster) count(logged int64) error {
	var body [16]byte
	binary.BigEndian.PutUint64(body[:], uint64(logged))
	binary.BigEndian.PutUint64(body[8:], uint64(r.written()))
	r.header = frame(r.header[:0], kindRoster, body[:])
	_, err := r.file.WriteAt(r.header, 0)
	return err
}

// raiseRoster records that more had been synced than a roster counts. One that cannot be read is doubt enough.
func raiseRoster(path string, logged int64) error {
	body, _, err := readFrame(path, kindRoster)
	if errors.Is(err, ErrDamaged) || errors.Is(err, os.ErrNotExist) || err == nil && len(body) != 16 {
		return nil
	} else if err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	binary.BigEndian.PutUint64(body, uint64(logged))
	_, err = file.WriteAt(frame(nil, kindRoster, body), 0)
	return errors.Join(err, file.Sync(), file.Close())
}

func readRoster(path string) (ledgers []int64, logged int64, err error) {
	body, names, err := readFrame(path, kindRoster)
	if err != nil {
		return nil, 0, err
	}
	if len(body) != 16 {
		return nil, 0, fmt.Errorf("%w: %s is malformed", ErrDamaged, path)
	}
	for ; len(names) >= rosterNameSize; names = names[rosterNameSize:] {
		if binary.BigEndian.Uint32(names[8:]) == crc32.Checksum(names[:8], castagnoli) {
			ledgers = append(ledgers, int64(binary.BigEndian.Uint64(names)))
		}
	}
	// A bad name beyond the count was torn before anything was written under it.
	if uint64(len(ledgers)) < binary.BigEndian.Uint64(body[8:]) {
		return nil, 0, fmt.Errorf("%w: %s has lost names", ErrDamaged, path)
	}
	return ledgers, int64(binary.BigEndian.Uint64(body)), nil
}
