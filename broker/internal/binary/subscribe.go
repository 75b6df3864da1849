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
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/storage"
)

// SUBSCRIBE, UNSUBSCRIBE and CLOSE_CONSUMER.

// maxRollback keeps a reader's rollback within what a time.Duration holds.
const maxRollback = 100 * 365 * 24 * 60 * 60

// consumerTable handles the commands of one client's consumers. An id is in it from SUBSCRIBE until the consumer is
// closed or evicted.
type consumerTable struct {
	clientContext
	idTable[consumer]
	ack wire.Ack // the read loop's scratch

	evicted recentIDs // those that were sent CLOSE_CONSUMER with no other reconnect pending
	// closing has the ids of the CLOSE_CONSUMER commands that the client is not known to be done with, oldest first.
	closing      []uint64
	closingCount map[uint64]int
}

func (ks *consumerTable) detachAll() {
	for _, k := range ks.freeAll() {
		k.resubscription.stop()
		if k.attached != nil {
			k.attached.Close()
		}
	}
}

func (ks *consumerTable) recheckPermissions() {
	for _, k := range ks.where(func(k *consumer) bool { return k.attached != nil }) {
		if err := ks.session.checkPermission(k.permission); err != nil {
			ks.conn.logger.Info("closing a consumer", "reason", err)
			k.attached.Close()
			k.Evicted()
		}
	}
}

// consumer is a subscription's consumer as one connection knows it.
type consumer struct {
	table          *consumerTable
	conn           *conn
	id             uint64
	durable        bool
	permission     requiredPermission
	partition      int32
	hasEpoch       bool
	endOfTopicSent atomic.Bool
	attached       *topic.Consumer // nil while it is being opened; written under consumerTable.mu
	seeks          atomic.Int32    // that are under way, or have closed it
	// keepsUnreadable says that it has the property wire.KeepUnreadable.
	keepsUnreadable bool
	// keepsStart says that its name has startSuffix.
	keepsStart bool
	startGate  readerStartGate
	// latest is the place in its name's latestSuffix, or nil.
	latest *storage.Position

	resubscription *resubscription // while it is sent nothing; under consumerTable.mu
}

func (ks *consumerTable) newConsumer(command *pb.Subscribe) *consumer {
	return &consumer{
		table: ks, conn: ks.conn, id: command.GetConsumer(), durable: command.GetDurable(), hasEpoch: command.Epoch != nil,
		permission:      maySubscribe(command.GetTopic(), command.GetSubscription()),
		keepsUnreadable: propertyMap(command.GetProperties())[wire.KeepUnreadable] == "true",
	}
}

func checkSubscribe(command *pb.Subscribe) error {
	switch mode := dispatch.Mode(command.GetMode()); {
	case pb.Subscribe_Mode_name[int32(command.GetMode())] == "":
		return notSupported(fmt.Sprintf("subscription type %d is", command.GetMode()))
	case command.GetCompacted() && mode.IsShared():
		return errcode.NotAllowed.Errorf("a %v subscription cannot read compacted", mode)
	}
	return cmp.Or(errcode.KeysTaken.Wrap(keysOf(command).Check()), checkLabel("consumer name", command.GetName()),
		checkProperties("consumer", command.GetProperties()), checkProperties("subscription", command.GetSubscriptionProperties()))
}

