// Package stored holds what every stored format has in common: it starts with
// a version, and a version newer than this binary knows is refused by name.
package stored

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"
)

// Format names a stored format and the newest version of it that this binary reads. Every older one is read too.
// A writer uses the lowest version that can express its value, and one above the first only where the region's version allows it.
type Format struct {
	Name    string
	Version int
}

// Check refuses a version that this binary cannot read.
func (f Format) Check(version int) error {
	switch {
	case version < 1:
		return fmt.Errorf("the %s is damaged: it has no version", f.Name)
	case version > f.Version:
		return fmt.Errorf("the %s has format version %d, and this binary knows only up to %d; run a newer geminga",
			f.Name, version, f.Version)
	}
	return nil
}

// Versioned is a record that may need more than the first version of its format.
type Versioned interface {
	// FormatVersion returns the lowest version that can express the record.
	FormatVersion() int
}

// Marshal encodes a struct as a JSON object whose first field is the version: 1, unless the record is [Versioned].
func (f Format) Marshal(record any) []byte {
	version := 1
	if versioned, ok := record.(Versioned); ok {
		version = versioned.FormatVersion()
	}
	if err := f.Check(version); err != nil {
		panic(err)
	}
	fields, err := json.Marshal(record)
	if err != nil || fields[0] != '{' {
		panic(fmt.Sprintf("a %s must be a plain struct: %v", f.Name, err))
	}
	data := fmt.Appendf(nil, `{"version":%d`, version)
	if len(fields) > len("{}") {
		data = append(data, ',')
	}
	return append(data, fields[1:]...)
}

func (f Format) Unmarshal(data []byte, record any) error {
	_, err := f.Decode(data, record)
	return err
}

// Decode is Unmarshal for a reader that needs to know the version.
func (f Format) Decode(data []byte, record any) (version int, err error) {
	if version, err = versionOf(data); err == nil {
		if err := f.Check(version); err != nil {
			return 0, err
		}
		err = json.Unmarshal(data, record)
	}
	if err != nil {
		return 0, fmt.Errorf("the %s is damaged: %w", f.Name, err)
	}
	return version, nil
}

// versionOf finds the version where Marshal puts it, which spares a second pass through the record.
func versionOf(data []byte) (int, error) {
	if rest, first := bytes.CutPrefix(data, []byte(`{"version":`)); first {
		digits, _, _ := bytes.Cut(rest, []byte(","))
		if version, err := strconv.Atoi(string(digits)); err == nil {
			return version, nil
		}
	}
	var header struct{ Version int }
	err := json.Unmarshal(data, &header)
	return header.Version, err
}

// ReadFile decodes a file that WriteFile wrote. A missing file gives fs.ErrNotExist.
func (f Format) ReadFile(path string, record any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := f.Unmarshal(data, record); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// WriteFile replaces a file with a record, as [ReplaceFile] does.
func (f Format) WriteFile(path string, record any) error {
	return ReplaceFile(path, ".new", bytes.NewReader(append(f.Marshal(record), '\n')))
}

// ReplaceFile writes a file durably, so that a crash leaves the old content or the new, whole. A crash may also leave
// a draft, whose name is the file's with a suffix.
func ReplaceFile(path, draftSuffix string, content io.Reader) error {
	draft, err := os.OpenFile(path+draftSuffix, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(draft, content)
	if err = errors.Join(err, draft.Sync(), draft.Close()); err != nil {
		return errors.Join(err, os.Remove(draft.Name()))
	}
	if err := os.Rename(draft.Name(), path); err != nil {
		return err
	}
	return Sync(filepath.Dir(path))
}

// Sync makes a file's contents durable, or the names in a folder.
func Sync(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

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

func (f *Fields) Rest() []byte { return f.rest }

func (f *Fields) Byte() byte {
	if len(f.rest) == 0 {
		f.fail()
		return 0
	}
	b := f.rest[0]
	f.rest = f.rest[1:]
	return b
}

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

// recentNames are what Name last returned, by their hash.
var recentNames [256]atomic.Pointer[string]

// Name is Text for one of a few short texts that recur in record after record, such as a region's name. They share
// their memory, and so are also quick to compare.
func (f *Fields) Name() string {
	field := f.Bytes()
	if len(field) > math.MaxUint8 {
		return string(field)
	}
	slot := &recentNames[byte(crc32.ChecksumIEEE(field))]
	name := slot.Load()
	if name == nil || *name != string(field) {
		name = new(string(field))
		slot.Store(name)
	}
	return *name
}

func (f *Fields) fail() { f.rest, f.err = nil, ErrShort }

// AppendList appends a field that ReadList reads: a length, then the items.
func AppendList[T any](dst []byte, items []T, appendItem func([]byte, T) []byte) []byte {
	dst = AppendInt(dst, int64(len(items)))
	for _, item := range items {
		dst = appendItem(dst, item)
	}
	return dst
}

// ReadList reads what AppendList wrote, with a function that reads one item from f. An empty list is nil.
func ReadList[T any](f *Fields, readItem func() T) (items []T) {
	for left := f.Count(); left > 0 && f.err == nil; left-- {
		items = append(items, readItem())
	}
	return items
}
