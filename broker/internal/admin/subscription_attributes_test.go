package admin_test

import (
	"net/http"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

// attach subscribes to acme/shop/orders as "audit", and leaves again.
func (r *region) attach(o pulsar.ConsumerOptions) {
	r.t.Helper()
	o.Topic, o.SubscriptionName = "acme/shop/orders", "audit"
	consumer, err := r.client().Subscribe(o)
	must(r.t, err)
	consumer.Close()
}

func TestASubscriptionKeepsItsTypeAndProperties(t *testing.T) {
	t.Parallel()
	r := start(t, "a")
	r.do("PUT "+orders+"/partitions", "1")
	r.attach(pulsar.ConsumerOptions{Type: pulsar.Shared, SubscriptionProperties: map[string]string{"team": "billing"}})
	r.do("PUT "+orders+"/unload", "")
	r.expect("GET "+orders+"-partition-0/stats", "", http.StatusOK, `"type":"Shared"`)

	r.attach(pulsar.ConsumerOptions{Type: pulsar.Failover, SubscriptionProperties: map[string]string{"team": "other"}})
	r.do("POST "+orders+"/partitions", "2")
	r.do("PUT "+orders+"/unload", "")
	for _, partition := range []string{"-partition-0", "-partition-1"} {
		r.expect("GET "+orders+partition+"/stats", "", http.StatusOK, `"type":"Failover"`)
		r.expect("GET "+orders+partition+"/stats", "", http.StatusOK, `"subscriptionProperties":{"team":"billing"}`)
	}
	r.do("PUT "+orders+"/subscription/unused", "")
	r.expect("GET "+orders+"/partitioned-stats", "", http.StatusOK, `"type":"None"`)
}

func TestTypeAndPropertiesFollowAReplicatedSubscription(t *testing.T) {
	t.Parallel()
	p := startPair(t)
	a, b := p.a, p.b
	p.replicate()
	a.attach(pulsar.ConsumerOptions{Type: pulsar.Shared, ReplicateSubscriptionState: true, SubscriptionProperties: map[string]string{"team": "billing"}})
	b.await("GET "+orders+"/stats", http.StatusOK, `"subscriptionProperties":{"team":"billing"}`)
	b.do("PUT "+orders+"/unload", "")
	b.expect("GET "+orders+"/stats", "", http.StatusOK, `"type":"Shared"`)
	b.attach(pulsar.ConsumerOptions{Type: pulsar.KeyShared})
	a.await("GET "+orders+"/stats", http.StatusOK, `"type":"Key_Shared"`)

	// A subscription that is made again starts afresh, even in a region that missed its end.
	p.cut()
	a.do("DELETE "+orders+"/subscription/audit", "")
	a.attach(pulsar.ConsumerOptions{Type: pulsar.Failover, ReplicateSubscriptionState: true})
	p.heal()
	for _, r := range []*region{b, a} {
		r.await("GET "+orders+"/stats", http.StatusOK, `"type":"Failover"`)
		r.expect("GET "+orders+"/stats", "", http.StatusOK, `"subscriptionProperties":{}`)
	}
}

// So a subscription that 0.1.0 made, or whose record it rewrote, gets its consumers' properties back.
func TestASubscriptionOfWhichNothingIsKnownTakesItsFirstConsumersProperties(t *testing.T) {
	t.Parallel()
	r := start(t, "a")
	r.do("PUT "+orders+"/subscription/audit", "")
	for _, team := range []string{"billing", "other"} {
		r.attach(pulsar.ConsumerOptions{SubscriptionProperties: map[string]string{"team": team}})
		r.expect("GET "+orders+"/subscription/audit/properties", "", http.StatusOK, `{"team":"billing"}`)
	}
}
