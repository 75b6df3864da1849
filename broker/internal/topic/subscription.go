package topic

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/compaction"
	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/broker/internal/throttle"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/storage"
)

type subscription struct {
	*dispatch.Subscription
	cursor *storage.Cursor
	ids    *messageid.Subscription // guarded by Topic.subscriptionLock
	// properties are those of the first consumer that brought any since the topic was loaded.
	properties atomic.Pointer[map[string]string]
	// readsOnlyLog says that the last consumer since then did not read compacted.
	readsOnlyLog atomic.Bool
	// seekGraceTimer runs while a non-durable subscription waits for the consumer
	// that a seek has closed. Guarded by Topic.mu.
	seekGraceTimer *time.Timer
}

func (t *Topic) newSubscription(cursor *storage.Cursor) *subscription {
	_, partition := t.name.Partition()
	sub := &subscription{cursor: cursor, ids: t.ids.Subscription(cursor), Subscription: dispatch.New(dispatch.Options{
		Log: t.log, Cursor: cursor, Schedule: cursor, Partition: partition, Out: &t.out,
		Throttles: throttle.Chain{&t.dispatchRate},
		Logger:    t.logger.With("subscription", cursor.Name()), NonPersistent: !t.name.Persistent,
		Acks: t.footprint.acks, Tracking: t.footprint.tracking,
	})}
	sub.SetLimits(t.rules.Load().subscription)
	sub.SetLease(t.rules.Load().failover.lease)
	return sub
}

func (s *subscription) stopSeekGrace() {
	if s.seekGraceTimer != nil {
		s.seekGraceTimer.Stop()
		s.seekGraceTimer = nil
	}
}

// SubscribeOptions describe a consumer and the subscription that it wants.
type SubscribeOptions struct {
	dispatch.ConsumerOptions
	Replicated   bool // true turns replication on, and false leaves it as it is
	Subscription string
	Durable      bool              // otherwise the subscription goes with its last consumer
	Start        StartPosition     // of a subscription that does not exist yet
	Compacted    bool              // read the compacted ledger as far as it goes
	Properties   map[string]string // of the subscription

	IDs     messageid.Consumer // but for Epoch and Compacted
	History AttachHistory
	// NamesStart says that the client names its place again whenever it reconnects, as a reader does.
	NamesStart bool
}

// Consumer is a consumer of one of a topic's subscriptions.
type Consumer struct {
	*dispatch.Consumer
	IDs   *messageid.View
	key   string // see messageid.Consumer
	topic *Topic
	sub   *subscription
	reads readable
}

// Subscribe attaches a consumer, making its subscription if need be.
func (t *Topic) Subscribe(ctx context.Context, o SubscribeOptions) (*Consumer, error) {
	if err := t.checkSubscribeRate(o); err != nil {
		return nil, err
	}
	if !t.name.Persistent {
		o.Durable, o.Replicated, o.Start = false, false, StartPosition{Position: Latest}
	}
	o.IDs.Epoch = t.epochFor(ctx, &o)
	for {
		consumer, err := t.subscribe(ctx, o)
		if busy, ok := errors.AsType[*dispatch.BusyError](err); ok {
			err = &consumerConflict{holder: busy.Holder, error: refuse(Busy,
				"subscription %q of %s takes no further %v consumer: %v", o.Subscription, t.name, o.Mode, busy)}
		}
		if taken, ok := errors.AsType[*dispatch.RangeError](err); ok {
			err = refuse(KeysTaken, "subscription %q of %s: %v", o.Subscription, t.name, taken)
			if taken.Holder != nil {
				err = &consumerConflict{holder: taken.Holder, error: err}
			}
		}
		busy, ok := errors.AsType[*consumerConflict](err)
		if !ok {
			return consumer, err
		}
		// A client that lost its connection may be back before we noticed,
		// and some never try again once told that the subscription is busy.
		alive := busy.holder.Alive(ctx)
		if ctx.Err() != nil {
			return nil, refuse(Unavailable, "subscription %q of %s still has a consumer", o.Subscription, t.name)
		}
		if alive && !busy.holder.Closed() {
			return nil, busy.error
		}
	}
}

