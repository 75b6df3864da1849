package binary

import (
	"context"
	"hash/maphash"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// A Go consumer notes a close in a channel with room for one, and reconnects for each note. If a connection ends while
// its SUBSCRIBE is pending, it both tries again and keeps a note, so it reconnects once more after it has succeeded.
// That empties its queue while messages are on their way: the application gets those, and not the ones before them.
// No broker can avoid the note, since a crash leaves one too, and none can mend the gap afterwards.
//
// So a consumer that may be reconnecting is sent nothing until it is known to have no note. Its SUBSCRIBE is answered
// with CLOSE_CONSUMER and then SUCCESS: whatever it had, it now has just one. The SUBSCRIBE that uses up that note is
// answered as usual. The consumer stays attached meanwhile, so it keeps its place.
//
// A partition's consumer is first given a plain SUCCESS, and is closed at its first FLOW. If it is new, it cannot
// reconnect until the other partitions have attached, and should one of them fail, Subscribe would never return.
//
// A reader gains too. Its first SUBSCRIBE names the head of its queue, and so passes over the entry that it had taken
// out of there. The next names what its application has read.
//
// The Java and C++ clients ignore the close of any connection but their present one, and do not reconnect while they have one.

const (
	// reconnectWindow is how long after it was closed a consumer is expected. Clients back off for up to a minute.
	reconnectWindow = 5 * time.Minute
	// A consumer that is back on the same connection within promptReturn has had no time to lose another.
	promptReturn = 3 * time.Second
	// A consumer that has been told to subscribe again keeps its place this long, if it must look its topic up and if not.
	lookupAgainTimeout, subscribeAgainTimeout = time.Minute, 10 * time.Second
	// flowTimeout bounds the wait for the FLOW that follows each SUCCESS. A consumer with no queue may send none.
	flowTimeout = time.Second
)

// requestIDs follows a Go client's request ids, which count from 1 across all of its connections. It belongs to the read loop.
type requestIDs struct{ unbroken uint64 }

func (r *requestIDs) note(id uint64) {
	if id == r.unbroken+1 {
		r.unbroken = id
	}
}

// allThrough reports whether this connection has carried every request up to one.
func (r *requestIDs) allThrough(id uint64) bool { return id <= r.unbroken }

// lostConsumers remembers the consumers that left this node without asking to.
type lostConsumers struct {
	mu     sync.Mutex
	recent recentIDs
}

var identitySeed = maphash.MakeSeed()

// identityOf returns what a consumer's SUBSCRIBE commands have in common, on whichever connection.
func identityOf(command *pb.Subscribe) uint64 {
	type identity struct {
		topic, subscription, name string
		id                        uint64
	}
	return maphash.Comparable(identitySeed, identity{command.GetTopic(), command.GetSubscription(), command.GetName(), command.GetConsumer()})
}

func (l *lostConsumers) add(k *consumer) {
	if k.conn.resubscribes {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.recent.add(k.identity, time.Now(), reconnectWindow)
	}
}

func (l *lostConsumers) has(k *consumer) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.recent.within(k.identity, reconnectWindow)
}

type resubscriptionStage uint8

const (
	awaitingFlow resubscriptionStage = iota
	closedAtFlow
	closedBeforeSuccess
)

// resubscription is the state of a consumer that is sent nothing yet. It is guarded by conn.mu.
type resubscription struct {
	stage   resubscriptionStage
	start   *pb.ID        // that it was attached with
	here    *pb.Reconnect // names this node
	flowed  chan struct{} // closed by the FLOW that follows the last SUCCESS
	pending bool          // a SUBSCRIBE is not answered yet
	active  *bool         // what ACTIVE_CONSUMER_CHANGE has to say, once the client listens again
	timer   *time.Timer
}

func (k *consumer) newResubscription(command *pb.Subscribe) *resubscription {
	self := k.conn.server.options.Topics.Self()
	return &resubscription{
		start: command.Start, flowed: make(chan struct{}),
		here: &pb.Reconnect{Consumer: &k.id, Request: new(unasked), Url: &self.Pulsar, TlsUrl: &self.PulsarTLS},
	}
}

