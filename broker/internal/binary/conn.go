package binary

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

const (
	// One connection may fill this fraction of the node's publish buffer.
	connShare = 4
	// connRequests bounds a connection's slow commands. A client opens all
	// partitions of a topic at once, and may not ask twice.
	connRequests   = 10_000
	requestTimeout = 25 * time.Second // below the 30 s after which clients give up
	// maxAttached bounds a connection's producers, and its consumers.
	maxAttached = 100_000
)

// conn is one client's connection.
type conn struct {
	server   *Server
	socket   net.Conn
	opened   time.Time
	logger   *slog.Logger
	out      *outbox
	inFlight budget
	requests *semaphore.Weighted
	listing  sync.Mutex // lists of topics can be large, so they go one at a time

	ctx      context.Context // ends when the connection is closed
	cancel   context.CancelFunc
	detached chan struct{} // closed once its producers and consumers are detached

	received          atomic.Int64 // bytes
	readingLargeFrame atomic.Bool  // the rest of a large frame is being read
	upload            uploadProgress
	paused            atomic.Bool // the broker has stopped reading, so silence is not the client's fault

	session atomic.Pointer[session] // nil until the handshake

	admissionErr error // if set, the connection is over a limit and the handshake fails

	// Set by the handshake.
	connected           bool
	clientVersion       string
	library             clientLibrary
	needsResubscribe    bool // its consumers may need a resubscription
	protocol            int32
	supportsAuthRefresh bool // it answers AUTH_CHALLENGE

	ack           wire.Ack // the read loop's scratch
	largeFrame    frameReservation
	requestWeight int64 // how many requests the command being handled counts as

	// mu guards the rest. Package topic documents the lock order, under which topic and dispatch may not be called with
	// it held.
	mu               sync.Mutex
	producers        map[uint64]*producer
	consumers        map[uint64]*consumer
	watchers         map[uint64]*topicListWatcher
	closedProducers  recentIDs
	evictedConsumers recentIDs // those that were sent CLOSE_CONSUMER with no other reconnect pending
	closeNotices     closeNotices
	pong             chan struct{} // closed by the next PONG
	expiry           *time.Timer   // of the session
}

func newConn(s *Server, socket net.Conn) *conn {
	c := &conn{
		server: s, socket: socket, opened: time.Now(), logger: s.options.Logger.With("client", socket.RemoteAddr().String()),
		out:      newOutbox(socket, 2*s.options.KeepAlive, s.deliveryCredit),
		inFlight: newBudget(max(1, s.options.PublishBuffer/connShare)), requests: semaphore.NewWeighted(connRequests),
		detached: make(chan struct{}), producers: map[uint64]*producer{}, consumers: map[uint64]*consumer{},
	}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c
}

