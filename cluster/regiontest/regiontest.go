// Package regiontest starts real regions inside a test's own process.
package regiontest

import (
	"log/slog"
	"net"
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
