package topic

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/events"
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

// footprint is the memory that one topic has charged to its tenant's accounts.
type footprint struct {
	acks, tracking *memory.Account // the subscriptions charge these

	mu       sync.Mutex
	closed   bool
	objects  memory.Charge // the topic, its subscriptions and its clients
	logState memory.Charge
	// stopped is why the log's state may not grow, or nil.
	stopped atomic.Pointer[error]
	// namesStopped says that deduplication is to remember no further producer.
	namesStopped atomic.Bool
}

func (f *footprint) open(shares memory.Shares, name names.Topic) {
	tenant := name.Namespace.Tenant
	f.acks, f.tracking = shares.Acks.Account(tenant), shares.Tracking.Account(tenant)
	f.objects.Account, f.logState.Account = shares.Topics.Account(tenant), shares.LogState.Account(tenant)
}

// close releases the charges. The subscriptions must be closed first.
func (f *footprint) close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed = true
	f.objects.Set(0)
	f.logState.Set(0)
	for _, account := range []*memory.Account{f.acks, f.tracking, f.objects.Account, f.logState.Account} {
		account.Close()
	}
}

// add charges for what is being made, until the next measurement finds it.
func (f *footprint) add(bytes int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.closed {
		f.objects.Set(f.objects.Bytes() + bytes)
	}
}

func (f *footprint) set(objects, logState, producerNames int64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed {
		return
	}
	f.objects.Set(objects)
	f.logState.Set(logState + producerNames)
	f.namesStopped.Store(producerNames > logAllowance && f.logState.Account.NearlyFull())
	if !f.logState.Account.BlocksHolder(logState, logAllowance) {
		f.stopped.Store(nil)
		return
	}
	f.stopped.Store(new(fmt.Errorf("its ledgers and delayed messages take %d KiB of memory, and %w", logState>>10, f.logState.Account.Refusal())))
}

func (f *footprint) bytes() int64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.objects.Bytes() + f.logState.Bytes()
}

// admitAcks returns why acks from another region may not take so many more bytes.
func (f *footprint) admitAcks(bytes int64) error {
	if bytes > 0 && !f.acks.Admits(bytes) {
		return fmt.Errorf("its acks would take %d KiB more, and %w", bytes>>10, f.acks.Refusal())
	}
	return nil
}

// growthBlocked returns why the log's state may not grow, or nil.
func (f *footprint) growthBlocked() error { return valueOf(f.stopped.Load()) }

func costOfTopic(name names.Topic) int64 { return topicCost + nameCopies*int64(len(name.Local)) }

func costOfSubscription(topic names.Topic, name string) int64 {
	return subscriptionCost + nameCopies*int64(len(name)+len(topic.Local))/2
}

// measure brings the topic's charges up to date. It takes t.mu.
func (t *Topic) measure(now time.Time) {
	objects, waiting := costOfTopic(t.name)+replicatedCost*int64(t.replica.Subscriptions().Count()), false
	for _, sub := range *t.subsSnapshot.Load() {
		waiting = sub.CheckAckState(now) || waiting
		objects += costOfSubscription(t.name, sub.cursor.Name()) + sub.ConsumersFootprint()
		objects += dispatch.PropertiesFootprint(valueOf(sub.properties.Load()))
		// A reader whose acks were refused has just been closed. One that is being made has refused none.
		if !sub.cursor.Durable() && sub.AckState().Refused > 0 {
			t.dropIfUnused(sub)
		}
	}
	t.mu.Lock()
	for _, p := range t.producers {
		objects += p.Client.Footprint(p.Name)
	}
	t.mu.Unlock()
	if t.footprint.logState.Account.NearlyFull() {
		t.log.Shrink(now)
	}
	logState, producerNames := t.log.Footprint()
	t.footprint.set(objects, logState, producerNames)
	// Memory may be freed by another topic, which does not notify this one, so it stays in the periodic checks.
	if waiting || t.footprint.growthBlocked() != nil || t.footprint.namesStopped.Load() {
		t.scanHandle.MarkActive()
	}
}

// checkLogMemory returns why the topic takes no messages from producers, for lack of memory.
func (t *Topic) checkLogMemory() error {
	if err := t.footprint.growthBlocked(); err != nil {
		return refuse(QuotaHoldProducer, "topic %s takes no messages for now: %v", t.name, err)
	}
	return nil
}

// checkProducerNameMemory returns why deduplication cannot take up a producer, for lack of memory. One that it knows costs nothing more.
func (t *Topic) checkProducerNameMemory(name string) error {
	if t.refusesNewNames() && !t.log.KnowsProducer(name) {
		return refuse(QuotaHoldProducer, "topic %s takes no producer that is new to deduplication for now: %v", t.name, t.footprint.logState.Account.Refusal())
	}
	return nil
}

func (t *Topic) refusesNewNames() bool {
	return t.footprint.namesStopped.Load() && t.rules.Load().deduplicate
}

