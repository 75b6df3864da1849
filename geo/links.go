package geo

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/geoaddr"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/policy"
)

// Address names a node. When sending, an empty Node means any one node of the region, and the same one
// for as long as that one answers and is in touch with the rest.
type Address struct{ Region, Node string }

// NonPersistentService carries the messages of non-persistent topics, which together get one tenant's part of a link.
const NonPersistentService = "non-persistent"

type Options struct {
	Region, Node string
	// Listen is the host:port of the embedded NATS server; port 0 picks one.
	Listen string
	// Mesh, a [*cluster.Node], routes the embedded server to those of the region's other brokers.
	// It may be nil in a region of one node.
	Mesh membership
	// URLs are those of an external NATS for this region. With any, no server is embedded.
	URLs []string
	// Identity turns on mutual TLS with the other regions' brokers, and shuts out regions that the catalog lacks.
	Identity *certs.Identity
	// ExternalTLS, and the NATS credentials in CredentialsFile, are for the URLs in URLs and Dial. Both may be left out.
	ExternalTLS     *certs.Store
	CredentialsFile string
	Catalog         *policy.Catalog
	// Dial has addresses by region, in place of the catalog's: host:port, or URLs, which may hold credentials.
	Dial    map[string][]string
	Logger  *slog.Logger
	Metrics prometheus.Registerer // may be nil
	// MemoryBudget is the whole node's, of which the links' buffers take their shares; 1 GiB if zero.
	MemoryBudget int64
	// MaxBandwidth caps the bytes a second that this region sends to each other one; no limit if zero. Its live brokers
	// take equal parts.
	MaxBandwidth int64
}

type LinkStatus struct {
	Region    string
	Up        bool
	RoundTrip time.Duration // of the last ping, time spent behind data included; zero while down
	Problem   string        // why it is down
	// Version is the link's, and PeerVersion the other region's. Both are zero while it is down.
	Version, PeerVersion int
}

type Links struct {
	self    Address
	bootID  uint64
	started time.Time
	options Options
	numbers atomic.Uint64
	catalog *policy.Catalog
	mesh    membership
	dial    map[string][]geoaddr.Address
	logger  *slog.Logger
	metrics *metrics

	server      *embeddedServer // nil with an external NATS
	routes      *routes         // nil then too, and without a mesh
	group       *tasks.Group
	detached    atomic.Bool  // from the metadata store
	stall       atomic.Int64 // the longest that this process has lately waited for a processor
	receiver    *receiver
	catalogSync *catalogSync
	rpc         *rpcEndpoint

	handlers sync.Map // of *handler, by service
	onUp     sync.Map // whose keys are *func(region string)

	// links has one for each region, this one included. The list is read for every frame, so it is replaced, under
	// changing, and never changed. It is in order of name.
	links    atomic.Pointer[[]*link]
	changing sync.Mutex
}

type handler func(from Address, payload []byte)

// Start listens, and from then on dials every other region of the catalog. It does not wait for them,
// or for an external NATS.
func Start(ctx context.Context, o Options) (*Links, error) {
	if err := cmp.Or(names.Check("region", o.Region), names.Check("node", o.Node)); err != nil {
		return nil, err
	}
	l := &Links{
		self:    Address{o.Region, o.Node},
		bootID:  rand.Uint64(),
		started: time.Now(),
		options: o,
		catalog: o.Catalog,
		mesh:    o.Mesh,
		dial:    map[string][]geoaddr.Address{},
		group:   tasks.NewGroup(),
		logger:  cmp.Or(o.Logger, slog.New(slog.DiscardHandler)),
		metrics: newMetrics(o.Metrics),
	}
	external, err := geoaddr.ParseAll(o.URLs)
	if err != nil {
		return nil, fmt.Errorf("the external NATS: %w", err)
	}
	for region, texts := range o.Dial {
		l.dial[region], err = geoaddr.ParseAll(texts)
		if err != nil {
			return nil, fmt.Errorf("the geo address of region %s: %w", region, err)
		}
	}
	if len(external) == 0 {
		l.server, err = startServer(o.Listen, l)
		if err != nil {
			return nil, err
		}
	}
	if l.mesh != nil {
		l.group.Every(storeInterval, l.checkStore)
		if l.server != nil {
			l.routes = startRoutes(l)
		}
	}
	l.group.Go(l.measureStalls)
	l.catalogSync, l.rpc = startCatalogSync(l), startRPC(l)
	l.receiver, err = startReceiver(l, external)
	if err == nil {
		err = l.linkOwnRegion(ctx, external)
	}
	if err != nil {
		l.Close()
		return nil, fmt.Errorf("connect to this region's NATS: %w", err)
	}
	var following sync.Mutex
	follow := func() {
		following.Lock()
		defer following.Unlock()
		l.reconcileLinks()
		l.catalogSync.pushChanges()
	}
	l.catalogSync.group.OnStop(l.catalog.Watch(func(policy.Change) { follow() }))
	follow()
	return l, nil
}

