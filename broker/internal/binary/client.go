package binary

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

const (
	// connRequests bounds a connection's slow commands. A client opens all
	// partitions of a topic at once, and may not ask twice.
	connRequests   = 10_000
	requestTimeout = 25 * time.Second // below the 30 s after which clients give up
	// maxAttached bounds a connection's producers, and its consumers.
	maxAttached = 100_000
)

// clientContext is what the handlers of one client's commands work with.
type clientContext struct {
	server   *Server
	conn     *conn
	session  *session
	intake   *intake
	requests *requestRunner
}

// client serves one connection: it reads the commands, and hands each to the part that has its state.
type client struct {
	clientContext
	producers *producerTable
	consumers *consumerTable
	listings  *topicLister
	scalable  *scalableTopics
	relay     *relay
}

func newClient(s *Server, socket net.Conn) *client {
	c := clientContext{server: s, conn: newConn(socket, s.options.KeepAlive, s.deliveryCredit, s.options.Logger)}
	c.session = &session{server: s, conn: c.conn}
	c.intake = newIntake(c.conn, s.frameBudget, s.publishBudget)
	c.requests = &requestRunner{session: c.session, tasks: s.tasks, ofNode: s.requests, ofConn: semaphore.NewWeighted(connRequests)}
	producers := &producerTable{clientContext: c, idTable: newIDTable[producer](s.slots, maxAttached, errTooMany)}
	return &client{
		clientContext: c,
		producers:     producers,
		relay:         &relay{clientContext: c, producers: producers},
		consumers:     &consumerTable{clientContext: c, idTable: newIDTable[consumer](s.slots, maxAttached, errTooMany), closingCount: map[uint64]int{}},
		scalable:      newScalableTopics(c),
		listings:      &topicLister{clientContext: c, idTable: newIDTable[topicListWatcher](s.slots, maxWatchers, errTooManyWatchers)},
	}
}

func (c *client) serve() {
	var writer sync.WaitGroup
	writer.Go(c.conn.writeLoop)
	err := c.readLoop()
	c.conn.logCloseReason(err)
	c.conn.reportFrameTooLarge(err)
	c.conn.close()
	c.session.stop()
	c.relay.stop()
	c.listings.freeAll() // the watchers end with the connection's context
	c.scalable.disconnect()
	c.producers.detachAll()
	c.consumers.detachAll()
	close(c.conn.detached)
	writer.Wait()
}

func (c *client) readLoop() error {
	frames := wire.NewReader(c.conn, maxHandshake)
	if err := c.handshake(frames); err != nil {
		return err
	}
	frames.Limit = c.server.options.MaxMessageSize + wire.FrameOverhead
	frames.Admit = c.admitLargeFrame
	defer c.intake.releaseLargeFrame(frames)
	defer c.intake.uncork()
	relays := c.conn.singleAddress && !c.conn.isFromNode()
	if relays {
		c.relay.start()
		frames.Streams = c.relay.isRelayedSend
		defer c.relay.flush()
	}
	for {
		frame, err := frames.Next()
		if err != nil {
			return err
		}
		c.intake.frameRead()
		if frame.Kind != pb.Kind_SEND {
			c.intake.uncork()
		}
		var relayed bool
		if relays {
			relayed, err = c.relay.take(frame, frames)
		}
		if !relayed || !frames.HasFrame() {
			c.relay.flush()
		}
		if !relayed && err == nil {
			err = c.handle(frame)
		}
		if err != nil {
			return err
		}
		c.intake.releaseLargeFrame(frames)
		// The SENDs that came in one read go to the bookies together.
		if frame.Kind != pb.Kind_SEND || !frames.HasFrame() {
			c.intake.uncork()
			c.conn.out.awaitRoom()
		}
	}
}

// admitLargeFrame waits for memory for a large frame, of which only the header has been read.
func (c *client) admitLargeFrame(head wire.Frame, size int) error {
	from := &c.server.commandUsage
	if command, err := wire.ParseSend(head.Body); head.Kind == pb.Kind_SEND && err == nil {
		if p, _ := c.producers.forSend(command.Producer); p != nil { // send deals with one that is not there
			if err := p.waitForPublishRate(); err != nil {
				return err
			}
			from = p.frameBudget
		}
	}
	return c.intake.reserveLargeFrame(from, size)
}