// checkLogMemoryForCopies spares a topic that a peer is behind on: its state may be kept only for that
// peer, which may in turn be waiting for this region.
func (t *Topic) checkLogMemoryForCopies() error {
	if err := t.checkLogMemory(); err != nil && !t.hasReplicationBacklog() {
		return err
	}
	return nil
}

// chargeSubscription makes room for a new subscription, or says why there is none.
func (t *Topic) chargeSubscription(name string, fromPeer bool) error {
	account := t.footprint.objects.Account
	if account.Full() || account.NearlyFull() && !fromPeer {
		return refuse(Exceeded, "subscription %q of %s cannot be made: %v", name, t.name, account.Refusal())
	}
	// Each one adds to the state of a log with delayed entries. But a topic needs one to be drained.
	if err := t.footprint.growthBlocked(); err != nil && !fromPeer && len(*t.subsSnapshot.Load()) > 0 {
		return refuse(Exceeded, "topic %s takes no further subscription for now: %v", t.name, err)
	}
	t.footprint.add(costOfSubscription(t.name, name))
	t.scanHandle.MarkActive()
	return nil
}

// chargeReader is chargeSubscription for one that is not durable. That is made anew whenever its client reconnects, so
// it is let in as long as a client is, and refused in a way that the client tries again.
func (t *Topic) chargeReader(name string) error {
	if err := t.footprint.growthBlocked(); err != nil && len(*t.subsSnapshot.Load()) > 0 {
		return refuse(Unavailable, "topic %s takes no further reader for now: %v", t.name, err)
	}
	return t.chargeClient(costOfSubscription(t.name, name), false)
}

// chargeClient makes room for a producer or a consumer, or says why there is none. The first is let in, so
// that a node which has taken over more than its share still serves every topic and subscription.
func (t *Topic) chargeClient(cost int64, first bool) error {
	t.scanHandle.MarkActive()
	if account := t.footprint.objects.Account; account.Full() && (!first || cost > firstClientAllowance) {
		return refuse(Unavailable, "topic %s takes no further client for now: %v", t.name, account.Refusal())
	}
	t.footprint.add(cost)
	return nil
}

// checkTopicMemory returns why a client or an admin may not make a topic on this node.
func (r *Registry) checkTopicMemory(name names.Topic) error {
	account := r.memory.Topics.Account(name.Namespace.Tenant)
	defer account.Close()
	if account.NearlyFull() && !events.IsTopic(name) {
		return errNoRoomForTopic(name, account)
	}
	return nil
}

// reserveTopic charges for a topic while it is being made, with the subscriptions that it inherits, whoever asks,
// or says why there is no room.
// The brokers' own topic is always made: a tenant needs its policies to get back within its bounds.
func (r *Registry) reserveTopic(ctx context.Context, name names.Topic) (release func(), err error) {
	ctx, cancel := context.WithTimeout(ctx, loadTimeout)
	defer cancel()
	inherited, err := r.inheritedBy(ctx, name)
	if err != nil {
		return func() {}, refuse(Unavailable, "topic %s cannot be made yet: %v", name, err)
	}
	account, cost := r.memory.Topics.Account(name.Namespace.Tenant), costOfTopic(name)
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
	return refuse(Exceeded, "topic %s does not exist, and cannot be made: %v", name, account.Refusal())
}

// memoryShortages says what this node refuses or holds up for lack of memory.
func (r *Registry) memoryShortages() (problems []string) {
	var stopped, nameless, paused []string
	for _, t := range r.Loaded() {
		if t.footprint.growthBlocked() != nil {
			stopped = append(stopped, "topic "+t.name.String())
		} else if t.refusesNewNames() {
			nameless = append(nameless, "topic "+t.name.String())
		}
		for _, sub := range *t.subsSnapshot.Load() {
			if sub.AckState().Paused {
				paused = append(paused, fmt.Sprintf("subscription %q of %s", sub.cursor.Name(), t.name))
			}
		}
	}
	note := func(subjects []string, problem string) {
		if len(subjects) == 0 {
			return
		}
		problem = fmt.Sprintf("%s %s on node %s (memoryBudget)", slices.Min(subjects), problem, r.node.Self().Name)
		if len(subjects) > 1 {
			problem += fmt.Sprintf("; the same holds for %d more", len(subjects)-1)
		}
		problems = append(problems, problem)
	}
	note(stopped, "takes no messages, because its ledgers and delayed messages take too much memory")
	note(nameless, "takes no producer that is new to deduplication, because its tenant's log state takes too much memory")
	note(paused, "is sent no new messages until its oldest are acked, because its acks take too much memory")
	for _, account := range r.memory.Topics.NearlyFull() {
		problems = append(problems, fmt.Sprintf("node %s refuses new topics and subscriptions: %v", r.node.Self().Name, account.Refusal()))
	}
	for _, account := range r.memory.Metadata.NearlyFull() {
		problems = append(problems, fmt.Sprintf("node %s refuses new namespaces, topics, policies and schemas: %v", r.node.Self().Name, account.Refusal()))
	}
	return problems
}
