package gossip

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/geminga-mq/geminga/cluster/internal/port"
)

func startPool(t *testing.T, name string, onChange func(string, []byte), lookup func(context.Context, string, string) ([]netip.Addr, error)) (p *Pool, address string) {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	logger := slog.New(slog.DiscardHandler)
	opened := port.Open(listener, "test", name, nil, logger)
	t.Cleanup(opened.Close)
	address = listener.Addr().String()
	_, number, _ := net.SplitHostPort(address)
	p, err = Start(t.Context(), Options{
		Port: opened, Name: name, Address: net.JoinHostPort(name, number), Lookup: lookup,
		Meta: []byte(name), OnChange: onChange, Logger: logger,
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.Close)
	return p, address
}

func TestANodeFollowsItsOwnName(t *testing.T) {
	right, stale := []netip.Addr{netip.MustParseAddr("127.0.0.1")}, []netip.Addr{netip.MustParseAddr("::1")}
	// memberlist changes a node's address in place, under the lock that it also holds while it reports a change.
	var node atomic.Pointer[memberlist.Node]
	var knownAt atomic.Value
	look := func(string, []byte) {
		if n := node.Load(); n != nil {
			knownAt.Store(n.Address())
		}
	}
	peer, _ := startPool(t, "peer", look, func(context.Context, string, string) ([]netip.Addr, error) { return slices.Clone(right), nil })

	var lookups atomic.Int64
	pod, address := startPool(t, "pod", func(string, []byte) {}, func(context.Context, string, string) ([]netip.Addr, error) {
		switch lookups.Add(1) {
		case 1:
			return nil, errors.New("no such host")
		case 2:
			return slices.Clone(stale), nil
		}
		return slices.Clone(right), nil
	})
	known := func() bool {
		_ = peer.Join(address) // as a node does with those that it misses
		for _, n := range peer.list.Load().Members() {
			if n.Name == "pod" {
				node.Store(n)
			}
		}
		pod.SetMeta([]byte(time.Now().String()))
		return knownAt.Load() == address
	}
	for deadline := time.Now().Add(time.Minute); !known(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("the peer knows the pod at %v, and not at %s", knownAt.Load(), address)
		}
	}
}
