package policy_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy"
)

func TestGrantsMadeDuringACutAllSurvive(t *testing.T) {
	ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
	produce, consume := []policy.Action{policy.Produce}, []policy.Action{policy.Consume}
	must(t, a.Permissions.Grant(ctx, shop, "former", produce))
	heal(t, a, b)

	_, public, err := auth.NewKeyPair("EdDSA")
	issuers := b.Issuers
	if issuers.IssuersNamed("login") != nil {
		t.Fatal("there is an issuer already")
	}
	must(t, err, a.Tenants.SetIssuer(ctx, "acme", &auth.Issuer{Name: "login", PublicKey: string(public)}), a.Permissions.Grant(ctx, shop, "former", nil))
	for role, c := range map[string]*policy.Catalog{"ann": a, "bob": b} {
		must(t, c.Permissions.Grant(ctx, shop, role, consume), c.Permissions.GrantTopic(ctx, orders, role, produce), c.Permissions.GrantSubscription(ctx, shop, "a/b", []string{role}))
	}
	must(t, b.Permissions.Grant(ctx, shop, "cy", consume))
	heal(t, a, b)

	for _, c := range []*policy.Catalog{a, b} {
		for role, want := range map[string]bool{"ann": true, "bob": true, "former": false, "cy": false, "": false} {
			who := auth.Identity{Role: role}
			if c.Permissions.May(who, orders.WithPartition(3), policy.Produce) != want || c.Permissions.MaySubscribe(who, orders, "a/b") != want {
				t.Errorf("role %q: want %v", role, want)
			}
		}
		if !c.Permissions.MaySubscribe(auth.Identity{Role: "cy"}, orders, "a") {
			t.Error("reserving a/b has reserved a")
		}
		if c.Permissions.May(auth.Identity{Within: map[string]string{"rival": "ann"}}, orders, policy.Produce) {
			t.Error("another tenant's role counts")
		}
	}
	if _, ok := issuers.IssuersNamed("login")["acme"]; !ok {
		t.Error("the issuer has not arrived")
	}
}

func TestAFullNamespaceStillTakesRevocations(t *testing.T) {
	ctx, c := t.Context(), seedRecord(t, "a")
	must(t, c.Permissions.Grant(ctx, shop, "first", []policy.Action{policy.Produce}))
	var err error
	for round := 0; err == nil; round++ {
		var roles []string
		for i := range 100 {
			roles = append(roles, fmt.Sprint(strings.Repeat("r", 200), i))
		}
		err = c.Permissions.GrantSubscription(ctx, shop, fmt.Sprint(round), roles)
	}
	if errcode.Of(err) != errcode.Invalid || !strings.Contains(err.Error(), "no room") {
		t.Fatalf("got %v", err)
	}
	must(t, c.Permissions.Grant(ctx, shop, "first", nil))
	if c.Permissions.MayList(auth.Identity{Role: "first"}, shop) {
		t.Error("the role was not revoked")
	}
}
