package volume

import (
	"os"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/storage/internal/badgerfile"
)

// readsAhead reports whether the kernel takes a mapping of the file to be read in sequence.
func readsAhead(f *fixture, path string) bool {
	maps, err := os.ReadFile("/proc/self/smaps")
	f.must(err)
	_, after, _ := strings.Cut(string(maps), " "+path+"\n")
	_, flags, found := strings.Cut(after, "VmFlags:")
	if !found {
		f.t.Fatalf("%s is not mapped", path)
	}
	flags, _, _ = strings.Cut(flags, "\n")
	return strings.Contains(flags, " sr")
}

func TestOnlyLargeReadsOfADenseLedgerAreReadAhead(t *testing.T) {
	const dense, sparse = 1, 2
	f := newFixture(t, 0)
	f.write(dense, 0, 3000)
	f.write(sparse, 0, 500)
	path := badgerfile.ValueLogPath(f.active.volume.dir, 1)
	f.reopen()
	for _, c := range []struct {
		ledger   int64
		maxBytes int
		want     bool
	}{{dense, 1 << 20, true}, {dense, 1000, false}, {dense, 1 << 20, true}, {sparse, 1 << 20, false}} {
		_, err := f.Read(c.ledger, 0, 500, c.maxBytes)
		f.must(err)
		if got := readsAhead(f, path); got != c.want {
			t.Errorf("after %d bytes of ledger %d, reading ahead is %v", c.maxBytes, c.ledger, got)
		}
	}
}