// linkOwnRegion reaches this region's nodes as any other's, through its own NATS.
func (l *Links) linkOwnRegion(ctx context.Context, external []geoaddr.Address) error {
	if l.server == nil {
		l.add(newLink(l, l.self.Region, external, func() {}))
		return nil
	}
	address, err := geoaddr.Parse(l.ListenAddress())
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	up := make(chan struct{})
	l.add(newLink(l, l.self.Region, []geoaddr.Address{address}, sync.OnceFunc(func() { close(up) })))
	if !tasks.Await(ctx, up) {
		return ctx.Err()
	}
	return nil
}

// reconcileLinks makes the links match the catalog's regions and their addresses.
func (l *Links) reconcileLinks() {
	wanted := map[string][]geoaddr.Address{}
	for _, name := range l.catalog.Regions.Names() {
		region, _ := l.catalog.Regions.Get(name)
		wanted[name] = l.dial[name]
		if len(wanted[name]) == 0 {
			wanted[name], _ = geoaddr.ParseAll(region.Geo) // the catalog has checked them
		}
	}
	for _, lnk := range l.remoteLinks() {
		if addresses, ok := wanted[lnk.region]; !ok || !slices.Equal(addresses, lnk.addresses) {
			l.remove(lnk)
		}
	}
	for region, addresses := range wanted {
		if l.link(region) == nil {
			l.add(newLink(l, region, addresses, func() { l.notifyUp(region) }))
		}
	}
}

func (l *Links) add(lnk *link) {
	l.changing.Lock()
	links := append(l.linksBut(lnk.region), lnk)
	slices.SortFunc(links, func(a, b *link) int { return cmp.Compare(a.region, b.region) })
	l.links.Store(&links)
	l.changing.Unlock()
	lnk.group.Go(lnk.run)
}

func (l *Links) remove(lnk *link) {
	l.changing.Lock()
	l.links.Store(new(l.linksBut(lnk.region)))
	l.changing.Unlock()
	lnk.group.Stop()
	l.metrics.forget(lnk.region)
}

func (l *Links) all() []*link {
	if links := l.links.Load(); links != nil {
		return *links
	}
	return nil
}

func (l *Links) link(region string) *link {
	for _, lnk := range l.all() {
		if lnk.region == region {
			return lnk
		}
	}
	return nil
}

func (l *Links) linksBut(region string) []*link {
	return slices.DeleteFunc(slices.Clone(l.all()), func(lnk *link) bool { return lnk.region == region })
}

// remoteLinks returns the links to other regions, in order of name.
func (l *Links) remoteLinks() []*link { return l.linksBut(l.self.Region) }

func (l *Links) notifyUp(region string) {
	l.catalogSync.election.runRound(l.group.Context())
	for callback := range l.onUp.Range {
		(*callback.(*func(string)))(region)
	}
}

