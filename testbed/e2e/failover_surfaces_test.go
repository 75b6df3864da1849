package e2e

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"
)

// socket follows redirects.
func (n node) socket(path string) (conn *websocket.Conn) {
	n.t.Helper()
	eventually(n.t, func() (err error) {
		conn, _, err = websocket.Dial(deadline(n.t), n.HTTP+"/ws/v2/"+path, nil) //nolint:bodyclose // Dial has closed it
		return err
	})
	n.t.Cleanup(func() { _ = conn.CloseNow() })
	return conn
}

func TestWebSocketClientsFollowTheHome(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/orders"
	d := up(t)
	d.in(west).adminCommand("namespaces set-remote-acks " + movedNamespace + " --regions 2")
	d.in(west).adminCommand("namespaces set-auto-failover " + movedNamespace + " --regions us-west,eu-central --after 3s")
	send := func(producer *websocket.Conn, key string) {
		t.Helper()
		var receipt struct{ Result string }
		check(t, wsjson.Write(deadline(t), producer, map[string]any{"key": key, "payload": []byte(key)}))
		check(t, wsjson.Read(deadline(t), producer, &receipt))
		check(t, equal("the receipt of "+key, receipt.Result, "ok"))
	}
	receive := func(conn *websocket.Conn, keys ...string) (lastID string) {
		t.Helper()
		for _, key := range keys {
			var message struct{ Key, MessageID string }
			check(t, wsjson.Read(deadline(t), conn, &message))
			check(t, equal("the next message", message.Key, key))
			lastID = message.MessageID
		}
		return lastID
	}
	consumer := d.in(south).socket("consumer/persistent/" + topic + "/s")
	producer := d.in(eu).socket("producer/persistent/" + topic)
	send(producer, "1")
	send(producer, "2")
	saved := receive(consumer, "1")
	receive(consumer, "2")
	check(t, equal("producers in the first home", len(d.in(west).stats(topic).Publishers), 1))
	d.in(west).adminCommand("namespaces set-remote-acks " + movedNamespace + " --regions 1")
	eventually(t, func() error {
		return equal("subscriptions in the standby", len(d.in(eu).stats(topic).Subscriptions), 1)
	})

	d.fault("isolate", west)
	for _, conn := range []*websocket.Conn{producer, consumer} {
		_, _, err := conn.Read(deadline(t))
		check(t, equal(fmt.Sprint("the socket names the new home in ", err), strings.Contains(fmt.Sprint(err), "served in region "+eu), true))
	}
	send(d.in(west).socket("producer/persistent/"+topic), "3")
	check(t, equal("producers in the new home", len(d.in(eu).stats(topic).Publishers), 1))
	receive(d.in(south).socket("consumer/persistent/"+topic+"/s"), "1", "2", "3")
	receive(d.in(south).socket("reader/persistent/"+topic+"?messageId="+url.QueryEscape(saved)), "2", "3")
}

func TestBeforeFinalizingMovesWorkAndAutoFailoverIsRefused(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/moved"
	d, contents := upOnSpecimen(t, "0.1.0.tar.gz")
	d.fault("start", contents.Regions...)
	versionsAre := func(here, there string) {
		t.Helper()
		eventually(t, func() error {
			return cmp.Or(equal("here", d.in(west).versions(), here), equal("there", d.in(eu).versions(), there))
		})
	}
	refused := func(region, reason string) {
		t.Helper()
		d.in(region).command("admin namespaces set-auto-failover "+movedNamespace+" --regions us-west,eu-central --after 3s", "").fails(1, reason)
	}
	versionsAre("1 1 1", "1 1 1")
	d.in(west).deduplicate(movedNamespace, true)
	s := d.in(west).startStream(topic)
	m := d.in(west).startMovingConsumer(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "cumulative"}, nil)
	thereAndBack := func() {
		t.Helper()
		for _, step := range [][2]string{{"--from us-west --to eu-central", eu}, {"--undo", west}} {
			d.in(eu).failover(step[0]).succeeds()
			s.advance()
			m.await(t, s.sent.Load())
			check(t, equal("producers in "+step[1], len(d.in(step[1]).stats(topic).Publishers), 1))
		}
	}
	refused(west, "finalize")
	thereAndBack()

	d.in(west).upgrade("finalize", "--yes").succeeds()
	versionsAre("2 1 1", "1 1 2")
	refused(west, "eu-central has version 1")
	thereAndBack()

	d.in(eu).upgrade("finalize", "--yes").succeeds()
	versionsAre("2 2 2", "2 2 2")
	refused(west, "at least three regions")
	thereAndBack()
	m.await(t, s.finish().sent.Load())
	s.expectExact(d.in(west))
}

func TestTheServiceURLIsToldOnlyToANamespacesClients(t *testing.T) {
	t.Parallel()
	d := initSecured(t, 1, west, eu)
	d.start(d.nodes...)
	here, there := d.nodes[0], d.nodes[1]
	poll := func(role string) string {
		config := &tls.Config{RootCAs: d.roots}
		if role != "" && role != "admin" {
			d.certs("client", role, "-o", d.path(role))
			config = d.presenting(role)
		}
		request, err := http.NewRequestWithContext(deadline(t), http.MethodGet, "https://"+there.https+"/geminga/v1/failover/"+movedNamespace+"/serviceUrl?region="+west, nil)
		check(t, err)
		if role == "admin" {
			request.Header.Set("Authorization", "Bearer "+d.token)
		}
		response, err := (&http.Transport{TLSClientConfig: config, DisableKeepAlives: true}).RoundTrip(request)
		check(t, err)
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		check(t, err)
		if response.StatusCode != http.StatusOK {
			return response.Status
		}
		return string(body)
	}
	d.admin(there, "namespaces", "grant-permission", movedNamespace, "--role", "shop", "--actions", "produce")
	want := fmt.Sprintf(`{"serviceUrl":"pulsar+ssl://%s"}`, here.pulsar)
	for role, answer := range map[string]string{"": "401 Unauthorized", "stranger": "403 Forbidden", "shop": want, "admin": want} {
		check(t, equal("the answer to "+role, poll(role), answer))
	}
}
