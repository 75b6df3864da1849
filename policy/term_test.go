package policy_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

func setAutoFailover(t *testing.T, c *policy.Catalog, name names.Namespace, seconds int, regions ...string) {
	t.Helper()
	must(t, c.Namespaces.SetPolicies(t.Context(), name, policy.Policies{AutoFailover: &policy.AutoFailover{Regions: regions, AfterSeconds: seconds}}.Values()))
}

func expectHome(t *testing.T, what, home string, forced bool, catalogs ...*policy.Catalog) {
	t.Helper()
	for _, c := range catalogs {
		if f := c.Failovers.Get(shop); f.Home("a") != home || f.Home("c") != home || f.Term.Forced != forced || f.UnfinishedMove() != nil {
			t.Fatalf("%s: got %+v, want the home %s, forced %v and no move under way", what, f, home, forced)
		}
	}
}

func TestTermsDecideTheHome(t *testing.T) {
	ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
	must(t, a.Regions.Create(ctx, policy.Region{Name: "c"}))
	setAutoFailover(t, a, shop, 3, "a", "b")
	heal(t, a, b)
	expectHome(t, "at first", "a", false, a, b)
	first := b.Failovers.Get(shop).Term
	if !slices.Equal(first.Voters, []string{"a", "b", "c"}) {
		t.Errorf("the voters are %v", first.Voters)
	}

	// The former home's write is the later by the clock.
	takeOver := []policy.TermChange{{Namespace: shop, Term: first.Number, TakeOver: true}}
	must(t, b.Terms.Change(ctx, takeOver))
	stampLater(t, a, b)
	must(t, a.Failovers.BeginMove(ctx, shop, policy.Move{From: "a", To: "b"}, policy.MoveCause{}))
	heal(t, a, b)
	expectHome(t, "after a takeover", "b", false, a, b)
	must(t, a.Terms.Change(ctx, takeOver))
	expectHome(t, "after a takeover of a term that is over", "b", false, a)
	setAutoFailover(t, a, shop, 5, "a", "b")
	expectHome(t, "after the policy was set again", "b", false, a)

	back := policy.Move{From: "b", To: "a", Back: true}
	must(t, a.Failovers.BeginMove(ctx, shop, back, policy.MoveCause{}), a.Failovers.FinishMove(ctx, shop, back))
	expectHome(t, "after an undo", "a", false, a)
	if a.Failovers.ForceMove(ctx, shop, policy.Move{From: "a", To: "c"}, policy.MoveCause{}) == nil {
		t.Error("a region that is not on the list became the home")
	}
	must(t, a.Failovers.ForceMove(ctx, shop, policy.Move{From: "b", To: "a"}, policy.MoveCause{}))
	expectHome(t, "after a forced move", "a", true, a)
	must(t, a.Terms.Change(ctx, []policy.TermChange{{Namespace: shop, Term: a.Failovers.Get(shop).Term.Number, Confirm: true}}))
	expectHome(t, "after a majority's vote", "a", false, a)

	setAutoFailover(t, a, shop, 5, "b", "a")
	heal(t, a, b)
	expectHome(t, "after the list was given another start", "b", false, a, b)
	must(t, a.Namespaces.SetPolicies(ctx, shop, policy.Values{"autoFailover": json.RawMessage("null")}))
	if f := a.Failovers.Get(shop); f.Home("a") != "a" || f.Home("b") != "b" || len(a.Terms.All()) > 0 {
		t.Errorf("without the policy, the state is %+v", f)
	}
	setAutoFailover(t, a, shop, 5, "a", "b")
	expectHome(t, "under a new policy", "a", false, a)
}

func TestManyHomesAreReplacedInFewWrites(t *testing.T) {
	const count = 100
	ctx, b := t.Context(), seedRecord(t, "b")
	must(t, b.Regions.Create(ctx, policy.Region{Name: "c"}))
	var changes []policy.TermChange
	for i := range count {
		name := names.Namespace{Tenant: shop.Tenant, Name: fmt.Sprint("n", i)}
		must(t, b.Namespaces.Create(ctx, policy.Namespace{Name: name, Replication: []string{"a", "b"}}))
		setAutoFailover(t, b, name, 3, "a", "b")
		changes = append(changes, policy.TermChange{Namespace: name, Term: b.Failovers.Get(name).Term.Number, TakeOver: true})
	}
	before := b.Revision()
	must(t, b.Terms.Change(ctx, changes))
	if writes := b.Revision() - before; writes > count/10 {
		t.Errorf("it took %d writes", writes)
	}
	for _, change := range changes {
		if f := b.Failovers.Get(change.Namespace); f.Term.Home != "b" || !f.LastMove.Automatic {
			t.Fatalf("%s has %+v", change.Namespace, f)
		}
	}
}

// An operator forces a term in the cut-off home, while the majority gives the same number to a standby.
func TestOfTwoEqualTermsTheEarlierOnTheListWins(t *testing.T) {
	for _, list := range [][]string{{"a", "b"}, {"b", "a"}} {
		for _, forcedLast := range []bool{false, true} {
			ctx, a, b := t.Context(), seedRecord(t, "a"), seedRecord(t, "b")
			must(t, a.Regions.Create(ctx, policy.Region{Name: "c"}))
			setAutoFailover(t, a, shop, 3, list...)
			if move := (policy.Move{From: "b", To: "a"}); list[0] == "b" {
				must(t, a.Failovers.BeginMove(ctx, shop, move, policy.MoveCause{}), a.Failovers.FinishMove(ctx, shop, move))
			}
			heal(t, a, b)
			before := a.Failovers.Get(shop).Term
			force := func() { must(t, a.Failovers.ForceMove(ctx, shop, policy.Move{From: "a", To: "a"}, policy.MoveCause{})) }
			takeOver := func() {
				must(t, b.Terms.Change(ctx, []policy.TermChange{{Namespace: shop, Term: before.Number, TakeOver: true}}))
			}
			if forcedLast {
				takeOver()
				stampLater(t, b, a)
				force()
			} else {
				force()
				stampLater(t, a, b)
				takeOver()
			}
			heal(t, a, b)
			expectHome(t, fmt.Sprint(list, forcedLast), list[0], list[0] == "a", a, b)
			for _, c := range []*policy.Catalog{a, b} {
				if term := c.Failovers.Get(shop).Term; before.TiedWith != "" || term.Number != before.Number+1 || term.TiedWith != list[1] {
					t.Errorf("with the list %v, the term after %+v is %+v", list, before, term)
				}
			}
		}
	}
}
