package home

import (
	"maps"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/lease"
	"github.com/geminga-mq/geminga/policy"
)

func TestALeaseThatHasRunOutStaysOver(t *testing.T) {
	var none *Lease
	l := &Lease{}
	l.until.Store(int64(clock() + time.Hour))
	if none.Over() || l.Over() || !l.extend(clock()-1) {
		t.Fatal("a lease that holds counts as over")
	}
	if l.extend(clock()+time.Hour) || !l.Over() {
		t.Error("a lease was extended after its end")
	}
}

func TestALeaseThatIsLostIsReplacedAndOneThatIsNotNeededNeverEnds(t *testing.T) {
	table := leaseTable{latest: map[string]*Lease{}, changed: map[string]bool{}}
	update := func(wantBegun, wantEnded int, names ...string) {
		t.Helper()
		until := map[string]lease.Time{}
		for _, name := range names {
			until[name] = clock() + time.Hour
		}
		if begun, ended := table.update(maps.All(until)); begun != wantBegun || ended != wantEnded {
			t.Fatalf("with %v, %d leases began and %d ended", names, begun, ended)
		}
	}
	update(2, 0, "a", "b")
	a, b := table.latest["a"], table.latest["b"]
	update(0, 1, "b")
	update(1, 0, "a", "b")
	if !a.Over() || b.Over() || table.latest["a"].Over() {
		t.Fatal("a lost lease goes on, or one that was held throughout has ended")
	}
	table.dropAllBut(map[string]policy.Term{"a": {}})
	update(0, 0, "a")
	if b.Over() || table.latest["b"] != nil {
		t.Error("a namespace that no longer has the policy is still held to a lease")
	}
}
