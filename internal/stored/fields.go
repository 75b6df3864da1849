package stored

import (
	"encoding/binary"
	"errors"
)

// ErrShort reports binary data that ends inside a field.
var ErrShort = errors.New("it ends inside a field")

// AppendBytes appends a field that Fields.Bytes reads: a length, then the bytes.
func AppendBytes[T string | []byte](dst []byte, field T) []byte {
	return append(binary.AppendUvarint(dst, uint64(len(field))), field...)
}

// AppendInt appends a field that Fields.Int reads.
func AppendInt(dst []byte, field int64) []byte {
	return binary.AppendUvarint(dst, uint64(field))
}

// AppendInts is AppendInt for several fields.
func AppendInts(dst []byte, fields ...int64) []byte {
	for _, field := range fields {
		dst = AppendInt(dst, field)
	}
	return dst
}

// AppendBool appends a field that Fields.Bool reads: a byte of 1 or 0.
func AppendBool(dst []byte, field bool) []byte {
	if field {
		return append(dst, 1)
	}
	return append(dst, 0)
}

// Fields reads a binary record field by field. After the first field that does
// not fit, every read gives zero and Err says so: check once, at the end.
type Fields struct {
	rest []byte
	err  error
}

// Read starts reading data, which the results of Bytes and Rest share.
func Read(data []byte) Fields { return Fields{rest: data} }

// Err reports whether every read so far was whole.
func (f *Fields) Err() error { return f.err }

// Rest returns what has not been read.
func (f *Fields) Rest() []byte { return f.rest }

// Byte reads one byte.
func (f *Fields) Byte() byte {
	if len(f.rest) == 0 {
		f.fail()
		return 0
	}
	b := f.rest[0]
	f.rest = f.rest[1:]
	return b
}

// Bool reads what AppendBool wrote.
func (f *Fields) Bool() bool { return f.Byte() == 1 }

// Uint reads an unsigned varint.
func (f *Fields) Uint() uint64 {
	value, size := binary.Uvarint(f.rest)
	if size <= 0 {
		f.fail()
		return 0
	}
	f.rest = f.rest[size:]
	return value
}

// Int reads what AppendInt wrote.
func (f *Fields) Int() int64 { return int64(f.Uint()) }

// Count reads the length of a list. Each item takes at least a byte, so a
// damaged length cannot ask for more memory than the record itself took.
func (f *Fields) Count() int {
	count := f.Uint()
	if count > uint64(len(f.rest)) {
		f.fail()
		return 0
	}
	return int(count)
}

// Bytes reads what AppendBytes wrote.
func (f *Fields) Bytes() []byte { return f.Take(f.Count()) }

// Take reads a field whose size is known.
func (f *Fields) Take(size int) []byte {
	if size > len(f.rest) {
		f.fail()
		return nil
	}
	field := f.rest[:size:size]
	f.rest = f.rest[size:]
	return field
}

// Text reads what AppendBytes wrote, as a string.
func (f *Fields) Text() string { return string(f.Bytes()) }

func (f *Fields) fail() { f.rest, f.err = nil, ErrShort }
