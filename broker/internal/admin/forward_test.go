package admin

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/regiontest"
)

func TestForwardBringsBackResultsAndRefusals(t *testing.T) {
	node := regiontest.Node(t)
	owner := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != get {
			w.WriteHeader(http.StatusConflict)
			_, _ = io.WriteString(w, `{"reason":"100% taken"}`)
			return
		}
		name, _ := (&request{Request: r, pathValues: map[string]string{"subscription": pathSegments(r.URL)[1]}}).subscription()
		_ = json.NewEncoder(w).Encode([]string{r.Header.Get(callerHeader), name})
	}))
	owner.Listener.Close()
	owner.Listener = node.Listen(nodeService)
	owner.Start()
	defer owner.Close()
	a, r := newAPI(Options{Node: node}), &request{ctx: t.Context(), caller: auth.Identity{Role: "zoë"}}
	to := node.Self()

	var got []string
	if err := a.forward(r, to, forwardedCall{method: get, path: subscriptionPath("a/%41")}, &got); err != nil || !slices.Equal(got, []string{`{"role":"zoë"}`, "a/%41"}) {
		t.Errorf("got %q, %v", got, err)
	}
	if err := a.forward(r, to, forwardedCall{method: put}, nil); statusOf(err) != http.StatusConflict || err.Error() != "100% taken" {
		t.Errorf("got %v", err)
	}
	owner.Close()
	if err := a.forward(r, to, forwardedCall{method: put}, nil); statusOf(err) != http.StatusServiceUnavailable {
		t.Errorf("from a dead node, got %v", err)
	}
}

func TestForwardGivesUpOnASilentNodeWhenGossipDoes(t *testing.T) {
	paused, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer paused.Close()
	a, to := newAPI(Options{Node: regiontest.Node(t)}), cluster.Member{Name: "down"}
	a.dial = func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("tcp", paused.Addr().String())
	}
	if err := a.forward(&request{ctx: t.Context()}, to, forwardedCall{method: get}, nil); err == nil || !strings.Contains(err.Error(), "it is down") {
		t.Errorf("got %v", err)
	}
}

func TestNoRouteHidesALaterOne(t *testing.T) {
	for i, r := range routes {
		path := strings.Split(r.pattern[1:], "/")
		first := slices.IndexFunc(routes, func(other route) bool {
			_, ok := other.match(r.method, path)
			return ok
		})
		if first != i {
			t.Errorf("%s %s is hidden by %s", r.method, r.pattern, routes[first].pattern)
		}
	}
}

func TestAWebPageCannotChangeAnything(t *testing.T) {
	r, w := httptest.NewRequest(post, "/admin/v2/namespaces/acme/shop/retention", nil), httptest.NewRecorder()
	r.Header.Set("Sec-Fetch-Site", "cross-site")
	newAPI(Options{}).ServeHTTP(w, r)
	if w.Code != http.StatusForbidden {
		t.Errorf("got %d %s", w.Code, w.Body)
	}
}
