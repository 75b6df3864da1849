package volume

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	if dir := os.Getenv(childDirVariable); dir != "" {
		writeUntilKilled(dir)
	}
	// Badger leaves these two behind when it fails to open. An instance left open shows by its others.
	goleak.VerifyTestMain(m,
		goleak.IgnoreTopFunction("github.com/dgraph-io/badger/v4.(*DB).monitorCache"),
		goleak.IgnoreTopFunction("github.com/dgraph-io/ristretto/v2/z.(*AllocatorPool).freeupAllocators"))
}

// tester is what testing.T and rapid.T have in common.
type tester interface {
	Helper()
	Fatalf(format string, args ...any)
	Cleanup(func())
}

// fixture is a store on a pretended disk, maintained only when a test says so.
type fixture struct {
	*Store
	t    tester
	opts Options
	// size gives each entry's length.
	size func(ledger, entry int64) int
	// capacity is the size of the disk, and taken is what other programs use of it.
	capacity int64
	taken    atomic.Int64
	// overran is set if the store is ever seen to use more than there is.
	overran atomic.Bool
}

func newFixture(t *testing.T, volumeSize int64) *fixture {
	f := closedFixture(t, t.TempDir(), volumeSize)
	f.open()
	return f
}

func closedFixture(t tester, dir string, volumeSize int64) *fixture {
	return &fixture{
		t:        t,
		opts:     Options{Dir: dir, VolumeSize: volumeSize},
		size:     func(_, _ int64) int { return 1000 },
		capacity: 128 << 20,
	}
}

func (f *fixture) probe(dir string) (free, total int64, err error) {
	used, _ := diskUse(dir)
	free = f.capacity - f.taken.Load() - used
	if free < 0 {
		f.overran.Store(true)
	}
	return max(free, 0), f.capacity, nil
}

// leave has other programs take all but so many bytes of the disk.
func (f *fixture) leave(free int64) {
	used, _ := diskUse(f.opts.Dir)
	f.taken.Store(f.capacity - used - free)
}

func (f *fixture) open() {
	f.t.Helper()
	s, err := open(f.opts, f.probe, time.Hour)
	f.must(err)
	f.Store = s
	f.t.Cleanup(func() { _ = s.Close() })
}

func (f *fixture) close() {
	f.t.Helper()
	f.must(f.Close())
}

func (f *fixture) reopen() {
	f.t.Helper()
	f.close()
	f.open()
}

// crash leaves the folder as a killed process would, and the fixture closed.
func (f *fixture) crash() {
	f.t.Helper()
	f.sealers.Wait()
	image := f.opts.Dir + ".image"
	f.must(filepath.WalkDir(f.opts.Dir, func(path string, entry fs.DirEntry, err error) error {
		target := image + path[len(f.opts.Dir):]
		if err != nil || entry.IsDir() {
			return errors.Join(err, os.Mkdir(target, 0o700))
		}
		return copyWritten(path, target)
	}))
	f.close()
	f.must(os.RemoveAll(f.opts.Dir))
	f.must(os.Rename(image, f.opts.Dir))
}

// copyWritten copies a file up to its first stretch of zeros, and leaves the rest a hole.
func copyWritten(from, to string) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.Create(to)
	if err != nil {
		return err
	}
	defer target.Close()
	chunk := make([]byte, 64<<10)
	for {
		n, _ := source.Read(chunk)
		if bytes.Count(chunk[:n], []byte{0}) == n {
			break
		}
		if _, err := target.Write(chunk[:n]); err != nil {
			return err
		}
	}
	info, err := source.Stat()
	if err != nil {
		return err
	}
	return target.Truncate(info.Size())
}

// settle runs maintenance as the store would over the next minute.
func (f *fixture) settle() {
	f.t.Helper()
	f.sealers.Wait()
	for round := range 4 {
		f.must(f.maintain(time.Now().Add(time.Duration(round+1) * idleAfter)))
	}
}

func (f *fixture) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatalf("%v", err)
	}
}

