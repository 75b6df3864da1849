package rules

import (
	"math"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/home"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

func TestHugeRetentionDoesNotWrapAroundToASmallOne(t *testing.T) {
	for megabytes, want := range map[int64]int64{-1: -1, 0: 0, 3: 3 << 20, 1 << 44: -1, math.MaxInt64: -1} {
		if got := scale(megabytes, 1<<20); got != want {
			t.Errorf("%d MB: got %d, want %d", megabytes, got, want)
		}
	}
}

func TestCompile(t *testing.T) {
	limits := policy.Policies{
		Retention: &policy.Retention{Minutes: 1, Megabytes: 1}, MessageTTL: new(time.Hour), RemoteAcks: new(1),
		Deduplication: new(true), MaxProducers: new(2), CompactionThreshold: new(int64(5)),
	}
	keepsAll := func(r *Rules) bool {
		return r.Retention.Time < 0 && r.Retention.Size < 0 && r.TTL == 0 && r.CompactionThreshold == 0
	}
	for name, c := range map[string]struct {
		settings Settings
		holds    func(*Rules) bool
	}{
		"a served topic has its policies": {Settings{Served: true}, func(r *Rules) bool {
			return r.Retention == storage.Retention{Time: time.Minute, Size: 1 << 20} && r.TTL == time.Hour && r.RemoteAcks == 1 && r.MaxProducers == 2
		}},
		"a region that does not serve it deletes nothing": {Settings{}, keepsAll},
		"nothing is deleted while policies are lost":      {Settings{Served: true, PoliciesLost: true}, func(r *Rules) bool { return keepsAll(r) && r.MaxProducers == 2 }},
		"a system topic has only its retention": {Settings{Served: true, System: true}, func(r *Rules) bool {
			return r.Retention.Time == time.Minute && r.Retention.Independent && r.TTL == 0 && r.MaxProducers == 0
		}},
		"a non-persistent topic forwards, and promises nothing": {Settings{Served: true, NonPersistent: true, Peers: []string{"eu"}}, func(r *Rules) bool {
			return r.Peers == nil && len(r.ForwardTo) == 1 && r.RemoteAcks == 0 && !r.Deduplicate && r.TTL == 0 && r.MaxProducers == 2
		}},
		"delivery pauses while the clients leave": {Settings{Served: true, Failover: Failover{Leaving: true}}, func(r *Rules) bool { return r.Subscription.Paused }},
	} {
		c.settings.Policies = limits
		if r := Compile(c.settings); !c.holds(r) {
			t.Errorf("%s: got %+v", name, r)
		}
	}
}

func TestEqualGoesByThePlacementsNameAndTheLeasesIdentity(t *testing.T) {
	compile := func(placement string, lease *home.Lease) *Rules {
		return Compile(Settings{Isolation: policy.Isolation{Policy: placement, Bookies: func(string) bool { return true }}, Failover: Failover{Lease: lease}})
	}
	lease := new(home.Lease)
	if r := compile("a", lease); !r.Equal(compile("a", lease)) || r.Equal(compile("b", lease)) || r.Equal(compile("a", new(home.Lease))) {
		t.Fatal("rules are told apart wrongly")
	}
}
