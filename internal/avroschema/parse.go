package avroschema

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"unicode"
)

// What 0.1.0 reads.
const v1Depth, v1Types = 200, 50_000

// Parse returns an error only for a definition from which no schema can be made. One with a lesser fault has a Flaw.
func Parse(definition []byte) (Schema, error) {
	p := parser{defined: map[string]*Type{}, byAlias: map[string]*Type{}, open: map[*Type]bool{}, v1Names: map[string]bool{}}
	tree, err := p.readJSON(definition)
	if err != nil {
		return Schema{}, err
	}
	if tree == nil {
		p.fail("it is null")
	}
	var root *Type
	p.read(&root, tree, "", 0)
	p.link()
	if p.err != nil {
		return Schema{}, p.err
	}
	return Schema{Type: root, Flaw: p.flaw, NeedsV2: p.needsV2 || p.types > v1Types}, nil
}

type parser struct {
	// err and flaw are the first of their kinds.
	err, flaw error
	needsV2   bool
	types     int

	defined, byAlias map[string]*Type
	open             map[*Type]bool  // the records whose fields are being read
	v1Names          map[string]bool // 0.1.0 takes an empty namespace for the one around it
	forward          []reference
	unions           []*Type
}

// A reference is a use of a name before its definition.
type reference struct {
	name string
	slot **Type
	// aliased is the type that had this name as an alias at that point, if any.
	aliased *Type
}

func (p *parser) fail(format string, args ...any) {
	if p.err == nil {
		p.err = fmt.Errorf(format, args...)
	}
}

func (p *parser) flawed(format string, args ...any) {
	if p.flaw == nil {
		p.flaw = fmt.Errorf(format, args...)
	}
}

// read puts the type that a JSON value describes in a slot, or leaves that to link.
func (p *parser) read(slot **Type, value any, space string, depth int) {
	p.types++
	p.needsV2 = p.needsV2 || depth+2 > v1Depth
	*slot = &Type{Kind: Null}
	switch value := value.(type) {
	case nil:
		p.flawed(`the null type is written in quotes, as "null"`)
	case string:
		p.refer(slot, value, space)
	case []any:
		t := *slot
		t.Kind, t.Branches, p.unions = Union, make([]*Type, len(value)), append(p.unions, t)
		for i, branch := range value {
			p.read(&t.Branches[i], branch, space, depth+1)
		}
	case object:
		p.readObject(slot, value, space, depth)
	default:
		p.fail("%v is no type", value)
	}
}

func (p *parser) refer(slot **Type, written, space string) {
	full := written
	if space != "" && !strings.Contains(written, ".") {
		full = space + "." + written
	}
	switch {
	case Kind(written).primitive():
		*slot = &Type{Kind: Kind(written)}
	case p.defined[full] != nil:
		*slot = p.defined[full]
	case p.defined[written] != nil:
		*slot, p.needsV2 = p.defined[written], p.needsV2 || !p.v1Names[full]
	default:
		p.forward = append(p.forward, reference{full, slot, p.byAlias[full]})
	}
}

func (p *parser) link() {
	for _, r := range p.forward {
		switch {
		case p.defined[r.name] != nil:
			*r.slot, p.needsV2 = p.defined[r.name], true
		case r.aliased != nil:
			*r.slot = r.aliased
			p.flawed("%q is only an alias, by which no type can be referred to", r.name)
		default:
			p.fail("unknown type %q", r.name)
		}
	}
	for _, union := range p.unions {
		if err := checkBranches(union); err != nil {
			p.flawed("%w", err)
		}
	}
}

func checkBranches(union *Type) error {
	seen := map[string]bool{}
	for _, branch := range union.Branches {
		if branch.Kind == Union {
			return fmt.Errorf("a %s is directly within another", Union)
		}
		if seen[branch.label()] {
			return fmt.Errorf("a union has %s twice", branch)
		}
		seen[branch.label()] = true
	}
	return nil
}

// required returns an attribute that must be there.
func (p *parser) required(o object, key, owner string) any {
	if value, has := o[key]; has {
		return value
	}
	for _, other := range slices.Sorted(maps.Keys(o)) {
		if strings.EqualFold(other, key) {
			p.flawed("%q is written in lower case", other)
			o[key] = o[other]
			delete(o, other)
			return o[key]
		}
	}
	p.fail("%s has no %q", owner, key)
	return nil
}

// optionalText takes anything but a string for none.
func (p *parser) optionalText(o object, key string) (text string, has bool) {
	text, has = o[key].(string)
	p.needsV2 = p.needsV2 || !has && o[key] != nil
	return text, has
}

func (p *parser) list(value any, key string) []any {
	list, ok := value.([]any)
	if !ok {
		p.flawed("%q must be a list", key)
	}
	return list
}

func (p *parser) texts(value any, key string) (texts []string) {
	for _, item := range p.list(value, key) {
		text, ok := item.(string)
		if !ok {
			p.fail("%q must be a list of strings", key)
		}
		texts = append(texts, text)
	}
	p.types += len(texts)
	return texts
}

func (p *parser) aliases(o object) []string {
	if value, has := o["aliases"]; has {
		return p.texts(value, "aliases")
	}
	return nil
}

