package policy_test

import (
	"reflect"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy"
)

func TestAutoFailoverIsRefusedWithTheReason(t *testing.T) {
	ctx, c := t.Context(), seedRecord(t, "a")
	set := func(seconds int, regions ...string) error {
		return c.Namespaces.SetPolicies(ctx, shop, policy.Policies{AutoFailover: &policy.AutoFailover{Regions: regions, AfterSeconds: seconds}}.Values())
	}
	refused := func(err error, reason string) {
		t.Helper()
		if errcode.Of(err) != errcode.Invalid || !strings.Contains(err.Error(), reason) {
			t.Errorf("got %v, want a refusal that says %q", err, reason)
		}
	}
	refused(set(3, "a", "b"), "at least three regions")
	must(t, c.Regions.Create(ctx, policy.Region{Name: "c"}))
	refused(set(3, "a"), "at least two regions")
	refused(set(3, "a", "a"), "twice")
	refused(set(3, "a", "x"), "does not exist")
	refused(set(3, "a", "c"), "replication list")
	refused(set(1, "a", "b"), "afterSeconds")
	refused(set(3601, "a", "b"), "afterSeconds")
	if got := c.Defaults.Inherited(shop).AutoFailover; got != nil {
		t.Errorf("the refusals have left %v", got)
	}

	must(t, set(3, "b", "a"))
	want := &policy.AutoFailover{Regions: []string{"b", "a"}, AfterSeconds: 3}
	if got := c.Defaults.Inherited(shop).AutoFailover; !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	refused(c.Namespaces.SetReplication(ctx, shop, []string{"a"}), "autoFailover names it")

	// What is wrong with the policy stands in the way of no other, nor of its own removal.
	must(t, c.Regions.SetRetired(ctx, "c", true), retain(t, c, shop, forever))
	refused(set(5, "a", "b"), "at least three regions")
	must(t, c.Namespaces.SetPolicies(ctx, shop, policy.Values{"autoFailover": nil}), c.Namespaces.SetReplication(ctx, shop, []string{"a"}))
}
