package broker_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
)

// tinyBudget has 512 KiB for topics, 256 KiB for log state, 64 KiB for acks and 128 KiB for WebSockets.
const tinyBudget = 2 << 20

// withBudget starts the broker again, on the same data.
func (g policyBroker) withBudget(budget int64) policyBroker {
	g.client.Close()
	g.server.Close(context.Background())
	o := g.options
	o.MemoryBudget, o.PublishBuffer, o.Metrics = budget, 8<<20, nil
	o.Pulsar, o.HTTP = must(net.Listen("tcp", o.Pulsar.Addr().String())), must(net.Listen("tcp", o.HTTP.Addr().String()))
	return servePolicyBroker(g.t, o)
}

func startWithBudget(t *testing.T, budget int64) policyBroker {
	return policyBroker{startRegion(t, func(o *broker.Options) {
		o.MemoryBudget, o.PublishBuffer = budget, 8<<20
		o.SetPolicyInterval(checkInterval)
	})}
}

// awaitProblem waits until the status does, or does not, have some words.
func (g policyBroker) awaitProblem(words string, present bool) {
	g.t.Helper()
	regiontest.Eventually(g.t, fmt.Sprintf("it is %t that the status says %q", present, words), func() bool {
		return strings.Contains(string(g.http(http.MethodGet, "/geminga/v1/status")), words) == present
	})
}

// otherTenant returns a topic of one.
func (g policyBroker) otherTenant() string {
	namespace := names.Namespace{Tenant: "other", Name: "default"}
	check(g.t, g.options.Catalog.Tenants.Create(g.t.Context(), policy.Tenant{Name: namespace.Tenant, Regions: []string{"test"}}))
	check(g.t, g.options.Catalog.Namespaces.Create(g.t.Context(), policy.Namespace{Name: namespace}))
	return "other/default/t"
}

// untilRefused makes things through the admin API, and returns how many it could.
func (g policyBroker) untilRefused(prefix string) int {
	g.t.Helper()
	for i := range 500 {
		if status, reason := g.request(http.MethodPut, fmt.Sprint(topics, prefix, i), ""); status != http.StatusNoContent {
			if status != http.StatusPreconditionFailed || !strings.Contains(reason, "memoryBudget") {
				g.t.Fatalf("the refusal is %d %s", status, reason)
			}
			return i
		}
	}
	g.t.Fatal("nothing was refused")
	return 0
}

func TestTopicsSubscriptionsAndClientsAreChargedToTheirTenant(t *testing.T) {
	g := startWithBudget(t, tinyBudget)
	other := g.otherTenant()
	g.idleSubscription("kept")
	made := g.untilRefused("t")
	g.untilRefused("kept/subscription/s")
	refused(t, g.producerRefusal("new"), "memoryBudget", "tenant public")
	refused(t, g.consumerRefusal("kept", "new"), "memoryBudget")
	g.awaitProblem("refuses new topics and subscriptions", true)

	c := g.raw()
	for id := uint64(0); ; id++ {
		c.send(pb.Kind_PRODUCER, &pb.OpenProducer{Topic: new("persistent://public/default/t0"), Producer: &id, Request: &id, Properties: []*pb.Property{
			{Key: new("k"), Value: new(strings.Repeat("v", 2000))},
		}})
		if frame := must(c.frames.Next()); frame.Kind == pb.Kind_ERROR && id > 0 {
			break
		} else if frame.Kind != pb.Kind_PRODUCER_SUCCESS || id == 100 {
			t.Fatalf("producer %d got %v", id, frame.Kind)
		}
	}

	// What exists is still served, and so is another tenant.
	for _, name := range []string{"kept", other} {
		consumer := g.consumer(pulsar.ConsumerOptions{Topic: name})
		g.publish(name, "m")
		g.expect(consumer, "m")
	}

	for i := range made {
		g.http(http.MethodDelete, fmt.Sprint(topics, "t", i, "?force=true"))
	}
	g.awaitProblem("memoryBudget", false)
	g.publish("new", "m")
}

