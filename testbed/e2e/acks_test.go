package e2e

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
)

// replicatedSubscription is a replicated subscription on a topic whose messages are numbers.
type replicatedSubscription struct {
	t       *testing.T
	d       *deployment
	topic   string
	mode    pulsar.SubscriptionType
	batched bool
	stats   string
	// nodes says which to use, in a region that has several.
	nodes map[string]node
}

func (d *deployment) replicatedSubscription(t *testing.T, name string, mode pulsar.SubscriptionType) *replicatedSubscription {
	return &replicatedSubscription{t: t, d: d, topic: "public/global/" + name, mode: mode, stats: "stats"}
}

func (r *replicatedSubscription) in(region string) node {
	n, chosen := r.nodes[region]
	if !chosen {
		n = r.d.in(region)
	}
	n.t = r.t
	return n
}

func (r *replicatedSubscription) subscribe(region string) pulsar.Consumer {
	return r.in(region).consumer(pulsar.ConsumerOptions{
		Topic: r.topic, SubscriptionName: subscription, Type: r.mode, ReplicateSubscriptionState: true,
		SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest, EnableBatchIndexAcknowledgment: r.batched,
	})
}

func span(from, to int) (numbers []int) {
	for ; from < to; from++ {
		numbers = append(numbers, from)
	}
	return numbers
}

func (r *replicatedSubscription) send(region string, numbers []int, options ...func(*pulsar.ProducerMessage)) {
	producer := r.in(region).producer(pulsar.ProducerOptions{Topic: r.topic, DisableBatching: !r.batched, BatchingMaxMessages: 10, SendTimeout: -1})
	defer producer.Close()
	outcomes := make(chan error, len(numbers))
	for _, n := range numbers {
		message := &pulsar.ProducerMessage{Payload: strconv.AppendInt(nil, int64(n), 10), Key: strconv.Itoa(n % 7)}
		for _, option := range options {
			option(message)
		}
		producer.SendAsync(r.t.Context(), message, func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { outcomes <- err })
	}
	for range numbers {
		check(r.t, <-outcomes)
	}
}

// take receives some messages, and acks those that are not to be left.
func (r *replicatedSubscription) take(consumer pulsar.Consumer, count int, leave ...int) (numbers []int, last pulsar.Message) {
	r.t.Helper()
	for ctx := deadline(r.t); len(numbers) < count; {
		message, err := consumer.Receive(ctx)
		if err != nil {
			r.t.Fatalf("after %d of %d messages: %v", len(numbers), count, err)
		}
		n, _ := strconv.Atoi(string(message.Payload()))
		numbers, last = append(numbers, n), message
		if !slices.Contains(leave, n) {
			check(r.t, consumer.Ack(message))
		}
	}
	return numbers, last
}

// expect checks that a consumer gets these messages and that, once it has acked them, only so many entries are left.
func (r *replicatedSubscription) expect(region string, consumer pulsar.Consumer, want []int, left int64) {
	r.t.Helper()
	got, _ := r.take(consumer, len(want))
	slices.Sort(got)
	if !slices.Equal(got, want) {
		r.t.Fatalf("%s delivered %.300s, not %.300s", region, fmt.Sprint(got), fmt.Sprint(want))
	}
	r.awaitBacklog(region, left)
}

type roamingStats struct {
	MsgBacklog, UnackedMessages int64
	IsReplicated                bool
	AckSync                     map[string]struct {
		Synced           bool
		SecondsSinceSync *float64
		Waiting          string
	}
}

// await waits for the subscription's stats to pass a test. They are nil while there is no such subscription.
func (r *replicatedSubscription) await(region string, test func(*roamingStats) error) {
	r.t.Helper()
	n, path := r.in(region), "/admin/v2/persistent/"+r.topic+"/"+r.stats
	within(r.t, patience, 20*time.Millisecond, func() error {
		if _, err := n.request("GET", path); err != nil {
			return err
		}
		var stats struct{ Subscriptions map[string]*roamingStats }
		n.read(path, &stats)
		return test(stats.Subscriptions[subscription])
	})
}

func (r *replicatedSubscription) awaitBacklog(region string, entries int64) {
	r.t.Helper()
	r.await(region, func(s *roamingStats) error {
		if s == nil {
			return errors.New(region + " has no subscription")
		}
		return equal("the backlog in "+region, s.MsgBacklog, entries)
	})
}

func (r *replicatedSubscription) awaitSynced(from, to string) {
	r.t.Helper()
	r.await(from, func(s *roamingStats) error {
		return equal("acks are synced to "+to, s != nil && s.AckSync[to].Synced, true)
	})
}

func (r *replicatedSubscription) awaitCopies(from, to string) {
	r.t.Helper()
	eventually(r.t, func() error { return equal("entries yet to reach "+to, r.in(from).backlogTo(to, r.topic), 0) })
}

func scattered(count, among int) []int {
	return slices.Sorted(slices.Values(rand.New(rand.NewPCG(1, 2)).Perm(among)[:count]))
}

