package sweep

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

// A call is one way to ask for an operation.
type call struct {
	name  string
	topic topicKind
	// missing is a variable of the path that names something which does not exist, and values replace others.
	missing string
	values  map[string]string
	query   url.Values
	body    string
	// readBack has what it sets read again.
	readBack bool
}

type topicKind int

const (
	plainTopic topicKind = iota
	partitionedTopic
	onePartition
	topicInUse // it has a producer and a consumer
)

// An example is the body or the query of the operations that match a pattern, where values of the right types would not do.
type example struct{ operations, text string }

var exampleBodies = []example{
	{"* clusters/{cluster}", `{"serviceUrl": "http://127.0.0.1:1", "brokerServiceUrl": "pulsar://127.0.0.1:1"}`},
	{"* clusters/*/migrate", `{"serviceUrl": "http://127.0.0.1:1", "brokerServiceUrl": "pulsar://127.0.0.1:1"}`},
	{"* clusters/*/peers", `["standalone"]`},
	{"* clusters/*/failureDomains/*", `{"brokers": ["127.0.0.1:1"]}`},
	{"* clusters/*/namespaceIsolationPolicies/*", `{"namespaces": ["nobody/.*"], "primary": ["nowhere.*"], "secondary": ["elsewhere.*"], "unload_scope": "none",
		"auto_failover_policy": {"policy_type": "min_available", "parameters": {"min_limit": "1", "usage_threshold": "80"}}}`},
	{"* tenants/*", `{"adminRoles": ["ops"], "allowedClusters": ["standalone"]}`},
	{"PUT namespaces/T/N", `{"replication_clusters": ["standalone"], "bundles": {"numBundles": 2, "boundaries": ["0x00000000", "0x40000000", "0xffffffff"]},
		"message_ttl_in_seconds": 60, "deduplicationEnabled": true, "schema_compatibility_strategy": "BACKWARD", "latency_stats_sample_rate": {},
		"clusterDispatchRate": {"standalone": {"dispatchThrottlingRateInMsg": 10, "dispatchThrottlingRateInByte": 10, "ratePeriodInSecond": 1}},
		"topicDispatchRate": {"standalone": {"dispatchThrottlingRateInMsg": 10, "dispatchThrottlingRateInByte": 10, "ratePeriodInSecond": 1}}}`},
	{"*/grantPermissionsOnTopics", `[{"topic": "persistent://{tenant}/{namespace}/{topic}", "role": "billing", "actions": ["produce"]}]`},
	{"*/revokePermissionsOnTopics", `[{"topic": "persistent://{tenant}/{namespace}/{topic}", "role": "billing"}]`},
	{"*/replication", `["standalone"]`},
	{"*/allowedClusters", `["standalone"]`},
	{"*/autoTopicCreation", `{"allowAutoTopicCreation": true, "topicType": "partitioned", "defaultNumPartitions": 2}`},
	{"*/backlogQuota", `{"limitSize": 1000000, "limitTime": 1000, "policy": "producer_exception"}`},
	{"*/persistence", `{"bookkeeperEnsemble": 1, "bookkeeperWriteQuorum": 1, "bookkeeperAckQuorum": 1, "managedLedgerMaxMarkDeleteRate": 1.5}`},
	{"*/offloadPolicies", `{"managedLedgerOffloadDriver": "filesystem", "fileSystemURI": "file:///nowhere", "managedLedgerOffloadThresholdInBytes": 1000000}`},
	{"*/maxMessageSize", `100000`},
	{"*/shadowTopics", `["persistent://{tenant}/{namespace}/{topic}-shadow"]`},
	{"*/split", `[]`},
	{"*/partitions", `3`},
	{"PUT */subscription/{subscriptionName}", `{"ledgerId": -1, "entryId": -1, "partitionIndex": -1}`},
	{"* schemas/*", `{"type": "AVRO", "schema": "{\"type\": \"record\", \"name\": \"Order\", \"fields\": []}", "properties": {"owner": "billing"}}`},
}

const messageID = `{"ledgerId": {ledgerId}, "entryId": {entryId}, "partitionIndex": -1}`

var exampleQueries = []example{
	{"POST bookies/racks-info/*", "group=default"},
	{"POST clusters/*/migrate", "migrated=false"},
	{"GET namespaces/{cluster}/antiAffinity/*", "tenant={tenant}"},
	{"POST *persistent/*/messageTTL", "messageTTL=60"},
	{"POST *persistent/*/subscriptionExpirationTime", "subscriptionExpirationTime=60"},
	{"DELETE *persistent/*/properties", "key=owner"},
	{"*/getMessageIdByIndex", "index=0"},
}

// parameterValues are tried for the parameters that are no booleans, beside a word that fits none.
var parameterValues = map[string][]string{
	"backlogQuotaType": {"message_age"}, "mode": {"NON_PERSISTENT", "ALL"}, "bundle": {"{bundle}"}, "properties": {"owner=billing"},
	"initialPosition": {"earliest", "latest"}, "messagePosition": {"2", "0", "99"}, "index": {"-2", "99"},
	"messageTTL": {"0", "-2"}, "subscriptionExpirationTime": {"0", "-2"}, "brokerId": {"{brokerId}"}, "destinationBroker": {"{brokerId}"},
	"splitAlgorithmName": {"range_equally_divide", "topic_count_equally_divide", "specified_positions_divide", "flow_or_qps_equally_divide"},
	"topics":             {"persistent://{tenant}/{namespace}/{topic}"},
}

