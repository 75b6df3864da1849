package geo

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/policy"
)

// severable is a real node whose tunnels can be made to swallow everything. Gossip goes on, so it gives no hint.
type severable struct {
	*cluster.Node
	cuts *sync.Map // of [2]string, the dialler first
}

func (m severable) Dial(ctx context.Context, node, service string) (net.Conn, error) {
	cut := func() bool {
		_, cut := m.cuts.Load([2]string{m.Self().Name, node})
		return cut
	}
	if cut() {
		return nil, errors.New("cut")
	}
	conn, err := m.Node.Dial(ctx, node, service)
	return severed{conn, cut}, err
}

type severed struct {
	net.Conn
	cut func() bool
}

func (c severed) Read(p []byte) (int, error) {
	for {
		if n, err := c.Conn.Read(p); err != nil || !c.cut() {
			return n, err
		}
	}
}

func (c severed) Write(p []byte) (int, error) {
	if c.cut() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

// trio is a region of three brokers.
type trio struct {
	*regiontest.Region
	nodes []*region
	cuts  sync.Map
}

func startTrio(t *testing.T, name string, urls ...string) *trio {
	t.Helper()
	r := &trio{Region: regiontest.NewRegion(t, "", "", "")}
	for i := range r.Nodes {
		r.nodes = append(r.nodes, r.startNode(t, name, i, urls...))
	}
	r.awaitWhole(t)
	return r
}

func (r *trio) startNode(t *testing.T, name string, i int, urls ...string) *region {
	catalog, err := policy.OpenCatalog(t.Context(), r.Nodes[i].Store(), name, nil)
	must(t, err)
	t.Cleanup(catalog.Close)
	return startWith(t, Options{
		Region: name, Node: regiontest.NodeName(i), Catalog: catalog, Mesh: severable{r.Nodes[i], &r.cuts}, URLs: urls,
	})
}

func startWith(t testing.TB, o Options) *region {
	t.Helper()
	log := new(logBuffer)
	o.Listen, o.Logger = "127.0.0.1:0", slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	links, err := Start(t.Context(), o)
	must(t, err)
	r := &region{Links: links, log: log, received: make(chan catalogMessage, 1024), stop: sync.OnceFunc(links.Close)}
	t.Cleanup(r.stop)
	links.Handle("test", func(from Address, payload []byte) { r.received <- catalogMessage{from, payload} })
	return r
}

func (r *trio) awaitWhole(t *testing.T) {
	t.Helper()
	for _, from := range r.nodes {
		for _, to := range r.nodes {
			from.reach(t, to.Self(), to)
		}
	}
}

func (r *trio) cut(i, j int) {
	r.cuts.Store([2]string{regiontest.NodeName(min(i, j)), regiontest.NodeName(max(i, j))}, nil)
}

func (r *trio) addresses() (addresses []string) {
	for _, n := range r.nodes {
		addresses = append(addresses, n.ListenAddress())
	}
	return addresses
}

// reach sends to an address until a datagram arrives at one of the nodes.
func (r *region) reach(t *testing.T, to Address, at ...*region) {
	t.Helper()
	service := rand.Text()
	var arrived atomic.Bool
	for _, n := range at {
		defer n.Handle(service, func(Address, []byte) { arrived.Store(true) })()
	}
	regiontest.Eventually(t, fmt.Sprintf("%v reaches %v", r.Self(), to), func() bool {
		r.Send(to, service, nil)
		return arrived.Load()
	})
}

// contactIn waits for the link to a region, and returns the index of the node at its other end.
func (r *region) contactIn(t *testing.T, other *trio) (index int) {
	t.Helper()
	regiontest.Eventually(t, "the link is up", func() bool {
		k := r.link(other.nodes[0].Self().Region)
		if k == nil {
			return false
		}
		s := k.session.Load()
		index = slices.IndexFunc(other.nodes, func(n *region) bool { return s != nil && n.Self().Node == s.contact().node })
		return index >= 0
	})
	return index
}

func TestRoutesFollowGossipAndTakeOnlyTheTunnel(t *testing.T) {
	t.Parallel()
	r := startTrio(t, "b")
	a, b, c := r.nodes[0], r.nodes[1], r.nodes[2]
	payload := noise(1, 3<<20)
	if !c.Send(a.Self(), "test", payload) || !bytes.Equal(a.next(t).payload, payload) {
		t.Error("a datagram between nodes was damaged")
	}

	r.cut(0, 1)
	regiontest.Eventually(t, "the cut route has closed", func() bool { return a.server.NumRoutes() == 1 && b.server.NumRoutes() == 1 })
	// A server that gains routes would now tell each end of the other.
	c.stop()
	r.Stop(2)
	r.Start(2)
	c = r.startNode(t, "b", 2)
	r.nodes[2] = c
	for _, n := range []*region{a, b} {
		n.reach(t, c.Self(), c)
		c.reach(t, n.Self(), n)
	}
	for _, n := range r.nodes {
		routez, err := n.server.Routez(nil)
		must(t, err)
		if slices.ContainsFunc(routez.Routes, func(route *server.RouteInfo) bool { return route.DidSolicit }) || n.log.has("uthentication") {
			t.Errorf("a server has dialled for itself, at %v", n.Self())
		}
	}
	if a.server.NumRoutes() != 1 || a.health() != (nodeHealth{reachable: 2, registered: 3, version: version.Newest}) {
		t.Errorf("across the cut, there are %d routes and a standing of %+v", a.server.NumRoutes(), a.health())
	}
	r.cuts.Clear()
	r.awaitWhole(t)
}

func TestTheRoutePortIsOnLoopbackAndWantsItsSecret(t *testing.T) {
	s, err := startServer("127.0.0.1:0", &Links{self: Address{"a", "a1"}, mesh: severable{}, logger: slog.New(slog.DiscardHandler)})
	must(t, err)
	defer s.Shutdown()
	if !s.ClusterAddr().IP.IsLoopback() {
		t.Fatalf("it listens on %v", s.ClusterAddr())
	}
	conn, err := net.Dial("tcp", s.ClusterAddr().String())
	must(t, err)
	defer conn.Close()
	_, err = fmt.Fprintf(conn, "CONNECT {\"user\":%q,\"pass\":\"\",\"cluster\":\"geminga\"}\r\n", routeUser)
	must(t, err, conn.SetReadDeadline(time.Now().Add(time.Minute)))
	var answer bytes.Buffer
	_, _ = answer.ReadFrom(conn)
	if !bytes.Contains(answer.Bytes(), []byte("Authorization Violation")) {
		t.Errorf("got %q", answer.Bytes())
	}
}

func TestALinkLeavesAServerThatFails(t *testing.T) {
	for name, fault := range map[string]func(b *trio, victim int, wan *proxy){
		"dead": func(b *trio, victim int, _ *proxy) {
			b.nodes[victim].stop()
			b.Stop(victim)
		},
		"paused": func(b *trio, victim int, wan *proxy) {
			wan.cut.Store(true)
			b.cut(victim, (victim+1)%3)
			b.cut(victim, (victim+2)%3)
		},
		"alone": func(b *trio, victim int, _ *proxy) {
			b.cut(victim, (victim+1)%3)
			b.cut(victim, (victim+2)%3)
		},
		"cut from one":    func(b *trio, victim int, _ *proxy) { b.cut(victim, (victim+1)%3) },
		"left its region": func(b *trio, victim int, _ *proxy) { b.Stop(victim) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := startTrio(t, "b")
			var wan []*proxy
			var addresses []string
			for i, address := range b.addresses() {
				wan = append(wan, startProxy(t, address))
				addresses = append(addresses, wan[i].address)
			}
			a := startRegion(t, "a")
			must(t, a.catalog.Regions.Create(t.Context(), policy.Region{Name: "b", Geo: addresses}))
			victim := a.contactIn(t, b)
			for _, n := range b.nodes {
				a.reach(t, n.Self(), n)
			}

			fault(b, victim, wan[victim])
			rest := slices.Delete(slices.Clone(b.nodes), victim, victim+1)
			a.reach(t, Address{Region: "b"}, rest...)
			for _, n := range rest {
				a.reach(t, n.Self(), n)
			}
		})
	}
}

