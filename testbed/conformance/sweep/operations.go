// Package sweep makes the same admin calls, wrong ones too, to a real Pulsar and to Geminga, and compares the answers'
// status codes and JSON shapes.
//
// operations.jsonl has Pulsar's operations, as Operations.java reads them from its resource classes. Each operation's
// calls are derived from its path, its query parameters and the shape of its body. differences.txt lists where the two
// servers are known to differ, and why.
package sweep

import (
	_ "embed"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
)

// Declared is what Operations.java printed.
//
//go:embed operations.jsonl
var Declared string

// An Operation is a method and a path of Pulsar's API, with what it takes.
type Operation struct {
	Method, Path string
	Query        map[string]parameter
	// Body is its shape: a scalar's type, an enum's constants with "|" between them, a list of one shape, an object of
	// shapes, or {"*": shape} for a map. It is nil if the operation takes none.
	Body any
}

type parameter struct {
	Type    any
	Default string
}

// Operations are sorted by their paths.
var Operations = func() (all []Operation) {
	for line := range strings.Lines(Declared) {
		var o Operation
		if err := json.Unmarshal([]byte(line), &o); err != nil {
			panic(fmt.Sprint("operations.jsonl: ", err))
		}
		all = append(all, o)
	}
	return all
}()

var abbreviations = strings.NewReplacer("/admin/v2/", "", "/lookup/v2/", "lookup/", "{tenant}/{namespace}", "T/N", "{topic}", "TOPIC")

// Name is as in "GET persistent/T/N/TOPIC/stats".
func (o Operation) Name() string { return o.Method + " " + abbreviations.Replace(o.Path) }

// is reports whether the name matches one of the patterns.
func (o Operation) is(patterns ...string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool { return matches(pattern, o.Name()) })
}

func (o Operation) has(variable string) bool { return strings.Contains(o.Path, "{"+variable+"}") }

// sibling returns the operation that has one of the methods at the same path.
func (o Operation) sibling(methods ...string) (Operation, bool) {
	for _, other := range Operations {
		if slices.Contains(methods, other.Method) && (other.Path == o.Path || other.Path == o.Path+"Map") {
			return other, true
		}
	}
	return Operation{}, false
}

// matches reports whether a text is the pattern, in which a star stands for anything.
func matches(pattern, text string) bool {
	before, after, star := strings.Cut(pattern, "*")
	if !star {
		return pattern == text
	}
	rest, found := strings.CutPrefix(text, before)
	for i := 0; found && i <= len(rest); i++ {
		if matches(after, rest[i:]) {
			return true
		}
	}
	return false
}