// untilMetadataIsRefused repeats a call with a rising number in its path, and returns how often it succeeded.
func (g policyBroker) untilMetadataIsRefused(call func(i int) (status int, reason string)) int {
	g.t.Helper()
	for i := range 500 {
		if status, reason := call(i); status >= http.StatusMultipleChoices {
			if status != http.StatusPreconditionFailed || !strings.Contains(reason, "memory for metadata") {
				g.t.Fatalf("the refusal is %d %s", status, reason)
			}
			g.awaitProblem("refuses new namespaces", true)
			return i
		}
	}
	g.t.Fatal("nothing was refused")
	return 0
}

func TestNamespacesAreChargedToTheirTenantUntilTheyAreDeleted(t *testing.T) {
	g := startWithBudget(t, tinyBudget)
	namespace := func(i int) string { return fmt.Sprint("/admin/v2/namespaces/public/n", i) }
	for i := range g.untilMetadataIsRefused(func(i int) (int, string) { return g.request(http.MethodPut, namespace(i), "") }) {
		g.http(http.MethodDelete, namespace(i))
	}
	g.awaitProblem("memoryBudget", false)
	g.publish("t", "m")
}

// Nothing is deleted first, since the records of deletes go at a moment of their own, and would make room.
func TestSchemasAreChargedToTheirTenant(t *testing.T) {
	g := startWithBudget(t, tinyBudget)
	other := g.otherTenant()
	g.publish("t", "m")
	g.untilMetadataIsRefused(func(i int) (int, string) {
		return g.request(http.MethodPost, fmt.Sprintf("/admin/v2/schemas/public/default/s%d/schema", i), `{"type": "STRING"}`)
	})
	_, err := g.client.CreateProducer(pulsar.ProducerOptions{Topic: "t", Schema: pulsar.NewStringSchema(nil)})
	refused(t, err, "memoryBudget")
	refused(t, g.producerRefusal("new"), "memoryBudget")
	g.publish("t", "m")
	g.publish(other, "m")
}

func TestTopicPoliciesAreChargedToTheirTenantUntilTheirTopicsAreDeleted(t *testing.T) {
	g := startWithBudget(t, 2*tinyBudget)
	const count = 20
	for i := range count {
		g.http(http.MethodPut, fmt.Sprint(topics, "t", i))
	}
	g.untilMetadataIsRefused(func(i int) (int, string) {
		return g.request(http.MethodPut, fmt.Sprint(topics, "t", i%count, "/properties"), fmt.Sprintf(`{"p%d": %q}`, i, strings.Repeat("v", 4000)))
	})
	for i := range count {
		g.http(http.MethodDelete, fmt.Sprint(topics, "t", i))
	}
	g.awaitProblem("memoryBudget", false)
}

func TestAPartitionIsNotMadeUnlessTheSubscriptionsThatItInheritsFit(t *testing.T) {
	g := startWithBudget(t, tinyBudget)
	g.partitioned("t", 1)
	made := g.untilRefused("t-partition-0/subscription/s")
	check(t, g.options.Catalog.Partitions.Grow(t.Context(), must(names.ParseTopic("t")), 2))
	refused(t, g.producerRefusal("t-partition-1"), "memoryBudget")

	for i := 1; i < made; i++ {
		g.http(http.MethodDelete, fmt.Sprint(topics, "t-partition-0/subscription/s", i))
	}
	g.awaitProblem("memoryBudget", false)
	g.publish("t-partition-1", "m")
	if inherited := g.inspect("t-partition-1").Subscriptions; len(inherited) != 1 {
		t.Fatalf("the partition has %v, want the one subscription that is left", inherited)
	}
}

// A reader's subscription is made anew when its topic moves, and the Go client gives up for good on NotAllowedError.
func TestAReaderOutlivesAMoveWhileItsTenantMayMakeNoSubscription(t *testing.T) {
	g := startWithBudget(t, tinyBudget)
	g.idleSubscription("kept")
	reader := must(g.client.CreateReader(pulsar.ReaderOptions{Topic: "kept", StartMessageID: pulsar.EarliestMessageID()}))
	defer reader.Close()
	g.untilRefused("t")
	for range 5 {
		g.producer(pulsar.ProducerOptions{Topic: "t0", Properties: map[string]string{"k": strings.Repeat("v", 2000)}})
	}

	g.unload("kept")
	g.publish("kept", "m")
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	message, err := reader.Next(ctx)
	check(t, err)
	same(t, []string{string(message.Payload())}, []string{"m"})
}