// Close drops the links, with whatever is queued on them, and stops the server.
func (l *Links) Close() {
	l.catalogSync.group.Stop()
	for _, lnk := range append(l.remoteLinks(), l.link(l.self.Region)) {
		if lnk != nil {
			l.remove(lnk)
		}
	}
	if l.receiver != nil {
		l.receiver.close()
	}
	l.group.Stop()
	if l.routes != nil {
		l.routes.close()
	}
	if l.server != nil {
		l.server.Shutdown()
		l.server.WaitForShutdown()
	}
}

// now is the clock of pings and packets.
func (l *Links) now() time.Duration { return time.Since(l.started) }

func (l *Links) Self() Address { return l.self }

// ListenAddress returns the host:port of the embedded server, until Close. It is empty if there is none.
func (l *Links) ListenAddress() string {
	if l.server == nil {
		return ""
	}
	return l.server.Addr().String()
}

// Send is SendOn with one flow for each service.
func (l *Links) Send(to Address, service string, parts ...[]byte) bool {
	return l.SendOn(nil, to, service, parts...)
}

// SendOn queues a datagram of up to 64 MiB, in any number of parts, and never blocks. Neither they nor their
// list may be changed afterwards.
// A flow's datagrams for one node arrive in order, or not at all. It reports false if the link is down or
// already holds 48 MiB. The region may be this one.
func (l *Links) SendOn(flow *Flow, to Address, service string, parts ...[]byte) bool {
	d := &datagram{flow: flow, service: service, parts: parts}
	for _, part := range parts {
		d.size += len(part)
	}
	lnk := l.link(to.Region)
	if lnk == nil || d.size > maxDatagram || len(service) > maxText || len(to.Node) > maxText {
		return false
	}
	s := lnk.session.Load()
	if service == LeaseService {
		s = lnk.leaseSession(to.Node)
	}
	if s == nil || service == LeaseService && s.version() < version.V2 && to.Region != l.self.Region {
		return false
	}
	d.node, d.inChunks = cmp.Or(to.Node, s.contact().node), service == LeaseService || !s.usesPackets()
	queued := s.link.sender.queue.add(d)
	if !queued {
		l.metrics.dropped.WithLabelValues("queue_full").Inc()
	}
	return queued
}

// Handle passes a service's datagrams to h, in place of any former handler. It is called for one at a time, and must
// not block; it may keep the payload. Stop does not wait for a call under way.
func (l *Links) Handle(service string, h func(from Address, payload []byte)) (stop func()) {
	var oneAtATime sync.Mutex
	return l.HandleBorrowed(service, func(from Address, payload []byte) {
		oneAtATime.Lock()
		defer oneAtATime.Unlock()
		h(from, bytes.Clone(payload))
	})
}

// HandleBorrowed is Handle for a handler that keeps nothing of the payload, whose memory is then used again, and that
// may be called for several senders at once.
func (l *Links) HandleBorrowed(service string, h func(from Address, payload []byte)) (stop func()) {
	entry := new(handler(h))
	l.handlers.Store(service, entry)
	return func() { l.handlers.CompareAndDelete(service, entry) }
}

// Up reports whether a region has been heard on its link in the last three seconds or so.
func (l *Links) Up(region string) bool {
	lnk := l.link(region)
	return lnk != nil && lnk.session.Load() != nil
}

// Version says which formats may be sent to a region: the newest version that both it and this one have. It is zero
// while the link is down. It can fall, as when the other region is rebuilt with an older release.
func (l *Links) Version(region string) int {
	if lnk := l.link(region); lnk != nil {
		return lnk.status().Version
	}
	return 0
}

// OnUp calls up, which must not block, whenever the link to another region comes up, changes its version or moves to another
// server. What was sent before then may have been lost. Stop does not wait for a call under way.
func (l *Links) OnUp(up func(region string)) (stop func()) {
	l.onUp.Store(&up, nil)
	return func() { l.onUp.Delete(&up) }
}

// Status describes the links to the other regions, in order of name.
func (l *Links) Status() (all []LinkStatus) {
	for _, lnk := range l.remoteLinks() {
		all = append(all, lnk.status())
	}
	return all
}
