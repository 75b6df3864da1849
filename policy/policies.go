package policy

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// Policies are the rules set at one level: a topic, a namespace, a tenant or the server. A nil field is
// not set, and leaves the matter to the next level. A count, size or duration of 0 is set, and means no limit.
type Policies struct {
	Retention          *Retention
	MessageTTL         *time.Duration
	BacklogSize        *BacklogQuota // its Size counts
	BacklogAge         *BacklogQuota // its Age counts
	Deduplication      *bool
	Persistence        *Persistence
	EncryptionRequired *bool
	// CompactionThreshold is the bytes that may gather before a topic is compacted; 0 is never.
	CompactionThreshold *int64
	// TopicReplication is a topic's own replication list, for [Namespaces.PeersOf].
	TopicReplication []string
	RemoteAcks       *int
	// AutoFailover is a namespace's alone.
	AutoFailover *AutoFailover

	DelayedDelivery *DelayedDelivery
	// TTLFromDueTime starts a delayed message's time to live when it is due, and not when it is published.
	TTLFromDueTime *bool

	PublishRate              *Rate // for each topic
	DispatchRate             *Rate // for each topic
	SubscriptionDispatchRate *Rate // for each subscription
	ReplicatorDispatchRate   *Rate // for each topic and peer
	SubscribeRate            *SubscribeRate
	ResourceGroup            *string // see [ResourceGroups]
	// SubscriptionRates are a topic's alone. They replace SubscriptionDispatchRate for the subscriptions that they name.
	SubscriptionRates map[string]Rate

	MaxProducers                *int // for each topic
	MaxConsumers                *int // for each topic
	MaxConsumersPerSubscription *int
	MaxSubscriptions            *int // for each topic
	MaxTopics                   *int // for each namespace
	MaxMessageSize              *int // bytes; the node's own limit holds as well
	MaxUnackedPerConsumer       *int
	MaxUnackedPerSubscription   *int

	AutoTopicCreation        *AutoTopicCreation
	AutoSubscriptionCreation *bool
	InactiveTopics           *InactiveTopics
	SubscriptionExpiry       *time.Duration
	SubscriptionTypes        []string // that consumers may have

	SchemaStrategy       *SchemaStrategy // see [Policies.Strategy]
	LegacySchemaStrategy *string
	AutoUpdateSchema     *bool // clients may add versions
	SchemaRequired       *bool // of producers, if the topic has one

	BookieAffinity *BookieAffinity // see [IsolationPolicies.Of]
	Properties     map[string]string

	// These have no effect, and are kept for the tools that set them.
	DeduplicationSnapshotInterval *int // seconds
	PauseOnAckState               *bool
	AntiAffinityGroup             *string
	MetricPropertyKeys            *[]string
	Offload                       *Offload
	OffloadThresholdBytes         *int64
	OffloadThresholdSeconds       *int64
	OffloadDeletionLag            *int64 // milliseconds
}

// Retention keeps messages that every subscription has acknowledged. A limit of -1 is no limit, and
// 0 for both keeps nothing.
type Retention struct {
	Minutes   int64 `json:"retentionTimeInMinutes"`
	Megabytes int64 `json:"retentionSizeInMB"`
	// Unset marks the default. It reads as 0 and 0, as in Pulsar, but keeps the messages of a topic with no subscription.
	Unset bool `json:"-"`
}

// BacklogQuota bounds what a topic keeps unacknowledged. A limit of 0 or less is no limit.
type BacklogQuota struct {
	Size   int64 // bytes
	Age    time.Duration
	Action QuotaAction
}

// QuotaAction is what happens while a backlog is over its quota.
type QuotaAction string

// The actions, under Pulsar's names.
const (
	HoldProducers   QuotaAction = "producer_request_hold"
	RefuseProducers QuotaAction = "producer_exception"
	EvictBacklog    QuotaAction = "consumer_backlog_eviction"
)

// Constants has the actions in Pulsar's order.
func (QuotaAction) Constants() []string {
	return []string{string(HoldProducers), string(RefuseProducers), string(EvictBacklog)}
}

// Persistence says how many bookies confirm a write. Only AckQuorum has an effect, 0 being the default.
type Persistence struct {
	Ensemble       int     `json:"bookkeeperEnsemble"`
	WriteQuorum    int     `json:"bookkeeperWriteQuorum"`
	AckQuorum      int     `json:"bookkeeperAckQuorum"`
	MarkDeleteRate float64 `json:"managedLedgerMaxMarkDeleteRate"`
}

// Rate allows so much in each period. A limit of 0 or less is no limit, and a Period of 0 is a second.
type Rate struct {
	Messages, Bytes int64
	Period          time.Duration
	// Relative makes a dispatch rate an allowance on top of the rate at which the topic takes messages.
	Relative bool
}

