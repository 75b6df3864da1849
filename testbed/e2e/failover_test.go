package e2e

import (
	"context"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

const movedNamespace = "public/global"

func (n node) failover(words string) result {
	n.t.Helper()
	return n.command("failover "+movedNamespace+" "+words, "")
}

// movingConsumer is a consumer that stays open through every move, and notes which numbers it has had.
type movingConsumer struct {
	pulsar.Consumer
	mu   sync.Mutex
	seen map[int64]int
	next int64 // the lowest number that has not come
}

func (n node) startMovingConsumer(options pulsar.ConsumerOptions, prepare func(pulsar.Consumer)) *movingConsumer {
	n.t.Helper()
	options.SubscriptionInitialPosition = pulsar.SubscriptionPositionEarliest
	m := &movingConsumer{Consumer: n.consumer(options), seen: map[int64]int{}}
	if prepare != nil {
		prepare(m.Consumer)
	}
	ack := m.Ack
	if options.Type == pulsar.Exclusive {
		ack = m.AckCumulative
	}
	ctx, cancel := context.WithCancel(context.Background())
	var reading sync.WaitGroup
	reading.Go(func() {
		for message, err := m.Receive(ctx); err == nil; message, err = m.Receive(ctx) {
			number, _ := strconv.ParseInt(string(message.Payload()), 10, 64)
			m.mu.Lock()
			for m.seen[number]++; m.seen[m.next] > 0; {
				m.next++
			}
			m.mu.Unlock()
			_ = ack(message) // if it is lost, the message comes again
		}
	})
	n.t.Cleanup(func() { cancel(); reading.Wait() })
	return m
}

func (m *movingConsumer) await(t testing.TB, count int64) {
	t.Helper()
	eventually(t, func() error {
		m.mu.Lock()
		defer m.mu.Unlock()
		if m.next < count {
			return fmt.Errorf("%s has %d of %d messages, and lacks number %d", m.Subscription(), len(m.seen), count, m.next)
		}
		return nil
	})
}

// awaitClients waits until a topic's clients are all in one region.
func (d *deployment) awaitClients(topic, home string, producers, consumers int) {
	d.t.Helper()
	for _, region := range regions {
		want := "0 0"
		if region == home {
			want = fmt.Sprint(producers, consumers)
		}
		eventually(d.t, func() error {
			stats, attached := d.cluster(region).any().stats(topic), 0
			for _, s := range stats.Subscriptions {
				attached += len(s.Consumers)
			}
			return equal("producers and consumers in "+region, fmt.Sprint(len(stats.Publishers), attached), want)
		})
	}
}

// Of two regions, one has the lower ledger ids. So moves in both directions meet every client's duplicate filter.
func TestFailoverMovesRunningClientsAndBringsThemBack(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/orders"
	d := up(t, "--rtt", "20ms")
	home := d.in(west)
	home.deduplicate(movedNamespace, true)
	s := home.startStream(topic)
	overHTTP := home
	overHTTP.Pulsar = home.HTTP
	movers := []*movingConsumer{
		home.startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "cumulative", ReplicateSubscriptionState: true}, nil),
		home.startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "shared", Type: pulsar.Shared}, nil),
		overHTTP.startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "keyed", Type: pulsar.KeyShared}, nil),
		home.startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "sought", StartMessageIDInclusive: true}, func(c pulsar.Consumer) {
			first, err := c.Receive(deadline(t))
			check(t, err)
			check(t, c.Seek(first.ID()))
		}),
	}
	for _, step := range []struct{ asked, words, home string }{
		{south, "--from us-west --to eu-central --dry-run", west},
		{south, "--from us-west --to eu-central", eu},
		{eu, "--from us-west --to eu-central", eu},
		{west, "--from us-west --to eu-central --undo", west},
		{west, "--from us-west --to ap-south", south},
		{eu, "--from ap-south --to eu-central", eu},
		{eu, "--from eu-central --to us-west", west},
	} {
		t.Log(step.words, "\n"+d.in(step.asked).failover(step.words).succeeds())
		s.advance()
		for _, m := range movers {
			m.await(t, s.sent.Load())
		}
		d.awaitClients(topic, step.home, 1, len(movers))
	}
	s.finish()
	for _, m := range movers {
		m.await(t, s.sent.Load())
	}
	// The subscription that nobody has read from has moved with the others.
	s.expectExact(home)
}

func TestFailoverHandsOverWhatProducersRelyOn(t *testing.T) {
	t.Parallel()
	const topic, partitioned = movedNamespace + "/ledger", movedNamespace + "/spread"
	d, here, there := upTwoOfThree(t)
	source := here.any()
	source.deduplicate(movedNamespace, true)
	source.adminCommand("topics create-partitioned-topic " + partitioned + " -p 5")
	source.subscribe(topic).Close()
	source.subscribe(partitioned).Close()
	send := func(p pulsar.Producer, sequence int64) pulsar.MessageID {
		id, err := p.Send(deadline(t), &pulsar.ProducerMessage{Payload: fmt.Append(nil, sequence), SequenceID: &sequence})
		check(t, err)
		return id
	}
	options := pulsar.ProducerOptions{Topic: topic, Name: "clerk", DisableBatching: true, ProducerAccessMode: pulsar.ProducerAccessModeExclusive}
	source.producer(options).Close()
	clerk := source.producer(options)
	first := send(clerk, 7)
	texts := numbered("spread", 20, 10)
	source.publish(partitioned, texts[:10]...)

	there.any().failover("--from us-west --to eu-central").succeeds()
	check(t, equal("the entry of a repeated message", send(clerk, 7).EntryID(), -1))
	send(clerk, 8)
	source.publish(partitioned, texts[10:]...)
	check(t, equal("producers in "+eu, len(there.any().stats(topic).Publishers), 1))
	source.expect(topic, "7", "8")
	source.expectInAnyOrder(partitioned, texts...)

	reader, err := source.client().CreateReader(pulsar.ReaderOptions{Topic: topic, StartMessageID: first})
	check(t, err)
	next, err := reader.Next(deadline(t))
	check(t, err)
	check(t, equal("the message after an id from before the move", string(next.Payload()), "8"))
	reader.Close()
	d.fault("kill", there.owner(topic).Name)
	check(t, equal("the entry of a repeated message, after a takeover", send(clerk, 7).EntryID(), -1))
}

