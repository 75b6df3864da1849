package geo

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/goleak"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

func must(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) has(text string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Contains(b.text.String(), text)
}

type region struct {
	*Links
	log      *logBuffer
	received chan catalogMessage
	stop     func()
}

func openCatalog(t testing.TB, name string) *policy.Catalog {
	catalog, err := policy.OpenCatalog(t.Context(), regiontest.Named(t, name).Store(), name, nil)
	must(t, err)
	t.Cleanup(catalog.Close)
	return catalog
}

func startRegion(t testing.TB, name string) *region {
	t.Helper()
	return startWith(t, Options{Region: name, Node: name + ".1", Catalog: openCatalog(t, name)})
}

// join links two regions through proxies.
func join(t testing.TB, a, b *region) (toB, toA *proxy) {
	t.Helper()
	toB, toA = startProxy(t, b.ListenAddress()), startProxy(t, a.ListenAddress())
	t.Cleanup(a.stop)
	t.Cleanup(b.stop)
	seed := policy.Seed{Regions: []policy.Region{{Name: "a", Geo: []string{toA.address}}, {Name: "b", Geo: []string{toB.address}}}}
	must(t, a.catalog.Seed(t.Context(), seed), b.catalog.Seed(t.Context(), seed))
	regiontest.Eventually(t, "both links are up", func() bool { return a.Up("b") && b.Up("a") })
	return toB, toA
}

func (r *region) next(t testing.TB) catalogMessage {
	t.Helper()
	select {
	case in := <-r.received:
		return in
	case <-time.After(time.Minute):
		t.Fatal("nothing arrived")
		return catalogMessage{}
	}
}

func agree(t *testing.T, a, b *region) {
	t.Helper()
	regiontest.Eventually(t, "the catalogs agree", func() bool { return bytes.Equal(a.catalog.Digest(), b.catalog.Digest()) })
}

func TestDatagramsArriveWholeAndInOrder(t *testing.T) {
	a, b := startRegion(t, "a"), startRegion(t, "b")
	join(t, a, b)
	payloads := [][]byte{{}, {1}, noise(1, 5<<20), make([]byte, 9<<20), noise(2, chunkSize), {2}}
	for to, r := range map[Address]*region{{Region: "b"}: b, b.Self(): b, {Region: "a"}: a} {
		for _, payload := range payloads {
			if !a.Send(to, "test", payload) {
				t.Fatalf("%d bytes for %v were refused", len(payload), to)
			}
		}
		for i, payload := range payloads {
			if in := r.next(t); in.from != a.Self() || !bytes.Equal(in.payload, payload) {
				t.Fatalf("datagram %d for %v came as %d bytes from %v", i, to, len(in.payload), in.from)
			}
		}
	}
	if a.Send(Address{Region: "nowhere"}, "test", nil) || a.Send(b.Self(), "test", make([]byte, maxDatagram+1)) {
		t.Error("a datagram that cannot arrive was accepted")
	}
	if status := a.Status(); len(status) != 1 || !status[0].Up || status[0].RoundTrip <= 0 {
		t.Errorf("the status is %+v", status)
	}
}

func TestASilentCutIsNoticedAndHeals(t *testing.T) {
	t.Parallel()
	ctx, a, b := t.Context(), startRegion(t, "a"), startRegion(t, "b")
	toB, toA := join(t, a, b)
	var heals atomic.Int32
	toB.cut.Store(true)
	toA.cut.Store(true)
	regiontest.Eventually(t, "both ends have noticed", func() bool { return !a.Up("b") && !b.Up("a") })
	a.OnUp(func(string) { heals.Add(1) })
	if a.Send(b.Self(), "test", nil) || a.Status()[0].Problem == "" {
		t.Errorf("the link takes data, or gives no reason: %+v", a.Status())
	}

	shop := policy.Namespace{Name: names.Namespace{Tenant: "from-a", Name: "shop"}}
	must(t, a.catalog.Tenants.Create(ctx, policy.Tenant{Name: "from-a", Regions: []string{"a"}}), a.catalog.Namespaces.Create(ctx, shop),
		b.catalog.Tenants.Create(ctx, policy.Tenant{Name: "from-b", Regions: []string{"b"}}))
	for i := range 200 { // more than two batches
		must(t, a.catalog.Partitions.Create(ctx, names.Topic{Namespace: shop.Name, Local: fmt.Sprint(i)}, 2))
	}
	toB.cut.Store(false)
	toA.cut.Store(false)
	agree(t, a, b)
	if len(a.catalog.Tenants.Names()) != 2 || len(b.catalog.Partitions.Topics(shop.Name)) != 200 {
		t.Error("changes made during the cut are missing")
	}
	regiontest.Eventually(t, "the heal is announced", func() bool { return heals.Load() > 0 })
	if !a.Send(b.Self(), "test", []byte("after")) || string(b.next(t).payload) != "after" {
		t.Error("the healed link carries nothing")
	}
}

