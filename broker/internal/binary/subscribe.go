package binary

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/messageid"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/storage"
)

// SUBSCRIBE, UNSUBSCRIBE and CLOSE_CONSUMER.

// maxRollback keeps a reader's rollback within what a time.Duration holds.
const maxRollback = 100 * 365 * 24 * 60 * 60

// consumer is a subscription's consumer as one connection knows it.
type consumer struct {
	conn           *conn
	id             uint64
	durable        bool
	permission     requiredPermission
	partition      int32
	hasEpoch       bool
	endOfTopicSent atomic.Bool
	attached       *topic.Consumer // nil while it is being opened; written under conn.mu
	seeks          atomic.Int32    // that are under way, or have closed it
	// keepsUnreadable says that it has the property wire.KeepUnreadable.
	keepsUnreadable bool
	// keepsStart says that its name has startSuffix.
	keepsStart bool
	startGate  readerStartGate

	resubscription *resubscription // while it is sent nothing; under conn.mu
}

func (c *conn) newConsumer(command *pb.Subscribe) *consumer {
	return &consumer{
		conn: c, id: command.GetConsumer(), durable: command.GetDurable(), hasEpoch: command.Epoch != nil,
		permission:      maySubscribe(command.GetTopic(), command.GetSubscription()),
		keepsUnreadable: propertyMap(command.GetProperties())[wire.KeepUnreadable] == "true",
	}
}

var modes = map[pb.Subscribe_Mode]dispatch.Mode{
	pb.Subscribe_EXCLUSIVE:  dispatch.Exclusive,
	pb.Subscribe_SHARED:     dispatch.Shared,
	pb.Subscribe_FAILOVER:   dispatch.Failover,
	pb.Subscribe_KEY_SHARED: dispatch.KeyShared,
}

func checkSubscribe(command *pb.Subscribe) error {
	mode, known := modes[command.GetMode()]
	switch {
	case !known:
		return notSupported(fmt.Sprintf("subscription type %d is", command.GetMode()))
	case command.GetCompacted() && mode.IsShared():
		return notAllowed("a %v subscription cannot read compacted", mode)
	}
	return cmp.Or(checkKeys(command), checkLabel("consumer name", command.GetName()),
		checkProperties("consumer", command.GetProperties()), checkProperties("subscription", command.GetSubscriptionProperties()))
}

func startOf(command *pb.Subscribe) topic.StartPosition {
	switch {
	case command.GetRollbackSeconds() > 0:
		return topic.StartPosition{
			Time: time.Now().Add(-time.Duration(min(command.GetRollbackSeconds(), maxRollback)) * time.Second),
		}
	case command.Start != nil:
		return topic.StartPosition{Position: positionOf(command.Start)}
	case command.GetFromEarliest():
		return topic.StartPosition{Position: topic.Earliest}
	}
	return topic.StartPosition{Position: topic.Latest}
}

func positionOf(id *pb.ID) storage.Position {
	return storage.Position{Ledger: id.GetLedger(), Entry: id.GetEntry()}
}

// failoverEpochFor returns the failover epoch for a consumer's message ids. A reader keeps the epoch of the id that it
// starts from, because its client compares the two.
func (c *conn) failoverEpochFor(ctx context.Context, t *topic.Topic, command *pb.Subscribe) (int, error) {
	start := positionOf(command.GetStart())
	if !command.GetDurable() && start.Ledger > 0 && start.Ledger != topic.Latest.Ledger {
		_, epoch := start.SplitEpoch()
		return epoch, nil
	}
	return c.server.options.Topics.FailoverEpoch(ctx, t.Name().Namespace)
}

func (c *conn) subscribe(command *pb.Subscribe) {
	request, reason := command.GetRequest(), firstSubscribe
	if c.needsResubscribe && cutNameSuffix(command, attachedSuffix) {
		reason = reconnected
	}
	// A new consumer names a start only if it is a reader.
	newReader := reason == firstSubscribe && !command.GetDurable() && command.Start != nil
	keepsStart := c.needsResubscribe && (cutNameSuffix(command, startSuffix) || newReader)
	if err := cmp.Or(checkSubscribe(command), c.checkNotClosing(command.GetConsumer())); err != nil {
		c.fail(request, err)
		return
	}
	if c.resubscribe(command) {
		return
	}
	k := c.newConsumer(command)
	k.keepsStart = keepsStart
	former, err := c.addConsumer(k)
	if err != nil {
		c.fail(request, err)
		return
	}
	// A client that subscribes again has emptied its queue, as it does for a
	// new connection. What it was sent would otherwise never come again.
	if former != nil {
		former.attached.Close()
	}
	c.runAsync(k.permission, func(err error) {
		c.removeConsumer(k)
		c.fail(request, err)
	}, func(ctx context.Context) error { return k.open(ctx, command, reason) })
}

// addConsumer claims k's id, and returns the attached consumer that had it, if any.
func (c *conn) addConsumer(k *consumer) (former *consumer, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	former = c.consumers[k.id]
	switch {
	case former != nil && former.attached == nil:
		return nil, errPending
	case former == nil && len(c.consumers) >= maxAttached:
		return nil, errTooMany
	case former == nil:
		if err := c.server.acquireClientSlot(); err != nil {
			return nil, err
		}
	}
	c.consumers[k.id] = k
	return former, nil
}

