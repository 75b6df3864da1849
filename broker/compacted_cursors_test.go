package broker_test

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

func TestAdminMovesASubscriptionThroughWhatOnlyTheCompactedLedgerHas(t *testing.T) {
	g := startPolicyBroker(t)
	const s = topics + "t/subscription/s"
	options := pulsar.ConsumerOptions{Topic: "t", ReadCompacted: true}
	g.idleSubscription("t")
	ids := g.put(unbatched("t"), "a=0", "a=1", "b=2", "c=0", "c=3")
	g.compact("t")
	g.http(http.MethodPost, s+"/skip_all")
	g.unload("t")
	regiontest.Eventually(t, "the log is trimmed", func() bool {
		return !slices.ContainsFunc(g.ledgersOf("managed-ledger"), func(l storage.LedgerInfo) bool { return l.ID == ids[0].LedgerID() })
	})
	g.put(unbatched("t"), "d=4")
	expect := func(want ...string) {
		t.Helper()
		consumer := g.consumer(options)
		g.expect(consumer, want...)
		consumer.Close()
	}

	g.http(http.MethodPost, s+"/resetcursor/1")
	for position, want := range map[string]string{"1": "1", "3": "3", "4": "4"} {
		same(t, []string{string(g.http(http.MethodGet, s+"/position/"+position))}, []string{want})
	}
	expect("1", "2", "3", "4")
	g.http(http.MethodPost, s+"/skip/2")
	expect("3", "4")
	g.answer(http.StatusNoContent, http.MethodPost, s+"/resetcursor", idJSON(ids[2], `, "excluded": true`))
	expect("3", "4")

	options.SubscriptionName = "made"
	g.answer(http.StatusNoContent, http.MethodPut, topics+"t/subscription/made", `{"ledgerId": -1, "entryId": -1}`)
	expect("1", "2", "3", "4")

	// A consumer of the log alone is owed none of that.
	options.ReadCompacted = false
	expect("4")
	g.http(http.MethodPost, topics+"t/subscription/made/resetcursor/1")
	same(t, []int64{g.inspect("t").Subscriptions["made"].MsgBacklog}, []int64{1})
}

func TestWhatIsTruncatedIsNotCompactedAgain(t *testing.T) {
	g := startPolicyRegions(t, "a", "b")[0]
	// The peer is slow, so the ledger outlasts the call.
	g.setPolicies(policy.Policies{CompactionThreshold: new(int64(1))})
	g.put(unbatched("t"), "first=1")
	g.setTopicPolicy("t", "replicatorDispatchRate", `{"dispatchThrottlingRateInMsg": 1, "dispatchThrottlingRateInByte": -1, "ratePeriodInSecond": 3600}`)
	for range 5 {
		g.put(unbatched("t"), "a=1", "b=1", "c=1")
		g.http(http.MethodPut, topics+"t/compaction")
		g.http(http.MethodDelete, topics+"t/truncate")
	}
	if g.inspect("t").Replication["b"].ReplicationBacklog == 0 {
		t.Fatal("the peer has everything")
	}
	g.put(unbatched("t"), "d=1")
	g.compact("t")
	g.expectCompacted("t", "d=1")
}

func TestAReplicatedSubscriptionFollowsCompactionSkipsAndResets(t *testing.T) {
	regions := startPolicyRegions(t, "a", "b")
	a, b := regions[0], regions[1]
	options := pulsar.ConsumerOptions{Topic: "t", ReadCompacted: true, ReplicateSubscriptionState: true, EnableBatchIndexAcknowledgment: true, AckWithResponse: true}
	backlogs := func(want int64) {
		t.Helper()
		for _, g := range regions {
			g.await("the backlog is as in the other region", "t", func(s stats.Topic) bool { return s.Subscriptions["s"].MsgBacklog == want })
		}
	}
	b.publish("t") // so that it has stats
	a.consumer(options).Close()
	a.put(unbatched("t"), "k=old", "gone=1", "gone=")
	a.put(pulsar.ProducerOptions{Topic: "t"}, "k=older", "k=new")
	backlogs(4)

	// Left to itself, the other region would deliver the old values after the new one.
	a.compact("t")
	consumer := a.consumer(options)
	a.drain(consumer, "new")
	consumer.Close()
	backlogs(0)

	ids := b.put(unbatched("t"), "=1", "=2", "=3", "=4")
	backlogs(4)
	a.http(http.MethodPost, topics+"t/subscription/s/skip/3")
	backlogs(1)
	b.answer(http.StatusNoContent, http.MethodPost, topics+"t/subscription/s/resetcursor", idJSON(ids[1], ""))
	backlogs(3)
	a.expect(a.consumer(options), "2", "3", "4")
}

func TestATopicThatHasOnlyCompactedMessagesIsNotEmpty(t *testing.T) {
	g := startPolicyBroker(t)
	c := g.raw()
	c.subscribe(subscription("t", pb.Subscribe_EXCLUSIVE))
	g.put(unbatched("t"), "a=1")
	g.compact("t")
	g.http(http.MethodPost, topics+"t/subscription/s/skip_all")
	g.unload("t")
	regiontest.Eventually(t, "the log is trimmed", func() bool { return g.inspect("t").StorageSize == 0 })
	_, err := g.client.Subscribe(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "s", Schema: pulsar.NewInt64Schema(nil)})
	refused(t, err, "in use without a schema")
	if id := string(g.http(http.MethodGet, topics+"t/lastMessageId")); !strings.Contains(id, `"entryId":0`) {
		t.Errorf("the last message is %s", id)
	}
	g.limitTenant(policy.StorageQuota, 1)
	regiontest.Eventually(t, "the compacted ledger fills the quota", func() bool {
		return strings.Contains(g.rawProducerRefusal("t"), "storageQuota")
	})
}