func TestBulkDataDoesNotMakeASlowLinkLookDead(t *testing.T) {
	t.Parallel()
	a, b := startRegion(t, "a"), startRegion(t, "b")
	toB, _ := join(t, a, b)
	// Pings wait behind this for longer than the silence limit, and a redial would lose it.
	const size = 4 << 20
	toB.pace.Store(int64(3 * silenceLimit / 2 / (size / (16 << 10))))
	payload := noise(1, size)
	a.Send(b.Self(), "test", payload)

	filler, accepted := noise(2, 1<<20), 0
	for a.Send(b.Self(), "unheard", filler) {
		accepted++
		if accepted > 4*queueLimit/len(filler) {
			t.Fatal("the queue has no bound")
		}
	}
	if !bytes.Equal(b.next(t).payload, payload) || a.log.has("is down") {
		t.Error("the link was dropped")
	}
	toB.pace.Store(0)
}

func TestARegionAddedAtOneEndJoins(t *testing.T) {
	ctx, a, b := t.Context(), startRegion(t, "a"), startRegion(t, "b")
	must(t, a.catalog.Regions.Create(ctx, policy.Region{Name: "a", Geo: []string{a.ListenAddress()}}),
		a.catalog.Regions.Create(ctx, policy.Region{Name: "b", Geo: []string{b.ListenAddress()}}))
	regiontest.Eventually(t, "the new region dials back", func() bool { return b.Up("a") })
	must(t, b.catalog.Tenants.Create(ctx, policy.Tenant{Name: "acme", Regions: []string{"a"}}))
	agree(t, a, b)

	must(t, a.catalog.Regions.Delete(ctx, "b"))
	regiontest.Eventually(t, "the deleted region is let go", func() bool { return len(a.Status()) == 0 })
}

func TestAnotherRegionThanTheOneDialledIsRefused(t *testing.T) {
	a, c := startRegion(t, "a"), startRegion(t, "c")
	must(t, a.catalog.Regions.Create(t.Context(), policy.Region{Name: "b", Geo: []string{c.ListenAddress()}}))
	regiontest.Eventually(t, "both ends say why", func() bool {
		return a.log.has(`it is region \"c\", not \"b\"`) && c.log.has(`meant it for region \"b\"`)
	})
	if a.Up("b") || len(c.catalog.Regions.Names()) != 0 {
		t.Error("the wrong region was trusted")
	}
}

func TestAClosedPortIsNamedOnce(t *testing.T) {
	a := startRegion(t, "a")
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	must(t, err)
	address := listener.Addr().String()
	must(t, listener.Close(), a.catalog.Regions.Create(t.Context(), policy.Region{Name: "b", Geo: []string{address}}))
	regiontest.Eventually(t, "the status says why", func() bool {
		links := a.Status()
		return len(links) == 1 && links[0].Problem == address+": connect: connection refused"
	})
}

func TestANewerFormatIsRefusedByName(t *testing.T) {
	a := startRegion(t, "a")
	conn, err := nats.Connect(a.ListenAddress())
	must(t, err)
	defer conn.Close()
	e := envelope{kind: kindChunk, number: 1, from: Address{"b", "b1"}, to: "a", service: "test"}
	message := e.encode(nil)
	message[0]++
	must(t, conn.Publish(nodeSubject(a.Self(), "b"), message))
	regiontest.Eventually(t, "the log says why", func() bool { return a.log.has("link format 2, which is newer") })
	if len(a.received) != 0 {
		t.Error("it was delivered")
	}
}

func TestStartAndCloseWaitForNobodyAndLeaveNothing(t *testing.T) {
	other := startRegion(t, "b")
	silent := startProxy(t, other.ListenAddress())
	silent.cut.Store(true)
	o := Options{Region: "a", Node: "a1", Catalog: openCatalog(t, "a"), Dial: map[string][]string{"b": {silent.address}}}
	must(t, o.Catalog.Regions.Create(t.Context(), policy.Region{Name: "b", Geo: []string{other.ListenAddress()}}))
	before := goleak.IgnoreCurrent()

	o.Listen = other.ListenAddress()
	if _, err := Start(t.Context(), o); err == nil || !strings.Contains(err.Error(), "address already in use") {
		t.Errorf("on a port in use, got %v", err)
	}
	o.Listen = "127.0.0.1:0"
	links, err := Start(t.Context(), o)
	must(t, err)
	if links.Up("b") || !links.Up("a") {
		t.Error("only the link to its own region should be up")
	}
	links.Close()
	goleak.VerifyNone(t, before)
}

func BenchmarkSend(b *testing.B) {
	for _, size := range []int{1 << 10, 1 << 20} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			from, to := startRegion(b, "a"), startRegion(b, "b")
			must(b, from.catalog.Regions.Create(b.Context(), policy.Region{Name: "b", Geo: []string{to.ListenAddress()}}))
			regiontest.Eventually(b, "the link is up", func() bool { return from.Up("b") })
			payload, window, flying := noise(1, size), min(512, 16<<20/size), 0
			b.SetBytes(int64(size))
			for b.Loop() {
				from.Send(to.Self(), "test", payload)
				flying++
				if flying > window {
					to.next(b)
				}
			}
		})
	}
}
