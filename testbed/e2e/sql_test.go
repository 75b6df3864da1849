package e2e

import (
	"strings"
	"testing"
)

func TestSQLNamesOriginsAndWhoChangedAPolicyInAnotherRegion(t *testing.T) {
	t.Parallel()
	d := initSecured(t, 1, west, eu)
	here, there := d.nodes[0], d.nodes[1]
	d.start(d.nodes...)
	as := func(token string, n *securedNode, input string, args ...string) result {
		return d.command(input, append(args, "--url", "https://"+n.https, "--token", token)...)
	}
	awaitRows := func(n *securedNode, query, want string) {
		t.Helper()
		eventually(t, func() error {
			got := as(d.token, n, "", "sql", "--csv", query)
			_, rows, _ := strings.Cut(strings.NewReplacer(`"`, "", "\r", "").Replace(got.stdout), "\n")
			return equal(query+got.stderr, rows, want)
		})
	}

	as(d.token, here, "", "admin", "namespaces", "set-compaction-threshold", "public/global", "--threshold", "1G").succeeds()
	as(d.token, here, "old\nnew\n", "produce", "public/global/prices", "--key", "a").succeeds()
	as(d.token, there, "only\n", "produce", "public/global/prices", "--key", "b").succeeds()
	const prices = `SELECT key, origin, value FROM "public/global/prices" ORDER BY key, value`

	// A region keeps the original ledger while its peer needs it. Once it is trimmed, the rows come from the compacted one.
	for _, n := range d.nodes {
		for _, each := range d.nodes {
			awaitRows(each, prices, "a,us-west,new\na,us-west,old\nb,eu-central,only\n")
		}
		for _, verb := range []string{"create-subscription -s s", "clear-backlog -s s", "compact"} {
			as(d.token, n, "", strings.Fields("admin topics "+verb+" public/global/prices")...).succeeds()
		}
		eventually(t, func() error {
			return contains("the compaction", as(d.token, n, "", "admin", "topics", "compaction-status", "public/global/prices").stdout, "SUCCESS")
		})
		as(d.token, n, "", "admin", "topics", "unload", "public/global/prices").succeeds()
	}
	for _, n := range d.nodes {
		awaitRows(n, prices, "a,us-west,new\nb,eu-central,only\n")
	}

	as(d.token, there, "", "admin", "tenants", "update", "public", "--admin-roles", "alice").succeeds()
	alice := strings.TrimSpace(run(t, geminga(t, "tokens", "create", "-s", "alice", "--private-key", d.path("authority", "token-private.pem")), "").succeeds())
	as(alice, there, "", "admin", "topicPolicies", "set-max-producers", "public/global/prices", "-p", "4").succeeds()
	as(alice, there, "", "admin", "topicPolicies", "set-message-ttl", "public/global/prices", "--ttl", "1h", "--global").succeeds()
	awaitRows(here, `SELECT changed_by, region, topic, scope, policy, value FROM "public/global/__change_events"`,
		"alice,eu-central,public/global/prices,global,messageTTL,3600\n")
}
