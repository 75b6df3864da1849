package schema

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/hamba/avro/v2"

	"github.com/geminga-mq/geminga/internal/avroschema"
)

func (p *parsed) parseAvro(canonical io.Writer) error {
	var tree any
	if err := json.Unmarshal(p.Data, &tree); err != nil {
		return err
	}
	if object, _ := tree.(map[string]any); p.Type == JSON && object["type"] == "object" {
		return json.NewEncoder(canonical).Encode(tree)
	}
	var err error
	p.avro, err = avroschema.Parse(p.Data)
	if err != nil {
		return err
	}
	return json.NewEncoder(canonical).Encode(describe(p.avro, map[string]bool{}))
}

func resolved(t avro.Schema) avro.Schema {
	if ref, ok := t.(*avro.RefSchema); ok {
		return ref.Schema()
	}
	return t
}

// describe returns all that a type says but its documentation. Avro's canonical form would not do: it leaves
// out defaults, aliases and logical types, which change what a reader gets.
func describe(t avro.Schema, seen map[string]bool) any {
	t = resolved(t)
	d := map[string]any{}
	if t, ok := t.(interface{ Props() map[string]any }); ok {
		maps.Copy(d, t.Props())
		delete(d, "doc")
	}
	d["type"] = t.Type()
	if t, ok := t.(avro.NamedSchema); ok {
		if seen[t.FullName()] {
			return t.FullName()
		}
		seen[t.FullName()] = true
		d["name"], d["aliases"] = t.FullName(), slices.Sorted(slices.Values(t.Aliases()))
	}
	if t, ok := t.(avro.LogicalTypeSchema); ok && t.Logical() != nil {
		d["logicalType"] = t.Logical().Type()
		if decimal, ok := t.Logical().(*avro.DecimalLogicalSchema); ok {
			d["precision"], d["scale"] = decimal.Precision(), decimal.Scale()
		}
	}
	var parts []any
	switch t := t.(type) {
	case *avro.RecordSchema:
		for _, f := range t.Fields() {
			parts = append(parts, []any{f.Name(), slices.Sorted(slices.Values(f.Aliases())), f.Props(), describe(f.Type(), seen)})
		}
	case *avro.UnionSchema:
		for _, branch := range t.Types() {
			parts = append(parts, describe(branch, seen))
		}
	case *avro.ArraySchema:
		parts = []any{describe(t.Items(), seen)}
	case *avro.MapSchema:
		parts = []any{describe(t.Values(), seen)}
	case *avro.EnumSchema:
		parts = []any{t.Symbols(), t.Default()}
	case *avro.FixedSchema:
		parts = []any{t.Size()}
	}
	return []any{d, parts}
}

// maxSteps bounds the comparison of two schemas, which for wide unions grows with the product of their sizes.
const maxSteps = 2_000_000

// maxNesting bounds its stack. Records that refer to each other nest far deeper than their text does.
const maxNesting = 2000

var errTooComplex = errors.New("the two schemas are too complex to compare")

// promotions gives the types that can read each other type.
var promotions = map[avro.Type][]avro.Type{
	avro.Int: {avro.Long, avro.Float, avro.Double}, avro.Long: {avro.Float, avro.Double}, avro.Float: {avro.Double},
	avro.String: {avro.Bytes}, avro.Bytes: {avro.String},
}

// resolution applies Avro's rules of schema resolution. The library's checker sees only the defaults that
// its parser accepts, and its work has no bound.
type resolution struct {
	steps, nesting int
	// entered holds the pairs of records that are being compared, or have been found to fit.
	entered map[[2]*avro.RecordSchema]bool
}

// avroReads returns why some of the writer's data could not be read.
func avroReads(reader, writer avro.Schema) error {
	if reader == nil || writer == nil {
		return nil
	}
	return (&resolution{entered: map[[2]*avro.RecordSchema]bool{}}).reads(reader, writer)
}

func (r *resolution) spend(steps int) error {
	r.steps += steps
	if r.steps > maxSteps {
		return errTooComplex
	}
	return nil
}

