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
	// Turn waits until nothing else makes, moves, joins or deletes a subscription.
	Turn(ctx context.Context) (end func(), err error)
	// Acked says that a subscription's cursor has taken acks from another region.
	Acked(name string)
	// Extend has another partition of the topic Inherit a subscription's state.
	Extend(ctx context.Context, partition int, name string, state []byte) error

	// The rest are called only during a turn.

	// Claim returns the cursor of a durable subscription. If there is none, it frees the name and returns nil.
	Claim(ctx context.Context, name string) (*storage.Cursor, error)
	// Adopt serves a new cursor as a subscription.
	Adopt(*storage.Cursor) error
	// Evict closes a subscription's consumers, and reports whether it had any.
	Evict(name string) bool
	// Remove deletes a subscription.
	Remove(ctx context.Context, name string) error
	// Kept says that a subscription stays, as a local one, for messages that the region which unsubscribed had not seen.
	Kept(ctx context.Context, name, by string)
}

// Subscriptions keeps a topic's replicated subscriptions the same in every region. The decisions are
// package progress's. It has a goroutine only while a peer within reach has something to confirm.
//
// Locks are taken in this order: the host's turn, mu, a follower's.
type Subscriptions struct {
	topic *Topic
	tasks *tasks.Group
	// gate is nil unless some peer has yet to learn of a subscription.
	gate atomic.Pointer[gate]
	// acked has the highest number of each origin that a state has named. Only the goroutine raises it.
	acked atomic.Pointer[storage.Marks]

	mu        sync.Mutex
	followers map[string]*follower
	// peers is nil until they are known.
	peers []string

	mailbox
	growth
	// nodes has the node at which each peer last answered. Only the goroutine uses it.
	nodes map[string]string
}

// gate names the peers that are sent no entries and told no marks. Either could let them release
// a message which a subscription needs.
type gate struct {
	everyone bool
	regions  []string
}

// follower is one replicated subscription, or the memory of its end. It is its cursor's companion.
type follower struct {
	owner *Subscriptions
	name  string

	sync.Mutex
	progress *progress.Subscription
	// cursor is nil once an end has been acted on.
	cursor *storage.Cursor
	// farewell is the end as it is saved, or nil until it is.
	farewell []byte
	// sent has the last flight to each peer.
	sent map[string]uint64
}

func (f *follower) Stirred() { f.owner.stir() }

func (f *follower) Encode(whole bool) []byte {
	f.takeAcks()
	return f.progress.Encode(whole)
}

func (f *follower) Seeking(to storage.Place) {
	if f.takeAcks(); f.progress.Live() {
		f.progress.Seek(time.Now(), to)
		f.Stirred()
	}
}

// takeAcks brings the state up to the cursor. f is locked.
func (f *follower) takeAcks() {
	f.progress.Age(time.Now(), f.owner.topic.service.links.Up)
	if f.cursor != nil {
		f.progress.Ack(f.cursor.TakeAcks())
	}
}

func (f *follower) live() bool {
	if f == nil {
		return false
	}
	f.Lock()
	defer f.Unlock()
	return f.progress.Live()
}

// newSubscriptions takes up what a log has saved.
func newSubscriptions(t *Topic) *Subscriptions {
	a := &Subscriptions{topic: t, tasks: tasks.NewGroup(), followers: map[string]*follower{}, nodes: map[string]string{}}
	for _, cursor := range t.log.Cursors() {
		records := cursor.SavedCompanion()
		if len(records) == 0 {
			continue
		}
		f := a.newFollower(cursor.Name())
		if err := f.progress.Restore(records...); err != nil {
			// It is a local subscription until a peer or a consumer says otherwise, which loses nothing.
			t.service.logger.Error("a subscription is no longer replicated", "topic", t.name, "subscription", f.name, "error", err)
			continue
		}
		f.cursor, a.followers[f.name] = cursor, f
		cursor.Rejoin(f)
		cursor.Apply(f.progress.State().Done())
	}
	if err := a.loadFarewells(); err != nil {
		t.service.logger.Error("a topic has forgotten which subscriptions have ended", "topic", t.name, "error", err)
	}
	for _, f := range a.followers {
		a.noteAcked(f.progress.State().Start, f.progress.State().Acks)
	}
	a.setGate()
	return a
}

func (a *Subscriptions) newFollower(name string) *follower {
	log := a.topic.log
	return &follower{owner: a, name: name, progress: progress.New(log.Origin().Region, rand.Uint64(), log.Owed), sent: map[string]uint64{}}
}

