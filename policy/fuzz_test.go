package policy_test

import (
	"encoding/json"
	"reflect"
	"testing"

	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/policy"
)

// A change that is accepted is stored in a form that is accepted too, and means the same.
func FuzzValues(f *testing.F) {
	values := policy.Policies{
		Retention: &policy.Retention{Minutes: 1, Megabytes: -1}, MaxProducers: new(3), Deduplication: new(true), Properties: map[string]string{"a": "b"},
	}.Values()
	// Every policy that a zero value sets gives the search its name and shape.
	var every policy.Policies
	for _, field := range reflect.ValueOf(&every).Elem().Fields() {
		if field.Kind() == reflect.Pointer {
			field.Set(reflect.New(field.Type().Elem()))
		}
	}
	for _, values := range []policy.Values{every.Values(), values} {
		for name, value := range values {
			f.Add(name, []byte(value))
		}
	}
	f.Fuzz(func(t *testing.T, name string, value []byte) {
		given := policy.Values{name: json.RawMessage(value)}
		fuzztest.CheckAllocations(t, len(value), func() { given.Policies() })
		for _, level := range []policy.Level{policy.NamespaceLevel, policy.TopicLevel} {
			checked, err := given.Checked(level, policy.Policies{})
			if err != nil || len(value) > 512 { // escaping may take a long one past the limit
				continue
			}
			if again, err := checked.Checked(level, policy.Policies{}); err != nil || !reflect.DeepEqual(again.Policies(), checked.Policies()) {
				t.Fatalf("it is stored as %s, which gives %s, %v", checked, again, err)
			}
		}
	})
}

func FuzzGeneration(f *testing.F) {
	f.Add("0.1.22.3")
	f.Fuzz(func(t *testing.T, text string) {
		fuzztest.RoundTrip(t, text, policy.ParseGeneration, policy.Generation.String)
	})
}
