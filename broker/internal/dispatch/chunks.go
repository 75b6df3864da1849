package dispatch

import "crypto/sha256"

// chunkedMessage is a chunked message that no consumer has all of yet. Its chunks go to one consumer, in order, even if
// their key moves meanwhile. That consumer can ack none until it has them all, so the unacked limits do not hold them
// back.
type chunkedMessage struct {
	id            string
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
func (c *core) chunkedMessageOf(info entryInfo) *chunkedMessage {
	if message := c.chunked.byMessage[info.chunkOf]; message != nil && info.index > message.first {
		return message
	}
	return nil
}

func (message *chunkedMessage) pick() (*member, *waitQueue) {
	switch {
	case message.consumer == nil:
		return nil, &message.waitingChunks
	case message.consumer.hasPermits():
		return message.consumer, nil
	}
	return nil, &message.consumer.chunks
}

// noteChunk records that a chunk was sent to m, or with a nil m that it waits.
func (c *core) noteChunk(m *member, info entryInfo) {
	if message := c.chunkedMessageOf(info); message != nil {
		if m != nil && info.last {
			c.endChunkedMessage(message)
		}
		return
	}
	c.endChunkedMessage(c.chunked.byMessage[info.chunkOf])
	if info.last {
		return
	}
	message := &chunkedMessage{id: info.chunkOf, first: info.index, consumer: m}
	put(&c.chunked.byMessage, message.id, message)
	put(&c.chunked.byFirst, message.first, message)
	if m != nil {
		m.partialMessages++
	}
}

// endChunkedMessage forgets a chunked message, which may be nil, and requeues the chunks that waited for it.
func (c *core) endChunkedMessage(message *chunkedMessage) {
	if message == nil {
		return
	}
	delete(c.chunked.byMessage, message.id)
	delete(c.chunked.byFirst, message.first)
	c.requeue(&message.waitingChunks)
	if message.consumer != nil {
		message.consumer.partialMessages--
		c.requeue(&message.consumer.chunks)
	}
}
