package admin_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

type topicPage struct {
	Topics []struct {
		Topic, Node string
		Matches     []string
		Backlog     int64
	}
	Total   struct{ Topics, Backlog int64 }
	Partial bool
}

func (p topicPage) names() (short []string) {
	for _, row := range p.Topics {
		short = append(short, strings.TrimPrefix(row.Topic, "persistent://"))
	}
	return short
}

func TestTopicsAreSearchedAndPagedAcrossBrokers(t *testing.T) {
	t.Parallel()
	g := startGuarded(t, 2, 1)
	client := g.client("user")
	for i := range 6 {
		g.do("root", fmt.Sprintf("PUT %st%d", guardedTopics, i), "")
	}
	g.do("root", "PUT "+guardedTopics+"t4/subscription/Billing", "")
	must(t, g.publish(client, "acme/shop/t4"))
	g.do("root", "PUT "+guardedTopics+"wide/partitions", "2")
	g.do("root", "POST "+guardedTopics+"t1/permissions/guest", `["produce"]`)
	g.do("root", "POST "+guardedTopics+"t1/maxProducers", "3") // which makes __change_events
	g.via = g.nodes[2]                                         // no broker

	search := func(who, query string) (page topicPage) {
		t.Helper()
		must(t, json.Unmarshal([]byte(g.expect(who, "GET /geminga/v1/topics?"+query, "", http.StatusOK)), &page))
		return page
	}
	for _, c := range []struct {
		who, query string
		total      int64
		want       string
	}{
		{"root", "tenant=acme&offset=2&limit=3", 8, "t2 t3 t4"},
		{"root", "offset=6", 8, "wide-partition-0 wide-partition-1"},
		{"root", "offset=99", 8, ""},
		{"acme-admin", "sort=backlog&limit=2", 8, "t4 t0"},
		{"user", "search=shop+BILL", 1, "t4"},
		{"user", "search=persistent://acme/shop/t5", 1, "t5"},
		{"user", "search=sistent", 0, ""},
		{"user", "namespace=acme/other", 0, ""},
		{"guest", "", 1, "t1"},
		{"rival-admin", "tenant=acme", 0, ""},
	} {
		page := search(c.who, c.query)
		if got := strings.ReplaceAll(strings.Join(page.names(), " "), "acme/shop/", ""); got != c.want || page.Total.Topics != c.total || page.Partial {
			t.Errorf("%s asks for %s: got %q of %d, want %q of %d", c.who, c.query, got, page.Total.Topics, c.want, c.total)
		}
	}
	if row := search("user", "search=bill").Topics[0]; row.Backlog != 1 || row.Node == "" || !slices.Equal(row.Matches, []string{"subscription Billing"}) {
		t.Errorf("got %+v", row)
	}
	for _, query := range []string{"sort=size", "limit=1001", "offset=-1"} {
		g.expect("root", "GET /geminga/v1/topics?"+query, "", http.StatusPreconditionFailed)
	}
	for who, want := range map[string]bool{"acme-admin": true, "guest": true, "rival-admin": false} {
		if answer := g.expect(who, "GET /geminga/v1/namespaces", "", http.StatusOK); strings.Contains(answer, "acme/shop") != want {
			t.Errorf("%s got %s", who, answer)
		}
	}
	g.expect("guest", "GET /geminga/v1/topics/persistent/acme/shop/t1/messages", "", http.StatusForbidden)
	if status, page := g.call("", "GET /console/", ""); status != http.StatusOK || !strings.Contains(page, "<title>Geminga") {
		t.Errorf("a node that is no broker answers %d %.200s", status, page)
	}
}

