// Package schema keeps the schemas of a region's topics, and checks that a new version is compatible with earlier ones.
//
// Each node has a [Registry]. A topic's versions are the blobs of one storage.BlobSet, whose index any node changes by
// compare-and-set. So any node serves them, and all partitions share them. The syncer sends them to peer regions, and
// a topic's [ReplicationGate] keeps its entries from being stored there ahead of their schemas.
//
// These hold throughout:
//
//   - A version's id is derived from its content, and so means the same in every region.
//   - A version that is added while the topic is not replicated also has a number, counted from 0. Numbers never leave
//     the region.
//   - Versions from other regions merge in any order, and are never refused as incompatible, since messages have been
//     written with them. That case is recorded as a conflict.
package schema

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"github.com/hamba/avro/v2"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/geminga-mq/geminga/internal/errcode"
)

// maxSize bounds a schema's definition, name and properties together.
const maxSize = 1 << 20

// Each refusal wraps one of these, which gives it its code and its first words.
var (
	ErrInvalid      = errcode.InvalidSchema.Errorf("invalid schema")
	ErrIncompatible = errcode.IncompatibleSchema.Errorf("incompatible schema")
	ErrNotFound     = errcode.NotFound.Errorf("schema not found")
)

// refuse cuts the reason short, since it may quote the schema.
func refuse(kind error, format string, args ...any) error {
	return fmt.Errorf("%w: %.1000s", kind, fmt.Sprintf(format, args...))
}

// Type is a kind of schema, by its number in the protocol.
type Type int32

// The types that are more than a name.
const (
	// None is raw bytes: what a client without a schema writes.
	None           Type = 0
	JSON           Type = 2
	Protobuf       Type = 3
	Avro           Type = 4
	KeyValue       Type = 15
	ProtobufNative Type = 20
	// AutoConsume is a consumer's way to say that it takes any schema.
	AutoConsume Type = 21
)

var typeNames = []string{
	"NONE", "STRING", "JSON", "PROTOBUF", "AVRO", "BOOLEAN", "INT8", "INT16", "INT32", "INT64", "FLOAT", "DOUBLE", "DATE", "TIME",
	"TIMESTAMP", "KEY_VALUE", "INSTANT", "LOCAL_DATE", "LOCAL_TIME", "LOCAL_DATE_TIME", "PROTOBUF_NATIVE", "AUTO_CONSUME", "EXTERNAL",
}

// parseType reads a type as the admin API names it.
func parseType(name string) (Type, error) {
	if i := slices.Index(typeNames, name); i >= 0 || name == "BYTES" {
		return Type(max(i, 0)), nil
	}
	return None, refuse(ErrInvalid, "the type is one of %v, not %.100q", typeNames, name)
}

func (t Type) String() string {
	if !t.known() {
		return fmt.Sprint(int32(t))
	}
	return typeNames[t]
}

func (t Type) known() bool { return t >= 0 && int(t) < len(typeNames) }

// Schema is a schema as a client gives it and gets it back.
type Schema struct {
	Type       Type              `json:"type"`
	Name       string            `json:"name,omitempty"`
	Data       []byte            `json:"data,omitempty"`
	Properties map[string]string `json:"properties,omitempty"`
}

// parsed is a valid schema. Which of its parts are set depends on its type.
type parsed struct {
	Schema
	// digest is the same for schemas that differ only in how they are spelt. It is stored, and versions are
	// derived from it, so the way it is made must never change.
	digest [sha256.Size]byte

	avro       avro.Schema // nil for a JSON schema in the form that predates Avro's, of which nothing is known
	root       string      // the message of a ProtobufNative
	key, value *parsed
}

func parse(s Schema) (*parsed, error) { return parseWithin(s, 0) }

// parseWithin parses a schema that lies within so many KeyValues.
func parseWithin(s Schema, depth int) (*parsed, error) {
	size := len(s.Name) + len(s.Data)
	for key, value := range s.Properties {
		size += len(key) + len(value) + 8
	}
	if size > maxSize {
		return nil, refuse(ErrInvalid, "it has %d bytes, and the limit is %d", size, maxSize)
	}
	if !s.Type.known() || s.Type == AutoConsume {
		return nil, refuse(ErrInvalid, "a topic cannot have a schema of type %v", s.Type)
	}
	p, canonical := &parsed{Schema: s}, sha256.New()
	fmt.Fprintf(canonical, "%d:", s.Type)
	var err error
	switch s.Type {
	case Avro, JSON, Protobuf: // all three are described in Avro's language
		err = p.parseAvro(canonical)
	case ProtobufNative:
		err = p.parseProtobuf(canonical)
	case KeyValue:
		err = p.parseKeyValue(canonical, depth+1)
	}
	if err != nil && !errors.Is(err, ErrInvalid) {
		err = refuse(ErrInvalid, "this is no %v schema: %v", s.Type, err)
	}
	canonical.Sum(p.digest[:0])
	return p, err
}

// The data of a KeyValue is that of its two halves, and its properties name their types:
//
//	u32 size | key's data | u32 size | value's data
//
// The admin API shows it as {"key": ..., "value": ...}, with "" for a half that has no data.

