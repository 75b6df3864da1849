package topic

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

// What a failover needs to know of a topic in each region, and what it hands from one to the other.

// Standing describes a topic to the leader of a move. Numbers are by origin.
type Standing struct {
	Clients       []Attached                      `json:"clients,omitempty"`
	Subscriptions map[string]SubscriptionStanding `json:"subscriptions,omitempty"` // the durable ones
	// Outstanding says that some consumer holds a message which it has not acked.
	Outstanding bool `json:"outstanding,omitempty"`

	// Copied says that the topic is replicated to the peer, and Level that the peer has all its entries and acks.
	Copied  bool   `json:"copied,omitempty"`
	Level   bool   `json:"level,omitempty"`
	Backlog int64  `json:"backlog,omitempty"`
	Waiting string `json:"waiting,omitempty"`

	// RemoteAcks is how many peers a receipt needs, and Reachable names those that take copies now.
	RemoteAcks int      `json:"remoteAcks,omitempty"`
	Reachable  []string `json:"reachable,omitempty"`
	// Unconfirmed says that too few peers hold a deduplicated message. The topic is not level until
	// they do, since a node of version 1 that inherits its sequence id answers a resend at once.
	Unconfirmed bool `json:"unconfirmed,omitempty"`

	// Each region terminates and compacts for itself.
	Terminated bool `json:"terminated,omitempty"`
	Compacted  bool `json:"compacted,omitempty"`

	// Released has the highest number that the log no longer keeps.
	Released map[string]uint64 `json:"released,omitempty"`
	// Refusal says why the topic takes no producers.
	Refusal string  `json:"refusal,omitempty"`
	Room    Room    `json:"room,omitzero"`
	Schemas []int64 `json:"schemas,omitempty"`
	Legacy  Legacy  `json:"legacy,omitzero"`
}

// SubscriptionStanding describes a durable subscription.
type SubscriptionStanding struct {
	Replicated bool `json:"replicated,omitempty"`
	// Passed has the number up to which it needs no message any more.
	Passed map[string]uint64 `json:"passed,omitempty"`
}

// Attached is a producer, a consumer or a reader.
type Attached struct {
	Producer     string `json:"producer,omitempty"`
	Subscription string `json:"subscription,omitempty"`
	Reader       bool   `json:"reader,omitempty"`
	// Mode is a consumer's. Sole says that a client shares its topic or subscription with nobody.
	Mode dispatch.Mode `json:"mode,omitempty"`
	Sole bool          `json:"sole,omitempty"`
	Pass auth.Pass     `json:"pass"`
}

func (a Attached) String() string {
	if a.Subscription == "" {
		return fmt.Sprintf("producer %q", a.Producer)
	}
	return fmt.Sprintf("the %v consumer of subscription %q", a.Mode, a.Subscription)
}

// Clashes reports whether two clients could not both be attached in one region.
func (a Attached) Clashes(b Attached) bool {
	return a.Subscription == b.Subscription && (a.Sole || b.Sole || a.Mode != b.Mode || a.Subscription == "" && a.Producer == b.Producer)
}

// Room is how many clients a topic takes. Zero is no limit.
type Room struct {
	Producers       int `json:"producers,omitempty"`
	Consumers       int `json:"consumers,omitempty"`
	PerSubscription int `json:"perSubscription,omitempty"`
}

// Exceeded says which limit the clients would be beyond, if any.
func (r Room) Exceeded(clients []Attached) string {
	counts, most := map[string]int{}, 0
	for _, c := range clients {
		if counts[c.Subscription]++; c.Subscription != "" {
			most = max(most, counts[c.Subscription])
		}
	}
	switch producers := counts[""]; {
	case reached(producers-1, r.Producers):
		return fmt.Sprintf("takes %d producers, and would have %d", r.Producers, producers)
	case reached(len(clients)-producers-1, r.Consumers):
		return fmt.Sprintf("takes %d consumers, and would have %d", r.Consumers, len(clients)-producers)
	case reached(most-1, r.PerSubscription):
		return fmt.Sprintf("takes %d consumers on a subscription, and would have %d", r.PerSubscription, most)
	}
	return ""
}

// Legacy is what a topic's producers rely on, and its entries do not carry to other regions.
type Legacy struct {
	Epoch uint64 `json:"epoch,omitempty"`
	// Produced has each producer's last sequence id. It is filled only once the topic is vacated.
	Produced map[string]int64 `json:"produced,omitempty"`
	// Highest has the highest id inside a producer's last batches, where their SENDs did not show it.
	Highest map[string]int64 `json:"highest,omitempty"`
	// Published has the publish time of each producer's last message. Version 1 leaves it out.
	Published map[string]int64 `json:"published,omitempty"`
	// Running has the last sequence id, or -1, of each producer that is attached. Such a client goes on
	// counting whatever it is told, and a node of version 1 would drop its messages up to a higher id under its name.
	Running map[string]int64 `json:"running,omitempty"`
}

// Review brings a namespace's topics in line with the catalog as it is now, and may then vacate them.
func (r *Registry) Review(namespace names.Namespace, vacate bool) {
	r.resolveAll(func(name names.Topic) bool { return name.Namespace == namespace })
	for _, t := range r.Loaded() {
		if vacate && t.name.Namespace == namespace {
			t.Vacate()
		}
	}
}

