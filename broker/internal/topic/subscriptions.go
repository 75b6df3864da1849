package topic

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/broker/internal/throttle"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/words"
	"github.com/geminga-mq/geminga/storage"
)

// Subscriptions are the subscriptions of one topic, each on a cursor of its log. Only one is made, joined, moved or
// deleted at a time.
type Subscriptions struct {
	*resources
	messages Messages
	// writing reports whether a producer's message may yet be stored.
	writing  func() bool
	out      dispatch.Meter
	rate     throttle.Throttle
	attempts subscribeAttempts // of consumers to attach
	// changeLock is held for a whole change, which can take I/O.
	changeLock *semaphore.Weighted

	// mu is held to replace all, or to add a consumer.
	mu sync.Mutex
	// all is sorted by name. It is never changed in place, so appends can walk it without a lock.
	all atomic.Pointer[[]*Subscription]
}

// Subscription delivers a topic's entries to its consumers, and keeps their acks in a cursor.
type Subscription struct {
	*dispatch.Subscription
	cursor *storage.Cursor
	ids    *messageid.Subscription // guarded by Subscriptions.changeLock
	// readsOnlyLog says that the last consumer since the topic was loaded did not read compacted.
	readsOnlyLog atomic.Bool
	// soughtAt is set while a non-durable subscription waits for the consumer that a seek has closed.
	soughtAt atomic.Pointer[time.Time]
}

func (s *Subscription) Cursor() *storage.Cursor { return s.cursor }

// expired reports whether a durable subscription has had no consumer for longer than the policy allows.
// A replicated one never has: its consumers may be in another region.
func (s *Subscription) expired(r *rules.Rules, now time.Time) bool {
	if r.SubscriptionExpiry <= 0 || !s.cursor.Durable() || s.cursor.IsReplicated() {
		return false
	}
	since, idle := s.IdleSince()
	return idle && now.Sub(since) > r.SubscriptionExpiry
}

// viewFor returns the view of a consumer that joins. If the subscription may have delivered
// a key's value before, that has the tombstones which compaction has dropped since.
func (s *Subscription) viewFor(view storage.CompactedView, fresh bool) storage.CompactedView {
	if fresh || s.cursor.Floor() == 0 && s.cursor.Holes() == 0 && s.cursor.Remaining(0) == nil && s.Stats(time.Now()).Out.Messages == 0 {
		return view
	}
	return view.Resumed(s.cursor)
}

// open serves the cursors that the log has.
func (s *Subscriptions) open(r *resources, writing func() bool) {
	s.resources, s.messages, s.writing = r, Messages{r}, writing
	s.changeLock = semaphore.NewWeighted(1)
	var all []*Subscription
	for _, cursor := range s.log.Cursors() {
		all = append(all, s.newSubscription(cursor))
	}
	slices.SortFunc(all, func(a, b *Subscription) int { return strings.Compare(a.cursor.Name(), b.cursor.Name()) })
	s.replaceAll(all)
}

func (s *Subscriptions) newSubscription(cursor *storage.Cursor) *Subscription {
	_, partition := s.name.Partition()
	sub := &Subscription{cursor: cursor, ids: s.ids.Subscription(cursor), Subscription: dispatch.New(dispatch.Options{
		Log: s.log, Cursor: cursor, Schedule: cursor, Partition: partition, Out: &s.out,
		Throttles: throttle.Chain{&s.rate},
		Logger:    s.logger.With("subscription", cursor.Name()), NonPersistent: !s.name.Persistent,
		Acks: s.footprint.Acks, Tracking: s.footprint.Tracking,
	})}
	sub.SetLimits(s.rules.Load().LimitsOf(cursor.Name(), rules.InboundRate{}))
	sub.SetLease(s.rules.Load().Failover.Lease)
	return sub
}

// All returns the subscriptions, sorted by name and not to be changed. It takes no lock.
func (s *Subscriptions) All() []*Subscription { return *s.all.Load() }

// Names returns the names of the subscriptions, sorted.
func (s *Subscriptions) Names() (all []string) {
	for _, sub := range s.All() {
		all = append(all, sub.cursor.Name())
	}
	return all
}

func search(all []*Subscription, name string) (index int, found bool) {
	return slices.BinarySearchFunc(all, name, func(sub *Subscription, name string) int { return strings.Compare(sub.cursor.Name(), name) })
}

// find returns nil if there is no such subscription.
func (s *Subscriptions) find(name string) *Subscription {
	all := s.All()
	if i, found := search(all, name); found {
		return all[i]
	}
	return nil
}