// PerSecond returns the two limits, 0 for none. A nil Rate has none.
func (r *Rate) PerSecond() (messages, bytes float64) {
	if r == nil {
		return 0, 0
	}
	seconds := max(r.Period, time.Second).Seconds()
	return float64(max(r.Messages, 0)) / seconds, float64(max(r.Bytes, 0)) / seconds
}

// SubscribeRate bounds how often one consumer may attach to a topic. Times of 0 or less is no limit.
type SubscribeRate struct {
	Times   int32 `json:"subscribeThrottlingRatePerConsumer"`
	Seconds int32 `json:"ratePeriodInSecond"`
}

// DelayedDelivery says how Shared and Key_Shared subscriptions treat a message with a delivery time.
type DelayedDelivery struct {
	Active   bool          // otherwise it is delivered at once
	Tick     time.Duration // how late it may be
	MaxDelay time.Duration // beyond which it is refused; 0 is no limit
}

// AutoTopicCreation says whether a client that names a missing topic makes it.
type AutoTopicCreation struct {
	Allow      bool
	Partitions int // 0 makes a topic that is not partitioned
}

// InactiveTopics says when a topic that no client uses is deleted.
type InactiveTopics struct {
	Delete bool
	After  time.Duration
	// CaughtUp also deletes a topic that has subscriptions, provided none has a backlog.
	CaughtUp bool
}

// BookieAffinity keeps a namespace's ledgers on some bookies. Each group is a list of patterns for
// node names, with commas between them.
type BookieAffinity struct {
	Primary   string `json:"bookkeeperAffinityGroupPrimary"`
	Secondary string `json:"bookkeeperAffinityGroupSecondary"`
}

type Offload map[string]any

// Or returns p with each policy that it leaves unset taken from fallback. The result shares their values.
func (p Policies) Or(fallback Policies) Policies {
	for i := range specs {
		specs[i].field.inherit(&p, &fallback)
	}
	p.Properties, p.SubscriptionRates = overlay(p.Properties, fallback.Properties), overlay(p.SubscriptionRates, fallback.SubscriptionRates)
	return p
}

func overlay[V any](own, fallback map[string]V) map[string]V {
	if len(fallback) == 0 {
		return own
	}
	both := maps.Clone(fallback)
	maps.Copy(both, own)
	return both
}

// SchemaStrategy says which schemas may follow those that a topic has.
type SchemaStrategy string

// The strategies, under Pulsar's names. Backward means that the new schema reads what the latest wrote,
// forward the reverse, and full both. A transitive one asks the same of every version.
const (
	AlwaysCompatible   SchemaStrategy = "ALWAYS_COMPATIBLE"
	AlwaysIncompatible SchemaStrategy = "ALWAYS_INCOMPATIBLE"
	Backward           SchemaStrategy = "BACKWARD"
	Forward            SchemaStrategy = "FORWARD"
	Full               SchemaStrategy = "FULL"
	BackwardTransitive SchemaStrategy = "BACKWARD_TRANSITIVE"
	ForwardTransitive  SchemaStrategy = "FORWARD_TRANSITIVE"
	FullTransitive     SchemaStrategy = "FULL_TRANSITIVE"
)

// Constants has the strategies in Pulsar's order.
func (SchemaStrategy) Constants() []string {
	return strings.Fields("UNDEFINED ALWAYS_INCOMPATIBLE ALWAYS_COMPATIBLE BACKWARD FORWARD FULL BACKWARD_TRANSITIVE FORWARD_TRANSITIVE FULL_TRANSITIVE")
}

type legacyStrategy string

func (legacyStrategy) Constants() []string {
	return strings.Fields("AutoUpdateDisabled Backward Forward Full AlwaysCompatible BackwardTransitive ForwardTransitive FullTransitive")
}

// legacyStrategies are the names that schemaAutoUpdateCompatibilityStrategy has for them.
var legacyStrategies = map[string]SchemaStrategy{
	"AlwaysCompatible": AlwaysCompatible, "AutoUpdateDisabled": AlwaysIncompatible,
	"Backward": Backward, "Forward": Forward, "Full": Full,
	"BackwardTransitive": BackwardTransitive, "ForwardTransitive": ForwardTransitive, "FullTransitive": FullTransitive,
}

// Strategy returns the strategy that p sets by either policy, or else the default.
func (p Policies) Strategy() SchemaStrategy {
	switch {
	case p.SchemaStrategy != nil:
		return *p.SchemaStrategy
	case p.LegacySchemaStrategy != nil:
		return legacyStrategies[*p.LegacySchemaStrategy]
	}
	return Full
}

// schemaStrategyCodec takes UNDEFINED for no strategy, which is how clients remove a namespace's.
var schemaStrategyCodec = codec[*SchemaStrategy, SchemaStrategy]{
	encode: func(s *SchemaStrategy) *SchemaStrategy { return s },
	decode: func(s SchemaStrategy) (*SchemaStrategy, error) {
		if s == "UNDEFINED" {
			return nil, nil
		}
		all := slices.Sorted(maps.Values(legacyStrategies))
		return &s, require(slices.Contains(all, s), "a schema compatibility strategy is one of %v, not %.100q", all, s)
	},
}

