package admin_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

// pair is regions a and b, with a network between them that can be cut.
type pair struct {
	a, b *region

	mu    sync.Mutex
	down  bool
	conns []net.Conn
}

func startPair(t *testing.T) *pair {
	p := &pair{}
	var carrying sync.WaitGroup
	t.Cleanup(carrying.Wait)
	p.a, p.b = start(t, "a"), start(t, "b")
	t.Cleanup(func() { p.setDown(true) })
	for _, to := range []*region{p.a, p.b} {
		listener := listen(t)
		t.Cleanup(func() { listener.Close() })
		carrying.Go(func() { p.carry(listener, to.links.ListenAddress(), &carrying) })
		for _, at := range []*region{p.a, p.b} {
			at.expect("POST /admin/v2/clusters/"+to.links.Self().Region, `{"geoAddresses":["`+listener.Addr().String()+`"]}`, http.StatusNoContent, "")
		}
	}
	p.heal()
	return p
}

func (p *pair) carry(listener net.Listener, target string, carrying *sync.WaitGroup) {
	for {
		near, err := listener.Accept()
		if err != nil {
			return
		}
		far, err := net.Dial("tcp", target)
		if err != nil {
			near.Close()
			continue
		}
		p.mu.Lock()
		p.conns = append(p.conns, near, far)
		if p.down {
			near.Close()
			far.Close()
		}
		p.mu.Unlock()
		carrying.Go(func() { _, _ = io.Copy(far, near); far.Close() })
		carrying.Go(func() { _, _ = io.Copy(near, far); near.Close() })
	}
}

func (p *pair) setDown(down bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.down = down
	if down {
		for _, conn := range p.conns {
			conn.Close()
		}
		p.conns = nil
	}
}

func (p *pair) cut() {
	p.setDown(true)
	regiontest.Eventually(p.a.t, "the links are down", func() bool { return !p.a.links.Up("b") && !p.b.links.Up("a") })
}

// heal returns once the catalogs agree.
func (p *pair) heal() {
	p.setDown(false)
	regiontest.Eventually(p.a.t, "the catalogs agree", func() bool {
		return p.a.links.Up("b") && p.b.links.Up("a") && slices.Equal(p.a.catalog.Digest(), p.b.catalog.Digest())
	})
}

// replicate has acme/shop copied between the two, and retained.
func (p *pair) replicate() {
	p.a.do("POST "+shop+"/replication", `["a","b"]`)
	p.a.do("POST "+shop+"/retention", `{"retentionTimeInMinutes":-1,"retentionSizeInMB":-1}`)
	p.heal()
}

// do makes a request that must succeed.
func (r *region) do(request, body string) {
	r.t.Helper()
	if status, answer := r.call(request, body); status >= http.StatusMultipleChoices {
		r.t.Fatalf("%s: %d %s", request, status, answer)
	}
}

// await waits for an answer with this status that contains some text.
func (r *region) await(request string, status int, text string) {
	r.t.Helper()
	regiontest.Eventually(r.t, r.self.Name+" answers "+request+" with "+http.StatusText(status)+" "+text, func() bool {
		got, answer := r.call(request, "")
		return got == status && strings.Contains(answer, text)
	})
}

// offer sends one message from a new producer.
func (r *region) offer(topic string, message pulsar.ProducerMessage) error {
	producer, err := r.client().CreateProducer(pulsar.ProducerOptions{Topic: topic, DisableBatching: true})
	if err != nil {
		return err
	}
	defer producer.Close()
	_, err = producer.Send(r.t.Context(), &message)
	return err
}

func (r *region) say(topic, text string) {
	r.t.Helper()
	must(r.t, r.offer(topic, pulsar.ProducerMessage{Payload: []byte(text)}))
}

// messages returns all that a topic holds.
func (r *region) messages(topic string) (all []pulsar.Message) {
	r.t.Helper()
	reader, err := r.client().CreateReader(pulsar.ReaderOptions{Topic: topic, StartMessageID: pulsar.EarliestMessageID()})
	must(r.t, err)
	defer reader.Close()
	ctx, cancel := context.WithTimeout(r.t.Context(), time.Minute)
	defer cancel()
	for reader.HasNext() {
		message, err := reader.Next(ctx)
		must(r.t, err)
		all = append(all, message)
	}
	return all
}

func (r *region) holds(topic string, want ...string) {
	r.t.Helper()
	var got []string
	for _, message := range r.messages(topic) {
		got = append(got, string(message.Payload()))
	}
	if !slices.Equal(got, want) {
		r.t.Errorf("%s of %s holds %q, want %q", topic, r.self.Name, got, want)
	}
}

// awaitCopied waits until the other region has all of a topic in acme/shop.
func (r *region) awaitCopied(topic string) {
	r.t.Helper()
	r.await("GET /admin/v2/persistent/acme/shop/"+topic+"/stats", http.StatusOK, `"replicationBacklog":0`)
}
