package broker_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
)

func (g policyBroker) awaitStored(name string, count int) {
	g.t.Helper()
	regiontest.Eventually(g.t, fmt.Sprint("the topic has ", count, " messages"), func() bool { return len(g.stored(name)) == count })
}

func (r *region) messagesFrom(name string, id pulsar.MessageID, inclusive bool) (messages []pulsar.Message) {
	r.t.Helper()
	reader, err := r.client.CreateReader(pulsar.ReaderOptions{Topic: name, StartMessageID: id, StartMessageIDInclusive: inclusive})
	check(r.t, err)
	defer reader.Close()
	_, messages = r.pairs(reader)
	return messages
}

func (r *region) readFrom(name string, id pulsar.MessageID, inclusive bool) (payloads []string) {
	r.t.Helper()
	for _, m := range r.messagesFrom(name, id, inclusive) {
		payloads = append(payloads, string(m.Payload()))
	}
	return payloads
}

func onWire(id pulsar.MessageID) *pb.ID {
	return &pb.ID{Ledger: new(id.LedgerID()), Entry: new(id.EntryID())}
}

func sameID(t *testing.T, got, want pulsar.MessageID) {
	t.Helper()
	same(t, []int64{got.LedgerID(), got.EntryID()}, []int64{want.LedgerID(), want.EntryID()})
}

func TestEveryIDIsReadFromInEveryRegionWithNothingRepeated(t *testing.T) {
	regions := startFailoverRegions(t, "a", "b", "c")
	all := numbered(12)
	for i, writer := range []policyBroker{regions[0], regions[1], regions[0]} {
		writer.publish("t", all[4*i])
		writer.sendAll(writer.producer(pulsar.ProducerOptions{Topic: "t"}), all[4*i+1:4*i+4])
		for _, g := range regions {
			g.awaitStored("t", 4*i+4)
		}
	}
	for _, from := range regions[1:] {
		for i, m := range from.messagesFrom("t", pulsar.EarliestMessageID(), true) {
			saved := must(pulsar.DeserializeMessageID(m.ID().Serialize()))
			for _, to := range regions[:2] {
				same(t, to.readFrom("t", saved, false), all[i+1:])
				same(t, to.readFrom("t", saved, true), all[i:])
			}
		}
	}
}

func TestAnIDFromAnotherRegionWorksAtEveryFrontend(t *testing.T) {
	regions := startFailoverRegions(t, "a", "b")
	a, b := regions[0], regions[1]
	all := numbered(5)
	ids := a.publish("t", all[:4]...)
	overSocket := a.socket("producer", "t").publish(all[4])
	ids = append(ids, a.publish("t", "last")...)
	all = append(all, "last")
	b.awaitStored("t", len(all))
	body := func(i int, more string) string {
		return fmt.Sprintf(`{"ledgerId": %d, "entryId": %d%s}`, ids[i].LedgerID(), ids[i].EntryID(), more)
	}
	call := func(method, path, body string) {
		t.Helper()
		if status, reason := b.request(method, topics+"t/subscription/"+path, body); status != http.StatusNoContent {
			t.Fatalf("%s: %d %s", path, status, reason)
		}
	}
	next := func(subscription string) string {
		return string(b.http(http.MethodGet, topics+"t/subscription/"+subscription+"/position/1"))
	}

	b.socket("reader", "t?messageId="+url.QueryEscape(overSocket[0])).expect("last")
	same(t, []string{string(b.http(http.MethodGet, fmt.Sprintf("%st/ledger/%d/entry/%d", topics, ids[2].LedgerID(), ids[2].EntryID())))}, all[2:3])
	call(http.MethodPut, "made", body(1, ""))
	same(t, []string{next("made")}, all[1:2])
	call(http.MethodPost, "made/resetcursor", body(2, `, "isExcluded": true`))
	same(t, []string{next("made")}, all[3:4])
	call(http.MethodPost, "made/resetcursor", body(0, ""))
	same(t, []string{next("made")}, all[:1])
	call(http.MethodPost, "made/expireMessages", body(1, ""))
	same(t, []string{next("made")}, all[2:3])
	call(http.MethodPost, "made/skip/1", "")
	same(t, []string{next("made")}, all[3:4])

	var last topic.MessageID
	check(t, json.Unmarshal(a.http(http.MethodGet, topics+"t/lastMessageId"), &last))
	lastID := pulsar.NewMessageID(last.Ledger, last.Entry, -1, 0)
	sameID(t, lastID, ids[4])
	same(t, b.readFrom("t", pulsar.NewMessageID(last.Ledger, last.Entry+1, -1, 0), true), nil)
	same(t, b.readFrom("t", pulsar.NewMessageID(ids[1].LedgerID(), ids[1].EntryID()+1, -1, 0), true), all[2:])
	same(t, b.readFrom("t", pulsar.NewMessageID(ids[1].LedgerID(), ids[1].EntryID()-1, -1, 0), false), all[1:])
	_, err := b.client.CreateReader(pulsar.ReaderOptions{Topic: "t", StartMessageID: pulsar.NewMessageID(last.Ledger, last.Entry+2, -1, 0)})
	refused(t, err, "only 1 can be added")

	consumer := b.consumer(pulsar.ConsumerOptions{Topic: "t"})
	check(t, consumer.Seek(ids[2]))
	b.expect(consumer, all[3:]...)
}

