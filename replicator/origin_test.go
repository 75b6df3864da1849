package replicator

import (
	"context"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/storage"
)

// restart unloads a region's topic, and leaves its log as a node that has just started finds it.
func (r *region) restart() {
	r.unload(func(log *storage.Log, ctx context.Context) error {
		// No frame from a peer can load it again meanwhile.
		defer r.metadata.Replace("logs/x", `"confirmed":true`, `"confirmed":false`)
		return log.Close(ctx)
	})
}

// cutOff takes the links of a region down, or brings them up again.
func (r *region) cutOff(cut bool) {
	r.service.started = time.Time{}
	r.down.Store(cut)
	r.network.setLoss(func(from, to, _ string) bool { return cut && (from == r.name || to == r.name) })
	for _, peer := range r.peers {
		r.service.linkCameUp(peer)
	}
}

func TestAnOriginGoesOnThroughRestartsAndMoves(t *testing.T) {
	n := newNetwork(t)
	a, b := n.region(t, "a", "b"), n.region(t, "b", "a")
	for i := range 6 {
		a.publish(storage.Entry{}, numbered("a", i, i+1)...)
		a.restart()
	}
	a.publish(storage.Entry{}, "a-6")
	a.cutOff(true)
	for i := 7; i < 10; i++ {
		a.unload((*storage.Log).Close)
		a.publish(storage.Entry{}, numbered("a", i, i+1)...)
	}
	a.cutOff(false)
	a.drain()
	b.wantTexts("a", numbered("a", 0, 10))
	if marks := b.log.Sequences.Marks(); len(marks) != 1 {
		t.Errorf("the marks are %v", marks)
	}
}

func TestOriginsOfRestartsDuringACutCountAndArriveAsOne(t *testing.T) {
	for regionVersion, origins := range map[int]int{version.V1: 1, version.V2: 3} {
		n := newNetwork(t)
		a, b := n.region(t, "a", "b"), n.region(t, "b", "a")
		a.version = regionVersion
		a.cutOff(true)
		for i := range 3 {
			a.publish(storage.Entry{}, numbered("a", 500*i, 500*(i+1))...)
			a.restart()
		}
		regiontest.Eventually(t, "all are unsent", func() bool {
			stats := a.load().Stats()["b"]
			return stats.Measured && stats.Backlog == 1500 && stats.BacklogMessages == 1500 && stats.RelayBacklog == 0
		})
		held := func() bool {
			held, err := a.load().PeerMarks().Confirm(PendingReceipt{Through: a.log.Replication.End().Sequence, Duplicate: true}, 1)
			must(t, err)
			return held
		}
		if held() {
			t.Error("a resend would get its receipt")
		}
		a.cutOff(false)
		regiontest.Eventually(t, "b holds them", held)
		b.wantTexts("a", numbered("a", 0, 1500))
		if marks := b.log.Sequences.Marks(); len(marks) != origins {
			t.Errorf("at version %d the marks are %v", regionVersion, marks)
		}
	}
}
