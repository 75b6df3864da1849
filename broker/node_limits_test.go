package broker_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func (c *raw) expectRefusal(code pb.Code, words string) {
	c.t.Helper()
	var failure pb.Failure
	c.expect(pb.Kind_ERROR, &failure)
	if failure.GetCode() != code || !strings.Contains(failure.GetReason(), words) {
		c.t.Fatalf("got %v, want %v with %q", &failure, code, words)
	}
}

// httpOn makes a request on a connection of its own, which it leaves open.
func (r *region) httpOn(path string) (socket net.Conn, answer string) {
	socket = must(net.Dial("tcp", r.options.HTTP.Addr().String()))
	r.t.Cleanup(func() { socket.Close() })
	check(r.t, socket.SetDeadline(time.Now().Add(patience)))
	must(fmt.Fprintf(socket, "GET %s HTTP/1.1\r\nHost: localhost\r\n\r\n", path))
	response, err := http.ReadResponse(bufio.NewReader(socket), nil)
	check(r.t, err)
	defer response.Body.Close()
	return socket, fmt.Sprint(response.StatusCode, " ", string(must(io.ReadAll(response.Body))))
}

func TestConnectionLimit(t *testing.T) {
	r := startRegion(t, func(o *broker.Options) { o.Limits.Connections = 2 })
	connect := func() *raw {
		c := r.dial()
		c.send(pb.Kind_CONNECT, &pb.Connect{Protocol: new(int32(21))})
		return c
	}
	first := r.raw()
	socket := r.socket("producer", "t") // which has a connection of each kind
	third := connect()
	third.expectRefusal(pb.Code_SERVICE_NOT_READY, "limit of 2 Pulsar connections (broker.maxConnections)")
	third.expectClosed("one too many")
	first.sync()

	const tenants = "/admin/v2/tenants"
	idle, answer := r.httpOn(tenants)
	if !strings.HasPrefix(answer, "200") {
		t.Fatalf("with the other frontend full, got %s", answer)
	}
	if _, answer := r.httpOn(tenants); !strings.HasPrefix(answer, "503") || !strings.Contains(answer, "limit of 2 HTTP connections") {
		t.Fatalf("got %s", answer)
	}
	if _, answer := r.httpOn("/admin/v2/brokers/health"); !strings.HasPrefix(answer, "200") {
		t.Fatalf("a full node is healthy, but got %s", answer)
	}

	for _, leave := range []func() error{socket.conn.CloseNow, idle.Close} {
		check(t, leave())
		regiontest.Eventually(t, "a place that was given up is free again", func() bool {
			_, answer := r.httpOn(tenants)
			return strings.HasPrefix(answer, "200")
		})
	}
	regiontest.Eventually(t, "a place that was given up is free again", func() bool { return must(connect().frames.Next()).Kind == pb.Kind_CONNECTED })
}

func TestLimitsOfANodeHoldWithoutAPolicy(t *testing.T) {
	r := startRegion(t, func(o *broker.Options) {
		o.Limits = broker.Limits{ProducersAndConsumers: 3, Topics: 1, SubscriptionsPerTopic: 1}
	})
	c := r.raw()
	c.subscribe(subscription("t", pb.Subscribe_SHARED))
	_, err := r.client.CreateProducer(pulsar.ProducerOptions{Topic: "another"})
	refused(t, err, "limit of 1 topics (broker.maxTopics)")
	_, err = r.client.Subscribe(pulsar.ConsumerOptions{Topic: "t", SubscriptionName: "another"})
	refused(t, err, "limit of 1 subscription (broker.maxSubscriptionsPerTopic)")

	c.produce("t", "p")
	watch := &pb.Watch{Namespace: new("public/default"), Pattern: new(".*"), Watcher: one, Request: one}
	c.send(pb.Kind_WATCH_TOPIC_LIST, watch)
	c.expect(pb.Kind_WATCH_TOPIC_LIST_SUCCESS, nil)
	other := r.raw()
	fourth := map[pb.Kind]proto.Message{
		pb.Kind_PRODUCER:  &pb.OpenProducer{Topic: new("t"), Producer: one, Request: one},
		pb.Kind_SUBSCRIBE: subscription("t", pb.Subscribe_SHARED), pb.Kind_WATCH_TOPIC_LIST: watch,
	}
	for kind, command := range fourth {
		other.send(kind, command)
		other.expectRefusal(pb.Code_SERVICE_NOT_READY, "broker.maxProducersAndConsumers")
	}
	c.send(pb.Kind_CLOSE_PRODUCER, &pb.ClientRequest{Client: one, Request: one})
	c.expect(pb.Kind_SUCCESS, nil)
	other.produce("t", "q")

	check(t, c.socket.Close())
	for _, kind := range []pb.Kind{pb.Kind_SUBSCRIBE, pb.Kind_WATCH_TOPIC_LIST} {
		regiontest.Eventually(t, "a place that was given up is free again", func() bool {
			other.send(kind, fourth[kind])
			return must(other.frames.Next()).Kind != pb.Kind_ERROR
		})
	}
}

func TestWhatAClientSaysOfItselfIsBounded(t *testing.T) {
	r := startRegion(t)
	long := new(strings.Repeat("x", 1025))
	c := r.dial()
	c.send(pb.Kind_CONNECT, &pb.Connect{ClientVersion: long})
	c.expectRefusal(pb.Code_NOT_ALLOWED, "client version is 1025 bytes long, and the limit is 1024")

	c = r.raw()
	many, large := slices.Repeat([]*pb.Property{{}}, 257), slices.Repeat([]*pb.Property{{Value: long}}, 16)
	for _, properties := range [][]*pb.Property{many, large} {
		c.send(pb.Kind_PRODUCER, &pb.OpenProducer{Topic: new("t"), Properties: properties})
		c.expectRefusal(pb.Code_NOT_ALLOWED, "the limits are 256 of them and 16384 bytes")
	}
	for words, command := range map[string]*pb.Subscribe{
		"the consumer has 257 properties":    {Properties: many},
		"the subscription has 16 properties": {SubscriptionProperties: large},
		"the consumer name is 1025 bytes":    {Name: long},
	} {
		proto.Merge(command, subscription("t", pb.Subscribe_SHARED))
		c.send(pb.Kind_SUBSCRIBE, command)
		c.expectRefusal(pb.Code_NOT_ALLOWED, words)
	}
	c.send(pb.Kind_PRODUCER, &pb.OpenProducer{Topic: new("t"), Producer: one, Properties: many[1:]})
	c.expect(pb.Kind_PRODUCER_SUCCESS, nil)
	c.write(sendWith(0, "x", &pb.Metadata{ReplicateTo: make([]string, 257)}))
	if reason := c.sendError(0, pb.Code_NOT_ALLOWED); !strings.Contains(reason, "257 regions") {
		t.Fatal(reason)
	}
	c.write(wire.AppendFrame(nil, pb.Kind_REDELIVER_UNACKNOWLEDGED_MESSAGES, &pb.Redeliver{Ids: slices.Repeat([]*pb.ID{{}}, 1<<17+1)}, nil))
	c.expectRefusal(pb.Code_NOT_ALLOWED, "more than 131072 properties, ids and ranges")
	c.expectClosed("more ids than a command may have")
}
