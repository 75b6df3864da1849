package broker_test

import (
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func TestAcksAndTheirHolesOutliveTheTopic(t *testing.T) {
	r := startRegion(t)
	options := pulsar.ConsumerOptions{Topic: "t", AckWithResponse: true}
	consumer := r.consumer(options)
	r.publish("t", "a", "b", "c", "d", "e")
	messages := r.receive(consumer, 5)
	check(t, consumer.AckCumulative(messages[1]))
	check(t, consumer.Ack(messages[3]))
	consumer.Close()
	r.unload("t")
	r.publish("t", "f")
	r.expect(r.consumer(options), "c", "e", "f")
}

func TestPartOfABatchIsAcked(t *testing.T) {
	r := startRegion(t)
	options := pulsar.ConsumerOptions{Topic: "t", AckWithResponse: true, EnableBatchIndexAcknowledgment: true}
	consumer, payloads := r.consumer(options), numbered(100)
	r.sendAll(r.producer(pulsar.ProducerOptions{Topic: "t", BatchingMaxPublishDelay: time.Hour}), payloads)
	messages := r.receive(consumer, 100)
	check(t, consumer.AckCumulative(messages[9]))
	check(t, consumer.Ack(messages[70]))
	consumer.Close()
	r.unload("t")

	consumer = r.consumer(options)
	for _, message := range r.expect(consumer, slices.Concat(payloads[10:70], payloads[71:])...) {
		check(t, consumer.Ack(message))
	}
	if backlog := r.stats("t").Subscriptions["s"].MsgBacklog; backlog != 0 {
		t.Errorf("the backlog is %d", backlog)
	}
}

func TestNewSubscriptionStartsAtItsInitialPosition(t *testing.T) {
	r := startRegion(t)
	for name, mode := range map[string]pulsar.SubscriptionMode{"durable": pulsar.Durable, "fleeting": pulsar.NonDurable} {
		r.publish(name, "old")
		earliest := r.consumer(pulsar.ConsumerOptions{Topic: name, SubscriptionMode: mode})
		latest := must(r.client.Subscribe(pulsar.ConsumerOptions{Topic: name, SubscriptionName: "latest", SubscriptionMode: mode}))
		r.publish(name, "new")
		r.expect(earliest, "old", "new")
		r.expect(latest, "new")
		check(t, earliest.Unsubscribe())
		latest.Close()
		if left := len(r.stats(name).Subscriptions); (left == 1) != (mode == pulsar.Durable) || left > 1 {
			t.Errorf("%d %s subscriptions are left", left, name)
		}
	}
	_, err := r.client.Subscribe(pulsar.ConsumerOptions{Topic: "durable", SubscriptionName: "latest", SubscriptionMode: pulsar.NonDurable})
	refused(t, err, "NotAllowedError", "non-durable")
}

func TestExclusiveAdmitsOneLiveConsumer(t *testing.T) {
	r := startRegion(t, func(o *broker.Options) { o.KeepAlive = time.Hour })
	r.publish("t", "a")
	silent := r.raw()
	silent.subscribe(subscription("t", pb.Subscribe_EXCLUSIVE))
	silent.flow(1)
	silent.delivery()

	r.expect(r.consumer(pulsar.ConsumerOptions{Topic: "t", Name: "heir"}), "a")
	silent.expectClosed("after the probe")
	for _, mode := range []pulsar.SubscriptionType{pulsar.Exclusive, pulsar.Shared} {
		_, err := r.client.Subscribe(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "s", Type: mode})
		refused(t, err, "ConsumerBusy", `"heir"`)
	}
}

func TestSharedDealsOutAndTakesBack(t *testing.T) {
	r := startRegion(t)
	options := pulsar.ConsumerOptions{Topic: "t", Type: pulsar.Shared, ReceiverQueueSize: 10, NackRedeliveryDelay: time.Millisecond, AckWithResponse: true}
	stays, leaves := r.consumer(options), r.consumer(options)
	payloads := numbered(100)
	r.publish("t", payloads...)
	acked := r.receive(leaves, 3)[1]
	check(t, leaves.Ack(acked))
	refused(t, leaves.Unsubscribe(), "ConsumerBusy")
	leaves.Close()

	got, messages := []string{string(acked.Payload())}, r.receive(stays, 99)
	for _, message := range messages {
		got = append(got, string(message.Payload()))
	}
	same(t, slices.Sorted(slices.Values(got)), payloads)

	for count := uint32(1); count <= 2; count++ {
		stays.Nack(messages[7])
		if again := r.expect(stays, string(messages[7].Payload()))[0]; again.RedeliveryCount() != count {
			t.Errorf("the redelivery count is %d, want %d", again.RedeliveryCount(), count)
		}
	}
}