// recheckPermissions closes the producers and consumers whose permission has gone. Their
// clients attach again, and are then told why they cannot.
func (c *client) recheckPermissions() {
	c.producers.recheckPermissions()
	c.consumers.recheckPermissions()
	c.scalable.refresh()
}

func (c *client) handshake(frames *wire.Reader) error {
	if err := c.conn.socket.SetDeadline(time.Now().Add(c.conn.authTimeout())); err != nil {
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
	c.conn.clientVersion = command.GetClientVersion()
	c.conn.protocol = min(command.GetProtocol(), protocolVersion)
	c.conn.needsResubscribe = listensWhileSubscribing(c.conn.clientVersion)
	c.conn.supportsAuthRefresh = command.GetFeatures().GetRefreshesCredentials()
	if address := command.GetClientAddress(); address != "" && c.conn.isFromNode() {
		c.conn.address, c.conn.singleAddress, c.conn.logger = address, true, c.conn.logger.With("for", address)
	}
	var signedIn *login
	err = cmp.Or(c.conn.admissionErr, checkLabel("client version", c.conn.clientVersion))
	if err == nil {
		signedIn, err = c.session.authenticateConnect(&command)
	}
	if err == nil && !c.conn.isFromNode() {
		err = c.relay.admit(command.GetBroker())
	}
	if err != nil {
		// Nothing is queued yet, and the outbox would be closed before it had written this.
		if c.conn.socket.SetWriteDeadline(time.Now().Add(closeGracePeriod)) == nil {
			_, _ = c.conn.socket.Write(wire.AppendFrame(nil, pb.Kind_ERROR, failureOf(noRequestID, err), nil)) // it is closed either way
		}
		return err
	}
	c.conn.connected = true
	c.conn.out.send(pb.Kind_CONNECTED, &pb.Connected{
		ServerVersion: new("Geminga-" + version.String()), Protocol: new(c.conn.protocol),
		MaxMessageSize: new(int32(c.server.options.MaxMessageSize)),
		Features:       &pb.Connected_Features{PartitionsWithoutCreation: new(true), TopicWatchers: new(true), ScalableTopics: new(true)},
	})
	c.session.start(signedIn)
	return nil
}

// handle serves one command. An error closes the connection.
//
// A command that names a topic or namespace passes the permission that it needs to requests.run. One that names a
// producer or consumer needs no check, since those are closed when they lose their permission.
func (c *client) handle(frame wire.Frame) error {
	c.requests.weight = 1 + int64(len(frame.Body)/requestUnit)
	switch frame.Kind {
	case pb.Kind_SEND:
		return c.producers.send(frame)
	case pb.Kind_ACK:
		return c.consumers.acknowledge(frame)
	case pb.Kind_FLOW:
		return c.consumers.flow(frame)
	case pb.Kind_PING:
		c.conn.out.send(pb.Kind_PONG, nil)
		return nil
	case pb.Kind_PONG:
		if owner := c.conn.pingers.pop(); owner != nil {
			owner.pong()
		} else {
			c.consumers.handlePong()
		}
		c.conn.pongs.Notify()
		return nil
	case pb.Kind_AUTH_RESPONSE:
		var command pb.Challenge
		if err := frame.Decode(&command); err != nil {
			return err
		}
		if err := c.session.refresh(&command); err != nil {
			return err
		}
		c.recheckPermissions()
		return nil
	case pb.Kind_LOOKUP:
		return decodeAndHandle(frame, c.lookup)
	case pb.Kind_PARTITIONED_METADATA:
		return decodeAndHandle(frame, c.partitions)
	case pb.Kind_GET_TOPICS_OF_NAMESPACE:
		return decodeAndHandle(frame, c.listings.listTopics)
	case pb.Kind_WATCH_TOPIC_LIST:
		return decodeAndHandle(frame, c.listings.watchTopics)
	case pb.Kind_WATCH_TOPIC_LIST_CLOSE:
		return decodeAndHandle(frame, c.listings.unwatchTopics)
	case pb.Kind_SCALABLE_TOPIC_LOOKUP:
		return decodeAndHandle(frame, c.scalable.openLayout)
	case pb.Kind_SCALABLE_TOPIC_CLOSE:
		return decodeAndHandle(frame, c.scalable.closeLayout)
	case pb.Kind_SCALABLE_TOPIC_SUBSCRIBE:
		return decodeAndHandle(frame, c.scalable.joinGroup)
	case pb.Kind_SCALABLE_TOPIC_UNSUBSCRIBE:
		return decodeAndHandle(frame, c.scalable.leaveGroup)
	case pb.Kind_WATCH_SCALABLE_TOPICS, pb.Kind_WATCH_TC_ASSIGNMENTS:
		return c.conn.refuseWatch(frame)
	case pb.Kind_WATCH_SCALABLE_TOPICS_CLOSE, pb.Kind_WATCH_TC_ASSIGNMENTS_CLOSE:
		return nil // of a watch that was refused
	case pb.Kind_PRODUCER:
		return decodeAndHandle(frame, c.producers.openProducer)
	case pb.Kind_CLOSE_PRODUCER:
		return decodeAndHandle(frame, c.producers.closeProducer)
	case pb.Kind_GET_OR_CREATE_SCHEMA:
		return decodeAndHandle(frame, c.declareSchema)
	case pb.Kind_GET_SCHEMA:
		return decodeAndHandle(frame, c.getSchema)
	case pb.Kind_SUBSCRIBE:
		return decodeAndHandle(frame, c.consumers.subscribe)
	case pb.Kind_REDELIVER_UNACKNOWLEDGED_MESSAGES:
		return decodeAndHandle(frame, c.consumers.redeliver)
	case pb.Kind_UNSUBSCRIBE:
		return decodeAndHandle(frame, c.consumers.unsubscribe)
	case pb.Kind_CLOSE_CONSUMER:
		return decodeAndHandle(frame, c.consumers.closeConsumer)
	case pb.Kind_CONSUMER_STATS:
		return decodeAndHandle(frame, c.consumers.consumerStats)
	case pb.Kind_SEEK:
		return decodeAndHandle(frame, c.consumers.seek)
	case pb.Kind_GET_LAST_MESSAGE_ID:
		return decodeAndHandle(frame, c.consumers.lastMessageID)
	}
	return c.conn.refuseUnsupported(frame)
}

// decodeAndHandle calls a handler with the command of the type that it takes.
func decodeAndHandle[T any, P interface {
	*T
	proto.Message
}](frame wire.Frame, handler func(P)) error {
	command := P(new(T))
	if err := frame.Decode(command); err != nil {
		return err
	}
	handler(command)
	return nil
}

// requestRunner runs a client's slow commands off the read loop, within the limits of the connection and the node.
type requestRunner struct {
	session        *session
	tasks          *tasks.Group
	ofConn, ofNode *semaphore.Weighted
	weight         int64 // how many requests the command being handled counts as; the read loop's own
}

// run starts a slow command. It calls fail if the client lacks the permission, if the command
// fails, or if too many are under way. The command goes on if the client disconnects, so that nothing is left half
// done.
func (r *requestRunner) run(permission requiredPermission, fail func(error), work func(context.Context) error) {
	weight := r.weight
	if !r.ofConn.TryAcquire(weight) {
		fail(errConnOverloaded)
		return
	}
	if !r.ofNode.TryAcquire(weight) {
		r.ofConn.Release(weight)
		fail(errNodeOverloaded)
		return
	}
	r.tasks.Go(func(ctx context.Context) {
		defer r.ofConn.Release(weight)
		defer r.ofNode.Release(weight)
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		err := r.session.authorize(ctx, permission)
		if err == nil {
			err = work(ctx)
		}
		if err != nil {
			fail(err)
		}
	})
}

func (c *clientContext) openTopic(ctx context.Context, name names.Topic, create bool) (*topic.Topic, error) {
	if c.session.identity().Superuser {
		ctx = registry.ForSuperuser(ctx)
	}
	return c.server.options.Topics.OpenForClient(ctx, name, create)
}

// describe gives what stats show of a producer or consumer.
func (c *clientContext) describe(properties []*pb.Property) dispatch.Client {
	login := c.session.login.Load()
	return dispatch.Client{
		Address: c.conn.address, Version: c.conn.clientVersion, Since: time.Now(),
		Properties: propertyMap(properties), Pass: login.credentials.Login(login.currentIdentity()),
	}
}

func propertyMap(properties []*pb.Property) map[string]string {
	byKey := make(map[string]string, len(properties))
	for _, property := range properties {
		byKey[property.GetKey()] = property.GetValue()
	}
	return byKey
}
