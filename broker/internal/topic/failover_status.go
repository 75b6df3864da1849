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

// FailoverStatus describes a topic to the node that drives a move. Its maps of sequence numbers are keyed by origin.
type FailoverStatus struct {
	Clients       []AttachedClient              `json:"clients,omitempty"`
	Subscriptions map[string]SubscriptionStatus `json:"subscriptions,omitempty"` // the durable ones
	// Outstanding says that some consumer holds a message which it has not acked.
	Outstanding bool `json:"outstanding,omitempty"`

	// Replicated says that the topic is replicated to the peer, and CaughtUp that the peer has all its entries and
	// acks. Once the clients are disconnected, that leaves out what other regions have sent since.
	Replicated bool   `json:"copied,omitempty"`
	CaughtUp   bool   `json:"level,omitempty"`
	Backlog    int64  `json:"backlog,omitempty"`
	Waiting    string `json:"waiting,omitempty"`

	// RemoteAcks is how many peers a receipt needs, and Reachable names those that take copies now.
	RemoteAcks int      `json:"remoteAcks,omitempty"`
	Reachable  []string `json:"reachable,omitempty"`
	// Unconfirmed says that too few peers hold a deduplicated message. The topic is not caught up until they do, since
	// a node of version 1 that inherits its sequence id answers a resend at once.
	Unconfirmed bool `json:"unconfirmed,omitempty"`

	// Each region terminates and compacts for itself.
	Terminated bool `json:"terminated,omitempty"`
	Compacted  bool `json:"compacted,omitempty"`

	// Released has the highest number that the log no longer keeps.
	Released map[string]uint64 `json:"released,omitempty"`
	// Refusal says why the topic takes no producers.
	Refusal  string           `json:"refusal,omitempty"`
	Limits   ClientLimits     `json:"room,omitzero"`
	Schemas  []int64          `json:"schemas,omitempty"`
	Handover ProducerHandover `json:"legacy,omitzero"`
}

// SubscriptionStatus describes a durable subscription.
type SubscriptionStatus struct {
	Replicated bool `json:"replicated,omitempty"`
	// Passed has the number up to which it needs no message any more.
	Passed map[string]uint64 `json:"passed,omitempty"`
}

// AttachedClient is a producer, a consumer or a reader.
type AttachedClient struct {
	Producer     string `json:"producer,omitempty"`
	Subscription string `json:"subscription,omitempty"`
	Reader       bool   `json:"reader,omitempty"`
	// Mode is a consumer's. Exclusive says that a client shares its topic or subscription with nobody.
	Mode      dispatch.Mode `json:"mode,omitempty"`
	Exclusive bool          `json:"sole,omitempty"`
	Pass      auth.Login    `json:"pass"`
}

func (a AttachedClient) String() string {
	if a.Subscription == "" {
		return fmt.Sprintf("producer %q", a.Producer)
	}
	return fmt.Sprintf("the %v consumer of subscription %q", a.Mode, a.Subscription)
}

// ConflictsWith reports whether two clients could not both be attached in one region.
func (a AttachedClient) ConflictsWith(b AttachedClient) bool {
	sameProducer := a.Subscription == "" && a.Producer == b.Producer
	return a.Subscription == b.Subscription && (a.Exclusive || b.Exclusive || a.Mode != b.Mode || sameProducer)
}

// ClientLimits is how many clients a topic takes. Zero is no limit.
type ClientLimits struct {
	Producers       int `json:"producers,omitempty"`
	Consumers       int `json:"consumers,omitempty"`
	PerSubscription int `json:"perSubscription,omitempty"`
}

// Exceeded says which limit the clients would be beyond, if any.
func (r ClientLimits) Exceeded(clients []AttachedClient) string {
	counts, most := map[string]int{}, 0
	for _, c := range clients {
		counts[c.Subscription]++
		if c.Subscription != "" {
			most = max(most, counts[c.Subscription])
		}
	}
	switch producers := counts[""]; {
	case limitReached(producers-1, r.Producers):
		return fmt.Sprintf("takes %d producers, and would have %d", r.Producers, producers)
	case limitReached(len(clients)-producers-1, r.Consumers):
		return fmt.Sprintf("takes %d consumers, and would have %d", r.Consumers, len(clients)-producers)
	case limitReached(most-1, r.PerSubscription):
		return fmt.Sprintf("takes %d consumers on a subscription, and would have %d", r.PerSubscription, most)
	}
	return ""
}

// ProducerHandover is the producer state that a failover carries to the target region, because replication does not.
type ProducerHandover struct {
	Epoch uint64 `json:"epoch,omitempty"`
	// Produced has each producer's last sequence id. It is filled only once the topic's clients are disconnected.
	Produced map[string]int64 `json:"produced,omitempty"`
	// Highest has the highest id inside a producer's last batches, where their SENDs did not show it.
	Highest map[string]int64 `json:"highest,omitempty"`
	// Published has the publish time of each producer's last message. Version 1 leaves it out.
	Published map[string]int64 `json:"published,omitempty"`
	// Running has the last sequence id, or -1, of each producer that is attached. Such a client goes on
	// counting whatever it is told, and a node of version 1 would drop its messages up to a higher id under its name.
	Running map[string]int64 `json:"running,omitempty"`
}

// RefreshNamespace applies the current catalog to a namespace's loaded topics. With disconnect, it then closes the
// clients that are to move.
func (r *Registry) RefreshNamespace(namespace names.Namespace, disconnect bool) {
	r.resolveAll(func(name names.Topic) bool { return name.Namespace == namespace })
	for _, t := range r.Loaded() {
		if disconnect && t.name.Namespace == namespace {
			t.DisconnectClients()
		}
	}
}

