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
	"iter"
	"math"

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
