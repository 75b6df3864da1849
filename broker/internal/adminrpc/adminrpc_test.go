package adminrpc

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/errcode"
)

func TestCallBringsBackResultsAndRefusals(t *testing.T) {
	node := regiontest.Node(t)
	owner := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet {
			w.WriteHeader(http.StatusConflict)
			_, _ = io.WriteString(w, `{"reason":"100% taken"}`)
			return
		}
		_ = json.NewEncoder(w).Encode([]string{r.Header.Get(CallerHeader), r.RequestURI})
	}))
	owner.Listener.Close()
	owner.Listener = node.Listen(Service)
	owner.Start()
	defer owner.Close()
	c, caller := NewClient(node), Caller{Identity: auth.Identity{Role: "zoë"}}
	defer c.Close()
	var dials atomic.Int64
	var unreachable atomic.Bool
	c.dial = func(ctx context.Context, name, service string) (net.Conn, error) {
		dials.Add(1)
		if unreachable.Load() {
			return nil, io.ErrClosedPipe
		}
		return node.Dial(ctx, name, service)
	}
	call := func(request string) ([]string, error) {
		return Call[[]string](t.Context(), c, caller, node.Self(), request, nil)
	}

	const reads = 20
	for range reads {
		if got, err := call("GET /a%2Fb?c=d"); err != nil || !slices.Equal(got, []string{`{"role":"zoë"}`, "/a%2Fb?c=d"}) {
			t.Errorf("got %q, %v", got, err)
		}
	}
	if dials.Swap(0) == reads {
		t.Error("the reads shared no connection")
	}
	if _, err := call("PUT /"); errcode.Of(err) != errcode.Exists || err.Error() != "100% taken" || dials.Load() == 0 {
		t.Errorf("got %v, after %d dials", err, dials.Load())
	}
	// The connection that the reads have left says nothing of whether the node can be reached now.
	unreachable.Store(true)
	if _, err := call("PUT /"); !errors.Is(err, io.ErrClosedPipe) || errors.Is(err, ErrNoAnswer) {
		t.Errorf("from a node that is out of reach, got %v", err)
	}
	unreachable.Store(false)
	owner.Close()
	if _, err := call("PUT /"); errcode.Of(err) != errcode.Unavailable {
		t.Errorf("from a dead node, got %v", err)
	}
}

func TestCallGivesUpOnASilentNodeWhenGossipDoes(t *testing.T) {
	paused, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer paused.Close()
	c := NewClient(regiontest.Node(t))
	defer c.Close()
	c.dial = func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("tcp", paused.Addr().String())
	}
	if _, err := Call[int](t.Context(), c, Caller{}, cluster.Member{Name: "down"}, "GET /", nil); err == nil || !strings.Contains(err.Error(), "it is down") {
		t.Errorf("got %v", err)
	}
}