func TestAStalledNodeDoesNotHoldUpTheOthers(t *testing.T) {
	t.Parallel()
	b, a := startTrio(t, "b"), startRegion(t, "a")
	door, stalled, other := b.nodes[0], b.nodes[1], b.nodes[2]
	must(t, a.catalog.Regions.Create(t.Context(), policy.Region{Name: "b", Geo: []string{door.ListenAddress()}}))
	a.reach(t, stalled.Self(), stalled)

	// In its place comes a peer that opens a route and then reads nothing, while gossip still has it as alive.
	stalled.routes.close()
	regiontest.Eventually(t, "its route has closed", func() bool { return door.server.NumRoutes() == 1 })
	near, far := net.Pipe()
	defer far.Close()
	door.routes.group.Go(func(ctx context.Context) { door.routes.pipe(ctx, near) })
	_, err := fmt.Fprintf(far, "INFO {\"server_id\":\"X\",\"server_name\":\"b/node-1\",\"proto\":1}\r\nRS+ $G %s\r\n", nodeSubject(stalled.Self(), wildcard))
	must(t, err)

	payload := noise(1, 1<<20)
	for sent := 0; sent < 200 && err == nil; { // three times what NATS queues for a route
		if _, err = fmt.Fprint(far, "PONG\r\n"); a.Send(stalled.Self(), "test", payload) {
			sent++
		}
	}
	a.reach(t, other.Self(), other)
	regiontest.Eventually(t, "the stalled route is closed", func() bool { return !door.routes.has("node-1") })
	if a.log.has("is down") {
		t.Error("the link went down with it")
	}
}