// diverged returns two regions that hold the same messages in different orders, since each wrote two before it had the other's.
func diverged(t *testing.T) (a, b policyBroker, ids map[string]pulsar.MessageID) {
	regions := startFailoverRegions(t, "a", "b")
	a, b, ids = regions[0], regions[1], map[string]pulsar.MessageID{}
	publish := func(g policyBroker, payloads ...string) {
		for i, id := range g.publish("t", payloads...) {
			ids[payloads[i]] = id
		}
	}
	publish(a, "first")
	b.awaitStored("t", 1)
	for _, g := range regions {
		g.setTopicPolicy("t", "replication", fmt.Sprintf("[%q]", g.options.Node.Region()))
	}
	publish(a, "a1", "a2")
	publish(b, "b1", "b2")
	for _, g := range regions {
		g.http(http.MethodDelete, topics+"t/replication")
	}
	a.awaitStored("t", 5)
	publish(a, "after", "end")
	b.awaitStored("t", 7)
	return a, b, ids
}

func TestWithConcurrentOriginsOnlyConcurrentMessagesAreRepeated(t *testing.T) {
	a, b, ids := diverged(t)
	same(t, b.stored("t"), strings.Fields("first b1 b2 a1 a2 after end"))
	same(t, b.readFrom("t", ids["first"], false), strings.Fields("b1 b2 a1 a2 after end"))
	same(t, b.readFrom("t", ids["a2"], false), strings.Fields("b1 b2 a2 after end"))
	same(t, b.readFrom("t", ids["after"], false), []string{"end"})
	same(t, a.readFrom("t", ids["b1"], true), strings.Fields("a1 a2 b1 b2 after end"))
	// In its own region an id is exact.
	inB := b.messagesFrom("t", pulsar.EarliestMessageID(), true)
	same(t, b.readFrom("t", inB[3].ID(), false), strings.Fields("a2 after end"))
}

func TestAnAckWithAnotherRegionsIDAcksThatMessageOrNothing(t *testing.T) {
	_, b, ids := diverged(t)
	c := b.raw()
	c.subscribe(subscription("t", pb.Subscribe_EXCLUSIVE))
	c.ack(false, onWire(ids["a1"]))
	// In b, this would cover two messages that its sender has never had.
	var reply pb.AckReply
	c.send(pb.Kind_ACK, &pb.Ack{Consumer: one, Request: one, Cumulative: new(true), Ids: []*pb.ID{onWire(ids["a2"])}})
	c.expect(pb.Kind_ACK_RESPONSE, &reply)
	if !strings.Contains(reply.GetReason(), "from another region") {
		t.Fatalf("a cumulative ack got %v", &reply)
	}
	c.send(pb.Kind_CLOSE_CONSUMER, &pb.ClientRequest{Client: one, Request: one})
	c.expect(pb.Kind_SUCCESS, nil)
	b.expect(b.consumer(pulsar.ConsumerOptions{Topic: "t"}), strings.Fields("first b1 b2 a2 after end")...)
}

func TestIDsRiseOnlyForTheSubscriptionThatHasBeenElsewhere(t *testing.T) {
	regions := startFailoverRegions(t, "a", "b")
	receipts := regions[0].publish("t", "0", "1")
	regions[1].awaitStored("t", 2)
	var highest []int64
	for move := range 5 {
		c := regions[move%2].raw()
		c.subscribe(subscription("t", pb.Subscribe_EXCLUSIVE))
		c.flow(2)
		for range 2 {
			id := c.delivery().GetId()
			got := []int64{id.GetLedger(), id.GetEntry()}
			if slices.Compare(got, highest) <= 0 {
				t.Fatalf("after %d moves, the id %v follows %v", move, got, highest)
			}
			highest = got
		}
		c.send(pb.Kind_CLOSE_CONSUMER, &pb.ClientRequest{Client: one, Request: one})
		c.expect(pb.Kind_SUCCESS, nil)
	}
	a := regions[0]
	receipts = append(receipts, a.publish("t", "2")...)
	for i, m := range a.expect(a.consumer(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "stayed"}), "0", "1", "2") {
		sameID(t, m.ID(), receipts[i])
	}
	sameID(t, a.expect(a.consumer(pulsar.ConsumerOptions{Topic: "t"}), "0", "1", "2")[2].ID(), receipts[2])
}

