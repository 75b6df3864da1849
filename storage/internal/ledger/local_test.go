package ledger

import (
	"errors"
	"testing"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

// committerDisk notes a read from within a completion. A real one that met damage would wait for itself there.
type committerDisk struct {
	bookie.Disk
	completing, readWhileCompleting bool
}

func (d *committerDisk) Barrier(done func(error)) {
	d.completing = true
	done(nil)
	d.completing = false
}

func (d *committerDisk) Read(_, _, _ int64, _ int) ([][]byte, error) {
	d.readWhileCompleting = d.completing
	return nil, volume.ErrAbsent
}

func TestABookieThatIsClosingDoesNotReadOnItsCommitter(t *testing.T) {
	l, disk := &Local{tasks: tasks.NewGroup()}, &committerDisk{}
	l.Bookie = bookie.New(bookie.Env{Disk: disk, RunBlocking: l.runBlocking})
	l.tasks.Stop()
	var answer error
	l.Bookie.Read(bookie.Query{Ledger: 1, End: 1, Fence: true}, func(_ [][]byte, err error) { answer = err })
	if disk.readWhileCompleting || !errors.Is(answer, volume.ErrClosed) {
		t.Errorf("the committer has read: %v, and the answer is %v", disk.readWhileCompleting, answer)
	}
}