var legacySchemaStrategyCodec = convertingCodec(
	func(name string) legacyStrategy { return legacyStrategy(name) },
	func(name legacyStrategy) (string, error) {
		return string(name), require(legacyStrategies[string(name)] != "", "this strategy is one of %v, not %.100q", slices.Sorted(maps.Keys(legacyStrategies)), name)
	})

// PropertyPrefix starts the name of each property in [Values], so that properties merge one by one.
const PropertyPrefix = "property/"

// SubscriptionRatePolicy is the rate of every subscription. SubscriptionRatePrefix, and a subscription's name, is that
// one's own rate in [Values].
const (
	SubscriptionRatePolicy = "subscriptionDispatchRate"
	SubscriptionRatePrefix = SubscriptionRatePolicy + "/"
)

// Values are policies by name, each in Pulsar's JSON. In this form they are stored, merged field by
// field, and shown. Where Values describe a change, nil or null removes a policy.
type Values map[string]json.RawMessage

func isRemoved(value json.RawMessage) bool { return value == nil || string(value) == "null" }

func (p Policies) Values() Values {
	values := Values{}
	for i := range specs {
		if value := specs[i].field.encode(&p); value != nil {
			values[specs[i].Name] = value
		}
	}
	for subscription, rate := range p.SubscriptionRates {
		values[SubscriptionRatePrefix+subscription] = record.Marshal(dispatchRateCodec.encode(&rate))
	}
	for key, value := range p.Properties {
		values[PropertyPrefix+key] = record.Marshal(value)
	}
	return values
}

// Policies reads stored values. It passes over what it does not understand, which a newer binary wrote.
func (v Values) Policies() Policies {
	var p Policies
	for name, value := range v {
		if !isRemoved(value) {
			_ = p.read(name, value, false) // see above
		}
	}
	return p
}

func (p *Policies) read(name string, value json.RawMessage, strict bool) error {
	if subscription, own := strings.CutPrefix(name, SubscriptionRatePrefix); own {
		var one Policies
		err := one.read(SubscriptionRatePolicy, value, strict)
		if err == nil {
			p.SubscriptionRates = record.WithEntry(p.SubscriptionRates, subscription, *one.SubscriptionDispatchRate)
		}
		return err
	}
	key, isProperty := strings.CutPrefix(name, PropertyPrefix)
	if !isProperty {
		if spec, ok := specsByName[name]; ok {
			return spec.field.decode(p, name, value, strict)
		}
		return nil
	}
	var text string
	if json.Unmarshal(value, &text) != nil {
		return errcode.Malformed.Errorf("the value of property %.200q must be a JSON string", key)
	}
	p.Properties = record.WithEntry(p.Properties, key, text)
	return nil
}

// Checked validates an admin's change, and returns it as it is to be stored. The argument held is what the level has
// set so far.
func (v Values) Checked(level Level, held Policies) (Values, error) {
	var p Policies
	for _, name := range slices.Sorted(maps.Keys(v)) {
		key, isProperty := strings.CutPrefix(name, PropertyPrefix)
		isRate := level == TopicLevel && strings.HasPrefix(name, SubscriptionRatePrefix)
		switch {
		case !isProperty && !isRate && !specsByName[name].canBeSetAt(level):
			return nil, errcode.Invalid.Errorf("there is no policy %.200q at this level", name)
		case isProperty && (key == "" || len(key) > maxTextLength):
			return nil, errcode.Invalid.Errorf("the name of a property has from 1 to %d bytes, not %d", maxTextLength, len(key))
		case isRemoved(v[name]):
			continue
		case len(v[name]) > maxValueBytes:
			return nil, errcode.Invalid.Errorf("the value of %s has %d bytes: the limit is %d", name, len(v[name]), maxValueBytes)
		}
		if err := p.read(name, v[name], true); err != nil {
			return nil, err
		}
	}
	checked := p.Values()
	for name := range v {
		if checked[name] == nil {
			checked[name] = json.RawMessage("null")
		}
	}
	if len(p.SubscriptionRates) > 0 && len(p.Or(held).SubscriptionRates) > maxListLength {
		return nil, errcode.Invalid.Errorf("at most %d subscriptions of a topic can have a rate of their own", maxListLength)
	}
	if len(p.Properties) == 0 {
		return checked, nil
	}
	all := p.Or(held).Properties
	return checked, require(len(all) <= maxListLength && len(record.Marshal(all)) <= maxFieldSetBytes,
		"that would be too many properties: the limits are %d of them and %d bytes in all", maxListLength, maxFieldSetBytes)
}
