package admin_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/internal/names"
)

const (
	shopTopics = "/admin/v2/persistent/acme/shop"
	conflicts  = "GET /geminga/v1/conflicts"
)

func TestADeleteReachesARegionThatWasCutOff(t *testing.T) {
	p := startPair(t)
	a, b := p.a, p.b
	p.replicate()
	a.do("PUT "+shopTopics+"/split/partitions", "3")
	a.say(ordersTopic, "old")
	a.say("acme/shop/split-partition-0", "old")
	a.awaitCopied("orders")
	a.awaitCopied("split-partition-0")
	b.say(ordersTopic, "old too")
	b.awaitCopied("orders")
	b.do("PUT "+shopTopics+"/split/subscription/audit", "")
	b.do("POST "+orders+"/maxProducers", "5")
	b.do("POST "+shopTopics+"/split/permissions/clerk", `["produce"]`)
	a.do("POST "+orders+"/permissions/clerk", `["produce"]`)
	a.do("POST "+shopTopics+"/split/maxConsumers?isGlobal=true", "5")
	p.heal()

	p.cut()
	a.expect("DELETE "+orders, "", http.StatusAccepted, `["b"]`)
	a.expect("DELETE "+shopTopics+"/split/partitions", "", http.StatusAccepted, `["b"]`)
	b.do("POST "+orders+"/maxConsumers?isGlobal=true", "6") // later by the clock, but of the deleted generation
	p.heal()
	for _, r := range []*region{a, b} {
		r.await("GET "+shopTopics, http.StatusOK, "[]")
		r.expect("GET "+shopTopics+"/partitioned", "", http.StatusOK, "[]")
	}

	b.awaitCopied("__change_events")
	b.do("PUT "+shopTopics+"/split/partitions", "1")
	b.say(ordersTopic, "new")
	b.awaitCopied("orders")
	p.heal()
	for _, r := range []*region{a, b} {
		r.holds(ordersTopic, "new")
		r.holds("acme/shop/split-partition-0")
		r.expect("GET "+shopTopics+"/split/subscriptions", "", http.StatusOK, "[]")
		r.expect("GET "+orders+"/permissions", "", http.StatusOK, "{}")
		r.expect("GET "+shopTopics+"/split/permissions", "", http.StatusOK, "{}")
		for _, policy := range []string{"/orders/maxProducers", "/orders/maxConsumers?isGlobal=true", "/split/maxConsumers?isGlobal=true"} {
			r.expect("GET "+shopTopics+policy, "", http.StatusNoContent, "")
		}
	}

	p.cut()
	a.expect("DELETE "+shop+"?force=true", "", http.StatusAccepted, `["b"]`)
	p.heal()
	b.await("GET /geminga/v1/ledgers", http.StatusOK, "[]")
	b.await("PUT "+shop, http.StatusNoContent, "")
	b.expect("GET "+shop+"/topics?includeSystemTopic=true", "", http.StatusOK, "[]")
	b.expect(conflicts, "", http.StatusOK, "[]")
}

