package e2e

import (
	"fmt"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
)

// crossRegionTopic is a partitioned topic that is written in one region and read in another.
type crossRegionTopic struct {
	t        *testing.T
	topic    string
	from, to node
}

const crossingPartitions = 2

func cross(t *testing.T, from, to node, name string) *crossRegionTopic {
	from.t, to.t = t, t
	x := &crossRegionTopic{t: t, topic: "public/global/" + name, from: from, to: to}
	check(t, from.admin().Topics().Create(topicName(t, x.topic), crossingPartitions))
	to.awaitPartitions(x.topic, crossingPartitions)
	return x
}

func (x *crossRegionTopic) consumer(o pulsar.ConsumerOptions) pulsar.Consumer {
	o.Topic, o.SubscriptionName, o.SubscriptionInitialPosition = x.topic, subscription, pulsar.SubscriptionPositionEarliest
	return x.to.consumer(o)
}

// group returns consumers that all deliver into one channel.
func (x *crossRegionTopic) group(options ...pulsar.ConsumerOptions) (consumers []pulsar.Consumer, receive func() pulsar.ConsumerMessage) {
	inbox, ctx := make(chan pulsar.ConsumerMessage), deadline(x.t)
	for _, o := range options {
		o.MessageChannel = inbox
		consumers = append(consumers, x.consumer(o))
	}
	return consumers, func() (m pulsar.ConsumerMessage) {
		x.t.Helper()
		select {
		case m = <-inbox:
		case <-ctx.Done():
			x.t.Fatal("no message came")
		}
		return m
	}
}

// send deals messages out to the partitions by key, or else in turn. Those of one call are batched unless o says otherwise.
func (x *crossRegionTopic) send(o pulsar.ProducerOptions, messages ...*pulsar.ProducerMessage) {
	var turn int
	o.Topic, o.BatchingMaxPublishDelay = x.topic, time.Hour
	o.MessageRouter = func(m *pulsar.ProducerMessage, _ pulsar.TopicMetadata) int {
		turn++
		if m.Key != "" {
			return int(m.Key[len(m.Key)-1]) % crossingPartitions
		}
		return (turn - 1) % crossingPartitions
	}
	producer, results := x.from.producer(o), make(chan error, len(messages))
	defer producer.Close()
	for _, m := range messages {
		producer.SendAsync(deadline(x.t), m, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { results <- err })
	}
	check(x.t, producer.FlushWithCtx(deadline(x.t)))
	for range messages {
		check(x.t, <-results)
	}
}

func plainMessages(payloads ...string) (messages []*pulsar.ProducerMessage) {
	for _, payload := range payloads {
		messages = append(messages, &pulsar.ProducerMessage{Payload: []byte(payload)})
	}
	return messages
}

// expect receives these payloads next, in any order.
func (x *crossRegionTopic) expect(consumer pulsar.Consumer, want ...string) (messages map[string]pulsar.Message) {
	x.t.Helper()
	var got []string
	messages = map[string]pulsar.Message{}
	for range want {
		m, err := consumer.Receive(deadline(x.t))
		check(x.t, err)
		got, messages[string(m.Payload())] = append(got, string(m.Payload())), m
	}
	check(x.t, sameSet("messages", got, want))
	return messages
}

func (x *crossRegionTopic) awaitPermits(consumers int) {
	eventually(x.t, func() error {
		for i := range crossingPartitions {
			ready := 0
			for _, c := range x.to.stats(x.partition(i)).Subscriptions[subscription].Consumers {
				ready += min(1, c.AvailablePermits)
			}
			if err := equal("consumers with permits", ready, consumers); err != nil {
				return err
			}
		}
		return nil
	})
}

func (x *crossRegionTopic) partition(i int) string { return fmt.Sprint(x.topic, "-partition-", i) }

var unbatched = pulsar.ProducerOptions{DisableBatching: true}

