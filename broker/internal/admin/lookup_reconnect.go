package admin

import (
	"context"
	"net/http"
	"time"
)

// A lookup on a connection that is older than the last move is redirected to its own URL, and the connection is
// closed. So the client dials its service URL again, and reaches the region that its load balancer or DNS leads to
// now.

// connectionAgeHeader has the age of the client's connection to a node that only relays.
const connectionAgeHeader = "X-Geminga-Connection-Age"

type connectedAtKey struct{}

func withConnectedAt(ctx context.Context) context.Context {
	return context.WithValue(ctx, connectedAtKey{}, time.Now())
}

// connectionAge is how long ago the client dialled.
func (r *request) connectionAge() time.Duration {
	if r.Context().Value(fromNodeKey{}) == true {
		age, _ := time.ParseDuration(r.Header.Get(connectionAgeHeader)) // a node of version 1 does not say
		return age
	}
	if opened, ok := r.Context().Value(connectedAtKey{}).(time.Time); ok {
		return time.Since(opened)
	}
	return 0
}

func (r *request) reconnectResponse() rawResponse {
	return rawResponse{status: http.StatusTemporaryRedirect, header: http.Header{"Location": {r.URL.RequestURI()}, "Connection": {"close"}}}
}