func (r *resolution) reads(reader, writer avro.Schema) error {
	reader, writer = resolved(reader), resolved(writer)
	if err := r.spend(1); err != nil {
		return err
	}
	if union, ok := writer.(*avro.UnionSchema); ok {
		for _, branch := range union.Types() {
			if err := r.reads(reader, branch); err != nil {
				return err
			}
		}
		return nil
	}
	if union, ok := reader.(*avro.UnionSchema); ok {
		if err := r.spend(len(union.Types())); err != nil {
			return err
		}
		reader = r.branchFor(union, writer)
	}
	if reader == nil || !r.matches(reader, writer) {
		return fmt.Errorf("%s cannot be read as %s", label(writer), label(reader))
	}
	switch reader := reader.(type) {
	case *avro.RecordSchema:
		return r.readsRecord(reader, writer.(*avro.RecordSchema))
	case *avro.ArraySchema:
		return r.reads(reader.Items(), writer.(*avro.ArraySchema).Items())
	case *avro.MapSchema:
		return r.reads(reader.Values(), writer.(*avro.MapSchema).Values())
	case *avro.EnumSchema:
		return r.readsEnum(reader, writer.(*avro.EnumSchema))
	case *avro.FixedSchema:
		if size := writer.(*avro.FixedSchema).Size(); size != reader.Size() {
			return fmt.Errorf("%s of %d bytes cannot be read as %d", label(writer), size, reader.Size())
		}
	}
	return nil
}

// matches looks no deeper than types and names.
func (r *resolution) matches(reader, writer avro.Schema) bool {
	if reader.Type() != writer.Type() {
		return slices.Contains(promotions[writer.Type()], reader.Type())
	}
	named, ok := reader.(avro.NamedSchema)
	if !ok {
		return true
	}
	r.steps += len(named.Aliases())
	other := writer.(avro.NamedSchema)
	return named.Name() == other.Name() || slices.Contains(named.Aliases(), other.FullName())
}

// branchFor returns the branch that reads a type, or nil. One of the same full name goes before any other.
func (r *resolution) branchFor(union *avro.UnionSchema, writer avro.Schema) (found avro.Schema) {
	for _, branch := range union.Types() {
		branch = resolved(branch)
		if r.steps > maxSteps || !r.matches(branch, writer) {
			continue
		}
		if found == nil || label(branch) == label(writer) {
			found = branch
		}
	}
	return found
}

func (r *resolution) readsRecord(reader, writer *avro.RecordSchema) error {
	pair := [2]*avro.RecordSchema{reader, writer}
	if r.entered[pair] {
		return nil
	}
	r.entered[pair] = true
	r.nesting++
	if r.nesting > maxNesting {
		return errTooComplex
	}
	defer func() { r.nesting-- }()
	if err := r.spend(len(reader.Fields()) + len(writer.Fields())); err != nil {
		return err
	}
	written := make(map[string]*avro.Field, len(writer.Fields()))
	for _, field := range writer.Fields() {
		written[field.Name()] = field
	}
	for _, field := range reader.Fields() {
		source := written[field.Name()]
		for _, alias := range field.Aliases() {
			r.steps++
			if source == nil {
				source = written[alias]
			}
		}
		if source == nil && field.Prop(avroschema.DefaultProperty) == nil {
			return fmt.Errorf("field %s of %s is not written, and has no default", field.Name(), reader.Name())
		}
		if source == nil {
			continue
		}
		if err := r.reads(field.Type(), source.Type()); err != nil {
			return fmt.Errorf("field %s: %.500v", field.Name(), err)
		}
	}
	return nil
}

func (r *resolution) readsEnum(reader, writer *avro.EnumSchema) error {
	if err := r.spend(len(reader.Symbols()) + len(writer.Symbols())); err != nil || reader.HasDefault() {
		return err
	}
	known := make(map[string]bool, len(reader.Symbols()))
	for _, symbol := range reader.Symbols() {
		known[symbol] = true
	}
	for _, symbol := range writer.Symbols() {
		if !known[symbol] {
			return fmt.Errorf("%s lacks the symbol %s, and has no default", label(reader), symbol)
		}
	}
	return nil
}

func label(t avro.Schema) string {
	switch t := t.(type) {
	case nil:
		return "any type of the union"
	case avro.NamedSchema:
		return string(t.Type()) + " " + t.FullName()
	default:
		return string(t.Type())
	}
}