var dispatchChecks = map[string]func(*crossRegionTopic){
	"keys": func(x *crossRegionTopic) {
		keyed := pulsar.ConsumerOptions{Type: pulsar.KeyShared}
		_, receive := x.group(keyed, keyed, keyed)
		var messages []*pulsar.ProducerMessage
		for i := range 300 {
			messages = append(messages, &pulsar.ProducerMessage{Key: fmt.Sprint("key-", i%30), Payload: fmt.Append(nil, i/30)})
		}
		x.send(unbatched, messages...)
		next, owner, used := map[string]int{}, map[string]pulsar.Consumer{}, map[pulsar.Consumer]bool{}
		for range messages {
			m := receive()
			if former := owner[m.Key()]; string(m.Payload()) != strconv.Itoa(next[m.Key()]) || former != nil && former != m.Consumer {
				x.t.Fatalf("message %s of %s is out of place", m.Payload(), m.Key())
			}
			next[m.Key()], owner[m.Key()], used[m.Consumer] = next[m.Key()]+1, m.Consumer, true
		}
		check(x.t, equal("consumers with keys", len(used), 3))
	},
	"priorities": func(x *crossRegionTopic) {
		consumers, receive := x.group(pulsar.ConsumerOptions{Type: pulsar.Shared, PriorityLevel: 1}, pulsar.ConsumerOptions{Type: pulsar.Shared})
		x.awaitPermits(2)
		x.send(unbatched, plainMessages(numbered("m", 10, 0)...)...)
		for _, want := range []pulsar.Consumer{consumers[1], consumers[0]} {
			for range 10 {
				check(x.t, equal("the consumer", receive().Name(), want.Name()))
			}
			want.Close()
		}
	},
	"failover": func(x *crossRegionTopic) {
		consumers, receive := x.group(pulsar.ConsumerOptions{Type: pulsar.Failover, Name: "1"}, pulsar.ConsumerOptions{Type: pulsar.Failover, Name: "0"})
		x.send(unbatched, plainMessages("0", "1")...)
		for range 2 {
			m := receive()
			check(x.t, equal("the consumer of a partition", m.Name(), string(m.Payload())))
		}
		consumers[0].Close()
		m := receive()
		check(x.t, equal("after the switch", m.Name()+" got "+string(m.Payload()), "0 got 1"))
	},
	"batch-index": func(x *crossRegionTopic) {
		o := pulsar.ConsumerOptions{Type: pulsar.KeyShared, EnableBatchIndexAcknowledgment: true, AckWithResponse: true}
		consumer := x.consumer(o)
		x.send(pulsar.ProducerOptions{}, plainMessages("a", "b", "c", "d")...)
		messages := x.expect(consumer, "a", "b", "c", "d")
		check(x.t, consumer.Ack(messages["a"]))
		check(x.t, consumer.Ack(messages["d"]))
		consumer.Close()
		x.expect(x.consumer(o), "b", "c")
	},
	"dead-letters": func(x *crossRegionTopic) {
		dead := "persistent://public/default/nacked"
		consumer := x.consumer(pulsar.ConsumerOptions{
			Type: pulsar.KeyShared, NackRedeliveryDelay: 10 * time.Millisecond, DLQ: &pulsar.DLQPolicy{MaxDeliveries: 3, DeadLetterTopic: dead},
		})
		letters := x.to.subscribe(dead)
		x.send(unbatched, plainMessages("a")...)
		for count := range uint32(3) {
			m := x.expect(consumer, "a")["a"]
			check(x.t, equal("redeliveries", m.RedeliveryCount(), count))
			consumer.Nack(m)
		}
		x.expect(letters, "a")
	},
	"retries": func(x *crossRegionTopic) {
		dlq := &pulsar.DLQPolicy{MaxDeliveries: 1, RetryLetterTopic: "persistent://public/default/retry", DeadLetterTopic: "persistent://public/default/retried"}
		consumer, letters := x.consumer(pulsar.ConsumerOptions{Type: pulsar.Shared, RetryEnable: true, DLQ: dlq}), x.to.subscribe(dlq.DeadLetterTopic)
		x.send(unbatched, plainMessages("a")...)
		m, start := x.expect(consumer, "a")["a"], time.Now()
		consumer.ReconsumeLater(m, time.Second)
		m = x.expect(consumer, "a")["a"]
		if time.Since(start) < time.Second-time.Millisecond {
			x.t.Errorf("it was tried again after only %v", time.Since(start))
		}
		consumer.ReconsumeLater(m, time.Second)
		x.expect(letters, "a")
	},
	"chunks": func(x *crossRegionTopic) {
		shared := pulsar.ConsumerOptions{Type: pulsar.Shared, ReceiverQueueSize: 2, NackRedeliveryDelay: 10 * time.Millisecond}
		_, receive := x.group(shared, shared)
		want := numbered("m", 6, 1000)
		x.send(pulsar.ProducerOptions{DisableBatching: true, EnableChunking: true, ChunkMaxMessageSize: 200}, plainMessages(want...)...)
		var got []string
		for len(got) < len(want) {
			if m := receive(); m.RedeliveryCount() == 0 {
				m.Nack(m.Message)
			} else {
				got = append(got, string(m.Payload()))
			}
		}
		check(x.t, sameSet("messages", got, want))
	},
	"readers": func(x *crossRegionTopic) {
		consumer := x.consumer(pulsar.ConsumerOptions{})
		x.send(unbatched, plainMessages("a", "b")...)
		messages := x.expect(consumer, "a", "b")
		since := messages["b"].PublishTime().Add(time.Millisecond)
		eventually(x.t, func() error { return equal("the clock has moved on", time.Now().After(since), true) })
		x.send(unbatched, plainMessages("c", "d")...)
		later := x.expect(consumer, "c", "d")
		last, err := consumer.GetLastMessageIDs()
		check(x.t, err)
		// The client leaves the partition out of a last id.
		entry := func(id pulsar.MessageID) string { return fmt.Sprint(id.LedgerID(), id.EntryID()) }
		check(x.t, sameSet("last ids", []string{entry(last[0]), entry(last[1])}, []string{entry(later["c"].ID()), entry(later["d"].ID())}))
		check(x.t, consumer.SeekByTime(since))
		x.expect(consumer, "c", "d")

		options := pulsar.ReaderOptions{Topic: x.partition(0), StartMessageID: messages["a"].ID(), StartMessageIDInclusive: true}
		reader, err := x.to.client().CreateReader(options)
		check(x.t, err)
		rest := func() (payloads string) {
			for reader.HasNext() {
				m, err := reader.Next(deadline(x.t))
				check(x.t, err)
				payloads += string(m.Payload())
			}
			return payloads
		}
		check(x.t, equal("from an id", rest(), "ac"))
		check(x.t, reader.Seek(later["c"].ID()))
		check(x.t, equal("after a seek", rest(), "c"))
		reader, err = x.from.client().CreateReader(options)
		check(x.t, err)
		check(x.t, equal("from another region's id", rest(), "ac"))
		check(x.t, reader.Seek(later["c"].ID()))
		check(x.t, equal("after a seek to another region's id", rest(), "c"))
	},
}

