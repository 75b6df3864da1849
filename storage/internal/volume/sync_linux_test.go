package volume

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

// wantOnDisk fails if a loss of power would cost the file anything. Only Linux 6.5 and later tell.
func wantOnDisk(t *testing.T, path string) {
	t.Helper()
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	var pages unix.Cachestat_t
	if err := unix.Cachestat(uint(file.Fd()), &unix.CachestatRange{}, &pages, 0); err == nil && pages.Dirty > 0 {
		t.Fatalf("%d pages of %s are not synced", pages.Dirty, path)
	}
}

func TestAVolumeHasARosterOnDiskOnceItIsListed(t *testing.T) {
	f := newFixture(t, 0)
	f.must(f.prepare(1))
	wantOnDisk(t, f.active.volume.rosterPath())
}

func TestRecoverySyncsALogBeforeTrustingIt(t *testing.T) {
	path := filepath.Join(t.TempDir(), "log")
	if err := os.WriteFile(path, []byte("what a killed process had not synced"), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := badgerfile.TrimLog(path); err != nil {
		t.Fatal(err)
	}
	wantOnDisk(t, path)
}
