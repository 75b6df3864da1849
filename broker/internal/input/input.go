// Package input sees to it that nothing in an HTTP request is ignored in silence. A handler reads the query through a
// [Reader], and whatever it has not asked for by its end is named in the answer's Warning header.
//
// That is a warning and no refusal, because stock tools send parameters that Pulsar itself has ceased to read. A parameter
// that Pulsar does read must never get one: its handler heeds it, refuses it, or declares it [Reader.Needless].
package input

import (
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
)

// A Reader has a request's query, and remembers which parameters have been asked for. It is safe for concurrent use.
type Reader struct {
	mu      sync.Mutex
	values  url.Values
	asked   map[string]bool
	ignored []string // other parts of the request
}

// NewReader returns the reader of a URL's query.
func NewReader(u *url.URL) *Reader {
	values, err := url.ParseQuery(u.RawQuery)
	r := &Reader{values: values, asked: map[string]bool{}}
	if err != nil {
		r.Ignore("a part of the query that is not properly escaped")
	}
	return r
}

// All returns every value of a parameter.
func (r *Reader) All(name string) []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.asked[name] = true
	return r.values[name]
}

// Get returns a parameter's first value, or "".
func (r *Reader) Get(name string) string {
	if values := r.All(name); len(values) > 0 {
		return values[0]
	}
	return ""
}

func (r *Reader) Has(name string) bool { return len(r.All(name)) > 0 }

// Set adds a parameter that the request gave in another form.
func (r *Reader) Set(name, value string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.values.Set(name, value)
}

// Needless declares that what these parameters ask for holds whatever their values are. The caller's comment says why.
func (r *Reader) Needless(names ...string) {
	for _, name := range names {
		r.All(name)
	}
}

// Ignore has the warning name another part of the request, such as its body.
func (r *Reader) Ignore(what string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ignored = append(r.ignored, what)
}

// Warn sets the header if anything has been ignored.
func (r *Reader) Warn(header http.Header) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var ignored []string
	for _, name := range slices.Sorted(maps.Keys(r.values)) {
		if !r.asked[name] {
			ignored = append(ignored, "the parameter "+name)
		}
	}
	if ignored = append(ignored, r.ignored...); len(ignored) > 0 {
		header.Set("Warning", fmt.Sprintf("299 - %+.500q", "ignored: "+strings.Join(ignored, ", ")))
	}
}