func TestRedeliveryCountsOutliveAnUnloadButNotASeek(t *testing.T) {
	r := startRegion(t)
	consumer := r.consumer(pulsar.ConsumerOptions{Topic: "t", Type: pulsar.Shared, NackRedeliveryDelay: time.Millisecond})
	r.publish("t", "poison")
	expect := func(count uint32) pulsar.Message {
		t.Helper()
		message := r.expect(consumer, "poison")[0]
		if message.RedeliveryCount() != count {
			t.Fatalf("the redelivery count is %d, want %d", message.RedeliveryCount(), count)
		}
		return message
	}
	message := expect(0)
	for count := uint32(1); count <= 2; count++ {
		consumer.Nack(message)
		expect(count)
		r.unload("t")
		message = expect(count)
	}
	check(t, consumer.SeekByTime(time.UnixMilli(1)))
	expect(0)
	r.unload("t")
	expect(0)
}

func TestFailoverHandsOverFromTheFirstUnacked(t *testing.T) {
	r := startRegion(t)
	options := pulsar.ConsumerOptions{Topic: "t", Type: pulsar.Failover, AckWithResponse: true}
	first, second := r.consumer(options), r.consumer(options)
	r.publish("t", "a", "b", "c")
	check(t, first.Ack(r.expect(first, "a", "b", "c")[0]))
	first.Close()
	r.expect(second, "b", "c")
}

func TestFailoverSaysWhoIsActive(t *testing.T) {
	r := startRegion(t)
	told := func(c *raw, want bool) {
		t.Helper()
		var change pb.ActiveChange
		c.expect(pb.Kind_ACTIVE_CONSUMER_CHANGE, &change)
		if change.GetActive() != want {
			t.Fatalf("got %v", &change)
		}
	}
	first, second := r.raw(), r.raw()
	for _, c := range []*raw{first, second} {
		c.send(pb.Kind_SUBSCRIBE, subscription("t", pb.Subscribe_FAILOVER))
		told(c, c == first)
		c.expect(pb.Kind_SUCCESS, nil)
	}
	first.socket.Close()
	told(second, true)
}

func TestPermitsCountMessages(t *testing.T) {
	r := startRegion(t)
	producer, c := r.raw(), r.raw()
	producer.produce("t", "p")
	for i := range uint64(3) {
		producer.write(sendWith(i, "batch", &pb.Metadata{BatchSize: new(int32(10))}))
		producer.receipt(i)
	}
	c.subscribe(subscription("t", pb.Subscribe_SHARED))
	c.flow(1)
	c.delivery()
	c.flow(9)
	c.sync()
	if got := r.stats("t").Subscriptions["s"].Consumers[0]; got.AvailablePermits != 0 || got.UnAckedMessages != 10 {
		t.Fatalf("got %+v", got)
	}
	c.flow(11)
	c.delivery()
	c.delivery()
}

func TestRewindIsStampedWithTheNewEpoch(t *testing.T) {
	r := startRegion(t)
	r.publish("t", "a", "b")
	c, command := r.raw(), subscription("t", pb.Subscribe_EXCLUSIVE)
	command.Epoch = new(uint64(4))
	c.subscribe(command)
	c.flow(100)
	a, b := c.delivery(), c.delivery()
	c.ack(false, a.Id)
	c.send(pb.Kind_REDELIVER_UNACKNOWLEDGED_MESSAGES, &pb.Redeliver{Consumer: one, Epoch: new(uint64(5))})
	if again := c.delivery(); b.GetEpoch() != 4 || again.GetEpoch() != 5 || again.Id.GetEntry() != b.Id.GetEntry() {
		t.Errorf("got %v and then %v", b, again)
	}
}

func TestAcksThatDoNotApplyAreAnsweredAndIgnored(t *testing.T) {
	r := startRegion(t)
	r.publish("t", "a", "b")
	c := r.raw()
	c.subscribe(subscription("t", pb.Subscribe_SHARED))
	c.flow(2)
	a, b := c.delivery().Id, c.delivery().Id
	refusedAck := func(cumulative bool, ids ...*pb.ID) {
		var reply pb.AckReply
		c.send(pb.Kind_ACK, &pb.Ack{Consumer: one, Request: one, Cumulative: &cumulative, Ids: ids})
		c.expect(pb.Kind_ACK_RESPONSE, &reply)
		if reply.GetCode() != pb.Code_NOT_ALLOWED {
			t.Errorf("got %v, want a refusal", &reply)
		}
	}
	refusedAck(true, b)
	refusedAck(false,
		&pb.ID{Ledger: a.Ledger, Entry: new(int64(2))},
		&pb.ID{Ledger: new(a.GetLedger() ^ 0xffff), Entry: a.Entry},
		&pb.ID{Ledger: new(int64(-1)), Entry: new(int64(-1))},
		&pb.ID{Ledger: new(int64(math.MaxInt64)), Entry: new(int64(math.MaxInt64))},
	)
	r.publish("t", "c")
	if backlog := r.stats("t").Subscriptions["s"].MsgBacklog; backlog != 3 {
		t.Errorf("the backlog is %d", backlog)
	}
}