func (t *Topic) subscribe(ctx context.Context, o SubscribeOptions) (*Consumer, error) {
	if err := t.lockSubscriptions(ctx); err != nil {
		return nil, err
	}
	defer t.unlockSubscriptions()
	if o.Compacted {
		// A reader has no backlog to be stuck with, so it keeps the ids that the producer was given.
		o.View, o.Renumber = compaction.NewView(t.log, t.log.Compacted()), o.Durable && o.Client.IsGo()
	}
	for fresh := false; ; fresh = o.Start.isFresh() {
		consumer, err := t.join(o, fresh)
		if consumer != nil && o.Replicated {
			if err := t.replicate(ctx, consumer.sub); err != nil {
				consumer.Close()
				return nil, err
			}
		}
		if consumer != nil {
			if err := consumer.attachIDs(ctx, &o); err != nil {
				consumer.Close()
				return nil, err
			}
		}
		if consumer != nil || err != nil {
			return consumer, err
		}
		if o.Durable && t.rules.Load().noAutoSubscriptions {
			return nil, t.errNoAutoSubscription(NoSubscription, o.Subscription)
		}
		if o.Durable {
			if err := metadataSpaceError("a subscription of "+t.name.String(), t.log.CheckMetadataRoom(ctx)); err != nil {
				return nil, err
			}
		}
		if err := t.create(ctx, t.readable(o.View), o.Subscription, o.Start, o.Durable); err != nil {
			return nil, err
		}
	}
}

// join returns nothing if the subscription does not exist. fresh says that it has just been made, and follows on from nothing.
func (t *Topic) join(o SubscribeOptions, fresh bool) (*Consumer, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	sub := t.subs[o.Subscription]
	if err := t.checkAdmitting(); err != nil {
		return nil, err
	}
	if err := t.checkConsumerLimits(sub, o); err != nil || sub == nil {
		return nil, err
	}
	if sub.cursor.Durable() != o.Durable {
		return nil, refuse(NotAllowed, "subscription %q of %s cannot be both durable and non-durable", o.Subscription, t.name)
	}
	if err := t.chargeClient(o.Footprint()+dispatch.PropertiesFootprint(o.Properties), sub.Consumers() == 0); err != nil {
		return nil, err
	}
	if compacted, ok := o.View.(*compaction.View); ok {
		o.View = compaction.NewView(t.log, sub.viewFor(compacted.CompactedView, fresh)).For(sub.cursor)
	}
	consumer, err := sub.Join(o.ConsumerOptions)
	if err != nil {
		return nil, err
	}
	sub.stopSeekGrace()
	sub.readsOnlyLog.Store(!o.Compacted)
	if len(o.Properties) > 0 {
		sub.properties.CompareAndSwap(nil, new(o.Properties))
	}
	return &Consumer{Consumer: consumer, topic: t, sub: sub, reads: t.readable(o.View)}, nil
}

// create makes a subscription. subscriptionLock is held.
func (t *Topic) create(ctx context.Context, log readable, name string, start StartPosition, durable bool) error {
	if err := names.CheckSubscription(name); err != nil {
		return refuse(Invalid, "%v", err)
	}
	if durable && !t.name.Persistent {
		return t.requirePersistent("given a subscription that has no consumer")
	}
	if err := t.checkSubscriptionLimits(); err != nil {
		return err
	}
	if durable {
		if err := t.chargeSubscription(name, false); err != nil {
			return err
		}
	} else if err := t.chargeReader(name); err != nil {
		return err
	}
	at, err := t.startIn(ctx, log, start)
	if err != nil {
		return err
	}
	cursor, err := log.NewCursor(ctx, name, at.Index, durable)
	if err != nil {
		return refuse(Unavailable, "creating subscription %q of %s: %v", name, t.name, err)
	}
	if err := t.addSubscription(cursor); err != nil {
		return err
	}
	sub, err := t.subscriptionNamed(name)
	if err != nil {
		return err
	}
	sub.ids.OnCursorMoved(at)
	switch {
	case !durable:
		return sub.ids.OnStarted(ctx, at, "")
	case t.rules.Load().failover.automatic:
		return t.replicate(ctx, sub)
	}
	return nil
}

func (t *Topic) addSubscription(cursor *storage.Cursor) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed {
		return errUnloading(t.name)
	}
	t.subs[cursor.Name()] = t.newSubscription(cursor)
	t.subsChanged()
	return nil
}

func (t *Topic) lockSubscriptions(ctx context.Context) error {
	select {
	case t.subscriptionLock <- struct{}{}:
		return nil
	case <-ctx.Done():
		return refuse(Unavailable, "waiting for another change to the subscriptions of %s: %v", t.name, ctx.Err())
	}
}

func (t *Topic) unlockSubscriptions() { <-t.subscriptionLock }

// Subscriptions returns the names of the subscriptions, sorted.
func (t *Topic) Subscriptions() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Sorted(maps.Keys(t.subs))
}

