package admin

import (
	"cmp"
	"encoding/json"
	"strings"

	"github.com/geminga-mq/geminga/policy"
)

// policyRow says where Pulsar's API keeps one policy. The policy package has its JSON and its checks.
type policyRow struct {
	name             string // in policy.Values
	namespace, topic string // the path below each, if it can be set there
	key              string // in the object of all of a namespace's policies
	example          string
	setMethod        string // the HTTP method that sets it, if not POST
}

const (
	regionsExample  = `["us-west", "eu-central"]`
	dispatchExample = `{"dispatchThrottlingRateInMsg": 1000, "dispatchThrottlingRateInByte": -1, "ratePeriodInSecond": 1}`
	quotaExample    = `{"limitSize": 1073741824, "limitTime": -1, "policy": "producer_request_hold"}`
)

// policyTable is every policy but the backlog quotas and the properties, which share their routes.
var policyTable = []policyRow{
	{"retention", "retention", "retention", "retention_policies", `{"retentionTimeInMinutes": 60, "retentionSizeInMB": -1}`, ""},
	{"messageTTL", "messageTTL", "messageTTL", "message_ttl_in_seconds", "3600", ""},
	{"messageTTLFromDueTime", "messageTTLFromDueTime", "messageTTLFromDueTime", "", "true", ""}, // Pulsar does not have it
	{"delayedDelivery", "delayedDelivery", "delayedDelivery", "delayed_delivery_policies", `{"active": true, "tickTime": 1000, "maxDeliveryDelayInMillis": 0}`, ""},
	{"deduplication", "deduplication", "deduplicationEnabled", "deduplicationEnabled", "true", ""},
	{"encryptionRequired", "encryptionRequired", "encryptionRequired", "encryption_required", "true", ""}, // Pulsar has it only for namespaces
	{"persistence", "persistence", "persistence", "persistence", `{"bookkeeperEnsemble": 3, "bookkeeperWriteQuorum": 3, "bookkeeperAckQuorum": 2}`, ""},
	{"compactionThreshold", "compactionThreshold", "", "compaction_threshold", "104857600", put},
	{"compactionThreshold", "", "compactionThreshold", "", "104857600", ""},
	{"topicReplication", "", "replication", "", regionsExample, ""},
	{"remoteAcks", "remoteAcks", "remoteAcks", "", "1", ""}, // Pulsar does not have it

	{"publishRate", "publishRate", "publishRate", "publishMaxMessageRate", `{"publishThrottlingRateInMsg": 1000, "publishThrottlingRateInByte": -1}`, ""},
	{"dispatchRate", "dispatchRate", "dispatchRate", "topicDispatchRate", dispatchExample, ""},
	{"subscriptionDispatchRate", "subscriptionDispatchRate", "subscriptionDispatchRate", "subscriptionDispatchRate", dispatchExample, ""},
	{"replicatorDispatchRate", "replicatorDispatchRate", "replicatorDispatchRate", "replicatorDispatchRate", dispatchExample, ""},
	{"subscribeRate", "subscribeRate", "subscribeRate", "clusterSubscribeRate", `{"subscribeThrottlingRatePerConsumer": 10, "ratePeriodInSecond": 30}`, ""},

	{"maxProducersPerTopic", "maxProducersPerTopic", "maxProducers", "max_producers_per_topic", "10", ""},
	{"maxConsumersPerTopic", "maxConsumersPerTopic", "maxConsumers", "max_consumers_per_topic", "10", ""},
	{"maxConsumersPerSubscription", "maxConsumersPerSubscription", "maxConsumersPerSubscription", "max_consumers_per_subscription", "10", ""},
	{"maxSubscriptionsPerTopic", "maxSubscriptionsPerTopic", "maxSubscriptionsPerTopic", "max_subscriptions_per_topic", "10", ""},
	{"maxTopicsPerNamespace", "maxTopicsPerNamespace", "", "max_topics_per_namespace", "100", ""},
	{"maxMessageSize", "maxMessageSize", "maxMessageSize", "max_message_size", "1048576", ""}, // Pulsar has it only for topics
	{"maxUnackedMessagesPerConsumer", "maxUnackedMessagesPerConsumer", "maxUnackedMessagesOnConsumer", "max_unacked_messages_per_consumer", "1000", ""},
	{"maxUnackedMessagesPerSubscription", "maxUnackedMessagesPerSubscription", "maxUnackedMessagesOnSubscription", "max_unacked_messages_per_subscription", "1000", ""},

	{"autoTopicCreation", "autoTopicCreation", "", "autoTopicCreationOverride", `{"allowAutoTopicCreation": true, "topicType": "partitioned", "defaultNumPartitions": 4}`, ""},
	{"autoSubscriptionCreation", "autoSubscriptionCreation", "autoSubscriptionCreation", "autoSubscriptionCreationOverride", `{"allowAutoSubscriptionCreation": false}`, ""},
	{
		"inactiveTopicPolicies", "inactiveTopicPolicies", "inactiveTopicPolicies", "inactive_topic_policies",
		`{"deleteWhileInactive": true, "maxInactiveDurationSeconds": 3600, "inactiveTopicDeleteMode": "delete_when_no_subscriptions"}`, "",
	},
	{"subscriptionExpirationTime", "subscriptionExpirationTime", "subscriptionExpirationTime", "subscription_expiration_time_minutes", "60", ""},
	{"bookieAffinity", "persistence/bookieAffinity", "", "", `{"bookkeeperAffinityGroupPrimary": "ssd-.*"}`, ""},

	{"schemaCompatibilityStrategy", "schemaCompatibilityStrategy", "schemaCompatibilityStrategy", "schema_compatibility_strategy", `"BACKWARD"`, put},
	{"schemaAutoUpdateCompatibilityStrategy", "schemaAutoUpdateCompatibilityStrategy", "", "schema_auto_update_compatibility_strategy", `"Backward"`, put},
	{"isAllowAutoUpdateSchema", "isAllowAutoUpdateSchema", "isAllowAutoUpdateSchema", "is_allow_auto_update_schema", "false", ""},
	{"schemaValidationEnforced", "schemaValidationEnforced", "schemaValidationEnforced", "schema_validation_enforced", "true", ""},

	{"deduplicationSnapshotInterval", "deduplicationSnapshotInterval", "deduplicationSnapshotInterval", "deduplicationSnapshotIntervalSeconds", "120", ""},
	{"antiAffinityGroup", "", "", "antiAffinityGroup", "", ""}, // its body need not be JSON, so it has routes of its own
	{"offloadPolicies", "offloadPolicies", "offloadPolicies", "offload_policies", `{"managedLedgerOffloadDriver": "aws-s3"}`, ""},
	{"offloadThreshold", "offloadThreshold", "", "offload_threshold", "1073741824", put},
	{"offloadThresholdInSeconds", "offloadThresholdInSeconds", "", "offload_threshold_in_seconds", "3600", put},
	{"offloadDeletionLagMs", "offloadDeletionLagMs", "", "offload_deletion_lag_ms", "3600000", put},
}

