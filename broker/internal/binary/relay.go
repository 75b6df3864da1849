package binary

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// A client that reaches the whole region through one address may open a producer or a consumer at any broker. If
// another broker owns the topic, its frames are relayed there and back, unchanged.
//
// The relay goes by the topic in each PRODUCER and SUBSCRIBE, and never by an address that the client names. After an
// HTTP lookup, or a redirect from another region, a client names none, and has the topics of all owners on one connection.

const (
	// routeLinger is how long the route of a closed producer or consumer is kept, for the frames that were on their way.
	routeLinger = 30 * time.Second
	// maxRoutes leaves room for those that linger.
	maxRoutes = 4 * maxAttached
)

var errTooManyRoutes = fmt.Errorf("this connection has reached its limit of %d relayed producers and consumers: try again", maxRoutes)

// routeKey names one of a connection's producers or consumers.
type routeKey struct {
	id       uint64
	consumer bool
}

// keyOf returns the producer or consumer that a frame of either direction concerns, if it is one that is already open.
func keyOf(frame wire.Frame) (key routeKey, ok bool) {
	field := protowire.Number(1)
	switch frame.Kind {
	case pb.Kind_SEND, pb.Kind_SEND_RECEIPT, pb.Kind_SEND_ERROR, pb.Kind_CLOSE_PRODUCER:
	case pb.Kind_MESSAGE, pb.Kind_ACK, pb.Kind_FLOW, pb.Kind_REDELIVER_UNACKNOWLEDGED_MESSAGES, pb.Kind_UNSUBSCRIBE,
		pb.Kind_CLOSE_CONSUMER, pb.Kind_SEEK, pb.Kind_GET_LAST_MESSAGE_ID, pb.Kind_ACTIVE_CONSUMER_CHANGE, pb.Kind_REACHED_END_OF_TOPIC:
		key.consumer = true
	case pb.Kind_CONSUMER_STATS:
		key.consumer, field = true, 4
	default:
		return key, false
	}
	key.id = wire.Varint(frame.Body, field)
	return key, true
}

// route says where a producer or consumer is attached. Its state follows the owner's frames, which come in order.
type route struct {
	upstream *upstream
	closed   time.Time // zero while it is open, or being opened
	// Its requests are numbered as they are sent, since the owner may answer one after a later one has opened it again.
	requests, openedBy int
}

// awaited is a request whose answer opens or closes a route.
type awaited struct {
	route  *route
	kind   pb.Kind
	number int
}

// await notes a request that is about to be sent. relay.mu is held.
func (rt *route) await(kind pb.Kind, request uint64) {
	rt.requests++
	rt.upstream.awaited[request] = awaited{rt, kind, rt.requests}
}

// relay carries one client's producers and consumers to the other brokers that own their topics.
//
// It holds no message: each direction reads the next bytes only when it has written the last, so the owner's limits
// and a slow client act through it as they would on a direct connection. When it loses an owner at which anything is
// open, it ends the client's connection, which is the one way to tell every client that requests may have been lost.
type relay struct {
	clientContext
	producers *producerTable
	tasks     *tasks.Group
	unflushed []*upstream // the read loop's own
	draining  atomic.Bool // the node is stopping, and passes no more sends on

	mu        sync.Mutex
	upstreams map[string]*upstream // by node
	routes    map[routeKey]*route
	locating  map[routeKey]uint64 // the request of each that is being opened, until its owner is known
	swept     time.Time
}

// admit decides whether a connection is relayed, given the broker that its CONNECT names, if any.
func (r *relay) admit(broker string) error {
	o := &r.server.options
	r.conn.namesBroker = broker != "" && o.Lookup.IsBrokerAddress(broker)
	r.conn.singleAddress = o.Relays || r.conn.namesBroker
	if o.Relays && broker != "" && !r.conn.namesBroker {
		return fmt.Errorf("%.200q is no broker of region %s, which relays only to its own: a single address must lead to one region", broker, o.Node.Region())
	}
	return nil
}

// start is called by the read loop before take. Until then the relay costs no more than its struct.
func (r *relay) start() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.tasks, r.upstreams, r.routes, r.locating = tasks.NewGroup(), map[string]*upstream{}, map[routeKey]*route{}, map[routeKey]uint64{}
}

// stop waits for the upstreams, which end with the client's connection.
func (r *relay) stop() {
	if r.tasks != nil {
		r.tasks.Stop()
	}
}

// isIdle reports whether no producer or consumer is relayed.
func (r *relay) isIdle() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, route := range r.routes {
		if route.closed.IsZero() {
			return false
		}
	}
	return len(r.locating) == 0
}

// awaitsReceipts reports whether an owner has yet to answer a send.
func (r *relay) awaitsReceipts() bool {
	return slices.ContainsFunc(r.connected(), func(u *upstream) bool { return u.unanswered.Load() > 0 })
}

func (r *relay) connected() []*upstream {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Values(r.upstreams)), func(u *upstream) bool { return !u.connected })
}

// isRelayedSend tells the read loop that a large frame need not be read into memory.
func (r *relay) isRelayedSend(head wire.Frame) bool {
	if head.Kind != pb.Kind_SEND {
		return false
	}
	key, _ := keyOf(head)
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.routes[key] != nil
}

