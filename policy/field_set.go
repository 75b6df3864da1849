package policy

import (
	"context"
	"strings"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// maxFieldSetBytes keeps a record with several field sets far below the size that the store accepts.
const maxFieldSetBytes = 64 << 10

// A FieldSet holds named JSON values of one kind, such as failure domains, in the record of a region or a namespace.
// Each value merges separately, and all are deleted with their owner. The catalog does not interpret them.
type FieldSet struct {
	catalog *Catalog
	prefix  string
	owner   func() (record.Record, error)
}

// RegionFieldSet returns a region's values of one kind. The kind is part of the stored field names, so it must never
// change.
func (c *Catalog) RegionFieldSet(region, kind string) FieldSet {
	return FieldSet{c, kind + "/", func() (record.Record, error) { return c.findRegion(region) }}
}

// NamespaceFieldSet is [Catalog.RegionFieldSet] for a namespace.
func (c *Catalog) NamespaceFieldSet(name names.Namespace, kind string) FieldSet {
	return FieldSet{c, kind + "/", func() (record.Record, error) { return c.findNamespace(name) }}
}

// Values returns the set's values, or an error if its region or namespace does not exist.
func (s FieldSet) Values() (Values, error) {
	r, err := s.owner()
	return s.valuesIn(r), err
}

func (s FieldSet) valuesIn(r record.Record) Values {
	values := Values{}
	for field, f := range r.Fields {
		if name, ok := strings.CutPrefix(field, s.prefix); ok && !isRemoved(f.Value) {
			values[name] = f.Value
		}
	}
	return values
}

// Set stores a value as JSON, or with nil removes it.
func (s FieldSet) Set(ctx context.Context, name string, value any) error {
	size := len(marshal(value))
	if err := require(size <= maxValueBytes, "the value of %.200s has %d bytes: the limit is %d", name, size, maxValueBytes); err != nil {
		return err
	}
	return s.catalog.write(ctx, func() (record.Record, error) {
		r, err := s.owner()
		if err != nil || value == nil && s.valuesIn(r)[name] == nil {
			return r, err
		}
		r = s.catalog.setFields(r, fields{s.prefix + name: value})
		return r, require(value == nil || len(marshal(s.valuesIn(r))) <= maxFieldSetBytes,
			"%s has no room for %.200s: the limit is %d bytes for all of its kind", subjectOf(r.Key), name, maxFieldSetBytes)
	})
}
