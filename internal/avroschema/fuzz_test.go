package avroschema

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"testing"

	"github.com/geminga-mq/geminga/internal/fuzztest"
)

// A definition that can be read equals itself and reads itself, and any two can be compared.
func FuzzParse(f *testing.F) {
	const first = `{"type":"record","name":"a.R$1","fields":[{"name":"next","type":["null","a.R$1"],"default":null},
		{"name":"e","type":{"type":"enum","name":"E","symbols":["X"],"default":"X"}},{"name":"m","type":{"type":"map","values":{"type":"array","items":"long"}}},
		{"name":"d","type":{"type":"fixed","name":"F","size":4,"logicalType":"decimal","precision":4,"scale":2}}]}`
	const second = `/* a */ {"type":"error","name":"S","aliases":["a.R"],"fields":[{"name":"f","type":["G","null"],"aliases":["e"],"default":{}}, // b
		{"name":"g","order":"IGNORE","type":{"type":"record","name":"G","fields":[{"name":"x","type":"float","default":"NaN"}]}}]}`
	f.Add(first, second)
	f.Add(second, second)
	f.Add(`["int",{"type":["x"]}]`, `"\"//"`)
	f.Fuzz(func(t *testing.T, text, otherText string) {
		if data := []byte(text); json.Valid(data) && !bytes.Equal(WithoutComments(data), data) {
			t.Fatalf("plain JSON became %s", WithoutComments(data))
		}
		s, ok := fuzztest.Decode(t, []byte(text), Parse)
		if !ok {
			return
		}
		again, err := Parse([]byte(text))
		if err := errors.Join(err, s.WriteCanonical(io.Discard)); err != nil || !Equal(s.Type, again.Type) {
			t.Fatalf("it is not equal to itself: %v", err)
		}
		if err := Reads(s.Type, again.Type); err != nil && !errors.Is(err, ErrTooComplex) {
			t.Fatalf("it cannot read itself: %v", err)
		}
		if other, err := Parse([]byte(otherText)); err == nil {
			_, _ = Reads(s.Type, other.Type), Reads(other.Type, s.Type)
		}
	})
}
