package badgerfile

import (
	"os"
	"slices"
	"strings"
	"testing"
)

// checkedVersions are the versions against which the list below was last gone through. Badger maps, grows and
// truncates its files through Ristretto.
var checkedVersions = map[string]string{
	"github.com/dgraph-io/badger/v4":    "v4.9.6",
	"github.com/dgraph-io/ristretto/v2": "v2.2.0",
}

const checklist = `Read the changes between the two versions, and check that each of these still holds:

 1. Names (files.go): value logs are 000001.vlog and up, the first write-ahead log is 00001.mem, and tables end
    in .sst. DISCARD and KEYREGISTRY can be deleted, and so can MANIFEST while 00001.mem has the whole index.
 2. Log header (files.go, recovery.go): 20 bytes, a key id of 8 that is zero and then random bytes that are unused.
 3. Records (files.go): their layout and checksum in both logs. LoggedSize must be exact, so a value log must
    hold no transaction markers, and its records' flags must be zero.
 4. Write-ahead log (recovery.go): the flag and layout of a value pointer, and that records are replayed without
    transaction markers.
 5. Table footer (files.go): its layout, and that its checksum is a CRC32C.
 6. Value log (logs.go): a value of MinValueSize goes there. Badger writes nothing beyond its last record, and
    starts the next file at the end of the commit that passes valueLogSize, after truncating this one.
 7. Space (logs.go): a key takes at most IndexBytesPerKey, the memtable holds MaxIndexBytes and one more commit, and
    only one record's header is cleared beyond the end of the write-ahead log.
 8. Mappings (db.go, mapping_linux.go): both logs are written through shared mappings before a commit returns, with no
    buffer in between. A commit of MaxValueSize fits the mapping, and a finished value log stays mapped until Close.
 9. Opening (recovery.go): a writable open scans and truncates only the value log with the highest number, and then
    makes the next. A read-only open truncates nothing.
10. Damage (package volume): a damaged value reads as empty, and an iteration ends quietly at a bad block. KeyCount
    counts every version, and an item's EstimatedSize is the size of its record in the value log.
11. Compatibility: each of the two versions opens what the other wrote, closed or crashed. If not, this is a change
    of format, and nodes cannot be rolled back.

Then run the tests of storage/..., and the drills that cut the power and fill the disk, and update checkedVersions.`

func TestBadgerVersionIsTheOneThatWasChecked(t *testing.T) {
	goMod, err := os.ReadFile("../../../go.mod")
	if err != nil {
		t.Fatal(err)
	}
	for module, checked := range checkedVersions {
		// A replace directive shows as a further mention.
		var mentions []string
		for line := range strings.Lines(string(goMod)) {
			if _, rest, found := strings.Cut(line, module+" "); found {
				version, _, _ := strings.Cut(rest, "//")
				mentions = append(mentions, strings.TrimSpace(version))
			}
		}
		if !slices.Equal(mentions, []string{checked}) {
			t.Fatalf("go.mod has %s at %q, but this package relies on the private formats of %s.\n\n%s", module, mentions, checked, checklist)
		}
	}
}
