package e2e

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
)

func TestEachOwnerIsKilledUnderLoad(t *testing.T) {
	t.Parallel()
	d, c := upThree(t)
	c[0].deduplicate("public/default", true)
	for _, victim := range c {
		topic := c.topicOn(victim, "public/default/"+victim.Name)
		text := pulsar.NewStringSchema(nil)
		s := c.any().startTypedStream(topic, text)
		live := c.any().follow(topic, "live", true)
		s.advance()

		// It stays down while old clients carry on and new ones come.
		d.fault("kill", victim.Name)
		s.advance()
		rest := c.without(victim.Name).any()
		rest.publish(topic, "from a new producer")
		s.finish().expectExact(rest)
		live.expectExact(s)

		// The schema's ledger can be read without it, and a new one written.
		typed := rest.consumer(pulsar.ConsumerOptions{
			Topic: topic, SubscriptionName: "typed", Schema: text, SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest,
		})
		first, err := typed.Receive(deadline(t))
		check(t, err)
		var value *string
		check(t, first.GetSchemaValue(&value))
		check(t, cmp.Or(equal("the first message", *value, "0"), equal("the size of its version", len(first.SchemaVersion()), 8)))
		typed.Close()
		rest.upload(topic+"-new", "")

		d.fault("start", victim.Name)
		c.awaitAllAlive()
	}
}

func TestRollingRestartHandsOverAndLosesNothing(t *testing.T) {
	t.Parallel()
	d, c := upThree(t)
	live := map[*stream]*follower{}
	for _, n := range c {
		s := c.any().startStream(c.topicOn(n, "public/default/"+n.Name))
		live[s] = c.any().follow(s.topic, "live", true)
	}
	for _, n := range c {
		d.fault("stop", n.Name)
		for s := range live {
			s.advance()
		}
		for _, heir := range c.without(n.Name) {
			check(t, equal("logs that "+heir.Name+" had to recover", heir.metric("geminga_log_recoveries_total"), 0))
		}
		d.fault("start", n.Name)
		c.awaitAllAlive()
	}
	for s, f := range live {
		c.any().follow(s.topic, subscription, false).expectAll(s.finish())
		f.expectAll(s)
	}
}

// manyProducers is a producer on each of many topics.
type manyProducers []pulsar.Producer

func (n node) manyProducers(prefix string, count int) manyProducers {
	n.t.Helper()
	client, producers := n.client(), make(manyProducers, count)
	inParallel(n.t, count, 32, func(i int) (err error) {
		options := pulsar.ProducerOptions{Topic: fmt.Sprint(prefix, i), DisableBatching: true, SendTimeout: -1}
		producers[i], err = whenReady(func() (pulsar.Producer, error) { return client.CreateProducer(options) })
		return err
	})
	return producers
}

// write returns once every topic has a receipt.
func (c manyProducers) write(t testing.TB, text string) {
	t.Helper()
	ctx, receipts := deadline(t), make(chan error, len(c))
	for _, producer := range c {
		producer.SendAsync(context.Background(), &pulsar.ProducerMessage{Payload: []byte(text)},
			func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { receipts <- err })
	}
	for i := range c {
		select {
		case err := <-receipts:
			check(t, err)
		case <-ctx.Done():
			t.Fatalf("only %d of %d topics have a receipt for %q", i, len(c), text)
		}
	}
}

func inParallel(t testing.TB, count, width int, act func(i int) error) {
	t.Helper()
	errs := make([]error, width)
	var lanes sync.WaitGroup
	for lane := range width {
		lanes.Go(func() {
			for i := lane; i < count && errs[lane] == nil; i += width {
				errs[lane] = act(i)
			}
		})
	}
	lanes.Wait()
	check(t, cmp.Or(errs...))
}

// It keeps the cores busy, and a node that gets none of them for long gives up its bundles. So it runs alone.
func TestThousandActiveTopicsOutliveANode(t *testing.T) {
	d, c := upThree(t)
	c[0].deduplicate("public/default", true)
	check(t, c[0].admin().Namespaces().SetRetention("public/default", utils.NewRetentionPolicies(-1, -1)))
	victim := c.owner("public/default/crowd-0").Name
	rest := c.without(victim).any() // the benchmark says why not all three
	topics := rest.manyProducers("public/default/crowd-", 1000)
	topics.write(t, "before")
	d.fault("kill", victim)
	topics.write(t, "after")

	client, ctx := rest.client(), deadline(t)
	inParallel(t, len(topics), 32, func(i int) error {
		options := pulsar.ReaderOptions{Topic: topics[i].Topic(), StartMessageID: pulsar.EarliestMessageID(), ReceiverQueueSize: 2}
		reader, err := whenReady(func() (pulsar.Reader, error) { return client.CreateReader(options) })
		if err != nil {
			return err
		}
		defer reader.Close()
		for _, want := range []string{"before", "after"} {
			if message, err := reader.Next(ctx); err != nil || string(message.Payload()) != want {
				return fmt.Errorf("%s lacks %q: %w", reader.Topic(), want, err)
			}
		}
		return nil
	})
}

