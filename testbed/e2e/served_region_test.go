package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/ports"
)

// servedRegion is a region that is run as in production: `geminga serve` for each node, with one file for all.
type servedRegion struct {
	t       testing.TB
	dir     string
	nodes   map[string]node
	daemons map[string]*daemon
	file    string
}

const oneRegion = `
region: us-west
bootstrap: {tenants: [{name: public}], namespaces: [{name: public/default}]}
nodes:
`

// form starts nodes that are each described by a name and more keys, such as "a, roles: [bookie]".
func form(t testing.TB, entries ...string) *servedRegion {
	t.Helper()
	f := &servedRegion{t: t, dir: t.TempDir(), nodes: map[string]node{}, daemons: map[string]*daemon{}, file: oneRegion}
	f.start(f.list(entries...)...)
	return f
}

// list adds nodes to the file.
func (f *servedRegion) list(entries ...string) (names []string) {
	f.t.Helper()
	for _, entry := range entries {
		block, err := ports.ClaimAny()
		check(f.t, err)
		f.t.Cleanup(block.Release)
		name, _, _ := strings.Cut(entry, ",")
		first := block.First
		f.file += fmt.Sprintf("- {name: %s, host: 127.0.0.1, pulsar: %d, http: %d, node: %d, geo: %d}\n", entry, first, first+1, first+2, first+3)
		f.nodes[name] = node{Name: name, Pulsar: "pulsar://" + ports.Address(first), HTTP: "http://" + ports.Address(first+1), t: f.t}
		names = append(names, name)
	}
	check(f.t, os.WriteFile(filepath.Join(f.dir, "region.yaml"), []byte(f.file), 0o600))
	return names
}

// launch does not wait for the node to serve.
func (f *servedRegion) launch(name string) *daemon {
	f.daemons[name] = launch(f.t, geminga(f.t, "serve", "--config", filepath.Join(f.dir, "region.yaml"), "--node", name, "--dir", filepath.Join(f.dir, name)))
	return f.daemons[name]
}

func (f *servedRegion) start(names ...string) {
	f.t.Helper()
	for _, name := range names {
		f.launch(name)
	}
	for _, name := range names {
		d := f.daemons[name]
		d.await(func() error { return equal(name+" serves", strings.Contains(d.printed(), name+" serves "), true) })
	}
}

func (f *servedRegion) cluster(names ...string) (c cluster) {
	for _, name := range names {
		c = append(c, f.nodes[name])
	}
	return c
}

func TestRolesAndRacks(t *testing.T) {
	t.Parallel()
	f := form(t, "meta, roles: [metadata]", "front-1, roles: [broker]", "front-2, roles: [broker]",
		"a1, rack: a, roles: [bookie]", "a2, rack: a, roles: [bookie]", "b, rack: b, roles: [bookie]", "c, rack: c, roles: [bookie]")
	all, brokers := f.cluster("meta", "front-1", "front-2", "a1", "a2", "b", "c"), f.cluster("front-1", "front-2")
	all.awaitAllAlive()
	brokers[0].deduplicate("public/default", true)
	s := brokers.any().startStream("public/default/roles")
	brokers.any().manyProducers("public/default/racks-", 20).write(t, "a")
	for _, n := range brokers {
		n.awaitShare(n.Name, 1)
	}

	for _, n := range all {
		info := n.nodesByName()[n.Name]
		broker, bookie := strings.HasPrefix(n.Name, "front"), info.Rack != ""
		_, err := os.Stat(filepath.Join(f.dir, n.Name, "ledgers"))
		_, metadataErr := os.Stat(filepath.Join(f.dir, n.Name, "metadata"))
		check(t, cmp.Or(
			equal(n.Name+" is a broker", info.Broker, broker), equal(n.Name+" has bundles", info.Bundles > 0, broker),
			equal(n.Name+" is a bookie", info.Bookie, bookie), equal(n.Name+" keeps ledgers", err == nil, bookie),
			equal(n.Name+" keeps metadata", metadataErr == nil, n.Name == "meta"),
			equal("subscriptions through "+n.Name, len(n.stats(s.topic).Subscriptions), 1),
		))
		n.metric("go_goroutines")
		region, err := n.admin().Clusters().Get(west)
		check(t, cmp.Or(err, equal("the region's address at "+n.Name, region.BrokerServiceURL, brokers.any().Pulsar)))
	}
	for _, l := range brokers[0].ledgers("") {
		var placement struct {
			Properties struct{ Racks map[string]string }
		}
		check(t, json.Unmarshal([]byte(l.Metadata[placementKey]), &placement))
		var racks []string
		for _, member := range l.Members {
			racks = append(racks, placement.Properties.Racks[member])
		}
		check(t, sameSet(fmt.Sprintf("racks of %+v", l), racks, []string{"a", "b", "c"}))
	}

	for _, name := range []string{"b", brokers.owner(s.topic).Name} {
		f.daemons[name].Kill()
		s.advance()
	}
	s.finish().expectExact(brokers.any())
}

