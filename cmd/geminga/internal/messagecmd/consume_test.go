package messagecmd

import (
	"bytes"
	"io"
	"slices"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
)

type fakeMessage struct {
	pulsar.Message
	entry int64
}

func (m fakeMessage) ID() pulsar.MessageID { return pulsar.NewMessageID(1, m.entry, -1, -1) }
func (m fakeMessage) Payload() []byte      { return []byte{byte('a' + m.entry)} }

type fakeReceiver struct {
	queue chan pulsar.ConsumerMessage
	acked []int64
}

func newFakeReceiver(messages int64) *fakeReceiver {
	r := &fakeReceiver{queue: make(chan pulsar.ConsumerMessage, messages)}
	for entry := range messages {
		r.queue <- pulsar.ConsumerMessage{Message: fakeMessage{entry: entry}}
	}
	return r
}

func (r *fakeReceiver) Chan() <-chan pulsar.ConsumerMessage { return r.queue }

func (r *fakeReceiver) AckIDList(ids []pulsar.MessageID) error {
	for _, id := range ids {
		r.acked = append(r.acked, id.EntryID())
	}
	return nil
}

func TestOnlyWhatWasWrittenIsAcknowledged(t *testing.T) {
	c := consumeRun{node: new(nodeclient.Client), count: 3, unreadable: t.Context()}
	var output bytes.Buffer
	consumer := newFakeReceiver(5)
	if err := c.writeAndAck(t.Context(), consumer, &output); err != nil || output.String() != "a\nb\nc\n" || !slices.Equal(consumer.acked, []int64{0, 1, 2}) {
		t.Errorf("wrote %q and acked %v: %v", &output, consumer.acked, err)
	}

	_, closed := io.Pipe()
	closed.Close()
	consumer = newFakeReceiver(5)
	if err := c.writeAndAck(t.Context(), consumer, closed); err == nil || len(consumer.acked) > 0 {
		t.Errorf("with nowhere to write, it acked %v: %v", consumer.acked, err)
	}
}
