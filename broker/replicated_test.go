package broker_test

import (
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/policy"
)

func TestReplicatedSubscriptionsInOneRegion(t *testing.T) {
	g := startPolicyBroker(t)
	g.idleSubscription("t")
	must(g.client.Subscribe(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "roaming", ReplicateSubscriptionState: true})).Close()
	// Neither a consumer that does not ask for it nor a new owner turns it off.
	must(g.client.Subscribe(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "roaming"})).Close()
	g.unload("t")
	if all := g.inspect("t").Subscriptions; !all["roaming"].IsReplicated || all["s"].IsReplicated {
		t.Fatalf("the subscriptions are %+v", all)
	}

	g.setPolicies(policy.Policies{
		SubscriptionExpiry: new(time.Hour), InactiveTopics: &policy.InactiveTopics{Delete: true, CaughtUp: true, After: time.Hour},
	}, "t")
	g.checkAfter(1000 * time.Hour)
	same(t, slices.Sorted(maps.Keys(g.inspect("t").Subscriptions)), []string{"roaming"})

	_, err := g.client.Subscribe(pulsar.ConsumerOptions{
		Topic: "t", SubscriptionName: "fleeting", SubscriptionMode: pulsar.NonDurable, ReplicateSubscriptionState: true,
	})
	refused(t, err, "NotAllowedError", "not durable")
	for _, c := range []struct {
		subscription, body string
		status             int
		words              string
	}{
		{"absent", "true", http.StatusNotFound, "no subscription"},
		{"roaming", "null", http.StatusPreconditionFailed, "needs a body"},
		{"roaming", "false", http.StatusNoContent, ""},
	} {
		path := topics + "t/subscription/" + c.subscription + "/replicatedSubscriptionStatus"
		if status, reason := g.request(http.MethodPost, path, c.body); status != c.status || !strings.Contains(reason, c.words) {
			t.Errorf("%s for %s: %d %s", c.body, c.subscription, status, reason)
		}
	}
	g.unload("t")
	if g.inspect("t").Subscriptions["roaming"].IsReplicated {
		t.Error("the subscription is still replicated")
	}
}
