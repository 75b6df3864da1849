package regiontest

import (
	"context"
	"net"
	"sync/atomic"
	"testing"

	"github.com/geminga-mq/geminga/cluster/internal/port"
	"github.com/geminga-mq/geminga/internal/tasks"
)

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
