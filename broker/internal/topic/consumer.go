package topic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/compaction"
	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/broker/internal/quota"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

type SubscribeOptions struct {
	dispatch.ConsumerOptions
	Replicated   bool // true turns replication on, and false leaves it as it is
	Subscription string
	Durable      bool              // otherwise the subscription goes with its last consumer
	Start        StartPosition     // of a subscription that does not exist yet
	Compacted    bool              // read the compacted ledger as far as it goes
	Properties   map[string]string // of a subscription that has no attributes yet

	IDs        messageid.ConsumerOptions // but for Epoch and Compacted
	NeedsEpoch bool                      // to keep its message ids from going down
}

type Consumer struct {
	*dispatch.Consumer
	IDs   *messageid.View
	key   string // see messageid.ConsumerOptions
	set   *Subscriptions
	sub   *Subscription
	reads readable
}

// Subscribe attaches a consumer, making its subscription if need be.
func (s *Subscriptions) Subscribe(ctx context.Context, o SubscribeOptions) (*Consumer, error) {
	if err := s.checkSubscribeRate(o); err != nil {
		return nil, err
	}
	if !s.name.Persistent {
		o.Durable, o.Replicated, o.Start = false, false, StartPosition{Position: Latest}
	}
	if o.NeedsEpoch {
		o.IDs.Epoch = s.ids.EpochNeeded(ctx, o.Subscription, o.Durable)
	}
	for {
		consumer, err := s.subscribe(ctx, o)
		busy, ok := errors.AsType[*dispatch.ConflictError](err)
		if !ok {
			return consumer, err
		}
		// A client that lost its connection may be back before we noticed,
		// and some never try again once told that the subscription is busy.
		alive := busy.Holder.Sink.Alive(ctx)
		if ctx.Err() != nil {
			return nil, errcode.Unavailable.Errorf("subscription %q of %s still has a consumer", o.Subscription, s.name)
		}
		if alive && !busy.Holder.Closed() {
			return nil, err
		}
	}
}

func (s *Subscriptions) subscribe(ctx context.Context, o SubscribeOptions) (*Consumer, error) {
	if err := s.lockChanges(ctx); err != nil {
		return nil, err
	}
	defer s.unlockChanges()
	if o.Compacted {
		// A reader has no backlog to be stuck with, so it keeps the ids that the producer was given.
		// So does Java, which after a reconnect would drop the survivors whose new indexes it had acked cumulatively.
		o.View = compaction.NewView(s.log, s.log.Compacted())
		o.Renumber = o.Durable && (o.Client.IsGo() || strings.HasPrefix(o.Client.Version, cppClient))
	}
	for fresh := false; ; fresh = o.Start.isFresh() {
		consumer, err := s.join(o, fresh)
		if err != nil {
			return nil, err
		}
		if consumer != nil {
			if err := consumer.prepare(ctx, &o); err != nil {
				consumer.Close()
				return nil, err
			}
			return consumer, nil
		}
		if o.Durable && s.rules.Load().NoAutoSubscriptions {
			return nil, s.errNoAutoSubscription(errcode.NoSubscription, o.Subscription)
		}
		if o.Durable {
			if err := quota.MetadataSpaceError("a subscription of "+s.name.String(), s.log.CheckMetadataRoom(ctx)); err != nil {
				return nil, err
			}
		}
		attributes := s.firstAttributes(o.Properties).WithType(s.env.Region, o.Mode.String())
		if err := s.create(ctx, s.messages.readable(o.View), o.Subscription, o.Start, o.Durable, attributes); err != nil {
			return nil, err
		}
	}
}

