package e2e

import (
	"fmt"
	"strings"
	"testing"
)

// awaitOutput repeats a command until it prints all the words.
func (n node) awaitOutput(command string, words ...string) {
	n.t.Helper()
	eventually(n.t, func() error {
		r := n.command(command, "")
		for _, word := range words {
			if !strings.Contains(r.stdout, word) {
				return fmt.Errorf("%s lacks %q:\n%s%s", command, word, r.stdout, r.stderr)
			}
		}
		return nil
	})
}

func TestAnOperatorSeesAndMovesANamespaceWithAHome(t *testing.T) {
	t.Parallel()
	const topic = movedNamespace + "/orders"
	d := up(t)
	servedBy := func(asked, home string) {
		t.Helper()
		check(t, equal("the service URL", d.in(asked).get("/geminga/v1/failover/"+movedNamespace+"/serviceUrl"), fmt.Sprintf(`{"serviceUrl":%q}`, d.in(home).Pulsar)))
		d.in(asked).publish(topic, "to "+home)
	}
	d.in(south).adminCommand("namespaces set-auto-failover " + movedNamespace + " --regions us-west,eu-central --after 3s")
	d.in(eu).awaitOutput("admin namespaces get-auto-failover "+movedNamespace, `"afterSeconds": 3`)
	servedBy(eu, west)

	d.in(south).failover("--from us-west --to ap-south --dry-run").fails(1, "add ap-south to it first")
	d.in(south).failover("--from us-west --to eu-central").succeeds()
	servedBy(west, eu)
	for range 2 { // the second finds nothing left to do
		d.in(eu).failover("--undo").succeeds()
		servedBy(eu, west)
	}

	d.fault("kill", west)
	d.in(south).awaitOutput("status", "us-west to eu-central  done", "automatic: a majority")
	eventually(t, func() error {
		r := d.in(south).command("sql -", "SELECT region, value FROM __admin_changes WHERE policy = 'failover'")
		return equal("both causes are in "+r.stdout+r.stderr, strings.Contains(r.stdout, `"cause":"planned"`) && strings.Contains(r.stdout, `"cause":"automatic"`), true)
	})
	servedBy(south, eu)

	d.fault("kill", south)
	d.in(eu).awaitOutput("status", "no majority", "is not served", "geminga failover public/global --from eu-central --to eu-central --force")
	check(t, equal("the metric", strings.Contains(d.in(eu).get("/metrics"), `geminga_failover_majority_lost{cluster="eu-central",namespace="public/global"} 1`), true))
	d.in(eu).command("admin namespaces set-auto-failover "+movedNamespace+" --regions ap-south,eu-central --after 3s", "").fails(1, "the link to that is down")
	d.in(eu).failover("--from eu-central --to eu-central --force").succeeds()
	servedBy(eu, eu)
	d.in(eu).awaitOutput("status", "no majority", "serves it on an operator's word")

	d.in(eu).adminCommand("namespaces remove-auto-failover " + movedNamespace)
	check(t, equal("a problem is left", strings.Contains(d.in(eu).command("status", "").stdout, "majority"), false))
}

func TestStatusSaysThatTwoRegionsCannotFailOver(t *testing.T) {
	t.Parallel()
	d := up(t)
	unprotected := func(value int) bool {
		return strings.Contains(d.in(eu).get("/metrics"), fmt.Sprintf(`geminga_failover_unprotected{cluster="eu-central",namespace="public/global"} %d`, value))
	}
	warns := func(flag string) bool {
		said := d.in(eu).command("retire us-west "+flag, "").succeeds()
		return strings.Contains(said, "left to vote") && strings.Contains(said, "1 namespace, such as public/global, could no longer fail over")
	}
	check(t, equal("a warning without the policy", warns("--dry-run"), false))
	d.in(eu).adminCommand("namespaces set-auto-failover " + movedNamespace + " --regions us-west,eu-central,ap-south --after 2s")

	check(t, equal("a warning with the policy", warns("--yes"), true))
	d.in(eu).awaitOutput("status", "automatic: us-west was retired", "cannot fail over", "only [ap-south eu-central] are left to vote")
	check(t, equal("unprotected with two regions", unprotected(1), true))

	d.in(eu).command("retire us-west --undo", "").succeeds()
	d.in(eu).awaitOutput("status", "All is well")
	check(t, equal("protected with three", unprotected(0), true))

	d.in(eu).adminCommand("namespaces remove-auto-failover " + movedNamespace)
	d.in(eu).adminCommand("namespaces set-auto-failover " + movedNamespace + " --regions ap-south,eu-central --after 2s")
	d.in(eu).awaitOutput("status", "us-west to eu-central", "overruled in favour of ap-south")
}

func TestAForcedHomeAndTheMajoritysHomeAgreeOnceTheyMeet(t *testing.T) {
	t.Parallel()
	d := up(t)
	d.in(west).adminCommand("namespaces set-auto-failover " + movedNamespace + " --regions us-west,eu-central --after 2s")
	d.in(west).publish(movedNamespace+"/orders", "before")
	for _, region := range regions {
		d.in(region).awaitOutput("admin namespaces get-auto-failover "+movedNamespace, `"afterSeconds": 2`)
	}

	d.fault("isolate", west)
	d.in(eu).awaitOutput("status", "us-west to eu-central  done", "automatic: a majority")
	d.in(west).failover("--from us-west --to us-west --force").succeeds()
	d.fault("heal")
	for _, region := range regions {
		d.in(region).awaitOutput("status", "us-west and eu-central both started term 2, and us-west comes first")
		d.in(region).awaitAnswer("/geminga/v1/failover/"+movedNamespace+"/serviceUrl", d.in(west).Pulsar)
	}
}