// together runs subtests at once, without waiting for a place among the parallel tests.
func together(t *testing.T, tests map[string]func(*testing.T)) {
	var running sync.WaitGroup
	for name, test := range tests {
		running.Go(func() { t.Run(name, test) })
	}
	running.Wait()
}

func TestAcksFollowTheConsumer(t *testing.T) {
	t.Parallel()
	d := up(t, "--rtt", "80ms")
	tests := map[string]func(*testing.T){
		"a slow consumer with a long queue": d.slowConsumerMoves,
		"a consumer in the other region":    d.attachedConsumerIsRelieved,
		"seek, skip and unsubscribe":        d.operatorIsFollowed,
	}
	for name, mode := range map[string]pulsar.SubscriptionType{
		"Exclusive": pulsar.Exclusive, "Shared": pulsar.Shared, "Failover": pulsar.Failover, "Key_Shared": pulsar.KeyShared,
	} {
		tests["batches on partitions, "+name] = func(t *testing.T) { d.batchesFollow(d.replicatedSubscription(t, name, mode)) }
	}
	together(t, tests)
	t.Run("with one region cut off and another killed", d.acksOutliveTheirRegion)
}

func (d *deployment) batchesFollow(r *replicatedSubscription) {
	check(r.t, r.in(west).admin().Topics().Create(topicName(r.t, r.topic), 2))
	r.batched, r.stats = true, "partitioned-stats"
	consumer, left := r.subscribe(west), scattered(20, 300)
	r.send(west, span(0, 200))
	r.send(eu, span(200, 300))
	r.take(consumer, 300, left...)
	r.await(west, func(s *roamingStats) error { return equal("acks have come", s.MsgBacklog <= 20, true) })
	consumer.Close()
	r.awaitSynced(west, south)
	r.expect(south, r.subscribe(south), left, 0)
	r.awaitBacklog(west, 0)
}

// The consumer has been sent far more than it has acked.
func (d *deployment) slowConsumerMoves(t *testing.T) {
	r := d.replicatedSubscription(t, "slow", pulsar.Exclusive)
	consumer := r.subscribe(west)
	r.send(west, span(0, 1000))
	for range 6 {
		_, last := r.take(consumer, 100, span(0, 1000)...)
		check(t, consumer.AckCumulative(last))
	}
	r.awaitBacklog(west, 400)
	consumer.Close()
	r.awaitSynced(west, eu)
	r.expect(eu, r.subscribe(eu), span(600, 1000), 0)
}

func (d *deployment) attachedConsumerIsRelieved(t *testing.T) {
	r := d.replicatedSubscription(t, "attached", pulsar.KeyShared)
	here, there := r.subscribe(west), r.subscribe(eu)
	r.send(west, span(0, 50))
	r.take(there, 50, span(0, 50)...)
	r.await(eu, func(s *roamingStats) error { return equal("unacked", s.UnackedMessages, 50) })
	// The keys that move to this one are held until the first has acked what it has of them.
	second := r.subscribe(eu)
	r.take(here, 50)
	r.await(eu, func(s *roamingStats) error { return equal("unacked", s.UnackedMessages, 0) })
	here.Close()
	r.send(west, span(50, 100))
	r.await(eu, func(s *roamingStats) error { return equal("delivered", s.UnackedMessages, 50) })
	there.Close()
	r.expect(eu, second, span(50, 100), 0)
}

func (d *deployment) operatorIsFollowed(t *testing.T) {
	r := d.replicatedSubscription(t, "operated", pulsar.Exclusive)
	admin := func(region, line string) string {
		args := append([]string{"admin", "--admin-url", r.in(region).HTTP}, strings.Fields(strings.ReplaceAll(line, "TOPIC", r.topic))...)
		return run(t, geminga(t, args...), "").succeeds()
	}
	admin(west, "topics create-subscription TOPIC -s "+subscription)
	r.send(west, span(0, 10))
	check(t, r.in(west).admin().Subscriptions().SkipMessages(topicName(t, r.topic), subscription, 2))
	admin(west, "topics set-replicated-subscription-status TOPIC --enable -s "+subscription)
	r.awaitBacklog(eu, 8)
	status := admin(eu, "topics get-replicated-subscription-status TOPIC -s "+subscription)
	check(t, equal("status", strings.Join(strings.Fields(status), ""), `{"persistent://`+r.topic+`":true}`))

	check(t, r.in(eu).admin().Subscriptions().SkipMessages(topicName(t, r.topic), subscription, 5))
	r.awaitBacklog(south, 3)
	consumer := r.subscribe(south)
	r.expect(south, consumer, span(7, 10), 0)
	r.awaitBacklog(west, 0)
	check(t, r.in(west).admin().Subscriptions().ResetCursorToMessageID(topicName(t, r.topic), subscription, utils.Earliest))
	got, _ := r.take(consumer, 10, span(0, 10)...)
	check(t, equal("replayed", fmt.Sprint(got), fmt.Sprint(span(0, 10))))
	consumer.Close()

	// This one west will never see.
	r.send(eu, []int{10}, func(m *pulsar.ProducerMessage) { m.DisableReplication = true })
	admin(west, "topics unsubscribe TOPIC -s "+subscription)
	r.await(south, func(s *roamingStats) error { return equal("south has it", s != nil, false) })
	r.await(eu, func(s *roamingStats) error { return equal("replicated in eu", s.IsReplicated, false) })
	r.awaitBacklog(eu, 1)
	check(t, equal("a conflict is listed", strings.Contains(admin(eu, "conflicts"), "unsubscribe"), true))

	admin(south, "topics create-subscription TOPIC --replicated -m earliest -s "+subscription)
	r.await(west, func(s *roamingStats) error { return equal("replicated in west", s != nil && s.IsReplicated, true) })
	admin(west, "topics set-replicated-subscription-status TOPIC --disable -s "+subscription)
	r.await(south, func(s *roamingStats) error { return equal("replicated in south", s.IsReplicated, false) })
}