func TestConsumerThatDoesNotReadHoldsUpNoOther(t *testing.T) {
	r := startRegion(t, func(o *broker.Options) { o.KeepAlive = time.Hour })
	stuck := r.raw()
	stuck.subscribe(subscription("t", pb.Subscribe_SHARED))
	stuck.flow(math.MaxInt32)
	const count = 240 // far more than a socket holds
	r.sendAll(r.producer(pulsar.ProducerOptions{Topic: "t", DisableBatching: true}), slices.Repeat([]string{strings.Repeat("x", 256<<10)}, count))

	other := r.consumer(pulsar.ConsumerOptions{Topic: "t", Type: pulsar.Shared})
	regiontest.Eventually(t, "all is handed out", func() bool { return r.stats("t").Subscriptions["s"].UnAckedMessages == count })
	held := r.stats("t").Subscriptions["s"].Consumers[0].UnAckedMessages
	if held == count {
		t.Fatal("everything was queued for a client that does not read")
	}
	r.receive(other, count-held)
	other.Close()
	for range count {
		stuck.delivery()
	}
}

func TestReaderStartsAtAnID(t *testing.T) {
	r := startRegion(t)
	same(t, r.stored("t"), nil)
	ids := r.publish("t", "a", "b", "c")
	read := func(start pulsar.MessageID, inclusive bool) []string {
		reader := must(r.client.CreateReader(pulsar.ReaderOptions{Topic: "t", StartMessageID: start, StartMessageIDInclusive: inclusive}))
		defer reader.Close()
		return r.rest(reader)
	}
	same(t, read(ids[1], true), []string{"b", "c"})
	same(t, read(ids[1], false), []string{"c"})
	same(t, read(pulsar.LatestMessageID(), false), nil)
	same(t, read(pulsar.LatestMessageID(), true), []string{"c"})
	foreign := pulsar.NewMessageID(ids[0].LedgerID()^1, 0, -1, 0) // a ledger id ends in its region's tag
	_, err := r.client.CreateReader(pulsar.ReaderOptions{Topic: "t", StartMessageID: foreign})
	refused(t, err, "NotAllowedError", "not from region test")

	r.sendAll(r.producer(pulsar.ProducerOptions{Topic: "batched", BatchingMaxPublishDelay: time.Hour}), numbered(5))
	same(t, r.stored("batched"), numbered(5))
}

func TestSeekByIDAndByTime(t *testing.T) {
	r := startRegion(t)
	producer := r.raw()
	producer.produce("t", "p")
	for i, payload := range []string{"a", "b", "c"} {
		producer.write(sendWith(uint64(i), payload, &pb.Metadata{PublishTime: new(int64(1000 * (i + 1)))}))
		producer.receipt(uint64(i))
	}
	consumer := r.consumer(pulsar.ConsumerOptions{Topic: "t", Type: pulsar.Shared, AckWithResponse: true, StartMessageIDInclusive: true})
	messages := r.receive(consumer, 3)
	for _, message := range messages {
		check(t, consumer.Ack(message))
	}
	check(t, consumer.Seek(messages[1].ID()))
	r.expect(consumer, "b", "c")

	reader := must(r.client.CreateReader(pulsar.ReaderOptions{Topic: "t", StartMessageID: pulsar.EarliestMessageID()}))
	defer reader.Close()
	check(t, reader.SeekByTime(time.UnixMilli(1500)))
	same(t, r.rest(reader), []string{"b", "c"})
}

func TestRedeliveryDoesNotSplitAnotherMessagesChunks(t *testing.T) {
	r := startRegion(t)
	producer, a, b := r.raw(), r.raw(), r.raw()
	producer.produce("t", "p")
	sendChunk := func(sequence uint64, chunk int32) {
		metadata := &pb.Metadata{Chunks: new(int32(2)), Chunk: &chunk}
		metadata.ProtoReflect().SetUnknown([]byte{0xd2, 0x01, 1, byte('0' + sequence)}) // uuid, field 26
		producer.write(sendWith(sequence, "chunk", metadata))
		producer.receipt(sequence)
	}
	a.subscribe(subscription("t", pb.Subscribe_SHARED))
	b.subscribe(subscription("t", pb.Subscribe_SHARED))
	a.flow(2)
	sendChunk(0, 0)
	sendChunk(0, 1)
	a.delivery()
	a.delivery()
	b.flow(1)
	sendChunk(1, 0)
	b.delivery()

	a.flow(10)
	a.send(pb.Kind_REDELIVER_UNACKNOWLEDGED_MESSAGES, &pb.Redeliver{Consumer: one})
	a.delivery()
	a.delivery()
	sendChunk(1, 1)
	b.flow(1)
	b.delivery()
}

func TestRepeatedSubscribeDeliversAgainWhatTheClientDropped(t *testing.T) {
	r := startRegion(t)
	c := r.raw()
	c.subscribe(subscription("t", pb.Subscribe_EXCLUSIVE))
	producer := r.raw()
	producer.produce("t", "p")
	producer.sendAll("t", []string{"one", "two"})
	c.flow(1)
	first := c.delivery()

	c.subscribe(subscription("t", pb.Subscribe_EXCLUSIVE))
	c.flow(1)
	if again := c.delivery(); again.GetId().GetEntry() != first.GetId().GetEntry() {
		t.Errorf("got %v after %v", again, first)
	}
}
