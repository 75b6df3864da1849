// Package wire reads and writes the frames of Pulsar's binary protocol.
//
// Integers are big-endian. A frame is
//
//	u32 size of the rest | u32 size of the command | command | message
//
// where only SEND and MESSAGE have a message. The commands that run once per
// message have codecs of their own here, which do not allocate. The others go
// through the generated code in package pb.
package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"math"
	"math/bits"
	"sync"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// FrameOverhead is how much a frame may exceed the largest message.
const FrameOverhead = 10 << 10

// ErrMalformed is wrapped by every error about bytes that break the protocol.
var ErrMalformed = errors.New("malformed frame")

func malformed(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrMalformed, fmt.Sprintf(format, args...))
}

// Frame is one command. Its slices point into the bytes that it was parsed from.
type Frame struct {
	Kind    pb.Kind
	Body    []byte // the encoded command
	Message []byte // what follows the command
}

// ParseFrame splits a frame whose leading size has been taken off.
func ParseFrame(b []byte) (Frame, error) {
	command, message, ok := CutSized(b)
	if !ok {
		return Frame{}, malformed("the command does not fit in its frame of %d bytes", len(b))
	}
	frame := Frame{Message: message}
	f := fields{rest: command}
	for f.next() {
		if f.IsVarint(1) && f.Value <= math.MaxInt32 {
			frame.Kind = pb.Kind(f.Value)
		}
	}
	if f.broken || frame.Kind == 0 {
		return Frame{}, malformed("the command has no readable type")
	}
	// Protobuf allows the body ahead of the kind, hence a second pass.
	for f = (fields{rest: command}); f.next(); {
		if f.IsBytes(protowire.Number(frame.Kind)) {
			frame.Body = f.Bytes
		}
	}
	if frame.Body == nil && frame.Kind != pb.Kind_PING && frame.Kind != pb.Kind_PONG {
		return Frame{}, malformed("%v has no body", frame.Kind)
	}
	return frame, nil
}

// CutSized splits off a run of bytes that starts with its u32 size.
func CutSized(b []byte) (run, rest []byte, ok bool) {
	if len(b) < 4 || uint64(binary.BigEndian.Uint32(b)) > uint64(len(b)-4) {
		return nil, nil, false
	}
	end := 4 + int(binary.BigEndian.Uint32(b))
	return b[4:end], b[end:], true
}

// Decode copies the frame's command into body.
func (f Frame) Decode(body proto.Message) error {
	if len(f.Body) > 2*maxNested && countNested(f.Body, body.ProtoReflect().Descriptor()) > maxNested {
		return fmt.Errorf("%w: %v has more than %d properties, ids and ranges", ErrTooLarge, f.Kind, maxNested)
	}
	if err := proto.Unmarshal(f.Body, body); err != nil {
		return malformed("%v: %v", f.Kind, err)
	}
	return nil
}

// AppendFrame appends a whole frame. A nil body is an empty one, and only SEND
// and MESSAGE take a message.
func AppendFrame(dst []byte, kind pb.Kind, body proto.Message, message []byte) []byte {
	dst = appendHead(dst, kind, proto.Size(body), len(message))
	dst, err := proto.MarshalOptions{}.MarshalAppend(dst, body)
	if err != nil {
		// No message of ours has a required field or checks its strings.
		panic(fmt.Sprintf("wire: encoding %v: %v", kind, err))
	}
	return append(dst, message...)
}

// appendHead appends all of a frame that comes before the command's body.
func appendHead(dst []byte, kind pb.Kind, bodySize, messageSize int) []byte {
	number := protowire.Number(kind)
	size := sizeVarint(uint64(kind)) + protowire.SizeTag(number) + protowire.SizeBytes(bodySize)
	dst = binary.BigEndian.AppendUint32(dst, uint32(4+size+messageSize))
	dst = binary.BigEndian.AppendUint32(dst, uint32(size))
	dst = appendVarint(dst, 1, uint64(kind))
	dst = protowire.AppendTag(dst, number, protowire.BytesType)
	return protowire.AppendVarint(dst, uint64(bodySize))
}

