package schema

import (
	"crypto/sha256"
	"errors"
	"testing"

	"github.com/geminga-mq/geminga/internal/fuzztest"
)

// A definition is refused as invalid, or else has a steady digest and can be compared.
func FuzzDefinition(f *testing.F) {
	const record = `{"type":"record","name":"a.R$1","aliases":["Q"],"fields":[{"name":"next","type":["null","a.R$1"],"default":null},
		{"name":"e","type":{"type":"enum","name":"E","symbols":["X"],"default":"X"}},{"name":"m","type":{"type":"map","values":{"type":"array","items":"long"}}},
		{"name":"d","type":{"type":"fixed","name":"F","size":4,"logicalType":"decimal","precision":4,"scale":2}}]}`
	f.Add("AVRO", record)
	f.Add("AVRO", `/* a */ {"type":"record","name":"R","fields":[{"name":"f","type":["G","null"],"aliases":["e"],"default":{}}, // b
		{"name":"g","type":{"type":"record","name":"G","fields":[{"name":"x","type":"float","default":"NaN"}]}}]}`)
	f.Add("JSON", `{"type":"object"}`)
	f.Add("KEY_VALUE", `{"key":"","value":`+record+`}`)
	f.Add("PROTOBUF_NATIVE", `{"fileDescriptorSet":"CggKAWYiAwoBTQ==","rootMessageTypeName":"M","rootFileDescriptorName":"f"}`)
	other, err := parse(Schema{Type: Avro, Data: []byte(record)})
	if err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, typeName, text string) {
		properties := map[string]string{"key.schema.type": "STRING", "value.schema.type": "AVRO"}
		fromAdmin, _ := FromText(typeName, text, properties)
		for _, s := range []Schema{fromAdmin, {Type: KeyValue, Data: []byte(text), Properties: properties}} {
			s.Text()
			p, ok := fuzztest.Decode(t, text, func(string) (*parsed, error) { return parse(s) })
			again, err := parse(s)
			if !ok {
				if !errors.Is(err, ErrInvalid) {
					t.Fatalf("clients would try again on %v", err)
				}
				continue
			}
			if err != nil || again.digest != p.digest {
				t.Fatalf("its digest varies: %v", err)
			}
			if !p.sameVersion(again) {
				t.Fatal("it is not the same version as itself")
			}
			_, _, _ = p.reads(again), p.reads(other), other.reads(p)
		}
	})
}

func FuzzIndex(f *testing.F) {
	f.Add(indexFormat.Marshal(index{Versions: history{history{}.next(make([]byte, sha256.Size), 1, "eu", true)}}))
	f.Add([]byte(`{"version":1,"versions":[{"turns":1}]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		h, _ := fuzztest.Decode(t, data, readIndex)
		for _, v := range h {
			if _, found := h.byNumber(v.clientVersion(true)); !found {
				t.Fatalf("%+v cannot be found by its version", v)
			}
		}
		if _, err := readIndex(indexFormat.Marshal(index{Versions: h})); err != nil {
			t.Fatal(err)
		}
	})
}
