// Package regiontest starts real regions inside a test's own process.
package regiontest

import (
	"bytes"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster"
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
