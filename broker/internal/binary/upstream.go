package binary

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

const (
	// upstreamCheckInterval is how often an upstream asks whether gossip has given its owner up. A node that is paused or
	// cut off closes no connection.
	upstreamCheckInterval = 500 * time.Millisecond
	// minUpstreamSilence is the least that an owner may be silent, whatever the keep-alive.
	minUpstreamSilence = time.Minute
)

var (
	pingFrame = wire.AppendFrame(nil, pb.Kind_PING, nil, nil)
	pongFrame = wire.AppendFrame(nil, pb.Kind_PONG, nil, nil)

	// relayBuffers gather the frames of one read for one write. They are pooled so that an idle connection holds none.
	relayBuffers = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, 32<<10) }}
)

// upstream is a relay's connection to one owner, through the port between nodes. It signs in with the client's own
// credentials, so the owner checks every permission itself.
type upstream struct {
	relay *relay
	node  string

	dialled chan struct{} // closed once socket and dialErr are set
	dialErr error
	socket  net.Conn

	// Under relay.mu.
	connected bool
	awaited   map[uint64]awaited // by request

	writing sync.Mutex
	buffer  *bufio.Writer // nil when all is flushed

	unanswered atomic.Int64  // sends
	pings      atomic.Int64  // the owner's, which the client has yet to answer
	toClient   *bufio.Writer // run's own; while it is set, run holds the outbox's writing lock
}

func newUpstream(r *relay, node string) *upstream {
	return &upstream{relay: r, node: node, dialled: make(chan struct{}), awaited: map[uint64]awaited{}}
}

// run connects, and carries the owner's frames to the client until either has gone.
func (u *upstream) run(context.Context) {
	r, client := u.relay, u.relay.conn
	ctx, cancel := context.WithCancel(client.ctx)
	defer cancel()
	frames := wire.NewReader(u, math.MaxInt32)
	frames.Streams = func(wire.Frame) bool { return true }
	if u.dialErr = u.connect(ctx, frames); u.dialErr != nil {
		r.forget(u)
		close(u.dialled)
		return
	}
	r.mu.Lock()
	u.connected = true
	r.mu.Unlock()
	close(u.dialled)
	r.server.upstreams.Add(1)
	defer r.server.upstreams.Add(-1)

	watchers := tasks.NewGroup()
	watchers.Every(upstreamCheckInterval, func(context.Context) {
		if !r.server.options.Node.Alive(u.node) {
			cancel()
		}
	})
	watchers.Every(min(upstreamCheckInterval, client.keepAlive/4), u.vouchForClient())
	err := u.carry(frames)
	u.socket.Close()
	watchers.Stop()
	if r.forget(u) && client.ctx.Err() == nil {
		client.logger.Debug("closing a relayed connection, whose owner has gone", "owner", u.node, "error", err)
		client.out.finish()
		tasks.Sleep(client.ctx, closeGracePeriod) // for the client to read its last receipts, and hang up
		client.close()
	}
}

// connect leaves a socket that is closed when ctx ends.
func (u *upstream) connect(ctx context.Context, frames *wire.Reader) (err error) {
	o, client := &u.relay.server.options, u.relay.conn
	u.socket, err = o.Node.Dial(ctx, u.node, RelayService)
	if err != nil {
		return err
	}
	ticket := o.ConnLimiter.Admit(u.socket, true)
	context.AfterFunc(ctx, func() {
		u.socket.Close()
		ticket.Release()
	})
	if ticket.Refusal != nil {
		return ticket.Refusal
	}
	defer time.AfterFunc(handshakeTimeout, func() { u.socket.Close() }).Stop()
	credentials := u.relay.session.login.Load().credentials
	u.send(wire.AppendFrame(nil, pb.Kind_CONNECT, &pb.Connect{
		ClientVersion: &client.clientVersion, Protocol: &client.protocol, ClientAddress: &client.address,
		Method: &credentials.Method, Secret: []byte(credentials.Secret), OnBehalfOf: &credentials.CertificateName,
		Features: &pb.Connect_Features{RefreshesCredentials: &client.supportsAuthRefresh},
	}, nil))
	frame, err := frames.Next()
	if err != nil || frame.Kind == pb.Kind_CONNECTED {
		return err
	}
	// This node has accepted the same credentials, so the client is told to try again whatever the code.
	var failure pb.Failure
	return cmp.Or(frame.Decode(&failure), errors.New(failure.GetReason()))
}

// Read reads the owner's socket. The owner answers the pings of vouchForClient, or sends its own.
func (u *upstream) Read(b []byte) (int, error) {
	if err := u.socket.SetReadDeadline(time.Now().Add(max(3*u.relay.conn.keepAlive, minUpstreamSilence))); err != nil {
		return 0, err
	}
	return u.socket.Read(b)
}

