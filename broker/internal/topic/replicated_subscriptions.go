package topic

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// Subscriptions whose acks, seeks and unsubscribes reach every region. Acks and seeks need nothing
// from here: the replicator learns of them from the cursor.

// SetReplicated starts or stops the replication of a durable subscription, in every region. It is
// durable here when it returns. Stopping leaves each region with a subscription of its own.
func (s *Subscriptions) SetReplicated(ctx context.Context, name string, on bool) error {
	return s.change(ctx, func() error {
		sub, err := s.named(name)
		if err != nil {
			return err
		}
		if on {
			return s.replicate(ctx, sub)
		}
		if s.rules.Load().Failover.Automatic {
			return errcode.NotAllowed.Errorf("namespace %s has the policy autoFailover, under which every durable subscription is replicated", s.name.Namespace)
		}
		if err := s.replica.Subscriptions().Stop(ctx, name); err != nil {
			return errcode.Unavailable.Errorf("ending the replication of subscription %q of %s: %v", name, s.name, err)
		}
		return nil
	})
}

// replicate does nothing if the subscription is replicated already. changeLock is held.
func (s *Subscriptions) replicate(ctx context.Context, sub *Subscription) error {
	name := sub.cursor.Name()
	if !sub.cursor.Durable() {
		return errcode.NotAllowed.Errorf("subscription %q of %s is not durable, so it cannot be replicated", name, s.name)
	}
	if err := s.replica.Subscriptions().Replicate(ctx, sub.cursor); err != nil {
		return errcode.Unavailable.Errorf("replicating subscription %q of %s: %v", name, s.name, err)
	}
	return nil
}

func (s *Subscriptions) Replicated(name string) (bool, error) {
	_, err := s.named(name)
	return err == nil && s.replica.Subscriptions().Replicated(name), err
}

// ReplicateAll has all durable subscriptions replicated but the named ones.
func (s *Subscriptions) ReplicateAll(ctx context.Context, except []string) error {
	if len(s.rules.Load().Peers) == 0 {
		return nil
	}
	for _, sub := range s.All() {
		if name := sub.cursor.Name(); sub.cursor.Durable() && !slices.Contains(except, name) {
			if err := s.SetReplicated(ctx, name, true); err != nil && errcode.Of(err) != errcode.NotFound {
				return err
			}
		}
	}
	return nil
}

// lacksReplication reports whether the policy wants a subscription replicated that is not.
func (s *Subscriptions) lacksReplication(r *rules.Rules) bool {
	return r.Failover.Automatic && len(r.Peers) > 0 && slices.ContainsFunc(s.All(), func(sub *Subscription) bool {
		return sub.cursor.Durable() && !s.replica.Subscriptions().Replicated(sub.cursor.Name())
	})
}

// subscriptionHost is a topic's subscriptions as their replication sees them.
type subscriptionHost struct{ *Subscriptions }

func (h subscriptionHost) LockSubscriptions(ctx context.Context) (end func(), err error) {
	return h.unlockChanges, h.lockChanges(ctx)
}

func (h subscriptionHost) Acked(name string) {
	if sub, err := h.named(name); err == nil {
		sub.Reconcile()
	}
}

// DurableCursor puts no limit on the number of subscriptions, since the region that made this one has applied its own. Only memory can be short.
func (h subscriptionHost) DurableCursor(ctx context.Context, name string) (*storage.Cursor, error) {
	if err := names.CheckSubscription(name); err != nil {
		return nil, err
	}
	sub, err := h.named(name)
	switch {
	case errcode.Of(err) == errcode.NotFound:
		return nil, h.charge(name, true, true)
	case err != nil:
		return nil, err
	case sub.cursor.Durable():
		return sub.cursor, nil
	}
	return nil, h.remove(ctx, name, nil, true)
}

func (h subscriptionHost) AddSubscription(cursor *storage.Cursor) error {
	return h.add(cursor)
}

func (h subscriptionHost) DisconnectConsumers(name string) bool {
	sub, err := h.named(name)
	if err != nil {
		return false
	}
	had := sub.Consumers() > 0
	sub.Reset()
	return had
}

func (h subscriptionHost) Remove(ctx context.Context, name string) error {
	return h.remove(ctx, name, nil, true)
}

func (h subscriptionHost) KeptAsLocal(ctx context.Context, name, by string) {
	reason := fmt.Sprintf("subscription %q of %s was deleted in %s, which had not seen all of its messages, so %s keeps it "+
		"for those, not replicated: consume what you need, and then delete it there", name, h.name, by, h.env.Region)
	err := h.env.RecordConflict(ctx, policy.Conflict{
		Kind: policy.Impossible, Subject: h.name.String(), Field: "unsubscribe", Reason: reason,
		Lost: policy.ConflictValue{Value: strconv.Quote(name), Region: by}, Kept: policy.ConflictValue{Region: h.env.Region},
	})
	h.logger.Warn("keeping a deleted subscription", "subscription", name, "reason", reason, "listed", err == nil)
}

func (h subscriptionHost) ExtendToPartition(ctx context.Context, partition int, name string, state []byte) error {
	parent, _ := h.name.Partition()
	return h.env.ExtendToPartition(ctx, parent.WithPartition(partition), name, state)
}
