package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/apache/pulsar-client-go/pulsaradmin"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/testbed"
)

const (
	west  = "us-west"
	eu    = "eu-central"
	south = "ap-south"
)

var regions = []string{west, eu, south}

// deployment is a running `geminga up`.
type deployment struct {
	*daemon
	dir string
}

// node is an entry of testbed.json.
type node struct {
	Name, Pulsar, HTTP, Dir string
	PID                     int

	t       testing.TB
	options *pulsar.ClientOptions // what its clients start from, if not the defaults
}

// up starts a new deployment on free ports.
func up(t testing.TB, args ...string) *deployment {
	t.Helper()
	return upWith(t, nil, args...)
}

// nodeSlots keeps the tests that run at once from starting so many nodes that they starve each other of their leases.
var (
	maxNodes  = int64(8 * runtime.GOMAXPROCS(0))
	nodeSlots = semaphore.NewWeighted(maxNodes)
	holders   sync.Map // the tests that hold slots, which would wait for themselves if they asked again
)

func reserveNodes(t testing.TB, args []string) {
	test, _, _ := strings.Cut(t.Name(), "/")
	if _, holds := holders.LoadOrStore(test, true); holds {
		return
	}
	nodes := int64(len(regions))
	if i := slices.Index(args, "--regions"); i >= 0 {
		nodes = int64(strings.Count(args[i+1], ",") + 1)
	}
	if i := slices.Index(args, "--nodes"); i >= 0 {
		each, _ := strconv.ParseInt(args[i+1], 10, 64) // up refuses what is no number
		nodes = min(nodes*each, maxNodes)
	}
	check(t, nodeSlots.Acquire(t.Context(), nodes))
	t.Cleanup(func() {
		holders.Delete(test)
		nodeSlots.Release(nodes)
	})
}

// upWith is up with settings for the nodes, as variables.
func upWith(t testing.TB, variables []string, args ...string) *deployment {
	t.Helper()
	skipIfShort(t)
	reserveNodes(t, args)
	dir := t.TempDir()
	cmd := geminga(t, append([]string{"up", "--dir", dir, "--base-port", "0"}, args...)...)
	cmd.Env = append(os.Environ(), variables...)
	return startUp(t, dir, cmd)
}

func startUp(t testing.TB, dir string, cmd *exec.Cmd) *deployment {
	t.Helper()
	t.Cleanup(func() {
		logs, _ := filepath.Glob(filepath.Join(dir, "*", "geminga.log"))
		for _, path := range logs {
			if text, _ := os.ReadFile(path); strings.Contains(string(text), "\ngoroutine ") {
				t.Errorf("%s holds a stack trace", path)
			}
			if t.Failed() {
				logTail(t, path)
			}
		}
	})
	d := &deployment{launch(t, cmd), dir}
	d.await(func() error {
		// A file left by a killed run is gone by the time that anything is printed.
		if !strings.Contains(d.printed(), "Ctrl-C") {
			return fmt.Errorf("it printed only %q", d.printed())
		}
		_, err := os.Stat(filepath.Join(dir, "testbed.json"))
		return err
	})
	return d
}

// in returns a region's only node.
func (d *deployment) in(region string) node {
	d.t.Helper()
	nodes := d.cluster(region)
	check(d.t, equal("nodes in "+region, len(nodes), 1))
	return nodes[0]
}

func (d *deployment) cluster(region string) cluster {
	d.t.Helper()
	text, err := os.ReadFile(filepath.Join(d.dir, "testbed.json"))
	check(d.t, err)
	var manifest struct{ Regions map[string]cluster }
	check(d.t, json.Unmarshal(text, &manifest))
	nodes := manifest.Regions[region]
	for i := range nodes {
		nodes[i].t = d.t
	}
	return nodes
}

func (d *deployment) fault(verb string, targets ...string) (remark string) {
	d.t.Helper()
	remark, err := testbed.Fault(d.t.Context(), d.dir, verb, targets...)
	check(d.t, err)
	return remark
}

// client returns a stock client, which is closed when the test ends.
func (n node) client() pulsar.Client {
	n.t.Helper()
	var options pulsar.ClientOptions
	if n.options != nil {
		options = *n.options
	}
	options.URL, options.Logger, options.MetricsRegisterer = n.Pulsar, log.DefaultNopLogger(), prometheus.NewRegistry()
	client, err := pulsar.NewClient(options)
	check(n.t, err)
	n.t.Cleanup(client.Close)
	return client
}

func (n node) admin() pulsaradmin.Client {
	n.t.Helper()
	admin, err := pulsaradmin.NewClient(&pulsaradmin.Config{WebServiceURL: n.HTTP})
	check(n.t, err)
	return admin
}

