// Package schemacases generates what clients and admins do with a topic's schemas, sound and sloppy, for comparing two
// registries. The same seed gives the same cases.
//
// It leaves out what docs/schemas.md lists as differences from Pulsar.
package schemacases

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
)

// The actions of a step.
const (
	Upload  = "upload"
	Test    = "test"
	Produce = "produce"
	Consume = "consume"
)

// A Case is what happens to one topic.
type Case []Step

// A Step offers a schema to the registry.
type Step struct {
	Action   string `json:"action"`
	Strategy string `json:"strategy"`
	Type     string `json:"type"`
	Schema   string `json:"schema,omitempty"`
	// Halves take the place of Schema when a client offers a KEY_VALUE.
	Halves     []string          `json:"halves,omitempty"`
	Properties map[string]string `json:"properties,omitempty"`
	// Verdict is "version N", "accepted", "invalid", "incompatible", or "refused" if it does not say which of those two.
	Verdict string `json:"verdict,omitempty"`
}

// A Family makes cases of one kind.
type Family struct {
	Name  string
	count int
	make  func(*generator) Case
}

// Families are all that there are.
var Families = []Family{
	{"AvroDefinitions", 1200, (*generator).avroDefinition},
	{"AvroEvolutions", 500, func(g *generator) Case { return g.avroEvolution(Upload, Upload, Upload, Test) }},
	{"Clients", 120, func(g *generator) Case { return g.avroEvolution(Produce, Consume, Consume) }},
	{"ProtobufNative", 200, (*generator).protobufEvolution},
	{"KeyValue", 120, (*generator).pairEvolution},
	{"EveryType", 120, (*generator).changesOfType},
}

// Cases returns those of a seed.
func (f Family) Cases(seed uint64) []Case {
	cases := make([]Case, f.count)
	for i := range cases {
		cases[i] = f.make(&generator{Rand: rand.New(rand.NewPCG(seed, uint64(i)))})
	}
	return cases
}

type generator struct {
	*rand.Rand
	names  []string // of the Avro types so far
	serial int
}

func pick[T any](g *generator, from ...T) T { return from[g.IntN(len(from))] }

func (g *generator) oneIn(n int) bool { return g.IntN(n) == 0 }

func text(value any) string {
	encoded, _ := json.Marshal(value) // it is made of what JSON has
	return string(encoded)
}

const alwaysCompatible, alwaysIncompatible = "ALWAYS_COMPATIBLE", "ALWAYS_INCOMPATIBLE"

func (g *generator) strategy() string {
	if g.oneIn(10) {
		return pick(g, alwaysCompatible, alwaysIncompatible)
	}
	return pick(g, "BACKWARD", "FORWARD", "FULL") + pick(g, "", "_TRANSITIVE")
}

// action returns one of those given. Under ALWAYS_INCOMPATIBLE, Pulsar refuses even a consumer that has the topic's own
// schema, and it tests a schema by its spelling.
func (g *generator) action(strategy string, actions ...string) string {
	if action := pick(g, actions...); strategy != alwaysIncompatible || action == Produce {
		return action
	}
	return Upload
}

func (g *generator) avroDefinition() Case {
	tree := g.topType()
	for range pick(g, 0, 1, 1, 1, 2) {
		g.spoil(&tree)
	}
	definition := text(tree)
	if g.oneIn(4) {
		definition = g.misspell(definition)
	}
	step := Step{Action: Upload, Strategy: "FULL", Type: pick(g, "AVRO", "AVRO", "JSON", "PROTOBUF"), Schema: definition}
	return Case{step, step}
}

func (g *generator) avroEvolution(actions ...string) (c Case) {
	kind, strategy := pick(g, "AVRO", "AVRO", "AVRO", "JSON", "JSON", "PROTOBUF"), g.strategy()
	trees := []any{g.topType()}
	for i := range 3 + g.IntN(3) {
		if g.oneIn(8) {
			strategy = g.strategy()
		}
		step := Step{Action: g.action(strategy, actions...), Strategy: strategy, Type: kind}
		tree := pick(g, trees[len(trees)-1], pick(g, trees...))
		if i == 0 && step.Action == Test {
			step.Action = Upload
		} else if i > 0 && !g.oneIn(8) {
			tree = g.evolved(tree, evolutions)
			trees = append(trees, tree)
		}
		step.Schema = text(tree)
		if g.oneIn(10) {
			step.Schema = "// a comment\n" + step.Schema
		}
		c = append(c, step)
	}
	return c
}

