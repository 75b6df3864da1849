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
	most    uint32
	outlets partitions[*outlet] // attached when first needed
	router  router
}

// newDeadLetters returns nil unless the query asks for them.
func newDeadLetters(s *session, q *query) *deadLetters {
	most := q.number("maxRedeliverCount", 0, 0, math.MaxInt32)
	if most == 0 {
		return nil
	}
	topic, err := names.ParseTopic(cmp.Or(q.text("deadLetterTopic"), s.Topic.String()+"-"+s.Subscription+"-DLQ"))
	if err != nil {
		q.refuse("deadLetterTopic", "the name of a topic")
	}
	name := madeUpName()
	return &deadLetters{most: uint32(most), outlets: partitions[*outlet]{
		session: s, topic: topic, build: func(topic names.Topic, _ bool) *outlet { return newOutlet(s, topic, name) },
	}}
}

func (d *deadLetters) takes(m *message) bool {
	// The chunks of a message that could not be joined are not at hand.
	return d != nil && m.RedeliveryCount > d.most && (m.unopened == nil || m.Stored != nil)
}

// publish returns once the message is stored.
func (d *deadLetters) publish(from names.Topic, m *message) error {
	s := d.outlets.session
	if len(d.outlets.list()) == 0 {
		count, err := d.outlets.count()
		if err == nil {
			err = d.outlets.attach(count)
		}
		if err != nil {
			return fmt.Errorf("dead letter topic: %w", err)
		}
	}
	m.Properties["REAL_TOPIC"], m.Properties["REAL_SUBSCRIPTION"] = from.String(), s.Subscription
	m.Properties["ORIGIN_MESSAGE_ID"] = fmt.Sprintf("%d:%d:%d", m.id.ledger, m.id.entry, m.id.partition)
	draft := batch.Draft{Key: m.Key, Properties: m.Properties, EventTime: m.eventTime, Payload: m.Payload}
	if e := m.Encryption; e != nil {
		draft.Compression, _ = batch.ParseCompression(e.Codec)
		draft.Sealed = &batch.Sealed{PlainSize: int(e.PlainSize), Count: e.BatchSize, Encryption: batch.Encryption{Algorithm: e.Algorithm, Param: e.Param}}
		for name, key := range e.Keys {
			draft.Sealed.Keys = append(draft.Sealed.Keys, batch.EncryptionKey{Name: name, Value: key.Value, Metadata: key.Metadata})
		}
	}
	if u := m.unopened; u != nil {
		draft.Payload, draft.Compression = u.Stored, u.compression
		draft.Sealed = &batch.Sealed{PlainSize: int(u.PlainSize), Count: u.BatchSize}
	}
	outlets, stored := d.outlets.list(), make(chan error, 1)
	outlets[d.router.pick(m.Key, len(outlets))].publish(draft, nil, func(_ messageID, err error) { stored <- err })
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
