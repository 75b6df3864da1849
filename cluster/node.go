package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/cluster/internal/gossip"
	"github.com/geminga-mq/geminga/cluster/internal/port"
	"github.com/geminga-mq/geminga/cluster/internal/rpc"
	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	rpcService  = "calls"
	pingMethod  = "ping"
	pingTimeout = time.Second
	// gossipDelay is more than gossip takes to notice a death.
	gossipDelay = 4 * time.Second
)

type Options struct {
	Region string
	Self   Member
	// NamedListeners has the URL at which the clients of each reach this node.
	NamedListeners map[string]string
	// Listener is the port between nodes. Join takes it over, even if it fails.
	Listener net.Listener
	// Identity turns on mutual TLS for that port. All of a region's nodes have one, or none.
	Identity *certs.Identity
	Metadata Metadata
	// Dir holds this node's copy of the metadata, if it has one, and by default its heartbeat file.
	Dir    string
	Logger *slog.Logger
	// MemoryBudget and PublishBuffer size the buffers for calls between nodes. Zero is the default.
	MemoryBudget, PublishBuffer int64
}

type Node struct {
	region            string
	regionID          string
	metadataAddresses []string
	self              nodeInfo // as it registered; alive has what it says now
	logger            *slog.Logger

	namedListeners map[string]string

	version        atomic.Int64 // as last read in the region's record
	checkingRegion sync.Mutex   // one read at a time, so that a slow one is not taken for a step back

	port      *port.Port
	failed    chan error
	store     *Store
	heartbeat *heartbeat
	pool      *gossip.Pool
	server    *rpc.Server
	client    *rpc.Client
	tasks     *tasks.Group
	closers   []func()

	mu              sync.Mutex
	alive           map[string]nodeInfo  // by gossip
	registered      map[string]nodeInfo  // by the metadata: every node that has ever joined
	downSince       map[string]time.Time // when gossip gave up on each
	suspected       map[string]bool      // those that gossip has given up on, but that may still answer
	silentSince     map[string]time.Time // since when each has not answered pings
	leftIncarnation map[string]int64     // the incarnation of each that announced a graceful stop
	started         time.Time
	metadataMembers MetadataMembers

	membersChanged tasks.Broadcast // at each change that gossip reports
}