func TestARegionKeepsWhatADeleteHadNotSeen(t *testing.T) {
	p := startPair(t)
	a, b := p.a, p.b
	p.replicate()
	const private, addressed = "acme/shop/private", "acme/shop/addressed"
	for _, topic := range []string{ordersTopic, private, addressed} {
		a.say(topic, "seen")
		a.awaitCopied(strings.TrimPrefix(topic, "acme/shop/"))
	}
	// No mark tells of these two: a never hears of the one, and has only the number of the other.
	must(t, b.offer(private, pulsar.ProducerMessage{Payload: []byte("unseen"), DisableReplication: true}))
	must(t, b.offer(addressed, pulsar.ProducerMessage{Payload: []byte("unseen"), ReplicationClusters: []string{"b", "c"}}))
	b.awaitCopied("addressed")
	p.cut()
	b.say(ordersTopic, "unseen")
	for _, topic := range []string{ordersTopic, private, addressed} {
		a.do("DELETE /admin/v2/persistent/"+topic, "")
	}
	p.heal()

	for _, topic := range []string{ordersTopic, private, addressed} {
		a.await(conflicts, http.StatusOK, "topic persistent://"+topic+" was deleted in a region that had not seen")
		b.holds(topic, "seen", "unseen")
	}
	a.expect("GET "+shopTopics, "", http.StatusOK, "[]")
	if err := b.offer(ordersTopic, pulsar.ProducerMessage{}); err == nil || !strings.Contains(err.Error(), "for reading only") {
		t.Errorf("a producer of the kept topic got %v", err)
	}

	// The topic's next generation waits until b lets the last one go, which deletes nothing else.
	a.say(ordersTopic, "new")
	a.await("GET "+orders+"/stats", http.StatusOK, "b keeps it for reading only")
	b.do("PUT "+orders+"/unload", "")
	b.holds(ordersTopic, "seen", "unseen")
	b.do("DELETE "+orders, "")
	a.awaitCopied("orders")
	a.holds(ordersTopic, "new")
	b.holds(ordersTopic, "new")

	// So with a namespace. Its next generation can read what was kept.
	a.do("DELETE "+shop+"?force=true", "")
	b.await("GET "+shop, http.StatusNotFound, "")
	b.expect("PUT "+shop, "", http.StatusConflict, "still holds topics")
	a.do("PUT "+shop, `{"allowed_clusters":["a","b"]}`)
	b.await("GET "+shopTopics, http.StatusOK, `["persistent://acme/shop/addressed","persistent://acme/shop/private"]`)
	b.holds(private, "seen", "unseen")
}

func TestDeletingATopicLeavesItsNamesakeAlone(t *testing.T) {
	p := startPair(t)
	a, b := p.a, p.b
	const split, splitTopic = shopTopics + "/split", "acme/shop/split-partition-1"
	a.do("PUT "+split+"/partitions", "2")
	a.do("PUT "+shopTopics+"/unused/partitions", "2")
	p.heal()
	for _, r := range []*region{a, b} {
		r.say(ordersTopic, "own")
		r.say(splitTopic, "own")
		r.do("POST "+orders+"/maxProducers", "5")
	}
	a.do("POST "+orders+"/maxConsumers?isGlobal=true", "6")
	a.do("POST "+orders+"/permissions/clerk", `["produce"]`)
	p.cut()
	for _, r := range []*region{a, b} {
		r.do("PUT "+shopTopics+"/apart/partitions", "2")
	}
	for _, path := range []string{orders, split + "/partitions", shopTopics + "/unused/partitions", shopTopics + "/apart/partitions"} {
		a.expect("DELETE "+path, "", http.StatusNoContent, "")
	}
	p.heal()
	a.awaitCopied("__change_events")

	a.expect("GET "+shopTopics, "", http.StatusOK, "[]")
	b.expect("GET "+shopTopics+"/partitioned", "", http.StatusOK, `["persistent://acme/shop/apart","persistent://acme/shop/split"]`)
	b.say(ordersTopic, "more")
	b.holds(ordersTopic, "own", "more")
	b.holds(splitTopic, "own")
	b.expect("GET "+orders+"/maxProducers", "", http.StatusOK, "5")
	b.expect("GET "+orders+"/maxConsumers?isGlobal=true", "", http.StatusOK, "6")
	b.expect("GET "+orders+"/permissions", "", http.StatusOK, "clerk")

	a.do("PUT "+orders, "")
	a.expect("GET "+orders+"/permissions", "", http.StatusOK, "{}")
	a.expect("GET "+orders+"/maxProducers", "", http.StatusNoContent, "")
	a.expect("GET "+orders+"/maxConsumers?isGlobal=true", "", http.StatusNoContent, "")
	a.do("PUT "+shopTopics+"/unused/partitions", "1")
	a.expect("PUT "+split+"/partitions", "1", http.StatusConflict, "regions share that count")
	a.do("PUT "+split+"/partitions", "2")
	a.holds(splitTopic)
	a.expect(conflicts, "", http.StatusOK, "[]")
}

