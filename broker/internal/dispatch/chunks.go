package dispatch

import "crypto/sha256"

// assembly is a chunked message that no consumer has all of yet. Its chunks go
// to one consumer, in order, even if their key moves meanwhile. That consumer can
// ack none until it has them all, so the unacked limits do not hold them back.
type assembly struct {
	message string
	first   int64   // the index of the chunk that began it
	by      *member // nil while that chunk waits
	rest    lane    // the chunks that wait with it
}

// chunkedMessage identifies the message that a chunk is of, in few bytes however long its producer has made the names.
func chunkedMessage(producer, id []byte) string {
	name := string(producer) + "/" + string(id)
	if len(name) <= 128 {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	return string(sum[:])
}

type assemblies struct {
	byMessage map[string]*assembly
	byFirst   map[int64]*assembly
}

// continued returns the assembly that an entry is a further chunk of, or nil.
func (c *core) continued(it item) *assembly {
	if a := c.assemblies.byMessage[it.chunkOf]; a != nil && it.index > a.first {
		return a
	}
	return nil
}

func (a *assembly) pick() (*member, *lane) {
	switch {
	case a.by == nil:
		return nil, &a.rest
	case a.by.open():
		return a.by, nil
	}
	return nil, &a.by.chunks
}

// noteChunk records that a chunk was sent to m, or with a nil m that it waits.
func (c *core) noteChunk(m *member, it item) {
	if a := c.continued(it); a != nil {
		if m != nil && it.last {
			c.endAssembly(a)
		}
		return
	}
	c.endAssembly(c.assemblies.byMessage[it.chunkOf])
	if it.last {
		return
	}
	a := &assembly{message: it.chunkOf, first: it.index, by: m}
	put(&c.assemblies.byMessage, a.message, a)
	put(&c.assemblies.byFirst, a.first, a)
	if m != nil {
		m.assembling++
	}
}

// endAssembly lets go of the chunks that waited for a, which may be nil.
func (c *core) endAssembly(a *assembly) {
	if a == nil {
		return
	}
	delete(c.assemblies.byMessage, a.message)
	delete(c.assemblies.byFirst, a.first)
	c.reconsider(&a.rest)
	if a.by != nil {
		a.by.assembling--
		c.reconsider(&a.by.chunks)
	}
}