// maxNested bounds the properties, ids and ranges in a command that the generated code decodes.
// One can take two bytes in a frame, and a hundred in memory.
const maxNested = 1 << 17

// countNested counts the messages within an encoded one. No command contains its own type, which bounds the depth.
func countNested(encoded []byte, of protoreflect.MessageDescriptor) (count int) {
	for f := (fields{rest: encoded}); f.next(); {
		if field := of.Fields().ByNumber(f.Number); field != nil && field.Message() != nil && f.IsBytes(f.Number) {
			count += 1 + countNested(f.Bytes, field.Message())
		}
	}
	return count
}

// AppendRenamingSuccess appends a SUCCESS that has the body of a CONSUMER_STATS_RESPONSE beside its own. A Go
// consumer that gets this in answer to SUBSCRIBE takes the name in it for its own in every later SUBSCRIBE.
func AppendRenamingSuccess(dst []byte, request uint64, name string) []byte {
	const requestField, nameField = 1, 7
	success := appendVarint(nil, requestField, request)
	stats := protowire.AppendString(protowire.AppendTag(appendVarint(nil, requestField, request), nameField, protowire.BytesType), name)

	command := appendVarint(nil, 1, uint64(pb.Kind_SUCCESS))
	command = protowire.AppendBytes(protowire.AppendTag(command, protowire.Number(pb.Kind_SUCCESS), protowire.BytesType), success)
	command = protowire.AppendBytes(protowire.AppendTag(command, protowire.Number(pb.Kind_CONSUMER_STATS_RESPONSE), protowire.BytesType), stats)
	dst = binary.BigEndian.AppendUint32(dst, uint32(4+len(command)))
	dst = binary.BigEndian.AppendUint32(dst, uint32(len(command)))
	return append(dst, command...)
}

// Field is one field of an encoded protobuf message.
type Field struct {
	Number protowire.Number
	typ    protowire.Type
	Value  uint64 // of a varint field
	Bytes  []byte // of a length-delimited field, and then never nil; points into the message
}

// IsVarint and IsBytes check the type as well as the number. Clients pass over a field of another type, so a message
// would otherwise be one thing to them and another to the broker.
func (f *Field) IsVarint(n protowire.Number) bool {
	return f.Number == n && f.typ == protowire.VarintType
}

func (f *Field) IsBytes(n protowire.Number) bool {
	return f.Number == n && f.typ == protowire.BytesType
}

// fields walks the fields of an encoded protobuf message.
type fields struct {
	Field
	rest   []byte
	broken bool // the walk ended on bytes that are no field
}

func (f *fields) next() bool {
	if len(f.rest) == 0 {
		return false
	}
	var tag, size int
	f.Number, f.typ, tag = protowire.ConsumeTag(f.rest)
	if tag < 0 || f.Number > protowire.MaxValidNumber {
		f.broken = true
		return false
	}
	switch b := f.rest[tag:]; f.typ {
	case protowire.VarintType:
		f.Value, size = protowire.ConsumeVarint(b)
	case protowire.BytesType:
		f.Bytes, size = protowire.ConsumeBytes(b)
	default:
		size = protowire.ConsumeFieldValue(f.Number, f.typ, b)
	}
	if size < 0 {
		f.broken = true
		return false
	}
	f.rest = f.rest[tag+size:]
	return true
}

// appendVarint appends a field whose number is below 16, so its tag is one byte.
func appendVarint(dst []byte, number byte, v uint64) []byte {
	return protowire.AppendVarint(append(dst, number<<3), v)
}

// sizeVarint is the size of what appendVarint appends.
func sizeVarint(v uint64) int { return 1 + protowire.SizeVarint(v) }

