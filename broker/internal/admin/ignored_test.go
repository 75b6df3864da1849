package admin_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/policy"
)

// pulsarOperation is a line of the differential sweep's list, which that checks against Pulsar's own classes.
type pulsarOperation struct {
	Method, Path string
	Query        map[string]struct {
		Type    any
		Default string
	}
	Body any
}

func pulsarOperations(t *testing.T) (all []pulsarOperation) {
	data, err := os.ReadFile("../../../testbed/conformance/sweep/operations.jsonl")
	must(t, err)
	for line := range strings.Lines(string(data)) {
		var o pulsarOperation
		must(t, json.Unmarshal([]byte(line), &o))
		all = append(all, o)
	}
	return all
}

// warned is call, and also returns the Warning header.
func (r *region) warned(request, body string) (status int, warning, answer string) {
	r.t.Helper()
	status, header, answer := r.exchange(request, body)
	return status, header.Get("Warning"), answer
}

func TestWhatNoHandlerReadsIsNamedInAWarning(t *testing.T) {
	t.Parallel()
	r := start(t, "a")
	for _, c := range [][3]string{
		{"GET /admin/v2/tenants?colour=red&authoritative=true", "", `299 - "ignored: the parameter colour"`},
		{"GET /geminga/v1/nodes?a%0Ab&c=%zz", "", `299 - "ignored: the parameter a\nb, a part of the query that is not properly escaped"`},
		{"PUT /admin/v2/namespaces/acme/shop/unload", `{"force": true}`, `299 - "ignored: the body"`},
		{"PUT /admin/v2/namespaces/acme/shop/unload", `{}`, ""},
		{"POST /admin/v2/schemas/acme/shop/orders/schema", `{"type": "STRING", "name": "orders"}`, `299 - "ignored: the field name"`},
	} {
		if status, warning, answer := r.warned(c[0], c[1]); status/100 != 2 || warning != c[2] {
			t.Errorf("%s %s: got %d %s with %q", c[0], c[1], status, answer, warning)
		}
	}
}

// soundBodies are for the paths that end so, and are no policy's.
var soundBodies = map[string]string{
	"clusters/{cluster}": `{"serviceUrl": "http://127.0.0.1:1"}`, "/peers": `[]`, "{domainName}": `{"brokers": []}`, "{policyName}": `{"namespaces": ["x/y"], "primary": ["z"]}`,
	"tenants/{tenant}": `{"allowedClusters": ["a"]}`, "/allowedClusters": `["a"]`, "/replication": `["a"]`, "{role}": `["produce"]`, "subscription/{subscription}": `["billing"]`,
	"/grantPermissionsOnTopics":  `[{"topic": "acme/shop/shared", "role": "billing", "actions": ["consume"]}]`,
	"/revokePermissionsOnTopics": `[{"topic": "acme/shop/shared", "role": "billing"}]`, "/subscriptionAuthMode": `"None"`, "/split": `[]`, "/partitions": `3`, "Status": `false`,
	"/schema": `{"type": "STRING"}`, "/version": `{"type": "STRING"}`, "/compatibility": `{"type": "STRING"}`, "/dispatchRate": `{"dispatchThrottlingRateInMsg": 1000}`,
	"/resetcursor": `{"ledgerId": -1, "entryId": -1}`, "/expireMessages": `{"ledgerId": -1, "entryId": -1}`, "/backlogSize": `{"ledgerId": -1, "entryId": -1}`,
	"/analyzeBacklog": `{"ledgerId": -1, "entryId": -1}`, "{bookie}": `{"rack": "r1"}`,
}

// soundValues are for the parameters that have no default and are no booleans. The others are sent empty.
var soundValues = map[string]string{
	"messageTTL": "60", "subscriptionExpirationTime": "60", "messagePosition": "1", "index": "0", "group": "default", "tenant": "acme", "key": "owner",
}

func (o pulsarOperation) soundBody() string {
	if o.Body == nil || o.Method == http.MethodDelete {
		return ""
	}
	for ending, body := range soundBodies {
		if strings.HasSuffix(o.Path, ending) {
			return body
		}
	}
	for level, at := range map[policy.Level]string{policy.NamespaceLevel: atNamespace, policy.TopicLevel: atTopic} {
		for _, spec := range policy.Specs(level) {
			if o.Path == at+"/"+spec.Path {
				return spec.Example
			}
		}
	}
	return "{}"
}

// unusual returns a value of a shape that no client sends unasked.
func unusual(shape any) any {
	switch shape := shape.(type) {
	case []any:
		return []any{unusual(shape[0])}
	case map[string]any:
		object := map[string]any{}
		for key, inner := range shape {
			object[strings.Replace(key, "*", "a", 1)] = unusual(inner)
		}
		return object
	}
	constants := strings.Split(shape.(string), "|")
	return cmp.Or[any](map[string]any{"int": 2, "long": 2, "double": 2, "boolean": true, "string": "a"}[constants[0]], constants[len(constants)-1])
}

