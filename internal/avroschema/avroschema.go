// Package avroschema reads and compares Avro schemas as Pulsar does. Pulsar uses Avro's Java library, which differs from
// Avro's specification in many ways, and where they differ this follows the library.
//
// It also reads every definition that 0.1.0 accepted, since topics have those, and tells the two kinds apart.
package avroschema

import (
	"math"
	"reflect"
	"slices"
	"strings"
)

// Kind is what a definition calls a type's "type".
type Kind string

// The kinds. An "error" is a Record.
const (
	Null    Kind = "null"
	Boolean Kind = "boolean"
	Int     Kind = "int"
	Long    Kind = "long"
	Float   Kind = "float"
	Double  Kind = "double"
	Bytes   Kind = "bytes"
	String  Kind = "string"
	Record  Kind = "record"
	Enum    Kind = "enum"
	Fixed   Kind = "fixed"
	Array   Kind = "array"
	Map     Kind = "map"
	Union   Kind = "union"
)

func (k Kind) primitive() bool {
	return slices.Contains([]Kind{Null, Boolean, Int, Long, Float, Double, Bytes, String}, k)
}

func (k Kind) named() bool { return k == Record || k == Enum || k == Fixed }

// Schema is a definition that has been read.
type Schema struct {
	*Type
	// Flaw is why Pulsar would refuse the definition, if it would.
	Flaw error
	// NeedsV2 says that 0.1.0 cannot read the definition.
	NeedsV2 bool
}

// Type is a part of a schema. Every use of a name leads to the same Type, so records can form cycles.
type Type struct {
	Kind     Kind
	Fields   []*Field // of a Record
	Branches []*Type  // of a Union
	Element  *Type    // of an Array or a Map
	Symbols  []string // of an Enum
	Size     int64    // of a Fixed

	name          name
	aliases       []string // as they are written
	defaultSymbol string
	// attributes are all that the definition says of it, as JSON values.
	attributes object
}

// Field is a part of a record.
type Field struct {
	Name string
	Type *Type

	aliases    []string
	order      string
	attributes object
}

type name struct{ space, short string }

// qualify reads a name that is written within a namespace.
func qualify(written, space string) name {
	if dot := strings.LastIndexByte(written, '.'); dot >= 0 {
		return name{written[:dot], written[dot+1:]}
	}
	return name{space, written}
}

func (n name) String() string {
	if n.space == "" {
		return n.short
	}
	return n.space + "." + n.short
}

// label tells the branches of a union apart.
func (t *Type) label() string {
	if t.Kind.named() {
		return t.name.String()
	}
	return string(t.Kind)
}

func (t *Type) String() string {
	if t.Kind.named() {
		return string(t.Kind) + " " + t.name.String()
	}
	return string(t.Kind)
}

// parts returns the types that are directly within a type.
func (t *Type) parts() (parts []*Type) {
	if t.Element != nil {
		return []*Type{t.Element}
	}
	for _, f := range t.Fields {
		parts = append(parts, f.Type)
	}
	return append(parts, t.Branches...)
}

// LogicalType returns what the definition claims, which may not suit the kind.
func (t *Type) LogicalType() string {
	logical, _ := t.attributes["logicalType"].(string)
	return logical
}

// Decimal returns the digits of a well-formed decimal: all of them, and those after the point.
func (t *Type) Decimal() (precision, scale int64, ok bool) {
	precision, _ = whole(t.attributes["precision"])
	scale, ok = whole(t.attributes["scale"])
	most := math.Inf(1)
	if t.Size > 0 {
		most = math.Log10(2) * (8*float64(t.Size) - 1)
	}
	return precision, scale, ok && t.LogicalType() == "decimal" && (t.Kind == Bytes || t.Kind == Fixed) &&
		0 < precision && float64(precision) <= most && 0 <= scale && scale <= precision
}

// whole cuts a number's fraction off, and takes null for 0.
func whole(value any) (n int64, ok bool) {
	switch value := value.(type) {
	case int64:
		return value, true
	case float64:
		return int64(value), math.Abs(value) < 1<<62
	}
	return 0, value == nil
}

// without returns the attributes that have none of the given keys.
func without(attributes object, keys ...string) object {
	rest := object{}
	for key, value := range attributes {
		if !slices.Contains(keys, key) {
			rest[key] = value
		}
	}
	return rest
}

// properties are the attributes to which Avro gives no meaning.
func (t *Type) properties() object {
	properties := without(t.attributes, "type", "name", "namespace", "aliases", "doc", "fields", "symbols", "items", "values", "size")
	if t.Kind == Enum {
		delete(properties, "default")
	}
	return properties
}

func (f *Field) properties() object {
	return without(f.attributes, "type", "name", "aliases", "doc", "default", "order")
}

// Equal reports whether Pulsar takes two schemas for one version. It disregards aliases, documentation and the default of an enum.
func Equal(a, b *Type) bool { return equality{}.holds(a, b) }

// equality has the pairs of types that have been met. The first that differs ends the comparison.
type equality map[[2]*Type]bool

func (met equality) holds(a, b *Type) bool {
	if met[[2]*Type{a, b}] {
		return true
	}
	met[[2]*Type{a, b}] = true
	sameField := func(a, b *Field) bool {
		first, has := a.defaultValue()
		second, alsoHas := b.defaultValue()
		return a.Name == b.Name && a.order == b.order && has == alsoHas && reflect.DeepEqual(a.properties(), b.properties()) &&
			(reflect.DeepEqual(first, second) || isNaN(first) && isNaN(second))
	}
	return a.Kind == b.Kind && a.name == b.name && a.Size == b.Size && slices.Equal(a.Symbols, b.Symbols) &&
		reflect.DeepEqual(a.properties(), b.properties()) && slices.EqualFunc(a.Fields, b.Fields, sameField) &&
		slices.EqualFunc(a.parts(), b.parts(), met.holds)
}

func isNaN(value any) bool {
	number, _ := value.(float64)
	return math.IsNaN(number)
}
