package binary

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/storage"
)

// A Go consumer signals a close on a channel with room for one signal, and reconnects once for each. If its connection
// ends while a SUBSCRIBE is pending, it both retries and leaves a signal, so it reconnects once more after it has
// succeeded. That empties its queue while messages are on their way: the application gets those, and not the ones
// before them. No broker can prevent the signal, since a crash leaves one too, or repair the gap afterwards.
//
// So a consumer that is reconnecting is sent nothing until it is known to have no signal pending. Its SUBSCRIBE is
// answered with CLOSE_CONSUMER and then SUCCESS, after which it has exactly one. The SUBSCRIBE that this signal causes
// is answered as usual. The consumer stays attached meanwhile, so it keeps its place in the subscription.
//
// A new consumer must not be treated so: it has no signal pending, and may be set never to reconnect. Its SUBSCRIBE
// looks the same, so the answer to the first one adds a suffix to its name. Every node of every region can then
// recognise a reconnect by that suffix.
//
// This helps a reader too. Its first SUBSCRIBE names the head of its queue, and so skips the entry that it had taken
// from there. The second names what its application has read.
//
// The Java and C++ clients need none of this. They ignore the close of any connection but their current one, and do not
// reconnect while they have one.

const (
	// attachedSuffix ends the name of a Go consumer that has been attached before. Only its SUBSCRIBE commands show it.
	attachedSuffix = "~geminga-attached"
	// startSuffix comes before that in the name of a reader, and of a durable consumer that has sought to an id. Their client keeps a start, and
	// drops every id up to it. At each reconnect it moves that to the head of its queue, and so past the entry that it had taken out of there.
	startSuffix = "~geminga-start"
	// latestSuffix and a message id come before that in the name of a reader that started at the latest message. Until it
	// has had one, its client asks for the latest at each reconnect, and would miss what was published meanwhile.
	latestSuffix = "~geminga-latest-"
	// tokenSuffix and a token come just before attachedSuffix once a consumer behind a single address has been asked to
	// subscribe again. If its service URL lists several hosts it does so through the next, and so on another connection.
	tokenSuffix = "~geminga-again-"
	// A consumer that is back on the same connection within quickResubscribeWindow has had no time to lose another.
	quickResubscribeWindow = 3 * time.Second
	// subscribeAgainTimeout is how long a consumer that has been told to subscribe again keeps its place.
	subscribeAgainTimeout = 10 * time.Second
	// flowTimeout bounds the wait for the FLOW that follows each SUCCESS. A consumer with no queue may send none.
	flowTimeout = time.Second
)

type subscribeReason uint8

const (
	firstSubscribe subscribeReason = iota
	reconnected
	resubscribed // as it was asked to, so it has no further reconnect to come
)

// cutNameSuffix takes a suffix off a consumer's name, and reports whether it was there.
func cutNameSuffix(command *pb.Subscribe, suffix string) bool {
	name, found := strings.CutSuffix(command.GetName(), suffix)
	if found {
		command.Name = &name
	}
	return found
}

// cutLatestSuffix takes latestSuffix off a consumer's name, and returns the id in it, or nil.
func cutLatestSuffix(command *pb.Subscribe) *storage.Position {
	name, p := command.GetName(), &storage.Position{}
	at := strings.LastIndex(name, latestSuffix)
	if at < 0 {
		return nil
	}
	if _, err := fmt.Sscanf(name[at+len(latestSuffix):], "%d:%d", &p.Ledger, &p.Entry); err != nil {
		return nil
	}
	command.Name = new(name[:at])
	return p
}

// cutToken takes tokenSuffix off a consumer's name, and returns the token in it, if any.
func cutToken(command *pb.Subscribe) string {
	name := command.GetName()
	at := strings.LastIndex(name, tokenSuffix)
	if at < 0 {
		return ""
	}
	command.Name = new(name[:at])
	return name[at+len(tokenSuffix):]
}

// resumeElsewhere detaches the consumer that was given a token, if it still waits on another connection for the
// SUBSCRIBE that has come on this one. It reports whether it did.
func (ks *consumerTable) resumeElsewhere(token string) bool {
	waiting, found := ks.server.resubscribing.LoadAndDelete(token)
	if !found {
		return false
	}
	k := waiting.(*consumer)
	if k.table == ks || !k.table.remove(k) {
		return false
	}
	k.attached.Close()
	return true
}

// subscribeFromLatest takes the latest message for the one that was so when the reader began, if its name says which.
func (k *consumer) subscribeFromLatest(ctx context.Context, t *topic.Topic, o topic.SubscribeOptions) (*topic.Consumer, error) {
	if k.latest != nil && o.Start.Position == topic.Latest {
		resumed := o
		resumed.Start.Position = *k.latest
		attached, err := t.Subscriptions().Subscribe(ctx, resumed)
		// An id that is not portable means nothing in another region.
		if code := errcode.Of(err); code != errcode.NotAllowed && code != errcode.Invalid {
			return attached, err
		}
	}
	return t.Subscriptions().Subscribe(ctx, o)
}

// succeedAndRename answers the SUBSCRIBE of a Go consumer that is new, is back from a seek, or has a latestSuffix or a token.
func (c *conn) succeedAndRename(command *pb.Subscribe, latest string, keepsStart bool, token string) {
	name := command.GetName() + latest
	if keepsStart {
		name += startSuffix
	}
	if token != "" {
		name += tokenSuffix + token
	}
	c.out.reply(func(dst []byte) []byte {
		return wire.AppendRenamingSuccess(dst, command.GetRequest(), name+attachedSuffix)
	})
}

