package volume

import (
	"os"
	"strings"
	"testing"
)

// breakSync gives the writer a file that takes writes, and that the kernel refuses to sync. It returns what undoes that.
func breakSync(f *fixture) (mend func()) {
	log := &f.active.valueLog
	file := log.File
	var err error
	log.File, err = os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	f.must(err)
	return func() {
		f.must(log.File.Close())
		log.File = file
	}
}

func TestNothingIsAcknowledgedAfterAFailedSync(t *testing.T) {
	f := newFixture(t, 0)
	f.write(1, 0, 10)
	mend := breakSync(f)
	err := f.send(f.batch(1, 10, 20))
	mend()
	f.wantError(err, ErrFailed)
	if !strings.Contains(err.Error(), "sync") {
		t.Errorf("the cause is missing from %q", err)
	}

	f.wantError(f.send(f.batch(2, 0, 1)), ErrFailed)
	f.wantError(f.barrier(), ErrFailed)
	f.wantError(f.Writable(), ErrFailed)
	f.wantEntries(1, 0, 10)
	f.settle()
	f.wantError(f.send(f.batch(2, 0, 1)), ErrFailed)

	f.reopen()
	f.wantContents(1, false, Range{0, 10})
	f.write(1, 10, 20)
	f.wantEntries(1, 0, 20)
}
