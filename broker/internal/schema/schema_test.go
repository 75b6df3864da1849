package schema

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"
	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/internal/avroschema"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

func avroOf(text string) Schema { return Schema{Type: Avro, Data: []byte(text)} }

func recordOf(fields string) Schema {
	return avroOf(`{"type":"record","name":"R","fields":[` + fields + `]}`)
}

func fieldOf(t string) Schema { return recordOf(`{"name":"f","type":` + t + `}`) }

func protobufOf(root string, files ...string) Schema {
	var set descriptorpb.FileDescriptorSet
	for _, name := range files {
		set.File = append(set.File, &descriptorpb.FileDescriptorProto{Name: &name, Package: new("p"), MessageType: []*descriptorpb.DescriptorProto{
			{Name: new("A"), NestedType: []*descriptorpb.DescriptorProto{{Name: new("B")}}},
		}})
	}
	encoded, _ := proto.Marshal(&set)
	data, _ := json.Marshal(map[string]any{"fileDescriptorSet": encoded, "rootMessageTypeName": root, "rootFileDescriptorName": "a"})
	return Schema{Type: ProtobufNative, Data: data}
}

func pairOf(value Schema, encoding string) Schema {
	s, _ := FromText("KEY_VALUE", `{"key":"","value":`+string(value.Data)+`}`,
		map[string]string{"key.schema.type": "STRING", "value.schema.type": "AVRO", "kv.encoding.type": encoding})
	return s
}

func mustParse(t *testing.T, s Schema) *parsed {
	t.Helper()
	p, err := parse(s)
	if err != nil {
		t.Fatalf("%.200s: %v", s.Data, err)
	}
	return p
}

func TestWhatClientsGenerateIsAccepted(t *testing.T) {
	for _, s := range []Schema{
		avroOf(`{"type":"record","name":"Inner","namespace":"com.acme.Outer$","fields":[{"name":"next","type":["null","com.acme.Outer$.Inner"],"default":null}]}`),
		recordOf(`{"name":"größe","type":"string","default":null},{"name":"n","type":["null","int"],"default":5}`),
		fieldOf(`{"type":"array","items":{"type":"string","avro.java.string":"String"},"java-class":"java.util.List"}`),
		avroOf(`"string"`), protobufOf("p.A.B", "a"), pairOf(fieldOf(`"int"`), "SEPARATED"), {Type: External}, {Type: String, Data: []byte("null")},
		{Type: KeyValue, Data: []byte{255, 255, 255, 255, 0, 0, 0, 0}},
	} {
		if p := mustParse(t, s); p.flaw != nil || p.needsV2 {
			t.Errorf("%s: flaw %v, needs version 2: %v", s.Data, p.flaw, p.needsV2)
		}
	}
}

func TestInvalidSchemasAreRefused(t *testing.T) {
	r := openRegistry(t)
	for cause, s := range map[string]Schema{
		"not JSON":     avroOf(""),
		"null":         avroOf("null"),
		"duplicate":    recordOf(`{"name":"f","type":"int"},{"name":"f","type":"int"}`),
		"deeper":       avroOf(strings.Repeat(`{"type":"array","items":`, 1001) + `"int"` + strings.Repeat("}", 1001)),
		"limit":        {Type: String, Properties: map[string]string{"p": strings.Repeat("x", maxSize)}},
		"type 99":      {Type: 99},
		"type -1":      {Type: -1},
		"no message":   protobufOf("p.C", "a"),
		"cut short":    {Type: KeyValue, Data: []byte{127, 0, 0, 0, 0}},
		"unknown type": pairOf(fieldOf(`"what"`), "INLINE"),
	} {
		if _, err := r.Upload(t.Context(), must(names.ParseTopic("t")), s); !errors.Is(err, ErrInvalid) || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want a refusal with %q", err, cause)
		}
	}
}

func TestOnlyMeaningMakesAVersion(t *testing.T) {
	groups := [][]Schema{
		{
			avroOf(`{"type":"record","name":"R","namespace":"n","doc":"words","fields":[{"name":"f","type":{"type":"int"},"default":1.0}]}`),
			avroOf(`{"fields": [{"default": 1, "type": "int", "name": "f"}], "name": "n.R", "type": "record"}`),
		},
		{fieldOf(`"int"`)}, {{Type: JSON, Data: fieldOf(`"int"`).Data}}, {fieldOf(`{"type":"int","logicalType":"date"}`)},
		{recordOf(`{"name":"f","type":"int","default":1}`)}, {recordOf(`{"name":"f","type":"int","default":2}`)},
		{recordOf(`{"name":"f","type":"int","aliases":["g"]}`)},
		{protobufOf("p.A", "a", "b"), protobufOf("p.A", "b", "a")}, {protobufOf("p.A", "a")},
		{pairOf(fieldOf(`"int"`), "INLINE"), pairOf(fieldOf(` "int"`), "")}, {pairOf(fieldOf(`"int"`), "SEPARATED")},
		{{Type: 1}, {Type: 1, Name: "String", Properties: map[string]string{"a": "b"}}},
	}
	seen := map[[32]byte]int{}
	for i, group := range groups {
		for _, s := range group {
			seen[mustParse(t, s).digest] = i
			if len(seen) != i+1 {
				t.Fatalf("group %d has made %d versions in all: %s", i, len(seen), s.Data)
			}
		}
	}
	// Stored messages name these, so they must be the same in every later release.
	var ids []int64
	for _, i := range []int{0, 7, 9, 11} {
		ids = append(ids, versionState{Digest: mustParse(t, groups[i][0]).digest[:]}.id())
	}
	if got, want := fmt.Sprint(ids), "[8380047339269230 5795443681746792 7618736446776585 7036776523395233]"; got != want {
		t.Errorf("the ids are %s, want %s", got, want)
	}
}

