package broker_test

import (
	"errors"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

const (
	nonPersistent       = "non-persistent://public/default/"
	nonPersistentTopics = "/admin/v2/non-persistent/public/default"
)

func TestNonPersistentTopics(t *testing.T) {
	r := startRegion(t)
	r.answer(204, "PUT", nonPersistentTopics+"/parts/partitions", "2")
	r.publish(nonPersistent+"t", "for nobody")
	payloads, producer := numbered(300), r.producer(pulsar.ProducerOptions{Topic: nonPersistent + "t", BatchingMaxMessages: 7})
	for name, kind := range map[string]pulsar.SubscriptionType{"e": pulsar.Exclusive, "s": pulsar.Shared, "f": pulsar.Failover, "k": pulsar.KeyShared} {
		consumer := r.consumer(pulsar.ConsumerOptions{Topic: nonPersistent + "t", SubscriptionName: name, Type: kind, ReceiverQueueSize: 400})
		r.sendAll(producer, payloads)
		check(t, consumer.Ack(r.expect(consumer, payloads...)[0]))
		consumer.Close()
	}
	producer.Close()
	both := r.consumer(pulsar.ConsumerOptions{Topic: nonPersistent + "parts"})
	r.publish(nonPersistent+"parts", "a", "b")
	r.receive(both, 2)

	// What was sent is not sent again, acked or not.
	first, second := r.raw(), r.raw()
	first.subscribe(subscription(nonPersistent+"t", pb.Subscribe_SHARED))
	second.subscribe(subscription(nonPersistent+"t", pb.Subscribe_SHARED))
	first.flow(1)
	first.sync()
	r.publish(nonPersistent+"t", "once")
	before := first.delivery().Id
	first.send(pb.Kind_CLOSE_CONSUMER, &pb.ClientRequest{Client: one, Request: one})
	first.expect(pb.Kind_SUCCESS, nil)
	second.flow(5)
	next := r.publish(nonPersistent+"t", "next")[0]
	same(t, []int64{second.delivery().Id.GetEntry()}, []int64{next.EntryID()})
	second.send(pb.Kind_SEEK, &pb.Seek{Consumer: one, Request: one, PublishTime: new(int64(0))})
	second.expectTurnedAway(pb.Code_NOT_ALLOWED)

	// Ids go on growing, and no ledger is written.
	r.answer(204, "PUT", nonPersistentTopics+"/t/unload", "")
	if after := r.publish(nonPersistent+"t", "later")[0]; after.LedgerID() <= before.GetLedger() {
		t.Errorf("%v follows %v", after, before)
	}
	_, ledgers := r.answer(200, "GET", "/geminga/v1/ledgers", "")
	same(t, []string{ledgers}, []string{"[]"})

	// A persistent topic of the same name has nothing to do with it.
	r.publish("t", "kept")
	r.answer(204, "POST", nonPersistentTopics+"/t/maxProducers", "1")
	r.answer(204, "GET", topics+"t/maxProducers", "")
	r.producer(pulsar.ProducerOptions{Topic: nonPersistent + "t"})
	_, err := r.client.CreateProducer(pulsar.ProducerOptions{Topic: nonPersistent + "t"})
	refused(t, err, "max producers")
	const all = `"` + nonPersistent + `parts-partition-0","` + nonPersistent + `parts-partition-1","` + nonPersistent + `t"`
	for path, want := range map[string]string{
		nonPersistentTopics: "[" + all + "]", nonPersistentTopics + "/partitioned": `["` + nonPersistent + `parts"]`,
		topics: `["persistent://public/default/t"]`, topics + "partitioned": "[]",
		"/admin/v2/namespaces/public/default/topics?mode=ALL": "[" + all + `,"persistent://public/default/t"]`,
	} {
		_, got := r.answer(200, "GET", path, "")
		same(t, []string{got}, []string{want})
	}
	_, stats := r.answer(200, "GET", nonPersistentTopics+"/parts/partitioned-stats", "")
	refused(t, errors.New(stats), `"msgInCounter":2`, `"storageSize":0`)
	r.answer(406, "POST", nonPersistentTopics+"/t/terminate", "")
	r.answer(400, "PUT", nonPersistentTopics+"/t/subscription/durable", "")
	r.answer(204, "DELETE", nonPersistentTopics+"/t?force=true", "")
	same(t, r.stored("t"), []string{"kept"})
}
