package avroschema

import (
	"errors"
	"fmt"
	"slices"
)

const (
	// maxSteps bounds the work of a comparison, which for wide unions grows with the product of their sizes.
	maxSteps = 2_000_000
	// maxNesting bounds its stack. Records that refer to each other nest far deeper than their text does.
	maxNesting = 2000
)

// ErrTooComplex ends a comparison that passes those bounds.
var ErrTooComplex = errors.New("the two schemas are too complex to compare")

// promotions gives the kinds that can read each other kind.
var promotions = map[Kind][]Kind{Int: {Long, Float, Double}, Long: {Float, Double}, Float: {Double}, String: {Bytes}, Bytes: {String}}

// Reads returns why Pulsar would hold that a reader cannot read what a writer writes. Unlike Avro's specification, it
// disregards the names of records and the symbols of enums.
func Reads(reader, writer *Type) error {
	c := &comparison{records: map[[2]*Type]*match{}, unfinished: map[*Type]bool{}}
	m := c.match(reader, c.underAliases(reader, writer))
	if c.aborted != nil {
		return c.aborted
	}
	return m.firstFault(map[*match]bool{})
}

type comparison struct {
	steps, nesting int
	// aborted is a fault that counts wherever it is met, even in a branch that is only tried.
	aborted error
	records map[[2]*Type]*match
	// unfinished has the records to whose fields aliases are being applied.
	unfinished map[*Type]bool
}

func (c *comparison) abort(err error) {
	if c.aborted == nil {
		c.aborted = err
	}
}

// spend reports whether the comparison goes on.
func (c *comparison) spend(steps int) bool {
	c.steps += steps
	if c.steps > maxSteps || c.nesting > maxNesting {
		c.abort(ErrTooComplex)
	}
	return c.aborted == nil
}

func (c *comparison) enter() bool {
	c.nesting++
	return c.spend(1)
}

func (c *comparison) leave() { c.nesting-- }

// A match says how one type reads another. A union's branch is chosen by the faults near the top of its match, and deeper ones
// then count against the whole. Nil is a match with nothing left to check.
type match struct {
	fault func() error // most are never read
	parts []part
}

type part struct {
	field string // empty unless the match is of records
	*match
}

func mismatch(reader, writer *Type) *match {
	return &match{fault: func() error { return fmt.Errorf("%s cannot be read as %s", writer, reader) }}
}

func (m *match) faulty() bool { return m != nil && m.fault != nil }

func (m *match) firstFault(visited map[*match]bool) error {
	if m == nil || visited[m] {
		return nil
	}
	if m.faulty() {
		return m.fault()
	}
	visited[m] = true
	for _, p := range m.parts {
		if err := p.firstFault(visited); err != nil && p.field != "" {
			return fmt.Errorf("field %s: %.500v", p.field, err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (c *comparison) match(reader, writer *Type) *match {
	defer c.leave()
	switch {
	case !c.enter():
		return nil
	case writer.Kind == Union:
		return c.matchBranches(reader, writer)
	case reader.Kind == Union:
		if branch := c.branchFor(reader, writer); branch != nil {
			return &match{parts: []part{{match: c.match(branch, writer)}}}
		}
		return &match{fault: func() error { return fmt.Errorf("%s cannot be read as any type of the union", writer) }}
	case slices.Contains(promotions[writer.Kind], reader.Kind):
		return nil
	case reader.Kind != writer.Kind:
		return mismatch(reader, writer)
	case reader.Kind == Record:
		return c.matchRecords(reader, writer)
	case reader.Element != nil:
		return &match{parts: []part{{match: c.match(reader.Element, writer.Element)}}}
	case reader.name.short != writer.name.short:
		return mismatch(reader, writer)
	case reader.Size != writer.Size:
		return &match{fault: func() error {
			return fmt.Errorf("%s of %d bytes cannot be read as %d", writer, writer.Size, reader.Size)
		}}
	}
	return nil
}

func (c *comparison) matchBranches(reader, union *Type) *match {
	m := new(match)
	if c.sameShape(reader, union, map[[2]*Type]bool{}) {
		return m
	}
	for _, branch := range union.Branches {
		m.parts = append(m.parts, part{match: c.match(reader, branch)})
	}
	return m
}

// sameShape reports whether two types are alike in all but their namespaces, defaults and properties.
func (c *comparison) sameShape(a, b *Type, met map[[2]*Type]bool) bool {
	defer c.leave()
	if !c.enter() || a.Kind != b.Kind || a.name.short != b.name.short || met[[2]*Type{a, b}] {
		return met[[2]*Type{a, b}]
	}
	met[[2]*Type{a, b}] = true // the first pair that differs ends the search
	return c.spend(len(a.Symbols)+len(a.Fields)+len(a.Branches)+len(b.Branches)) && a.Size == b.Size && slices.Equal(a.Symbols, b.Symbols) &&
		slices.EqualFunc(a.Fields, b.Fields, func(a, b *Field) bool { return a.Name == b.Name }) &&
		slices.EqualFunc(a.parts(), b.parts(), func(a, b *Type) bool { return c.sameShape(a, b, met) })
}

// branchFor returns the branch that reads a type, or nil. It is the one of that kind and full name; or a record whose fields
// match at first sight, for choice with the same short name; or the first to which the type can be promoted.
func (c *comparison) branchFor(union, writer *Type) (found *Type) {
	if !c.spend(len(union.Branches)) {
		return nil
	}
	for _, branch := range union.Branches {
		switch {
		case branch.Kind == writer.Kind && branch.name == writer.name:
			return branch
		case branch.Kind == Record && writer.Kind == Record:
			m := c.matchRecords(branch, writer)
			fits := c.spend(len(m.parts)) && !m.faulty() && !slices.ContainsFunc(m.parts, part.faulty)
			if fits && (found == nil || branch.name.short == writer.name.short) {
				found = branch
			}
		case found == nil && slices.Contains(promotions[writer.Kind], branch.Kind):
			found = branch
		}
	}
	return found
}

func (c *comparison) matchRecords(reader, writer *Type) *match {
	if m := c.records[[2]*Type{reader, writer}]; m != nil {
		return m
	}
	m := new(match)
	if !c.spend(1 + len(reader.Fields) + len(writer.Fields)) {
		return m
	}
	c.records[[2]*Type{reader, writer}] = m
	unwritten := make(map[string]*Field, len(reader.Fields))
	for _, f := range reader.Fields {
		unwritten[f.Name] = f
	}
	for _, written := range writer.Fields {
		if f := unwritten[written.Name]; f != nil {
			delete(unwritten, f.Name)
			read := part{f.Name, c.match(f.Type, written.Type)}
			m.parts = append(m.parts, read)
		}
	}
	for _, f := range reader.Fields {
		if unwritten[f.Name] == nil {
			continue
		}
		value, has := f.defaultValue()
		if !has {
			m.fault = func() error {
				return fmt.Errorf("field %s of %s is not written, and has no default", f.Name, reader.name.short)
			}
			break
		}
		if !c.encodes(f.Type, value) {
			c.abort(fmt.Errorf("field %s of %s is not written, and its default does not fit its type", f.Name, reader.name.short))
		}
	}
	return m
}