var primitiveTypes = []string{
	"STRING", "BOOLEAN", "INT8", "INT16", "INT32", "INT64", "FLOAT", "DOUBLE", "DATE", "TIME", "TIMESTAMP",
	"INSTANT", "LOCAL_DATE", "LOCAL_TIME", "LOCAL_DATE_TIME",
}

// anySchema returns a type, and mostly a definition that suits it.
func (g *generator) anySchema() (kind, definition string) {
	kind = pick(g, pick(g, primitiveTypes...), "STRING", "AVRO", "JSON", "PROTOBUF", "PROTOBUF_NATIVE", "EXTERNAL")
	switch {
	case kind == "EXTERNAL":
	case g.oneIn(10):
		definition = pick(g, "", "{}", `"int"`, `{"type":"object","id":"urn:jsonschema:R"}`)
	case kind == "PROTOBUF_NATIVE":
		definition = newProtobuf().text()
	case kind == "AVRO" || kind == "JSON" || kind == "PROTOBUF":
		definition = text(g.record(1))
	}
	return kind, definition
}

func (g *generator) changesOfType() (c Case) {
	for range 6 {
		var step Step
		step.Type, step.Schema = g.anySchema()
		switch {
		case len(c) > 0 && g.oneIn(3):
			step = pick(g, c...)
		case g.oneIn(12):
			step.Type, step.Schema = pick(g, "NONE", "AUTO_CONSUME", "AUTO_PUBLISH", "AUTO", "INT32"), ""
		case g.oneIn(12):
			step.Type, step.Schema = "INT64", "null"
		}
		step.Strategy = pick(g, g.strategy(), alwaysCompatible)
		step.Action = g.action(step.Strategy, Upload, Upload, Test, Produce, Consume)
		if step.Type == "NONE" || step.Type[0] == 'A' && step.Type != "AVRO" {
			step.Action = Upload // from a client, these mean that it has no schema
		}
		c = append(c, step)
	}
	return c
}

func (g *generator) pairEvolution() (c Case) {
	strategy := g.strategy()
	var kinds, halves [2]string
	for range 4 {
		for i := range halves {
			var tree any
			switch {
			case len(c) == 0 && g.oneIn(5):
				kinds[i] = "BYTES"
			case len(c) == 0 || g.oneIn(12):
				kinds[i], halves[i] = g.anySchema()
			case kinds[i] == "PROTOBUF_NATIVE":
				halves[i] = g.changedProtobuf(newProtobuf()).text()
			case g.oneIn(2) && json.Unmarshal([]byte(halves[i]), &tree) == nil:
				halves[i] = text(g.evolved(tree, evolutions[respellings:]))
			}
		}
		step := Step{Action: g.action(strategy, Upload, Test, Produce, Consume), Strategy: strategy, Type: "KEY_VALUE", Halves: slices.Clone(halves[:])}
		step.Properties = map[string]string{
			"key.schema.type": kinds[0], "value.schema.type": kinds[1], "kv.encoding.type": pick(g, "INLINE", "INLINE", "SEPARATED"),
			"key.schema.properties": pick(g, "", "{}", `{"a":"b"}`),
		}
		if kinds[0] == "BYTES" {
			delete(step.Properties, "key.schema.type")
		}
		// Pulsar tells pairs apart by their data alone.
		if i := slices.IndexFunc(c, func(earlier Step) bool { return slices.Equal(earlier.Halves, step.Halves) }); i >= 0 {
			step.Properties = maps.Clone(c[i].Properties)
		}
		c = append(c, step)
	}
	for i, step := range c {
		if step.Action == Upload || step.Action == Test {
			c[i].Halves, c[i].Schema = nil, fmt.Sprintf(`{"key": %s, %s"value": %s}`,
				cmp.Or(step.Halves[0], `""`), pick(g, "", "", "/* and */ "), cmp.Or(step.Halves[1], `""`))
		}
	}
	return c
}
