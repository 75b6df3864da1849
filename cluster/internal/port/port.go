// Package port carries everything that passes between a region's nodes over one
// TCP port, so that there is one address to configure, open and secure.
//
// A connection starts with a line from the caller and a line in answer:
//
//	GEMINGA/1 <service> <region> <from node> <to node, or *>
//	OK                  or                  NO <reason>
//
// A connection that starts with anything else belongs to the service Plain.
// In a region with TLS all of this is inside it, and both ends prove that they are the region's nodes.
package port

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/time/rate"

	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	// Plain is the service of callers that cannot be taught the greeting.
	Plain = "plain"
	// AnyNode dials whichever node listens at an address.
	AnyNode = "*"

	magic            = "GEMINGA/"
	version          = "1"
	maxLine          = 1024
	handshakeTimeout = 3 * time.Second
	maxHandshakes    = 256
	tlsHandshake     = 0x16 // the first byte of one
)

// Port is one node's end of the connections within its region.
type Port struct {
	listener     net.Listener
	region, node string
	identity     *certs.Identity
	logger       *slog.Logger
	warning      rate.Sometimes
	tasks        *tasks.Group

	mu       sync.Mutex
	services map[string]*Listener
}

// Open takes over listener. Without an identity, nothing is encrypted and anyone gets in.
func Open(listener net.Listener, region, node string, identity *certs.Identity, logger *slog.Logger) *Port {
	p := &Port{
		listener: listener, region: region, node: node, identity: identity, logger: logger,
		warning: rate.Sometimes{Interval: warnInterval}, tasks: tasks.NewGroup(), services: map[string]*Listener{},
	}
	p.tasks.Go(p.accept)
	return p
}

// Close stops accepting. Connections already handed out belong to their services.
func (p *Port) Close() {
	_ = p.listener.Close()
	p.tasks.Stop()
}

func (p *Port) Listen(name string) net.Listener {
	s := NewListener(p.listener.Addr())
	p.mu.Lock()
	defer p.mu.Unlock()
	p.services[name] = s
	return s
}

func (p *Port) Dial(ctx context.Context, address, node, service string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	conn := socket
	if p.identity != nil {
		conn = tlsConn{tls.Client(socket, p.identity.ClientConfig(p.region)), socket} // which shakes hands at the first write
	}
	keep := context.AfterFunc(ctx, func() { _ = conn.Close() })
	var answer string
	if _, err = fmt.Fprintln(conn, magic+version, service, p.region, p.node, node); err == nil {
		answer, err = readLine(conn)
	}
	switch {
	case !keep():
		err = ctx.Err()
	case err == nil && answer != "OK":
		err = errors.New(strings.TrimPrefix(answer, "NO "))
	}
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("greeting %s: %w", address, cmp.Or(certs.Refusal(err), err))
	}
	return conn, nil
}

func (p *Port) accept(ctx context.Context) {
	handshakes := make(chan struct{}, maxHandshakes)
	for {
		conn, err := p.listener.Accept()
		if err != nil {
			// Running out of descriptors passes; a closed listener does not.
			if errors.Is(err, net.ErrClosed) || !tasks.Sleep(ctx, 50*time.Millisecond) {
				return
			}
			continue
		}
		handshakes <- struct{}{}
		if !p.tasks.Go(func(ctx context.Context) {
			defer func() { <-handshakes }()
			if !p.dispatch(ctx, conn) {
				_ = conn.Close()
			}
		}) {
			_ = conn.Close()
			return
		}
	}
}

// dispatch reads the greeting and passes the connection to the service that it names.
func (p *Port) dispatch(ctx context.Context, conn net.Conn) bool {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	keep := context.AfterFunc(ctx, func() { _ = conn.Close() })
	s, greeted := p.handshake(conn)
	return s != nil && keep() && s.Offer(ctx, greeted)
}

