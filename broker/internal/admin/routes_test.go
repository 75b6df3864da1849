package admin

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
)

func TestNoRouteHidesALaterOne(t *testing.T) {
	routes := allRoutes()
	for _, r := range routes {
		if first, _, _ := findRoute(routes, r.method, r.pattern); first.String() != r.String() {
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
	new(router).ServeHTTP(w, r)
	if w.Code != http.StatusForbidden {
		t.Errorf("got %d %s", w.Code, w.Body)
	}
}
