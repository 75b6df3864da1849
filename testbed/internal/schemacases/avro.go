package schemacases

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
)

type object = map[string]any

func (g *generator) name(prefix string) string {
	g.serial++
	if g.oneIn(25) {
		prefix += pick(g, "$", "ß", "_")
	}
	return fmt.Sprint(prefix, g.serial)
}

func (g *generator) named(kind string) object {
	t := object{"type": kind, "name": g.name(strings.ToUpper(kind[:1]))}
	switch g.IntN(6) {
	case 0:
		t["namespace"] = pick(g, "com.acme", "com.acme.Outer$", "")
	case 1:
		t["name"] = fmt.Sprint("shop.", t["name"])
	}
	full := t["name"].(string)
	if space, _ := t["namespace"].(string); space != "" && !g.oneIn(8) {
		full = space + "." + full
	}
	g.names = append(g.names, full)
	return t
}

func (g *generator) topType() any {
	if g.oneIn(10) {
		return g.anyType(2)
	}
	return g.record(pick(g, 1, 2, 2, 3))
}

func (g *generator) record(depth int) any {
	t, fields := g.named("record"), []any{}
	for range 1 + g.IntN(3) {
		fields = append(fields, g.field(depth-1))
	}
	t["fields"] = fields
	return t
}

func (g *generator) field(depth int) any {
	f := object{"name": g.name("f"), "type": g.anyType(depth)}
	if g.oneIn(2) {
		f["default"] = g.defaultOf(f["type"])
	}
	return f
}

