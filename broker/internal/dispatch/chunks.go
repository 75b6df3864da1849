package dispatch

import "crypto/sha256"

// chunkedMessage is a chunked message that no consumer has all of yet. Its chunks go to one consumer, in order, even if
// their key moves meanwhile. That consumer can ack none until it has them all, so the unacked limits do not hold them
// back.
type chunkedMessage struct {
	message       string
	first         int64     // the index of the chunk that began it
	consumer      *member   // nil while that chunk waits
	waitingChunks waitQueue // the chunks that wait with it
}

// chunkedMessageID identifies the message that a chunk is of, in few bytes however long its producer has made the names.
func chunkedMessageID(producer, id []byte) string {
	name := string(producer) + "/" + string(id)
	if len(name) <= 128 {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	return string(sum[:])
}

type chunkedMessages struct {
	byMessage map[string]*chunkedMessage
	byFirst   map[int64]*chunkedMessage
}

// chunkedMessageOf returns the chunked message that an entry continues, or nil.
func (c *core) chunkedMessageOf(it entryInfo) *chunkedMessage {
	if a := c.chunked.byMessage[it.chunkOf]; a != nil && it.index > a.first {
		return a
	}
	return nil
}

func (a *chunkedMessage) pick() (*member, *waitQueue) {
	switch {
	case a.consumer == nil:
		return nil, &a.waitingChunks
	case a.consumer.hasPermits():
		return a.consumer, nil
	}
	return nil, &a.consumer.chunks
}

// noteChunk records that a chunk was sent to m, or with a nil m that it waits.
func (c *core) noteChunk(m *member, it entryInfo) {
	if a := c.chunkedMessageOf(it); a != nil {
		if m != nil && it.last {
			c.endChunkedMessage(a)
		}
		return
	}
	c.endChunkedMessage(c.chunked.byMessage[it.chunkOf])
	if it.last {
		return
	}
	a := &chunkedMessage{message: it.chunkOf, first: it.index, consumer: m}
	put(&c.chunked.byMessage, a.message, a)
	put(&c.chunked.byFirst, a.first, a)
	if m != nil {
		m.partialMessages++
	}
}

// endChunkedMessage forgets a chunked message, which may be nil, and requeues the chunks that waited for it.
func (c *core) endChunkedMessage(a *chunkedMessage) {
	if a == nil {
		return
	}
	delete(c.chunked.byMessage, a.message)
	delete(c.chunked.byFirst, a.first)
	c.requeue(&a.waitingChunks)
	if a.consumer != nil {
		a.consumer.partialMessages--
		c.requeue(&a.consumer.chunks)
	}
}
