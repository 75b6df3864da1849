package schema

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	"github.com/hamba/avro/v2"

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