// vouchForClient returns a task that pings the owner while the client shows signs of life. The owner sees only its own
// part of the client's frames, and the answer to its ping may be stuck behind frames for another.
func (u *upstream) vouchForClient() func(context.Context) {
	client := u.relay.conn
	received, pinged, alive := client.received.Load(), time.Now(), false
	return func(context.Context) {
		before := received
		received = client.received.Load()
		active := received != before || client.paused.Load()
		alive = alive || active
		if (active && u.pings.Load() > 0 || alive && time.Since(pinged) > client.keepAlive/2) && u.writing.TryLock() {
			defer u.writing.Unlock()
			u.sendLocked(pingFrame)
			pinged, alive = time.Now(), false
		}
	}
}

// forward buffers the client's frame. It fails only if the client's connection does: a failure of the owner's shows when
// that is read.
func (u *upstream) forward(frames *wire.Reader) error {
	u.writing.Lock()
	defer u.writing.Unlock()
	return frames.CopyFrame(u.buffered())
}

// send writes what is buffered, and then a frame, which may be nil.
func (u *upstream) send(frame []byte) {
	u.writing.Lock()
	defer u.writing.Unlock()
	u.sendLocked(frame)
}

func (u *upstream) sendLocked(frame []byte) {
	_, _ = u.buffered().Write(frame) // Write reports no error
	_ = u.buffer.Flush()
	u.buffer.Reset(nil)
	relayBuffers.Put(u.buffer)
	u.buffer = nil
}

func (u *upstream) buffered() *bufio.Writer {
	if u.buffer == nil {
		u.buffer = relayBuffers.Get().(*bufio.Writer)
		u.buffer.Reset(u)
	}
	return u.buffer
}

// Write writes the owner's socket, and closes it if that fails. It blocks while the owner holds the client back.
func (u *upstream) Write(b []byte) (int, error) {
	if _, err := u.socket.Write(b); err != nil {
		u.socket.Close()
	}
	return len(b), nil
}

// pong passes on the client's answer to one of the owner's pings.
func (u *upstream) pong() {
	u.pings.Add(-1)
	u.send(pongFrame)
}

// carry returns once the owner's connection or the client's has failed.
func (u *upstream) carry(frames *wire.Reader) error {
	for {
		frame, err := frames.Next()
		if err != nil {
			return cmp.Or(u.flushToClient(), err)
		}
		if err := u.pass(frame, frames); err != nil {
			u.relay.conn.close() // it may have had part of a frame
			_ = u.flushToClient()
			return fmt.Errorf("passing a frame on: %w", err)
		}
		if !frames.HasFrame() {
			if err := u.flushToClient(); err != nil {
				return err
			}
		}
	}
}

func (u *upstream) pass(frame wire.Frame, frames *wire.Reader) error {
	client := u.relay.conn
	if frame.Kind == pb.Kind_SEND_RECEIPT || frame.Kind == pb.Kind_SEND_ERROR {
		u.unanswered.Add(-1)
	}
	// A node of 0.1.0 takes every relayed client for one that knows REACHED_END_OF_TOPIC.
	if !u.relay.observe(u, frame) || frame.Kind == pb.Kind_PONG || frame.Kind == pb.Kind_REACHED_END_OF_TOPIC && !client.uses(javaLibrary) {
		return frames.SkipFrame()
	}
	if u.toClient == nil {
		client.out.writing.Lock()
		u.toClient = relayBuffers.Get().(*bufio.Writer)
		u.toClient.Reset(pieceWriter{client.out})
	}
	if frame.Kind == pb.Kind_PING {
		u.pings.Add(1)
		client.pingers.push(u)
		_, err := u.toClient.Write(pingFrame)
		return err
	}
	return frames.CopyFrame(u.toClient)
}

func (u *upstream) flushToClient() error {
	if u.toClient == nil {
		return nil
	}
	client := u.relay.conn
	defer client.out.writing.Unlock()
	err := u.toClient.Flush()
	if err != nil {
		client.logCloseReason(err)
		client.close()
	}
	u.toClient.Reset(nil)
	relayBuffers.Put(u.toClient)
	u.toClient = nil
	return err
}

// pingers remembers who has pinged a client, oldest first, since a pong does not say whom it answers. An entry is an
// upstream, or nil for this node.
type pingers struct {
	mu    sync.Mutex
	queue []*upstream
}

func (p *pingers) push(u *upstream) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.queue) < maxAttached {
		p.queue = append(p.queue, u)
	}
}

func (p *pingers) pop() (u *upstream) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.queue) > 0 {
		u, p.queue = p.queue[0], p.queue[1:]
	}
	return u
}
