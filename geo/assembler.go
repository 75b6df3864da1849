package geo

import (
	"errors"
	"sync"
	"time"

	"github.com/klauspost/compress/s2"

	"github.com/geminga-mq/geminga/internal/memory"
)

const (
	maxRemoteSenders = 4096
	senderIdle       = 30 * time.Second
)

var (
	errLate         = errors.New("a later datagram has overtaken it")
	errMissingChunk = errors.New("an earlier chunk of its datagram is missing")
	errNoRoom       = errors.New("too many datagrams are half received")
	errBadBody      = errors.New("its body does not match its envelope")
)

// assembler joins chunks into datagrams. A sender writes one datagram at a time, so it has at most
// one half received, and a chunk out of step means that one is lost.
type assembler struct {
	senders map[Address]*senderState
	// assembling counts the bytes of all senders. It passes the limit only with one datagram, which could not come otherwise.
	assembling, limit int
	lastExpiry        time.Time
	spare             sync.Pool // of *[]byte
}

type senderState struct {
	bootID, number uint64 // of its latest datagram
	partial        []byte // what has arrived of it
	size           int    // of all of it, while it is partial
	lastSeen       time.Time
	lastReceipt    time.Time
}

// sender returns the state kept for an address, or nil if there is no room for another.
func (a *assembler) sender(from Address, now time.Time) *senderState {
	s := a.senders[from]
	if s == nil {
		if len(a.senders) >= maxRemoteSenders {
			return nil
		}
		if a.senders == nil {
			a.senders = map[Address]*senderState{}
		}
		s = &senderState{}
		a.senders[from] = s
	}
	s.lastSeen = now
	return s
}

// expire forgets senders that have gone quiet, and frees what they left half sent.
func (a *assembler) expire(now time.Time) {
	if now.Sub(a.lastExpiry) < time.Second {
		return
	}
	a.lastExpiry = now
	for from, s := range a.senders {
		if now.Sub(s.lastSeen) > senderIdle {
			a.take(s)
			delete(a.senders, from)
		}
	}
}

func (a *assembler) take(s *senderState) []byte {
	payload := s.partial
	a.assembling -= s.size
	s.partial, s.size = nil, 0
	return payload
}

// recycle takes back a datagram that nobody holds any more.
func (a *assembler) recycle(payload []byte) {
	if len(payload) > chunkSize {
		a.spare.Put(new(payload))
	}
}

// buffer returns an empty buffer for a datagram. A new one is a little too large, so as to fit those of about its size.
func (a *assembler) buffer(size int) []byte {
	if size <= chunkSize {
		return make([]byte, 0, size)
	}
	if spare, ok := a.spare.Get().(*[]byte); ok && size <= cap(*spare) && cap(*spare) <= 2*size {
		return (*spare)[:0]
	}
	return make([]byte, 0, size+min(size/4, 4*chunkSize))
}

// add takes one chunk. It returns the datagram, never nil, once it is whole; that may be body itself.
func (a *assembler) add(s *senderState, e envelope, body []byte) ([]byte, error) {
	if e.offset == 0 {
		// What a dead connection still had on its way must not come after what its successor brought.
		if e.bootID == s.bootID && e.number <= s.number {
			return nil, errLate
		}
		a.take(s)
		s.bootID, s.number = e.bootID, e.number
		if e.kind == kindChunk && len(body) == e.size {
			return body, nil
		}
		if a.assembling > 0 && a.assembling+e.size > memory.Scaled(a.limit) {
			return nil, errNoRoom
		}
		s.partial, s.size = a.buffer(e.size), e.size
		a.assembling += e.size
	}
	if e.bootID != s.bootID || e.number != s.number || e.offset != len(s.partial) || e.size != s.size {
		return nil, errMissingChunk
	}
	n, ok := decompressInto(s.partial[e.offset:e.size], e.kind, body)
	if !ok {
		a.take(s)
		return nil, errBadBody
	}
	s.partial = s.partial[:e.offset+n]
	if len(s.partial) < e.size {
		return nil, nil
	}
	return a.take(s), nil
}

func decompressInto(room []byte, kind kind, body []byte) (n int, ok bool) {
	if kind == kindChunk {
		return copy(room, body), len(body) <= len(room)
	}
	n, err := s2.DecodedLen(body)
	if err != nil || n > len(room) {
		return 0, false
	}
	_, err = s2.Decode(room[:n], body)
	return n, err == nil
}
