package admin

import (
	"net/http"
	"net/http/pprof"
)

// getProfile serves Go's profiles of this node, where `go tool pprof` expects them.
func (a *api) getProfile(r *request) (any, error) {
	switch name := r.pathValues["profile"]; name {
	case "profile":
		return http.HandlerFunc(pprof.Profile), nil
	case "trace":
		return http.HandlerFunc(pprof.Trace), nil
	case "heap", "allocs", "goroutine":
		return pprof.Handler(name), nil
	default:
		return nil, statusErrorf(http.StatusNotFound, "there is no profile %.100q: there are profile, trace, heap, allocs and goroutine", name)
	}
}