// quotaTypes gives the policy for each of Pulsar's types of backlog quota.
var quotaTypes = map[string]string{"destination_storage": "backlogSize", "message_age": "backlogAge"}

// policyLevel is what differs between the policies of a namespace and those of a topic.
type policyLevel struct {
	level policy.Level
	path  string
	read  func(*api, *request) (policy.Policies, error)
	write func(a *api, r *request, change policy.Values) error // checks the change
}

func (l policyLevel) route(method, path string, handle func(*api, *request) (any, error)) route {
	needs := tenantAdmin
	// Which machines a tenant uses is the operator's to say.
	if method != get && strings.HasSuffix(path, "bookieAffinity") {
		needs = superuser
	}
	return route{method, l.path + "/" + path, needs, handle}
}

// policyRoutes returns the routes that read, set and remove each policy of a level. As in Pulsar, one
// that is not set reads as 204.
func policyRoutes(l policyLevel) []route {
	all := []route{
		l.route(get, "backlogQuotaMap", l.getQuotas),
		l.route(post, "backlogQuota", l.changeQuota),
		l.route(del, "backlogQuota", l.changeQuota),
		l.route(get, "properties", l.getProperties),
		l.route(put, "properties", l.putProperties),
		l.route(del, "properties", l.removeProperties),
	}
	for _, row := range policyTable {
		path := row.namespace
		if l.level == policy.TopicLevel {
			path = row.topic
		}
		if path == "" {
			continue
		}
		change := func(a *api, r *request) (any, error) { return nil, l.change(a, r, row.name, row.example) }
		all = append(all,
			l.route(get, path, func(a *api, r *request) (any, error) { return l.get(a, r, row.name) }),
			l.route(cmp.Or(row.setMethod, post), path, change),
			l.route(del, path, change))
	}
	return all
}