// EachField visits the fields of an encoded protobuf message, and reports whether all of it could be read.
func EachField(encoded []byte, visit func(Field)) bool {
	f := fields{rest: encoded}
	for ; f.next(); f.Field = (Field{}) {
		visit(f.Field)
	}
	return !f.broken
}

// Varint returns a field of an encoded message, or zero. Of a repeated field the last counts, as it does for clients.
func Varint(encoded []byte, n protowire.Number) (value uint64) {
	for f := (fields{rest: encoded}); f.next(); {
		if f.IsVarint(n) {
			value = f.Value
		}
	}
	return value
}

// Bytes is Varint for a length-delimited field.
func Bytes(encoded []byte, n protowire.Number) (value []byte) {
	for each := range Repeated(encoded, n) {
		value = each
	}
	return value
}

// Repeated yields each value of a length-delimited field.
func Repeated(encoded []byte, n protowire.Number) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for f := (fields{rest: encoded}); f.next(); {
			if f.IsBytes(n) && !yield(f.Bytes) {
				return
			}
		}
	}
}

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
	// Streams, if set, is asked before Admit. If it says yes, Next returns only the head, and the caller must call
	// CopyFrame or SkipFrame. Such a frame never needs a buffer of its own.
	Streams func(head Frame) bool
	Limit   int

	src         io.Reader
	own         []byte
	busy, large *[]byte // borrowed, or nil
	buf         []byte  // own or *busy
	start, end  int     // the unread part of buf
	size        int     // of the last frame, after its first four bytes
	streaming   bool    // only the head of the last frame has been read
}

// NewReader returns a reader that refuses frames of more than limit bytes.
func NewReader(src io.Reader, limit int) *Reader {
	own := make([]byte, idleSize)
	return &Reader{src: src, Limit: limit, own: own, buf: own}
}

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
	if int64(size) > int64(r.Limit) {
		return Frame{}, fmt.Errorf("%w: %d bytes, and the limit is %d%s", ErrTooLarge, size, r.Limit, otherProtocol(r.buf[r.start:]))
	}
	r.size = int(size)
	whole := 4 + r.size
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

// IsStreaming reports whether the rest of the last frame has yet to be read.
func (r *Reader) IsStreaming() bool { return r.streaming }

// CopyFrame writes the last frame as it came, with its size. The Frame is not valid afterwards. It does not serve for a
// PING or a PONG, whose bytes are not kept.
func (r *Reader) CopyFrame(w io.Writer) error {
	switch {
	case r.streaming:
		return r.stream(w)
	case r.large != nil:
		if _, err := w.Write(binary.BigEndian.AppendUint32(nil, uint32(r.size))); err != nil {
			return err
		}
		_, err := w.Write((*r.large)[:r.size])
		return err
	}
	_, err := w.Write(r.buf[r.start-r.size-4 : r.start])
	return err
}

// SkipFrame reads whatever is left of the last frame.
func (r *Reader) SkipFrame() error {
	if !r.streaming {
		return nil
	}
	return r.stream(io.Discard)
}

// stream passes on a frame whose beginning fills the buffer, and the rest through that buffer.
func (r *Reader) stream(w io.Writer) error {
	r.streaming = false
	for piece, left := r.buf, 4+r.size-len(r.buf); ; left -= len(piece) {
		if _, err := w.Write(piece); err != nil || left == 0 {
			return err
		}
		n, err := io.ReadAtLeast(r.src, r.buf[:min(left, len(r.buf))], 1)
		if errors.Is(err, io.EOF) {
			return io.ErrUnexpectedEOF
		} else if err != nil {
			return err
		}
		piece = r.buf[:n]
	}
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
	head, _ := ParseFrame(beginning) // a fault shows again in the whole frame
	if r.Streams != nil && r.Streams(head) {
		r.streaming, r.start, r.end = true, 0, 0
		return head, nil
	}
	if r.Admit != nil {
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
