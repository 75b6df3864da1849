package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"
)

// problems returns what `status` finds wrong with the node's region.
func (n node) problems() []string {
	n.t.Helper()
	var status struct{ Problems []string }
	n.read("/geminga/v1/status", &status)
	return status.Problems
}

func (n node) awaitNoProblems() {
	n.t.Helper()
	within(n.t, patience, pollSlow, func() error { return sameSet("the problems at "+n.Name, n.problems(), nil) })
}

func (n node) awaitProblem(words string) {
	n.t.Helper()
	within(n.t, patience, pollSlow, func() error {
		if problems := n.problems(); !strings.Contains(strings.Join(problems, "\n"), words) {
			return fmt.Errorf("the problems at %s are %q, want one that has %q", n.Name, problems, words)
		}
		return nil
	})
}

func keyedPayload(m pulsar.Message) string { return m.Key() + "=" + string(m.Payload()) }

// writeEveryKindOfLedger leaves a closed and an open ledger of messages, an open one of a cursor, a compacted one,
// and two of schemas, one of them in a namespace that has no topic.
func (n node) writeEveryKindOfLedger() (expectAll func(through node)) {
	n.t.Helper()
	const plain, keyed, typed = "public/default/plain", "public/default/keyed", "public/default/typed"
	texts := numbered("message", 200, 100)
	n.subscribe(plain).Close()
	n.publish(plain, texts[:100]...)
	check(n.t, n.admin().Topics().Unload(topicName(n.t, plain)))
	n.publish(plain, texts[100:]...)
	n.ackAll(plain, texts[:10])
	n.put(keyed, false, "oak=1", "oak=2", "elm=3")
	n.compactsTo(keyed, keyedPayload, "oak=2", "elm=3")
	check(n.t, n.admin().Namespaces().CreateNamespace("public/unused"))
	for _, topic := range []string{typed, "public/unused/typed"} {
		check(n.t, n.admin().Schemas().CreateSchemaByPayload(topic, utils.PostSchemaPayload{SchemaType: "STRING"}))
	}
	return func(through node) {
		through.expect(plain, texts[10:]...)
		check(n.t, through.viewIs(through.client(), keyed, keyedPayload, "oak=2", "elm=3"))
		for _, topic := range []string{typed, "public/unused/typed"} {
			eventually(n.t, func() error {
				_, err := through.request(http.MethodGet, "/admin/v2/schemas/"+topic+"/schema")
				return err
			})
		}
	}
}

func (n node) expectMembers(prefix string, count int) {
	n.t.Helper()
	ledgers := n.ledgers(prefix)
	check(n.t, equal("there are ledgers of "+prefix, len(ledgers) > 0, true))
	for _, l := range ledgers {
		check(n.t, equal(fmt.Sprintf("the members of %+v", l), len(l.Members), count))
	}
}

// loseFirstNode takes the word of `status` that a region which has grown can do without its first node.
func (f *servedRegion) loseFirstNode() (survivor node) {
	f.t.Helper()
	f.cluster("a", "b", "c").awaitAllAlive()
	survivor = f.nodes["c"]
	survivor.awaitNoProblems()
	survivor.expectMembers("", 3)
	f.daemons["a"].Kill()
	return survivor
}

func TestRegionGrowsFromOneNodeToThree(t *testing.T) {
	t.Parallel()
	f := form(t, "a")
	expectAll := f.nodes["a"].writeEveryKindOfLedger()
	f.daemons["a"].Kill()
	f.file = oneRegion // the first node moves to other ports too, as one that ran alone must
	f.start(f.list("a", "b", "c")...)
	expectAll(f.loseFirstNode())
}

func TestRegionGrowsUnderARunningNode(t *testing.T) {
	t.Parallel()
	f := form(t, "a")
	a := f.nodes["a"]
	expectAll := a.writeEveryKindOfLedger()

	// The region does not depend on a second member until there is a third.
	f.list("b", "c")
	f.launch("b")
	a.awaitProblem("node b is to keep the region's metadata")
	check(t, equal("the members awaited", a.metric("geminga_metadata_members_awaited"), 1))
	f.daemons["b"].Kill()
	a.publish("public/default/meanwhile", "a")

	f.start("b", "c")
	survivor := f.loseFirstNode()
	expectAll(survivor)
	survivor.expect("public/default/meanwhile", "a")
}

func TestLedgersFollowARisingPersistencePolicy(t *testing.T) {
	t.Parallel()
	f := form(t, "a", "b", "c")
	f.cluster("a", "b", "c").awaitAllAlive()
	a := f.nodes["a"]
	persist := func(ackQuorum int) {
		check(t, a.admin().Namespaces().SetPersistence("public/default", utils.NewPersistencePolicies(3, 3, ackQuorum, 0)))
	}
	persist(1)
	expectAll := a.writeEveryKindOfLedger()
	a.awaitNoProblems()
	a.expectMembers("public/default", 1)

	// More copies are wanted, and no bookie may take them.
	affinity := "public/default/persistence/bookieAffinity"
	check(t, a.admin().Namespaces().SetBookieAffinityGroup("public/default", utils.BookieAffinityGroupData{BookkeeperAffinityGroupPrimary: "nobody"}))
	persist(2)
	for _, n := range f.cluster("a", "b", "c") {
		n.awaitProblem("fewer copies than are wanted")
		check(t, equal("the metric at "+n.Name+" is above 0", n.metric("geminga_ledgers_under_replicated") > 0, true))
	}
	a.awaitLedgers("public/default", "under-replicated", func(l ledgerInfo) bool { return l.UnderReplicated })
	verified := run(t, geminga(t, "ledgers", "verify", "--url", a.HTTP), "")
	verified.fails(1, "finding")
	check(t, equal("verify names the finding", strings.Contains(verified.stdout, "under-replicated"), true))

	_, err := a.request(http.MethodDelete, "/admin/v2/namespaces/"+affinity)
	check(t, err)
	a.awaitLedgers("", "on three nodes", func(l ledgerInfo) bool { return len(l.Members) == 3 && !l.UnderReplicated })
	a.awaitNoProblems()
	check(t, equal("the metric", a.metric("geminga_ledgers_under_replicated"), 0))
	f.daemons["a"].Kill()
	expectAll(f.nodes["b"])
}
