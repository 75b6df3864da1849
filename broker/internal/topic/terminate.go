package topic

import "context"

// A terminated topic takes nothing more from this region's producers. Copies from other regions still
// arrive, since those have given their receipts.

const terminatedProperty = "terminated"

func (t *Topic) terminated() bool { return t.log.Property(terminatedProperty) != "" }

// Terminate closes the topic to producers for good, and returns its last message. It may be repeated.
func (t *Topic) Terminate(ctx context.Context) (MessageID, error) {
	if err := t.checkStores("terminated"); err != nil {
		return MessageID{}, err
	}
	if t.rules.Load().system {
		return MessageID{}, refuse(NotAllowed, "topic %s is written by the brokers, and cannot be terminated", t.name)
	}
	// Clients give up for good once they hear of it, so it is stored first. The producers
	// must then be closed, whether or not the caller is still there.
	if !t.terminated() {
		if err := t.log.SetProperty(context.WithoutCancel(ctx), terminatedProperty, "true"); err != nil {
			return MessageID{}, refuse(Unavailable, "terminating topic %s: %v", t.name, err)
		}
	}
	t.evictProducers()
	if err := t.awaitQuiet(ctx); err != nil {
		return MessageID{}, err
	}
	t.announceEnds()
	return t.LastMessageID(ctx)
}

// atEnd reports whether the topic is terminated, and a subscription has acked all of it.
func (t *Topic) atEnd(sub *subscription) bool {
	if !t.terminated() {
		return false
	}
	t.mu.Lock()
	writing := len(t.producers)+t.access.leaving > 0
	t.mu.Unlock()
	return !writing && sub.cursor.Backlog() == 0
}

// announceEnds also runs in each round of checks, for the backlogs that end other than by a consumer's ack.
func (t *Topic) announceEnds() {
	for _, sub := range *t.listeners.Load() {
		if t.atEnd(sub) {
			sub.AnnounceEnd()
		}
	}
}

// atEnd reports whether the topic is terminated, and the consumer's subscription has acked all of it.
func (c *Consumer) atEnd() bool { return c.topic.atEnd(c.sub) }

// CheckEnd tells the subscription's consumers if they are at the end.
func (c *Consumer) CheckEnd() {
	if c.atEnd() {
		c.sub.AnnounceEnd()
	}
}
