package replicator

import (
	"context"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/replicator/internal/progress"
)

// A subscription that has ended leaves a tombstone, or a peer that missed the end would bring it back. The tombstone
// may go once every peer has confirmed it, and no update from before it can still be on its way.
const tombstoneRetention = 24 * time.Hour

// Unsubscribe tells other regions that a subscription is being deleted, if it is replicated. The caller holds the
// subscription lock, and deletes the cursor afterwards.
func (subs *Subscriptions) Unsubscribe(ctx context.Context, name string) error {
	log := subs.topic.log
	_, end := log.Bounds()
	return subs.end(ctx, name, func(sub *replicatedSubscription) {
		sub.progress.Unsubscribe(time.Now(), log.Origin(), log.Sequences.GlobalPositionOf(end))
		sub.cursor = nil
	})
}

// Stop ends a subscription's replication, and leaves each region with its own. The caller holds the subscription lock.
func (subs *Subscriptions) Stop(ctx context.Context, name string) error {
	return subs.end(ctx, name, func(sub *replicatedSubscription) { sub.progress.Stop(time.Now()) })
}

func (subs *Subscriptions) end(ctx context.Context, name string, change func(*replicatedSubscription)) error {
	sub := subs.lookup(name)
	if !sub.live() {
		return nil
	}
	sub.Lock()
	sub.takeAcks()
	change(sub)
	sub.Unlock()
	defer subs.wakeUp()
	return subs.applyEnd(ctx, sub)
}

// endPending reports whether the subscription has ended, and that is yet to be saved or acted on. sub is locked.
func (sub *replicatedSubscription) endPending() bool {
	return sub.progress.Ended() && (sub.tombstone == nil || sub.cursor != nil)
}

// applyEnd saves the tombstone of a subscription that has ended, and then deletes its cursor or makes it a local one.
// The caller holds the subscription lock.
func (subs *Subscriptions) applyEnd(ctx context.Context, sub *replicatedSubscription) error {
	sub.Lock()
	unfinished, cursor, end := sub.endPending(), sub.cursor, *sub.progress.State()
	tombstone := end.Append(nil)
	if unfinished && cursor != nil {
		cursor.ApplyRemoteAcks(end.Start)
	}
	sub.Unlock()
	if !unfinished || subs.lookup(sub.name) != sub {
		return nil
	}
	err := subs.saveTombstones(ctx, sub, tombstone)
	if err != nil || cursor == nil {
		return err
	}

	host, stays := subs.currentHost(), true
	if end.Epoch.Phase == progress.Unsubscribed {
		// Consumers that come back and ask for replication will renew the subscription from where it is.
		stays = host.DisconnectConsumers(sub.name)
		if !stays && cursor.HasBacklogBesides(end.EndedBy) {
			stays = true
			host.KeptAsLocal(ctx, sub.name, end.EndedBy.Region)
		}
	}
	if stays {
		err = cursor.StopReplicating(ctx)
		host.Acked(sub.name)
	} else {
		err = host.Remove(ctx, sub.name)
	}
	if err == nil {
		sub.Lock()
		sub.cursor = nil
		sub.Unlock()
	}
	return err
}

// saveTombstones writes one tombstone with the others that are still needed, as a list of: name | size, state. The
// caller holds the subscription lock.
func (subs *Subscriptions) saveTombstones(ctx context.Context, latest *replicatedSubscription, tombstone []byte) error {
	replicated, peers := subs.all(), subs.peerRegions()
	list, count := stored.AppendBytes(stored.AppendBytes(nil, latest.name), tombstone), int64(1)
	for _, sub := range replicated {
		sub.Lock()
		saved := sub.tombstone
		forgotten := saved != nil && sub.cursor == nil && time.Since(time.UnixMilli(sub.progress.State().Epoch.Stamp.Millis)) > tombstoneRetention &&
			!slices.ContainsFunc(peers, func(region string) bool { return !sub.progress.PeerStatus(region).CaughtUp })
		sub.Unlock()
		switch {
		case sub == latest || saved == nil:
		case forgotten:
			subs.mu.Lock()
			delete(subs.byName, sub.name)
			subs.mu.Unlock()
		default:
			list, count = stored.AppendBytes(stored.AppendBytes(list, sub.name), saved), count+1
		}
	}
	if err := subs.topic.log.Tombstones.Save(ctx, append(stored.AppendInt(nil, count), list...)); err != nil {
		return err
	}
	latest.Lock()
	defer latest.Unlock()
	latest.tombstone = tombstone
	return nil
}

func (subs *Subscriptions) loadTombstones() error {
	data := subs.topic.log.Tombstones.Get()
	if len(data) == 0 {
		return nil
	}
	fields := stored.Read(data)
	for range fields.Count() {
		name, tombstone := fields.Text(), fields.Bytes()
		end, err := progress.Decode(tombstone)
		if err != nil {
			return err
		}
		// A cursor is still there if the subscription has been made again, or a crash came between the two writes.
		sub := subs.lookupOrNew(name)
		subs.byName[name] = sub
		epoch := end.Epoch
		sub.progress.Receive("", end)
		if sub.progress.State().Epoch == epoch {
			sub.tombstone = tombstone
		}
	}
	return fields.Err()
}