func startOf(command *pb.Subscribe) topic.StartPosition {
	switch {
	case command.GetRollbackSeconds() > 0:
		rollback := time.Duration(min(command.GetRollbackSeconds(), maxRollback)) * time.Second
		return topic.StartPosition{Time: time.Now().Add(-rollback)}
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
func (ks *consumerTable) failoverEpochFor(ctx context.Context, t *topic.Topic, command *pb.Subscribe) (int, error) {
	start := positionOf(command.GetStart())
	if !command.GetDurable() && start.Ledger > 0 && start.Ledger != topic.Latest.Ledger {
		_, epoch := start.SplitFailoverEpoch()
		return epoch, nil
	}
	return ks.server.options.Lookup.FailoverEpoch(ctx, t.Name().Namespace)
}

func (ks *consumerTable) subscribe(command *pb.Subscribe) {
	request, reason := command.GetRequest(), firstSubscribe
	if ks.conn.needsResubscribe && cutNameSuffix(command, attachedSuffix) {
		reason = reconnected
	}
	token := cutToken(command)
	// A new consumer names a start only if it is a reader.
	newReader := reason == firstSubscribe && !command.GetDurable() && command.Start != nil
	keepsStart := ks.conn.needsResubscribe && (cutNameSuffix(command, startSuffix) || newReader)
	latest := cutLatestSuffix(command)
	if err := cmp.Or(checkSubscribe(command), ks.checkNotClosing(command.GetConsumer())); err != nil {
		ks.conn.fail(request, err)
		return
	}
	if ks.resubscribe(command) {
		return
	}
	if ks.resumeElsewhere(token) {
		reason = resubscribed
	}
	k := ks.newConsumer(command)
	k.keepsStart, k.latest = keepsStart, latest
	former, err := ks.add(k)
	if err != nil {
		ks.conn.fail(request, err)
		return
	}
	// A client that subscribes again has emptied its queue, as it does for a
	// new connection. What it was sent would otherwise never come again.
	if former != nil {
		former.attached.Close()
	}
	ks.requests.run(k.permission, func(err error) {
		ks.remove(k)
		ks.conn.fail(request, err)
	}, func(ctx context.Context) error { return k.open(ctx, command, reason) })
}

// add claims k's id, and returns the attached consumer that had it, if any.
func (ks *consumerTable) add(k *consumer) (former *consumer, err error) {
	ks.mu.Lock()
	defer ks.mu.Unlock()
	former = ks.entries[k.id]
	if former != nil && former.attached == nil {
		return nil, errPending
	}
	return former, ks.put(k.id, k)
}

// open attaches the consumer and answers.
func (k *consumer) open(ctx context.Context, command *pb.Subscribe, reason subscribeReason) error {
	ks := k.table
	t, err := ks.openTopic(ctx, k.permission.topic, command.GetMayCreate())
	if err != nil {
		return err
	}
	if command.Schema != nil {
		if err := ks.server.options.Topics.AdmitConsumerSchema(ctx, t, schemaOf(command.Schema)); err != nil {
			return err
		}
	}
	_, partition := t.Name().Partition()
	k.partition = int32(partition)
	ids := messageid.ConsumerOptions{Key: fmt.Sprintf("%p/%d", ks, k.id), Filters: k.keepsStart && k.durable}
	if k.keepsStart && !k.durable && t.Name().Persistent {
		k.startGate.await(command.Start)
	}
	ids.FailoverEpoch, err = ks.failoverEpochFor(ctx, t, command)
	if err != nil {
		return err
	}
	attached, err := k.subscribeFromLatest(ctx, t, topic.SubscribeOptions{
		Subscription: command.GetSubscription(), Durable: command.GetDurable(),
		Replicated: command.GetReplicated(), Start: startOf(command), Compacted: command.GetCompacted(),
		Properties: propertyMap(command.GetSubscriptionProperties()), IDs: ids, NeedsEpoch: ks.conn.needsEpoch(command, reason),
		ConsumerOptions: dispatch.ConsumerOptions{
			Name: command.GetName(), Mode: dispatch.Mode(command.GetMode()), Priority: command.GetPriority(), Keys: keysOf(command),
			Epoch: command.GetEpoch(), Client: ks.describe(command.GetProperties()), Sink: k,
		},
	})
	if err != nil {
		return busyAs(errcode.ConsumerBusy, err)
	}

	var place string
	if k.keepsStart && !k.durable && t.Name().Persistent && startOf(command).Position == topic.Latest {
		next := attached.NextID()
		place = fmt.Sprintf("%s%d:%d", latestSuffix, next.Ledger, next.Entry)
	}

	// Answering under the lock keeps a CLOSE_CONSUMER from overtaking the answer.
	ks.mu.Lock()
	// recheckPermissions skips a consumer that is not attached yet, so the permission is checked again here.
	err = ks.session.checkPermission(k.permission)
	if ks.entries[k.id] != k {
		err = errClosed
	}
	if err == nil {
		k.attached = attached
		var token string
		if reason == reconnected && t.Name().Persistent && !ks.evicted.within(k.id, quickResubscribeWindow) {
			token = k.askToResubscribe(command)
		}
		if sought := k.durable && attached.IDs.Sought; ks.conn.needsResubscribe && (reason == firstSubscribe || sought || place != "" || token != "") {
			ks.conn.succeedAndRename(command, place, sought || k.keepsStart, token)
		} else {
			ks.conn.succeed(command.GetRequest())
		}
	}
	ks.mu.Unlock()
	if err != nil {
		attached.Close()
	}
	return err
}

func (ks *consumerTable) attached(id uint64) *consumer {
	ks.mu.Lock()
	defer ks.mu.Unlock()
	if k := ks.entries[id]; k != nil && k.attached != nil {
		return k
	}
	return nil
}

// remove frees k's id, and reports whether k was attached until now.
func (ks *consumerTable) remove(k *consumer) bool {
	ks.mu.Lock()
	defer ks.mu.Unlock()
	return ks.removeLocked(k)
}

// removeLocked is remove with ks.mu held.
func (ks *consumerTable) removeLocked(k *consumer) bool {
	if !ks.free(k.id, k) {
		return false
	}
	k.resubscription.stop()
	return k.attached != nil
}

// withConsumer runs a slow command that concerns an attached consumer.
func (ks *consumerTable) withConsumer(id, request uint64, run func(context.Context, *consumer) error) {
	k := ks.attached(id)
	if k == nil {
		ks.conn.fail(request, errNoConsumer)
		return
	}
	ks.requests.run(k.permission, ks.conn.errorReplier(pb.Kind_ERROR, request), func(ctx context.Context) error { return run(ctx, k) })
}

func (ks *consumerTable) unsubscribe(command *pb.Unsubscribe) {
	ks.withConsumer(command.GetConsumer(), command.GetRequest(), func(ctx context.Context, k *consumer) error {
		if err := k.attached.Unsubscribe(ctx, command.GetForce()); err != nil {
			if k.attached.Closed() {
				k.Evicted()
			}
			return busyAs(errcode.ConsumerBusy, err)
		}
		ks.remove(k)
		ks.conn.succeed(command.GetRequest())
		return nil
	})
}

// closeConsumer answers once the consumer's acks are durable, so that a client
// that closed cleanly does not get their messages again after a crash.
func (ks *consumerTable) closeConsumer(command *pb.ClientRequest) {
	request, k := command.GetRequest(), ks.get(command.GetClient())
	if k == nil || !ks.remove(k) {
		ks.conn.succeed(request)
		return
	}
	k.attached.Close()
	// The consumer is closed whatever became of its acks.
	k.whenDurable(func(error) { ks.conn.succeed(request) })
}

// Evicted makes the client look the topic up and subscribe again.
func (k *consumer) Evicted() {
	ks := k.table
	ks.mu.Lock()
	defer ks.mu.Unlock()
	if !ks.removeLocked(k) {
		return
	}
	// A reader needs a resubscription, unless a seek has told it where to start.
	if ks.conn.needsResubscribe && k.resubscription == nil && (k.durable || k.seeks.Load() > 0) {
		ks.evicted.add(k.id, time.Now(), quickResubscribeWindow)
	} else {
		ks.evicted.remove(k.id)
	}
	if k.resubscription == nil {
		ks.sendClose(k.id)
	}
}

func (k *consumer) Activated(active bool) {
	k.table.mu.Lock()
	defer k.table.mu.Unlock()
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

// needsEpoch reports whether a consumer may have had higher ids in another region. Most clients do not show whether
// they are reconnecting. A reader that names its start needs none, since that id gives it.
func (c *conn) needsEpoch(command *pb.Subscribe, reason subscribeReason) bool {
	if command.GetDurable() {
		return reason != firstSubscribe || !c.needsResubscribe
	}
	return reason != firstSubscribe && command.Start == nil
}

// keysOf returns the keys that a SUBSCRIBE asks for. Clients also send this
// part with the modes that it means nothing to.
func keysOf(command *pb.Subscribe) (keys dispatch.Keys) {
	asked := command.GetKeys()
	switch command.GetMode() {
	case pb.Subscribe_KEY_SHARED:
		keys = dispatch.Keys{Sticky: asked.GetSticky(), OutOfOrder: asked.GetOutOfOrder()}
	case pb.Subscribe_EXCLUSIVE:
		keys.Sticky = len(asked.GetRanges()) > 0
	default:
	}
	if keys.Sticky {
		for _, r := range asked.GetRanges() {
			keys.Ranges = append(keys.Ranges, dispatch.Range{First: r.GetFirst(), Last: r.GetLast()})
		}
	}
	return keys
}
