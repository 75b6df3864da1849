package main

import (
	"reflect"
	"testing"
)

func TestExclude(t *testing.T) {
	tests := []string{"A.a", "A.b", "B.a"}
	got, err := exclude(tests, "# about the list\n\nit has a reason\n  A.b # and a note\n  B.a\n")
	if want := (plan{tests: []string{"A.a"}, excluded: []exclusion{{"it has a reason", []string{"A.b", "B.a"}}}}); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, %v", got, err)
	}
	for _, list := range []string{"  A.a\n", "why\n  A.gone\n", "why\n  A.a\n  A.a\n"} {
		if _, err := exclude(tests, list); err == nil {
			t.Errorf("%q was taken", list)
		}
	}
}