// join returns nothing if the subscription does not exist. fresh says that it has just been made, and follows on from nothing.
func (s *Subscriptions) join(o SubscribeOptions, fresh bool) (*Consumer, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	sub := s.find(o.Subscription)
	if err := s.checkAdmitting(); err != nil {
		return nil, err
	}
	if types := s.rules.Load().SubscriptionTypes; types != nil && !slices.Contains(types, o.Mode.String()) {
		return nil, errcode.NotAllowed.Errorf("topic %s takes no %v consumer, only %s (policy subscriptionTypesEnabled)", s.name, o.Mode, strings.Join(types, " and "))
	}
	if err := s.checkConsumerLimits(sub, o); err != nil || sub == nil {
		return nil, err
	}
	if sub.cursor.Durable() != o.Durable {
		return nil, errcode.NotAllowed.Errorf("subscription %q of %s cannot be both durable and non-durable", o.Subscription, s.name)
	}
	s.scanHandle.MarkActive()
	if err := s.footprint.ChargeClient(o.Footprint()+dispatch.PropertiesFootprint(o.Properties), sub.Consumers() == 0); err != nil {
		return nil, err
	}
	if compacted, ok := o.View.(*compaction.View); ok {
		o.View = compaction.NewView(s.log, sub.viewFor(compacted.CompactedView, fresh)).For(sub.cursor)
	}
	consumer, err := sub.Join(o.ConsumerOptions)
	switch code := errcode.Of(err); {
	case code == errcode.Busy:
		return nil, fmt.Errorf("subscription %q of %s takes no further %v consumer: %w", o.Subscription, s.name, o.Mode, err)
	case code == errcode.KeysTaken:
		return nil, fmt.Errorf("subscription %q of %s: %w", o.Subscription, s.name, err)
	case err != nil:
		return nil, err
	}
	sub.soughtAt.Store(nil)
	sub.readsOnlyLog.Store(!o.Compacted)
	return &Consumer{Consumer: consumer, set: s, sub: sub, reads: s.messages.readable(o.View)}, nil
}

// prepare gives a consumer that has just joined the type and the replication that it asks for, and its ids. changeLock is held.
func (c *Consumer) prepare(ctx context.Context, o *SubscribeOptions) (err error) {
	if held, name := c.sub.cursor.Attributes(), o.Mode.String(); held.Get().Type != name {
		c.set.changeAttributes(c.sub, cmp.Or(held, c.set.firstAttributes(o.Properties)).WithType(c.set.env.Region, name))
	}
	if o.Replicated {
		if err := c.set.replicate(ctx, c.sub); err != nil {
			return err
		}
	}
	c.key, o.IDs.Compacted = o.IDs.Key, o.Compacted
	c.IDs, err = c.sub.ids.Attach(ctx, o.IDs)
	if err != nil {
		return errcode.Unavailable.Errorf("subscribing to %s: %v", c.set.name, err)
	}
	return nil
}

// checkConsumerLimits returns why a subscription, which may be nil as yet, takes no further consumer. s.mu is held.
func (s *Subscriptions) checkConsumerLimits(sub *Subscription, o SubscribeOptions) error {
	r := s.rules.Load()
	var err error
	if sub != nil && rules.LimitReached(sub.Consumers(), r.MaxConsumersPerSubscription) {
		err = errcode.Busy.Errorf("subscription %q of %s has reached its max consumers limit of %d (policy maxConsumersPerSubscription)",
			o.Subscription, s.name, r.MaxConsumersPerSubscription)
	} else if r.MaxConsumers > 0 && s.consumers() >= r.MaxConsumers {
		err = errcode.Busy.Errorf("topic %s has reached its max consumers limit of %d (policy maxConsumersPerTopic)", s.name, r.MaxConsumers)
	}
	if err == nil || sub == nil {
		return err
	}
	for _, c := range sub.Members() {
		if c.Name == o.Name {
			return c.Conflict(err)
		}
	}
	return err
}

// maxTrackedSubscribers bounds the consumers whose attempts a topic counts in one period. Further ones are let in.
const maxTrackedSubscribers = 1000

// subscribeAttempts counts how often each consumer has tried to attach in the current period.
type subscribeAttempts struct {
	mu     sync.Mutex
	began  time.Time
	counts map[subscriberKey]int32
}

// subscriberKey identifies a consumer. It has no port, since a client that comes back has another.
type subscriberKey struct{ host, subscription, name string }

// allow counts an attempt, unless it is one too many.
func (a *subscribeAttempts) allow(rate policy.SubscribeRate, who subscriberKey, now time.Time) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if now.Sub(a.began) >= time.Duration(rate.Seconds)*time.Second {
		a.began, a.counts = now, map[subscriberKey]int32{}
	}
	count := a.counts[who]
	if count >= rate.Times {
		return false
	}
	if count > 0 || len(a.counts) < maxTrackedSubscribers {
		a.counts[who]++
	}
	return true
}

// checkSubscribeRate refuses for the time being only. Pulsar's refusal ends a Go consumer that is reconnecting for good.
func (s *Subscriptions) checkSubscribeRate(o SubscribeOptions) error {
	rate := s.rules.Load().SubscribeRate
	if rate.Times <= 0 {
		return nil
	}
	host, _, _ := net.SplitHostPort(o.Client.Address) // with no address, the names alone tell consumers apart
	if s.attempts.allow(rate, subscriberKey{host, o.Subscription, o.Name}, time.Now()) {
		return nil
	}
	return errcode.Unavailable.Errorf("a consumer may attach to %s only %d times in %d s (policy subscribeRate)", s.name, rate.Times, rate.Seconds)
}

