package binary

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

const (
	protocolVersion = 21
	// endOfTopicSince is the first version that knows REACHED_END_OF_TOPIC.
	endOfTopicSince = 9
	// activeChangeSince is the first version that knows ACTIVE_CONSUMER_CHANGE.
	activeChangeSince = 12

	maxHandshake     = 64 << 10
	handshakeTimeout = 10 * time.Second
	probeTimeout     = 5 * time.Second
)

// conn is a client's socket, and what its CONNECT said of the program at the other end. It writes what its outbox has
// queued, pings a client that falls silent, and ends the connection.
type conn struct {
	socket    net.Conn
	address   string // the client's, also if another node relays it
	opened    time.Time
	keepAlive time.Duration
	logger    *slog.Logger
	out       *outbox

	ctx      context.Context // ends when the connection is closed
	cancel   context.CancelFunc
	detached chan struct{} // closed once its producers and consumers are detached

	received atomic.Int64 // bytes
	paused   atomic.Bool  // the broker has stopped reading, so silence is not the client's fault

	admissionErr error // if set, the connection is over a limit and the handshake fails

	// Set by the handshake.
	connected           bool
	clientVersion       string
	needsResubscribe    bool // its consumers may need a resubscription
	protocol            int32
	supportsAuthRefresh bool // it answers AUTH_CHALLENGE
	namesBroker         bool // it was told to keep to its service URL, and says for which broker
	singleAddress       bool // it may have come through one address for the whole region

	pongs   tasks.Broadcast
	pingers pingers
}

func newConn(socket net.Conn, keepAlive time.Duration, credit *creditPool, logger *slog.Logger) *conn {
	c := &conn{
		socket: socket, address: socket.RemoteAddr().String(), opened: time.Now(), keepAlive: keepAlive, logger: logger.With("client", socket.RemoteAddr().String()),
		out: newOutbox(socket, 2*keepAlive, credit), detached: make(chan struct{}),
	}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c
}

func (c *conn) ping() {
	c.pingers.push(nil)
	c.out.send(pb.Kind_PING, nil)
}

func (c *conn) writeLoop() {
	err := c.out.run()
	// Closing a socket that has unread input resets it, and the client may
	// lose what was just written. So it is left to hang up itself.
	if tcp, ok := c.socket.(interface{ CloseWrite() error }); ok && err == nil && tcp.CloseWrite() == nil {
		return
	}
	c.logCloseReason(err)
	c.close()
}

// close ends the connection at once. Any goroutine may call it, any number of times.
func (c *conn) close() {
	c.cancel()
	if secure, ok := c.socket.(tlsSocket); ok {
		secure.NetConn().Close() // TLS would wait to say goodbye to a client that does not read
	} else {
		c.socket.Close()
	}
	c.out.finish()
}

func (c *conn) logCloseReason(err error) {
	hungUp := errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
	if err != nil && !hungUp && c.ctx.Err() == nil && c.admissionErr == nil {
		c.logger.Warn("closing a client's connection", "error", err)
	}
}

// reportFrameTooLarge tells a client the size limit, if that is why its connection is closing. A WebSocket's is
// not told: the error would end the WebSocket, which otherwise reconnects and goes on.
func (c *conn) reportFrameTooLarge(why error) {
	if !errors.Is(why, wire.ErrTooLarge) || !c.connected || c.isWebSocket() {
		return
	}
	c.fail(noRequestID, errcode.NotAllowed.Wrap(why))
	c.out.finish()
	// The client may not read until it has written the rest, and closing over unread input would lose the answer.
	if c.socket.SetReadDeadline(time.Now().Add(closeGracePeriod)) == nil {
		_, _ = io.Copy(io.Discard, c.socket) // it is closed either way
	}
}

// tlsSocket is a client's connection over TLS, whichever kind of port it came by.
type tlsSocket interface {
	ConnectionState() tls.ConnectionState
	NetConn() net.Conn
}

// tls returns nil for a plain connection.
func (c *conn) tls() *tls.ConnectionState {
	if secure, ok := c.socket.(tlsSocket); ok {
		return new(secure.ConnectionState())
	}
	return nil
}

// authTimeout is how long a client has to present credentials.
func (c *conn) authTimeout() time.Duration {
	return min(handshakeTimeout, 2*c.keepAlive)
}

// Read reads the socket, pinging a client that falls silent. Only time spent
// waiting for bytes counts, so a client is not blamed when we stop reading.
func (c *conn) Read(b []byte) (int, error) {
	if !c.connected {
		return c.socket.Read(b)
	}
	interval := c.keepAlive
	for pinged := false; ; pinged = true {
		if err := c.socket.SetReadDeadline(time.Now().Add(interval)); err != nil {
			return 0, err
		}
		n, err := c.socket.Read(b)
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			c.received.Add(int64(n))
			return n, err
		}
		if pinged {
			return 0, fmt.Errorf("it did not answer a ping within %v", interval)
		}
		c.ping()
	}
}

// probeLiveness pings the client because another wants its place, and closes the
// connection if there is no sign of life. It reports false only once the
// connection's producers and consumers are detached.
func (c *conn) probeLiveness(ctx context.Context) bool {
	received, pong := c.received.Load(), c.pongs.Next()
	c.ping()

	timeout := time.After(min(probeTimeout, c.keepAlive))
	for {
		select {
		case <-c.detached:
			return false
		case <-pong:
			return true
		case <-ctx.Done():
			return true
		case <-timeout:
			// On a busy connection the answer may be stuck behind messages.
			if c.ctx.Err() == nil && (c.paused.Load() || c.received.Load() != received) {
				return true
			}
			c.logCloseReason(errors.New("it did not answer a ping, and another client wants its place"))
			c.close()
		}
	}
}

// How the stock clients' versions begin. They react differently to the same response.
const (
	goLibrary   = "Pulsar-Go-"
	javaLibrary = "Pulsar-Java"
	cppLibrary  = "Pulsar-CPP-" // which the Python and Node.js clients wrap
)

func (c *conn) uses(library string) bool { return strings.HasPrefix(c.clientVersion, library) }

// listensWhileSubscribing reports whether a client is the Go client from 0.20 on, whose consumers hear of a close
// before their SUBSCRIBE is answered. A build that does not know its version is taken for a new one.
func listensWhileSubscribing(clientVersion string) bool {
	var minor int
	if _, err := fmt.Sscanf(clientVersion, "Pulsar-Go-v0.%d.", &minor); err == nil {
		return minor >= 20
	}
	return strings.HasPrefix(clientVersion, goLibrary)
}

// RelayService is where the region's nodes attach on behalf of their WebSocket clients and those that they relay, on the port between nodes.
const RelayService = "pulsar"

// RelayListener marks the connections of a listener as coming from nodes. Each presents
// its client's credentials like any other, but is believed about that client's
// certificate, whose name it gives as the role that it acts for.
type RelayListener struct{ net.Listener }

func (l RelayListener) Accept() (net.Conn, error) {
	socket, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &relayedConn{Conn: socket}, nil
}

type relayedConn struct{ net.Conn }

func (c *conn) isFromNode() bool {
	_, ok := c.socket.(*relayedConn)
	return ok
}

// isWebSocket reports whether the other end is a node's WebSocket gateway, and no client library.
func (c *conn) isWebSocket() bool { return c.isFromNode() && !c.singleAddress }