func TestPoliciesAreExplainedWithTheirHistory(t *testing.T) {
	t.Parallel()
	g := startGuarded(t, 1, 0)
	const shown = "GET /geminga/v1/topics/persistent/acme/shop/orders/"
	shows := func(what string, wanted ...string) {
		t.Helper()
		answer := g.expect("acme-admin", shown+what, "", http.StatusOK)
		for rest := answer; len(wanted) > 0; wanted = wanted[1:] {
			var found bool
			_, rest, found = strings.Cut(rest, wanted[0])
			if !found {
				t.Fatalf("%s is not in its place in %s", wanted[0], answer)
			}
		}
	}
	g.do("root", "PUT "+guardedTopics+"orders", "")
	g.do("root", "PUT "+guardedTopics+"other", "")
	shows("history", `{"changes":[]}`)
	for _, step := range []struct{ who, request, body, want string }{
		{"root", "POST /geminga/v1/tenants/acme/messageTTL", "50", `"level":"tenant","value":50,"overrides":[{"level":"default","value":0}]`},
		{"root", "POST " + guardedNamespace + "/messageTTL", "40", `"level":"namespace","value":40,"overrides":[{"level":"tenant"`},
		{"root", "POST " + guardedTopics + "orders/messageTTL?messageTTL=30&isGlobal=true", "", `"level":"global","value":30`},
		{"acme-admin", "POST " + guardedTopics + "orders/messageTTL?messageTTL=20", "", `"level":"local","value":20,"overrides":[{"level":"global"`},
		{"root", "POST " + guardedTopics + "other/messageTTL?messageTTL=99", "", `"level":"local","value":20`},
		{"root", "DELETE " + guardedTopics + "orders/messageTTL", "", `"level":"global","value":30`},
	} {
		g.do(step.who, step.request, step.body)
		applied := g.expect("root", "GET "+guardedTopics+"orders/messageTTL?applied=true", "", http.StatusOK)
		shows("policies", `"name":"messageTTL",`+step.want)
		if !strings.Contains(step.want, `"value":`+applied) {
			t.Errorf("after %s, %s is applied", step.request, applied)
		}
	}
	shows("history", `"changedBy":"root","global":false,"policies":{"messageTTL":null}},{"time":"20`,
		`"region":"a","changedBy":"acme-admin","global":false,"policies":{"messageTTL":20}`, `"global":true,"policies":{"messageTTL":30}}]}`)
	if answer := g.expect("root", shown+"history?before=1", "", http.StatusOK); strings.Count(answer, "messageTTL") != 1 || !strings.Contains(answer, ":30") {
		t.Errorf("before the second event: %s", answer)
	}
}

func TestABatchIsOpenedForReading(t *testing.T) {
	t.Parallel()
	g := startGuarded(t, 1, 0)
	g.do("root", "PUT "+guardedTopics+"orders/subscription/s", "")
	producer := sure(g.client("user").CreateProducer(pulsar.ProducerOptions{Topic: guardedOrders, CompressionType: pulsar.ZSTD, BatchingMaxPublishDelay: 1 << 40}))
	for _, payload := range []string{"<b>", "\xff\x00", "x" + strings.Repeat("é", 20_000)} {
		m := &pulsar.ProducerMessage{Payload: []byte(payload), Key: "k", Properties: map[string]string{"p": "ü"}}
		producer.SendAsync(t.Context(), m, func(pulsar.MessageID, *pulsar.ProducerMessage, error) {})
	}
	must(t, producer.FlushWithCtx(t.Context()))
	for _, path := range []string{"messages", "subscription/s/messages"} {
		var entry struct {
			Count    int
			Messages []struct {
				Key, Payload  string
				PayloadBase64 []byte
				Properties    map[string]string
				Size          int
				Truncated     bool
			}
		}
		request := "GET /geminga/v1/topics/persistent/acme/shop/orders/" + path
		must(t, json.Unmarshal([]byte(g.expect("user", request, "", http.StatusOK)), &entry))
		if m := entry.Messages; entry.Count != 3 || len(m) != 3 || m[0].Payload != "<b>" || m[0].Key != "k" || m[0].Properties["p"] != "ü" || m[0].Truncated ||
			string(m[1].PayloadBase64) != "\xff\x00" || len(m[2].Payload) != 16<<10-1 || m[2].Size != 40_001 || !m[2].Truncated {
			t.Errorf("%s: got %.100v", path, entry)
		}
		g.expect("user", request+"?messagePosition=2", "", http.StatusNotFound)
	}
}
