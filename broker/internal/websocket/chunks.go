package websocket

import (
	"errors"
	"fmt"
	"slices"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

const (
	// maxAssembling bounds the messages whose chunks a socket holds, and maxChunks those of one message.
	maxAssembling = 100
	maxChunks     = 10_000
)

var errChunksMissing = errors.New("the socket has not been sent all chunks of the message, or has had no room to keep them")

// assembler joins the chunks of messages, in at most batch.MaxSize bytes.
type assembler struct {
	open []*assembly // oldest first
}

type assembly struct {
	source  *partitionConsumer
	of      string
	payload []byte
	next    int // the chunk that is due
	ids     []*pb.ID
}

// add returns a message's entry, and the ids of its earlier chunks, once it is given the last.
// If it lacks an earlier one by then, the error is errChunksMissing.
func (s *assembler) add(a *receivedEntry, h *batch.Header) (stored []byte, earlier []*pb.ID, err error) {
	of := string(h.Producer) + "/" + string(h.ChunkOf)
	i := slices.IndexFunc(s.open, func(m *assembly) bool { return m.source == a.source && m.of == of })
	if i < 0 {
		i, s.open = len(s.open), append(s.open, &assembly{source: a.source, of: of})
	}
	m := s.open[i]
	if h.Chunk == 0 {
		// The owner or the producer has started again. What the producer repeats is acked with the rest.
		m.payload, m.next = nil, 0
	}
	last := h.Chunk >= h.Chunks-1
	if !last {
		m.ids = append(m.ids, a.id.onWire())
	}
	if h.Chunk == m.next {
		m.payload, m.next = append(m.payload, h.Payload...), m.next+1
	}
	if len(m.payload) > batch.MaxSize || len(m.ids) > maxChunks {
		return nil, nil, fmt.Errorf("a chunked message is over %d bytes or %d chunks, which is the most for a WebSocket", batch.MaxSize, maxChunks)
	}
	if last {
		s.open = slices.Delete(s.open, i, i+1)
		if m.next != h.Chunks {
			return nil, m.ids, errChunksMissing
		}
		return h.Unchunk(m.payload), m.ids, nil
	}
	// The oldest give up their bytes first, and keep the ids that an ack of theirs needs.
	for _, oldest := range s.open {
		if s.size() <= batch.MaxSize {
			break
		}
		oldest.payload, oldest.next = nil, 0
	}
	for len(s.open) > maxAssembling || s.size() > batch.MaxSize {
		s.open = slices.Delete(s.open, 0, 1)
	}
	return nil, nil, nil
}

func (s *assembler) size() (bytes int) {
	for _, m := range s.open {
		bytes += len(m.payload) + len(m.of)
	}
	return bytes
}
