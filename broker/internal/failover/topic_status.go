package failover

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/words"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

// topicStatus describes a topic to the node that drives a move. Its maps of sequence numbers are keyed by origin.
type topicStatus struct {
	Clients       []attachedClient              `json:"clients,omitempty"`
	Subscriptions map[string]subscriptionStatus `json:"subscriptions,omitempty"` // the durable ones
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
	Refusal       string        `json:"refusal,omitempty"`
	Limits        clientLimits  `json:"room,omitzero"`
	Schemas       []int64       `json:"schemas,omitempty"`
	ProducerState producerState `json:"legacy,omitzero"`
}

func (t topicStatus) awaitsAcks() bool { return t.Outstanding }
func (t topicStatus) heldUp() bool     { return t.Waiting != "" && !t.CaughtUp }

type subscriptionStatus struct {
	Replicated bool `json:"replicated,omitempty"`
	// Passed has the number up to which it needs no message any more.
	Passed map[string]uint64 `json:"passed,omitempty"`
}

// attachedClient is a producer, a consumer or a reader.
type attachedClient struct {
	Producer     string `json:"producer,omitempty"`
	Subscription string `json:"subscription,omitempty"`
	Reader       bool   `json:"reader,omitempty"`
	// Mode is a consumer's. Exclusive says that a client shares its topic or subscription with nobody.
	Mode      dispatch.Mode `json:"mode,omitempty"`
	Exclusive bool          `json:"sole,omitempty"`
	Pass      auth.Login    `json:"pass"`
}

func (a attachedClient) String() string {
	if a.Subscription == "" {
		return fmt.Sprintf("producer %q", a.Producer)
	}
	return fmt.Sprintf("the %v consumer of subscription %q", a.Mode, a.Subscription)
}

// ConflictsWith reports whether two clients could not both be attached in one region.
func (a attachedClient) ConflictsWith(b attachedClient) bool {
	sameProducer := a.Subscription == "" && a.Producer == b.Producer
	return a.Subscription == b.Subscription && (a.Exclusive || b.Exclusive || a.Mode != b.Mode || sameProducer)
}

// clientLimits is how many clients a topic takes. Zero is no limit.
type clientLimits struct {
	Producers       int `json:"producers,omitempty"`
	Consumers       int `json:"consumers,omitempty"`
	PerSubscription int `json:"perSubscription,omitempty"`
}

// Exceeded says which limit the clients would be beyond, if any.
func (r clientLimits) Exceeded(clients []attachedClient) string {
	counts, most := map[string]int{}, 0
	for _, c := range clients {
		counts[c.Subscription]++
		if c.Subscription != "" {
			most = max(most, counts[c.Subscription])
		}
	}
	switch producers := counts[""]; {
	case rules.LimitReached(producers-1, r.Producers):
		return fmt.Sprintf("takes %s, and would have %d", words.Plural(r.Producers, "producer", "producers"), producers)
	case rules.LimitReached(len(clients)-producers-1, r.Consumers):
		return fmt.Sprintf("takes %s, and would have %d", words.Plural(r.Consumers, "consumer", "consumers"), len(clients)-producers)
	case rules.LimitReached(most-1, r.PerSubscription):
		return fmt.Sprintf("takes %s on a subscription, and would have %d", words.Plural(r.PerSubscription, "consumer", "consumers"), most)
	}
	return ""
}