// Join starts a node and returns once it knows who else is alive.
func Join(ctx context.Context, opts Options) (*Node, error) {
	n := &Node{
		region: opts.Region, self: nodeInfo{Member: opts.Self}, namedListeners: opts.NamedListeners, logger: opts.Logger, tasks: tasks.NewGroup(),
		alive: map[string]nodeInfo{}, registered: map[string]nodeInfo{},
		downSince: map[string]time.Time{}, silentSince: map[string]time.Time{}, suspected: map[string]bool{},
		leftIncarnation: map[string]int64{}, failed: make(chan error, 1),
	}
	if err := n.start(ctx, opts); err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

func (n *Node) start(ctx context.Context, opts Options) (err error) {
	n.port = port.Open(opts.Listener, n.region, n.self.Name, opts.Identity, n.logger)
	budget := memory.Budget(opts.MemoryBudget)
	n.server = rpc.Serve(n.port.Listen(rpcService), budget.RPC())
	n.client = rpc.NewClient(func(ctx context.Context, node string) (net.Conn, error) {
		return n.Dial(ctx, node, rpcService)
	}, budget.BookieQueue(opts.PublishBuffer))
	n.closers = append(n.closers, n.port.Close, n.server.Close, n.client.Close)

	n.heartbeat, err = openHeartbeat(opts)
	if err != nil {
		return err
	}
	n.serveHeartbeats()
	if err := n.connectStore(ctx, opts); err != nil {
		return err
	}
	if err := n.identifyRegion(ctx); err != nil {
		return err
	}
	if err := n.startHeartbeat(ctx, opts.Metadata); err != nil {
		return err
	}
	if err := n.register(ctx); err != nil {
		return err
	}

	// Until now an answer would have passed for one from this node's former incarnation, and kept its bundles from
	// being taken over.
	n.server.Handle(pingMethod, func(_ []byte, reply rpc.Reply) { reply(nil) })
	n.server.Handle(leaveMethod, n.serveLeave)
	n.Serve(checkRegionMethod, n.tasks.Go, errors.New("the node is stopping"), func(ctx context.Context, _ []byte) ([]byte, error) {
		return nil, n.checkRegion(ctx)
	})

	n.mu.Lock()
	n.alive[n.self.Name] = n.self
	n.mu.Unlock()
	n.pool, err = gossip.Start(ctx, gossip.Options{
		Port: n.port, Name: n.self.Name, Address: n.self.Address,
		Meta: nodeInfoFormat.Marshal(n.self), OnChange: n.onGossip, Logger: n.logger,
	})
	if err != nil {
		return err
	}
	n.closers = append(n.closers, n.pool.Close, func() {
		n.tellOthers(context.Background(), leaveTimeout, leaveMethod, []byte(n.self.Name)) // one that misses it logs a warning
	})
	n.joinMissingNodes(ctx)
	n.mu.Lock()
	n.started = time.Now()
	n.mu.Unlock()
	n.tasks.Every(500*time.Millisecond, n.joinMissingNodes)
	return nil
}

func (n *Node) Close() {
	n.tasks.Stop()
	for _, closer := range slices.Backward(n.closers) {
		closer()
	}
}

// Failed gives the reason once the node can no longer take part in its region.
func (n *Node) Failed() <-chan error { return n.failed }

func (n *Node) fail(err error) {
	select {
	case n.failed <- err:
	default:
	}
}

func (n *Node) Store() *Store { return n.store }

func (n *Node) Region() string { return n.region }

// RegionID tells this incarnation of the region from one rebuilt under the same name.
func (n *Node) RegionID() string { return n.regionID }

// Handle serves a method to the other nodes. The handler must not block. It
// replies once, with parts that never change; the request is not valid after that.
func (n *Node) Handle(method string, handler func(request []byte, reply func(err error, parts ...[]byte))) {
	n.server.Handle(method, handler)
}

// Serve is Handle for answers that may block. Each runs in a task that start starts. If that starts no more, the caller
// gets the error stopping.
func (n *Node) Serve(method string, start func(func(context.Context)) bool, stopping error, answer func(ctx context.Context, request []byte) ([]byte, error)) {
	n.Handle(method, func(request []byte, reply rpc.Reply) {
		started := start(func(ctx context.Context) {
			response, err := answer(ctx, request)
			reply(err, response)
		})
		if !started {
			reply(stopping)
		}
	})
}

// Send starts a call to another node and never blocks. Calls to one node arrive
// in order. done runs once, perhaps before Send returns, and must not block.
// The parts of the request must never change afterwards.
func (n *Node) Send(node, method string, request [][]byte, done func(reply []byte, err error)) {
	n.client.Send(node, method, request, done)
}

// Call is Send for callers that can wait.
func (n *Node) Call(ctx context.Context, node, method string, request []byte) ([]byte, error) {
	reply, err := tasks.AwaitCallback(ctx, func(done func([]byte, error)) { n.Send(node, method, [][]byte{request}, done) })
	if err != nil && errors.Is(err, ctx.Err()) {
		err = fmt.Errorf("node %s: %w", node, ctx.Err())
	}
	return reply, err
}

// tellOthers makes a call to every other node that is up, and waits so long for those that do not answer.
func (n *Node) tellOthers(ctx context.Context, timeout time.Duration, method string, request []byte) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	tasks.Each(n.liveNodes(), 16, func(other nodeInfo) {
		if other.Name != n.self.Name {
			_, _ = n.Call(ctx, other.Name, method, request)
		}
	})
}

// seemsAlive checks on a node that gossip holds to be alive. Gossip takes a second
// to notice a death, and a client sent to a dead address backs off for longer than
// that. A node that stays silent while gossip vouches for it is only out of this one's reach.
func (n *Node) seemsAlive(ctx context.Context, node string) bool {
	n.mu.Lock()
	since, silent := n.silentSince[node]
	if !silent {
		n.silentSince[node] = time.Now()
	}
	n.mu.Unlock()

	answered := make(chan error, 1)
	n.Send(node, pingMethod, nil, func(_ []byte, err error) {
		if err == nil {
			n.mu.Lock()
			delete(n.silentSince, node)
			n.mu.Unlock()
		}
		answered <- err
	})
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	return silent && time.Since(since) > gossipDelay || tasks.AwaitOutcome(ctx, answered) == nil
}

// Listen accepts the connections that other nodes Dial to a service.
func (n *Node) Listen(service string) net.Listener { return n.port.Listen(service) }

// Dial connects to a service of another node, through the port between nodes.
func (n *Node) Dial(ctx context.Context, node, service string) (net.Conn, error) {
	n.mu.Lock()
	known, ok := n.alive[node]
	if registered, found := n.registered[node]; found && registered.Incarnation > known.Incarnation {
		known, ok = registered, true
	}
	n.mu.Unlock()
	if !ok {
		return nil, errors.New("it has never joined the region")
	}
	return n.port.Dial(ctx, known.Address, node, service)
}

// StartRevision returns the revision that the metadata store had when this node started. A record with a higher one was
// written while the node was running, so it does not come from a restored backup.
func (n *Node) StartRevision() int64 { return n.self.Incarnation }
