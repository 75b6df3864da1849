package websocket

import (
	"cmp"
	"fmt"
	"math"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/names"
)

// deadLetters moves the messages that have been sent again too often to a topic of their own.
type deadLetters struct {
	maxRedeliveries uint32
	partitions      partitionSet[*partitionProducer] // attached when first needed
	router          router
}

// newDeadLetters returns nil unless the query asks for them.
func newDeadLetters(s *session, q *query) *deadLetters {
	most := q.number("maxRedeliverCount", 0, 0, math.MaxInt32)
	if most == 0 {
		return nil
	}
	topic, err := names.ParseTopic(cmp.Or(q.Get("deadLetterTopic"), s.Topic.String()+"-"+s.Subscription+"-DLQ"))
	if err != nil {
		q.refuse("deadLetterTopic", "the name of a topic")
	}
	name := randomName()
	return &deadLetters{maxRedeliveries: uint32(most), partitions: partitionSet[*partitionProducer]{
		session: s, topic: topic,
		build: func(topic names.Topic, _ bool) *partitionProducer { return newPartitionProducer(s, topic, name) },
	}}
}

func (d *deadLetters) takes(m *message) bool {
	// The chunks of a message that could not be joined are not at hand.
	return d != nil && m.RedeliveryCount > d.maxRedeliveries && (m.unopened == nil || m.Stored != nil)
}

// publish returns once the message is stored.
func (d *deadLetters) publish(from names.Topic, m *message) error {
	s := d.partitions.session
	if len(d.partitions.list()) == 0 {
		if err := d.partitions.attach(); err != nil {
			return fmt.Errorf("dead letter topic: %w", err)
		}
	}
	m.Properties["REAL_TOPIC"], m.Properties["REAL_SUBSCRIPTION"] = from.String(), s.Subscription
	m.Properties["ORIGIN_MESSAGE_ID"] = fmt.Sprintf("%d:%d:%d", m.id.ledger, m.id.entry, m.id.partition)
	draft := batch.Draft{Key: m.Key, Properties: m.Properties, EventTime: m.eventTime, Payload: m.Payload}
	if e := m.Encryption; e != nil {
		draft.Compression, draft.Encrypted = e.compression, e.asGiven(e.encryption)
	}
	if u := m.unopened; u != nil {
		draft.Payload, draft.Compression, draft.Encrypted = u.Stored, u.compression, u.asGiven(batch.Encryption{})
	}
	partitions, stored := d.partitions.list(), make(chan error, 1)
	partitions[d.router.pick(m.Key, len(partitions))].publish(draft, nil, func(_ messageID, err error) { stored <- err })
	select {
	case err := <-stored:
		if err != nil {
			return fmt.Errorf("dead letter topic: %w", err)
		}
		return nil
	case <-s.ctx.Done():
		return s.ctx.Err()
	}
}
