package replicator

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/replicator/internal/progress"
	"github.com/geminga-mq/geminga/storage"
)

// Host is a topic's subscriptions, as their replication needs them.
type Host interface {
	// LockSubscriptions waits until nothing else makes, moves, joins or deletes a subscription.
	LockSubscriptions(ctx context.Context) (end func(), err error)
	// Acked says that a subscription's cursor has taken acks from another region.
	Acked(name string)
	// ExtendToPartition has another partition of the topic Inherit a subscription's state.
	ExtendToPartition(ctx context.Context, partition int, name string, state []byte) error

	// The rest are called only under the subscription lock.

	// DurableCursor returns the cursor of a durable subscription. If there is none, it frees the name and returns nil.
	DurableCursor(ctx context.Context, name string) (*storage.Cursor, error)
	// AddSubscription serves a new cursor as a subscription.
	AddSubscription(*storage.Cursor) error
	// DisconnectConsumers closes a subscription's consumers, and reports whether it had any.
	DisconnectConsumers(name string) bool
	// Remove deletes a subscription.
	Remove(ctx context.Context, name string) error
	// KeptAsLocal says that a subscription stays, as a local one, for messages that the region which unsubscribed had not seen.
	KeptAsLocal(ctx context.Context, name, by string)
}

// Subscriptions keeps a topic's replicated subscriptions the same in every region. Package progress makes the
// decisions, and this type does the I/O. It has a goroutine only while a reachable peer has something to confirm.
//
// Locks are taken in this order: the host's subscription lock, mu, a replicatedSubscription's own, mailboxMu.
type Subscriptions struct {
	topic *Topic
	tasks tasks.Group
	// paused is nil unless some peer has yet to learn of a subscription.
	paused atomic.Pointer[pausedPeers]
	// acked has the highest number of each origin that a state has named. Only the goroutine raises it.
	acked atomic.Pointer[storage.Marks]

	mu     sync.Mutex
	byName map[string]*replicatedSubscription
	// peers is nil until they are known.
	peers []string

	mailbox
	// partitions is how many the topic has, or zero unless this is its first.
	partitions atomic.Int64
	extending  atomic.Bool
	// nodes has the node at which each peer last answered. Only the goroutine uses it.
	nodes map[string]string
}

// pausedPeers names the peers that have yet to confirm a replicated subscription. They are sent neither entries nor
// marks, since either could let them trim a message that the subscription needs.
type pausedPeers struct {
	everyone bool
	regions  []string
}

// replicatedSubscription is one replicated subscription, or the tombstone of one that has ended. It is its cursor's
// [storage.ReplicatedState].
type replicatedSubscription struct {
	owner *Subscriptions
	name  string

	sync.Mutex
	progress *progress.Subscription
	// cursor is nil once an end has been acted on.
	cursor *storage.Cursor
	// tombstone is the saved state of a subscription that has ended, or nil until that is saved.
	tombstone []byte
	// sent has the last update to each peer.
	sent map[string]sentUpdate
}

type sentUpdate struct {
	id   uint64
	flow *geo.Flow
}

func (sub *replicatedSubscription) CursorChanged() { sub.owner.wakeUp() }

func (sub *replicatedSubscription) Encode(whole bool) []byte {
	sub.takeAcks()
	return sub.progress.Encode(whole)
}

func (sub *replicatedSubscription) Acked() storage.SequenceSet {
	sub.takeAcks()
	return sub.progress.State().Done()
}

func (sub *replicatedSubscription) Seeking(to storage.GlobalPosition) {
	sub.takeAcks()
	if sub.progress.Live() {
		sub.progress.Seek(time.Now(), to)
		sub.CursorChanged()
	}
}

// takeAcks brings the state up to the cursor. sub is locked.
func (sub *replicatedSubscription) takeAcks() {
	sub.progress.RefreshSynced(time.Now(), sub.owner.topic.service.links.Up)
	if sub.cursor != nil {
		sub.progress.Ack(sub.cursor.TakeAcks())
	}
}

