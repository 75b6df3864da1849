package replicator

import (
	"testing"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/storage"
)

func TestABarrierLeavesOutOnlyWhatOtherRegionsAddLater(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a, b, c := n.region(t, "a", "b", "c"), n.region(t, "b", "a", "c"), n.region(t, "c", "a", "b")
	a.subscribe(0)
	c.publish(storage.Entry{}, "0", "1")
	settle(a, b, c)

	for _, change := range []struct {
		name  string
		apply func()
		own   bool
	}{
		{"another region's entry", func() { c.publish(storage.Entry{}, "2") }, false},
		{"another region's ack", func() { c.cursor().Ack(0) }, false},
		{"its own entry", func() { a.publish(storage.Entry{}, "3") }, true},
		{"its own ack", func() { a.cursor().Ack(1) }, true},
	} {
		earlier := a.load().NewBarrier()
		regiontest.Eventually(t, "b has reached the barrier", func() bool { return earlier.ReachedBy("b") })
		n.setLoss(func(from, to, _ string) bool { return from == "b" || to == "b" })
		change.apply()
		regiontest.Eventually(t, "b lacks "+change.name, func() bool { return !a.load().CaughtUp("b") || !a.load().AcksCaughtUp("b") })
		if reached := earlier.ReachedBy("b"); reached == change.own {
			t.Errorf("without %s from after a barrier, b has reached it: %v", change.name, reached)
		}
		later := a.load().NewBarrier()
		if later.ReachedBy("b") {
			t.Errorf("b has reached a barrier without %s from before it", change.name)
		}
		n.setLoss(nil)
		regiontest.Eventually(t, "b has "+change.name, func() bool { return later.ReachedBy("b") })
		settle(a, b, c)
	}
}
