package broker_test

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// Two keys, one in each half of the hash slots.
const (
	lowKey, lowSlot = "under", 10754
	highKey         = "hello"
)

// publishKeyed sends each key as an entry, with itself as the payload.
func (r *region) publishKeyed(topic string, keys ...string) {
	r.t.Helper()
	producer := r.producer(pulsar.ProducerOptions{Topic: topic, DisableBatching: true})
	defer producer.Close()
	results := make(chan error, len(keys))
	for _, key := range keys {
		producer.SendAsync(r.t.Context(), &pulsar.ProducerMessage{Key: key, Payload: []byte(key)},
			func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { results <- err })
	}
	for range keys {
		check(r.t, <-results)
	}
}

func withRanges(command *pb.Subscribe, ends ...int32) *pb.Subscribe {
	command.Keys = &pb.Subscribe_Keys{Sticky: new(true)}
	for pair := range slices.Chunk(ends, 2) {
		command.Keys.Ranges = append(command.Keys.Ranges, &pb.Subscribe_Range{First: &pair[0], Last: &pair[1]})
	}
	return command
}

func (c *raw) refusedWith(command *pb.Subscribe, code pb.Code, words string) {
	c.t.Helper()
	var failure pb.Failure
	c.send(pb.Kind_SUBSCRIBE, command)
	c.expect(pb.Kind_ERROR, &failure)
	if failure.GetCode() != code {
		c.t.Fatalf("got %v, want %v", &failure, code)
	}
	refused(c.t, errors.New(failure.GetReason()), words)
}

func TestKeysStayInOrderAndFlowWhileConsumersAreReplaced(t *testing.T) {
	r := startRegion(t)
	const keys, each, heldKey = 300, 12, "key-0"
	inbox := make(chan pulsar.ConsumerMessage)
	join := func() pulsar.Consumer {
		return r.consumer(pulsar.ConsumerOptions{Topic: "t", Type: pulsar.KeyShared, MessageChannel: inbox, ReceiverQueueSize: 20})
	}
	var consumers []pulsar.Consumer
	for range 12 {
		consumers = append(consumers, join())
	}
	producer := r.producer(pulsar.ProducerOptions{Topic: "t", BatcherBuilderType: pulsar.KeyBasedBatchBuilder, BatchingMaxPublishDelay: time.Hour})
	for n := 0; n < each; n += 2 {
		for i := range 2 * keys {
			message := &pulsar.ProducerMessage{Key: fmt.Sprint("key-", i/2), Payload: fmt.Append(nil, n+i%2)}
			producer.SendAsync(t.Context(), message, func(pulsar.MessageID, *pulsar.ProducerMessage, error) {})
		}
		check(t, producer.FlushWithCtx(t.Context()))
	}

	var held, unacked []pulsar.ConsumerMessage
	next, seen, received, timeout := map[string]int{}, 0, 0, time.After(patience)
	ackAllBut := func(keep int) {
		for ; len(unacked) > keep; unacked = unacked[1:] {
			check(t, unacked[0].Ack(unacked[0].Message))
		}
	}
	take := func(m pulsar.ConsumerMessage) {
		n := must(strconv.Atoi(string(m.Payload())))
		for _, other := range slices.Concat(held, unacked) {
			if other.Key() == m.Key() && other.Consumer != m.Consumer {
				t.Fatalf("%s is outstanding at two consumers", m.Key())
			}
		}
		if n > next[m.Key()] {
			t.Fatalf("message %d of %s came before %d", n, m.Key(), next[m.Key()])
		} else if n == next[m.Key()] {
			next[m.Key()]++
			seen++
		}
		if m.Key() == heldKey && n == 0 {
			held = append(held, m)
		} else {
			unacked = append(unacked, m)
		}
	}
	replace := func(i int) {
		if leaving := consumers[i]; len(held) > 0 && held[0].Consumer != leaving {
			unacked = slices.DeleteFunc(unacked, func(m pulsar.ConsumerMessage) bool { return m.Consumer == leaving })
			consumers[i] = join()
			leaving.Close()
		}
	}
	consumeUntil := func(done func() bool) {
		for !done() {
			select {
			case m := <-inbox:
				if slices.Contains(consumers, m.Consumer) {
					take(m)
					ackAllBut(30)
				}
				received++
				if received%200 == 0 {
					replace(received / 200 % len(consumers))
				}
			case <-time.After(10 * time.Millisecond):
				ackAllBut(0)
			case <-timeout:
				t.Fatalf("it stalled after %d messages: %+v", seen, r.stats("t").Subscriptions["s"])
			}
		}
	}
	consumeUntil(func() bool { return len(held) > 0 && seen-next[heldKey] == (keys-1)*each })
	held, unacked = nil, append(unacked, held...)
	consumeUntil(func() bool {
		return seen == keys*each && len(unacked) == 0 && r.stats("t").Subscriptions["s"].MsgBacklog == 0
	})
}

