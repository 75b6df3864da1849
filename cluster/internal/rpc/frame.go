// Package rpc carries pipelined calls between the nodes of a region. Requests
// on one connection arrive in the order they were sent; replies come in any order.
//
// Each frame, in either direction, is big-endian:
//
//	u32 body size | u64 call id | u8 label size | label | body
//
// A request's label is its method. A reply's is empty, or "error" when the body
// is the text of an error. If the call id has its top bit set, the error's code
// follows in the label, as in "error not-found".
package rpc

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"math/bits"
	"net"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	headerSize = 13
	maxBody    = 128 << 20
	errorLabel = "error"
	// wantsCode is in a call id, which every release echoes. A node of version 1 must be sent no code, since it takes
	// any label but errorLabel for success.
	wantsCode = 1 << 63

	readBufferSize = 64 << 10
	tlsRecordSize  = 16 << 10
	// Parts smaller than this are cheaper to copy than to pass to writev.
	copyBelow = 2 << 10
	// maxSpare bounds a buffer of such parts that is kept for the next write.
	maxSpare     = 256 << 10
	writeTimeout = 10 * time.Second
)

type header struct {
	size  int
	id    uint64
	label string
}

func readHeader(r *bufio.Reader) (header, error) {
	var fixed [headerSize]byte
	if _, err := io.ReadFull(r, fixed[:]); err != nil {
		return header{}, err
	}
	h := header{size: int(binary.BigEndian.Uint32(fixed[:])), id: binary.BigEndian.Uint64(fixed[4:])}
	if h.size > maxBody {
		return header{}, fmt.Errorf("a frame of %d bytes is over the limit of %d", h.size, maxBody)
	}
	label, err := r.Peek(int(fixed[12]))
	if err != nil {
		return header{}, err
	}
	h.label = string(label)
	_, err = r.Discard(len(label))
	return h, err
}

func totalSize(parts [][]byte) (size int) {
	for _, part := range parts {
		size += len(part)
	}
	return size
}

// outbox gathers frames, so that whatever queues up during one write leaves in the next.
// Its users bound it.
type outbox struct {
	mu      sync.Mutex
	buffers net.Buffers
	small   []byte // the parts that are copied
	placed  int    // so much of small is among the buffers, and the rest follows them
	filled  chan struct{}
}

func newOutbox() *outbox { return &outbox{filled: make(chan struct{}, 1)} }

// put queues a frame. Large parts are kept, not copied, and must never change.
func (o *outbox) put(id uint64, label string, parts [][]byte) {
	o.mu.Lock()
	o.small = binary.BigEndian.AppendUint32(o.small, uint32(totalSize(parts)))
	o.small = binary.BigEndian.AppendUint64(o.small, id)
	o.small = append(append(o.small, byte(len(label))), label...)
	for _, part := range parts {
		if len(part) < copyBelow {
			o.small = append(o.small, part...)
			continue
		}
		o.buffers, o.placed = append(o.buffers, o.small[o.placed:], part), len(o.small)
	}
	o.mu.Unlock()
	tasks.Signal(o.filled)
}

// drain writes frames to conn until ctx ends or a write fails.
func (o *outbox) drain(ctx context.Context, conn net.Conn) error {
	// TLS has no vectored write, and would give each buffer a record and a system call.
	var to io.Writer = conn
	flush := func() error { return nil }
	if _, vectored := conn.(*net.TCPConn); !vectored {
		records := bufio.NewWriterSize(conn, tlsRecordSize)
		to, flush = records, records.Flush
	}
	var small []byte // takes turns with the outbox's
	for tasks.Await(ctx, o.filled) {
		if cap(small) > maxSpare {
			small = nil
		}
		o.mu.Lock()
		buffers := append(o.buffers, o.small[o.placed:])
		small, o.small = o.small, small[:0]
		o.buffers, o.placed = nil, 0
		o.mu.Unlock()

		_ = conn.SetWriteDeadline(time.Now().Add(writeTimeout))
		if _, err := buffers.WriteTo(to); err != nil {
			return err
		}
		if err := flush(); err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}

// pools holds request buffers by the power of two that is their capacity.
var pools [32]sync.Pool

func getBuffer(size int) *[]byte {
	class := bits.Len(uint(max(size, 512) - 1))
	buffer, ok := pools[class].Get().(*[]byte)
	if !ok {
		buffer = new(make([]byte, 1<<class))
	}
	*buffer = (*buffer)[:size]
	return buffer
}

func putBuffer(buffer *[]byte) { pools[bits.Len(uint(cap(*buffer)-1))].Put(buffer) }
