package geo

import (
	"bytes"
	"cmp"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/certs/certstest"
	"github.com/geminga-mq/geminga/policy"
)

const password = "hunter,2"

// startNATS returns the host:port of a server that is no node's.
func startNATS(t *testing.T, maxPayload int32) (*server.Server, string) {
	t.Helper()
	s, err := server.NewServer(&server.Options{
		Host: "127.0.0.1", Port: server.RANDOM_PORT, NoSigs: true, MaxPayload: maxPayload, Username: "me", Password: password,
	})
	must(t, err)
	s.Start()
	if !s.ReadyForConnections(time.Minute) {
		t.Fatal("NATS did not start")
	}
	t.Cleanup(s.Shutdown)
	return s, s.Addr().(*net.TCPAddr).String()
}

func withPassword(address string) string { return "nats://me:" + password + "@" + address }

// startExternal starts a one-node region that dials all others at the same URLs as its own.
func startExternal(t *testing.T, name string, urls ...string) *region {
	t.Helper()
	r := startWith(t, Options{
		Region: name, Node: "same.name", Catalog: openCatalog(t, name), URLs: urls, Dial: map[string][]string{"a": urls, "b": urls},
	})
	must(t, r.catalog.Seed(t.Context(), policy.Seed{Regions: []policy.Region{{Name: "a", Geo: urls}, {Name: "b", Geo: urls}}}))
	return r
}

func TestRegionsShareAnExternalNATS(t *testing.T) {
	t.Parallel()
	_, address := startNATS(t, minMaxPayload)
	a, b := startExternal(t, "a", withPassword(address)), startExternal(t, "b", withPassword(address))
	a.reach(t, a.Self(), a)
	a.reach(t, Address{Region: "b"}, b)
	payload := noise(1, 1<<20)
	if !a.Send(b.Self(), "test", payload) || !bytes.Equal(b.next(t).payload, payload) || len(a.received) > 0 {
		t.Error("a datagram above max_payload was damaged, or went to its own region too")
	}
	must(t, b.catalog.Tenants.Create(t.Context(), policy.Tenant{Name: "acme", Regions: []string{"a"}}))
	agree(t, a, b)
	if region, _ := a.catalog.Regions.Get("b"); !slices.Equal(region.Geo, []string{"nats://" + address}) || a.log.has("hunter") {
		t.Errorf("the password is in the log, or in the catalog: %v", region.Geo)
	}
}

func TestAnUnfitExternalNATSIsNamedWithoutItsPassword(t *testing.T) {
	for problem, c := range map[string]struct {
		maxPayload int32
		suffix     string
	}{"max_payload is 1024 bytes": {maxPayload: 1024}, "Authorization Violation": {suffix: "x"}} {
		_, address := startNATS(t, cmp.Or(c.maxPayload, 1<<20))
		a := startExternal(t, "a", "nats://me:"+password+c.suffix+"@"+address)
		regiontest.Eventually(t, "the log and the status say "+problem, func() bool {
			status := a.Status()
			return a.log.has(problem) && len(status) == 1 && strings.Contains(status[0].Problem, problem)
		})
		if a.log.has("hunter") || strings.Contains(a.Status()[0].Problem, "hunter") {
			t.Error("the password was shown")
		}
	}
}

func TestANodeOutlivesItsExternalNATS(t *testing.T) {
	t.Parallel()
	_, address := startNATS(t, 1<<20)
	lan := startProxy(t, address)
	lan.cut.Store(true)
	a, b := startExternal(t, "a", withPassword(lan.address)), startExternal(t, "b", withPassword(address))
	for range 2 {
		regiontest.Eventually(t, "both ends have noticed", func() bool { return !a.Up("a") && !a.Up("b") && !b.Up("a") })
		lan.cut.Store(false)
		b.reach(t, Address{Region: "a"}, a)
		a.reach(t, b.Self(), b)
		lan.cut.Store(true)
	}
}

func TestAnyNodeBehindAnExternalNATSIsALiveOne(t *testing.T) {
	for name, fault := range map[string]func(*testing.T, *trio, int){
		"dead":            func(_ *testing.T, b *trio, victim int) { b.nodes[victim].stop() },
		"left its region": func(_ *testing.T, b *trio, victim int) { b.Stop(victim) },
		"paused": func(t *testing.T, b *trio, victim int) {
			b.nodes[victim].receiver.mu.Lock()
			t.Cleanup(b.nodes[victim].receiver.mu.Unlock)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, address := startNATS(t, 1<<20)
			b, a := startTrio(t, "b", withPassword(address)), startExternal(t, "a", withPassword(address))
			victim := a.contactIn(t, b)
			rest := slices.Delete(slices.Clone(b.nodes), victim, victim+1)
			fault(t, b, victim)
			// The others' receipts keep the link alive.
			regiontest.Eventually(t, "another node takes its place", func() bool {
				a.Send(rest[0].Self(), "unheard", nil)
				return a.contactIn(t, b) != victim
			})
			a.reach(t, Address{Region: "b"}, rest...)
		})
	}
}

func TestAFarExternalNATSIsSentEachByteOnce(t *testing.T) {
	t.Parallel()
	shared, address := startNATS(t, 1<<20)
	far := startProxy(t, address)
	far.paceBack.Store(int64(16 * time.Millisecond)) // 8 Mbit/s
	a, b := startExternal(t, "a", withPassword(address)), startExternal(t, "b", withPassword(far.address))
	a.reach(t, b.Self(), b)

	// The server would queue all of it at once, and b's own pongs would wait behind that until b hung up.
	payload := noise(1, 4<<20)
	if !a.Send(b.Self(), "test", payload) || !bytes.Equal(b.next(t).payload, payload) {
		t.Error("the datagram was refused or damaged")
	}
	stats, err := shared.Varz(nil)
	must(t, err)
	if stats.InBytes > int64(len(payload))*6/5 || b.receiver.conn.Stats().Reconnects > 0 {
		t.Errorf("%d bytes were sent for %d, or the receiver hung up", stats.InBytes, len(payload))
	}
}

func TestAHandshakeWithAFarExternalNATSMayTakeSeveralRoundTrips(t *testing.T) {
	t.Parallel()
	ca := certstest.NewCA(t)
	files := certstest.Open(t, ca.Node("nats"))
	shared, err := server.NewServer(&server.Options{
		Host: "127.0.0.1", Port: server.RANDOM_PORT, NoSigs: true, NoLog: true, TLSTimeout: 60, AuthTimeout: 60, TLSConfig: files.Server(files),
	})
	must(t, err)
	shared.Start()
	t.Cleanup(shared.Shutdown)
	if !shared.ReadyForConnections(time.Minute) {
		t.Fatal("NATS did not start")
	}
	far := startProxy(t, shared.Addr().String())
	far.delayBack.Store(int64(externalTimeout * 2 / 5))
	a := startWith(t, Options{
		Region: "a", Node: "one", Catalog: openCatalog(t, "a"), URLs: []string{"tls://" + far.address}, ExternalTLS: certstest.Open(t, ca.Client("a")),
	})
	regiontest.Eventually(t, "the node hears itself through the server", func() bool { return a.Up("a") })
}
