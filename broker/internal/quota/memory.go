package quota

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/names"
)

// What a loaded topic holds is charged to its tenant. Whatever is stored is loaded, or a takeover would
// strand it, so only growth is refused. What a region's own clients and admins ask for is refused
// first, which leaves room for what other regions have already taken.

// About what each takes in bytes, with its records and with ledgers open. A name is kept in several places.
const (
	topicCost        = 8 << 10
	subscriptionCost = 3 << 10
	replicatedCost   = 3 << 10
	nameCopies       = 8

	// logAllowance is what a log's state may take, however much its tenant holds.
	logAllowance = 8 << 10
	// firstClientAllowance is the same for a topic's first producer, and for a subscription's first consumer.
	firstClientAllowance = 4 << 10
)

// Footprint is the memory that one topic has charged to its tenant's accounts.
type Footprint struct {
	Acks, Tracking *memory.Account // the subscriptions charge these
	topic          *names.Topic

	mu       sync.Mutex
	closed   bool
	objects  memory.Charge // the topic, its subscriptions and its clients
	logState memory.Charge
	stopped  atomic.Pointer[error]
	// namesStopped says that deduplication is to remember no further producer.
	namesStopped atomic.Bool
}

// Open starts the accounts of a topic, whose name it keeps.
func (f *Footprint) Open(shares memory.Shares, name *names.Topic) {
	tenant := name.Namespace.Tenant
	f.topic = name
	f.Acks, f.Tracking = shares.Acks.Account(tenant), shares.Tracking.Account(tenant)
	f.objects.Account, f.logState.Account = shares.Topics.Account(tenant), shares.LogState.Account(tenant)
}

// Close releases the charges. The subscriptions must be closed first.
func (f *Footprint) Close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed = true
	f.objects.Set(0)
	f.logState.Set(0)
	for _, account := range []*memory.Account{f.Acks, f.Tracking, f.objects.Account, f.logState.Account} {
		account.Close()
	}
}

// add charges for what is being made, until the next measurement finds it.
func (f *Footprint) add(bytes int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.closed {
		f.objects.Set(f.objects.Bytes() + bytes)
	}
}

// Usage is a measurement of what a topic holds.
type Usage struct {
	Subscriptions, ReplicatedSubscriptions int
	// The rest are in bytes. Clients includes the subscriptions' properties.
	SubscriptionNames, Clients, LogState, ProducerNames int64
}

// Set replaces the charges, and decides what may grow.
func (f *Footprint) Set(u Usage) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed {
		return
	}
	subscriptions := costOfSubscription(*f.topic, "")*int64(u.Subscriptions) + nameCopies*u.SubscriptionNames/2
	f.objects.Set(costOfTopic(*f.topic) + subscriptions + replicatedCost*int64(u.ReplicatedSubscriptions) + u.Clients)
	f.logState.Set(u.LogState + u.ProducerNames)
	f.namesStopped.Store(u.ProducerNames > logAllowance && f.LogStateNearlyFull())
	if !f.logState.Account.BlocksHolder(u.LogState, logAllowance) {
		f.stopped.Store(nil)
		return
	}
	f.stopped.Store(new(fmt.Errorf("its ledgers and delayed messages take %d KiB of memory, and %w", u.LogState>>10, f.logState.Account.Refusal())))
}

// Bytes returns what is charged, apart from the subscriptions' acks and tracking.
func (f *Footprint) Bytes() int64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.objects.Bytes() + f.logState.Bytes()
}

// AdmitAcks returns why acks from another region may not take so many more bytes.
func (f *Footprint) AdmitAcks(bytes int64) error {
	if bytes > 0 && !f.Acks.Admits(bytes) {
		return fmt.Errorf("its acks would take %d KiB more, and %w", bytes>>10, f.Acks.Refusal())
	}
	return nil
}

// LogStateNearlyFull reports whether the tenant's logs should give up what they can.
func (f *Footprint) LogStateNearlyFull() bool { return f.logState.Account.NearlyFull() }

// GrowthBlocked returns why the log's state may not grow, or nil.
func (f *Footprint) GrowthBlocked() error {
	if err := f.stopped.Load(); err != nil {
		return *err
	}
	return nil
}

