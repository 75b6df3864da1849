package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"sync"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// ErrTooLarge is wrapped by the error about a frame above the reader's limit.
var ErrTooLarge = errors.New("frame too large")

const (
	// A reader keeps a buffer of idleSize. Once that fills, it borrows one of busySize until the next ping or pong.
	idleSize = 1 << 10
	busySize = 32 << 10
)

// Reader cuts a stream into frames. A frame that is larger than its buffer gets one of its own,
// but not for the size that it claims alone: its first 32 KiB must have arrived.
type Reader struct {
	// Admit, if set, is asked before a frame gets a buffer of its own, and may block. The head has
	// the frame's command, or no kind if that has not all arrived.
	Admit func(head Frame, size int) error

	src         io.Reader
	limit       int
	own         []byte
	busy, large *[]byte // borrowed, or nil
	buf         []byte  // own or *busy
	start, end  int     // the unread part of buf
}

// NewReader returns a reader that refuses frames of more than limit bytes.
func NewReader(src io.Reader, limit int) *Reader {
	own := make([]byte, idleSize)
	return &Reader{src: src, limit: limit, own: own, buf: own}
}

func (r *Reader) SetLimit(limit int) { r.limit = limit }

// Next returns the next frame, which is valid until the following call of Next or Release.
func (r *Reader) Next() (Frame, error) {
	r.Release()
	if r.start == r.end {
		r.start, r.end = 0, 0
	}
	if err := r.fill(4); err != nil {
		return Frame{}, err
	}
	size := binary.BigEndian.Uint32(r.buf[r.start:])
	if int64(size) > int64(r.limit) {
		return Frame{}, fmt.Errorf("%w: %d bytes, and the limit is %d%s", ErrTooLarge, size, r.limit, otherProtocol(r.buf[r.start:]))
	}
	whole := 4 + int(size)
	if err := r.fill(min(whole, busySize)); err != nil {
		return Frame{}, err
	}
	if whole > busySize {
		return r.nextLarge(int(size))
	}
	r.start += whole
	frame, err := ParseFrame(r.buf[r.start-int(size) : r.start : r.start])
	if (frame.Kind == pb.Kind_PING || frame.Kind == pb.Kind_PONG) && r.start == r.end && r.busy != nil {
		putBuffer(r.busy)
		r.busy, r.buf, r.start, r.end = nil, r.own, 0, 0
		return Frame{Kind: frame.Kind}, err
	}
	return frame, err
}

// HasFrame reports whether Next can return without reading.
func (r *Reader) HasFrame() bool {
	_, _, whole := CutSized(r.buf[r.start:r.end])
	return whole
}

// otherProtocol explains a frame's size that is really the opening of a client with the wrong port or scheme.
func otherProtocol(opening []byte) string {
	switch string(opening[:4]) {
	case "GET ", "HEAD", "POST", "PUT ", "DELE":
		return "; it looks like HTTP, which has a port of its own"
	}
	if string(opening[:2]) == "\x16\x03" {
		return "; it looks like TLS, and this port takes pulsar://, not pulsar+ssl://"
	}
	return ""
}

// Release gives up the memory of a large frame without waiting for the next one.
func (r *Reader) Release() {
	if r.large != nil {
		putBuffer(r.large)
		r.large = nil
	}
}

// nextLarge reads the rest of a frame whose beginning fills the buffer.
func (r *Reader) nextLarge(size int) (Frame, error) {
	beginning := r.buf[4:]
	if r.Admit != nil {
		head, _ := ParseFrame(beginning) // a fault shows again in the whole frame
		if err := r.Admit(head, size); err != nil {
			return Frame{}, err
		}
	}
	r.large, r.start, r.end = getBuffer(size), 0, 0
	whole := (*r.large)[:size:size]
	if _, err := io.ReadFull(r.src, whole[copy(whole, beginning):]); errors.Is(err, io.EOF) {
		return Frame{}, io.ErrUnexpectedEOF
	} else if err != nil {
		return Frame{}, err
	}
	return ParseFrame(whole)
}

// fill reads until n bytes are unread. n is at most busySize.
func (r *Reader) fill(n int) error {
	for r.end-r.start < n {
		if r.start > 0 && r.start+n > len(r.buf) {
			r.start, r.end = 0, copy(r.buf, r.buf[r.start:r.end])
		}
		got, err := r.src.Read(r.buf[r.end:])
		r.end += got
		if r.end == idleSize && r.busy == nil {
			r.busy = getBuffer(busySize)
			r.buf = *r.busy
			copy(r.buf, r.own)
		}
		if err != nil && r.end-r.start < n {
			if errors.Is(err, io.EOF) && r.end > r.start {
				return io.ErrUnexpectedEOF
			}
			return err
		}
	}
	return nil
}

// buffers are pooled in four sizes to each power of two, so that none is much larger than its frame.
var buffers [4 * 32]sync.Pool // of *[]byte

func sizeClass(size int) (class, rounded int) {
	shift := bits.Len(uint(size-1)) - 3
	steps := (size-1)>>shift + 1 // from 5 to 8
	return 4*shift + steps - 5, steps << shift
}

func getBuffer(size int) *[]byte {
	class, rounded := sizeClass(size)
	if buffer, ok := buffers[class].Get().(*[]byte); ok {
		return buffer
	}
	return new(make([]byte, rounded))
}

func putBuffer(buffer *[]byte) {
	class, _ := sizeClass(len(*buffer))
	buffers[class].Put(buffer)
}