func (n node) producer(options pulsar.ProducerOptions) pulsar.Producer {
	n.t.Helper()
	client := n.client()
	producer, err := whenReady(func() (pulsar.Producer, error) { return client.CreateProducer(options) })
	check(n.t, err)
	return producer
}

func (n node) consumer(options pulsar.ConsumerOptions) pulsar.Consumer {
	n.t.Helper()
	client := n.client()
	consumer, err := whenReady(func() (pulsar.Consumer, error) { return client.Subscribe(options) })
	check(n.t, err)
	return consumer
}

// whenReady repeats a call that gets the protocol's "try again", as when a bundle moves just after
// its lookup. The Go client does that by itself only for a producer or consumer that was attached before.
func whenReady[T any](call func() (T, error)) (T, error) {
	for end := time.Now().Add(patience); ; time.Sleep(pollSlow) {
		if value, err := call(); err == nil || !strings.Contains(err.Error(), "ServiceNotReady") || time.Now().After(end) {
			return value, err
		}
	}
}

// publish sends each text as an entry of its own, and waits for its receipt.
func (n node) publish(topic string, texts ...string) {
	n.t.Helper()
	producer := n.producer(pulsar.ProducerOptions{Topic: topic, DisableBatching: true})
	defer producer.Close()
	for _, text := range texts {
		_, err := producer.Send(deadline(n.t), &pulsar.ProducerMessage{Payload: []byte(text)})
		check(n.t, err)
	}
}

// subscription is the name under which the tests read.
const subscription = "test"

func (n node) subscribe(topic string) pulsar.Consumer {
	n.t.Helper()
	return n.consumer(pulsar.ConsumerOptions{
		Topic: topic, SubscriptionName: subscription, SubscriptionInitialPosition: pulsar.SubscriptionPositionEarliest,
	})
}

// retain makes the subscription in every region, so that nothing is trimmed before the test reads it.
func (d *deployment) retain(topic string) {
	d.t.Helper()
	for _, region := range regions {
		d.in(region).subscribe(topic).Close()
	}
}

// expect checks that these are the subscription's next messages. It acks none.
func (n node) expect(topic string, texts ...string) {
	n.t.Helper()
	consumer := n.subscribe(topic)
	defer consumer.Close()
	receive := firstDeliveries(n.t, consumer)
	for i, want := range texts {
		message, err := receive()
		if err != nil {
			n.t.Fatalf("%s: waiting for %q: %v", n.Name, want, err)
		}
		check(n.t, equal(fmt.Sprintf("message %d in %s", i, n.Name), string(message.Payload()), want))
	}
}

// firstDeliveries passes over what a consumer gets again because its topic moved. A message that is
// stored twice has two ids, and is not passed over.
func firstDeliveries(t testing.TB, consumer pulsar.Consumer) (receive func() (pulsar.Message, error)) {
	ctx, seen := deadline(t), map[string]bool{}
	return func() (pulsar.Message, error) {
		for {
			message, err := consumer.Receive(ctx)
			if err != nil {
				return nil, err
			}
			if id := fmt.Sprint(message.Topic(), message.ID(), message.ID().BatchIdx()); !seen[id] {
				seen[id] = true
				return message, nil
			}
		}
	}
}

func topicName(t testing.TB, topic string) utils.TopicName {
	t.Helper()
	name, err := utils.GetTopicName(topic)
	check(t, err)
	return *name
}

func (n node) stats(topic string) utils.TopicStats {
	n.t.Helper()
	stats, err := n.admin().Topics().GetStats(topicName(n.t, topic))
	check(n.t, err)
	return stats
}

// backlogTo counts the entries that a region has yet to confirm.
func (n node) backlogTo(region, topic string) int64 {
	n.t.Helper()
	peer, ok := n.stats(topic).Replication[region]
	if !ok {
		n.t.Fatalf("%s does not replicate %s to %s", n.Name, topic, region)
	}
	return peer.ReplicationBacklog
}

func (n node) get(path string) string {
	n.t.Helper()
	body, err := n.request(http.MethodGet, path)
	check(n.t, err)
	return body
}

// request returns an error for any answer but success.
func (n node) request(method, path string) (string, error) {
	request, err := http.NewRequestWithContext(n.t.Context(), method, n.HTTP+path, nil)
	if err != nil {
		return "", err
	}
	client := http.Client{Timeout: time.Minute, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode >= http.StatusMultipleChoices {
		return "", fmt.Errorf("%s %s on %s: %s: %.400s", method, path, n.Name, response.Status, body)
	}
	return string(body), err
}
