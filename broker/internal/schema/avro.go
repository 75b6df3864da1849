package schema

import (
	"encoding/json"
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