func (sub *replicatedSubscription) live() bool {
	if sub == nil {
		return false
	}
	sub.Lock()
	defer sub.Unlock()
	return sub.progress.Live()
}

// newSubscriptions takes up what a log has saved.
func newSubscriptions(t *Topic) *Subscriptions {
	subs := &Subscriptions{topic: t, byName: map[string]*replicatedSubscription{}, nodes: map[string]string{}}
	subs.acked.Store(new(storage.Marks))
	for _, cursor := range t.log.Cursors() {
		records := cursor.SavedReplicatedState()
		if len(records) == 0 {
			continue
		}
		sub := subs.newSubscription(cursor.Name())
		if err := sub.progress.Restore(records...); err != nil {
			// It is a local subscription until a peer or a consumer says otherwise, which loses nothing.
			t.service.logger.Error("a subscription is no longer replicated", "topic", t.name, "subscription", sub.name, "error", err)
			continue
		}
		sub.cursor, subs.byName[sub.name] = cursor, sub
		cursor.AttachReplicatedState(sub)
		cursor.ApplyRemoteAcks(sub.progress.State().Done())
	}
	if err := subs.loadTombstones(); err != nil {
		t.service.logger.Error("a topic has forgotten which subscriptions have ended", "topic", t.name, "error", err)
	}
	for _, sub := range subs.byName {
		subs.recordAcked(sub.progress.State().Start, sub.progress.State().Acks)
	}
	subs.updatePaused()
	return subs
}

func (subs *Subscriptions) newSubscription(name string) *replicatedSubscription {
	log := subs.topic.log
	return &replicatedSubscription{
		owner:    subs,
		name:     name,
		progress: progress.New(log.Origin().Region, rand.Uint64(), log.Replication.ShouldReplicate),
		sent:     map[string]sentUpdate{},
	}
}

// successor returns a new replicatedSubscription for a name that has no live one. Nothing else can see it until it has
// been saved and installed.
func (subs *Subscriptions) successor(name string) (*replicatedSubscription, error) {
	sub, former := subs.newSubscription(name), subs.lookup(name)
	if former == nil {
		return sub, nil
	}
	former.Lock()
	defer former.Unlock()
	former.cursor = nil // or it could take acks that are its successor's
	return sub, sub.progress.Restore(former.progress.State().Append(nil))
}

func (subs *Subscriptions) install(sub *replicatedSubscription) {
	subs.mu.Lock()
	subs.byName[sub.name] = sub
	if subs.peers != nil {
		sub.Lock()
		sub.progress.SetPeers(subs.peers)
		sub.Unlock()
	}
	subs.mu.Unlock()
	subs.updatePaused()
	subs.wakeUp()
}

func (subs *Subscriptions) lookup(name string) *replicatedSubscription {
	subs.mu.Lock()
	defer subs.mu.Unlock()
	return subs.byName[name]
}

// lookupOrNew does not install a new one.
func (subs *Subscriptions) lookupOrNew(name string) *replicatedSubscription {
	if sub := subs.lookup(name); sub != nil {
		return sub
	}
	return subs.newSubscription(name)
}

func (subs *Subscriptions) all() []*replicatedSubscription {
	subs.mu.Lock()
	defer subs.mu.Unlock()
	return slices.Collect(maps.Values(subs.byName))
}

func (subs *Subscriptions) peerRegions() []string {
	subs.mu.Lock()
	defer subs.mu.Unlock()
	return subs.peers
}

// each changes every subscription's state, and then does what follows.
func (subs *Subscriptions) each(change func(*progress.Subscription)) {
	replicated := subs.all()
	for _, sub := range replicated {
		sub.Lock()
		change(sub.progress)
		sub.Unlock()
	}
	if len(replicated) > 0 {
		subs.updatePaused()
		subs.wakeUp()
	}
}

func (subs *Subscriptions) setPeers(regions []string) {
	subs.mu.Lock()
	subs.peers = append([]string{}, regions...)
	subs.mu.Unlock()
	subs.each(func(s *progress.Subscription) { s.SetPeers(regions) })
}