func (g *generator) primitive() any {
	return pick[any](g, "int", "int", "long", "float", "double", "string", "string", "bytes", "boolean", "null",
		object{"type": "string", "avro.java.string": "String"}, object{"type": "int", "logicalType": "date"},
		object{"type": "long", "logicalType": "timestamp-millis"}, object{"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2})
}

func (g *generator) anyType(depth int) any {
	if depth < 0 || g.oneIn(3) {
		return g.primitive()
	}
	switch g.IntN(11) {
	case 0, 1:
		t := g.named("enum")
		t["symbols"] = []any{"A", "B", "C"}[:1+g.IntN(3)]
		return t
	case 2:
		t := g.named("fixed")
		t["size"] = 1 + g.IntN(2)
		return t
	case 3:
		return object{"type": "array", "items": g.anyType(depth - 1)}
	case 4:
		return object{"type": "map", "values": g.anyType(depth - 1)}
	case 5:
		return pick(g, []any{"null", g.record(depth)}, []any{"null", g.primitive()})
	case 6:
		return []any{g.anyType(depth - 1), pick[any](g, "null", g.record(depth))}
	case 7:
		if len(g.names) > 0 {
			return []any{"null", pick(g, g.names...)}
		}
	}
	return g.record(depth)
}

// defaultOf returns a value that mostly fits a type.
func (g *generator) defaultOf(t any) any {
	if g.oneIn(12) {
		return pick[any](g, nil, nil, "A", "7", 7, 1.5, true, []any{}, []any{7}, object{}, object{"k": "v"}, 1<<40)
	}
	switch t := t.(type) {
	case []any:
		if len(t) > 0 {
			return g.defaultOf(pick(g, t[0], t[0], pick(g, t...)))
		}
	case object:
		fields, isRecord := t["fields"].([]any)
		if !isRecord {
			return g.defaultOf(t["type"])
		}
		value := object{}
		for _, f := range fields {
			value[f.(object)["name"].(string)] = g.defaultOf(f.(object)["type"])
		}
		return value
	case string:
		return object{
			"int": 7, "long": 7, "float": 1.5, "double": pick[any](g, 1.5, "NaN"), "string": "A", "bytes": "A", "enum": "A", "fixed": "A",
			"boolean": true, "array": []any{}, "map": object{},
		}[t]
	}
	return nil
}

// A place is where a type stands in a definition.
type place struct {
	value any
	set   func(any)
}

// parts lists what is in a definition, in a steady order.
type parts struct {
	places                 []place
	named, records, fields []object
}

func partsOf(tree *any) (p parts) {
	p.visit(place{*tree, func(t any) { *tree = t }})
	return p
}

func (p *parts) visit(at place) {
	p.places = append(p.places, at)
	member := func(of object, key string) {
		if value, has := of[key]; has {
			p.visit(place{value, func(t any) { of[key] = t }})
		}
	}
	switch t := at.value.(type) {
	case []any:
		for i := range t {
			p.visit(place{t[i], func(branch any) { t[i] = branch }})
		}
	case object:
		if _, isNamed := t["name"].(string); isNamed {
			p.named = append(p.named, t)
		}
		member(t, "items")
		member(t, "values")
		fields, isRecord := t["fields"].([]any)
		if isRecord {
			p.records = append(p.records, t)
		}
		for _, f := range fields {
			if f, ok := f.(object); ok {
				p.fields = append(p.fields, f)
				member(f, "type")
			}
		}
	}
}

// change edits one of the objects, if there is any.
func (g *generator) change(among []object, edit func(object)) {
	if len(among) > 0 {
		edit(pick(g, among...))
	}
}

func (g *generator) shuffled(list []any) []any {
	list = slices.Clone(list)
	g.Shuffle(len(list), func(i, j int) { list[i], list[j] = list[j], list[i] })
	return list
}

func copied(tree any) (again any) {
	_ = json.Unmarshal([]byte(text(tree)), &again) // it has just been written
	return again
}

type evolution func(*generator, parts)

// The first evolutions change nothing but the spelling.
const respellings = 2

var evolutions = []evolution{
	func(g *generator, p parts) {
		g.change(slices.Concat(p.named, p.fields), func(o object) { o["doc"] = g.name("words") })
	},
	func(g *generator, p parts) {
		if at := pick(g, p.places...); text(at.value)[0] == '"' {
			at.set(object{"type": at.value})
		}
	},
	addField, addField, addField, retype, retype, renameType, renameType,
	func(g *generator, p parts) {
		g.change(p.records, func(r object) {
			fields := g.shuffled(r["fields"].([]any))
			r["fields"] = fields[min(g.IntN(2), len(fields)):]
		})
	},
	func(g *generator, p parts) {
		g.change(p.fields, func(f object) {
			if !g.oneIn(3) {
				f["aliases"] = []any{pick(g, f, f, pick(g, p.fields...))["name"]}
			}
			f["name"] = pick[any](g, g.name("f"), g.name("f"), f["name"])
		})
	},
	func(g *generator, p parts) {
		g.change(p.fields, func(f object) {
			f["default"] = g.defaultOf(f["type"])
			if g.oneIn(2) {
				delete(f, "default")
			}
		})
	},
	func(g *generator, p parts) {
		g.change(slices.Concat(p.named, p.fields), func(o object) { o["owner"] = pick[any](g, "a", "b", 1, object{"c": []any{}}) })
	},
	func(g *generator, p parts) {
		g.change(slices.DeleteFunc(p.named, func(t object) bool { return t["type"] == "record" }), func(t object) {
			switch {
			case t["type"] == "fixed":
				t["size"] = 1 + g.IntN(3)
			case g.oneIn(3):
				t["default"] = "A"
			default:
				t["symbols"] = g.shuffled([]any{"A", "B", "C", "D"})[:1+g.IntN(4)]
			}
		})
	},
	func(g *generator, p parts) {
		at := pick(g, p.places...)
		if branches, isUnion := at.value.([]any); isUnion && len(branches) > 0 {
			at.set(pick[any](g, pick(g, branches...), g.shuffled(branches), g.shuffled(branches)[1:], g.shuffled(append(branches, g.anyType(1)))))
		} else {
			at.set(g.shuffled([]any{at.value, pick[any](g, "null", "null", g.record(1))}))
		}
	},
	// A record gets a rival of the same shape, or of the same short name.
	func(g *generator, p parts) {
		at := pick(g, p.places...)
		if record, _ := at.value.(object); record["type"] == "record" {
			rival := maps.Clone(record)
			rival["name"], rival["fields"] = g.name("R"), []any{g.field(-1)}
			if g.oneIn(2) {
				rival["name"] = "rival." + shortName(record)
			}
			record["name"] = pick[any](g, record["name"], g.name("R"), "moved."+shortName(record))
			at.set(g.shuffled([]any{record, rival}))
		}
	},
}

func shortName(t object) string {
	name := t["name"].(string)
	return name[strings.LastIndexByte(name, '.')+1:]
}

func addField(g *generator, p parts) {
	g.change(p.records, func(r object) { r["fields"] = append(r["fields"].([]any), g.field(1)) })
}

func retype(g *generator, p parts) {
	at := pick(g, p.places[min(1, len(p.places)-1):]...)
	at.set(pick(g, g.primitive(), pick[any](g, "long", "double", "bytes", "string"), g.anyType(1)))
}

func renameType(g *generator, p parts) {
	g.change(p.named, func(t object) {
		if old := t["name"].(string); g.oneIn(2) {
			t["aliases"] = []any{pick(g, old, old, "com.acme."+shortName(t), "."+shortName(t), pick(g, g.names...))}
		}
		t["name"] = pick(g, g.name("N"), g.name("N"), "moved."+shortName(t))
	})
}

func (g *generator) evolved(tree any, by []evolution) any {
	tree = copied(tree)
	for range pick(g, 1, 1, 2, 3) {
		pick(g, by...)(g, partsOf(&tree))
	}
	return tree
}

// sloppy has what the keys of a definition may be given, other than by a careful writer.
var sloppy = map[string][]any{
	"name":        {"", "a-b", "1a", "a b", "größe", "$", "a.", ".a", "a..b", "a-b.c", "int", "n.int", "record", "𝒳", "a٣", "R1", "f2"},
	"namespace":   {"", ".", "a.", "a-b", "1a", "é.$", "a b"},
	"aliases":     {"old", []any{}, []any{"a-b"}, []any{"a-b.c"}, []any{""}, []any{".a"}, []any{1}, []any{nil}, []any{"a", "a"}, []any{"int"}},
	"type":        {"error", "Record", "array", "union", "integer", "object", "R1", []any{"int"}, object{"type": "int"}},
	"fields":      {[]any{}, object{}, []any{"f"}, []any{object{}}, []any{object{"Name": "f", "Type": "int"}}},
	"symbols":     {[]any{}, []any{"A", "A"}, []any{"a-b"}, []any{"1"}, []any{""}, []any{1}, []any{"É"}},
	"size":        {0, -1, "1", json.Number("1.0"), json.Number("1e1"), 1 << 31, 1<<31 - 1},
	"default":     {"Z", "A", "", "NaN", "-Infinity", "1e3f", " 1 ", "0x1p3", "nan", "1_0", json.Number("1e999")},
	"order":       {"ascending", "DESCENDING", "Ignore", "sideways", ""},
	"doc":         {"a // b", "/* c"},
	"items":       {"int", "what"},
	"logicalType": {"decimal", "uuid", "date", "what"},
	"precision":   {0, 2, "2", 2.5},
}

func (g *generator) spoil(tree *any) {
	p := partsOf(tree)
	at := pick(g, p.places...)
	objects := slices.Concat(p.named, p.fields)
	if t, ok := at.value.(object); ok {
		objects = append(objects, t)
	}
	if len(objects) == 0 || g.oneIn(4) {
		// Another place's type is defined again, or its name is used, perhaps before it is defined.
		name := pick(g, append(g.names, "Missing")...)
		at.set(pick(g, copied(pick(g, p.places...).value), copied(pick(g, p.places...).value), any(name), any(name), any(object{"type": name}),
			pick[any](g, nil, 1, []any{}, []any{at.value, at.value}, []any{[]any{"int"}}, []any{"int", object{"type": "int", "logicalType": "date"}})))
		return
	}
	o := pick(g, objects...)
	key := pick(g, pick(g, slices.Sorted(maps.Keys(sloppy))...), pick(g, append(slices.Sorted(maps.Keys(o)), "aliases")...))
	switch {
	case g.oneIn(10):
		delete(o, key)
	case g.oneIn(4) || sloppy[key] == nil:
		o[key] = pick[any](g, nil, 1, true, "x", []any{}, object{})
	default:
		o[key] = pick(g, sloppy[key]...)
		if _, isNumber := o[key].(json.Number); !isNumber {
			o[key] = copied(o[key])
		}
	}
}

// misspell changes the text of a definition, in ways that JSON may not allow.
func (g *generator) misspell(definition string) string {
	extra := pick(g, "// note\n", "// note\r", "/* note */", "/**/", "/*/", "/", "# note\n", " \t\r\n", "\x00", "\ufeff", "\u00a0", ",", ";", "{}")
	at := g.IntN(len(definition))
	switch g.IntN(8) {
	case 0:
		return extra + definition
	case 1:
		return definition + extra
	case 2:
		return pick(g, strings.ReplaceAll(definition, `"`, `'`), strings.Trim(definition, `"`), strings.Replace(definition, `"type"`, `type`, 1),
			strings.Replace(definition, `"name"`, `"name":"a-b","name"`, 1), strings.Replace(definition, `"type"`, `"t\u0079pe"`, 1))
	case 3:
		return strings.ToValidUTF8(definition[:at], "")
	}
	at += strings.IndexAny(definition[at:], "{}[],:") + 1
	return strings.ToValidUTF8(definition[:at]+extra+definition[at:], "")
}