// Standing describes the topic, and how far a peer is behind it.
func (t *Topic) Standing(peer string, vacated bool) Standing {
	r := t.rules.Load()
	s := Standing{
		Subscriptions: map[string]SubscriptionStanding{}, Copied: slices.Contains(r.peers, peer),
		Released: byOrigin(t.log.Released()), Legacy: Legacy{Epoch: t.Epoch(), Running: map[string]int64{}},
		Room: Room{r.maxProducers, r.maxConsumers, r.maxConsumersPerSubscription}, RemoteAcks: t.remoteAcks(r), Terminated: t.terminated(),
	}
	_, s.Compacted = t.log.CompactedInfo()
	if err := t.refusesProducers(); err != nil {
		s.Refusal = err.Error()
	}
	t.mu.Lock()
	for _, p := range t.producers {
		s.Clients = append(s.Clients, Attached{Producer: p.Name, Sole: p.Access != Shared, Pass: p.Client.Pass})
	}
	subs, writing := maps.Clone(t.subs), len(t.producers)+t.access.leaving > 0
	t.mu.Unlock()
	if r.deduplicate {
		for _, producer := range s.Clients {
			s.Legacy.Running[producer.Producer] = t.log.LastProduced(producer.Producer)
		}
		// With too few peers on its list the topic refuses every send, resends included.
		held, never := t.replica.Holders().Confirm(replicator.Claim{Through: t.log.End().Sequence, Duplicate: true}, s.RemoteAcks)
		s.Unconfirmed = !held && never == nil
	}
	for name, sub := range subs {
		stats := sub.Stats(time.Now())
		for _, c := range stats.Consumers {
			s.Clients = append(s.Clients, Attached{
				Subscription: name, Reader: !sub.cursor.Durable(), Mode: stats.Mode, Sole: stats.Mode == dispatch.Exclusive, Pass: c.Client.Pass,
			})
		}
		if sub.cursor.Durable() {
			passed := sub.cursor.Passed()
			for origin, floor := range sub.cursor.Consumed().Floors() {
				passed[origin] = max(passed[origin], floor)
			}
			s.Subscriptions[name] = SubscriptionStanding{Replicated: t.replica.Subscriptions().Replicated(name), Passed: byOrigin(passed)}
			s.Outstanding = s.Outstanding || sub.Outstanding()
		}
	}
	peers := t.replica.Stats()
	for region, stats := range peers {
		if s.RemoteAcks > 0 && stats.Connected {
			s.Reachable = append(s.Reachable, region)
		}
	}
	if s.Copied {
		s.Backlog, s.Waiting = peers[peer].Backlog, peers[peer].Waiting
		s.Level = (!vacated || !writing && !s.Unconfirmed) && t.replica.Level(peer) && t.replica.AcksLevel(peer)
	}
	if vacated {
		s.Legacy.Produced, s.Legacy.Highest, s.Legacy.Published = t.log.Produced(), t.highestProduced(), t.log.PublishTimes()
	}
	return s
}

// highestProduced is quick, since a move waits for it. What it has opened stays known for the next call.
func (t *Topic) highestProduced() map[string]int64 {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	return t.log.HighestProduced(ctx)
}

func byOrigin(marks storage.Marks) map[string]uint64 {
	numbers := make(map[string]uint64, len(marks))
	for origin, mark := range marks {
		numbers[originKey(origin)] = mark
	}
	return numbers
}

// ReplicateSubscriptions has all durable subscriptions replicated but the named ones.
func (t *Topic) ReplicateSubscriptions(ctx context.Context, except []string) error {
	if len(t.rules.Load().peers) == 0 {
		return nil
	}
	for _, sub := range *t.listeners.Load() {
		if name := sub.cursor.Name(); sub.cursor.Durable() && !slices.Contains(except, name) {
			if err := t.SetReplicated(ctx, name, true); err != nil && CodeOf(err) != NotFound {
				return err
			}
		}
	}
	return nil
}

// Inherit takes over another region's legacy, durably. It takes the sequence ids of the names that last ran
// there, and leaves alone those of the producers that are attached here.
func (t *Topic) Inherit(ctx context.Context, legacy Legacy) error {
	changed, ours := map[string]int64{}, t.log.PublishTimes()
	for name, last := range legacy.Produced {
		published, timed := legacy.Published[name]
		if higher := last > t.log.LastProduced(name); published > ours[name] || higher && (!timed || published == ours[name]) {
			changed[name] = last
		}
	}
	t.mu.Lock()
	maps.DeleteFunc(changed, func(name string, _ int64) bool { return t.producers[name] != nil })
	t.mu.Unlock()

	// Sequence ids are derived from the log, so each becomes an entry that holds nothing else.
	outcomes, appender := make(chan error, len(changed)), t.log.NewAppender()
	for name, last := range changed {
		highest, hidden := legacy.Highest[name]
		if !hidden {
			highest = last
		}
		note := storage.SequenceNote(name, last, highest, legacy.Published[name])
		appender.Append(note, func(_ storage.Position, err error) { outcomes <- err })
	}
	for range len(changed) {
		select {
		case err := <-outcomes:
			if err != nil {
				return refuse(Unavailable, "storing the sequence ids of the producers of %s: %v", t.name, err)
			}
		case <-ctx.Done():
			return refuse(Unavailable, "storing the sequence ids of the producers of %s: %v", t.name, ctx.Err())
		}
	}
	return t.raiseEpoch(ctx, legacy.Epoch)
}
