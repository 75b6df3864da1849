package binary

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/broker/internal/admission"
	"github.com/geminga-mq/geminga/broker/internal/directory"
	"github.com/geminga-mq/geminga/broker/internal/groups"
	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/prom"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

const (
	// nodeRequests bounds the slow commands under way on all connections.
	nodeRequests = 50_000
	// closeGracePeriod is how long closing waits for clients to read their last frames.
	closeGracePeriod  = time.Second
	acceptRetryDelay  = 100 * time.Millisecond
	drainPollInterval = 10 * time.Millisecond
	shutdownDelay     = 250 * time.Millisecond
)

// Options configure a Server. All but Auth are required.
type Options struct {
	Node           *cluster.Node
	Topics         *registry.Registry
	Lookup         *lookup.Resolver
	Directory      *directory.Directory
	Catalog        *policy.Catalog
	Groups         *groups.Coordinator
	Auth           *auth.Authenticator // if nil, every client is a superuser
	ConnLimiter    *admission.ConnLimiter
	MaxAttached    int // producers, consumers and topic watchers together
	MaxMessageSize int
	// Relays says that any client may open topics here that another broker owns. Otherwise only one that names a broker
	// may, as when the other brokers have been given a single address and this one not yet.
	Relays bool
	// KeepAlive is the silence after which a client is pinged. After twice as
	// long it is dropped, as is one that takes no bytes for that long.
	KeepAlive time.Duration
	// PublishBuffer bounds the bytes that were read but are not yet durable.
	PublishBuffer int64
	Memory        memory.Budget
	Logger        *slog.Logger
	// Outdated reports whether a connection opened at that time predates a failover of the namespace, so that its
	// client should dial again.
	Outdated func(namespace names.Namespace, opened time.Time) bool
}

// Server serves the clients of some listeners.
type Server struct {
	options   Options
	listeners []net.Listener
	tasks     *tasks.Group
	requests  *semaphore.Weighted
	slots     *clientSlots

	catalogChanged tasks.Broadcast

	frameBudget, publishBudget *fairBudget
	commandUsage               tenantUsage // in frameBudget, for large frames other than SEND
	ackUsage                   tenantUsage // in publishBudget, for acks that await a receipt
	deliveryCredit             *creditPool
	shedConns                  atomic.Int64 // connections closed for the memory that they held
	upstreams                  atomic.Int64 // connections that relays have to owners
	resubscribing              sync.Map     // of each resubscription's token to its *consumer

	mu      sync.Mutex
	clients map[*client]struct{} // nil once closed
}

// Serve starts accepting clients. The listeners are the server's from then on.
func Serve(listeners []net.Listener, o Options) *Server {
	s := &Server{
		options: o, listeners: listeners, tasks: tasks.NewGroup(), clients: map[*client]struct{}{},
		slots:    &clientSlots{limit: int64(o.MaxAttached)},
		requests: semaphore.NewWeighted(nodeRequests), deliveryCredit: newCreditPool(int(o.Memory.Delivering())),
		frameBudget:   newFairBudget(o.Memory.Arriving(), o.Memory.Arriving()/4),
		publishBudget: newFairBudget(o.PublishBuffer, o.PublishBuffer/8),
	}
	if o.Auth != nil {
		s.watchPermissions()
	}
	s.tasks.OnStop(o.Catalog.Watch(func(policy.Change) { s.catalogChanged.Notify() }))
	s.tasks.Every(pressureCheckInterval, s.shedSlowClients)
	for _, listener := range listeners {
		s.tasks.Go(func(ctx context.Context) { s.accept(ctx, listener) })
	}
	return s
}

func (s *Server) accept(ctx context.Context, listener net.Listener) {
	for ctx.Err() == nil {
		socket, err := listener.Accept()
		switch {
		case err == nil:
			s.start(socket)
		case errors.Is(err, net.ErrClosed):
			return
		default:
			// Most likely there are no file descriptors left, which passes.
			s.options.Logger.Warn("cannot accept a client", "error", err)
			tasks.Sleep(ctx, acceptRetryDelay)
		}
	}
}

func (s *Server) start(socket net.Conn) {
	// Clients try their next address when a connection fails, but not all do when a lookup does.
	detached := s.options.Node.Detached()
	s.mu.Lock()
	defer s.mu.Unlock()
	if detached || s.clients == nil {
		socket.Close()
		return
	}
	c := newClient(s, socket)
	ticket := s.options.ConnLimiter.Admit(socket, c.conn.isFromNode())
	c.conn.admissionErr = ticket.Refusal
	s.clients[c] = struct{}{}
	s.tasks.Go(func(context.Context) {
		c.serve()
		ticket.Release()
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.clients, c)
	})
}