// A walk makes the calls of Pulsar's operations, each on things of its own if it may change them.
type walk struct {
	*region
	calls int
}

var pathVariable = regexp.MustCompile(`\{[\w-]+\}`)

// prepare returns the operation's request, having made what it names.
func (w *walk) prepare(o pulsarOperation) string {
	w.calls++
	own := fmt.Sprint("n", w.calls)
	values := map[string]string{
		"{tenant}": "acme", "{namespace}": "shop", "{topic}": "shared", "{cluster}": "a", "{topic-domain}": "persistent", "{subName}": "audit", "{subscription}": "audit",
		"{bundle}": "0x00000000_0x40000000", "{bookie}": w.self.Name, "{version}": "0", "{ledgerId}": "-1", "{entryId}": "-1",
		"{expireTimeInSeconds}": "1", "{timestamp}": "1", "{messagePosition}": "1", "{numMessages}": "1",
	}
	fill := func(text string) string {
		return pathVariable.ReplaceAllStringFunc(text, func(name string) string { return cmp.Or(values[name], own) })
	}
	ends := func(endings ...string) bool {
		return slices.ContainsFunc(endings, func(ending string) bool { return strings.HasSuffix(o.Path, ending) })
	}
	var setUp [][2]string
	switch creates := o.Method == http.MethodPut; {
	case ends("/partitioned-stats", "/partitioned-internalStats", "/partitions"):
		values["{topic}"] = own
		if !creates {
			setUp = append(setUp, [2]string{atTopic + "/partitions", "2"})
		}
	case o.Method == http.MethodGet:
	case ends("tenants/{tenant}", "clusters/{cluster}", "{tenant}/{namespace}", "{topic}"):
		values[o.Path[strings.LastIndex(o.Path, "{"):]] = own
		if !creates {
			setUp = append(setUp, [2]string{o.Path, soundBodies[strings.TrimPrefix(o.Path, "/admin/v2/")]})
		}
	case ends("/split"):
		values["{namespace}"] = own
		setUp = append(setUp, [2]string{atNamespace, ""})
	case ends("/terminate", "/truncate", "{subName}", "/unsubscribe/{subscription}", "/schema", "/compaction") || strings.Contains(o.Path, "/skip"):
		values["{topic}"], values["{subName}"], values["{subscription}"] = own, own, own
		setUp = append(setUp, [2]string{atTopic, ""}, [2]string{atTopic + "/subscription/{subName}", ""})
	case strings.HasPrefix(o.Path, atNamespace): // some policies would keep topics from being written
		values["{namespace}"] = "ruled"
	case o.Query["isGlobal"].Type != nil:
		values["{topic}"] = "ruled"
	}
	for _, step := range setUp {
		if status, answer := w.call(fill("PUT "+step[0]), step[1]); status/100 != 2 {
			w.t.Errorf("PUT %s: got %d %s", fill(step[0]), status, answer)
		}
	}
	query := url.Values{}
	for name, p := range o.Query {
		query.Set(name, cmp.Or(soundValues[name], p.Default, map[string]string{"boolean": "false"}[fmt.Sprint(p.Type)]))
	}
	return o.Method + " " + fill(o.Path) + "?" + query.Encode()
}

// Only an operation that has succeeded is known to have read all that it will. So each is called with every parameter
// that Pulsar has for it, at its default, and must succeed with no warning. A field of its body is then either read or refused.
func TestNothingThatPulsarReadsIsIgnored(t *testing.T) {
	t.Parallel()
	w := &walk{region: start(t, "a")}
	for _, path := range []string{"namespaces/acme/ruled", "persistent/acme/shop/ruled", "persistent/acme/shop/shared", "persistent/acme/shop/shared/subscription/audit"} {
		w.expect("PUT /admin/v2/"+path, "", http.StatusNoContent, "")
	}
	w.expect("POST /admin/v2/schemas/acme/shop/shared/schema", `{"type": "STRING"}`, http.StatusOK, "")
	w.expect("POST /admin/v2/namespaces/acme/shop/retention", `{"retentionTimeInMinutes": -1, "retentionSizeInMB": -1}`, http.StatusNoContent, "")
	w.publish("acme/shop/shared").Close()
	operations := pulsarOperations(t)
	// Reads go first, while the topic is as it was made.
	slices.SortStableFunc(operations, func(a, b pulsarOperation) int {
		return cmp.Compare(slices.Index([]string{"GET", "PUT", "POST", "DELETE"}, a.Method), slices.Index([]string{"GET", "PUT", "POST", "DELETE"}, b.Method))
	})
	for _, o := range operations {
		delete(o.Query, "authoritative")
		if len(o.Query) == 0 && o.soundBody() == "" || strings.Contains(o.Path, "/non-persistent/") { // those have the same handlers
			continue
		}
		request := w.prepare(o)
		status, warning, answer := w.warned(request, o.soundBody())
		if status == http.StatusNotImplemented || strings.Contains(answer, "no entry filter is installed") {
			continue
		}
		if status/100 != 2 || warning != "" {
			t.Errorf("%s %s: got %d %.200s %s", request, o.soundBody(), status, answer, warning)
			continue
		}
		w.tryFields(o)
	}
}

