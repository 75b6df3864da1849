package regiontest

import (
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

// socket keeps a node's port while the node is stopped, and hangs up on callers meanwhile.
type socket struct {
	net.Listener
	current atomic.Pointer[socketListener]
}

// socketListener is a listener that can be closed without giving up the port.
type socketListener struct {
	net.Listener
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func openSocket(t testing.TB) *socket {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	s := &socket{Listener: listener}
	_ = s.newListener().Close()
	var accepting sync.WaitGroup
	accepting.Go(func() {
		for conn, err := s.Accept(); err == nil; conn, err = s.Accept() {
			l := s.current.Load()
			select {
			case l.conns <- conn:
			case <-l.closed:
				_ = conn.Close()
			}
		}
	})
	t.Cleanup(func() {
		_ = s.Close()
		accepting.Wait()
	})
	return s
}

func (s *socket) newListener() *socketListener {
	l := &socketListener{Listener: s.Listener, conns: make(chan net.Conn), closed: make(chan struct{})}
	s.current.Store(l)
	return l
}

func (l *socketListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *socketListener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}