func TestStrategies(t *testing.T) {
	const a, b = `{"name":"a","type":"int"}`, `,{"name":"b","type":"int"}`
	enum := func(rest string) Schema { return fieldOf(`{"type":"enum","name":"E","symbols":` + rest + `}`) }
	list := func(t string) Schema {
		return recordOf(`{"name":"v","type":"` + t + `"},{"name":"next","type":["null","R"]}`)
	}
	for name, c := range map[string]struct {
		old, new          Schema
		backward, forward bool
	}{
		"a field with a default":   {recordOf(a), recordOf(a + `,{"name":"b","type":"string","default":""}`), true, true},
		"a field without":          {recordOf(a), recordOf(a + b), false, true},
		"a field less":             {recordOf(a + b), recordOf(a), true, false},
		"a renamed field":          {recordOf(a), recordOf(`{"name":"z","aliases":["a"],"type":"int"}`), true, false},
		"a promotion":              {fieldOf(`{"type":"map","values":"int"}`), fieldOf(`{"type":"map","values":"double"}`), true, false},
		"another type":             {fieldOf(`"int"`), fieldOf(`"string"`), false, false},
		"nullable":                 {fieldOf(`"int"`), fieldOf(`["null","long"]`), true, false},
		"a symbol more":            {enum(`["A"]`), enum(`["A","B"]`), true, true},
		"a symbol and a default":   {enum(`["A"],"default":"A"`), enum(`["A","B"]`), true, true},
		"another size":             {fieldOf(`{"type":"fixed","name":"F","size":1}`), fieldOf(`{"type":"fixed","name":"F","size":2}`), false, false},
		"a recursive record":       {list("int"), list("long"), true, false},
		"a renamed record":         {recordOf(""), avroOf(`{"type":"record","name":"S","aliases":["R"],"fields":[]}`), true, true},
		"JSON for Avro":            {recordOf(a), Schema{Type: JSON, Data: recordOf(a).Data}, false, false},
		"another primitive":        {Schema{Type: 8}, Schema{Type: 9}, false, false},
		"more descriptors":         {protobufOf("p.A", "a"), protobufOf("p.A", "a", "b"), true, true},
		"another message":          {protobufOf("p.A", "a"), protobufOf("p.A.B", "a"), false, false},
		"a pair with a field more": {pairOf(recordOf(a), ""), pairOf(recordOf(a+b), ""), false, true},
		"another encoding":         {pairOf(recordOf(a), ""), pairOf(recordOf(a), "SEPARATED"), true, true},
	} {
		for strategy, want := range map[policy.SchemaStrategy]bool{
			policy.Backward: c.backward, policy.Forward: c.forward, policy.Full: c.backward && c.forward,
			policy.BackwardTransitive: c.backward, policy.ForwardTransitive: c.forward, policy.FullTransitive: c.backward && c.forward,
			policy.AlwaysIncompatible: false,
		} {
			if err := requirementOf(strategy).check(mustParse(t, c.new), mustParse(t, c.old), 0); (err == nil) != want {
				t.Errorf("%s under %s: %v", name, strategy, err)
			}
		}
	}
}

func TestComparingWideUnionsIsBounded(t *testing.T) {
	var branches []string
	for i := range 3000 {
		branches = append(branches, fmt.Sprintf(`{"type":"fixed","name":"F%d","size":1}`, i))
	}
	writer := mustParse(t, fieldOf("["+strings.Join(branches, ",")+"]"))
	slices.Reverse(branches)
	if err := mustParse(t, fieldOf("["+strings.Join(branches, ",")+"]")).reads(writer); !errors.Is(err, avroschema.ErrTooComplex) {
		t.Errorf("got %v", err)
	}
}

// Whatever is made of Avro's words is either refused, or reads what it writes.
func TestAnyTreeIsRefusedOrReadsItself(t *testing.T) {
	words := rapid.SampledFrom([]any{"record", "error", "enum", "array", "map", "fixed", "int", "bytes", "null", "decimal", "A", "n.A", "$", "", nil, 1.0, -1.0})
	var tree func(t *rapid.T, depth int) any
	tree = func(t *rapid.T, depth int) any {
		switch shape := rapid.IntRange(0, 3).Draw(t, "shape"); {
		case depth == 0 || shape == 0:
			return words.Draw(t, "word")
		case shape == 1:
			return []any{tree(t, depth-1), tree(t, depth-1)}
		}
		node := map[string]any{
			"type": words.Draw(t, "type"), "name": rapid.SampledFrom([]string{"A", "B", "n.A"}).Draw(t, "name"), "size": 1, "symbols": []string{"A"},
			"items": "int", "values": "A", "fields": []any{map[string]any{"name": "f", "type": tree(t, depth-1), "default": words.Draw(t, "default")}},
		}
		keys := []string{"type", "namespace", "aliases", "items", "fields", "symbols", "size", "default", "logicalType", "precision", "doc", "other"}
		node[rapid.SampledFrom(keys).Draw(t, "key")] = tree(t, depth-1)
		return node
	}
	rapid.Check(t, func(t *rapid.T) {
		data, _ := json.Marshal(tree(t, 3))
		p, err := parse(Schema{Type: Avro, Data: data})
		if err == nil {
			err = p.reads(p)
		}
		if err != nil && !errors.Is(err, ErrInvalid) {
			t.Fatalf("%s: %v", data, err)
		}
	})
}
