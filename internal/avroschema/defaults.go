package avroschema

import (
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A default may be anything until it is needed. Java then judges it in one of two ways, which disagree.

// javaDouble matches what Java reads as a number. One of its groups is what Go reads as the same.
var javaDouble = regexp.MustCompile(`^(?:[+-]?(NaN)|([+-]?Infinity)|([+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|` +
	`0[xX](?:[[:xdigit:]]+\.?[[:xdigit:]]*|\.[[:xdigit:]]+)[pP][+-]?\d+))[fFdD]?)$`)

func (f *Field) isReal() bool { return f.Type.Kind == Float || f.Type.Kind == Double }

// defaultValue reads a float's or a double's from a string too, since JSON has no NaN.
func (f *Field) defaultValue() (value any, has bool) {
	value, has = f.attributes["default"]
	if text, isText := value.(string); isText && f.isReal() {
		if groups := javaDouble.FindStringSubmatch(strings.TrimFunc(text, func(r rune) bool { return r <= ' ' })); groups != nil {
			value, _ = strconv.ParseFloat(strings.Join(groups[1:], ""), 64) // one that is out of range is infinite in both
		}
	}
	return value, has
}

// suits looks only at the sort of a JSON value, and so anything suits a type that has parts or symbols.
func suits(kind Kind, value any) bool {
	var kinds []Kind
	switch value.(type) {
	case nil:
		kinds = []Kind{Null}
	case bool:
		kinds = []Kind{Boolean}
	case string:
		kinds = []Kind{String, Bytes, Fixed}
	case int64, float64, json.Number:
		kinds = []Kind{Int, Long, Float, Double}
	}
	return slices.Contains(kinds, kind) || !kind.primitive() && kind != Fixed
}

// fieldsHold reports whether a test holds for each field of a record, with its value in a default or else its own default.
func (c *comparison) fieldsHold(record *Type, value object, test func(*Type, any) bool) bool {
	defer c.leave()
	return c.enter() && all(record.Fields, func(f *Field) bool {
		given, has := value[f.Name]
		if !has {
			given, has = f.defaultValue()
		}
		return has && test(f.Type, given)
	})
}

// encodes reports whether a reader can make a value from a default.
func (c *comparison) encodes(t *Type, value any) bool {
	if !c.spend(1 + len(t.Symbols) + len(t.Branches)) {
		return false
	}
	members, _ := value.(object)
	items, _ := value.([]any)
	element := func(value any) bool { return c.encodes(t.Element, value) }
	switch t.Kind {
	case Record:
		return c.fieldsHold(t, members, c.encodes)
	case Enum:
		symbol, isText := value.(string)
		return isText && slices.Contains(t.Symbols, symbol)
	case Array, Map:
		return (t.Kind == Array || len(items) == 0) && all(items, element) && all(slices.Collect(maps.Values(members)), element)
	case Union:
		first := slices.IndexFunc(t.Branches, func(branch *Type) bool { return suits(branch.Kind, value) })
		return first >= 0 && c.encodes(t.Branches[first], value)
	}
	return suits(t.Kind, value)
}

// wellTyped reports whether a default passes the check that Java makes when it applies aliases.
func (c *comparison) wellTyped(t *Type, value any) bool {
	if !c.spend(1) {
		return false
	}
	members, isObject := value.(object)
	items, isList := value.([]any)
	n, isWhole := value.(int64)
	element := func(value any) bool { return c.wellTyped(t.Element, value) }
	switch t.Kind {
	case Record:
		if isObject && c.unfinished[t] {
			c.abort(fmt.Errorf("the reader's aliases cannot be applied: %s has a default of its own type", t))
		}
		return isObject && c.fieldsHold(t, members, c.wellTyped)
	case Enum:
		return suits(String, value)
	case Array:
		return isList && all(items, element)
	case Map:
		return isObject && all(slices.Collect(maps.Values(members)), element)
	case Union:
		return slices.ContainsFunc(t.Branches, func(branch *Type) bool { return c.wellTyped(branch, value) })
	case Int, Long:
		return isWhole && (t.Kind == Long || math.MinInt32 <= n && n <= math.MaxInt32)
	}
	return suits(t.Kind, value)
}

func all[T any](items []T, holds func(T) bool) bool {
	return !slices.ContainsFunc(items, func(item T) bool { return !holds(item) })
}