func TestOneNodeSpeaksForTheCatalog(t *testing.T) {
	t.Parallel()
	ctx, a, b := t.Context(), startTrio(t, "a"), startTrio(t, "b")
	seed := policy.Seed{Regions: []policy.Region{{Name: "a", Geo: a.addresses()}, {Name: "b", Geo: b.addresses()}}}
	must(t, a.nodes[1].catalog.Seed(ctx, seed), b.nodes[2].catalog.Seed(ctx, seed))

	var mu sync.Mutex
	senders := map[string][]string{} // of each tenant
	for _, n := range b.nodes {
		n.Handle(catalogService, func(from Address, payload []byte) {
			mu.Lock()
			defer mu.Unlock()
			for tenant := range senders {
				if bytes.Contains(payload, []byte(tenant)) && !slices.Contains(senders[tenant], from.Node) {
					senders[tenant] = append(senders[tenant], from.Node)
				}
			}
			n.catalogSync.enqueue(from, payload)
		})
	}
	speakers := func(want ...bool) {
		t.Helper()
		regiontest.Eventually(t, fmt.Sprint("the speakers are ", want), func() bool {
			return slices.EqualFunc(a.nodes[3-len(want):], want, func(n *region, speaks bool) bool {
				return n.Up("b") && speaks == (len(n.catalogSync.election.electedRegions()) == 1)
			})
		})
	}
	cross := func(tenant string) []string {
		t.Helper()
		mu.Lock()
		senders[tenant] = nil
		mu.Unlock()
		must(t, a.nodes[2].catalog.Tenants.Create(ctx, policy.Tenant{Name: tenant, Regions: []string{"a"}}))
		for _, n := range b.nodes {
			regiontest.Eventually(t, "the tenant arrives", func() bool { return slices.Contains(n.catalog.Tenants.Names(), tenant) })
		}
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(senders[tenant])
	}

	speakers(true, false, false)
	// Under load a claim may be late, and then two speak for a moment.
	round := 0
	regiontest.Eventually(t, "a change is sent by the speaker alone", func() bool {
		round++
		return slices.Equal(cross(fmt.Sprintf("tenant-%d-x", round)), []string{"node-0"})
	})
	a.nodes[0].stop() // gossip still holds it to be alive
	cross("orphan")
	speakers(true, false)
}