// serve runs the connection to its end.
func (c *conn) serve() {
	var writer sync.WaitGroup
	writer.Go(c.writeLoop)
	err := c.readLoop()
	c.logCloseReason(err)
	c.reportFrameTooLarge(err)
	c.close()
	c.detachAll()
	close(c.detached)
	writer.Wait()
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
	if secure, ok := c.socket.(*tls.Conn); ok {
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

func (c *conn) detachAll() {
	c.mu.Lock()
	producers, consumers := c.producers, c.consumers
	c.server.releaseClientSlots(len(producers) + len(consumers) + len(c.watchers))
	c.producers, c.consumers, c.watchers = nil, nil, nil
	for _, k := range consumers {
		k.resubscription.stop()
	}
	if c.expiry != nil {
		c.expiry.Stop()
	}
	c.mu.Unlock()
	for _, p := range producers {
		if p.attached != nil {
			p.attached.Close(func() {})
		}
	}
	for _, consumer := range consumers {
		if consumer.attached != nil {
			consumer.attached.Close()
		}
	}
}

func (c *conn) readLoop() error {
	frames := wire.NewReader(keepAliveReader{c}, maxHandshake)
	if err := c.handshake(frames); err != nil {
		return err
	}
	frames.SetLimit(c.server.options.MaxMessageSize + wire.FrameOverhead)
	frames.Admit = c.reserveLargeFrame
	defer c.releaseLargeFrame(frames)
	for {
		frame, err := frames.Next()
		if err != nil {
			return err
		}
		if c.largeFrame.account != nil {
			c.readingLargeFrame.Store(false)
		}
		if err := c.handle(frame); err != nil {
			return err
		}
		c.releaseLargeFrame(frames)
		c.out.awaitRoom()
	}
}

// handle serves one command. An error closes the connection.
//
// A command that names a topic or namespace passes the permission that it needs to runAsync. One that names a producer
// or consumer needs no check, since those are closed when they lose their permission.
func (c *conn) handle(frame wire.Frame) error {
	c.requestWeight = 1 + int64(len(frame.Body)/requestUnit)
	switch frame.Kind {
	case pb.Kind_SEND:
		return c.send(frame)
	case pb.Kind_ACK:
		return c.acknowledge(frame)
	case pb.Kind_FLOW:
		return c.flow(frame)
	case pb.Kind_PING:
		c.out.send(pb.Kind_PONG, nil)
		return nil
	case pb.Kind_PONG:
		c.handlePong()
		return nil
	case pb.Kind_AUTH_RESPONSE:
		return c.handleAuthResponse(frame)
	case pb.Kind_LOOKUP:
		return decodeAndHandle(c, frame, c.lookup)
	case pb.Kind_PARTITIONED_METADATA:
		return decodeAndHandle(c, frame, c.partitions)
	case pb.Kind_GET_TOPICS_OF_NAMESPACE:
		return decodeAndHandle(c, frame, c.listTopics)
	case pb.Kind_WATCH_TOPIC_LIST:
		return decodeAndHandle(c, frame, c.watchTopics)
	case pb.Kind_WATCH_TOPIC_LIST_CLOSE:
		return decodeAndHandle(c, frame, c.unwatchTopics)
	case pb.Kind_PRODUCER:
		return decodeAndHandle(c, frame, c.openProducer)
	case pb.Kind_CLOSE_PRODUCER:
		return decodeAndHandle(c, frame, c.closeProducer)
	case pb.Kind_GET_OR_CREATE_SCHEMA:
		return decodeAndHandle(c, frame, c.declareSchema)
	case pb.Kind_GET_SCHEMA:
		return decodeAndHandle(c, frame, c.getSchema)
	case pb.Kind_SUBSCRIBE:
		return decodeAndHandle(c, frame, c.subscribe)
	case pb.Kind_REDELIVER_UNACKNOWLEDGED_MESSAGES:
		return decodeAndHandle(c, frame, c.redeliver)
	case pb.Kind_UNSUBSCRIBE:
		return decodeAndHandle(c, frame, c.unsubscribe)
	case pb.Kind_CLOSE_CONSUMER:
		return decodeAndHandle(c, frame, c.closeConsumer)
	case pb.Kind_SEEK:
		return decodeAndHandle(c, frame, c.seek)
	case pb.Kind_GET_LAST_MESSAGE_ID:
		return decodeAndHandle(c, frame, c.lastMessageID)
	}
	if feature, ok := unsupported[frame.Kind]; ok {
		return decodeAndHandle(c, frame, func(command *pb.Request) { c.refuseCommand(frame.Kind, command.GetRequest(), feature) })
	}
	return fmt.Errorf("%w: command %v is not expected from a client here", wire.ErrMalformed, frame.Kind)
}

// decodeAndHandle calls a handler with the command of the type that it takes.
func decodeAndHandle[T any, P interface {
	*T
	proto.Message
}](c *conn, frame wire.Frame, handler func(P)) error {
	command := P(new(T))
	if err := frame.Decode(command); err != nil {
		return err
	}
	handler(command)
	return nil
}

// runAsync runs a slow command off the read loop. It calls fail if the client lacks the permission, if the command
// fails, or if too many are under way. The command goes on if the client disconnects, so that nothing is left half
// done.
func (c *conn) runAsync(permission requiredPermission, fail func(error), run func(context.Context) error) {
	weight := c.requestWeight
	if !c.requests.TryAcquire(weight) {
		fail(errConnOverloaded)
		return
	}
	if !c.server.requests.TryAcquire(weight) {
		c.requests.Release(weight)
		fail(errNodeOverloaded)
		return
	}
	c.server.tasks.Go(func(ctx context.Context) {
		defer c.requests.Release(weight)
		defer c.server.requests.Release(weight)
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		err := c.authorize(ctx, permission)
		if err == nil {
			err = run(ctx)
		}
		if err != nil {
			fail(err)
		}
	})
}

func (c *conn) client(properties []*pb.Property) dispatch.Client {
	session := c.session.Load()
	return dispatch.Client{
		Address: c.socket.RemoteAddr().String(), Version: c.clientVersion, Since: time.Now(),
		Properties: propertyMap(properties), Pass: session.credentials.Login(session.currentIdentity()),
	}
}

func propertyMap(properties []*pb.Property) map[string]string {
	byKey := make(map[string]string, len(properties))
	for _, property := range properties {
		byKey[property.GetKey()] = property.GetValue()
	}
	return byKey
}
