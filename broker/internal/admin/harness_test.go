package admin_test

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/apache/pulsar-client-go/pulsaradmin"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/rest"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tier"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// region is a region as one of its nodes serves it. It knows regions a and b, tenant acme, and acme/shop, which is
// served in both and not replicated.
type region struct {
	pulsaradmin.Client
	t       *testing.T
	self    cluster.Member
	catalog *policy.Catalog
	links   *geo.Links
	mesh    *mesh
	client  func() pulsar.Client
	stop    func(context.Context)
	crash   func()
}

// mesh can have a region tell its peers that its upgrade is not finalized.
type mesh struct {
	*cluster.Node
	unfinalized atomic.Bool
}

func (m *mesh) RegionVersion() int {
	if m.unfinalized.Load() {
		return version.V1
	}
	return m.Node.RegionVersion()
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func listen(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	return listener
}

func start(t *testing.T, name string) *region {
	t.Helper()
	tier.Full(t)
	binary, web := listen(t), listen(t)
	node := regiontest.Serving(t, name, cluster.Member{Pulsar: "pulsar://" + binary.Addr().String(), HTTP: "http://" + web.Addr().String()})
	return serve(t, node, 1, binary, web)
}

func serve(t *testing.T, node *cluster.Node, copies int, binary, web net.Listener) *region {
	t.Helper()
	ctx, name, logger, metrics := t.Context(), node.Region(), slog.New(slog.DiscardHandler), prometheus.NewRegistry()
	r := &region{t: t, self: node.Self(), mesh: &mesh{Node: node}}
	r.connect()

	store, err := storage.Open(ctx, storage.Options{Node: node, Dir: t.TempDir(), Copies: copies})
	must(t, err)
	t.Cleanup(func() { store.Close() })
	if !r.self.Broker {
		stop := broker.Proxy(broker.Options{Node: node, HTTP: web, Logger: logger, Metrics: metrics})
		r.stop = func(context.Context) { stop() }
		return r
	}
	r.catalog, err = policy.OpenCatalog(ctx, node.Store(), name, logger)
	must(t, err)
	t.Cleanup(r.catalog.Close)
	must(t, r.catalog.Seed(ctx, policy.Seed{
		Regions:    []policy.Region{{Name: "a"}, {Name: "b"}},
		Tenants:    []policy.Tenant{{Name: "acme"}},
		Namespaces: []policy.Namespace{{Name: names.Namespace{Tenant: "acme", Name: "shop"}}},
	}))
	r.links, err = geo.Start(ctx, geo.Options{Region: name, Node: r.self.Name, Listen: "127.0.0.1:0", Mesh: r.mesh, Catalog: r.catalog, Metrics: metrics})
	must(t, err)
	t.Cleanup(r.links.Close)
	server, err := broker.Start(ctx, broker.Options{
		Node: node, Storage: store, Catalog: r.catalog, Links: r.links, Pulsar: binary, HTTP: web, Logger: logger, Metrics: metrics,
	})
	must(t, err)
	var once sync.Once
	r.stop = func(ctx context.Context) { once.Do(func() { server.Close(ctx) }) }
	t.Cleanup(func() { r.stop(context.Background()) })
	return r
}

func (r *region) connect() {
	t := r.t
	var err error
	r.Client, err = regiontest.NewStockClient(pulsaradmin.NewClient, &pulsaradmin.Config{WebServiceURL: r.self.HTTP})
	must(t, err)
	r.client = sync.OnceValue(func() pulsar.Client {
		// Given the HTTP address, the client looks topics up through this API.
		client, err := regiontest.NewStockClient(pulsar.NewClient, pulsar.ClientOptions{URL: r.self.HTTP, Logger: pulsarlog.DefaultNopLogger()})
		must(t, err)
		t.Cleanup(client.Close)
		return client
	})
}

// publish sends one message, and leaves the producer attached.
func (r *region) publish(topic string) pulsar.Producer {
	r.t.Helper()
	producer, err := r.client().CreateProducer(pulsar.ProducerOptions{Topic: topic, MaxReconnectToBroker: new(uint)})
	must(r.t, err)
	_, err = producer.Send(r.t.Context(), &pulsar.ProducerMessage{Payload: []byte("hello")})
	must(r.t, err)
	return producer
}

// call takes a request as "METHOD path".
func (r *region) call(request, body string) (status int, answer string) {
	r.t.Helper()
	status, _, answer = r.exchange(request, body)
	return status, answer
}

func (r *region) exchange(request, body string) (status int, header http.Header, answer string) {
	r.t.Helper()
	method, path, _ := strings.Cut(request, " ")
	out, err := http.NewRequestWithContext(r.t.Context(), method, r.self.HTTP+path, strings.NewReader(body))
	must(r.t, err)
	response, err := http.DefaultClient.Do(out)
	must(r.t, err)
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	must(r.t, err)
	return response.StatusCode, response.Header, string(data)
}

// expect checks an answer's status, and that it contains some text; of an error, that its reason does.
func (r *region) expect(request, body string, status int, text string) {
	r.t.Helper()
	got, answer := r.call(request, body)
	if got >= http.StatusBadRequest {
		var refusal struct{ Reason string }
		if err := json.Unmarshal([]byte(answer), &refusal); err != nil || refusal.Reason == "" {
			r.t.Errorf("%s: the answer %q has no reason", request, answer)
		}
		answer = refusal.Reason
	}
	if got != status || !strings.Contains(answer, text) {
		r.t.Errorf("%s %.80s: got %d %.300s; want %d with %q", request, body, got, answer, status, text)
	}
}

func refused(t *testing.T, err error, status int) {
	t.Helper()
	if e, ok := errors.AsType[rest.Error](err); !ok || e.Code != status {
		t.Fatalf("got %v, want status %d", err, status)
	}
}

func topicName(t *testing.T, name string) utils.TopicName {
	parsed, err := utils.GetTopicName(name)
	must(t, err)
	return *parsed
}
