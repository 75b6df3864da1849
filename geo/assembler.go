package geo

import (
	"encoding/binary"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/stored"
)

// chunksID stands for the one datagram that may be arriving in chunks. The ids in a stream start above it.
const chunksID = 0

var (
	errLate         = errors.New("a later datagram has overtaken it")
	errMissingChunk = errors.New("an earlier part of its datagram is missing")
	errNoRoom       = errors.New("too many datagrams are half received")
	errBadBody      = errors.New("its body does not match its envelope")
)

// assemblyMemory holds the datagrams that are half received, of all senders.
type assemblyMemory struct {
	// used passes the limit only with one datagram, which could not come otherwise.
	used  atomic.Int64
	limit int64
	spare sync.Pool // of *[]byte
}

// allocate returns nil if there is no room. A new buffer is a little too large, so as to fit datagrams of about its size.
func (m *assemblyMemory) allocate(size int) []byte {
	cost := int64(max(size, minPacketSize))
	if used := m.used.Add(cost); used > cost && used > memory.Scaled(m.limit) {
		m.used.Add(-cost)
		return nil
	}
	if size <= chunkSize {
		return make([]byte, 0, size)
	}
	if spare, ok := m.spare.Get().(*[]byte); ok && size <= cap(*spare) && cap(*spare) <= 2*size {
		return (*spare)[:0]
	}
	return make([]byte, 0, size+min(size/4, 4*chunkSize))
}

func (m *assemblyMemory) free(p *partial) {
	m.used.Add(-int64(max(p.size, minPacketSize)))
	if p.size > chunkSize {
		m.spare.Put(&p.data)
	}
}

// assembler turns one sender's chunks and packets into datagrams, each whole and at most once.
type assembler struct {
	memory *assemblyMemory
	// deliver must keep nothing of the payload.
	deliver func(service string, payload []byte)

	bootID uint64
	number uint64 // of the latest datagram in chunks
	// stream is the latest, and taken counts its packets.
	stream, taken uint64
	partials      map[uint64]*partial // by id
	compressor    compressor
}

type partial struct {
	data []byte
	size int
}

func (a *assembler) drop(id uint64) {
	if p := a.partials[id]; p != nil {
		a.memory.free(p)
		delete(a.partials, id)
	}
}

func (a *assembler) dropAll() {
	for id := range a.partials {
		a.drop(id)
	}
}

func (a *assembler) follow(bootID uint64) {
	if bootID != a.bootID {
		a.dropAll()
		a.bootID, a.number, a.stream = bootID, 0, 0
	}
}

// addChunk takes one chunk. A sender writes one such datagram at a time, so a chunk out of step means that one is lost.
func (a *assembler) addChunk(e envelope, body []byte) (err error) {
	if e.offset == 0 {
		a.follow(e.bootID)
		// What a dead connection still had on its way must not come after what its successor brought.
		if e.number <= a.number {
			return errLate
		}
		a.number = e.number
	}
	if e.bootID != a.bootID || e.number != a.number {
		return errMissingChunk
	}
	if e.kind == kindCompressedChunk {
		body, err = a.compressor.decompress(body)
	}
	if err != nil {
		return err
	}
	return a.add(e.service, chunksID, e.size, e.offset, body)
}

// addPacket takes a packet if it is its stream's next. It calls answer before it delivers anything, so that the
// sender need not wait for the handlers.
func (a *assembler) addPacket(e envelope, body []byte, answer func(ack)) (err error) {
	a.follow(e.bootID)
	switch {
	case len(body) < packetHeader:
		return errBadBody
	case e.number < a.stream:
		return errLate
	case e.number > a.stream:
		a.dropAll()
		a.stream, a.taken = e.number, 0
	}
	number, sentAt := binary.BigEndian.Uint64(body), time.Duration(binary.BigEndian.Uint64(body[8:]))
	isNext := number == a.taken
	if isNext {
		a.taken++
	}
	answer(ack{stream: a.stream, taken: a.taken, outOfOrder: number > a.taken, sentAt: sentAt})
	if !isNext {
		return nil
	}
	body = body[packetHeader:]
	if e.kind == kindCompressedPacket {
		body, err = a.compressor.decompress(body)
	}
	for f := stored.Read(body); len(f.Rest()) > 0; {
		service, id, size, offset, data := f.Text(), f.Uint(), f.Uint(), f.Uint(), f.Bytes()
		if f.Err() != nil || id == chunksID || size > maxDatagram || offset > size {
			return errBadBody
		}
		if failure := a.add(service, id, int(size), int(offset), data); failure != nil {
			err = failure
		}
	}
	return err
}

func (a *assembler) add(service string, id uint64, size, offset int, data []byte) error {
	if offset == 0 {
		a.drop(id)
		if len(data) == size {
			a.deliver(service, data)
			return nil
		}
		buffer := a.memory.allocate(size)
		if buffer == nil {
			return errNoRoom
		}
		if a.partials == nil {
			a.partials = map[uint64]*partial{}
		}
		a.partials[id] = &partial{data: buffer, size: size}
	}
	p := a.partials[id]
	switch {
	case p == nil || offset != len(p.data) || size != p.size:
		return errMissingChunk
	case offset+len(data) > size:
		a.drop(id)
		return errBadBody
	}
	p.data = append(p.data, data...)
	if len(p.data) == size {
		a.deliver(service, p.data)
		a.drop(id)
	}
	return nil
}