// FailoverStatus describes the topic, and how far a peer is behind it.
func (t *Topic) FailoverStatus(peer string, disconnected bool) FailoverStatus {
	r := t.rules.Load()
	s := FailoverStatus{
		Subscriptions: map[string]SubscriptionStatus{}, Replicated: slices.Contains(r.peers, peer),
		Released: byOrigin(t.log.TrimmedThrough()), Handover: ProducerHandover{Epoch: t.Epoch(), Running: map[string]int64{}},
		Limits:     ClientLimits{r.maxProducers, r.maxConsumers, r.maxConsumersPerSubscription},
		RemoteAcks: t.remoteAcks(r), Terminated: t.terminated(),
	}
	_, s.Compacted = t.log.CompactedInfo()
	if err := t.checkProducersAllowed(); err != nil {
		s.Refusal = err.Error()
	}
	t.mu.Lock()
	for _, p := range t.producers {
		s.Clients = append(s.Clients, AttachedClient{Producer: p.Name, Exclusive: p.Access != Shared, Pass: p.Client.Pass})
	}
	subs, writing := maps.Clone(t.subs), len(t.producers)+t.access.draining > 0
	t.mu.Unlock()
	if r.deduplicate {
		for _, producer := range s.Clients {
			s.Handover.Running[producer.Producer] = t.log.LastSequenceID(producer.Producer)
		}
		// With too few peers on its list the topic refuses every send, resends included.
		held, never := t.replica.PeerMarks().Confirm(replicator.PendingReceipt{
			Through: t.log.End().Sequence, Duplicate: true,
		}, s.RemoteAcks)
		s.Unconfirmed = !held && never == nil
	}
	for name, sub := range subs {
		stats := sub.Stats(time.Now())
		for _, c := range stats.Consumers {
			s.Clients = append(s.Clients, AttachedClient{
				Subscription: name, Reader: !sub.cursor.Durable(), Mode: stats.Mode,
				Exclusive: stats.Mode == dispatch.Exclusive, Pass: c.Client.Pass,
			})
		}
		if sub.cursor.Durable() {
			passed := sub.cursor.ConsumedThrough()
			for origin, floor := range sub.cursor.Consumed().Floors() {
				passed[origin] = max(passed[origin], floor)
			}
			s.Subscriptions[name] = SubscriptionStatus{
				Replicated: t.replica.Subscriptions().Replicated(name), Passed: byOrigin(passed),
			}
			s.Outstanding = s.Outstanding || sub.Outstanding()
		}
	}
	peers := t.replica.Stats()
	for region, stats := range peers {
		if s.RemoteAcks > 0 && stats.Connected {
			s.Reachable = append(s.Reachable, region)
		}
	}
	if s.Replicated {
		s.Backlog, s.Waiting = peers[peer].Backlog, peers[peer].Waiting
	}
	if disconnected {
		s.Handover.Produced = t.log.LastSequenceIDs()
		s.Handover.Highest = t.highestProduced()
		s.Handover.Published = t.log.PublishTimes()
	}
	// Every hand-over begins with a query that disconnects nobody, so none finds the barrier of an earlier one.
	if !disconnected || writing {
		t.handoverBarrier.Store(nil)
		s.CaughtUp = s.Replicated && !disconnected && t.replica.CaughtUp(peer) && t.replica.AcksCaughtUp(peer)
		return s
	}
	barrier := t.handoverBarrier.Load()
	if barrier == nil {
		barrier = &handoverBarrier{produced: maps.Clone(s.Handover.Produced), Barrier: t.replica.NewBarrier()}
		t.handoverBarrier.Store(barrier)
	}
	// A producer that has gone on since runs in another region, and the peer may lack the messages that its id stands for.
	maps.DeleteFunc(s.Handover.Produced, func(name string, last int64) bool {
		before, known := barrier.produced[name]
		return !known || last != before
	})
	s.CaughtUp = s.Replicated && !s.Unconfirmed && barrier.ReachedBy(peer)
	return s
}

// handoverBarrier is what a topic held once a move had closed its clients.
type handoverBarrier struct {
	replicator.Barrier
	// produced has each producer's last sequence id.
	produced map[string]int64
}

// highestProduced is quick, since a move waits for it. What it has opened stays known for the next call.
func (t *Topic) highestProduced() map[string]int64 {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	return t.log.HighestSequenceIDs(ctx)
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
	for _, sub := range *t.subsSnapshot.Load() {
		if name := sub.cursor.Name(); sub.cursor.Durable() && !slices.Contains(except, name) {
			if err := t.SetReplicated(ctx, name, true); err != nil && CodeOf(err) != NotFound {
				return err
			}
		}
	}
	return nil
}

// ApplyHandover durably takes over another region's producer state. It takes the sequence ids of the names that last
// ran there, and leaves alone those of the producers that are attached here.
func (t *Topic) ApplyHandover(ctx context.Context, handover ProducerHandover) error {
	changed, ours := map[string]int64{}, t.log.PublishTimes()
	for name, last := range handover.Produced {
		published, timed := handover.Published[name]
		if higher := last > t.log.LastSequenceID(name); published > ours[name] || higher && (!timed || published == ours[name]) {
			changed[name] = last
		}
	}
	t.mu.Lock()
	maps.DeleteFunc(changed, func(name string, _ int64) bool { return t.producers[name] != nil })
	t.mu.Unlock()

	// Sequence ids are derived from the log, so each becomes an entry that holds nothing else.
	outcomes, appender := make(chan error, len(changed)), t.log.NewAppender()
	for name, last := range changed {
		highest, hidden := handover.Highest[name]
		if !hidden {
			highest = last
		}
		note := storage.SequenceResetEntry(name, last, highest, handover.Published[name])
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
	return t.raiseEpoch(ctx, handover.Epoch)
}