func (p *Port) handshake(socket net.Conn) (*Listener, net.Conn) {
	conn := p.secureIncoming(socket)
	if conn == nil {
		return nil, nil
	}
	start := make([]byte, len(magic))
	if _, err := io.ReadFull(conn, start); err != nil {
		return nil, nil
	}
	if start[0] == tlsHandshake {
		_, _ = fmt.Fprintln(conn, "NO this port has no TLS")
		return nil, nil
	}
	if string(start) != magic {
		return p.service(Plain), prefixedConn{conn, io.MultiReader(bytes.NewReader(start), conn)}
	}
	line, err := readLine(conn)
	if err != nil {
		return nil, nil
	}
	s, err := p.admit(strings.Fields(line))
	if err != nil {
		_, _ = fmt.Fprintln(conn, "NO", err)
		return nil, nil
	}
	if _, err := fmt.Fprintln(conn, "OK"); err != nil {
		return nil, nil
	}
	return s, conn
}

func (p *Port) admit(words []string) (*Listener, error) {
	if len(words) < 5 || words[0] != version {
		return nil, fmt.Errorf("node %s speaks version %s of the protocol between nodes", p.node, version)
	}
	name, region, to := words[1], words[2], words[4]
	if region != p.region || (to != p.node && to != AnyNode) {
		return nil, fmt.Errorf("this is node %s of region %s, not node %s of region %s", p.node, p.region, to, region)
	}
	s := p.service(name)
	if s == nil {
		return nil, fmt.Errorf("node %s is not serving %s", p.node, name)
	}
	return s, nil
}

func (p *Port) service(name string) *Listener {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.services[name]
}

// readLine reads a byte at a time, because what follows the line is the service's.
func readLine(conn net.Conn) (string, error) {
	line := make([]byte, maxLine)
	for i := range line {
		if _, err := io.ReadFull(conn, line[i:i+1]); err != nil {
			return "", err
		}
		if line[i] == '\n' {
			return string(line[:i]), nil
		}
	}
	return "", errors.New("the greeting is too long")
}

// prefixedConn gives back the bytes that were read to look for a greeting.
type prefixedConn struct {
	net.Conn
	reader io.Reader
}

func (r prefixedConn) Read(p []byte) (int, error) { return r.reader.Read(p) }

// Listener hands out connections that were accepted elsewhere, so it can be closed without giving up a port.
type Listener struct {
	addr   net.Addr
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func NewListener(addr net.Addr) *Listener {
	return &Listener{addr: addr, conns: make(chan net.Conn), closed: make(chan struct{})}
}

// Offer reports whether Accept has taken a connection. Otherwise it stays the caller's to close.
func (s *Listener) Offer(ctx context.Context, conn net.Conn) bool {
	select {
	case s.conns <- conn:
		return true
	case <-s.closed:
	case <-ctx.Done():
	}
	return false
}

func (s *Listener) Accept() (net.Conn, error) {
	select {
	case conn := <-s.conns:
		return conn, nil
	case <-s.closed:
		return nil, net.ErrClosed
	}
}

func (s *Listener) Close() error {
	s.once.Do(func() { close(s.closed) })
	return nil
}

func (s *Listener) Addr() net.Addr { return s.addr }

const warnInterval = 10 * time.Second

// tlsConn closes without TLS's close_notify, which waits for seconds on a peer that has stalled. Every service frames
// its messages, so none can take a cut for an end.
type tlsConn struct {
	net.Conn
	socket net.Conn
}

func (c tlsConn) Close() error { return c.socket.Close() }

// secureIncoming returns nil unless the caller is a node of this region, or the region has no TLS.
func (p *Port) secureIncoming(socket net.Conn) net.Conn {
	if p.identity == nil {
		return socket
	}
	conn := tls.Server(socket, p.identity.ServerConfig(p.region))
	err := conn.Handshake()
	if err == nil {
		return tlsConn{conn, socket}
	}
	if plain := (tls.RecordHeaderError{}); errors.As(err, &plain) && plain.Conn != nil {
		_, _ = fmt.Fprintln(socket, "NO this port requires TLS, with the certificate of one of the region's nodes")
	}
	if !hungUp(err) {
		p.warning.Do(func() {
			p.logger.Warn("a TLS handshake failed on the port between nodes", "caller", socket.RemoteAddr().String(), "error", err)
		})
	}
	return nil
}

// hungUp is true of a check that the port is open, and of a node that no longer needs what it dialled.
// Either may reset the connection, where it does not end it.
func hungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, net.ErrClosed) ||
		errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}
