package replicator

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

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

	// The rest are called only during a turn.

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

// Subscriptions keeps a topic's replicated subscriptions the same in every region. The decisions are
// package progress's. It has a goroutine only while a peer within reach has something to confirm.
//
// Locks are taken in this order: the host's turn, mu, a follower's.
type Subscriptions struct {
	topic *Topic
	tasks *tasks.Group
	// paused is nil unless some peer has yet to learn of a subscription.
	paused atomic.Pointer[pausedPeers]
	// acked has the highest number of each origin that a state has named. Only the goroutine raises it.
	acked atomic.Pointer[storage.Marks]

	mu     sync.Mutex
	byName map[string]*replicatedSubscription
	// peers is nil until they are known.
	peers []string

	mailbox
	partitionGrowth
	// nodes has the node at which each peer last answered. Only the goroutine uses it.
	nodes map[string]string
}

// pausedPeers names the peers that are sent no entries and told no marks. Either could let them release
// a message which a subscription needs.
type pausedPeers struct {
	everyone bool
	regions  []string
}

// replicatedSubscription is one replicated subscription, or the memory of its end. It is its cursor's companion.
type replicatedSubscription struct {
	owner *Subscriptions
	name  string

	sync.Mutex
	progress *progress.Subscription
	// cursor is nil once an end has been acted on.
	cursor *storage.Cursor
	// tombstone is the end as it is saved, or nil until it is.
	tombstone []byte
	// sent has the last flight to each peer.
	sent map[string]uint64
}

func (f *replicatedSubscription) CursorChanged() { f.owner.wakeUp() }

func (f *replicatedSubscription) Encode(whole bool) []byte {
	f.takeAcks()
	return f.progress.Encode(whole)
}

func (f *replicatedSubscription) Seeking(to storage.GlobalPosition) {
	f.takeAcks()
	if f.progress.Live() {
		f.progress.Seek(time.Now(), to)
		f.CursorChanged()
	}
}

// takeAcks brings the state up to the cursor. f is locked.
func (f *replicatedSubscription) takeAcks() {
	f.progress.RefreshSynced(time.Now(), f.owner.topic.service.links.Up)
	if f.cursor != nil {
		f.progress.Ack(f.cursor.TakeAcks())
	}
}

func (f *replicatedSubscription) live() bool {
	if f == nil {
		return false
	}
	f.Lock()
	defer f.Unlock()
	return f.progress.Live()
}

// newSubscriptions takes up what a log has saved.
func newSubscriptions(t *Topic) *Subscriptions {
	a := &Subscriptions{topic: t, tasks: tasks.NewGroup(), byName: map[string]*replicatedSubscription{}, nodes: map[string]string{}}
	for _, cursor := range t.log.Cursors() {
		records := cursor.SavedReplicatedState()
		if len(records) == 0 {
			continue
		}
		f := a.newSubscription(cursor.Name())
		if err := f.progress.Restore(records...); err != nil {
			// It is a local subscription until a peer or a consumer says otherwise, which loses nothing.
			t.service.logger.Error("a subscription is no longer replicated", "topic", t.name, "subscription", f.name, "error", err)
			continue
		}
		f.cursor, a.byName[f.name] = cursor, f
		cursor.AttachReplicatedState(f)
		cursor.ApplyRemoteAcks(f.progress.State().Done())
	}
	if err := a.loadTombstones(); err != nil {
		t.service.logger.Error("a topic has forgotten which subscriptions have ended", "topic", t.name, "error", err)
	}
	for _, f := range a.byName {
		a.recordAcked(f.progress.State().Start, f.progress.State().Acks)
	}
	a.updatePaused()
	return a
}

func (a *Subscriptions) newSubscription(name string) *replicatedSubscription {
	log := a.topic.log
	return &replicatedSubscription{owner: a, name: name, progress: progress.New(log.Origin().Region, rand.Uint64(), log.ShouldReplicate), sent: map[string]uint64{}}
}

// successor returns a follower for a subscription that is not live. It is out of sight until it has been saved.
func (a *Subscriptions) successor(name string) (*replicatedSubscription, error) {
	f, former := a.newSubscription(name), a.lookup(name)
	if former == nil {
		return f, nil
	}
	former.Lock()
	defer former.Unlock()
	former.cursor = nil // or it could take acks that are its successor's
	return f, f.progress.Restore(former.progress.State().Append(nil))
}

func (a *Subscriptions) install(f *replicatedSubscription) {
	a.mu.Lock()
	a.byName[f.name] = f
	if a.peers != nil {
		f.Lock()
		f.progress.SetPeers(a.peers)
		f.Unlock()
	}
	a.mu.Unlock()
	a.updatePaused()
	a.wakeUp()
}

func (a *Subscriptions) lookup(name string) *replicatedSubscription {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.byName[name]
}

