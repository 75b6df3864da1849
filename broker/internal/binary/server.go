package binary

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/broker/internal/admission"
	"github.com/geminga-mq/geminga/broker/internal/directory"
	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

const (
	// nodeRequests bounds the slow commands under way on all connections.
	nodeRequests = 50_000
	// closeGracePeriod is how long closing waits for clients to read their last frames.
	closeGracePeriod = time.Second
	acceptRetryDelay = 100 * time.Millisecond
)

// Topics opens the topics that this node owns.
type Topics interface {
	OpenForClient(ctx context.Context, name names.Topic, mayCreate bool) (*topic.Topic, error)
	AdmitProducerSchema(context.Context, *topic.Topic, schema.Schema) (version int64, err error)
	AdmitConsumerSchema(context.Context, *topic.Topic, schema.Schema) error
}

// Lookup answers what a client may ask of any broker.
type Lookup interface {
	Resolve(context.Context, lookup.Request) (lookup.Endpoint, error)
	Partitions(ctx context.Context, name names.Topic, mayCreate bool) (int, error)
	Exists(context.Context, names.Topic) (bool, error)
	List(context.Context, names.Namespace) ([]names.Topic, error)
	Schema(ctx context.Context, name names.Topic, version *int64) (schema.Version, error)
	FailoverEpoch(context.Context, names.Namespace) (int, error)
}

// Options configure a Server. All but Auth are required.
type Options struct {
	Node           *cluster.Node
	Topics         Topics
	Lookup         Lookup
	Directory      *directory.Directory
	Catalog        *policy.Catalog
	Auth           *auth.Authenticator // if nil, every client is a superuser
	ConnLimiter    *admission.ConnLimiter
	MaxAttached    int // producers, consumers and topic watchers together
	MaxMessageSize int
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
	issuers   auth.Issuers
	unwatch   func()
	tasks     *tasks.Group
	requests  *semaphore.Weighted
	slots     *clientSlots

	frameBudget, publishBudget *fairBudget
	commandUsage               tenantUsage // in frameBudget, for large frames other than SEND
	ackUsage                   tenantUsage // in publishBudget, for acks that await a receipt
	deliveryCredit             *creditPool
	shedConns                  atomic.Int64 // connections closed for the memory that they held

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
	s.watchPermissions()
	s.tasks.Every(pressureCheckInterval, s.shedSlowClients)
	for _, listener := range listeners {
		s.tasks.Go(func(ctx context.Context) { s.accept(ctx, listener) })
	}
	return s
}

func (s *Server) accept(ctx context.Context, listener net.Listener) {
	for {
		socket, err := listener.Accept()
		switch {
		case err == nil:
			s.start(socket)
		case errors.Is(err, net.ErrClosed):
			return
		default:
			// Most likely there are no file descriptors left, which passes.
			s.options.Logger.Warn("cannot accept a client", "error", err)
			if !tasks.Sleep(ctx, acceptRetryDelay) {
				return
			}
		}
	}
}

func (s *Server) start(socket net.Conn) {
	// Clients try their next address when a connection fails, but not all do when a lookup does.
	if s.options.Node.Detached() {
		socket.Close()
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.clients == nil {
		socket.Close()
		return
	}
	c := newClient(s, socket)
	ticket := s.options.ConnLimiter.Admit(socket, c.conn.isRelayed())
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

const shutdownDelay = 250 * time.Millisecond

// Close sends what is queued, closes every connection and waits for its goroutines.
func (s *Server) Close(ctx context.Context) {
	for _, listener := range s.listeners {
		listener.Close()
	}
	s.unwatch()
	s.mu.Lock()
	clients := slices.Collect(maps.Keys(s.clients))
	s.clients = nil
	s.mu.Unlock()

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
		select {
		case <-c.conn.detached:
		case <-ctx.Done():
			c.conn.close()
		}
	}
	s.tasks.Stop()
}
