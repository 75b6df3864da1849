package volume

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

// wantUncached fails if a file's contents could be read without the disk, which is where a failed sync leaves them.
// Only Linux 6.5 and later tell.
func wantUncached(t *testing.T, path string) {
	t.Helper()
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	var fs unix.Statfs_t
	var pages unix.Cachestat_t
	if unix.Fstatfs(int(file.Fd()), &fs) != nil || fs.Type == unix.TMPFS_MAGIC || unix.Cachestat(uint(file.Fd()), &unix.CachestatRange{}, &pages, 0) != nil {
		t.Skip("this system does not say what it caches, or has no disk under the cache")
	}
	if pages.Cache > 1 { // cutting a file reads its last page again
		t.Fatalf("%d pages of %s would be read from the cache", pages.Cache, path)
	}
}

func TestRecoveryReadsALogFromTheDisk(t *testing.T) {
	f := newFixture(t, 0)
	f.write(1, 0, 100)
	f.crash()
	f.edit("*/*.vlog", func(path string) error {
		_, err := badgerfile.TrimLog(path)
		wantUncached(t, path)
		return err
	})
}

func TestAVolumeThatFailedIsReadFromTheDisk(t *testing.T) {
	f := newFixture(t, 0)
	f.write(1, 0, 100)
	mend := breakSync(f)
	f.wantError(f.send(f.batch(1, 100, 110)), ErrFailed)
	mend()
	f.close()
	f.edit("*/*.vlog", func(path string) error {
		wantUncached(t, path)
		return nil
	})
}

// Badger writes the index through a mapping, where a block that cannot be had is a SIGBUS.
func TestTheIndexHasItsBlocksBeforeItIsWritten(t *testing.T) {
	f := newFixture(t, 0)
	f.write(1, 0, 10)
	index := &f.active.index
	file := index.File
	var err error
	index.File, err = os.OpenFile("/dev/full", os.O_WRONLY, 0)
	f.must(err)
	end := int64(10)
	for ; err == nil && end < 10_000; end++ {
		err = f.send(f.batch(1, end, end+1))
	}
	f.wantError(err, ErrFull)
	f.must(index.File.Close())
	index.File = file

	f.write(1, end-1, end+1)
	f.crash()
	f.open()
	f.wantContents(1, false, Range{0, end + 1})
}
