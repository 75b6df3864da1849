package broker_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/backoff"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tier"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// What the tests of policies have in common.

const (
	checkInterval = 20 * time.Millisecond
	// smallLedger lets a test see disk come back, since only whole ledgers are trimmed.
	smallLedger = 16 << 10
)

// policyBroker is a broker with no retention, small ledgers and frequent checks of its policies.
type policyBroker struct{ *region }

func startPolicyBroker(t *testing.T) policyBroker {
	t.Helper()
	return startPolicyRegions(t, "test")[0]
}

// startPolicyRegions starts regions of one node each, which all replicate the namespace public/default.
func startPolicyRegions(t *testing.T, regions ...string) []policyBroker {
	t.Helper()
	return startTunedRegions(t, func(*storage.Options) {}, regions...)
}

func startTunedRegions(t *testing.T, tune func(*storage.Options), regions ...string) (all []policyBroker) {
	t.Helper()
	t.Parallel()
	var options []broker.Options
	seed := policy.Seed{Tenants: []policy.Tenant{{Name: "public"}}, Namespaces: []policy.Namespace{{Name: public, Regions: regions, Replication: regions}}}
	for _, name := range regions {
		o := policyBrokerOptions(t, name, name+"-1", cluster.Metadata{}, tune)
		options = append(options, o)
		seed.Regions = append(seed.Regions, policy.Region{Name: name, Pulsar: o.Node.Self().Pulsar, Geo: []string{o.Links.ListenAddress()}})
	}
	for _, o := range options {
		check(t, o.Catalog.Seed(t.Context(), seed))
		all = append(all, servePolicyBroker(t, o))
	}
	return all
}

// startPolicyNodes starts the nodes n0, n1 and so on of one region.
func startPolicyNodes(t *testing.T, count int) (all []policyBroker) {
	t.Helper()
	t.Parallel()
	var metadata cluster.Metadata
	for i := range count {
		o := policyBrokerOptions(t, "test", fmt.Sprint("n", i), metadata)
		if i == 0 {
			metadata.Members = map[string]string{"n0": o.Node.Self().Address}
		}
		check(t, o.Catalog.Seed(t.Context(), policy.Seed{Tenants: []policy.Tenant{{Name: "public"}}, Namespaces: []policy.Namespace{{Name: public}}}))
		all = append(all, servePolicyBroker(t, o))
	}
	for _, g := range all {
		regiontest.Eventually(t, "the nodes know each other", func() bool { return len(g.options.Node.Members()) == count })
	}
	return all
}

func policyBrokerOptions(t *testing.T, region, node string, metadata cluster.Metadata, tune ...func(*storage.Options)) broker.Options {
	tier.Full(t)
	ctx, logger := t.Context(), slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	listen := func() net.Listener { return must(net.Listen("tcp", "127.0.0.1:0")) }
	o, port := broker.Options{Logger: logger, Pulsar: listen(), HTTP: listen()}, listen()
	o.SetPolicyInterval(checkInterval)
	o.Node = must(cluster.Join(ctx, cluster.Options{
		Region: region, Listener: port, Metadata: metadata, Dir: t.TempDir(), Logger: slog.New(slog.DiscardHandler),
		Self: cluster.Member{
			Name: node, Address: port.Addr().String(), Broker: true, Bookie: true,
			Pulsar: "pulsar://" + o.Pulsar.Addr().String(), HTTP: "http://" + o.HTTP.Addr().String(),
		},
	}))
	t.Cleanup(o.Node.Close)
	disk := storage.Options{Node: o.Node, Dir: t.TempDir(), LedgerSize: smallLedger}
	for _, change := range tune {
		change(&disk)
	}
	o.Storage = must(storage.Open(ctx, disk))
	t.Cleanup(func() { o.Storage.Close() })
	o.Catalog = must(policy.OpenCatalog(ctx, o.Node.Store(), region, logger))
	t.Cleanup(o.Catalog.Close)
	o.Links = must(geo.Start(ctx, geo.Options{Region: region, Node: node, Listen: "127.0.0.1:0", Catalog: o.Catalog, Logger: slog.New(slog.DiscardHandler)}))
	t.Cleanup(func() { o.Links.Close() })
	return o
}

func servePolicyBroker(t *testing.T, o broker.Options) policyBroker {
	r := &region{t: t, options: o, server: must(broker.Start(t.Context(), o))}
	t.Cleanup(func() { r.server.Close(context.Background()) })
	r.client = r.connect(o.Node.Self().Pulsar)
	return policyBroker{r}
}

// setPolicies sets policies of public/default, and returns once the given topics have them.
func (g policyBroker) setPolicies(p policy.Policies, topics ...string) {
	g.t.Helper()
	check(g.t, g.options.Catalog.Namespaces.SetPolicies(g.t.Context(), public, p.Values()))
	for _, name := range topics {
		g.inspect(name)
	}
}

// setTopicPolicy sets a policy of a topic in this region only, from Pulsar's JSON.
func (g policyBroker) setTopicPolicy(name, policy, body string) {
	g.t.Helper()
	if status, reason := g.request(http.MethodPost, topics+name+"/"+policy, body); status != http.StatusNoContent {
		g.t.Fatalf("setting %s: %d %s", policy, status, reason)
	}
}

func (g policyBroker) request(method, path, body string) (status int, reason string) {
	response, err := http.DefaultClient.Do(must(http.NewRequestWithContext(g.t.Context(), method, g.options.Node.Self().HTTP+path, strings.NewReader(body))))
	check(g.t, err)
	defer response.Body.Close()
	var refusal struct{ Reason string }
	_ = json.NewDecoder(response.Body).Decode(&refusal) // only a refusal has one
	return response.StatusCode, refusal.Reason
}