func (d *deployment) acksOutliveTheirRegion(t *testing.T) {
	const total = 10_000
	holes, delayed := d.replicatedSubscription(t, "holes", pulsar.Shared), d.replicatedSubscription(t, "delayed", pulsar.Shared)
	consumer, other := holes.subscribe(west), delayed.subscribe(west)
	holes.awaitSynced(west, south)
	delayed.awaitSynced(west, south)
	d.fault("isolate", south)
	holes.send(south, span(total, total+100))

	delayed.send(west, []int{-1}, func(m *pulsar.ProducerMessage) { m.DeliverAfter = time.Hour })
	delayed.send(west, span(0, 1000))
	delayed.take(other, 1000, scattered(10, 1000)...)
	delayed.awaitBacklog(west, 11)
	delayed.awaitSynced(west, eu)
	delayed.awaitCopies(west, eu)

	holes.send(west, span(0, total))
	holes.awaitCopies(west, eu)
	holes.take(consumer, total, scattered(100, total)...)
	acked := time.Now()
	holes.awaitBacklog(west, 100)
	holes.awaitSynced(west, eu)
	t.Logf("the last ack was confirmed by the other region after %v", time.Since(acked))
	holes.await(west, func(s *roamingStats) error {
		cut := s.AckSync[south]
		return equal("the cut shows", !cut.Synced && cut.SecondsSinceSync != nil && *cut.SecondsSinceSync > *s.AckSync[eu].SecondsSinceSync, true)
	})
	metrics := holes.in(west).get("/metrics")
	check(t, equal("the metric shows it", regexp.MustCompile(`acks_synced\{.*remote_cluster="`+south+`".*/holes"\} 0`).MatchString(metrics), true))
	// The region that is cut off has neither backlog: 100 messages of one topic, and 11 of the other.
	status := run(t, geminga(t, "status", "--url", holes.in(west).HTTP), "").stdout
	check(t, equal("status shows it in "+status, regexp.MustCompile(south+`.* ago \(lacks 111\)\n`).MatchString(status), true))
	d.fault("kill", west)

	moved := holes.subscribe(eu)
	holes.expect(eu, moved, scattered(100, total), 0)
	waiting := delayed.subscribe(eu)
	delayed.expect(eu, waiting, scattered(10, 1000), 1)

	// Turning delays off stands in for the hour.
	check(t, equal("delayed in eu", delayed.in(eu).stats(delayed.topic).Subscriptions[subscription].MsgDelayed, 1))
	check(t, delayed.in(eu).admin().Topics().SetDelayedDelivery(topicName(t, delayed.topic), utils.DelayedDeliveryData{TickTime: 1}))
	delayed.expect(eu, waiting, []int{-1}, 0)

	// South has the dead region's messages and acks only by way of eu.
	d.fault("heal")
	holes.expect(eu, moved, span(total, total+100), 0)
	holes.awaitSynced(eu, south)
	eventually(t, func() error {
		return equal("messages in south", holes.in(south).stats(holes.topic).MsgCounterIn, total+100)
	})
	holes.awaitBacklog(south, 0)

	// West comes back with no client, and learns what was acked without it.
	d.fault("start", west)
	holes.awaitSynced(eu, west)
	holes.awaitCopies(south, west)
	holes.awaitBacklog(west, 0)
}

// Acks that could not be sent outlive the owners at both ends, and go out with no client attached.
func TestAcksSurviveTakeovers(t *testing.T) {
	t.Parallel()
	d, here, there := upTwoOfThree(t)
	r := d.replicatedSubscription(t, "taken-over", pulsar.Shared)
	r.nodes = map[string]node{west: here[0], eu: there[0]}
	consumer, left := r.subscribe(west), scattered(20, 500)
	r.send(west, span(0, 500))
	r.take(consumer, 250, left...)
	r.awaitCopies(west, eu)
	r.awaitSynced(west, eu)

	d.fault("cut", west, eu)
	r.take(consumer, 250, left...)
	r.awaitBacklog(west, 20)
	consumer.Close()
	for region, c := range map[string]cluster{west: here, eu: there} {
		owner := c.owner(r.topic).Name
		d.fault("kill", owner)
		r.nodes[region] = c.without(owner)[0]
	}
	d.fault("heal")
	r.awaitBacklog(eu, 20)
	r.expect(eu, r.subscribe(eu), left, 0)
	r.awaitBacklog(west, 0)
}
