package admin

import (
	"context"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
)

func TestNoRouteHidesALaterOne(t *testing.T) {
	routes := allRoutes()
	for _, r := range routes {
		if first, _, _ := findRoute(routes, r.methods[0], r.pattern); first.String() != r.String() {
			t.Errorf("%s is hidden by %s", r, first)
		}
	}
	if distinct := slices.Compact(slices.Sorted(slices.Values(Routes()))); len(distinct) != len(routes) {
		t.Errorf("%d routes are declared twice", len(routes)-len(distinct))
	}
}

func TestAWebPageCannotChangeAnything(t *testing.T) {
	r, w := httptest.NewRequest(http.MethodPost, "/admin/v2/namespaces/acme/shop/retention", nil), httptest.NewRecorder()
	r.Header.Set("Sec-Fetch-Site", "cross-site")
	(&router{services: new(services)}).ServeHTTP(w, r)
	if w.Code != http.StatusForbidden {
		t.Errorf("got %d %s", w.Code, w.Body)
	}
}

func TestAChangeOutlivesItsCallerButNotTheNode(t *testing.T) {
	caller, hangUp := context.WithCancel(t.Context())
	running, stop := context.WithCancel(t.Context())
	ctx, end := requestContext(running, httptest.NewRecorder(), httptest.NewRequestWithContext(caller, http.MethodDelete, "/", nil))
	defer end()
	if hangUp(); ctx.Err() != nil {
		t.Error("the change ended with its caller")
	}
	stop()
	<-ctx.Done()
}

func TestAWitnessRedirectsByRouteAndNotByTheEndOfAPath(t *testing.T) {
	for path, want := range map[string]bool{
		"admin/v2/namespaces/acme/shop/topics":                true,
		"admin/v2/non-persistent/acme/shop/orders/partitions": true,
		"admin/v2/schemas/acme/shop/orders/schema/3":          true,
		"admin/v2/namespaces/acme/shop/property/topics":       false,
		"admin/v2/namespaces/acme/partitions":                 false,
	} {
		if r, _, found := findRoute(allRoutes(), http.MethodGet, strings.Split(path, "/")); !found || r.is(askedBeforeLookup) != want {
			t.Errorf("%s: found %t, with the traits %v", path, found, r.traits)
		}
	}
}