func (a *Subscriptions) all() (followers []*replicatedSubscription, peers []string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Values(a.byName)), a.peers
}

// each changes every subscription's state, and then does what follows.
func (a *Subscriptions) each(change func(*progress.Subscription)) {
	followers, _ := a.all()
	for _, f := range followers {
		f.Lock()
		change(f.progress)
		f.Unlock()
	}
	if len(followers) > 0 {
		a.updatePaused()
		a.wakeUp()
	}
}

func (a *Subscriptions) setPeers(regions []string) {
	a.mu.Lock()
	a.peers = append([]string{}, regions...)
	a.mu.Unlock()
	a.each(func(s *progress.Subscription) { s.SetPeers(regions) })
}

// resync tells a peer everything again, since it may have lost it.
func (a *Subscriptions) resync(region string) {
	a.each(func(s *progress.Subscription) { s.Resync(region) })
}

// updatePaused works out which peers have yet to learn of a subscription.
func (a *Subscriptions) updatePaused() {
	a.mu.Lock()
	var next pausedPeers
	for _, f := range a.byName {
		f.Lock()
		next.everyone = next.everyone || (a.peers == nil && f.progress.Live())
		for _, region := range a.peers {
			if !f.progress.PeerStatus(region).HasSubscription && !slices.Contains(next.regions, region) {
				next.regions = append(next.regions, region)
			}
		}
		f.Unlock()
	}
	if next.everyone || len(next.regions) > 0 {
		a.paused.Store(&next)
	} else {
		a.paused.Store(nil)
	}
	a.mu.Unlock()
}

// confirmedBy reports whether a peer is known to have every replicated subscription. It does not block.
func (a *Subscriptions) confirmedBy(region string) bool {
	g := a.paused.Load()
	return g == nil || (!g.everyone && !slices.Contains(g.regions, region))
}

// Replicate makes a durable subscription replicated, from where its cursor is. The caller has the host's turn.
func (a *Subscriptions) Replicate(ctx context.Context, cursor *storage.Cursor) error {
	if a.lookup(cursor.Name()).live() {
		return nil
	}
	f, err := a.successor(cursor.Name())
	if err != nil {
		return err
	}
	// Even if the write fails, the cursor has its companion and will be written again.
	defer a.install(f)
	return cursor.SetReplicated(ctx, f, func() {
		f.cursor = cursor
		f.progress.Create(time.Now(), cursor.StartPosition(), cursor.Consumed())
		f.progress.SetPartitions(int(a.partitions.Load()))
	})
}

// Replicated reports whether a subscription is.
func (a *Subscriptions) Replicated(name string) bool { return a.lookup(name).live() }

// Confirmed reports whether some peer has confirmed, since the topic was loaded, that it has a subscription.
func (a *Subscriptions) Confirmed(name string) bool {
	a.mu.Lock()
	f, peers := a.byName[name], a.peers
	a.mu.Unlock()
	return f.live() && slices.ContainsFunc(peers, func(region string) bool { return f.peerStatus(region).HasSubscription })
}

// AckStatus is how far one peer is with a subscription's acks.
type AckStatus struct {
	// CaughtUp says that the peer has durably confirmed the present state.
	CaughtUp bool
	// Synced is when the last state that it confirmed was the present one. It is
	// zero if the peer has confirmed none since the topic was loaded.
	Synced time.Time
	// Waiting says what holds the rest up, if anything does.
	Waiting string
}

// AckStatuses says how far each peer is with a subscription. It returns nil unless that is replicated.
func (a *Subscriptions) AckStatuses(name string) map[string]AckStatus {
	a.mu.Lock()
	f, peers := a.byName[name], a.peers
	a.mu.Unlock()
	if !f.live() {
		return nil
	}
	standings := make(map[string]AckStatus, len(peers))
	for _, region := range peers {
		s := f.peerStatus(region)
		if !a.topic.service.links.Up(region) {
			s.Waiting = "the link to " + region + " is down"
		}
		standings[region] = AckStatus{CaughtUp: s.CaughtUp, Synced: s.Synced, Waiting: s.Waiting}
	}
	return standings
}

func (f *replicatedSubscription) peerStatus(region string) progress.PeerStatus {
	f.Lock()
	defer f.Unlock()
	f.takeAcks()
	return f.progress.PeerStatus(region)
}

// Subscriptions returns the part of the topic that replicates acks.
func (t *Topic) Subscriptions() *Subscriptions { return t.subscriptions }

// AcksCaughtUp reports whether a peer has durably confirmed the present state of every
// replicated subscription, and every unsubscribe. It does no I/O.
func (t *Topic) AcksCaughtUp(region string) bool {
	followers, _ := t.subscriptions.all()
	return !slices.ContainsFunc(followers, func(f *replicatedSubscription) bool { return !f.peerStatus(region).CaughtUp })
}
