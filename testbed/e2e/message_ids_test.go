package e2e

import (
	"context"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
)

// counter publishes rising numbers, each under its own key, in whichever region.
type counter struct {
	topic string
	ids   []pulsar.MessageID
}

func (c *counter) publish(n node, count int) {
	n.t.Helper()
	producer := n.producer(pulsar.ProducerOptions{Topic: c.topic, DisableBatching: true, Schema: pulsar.NewStringSchema(nil)})
	defer producer.Close()
	for range count {
		text := strconv.Itoa(len(c.ids))
		id, err := producer.Send(deadline(n.t), &pulsar.ProducerMessage{Key: text, Value: text})
		check(n.t, err)
		c.ids = append(c.ids, id)
	}
}

func (c *counter) awaitCopied(from node, to string) {
	from.t.Helper()
	eventually(from.t, func() error { return equal("the backlog to "+to, from.backlogTo(to, c.topic), 0) })
}

// runningReader notes the numbers that it reads, until the test ends.
type runningReader struct {
	mu   sync.Mutex
	read []int
}

func (n node) startReader(topic string) *runningReader {
	reader, err := n.client().CreateReader(pulsar.ReaderOptions{Topic: topic, StartMessageID: pulsar.EarliestMessageID()})
	check(n.t, err)
	r := &runningReader{}
	ctx, cancel := context.WithCancel(context.Background())
	var reading sync.WaitGroup
	reading.Go(func() {
		for message, err := reader.Next(ctx); err == nil; message, err = reader.Next(ctx) {
			number, _ := strconv.Atoi(string(message.Payload()))
			r.mu.Lock()
			r.read = append(r.read, number)
			r.mu.Unlock()
		}
	})
	n.t.Cleanup(func() { cancel(); reading.Wait() })
	return r
}

// await returns how many messages it has had, once those include every number below a count.
func (r *runningReader) await(t testing.TB, count int) (had int) {
	t.Helper()
	eventually(t, func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		had = len(r.read)
		return equal(fmt.Sprint("the reader's numbers, of ", r.read), len(slices.Compact(slices.Sorted(slices.Values(r.read)))), count)
	})
	return had
}

func upTwoRetaining(t *testing.T) *deployment {
	d := up(t, "--regions", west+","+eu)
	for _, region := range []string{west, eu} {
		check(t, d.in(region).admin().Namespaces().SetRetention(movedNamespace, utils.NewRetentionPolicies(-1, -1)))
	}
	return d
}

// No failover is ever declared: a balancer sends the clients to and fro.
func TestClientsThatTurnUpInAnotherRegionMissNothing(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/roaming"
	d, c := upTwoRetaining(t), &counter{topic: topic}
	at, other := d.in(west), d.in(eu)
	front := openFront(t, at)
	c.publish(at, 5)
	movers := []*movingConsumer{
		front.startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "cumulative", ReplicateSubscriptionState: true}, nil),
		front.startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "not replicated"}, nil),
		front.startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "sought", ReplicateSubscriptionState: true, StartMessageIDInclusive: true},
			func(consumer pulsar.Consumer) { check(t, consumer.Seek(c.ids[0])) }),
	}
	reader := front.startReader(topic)
	table, err := front.client().CreateTableView(pulsar.TableViewOptions{Topic: topic, Schema: pulsar.NewStringSchema(nil), SchemaValueType: reflect.TypeFor[*string]()})
	check(t, err)
	defer table.Close()
	awaitAll := func() (read int) {
		t.Helper()
		for _, m := range movers {
			m.await(t, int64(len(c.ids)))
		}
		eventually(t, func() error { return equal("keys in the table view", table.Size(), len(c.ids)) })
		return reader.await(t, len(c.ids))
	}
	move := func() {
		t.Helper()
		front.point(other)
		_, err := at.request(http.MethodPut, "/admin/v2/persistent/"+topic+"/unload")
		check(t, err)
		at, other = other, at
	}

	for _, to := range []string{eu, west} {
		awaitAll()
		c.awaitCopied(at, to)
		move()
		c.publish(at, 5)
	}
	check(t, equal("messages read while one region wrote at a time", awaitAll(), len(c.ids)))

	d.fault("cut", west, eu)
	for range 3 {
		// These are older than the last that the clients get before they move.
		c.publish(other, 5)
		before := len(c.ids)
		c.publish(at, 5)
		for _, m := range movers {
			eventually(t, func() error {
				m.mu.Lock()
				defer m.mu.Unlock()
				return equal(m.Subscription()+" has the last message", m.seen[int64(before+4)] > 0, true)
			})
		}
		eventually(t, func() error {
			reader.mu.Lock()
			defer reader.mu.Unlock()
			return equal("the readers have the last message", slices.Contains(reader.read, before+4) && table.ContainsKey(strconv.Itoa(before+4)), true)
		})
		move()
		awaitAll()
	}
	d.fault("heal")
	c.awaitCopied(at, west)
	front.point(other)
	d.fault("kill", eu)
	c.publish(other, 5)
	awaitAll()
}

func TestASavedIDIsReadFromAfterItsRegionIsGone(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/checkpoints"
	d, c := upTwoRetaining(t), &counter{topic: topic}
	lost, survivor := d.in(west), d.in(eu)
	c.publish(lost, 6)
	c.awaitCopied(lost, eu)
	d.fault("cut", west, eu)
	c.publish(lost, 2)
	d.fault("kill", west)
	c.publish(survivor, 2)

	readFrom := func(id pulsar.MessageID, inclusive bool) string {
		t.Helper()
		reader, err := survivor.client().CreateReader(pulsar.ReaderOptions{Topic: topic, StartMessageID: id, StartMessageIDInclusive: inclusive})
		check(t, err)
		defer reader.Close()
		var read []string
		for reader.HasNext() {
			message, err := reader.Next(deadline(t))
			check(t, err)
			read = append(read, string(message.Payload()))
		}
		return strings.Join(read, " ")
	}
	check(t, equal("after 3", readFrom(c.ids[3], false), "4 5 8 9"))
	check(t, equal("from 3", readFrom(c.ids[3], true), "3 4 5 8 9"))
	check(t, equal("after one that was never copied", readFrom(c.ids[7], false), "8 9"))

	consumer := survivor.subscribe(topic)
	check(t, consumer.Seek(c.ids[4]))
	for _, want := range []string{"5", "8", "9"} {
		message, err := consumer.Receive(deadline(t))
		check(t, err)
		check(t, equal("the message after a seek", string(message.Payload()), want))
	}

	// What the lost region hands over when it returns is not repeated to a reader that had it there.
	reader, err := survivor.client().CreateReader(pulsar.ReaderOptions{Topic: topic, StartMessageID: pulsar.NewMessageID(c.ids[7].LedgerID(), c.ids[7].EntryID()+1, -1, 0)})
	check(t, err)
	d.fault("heal")
	d.fault("start", west)
	eventually(t, func() error { return equal("all", readFrom(pulsar.EarliestMessageID(), true), "0 1 2 3 4 5 8 9 6 7") })
	c.publish(survivor, 1)
	for _, want := range []string{"8", "9", "10"} {
		message, err := reader.Next(deadline(t))
		check(t, err)
		check(t, equal("the next message", string(message.Payload()), want))
	}
}