func (g policyBroker) limitTenant(limit policy.TenantLimit, value int64) {
	g.t.Helper()
	check(g.t, g.options.Catalog.Tenants.SetLimit(g.t.Context(), "public", limit, value))
}

// inspect returns a topic's stats, with the fields that Pulsar's do not have.
func (g policyBroker) inspect(name string) (stats stats.Topic) {
	g.t.Helper()
	check(g.t, json.Unmarshal(g.http(http.MethodGet, topics+name+"/stats"), &stats))
	return stats
}

func (g policyBroker) await(what, name string, holds func(stats.Topic) bool) {
	g.t.Helper()
	regiontest.Eventually(g.t, what, func() bool { return holds(g.inspect(name)) })
}

func (g policyBroker) holdsTopic(name string) bool {
	return must(g.options.Storage.HasLog(g.t.Context(), must(names.ParseTopic(name)).LogName()))
}

// checkAfter applies the policies as they will stand after some time.
func (g policyBroker) checkAfter(d time.Duration) {
	g.server.CheckPoliciesAt(g.t.Context(), time.Now().Add(d))
}

// idleSubscription makes the subscription "s", with no consumer.
func (g policyBroker) idleSubscription(name string) {
	g.consumer(pulsar.ConsumerOptions{Topic: name}).Close()
}

// promptProducer returns a producer that sends each message as an entry, and comes back at once when it is closed.
func (g policyBroker) promptProducer(name string) pulsar.Producer {
	g.t.Helper()
	return g.producer(pulsar.ProducerOptions{
		Topic: name, DisableBatching: true, SendTimeout: -1, BackOffPolicyFunc: func() backoff.Policy { return noBackoff{} },
	})
}

type noBackoff struct{}

func (noBackoff) Next() time.Duration       { return checkInterval }
func (noBackoff) IsMaxBackoffReached() bool { return false }
func (noBackoff) Reset()                    {}

// clientLog is what a client has logged. Some refusals show only there. And the Go client
// races with itself if a producer sends just as it reconnects, so a test must know where it stands.
type clientLog struct {
	t    *testing.T
	mu   sync.Mutex
	text strings.Builder
}

// withClientLog returns the same broker, with a client whose log can be waited on.
func (g policyBroker) withClientLog() (policyBroker, *clientLog) {
	r, log := *g.region, &clientLog{t: g.t}
	logger := slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	r.client = must(regiontest.NewStockClient(pulsar.NewClient, pulsar.ClientOptions{URL: g.options.Node.Self().Pulsar, Logger: pulsarlog.NewLoggerWithSlog(logger)}))
	g.t.Cleanup(r.client.Close)
	return policyBroker{&r}, log
}

func (o *clientLog) Write(line []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(line)
}

func (o *clientLog) await(words string) {
	o.t.Helper()
	regiontest.Eventually(o.t, "the client logs "+words, func() bool {
		o.mu.Lock()
		defer o.mu.Unlock()
		return strings.Contains(o.text.String(), words)
	})
}

// What a producer logs as it is turned away, keeps a message for later, and is let back in.
const (
	logsRefusal = "Failed to reconnect to broker"
	logsKeeping = "Skipping write to connection"
	logsReturn  = "Reconnected producer to broker"
)

// producerRefusal returns why a new producer is turned away, if it is.
func (g policyBroker) producerRefusal(name string) error {
	producer, err := g.client.CreateProducer(pulsar.ProducerOptions{Topic: name})
	if err == nil {
		producer.Close()
	}
	return err
}

func (g policyBroker) consumerRefusal(name, subscription string) error {
	consumer, err := g.client.Subscribe(pulsar.ConsumerOptions{Topic: name, SubscriptionName: subscription, Type: pulsar.Shared})
	if err == nil {
		consumer.Close()
	}
	return err
}

// sendLater sends a message without waiting for its outcome.
func (g policyBroker) sendLater(producer pulsar.Producer, payload string) <-chan error {
	outcome := make(chan error, 1)
	producer.SendAsync(g.t.Context(), &pulsar.ProducerMessage{Payload: []byte(payload)},
		func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { outcome <- err })
	return outcome
}

func (g policyBroker) outcome(send <-chan error) error {
	g.t.Helper()
	select {
	case err := <-send:
		return err
	case <-time.After(patience):
		g.t.Fatal("a send had no outcome")
		return nil
	}
}

// drain receives exactly these payloads next, and acks each as it comes.
func (g policyBroker) drain(consumer pulsar.Consumer, want ...string) {
	g.t.Helper()
	for _, payload := range want {
		check(g.t, consumer.Ack(g.expect(consumer, payload)[0]))
	}
}

// kilobytes returns distinct payloads of 1000 bytes.
func kilobytes(count int) []string {
	payloads := numbered(count)
	for i := range payloads {
		payloads[i] += strings.Repeat(".", 1000-len(payloads[i]))
	}
	return slices.Clip(payloads)
}

// takesAtLeast asserts a time that follows from a rate. A slow machine only makes it longer.
func takesAtLeast(t *testing.T, least time.Duration, work func()) {
	t.Helper()
	start := time.Now()
	work()
	if time.Since(start) < least {
		t.Fatalf("it took %v, and the limit allows no less than %v", time.Since(start), least)
	}
}