const maxPairDepth = 4

func splitPair(data []byte) (halves [2][]byte, err error) {
	for i := range halves {
		if len(data) < 4 {
			return halves, errors.New("its data is cut short")
		}
		size := binary.BigEndian.Uint32(data)
		if size == math.MaxUint32 { // null
			size = 0
		}
		data = data[4:]
		if uint64(size) > uint64(len(data)) {
			return halves, errors.New("its data is cut short")
		}
		halves[i], data = data[:size], data[size:]
	}
	return halves, nil
}

func (p *parsed) parseKeyValue(canonical io.Writer, depth int) error {
	if depth > maxPairDepth {
		return fmt.Errorf("it nests deeper than %d", maxPairDepth)
	}
	halves, err := splitPair(p.Data)
	if err != nil {
		return err
	}
	p.key, err = p.half("key", halves[0], depth)
	if err != nil {
		return err
	}
	p.value, err = p.half("value", halves[1], depth)
	if err != nil {
		return err
	}
	fmt.Fprintf(canonical, "%x%x%s", p.key.digest, p.value.digest, p.encoding())
	return nil
}

func (p *parsed) encoding() string { return cmp.Or(p.Properties["kv.encoding.type"], "INLINE") }

func (p *parsed) half(which string, data []byte, depth int) (*parsed, error) {
	t, err := parseType(cmp.Or(p.Properties[which+".schema.type"], "BYTES"))
	if err != nil {
		return nil, err
	}
	s := Schema{Type: t, Data: data}
	if t == KeyValue && json.Unmarshal([]byte(p.Properties[which+".schema.properties"]), &s.Properties) != nil {
		return nil, fmt.Errorf("the properties of its %s cannot be read", which)
	}
	return parseWithin(s, depth)
}

// Text returns a schema's data as the admin API shows it.
func (s Schema) Text() string {
	halves, err := splitPair(s.Data)
	if s.Type != KeyValue || err != nil {
		return string(s.Data)
	}
	for i, half := range halves {
		if !json.Valid(half) {
			halves[i] = []byte(`""`)
		}
	}
	return fmt.Sprintf(`{"key":%s,"value":%s}`, halves[0], halves[1])
}

// FromText is the inverse of [Schema.Text].
func FromText(typeName, text string, properties map[string]string) (Schema, error) {
	t, err := parseType(typeName)
	s := Schema{Type: t, Data: []byte(text), Properties: properties}
	if t != KeyValue {
		return s, err
	}
	var pair struct{ Key, Value json.RawMessage }
	if json.Unmarshal(s.Data, &pair) != nil || pair.Key == nil || pair.Value == nil {
		return s, refuse(ErrInvalid, `a KEY_VALUE schema looks like {"key": "", "value": {"type": "record", ...}}`)
	}
	s.Data = nil
	for _, half := range [][]byte{pair.Key, pair.Value} {
		if string(half) == `""` {
			half = nil
		}
		s.Data = append(binary.BigEndian.AppendUint32(s.Data, uint32(len(half))), half...)
	}
	return s, nil
}

// maxProtobufDepth bounds the nesting of descriptors.
const maxProtobufDepth = 200

func (p *parsed) parseProtobuf(canonical io.Writer) error {
	var data struct {
		Files []byte `json:"fileDescriptorSet"`
		Root  string `json:"rootMessageTypeName"`
		File  string `json:"rootFileDescriptorName"`
	}
	if err := json.Unmarshal(p.Data, &data); err != nil {
		return err
	}
	var set descriptorpb.FileDescriptorSet
	if err := (proto.UnmarshalOptions{RecursionLimit: maxProtobufDepth}).Unmarshal(data.Files, &set); err != nil {
		return err
	}
	if !slices.ContainsFunc(set.File, func(file *descriptorpb.FileDescriptorProto) bool {
		return file.GetName() == data.File && declares(file, data.Root)
	}) {
		return fmt.Errorf("its descriptors have no message %.200q in a file %.200q", data.Root, data.File)
	}
	// Clients list the files in any order, and some list one more than once.
	slices.SortStableFunc(set.File, func(a, b *descriptorpb.FileDescriptorProto) int { return cmp.Compare(a.GetName(), b.GetName()) })
	set.File = slices.CompactFunc(set.File, func(a, b *descriptorpb.FileDescriptorProto) bool { return a.GetName() == b.GetName() })
	files, err := proto.MarshalOptions{Deterministic: true}.Marshal(&set)
	p.root = data.Root
	fmt.Fprintf(canonical, "%q%s", p.root, files)
	return err
}

func declares(file *descriptorpb.FileDescriptorProto, fullName string) bool {
	if file.GetPackage() != "" {
		var ok bool
		fullName, ok = strings.CutPrefix(fullName, file.GetPackage()+".")
		if !ok {
			return false
		}
	}
	messages := file.GetMessageType()
	for name := range strings.SplitSeq(fullName, ".") {
		i := slices.IndexFunc(messages, func(m *descriptorpb.DescriptorProto) bool { return m.GetName() == name })
		if i < 0 {
			return false
		}
		messages = messages[i].GetNestedType()
	}
	return true
}