// successor returns a follower for a subscription that is not live. It is out of sight until it has been saved.
func (a *Subscriptions) successor(name string) (*follower, error) {
	f, former := a.newFollower(name), a.follower(name)
	if former == nil {
		return f, nil
	}
	former.Lock()
	defer former.Unlock()
	former.cursor = nil // or it could take acks that are its successor's
	return f, f.progress.Restore(former.progress.State().Append(nil))
}

func (a *Subscriptions) install(f *follower) {
	a.mu.Lock()
	if a.followers[f.name] = f; a.peers != nil {
		f.Lock()
		f.progress.SetPeers(a.peers)
		f.Unlock()
	}
	a.mu.Unlock()
	a.setGate()
	a.stir()
}

func (a *Subscriptions) follower(name string) *follower {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.followers[name]
}

func (a *Subscriptions) all() (followers []*follower, peers []string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Values(a.followers)), a.peers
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
		a.setGate()
		a.stir()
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

// setGate works out which peers have yet to learn of a subscription.
func (a *Subscriptions) setGate() {
	a.mu.Lock()
	var next gate
	for _, f := range a.followers {
		f.Lock()
		next.everyone = next.everyone || (a.peers == nil && f.progress.Live())
		for _, region := range a.peers {
			if !f.progress.Standing(region).Introduced && !slices.Contains(next.regions, region) {
				next.regions = append(next.regions, region)
			}
		}
		f.Unlock()
	}
	if next.everyone || len(next.regions) > 0 {
		a.gate.Store(&next)
	} else {
		a.gate.Store(nil)
	}
	a.mu.Unlock()
}

// introduced reports whether a peer is known to have every replicated subscription. It does not block.
func (a *Subscriptions) introduced(region string) bool {
	g := a.gate.Load()
	return g == nil || (!g.everyone && !slices.Contains(g.regions, region))
}

// Replicate makes a durable subscription replicated, from where its cursor is. The caller has the host's turn.
func (a *Subscriptions) Replicate(ctx context.Context, cursor *storage.Cursor) error {
	if a.follower(cursor.Name()).live() {
		return nil
	}
	f, err := a.successor(cursor.Name())
	if err != nil {
		return err
	}
	// Even if the write fails, the cursor has its companion and will be written again.
	defer a.install(f)
	return cursor.Rearrange(ctx, f, func() {
		f.cursor = cursor
		f.progress.Create(time.Now(), cursor.Began(), cursor.Consumed())
		f.progress.Cover(int(a.partitions.Load()))
	})
}

// Replicated reports whether a subscription is.
func (a *Subscriptions) Replicated(name string) bool { return a.follower(name).live() }

// Confirmed reports whether some peer has confirmed, since the topic was loaded, that it has a subscription.
func (a *Subscriptions) Confirmed(name string) bool {
	a.mu.Lock()
	f, peers := a.followers[name], a.peers
	a.mu.Unlock()
	return f.live() && slices.ContainsFunc(peers, func(region string) bool { return f.standing(region).Introduced })
}

// AckStanding is how far one peer is with a subscription's acks.
type AckStanding struct {
	// Level says that the peer has durably confirmed the present state.
	Level bool
	// Synced is when the last state that it confirmed was the present one. It is
	// zero if the peer has confirmed none since the topic was loaded.
	Synced time.Time
	// Waiting says what holds the rest up, if anything does.
	Waiting string
}

// Standings says how far each peer is with a subscription. It returns nil unless that is replicated.
func (a *Subscriptions) Standings(name string) map[string]AckStanding {
	a.mu.Lock()
	f, peers := a.followers[name], a.peers
	a.mu.Unlock()
	if !f.live() {
		return nil
	}
	standings := make(map[string]AckStanding, len(peers))
	for _, region := range peers {
		s := f.standing(region)
		if !a.topic.service.links.Up(region) {
			s.Waiting = "the link to " + region + " is down"
		}
		standings[region] = AckStanding{Level: s.Level, Synced: s.Synced, Waiting: s.Waiting}
	}
	return standings
}

func (f *follower) standing(region string) progress.Standing {
	f.Lock()
	defer f.Unlock()
	f.takeAcks()
	return f.progress.Standing(region)
}

// Subscriptions returns the part of the topic that replicates acks.
func (t *Topic) Subscriptions() *Subscriptions { return t.subscriptions }

// AcksLevel reports whether a peer has durably confirmed the present state of every
// replicated subscription, and every unsubscribe. It does no I/O.
func (t *Topic) AcksLevel(region string) bool {
	followers, _ := t.subscriptions.all()
	return !slices.ContainsFunc(followers, func(f *follower) bool { return !f.standing(region).Level })
}
