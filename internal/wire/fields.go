package wire

import "google.golang.org/protobuf/encoding/protowire"

// fields walks the fields of an encoded protobuf message.
type fields struct {
	rest   []byte
	broken bool // the walk ended on bytes that are no field

	number protowire.Number
	typ    protowire.Type
	value  uint64 // of a varint field
	bytes  []byte // of a length-delimited field
}

func (f *fields) next() bool {
	if len(f.rest) == 0 {
		return false
	}
	var tag, size int
	f.number, f.typ, tag = protowire.ConsumeTag(f.rest)
	if tag < 0 || f.number > protowire.MaxValidNumber {
		f.broken = true
		return false
	}
	switch b := f.rest[tag:]; f.typ {
	case protowire.VarintType:
		f.value, size = protowire.ConsumeVarint(b)
	case protowire.BytesType:
		f.bytes, size = protowire.ConsumeBytes(b)
	default:
		size = protowire.ConsumeFieldValue(f.number, f.typ, b)
	}
	if size < 0 {
		f.broken = true
		return false
	}
	f.rest = f.rest[tag+size:]
	return true
}

func (f *fields) isVarint(n protowire.Number) bool {
	return f.number == n && f.typ == protowire.VarintType
}

func (f *fields) isBytes(n protowire.Number) bool {
	return f.number == n && f.typ == protowire.BytesType
}

// appendVarint appends a field whose number is below 16, so its tag is one byte.
func appendVarint(dst []byte, number byte, v uint64) []byte {
	return protowire.AppendVarint(append(dst, number<<3), v)
}

// sizeVarint is the size of what appendVarint appends.
func sizeVarint(v uint64) int { return 1 + protowire.SizeVarint(v) }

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