func (f *fixture) wantError(err, want error) {
	f.t.Helper()
	if !errors.Is(err, want) {
		f.t.Fatalf("got error %v, want %v", err, want)
	}
}

// content is the one value that an entry ever has.
func (f *fixture) content(ledger, entry int64) []byte {
	var seed [32]byte
	binary.BigEndian.PutUint64(seed[:], uint64(ledger))
	binary.BigEndian.PutUint64(seed[8:], uint64(entry))
	data := make([]byte, f.size(ledger, entry))
	_, _ = rand.NewChaCha8(seed).Read(data)
	return data
}

func (f *fixture) batch(ledger, first, end int64) Batch {
	b := Batch{Ledger: ledger, First: first, Confirmed: Point{first, 10 * first}}
	for entry := first; entry < end; entry++ {
		b.Entries = append(b.Entries, f.content(ledger, entry))
	}
	return b
}

func (f *fixture) send(b Batch) error {
	done := make(chan error, 1)
	f.Append(b, func(err error) { done <- err })
	return <-done
}

func (f *fixture) barrier() error {
	done := make(chan error, 1)
	f.Barrier(func(err error) { done <- err })
	return <-done
}

func (f *fixture) write(ledger, first, end int64) {
	f.t.Helper()
	f.must(f.send(f.batch(ledger, first, end)))
}

func (f *fixture) wantEntries(ledger, first, end int64) {
	f.t.Helper()
	for first < end {
		entries, err := f.Read(ledger, first, end, math.MaxInt)
		f.must(err)
		if len(entries) == 0 || int64(len(entries)) > end-first {
			f.t.Fatalf("read %d entries from %d up to %d", len(entries), first, end)
		}
		for _, data := range entries {
			if !bytes.Equal(data, f.content(ledger, first)) {
				f.t.Fatalf("ledger %d, entry %d has the wrong content", ledger, first)
			}
			first++
		}
	}
}

func (f *fixture) wantUnreadable(ledger, entry int64, want error) {
	f.t.Helper()
	_, err := f.Read(ledger, entry, entry+1, 0)
	f.wantError(err, want)
}

func (f *fixture) wantContents(ledger int64, doubtful bool, want ...Range) {
	f.t.Helper()
	if h := f.Contents(ledger); !slices.Equal(h.Ranges, want) || h.Doubtful != doubtful {
		f.t.Fatalf("ledger %d: holding %v, doubtful %t; want %v, %t", ledger, h.Ranges, h.Doubtful, want, doubtful)
	}
}

func (f *fixture) paths(pattern string) []string {
	f.t.Helper()
	paths, err := filepath.Glob(filepath.Join(f.opts.Dir, pattern))
	f.must(err)
	return paths
}

// edit changes the files that match, of which there must be some.
func (f *fixture) edit(pattern string, change func(path string) error) {
	f.t.Helper()
	paths := f.paths(pattern)
	if len(paths) == 0 {
		f.t.Fatalf("no file matches %s", pattern)
	}
	for _, path := range paths {
		f.must(change(path))
	}
}

// flipAt inverts a byte. A negative offset counts from the end.
func flipAt(offset int64) func(string) error {
	return func(path string) error {
		file, err := os.OpenFile(path, os.O_RDWR, 0)
		if err != nil {
			return err
		}
		defer file.Close()
		at, b := resolve(path, offset), []byte{0}
		if _, err := file.ReadAt(b, at); err != nil {
			return err
		}
		_, err = file.WriteAt([]byte{^b[0]}, at)
		return err
	}
}

func cutAt(offset int64) func(string) error {
	return func(path string) error { return os.Truncate(path, resolve(path, offset)) }
}

func resolve(path string, offset int64) int64 {
	if info, err := os.Stat(path); err == nil && offset < 0 {
		return info.Size() + offset
	}
	return offset
}

// diskUse measures a folder as du does, and by adding up sizes.
func diskUse(dir string) (allocated, apparent int64) {
	_ = filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil && !info.IsDir() {
			allocated += info.Sys().(*syscall.Stat_t).Blocks * 512
			apparent += info.Size()
		}
		return nil
	})
	return allocated, apparent
}
