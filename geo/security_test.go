package geo

import (
	"crypto/tls"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/certs/certstest"
	"github.com/geminga-mq/geminga/policy"
)

func startSecured(t *testing.T, name string, identity *certs.Identity) *region {
	t.Helper()
	return startWith(t, Options{Region: name, Node: name + ".1", Catalog: openCatalog(t, name), Identity: identity})
}

// list enters a region into r's catalog as its configuration would.
func (r *region) list(t *testing.T, name, address string) {
	t.Helper()
	must(t, r.catalog.Seed(t.Context(), policy.Seed{Regions: []policy.Region{{Name: name, Geo: []string{address}}}}))
}

func (r *region) awaitProblem(t *testing.T, peer, want string) {
	t.Helper()
	regiontest.Eventually(t, fmt.Sprintf("the link to %s is down with %q", peer, want), func() bool {
		return slices.ContainsFunc(r.Status(), func(s LinkStatus) bool { return s.Region == peer && strings.Contains(s.Problem, want) })
	})
}

func TestARegionIsHeldToItsOwnName(t *testing.T) {
	t.Parallel()
	ca := certstest.NewCA(t)
	a, b := startSecured(t, "a", ca.Identity("a")), startSecured(t, "b", ca.Identity("b"))
	join(t, a, b)
	must(t, a.catalog.Regions.Create(t.Context(), policy.Region{Name: "c"}))

	violations := make(chan error, 16)
	c, err := nats.Connect(a.ListenAddress(), nats.Secure(ca.Identity("c").ClientConfig("a")),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { violations <- err }))
	must(t, err)
	defer c.Close()
	expectViolation := func(subject string) {
		t.Helper()
		select {
		case err := <-violations:
			if !strings.Contains(err.Error(), subject) {
				t.Errorf("for %s, got %v", subject, err)
			}
		case <-time.After(time.Minute):
			t.Fatalf("%s was allowed", subject)
		}
	}
	for _, subject := range []string{">", nodeSubject(a.Self(), wildcard), nodeSubject(a.Self(), "c"), anyHello, replyPrefix("a", "b") + ".>"} {
		_, err := c.SubscribeSync(subject)
		must(t, err)
		expectViolation(subject)
	}
	message := func(from, text string) []byte {
		e := envelope{kind: kindChunk, number: 1, size: len(text), from: Address{from, "x"}, to: "a", service: "test"}
		return e.encode([]byte(text))
	}
	for _, as := range []string{"a", "b"} {
		for _, subject := range []string{nodeSubject(a.Self(), as), helloSubject("a", as), replyPrefix("a", as) + ".x"} {
			must(t, c.Publish(subject, message(as, "on its subject")))
			expectViolation(subject)
		}
		must(t, c.Publish(nodeSubject(a.Self(), "c"), message(as, "in its envelope")))
	}
	must(t, c.Publish(nodeSubject(a.Self(), "c"), message("c", "honest")))
	if in := a.next(t); in.from.Region != "c" || string(in.payload) != "honest" || !a.log.has("claims to be from region") {
		t.Errorf("the first to arrive was %q from %v", in.payload, in.from)
	}
	if isSendersReplySubject(nodeSubject(a.Self(), "b"), helloSubject("a", "c")) || isSendersReplySubject(replyPrefix("a", "cc")+".x", helloSubject("a", "c")) {
		t.Error("a sender can have answers sent to others")
	}
	b.reach(t, a.Self(), a)
}

func TestOnlyNodesGetInAtTheGeoPort(t *testing.T) {
	t.Parallel()
	ca := certstest.NewCA(t)
	a, foreign := startSecured(t, "a", ca.Identity("a")), certstest.NewCA(t).Node("b")
	foreign.CA = ca.Node("b").CA
	for who, config := range map[string]*tls.Config{
		"no certificate": certstest.Open(t, certs.Files{CA: foreign.CA}).Client("127.0.0.1"),
		"a client":       certstest.Open(t, ca.Client("admin")).Client("127.0.0.1"),
		"another CA":     certstest.Open(t, foreign).Client("127.0.0.1"),
	} {
		if conn, err := nats.Connect(a.ListenAddress(), nats.Secure(config)); err == nil {
			conn.Close()
			t.Errorf("%s got in", who)
		}
	}
	regiontest.Eventually(t, "the log says so", func() bool { return a.log.has("refused a caller on the geo port") })
}

func TestAPeerThatIsNotWhoItShouldBeIsNamed(t *testing.T) {
	t.Parallel()
	ca, other := certstest.NewCA(t), certstest.NewCA(t)
	a, plain := startSecured(t, "a", ca.Identity("a")), startRegion(t, "plain")
	a.list(t, "b", startSecured(t, "c", ca.Identity("c")).ListenAddress())
	a.list(t, "plain", plain.ListenAddress())
	plain.list(t, "a", a.ListenAddress())
	foreign := startSecured(t, "foreign", other.Identity("foreign"))
	a.list(t, "foreign", foreign.ListenAddress())
	a.list(t, "url", "nats://"+plain.ListenAddress())
	wary := startSecured(t, "wary", other.Identity("wary", ca))
	wary.list(t, "a", a.ListenAddress())

	a.awaitProblem(t, "b", `is for region "c", not "b"`)
	a.awaitProblem(t, "plain", "it does not use TLS")
	a.awaitProblem(t, "url", "it does not use TLS")
	a.awaitProblem(t, "foreign", "is not trusted")
	plain.awaitProblem(t, "a", "it requires TLS")
	wary.awaitProblem(t, "a", "it refused this node's certificate")
}