// named is find with a refusal in place of nil.
func (s *Subscriptions) named(name string) (*Subscription, error) {
	switch sub := s.find(name); {
	case s.closed.Load():
		return nil, ErrUnloading(s.name)
	case sub != nil:
		return sub, nil
	}
	return nil, errcode.NotFound.Errorf("topic %s has no subscription %q", s.name, name)
}

// put adds or replaces the subscription of a name, or with none removes it. s.mu is held.
func (s *Subscriptions) put(name string, sub ...*Subscription) {
	all := s.All()
	i, found := search(all, name)
	after := all[i:]
	if found {
		after = after[1:]
	}
	s.replaceAll(slices.Concat(all[:i], sub, after))
}

func (s *Subscriptions) replaceAll(all []*Subscription) {
	s.all.Store(&all)
	s.touch()
	s.scanHandle.MarkActive()
}

func (s *Subscriptions) add(cursor *storage.Cursor) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed.Load() {
		return ErrUnloading(s.name)
	}
	s.put(cursor.Name(), s.newSubscription(cursor))
	return nil
}

func (s *Subscriptions) lockChanges(ctx context.Context) error {
	if err := s.changeLock.Acquire(ctx, 1); err != nil {
		return errcode.Unavailable.Errorf("waiting for another change to the subscriptions of %s: %v", s.name, err)
	}
	return nil
}

func (s *Subscriptions) unlockChanges() { s.changeLock.Release(1) }

// change runs work while nothing else makes, joins, moves or deletes a subscription.
func (s *Subscriptions) change(ctx context.Context, work func() error) error {
	if err := s.lockChanges(ctx); err != nil {
		return err
	}
	defer s.unlockChanges()
	return work()
}

// Create makes a durable subscription whose first message is the one at start.
func (s *Subscriptions) Create(ctx context.Context, name string, start storage.Position, properties map[string]string) error {
	return s.change(ctx, func() error {
		if s.find(name) != nil {
			return errcode.Exists.Errorf("topic %s already has a subscription %q", s.name, name)
		}
		return s.create(ctx, s.log.WithTrimmedSurvivors(), name, StartPosition{Position: start}, true, s.firstAttributes(properties))
	})
}

// Ensure makes a durable subscription at the earliest message for a producer that asks for one, unless it exists.
func (s *Subscriptions) Ensure(ctx context.Context, name string) error {
	if s.rules.Load().NoAutoSubscriptions && s.find(name) == nil {
		return s.errNoAutoSubscription(errcode.NotAllowed, name)
	}
	return errcode.Ignore(errcode.Exists, s.Create(ctx, name, Earliest, nil))
}

func (s *Subscriptions) errNoAutoSubscription(code errcode.Code, name string) error {
	return code.Errorf("topic %s has no subscription %q, and policy autoSubscriptionCreation is off: create it through the admin API", s.name, name)
}

// create makes a subscription. changeLock is held.
func (s *Subscriptions) create(ctx context.Context, log readable, name string, start StartPosition, durable bool, attributes *storage.Attributes) error {
	if err := names.CheckSubscription(name); err != nil {
		return errcode.Invalid.Errorf("%v", err)
	}
	if durable && !s.name.Persistent {
		return errcode.Malformed.Wrap(s.requirePersistent("given a subscription that has no consumer"))
	}
	if limit := s.rules.Load().MaxSubscriptions; rules.LimitReached(len(s.All()), limit) {
		return errcode.Exceeded.Errorf("topic %s has reached its limit of %s (policy maxSubscriptionsPerTopic)", s.name, words.Plural(limit, "subscription", "subscriptions"))
	}
	if limit := s.env.MaxSubscriptions; rules.LimitReached(len(s.All()), limit) {
		return errcode.Exceeded.Errorf("topic %s has reached its limit of %s (broker.maxSubscriptionsPerTopic)", s.name, words.Plural(limit, "subscription", "subscriptions"))
	}
	if err := s.charge(name, durable, false); err != nil {
		return err
	}
	at, err := s.messages.startIn(ctx, log, start)
	if err != nil {
		return err
	}
	cursor, err := log.NewCursor(ctx, name, at.Index, durable, attributes)
	if err != nil {
		return errcode.Unavailable.Errorf("creating subscription %q of %s: %v", name, s.name, err)
	}
	if err := s.add(cursor); err != nil {
		return err
	}
	sub, err := s.named(name)
	if err != nil {
		return err
	}
	sub.ids.OnCursorMoved(at)
	switch {
	case !durable:
		return sub.ids.OnStarted(ctx, at, "")
	case s.rules.Load().Failover.Automatic:
		return s.replicate(ctx, sub)
	}
	return nil
}

