package wire

import (
	"encoding/binary"

	"google.golang.org/protobuf/encoding/protowire"
)

// Parts returns a message's encoded metadata and its payload, without verifying the checksum.
func Parts(message []byte) (metadata, payload []byte, err error) { return splitMessage(message) }

// FromParts returns the message that has these parts, with its checksum.
func FromParts(metadata, payload []byte) []byte {
	message := make([]byte, checksumEnd, checksumEnd+4+len(metadata)+len(payload))
	message = binary.BigEndian.AppendUint32(message, uint32(len(metadata)))
	message = append(append(message, metadata...), payload...)
	writeChecksum(message)
	return message
}

// ParseFrame splits a frame whose leading size has been taken off, for a caller that does not use a Reader.
func ParseFrame(b []byte) (Frame, error) { return parseFrame(b) }

// Field is one field of an encoded protobuf message. Its slices point into that message.
type Field struct {
	Number protowire.Number
	Value  uint64 // of a varint field
	Bytes  []byte // of a length-delimited field, and then never nil
	Whole  []byte // the field as it is encoded, with its tag
}

// EachField visits the fields of an encoded protobuf message, and reports whether all of it could be read.
func EachField(encoded []byte, visit func(Field)) bool {
	f := fields{rest: encoded}
	for before := f.rest; f.next(); before = f.rest {
		field := Field{Number: f.number, Whole: before[:len(before)-len(f.rest)]}
		switch f.typ {
		case protowire.VarintType:
			field.Value = f.value
		case protowire.BytesType:
			field.Bytes = f.bytes
		}
		visit(field)
	}
	return !f.broken
}
