package websocket

import (
	"fmt"

	"github.com/geminga-mq/geminga/internal/batch"
)

// unopened stands in a frame for the payload of an entry that the socket cannot open. The application
// acks it or nacks it as it does any message, so only the application can give it up.
type unopened struct {
	Error string `json:"error"`
	// Stored is the payload as it was published, unless the entry is a chunk.
	Stored    []byte `json:"storedPayload,omitzero"`
	Codec     string `json:"compressionType"`
	PlainSize uint64 `json:"uncompressedMessageSize"`
	BatchSize int    `json:"batchSize,omitempty"`

	compression batch.Compression
}

// describeUnopened returns the one message that stands for a whole entry, unless a reader started after it.
func (c *consumer) describeUnopened(a *receivedEntry, h *batch.Header, why error) []message {
	id := messageID{entryID: a.id, index: -1}
	if a.source.isPassedWhole(id) {
		return nil
	}
	c.Logger.Warn("a WebSocket is sent an entry that cannot be opened", "topic", a.source.topic.String(), "id", fmt.Sprintf("%d:%d", a.id.ledger, a.id.entry), "error", why)
	if joined, err := batch.ReadHeader(a.stored); err == nil {
		h = &joined
	}
	m := a.describe(h, &h.Message, id)
	m.unopened = &unopened{
		Error: why.Error(), Codec: h.Compression.String(), PlainSize: h.PlainSize, compression: h.Compression,
	}
	if h.Batched {
		m.BatchSize = h.Count
	}
	if a.stored != nil {
		m.Stored = m.Payload
	}
	m.Payload = nil
	return []message{m}
}

// isPassedWhole reports whether the partitionConsumer started after an entry, rather than before or inside it.
func (pc *partitionConsumer) isPassedWhole(id messageID) bool {
	pc.mu.Lock()
	defer pc.mu.Unlock()
	after := pc.after
	return after != nil && after.ledger == id.ledger && after.entry == id.entry && (after.index < 0 || after.index >= after.count-1)
}