func TestWhatAnotherRegionMakesWaitsForMemory(t *testing.T) {
	regions := startPolicyRegions(t, "a", "b")
	a, b := regions[0], regions[1].withBudget(tinyBudget)
	const count = 60
	for i := range count {
		a.publish(fmt.Sprint("t", i), "m")
	}
	a.awaitProblem("memoryBudget", true)
	b = b.withBudget(0)
	for i := range count {
		regiontest.Eventually(t, "the topic has arrived", func() bool { return b.holdsTopic(fmt.Sprint("t", i)) })
	}
	a.awaitProblem("memoryBudget", false)
}

// batches stores entries of two messages each, and returns a consumer of them that has been sent none.
func (g policyBroker) batches(name string, count int) (*raw, []*pb.ID) {
	c := g.raw()
	c.subscribe(subscription(name, pb.Subscribe_EXCLUSIVE))
	c.produce(name, "p")
	ids := make([]*pb.ID, count)
	for i := range ids {
		c.write(sendWith(uint64(i), strings.Repeat("x", 20), &pb.Metadata{BatchSize: new(int32(2))}))
	}
	for i := range ids {
		ids[i] = c.receipt(uint64(i))
	}
	return c, ids
}

func halfOf(id *pb.ID) *pb.ID {
	return &pb.ID{Ledger: id.Ledger, Entry: id.Entry, Remaining: []uint64{2}}
}

func TestAcksOfAnotherRegionWaitForMemoryUntilTheirHolesAreFilled(t *testing.T) {
	regions := startPolicyRegions(t, "a", "b")
	a, b := regions[0], regions[1].withBudget(tinyBudget)
	c, ids := a.batches("t", 2000)
	if status, reason := a.request(http.MethodPost, topics+"t/subscription/s/replicatedSubscriptionStatus", "true"); status >= http.StatusMultipleChoices {
		t.Fatal(reason)
	}
	backlogIs := func(entries int) {
		t.Helper()
		regiontest.Eventually(t, "b has the topic", func() bool { return b.holdsTopic("t") })
		b.await(fmt.Sprint("the backlog is ", entries), "t", func(s stats.Topic) bool {
			sub, exists := s.Subscriptions["s"]
			return exists && sub.MsgBacklog == int64(entries)
		})
	}
	backlogIs(len(ids))
	var halves []*pb.ID
	for _, id := range ids {
		halves = append(halves, halfOf(id))
	}
	c.ack(false, halves...)
	a.await("b refuses the acks", "t", func(s stats.Topic) bool {
		return strings.Contains(s.Subscriptions["s"].AckSync["b"].Waiting, "memoryBudget")
	})

	c.ack(false, ids[:500]...)
	backlogIs(len(ids) - 500)
	if bytes := b.inspect("t").Subscriptions["s"].AckStateBytes; bytes > tinyBudget/32 {
		t.Fatalf("the acks take %d bytes", bytes)
	}
	c.ack(false, ids[500:]...)
	backlogIs(0)
	a.await("b has every ack", "t", func(s stats.Topic) bool { return s.Subscriptions["s"].AckSync["b"].Synced })
}

