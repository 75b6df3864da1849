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
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"

	"github.com/geminga-mq/geminga/internal/avroschema"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/protoschema"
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
	String         Type = 1
	JSON           Type = 2
	Protobuf       Type = 3
	Avro           Type = 4
	KeyValue       Type = 15
	ProtobufNative Type = 20
	// AutoConsume is a consumer's way to say that it takes any schema.
	AutoConsume Type = 21
	// External is described in another registry.
	External Type = 22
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

// parsed is a schema that has been read. Which of its parts are set depends on its type.
type parsed struct {
	Schema
	// digest is the same for schemas that differ only in how they are spelt. It is stored, and versions are
	// derived from it, so the way it is made must never change.
	digest [sha256.Size]byte

	// Pulsar judges a schema that is to be added, and less of one that is only compared. One that is damaged or incomparable has a flaw.
	damage       error // why nothing can be made of its definition
	incomparable error // why Pulsar would compare it with no other
	flaw         error // why Pulsar would not add it; 0.1.0 may have
	needsV2      bool  // 0.1.0 cannot read it

	avro       *avroschema.Type // nil for a JSON schema in the form that predates Avro's, of which nothing is known
	root       string           // the message of a ProtobufNative
	key, value *parsed
}

// parse returns a schema even with an error, if that is its damage.
func parse(s Schema) (*parsed, error) {
	p, err := parseWithin(s, 0)
	if err != nil {
		return nil, err
	}
	return p, p.damage
}

// parseWithin parses a schema that lies within so many KeyValues.
func parseWithin(s Schema, depth int) (p *parsed, err error) {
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
	switch s.Type {
	case Avro, JSON, Protobuf: // all three are described in Avro's language
		p.damage = p.invalid(p.parseAvro(canonical))
	case ProtobufNative:
		p.damage = p.invalid(p.parseProtobuf(canonical))
	case KeyValue:
		err = p.invalid(p.parseKeyValue(canonical, depth+1))
	case None, External:
	default:
		if len(s.Data) > 0 && (s.Type != String || string(s.Data) != "null") { // which the Python client sends
			p.flaw = p.invalid(errors.New("one of this type has no definition"))
		}
	}
	if s.Type != Protobuf && s.Type != KeyValue {
		p.incomparable = cmp.Or(p.damage, p.incomparable)
	}
	p.flaw = cmp.Or(p.damage, p.incomparable, p.flaw)
	canonical.Sum(p.digest[:0])
	return p, err
}

// invalid words a fault, if there is one, as a refusal.
func (p *parsed) invalid(fault error) error {
	if fault == nil || errors.Is(fault, ErrInvalid) {
		return fault
	}
	return refuse(ErrInvalid, "this is no %v schema: %v", p.Type, fault)
}

func (p *parsed) parseAvro(canonical io.Writer) error {
	var tree map[string]any
	if p.Type == JSON && json.Unmarshal(p.Data, &tree) == nil && tree["type"] == "object" {
		p.incomparable = p.invalid(errors.New("it must be described in Avro's language, not in JSON Schema"))
		return json.NewEncoder(canonical).Encode(tree)
	}
	s, err := avroschema.Parse(p.Data)
	if err != nil {
		return err
	}
	p.avro, p.needsV2, p.flaw = s.Type, s.NeedsV2, p.invalid(s.Flaw)
	if p.Type != Protobuf {
		p.incomparable = p.flaw
	}
	if p.Type == Avro && s.Kind == avroschema.Union {
		p.flaw = p.invalid(errors.New("it cannot be a union"))
	}
	return s.WriteCanonical(canonical)
}

func (p *parsed) parseProtobuf(canonical io.Writer) error {
	s, err := protoschema.Parse(p.Data)
	if err != nil {
		return err
	}
	p.root, p.needsV2, p.incomparable = string(s.Root), s.NeedsV2, p.invalid(s.Flaw)
	return s.WriteCanonical(canonical)
}

// sameVersion reports whether two schemas with different digests are one version all the same.
func (p *parsed) sameVersion(other *parsed) bool {
	if p.avro != nil && other.avro != nil {
		return p.Type == other.Type && avroschema.Equal(p.avro, other.avro)
	}
	return p.Type == other.Type && bytes.Equal(p.Data, other.Data) && maps.Equal(p.Properties, other.Properties)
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
	p.damage, p.incomparable = cmp.Or(p.key.damage, p.value.damage), cmp.Or(p.key.incomparable, p.value.incomparable)
	p.flaw, p.needsV2 = cmp.Or(p.key.flaw, p.value.flaw), p.key.needsV2 || p.value.needsV2
	fmt.Fprintf(canonical, "%x%x%s", p.key.digest, p.value.digest, p.encoding())
	return nil
}

func (p *parsed) encoding() string { return cmp.Or(p.Properties["kv.encoding.type"], "INLINE") }

func (p *parsed) half(which string, data []byte, depth int) (*parsed, error) {
	s, err := p.Schema.half(which, data)
	if err != nil {
		return nil, err
	}
	half, err := parseWithin(s, depth)
	if err == nil && s.Type == KeyValue && p.Properties[which+".schema.properties"] == "" {
		half.needsV2 = true
	}
	return half, err
}

// half returns the key or the value of a KeyValue.
func (s Schema) half(which string, data []byte) (Schema, error) {
	t, err := parseType(cmp.Or(s.Properties[which+".schema.type"], "BYTES"))
	half := Schema{Type: t, Data: data}
	if t == KeyValue && json.Unmarshal([]byte(cmp.Or(s.Properties[which+".schema.properties"], "{}")), &half.Properties) != nil {
		return half, fmt.Errorf("the properties of its %s cannot be read", which)
	}
	return half, err
}

// Text returns a schema's data as the admin API shows it.
func (s Schema) Text() string {
	halves, err := splitPair(s.Data)
	if s.Type != KeyValue || err != nil {
		return string(s.Data)
	}
	for i, which := range []string{"key", "value"} {
		half, _ := s.half(which, halves[i]) // one that cannot be read has no text
		text := json.RawMessage(`""`)
		_ = json.NewDecoder(bytes.NewReader(avroschema.WithoutComments([]byte(half.Text())))).Decode(&text) // nor has a primitive
		halves[i] = text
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
	if json.Unmarshal(avroschema.WithoutComments(s.Data), &pair) != nil || pair.Key == nil || pair.Value == nil {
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