func (o Operation) example(among []example) (string, bool) {
	i := slices.IndexFunc(among, func(e example) bool { return o.is(e.operations) })
	if i < 0 {
		return "", false
	}
	return among[i].text, true
}

// plainCall is the operation as it is meant to be called.
func (o Operation) plainCall() call {
	query, _ := o.example(exampleQueries)
	c := call{name: "plain", readBack: true}
	c.query, _ = url.ParseQuery(query) // they are sound
	fields, _ := o.Body.(map[string]any)
	switch body, given := o.example(exampleBodies); {
	case o.Body == nil || o.Method == http.MethodDelete:
	case given:
		c.body = body
	case fields["ledgerId"] != nil:
		c.body = messageID
	default:
		c.body = encode(valueOf(o.Body))
	}
	if o.is("*/partitioned-*", "POST */partitions", "DELETE */partitions", "*/createMissedPartitions") {
		c.topic = partitionedTopic
	}
	return c
}

// valueOf makes up a value of a shape.
func valueOf(shape any) any {
	switch shape := shape.(type) {
	case []any:
		return []any{valueOf(shape[0])}
	case map[string]any:
		object := map[string]any{}
		for key, inner := range shape {
			object[strings.Replace(key, "*", "owner", 1)] = valueOf(inner)
		}
		return object
	}
	switch constants := strings.Split(shape.(string), "|"); constants[0] {
	case "int", "long", "double":
		return 10
	case "boolean":
		return true
	case "string":
		return "text"
	default:
		return constants[min(1, len(constants)-1)]
	}
}

func encode(value any) string {
	text, _ := json.Marshal(value) // it was decoded from JSON
	return string(text)
}

// calls returns the plain call, and others that each differ from it in one way.
func (o Operation) calls() []call {
	plain := o.plainCall()
	all := []call{plain}
	vary := func(name string, change func(*call)) {
		c := plain
		c.name, c.query, c.readBack = name, maps.Clone(plain.query), false
		change(&c)
		all = append(all, c)
	}
	switch {
	case o.is("POST brokers/shutdown"): // a call that succeeded would end the sweep
		return []call{{name: "maxConcurrentUnloadPerSec=nonsense", query: url.Values{"maxConcurrentUnloadPerSec": {"nonsense"}}}}
	case o.is("POST metadata/migration/start"): // and one with a target would have Pulsar dial that
		return all
	case o.is("* non-persistent/*"): // these are the persistent topics' operations again
		return all
	}
	o.varyPath(vary)
	o.varyQuery(vary)
	if plain.body != "" {
		o.varyBody(plain.body, vary)
	}
	return all
}

// harmfulCalls are never made, by operation. Pulsar 4.2.4 does not answer them, or they spoil its answers to later calls.
var harmfulCalls = map[string][]string{
	"POST clusters/{cluster}/namespaceIsolationPolicies/{policyName}": {"unknown constant"},
	"PUT namespaces/T/N/properties":                                   {"no body", "null"},
	"POST resource-quotas":                                            {"no body", "null", "negative"},
	"GET persistent/T/N/TOPIC/backlog":                                {"plain", "missing topic", "one partition"},
}

var (
	variable = regexp.MustCompile(`\{([a-zA-Z-]+)\}`)
	// things can be missing, and numbers be out of range.
	things  = []string{"tenant", "namespace", "topic", "subName", "subscription", "cluster", "clusterName", "brokerId", "bookie", "bundle", "resourcegroup", "policyName", "domainName", "configName", "allocator", "key", "role"}
	numbers = []string{"expireTimeInSeconds", "ledgerId", "entryId", "timestamp", "messagePosition", "numMessages", "version"}
)

func (o Operation) varyPath(vary func(string, func(*call))) {
	with := func(name, key, value string) {
		vary(name, func(c *call) { c.values = map[string]string{key: value} })
	}
	for _, found := range variable.FindAllStringSubmatch(o.Path, -1) {
		switch name := found[1]; {
		case name == "tenant" && o.has("topic"): // the namespace's case is the same
		case slices.Contains(things, name):
			vary("missing "+name, func(c *call) { c.missing = name })
		case slices.Contains(numbers, name):
			for _, value := range []string{"nonsense", "-2", "0", "9999"} {
				with(name+" "+value, name, value)
			}
		}
	}
	if o.has("bundle") {
		with("bundle of no range", "bundle", "0x00000000_0x00000007")
	}
	if o.is("*/split") {
		with("largest bundle", "bundle", "LARGEST")
		with("hottest bundle", "bundle", "HOT")
		vary("positions", func(c *call) {
			c.body, c.query = "[100, 200]", url.Values{"splitAlgorithmName": {"specified_positions_divide"}}
		})
	}
	if key := o.creates(); key != "" {
		vary("exists", func(c *call) { c.values = map[string]string{key: "{" + key + "}"} })
		if key != "topic" && key != "subscriptionName" {
			with("bad name", key, "a!b")
		}
	}
	if !o.has("topic") || o.creates() == "topic" {
		return
	}
	for kind, name := range []string{"not partitioned", "partitioned", "one partition", "in use"} {
		skipped := kind == int(topicInUse) && !o.is("GET *tats", "DELETE */TOPIC", "DELETE */subscription/{subName}", "*/resetcursor*", "*/truncate")
		if topicKind(kind) != o.plainCall().topic && !skipped {
			vary(name, func(c *call) { c.topic = topicKind(kind) })
		}
	}
}

