package admin_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	pulsarlog "github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/coder/websocket"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

func (r *region) clientAt(url string) pulsar.Client {
	client := sure(regiontest.NewStockClient(pulsar.NewClient, pulsar.ClientOptions{URL: url, Logger: pulsarlog.DefaultNopLogger()}))
	r.t.Cleanup(client.Close)
	return client
}

// roundTrip sends a value to a topic, and has a consumer with these options read it by its schema.
func (r *region) roundTrip(client pulsar.Client, topic string, o pulsar.ConsumerOptions) {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.t.Context(), time.Minute)
	defer cancel()
	o.SubscriptionName, o.Schema = "s", pulsar.NewStringSchema(nil)
	producer := sure(client.CreateProducer(pulsar.ProducerOptions{Topic: topic, Schema: o.Schema}))
	defer producer.Close()
	consumer := sure(client.Subscribe(o))
	defer consumer.Close()
	sure(producer.Send(ctx, &pulsar.ProducerMessage{Value: topic}))
	if got := string(sure(consumer.Receive(ctx)).Payload()); got != topic {
		r.t.Errorf("%s gave %q", topic, got)
	}
	must(r.t, consumer.Unsubscribe())
}

func TestFourPartNames(t *testing.T) {
	t.Parallel()
	p := startPair(t)
	a, b := p.a, p.b
	const pinned, topics = "/admin/namespaces/acme/a/shop", "/admin/persistent/acme/a/shop"
	b.do("POST /admin/clusters/a", fmt.Sprintf(`{"serviceUrl": %q, "brokerServiceUrl": %q, "geoAddresses": [%q]}`, a.self.HTTP, a.self.Pulsar, a.links.ListenAddress()))
	b.do("PUT "+pinned, "")
	b.do("PUT /admin/v2/namespaces/acme/a", `{"replication_clusters": ["a"]}`) // its name is the start of the pinned one's
	p.heal()

	a.expect("GET /admin/properties", "", http.StatusOK, `["acme"]`)
	a.expect("GET /admin/namespaces/acme", "", http.StatusOK, `["acme/a","acme/a/shop","acme/shop"]`)
	a.expect("GET /admin/namespaces/acme/a", "", http.StatusOK, `["acme/a/shop"]`)
	a.expect("GET /admin/namespaces/acme/global", "", http.StatusOK, `["acme/a","acme/shop"]`)
	a.expect("GET "+pinned+"/replication", "", http.StatusOK, `["a"]`)
	a.expect("POST "+pinned+"/replication", `["a","b"]`, http.StatusPreconditionFailed, "pinned to region a")
	a.expect("PUT /admin/namespaces/acme/nowhere/shop", "", http.StatusForbidden, `region "nowhere"`)
	a.expect("PUT /admin/namespaces/acme//shop", "", http.StatusPreconditionFailed, "region name is empty")

	b.do("PUT "+topics+"/split/partitions", "2")
	a.do("POST "+topics+"/split/permissions/clerk", `["consume"]`)
	for _, url := range []string{a.self.HTTP, a.self.Pulsar, b.self.HTTP, b.self.Pulsar} {
		for _, topic := range []string{"persistent://acme/a/shop/plain", "persistent://acme/a/shop/split", "non-persistent://acme/a/shop/ticks"} {
			a.roundTrip(a.clientAt(url), topic, pulsar.ConsumerOptions{Topic: topic})
		}
	}
	for _, client := range []pulsar.Client{a.client(), a.clientAt(a.self.Pulsar)} {
		a.roundTrip(client, "persistent://acme/a/shop/split", pulsar.ConsumerOptions{TopicsPattern: "persistent://acme/a/shop/sp.*"})
		a.roundTrip(client, "persistent://acme/shop/plain", pulsar.ConsumerOptions{TopicsPattern: "persistent://acme/global/shop/pl.*"})
	}
	for _, path := range []string{"/admin/schemas/acme/a/shop/plain/schema", "/admin/v2/schemas/acme/a/shop/plain/schema/0"} {
		b.expect("GET "+path, "", http.StatusOK, "STRING")
	}

	// Policies and messages are the pinned namespace's own.
	a.do("POST "+pinned+"/retention", `{"retentionTimeInMinutes":-1,"retentionSizeInMB":-1}`)
	a.do("POST "+topics+"/plain/maxProducers", "7")
	a.expect("GET "+topics+"/plain/maxProducers", "", http.StatusOK, "7")
	a.expect("GET /admin/persistent/acme/global/shop/plain/maxProducers", "", http.StatusNoContent, "")
	if events := a.messages("persistent://acme/a/shop/__change_events"); len(events) != 1 || events[0].Key() != "persistent://acme/a/shop/plain" {
		t.Errorf("the change made these events: %v", events)
	}
	ctx := t.Context()
	socket, _, err := websocket.Dial(ctx, b.self.HTTP+"/ws/producer/persistent/acme/a/shop/kept", nil) //nolint:bodyclose // the socket has it
	must(t, err)
	must(t, socket.Write(ctx, websocket.MessageText, []byte(`{"payload": "cGlubmVk"}`)))
	if _, receipt, err := socket.Read(ctx); !strings.Contains(string(receipt), `"ok"`) {
		t.Errorf("the socket answered %s, %v", receipt, err)
	}
	must(t, socket.CloseNow())
	a.say("acme/shop/kept", "ordinary")
	a.holds("persistent://acme/global/shop/kept", "ordinary")

	// The namespace that is named after the region has none of it, and takes none of it along.
	a.expect("GET /admin/v2/namespaces/acme/a/topics", "", http.StatusOK, "[]")
	a.expect("GET /admin/v2/persistent/acme/a/partitioned", "", http.StatusOK, "[]")
	a.expect("GET /admin/v2/namespaces/acme/a/bundles", "", http.StatusOK, `"numBundles":4`)
	a.expect("GET /admin/v2/namespaces/acme/a", "", http.StatusOK, `"destination_auth":{}`)
	a.do("DELETE /admin/v2/namespaces/acme/a?force=true", "")
	a.expect("GET "+pinned+"/destinations", "", http.StatusOK, `"persistent://acme/a/shop/split-partition-1"`)
	a.holds("persistent://acme/a/shop/kept", "pinned")

	a.expect("DELETE "+pinned, "", http.StatusConflict, "")
	a.do("DELETE "+pinned+"?force=true", "")
	a.expect("GET "+topics+"/kept/stats", "", http.StatusNotFound, "does not exist")
	a.holds("acme/shop/kept", "ordinary")
}