// take deals with the frame that the read loop has just read, and reports false if that is this node's to serve.
func (r *relay) take(frame wire.Frame, frames *wire.Reader) (taken bool, err error) {
	switch frame.Kind {
	case pb.Kind_PRODUCER:
		var command pb.OpenProducer
		err = frame.Decode(&command)
		return err == nil && r.open(frame, frames, mayProduce(command.GetTopic()), command.GetRequest(), &routeKey{id: command.GetProducer()}), err
	case pb.Kind_SUBSCRIBE:
		var command pb.Subscribe
		err = frame.Decode(&command)
		permission := maySubscribe(command.GetTopic(), command.GetSubscription())
		return err == nil && r.open(frame, frames, permission, command.GetRequest(), &routeKey{command.GetConsumer(), true}), err
	case pb.Kind_GET_OR_CREATE_SCHEMA:
		var command pb.DeclareSchema
		err = frame.Decode(&command)
		return err == nil && r.open(frame, frames, mayProduce(command.GetTopic()), command.GetRequest(), nil), err
	case pb.Kind_AUTH_RESPONSE:
		// Every owner checks the new credentials too, as this node does.
		raw := copyOfFrame(frames)
		for _, u := range r.connected() {
			u.send(raw)
		}
		return false, nil
	}
	u := r.upstreamFor(frame)
	switch {
	case u == nil && !frames.IsStreaming():
		return false, nil
	case u == nil, frame.Kind == pb.Kind_SEND && r.draining.Load():
		return true, frames.CopyFrame(io.Discard) // the client resends it
	case frame.Kind == pb.Kind_SEND:
		u.unanswered.Add(1)
	}
	if !slices.Contains(r.unflushed, u) {
		r.unflushed = append(r.unflushed, u)
	}
	r.intake.uncork()
	r.conn.paused.Store(true)
	defer r.conn.paused.Store(false)
	return true, u.forward(frames)
}

// flush sends what take has gathered.
func (r *relay) flush() {
	if len(r.unflushed) == 0 {
		return
	}
	r.conn.paused.Store(true)
	defer r.conn.paused.Store(false)
	for _, u := range r.unflushed {
		u.send(nil)
	}
	clear(r.unflushed)
	r.unflushed = r.unflushed[:0]
}

func copyOfFrame(frames *wire.Reader) []byte {
	var raw bytes.Buffer
	_ = frames.CopyFrame(&raw) // only a SEND is streamed, so it is all in memory
	return raw.Bytes()
}

// upstreamFor returns where a client's frame is to go, or nil.
func (r *relay) upstreamFor(frame wire.Frame) *upstream {
	key, ok := keyOf(frame)
	if !ok {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	closes := frame.Kind == pb.Kind_CLOSE_PRODUCER || frame.Kind == pb.Kind_CLOSE_CONSUMER
	if closes {
		delete(r.locating, key)
	}
	route := r.routes[key]
	if route == nil {
		return nil
	}
	if closes || frame.Kind == pb.Kind_UNSUBSCRIBE {
		route.await(frame.Kind, wire.Varint(frame.Body, 2))
	}
	return route.upstream
}

// open sends a command that names a topic to its owner, and reports false if that is this node. The key is of what the
// command opens, if anything.
func (r *relay) open(frame wire.Frame, frames *wire.Reader, permission requiredPermission, request uint64, key *routeKey) bool {
	o := &r.server.options
	if permission.invalid != nil {
		return false
	}
	// The one address may lead to another region by now. Clients keep a connection to it for as long as it works.
	if key != nil && !r.conn.namesBroker && r.session.checkPermission(permission) == nil &&
		o.Lookup.BelongsElsewhere(permission.topic, func() bool { return o.Outdated(permission.topic.Namespace, r.conn.opened) }) {
		r.conn.close()
		return true
	}
	lease, _ := o.Topics.Ownership().LocalLease(permission.topic.Namespace.String(), permission.topic.String())
	local := lease != nil && !lease.Ended() && !r.isRoutedTo(key, o.Node.Self().Name)
	if key != nil {
		if err := r.beginLocating(*key, request, local); err != nil {
			r.conn.fail(request, err)
			return true
		}
	}
	if local {
		return false
	}
	kind, raw, reply := frame.Kind, copyOfFrame(frames), pb.Kind_ERROR
	if key == nil {
		reply = pb.Kind_GET_OR_CREATE_SCHEMA_RESPONSE
	}
	r.requests.weight = 1 + int64(len(raw)/requestUnit)
	r.requests.run(permission, func(err error) {
		r.mu.Lock()
		r.endLocating(key, request)
		r.mu.Unlock()
		r.conn.errorReplier(reply, request)(err)
	}, func(ctx context.Context) error {
		owner, _, err := o.Topics.Locate(ctx, permission.topic)
		if err != nil {
			return err
		}
		u, err := r.upstreamTo(ctx, owner.Name)
		if err != nil {
			return fmt.Errorf("node %s cannot relay to node %s, which has the topic: %w", o.Node.Self().Name, owner.Name, err)
		}
		// The lock keeps a close of the same id from overtaking it.
		u.writing.Lock()
		defer u.writing.Unlock()
		if err := r.assign(key, u, kind, request); err != nil {
			return err
		}
		u.sendLocked(raw)
		return nil
	})
	return true
}

// isRoutedTo reports whether an id was last opened through an upstream to a node. What is opened just as this node gains its
// topic goes through an upstream to this node. It must keep to that, since only there can it replace what is still attached.
func (r *relay) isRoutedTo(key *routeKey, node string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return key != nil && r.routes[*key] != nil && r.routes[*key].upstream.node == node
}

// beginLocating claims an id for a request, or gives it back to this node. Until the owner is known, an earlier route stays.
func (r *relay) beginLocating(key routeKey, request uint64, local bool) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, pending := r.locating[key]; pending {
		return errPending
	}
	if time.Since(r.swept) > routeLinger/2 {
		r.swept = time.Now()
		maps.DeleteFunc(r.routes, func(_ routeKey, route *route) bool {
			return !route.closed.IsZero() && time.Since(route.closed) > routeLinger
		})
	}
	switch {
	case local:
		delete(r.routes, key)
	case len(r.routes) >= maxRoutes:
		return errTooManyRoutes
	default:
		r.locating[key] = request
	}
	return nil
}

