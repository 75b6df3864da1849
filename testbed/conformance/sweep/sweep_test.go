package sweep

import (
	"slices"
	"testing"
)

func TestAnswersAreComparedByStatusAndShape(t *testing.T) {
	ok := func(body string) Answer { return Answer{Status: 200, Type: "application/json", Body: body} }
	for _, c := range []struct {
		theirs, ours Answer
		want         []string
	}{
		{ok(`{"a": 1, "b": [], "c": null, "x/y": {"d": 1}}`), ok(`{"a": 2, "b": [1], "x/z": {"d": 2}}`), nil},
		{ok(`{"a": [{"b": 1, "c": 1}]}`), ok(`{"a": [{"b": "1", "d": 1}]}`), []string{"adds .a[].d", "lacks .a[].c", "type .a[].b number -> string"}},
		{Answer{Status: 200}, Answer{Status: 200, Type: "text/plain"}, []string{"empty -> empty text/plain"}},
		{Answer{Status: 404}, Answer{Status: 412, Body: `{"reason": "no"}`}, []string{"404 -> 412"}},
		{Answer{Status: 404}, Answer{Status: 404, Body: `{}`}, []string{"no reason"}},
	} {
		if got := compareAnswers(c.theirs, c.ours, false); !slices.Equal(got, c.want) {
			t.Errorf("%v and %v: got %q, want %q", c.theirs, c.ours, got, c.want)
		}
	}
}

func TestTheListIsCheckedBothWays(t *testing.T) {
	listed, err := parseListed("# A reason.\nGET tenants* | plain, empty | lacks *\n")
	if err != nil {
		t.Fatal(err)
	}
	found := []Difference{{Operation: "GET tenants", Call: "plain", What: "lacks .a"}, {Operation: "GET tenants", Call: "empty", What: "adds .a"}}
	if got := listed.Unlisted(found); !slices.Equal(got, found[1:]) {
		t.Errorf("unlisted: %v", got)
	}
	if got := listed.Unseen(func(Operation) bool { return true }); !slices.Equal(got, []string{"differences.txt:2: empty"}) {
		t.Errorf("unseen: %v", got)
	}
	if got := listed.Unseen(func(o Operation) bool { return o.Name() == "GET tenants" }); got != nil {
		t.Errorf("unseen before all its operations are tried: %v", got)
	}
	if _, err := parseListed("\nGET tenants | plain | lacks *\n"); err == nil {
		t.Error("a difference needs no reason")
	}
	if _, err := Known(); err != nil {
		t.Error(err)
	}
}