func TestNodeThatIsAddedGetsItsShare(t *testing.T) {
	t.Parallel()
	f := form(t, "a", "b", "c")
	c := f.cluster("a", "b", "c")
	c.awaitAllAlive()
	check(t, c[0].admin().Namespaces().CreateNsWithNumBundles("public/wide", 16))
	c[0].subscribe("public/wide/any").Close()

	f.start(f.list("d")...) // the others go on with the list that they read
	c = f.cluster("a", "b", "c", "d")
	c[0].awaitShare("d", 3)
	topic := c.topicOn(c[3], "public/wide/new")
	c[0].publish(topic, "a")
	c[1].expect(topic, "a")
}

func TestTooFewBookies(t *testing.T) {
	t.Parallel()
	f := form(t, "front, roles: [broker, metadata]", "a, roles: [bookie]", "b, roles: [bookie]", "c, roles: [bookie]")
	f.cluster("front", "a", "b", "c").awaitAllAlive()
	n := f.nodes["front"]
	n.deduplicate("public/default", true)
	const kept, doomed = "public/default/kept", "public/default/doomed"
	texts := numbered("message", 100, 1000)
	n.subscribe(kept).Close()
	n.publish(kept, texts...)
	n.publish(doomed, "a")
	n.awaitAllCopies()
	check(t, n.admin().Topics().Unload(topicName(t, kept))) // so that reads come from a bookie, not the cache
	s := n.startStream("public/default/busy")

	f.daemons["a"].Kill()
	f.daemons["b"].Kill()
	n.awaitRefusal(kept, "too few bookies")
	n.ackAll(kept, texts)
	_, err := n.request(http.MethodDelete, "/admin/v2/persistent/"+doomed)
	check(t, err)

	f.start("a")
	s.advance()
	s.finish().expectExact(n)
	check(t, n.admin().Topics().Unload(topicName(t, kept)))
	n.publish(kept, "the next")
	n.expect(kept, "the next")
}

// awaitRefusal waits until a new producer is refused with a code that clients retry, and with the cause.
func (n node) awaitRefusal(topic string, cause ...string) {
	n.t.Helper()
	client := n.client()
	within(n.t, patience, pollSlow, func() error {
		producer, err := client.CreateProducer(pulsar.ProducerOptions{Topic: topic})
		if err == nil {
			producer.Close()
			return fmt.Errorf("%s takes producers", topic)
		}
		if slices.ContainsFunc(append(cause, "ServiceNotReady"), func(words string) bool { return !strings.Contains(err.Error(), words) }) {
			return fmt.Errorf("the refusal is %q, want a retriable one that has %q", err, cause)
		}
		return nil
	})
}

// ackAll checks that these are the subscription's next messages, and waits for each ack's receipt.
func (n node) ackAll(topic string, texts []string) {
	n.t.Helper()
	consumer := n.consumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: subscription, AckWithResponse: true})
	defer consumer.Close()
	ctx := deadline(n.t)
	for i, want := range texts {
		message, err := consumer.Receive(ctx)
		check(n.t, err)
		if got := string(message.Payload()); got != want {
			n.t.Fatalf("message %d is %.40q, want %.40q", i, got, want)
		}
		check(n.t, consumer.Ack(message))
	}
}