// told reports whether the client is going to subscribe again with no further word.
func (r *resubscription) told() bool { return r != nil && (r.stage != awaitingFlow || r.pending) }

func (r *resubscription) stop() {
	if r != nil && r.timer != nil {
		r.timer.Stop()
	}
}

// withholdPermits takes a FLOW during a resubscription. conn.mu is held.
func (k *consumer) withholdPermits() {
	r := k.resubscription
	select {
	case <-r.flowed:
	default:
		close(r.flowed)
	}
	if !r.told() {
		k.conn.sendClose(k.id)
		k.awaitSubscribe(closedAtFlow, lookupAgainTimeout)
	}
}

// closeBeforeSuccess is for just before a SUBSCRIBE is answered. conn.mu is held.
func (k *consumer) closeBeforeSuccess() {
	r := k.resubscription
	r.pending, r.flowed = false, make(chan struct{})
	k.conn.out.send(pb.Kind_CLOSE_CONSUMER, r.here)
	k.awaitSubscribe(closedBeforeSuccess, subscribeAgainTimeout)
}

// awaitSubscribe detaches the consumer unless its client subscribes again in time. conn.mu is held.
func (k *consumer) awaitSubscribe(stage resubscriptionStage, timeout time.Duration) {
	c, r := k.conn, k.resubscription
	r.stage = stage
	r.timer = time.AfterFunc(timeout, func() {
		c.mu.Lock()
		overdue := k.resubscription == r && r.stage == stage && !r.pending && c.dropConsumer(k)
		c.mu.Unlock()
		if !overdue {
			return
		}
		c.logger.Warn("closing a Go consumer that has not subscribed again; it never does if its MaxReconnectToBroker is 0", "topic", k.needs.subject)
		k.attached.Close()
		// An older client that does not know its version has not heard the last close, and hears this one.
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.consumers[k.id] == nil {
			c.evicted.add(k.id, time.Now(), promptReturn)
			c.sendClose(k.id)
		}
	})
}

// resubscribe takes a SUBSCRIBE if it belongs to a resubscription.
func (c *conn) resubscribe(command *pb.Subscribe) bool {
	c.mu.Lock()
	k := c.consumers[command.GetConsumer()]
	if k == nil || k.resubscription == nil || k.resubscription.pending || k.identity != identityOf(command) {
		c.mu.Unlock()
		return false
	}
	r := k.resubscription
	r.pending = true
	r.stop()
	flowed := r.flowed
	c.mu.Unlock()

	c.background(k.needs, func(err error) {
		if c.removeConsumer(k) {
			k.attached.Close()
		}
		c.server.lost.add(k)
		c.fail(command.GetRequest(), err)
	}, func(ctx context.Context) error {
		// Taken for the next one's, that FLOW would overfill the client's queue.
		select {
		case <-flowed:
		case <-time.After(flowTimeout):
		case <-c.ctx.Done():
		}
		successor, err := k.answerResubscribe(command)
		if successor == nil {
			return err
		}
		k.attached.Close()
		k = successor
		return k.open(ctx, command, false)
	})
	return true
}

// answerResubscribe answers, unless a reader has named another start. It then returns the consumer to open in k's place.
func (k *consumer) answerResubscribe(command *pb.Subscribe) (successor *consumer, err error) {
	c := k.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.consumers[k.id] != k {
		return nil, errClosed
	}
	switch r := k.resubscription; {
	case r.stage != closedBeforeSuccess:
		k.closeBeforeSuccess()
	case !proto.Equal(r.start, command.Start):
		successor = c.newConsumer(command)
		c.consumers[k.id] = successor
		return successor, nil
	default:
		k.resubscription = nil
		if r.active != nil {
			k.sendActive(*r.active)
		}
	}
	c.succeed(command.GetRequest())
	return nil, nil
}
