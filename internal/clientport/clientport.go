// Package clientport serves Pulsar's binary protocol and HTTP on the same ports, and says which named listener a
// connection came by.
//
// The first byte tells the two apart, after any TLS handshake: a Pulsar client opens with the size of a small frame,
// and so with a zero, which no HTTP request does.
package clientport

import (
	"container/list"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	// A connection has openingTimeout to send its first byte and be accepted.
	openingTimeout = 10 * time.Second
	// While maxOpening connections have yet to do so, a new one takes the place of one that has had minOpeningTime.
	maxOpening     = 1024
	minOpeningTime = time.Second
	retryDelay     = 20 * time.Millisecond
)

// Addr is the local address of a connection that came through a [Mux].
type Addr struct {
	net.Addr
	// Listener is empty for the default one.
	Listener string
}

// ListenerOf returns the name of the listener that a connection with this local address came by.
func ListenerOf(local net.Addr) string {
	address, _ := local.(Addr)
	return address.Listener
}

// ListenerOfRequest is ListenerOf for the connection of an HTTP request.
func ListenerOfRequest(r *http.Request) string {
	local, _ := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	return ListenerOf(local)
}

// Mux sorts the connections of any number of ports by their protocol.
type Mux struct {
	pulsar, http *queue
	tasks        *tasks.Group
	ports        []net.Listener

	mu      sync.Mutex
	opening list.List // of *opening, oldest first
}

// opening is a connection that no server has taken yet.
type opening struct {
	since  time.Time
	cancel context.CancelFunc
}

// NewMux returns one with no ports, which must be closed.
func NewMux() *Mux {
	m := &Mux{tasks: tasks.NewGroup()}
	m.pulsar, m.http = newQueue(m), newQueue(m)
	return m
}

// Pulsar gives the connections of the binary protocol. Closing it closes no port.
func (m *Mux) Pulsar() net.Listener { return m.pulsar }

// HTTP gives all others. Closing it closes no port.
func (m *Mux) HTTP() net.Listener { return m.http }

// Add takes over a TCP port of the named listener, which has TLS unless config is nil.
func (m *Mux) Add(port net.Listener, listener string, config *tls.Config) {
	m.ports = append(m.ports, port)
	m.tasks.Go(func(ctx context.Context) {
		for {
			socket, err := port.Accept()
			if err == nil {
				m.open(ctx, socket.(*net.TCPConn), listener, config)
			} else if errors.Is(err, net.ErrClosed) || !tasks.Sleep(ctx, retryDelay) { // running out of descriptors passes
				return
			}
		}
	})
}

// Close closes the ports, and the connections that have not been accepted.
func (m *Mux) Close() {
	for _, port := range m.ports {
		_ = port.Close()
	}
	m.pulsar.close()
	m.http.close()
	m.tasks.Stop()
}

func (m *Mux) open(running context.Context, socket *net.TCPConn, listener string, config *tls.Config) {
	for !m.makeRoom() && tasks.Sleep(running, retryDelay) {
	}
	ctx, cancel := context.WithTimeout(running, openingTimeout)
	m.mu.Lock()
	place := m.opening.PushBack(&opening{time.Now(), cancel})
	m.mu.Unlock()
	finish := func(taken bool) {
		cancel()
		m.mu.Lock()
		defer m.mu.Unlock()
		m.opening.Remove(place)
		if !taken {
			_ = socket.Close()
		}
	}
	if !m.tasks.Go(func(context.Context) {
		keep := context.AfterFunc(ctx, func() { _ = socket.Close() })
		conn, to := m.classify(socket, Addr{socket.LocalAddr(), listener}, config)
		finish(keep() && to != nil && to.offer(ctx, conn))
	}) {
		finish(false)
	}
}

// makeRoom reports whether another connection may be opened. It drops the oldest if need be, so that those which
// say nothing keep no other client out.
func (m *Mux) makeRoom() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.opening.Len() < maxOpening {
		return true
	}
	oldest := m.opening.Front()
	if time.Since(oldest.Value.(*opening).since) < minOpeningTime {
		return false
	}
	m.opening.Remove(oldest).(*opening).cancel()
	return true
}

// classify reads a connection's first byte, and returns the queue that it belongs in, or nil.
func (m *Mux) classify(socket *net.TCPConn, local Addr, config *tls.Config) (net.Conn, *queue) {
	start := &peeked{local: local}
	var conn net.Conn = plainConn{socket, start}
	if config != nil {
		conn = secureConn{tls.Server(socket, config), start}
	}
	first := make([]byte, 1)
	_, err := io.ReadFull(conn, first)
	if plain, ok := errors.AsType[tls.RecordHeaderError](err); ok && plain.Conn != nil && plain.RecordHeader[0] != 0 {
		_, _ = io.WriteString(socket, "HTTP/1.0 400 Bad Request\r\n\r\nThis is an HTTPS server: use https://\n") // it is closed either way
		return nil, nil
	}
	switch {
	case errors.Is(err, io.EOF):
		return nil, nil
	case err != nil:
		return conn, m.pulsar // whose server gets the same error, and logs why a handshake failed
	}
	start.unread = first
	if first[0] == 0 {
		return conn, m.pulsar
	}
	return conn, m.http
}

// peeked gives back what was read to classify a connection.
type peeked struct {
	local  Addr
	unread []byte
}

func (p *peeked) read(b []byte, rest io.Reader) (int, error) {
	if len(p.unread) == 0 {
		return rest.Read(b)
	}
	n := copy(b, p.unread)
	p.unread = p.unread[n:]
	return n, nil
}

// plainConn embeds the socket itself, which keeps its vectored writes.
type plainConn struct {
	*net.TCPConn
	start *peeked
}

func (c plainConn) Read(b []byte) (int, error) { return c.start.read(b, c.TCPConn) }
func (c plainConn) LocalAddr() net.Addr        { return c.start.local }

// WriteTo hides the socket's, which would skip the first byte.
func (c plainConn) WriteTo(w io.Writer) (int64, error) { return io.Copy(w, struct{ io.Reader }{c}) }

type secureConn struct {
	*tls.Conn
	start *peeked
}

func (c secureConn) Read(b []byte) (int, error) { return c.start.read(b, c.Conn) }
func (c secureConn) LocalAddr() net.Addr        { return c.start.local }

// queue is the listener for one protocol.
type queue struct {
	mux    *Mux
	conns  chan net.Conn
	closed chan struct{}
	close  func()
}

func newQueue(m *Mux) *queue {
	q := &queue{mux: m, conns: make(chan net.Conn), closed: make(chan struct{})}
	q.close = sync.OnceFunc(func() { close(q.closed) })
	return q
}

func (q *queue) offer(ctx context.Context, conn net.Conn) bool {
	select {
	case q.conns <- conn:
		return true
	case <-q.closed:
	case <-ctx.Done():
	}
	return false
}

func (q *queue) Accept() (net.Conn, error) {
	select {
	case conn := <-q.conns:
		return conn, nil
	case <-q.closed:
		return nil, net.ErrClosed
	}
}

func (q *queue) Close() error {
	q.close()
	return nil
}

// Addr is that of the first port.
func (q *queue) Addr() net.Addr {
	if len(q.mux.ports) == 0 {
		return new(net.TCPAddr)
	}
	return q.mux.ports[0].Addr()
}
