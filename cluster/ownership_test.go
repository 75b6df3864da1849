package cluster

import (
	"context"
	"errors"
	"sync"
	"testing"

	"pgregory.net/rapid"
)

// recorder is a Host that checks the order in which it is called.
type recorder struct {
	t  *testing.T
	mu sync.Mutex
	// held is by key, since a split keeps the lower end.
	held map[string]*BundleLease
}

func (r *recorder) Bundles(string) int { return 4 }

func (r *recorder) Activity() map[*BundleLease]Activity { return nil }

func (r *recorder) Eligible(_, _ string) bool { return true }

func (r *recorder) Acquired(l *BundleLease) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.held[l.Guard.Key] != nil {
		r.t.Errorf("%s was acquired again before it was released", l.Bundle)
	}
	r.held[l.Guard.Key] = l
}

func (r *recorder) Release(_ context.Context, l *BundleLease) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.held[l.Guard.Key] != l || !l.Ended() {
		r.t.Errorf("%s was released out of turn", l.Bundle)
	}
	delete(r.held, l.Guard.Key)
}

func (r *recorder) count() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.held)
}

func own(t *testing.T, n *Node) (*Ownership, *recorder) {
	t.Helper()
	host := &recorder{t: t, held: map[string]*BundleLease{}}
	o, err := n.StartOwnership(t.Context(), host)
	must(t, err)
	return o, host
}

func TestEveryTopicIsInExactlyOneBundle(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		topic, holders := rapid.String().Draw(t, "topic"), 0
		for _, bundle := range initialBundles("t/ns", rapid.IntRange(1, maxBundles).Draw(t, "count")) {
			if bundle.Contains(topic) {
				holders++
			}
		}
		if holders != 1 {
			t.Fatalf("%d bundles hold it", holders)
		}
	})
}

func TestLeaseLifeCycle(t *testing.T) {
	dir := t.TempDir()
	n := joinAlone(t, dir)
	o, host := own(t, n)
	locate := func() *BundleLease {
		owner, lease, err := o.Locate(t.Context(), "t/ns", "persistent://t/ns/x")
		must(t, err)
		if owner.Name != "one" || lease == nil || lease.Ended() {
			t.Fatalf("the owner is %s, with lease %v", owner.Name, lease)
		}
		return lease
	}
	first := locate()
	must(t, o.Unload(t.Context(), first.Bundle, ""))
	second := locate()
	if !first.Ended() || second == first {
		t.Error("unloading did not start a new lease")
	}
	o.Close(t.Context())
	if host.count() != 0 {
		t.Errorf("%d leases outlive Close", host.count())
	}
	n.Close()

	n = joinAlone(t, dir)
	defer n.Close()
	o, host = own(t, n)
	defer o.Close(t.Context())
	eventually(t, "the bundles are taken up with no lookup", func() bool { return host.count() == 4 })
	if _, err := n.Store().Commit(t.Context(), put("x", "", second.Guard)); !errors.Is(err, ErrConflict) {
		t.Errorf("a write under the former life's guard: %v", err)
	}
	must(t, o.DeleteBundles(t.Context(), "t/ns"))
	eventually(t, "the bundles are released", func() bool { return host.count() == 0 })
	locate()
}