func TestDispatchOnPartitionedTopicsAcrossRegions(t *testing.T) {
	t.Parallel()
	d, here, there := upTwoOfThree(t)
	// These mostly wait, so they all run at once, however few tests may.
	var checks sync.WaitGroup
	for name, run := range dispatchChecks {
		checks.Go(func() { t.Run(name, func(t *testing.T) { run(cross(t, here.any(), there.any(), name)) }) })
	}
	checks.Wait()

	t.Run("delays outlive their owner", func(t *testing.T) {
		x := cross(t, here.any(), there.any(), "delays")
		o := pulsar.ConsumerOptions{Type: pulsar.Shared, AckWithResponse: true}
		consumer, messages := x.consumer(o), plainMessages("tomorrow", "tomorrow", "soon", "soon", "now", "now")
		soon := time.Now().Add(2 * time.Second).Truncate(time.Millisecond)
		for i, at := range []time.Time{soon.Add(24 * time.Hour), soon} {
			messages[2*i].DeliverAt, messages[2*i+1].DeliverAt = at, at
		}
		x.send(unbatched, messages...)
		consumer.Close()
		eventually(t, func() error {
			return equal("copies", x.to.stats(x.partition(0)).Subscriptions[subscription].MsgBacklog, 3)
		})
		owner := there.owner(x.partition(0)).Name
		d.fault("kill", owner)
		x.to = there.without(owner).any()
		x.to.t = t
		x.expect(x.consumer(o), "now", "now", "soon", "soon")
		if early := time.Until(soon); early > 0 {
			t.Errorf("they came %v early", early)
		}
		check(t, equal("delayed", x.to.stats(x.partition(0)).Subscriptions[subscription].MsgDelayed, 1))
	})
}
