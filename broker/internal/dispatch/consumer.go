package dispatch

import (
	"context"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// Sink sends to a consumer's client. Only Alive may block or call back into this package.
type Sink interface {
	// Deliver sends an entry. It returns false, having sent nothing, when the
	// connection is backed up, and must then see that Consumer.Drained is called.
	Deliver(Delivery) bool
	// Activated tells a Failover consumer whether it is the active one.
	Activated(bool)
	// Evicted says that the broker has closed the consumer.
	Evicted()
	// EndOfTopic says that there is nothing more to come. It may be called any number of times.
	EndOfTopic()
	// Alive finds out whether the client is still there. If it is not, the
	// consumer has been closed by the time Alive returns.
	Alive(context.Context) bool
}

// Delivery is an entry on its way to a consumer. Its slices are read-only.
type Delivery struct {
	*storage.Entry
	Remaining    []uint64 // of a partly acked batch: a bit for each message that is not acked
	Redeliveries uint32
	// Epoch is the highest that the consumer had named when the entry was
	// handed out. By it a client drops what was sent before its last rewind.
	Epoch uint64
}

// Client says who is behind a producer or a consumer.
type Client struct {
	Address    string
	Version    string
	Since      time.Time
	Properties map[string]string
	Pass       auth.Login
}

// IsGo reports whether the client is the Go library, which has spelt its name in several ways.
func (c *Client) IsGo() bool {
	return strings.HasPrefix(c.Version, "Pulsar-Go") || strings.HasPrefix(c.Version, "Pulsar Go")
}

type ConsumerOptions struct {
	Name     string
	Mode     Mode
	Priority int32 // lower goes first
	Keys     Keys  // only for Key_Shared and Exclusive, and past their Check
	Epoch    uint64
	Client   Client
	Sink     Sink
	View     View // if set, is read in place of the log; only for Exclusive and Failover
	// Renumber removes the compacted-out messages from the View's batches, which changes the batch indexes of the rest.
	Renumber bool
}

// Consumer is one member of a subscription. Once it is closed or evicted, its
// methods do nothing.
type Consumer struct {
	ConsumerOptions // sub.mu guards Epoch, which rises, and the rest is fixed
	sub             *Subscription
	traffic         traffic
	// renumberedView is nil unless it was asked for.
	renumberedView *renumbering
	replay         chunkReplay

	// Guarded by sub.mu.
	member member
	closed bool
	// ackFailure is why a deferred ack was not applied. The next Sync reports it.
	ackFailure error
}

// update runs f on a consumer that is still a member, and then looks for work.
func (c *Consumer) update(f func(*Subscription)) bool {
	s := c.sub
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.closed {
		return false
	}
	f(s)
	s.wakePump()
	return true
}

func (c *Consumer) Closed() bool {
	c.sub.mu.Lock()
	defer c.sub.mu.Unlock()
	return c.closed
}

// Flow lets the subscription send so many more messages.
func (c *Consumer) Flow(permits uint32) {
	c.count(permitsMeter, int64(permits))
	c.update(func(s *Subscription) { s.core.permit(&c.member, int64(permits)) })
}

// Drained says that the sink takes entries again.
func (c *Consumer) Drained() {
	c.update(func(s *Subscription) { s.core.setBackedUp(&c.member, false) })
}

// Redeliver has entries sent again: in the shared modes, those of ids that
// this consumer holds, or with no ids all that it holds. In the other modes the
// active consumer starts again from the first unacked entry.
func (c *Consumer) Redeliver(ids []wire.ID, epoch uint64) {
	var messages int64
	c.update(func(s *Subscription) {
		c.Epoch = max(c.Epoch, epoch)
		if !s.core.mode.IsShared() || len(ids) == 0 {
			messages = s.core.redeliverAll(&c.member)
			return
		}
		for _, id := range ids {
			if index, ok := s.find(id); ok {
				messages += s.core.redeliver(&c.member, index)
			}
		}
	})
	c.count(redeliveredMeter, messages)
}

// Close leaves the subscription. What the consumer has not acked goes to the others.
func (c *Consumer) Close() { c.leave() }

func (c *Consumer) leave() bool {
	return c.update(func(s *Subscription) {
		c.closed, s.lastLeft = true, time.Now()
		before := s.core.active
		s.core.leave(&c.member)
		s.notifyActiveChange(before)
	})
}

// Evict closes the consumer from the broker's side.
func (c *Consumer) Evict() {
	if c.leave() {
		c.Sink.Evicted()
	}
}
