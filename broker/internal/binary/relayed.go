package binary

import (
	"net"

	"github.com/geminga-mq/geminga/internal/auth"
)

// RelayService is where the region's nodes attach on behalf of their WebSocket clients, on the port between nodes.
const RelayService = "pulsar"

// Relayed marks the connections of a listener as coming from nodes. Each presents
// its client's credentials like any other, but is believed about that client's
// certificate, whose name it gives as the role that it acts for.
func Relayed(nodes net.Listener) net.Listener { return relayListener{nodes} }

type relayListener struct{ net.Listener }

func (l relayListener) Accept() (net.Conn, error) {
	socket, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &relayedConn{Conn: socket}, nil
}

type relayedConn struct {
	net.Conn
	commonName string // set by the handshake
}

func (c *conn) isRelayed() bool {
	_, ok := c.socket.(*relayedConn)
	return ok
}

// commonName returns the common name in the client's certificate.
func (c *conn) commonName() string {
	if r, ok := c.socket.(*relayedConn); ok {
		return r.commonName
	}
	return auth.CommonName(c.tls())
}