func costOfTopic(name names.Topic) int64 { return topicCost + nameCopies*int64(len(name.Local)) }

func costOfSubscription(topic names.Topic, name string) int64 {
	return subscriptionCost + nameCopies*int64(len(name)+len(topic.Local))/2
}

// CheckMessages returns why the topic takes no messages from producers, for lack of memory.
func (f *Footprint) CheckMessages() error {
	if err := f.GrowthBlocked(); err != nil {
		return errcode.QuotaHoldProducer.Errorf("topic %s takes no messages for now: %v", f.topic, err)
	}
	return nil
}

// CheckNewProducerName returns why deduplication cannot take up a producer that it does not know, for lack of memory.
func (f *Footprint) CheckNewProducerName() error {
	if f.namesStopped.Load() {
		return errcode.QuotaHoldProducer.Errorf("topic %s takes no producer that is new to deduplication for now: %v", f.topic, f.logState.Account.Refusal())
	}
	return nil
}

// ChargeSubscription makes room for a new subscription, or says why there is none.
func (f *Footprint) ChargeSubscription(name string, first, fromPeer bool) error {
	account := f.objects.Account
	if account.Full() || account.NearlyFull() && !fromPeer {
		return errcode.Exceeded.Errorf("subscription %q of %s cannot be made: %v", name, f.topic, account.Refusal())
	}
	// Each one adds to the state of a log with delayed entries. But a topic needs one to be drained.
	if err := f.GrowthBlocked(); err != nil && !fromPeer && !first {
		return errcode.Exceeded.Errorf("topic %s takes no further subscription for now: %v", f.topic, err)
	}
	f.add(costOfSubscription(*f.topic, name))
	return nil
}

// ChargeReader is ChargeSubscription for one that is not durable. That is made anew whenever its client reconnects, so
// it is let in as long as a client is, and refused in a way that the client tries again.
func (f *Footprint) ChargeReader(name string, first bool) error {
	if err := f.GrowthBlocked(); err != nil && !first {
		return errcode.Unavailable.Errorf("topic %s takes no further reader for now: %v", f.topic, err)
	}
	return f.ChargeClient(costOfSubscription(*f.topic, name), false)
}

// ChargeClient makes room for a producer or a consumer, or says why there is none. The first is let in, so
// that a node which has taken over more than its share still serves every topic and subscription.
func (f *Footprint) ChargeClient(cost int64, first bool) error {
	if account := f.objects.Account; account.Full() && (!first || cost > firstClientAllowance) {
		return errcode.Unavailable.Errorf("topic %s takes no further client for now: %v", f.topic, account.Refusal())
	}
	f.add(cost)
	return nil
}

// CheckRoomForTopic returns why a client or an admin may not make a topic on this node.
func CheckRoomForTopic(share *memory.Share, name names.Topic) error {
	account := share.Account(name.Namespace.Tenant)
	defer account.Close()
	if account.NearlyFull() && !events.IsTopic(name) {
		return errNoRoomForTopic(name, account)
	}
	return nil
}

// ReserveTopic charges for a topic while it is being made, with the subscriptions that it inherits, whoever asks, or
// says why there is no room. The brokers' own topic is always made: a tenant needs its policies to get back within its
// bounds.
func ReserveTopic(share *memory.Share, name names.Topic, inherited []string) (release func(), err error) {
	account, cost := share.Account(name.Namespace.Tenant), costOfTopic(name)
	for _, subscription := range inherited {
		cost += costOfSubscription(name, subscription)
	}
	account.Add(cost)
	if account.Full() && !events.IsTopic(name) {
		err = errNoRoomForTopic(name, account)
	}
	return func() {
		account.Add(-cost)
		account.Close()
	}, err
}

func errNoRoomForTopic(name names.Topic, account *memory.Account) error {
	return errcode.Exceeded.Errorf("topic %s does not exist, and cannot be made: %v", name, account.Refusal())
}

// MetadataSpaceError makes a refusal of what cluster.Store.CheckRoom returned, unless that is nil.
func MetadataSpaceError(what string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, cluster.ErrFull):
		return errcode.Exceeded.Errorf("%s cannot be created: %v", what, err)
	}
	return errcode.Unavailable.Errorf("%s cannot be created yet: %v", what, err)
}