func TestASubscriptionWithTooManyHolesIsSentOnlyWhatFillsThem(t *testing.T) {
	g := startWithBudget(t, tinyBudget)
	other := g.otherTenant()
	c, ids := g.batches("t", 1000)
	paused := func() bool { return g.inspect("t").Subscriptions["s"].BlockedOnAckState }
	acked := 0
	for ; !paused(); acked++ {
		if acked == len(ids) {
			t.Fatal("the subscription was never paused")
		}
		c.flow(2)
		c.ack(false, halfOf(c.delivery().GetId()))
		g.checkAfter(0)
	}
	g.awaitProblem("is sent no new messages", true)
	c.flow(2 * uint32(len(ids)))
	consumer := g.consumer(pulsar.ConsumerOptions{Topic: other})
	g.publish(other, "m")
	g.expect(consumer, "m")
	c.sync() // which fails on a delivery

	// Each ack was kept, and the holes are sent again.
	c.send(pb.Kind_REDELIVER_UNACKNOWLEDGED_MESSAGES, &pb.Redeliver{Consumer: one})
	for i := range acked {
		same(t, c.delivery().GetRemaining(), halfOf(ids[i]).Remaining)
	}
	c.sync()
	c.send(pb.Kind_ACK, &pb.Ack{Consumer: one, Ids: ids[:acked]})
	for _, id := range ids[acked:] {
		if got := c.delivery().GetId(); got.GetEntry() != id.GetEntry() {
			t.Fatalf("got entry %d, want %d", got.GetEntry(), id.GetEntry())
		}
	}
	g.awaitProblem("memoryBudget", false)
	if s := g.inspect("t").Subscriptions["s"]; s.RefusedAcks != 0 {
		t.Errorf("%d acks were refused", s.RefusedAcks)
	}
}

func TestAcksThatStillGrowAreRefusedAndTheirMessagesSentAgain(t *testing.T) {
	g := startWithBudget(t, tinyBudget)
	c, ids := g.batches("t", 2000)
	ack := &pb.Ack{Consumer: one, Request: one}
	for _, id := range ids {
		ack.Ids = append(ack.Ids, halfOf(id))
	}
	c.send(pb.Kind_ACK, ack)
	var reply pb.AckReply
	c.expect(pb.Kind_ACK_RESPONSE, &reply)
	if !strings.Contains(reply.GetReason(), "memoryBudget") {
		t.Fatalf("the answer is %v", &reply)
	}
	s := g.inspect("t").Subscriptions["s"]
	if s.RefusedAcks == 0 || s.AckStateBytes > tinyBudget/32 {
		t.Fatalf("%d acks were refused, and the rest take %d bytes", s.RefusedAcks, s.AckStateBytes)
	}
	g.checkAfter(time.Minute)
	c.expect(pb.Kind_CLOSE_CONSUMER, nil)

	c.subscribe(subscription("t", pb.Subscribe_EXCLUSIVE))
	c.flow(2 * uint32(len(ids)))
	taken := len(ids) - int(s.RefusedAcks)
	for i := range ids {
		if i == taken {
			c.send(pb.Kind_ACK, &pb.Ack{Consumer: one, Ids: ids[:taken]})
		}
		if got := c.delivery(); (len(got.GetRemaining()) > 0) != (i < taken) {
			t.Fatalf("entry %d has the mask %v, and the acks of %d were taken", i, got.GetRemaining(), taken)
		}
	}
}

// delay stores delayed messages until that is refused, or there are so many.
func (g policyBroker) delay(name string, count int) (stored int) {
	c, due := g.raw(), time.Now().Add(time.Hour).UnixMilli()
	c.produce(name, "p")
	const run = 1000
	for ; stored < count; stored += run {
		for i := range run {
			c.write(sendWith(uint64(stored+i), "m", &pb.Metadata{DeliverAt: &due}))
		}
		for range run {
			if must(c.frames.Next()).Kind != pb.Kind_SEND_RECEIPT {
				return stored
			}
		}
	}
	return stored
}

func TestATopicWithTooManyDelayedMessagesTakesNoMore(t *testing.T) {
	g := startWithBudget(t, tinyBudget)
	g.idleSubscription("t")
	if stored := g.delay("t", 200_000); stored == 200_000 {
		t.Fatal("the producer was never closed")
	}
	refused(t, g.producerRefusal("t"), "memoryBudget", "delayed messages")
	g.awaitProblem("takes no messages", true)
	if stats := g.inspect("t"); stats.BlockedOnMemory == "" || stats.MemoryBytes < tinyBudget/16 {
		t.Errorf("the stats give %d bytes and %q", stats.MemoryBytes, stats.BlockedOnMemory)
	}
	g.publish("small", "m")

	g.http(http.MethodDelete, topics+"t/truncate")
	g.await("it has room again", "t", func(s stats.Topic) bool { return s.BlockedOnMemory == "" })
	g.publish("t", "m")
}