func TestARegionOutsideTheCatalogCannotChangeIt(t *testing.T) {
	t.Parallel()
	ctx, ca := t.Context(), certstest.NewCA(t)
	a, d := startSecured(t, "a", ca.Identity("a")), startSecured(t, "d", ca.Identity("d"))
	a.list(t, "a", a.ListenAddress())
	d.list(t, "d", d.ListenAddress())
	must(t, d.catalog.Tenants.Create(ctx, policy.Tenant{Name: "from-d", Regions: []string{"d"}}))
	d.list(t, "a", a.ListenAddress())
	d.awaitProblem(t, "a", "region a does not have region d in its catalog")
	if len(a.catalog.Regions.Names()) != 1 || len(a.catalog.Tenants.Names()) != 0 || !a.log.has("is not in the catalog") {
		t.Fatalf("the catalog has %v and %v", a.catalog.Regions.Names(), a.catalog.Tenants.Names())
	}

	must(t, a.catalog.Regions.Create(ctx, policy.Region{Name: "d", Geo: []string{d.ListenAddress()}}))
	agree(t, a, d)
	regiontest.Eventually(t, "both links are up", func() bool { return a.Up("d") && d.Up("a") })

	// A connection that was let in is shut out once its region is deleted.
	conn, err := nats.Connect(a.ListenAddress(), nats.Secure(ca.Identity("d").ClientConfig("a")), nats.CustomInboxPrefix(replyPrefix("a", "d")))
	must(t, err)
	defer conn.Close()
	must(t, a.catalog.Tenants.Delete(ctx, "from-d"), a.catalog.Regions.Delete(ctx, "d"))
	regiontest.Eventually(t, "the link is dropped", func() bool { return len(a.Status()) == 0 })
	chunk := envelope{kind: kindChunk, number: 1, from: Address{"d", "x"}, to: "a", service: "test"}
	ping := envelope{kind: kindPing, from: chunk.from, to: "a"}
	must(t, conn.Publish(nodeSubject(a.Self(), "d"), chunk.encode(nil)))
	reply, err := conn.Request(nodeSubject(a.Self(), "d"), ping.encode(nil), time.Minute)
	must(t, err)
	if pong, _, _ := parseEnvelope(reply.Data); pong.kind != kindRejectingPong || len(a.received) != 0 {
		t.Errorf("it got a pong of kind %d, and delivered %d datagrams", pong.kind, len(a.received))
	}
}

// The permissions here are those that the manual gives for an external NATS.
func TestAnExternalNATSWithTLSAndAUserForEachRegion(t *testing.T) {
	t.Parallel()
	ca := certstest.NewCA(t)
	options := &server.Options{Host: "127.0.0.1", Port: server.RANDOM_PORT, NoSigs: true, NoLog: true, TLSTimeout: 60, AuthTimeout: 60}
	files := certstest.Open(t, ca.Node("nats"))
	options.TLSConfig = files.Server(files)
	for _, r := range []string{"a", "b"} {
		options.Users = append(options.Users, &server.User{Username: r, Password: password, Permissions: &server.Permissions{
			Publish:   &server.SubjectPermission{Allow: []string{"geminga.*.hello." + r, "geminga.*.node.*." + r, "geminga." + r + ".reply.>"}},
			Subscribe: &server.SubjectPermission{Allow: []string{"geminga." + r + ".hello.*", "geminga." + r + ".node.>", "geminga.*.reply." + r + ".>"}},
		}})
	}
	shared, err := server.NewServer(options)
	must(t, err)
	shared.Start()
	t.Cleanup(shared.Shutdown)

	start := func(name, peer string, trusted *certstest.CA) *region {
		urls := []string{fmt.Sprintf("tls://%s:%s@%s", name, password, shared.Addr())}
		r := startWith(t, Options{
			Region: name, Node: "one", Catalog: openCatalog(t, name), URLs: urls, Dial: map[string][]string{peer: urls},
			Identity: ca.Identity(name), ExternalTLS: certstest.Open(t, trusted.Client(name)),
		})
		r.list(t, peer, urls[0])
		return r
	}
	a, b := start("a", "b", ca), start("b", "a", ca)
	a.reach(t, b.Self(), b)
	b.reach(t, a.Self(), a)

	misled := start("c", "a", certstest.NewCA(t))
	misled.awaitProblem(t, "a", "is not trusted")
	if misled.log.has(password) {
		t.Error("the password is in the log")
	}
}