func (w *walk) tryFields(o pulsarOperation) {
	var sound map[string]any
	fields, _ := o.Body.(map[string]any)
	if json.Unmarshal([]byte(o.soundBody()), &sound) != nil || fields["*"] != nil || strings.HasSuffix(o.Path, "/offloadPolicies") { // those take any key
		return
	}
	with := func(field string, value any) (status int, warning, body string) {
		object := maps.Clone(sound)
		object[field] = value
		encoded, _ := json.Marshal(object)
		status, warning, _ = w.warned(w.prepare(o), string(encoded))
		return status, warning, string(encoded)
	}
	if status, warning, body := with("noSuchField", 1); status/100 == 2 && !strings.Contains(warning, "noSuchField") {
		w.t.Errorf("%s %s %s: got %d with no warning", o.Method, o.Path, body, status)
	}
	for field, shape := range fields {
		if _, tried := sound[field]; tried {
			continue
		}
		if _, warning, body := with(field, unusual(shape)); strings.Contains(warning, "the field") {
			w.t.Errorf("%s %s %s: %s", o.Method, o.Path, body, warning)
		}
	}
}

// The Java client looks for a reader of the content's type, and hangs if it finds none.
func TestAnEmptyAnswerNamesNoTypeOfContent(t *testing.T) {
	t.Parallel()
	r := start(t, "a")
	const setting, property = "/admin/v2/brokers/configuration/maxProducersPerTopic", "/admin/v2/namespaces/acme/shop/property/blank"
	r.expect("PUT /admin/v2/namespaces/acme/shop/properties", `{"blank": ""}`, http.StatusNoContent, "")
	for _, request := range []string{"POST " + setting + "/3", "DELETE " + setting, "GET " + property, "DELETE " + property} {
		if status, header, answer := r.exchange(request, ""); status != http.StatusOK || answer != "" || header["Content-Type"] != nil {
			t.Errorf("%s: got %d %q with %v", request, status, answer, header)
		}
	}
}

func TestTheJavaClientRemovesAPolicyByPostingNothing(t *testing.T) {
	t.Parallel()
	r := start(t, "a")
	const path = " /admin/v2/namespaces/acme/shop/deduplicationSnapshotInterval"
	r.expect("POST"+path, "120", http.StatusNoContent, "")
	r.expect("POST"+path, "", http.StatusNoContent, "")
	r.expect("GET"+path, "", http.StatusNoContent, "")
}

func TestBodiesAreReadAsPulsarReadsThem(t *testing.T) {
	t.Parallel()
	r := start(t, "a")
	const namespace, topic = "/admin/v2/namespaces/acme/shop", "/admin/v2/persistent/acme/shop/orders"
	for _, c := range []struct{ method, path, body, want string }{
		{"PUT", topic + "/partitions", `"3"`, `"partitions":3`},
		{"POST", namespace + "/messageTTL", `"60"`, `60`},
		{"POST", namespace + "/messageTTL", "\ufeff61.9", `61`},
		{"POST", namespace + "/deduplication", `"True"`, `true`},
		{"POST", topic + "/retention", `{"retentionTimeInMinutes": "5", "retentionSizeInMB": 2.5, "unset": null}`, `{"retentionTimeInMinutes":5,"retentionSizeInMB":2}`},
		{"PUT", namespace + "/schemaCompatibilityStrategy", `3`, `"BACKWARD"`},
		{"POST", namespace + "/subscriptionAuthMode", `1`, `"Prefix"`},
		{"PUT", namespace + "/properties", `{"shards": 1.50, "hot": true}`, `{"hot":"true","shards":"1.50"}`},
		{"PUT", "/admin/v2/tenants/numbers", `{"adminRoles": [7], "allowedClusters": ["a"]}`, `"adminRoles":["7"]`},
		{"PUT", "/admin/v2/namespaces/acme/lab", `{"bundles": {"numBundles": "2"}, "offload_threshold": "-1", "deleted": "false"}`, `"numBundles":2`},
	} {
		r.expect(c.method+" "+c.path, c.body, http.StatusNoContent, "")
		r.expect("GET "+c.path, "", http.StatusOK, c.want)
	}
}
