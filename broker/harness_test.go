package broker_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tier"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// patience is how long a test waits for what must happen.
const patience = 30 * time.Second

var public = names.Namespace{Tenant: "public", Name: "default"}

// region is a one-node region in this process, which retains every message.
type region struct {
	t       *testing.T
	options broker.Options
	server  *broker.Server
	client  pulsar.Client
}

func startRegion(t *testing.T, configure ...func(*broker.Options)) *region {
	t.Helper()
	tier.Full(t)
	t.Parallel()
	return startBroker(t, func(self cluster.Member) *cluster.Node { return regiontest.Serving(t, "test", self) }, configure...)
}

// startBroker runs one on the node that join returns, given the broker's addresses.
func startBroker(t *testing.T, join func(cluster.Member) *cluster.Node, configure ...func(*broker.Options)) *region {
	t.Helper()
	ctx, logger := t.Context(), slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	o := broker.Options{Logger: logger, Pulsar: must(net.Listen("tcp", "127.0.0.1:0")), HTTP: must(net.Listen("tcp", "127.0.0.1:0"))}
	self := cluster.Member{Pulsar: "pulsar://" + o.Pulsar.Addr().String(), HTTP: "http://" + o.HTTP.Addr().String()}
	o.Node = join(self)
	o.Storage = must(storage.Open(ctx, storage.Options{Node: o.Node, Dir: t.TempDir()}))
	t.Cleanup(func() { o.Storage.Close() })
	o.Catalog = must(policy.OpenCatalog(ctx, o.Node.Store(), "test", logger))
	t.Cleanup(o.Catalog.Close)
	check(t, o.Catalog.Seed(ctx, policy.Seed{Tenants: []policy.Tenant{{Name: "public"}}, Namespaces: []policy.Namespace{{Name: public}}}))
	check(t, o.Catalog.Namespaces.SetPolicies(ctx, public, policy.Policies{Retention: &policy.Retention{Minutes: -1, Megabytes: -1}}.Values()))
	o.Links = must(geo.Start(ctx, geo.Options{Region: "test", Node: o.Node.Self().Name, Listen: "127.0.0.1:0", Catalog: o.Catalog, Logger: logger}))
	t.Cleanup(func() { o.Links.Close() })
	for _, change := range configure {
		change(&o)
	}
	r := &region{t: t, options: o, server: must(broker.Start(ctx, o))}
	t.Cleanup(func() { r.server.Close(context.Background()) })
	r.client = r.connect(self.Pulsar)
	return r
}

// must panics on an error, which in a test says as much as a message would.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func refused(t *testing.T, err error, words ...string) {
	t.Helper()
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Fatalf("got %v, want an error with %q", err, word)
		}
	}
}

func same[T comparable](t *testing.T, got, want []T) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func (r *region) connect(url string) pulsar.Client {
	client := must(regiontest.NewStockClient(pulsar.NewClient, pulsar.ClientOptions{URL: url, Logger: pulsarlog.DefaultNopLogger()}))
	r.t.Cleanup(client.Close)
	return client
}

func (r *region) producer(o pulsar.ProducerOptions) pulsar.Producer {
	r.t.Helper()
	producer, err := r.client.CreateProducer(o)
	check(r.t, err)
	r.t.Cleanup(producer.Close)
	return producer
}

// consumer subscribes from the earliest message, by default to subscription "s".
func (r *region) consumer(o pulsar.ConsumerOptions) pulsar.Consumer {
	r.t.Helper()
	if o.SubscriptionName == "" {
		o.SubscriptionName = "s"
	}
	o.SubscriptionInitialPosition = pulsar.SubscriptionPositionEarliest
	consumer, err := r.client.Subscribe(o)
	check(r.t, err)
	r.t.Cleanup(consumer.Close)
	return consumer
}

// publish sends each payload as an entry of its own.
func (r *region) publish(topic string, payloads ...string) (ids []pulsar.MessageID) {
	r.t.Helper()
	producer := r.producer(pulsar.ProducerOptions{Topic: topic, DisableBatching: true})
	defer producer.Close()
	for _, payload := range payloads {
		id, err := producer.Send(r.t.Context(), &pulsar.ProducerMessage{Payload: []byte(payload)})
		check(r.t, err)
		ids = append(ids, id)
	}
	return ids
}

// sendAll sends without waiting, and then waits for every receipt.
func (r *region) sendAll(producer pulsar.Producer, payloads []string) {
	r.t.Helper()
	results := make(chan error, len(payloads))
	for _, payload := range payloads {
		producer.SendAsync(r.t.Context(), &pulsar.ProducerMessage{Payload: []byte(payload)},
			func(_ pulsar.MessageID, _ *pulsar.ProducerMessage, err error) { results <- err })
	}
	check(r.t, producer.FlushWithCtx(r.t.Context()))
	for range payloads {
		check(r.t, <-results)
	}
}

func numbered(count int) (payloads []string) {
	for i := range count {
		payloads = append(payloads, fmt.Sprintf("%06d", i))
	}
	return payloads
}

func (r *region) receive(consumer pulsar.Consumer, count int) (messages []pulsar.Message) {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	for range count {
		message, err := consumer.Receive(ctx)
		if err != nil {
			r.t.Fatalf("after %d of %d messages: %v", len(messages), count, err)
		}
		messages = append(messages, message)
	}
	return messages
}

// expect receives exactly these payloads next.
func (r *region) expect(consumer pulsar.Consumer, want ...string) []pulsar.Message {
	r.t.Helper()
	messages := r.receive(consumer, len(want))
	for i, message := range messages {
		if got := string(message.Payload()); got != want[i] {
			r.t.Fatalf("message %d is %.40q, want %.40q", i, got, want[i])
		}
	}
	return messages
}

// rest returns what a reader has yet to read.
func (r *region) rest(reader pulsar.Reader) (payloads []string) {
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	for reader.HasNext() {
		payloads = append(payloads, string(must(reader.Next(ctx)).Payload()))
	}
	return payloads
}

// stored returns every message of a topic.
func (r *region) stored(topic string) []string {
	reader := must(r.client.CreateReader(pulsar.ReaderOptions{Topic: topic, StartMessageID: pulsar.EarliestMessageID()}))
	defer reader.Close()
	return r.rest(reader)
}

// http makes a request that must succeed.
func (r *region) http(method, path string) []byte {
	r.t.Helper()
	response, err := http.DefaultClient.Do(must(http.NewRequestWithContext(r.t.Context(), method, r.options.Node.Self().HTTP+path, nil)))
	check(r.t, err)
	defer response.Body.Close()
	body := must(io.ReadAll(response.Body))
	if response.StatusCode >= http.StatusMultipleChoices {
		r.t.Fatalf("%s %s: %s: %s", method, path, response.Status, body)
	}
	return body
}

const topics = "/admin/v2/persistent/public/default/"

func (r *region) stats(topic string) (stats utils.TopicStats) {
	r.t.Helper()
	check(r.t, json.Unmarshal(r.http(http.MethodGet, topics+topic+"/stats"), &stats))
	return stats
}

func (r *region) unload(topic string) { r.http(http.MethodPut, topics+topic+"/unload") }