// producerState is what a failover carries to the target region about producers, because replication does not.
type producerState struct {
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

// handoverBarrier is what a topic held once a move had closed its clients.
type handoverBarrier struct {
	replicator.Barrier
	// produced has each producer's last sequence id.
	produced map[string]int64
}

// forgetBarriers frees the barriers of the topics that have been unloaded.
func (r *responder) forgetBarriers(context.Context) {
	for t := range r.barriers.Range {
		if t.(*topic.Topic).Closed() {
			r.barriers.Delete(t)
		}
	}
}

// statusOf describes a topic, and how far a peer is behind it.
func (r *responder) statusOf(t *topic.Topic, peer string, disconnected bool) topicStatus {
	own, log, replica := t.Rules(), t.Log(), t.Replica()
	s := topicStatus{
		Subscriptions: map[string]subscriptionStatus{}, Replicated: slices.Contains(own.Peers, peer),
		Released: byOrigin(log.Sequences.TrimmedThrough()), ProducerState: producerState{Epoch: t.Producers().Epoch(), Running: map[string]int64{}},
		Limits:     clientLimits{own.MaxProducers, own.MaxConsumers, own.MaxConsumersPerSubscription},
		RemoteAcks: own.RemoteAcks, Terminated: t.Terminated(),
	}
	_, s.Compacted = log.Compactor.Info()
	if err := t.Producers().CheckAllowed(); err != nil {
		s.Refusal = err.Error()
	}
	for _, p := range t.Producers().All() {
		s.Clients = append(s.Clients, attachedClient{Producer: p.Name, Exclusive: p.Access != topic.Shared, Pass: p.Client.Pass})
	}
	writing := t.Producers().Writing()
	if own.Deduplicate {
		for _, producer := range s.Clients {
			s.ProducerState.Running[producer.Producer] = log.Producers.LastSequenceID(producer.Producer)
		}
		// With too few peers on its list the topic refuses every send, resends included.
		held, never := replica.PeerMarks().Confirm(replicator.PendingReceipt{
			Through: log.Replication.End().Sequence, Duplicate: true,
		}, s.RemoteAcks)
		s.Unconfirmed = !held && never == nil
	}
	for _, sub := range t.Subscriptions().All() {
		name, stats := sub.Cursor().Name(), sub.Stats(time.Now())
		for _, c := range stats.Consumers {
			s.Clients = append(s.Clients, attachedClient{
				Subscription: name, Reader: !sub.Cursor().Durable(), Mode: stats.Mode,
				Exclusive: stats.Mode == dispatch.Exclusive, Pass: c.Client.Pass,
			})
		}
		if sub.Cursor().Durable() {
			passed := sub.Cursor().ConsumedThrough()
			for origin, floor := range sub.Cursor().Consumed().Floors().All() {
				passed.Raise(origin, floor)
			}
			s.Subscriptions[name] = subscriptionStatus{
				Replicated: replica.Subscriptions().Replicated(name), Passed: byOrigin(passed),
			}
			s.Outstanding = s.Outstanding || sub.Outstanding()
		}
	}
	peers := replica.Stats()
	for region, stats := range peers {
		if s.RemoteAcks > 0 && stats.Connected {
			s.Reachable = append(s.Reachable, region)
		}
	}
	if s.Replicated {
		s.Backlog, s.Waiting = peers[peer].Backlog, peers[peer].Waiting
	}
	if disconnected {
		s.ProducerState.Produced = log.Producers.LastSequenceIDs()
		// A move waits for this. What it has opened stays known for the next call.
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		s.ProducerState.Highest = log.Producers.HighestSequenceIDs(ctx)
		s.ProducerState.Published = log.Duplicates.PublishTimes()
	}
	// Every hand-over begins with a query that disconnects nobody, so none finds the barrier of an earlier one.
	if !disconnected || writing {
		r.barriers.Delete(t)
		s.CaughtUp = s.Replicated && !disconnected && replica.CaughtUp(peer) && replica.AcksCaughtUp(peer)
		return s
	}
	stored, exists := r.barriers.Load(t)
	if !exists {
		stored = &handoverBarrier{produced: maps.Clone(s.ProducerState.Produced), Barrier: replica.NewBarrier()}
		r.barriers.Store(t, stored)
	}
	barrier := stored.(*handoverBarrier)
	// A producer that has gone on since runs in another region, and the peer may lack the messages that its id stands for.
	maps.DeleteFunc(s.ProducerState.Produced, func(name string, last int64) bool {
		before, known := barrier.produced[name]
		return !known || last != before
	})
	s.CaughtUp = s.Replicated && !s.Unconfirmed && barrier.ReachedBy(peer)
	return s
}

func byOrigin(marks storage.Marks) map[string]uint64 {
	numbers := make(map[string]uint64, len(marks))
	for origin, mark := range marks.All() {
		numbers[fmt.Sprintf("%s/%016x", origin.Region, origin.Incarnation)] = mark
	}
	return numbers
}

// adoptProducerState durably takes over another region's producer state. It takes the sequence ids of the names that last
// ran there, and leaves alone those of the producers that are attached here.
func adoptProducerState(ctx context.Context, t *topic.Topic, state producerState) error {
	log := t.Log()
	changed, ours := map[string]int64{}, log.Duplicates.PublishTimes()
	for name, last := range state.Produced {
		published, timed := state.Published[name]
		if higher := last > log.Producers.LastSequenceID(name); published > ours[name] || higher && (!timed || published == ours[name]) {
			changed[name] = last
		}
	}
	for _, p := range t.Producers().All() {
		delete(changed, p.Name)
	}

	// Sequence ids are derived from the log, so each becomes an entry that holds nothing else.
	var resets []storage.Entry
	for name, last := range changed {
		highest, hidden := state.Highest[name]
		if !hidden {
			highest = last
		}
		resets = append(resets, storage.SequenceResetEntry(name, last, highest, state.Published[name]))
	}
	if err := log.NewAppender().AppendAndWait(ctx, resets...); err != nil {
		return errcode.Unavailable.Errorf("storing the sequence ids of the producers of %s: %v", t.Name(), err)
	}
	return t.Producers().RaiseEpoch(ctx, state.Epoch)
}
