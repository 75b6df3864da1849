package port

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"time"
)

const warnInterval = 10 * time.Second

// tlsConn closes without TLS's close_notify, which waits for seconds on a peer that has stalled. Every service frames
// its messages, so none can take a cut for an end.
type tlsConn struct {
	net.Conn
	socket net.Conn
}

func (c tlsConn) Close() error { return c.socket.Close() }

// secureOutgoing returns a connection that shakes hands when it is first used.
func (p *Port) secureOutgoing(socket net.Conn) net.Conn {
	if p.identity == nil {
		return socket
	}
	return tlsConn{tls.Client(socket, p.identity.ClientConfig(p.region)), socket}
}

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