func TestIDsOfLocalMessagesKeepTheirPlace(t *testing.T) {
	regions := startFailoverRegions(t, "a", "b")
	a, b := regions[0], regions[1]
	all, producer := strings.Fields("local0 shared1 local2 local3 shared4"), a.promptProducer("t")
	var ids []pulsar.MessageID
	for _, payload := range all {
		ids = append(ids, must(producer.Send(t.Context(), &pulsar.ProducerMessage{Payload: []byte(payload), DisableReplication: strings.HasPrefix(payload, "local")})))
	}
	consumer := a.consumer(pulsar.ConsumerOptions{Topic: "t", AckWithResponse: true})
	for i, m := range a.expect(consumer, all...) {
		sameID(t, m.ID(), ids[i])
		same(t, a.readFrom("t", ids[i], false), all[i+1:])
		check(t, consumer.Ack(m))
		a.awaitBacklog("t", int64(len(all)-i-1))
	}
	b.awaitStored("t", 2)
	same(t, b.readFrom("t", ids[0], false), []string{"shared1", "shared4"})
	same(t, b.readFrom("t", ids[2], true), []string{"shared4"})
}

func TestIDsOfCompactedMessagesOutliveTheirLedgers(t *testing.T) {
	regions := startPolicyRegions(t, "a", "b")
	for _, g := range regions {
		g.setPolicies(policy.Policies{CompactionThreshold: new(int64(1 << 40)), Retention: &policy.Retention{}})
	}
	// The log's numbering has a piece for each of these runs, and forgets those that it has no use for.
	var want []string
	var ids []pulsar.MessageID
	for run := range 4 {
		g := regions[run%2]
		producer := g.producer(pulsar.ProducerOptions{Topic: "t", DisableBatching: true})
		for i := range 1100 {
			producer.SendAsync(t.Context(), &pulsar.ProducerMessage{Key: fmt.Sprint(run), Payload: fmt.Append(nil, i)}, func(pulsar.MessageID, *pulsar.ProducerMessage, error) {})
		}
		ids = append(ids, must(producer.Send(t.Context(), &pulsar.ProducerMessage{Key: fmt.Sprint(run), Payload: []byte("last")})))
		want = append(want, fmt.Sprint(run, "=last"))
		g.await("the run is copied", "t", func(s stats.Topic) bool {
			return s.Replication[regions[1-run%2].options.Node.Region()].ReplicationBacklog == 0
		})
	}
	for _, g := range regions {
		g.compact("t")
		g.unload("t")
	}
	for _, g := range regions {
		g.await("the log is trimmed", "t", func(s stats.Topic) bool { return s.StorageSize == 0 })
		g.unload("t")
	}
	for _, g := range regions {
		for i, id := range ids {
			reader := must(g.client.CreateReader(pulsar.ReaderOptions{Topic: "t", StartMessageID: id, ReadCompacted: true}))
			got, _ := g.pairs(reader)
			reader.Close()
			// Of another region's id, the log no longer knows what its writer had held.
			if g.region != regions[i%2].region {
				got = got[max(len(got)-len(want[i+1:]), 0):]
			}
			same(t, got, want[i+1:])
		}
		consumer := g.consumer(pulsar.ConsumerOptions{Topic: "t", ReadCompacted: true, AckWithResponse: true, SubscriptionName: g.options.Node.Region()})
		for _, m := range g.receive(consumer, len(want)) {
			check(t, consumer.Ack(m))
		}
		g.await("all is acked", "t", func(s stats.Topic) bool { return s.Subscriptions[g.options.Node.Region()].MsgBacklog == 0 })
	}
}

// At a reconnect it drops, and acks, every id up to the head of its queue, though it had taken an entry out of there.
func TestGoConsumerThatHasSoughtSkipsNothingWhenItReconnects(t *testing.T) {
	r := startRegion(t)
	all := numbered(40)
	ids := r.publish("t", all...)
	consumer := r.consumer(pulsar.ConsumerOptions{Topic: "t", StartMessageIDInclusive: true})
	check(t, consumer.Seek(ids[0]))
	sameID(t, r.expect(consumer, all[0])[0].ID(), ids[0])
	for range 2 {
		must(consumer.GetLastMessageIDs()) // its answer comes behind the messages
		r.unload("t")
		r.awaitPermits("t")
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	got := all[:1:1]
	for got[len(got)-1] != all[len(all)-1] {
		m := must(consumer.Receive(ctx))
		got = append(got, string(m.Payload()))
		check(t, consumer.Ack(m))
	}
	same(t, slices.Compact(slices.Sorted(slices.Values(got))), all)
	r.awaitBacklog("t", 0)

	// Other consumers of a topic with no peers go on seeing positions.
	consumer.Close()
	id := r.publish("t", "new")[0]
	sameID(t, r.expect(r.consumer(pulsar.ConsumerOptions{Topic: "t"}), "new")[0].ID(), id)
}
