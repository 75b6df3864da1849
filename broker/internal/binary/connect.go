package binary

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// CONNECT, PING and PONG.

const (
	protocolVersion = 21
	// activeChangeSince is the first version that knows ACTIVE_CONSUMER_CHANGE.
	activeChangeSince = 12

	maxHandshake     = 64 << 10
	handshakeTimeout = 10 * time.Second
	probeTimeout     = 5 * time.Second
)

func (c *conn) handshake(frames *wire.Reader) error {
	options := &c.server.options
	if err := c.socket.SetDeadline(time.Now().Add(c.authTimeout())); err != nil {
		return err
	}
	frame, err := frames.Next()
	if err != nil {
		return fmt.Errorf("waiting for a Pulsar client's CONNECT: %w", err)
	}
	if frame.Kind != pb.Kind_CONNECT {
		return fmt.Errorf("%w: %v came before CONNECT", wire.ErrMalformed, frame.Kind)
	}
	var command pb.Connect
	if err := frame.Decode(&command); err != nil {
		return err
	}
	c.clientVersion, c.protocol = command.GetClientVersion(), min(command.GetProtocol(), protocolVersion)
	c.library, c.needsResubscribe = libraryOf(c.clientVersion), listensWhileSubscribing(c.clientVersion)
	c.supportsAuthRefresh = command.GetFeatures().GetRefreshesCredentials()
	var s *session
	if err = cmp.Or(c.admissionErr, checkLabel("client version", c.clientVersion)); err == nil {
		s, err = c.authenticateConnect(&command)
	}
	if err != nil {
		// Nothing is queued yet, and the outbox would be closed before it had written this.
		failure := &pb.Failure{Request: new(noRequestID), Code: codeOf(err), Reason: new(err.Error())}
		if c.socket.SetWriteDeadline(time.Now().Add(closeGracePeriod)) == nil {
			_, _ = c.socket.Write(wire.AppendFrame(nil, pb.Kind_ERROR, failure, nil)) // it is closed either way
		}
		return err
	}
	c.connected = true
	c.out.send(pb.Kind_CONNECTED, &pb.Connected{
		ServerVersion: new("Geminga-" + version.String()), Protocol: new(c.protocol),
		MaxMessageSize: new(int32(options.MaxMessageSize)),
		Features:       &pb.Connected_Features{PartitionsWithoutCreation: new(true), TopicWatchers: new(true)},
	})
	c.startSession(s)
	return nil
}

// keepAliveReader reads a socket, pinging a client that falls silent. Only time spent
// waiting for bytes counts, so a client is not blamed when we stop reading.
type keepAliveReader struct{ *conn }

func (c keepAliveReader) Read(b []byte) (int, error) {
	if !c.connected {
		return c.socket.Read(b)
	}
	interval := c.server.options.KeepAlive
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
		c.out.send(pb.Kind_PING, nil)
	}
}

func (c *conn) handlePong() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closeNotices.confirmOldest()
	if c.pong != nil {
		close(c.pong)
		c.pong = nil
	}
}

// probeLiveness pings the client because another wants its place, and closes the
// connection if there is no sign of life. It reports false only once the
// connection's producers and consumers are detached.
func (c *conn) probeLiveness(ctx context.Context) bool {
	received := c.received.Load()
	c.mu.Lock()
	if c.pong == nil {
		c.pong = make(chan struct{})
	}
	pong := c.pong
	c.mu.Unlock()
	c.out.send(pb.Kind_PING, nil)

	timeout := time.After(min(probeTimeout, c.server.options.KeepAlive))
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
