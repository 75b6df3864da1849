package replicator

import (
	"context"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/replicator/internal/progress"
)

// An end is remembered, or a peer that had missed it would bring the subscription back. It may be
// forgotten once every peer has confirmed it and no update from before it can still be on its way.
const tombstoneRetention = 24 * time.Hour

// Unsubscribe tells other regions that a subscription is being deleted, if it is
// replicated. The caller has the host's turn, and deletes the cursor afterwards.
func (a *Subscriptions) Unsubscribe(ctx context.Context, name string) error {
	f, log := a.lookup(name), a.topic.log
	if !f.live() {
		return nil
	}
	_, end := log.Bounds()
	f.Lock()
	f.takeAcks()
	f.progress.Unsubscribe(time.Now(), log.Origin(), log.GlobalPositionOf(end))
	f.cursor = nil
	f.Unlock()
	defer a.wakeUp()
	return a.applyEnd(ctx, f)
}

// Stop ends a subscription's replication, and leaves each region with its own. The caller has the host's turn.
func (a *Subscriptions) Stop(ctx context.Context, name string) error {
	f := a.lookup(name)
	if !f.live() {
		return nil
	}
	f.Lock()
	f.takeAcks()
	f.progress.Stop(time.Now())
	f.Unlock()
	defer a.wakeUp()
	return a.applyEnd(ctx, f)
}

// endPending reports whether the subscription has ended, and that is yet to be saved or acted on. f is locked.
func (f *replicatedSubscription) endPending() bool {
	return f.progress.Ended() && (f.tombstone == nil || f.cursor != nil)
}

// applyEnd saves an end, and then does to the cursor what it asks. The caller has the host's turn.
func (a *Subscriptions) applyEnd(ctx context.Context, f *replicatedSubscription) error {
	f.Lock()
	unfinished, cursor, end := f.endPending(), f.cursor, *f.progress.State()
	farewell := end.Append(nil)
	if unfinished && cursor != nil {
		cursor.ApplyRemoteAcks(end.Start)
	}
	f.Unlock()
	if !unfinished || a.lookup(f.name) != f {
		return nil
	}
	err := a.saveTombstones(ctx, f, farewell)
	if err != nil || cursor == nil {
		return err
	}

	host, stays := a.currentHost(), true
	if end.Epoch.Phase == progress.Unsubscribed {
		// Consumers that come back and ask for replication will renew the subscription from where it is.
		stays = host.DisconnectConsumers(f.name)
		if !stays && cursor.HasBacklogBesides(end.EndedBy) {
			stays = true
			host.KeptAsLocal(ctx, f.name, end.EndedBy.Region)
		}
	}
	if stays {
		err = cursor.StopReplicating(ctx)
		host.Acked(f.name)
	} else {
		err = host.Remove(ctx, f.name)
	}
	if err == nil {
		f.Lock()
		f.cursor = nil
		f.Unlock()
	}
	return err
}

// saveTombstones writes one end with the others that are still needed, as a list of: name | size, state.
// The caller has the host's turn.
func (a *Subscriptions) saveTombstones(ctx context.Context, latest *replicatedSubscription, farewell []byte) error {
	followers, peers := a.all()
	list, count := stored.AppendBytes(stored.AppendBytes(nil, latest.name), farewell), int64(1)
	for _, f := range followers {
		f.Lock()
		saved := f.tombstone
		forgotten := saved != nil && f.cursor == nil && time.Since(time.UnixMilli(f.progress.State().Epoch.Stamp.Millis)) > tombstoneRetention &&
			!slices.ContainsFunc(peers, func(region string) bool { return !f.progress.PeerStatus(region).CaughtUp })
		f.Unlock()
		switch {
		case f == latest || saved == nil:
		case forgotten:
			a.mu.Lock()
			delete(a.byName, f.name)
			a.mu.Unlock()
		default:
			list, count = stored.AppendBytes(stored.AppendBytes(list, f.name), saved), count+1
		}
	}
	if err := a.topic.log.SaveSubscriptionTombstones(ctx, append(stored.AppendInt(nil, count), list...)); err != nil {
		return err
	}
	latest.Lock()
	defer latest.Unlock()
	latest.tombstone = farewell
	return nil
}

func (a *Subscriptions) loadTombstones() error {
	data := a.topic.log.SubscriptionTombstones()
	if len(data) == 0 {
		return nil
	}
	fields := stored.Read(data)
	for range fields.Count() {
		name, farewell := fields.Text(), fields.Bytes()
		end, err := progress.Decode(farewell)
		if err != nil {
			return err
		}
		// A cursor is still there if the subscription has been made again, or a crash came between the two writes.
		f := a.byName[name]
		if f == nil {
			f = a.newSubscription(name)
			a.byName[name] = f
		}
		epoch := end.Epoch
		f.progress.Receive("", end)
		if f.progress.State().Epoch == epoch {
			f.tombstone = farewell
		}
	}
	return fields.Err()
}