// checkName allows what Java allows in a name, within Unicode's first plane.
func (p *parser) checkName(name string) {
	if name == "" {
		p.flawed("a name is empty")
	}
	for i, c := range name {
		if allowed := c == '_' || c == '$' || unicode.IsLetter(c) || i > 0 && unicode.IsDigit(c); !allowed || c > math.MaxUint16 {
			p.flawed("the name %q cannot have %q there", name, c)
		}
	}
}

func (p *parser) readObject(slot **Type, o object, space string, depth int) {
	t := *slot
	kind, isText := o["type"].(string)
	t.Kind, t.attributes = Kind(kind), o
	if kind == "error" {
		t.Kind = Record
	}
	switch branches, isList := o["type"].([]any); {
	case isList:
		p.flawed(`a union is a list, with no {"type": ...} around it`)
		p.read(slot, branches, space, depth+1)
	case !isText:
		p.fail(`an object's "type" must be a name`)
	case t.Kind.primitive():
	case t.Kind == Array:
		p.read(&t.Element, p.required(o, "items", "an array"), space, depth+1)
	case t.Kind == Map:
		p.read(&t.Element, p.required(o, "values", "a map"), space, depth+1)
	case t.Kind.named():
		p.readNamed(t, space, depth)
	default:
		p.refer(slot, kind, space)
	}
}

func (p *parser) readNamed(t *Type, space string, depth int) {
	o := t.attributes
	written, _ := p.required(o, "name", "a type").(string)
	if own, has := p.optionalText(o, "namespace"); has {
		p.v1Names[qualify(written, cmp.Or(own, space)).String()] = true
		space = own
	}
	t.name, t.aliases = qualify(written, space), p.aliases(o)
	for part := range strings.SplitSeq(t.label(), ".") {
		p.checkName(part)
	}
	if Kind(t.label()).primitive() {
		p.flawed("%q is the name of a primitive type", t.label())
	}
	for _, alias := range t.aliases {
		qualified := qualify(alias, t.name.space)
		p.checkName(qualified.short)
		p.byAlias[qualified.String()] = t
	}
	if t.Kind != Fixed {
		p.optionalText(o, "doc")
	}
	switch t.Kind {
	case Enum:
		p.readSymbols(t)
	case Fixed:
		size := p.required(o, "size", t.String())
		const maxSize = math.MaxInt32 - 8 // of an array in Java
		if n, ok := size.(int64); !ok || n > maxSize {
			p.flawed("the size of %s must be a whole number up to %d", t, maxSize)
		}
		t.Size, _ = whole(size)
		if t.Size < 0 {
			p.fail("the size of %s is negative", t)
		}
	}
	p.define(t)
	if t.Kind == Record {
		p.readFields(t, depth)
	}
}

// define lets a name be defined again as Java does, which compares the two before it has read the second's fields and properties.
func (p *parser) define(t *Type) {
	first := p.defined[t.label()]
	switch {
	case first == nil:
		p.defined[t.label()] = t
	case first.Kind != t.Kind, t.Kind == Record && !p.open[first],
		t.Kind != Record && (first.Size != t.Size || !slices.Equal(first.Symbols, t.Symbols) || len(first.properties()) > 0):
		p.flawed("the name %q is defined twice", t.label())
	default:
		p.needsV2 = true
	}
}

func (p *parser) readSymbols(t *Type) {
	t.Symbols = p.texts(p.required(t.attributes, "symbols", t.String()), "symbols")
	p.needsV2 = p.needsV2 || len(t.Symbols) == 0
	seen := map[string]bool{}
	for _, symbol := range t.Symbols {
		p.checkName(symbol)
		if seen[symbol] {
			p.fail("%s has the duplicate symbol %q", t, symbol)
		}
		seen[symbol] = true
	}
	symbol, has := p.optionalText(t.attributes, "default")
	t.defaultSymbol = symbol
	if has && !seen[symbol] {
		p.flawed("the default %q of %s is none of its symbols", symbol, t)
	}
}

func (p *parser) readFields(t *Type, depth int) {
	p.open[t] = true
	defer delete(p.open, t)
	seen := map[string]bool{}
	for _, item := range p.list(p.required(t.attributes, "fields", t.String()), "fields") {
		o, _ := item.(object)
		f := &Field{attributes: o, aliases: p.aliases(o)}
		f.Name, _ = p.required(o, "name", "a field").(string)
		p.checkName(f.Name)
		if seen[f.Name] {
			p.fail("%s has the duplicate field %q", t, f.Name)
		}
		seen[f.Name] = true
		p.optionalText(o, "doc")
		p.read(&f.Type, p.required(o, "type", "a field"), t.name.space, depth+2)

		order, has := o["order"]
		text, _ := order.(string)
		f.order = cmp.Or(strings.ToLower(text), "ascending")
		if has && !slices.Contains([]string{"ascending", "descending", "ignore"}, strings.ToLower(text)) {
			p.flawed("the order of field %q must be ascending, descending or ignore", f.Name)
		}
		p.needsV2 = p.needsV2 || text != strings.ToLower(text) ||
			!all(f.aliases, func(alias string) bool { return alias != "" && !strings.Contains(escape(alias), ".") })
		value, _ := f.defaultValue()
		if _, isText := value.(string); isText && f.isReal() {
			p.flawed("the default of field %q is no number", f.Name)
		}
		t.Fields = append(t.Fields, f)
	}
}