// creates returns the variable that names what the operation makes, if it makes something that may exist only once.
func (o Operation) creates() string {
	return map[string]string{
		"PUT clusters/{cluster}": "cluster", "PUT tenants/{tenant}": "tenant", "PUT namespaces/T/N": "namespace", "PUT resourcegroups/{resourcegroup}": "resourcegroup",
		"PUT persistent/T/N/TOPIC": "topic", "PUT persistent/T/N/TOPIC/partitions": "topic", "PUT persistent/T/N/TOPIC/subscription/{subscriptionName}": "subscriptionName",
	}[strings.Replace(o.Name(), "non-persistent", "persistent", 1)]
}

func (o Operation) varyQuery(vary func(string, func(*call))) {
	for _, name := range slices.Sorted(maps.Keys(o.Query)) {
		values := append(slices.Clone(parameterValues[name]), "nonsense")
		switch {
		case name == "authoritative": // it is Pulsar's own, for its redirects
			continue
		case o.Query[name].Type == "boolean":
			values = []string{fmt.Sprint(o.Query[name].Default != "true")}
		case o.plainCall().query.Has(name):
			vary("no "+name, func(c *call) { c.query.Del(name) })
		}
		for _, value := range values {
			vary(name+"="+value, func(c *call) { c.query.Set(name, value) })
		}
	}
}

func (o Operation) varyBody(plain string, vary func(string, func(*call))) {
	with := func(name, body string) {
		if body != plain {
			vary(name, func(c *call) {
				c.body, c.readBack = body, name == "quoted" || name == "fractions" || name == "ordinals"
			})
		}
	}
	with("no body", "")
	with("null", "null")
	with("broken", `{"a`)
	switch plain[0] {
	case '{':
		with("wrong type", "[1]")
		with("empty", "{}")
		if fields, _ := o.Body.(map[string]any); fields["*"] == nil {
			with("unknown field", `{"noSuchField": 1, `+plain[1:])
		}
	case '[':
		with("wrong type", `{"a": 1}`)
		with("empty", "[]")
	default:
		with("wrong type", "[1]")
	}
	var value any
	if json.Unmarshal([]byte(plain), &value) != nil { // it has a message's id to fill in
		with("quoted", `{"ledgerId": "{ledgerId}", "entryId": "{entryId}"}`)
		return
	}
	plain = encode(value)
	for _, change := range scalarChanges {
		with(change.name, encode(change.apply(o.Body, value)))
	}
}

// A scalarChange replaces each scalar of a body for which it returns something.
type scalarChange struct {
	name    string
	replace func(shape string, value any) any
}

var scalarChanges = []scalarChange{
	{"quoted", ofTypes("int long double boolean", func(value any) any { return encode(value) })},
	{"fractions", ofTypes("int long", func(value any) any { return value.(float64) + 0.25 })},
	{"zeros", ofTypes("int long double boolean", func(any) any { return 0 })},
	{"negative", ofTypes("int long double", func(any) any { return -2 })},
	{"words", ofTypes("int long double boolean", func(any) any { return "nonsense" })},
	{"numbers for texts", ofTypes("string", func(any) any { return 7 })},
	{"ordinals", ofEnums(func(constants []string, value any) any { return slices.Index(constants, value.(string)) })},
	{"unknown constant", ofEnums(func([]string, any) any { return "nonsense" })},
}

func ofTypes(types string, replace func(any) any) func(string, any) any {
	return func(shape string, value any) any {
		if !slices.Contains(strings.Fields(types), shape) {
			return nil
		}
		return replace(value)
	}
}

func ofEnums(replace func([]string, any) any) func(string, any) any {
	return func(shape string, value any) any {
		if !strings.Contains(shape, "|") {
			return nil
		}
		return replace(strings.Split(shape, "|"), value)
	}
}

func (c scalarChange) apply(shape, value any) any {
	switch shape := shape.(type) {
	case []any:
		list := []any{}
		for _, item := range value.([]any) {
			list = append(list, c.apply(shape[0], item))
		}
		return list
	case map[string]any:
		object := map[string]any{}
		for key, inner := range value.(map[string]any) {
			if shape["*"] != nil {
				object[key] = c.apply(shape["*"], inner)
			} else {
				object[key] = c.apply(shape[key], inner)
			}
		}
		return object
	}
	if replaced := c.replace(shape.(string), value); replaced != nil {
		return replaced
	}
	return value
}
