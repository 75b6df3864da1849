package avroschema

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// renaming gives a writer's types and fields the names that a reader's aliases stand for. A field's alias counts only in a
// record that then has the reader's name. Java checks the result more strictly than Pulsar checks a definition.
type renaming struct {
	*comparison
	types   map[name]name
	fields  map[name]map[string]string // by the reader's record
	entered map[*Type]bool             // of the reader
	renamed map[*Type]*Type            // of the writer
}

// underAliases returns a writer as a reader sees it.
func (c *comparison) underAliases(reader, writer *Type) *Type {
	r := renaming{c, map[name]name{}, map[name]map[string]string{}, map[*Type]bool{}, map[*Type]*Type{}}
	r.collect(reader)
	if len(r.types)+len(r.fields) == 0 || Equal(reader, writer) {
		return writer
	}
	return r.apply(writer)
}

func (r renaming) collect(t *Type) {
	if !r.spend(1 + len(t.aliases)) {
		return
	}
	for _, alias := range t.aliases {
		r.types[qualify(alias, t.name.space)] = t.name
	}
	if r.entered[t] {
		return
	}
	r.entered[t] = true
	for _, f := range t.Fields {
		for _, alias := range f.aliases {
			if r.fields[t.name] == nil {
				r.fields[t.name] = map[string]string{}
			}
			r.fields[t.name][alias] = f.Name
		}
	}
	for _, part := range t.parts() {
		r.collect(part)
	}
	for _, alias := range t.aliases {
		if fields := r.fields[t.name]; fields != nil {
			r.fields[qualify(alias, t.name.space)] = fields
		}
	}
}

func (r renaming) refuse(format string, args ...any) {
	r.abort(fmt.Errorf("the reader's aliases cannot be applied: "+format, args...))
}

func (r renaming) checkNames(names ...string) {
	if i := slices.IndexFunc(names, func(name string) bool { return strings.Contains(name, "$") }); i >= 0 {
		r.refuse("the name %q has a $", names[i])
	}
}

func (r renaming) apply(t *Type) *Type {
	if done := r.renamed[t]; done != nil {
		return done
	}
	renamed := &Type{Kind: t.Kind, name: t.name, Symbols: t.Symbols, Size: t.Size}
	r.renamed[t] = renamed
	other, aliased := r.types[t.name]
	if aliased && t.Kind.named() {
		renamed.name = other
	}
	if aliased || t.Kind == Record {
		r.checkNames(renamed.name.short)
		r.checkNames(t.Symbols...)
	}
	if t.Element != nil {
		renamed.Element = r.apply(t.Element)
	}
	for _, branch := range t.Branches {
		renamed.Branches = append(renamed.Branches, r.apply(branch))
	}
	if err := checkBranches(renamed); err != nil && checkBranches(t) == nil {
		r.refuse("%w", err)
	}
	r.unfinished[renamed] = true
	defer delete(r.unfinished, renamed)
	seen := map[string]bool{}
	for _, f := range t.Fields {
		field := &Field{Name: cmp.Or(r.fields[renamed.name][f.Name], f.Name), Type: r.apply(f.Type), attributes: f.attributes}
		r.checkNames(field.Name)
		if value, has := field.defaultValue(); has && !r.wellTyped(field.Type, value) {
			r.refuse("the default of the writer's field %s does not fit its type", f.Name)
		}
		if seen[field.Name] {
			r.refuse("two fields would be named %s", field.Name)
		}
		seen[field.Name] = true
		renamed.Fields = append(renamed.Fields, field)
	}
	return renamed
}
