// Package record stores records that every region may change without the others, and that converge once the regions
// have exchanged them, in any order. It does not interpret fields, so a kind of record or a field that only a newer
// binary understands passes through unchanged.
//
// A [Record] has last-writer-wins fields, counts that merge to the larger, and a generation that each delete raises. A
// [Table] holds records in memory and compares itself with another region's by a digest. A [Replica] keeps a table in
// step with the region's metadata store, and writes to that store.
//
// [Merge] is commutative, associative and idempotent. A key's generation never falls, even after its delete has been
// archived. A region's writes have one order, because each is a compare-and-set on the same head key.
package record

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/stored"
)

// version changes only when an older binary would merge wrongly. New fields do not need it.
const version = 1

var format = stored.Format{Name: "catalog record", Version: version}

// Record is the state of one named thing. Its maps and slices are shared, and never changed in place.
type Record struct {
	Key string `json:"key"`
	// Generation counts the deletes of each ancestor, outermost first, and then of the record itself. So deleting a
	// parent makes its children invisible without writing them.
	Generation []uint64 `json:"generation"`
	// Live says that the record was created in this generation.
	Live   bool             `json:"live,omitempty"`
	Fields map[string]Field `json:"fields,omitempty"` // merge to the later
	Counts map[string]int   `json:"counts,omitempty"` // merge to the larger
	// KnownAtDelete covers the changes that were known to the regions which deleted earlier generations of this record
	// or its ancestors. A change that it does not cover was lost to a delete.
	KnownAtDelete VersionVector `json:"ended,omitempty"`
}

// Field is a JSON value and when it was set. A removed value stays, as null, so that it wins a merge with older
// values.
type Field struct {
	Value      json.RawMessage `json:"value"`
	Stamp      hlc.Stamp       `json:"stamp"`
	Supersedes VersionVector   `json:"after,omitempty"` // the changes to this field that its writer knew of
}

func Merge(a, b Record) Record {
	switch slices.Compare(a.Generation, b.Generation) {
	case 1:
		return a
	case -1:
		return b
	}
	a.Live = a.Live || b.Live
	a.Fields = union(a.Fields, b.Fields, compareFields)
	a.Counts = union(a.Counts, b.Counts, cmp.Compare)
	a.KnownAtDelete = a.KnownAtDelete.with(b.KnownAtDelete...)
	return a
}

// compareFields falls back on the value, because seeds share a stamp. Longer wins, so that the seed
// that lists more regions does. Only fields that are wholly equal may tie, or the first to arrive would stay.
func compareFields(a, b Field) int {
	return cmp.Or(a.Stamp.Compare(b.Stamp), cmp.Compare(len(a.Value), len(b.Value)), bytes.Compare(a.Value, b.Value),
		slices.CompareFunc(a.Supersedes, b.Supersedes, hlc.Stamp.Compare))
}

func union[V any](a, b map[string]V, compare func(V, V) int) map[string]V {
	if len(b) == 0 {
		return a
	}
	out := maps.Clone(b)
	for name, ours := range a {
		if theirs, both := b[name]; !both || compare(ours, theirs) > 0 {
			out[name] = ours
		}
	}
	return out
}

func (r Record) With(name string, value any, stamp hlc.Stamp) Record {
	f := Field{Value: Marshal(value), Stamp: stamp}
	if stamp.Region != "" {
		f.Supersedes = r.Fields[name].versionVector()
	}
	r.Fields = WithEntry(maps.Clone(r.Fields), name, f)
	return r
}

// Deleted returns the record that deletes r and its descendants. The argument lists the descendants that the deleting
// region knows of.
func (r Record) Deleted(below ...Record) Record {
	next := Record{Key: r.Key, Generation: slices.Clone(r.Generation)}
	next.Generation[len(next.Generation)-1]++
	for _, known := range append([]Record{r}, below...) {
		next.KnownAtDelete = next.KnownAtDelete.with(known.KnownAtDelete...)
		for _, f := range known.Fields {
			next.KnownAtDelete = next.KnownAtDelete.with(f.versionVector()...)
		}
	}
	return next
}

// BelongsTo reports whether r belongs to the generation that the given record of an ancestor has.
func (r Record) BelongsTo(ancestor Record) bool {
	depth := len(ancestor.Generation)
	return len(r.Generation) > depth && slices.Equal(r.Generation[:depth], ancestor.Generation)
}

// Value returns a copy of a field's value, or the zero T if the field is unset or of another type.
func Value[T any](r Record, name string) T {
	var value, zero T
	if f, ok := r.Fields[name]; !ok || json.Unmarshal(f.Value, &value) != nil {
		return zero
	}
	return value
}

// encode gives equal records equal bytes, in the store and between regions alike.
func encode(r Record) []byte { return format.Marshal(r) }

func decode(data []byte) (Record, error) {
	var r Record
	if err := format.Unmarshal(data, &r); err != nil {
		return Record{}, err
	}
	if r.Key == "" || len(r.Generation) == 0 {
		return Record{}, errors.New("the catalog record is damaged: it lacks a key or a generation")
	}
	r.KnownAtDelete = VersionVector(nil).with(r.KnownAtDelete...) // merging gives one result only if it is sorted, with one stamp for each region
	return r, nil
}

// Marshal returns the JSON of a value that must have one.
func Marshal(value any) json.RawMessage {
	data, err := json.Marshal(value)
	if err != nil {
		panic(fmt.Sprintf("record: %T is not JSON: %v", value, err))
	}
	return data
}

// About what a table spends on a record and on each of its parts, besides their text, in bytes.
const recordCost, fieldCost, countCost = 640, 160, 48

// Footprint returns about how many bytes of memory a table spends on the record.
func (r Record) Footprint() int64 {
	bytes := recordCost + 2*len(r.Key)
	for name, f := range r.Fields {
		bytes += fieldCost + len(name) + len(f.Value)
	}
	for name := range r.Counts {
		bytes += countCost + len(name)
	}
	return int64(bytes)
}

// VersionVector holds the stamp of the latest known change by each region, sorted by region. It is needed because
// stamps alone cannot tell a change that followed another from a concurrent one.
type VersionVector []hlc.Stamp

// Covers reports whether a change was known. One that no region stamped, such as a seed, always is.
func (v VersionVector) Covers(s hlc.Stamp) bool {
	return s.Region == "" || slices.ContainsFunc(v, func(known hlc.Stamp) bool { return known.Region == s.Region && known.Compare(s) >= 0 })
}

// with returns a vector that also covers the stamps. It does not modify v.
func (v VersionVector) with(stamps ...hlc.Stamp) VersionVector {
	for _, s := range stamps {
		if !v.Covers(s) {
			v = append(slices.DeleteFunc(slices.Clone(v), func(known hlc.Stamp) bool { return known.Region == s.Region }), s)
			slices.SortFunc(v, func(a, b hlc.Stamp) int { return strings.Compare(a.Region, b.Region) })
		}
	}
	return v
}

func (f Field) versionVector() VersionVector { return f.Supersedes.with(f.Stamp) }

// Concurrent reports whether two values of a field differ and were each set without knowing of the
// other, and which of them a merge keeps.
func Concurrent(a, b Field) (lost, kept Field, ok bool) {
	if compareFields(a, b) > 0 {
		a, b = b, a
	}
	return a, b, !b.versionVector().Covers(a.Stamp) && !bytes.Equal(a.Value, b.Value)
}
