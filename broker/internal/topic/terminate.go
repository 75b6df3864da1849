package topic

import (
	"context"
	"slices"

	"github.com/geminga-mq/geminga/internal/errcode"
)

// A terminated topic takes nothing more from this region's producers. Copies from other regions still
// arrive, since those have given their receipts. A region that serves another's clients after a move
// treats a topic as terminated if that region has terminated it, and for no longer than it serves them.

const (
	// TerminatedProperty is "true", or WithAllPartitions if the partitions that are added later are to be terminated too.
	TerminatedProperty, WithAllPartitions = "terminated", "partitions"
	terminatedInPrefix                    = "terminatedIn/" // and a peer's name
)

func (t *resources) terminatedHere() bool { return t.log.Properties.Get(TerminatedProperty) != "" }

// Terminated reports whether the topic takes no more messages from producers.
func (t *resources) Terminated() bool {
	return t.terminatedHere() || slices.ContainsFunc(t.rules.Load().Failover.ServesFor, func(region string) bool {
		return t.log.Properties.Get(terminatedInPrefix+region) != ""
	})
}

// Termination tells a peer that a region has terminated a topic.
type Termination struct {
	Region string `json:"region"`
	// Generation keeps it from a topic that has been deleted and made again.
	Generation string `json:"generation"`
}

// Termination returns the peers that should know of this region's termination of the topic, which are none if there is none.
func (t *Topic) Termination() (_ Termination, peers []string) {
	if !t.terminatedHere() {
		return Termination{}, nil
	}
	return Termination{Region: t.env.Region, Generation: t.log.Generation()}, t.rules.Load().Peers
}

// NoteTermination stores a peer's termination. It may be repeated.
func (t *Topic) NoteTermination(ctx context.Context, of Termination) error {
	property := terminatedInPrefix + of.Region
	if of.Generation != t.log.Generation() {
		return errcode.Unavailable.Errorf("topic %s has been deleted in one of the two regions", t.name)
	}
	if t.log.Properties.Get(property) == "" {
		if err := t.log.Properties.Set(ctx, property, "true"); err != nil {
			return errcode.Unavailable.Errorf("noting that %s has terminated topic %s: %v", of.Region, t.name, err)
		}
	}
	t.EvictIfRefused()
	return nil
}

// Terminate closes the topic to producers for good, and returns its last message. It may be repeated.
func (t *Topic) Terminate(ctx context.Context, allPartitions bool) (MessageID, error) {
	if err := t.requirePersistent("terminated"); err != nil {
		return MessageID{}, errcode.NotAcceptable.Wrap(err)
	}
	if t.rules.Load().System {
		return MessageID{}, errcode.NotAllowed.Errorf("topic %s is written by the brokers, and cannot be terminated", t.name)
	}
	// Clients give up for good once they hear of it, so it is stored first. The producers
	// must then be closed, whether or not the caller is still there.
	if allPartitions || !t.terminatedHere() {
		value := "true"
		if allPartitions {
			value = WithAllPartitions
		}
		if err := t.log.Properties.Set(context.WithoutCancel(ctx), TerminatedProperty, value); err != nil {
			return MessageID{}, errcode.Unavailable.Errorf("terminating topic %s: %v", t.name, err)
		}
	}
	t.producers.EvictAll()
	if err := t.producers.awaitDrained(ctx); err != nil {
		return MessageID{}, err
	}
	t.subs.announceEnds()
	return t.Messages().LastMessageID(ctx)
}

// announceEnd tells a subscription's consumers if the topic is terminated, and they have acked all of it.
func (s *Subscriptions) announceEnd(sub *Subscription) {
	if s.Terminated() && !s.writing() && sub.cursor.Backlog() == 0 {
		for _, c := range sub.Members() {
			c.Sink.EndOfTopic()
		}
	}
}

// announceEnds also runs in each round of checks, for the backlogs that end other than by a consumer's ack.
func (s *Subscriptions) announceEnds() {
	for _, sub := range s.All() {
		s.announceEnd(sub)
	}
}

func (c *Consumer) CheckEnd() { c.set.announceEnd(c.sub) }
