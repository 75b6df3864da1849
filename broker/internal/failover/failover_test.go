package failover

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

func TestAStepThatRunsOutOfTimeIsTakenAgain(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	failure := errors.New("no answer")
	if _, err := new(moveStep).outcome(ctx, failure); !errors.Is(err, failure) {
		t.Errorf("in time, got %v", err)
	}
	cancel()
	if p, err := new(moveStep).outcome(ctx, failure); err != nil || p.Stage != adminapi.HandingOver {
		t.Errorf("out of time, got %+v, %v", p, err)
	}
}

func TestARequestIsAboutTheClientsWhereverTheyAre(t *testing.T) {
	catalog, err := policy.OpenCatalog(t.Context(), regiontest.Named(t, "a").Store(), "a", nil)
	if err != nil {
		t.Fatal(err)
	}
	defer catalog.Close()
	name, all := names.Namespace{Tenant: "t", Name: "n"}, []string{"a", "b", "c"}
	err = catalog.Seed(t.Context(), policy.Seed{
		Regions: []policy.Region{{Name: "a"}, {Name: "b"}, {Name: "c"}},
		Tenants: []policy.Tenant{{Name: "t", Regions: all}}, Namespaces: []policy.Namespace{{Name: name, Replication: all}},
	})
	if err != nil {
		t.Fatal(err)
	}
	namespace, _ := catalog.Namespaces.Get(name)

	var (
		forth, back = policy.Move{From: "a", To: "b"}, policy.Move{From: "b", To: "a", Back: true}
		moved       = policy.Failover{Redirects: map[string]string{"a": "b"}}
		twice       = policy.Failover{Redirects: map[string]string{"a": "b", "b": "c"}}
		returning   = policy.Failover{Redirects: moved.Redirects, Handover: &back}
		homeIn      = func(home string) policy.Failover {
			return policy.Failover{Term: policy.Term{Home: home, Regions: []string{"a", "b"}}}
		}
	)
	for what, c := range map[string]struct {
		state   policy.Failover
		request adminapi.MoveRequest
		want    plan
		refusal string
	}{
		"a first move":              {request: adminapi.MoveRequest{From: "a", To: "b"}, want: plan{actionMove, forth}},
		"a move under way":          {state: policy.Failover{Handover: &forth}, request: adminapi.MoveRequest{From: "a", To: "b"}, want: plan{actionMove, forth}},
		"a move that has ended":     {state: moved, request: adminapi.MoveRequest{From: "a", To: "b"}, want: plan{actionConfirm, forth}},
		"a move to the region left": {state: moved, request: adminapi.MoveRequest{From: "b", To: "a"}, want: plan{actionMove, policy.Move{From: "b", To: "a"}}},
		"an undo":                   {state: moved, request: adminapi.MoveRequest{From: "a", To: "b", Undo: true}, want: plan{actionMove, back}},
		"an undo, turned round":     {state: moved, request: adminapi.MoveRequest{From: "b", To: "a", Undo: true}, want: plan{actionMove, back}},
		"an undo with no regions":   {state: moved, request: adminapi.MoveRequest{Undo: true}, want: plan{actionMove, back}},
		"an undo under way":         {state: returning, request: adminapi.MoveRequest{Undo: true}, want: plan{actionMove, back}},
		"an undo that has ended":    {request: adminapi.MoveRequest{From: "a", To: "b", Undo: true}, want: plan{actionConfirm, policy.Move{From: "b", To: "a"}}},
		"an undo of a move begun":   {state: policy.Failover{Handover: &forth}, request: adminapi.MoveRequest{Undo: true}, want: plan{actionCancel, policy.Move{From: "b", To: "a"}}},
		"a move of an undo begun":   {state: returning, request: adminapi.MoveRequest{From: "a", To: "b"}, want: plan{actionCancel, forth}},
		"an undo after two moves":   {state: twice, request: adminapi.MoveRequest{From: "a", Undo: true}, want: plan{actionMove, policy.Move{From: "c", To: "a", Back: true}}},
		"force during another move": {state: policy.Failover{Handover: &forth}, request: adminapi.MoveRequest{From: "a", To: "c", Force: true}, want: plan{actionMove, policy.Move{From: "a", To: "c"}}},

		"an undo to the first home": {state: homeIn("b"), request: adminapi.MoveRequest{Undo: true}, want: plan{actionMove, back}},
		"an undo in the first home": {state: homeIn("a"), request: adminapi.MoveRequest{Undo: true}, want: plan{actionConfirm, policy.Move{To: "a"}}},
		"force to the home":         {state: homeIn("b"), request: adminapi.MoveRequest{From: "a", To: "b", Force: true}, want: plan{actionMove, policy.Move{From: "b", To: "b"}}},

		"a region that is no standby": {state: homeIn("a"), request: adminapi.MoveRequest{From: "a", To: "c"}, refusal: "add c to it first"},
		"two moves at once":           {state: policy.Failover{Handover: &forth}, request: adminapi.MoveRequest{From: "a", To: "c"}, refusal: "finish or undo that first"},
		"clients that left":           {state: moved, request: adminapi.MoveRequest{From: "a", To: "c"}, refusal: "are in b now"},
		"which undo":                  {state: twice, request: adminapi.MoveRequest{Undo: true}, refusal: "has 2 moves to undo"},
		"a region not served":         {request: adminapi.MoveRequest{From: "a", To: "d"}, refusal: `not served in region "d"`},
	} {
		got, err := planFor(namespace, c.state, c.request)
		if got != c.want || (err != nil) != (c.refusal != "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("%s: got %+v, %v; want %+v, %q", what, got, err, c.want, c.refusal)
		}
	}
}
