package admin

import (
	"net/url"
	"strings"
)

// decodePlusAsSpace takes a "+" in the path for a space, within the name of a topic or a subscription. That is how the Java
// and Go clients write one, and how Pulsar reads it. Elsewhere, as in a role, it stays a plus.
func (a *api) decodePlusAsSpace(r *request, matched route) {
	escaped := r.URL.EscapedPath()
	if !strings.Contains(escaped, "+") {
		return
	}
	spaced := &url.URL{RawPath: strings.ReplaceAll(escaped, "+", "%20")}
	spaced.Path, _ = url.PathUnescape(spaced.RawPath) // EscapedPath is always valid
	values, _ := matched.match(r.Method, a.translateV1Path(r, pathSegments(spaced)))
	for _, key := range []string{"topic", "subscription"} {
		if value, named := values[key]; named {
			r.pathValues[key] = value
		}
	}
}