// endLocating reports false if the client has closed what the request was to open. r.mu is held.
func (r *relay) endLocating(key *routeKey, request uint64) bool {
	if key == nil {
		return true
	}
	if claimed, pending := r.locating[*key]; !pending || claimed != request {
		return false
	}
	delete(r.locating, *key)
	return true
}

// assign routes an id to an upstream that is about to be sent the request.
func (r *relay) assign(key *routeKey, u *upstream, kind pb.Kind, request uint64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case !r.endLocating(key, request):
		return errClosed
	case r.upstreams[u.node] != u:
		return fmt.Errorf("the connection to node %s, which has the topic, was lost", u.node)
	case key == nil:
		return nil
	}
	if former := r.routes[*key]; former == nil || former.upstream != u {
		r.routes[*key] = &route{upstream: u}
	}
	r.routes[*key].closed = time.Time{}
	r.routes[*key].await(kind, request)
	return nil
}

// upstreamTo returns this client's connection to a broker, and makes it if need be.
func (r *relay) upstreamTo(ctx context.Context, node string) (*upstream, error) {
	r.mu.Lock()
	u := r.upstreams[node]
	if u == nil {
		u = newUpstream(r, node)
		if !r.tasks.Go(u.run) {
			r.mu.Unlock()
			return nil, errClosed
		}
		r.upstreams[node] = u
	}
	r.mu.Unlock()
	if !tasks.Await(ctx, u.dialled) {
		return nil, ctx.Err()
	}
	return u, u.dialErr
}

// observe follows an owner's frame, and reports whether the client is to get it. What a former owner still says of an
// id is dropped, as a client drops what comes on a former connection.
func (r *relay) observe(u *upstream, frame wire.Frame) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if key, ok := keyOf(frame); ok {
		route := r.routes[key]
		if route == nil || route.upstream != u {
			return false
		}
		if frame.Kind == pb.Kind_CLOSE_PRODUCER || frame.Kind == pb.Kind_CLOSE_CONSUMER {
			route.closed = time.Now()
		}
		return true
	}
	if frame.Kind != pb.Kind_SUCCESS && frame.Kind != pb.Kind_PRODUCER_SUCCESS && frame.Kind != pb.Kind_ERROR {
		return true
	}
	request := wire.Varint(frame.Body, 1)
	a, found := u.awaited[request]
	var opened pb.ProducerOpened
	if !found || frame.Kind == pb.Kind_PRODUCER_SUCCESS && frame.Decode(&opened) == nil && !opened.GetReady() {
		return true
	}
	delete(u.awaited, request)
	switch opens, failed := a.kind == pb.Kind_PRODUCER || a.kind == pb.Kind_SUBSCRIBE, frame.Kind == pb.Kind_ERROR; {
	case a.number < a.route.openedBy:
	case opens && !failed:
		a.route.closed, a.route.openedBy = time.Time{}, a.number
	case opens || !failed:
		a.route.closed = time.Now()
	}
	return true
}

// forget drops an upstream that has ended, and reports whether the client still had anything open there.
func (r *relay) forget(u *upstream) (inUse bool) {
	var producers []uint64
	r.mu.Lock()
	delete(r.upstreams, u.node)
	inUse = len(u.awaited) > 0
	for key, route := range r.routes {
		if route.upstream == u {
			inUse = inUse || route.closed.IsZero()
			delete(r.routes, key)
			if !key.consumer {
				producers = append(producers, key.id)
			}
		}
	}
	// A SEND for a producer that this node has never heard of would end the connection.
	r.producers.mu.Lock()
	for _, id := range producers {
		r.producers.closed.add(id, time.Now(), r.server.options.KeepAlive)
	}
	r.producers.mu.Unlock()
	r.mu.Unlock()
	return inUse
}