// resync tells a peer everything again, since it may have lost it.
func (subs *Subscriptions) resync(region string) {
	subs.each(func(s *progress.Subscription) { s.Resync(region) })
}

func (subs *Subscriptions) updatePaused() {
	subs.mu.Lock()
	defer subs.mu.Unlock()
	var next pausedPeers
	for _, sub := range subs.byName {
		sub.Lock()
		next.everyone = next.everyone || (subs.peers == nil && sub.progress.Live())
		for _, region := range subs.peers {
			if !sub.progress.PeerStatus(region).HasSubscription && !slices.Contains(next.regions, region) {
				next.regions = append(next.regions, region)
			}
		}
		sub.Unlock()
	}
	if next.everyone || len(next.regions) > 0 {
		subs.paused.Store(&next)
	} else {
		subs.paused.Store(nil)
	}
}

// isPaused does not block.
func (subs *Subscriptions) isPaused(region string) bool {
	g := subs.paused.Load()
	return g != nil && (g.everyone || slices.Contains(g.regions, region))
}

// Replicate makes a durable subscription replicated, from where its cursor is. The caller holds the subscription lock.
func (subs *Subscriptions) Replicate(ctx context.Context, cursor *storage.Cursor) error {
	if subs.lookup(cursor.Name()).live() {
		return nil
	}
	sub, err := subs.successor(cursor.Name())
	if err != nil {
		return err
	}
	if subs.lookup(sub.name) != nil {
		// A peer that missed the end still has the former subscription's properties, which must not come back.
		held := cursor.Attributes()
		cursor.MergeAttributes(held.WithProperties(subs.topic.log.Origin().Region, held.Get().Properties))
	}
	// Even if the write fails, the cursor has its replicated state and will be written again.
	defer subs.install(sub)
	return cursor.SetReplicated(ctx, sub, func() {
		sub.cursor = cursor
		sub.progress.Create(time.Now(), cursor.StartPosition(), cursor.Consumed())
		sub.progress.SetPartitions(int(subs.partitions.Load()))
	})
}

// Count returns how many subscriptions are replicated, or still have a tombstone.
func (subs *Subscriptions) Count() int {
	subs.mu.Lock()
	defer subs.mu.Unlock()
	return len(subs.byName)
}

func (subs *Subscriptions) Replicated(name string) bool { return subs.lookup(name).live() }

// Confirmed reports whether some peer has confirmed, since the topic was loaded, that it has a subscription.
func (subs *Subscriptions) Confirmed(name string) bool {
	sub := subs.lookup(name)
	return sub.live() && slices.ContainsFunc(subs.peerRegions(), func(region string) bool { return sub.peerStatus(region).HasSubscription })
}

type AckStatus = progress.PeerStatus

// AckStatuses says how far each peer is with a subscription. It returns nil unless that is replicated.
func (subs *Subscriptions) AckStatuses(name string) map[string]AckStatus {
	sub := subs.lookup(name)
	if !sub.live() {
		return nil
	}
	statuses := map[string]AckStatus{}
	for _, region := range subs.peerRegions() {
		status := sub.peerStatus(region)
		if !subs.topic.service.links.Up(region) {
			status.Waiting = "the link to " + region + " is down"
		}
		statuses[region] = status
	}
	return statuses
}

func (sub *replicatedSubscription) peerStatus(region string) progress.PeerStatus {
	sub.Lock()
	defer sub.Unlock()
	sub.takeAcks()
	return sub.progress.PeerStatus(region)
}

func (t *Topic) Subscriptions() *Subscriptions { return t.subscriptions }

// AcksCaughtUp reports whether a peer has durably confirmed the present state of every
// replicated subscription, and every unsubscribe. It does no I/O.
func (t *Topic) AcksCaughtUp(region string) bool {
	return !slices.ContainsFunc(t.subscriptions.all(), func(sub *replicatedSubscription) bool { return !sub.peerStatus(region).CaughtUp })
}