// resubscription is the state of a consumer that is going to subscribe again, and is sent nothing yet. It is guarded by consumerTable.mu.
type resubscription struct {
	command *pb.Subscribe // that it was attached with
	flowed  chan struct{} // signalled by the FLOW that follows the SUCCESS
	pending bool          // the next SUBSCRIBE has come, and is not answered yet
	active  *bool         // what ACTIVE_CONSUMER_CHANGE has to say, once the client listens again
	timer   *time.Timer
	forget  func() // drops its token
}

func (r *resubscription) stop() {
	if r != nil {
		r.timer.Stop()
		r.forget()
	}
}

// askToResubscribe is called just before a SUBSCRIBE is answered. It detaches the consumer unless its client subscribes
// again in time. It returns the token for the consumer's name, if it needs one. consumerTable.mu is held.
func (k *consumer) askToResubscribe(command *pb.Subscribe) (token string) {
	ks, r := k.table, &resubscription{command: command, flowed: make(chan struct{}, 1)}
	reconnect, node := &pb.Reconnect{Consumer: &k.id, Request: new(noRequestID)}, ks.server.options.Node
	r.forget = func() { ks.server.resubscribing.Delete(token) }
	// This node's address saves the client a lookup, if that is sure to be the address that it has dialled.
	if self := node.Self(); ks.conn.singleAddress || len(node.ListenersOf(self.Name)) > 0 {
		token = rand.Text()[:12]
		ks.server.resubscribing.Store(token, k)
	} else {
		reconnect.Url, reconnect.TlsUrl = &self.Pulsar, &self.PulsarTLS
	}
	ks.conn.out.send(pb.Kind_CLOSE_CONSUMER, reconnect)
	k.resubscription = r
	r.timer = time.AfterFunc(subscribeAgainTimeout, func() {
		ks.mu.Lock()
		overdue := k.resubscription == r && !r.pending && ks.removeLocked(k)
		ks.mu.Unlock()
		if !overdue {
			return
		}
		ks.conn.logger.Warn("closing a Go consumer that has not subscribed again", "topic", k.permission.subject)
		k.attached.Close()
		// An older client that does not know its version has not heard the last close, and hears this one.
		ks.mu.Lock()
		defer ks.mu.Unlock()
		if ks.entries[k.id] == nil {
			ks.evicted.add(k.id, time.Now(), quickResubscribeWindow)
			ks.sendClose(k.id)
		}
	})
	return token
}

// resubscribe takes a SUBSCRIBE if it belongs to a resubscription.
func (ks *consumerTable) resubscribe(command *pb.Subscribe) bool {
	ks.mu.Lock()
	k := ks.entries[command.GetConsumer()]
	if k == nil || k.resubscription == nil || k.resubscription.pending ||
		k.resubscription.command.GetTopic() != command.GetTopic() || k.resubscription.command.GetSubscription() != command.GetSubscription() {
		ks.mu.Unlock()
		return false
	}
	r := k.resubscription
	r.pending = true
	r.stop()
	ks.mu.Unlock()

	ks.requests.run(k.permission, func(err error) {
		if ks.remove(k) {
			k.attached.Close()
		}
		ks.conn.fail(command.GetRequest(), err)
	}, func(ctx context.Context) error {
		// Wait for the FLOW that follows the first SUCCESS. If it were counted after the second, the client's queue
		// would overflow.
		tasks.AwaitAtMost(ks.conn.ctx, r.flowed, flowTimeout)
		successor, err := k.answerResubscribe(command)
		if successor == nil {
			return err
		}
		k.attached.Close()
		k = successor
		return k.open(ctx, command, resubscribed)
	})
	return true
}

// answerResubscribe answers, unless a reader has named another start. It then returns the consumer to open in k's place.
func (k *consumer) answerResubscribe(command *pb.Subscribe) (successor *consumer, err error) {
	ks := k.table
	ks.mu.Lock()
	defer ks.mu.Unlock()
	if ks.entries[k.id] != k {
		return nil, errClosed
	}
	r := k.resubscription
	if !proto.Equal(r.command.Start, command.Start) {
		successor = ks.newConsumer(command)
		successor.keepsStart = k.keepsStart
		ks.entries[k.id] = successor
		return successor, nil
	}
	k.resubscription = nil
	if r.active != nil {
		k.sendActive(*r.active)
	}
	ks.conn.succeed(command.GetRequest())
	return nil, nil
}

// On CLOSE_CONSUMER the Go client first sets its consumer reconnecting, and then stops passing messages to that id. If
// it is held up between the two, it does so to the consumer that has just subscribed again, which never hears another
// word. So a PING follows, and a SUBSCRIBE that overtakes the PONG is refused: the next try registers the id anew.

var errClosing = errors.New("the client has not finished closing this consumer: try again")

// sendClose has the client look the consumer's topic up and subscribe again. ks.mu is held.
func (ks *consumerTable) sendClose(id uint64) {
	ks.conn.out.send(pb.Kind_CLOSE_CONSUMER, &pb.ClientRequest{Client: &id, Request: new(noRequestID)})
	if ks.conn.needsResubscribe && len(ks.closing) < maxAttached {
		ks.closing = append(ks.closing, id)
		ks.closingCount[id]++
		ks.conn.ping()
	}
}

func (ks *consumerTable) checkNotClosing(id uint64) error {
	ks.mu.Lock()
	defer ks.mu.Unlock()
	if ks.closingCount[id] > 0 {
		return errClosing
	}
	return nil
}

func (ks *consumerTable) handlePong() {
	ks.mu.Lock()
	defer ks.mu.Unlock()
	if len(ks.closing) == 0 {
		return
	}
	id := ks.closing[0]
	ks.closing = ks.closing[1:]
	ks.closingCount[id]--
	if ks.closingCount[id] == 0 {
		delete(ks.closingCount, id)
	}
}
