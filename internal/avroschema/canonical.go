package avroschema

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
)

// WriteCanonical writes all that a schema says, but for its documentation and the sort order of its fields. Avro's own canonical
// form leaves out defaults, aliases and logical types. Stored versions are derived from this form, so it must never change.
func (t *Type) WriteCanonical(w io.Writer) error {
	return json.NewEncoder(w).Encode(describer{map[*Type]string{}, map[string]int{}}.describe(t, ""))
}

type describer struct {
	labels map[*Type]string // of the named types so far
	uses   map[string]int   // of each label
}

// ownKeys are the attributes that are not described as they are written.
var ownKeys = map[Kind][]string{
	Record: {"name", "namespace", "aliases", "fields"}, Enum: {"name", "namespace", "aliases", "symbols", "default"},
	Fixed: {"name", "namespace", "aliases", "size"}, Array: {"items"}, Map: {"values"},
}

// describe gives a type that has no namespace the one around it.
func (s describer) describe(t *Type, space string) any {
	if label, seen := s.labels[t]; seen {
		return label
	}
	d := describeAttributes(without(t.attributes, ownKeys[t.Kind]...))
	delete(d, "doc")
	d["type"] = t.Kind
	if t.Kind.named() {
		written, _ := t.attributes["name"].(string)
		own, _ := t.attributes["namespace"].(string)
		full := qualify(escape(written), cmp.Or(escape(own), space))
		label := full.String()
		space = full.space
		s.uses[label]++
		if s.uses[label] > 1 {
			label = fmt.Sprint(label, "#", s.uses[label])
		}
		s.labels[t] = label
		d["name"], d["aliases"] = label, describeAliases(t.aliases, space)
	}
	if precision, scale, ok := t.Decimal(); ok {
		d["precision"], d["scale"] = precision, scale
	}
	var parts []any
	switch t.Kind {
	case Record:
		for _, f := range t.Fields {
			properties := describeAttributes(f.properties())
			if value, has := f.attributes["default"]; has {
				text, _ := json.Marshal(rounded(value)) // it came from JSON
				properties["geminga.default"] = string(text)
			}
			parts = append(parts, []any{escape(f.Name), describeAliases(f.aliases, ""), properties, s.describe(f.Type, space)})
		}
	case Enum:
		var symbols []string
		for _, symbol := range t.Symbols {
			symbols = append(symbols, escape(symbol))
		}
		parts = []any{symbols, escape(t.defaultSymbol)}
	case Fixed:
		parts = []any{t.Size}
	default:
		for _, part := range t.parts() {
			parts = append(parts, s.describe(part, space))
		}
	}
	return []any{d, parts}
}

func describeAliases(aliases []string, space string) (described []string) {
	for _, alias := range aliases {
		described = append(described, qualify(escape(alias), space).String())
	}
	slices.Sort(described)
	return described
}

// describeAttributes escapes whatever looks like a name, even where it means nothing.
func describeAttributes(attributes object) object {
	d := rounded(attributes).(object)
	for _, key := range []string{"items", "values", "name", "namespace", "aliases", "symbols"} {
		switch value := d[key].(type) {
		case string:
			d[key] = escape(value)
		case []any:
			for i, item := range value {
				if text, ok := item.(string); ok {
					value[i] = escape(text)
				}
			}
		}
	}
	return d
}

// rounded returns a copy of a JSON value whose numbers are all float64, where they can be.
func rounded(value any) any {
	switch value := value.(type) {
	case int64:
		return float64(value)
	case json.Number:
		if n, err := value.Float64(); err == nil {
			return n
		}
	case []any:
		items := make([]any, len(value))
		for i := range value {
			items[i] = rounded(value[i])
		}
		return items
	case object:
		members := make(object, len(value))
		for key := range value {
			members[key] = rounded(value[key])
		}
		return members
	}
	return value
}

// escape spells out each byte that Avro's specification does not allow where it is in a name.
func escape(name string) string {
	var escaped strings.Builder
	for i, c := range []byte(name) {
		startsPart := i == 0 || name[i-1] == '.'
		switch {
		case c == '_', 'a' <= c && c <= 'z', 'A' <= c && c <= 'Z', '0' <= c && c <= '9' && !startsPart:
			escaped.WriteByte(c)
		case c == '.' && !startsPart && i < len(name)-1:
			escaped.WriteByte(c)
		default:
			fmt.Fprintf(&escaped, "_x%02x", c)
		}
	}
	return escaped.String()
}