func TestAKeyThatMovesWaitsForItsAcks(t *testing.T) {
	g := startPolicyBroker(t)
	options := pulsar.ConsumerOptions{Topic: "t", Type: pulsar.KeyShared, AckWithResponse: true}
	former := g.consumer(options)
	g.publishKeyed("t", lowKey)
	held := g.expect(former, lowKey)[0]
	newcomer := g.consumer(options)
	g.publishKeyed("t", lowKey, highKey)
	g.expect(former, highKey)

	s := g.inspect("t").Subscriptions["s"]
	a, b := s.Consumers[0], s.Consumers[1]
	same(t, slices.Concat(a.KeyHashRanges, b.KeyHashRanges), []string{"[32768, 65535]", "[0, 32767]"})
	same(t, a.DrainingHashes, []stats.DrainingHash{{Hash: lowSlot, UnackMsgs: 1}})
	if s.Type != "Key_Shared" || s.KeySharedMode != "AUTO_SPLIT" || b.MsgOutCounter != 0 {
		t.Errorf("the stats are %+v", s)
	}
	check(t, former.Ack(held))
	g.expect(newcomer, lowKey)
	if a := g.inspect("t").Subscriptions["s"].Consumers[0]; a.DrainingHashesCount != 0 || a.DrainingHashesClearedTotal != 1 {
		t.Errorf("the stats are %+v", a)
	}

	options.SubscriptionName, options.KeySharedPolicy = "out of order", &pulsar.KeySharedPolicy{AllowOutOfOrderDelivery: true}
	g.expect(g.consumer(options), lowKey, lowKey, highKey)
	newcomer = g.consumer(options)
	g.publishKeyed("t", lowKey)
	g.expect(newcomer, lowKey)
}

func TestStickyRanges(t *testing.T) {
	r := startRegion(t)
	sticky := func(ends ...int) pulsar.Consumer {
		return r.consumer(pulsar.ConsumerOptions{Topic: "t", Type: pulsar.KeyShared, KeySharedPolicy: must(pulsar.NewKeySharedPolicySticky(ends))})
	}
	const many = 3000
	r.publishKeyed("t", append(slices.Repeat([]string{lowKey}, many), highKey)...)
	high := sticky(32768, 65535)
	r.expect(high, highKey) // past what nobody has asked for

	c := r.raw()
	keyed := func(ends ...int32) *pb.Subscribe {
		return withRanges(subscription("t", pb.Subscribe_KEY_SHARED), ends...)
	}
	for words, command := range map[string]*pb.Subscribe{
		"at least one": keyed(), "[5, 4]": keyed(5, 4), "[-1, 4]": keyed(-1, 4), "[0, 65536]": keyed(0, 65536),
		"[0, 9] and [9, 20] overlap": keyed(9, 20, 0, 9), "overlaps [32768, 65535]": keyed(0, 32768),
	} {
		c.refusedWith(command, pb.Code_CONSUMER_ASSIGN_ERROR, words)
	}
	c.refusedWith(subscription("t", pb.Subscribe_KEY_SHARED), pb.Code_CONSUMER_BUSY, "sticky: true")

	c.subscribe(keyed(lowSlot, lowSlot))
	c.flow(1)
	c.delivery()
	r.publishKeyed("t", lowKey, highKey)
	r.expect(high, highKey) // past a consumer that is stuck
	c.socket.Close()
	// Its range is free at once for a client that is back before the broker has missed it.
	for i, message := range r.receive(sticky(0, 32767), many) {
		if entry := message.ID().EntryID(); entry != int64(i) {
			t.Fatalf("entry %d came in place of %d", entry, i)
		}
	}
}

func TestAReaderWithRangesGetsOnlyThoseKeys(t *testing.T) {
	r := startRegion(t)
	text := func(field protowire.Number, value string) []byte {
		return protowire.AppendString(protowire.AppendTag(nil, field, protowire.BytesType), value)
	}
	const partitionKey, orderingKey = 6, 18
	inBase64 := []byte{0x88, 0x01, 1} // field 17
	producer := r.raw()
	producer.produce("t", "p")
	for i, keys := range [][]byte{
		text(partitionKey, lowKey),
		text(partitionKey, highKey),
		slices.Concat(text(partitionKey, highKey), text(orderingKey, lowKey)),
		slices.Concat(text(partitionKey, lowKey), text(orderingKey, highKey)),
		nil,
		slices.Concat(text(partitionKey, "dW5kZXI="), inBase64),
	} {
		metadata := &pb.Metadata{}
		metadata.ProtoReflect().SetUnknown(keys)
		producer.write(sendWith(uint64(i), "payload", metadata))
		producer.receipt(uint64(i))
	}
	command := withRanges(subscription("t", pb.Subscribe_EXCLUSIVE), lowSlot, lowSlot)
	command.Durable = new(false)
	c := r.raw()
	c.subscribe(command)
	c.flow(3)
	same(t, []int64{c.delivery().Id.GetEntry(), c.delivery().Id.GetEntry(), c.delivery().Id.GetEntry()}, []int64{0, 2, 5})
}
