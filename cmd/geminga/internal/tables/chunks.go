package tables

import (
	"fmt"
	"slices"

	"github.com/geminga-mq/geminga/internal/batch"
)

// The bounds on the messages whose chunks are held at one time.
const (
	maxAssembling      = 1000
	maxAssemblingBytes = 256 << 20
)

// assembler joins the chunks of one log's messages.
type assembler struct {
	open      []*assembly // oldest first
	bytes     int
	abandoned int
}

type assembly struct {
	key     string
	payload []byte
	next    int // the chunk that is due
}

// add returns a message's entry once it is given the last chunk. A chunk that was sent twice counts once.
func (a *assembler) add(h *batch.Header) (stored []byte, err error) {
	key := string(h.Producer) + "/" + string(h.ChunkOf)
	i := slices.IndexFunc(a.open, func(m *assembly) bool { return m.key == key })
	if i < 0 {
		i = len(a.open)
		a.open = append(a.open, &assembly{key: key})
	}
	m := a.open[i]
	if h.Chunk == 0 { // perhaps once more, from a producer that has started again
		a.bytes -= len(m.payload)
		m.payload = nil
		m.next = 0
	}
	if h.Chunk == m.next {
		a.bytes += len(h.Payload)
		m.payload = append(m.payload, h.Payload...)
		m.next++
	}
	switch {
	case m.next == h.Chunks:
		a.remove(i)
		return h.Unchunk(m.payload), nil
	case len(m.payload) > maxAssemblingBytes:
		a.remove(i)
		return nil, fmt.Errorf("its chunks have more than %d bytes", maxAssemblingBytes)
	}
	for ; len(a.open) > maxAssembling || a.bytes > maxAssemblingBytes; a.abandoned++ {
		a.remove(0)
	}
	return nil, nil
}

func (a *assembler) remove(i int) {
	a.bytes -= len(a.open[i].payload)
	a.open = slices.Delete(a.open, i, i+1)
}

func (a *assembler) unfinished() int { return a.abandoned + len(a.open) }
