package sweep

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"
)

// answerTimeout is only used up by a call that is never answered.
const answerTimeout = 30 * time.Second

// A Server is a standalone, of Pulsar or of Geminga, whose cluster is named standalone.
type Server struct {
	url    string
	http   *http.Client
	client pulsar.Client
	// names has the values of the paths' variables that all calls share.
	names map[string]string
}

// An Answer is what a call got. Its status is 0 if none came.
type Answer struct {
	Call   string
	Status int
	Type   string // of the content
	Body   string
}

// Connect makes the tenant, which starts the names of all else that the sweep makes.
func Connect(ctx context.Context, httpURL, pulsarURL, tenant string) (*Server, error) {
	client, err := pulsar.NewClient(pulsar.ClientOptions{URL: pulsarURL, Logger: log.DefaultNopLogger()})
	if err != nil {
		return nil, err
	}
	s := &Server{url: httpURL, client: client, names: map[string]string{
		"tenant": tenant, "namespace": "topics", "cluster": "standalone", "clusterName": "standalone", "topic-domain": "persistent",
		"subName": "audit", "subscription": "audit", "subscriptionName": "audit", "bundle": "0x00000000_0xffffffff",
		"role": "billing", "key": "owner", "value": "billing", "group": "stores", "policyName": "own", "domainName": "east", "allocator": "default",
		"configName": "dispatchThrottlingRatePerTopicInMsg", "configValue": "0", "version": "0",
		"expireTimeInSeconds": "3600", "timestamp": "1000", "messagePosition": "1", "numMessages": "1", "ledgerId": "-1", "entryId": "-1",
	}}
	s.http = &http.Client{
		Transport: new(http.Transport), Timeout: answerTimeout,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	f := &fixture{Server: s, ctx: ctx, names: s.names}
	f.do("PUT tenants/{tenant}", tenantBody)
	f.do("PUT namespaces/{tenant}/{namespace}", namespaceBody)
	var brokers []string
	f.read("brokers", &brokers)
	if f.err != nil || len(brokers) != 1 {
		s.Close()
		return nil, errors.Join(f.err, fmt.Errorf("%s should have one broker, and lists %v", httpURL, brokers))
	}
	s.names["brokerId"], s.names["broker"] = brokers[0], brokers[0]
	return s, nil
}

func (s *Server) Close() {
	s.client.Close()
	s.http.CloseIdleConnections()
}

const (
	tenantBody    = `{"allowedClusters": ["standalone"]}`
	namespaceBody = `{"replication_clusters": ["standalone"], "bundles": {"numBundles": 1, "boundaries": ["0x00000000", "0xffffffff"]}}`
)

// Try makes each call of an operation. It fails only if what a call needs cannot be made.
func (s *Server) Try(ctx context.Context, o Operation) (answers []Answer, err error) {
	// Calls that leave their topic fit for the next one share it, since topics are slow to make.
	reader, readable := o.sibling(http.MethodGet)
	shared := map[topicKind]*fixture{}
	for i, c := range o.calls() {
		if slices.Contains(harmfulCalls[o.Name()], c.name) {
			continue
		}
		f := shared[c.topic]
		if f == nil {
			hash := fnv.New32a()
			_, _ = io.WriteString(hash, o.Name())
			f = &fixture{Server: s, ctx: ctx, names: maps.Clone(s.names), id: fmt.Sprintf("%s-%08x-%d", s.names["tenant"], hash.Sum32(), i)}
			defer f.close()
			if f.prepare(o, c.topic); f.err != nil {
				return nil, fmt.Errorf("%s: preparing for %q: %w", s.url, c.name, f.err)
			}
		}
		if o.Method == http.MethodGet || o.isTopicPolicy() {
			shared[c.topic] = f
		}
		names := f.namesFor(o, c, i)
		answer := s.send(ctx, names, o.Method, o.Path+query(c, names), c.body)
		answer.Call = c.name
		answers = append(answers, answer)
		if readable && c.readBack && o.Method != http.MethodGet && answer.succeeded() {
			answer = s.send(ctx, names, reader.Method, reader.Path, "")
			answer.Call = readBackPrefix + c.name
			answers = append(answers, answer)
		}
	}
	return answers, ctx.Err()
}

const readBackPrefix = "read after "

func (a Answer) succeeded() bool { return a.Status/100 == 2 }

func (o Operation) isTopicPolicy() bool {
	_, global := o.Query["isGlobal"]
	return global || o.is("*/TOPIC/schemaCompatibilityStrategy", "*/TOPIC/schemaValidationEnforced")
}

func query(c call, names map[string]string) string {
	if len(c.query) == 0 {
		return ""
	}
	filled := maps.Clone(c.query)
	for name := range filled {
		filled.Set(name, fill(names, filled.Get(name)))
	}
	return "?" + filled.Encode()
}

func fill(names map[string]string, text string) string {
	return variable.ReplaceAllStringFunc(text, func(name string) string { return names[strings.Trim(name, "{}")] })
}

func (s *Server) send(ctx context.Context, names map[string]string, method, path, body string) Answer {
	request, err := http.NewRequestWithContext(ctx, method, s.url+fill(names, path), strings.NewReader(fill(names, body)))
	if err != nil {
		return Answer{Body: err.Error()}
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := s.http.Do(request)
	if err != nil {
		return Answer{Body: err.Error()}
	}
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	if err != nil {
		return Answer{Body: err.Error()}
	}
	contentType, _, _ := strings.Cut(response.Header.Get("Content-Type"), ";")
	return Answer{Status: response.StatusCode, Type: contentType, Body: string(data)}
}

// A fixture is what a call acts on. After a step has failed, the others do nothing.
type fixture struct {
	*Server
	ctx     context.Context
	id      string
	names   map[string]string
	clients []interface{ Close() }
	err     error
}

func (f *fixture) close() {
	for _, client := range f.clients {
		client.Close()
	}
}

// do takes a method, and a path below /admin/v2.
func (f *fixture) do(request, body string) (answer Answer) {
	if method, path, _ := strings.Cut(request, " "); f.err == nil {
		answer = f.send(f.ctx, f.names, method, "/admin/v2/"+path, body)
		if !answer.succeeded() {
			f.err = fmt.Errorf("%s: %d %.300s", request, answer.Status, answer.Body)
		}
	}
	return answer
}

func (f *fixture) read(path string, into any) {
	if answer := f.do("GET "+path, ""); f.err == nil {
		f.err = json.Unmarshal([]byte(answer.Body), into)
	}
}

// try makes the plain call of an operation that a server need not have.
func (f *fixture) try(o Operation) {
	c := o.plainCall()
	f.send(f.ctx, f.names, o.Method, o.Path+query(c, f.names), c.body)
}

// prepare makes what an operation's path names, and sets what it reads or removes.
func (f *fixture) prepare(o Operation, kind topicKind) {
	f.names["bookie"], f.names["resourcegroup"] = f.id+":3181", f.id
	switch {
	case o.is("* tenants/*"):
		f.names["tenant"] = f.id
		f.do("PUT tenants/{tenant}", tenantBody)
	case o.is("* clusters/{cluster}*") && !o.is("*/namespaceIsolationPolicies*"):
		f.names["cluster"] = f.id
		f.do("PUT clusters/{cluster}", `{"serviceUrl": "http://127.0.0.1:1"}`)
	case o.is("* namespaces/T/N*", "* resource-quotas/T/N*"):
		f.names["namespace"] = f.id
		f.do("PUT namespaces/{tenant}/{namespace}", namespaceBody)
	}
	if o.has("resourcegroup") {
		f.send(f.ctx, f.names, http.MethodPut, "/admin/v2/resourcegroups/{resourcegroup}", "{}")
	}
	if o.has("topic") || o.is("* *persistent/*", "*OnTopics", "*/topics", "*/clearBacklog*", "*/unsubscribe/*", "*/topicHashPositions") {
		f.makeTopic(o, kind)
	}
	for _, setter := range Operations {
		if setter.isSetter() && o.needs(setter) {
			f.try(setter)
		}
	}
}

func (o Operation) isSetter() bool { return o.is("POST *", "PUT *") && o.creates() == "" }

// needs reports whether an operation reads or removes what another sets.
func (o Operation) needs(setter Operation) bool {
	switch {
	case o.is("POST */schema", "*/partitions", "* tenants/*", "* clusters/{cluster}"):
		return false
	case o.is("* schemas/*"):
		return setter.is("POST schemas/*/schema")
	case o.is("GET */namespaceIsolationPolicies*"):
		return setter.is("*/namespaceIsolationPolicies/*")
	}
	return setter.Path == o.Path+"/{value}" || setter.Path == o.Path && o.is("DELETE *", "GET */{*}")
}

// CopyNamespace sets every policy on a namespace of Pulsar's, and puts the object that describes it to Geminga. It returns
// how Geminga's description then differs.
func CopyNamespace(ctx context.Context, from, geminga *Server) ([]Difference, error) {
	f := &fixture{Server: from, ctx: ctx, names: maps.Clone(from.names)}
	f.names["namespace"], f.names["topic"], f.names["resourcegroup"] = "copied", "orders", "copied"
	const path = "namespaces/{tenant}/{namespace}"
	f.do("PUT "+path, namespaceBody)
	f.do("PUT resourcegroups/{resourcegroup}", "{}")
	f.do("PUT persistent/{tenant}/{namespace}/{topic}", "")
	f.do("POST persistent/{tenant}/{namespace}/{topic}/permissions/{role}", `["consume"]`)
	f.do("PUT "+path+"/{bundle}/split", "")
	f.do("PUT "+path+"/0x00000000_0x7fffffff/split", "")
	for _, o := range Operations {
		if o.isSetter() && o.is("* namespaces/T/N/*") && !o.is("*/{bundle}/*", "*/migration", "*/unload") {
			f.try(o)
		}
	}
	theirs := f.do("GET "+path, "")
	f.Server = geminga
	f.do("PUT "+path, theirs.Body)
	ours := f.do("GET "+path, "")
	theirs.Call, ours.Call = readBackPrefix+"Pulsar's own", readBackPrefix+"Pulsar's own"
	return Compare(Operation{Method: http.MethodPut, Path: "/admin/v2/" + path}, []Answer{theirs}, []Answer{ours}), f.err
}

// makeTopic gives the topic a subscription, and three messages unless the operation is on a policy.
func (f *fixture) makeTopic(o Operation, kind topicKind) {
	f.names["topic"] = f.id
	domain := "persistent"
	if o.is("* non-persistent/*") {
		domain = "non-persistent"
	}
	path := domain + "/{tenant}/{namespace}/{topic}"
	name := fill(f.names, domain+"://{tenant}/{namespace}/{topic}")
	if kind == partitionedTopic || kind == onePartition {
		f.do("PUT "+path+"/partitions", "2")
	} else if domain == "persistent" {
		f.do("PUT "+path, "")
	}
	if (kind == topicInUse || domain != "persistent") && f.err == nil {
		consumer, err := f.client.Subscribe(pulsar.ConsumerOptions{Topic: name, SubscriptionName: f.names["subName"]})
		if err != nil {
			f.err = err
			return
		}
		f.clients = append(f.clients, consumer)
	} else if !o.isTopicPolicy() || o.has("subName") {
		f.do("PUT "+path+"/subscription/{subName}", "")
	}
	if kind == onePartition {
		f.names["topic"] += "-partition-0"
		name += "-partition-0"
	}
	if !o.isTopicPolicy() && !o.is("* schemas/*", "*/permissions*", "*OnTopics") && f.err == nil {
		f.publish(name, kind == topicInUse)
	}
}

func (f *fixture) publish(topic string, stay bool) {
	producer, err := f.client.CreateProducer(pulsar.ProducerOptions{
		Topic: topic, DisableBatching: true, MessageRouter: func(*pulsar.ProducerMessage, pulsar.TopicMetadata) int { return 0 },
	})
	if err != nil {
		f.err = err
		return
	}
	for i := 0; i < 3 && f.err == nil; i++ {
		id, err := producer.Send(f.ctx, &pulsar.ProducerMessage{Payload: []byte("hello")})
		f.err = err
		if err == nil && i == 1 {
			f.names["ledgerId"], f.names["entryId"] = fmt.Sprint(id.LedgerID()), fmt.Sprint(id.EntryID())
		}
	}
	if stay {
		f.clients = append(f.clients, producer)
	} else {
		producer.Close()
	}
}

// namesFor returns the values of the variables in the call of that number.
func (f *fixture) namesFor(o Operation, c call, number int) map[string]string {
	names := maps.Clone(f.names)
	for _, key := range slices.DeleteFunc([]string{o.creates(), c.missing}, func(key string) bool { return key == "" }) {
		names[key] = fmt.Sprint(f.id, "-new-", number)
	}
	for key, value := range c.values {
		names[key] = fill(f.names, value)
	}
	return names
}
