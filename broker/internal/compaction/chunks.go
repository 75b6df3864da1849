package compaction

import (
	"context"
	"crypto/sha256"
	"fmt"
	"sort"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/storage"
)

// chunk is one entry of a chunked message that has a key.
type chunk struct {
	key keyHash
	// uuid is what the chunks of one message share. A producer that starts again may use it for another.
	uuid          keyHash
	number, total int
}

func (c chunk) last() bool { return c.number == c.total-1 }

func chunkOf(e *storage.Entry) (c chunk, is bool) {
	if !e.HasMessages() || e.Count > 1 {
		return c, false
	}
	h, err := batch.ReadHeader(e.Data)
	if err != nil || h.Chunks < 2 || h.Key == nil {
		return c, false
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %q %d", h.Producer, h.ChunkOf, h.Key, h.Chunks))
	return chunk{keyOf(&h.Message), keyHash(sum[:]), h.Chunk, h.Chunks}, true
}

// chunkedMessage follows the chunks of a message as a consumer would. They survive or go together. Until
// it is complete they all survive and replace nothing, so a later round finds them in the compacted ledger.
type chunkedMessage struct {
	// start is the index of its first entry, next the chunk that it needs, and kept the one that the second phase does.
	start      int64
	next, kept int
	complete   bool
	// written is the highest copy of its last chunk.
	written latestMessage
}

// chunkedMessages has those of each uuid, in the log's order.
type chunkedMessages map[keyHash][]*chunkedMessage

func (ms chunkedMessages) add(e *storage.Entry, c chunk) *chunkedMessage {
	m := ms.at(e.Index, c)
	if m == nil || m.complete && c.number == 0 {
		m = &chunkedMessage{start: e.Index}
		ms[c.uuid] = append(ms[c.uuid], m)
	}
	w := latestMessage{messagePosition{e.Index, 0}, versionOf(e)}
	switch {
	case !m.complete && c.number == m.next:
		m.next, m.complete, m.written = m.next+1, c.last(), w
	case m.complete && c.last() && e.Kind == storage.DuplicateCopy && w.beats(m.written):
		m.written = w
	}
	return m
}

// at returns the message that has the chunk at an index, or nil.
func (ms chunkedMessages) at(index int64, c chunk) *chunkedMessage {
	list := ms[c.uuid]
	if n := sort.Search(len(list), func(i int) bool { return list[i].start > index }); n > 0 {
		return list[n-1]
	}
	return nil
}

// touches reports whether the round's new entries write a key.
func (r *round) touches(k keyHash) bool {
	_, whole := r.latest[k]
	_, chunked := r.chunkedKeys[k]
	return whole || chunked
}

// findChunked goes through the chunks of the round's keys, old and new, and has each complete message compete.
func (r *round) findChunked(ctx context.Context) error {
	r.chunked = chunkedMessages{}
	for e, err := range entries(ctx, r.view, r.truncated, r.horizon) {
		if err != nil {
			return err
		}
		if c, is := chunkOf(e); is && r.touches(c.key) {
			if m := r.chunked.add(e, c); m.complete {
				r.compete(c.key, m.written)
			}
		}
	}
	return nil
}

// compactChunk returns a chunk if its message survives, and otherwise nil.
func (r *round) compactChunk(ctx context.Context, e storage.Entry, c chunk) (*storage.Entry, error) {
	if r.touches(c.key) && r.chunked == nil {
		if err := r.findChunked(ctx); err != nil {
			return nil, err
		}
	}
	if m := r.chunked.at(e.Index, c); m != nil && m.complete {
		if r.latest[c.key].messagePosition != m.written.messagePosition {
			if e.Index == m.written.index {
				r.removed++
			}
			return nil, nil
		}
		// A duplicate copy that the message does not need stays one, and keeps its rank for later rounds.
		if c.number == m.kept {
			m.kept++
			e.ForPeers()
		}
	}
	r.recordUnopened(e.Data)
	return &e, nil
}

// lastChunk is what a view has found of the end of a chunked message.
type lastChunk struct {
	uuid keyHash
	// It holds for the chunks from the index first up to end.
	first, end int64
	version    version
	found      bool
}

// find looks for a message's last chunk in the entries that follow one of its others.
func (l *lastChunk) find(ctx context.Context, log storage.CompactedView, index int64, c chunk) (version, bool, error) {
	if l.uuid == c.uuid && l.first <= index && index < l.end {
		return l.version, l.found, nil
	}
	_, end := log.Bounds()
	next := lastChunk{uuid: c.uuid, first: index, end: min(end, index+int64(min(c.total, readEntries))+readEntries)}
	for e, err := range entries(ctx, log, index+1, next.end) {
		if err != nil {
			return version{}, false, err
		}
		if other, is := chunkOf(e); is && other.uuid == c.uuid && other.last() {
			next.end, next.version, next.found = e.Index, versionOf(e), true
			break
		}
	}
	*l = next
	return l.version, l.found, nil
}