func TestFailoverChecksTheTargetFirst(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/orders"
	d := up(t)
	source, target := d.in(west), d.in(eu)
	refused := func(words ...string) {
		t.Helper()
		var r result
		eventually(t, func() error {
			r = source.failover("--from us-west --to eu-central --dry-run")
			for _, word := range words {
				if !strings.Contains(r.stdout, word) {
					return fmt.Errorf("the checks lack %q:\n%s%s", word, r.stdout, r.stderr)
				}
			}
			return nil
		})
		source.failover("--from us-west --to eu-central").fails(1, "Nothing was moved")
	}
	source.failover("--from us-west").fails(2, "--from and --to")
	source.failover("--from us-west --to mars").fails(1, `not served in region "mars"`)
	source.failover("--from us-west --to us-west").fails(1, "the same region")

	source.subscribe(topic).Close()
	rival := target.subscribe(topic)
	named := pulsar.ProducerOptions{Topic: topic, Name: "till"}
	source.producer(named)
	namesake := target.producer(named)
	refused(`each have their own subscription "test"`, `producer "till"`)
	namesake.Close()

	target.adminCommand("topicPolicies set-backlog-quota " + topic + " --limit 1 --policy producer_exception")
	source.publish(topic, "one", "two")
	refused("failed", "quotas", "backlog quota exceeded")
	check(t, rival.Unsubscribe())
	target.adminCommand("topicPolicies remove-backlog-quota " + topic)

	source.adminCommand("topicPolicies set-replication-clusters " + topic + " -c us-west")
	refused("is in use, and not replicated to eu-central")
	source.adminCommand("topicPolicies remove-replication-clusters " + topic)

	d.fault("cut", west, eu)
	refused("failed", "link")
	d.fault("heal")
	eventually(t, func() error {
		r := source.failover("--from us-west --to eu-central --dry-run")
		return equal("exit code with "+r.stdout, r.code, 0)
	})
	d.awaitClients(topic, west, 1, 0)
}

func TestAnInterruptedFailoverEndsByItselfOrIsCalledOff(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/orders"
	d := up(t)
	source := d.in(west)
	source.deduplicate(movedNamespace, true)
	s := source.startStream(topic)
	m := source.startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "shared", Type: pulsar.Shared}, nil)

	// Copying is slowed so that the move cannot end, and then the node that leads it is killed.
	interrupt := func() {
		t.Helper()
		source.adminCommand("namespaces set-replicator-dispatch-rate " + movedNamespace + " --msg-dispatch-rate 1")
		s.advance()
		command := launch(t, geminga(t, "failover", movedNamespace, "--from", west, "--to", eu, "--url", d.in(south).HTTP))
		eventually(t, func() error {
			state, err := source.request(http.MethodGet, "/geminga/v1/failover/"+movedNamespace)
			if err == nil && (!strings.Contains(state, `"under"`) || len(source.stats(topic).Publishers) > 0) {
				err = fmt.Errorf("the move is at %s, and the command printed %s", state, command.printed())
			}
			return err
		})
		d.fault("kill", south)
		source.adminCommand("namespaces remove-replicator-dispatch-rate " + movedNamespace)
	}
	interrupt()
	source.failover("--undo").succeeds()
	d.fault("start", south)
	s.advance()
	d.awaitClients(topic, west, 1, 1)

	interrupt()
	s.advance()
	d.fault("start", south)
	d.awaitClients(topic, eu, 1, 1)
	if out := source.command("status", "").stdout; !strings.Contains(out, "us-west to eu-central  done") {
		t.Errorf("the status does not show the move:\n%s", out)
	}
	m.await(t, s.finish().sent.Load())
	s.expectExact(source)
}

func TestForcedFailoverServesTheClientsOfALostRegion(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/orders"
	d := up(t)
	d.in(west).adminCommand("namespaces set-remote-acks " + movedNamespace + " --regions 2")
	door := openFront(t, d.in(west))
	s := door.startStream(topic)
	m := door.startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "cumulative", ReplicateSubscriptionState: true}, nil)
	s.advance()
	m.await(t, s.sent.Load())
	d.in(west).adminCommand("namespaces set-remote-acks " + movedNamespace + " --regions 1")
	eventually(t, func() error {
		_, known := d.in(eu).stats(topic).Subscriptions["cumulative"]
		return equal("eu-central knows the subscription", known, true)
	})

	d.fault("kill", west)
	d.in(eu).failover("--from us-west --to eu-central --force").succeeds()
	door.point(d.in(eu))
	s.advance()
	m.await(t, s.sent.Load())

	// The region comes back, learns that it has been left, and then gets its clients again.
	d.fault("start", west)
	eventually(t, func() error {
		return equal("moves known in us-west", strings.Contains(d.in(west).get("/geminga/v1/failover/"+movedNamespace), `"us-west":"eu-central"`), true)
	})
	door.point(d.in(west))
	eventually(t, func() error {
		r := d.in(eu).failover("--undo")
		return equal("exit code with "+r.stdout+r.stderr, r.code, 0)
	})
	s.advance()
	d.awaitClients(topic, west, 1, 1)
	m.await(t, s.finish().sent.Load())
}
