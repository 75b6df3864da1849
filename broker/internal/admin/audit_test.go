package admin_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/internal/auth"
)

// auditRecords returns each as its method, policy and value.
func (r *region) auditRecords() (all []string) {
	r.t.Helper()
	var records []struct{ Namespace, Policy, Method, Value string }
	r.get("/geminga/v1/changes", &records)
	for _, record := range records {
		if record.Namespace != "acme/shop" {
			r.t.Errorf("%+v is of another namespace", record)
		}
		all = append(all, strings.TrimSpace(fmt.Sprint(record.Method, " ", record.Policy, " ", record.Value)))
	}
	return all
}

func TestEachDestructiveCallIsAuditedOnce(t *testing.T) {
	const (
		topics, schema = " /admin/v2/persistent/acme/shop/", " /admin/v2/schemas/acme/shop/one/schema"
		sub, earliest  = "wide/subscription/s", `{"ledgerId":-1,"entryId":-1}`
	)
	nodes := startSeveral(t)
	var want []string
	for i, c := range []struct{ request, body, record string }{
		{"PUT" + topics + "wide/partitions", "8", ""},
		{"PUT" + topics + "one", "", ""},
		{"PUT" + topics + sub, "", ""},
		{"PUT" + topics + "one/subscription/s", "", ""},
		{"POST" + schema, `{"type":"STRING"}`, ""},
		{"PUT" + topics + "wide/unload", "", ""},
		{"POST" + topics + "one/subscription/s/skip/3", "", "POST persistent/one/subscription/s/skip/3"},
		{"POST" + topics + sub + "/skip_all", "", "POST persistent/" + sub + "/skip_all"},
		{"POST" + topics + sub + "/expireMessages/60", "", "POST persistent/" + sub + "/expireMessages/60"},
		{"POST" + topics + sub + "/expireMessages", earliest, "POST persistent/" + sub + "/expireMessages " + earliest},
		{"POST" + topics + "wide/all_subscription/expireMessages/60", "", "POST persistent/wide/all_subscription/expireMessages/60"},
		{"POST" + topics + sub + "/resetcursor/0", "", "POST persistent/" + sub + "/resetcursor/0"},
		{"POST" + topics + sub + "/resetcursor", earliest, "POST persistent/" + sub + "/resetcursor " + earliest},
		{"POST" + topics + sub + "/replicatedSubscriptionStatus", "false", "POST persistent/" + sub + "/replicatedSubscriptionStatus false"},
		{"POST /admin/v2/namespaces/acme/shop/clearBacklog", "", "POST clearBacklog"},
		{"DELETE" + topics + sub, "", "DELETE persistent/" + sub},
		{"DELETE" + topics + "wide/truncate", "", "DELETE persistent/wide/truncate"},
		{"DELETE" + topics + "wide/compaction", "", "DELETE persistent/wide/compaction"},
		{"POST" + topics + "wide/lostEntries", "", "POST persistent/wide/lostEntries"},
		{"POST" + topics + "wide/terminate/partitions", "", "POST persistent/wide/terminate/partitions"},
		{"POST" + topics + "one/terminate", "", "POST persistent/one/terminate"},
		{"DELETE" + schema, "", "DELETE persistent/one/schema"},
		{"DELETE" + topics + "wide/partitions", "", "DELETE persistent/wide/partitions"},
		{"DELETE" + topics + "one?force=true", "", "DELETE persistent/one force=true"},
		{"PUT /admin/v2/non-persistent/acme/shop/wide/partitions", "2", ""},
		{"DELETE /admin/v2/non-persistent/acme/shop/wide/partitions", "", "DELETE non-persistent/wide/partitions"},
	} {
		// The nodes take turns, so some calls are forwarded to owners, and some relayed by the node that is no broker.
		if status, answer := nodes[i%len(nodes)].call(c.request, c.body); status >= http.StatusMultipleChoices {
			t.Fatalf("%s: %d %s", c.request, status, answer)
		}
		if c.record != "" {
			want = append(want, c.record)
		}
	}
	nodes[0].expect("DELETE"+topics+"one", "", http.StatusNotFound, "does not exist")
	if got := nodes[0].auditRecords(); !slices.Equal(got, want) {
		t.Errorf("got\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func TestAShutdownIsAuditedBeforeTheNodeStops(t *testing.T) {
	t.Parallel()
	stopped := make(chan struct{})
	g := startGuarded(t, 1, 0, func(_ *auth.Settings, o *broker.Options) { o.Stop = func() { close(stopped) } })
	g.do("root", "POST /admin/v2/brokers/shutdown", "")
	<-stopped
	if got := g.expect("root", "GET /geminga/v1/changes", "", http.StatusOK); !strings.Contains(got, `"policy":"brokers/shutdown","method":"POST","value":"node=n0"`) {
		t.Errorf("the records are %s", got)
	}
}
