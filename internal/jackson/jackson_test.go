package jackson

import (
	"encoding/json"
	"reflect"
	"slices"
	"testing"
)

type colour string

func (colour) Constants() []string { return []string{"red", "green"} }

type inner struct {
	Size int64 `json:"size,omitempty"`
}

type body struct {
	inner
	Count   *int32            `json:"count,omitempty"`
	Share   float64           `json:"share,omitempty"`
	On      *bool             `json:"on,omitempty"`
	Names   map[string]string `json:"names,omitempty"`
	Colours []colour          `json:"colours,omitempty"`
	Raw     json.RawMessage   `json:"raw,omitempty"`
	Hidden  int               `json:"-"`
}

// What a real Pulsar made of each value is on the right, and nothing where it refused.
var conversions = map[string]string{
	`{"count": "60"}`: `{"count":60}`, `{"count": " +060 "}`: `{"count":60}`, `{"count": 60.7}`: `{"count":60}`, `{"count": 1e2}`: `{"count":100}`,
	`{"count": -0.5}`: `{"count":0}`, `{"count": ""}`: `{}`, `{"count": "null"}`: `{}`,
	`{"count": "60.7"}`: "", `{"count": "0x10"}`: "", `{"count": true}`: "", `{"count": [60]}`: "", `{"count": 99999999999}`: "", `{"count": 1e999}`: "",
	`{"size": "9223372036854775807"}`: `{"size":9223372036854775807}`, `{"size": 9223372036854775807}`: `{"size":9223372036854775807}`, `{"size": 1e19}`: "",
	`{"share": "1.5"}`: `{"share":1.5}`, `{"share": "much"}`: "",
	`{"on": "TRUE"}`: `{"on":true}`, `{"on": "False"}`: `{"on":false}`, `{"on": 20}`: `{"on":true}`, `{"on": 0}`: `{"on":false}`,
	`{"on": "tRue"}`: "", `{"on": "1"}`: "", `{"on": 1.0}`: "",
	`{"names": {"a": 1.50, "b": true, "c": " d "}}`: `{"names":{"a":"1.50","b":"true","c":" d "}}`, `{"names": {"a": [1]}}`: "", `{"names": ""}`: "",
	`{"colours": [1, "0", " red "]}`: `{"colours":["green","red","red"]}`, `{"colours": "red"}`: "", `{"colours": [true]}`: "",
	`{"raw": ["1", 1.50]}`: `{"raw":["1",1.50]}`,
	`{} {}`:                "", `{"count": 060}`: "", `{"count": 1,}`: "", ``: "",
}

func TestValuesAreConvertedAsPulsarConvertsThem(t *testing.T) {
	for given, want := range conversions {
		var b body
		unknown, err := Unmarshal([]byte(given), &b)
		got, _ := json.Marshal(b)
		if (err != nil) != (want == "") || err == nil && string(got) != want || unknown != nil {
			t.Errorf("%s: got %s, %v, %v; want %q", given, got, unknown, err, want)
		}
	}
}

func TestKeysThatSetSomethingUnknownAreReturned(t *testing.T) {
	unknown, err := Unmarshal([]byte(`[{"cont": 0, "Hidden": 1, "inner": {}, "unset": null, "blank": "", "SIZE": 1}, {"cont": 2}]`), new([]body))
	if want := []string{"Hidden", "cont", "inner"}; err != nil || !slices.Equal(unknown, want) {
		t.Errorf("got %v, %v; want %v", unknown, err, want)
	}
}

// Whatever encoding/json reads must be read, and to the same value.
func FuzzUnmarshal(f *testing.F) {
	for given := range conversions {
		f.Add([]byte(given))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var plain, converted map[string][]int64
		_, _ = Unmarshal(data, new(body))
		_, err := Unmarshal(data, &converted)
		if json.Unmarshal(data, &plain) == nil && (err != nil || !reflect.DeepEqual(plain, converted)) {
			t.Errorf("got %v, %v; want %v", converted, err, plain)
		}
	})
}