func TestAForcedDeleteLeavesNothingOfTheProducersThatItThrewOut(t *testing.T) {
	p := startPair(t)
	a, b := p.a, p.b
	p.replicate()
	a.say(ordersTopic, "first")
	a.do("DELETE "+orders+"?force=true", "")
	// A producer is back before the delete of the namespace has come to its record.
	a.say(ordersTopic, "again")
	a.awaitCopied("orders")
	must(t, a.catalog.Namespaces.Delete(t.Context(), names.Namespace{Tenant: "acme", Name: "shop"}))
	p.heal()
	b.expect("PUT "+shop, "", http.StatusConflict, "still holds topics")

	a.do("DELETE "+shop+"?force=true", "")
	b.await("GET /geminga/v1/ledgers", http.StatusOK, "[]")
}

func TestADeleteAmongOtherRegionsSparesOneThatIsNoReplica(t *testing.T) {
	p := startPair(t)
	a, b := p.a, p.b
	a.do("PUT /admin/v2/clusters/c", "{}")
	a.do("POST /admin/v2/tenants/acme", `{"allowedClusters":["a","b","c"]}`)
	a.do("POST "+shop+"/allowedClusters", `["a","b","c"]`)
	a.do("POST "+shop+"/replication", `["a","c"]`)
	p.heal()
	a.say(ordersTopic, "doomed")
	attached := b.publish(ordersTopic) // it does not reconnect
	b.do("POST "+orders+"/maxConsumers", "5")

	a.expect("DELETE "+orders+"?force=true", "", http.StatusAccepted, `["c"]`)
	p.heal()
	_, err := attached.Send(t.Context(), &pulsar.ProducerMessage{Payload: []byte("still here")})
	must(t, err)
	b.do("POST "+orders+"/maxProducers", "6")
	b.do("PUT "+orders+"/unload", "")
	b.expect("GET "+orders+"/maxConsumers", "", http.StatusOK, "5")

	// Its topic has moved on to the new generation, so it can become a replica.
	b.do("POST "+shop+"/replication", `["a","b"]`)
	b.awaitCopied("orders")
	a.holds(ordersTopic, "hello", "still here")
}

func TestADeleteSparesARegionThatWasTakenOffTheLists(t *testing.T) {
	p := startPair(t)
	a, b := p.a, p.b
	p.replicate()
	a.say(ordersTopic, "kept")
	a.awaitCopied("orders")
	a.do("PUT /admin/v2/clusters/c", "{}")
	a.do("POST /admin/v2/tenants/acme", `{"allowedClusters":["a","b","c"]}`)
	a.do("POST "+shop+"/allowedClusters", `["a","b","c"]`)
	a.do("POST "+shop+"/replication", `["a","c"]`)
	a.do("POST "+shop+"/allowedClusters", `["a","c"]`)

	a.expect("DELETE "+orders+"?force=true", "", http.StatusAccepted, `["c"]`)
	a.do("POST "+shop+"/allowedClusters", `["a","b","c"]`)
	a.do("POST "+shop+"/maxConsumersPerTopic", "77")
	b.await("GET "+shop+"/maxConsumersPerTopic", http.StatusOK, "77")
	b.do("PUT "+orders+"/unload", "")
	b.holds(ordersTopic, "kept")
}

func TestWhatADeletedTenantLeftIsKeptUntilItIsDeleted(t *testing.T) {
	p := startPair(t)
	a, b := p.a, p.b
	p.replicate()
	must(t, b.offer(ordersTopic, pulsar.ProducerMessage{Payload: []byte("secret"), DisableReplication: true}))
	a.do("DELETE /admin/v2/tenants/acme?force=true", "")
	b.await("GET "+shop, http.StatusNotFound, "")
	a.do("PUT /admin/v2/tenants/acme", `{"allowedClusters":["a","b"]}`)
	a.do("PUT "+shop, `{"allowed_clusters":["a","b"]}`)
	b.await("GET "+orders+"/stats", http.StatusOK, "")
	b.holds(ordersTopic, "secret") // without authentication, everybody is a superuser
	b.do("DELETE "+orders, "")
	b.say(ordersTopic, "new")
	b.holds(ordersTopic, "new")
}

func TestRetentionOfOnlyNullsIsRefused(t *testing.T) {
	a := startPair(t).a
	a.expect("POST "+shop+"/retention", `{"retentionTimeInMinutes": null}`, http.StatusPreconditionFailed, "needs a body")
}
