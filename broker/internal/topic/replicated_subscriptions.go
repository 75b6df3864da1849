package topic

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// Subscriptions whose acks, seeks and unsubscribes reach every region. Acks and seeks need nothing
// from here: the replicator learns of them from the cursor.

// SetReplicated starts or stops the replication of a durable subscription, in every region. It is
// durable here when it returns. Stopping leaves each region with a subscription of its own.
func (t *Topic) SetReplicated(ctx context.Context, name string, on bool) error {
	if err := t.lockSubscriptions(ctx); err != nil {
		return err
	}
	defer t.unlockSubscriptions()
	sub, err := t.subscriptionNamed(name)
	if err != nil {
		return err
	}
	if on {
		return t.replicate(ctx, sub)
	}
	if t.rules.Load().failover.automatic {
		return refuse(NotAllowed, "namespace %s has the policy autoFailover, under which every durable subscription is replicated", t.name.Namespace)
	}
	if err := t.replica.Subscriptions().Stop(ctx, name); err != nil {
		return refuse(Unavailable, "ending the replication of subscription %q of %s: %v", name, t.name, err)
	}
	return nil
}

// replicate does nothing if the subscription is replicated already. subscriptionLock is held.
func (t *Topic) replicate(ctx context.Context, sub *subscription) error {
	name := sub.cursor.Name()
	if !sub.cursor.Durable() {
		return refuse(NotAllowed, "subscription %q of %s is not durable, so it cannot be replicated", name, t.name)
	}
	if err := t.replica.Subscriptions().Replicate(ctx, sub.cursor); err != nil {
		return refuse(Unavailable, "replicating subscription %q of %s: %v", name, t.name, err)
	}
	return nil
}

// Replicated reports whether a subscription is.
func (t *Topic) Replicated(name string) (bool, error) {
	_, err := t.subscriptionNamed(name)
	return err == nil && t.replica.Subscriptions().Replicated(name), err
}

// AckSyncStats say how far one other region is with a subscription's acks.
type AckSyncStats struct {
	// Synced says that the region has confirmed every ack so far, and holds all of the backlog.
	Synced bool `json:"synced"`
	BacklogShortfall
	// The region has at least the acks up to this time. Both are null if it has confirmed nothing since the topic was loaded.
	LastSyncTimestamp *int64   `json:"lastSyncTimestamp"`
	SecondsSinceSync  *float64 `json:"secondsSinceSync"`
	Waiting           string   `json:"waiting,omitempty"`

	acksCaughtUp bool
}

// BacklogShortfall is what another region lacks of the backlog of some replicated subscriptions.
type BacklogShortfall struct {
	// MissingBacklog counts the unacked entries that it does not hold, and LostBacklog those of them that it has trimmed or passed over.
	MissingBacklog int64 `json:"missingBacklog"`
	LostBacklog    int64 `json:"lostBacklog"`
}

func (s BacklogShortfall) plus(more BacklogShortfall) BacklogShortfall {
	return BacklogShortfall{s.MissingBacklog + more.MissingBacklog, s.LostBacklog + more.LostBacklog}
}

// ackSyncStats returns nil unless the subscription is replicated.
func (t *Topic) ackSyncStats(cursor *storage.Cursor, exposure storage.ReplicationCoverage, now time.Time) map[string]AckSyncStats {
	statuses := t.replica.Subscriptions().AckStatuses(cursor.Name())
	if statuses == nil {
		return nil
	}
	stats := make(map[string]AckSyncStats, len(statuses))
	for region, status := range statuses {
		missing := exposure.MissingBacklog(cursor, region)
		s := AckSyncStats{
			Synced: status.CaughtUp && missing == storage.MissingBacklog{}, acksCaughtUp: status.CaughtUp,
			BacklogShortfall: BacklogShortfall{missing.Entries, missing.Lost}, Waiting: status.Waiting,
		}
		if at := status.Synced; !at.IsZero() {
			s.LastSyncTimestamp, s.SecondsSinceSync = new(at.UnixMilli()), new(max(now.Sub(at), 0).Round(time.Millisecond).Seconds())
		}
		stats[region] = s
	}
	return stats
}