func (s *Server) connected() []*client {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.clients))
}

// Close sends what is queued, closes every connection and waits for its goroutines.
func (s *Server) Close(ctx context.Context) {
	for _, listener := range s.listeners {
		listener.Close()
	}
	s.mu.Lock()
	clients := slices.Collect(maps.Keys(s.clients))
	s.clients = nil
	s.mu.Unlock()

	drainRelays(ctx, clients)
	// The Go client reconnects twice if its socket closes just as it is told to move.
	if len(clients) > 0 {
		tasks.Sleep(ctx, shutdownDelay)
	}
	for _, c := range clients {
		c.conn.out.finish()
	}
	ctx, cancel := context.WithTimeout(ctx, closeGracePeriod)
	defer cancel()
	for _, c := range clients {
		if !tasks.Await(ctx, c.conn.detached) {
			c.conn.close()
		}
	}
	s.tasks.Stop()
}

// drainRelays lets relayed producers have the receipts of what they have sent, which they would otherwise send again.
func drainRelays(ctx context.Context, clients []*client) {
	ctx, cancel := context.WithTimeout(ctx, closeGracePeriod)
	defer cancel()
	for _, c := range clients {
		c.relay.draining.Store(true)
	}
	for _, c := range clients {
		for c.relay.awaitsReceipts() && tasks.Sleep(ctx, drainPollInterval) {
		}
	}
}

// A slow client is left alone while there is memory for everybody. Once others wait for the memory that it holds, its
// connection is closed. It loses nothing: a message without a receipt or an ack is sent again.

const (
	pressureCheckInterval = 500 * time.Millisecond
	// A reader is slow if it would need more than slowReaderTicks to take what is queued for it.
	slowReaderTicks = 20
	// A sender is slow if less than slowSenderBytes bytes of a large frame come within slowSenderTicks.
	slowSenderBytes, slowSenderTicks = 128 << 10, 20
)

var (
	errSlowReader = errors.New("it takes its messages too slowly, and others need the memory (memoryBudget)")
	errSlowSender = errors.New("it sends a large frame too slowly, and others need the memory (memoryBudget)")
)

func (s *Server) shedSlowClients(context.Context) {
	s.publishBudget.tick()
	sendersWait := s.frameBudget.tick()
	s.deliveryCredit.grantQueued(0) // the pool may have grown
	if _, readersWait := s.deliveryCredit.state(); readersWait {
		s.shedSlowReaders()
	}
	if !sendersWait {
		return
	}
	for _, c := range s.connected() {
		if c.intake.sendsSlowly() {
			s.shed(c.conn, errSlowSender)
		}
	}
}

func (s *Server) shed(c *conn, why error) {
	if c.ctx.Err() == nil {
		s.shedConns.Add(1)
		c.logCloseReason(why)
		c.close()
	}
}

// shedSlowReaders closes connections until the slow ones hold no more than a quarter of the credit.
// Those nearest to their end stay, so that some always finish.
func (s *Server) shedSlowReaders() {
	type reader struct {
		*conn
		held, ticks int
	}
	var slow []reader
	for _, c := range s.connected() {
		if held, ticks := c.conn.out.tick(); ticks > slowReaderTicks {
			slow = append(slow, reader{c.conn, held, ticks})
		}
	}
	slices.SortFunc(slow, func(a, b reader) int { return cmp.Compare(a.ticks, b.ticks) })
	tolerated := s.deliveryCredit.size() / 4
	for _, r := range slow {
		tolerated -= r.held
		if tolerated < 0 {
			s.shed(r.conn, errSlowReader)
		}
	}
}

func (s *Server) Collectors() []prometheus.Collector {
	return []prometheus.Collector{
		prom.Gauge("pulsar_active_connections", "Open connections of the binary protocol.", func() int { return len(s.connected()) }),
		prom.Gauge("geminga_publish_buffer_bytes", "Size of the messages that were received and are not yet durable.", s.publishBudget.inUse),
		prom.Gauge("geminga_delivery_buffer_bytes", "Memory set aside for what clients' sockets have yet to take.", func() int {
			used, _ := s.deliveryCredit.state()
			return used
		}),
		prom.Gauge("geminga_relayed_connections", "Connections that this broker has to the owners of its clients' topics, for a single address.", s.upstreams.Load),
		prometheus.NewCounterFunc(prometheus.CounterOpts{
			Name: "geminga_slow_connections_closed_total",
			Help: "Connections closed because they held memory that others waited for.",
		}, func() float64 { return float64(s.shedConns.Load()) }),
	}
}