// The stream stays connected to the paused owner, which wakes to a socket full of messages and
// a ledger that it believes open. A receipt for one of those would be a message lost.
func TestPausedOwnerWritesNothingWhenItWakes(t *testing.T) {
	t.Parallel()
	d, c := upThree(t)
	c[0].deduplicate("public/default", true)
	s := c.any().startStream("public/default/paused")
	sleeper := c.owner(s.topic)
	rest := c.without(sleeper.Name)

	d.fault("pause", sleeper.Name)
	within(t, patience, pollSlow, func() error { return equal("bundles of "+sleeper.Name, rest[0].nodesByName()[sleeper.Name].Bundles, 0) })
	rest.any().publish(s.topic, "through the new owner")
	closed := rest[0].ledgers(s.topic)[0]
	check(t, equal("state of the sleeper's ledger", closed.State, "CLOSED"))

	d.fault("resume", sleeper.Name)
	s.advance()
	s.finish().expectExact(c.any())
	check(t, equal("entries in the sleeper's ledger", rest[0].ledgers(s.topic)[0].Entries, closed.Entries))
}

func TestIsolatedNodeClosesItsClients(t *testing.T) {
	t.Parallel()
	d, c := upThree(t)
	c[0].deduplicate("public/default", true)
	s := c.any().startStream("public/default/isolated")
	// A consumer sends nothing that could fail, so it moves only if it is closed.
	idle := c.any().follow(s.topic, "idle", false)
	outcast := c.owner(s.topic)

	d.fault("isolate", outcast.Name)
	s.advance()
	idle.expectExact(s.finish())
	if _, err := outcast.request(http.MethodGet, "/admin/v2/brokers/health"); err == nil || !strings.Contains(err.Error(), "cut off") {
		t.Errorf("the health of the isolated node: %v", err)
	}

	d.fault("heal")
	c.awaitAllAlive()
	s.expectExact(outcast)
	outcast.publish(c.topicOn(outcast, "public/default/back"), "it owns topics again")
}

func TestOneWayCuts(t *testing.T) {
	t.Parallel()
	for name, cuts := range map[string][][2]int{ // node 0 is the owner
		"the owner is not heard":           {{0, 1}, {0, 2}},
		"the owner hears nothing":          {{1, 0}, {2, 0}},
		"one node does not hear the owner": {{0, 1}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d, c := upThree(t)
			c[0].deduplicate("public/default", true)
			s := c.any().startStream("public/default/one-way")
			owner := c.owner(s.topic)
			names := append([]string{owner.Name}, c.without(owner.Name).names()...)
			for _, cut := range cuts {
				run(t, geminga(t, "fault", "--dir", d.dir, "cut", "--one-way", names[cut[0]], names[cut[1]]), "").succeeds()
			}
			// At the stream's pace, that outlasts the timeouts of gossip, elections and leases.
			s.awaitReceipts(s.sent.Load() + 2500)

			d.fault("heal")
			c.awaitAllAlive()
			s.advance()
			s.finish().expectExact(c.any())
			c[0].awaitAllCopies()
		})
	}
}

func TestWholeRegionIsKilledThenWiped(t *testing.T) {
	t.Parallel()
	d, c := upThree(t)
	c[0].deduplicate("public/default", true)
	s := c.any().startStream("public/default/outage")
	d.fault("kill", west)

	waits := func(remark string) {
		t.Helper()
		if !strings.Contains(remark, c[0].Name+" runs, but cannot serve until") {
			t.Fatalf("starting one node said %q", remark)
		}
		d.fault("stop", c[0].Name) // which fails unless the node ends by itself, with status 0
	}
	waits(run(t, geminga(t, "fault", "--dir", d.dir, "start", c[0].Name), "").succeeds())
	d.fault("start", c[0].Name, c[1].Name)
	s.advance()
	s.finish().expectExact(c[:2].any())

	run(t, geminga(t, "fault", "--dir", d.dir, "wipe", west), "").fails(1, "while it runs")
	d.fault("stop", west)
	d.fault("wipe", west)
	waits(d.fault("start", c[0].Name))
	check(t, equal("remark", d.fault("start", west), ""))
	c.awaitAllAlive()
	check(t, equal("ledgers of a topic that was wiped", len(c[0].ledgers("public/global")), 0))
	c.any().publish("public/default/anew", "a")
	c.any().expect("public/default/anew", "a")
}
