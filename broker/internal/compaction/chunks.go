package compaction

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"sort"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/storage"
)

// maxReplayBytes bounds a chunked message that a view holds in memory, to deliver it again when it is resent.
const maxReplayBytes = 64 << 20

// chunk is one entry of a chunked message that has a key.
type chunk struct {
	key keyHash
	// uuid is what the chunks of one message share. A producer that starts again may use it for another.
	uuid          keyHash
	number, total int
}

func (c chunk) last() bool { return c.number == c.total-1 }

// chunkOf also knows the chunks that a compacted ledger keeps as placeholders, so that they are not delivered.
func chunkOf(e *storage.Entry) (c chunk, is bool) {
	if !e.HasMessages() && (e.Kind != storage.Placeholder || len(e.Data) == 0) || e.Count > 1 {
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
	size       int
	// resending says that a resend which would outrank it has begun.
	complete, resending bool
	// written is the highest copy of its last chunk, and last that entry, without its data.
	written latestMessage
	last    storage.Entry
}

// chunkedMessages has those of each uuid, in the log's order.
type chunkedMessages map[keyHash][]*chunkedMessage

func (ms chunkedMessages) add(e *storage.Entry, c chunk) *chunkedMessage {
	m := ms.at(e.Index, c)
	duplicate := e.DuplicateOf != nil
	if m == nil || m.complete && c.number == 0 && !duplicate {
		m = &chunkedMessage{start: e.Index}
		ms[c.uuid] = append(ms[c.uuid], m)
	}
	w := messageAt(e, 0)
	switch {
	case !m.complete && c.number == m.next:
		m.next, m.complete, m.size = m.next+1, c.last(), m.size+len(e.Data)
	case m.complete && duplicate && w.beats(m.written):
		m.resending = !c.last()
	default:
		return m
	}
	if c.last() {
		m.written, m.last = w, *e
		m.last.Data = nil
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
	return whole || r.chunkedKeys[k]
}

// findChunked goes through the chunks of the round's keys, old and new, and has each complete message compete.
func (r *round) findChunked(ctx context.Context) error {
	r.chunked = chunkedMessages{}
	for e, err := range entries(ctx, r.view, r.truncated, r.horizon) {
		if err != nil {
			return err
		}
		if c, is := chunkOf(e); is && (r.touches(c.key) || e.Kind != storage.Message) {
			if m := r.chunked.add(e, c); m.complete && r.touches(c.key) && m.last.Kind != storage.Placeholder {
				r.latest.compete(c.key, m.written)
			}
		}
	}
	return nil
}

// compactChunk returns a chunk if it is to be kept, and otherwise nil. A message that has lost its key is kept as
// placeholders while a resend of only its last chunks may still win the key back. So are the other chunks of one that
// has won it back, since a view delivers them with the last.
func (r *round) compactChunk(ctx context.Context, e storage.Entry, c chunk, to *storage.Compaction) (*storage.Entry, error) {
	if r.chunked == nil && (r.touches(c.key) || e.Kind == storage.Placeholder) {
		if err := r.findChunked(ctx); err != nil {
			return nil, err
		}
	}
	m := r.chunked.at(e.Index, c)
	if m == nil || !m.complete {
		if e.Kind == storage.Placeholder {
			return nil, nil
		}
		r.recordUnopened(e.Data)
		return &e, nil
	}
	isLast, lostBefore := e.Index == m.written.index, m.last.Kind == storage.Placeholder
	wins := !lostBefore && (!r.touches(c.key) || r.latest[c.key].messagePosition == m.written.messagePosition)
	if !wins {
		if isLast && !lostBefore {
			r.removed++
		}
		stable, err := r.stability.BeyondResend(ctx, r.log, &m.last)
		if stable && !m.resending || err != nil {
			return nil, err
		}
		to.KeptUnstable()
	}
	if !isLast && (c.last() || c.number != m.kept) {
		if m.resending && e.Index > m.written.index {
			return &e, nil
		}
		return nil, nil
	}
	m.kept++
	switch replayed := m.last.Kind == storage.DuplicateCopy && m.size <= maxReplayBytes; {
	case !wins || replayed && !isLast:
		e.Kind = storage.Placeholder
	case !replayed:
		e.Kind, e.DuplicateOf = storage.Message, nil
		r.recordUnopened(e.Data)
	}
	return &e, nil
}

// earlierChunks returns the other chunks of a message, given its last, or nil if some are gone or they are too large.
func earlierChunks(ctx context.Context, log storage.CompactedView, index int64, c chunk) ([][]byte, error) {
	found, size := map[int][]byte{}, 0
	for end, step := index, int64(probeEntries); len(found) < c.number; end, step = end-step, min(2*step, readEntries) {
		if end <= log.Next(0) {
			return nil, nil
		}
		var nearer []int
		for e, err := range entries(ctx, log, max(end-step, 0), end) {
			if err != nil {
				return nil, err
			}
			other, is := chunkOf(e)
			if is && other.uuid == c.uuid && other.number >= 0 && other.number < c.number && (found[other.number] == nil || slices.Contains(nearer, other.number)) {
				size += len(e.Data) - len(found[other.number])
				found[other.number], nearer = slices.Clone(e.Data), append(nearer, other.number)
			}
			if size > maxReplayBytes {
				return nil, nil
			}
		}
	}
	chunks := make([][]byte, c.number)
	for number, data := range found {
		chunks[number] = data
	}
	return chunks, nil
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
