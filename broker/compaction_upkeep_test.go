package broker_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

func TestOneCompactionByCallHoldsNothingBackForEver(t *testing.T) {
	g := startPolicyBroker(t)
	g.idleSubscription("t")
	g.put(unbatched("t"), "a=1", "b=1", "c=1", "=asked for")
	g.compact("t")
	g.put(unbatched("t"), "a=2", "=keyless", "b=")
	g.put(pulsar.ProducerOptions{Topic: "t"}, "=keyless", "d=1")
	g.http(http.MethodPost, topics+"t/subscription/s/skip_all")
	g.unload("t")
	regiontest.Eventually(t, "the log is trimmed", func() bool {
		g.server.CheckPoliciesAt(t.Context(), moment(t))
		return g.inspect("t").StorageSize == 0
	})
	g.expectCompacted("t", "c=1", "=asked for", "a=2", "d=1")

	g.answer(http.StatusNoContent, http.MethodPut, topics+"t/subscription/new", `{"ledgerId": -1, "entryId": -1}`)
	same(t, []int64{g.inspect("t").Subscriptions["new"].MsgBacklog}, []int64{4})
}

func TestANewSubscriptionsBacklogCountsOnlyWhatIsLeft(t *testing.T) {
	g := startPolicyBroker(t)
	g.idleSubscription("t")
	g.put(unbatched("t"), "a=1", "b=1", "b=2", "b=3", "c=1", "c=")
	g.compact("t")
	g.http(http.MethodPost, topics+"t/subscription/s/skip_all")
	g.unload("t")
	regiontest.Eventually(t, "the log is trimmed", func() bool { return g.inspect("t").StorageSize == 0 })
	g.answer(http.StatusNoContent, http.MethodPut, topics+"t/subscription/new", `{"ledgerId": -1, "entryId": -1}`)
	g.put(unbatched("t"), "d=1")
	same(t, []int64{g.inspect("t").Subscriptions["new"].MsgBacklog}, []int64{3})
}

func TestACompactionByCallGoesOnAfterAMove(t *testing.T) {
	r := startRegion(t)
	var pairs []string
	for i := range 100_000 {
		pairs = append(pairs, fmt.Sprint("k=", i))
	}
	r.put(pulsar.ProducerOptions{Topic: "t", MaxPendingMessages: len(pairs)}, pairs...)
	r.http(http.MethodPut, topics+"t/compaction")
	r.unload("t")
	regiontest.Eventually(t, "no compaction is under way", func() bool {
		return !strings.Contains(string(r.http(http.MethodGet, topics+"t/compaction")), "RUNNING")
	})
	reader := r.compactedReader("t")
	if got := string(must(reader.Next(t.Context())).Payload()); got != "99999" {
		t.Errorf("a compacted reader starts with %s", got)
	}
}

func TestAConsumerThatWasAwayDuringACompactionGetsTheTombstones(t *testing.T) {
	r := startRegion(t)
	last := r.put(unbatched("t"), "a=1", "b=1", "c=1")[2]
	options := pulsar.ConsumerOptions{Topic: "t", ReadCompacted: true, AckWithResponse: true}
	consumer := r.consumer(options)
	for _, m := range r.expect(consumer, "1", "1", "1") {
		check(t, consumer.Ack(m))
	}
	consumer.Close()

	r.put(unbatched("t"), "c=2", "a=", "c=3")
	r.compact("t")
	r.put(pulsar.ProducerOptions{Topic: "t"}, "b=", "d=1")
	r.put(unbatched("t"), "e=1", "e=")
	r.compact("t")
	r.unload("t")
	want := []string{"a=", "c=3", "b=", "d=1", "e="}

	consumer = r.consumer(options)
	var got []string
	for _, m := range r.receive(consumer, 2) {
		got = append(got, m.Key()+"="+string(m.Payload()))
		check(t, consumer.Ack(m))
	}
	same(t, got, want[:2])
	for _, m := range r.receive(consumer, 3) {
		got = append(got, m.Key()+"="+string(m.Payload()))
		check(t, consumer.Ack(m))
	}
	same(t, got, want)
	r.awaitBacklog("t", 0)

	// So does a reader that goes on from where it was, and one that starts afresh gets none.
	reader := must(r.client.CreateReader(pulsar.ReaderOptions{Topic: "t", StartMessageID: last, ReadCompacted: true}))
	defer reader.Close()
	got, _ = r.pairs(reader)
	same(t, got, want)
	r.expectCompacted("t", "c=3", "d=1")
}
