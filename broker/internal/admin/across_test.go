package admin_test

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// delivers subscribes at the latest message, so what it gets is what the subscription has kept.
func (r *region) delivers(topic, subscription, want string) {
	r.t.Helper()
	consumer, err := r.client().Subscribe(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: subscription})
	must(r.t, err)
	defer consumer.Close()
	ctx, cancel := context.WithTimeout(r.t.Context(), time.Minute)
	defer cancel()
	if message, err := consumer.Receive(ctx); err != nil || string(message.Payload()) != want {
		r.t.Fatalf("%s of %s delivers %v, %v; want %q", topic, r.self.Name, message, err, want)
	}
}

func TestAddedPartitionsGetTheSubscriptionsOfEveryRegion(t *testing.T) {
	t.Parallel()
	p := startPair(t)
	a, b := p.a, p.b
	p.replicate()
	const grown, apart = shopTopics + "/grown", shopTopics + "/apart"
	a.do("PUT "+grown+"/partitions", "2")
	p.heal()
	b.do("PUT "+grown+"-partition-0/subscription/audit", "")
	b.expect("GET "+grown+"-partition-1/subscriptions", "", http.StatusOK, "[]")
	a.do("POST "+grown+"/partitions", "3")
	a.say("acme/shop/grown-partition-2", "early")
	a.awaitCopied("grown-partition-2")
	p.heal()
	b.delivers("acme/shop/grown-partition-2", "audit", "early")

	// It happens once: a subscription that is deleted does not come back.
	b.do("DELETE "+grown+"-partition-2/subscription/audit?force=true", "")
	b.do("PUT "+grown+"-partition-2/unload", "")
	b.expect("GET "+grown+"-partition-2/subscriptions", "", http.StatusOK, "[]")

	p.cut()
	a.do("PUT "+apart+"/partitions", "3")
	b.do("PUT "+apart+"/partitions", "1")
	b.do("PUT "+apart+"/subscription/audit", "")
	a.say("acme/shop/apart-partition-2", "during the cut")
	p.heal()
	a.awaitCopied("apart-partition-2")
	b.delivers("acme/shop/apart", "audit", "during the cut")
}

func TestADeletedTopicLeavesNothingInARegionThatNeverHadIt(t *testing.T) {
	t.Parallel()
	p := startPair(t)
	a, b := p.a, p.b
	const ungranted, split = shopTopics + "/ungranted", shopTopics + "/split"
	a.do("PUT "+orders, "")
	a.do("PUT "+ungranted, "")
	a.do("PUT "+split+"/partitions", "2")
	for _, topic := range []string{orders, ungranted, split} {
		a.do("POST "+topic+"/maxProducers?isGlobal=true", "1")
		b.await("GET "+topic+"/maxProducers?isGlobal=true", http.StatusOK, "1")
	}
	a.do("POST "+orders+"/permissions/clerk", `["produce"]`)
	b.await("GET "+orders+"/permissions", http.StatusOK, "clerk")

	p.cut()
	for _, path := range []string{orders, ungranted, split + "/partitions"} {
		a.do("DELETE "+path, "")
	}
	a.do("POST "+orders+"/permissions/heir", `["consume"]`)
	p.heal()
	b.await("GET "+orders+"/permissions", http.StatusOK, `{"heir":["consume"]}`)
	for _, name := range []string{"orders", "ungranted", "split"} {
		b.publish("acme/shop/" + name)
		b.publish("acme/shop/" + name)
		b.expect("GET "+shopTopics+"/"+name+"/maxProducers?isGlobal=true", "", http.StatusNoContent, "")
	}
	b.do("POST "+orders+"/maxProducers?isGlobal=true", "7")
	b.expect("GET "+orders+"/maxProducers?applied=true", "", http.StatusOK, "7")
	b.expect(conflicts, "", http.StatusOK, "[]")
}

func TestADeleteWithoutForceAsksTheOtherRegions(t *testing.T) {
	t.Parallel()
	p := startPair(t)
	a, b := p.a, p.b
	const split, spare = shopTopics + "/split", "/admin/v2/namespaces/acme/spare"
	p.replicate()
	a.do("PUT "+split+"/partitions", "2")
	a.do("PUT "+spare, `{"allowed_clusters":["a","b"]}`)
	p.heal()
	plain, partition := b.publish(ordersTopic), b.publish("acme/shop/split-partition-1")
	b.awaitCopied("orders")
	b.awaitCopied("split-partition-1")
	b.say("acme/spare/own", "only here")

	a.expect("DELETE "+orders, "", http.StatusPreconditionFailed, "in region b, topic persistent://acme/shop/orders has 1 producer and 0 consumers: close them, or use --force")
	a.expect("DELETE "+split+"/partitions", "", http.StatusPreconditionFailed, "in region b, topic persistent://acme/shop/split-partition-1")
	a.expect("DELETE "+spare, "", http.StatusConflict, "in region b, namespace acme/spare still has topics")
	a.holds(ordersTopic, "hello")
	a.holds("acme/shop/split-partition-1", "hello")

	plain.Close()
	partition.Close()
	b.do("DELETE /admin/v2/persistent/acme/spare/own", "")
	for _, path := range []string{orders, split + "/partitions", shop, spare} {
		a.do("DELETE "+path, "")
	}
}

func TestOnlyASuperuserReadsWhatWasKeptOfADeletedTenant(t *testing.T) {
	t.Parallel()
	g := startGuarded(t, 2, 0)
	must(t, g.publish(g.client("user"), guardedOrders))
	// This is what the catalog hears of a delete through another region, and of the tenant's next generation.
	ctx, namespace := t.Context(), names.Namespace{Tenant: "acme", Name: "shop"}
	must(t, g.catalog.Refresh(ctx), g.catalog.Namespaces.Delete(ctx, namespace), g.catalog.Tenants.Delete(ctx, "acme"),
		g.catalog.Tenants.Create(ctx, policy.Tenant{Name: "acme", Regions: []string{"a"}, AdminRoles: []string{"heir"}}),
		g.catalog.Namespaces.Create(ctx, policy.Namespace{Name: namespace, Regions: []string{"a"}}))

	for _, g.via = range g.nodes {
		g.expect("heir", "GET "+guardedTopics+"orders/stats", "", http.StatusMethodNotAllowed)
		g.expect("root", "GET "+guardedTopics+"orders/stats", "", http.StatusOK)
	}
	options := pulsar.ReaderOptions{Topic: guardedOrders, StartMessageID: pulsar.EarliestMessageID()}
	reader, err := g.client("root").CreateReader(options)
	must(t, err)
	defer reader.Close()
	if message, err := reader.Next(ctx); err != nil || string(message.Payload()) != "hello" {
		t.Errorf("a superuser read %v, %v", message, err)
	}
	if _, err := g.client("heir").CreateReader(options); err == nil || !strings.Contains(err.Error(), "only a superuser") {
		t.Errorf("the new tenant's admin got %v", err)
	}
}
