package storage

import (
	"os"
	"testing"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

func TestBookiePutBackFromACopyCallsNoEntryAbsent(t *testing.T) {
	t.Parallel()
	t.Run("its ledgers, copied while it was stopped", func(t *testing.T) {
		b := startBookies(t, Options{}, "", "", "")
		b.stop(2)
		ledgers := copyFolder(t, b.dirs[2])
		b.start(2)
		b.wantNoLossAfterRestoring(map[string]string{b.dirs[2]: ledgers})
	})
	t.Run("its whole folder, copied while it ran", func(t *testing.T) {
		b := startBookies(t, Options{}, "", "", "")
		// An idle bookie writes nothing, but a metadata member does, so that alone is stopped for the copy.
		b.stop(2)
		metadata := copyFolder(t, b.Dir(2))
		b.start(2)
		b.wantNoLossAfterRestoring(map[string]string{b.Dir(2): metadata, b.dirs[2]: copyFolder(t, b.dirs[2])})
	})
}

func copyFolder(t *testing.T, dir string) string {
	backup := t.TempDir()
	must(t, os.CopyFS(backup, os.DirFS(dir)))
	return backup
}

// wantNoLossAfterRestoring takes the copies of some of the last node's folders, by folder.
func (b *bookies) wantNoLossAfterRestoring(backups map[string]string) {
	t := b.t
	// Only the first and the last bookie get these entries.
	b.closeStorage(1)
	l := openLog(t, b.services[0])
	regiontest.Eventually(t, "the log is writable", func() bool { return l.Writable() == nil })
	fill(t, l, 10)
	crash(l)
	b.closeStorage(0)

	b.stop(2)
	for dir, backup := range backups {
		must(t, os.RemoveAll(dir))
		must(t, os.CopyFS(dir, os.DirFS(backup)))
	}
	b.start(2)
	b.openStorage(1)
	if l, err := b.services[1].OpenLog(t.Context(), testLog, LogOptions{}); err == nil {
		_, end := l.Bounds()
		crash(l)
		t.Fatalf("the log was recovered with %d of 10 entries while their only copy was away", end)
	}

	b.openStorage(0)
	var recovered *Log
	regiontest.Eventually(t, "the log is recovered", func() bool {
		var err error
		recovered, err = b.services[2].OpenLog(t.Context(), testLog, LogOptions{})
		return err == nil
	})
	t.Cleanup(func() { crash(recovered) })
	wantFilled(t, recovered, 10)
	b.wantAlone(recovered, 2, 10)
}