func (l policyLevel) get(a *api, r *request, name string) (any, error) {
	p, err := l.read(a, r)
	if value, set := p.Values()[name]; set {
		return value, err
	}
	// The Java client fails if a topic has no answer for the one named here.
	if value, ok := unsetPolicyValues[name]; ok && (l.level == policy.NamespaceLevel || name == "schemaValidationEnforced") {
		return value, err
	}
	return nil, err
}

// change removes a policy, or sets it to the body.
func (l policyLevel) change(a *api, r *request, name, example string) error {
	var value json.RawMessage
	switch {
	case r.Method == del:
	case name == "messageTTL" && r.query.Has(name): // where clients put a topic's
		if err := decodeValue([]byte(r.query.Get(name)), &value, "messageTTL, which should be a number of seconds,"); err != nil {
			return err
		}
	default:
		if err := r.decode(&value, example); err != nil {
			return err
		}
		// Every limit would read as 0, which for retention is to keep nothing.
		if name != "offloadPolicies" && setsNothing(value) {
			return preconditionFailed("this request needs a body, such as %s", example)
		}
	}
	return l.write(a, r, policy.Values{name: value})
}

// setsNothing reports whether a body is an object with no field, or only null ones.
func setsNothing(body json.RawMessage) bool {
	var fields map[string]any
	if json.Unmarshal(body, &fields) != nil || fields == nil {
		return false
	}
	for _, value := range fields {
		if value != nil {
			return false
		}
	}
	return true
}

func quotasOf(values policy.Values) policy.Values {
	quotas := policy.Values{}
	for quotaType, name := range quotaTypes {
		if value, set := values[name]; set {
			quotas[quotaType] = value
		}
	}
	return quotas
}

func quotaPolicy(quotaType string) (string, error) {
	name, ok := quotaTypes[cmp.Or(quotaType, "destination_storage")]
	if !ok {
		return "", preconditionFailed("the type of a backlog quota is destination_storage or message_age, not %.100q", quotaType)
	}
	return name, nil
}

func (l policyLevel) getQuotas(a *api, r *request) (any, error) {
	p, err := l.read(a, r)
	return quotasOf(p.Values()), err
}

func (l policyLevel) changeQuota(a *api, r *request) (any, error) {
	name, err := quotaPolicy(r.query.Get("backlogQuotaType"))
	if err != nil {
		return nil, err
	}
	return nil, l.change(a, r, name, quotaExample)
}

func propertiesOf(p policy.Policies) map[string]string {
	if p.Properties == nil {
		return map[string]string{}
	}
	return p.Properties
}

func (l policyLevel) getProperties(a *api, r *request) (any, error) {
	p, err := l.read(a, r)
	return propertiesOf(p), err
}

// putProperties leaves alone those that the body does not name.
func (l policyLevel) putProperties(a *api, r *request) (any, error) {
	var p policy.Policies
	if err := r.decode(&p.Properties, `{"owner": "billing"}`); err != nil {
		return nil, err
	}
	return nil, l.write(a, r, p.Values())
}

// removeProperties removes the one that the query names; of a namespace, all if it names none.
func (l policyLevel) removeProperties(a *api, r *request) (any, error) {
	if r.query.Has("key") {
		return nil, l.write(a, r, policy.Values{policy.PropertyPrefix + r.query.Get("key"): nil})
	}
	if l.level == policy.TopicLevel {
		return nil, preconditionFailed("name the property to remove, as in ?key=owner")
	}
	p, err := l.read(a, r)
	if err != nil {
		return nil, err
	}
	change := policy.Values{}
	for name := range p.Values() {
		if strings.HasPrefix(name, policy.PropertyPrefix) {
			change[name] = nil
		}
	}
	return nil, l.write(a, r, change)
}