// Worse combines the stats of two partitions for one region.
func (s AckSyncStats) Worse(other AckSyncStats) AckSyncStats {
	s.Synced = s.Synced && other.Synced
	s.Waiting = cmp.Or(s.Waiting, other.Waiting)
	s.BacklogShortfall = s.plus(other.BacklogShortfall)
	if other.LastSyncTimestamp == nil || (s.LastSyncTimestamp != nil && *other.LastSyncTimestamp < *s.LastSyncTimestamp) {
		s.LastSyncTimestamp, s.SecondsSinceSync = other.LastSyncTimestamp, other.SecondsSinceSync
	}
	return s
}

// AckLag sums up how far one region is with the acks of some replicated subscriptions.
type AckLag struct {
	ReplicatedSubscriptions int `json:"replicatedSubscriptions"`
	UnsyncedSubscriptions   int `json:"unsyncedSubscriptions"`
	BacklogShortfall
	// AcksAgeMillis is the longest that one of them has had acks which the region has not confirmed. Nil is unknown.
	AcksAgeMillis *int64 `json:"acksAgeMillis"`
}

// Plus adds two sums.
func (l AckLag) Plus(more AckLag) AckLag {
	sum := AckLag{
		ReplicatedSubscriptions: l.ReplicatedSubscriptions + more.ReplicatedSubscriptions,
		UnsyncedSubscriptions:   l.UnsyncedSubscriptions + more.UnsyncedSubscriptions,
		BacklogShortfall:        l.plus(more.BacklogShortfall),
	}
	if l.AcksAgeMillis != nil && more.AcksAgeMillis != nil {
		sum.AcksAgeMillis = new(max(*l.AcksAgeMillis, *more.AcksAgeMillis))
	}
	return sum
}

// addAckLags adds each replicated subscription to the lags of a topic's peers.
func (t *Topic) addAckLags(peers map[string]ReplicationStats, exposure storage.ReplicationCoverage, now time.Time) {
	for _, sub := range *t.subsSnapshot.Load() {
		for region, s := range t.ackSyncStats(sub.cursor, exposure, now) {
			one := AckLag{ReplicatedSubscriptions: 1, BacklogShortfall: s.BacklogShortfall}
			if !s.Synced {
				one.UnsyncedSubscriptions = 1
			}
			if s.acksCaughtUp {
				one.AcksAgeMillis = new(int64)
			} else if s.LastSyncTimestamp != nil {
				one.AcksAgeMillis = new(max(now.UnixMilli()-*s.LastSyncTimestamp, 0))
			}
			if peer, listed := peers[region]; listed {
				peer.AckLag = peer.AckLag.Plus(one)
				peers[region] = peer
			}
		}
	}
}

// subscriptionHost is a topic as the replication of its subscriptions sees it.
type subscriptionHost struct {
	*Topic
	registry *Registry
}

func (h subscriptionHost) LockSubscriptions(ctx context.Context) (end func(), err error) {
	return h.unlockSubscriptions, h.lockSubscriptions(ctx)
}

func (h subscriptionHost) Acked(name string) {
	if sub, err := h.subscriptionNamed(name); err == nil {
		sub.Reconcile()
	}
}

// DurableCursor puts no limit on the number of subscriptions, since the region that made this one has applied its own. Only memory can be short.
func (h subscriptionHost) DurableCursor(ctx context.Context, name string) (*storage.Cursor, error) {
	if err := names.CheckSubscription(name); err != nil {
		return nil, err
	}
	sub, err := h.subscriptionNamed(name)
	switch {
	case CodeOf(err) == NotFound:
		return nil, h.chargeSubscription(name, true)
	case err != nil:
		return nil, err
	case sub.cursor.Durable():
		return sub.cursor, nil
	}
	return nil, h.remove(ctx, name, nil, true)
}

func (h subscriptionHost) AddSubscription(cursor *storage.Cursor) error {
	return h.addSubscription(cursor)
}

func (h subscriptionHost) DisconnectConsumers(name string) bool {
	sub, err := h.subscriptionNamed(name)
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
		"for those, not replicated: consume what you need, and then delete it there", name, h.name, by, h.region)
	err := h.registry.catalog.Conflicts.Record(ctx, policy.Conflict{
		Kind: policy.Impossible, Subject: h.name.String(), Field: "unsubscribe", Reason: reason,
		Lost: policy.ConflictValue{Value: strconv.Quote(name), Region: by}, Kept: policy.ConflictValue{Region: h.region},
	})
	h.logger.Warn("keeping a deleted subscription", "subscription", name, "reason", reason, "listed", err == nil)
}