// CreateSubscription makes a durable subscription whose first message is the one at start.
func (t *Topic) CreateSubscription(ctx context.Context, name string, start storage.Position) error {
	if err := t.lockSubscriptions(ctx); err != nil {
		return err
	}
	defer t.unlockSubscriptions()
	t.mu.Lock()
	_, exists := t.subs[name]
	t.mu.Unlock()
	if exists {
		return refuse(Exists, "topic %s already has a subscription %q", t.name, name)
	}
	return t.create(ctx, t.log.WithTrimmedSurvivors(), name, StartPosition{Position: start}, true)
}

// EnsureSubscription makes a durable subscription at the earliest message for a producer that asks for one, unless it exists.
func (t *Topic) EnsureSubscription(ctx context.Context, name string) error {
	if t.rules.Load().noAutoSubscriptions && !slices.Contains(t.Subscriptions(), name) {
		return t.errNoAutoSubscription(NotAllowed, name)
	}
	if err := t.CreateSubscription(ctx, name, Earliest); CodeOf(err) != Exists {
		return err
	}
	return nil
}

// DeleteSubscription removes a subscription. Without force it must have no consumers.
func (t *Topic) DeleteSubscription(ctx context.Context, name string, force bool) error {
	return t.deleteSubscription(ctx, name, nil, force)
}

// Unsubscribe removes the consumer's subscription, and so closes the consumer.
// Without force it must be the only one.
func (c *Consumer) Unsubscribe(ctx context.Context, force bool) error {
	return c.topic.deleteSubscription(ctx, c.sub.cursor.Name(), c.Consumer, force)
}

func (t *Topic) deleteSubscription(ctx context.Context, name string, by *dispatch.Consumer, force bool) error {
	if err := t.lockSubscriptions(ctx); err != nil {
		return err
	}
	defer t.unlockSubscriptions()
	return t.remove(ctx, name, by, force)
}

// remove deletes a subscription. subscriptionLock is held.
func (t *Topic) remove(ctx context.Context, name string, by *dispatch.Consumer, force bool) error {
	sub, err := t.detach(name, by, force)
	if err != nil {
		return err
	}
	sub.Close(by)
	ctx = context.WithoutCancel(ctx) // other regions are about to be told, so there is no way back
	if err = t.replica.Subscriptions().Unsubscribe(ctx, name); err == nil {
		err = sub.cursor.Delete(ctx)
	}
	if err != nil {
		// A cursor that is still there holds messages back, so it must stay in sight.
		if slices.Contains(t.log.Cursors(), sub.cursor) {
			err = errors.Join(err, t.addSubscription(sub.cursor))
		}
		return refuse(Unavailable, "deleting subscription %q of %s: %v", name, t.name, err)
	}
	return nil
}

// detach takes a subscription off the topic, if its consumers allow.
func (t *Topic) detach(name string, by *dispatch.Consumer, force bool) (*subscription, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	sub := t.subs[name]
	switch {
	case t.closed:
		return nil, errUnloading(t.name)
	case by != nil && by.Closed():
		return nil, refuse(Unavailable, "%v", dispatch.ErrClosed)
	case sub == nil:
		return nil, refuse(NotFound, "topic %s has no subscription %q", t.name, name)
	}
	if n := sub.Consumers(); !force && (n > 1 || n == 1 && by == nil) {
		return nil, refuse(Busy, "subscription %q of %s has %d consumers", name, t.name, n)
	}
	sub.stopSeekGrace()
	delete(t.subs, name)
	t.subsChanged()
	return sub, nil
}

// Close detaches the consumer.
func (c *Consumer) Close() {
	c.Consumer.Close()
	c.topic.dropIfUnused(c.sub)
}

// dropIfUnused removes a non-durable subscription that has no consumer and expects none.
func (t *Topic) dropIfUnused(sub *subscription) {
	if sub.cursor.Durable() {
		return
	}
	name := sub.cursor.Name()
	t.mu.Lock()
	unused := !t.closed && t.subs[name] == sub && sub.seekGraceTimer == nil && sub.Consumers() == 0
	if unused {
		delete(t.subs, name)
		t.subsChanged()
		// This takes no I/O, and under the lock it frees the name in the same step.
		if err := sub.cursor.Delete(context.Background()); err != nil {
			t.logger.Warn("letting go of a non-durable subscription", "subscription", name, "error", err)
		}
	}
	t.mu.Unlock()
	if unused {
		sub.Close(nil)
	}
}