// positionsOf replaces the ids that a consumer names with positions, and leaves out those that have none.
func (c *Consumer) positionsOf(ids []wire.ID, cumulative bool) (positions []wire.ID, failure error) {
	positions = ids[:0]
	for _, id := range ids {
		p, held, err := c.IDs.ResolveAck(id, cumulative)
		if held {
			positions = append(positions, wire.ID{Ledger: p.Ledger, Entry: p.Entry, Remaining: id.Remaining})
		} else if err != nil && failure == nil {
			failure = fmt.Errorf("%w: %w", dispatch.ErrAckIgnored, err)
		}
	}
	return positions, failure
}

func (c *Consumer) Subscription() *Subscription { return c.sub }

// Ack acknowledges messages by the ids that clients see. It overwrites them.
func (c *Consumer) Ack(ids []wire.ID) error {
	positions, err := c.positionsOf(ids, false)
	return cmp.Or(c.Consumer.Ack(positions), err)
}

// AckThrough acknowledges everything up to an id that clients see.
func (c *Consumer) AckThrough(id wire.ID) error {
	positions, err := c.positionsOf([]wire.ID{id}, true)
	if len(positions) == 0 {
		return err
	}
	return c.Consumer.AckThrough(positions[0])
}

// Redeliver has messages sent again by the ids that clients see, or with none all that the consumer holds.
func (c *Consumer) Redeliver(ids []wire.ID, epoch uint64) {
	for i, id := range ids {
		// One that is left as it is names nothing that the consumer holds.
		if p, held := c.set.ids.PositionOf(storage.Position{Ledger: id.Ledger, Entry: id.Entry}); held {
			ids[i] = wire.ID{Ledger: p.Ledger, Entry: p.Entry}
		}
	}
	c.Consumer.Redeliver(ids, epoch)
}

// Progress is what a reader needs to tell whether more is to come, in the ids that it sees.
type Progress struct {
	Last         storage.Position // of the last message, or Earliest if there is none
	BatchIndex   int32            // of the last message, or -1 if it is in no batch
	AckedThrough storage.Position
}

func (c *Consumer) Progress(ctx context.Context) (Progress, error) {
	progress := Progress{Last: Earliest, BatchIndex: -1, AckedThrough: c.IDs.IDOf(c.reads.PositionOf(c.sub.cursor.Floor() - 1))}
	entry, err := c.set.messages.lastEntry(ctx, unseenLog{c.reads, c.set.log, c.IDs})
	if view, compacted := c.reads.(*compaction.View); compacted {
		for err == nil && entry != nil && (entry.Kind != storage.Message || c.IDs.SeenElsewhere(entry.Index)) {
			entry, err = view.LastEntry(ctx, entry.Index)
		}
	}
	if entry == nil {
		return progress, err
	}
	progress.Last = c.IDs.IDOfLast(entry.Position)
	switch metadata, err := wire.ScanMetadata(entry.Data); {
	case err != nil:
	case metadata.Chunks > 1 && c.Client.IsGo() && !c.sub.cursor.Durable():
		// Its id of a chunked message has the batch index -1, and it would take a -1 here for 0, which is later.
		progress.BatchIndex = -2
	case metadata.Batched:
		progress.BatchIndex = c.LastBatchIndex(entry)
	}
	return progress, nil
}

// unseenLog is a log whose last message is one that a consumer did not have in another region, if there is any such.
type unseenLog struct {
	readable
	log *storage.Log
	ids *messageid.View
}

func (u unseenLog) LastMessage() (index int64, ok bool) {
	index, ok = u.readable.LastMessage()
	for earlier, found := index, ok; found; earlier, found = u.log.NthMessage(earlier, -1) {
		if u.ids.SeenElsewhere(earlier) {
			continue
		}
		if kept, _ := u.IndexOf(u.PositionOf(earlier)); kept == earlier {
			return earlier, true
		}
	}
	return index, ok
}

// Unsubscribe removes the consumer's subscription, and so closes the consumer.
// Without force it must be the only one.
func (c *Consumer) Unsubscribe(ctx context.Context, force bool) error {
	return c.set.change(ctx, func() error { return c.set.remove(ctx, c.sub.cursor.Name(), c.Consumer, force) })
}

func (c *Consumer) Close() {
	c.Consumer.Close()
	c.set.dropIfUnused(c.sub)
}