func TestDeduplicationTakesNoNewNameBeyondItsTenantsShare(t *testing.T) {
	g := startWithBudget(t, tinyBudget)
	g.setPolicies(policy.Policies{Deduplication: new(true)})
	c := g.raw()
	for i := 0; ; i++ {
		c.send(pb.Kind_PRODUCER, &pb.OpenProducer{Topic: new("persistent://public/default/t"), Producer: one, Request: one, Name: new(fmt.Sprintf("%0500d", i))})
		if must(c.frames.Next()).Kind == pb.Kind_ERROR {
			break
		} else if i == 5000 {
			t.Fatal("no name was refused")
		}
		c.write(sendOf(0, "m"))
		c.receipt(0)
		c.send(pb.Kind_CLOSE_PRODUCER, &pb.ClientRequest{Client: one, Request: one})
		c.expect(pb.Kind_SUCCESS, nil)
	}
	refused(t, g.producerRefusal("t"), "memoryBudget", "deduplication")
	g.awaitProblem("new to deduplication", true)
	c.produce("t", fmt.Sprintf("%0500d", 0))
	c.write(sendOf(1, "m"))
	c.receipt(1)
}

func TestWhatIsStoredOpensWholeBeyondEveryBound(t *testing.T) {
	g := startPolicyBroker(t)
	const count = 60
	for i := range count {
		g.http(http.MethodPut, fmt.Sprint(topics, "t", i, "/subscription/s"))
	}
	g.publish("t0", "m")
	c, ids := g.batches("holes", 1000)
	var halves []*pb.ID
	for _, id := range ids {
		halves = append(halves, halfOf(id))
	}
	c.ack(false, halves...)
	g.delay("t1", 30_000)

	g = g.withBudget(tinyBudget)
	for i := range count {
		g.inspect(fmt.Sprint("t", i))
	}
	g.expect(g.consumer(pulsar.ConsumerOptions{Topic: "t0"}), "m")
	if delayed := g.inspect("t1").Subscriptions["s"].MsgDelayed; delayed != 30_000 {
		t.Errorf("%d messages are delayed", delayed)
	}
	c = g.raw()
	c.subscribe(subscription("holes", pb.Subscribe_EXCLUSIVE))
	c.flow(uint32(len(ids)))
	for _, half := range halves {
		same(t, c.delivery().GetRemaining(), half.Remaining)
	}
	c.ack(false, ids...)
	g.awaitBacklog("holes", 0)
}

func TestWebSocketsShareOneBound(t *testing.T) {
	const budget = 32 << 20 // 2 MiB for messages, and room for some 40 sockets
	g := startWithBudget(t, budget)
	other := g.otherTenant()
	var payloads []string
	for _, number := range numbered(100) {
		payloads = append(payloads, strings.Repeat(number, 1500))
	}
	g.sendAll(g.promptProducer("t"), payloads)
	var sockets []*socket
	for i := range 8 {
		sockets = append(sockets, g.socket("consumer", fmt.Sprint("t/s", i, "?pullMode=true&subscriptionInitialPosition=Earliest")))
	}
	held := func() (bytes float64) {
		_, line, _ := strings.Cut(string(g.http(http.MethodGet, "/metrics")), `geminga_memory_share_used_bytes{cluster="test",share="WebSockets"} `)
		must(fmt.Sscan(line, &bytes))
		if bytes > budget/16 {
			t.Fatalf("the sockets hold %v bytes", bytes)
		}
		return bytes
	}
	regiontest.Eventually(t, "the sockets have read ahead", func() bool { return held() >= budget/16/2 })
	for _, s := range sockets {
		s.send(fields{"type": "permit", "permitMessages": len(payloads)})
		s.expect(payloads...)
		held()
	}

	for i := 0; ; i++ {
		s, refusal := g.upgrade(socketPath("producer", "t"), nil)
		if s == nil && strings.Contains(refusal, "memoryBudget") {
			break
		} else if s == nil || i == 100 {
			t.Fatalf("socket %d got %q", i, refusal)
		}
	}
	s, refusal := g.upgrade("/ws/v2/producer/persistent/"+other, nil)
	if s == nil {
		t.Fatal(refusal)
	}
	s.publish(strings.Repeat("large", 100_000))
}
