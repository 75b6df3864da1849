package geo

import "github.com/klauspost/compress/s2"

const (
	minCompressedLen = 512
	// After a chunk that does not shrink, so many more of its datagram go uncompressed.
	chunksUncompressed = 15
)

// chunker cuts datagrams into NATS messages. It compresses each chunk alone, so that neither end needs a second buffer
// of the datagram's size.
type chunker struct {
	size                int // of a chunk, before compression
	message, compressed []byte
}

// split passes each message of a datagram to emit, which must not keep it.
func (c *chunker) split(e envelope, parts [][]byte, emit func(message []byte) error) error {
	e.size = sizeOf(parts)
	var part []byte
	for uncompressed := 0; ; uncompressed-- {
		size := min(c.size, e.size-e.offset)
		e.kind = kindChunk
		c.message = e.appendTo(c.message[:0])
		for end := len(c.message) + size; len(c.message) < end; {
			if len(part) == 0 {
				part, parts = parts[0], parts[1:]
			}
			n := min(len(part), end-len(c.message))
			c.message, part = append(c.message, part[:n]...), part[n:]
		}
		if size >= minCompressedLen && uncompressed <= 0 {
			c.compressed = s2.Encode(c.compressed[:cap(c.compressed)], c.message[len(c.message)-size:])
			if len(c.compressed) <= size-size/8 {
				e.kind = kindCompressedChunk
				c.message = append(e.appendTo(c.message[:0]), c.compressed...)
			} else {
				uncompressed = chunksUncompressed + 1
			}
		}
		if err := emit(checksummed(c.message)); err != nil || e.offset+size == e.size {
			return err
		}
		e.offset += size
	}
}

func sizeOf(parts [][]byte) (size int) {
	for _, part := range parts {
		size += len(part)
	}
	return size
}