// open attaches the consumer and answers.
func (k *consumer) open(ctx context.Context, command *pb.Subscribe, reason subscribeReason) error {
	c := k.conn
	t, err := c.openTopic(ctx, command.GetTopic(), command.GetMayCreate())
	if err != nil {
		return err
	}
	if err := c.admitConsumerSchema(ctx, t, command.GetSchema()); err != nil {
		return err
	}
	_, partition := t.Name().Partition()
	k.partition = int32(partition)
	ids := messageid.Consumer{Key: fmt.Sprintf("%p/%d", c, k.id), Filters: k.keepsStart && k.durable}
	if k.keepsStart && !k.durable && t.Name().Persistent {
		k.startGate.await(command.Start)
	}
	ids.FailoverEpoch, err = c.failoverEpochFor(ctx, t, command)
	if err != nil {
		return err
	}
	attached, err := t.Subscribe(ctx, topic.SubscribeOptions{
		Subscription: command.GetSubscription(), Durable: command.GetDurable(),
		Replicated: command.GetReplicated(), Start: startOf(command), Compacted: command.GetCompacted(),
		Properties: propertyMap(command.GetSubscriptionProperties()), IDs: ids,
		History: c.attachHistoryFor(reason), NamesStart: command.Start != nil,
		ConsumerOptions: dispatch.ConsumerOptions{
			Name: command.GetName(), Mode: modes[command.GetMode()], Priority: command.GetPriority(), Keys: keysOf(command),
			Epoch: command.GetEpoch(), Client: c.client(command.GetProperties()), Sink: k,
		},
	})
	if err != nil {
		return busyAs(pb.Code_CONSUMER_BUSY, err)
	}

	// Answering under the lock keeps a CLOSE_CONSUMER from overtaking the answer.
	c.mu.Lock()
	// recheckPermissions skips a consumer that is not attached yet, so the permission is checked again here.
	if err = c.checkPermission(k.permission); c.consumers[k.id] != k {
		err = errClosed
	}
	if err == nil {
		k.attached = attached
		if reason == reconnected && t.Name().Persistent && !c.evictedConsumers.within(k.id, quickResubscribeWindow) {
			k.askToResubscribe(command)
		}
		if sought := k.durable && attached.IDs.Sought; c.needsResubscribe && (reason == firstSubscribe || sought) {
			c.succeedAndRename(command, sought || k.keepsStart)
		} else {
			c.succeed(command.GetRequest())
		}
	}
	c.mu.Unlock()
	if err != nil {
		attached.Close()
	}
	return err
}

func (c *conn) attachHistoryFor(reason subscribeReason) topic.AttachHistory {
	switch {
	case !c.needsResubscribe:
		return topic.MayHaveMoved
	case reason == firstSubscribe:
		return topic.FirstAttach
	}
	return topic.Reconnected
}

// consumer returns the attached consumer of that id, or nil.
func (c *conn) consumer(id uint64) *consumer {
	c.mu.Lock()
	defer c.mu.Unlock()
	if k := c.consumers[id]; k != nil && k.attached != nil {
		return k
	}
	return nil
}

// removeConsumer frees k's id, and reports whether k was attached until now.
func (c *conn) removeConsumer(k *consumer) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.removeConsumerLocked(k)
}

// removeConsumerLocked is removeConsumer with c.mu held.
func (c *conn) removeConsumerLocked(k *consumer) bool {
	if c.consumers[k.id] != k {
		return false
	}
	k.resubscription.stop()
	delete(c.consumers, k.id)
	c.server.releaseClientSlots(1)
	return k.attached != nil
}

// withConsumer runs a slow command that concerns an attached consumer.
func (c *conn) withConsumer(id, request uint64, run func(context.Context, *consumer) error) {
	k := c.consumer(id)
	if k == nil {
		c.fail(request, errNoConsumer)
		return
	}
	c.runAsync(k.permission, c.errorReplier(request), func(ctx context.Context) error { return run(ctx, k) })
}

func (c *conn) unsubscribe(command *pb.Unsubscribe) {
	c.withConsumer(command.GetConsumer(), command.GetRequest(), func(ctx context.Context, k *consumer) error {
		if err := k.attached.Unsubscribe(ctx, command.GetForce()); err != nil {
			if k.attached.Closed() {
				k.Evicted()
			}
			return busyAs(pb.Code_CONSUMER_BUSY, err)
		}
		c.removeConsumer(k)
		c.succeed(command.GetRequest())
		return nil
	})
}

// closeConsumer answers once the consumer's acks are durable, so that a client
// that closed cleanly does not get their messages again after a crash.
func (c *conn) closeConsumer(command *pb.ClientRequest) {
	request := command.GetRequest()
	c.mu.Lock()
	k := c.consumers[command.GetClient()]
	c.mu.Unlock()
	if k == nil || !c.removeConsumer(k) {
		c.succeed(request)
		return
	}
	k.attached.Close()
	// The consumer is closed whatever became of its acks.
	k.whenDurable(func(error) { c.succeed(request) })
}

// Evicted makes the client look the topic up and subscribe again.
func (k *consumer) Evicted() {
	c := k.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.removeConsumerLocked(k) {
		return
	}
	// A reader needs a resubscription, unless a seek has told it where to start.
	if c.needsResubscribe && k.resubscription == nil && (k.durable || k.seeks.Load() > 0) {
		c.evictedConsumers.add(k.id, time.Now(), quickResubscribeWindow)
	} else {
		c.evictedConsumers.remove(k.id)
	}
	if k.resubscription == nil {
		c.sendClose(k.id)
	}
}

func (k *consumer) Activated(active bool) {
	k.conn.mu.Lock()
	defer k.conn.mu.Unlock()
	if k.resubscription != nil {
		k.resubscription.active = &active
	} else {
		k.sendActive(active)
	}
}

func (k *consumer) sendActive(active bool) {
	if k.conn.protocol >= activeChangeSince {
		k.conn.out.send(pb.Kind_ACTIVE_CONSUMER_CHANGE, &pb.ActiveChange{Consumer: &k.id, Active: &active})
	}
}

func (k *consumer) Alive(ctx context.Context) bool { return k.conn.probeLiveness(ctx) }
