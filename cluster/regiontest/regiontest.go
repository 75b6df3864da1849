// Package regiontest starts real regions inside a test's own process.
package regiontest

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/internal/port"
	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/tier"
)

// Node returns the only node of a new region named "test". It stops with the test.
func Node(t testing.TB) *cluster.Node { return Named(t, "test") }

// Named is Node for a region of the given name.
func Named(t testing.TB, region string) *cluster.Node {
	t.Helper()
	return Serving(t, region, cluster.Member{})
}

// Serving is Named for a node that tells clients the addresses in self.
func Serving(t testing.TB, region string, self cluster.Member) *cluster.Node {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	self.Name, self.Address, self.Broker, self.Bookie = region+"-1", listener.Addr().String(), true, true
	node, err := cluster.Join(t.Context(), cluster.Options{
		Region: region, Self: self, Listener: listener, Dir: t.TempDir(), Logger: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(node.Close)
	return node
}

// Eventually waits until a condition holds, and fails the test if it does not in a generous time.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// Metadata lets a test change a region's records behind the back of their owner.
type Metadata struct {
	t     testing.TB
	store *cluster.Store
}

func MetadataOf(t testing.TB, node *cluster.Node) Metadata { return Metadata{t, node.Store()} }

// Replace changes the first place where a record has some text.
func (m Metadata) Replace(key, text, with string) {
	m.t.Helper()
	record, err := m.store.Get(m.t.Context(), key)
	if err == nil {
		record.Value = bytes.Replace(record.Value, []byte(text), []byte(with), 1)
		_, err = m.store.Commit(m.t.Context(), cluster.Change{Puts: []cluster.Record{record}})
	}
	if err != nil {
		m.t.Fatal(err)
	}
}

var defaultTransport sync.Mutex

func init() { http.DefaultClient.Transport = http.DefaultTransport }

// NewStockClient calls a constructor of the stock Go clients. Those keep or copy the process's default transport and
// write to it, which races with every parallel test, so each is shown one of its own.
func NewStockClient[Options, Client any](build func(Options) (Client, error), options Options) (Client, error) {
	defaultTransport.Lock()
	defer defaultTransport.Unlock()
	shared := http.DefaultTransport
	defer func() { http.DefaultTransport = shared }()
	http.DefaultTransport = shared.(*http.Transport).Clone()
	return build(options)
}

// Region is several nodes, named by NodeName, of which the first three embed the metadata.
type Region struct {
	// Nodes holds nil for one that is stopped.
	Nodes []*cluster.Node

	t       testing.TB
	options []cluster.Options
	sockets []*socket
}

func NodeName(i int) string { return fmt.Sprint("node-", i) }

// NewRegion starts at least three nodes, each a broker and a bookie on the rack given for it.
func NewRegion(t testing.TB, racks ...string) *Region {
	t.Helper()
	return NewSecuredRegion(t, nil, racks...)
}

// NewSecuredRegion is NewRegion with TLS between the nodes, given an identity of the region "test".
func NewSecuredRegion(t testing.TB, identity *certs.Identity, racks ...string) *Region {
	t.Helper()
	tier.Full(t)
	r := &Region{t: t, Nodes: make([]*cluster.Node, len(racks))}
	metadata := cluster.Metadata{Members: map[string]string{}}
	var all []int
	for i, rack := range racks {
		socket := openSocket(t)
		self := cluster.Member{Name: NodeName(i), Address: socket.Addr().String(), Rack: rack, Broker: true, Bookie: true}
		if i < 3 {
			metadata.Members[self.Name] = self.Address
		}
		all, r.sockets = append(all, i), append(r.sockets, socket)
		r.options = append(r.options, cluster.Options{
			Region: "test", Self: self, Identity: identity, Metadata: metadata, Dir: t.TempDir(), Logger: slog.New(slog.DiscardHandler),
		})
	}
	t.Cleanup(func() { tasks.Each(all, len(all), r.Stop) })
	r.Start(all...)
	return r
}

// Start starts nodes together, and waits until all that run know each other.
func (r *Region) Start(nodes ...int) {
	r.t.Helper()
	err := tasks.All(nodes, func(i int) (err error) {
		opts := r.options[i]
		opts.Listener = r.sockets[i].newListener()
		r.Nodes[i], err = cluster.Join(r.t.Context(), opts)
		return err
	})
	if err != nil {
		r.t.Fatal(err)
	}
	for _, node := range r.Nodes {
		for _, other := range r.Nodes {
			if node != nil && other != nil {
				Eventually(r.t, "the nodes know each other", func() bool { return node.Alive(other.Self().Name) })
			}
		}
	}
}

func (r *Region) Stop(i int) {
	if r.Nodes[i] != nil {
		r.Nodes[i].Close()
		r.Nodes[i] = nil
	}
}

// Stall starts a stopped node that never gets as far as joining: it waits for a metadata member that is not there.
func (r *Region) Stall(i int) {
	opts := r.options[i]
	opts.Dir, opts.Listener = r.t.TempDir(), r.sockets[i].newListener()
	opts.Metadata.Members = map[string]string{opts.Self.Name: opts.Self.Address, "absent": openSocket(r.t).Addr().String()}
	var joining sync.WaitGroup
	joining.Go(func() {
		if node, err := cluster.Join(r.t.Context(), opts); err == nil {
			node.Close()
			r.t.Error("the stalled node has joined")
		}
	})
	r.t.Cleanup(joining.Wait)
}

// Dir returns the folder of a node's copy of the metadata.
func (r *Region) Dir(i int) string { return r.options[i].Dir }

// Wipe empties a stopped node's copy of the metadata.
func (r *Region) Wipe(i int) {
	r.t.Helper()
	if err := os.RemoveAll(r.options[i].Dir); err != nil {
		r.t.Fatal(err)
	}
}

// socket keeps a node's port while the node is stopped, and hangs up on callers meanwhile.
type socket struct {
	net.Listener
	current atomic.Pointer[port.Listener]
}

func openSocket(t testing.TB) *socket {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	s := &socket{Listener: listener}
	_ = s.newListener().Close()
	accepting := tasks.NewGroup()
	accepting.Accept(s, func(ctx context.Context, conn net.Conn) {
		if !s.current.Load().Offer(ctx, conn) {
			_ = conn.Close()
		}
	})
	t.Cleanup(accepting.Stop)
	return s
}

func (s *socket) newListener() net.Listener {
	l := port.NewListener(s.Addr())
	s.current.Store(l)
	return l
}