// charge makes room in memory for a new subscription, or says why there is none.
func (s *Subscriptions) charge(name string, durable, fromPeer bool) error {
	s.scanHandle.MarkActive()
	first := len(s.All()) == 0
	if durable {
		return s.footprint.ChargeSubscription(name, first, fromPeer)
	}
	return s.footprint.ChargeReader(name, first)
}

// Delete removes a subscription. Without force it must have no consumers.
func (s *Subscriptions) Delete(ctx context.Context, name string, force bool) error {
	return s.change(ctx, func() error { return s.remove(ctx, name, nil, force) })
}

// remove deletes a subscription. changeLock is held.
func (s *Subscriptions) remove(ctx context.Context, name string, by *dispatch.Consumer, force bool) error {
	sub, err := s.detach(name, by, force)
	if err != nil {
		return err
	}
	sub.Close(by)
	ctx = context.WithoutCancel(ctx) // other regions are about to be told, so there is no way back
	err = s.replica.Subscriptions().Unsubscribe(ctx, name)
	if err == nil {
		err = sub.cursor.Delete(ctx)
	}
	if err != nil {
		// A cursor that is still there holds messages back, so it must stay in sight.
		if slices.Contains(s.log.Cursors(), sub.cursor) {
			err = errors.Join(err, s.add(sub.cursor))
		}
		return errcode.Unavailable.Errorf("deleting subscription %q of %s: %v", name, s.name, err)
	}
	return nil
}

// detach takes a subscription off the topic, if its consumers allow.
func (s *Subscriptions) detach(name string, by *dispatch.Consumer, force bool) (*Subscription, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if by != nil && by.Closed() && !s.closed.Load() {
		return nil, errcode.Unavailable.Errorf("%v", dispatch.ErrClosed)
	}
	sub, err := s.named(name)
	if err != nil {
		return nil, err
	}
	if n := sub.Consumers(); !force && (n > 1 || n == 1 && by == nil) {
		return nil, errcode.Busy.Errorf("subscription %q of %s has %s", name, s.name, words.Plural(n, "consumer", "consumers"))
	}
	s.put(name)
	return sub, nil
}

// dropIfUnused removes a non-durable subscription that has no consumer and expects none.
func (s *Subscriptions) dropIfUnused(sub *Subscription) {
	if sub.cursor.Durable() {
		return
	}
	name := sub.cursor.Name()
	s.mu.Lock()
	sought := sub.soughtAt.Load()
	unused := !s.closed.Load() && s.find(name) == sub && (sought == nil || time.Since(*sought) >= seekGracePeriod) && sub.Consumers() == 0
	if unused {
		// This takes no I/O. It comes first, so that whoever finds the name free can make a cursor under it.
		if err := sub.cursor.Delete(context.Background()); err != nil {
			s.logger.Warn("letting go of a non-durable subscription", "subscription", name, "error", err)
		}
		s.put(name)
	}
	s.mu.Unlock()
	if unused {
		sub.Close(nil)
	}
}

func (s *Subscriptions) deleteIfExpired(ctx context.Context, sub *Subscription, now time.Time) error {
	return s.change(ctx, func() error {
		// Under the lock, no consumer can join between this check and the deletion.
		name, backlog := sub.cursor.Name(), sub.cursor.Backlog()
		if s.find(name) != sub || !sub.expired(s.rules.Load(), now) {
			return nil
		}
		if err := s.remove(ctx, name, nil, false); err != nil {
			return err
		}
		s.logger.Info("deleted a subscription under policy subscriptionExpirationTime", "subscription", name, "backlog", backlog)
		return nil
	})
}

// consumers counts those of all subscriptions. s.mu is held.
func (s *Subscriptions) consumers() (count int) {
	for _, sub := range s.All() {
		count += sub.Consumers()
	}
	return count
}

func (s *Subscriptions) evictAll() {
	for _, sub := range s.All() {
		sub.Reset()
		s.dropIfUnused(sub)
	}
}

// evictOverLimit closes the consumers that came last, as far as there are more than the limits allow.
func (s *Subscriptions) evictOverLimit(r *rules.Rules) {
	since := func(c *dispatch.Consumer) time.Time { return c.Client.Since }
	var staying, leaving []*dispatch.Consumer
	for _, sub := range s.All() {
		within, beyond := splitAtLimit(sub.Members(), r.MaxConsumersPerSubscription, since)
		staying, leaving = append(staying, within...), append(leaving, beyond...)
	}
	_, beyond := splitAtLimit(staying, r.MaxConsumers, since)
	leaving = append(leaving, beyond...)
	for _, c := range leaving {
		c.Evict()
	}
	for _, sub := range s.All() {
		if slices.ContainsFunc(leaving, sub.Owns) {
			s.dropIfUnused(sub)
		}
	}
}
