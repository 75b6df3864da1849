package policy

import (
	"net/http"
	"time"
)

//go:generate go test -run TestManualIsUpToDate -update

// specs declares every policy but the properties, in the order of the manual.
var specs = []Spec{
	{
		Name: "retention", Description: "how much is kept of what is acknowledged",
		field: bind(func(p *Policies) **Retention { return &p.Retention }, plainCodec(Retention.check)), defaultValue: Retention{Unset: true},
		ObjectKey: "retention_policies", Example: `{"retentionTimeInMinutes": 60, "retentionSizeInMB": -1}`, AllowedWhenFull: true,
		Command: "retention", Params: []Param{
			{Flag: "time", Short: "t", Key: "retentionTimeInMinutes", Unit: Minutes, Usage: "for how long, or -1 for ever", Required: true, Example: "7d"},
			{Flag: "size", Short: "s", Key: "retentionSizeInMB", Unit: Megabytes, Usage: "up to what size, or -1 for any", Required: true, Example: "10G"},
		},
	},
	{
		Name: "messageTTL", Description: "how long a message may stay unacknowledged",
		field: bind(func(p *Policies) **time.Duration { return &p.MessageTTL },
			durationCodec(time.Second, "Invalid value for message TTL: give it in seconds, or 0 for none")),
		defaultValue: time.Duration(0), settings: settings{"ttlDurationDefaultInSeconds": numberSetting(0, time.Second, whole[time.Duration])},
		ObjectKey: "message_ttl_in_seconds", Example: "3600", InQueryAs: "a number of seconds",
		Command: "message-ttl", Params: oneValue("messageTTL", "", Seconds, "the time, or 0 for ever", "1h"),
		onTopic: topicOverrides{Params: []Param{
			{Flag: "ttl", Short: "t", Key: "messageTTL", InQuery: true, Unit: Seconds, Usage: "the time, or 0 for ever", Required: true, Example: "1h"},
		}},
	},
	{
		Name: "messageTTLFromDueTime", Description: "whether a delayed message's time to live starts when it is due",
		field: bind(func(p *Policies) **bool { return &p.TTLFromDueTime }, boolCodec), defaultValue: false,
		Example: "true", Command: "message-ttl-from-due-time", Params: onOrOff("", "it"),
	},
	{
		Name: "delayedDelivery", Description: "whether messages wait for their delivery time",
		field:        bind(func(p *Policies) **DelayedDelivery { return &p.DelayedDelivery }, delayedDeliveryCodec),
		defaultValue: DelayedDelivery{Active: true, Tick: time.Second},
		ObjectKey:    "delayed_delivery_policies", Example: `{"active": true, "tickTime": 1000, "maxDeliveryDelayInMillis": 0}`,
		Command: "delayed-delivery", Params: append(onOrOff("active", "it"),
			Param{Flag: "time", Short: "t", Key: "tickTime", Unit: Milliseconds, Usage: "how late one may be", Default: "1s"},
			Param{Flag: "maxDelay", Key: "maxDeliveryDelayInMillis", Unit: Milliseconds, Usage: "the longest delay, or 0 for any", Default: "0"}),
	},
	{
		Name: "backlogSize", Description: "the bounds on a backlog",
		field: bind(func(p *Policies) **BacklogQuota { return &p.BacklogSize }, convertingCodec(quotaData, sizeQuota)),
		Path:  "backlogQuota", QuotaType: DefaultQuotaType, Example: quotaExample,
		Command: "backlog-quota", Params: []Param{
			{Flag: "limit", Short: "l", Key: "limitSize", Unit: Bytes, Usage: "its size", Default: "-1", Example: "10G"},
			{Flag: "limitTime", Key: "limitTime", Unit: Seconds, Usage: "its age, with --type message_age", Default: "-1"},
			{
				Flag: "policy", Short: "p", Key: "policy", Choices: []string{string(HoldProducers), string(RefuseProducers), string(EvictBacklog)},
				Required: true, Example: string(HoldProducers),
			},
			{Flag: "type", Short: "t", Key: "backlogQuotaType", InQuery: true, Choices: []string{DefaultQuotaType, "message_age"}, Default: DefaultQuotaType},
		},
	},
	{
		Name: "backlogAge", Description: "the bound on a backlog's age",
		field: bind(func(p *Policies) **BacklogQuota { return &p.BacklogAge }, convertingCodec(quotaData, ageQuota)),
		Path:  "backlogQuota", QuotaType: "message_age", Example: quotaExample,
	},
	{
		Name: "deduplication", Description: "whether producers' repeats are dropped",
		field:        bind(func(p *Policies) **bool { return &p.Deduplication }, boolCodec),
		defaultValue: false, settings: settings{"brokerDeduplicationEnabled": boolSetting(whole[bool])},
		ObjectKey: "deduplicationEnabled", Example: "true", Command: "deduplication", Params: onOrOff("", "deduplication"),
		onTopic: topicOverrides{Path: "deduplicationEnabled"}, RemovedByNull: TopicLevel,
	},
	{
		Name: "encryptionRequired", Description: "whether producers must encrypt their messages",
		field: bind(func(p *Policies) **bool { return &p.EncryptionRequired }, boolCodec), defaultValue: false,
		ObjectKey: "encryption_required", Example: "true", Unset: []any{false, 0.0}, AnswersUnset: NamespaceLevel,
		Command: "encryption-required", Params: onOrOff("", "it"),
	},
	{
		Name: "persistence", Description: "how many bookies confirm a write",
		field:     bind(func(p *Policies) **Persistence { return &p.Persistence }, plainCodec(Persistence.check)),
		ObjectKey: "persistence", Example: `{"bookkeeperEnsemble": 3, "bookkeeperWriteQuorum": 3, "bookkeeperAckQuorum": 2}`,
		Command: "persistence", Params: []Param{
			{Flag: "bookkeeper-ensemble", Short: "e", Key: "bookkeeperEnsemble", Usage: "only kept; at least the write quorum", Default: "2"},
			{Flag: "bookkeeper-write-quorum", Short: "w", Key: "bookkeeperWriteQuorum", Usage: "only kept; at least the ack quorum", Default: "2"},
			{Flag: "bookkeeper-ack-quorum", Short: "a", Key: "bookkeeperAckQuorum", Usage: "the bookies that must sync an entry", Default: "2", Example: "1"},
			{Flag: "ml-mark-delete-max-rate", Short: "r", Key: "managedLedgerMaxMarkDeleteRate", Unit: Decimal, Usage: "only kept"},
		},
	},
	{
		Name: bookieAffinityPolicy, Description: "the bookies that hold its ledgers", only: NamespaceLevel,
		field: bind(func(p *Policies) **BookieAffinity { return &p.BookieAffinity }, plainCodec(BookieAffinity.check)),
		Path:  "persistence/bookieAffinity", Example: `{"bookkeeperAffinityGroupPrimary": "ssd-.*"}`,
		SuperuserOnly: true, // which machines a tenant uses is the operator's to say
		Command:       "bookie-affinity-group", RemoveVerb: "delete", Params: []Param{
			{
				Flag: "primary-group", Key: "bookkeeperAffinityGroupPrimary", Unit: Text, Usage: "patterns for their names, with commas between",
				Required: true, Example: "'us-west-.*'",
			},
			{Flag: "secondary-group", Key: "bookkeeperAffinityGroupSecondary", Unit: Text, Usage: "patterns for more of them"},
		},
	},
	{
		Name: "compactionThreshold", Description: "how much may gather before a topic is compacted",
		field:     bind(func(p *Policies) **int64 { return &p.CompactionThreshold }, plainCodec(notNegative[int64])),
		SetMethod: http.MethodPut, ObjectKey: "compaction_threshold", Example: "104857600",
		Command: "compaction-threshold", Params: oneValue("threshold", "t", Bytes, "its size, or 0 for never", "100M"),
		onTopic: topicOverrides{SetMethod: http.MethodPost},
	},
	{
		Name: "topicReplication", Description: "the regions that copy a topic's messages to each other", only: TopicLevel,
		field: bind(func(p *Policies) *[]string { return &p.TopicReplication }, regionListCodec),
		Path:  "replication", Example: `["us-west", "eu-central"]`,
		Command: "replication-clusters", AlsoUnderTopics: true, Params: oneValue("clusters", "c", List, "the regions", "us-west,eu-central"),
	},
	{
		Name: "remoteAcks", Description: "how many other regions must hold a message before its receipt",
		field: bind(func(p *Policies) **int { return &p.RemoteAcks }, countCodec), defaultValue: 0,
		Example: "1", Command: "remote-acks", Params: oneValue("regions", "r", Count, "their number, or 0 for none", "1"),
	},
	{
		Name: autoFailoverPolicy, Description: "which region serves it, and which take over when that one is lost", only: NamespaceLevel,
		field:   bind(func(p *Policies) **AutoFailover { return &p.AutoFailover }, plainCodec(AutoFailover.check)),
		Example: `{"regions": ["us-west", "eu-central"], "afterSeconds": 10}`, MovesClients: true,
		Command: "auto-failover", Params: []Param{
			{Flag: "regions", Short: "r", Key: "regions", Unit: List, Usage: "the home, then its standbys in order", Required: true, Example: "us-west,eu-central"},
			{Flag: "after", Short: "a", Key: "afterSeconds", Unit: Seconds, Usage: "how long the home may be silent", Default: "10s", Example: "3s"},
		},
	},

	{
		Name: "publishRate", Description: "how fast a topic takes messages",
		field:     bind(func(p *Policies) **Rate { return &p.PublishRate }, publishRateCodec),
		settings:  settings{"maxPublishRatePerTopicInMessages": messageRateSetting, "maxPublishRatePerTopicInBytes": byteRateSetting},
		ObjectKey: "publishMaxMessageRate", ByRegion: true, Example: `{"publishThrottlingRateInMsg": 1000, "publishThrottlingRateInByte": -1}`,
		Command: "publish-rate", Params: []Param{
			{Flag: "msg-publish-rate", Short: "m", Key: "publishThrottlingRateInMsg", Usage: "messages a second, or -1 for no limit", Default: "-1", Example: "1000"},
			{Flag: "byte-publish-rate", Short: "b", Key: "publishThrottlingRateInByte", Unit: Bytes, Usage: "bytes a second, or -1 for no limit", Default: "-1"},
		},
	},
	{
		Name: "dispatchRate", Description: "how fast a topic delivers",
		field:     bind(func(p *Policies) **Rate { return &p.DispatchRate }, dispatchRateCodec),
		settings:  settings{"dispatchThrottlingRatePerTopicInMsg": messageRateSetting, "dispatchThrottlingRatePerTopicInByte": byteRateSetting},
		ObjectKey: "topicDispatchRate", ByRegion: true, Example: dispatchExample, Command: "dispatch-rate", Params: dispatchParams,
	},
	{
		Name: SubscriptionRatePolicy, Description: "how fast a subscription delivers",
		field:     bind(func(p *Policies) **Rate { return &p.SubscriptionDispatchRate }, dispatchRateCodec),
		settings:  settings{"dispatchThrottlingRatePerSubscriptionInMsg": messageRateSetting, "dispatchThrottlingRatePerSubscriptionInByte": byteRateSetting},
		ObjectKey: "subscriptionDispatchRate", ByRegion: true, Example: dispatchExample, Command: "subscription-dispatch-rate", Params: dispatchParams,
	},
	{
		Name: "replicatorDispatchRate", Description: "how fast a topic is copied to a region",
		field:     bind(func(p *Policies) **Rate { return &p.ReplicatorDispatchRate }, dispatchRateCodec),
		settings:  settings{"dispatchThrottlingRatePerReplicatorInMsg": messageRateSetting, "dispatchThrottlingRatePerReplicatorInByte": byteRateSetting},
		ObjectKey: "replicatorDispatchRate", ByRegion: true, Example: dispatchExample, Command: "replicator-dispatch-rate", Params: dispatchParams,
	},
	{
		Name: "subscribeRate", Description: "how often one consumer may attach",
		field:     bind(func(p *Policies) **SubscribeRate { return &p.SubscribeRate }, plainCodec(SubscribeRate.check)),
		ObjectKey: "clusterSubscribeRate", ByRegion: true, Example: `{"subscribeThrottlingRatePerConsumer": 10, "ratePeriodInSecond": 30}`,
		Command: "subscribe-rate", Params: []Param{
			{Flag: "subscribe-rate", Key: "subscribeThrottlingRatePerConsumer", Usage: "times in each period, or -1 for no limit", Default: "-1", Example: "10"},
			{Flag: "subscribe-rate-period", Key: "ratePeriodInSecond", Unit: Seconds, Usage: "the period", Default: "30"},
		},
	},
	{
		Name: ResourceGroupPolicy, Description: "the resource group whose rates it shares", only: NamespaceLevel,
		field: bind(func(p *Policies) **string { return &p.ResourceGroup }, plainCodec(checkResourceGroupName)),
		Path:  "resourcegroup", ObjectKey: "resource_group_name", Example: `"gold"`, PlainTextOf: "the group's name",
		SuperuserOnly: true, // a tenant could otherwise leave its limits, or use up another's
		Command:       "resource-group", Params: oneValue("resource-group-name", "", Text, "the group's name", "gold"),
	},

	limitSpec(func(p *Policies) **int { return &p.MaxProducers }, 0, Spec{
		Name: "maxProducersPerTopic", Description: "the most producers of a topic",
		ObjectKey: "max_producers_per_topic", Example: "10", Command: "max-producers-per-topic", Params: oneLimit("max-producers-per-topic", "p"),
		onTopic: topicOverrides{Path: "maxProducers", Command: "max-producers", Params: oneLimit("max-producers", "p")},
	}),
	limitSpec(func(p *Policies) **int { return &p.MaxConsumers }, 0, Spec{
		Name: "maxConsumersPerTopic", Description: "the most consumers of a topic",
		ObjectKey: "max_consumers_per_topic", Example: "10", Command: "max-consumers-per-topic", Params: oneLimit("max-consumers-per-topic", "c"),
		onTopic: topicOverrides{Path: "maxConsumers", Command: "max-consumers", Params: oneLimit("max-consumers", "c")},
	}),
	limitSpec(func(p *Policies) **int { return &p.MaxConsumersPerSubscription }, 0, Spec{
		Name: "maxConsumersPerSubscription", Description: "the most consumers of a subscription",
		ObjectKey: "max_consumers_per_subscription", Example: "10",
		Command: "max-consumers-per-subscription", Params: oneLimit("max-consumers-per-subscription", "c"),
	}),
	limitSpec(func(p *Policies) **int { return &p.MaxSubscriptions }, 0, Spec{
		Name: "maxSubscriptionsPerTopic", Description: "the most subscriptions of a topic",
		ObjectKey: "max_subscriptions_per_topic", Example: "10", Command: "max-subscriptions-per-topic", Params: oneLimit("max-subscriptions-per-topic", "m"),
		onTopic: topicOverrides{Params: oneLimit("max-subscriptions-per-topic", "s")},
	}),
	limitSpec(func(p *Policies) **int { return &p.MaxTopics }, 0, Spec{
		Name: "maxTopicsPerNamespace", Description: "the most topics of a namespace", only: NamespaceLevel,
		ObjectKey: "max_topics_per_namespace", Example: "100", Command: "max-topics-per-namespace", Params: oneLimit("max-topics-per-namespace", "t"),
	}),
	{
		Name: "maxMessageSize", Description: "the largest message",
		field:     bind(func(p *Policies) **int { return &p.MaxMessageSize }, countCodec),
		ObjectKey: "max_message_size", Example: "1048576", Command: "max-message-size", Params: oneValue("max-message-size", "m", Bytes, "its size", "1M"),
	},
	limitSpec(func(p *Policies) **int { return &p.MaxUnackedPerConsumer }, 50_000, Spec{
		Name: "maxUnackedMessagesPerConsumer", Description: "the most unacknowledged messages of a consumer",
		ObjectKey: "max_unacked_messages_per_consumer", Example: "1000",
		Command: "max-unacked-messages-per-consumer", Params: oneLimit("max-unacked-messages-per-topic", "c"),
		onTopic: topicOverrides{Path: "maxUnackedMessagesOnConsumer", Params: oneLimit("maxNum", "m")}, RemovedByNull: TopicLevel,
	}),
	limitSpec(func(p *Policies) **int { return &p.MaxUnackedPerSubscription }, 200_000, Spec{
		Name: "maxUnackedMessagesPerSubscription", Description: "the most unacknowledged messages of a subscription",
		ObjectKey: "max_unacked_messages_per_subscription", Example: "1000",
		Command: "max-unacked-messages-per-subscription", Params: oneLimit("max-unacked-messages-per-subscription", "c"),
		onTopic: topicOverrides{Path: "maxUnackedMessagesOnSubscription", Params: oneLimit("maxNum", "m")}, RemovedByNull: TopicLevel,
	}),

	{
		Name: "autoTopicCreation", Description: "whether clients make the topics that they name", only: NamespaceLevel,
		field:        bind(func(p *Policies) **AutoTopicCreation { return &p.AutoTopicCreation }, autoTopicCreationCodec),
		defaultValue: AutoTopicCreation{Allow: true},
		settings:     settings{"allowAutoTopicCreation": boolSetting(func(a *AutoTopicCreation) *bool { return &a.Allow })},
		ObjectKey:    "autoTopicCreationOverride", Example: `{"allowAutoTopicCreation": true, "topicType": "partitioned", "defaultNumPartitions": 4}`,
		Command: "auto-topic-creation", Params: append(onOrOff("allowAutoTopicCreation", "it"),
			Param{Flag: "type", Short: "t", Key: "topicType", Choices: []string{"non-partitioned", "partitioned"}, Default: "non-partitioned"},
			Param{Flag: "num-partitions", Short: "n", Key: "defaultNumPartitions", Usage: "how many partitions"}),
	},
	{
		Name: "autoSubscriptionCreation", Description: "whether clients make the subscriptions that they name",
		field:        bind(func(p *Policies) **bool { return &p.AutoSubscriptionCreation }, autoSubscriptionCreationCodec),
		defaultValue: true, settings: settings{"allowAutoSubscriptionCreation": boolSetting(whole[bool])},
		ObjectKey: "autoSubscriptionCreationOverride", Example: `{"allowAutoSubscriptionCreation": false}`,
		Command: "auto-subscription-creation", Params: []Param{
			{Flag: "enable", Short: "e", Key: "allowAutoSubscriptionCreation", Unit: On, Usage: "they do; without this flag they do not", Default: "false"},
		},
	},
	{
		Name: "subscriptionTypesEnabled", Description: "the subscription types that consumers may use",
		field:     bind(func(p *Policies) *[]string { return &p.SubscriptionTypes }, subscriptionTypesCodec),
		ObjectKey: "subscription_types_enabled", Example: `["Failover", "Shared"]`, Unset: []any{[]string{}}, AnswersUnset: NamespaceLevel,
		Command: "subscription-types-enabled", AlsoUnderTopics: true,
		Params: oneValue("types", "t", List, "some of Exclusive, Shared, Failover and Key_Shared", "Failover,Shared"),
	},
	{
		Name: "inactiveTopicPolicies", Description: "when an unused topic is deleted",
		field:        bind(func(p *Policies) **InactiveTopics { return &p.InactiveTopics }, inactiveTopicsCodec),
		defaultValue: InactiveTopics{After: time.Minute}, settings: settings{
			"brokerDeleteInactiveTopicsEnabled":                    boolSetting(func(i *InactiveTopics) *bool { return &i.Delete }),
			"brokerDeleteInactiveTopicsMaxInactiveDurationSeconds": numberSetting(1, time.Second, func(i *InactiveTopics) *time.Duration { return &i.After }),
		},
		ObjectKey: "inactive_topic_policies",
		Example:   `{"deleteWhileInactive": true, "maxInactiveDurationSeconds": 3600, "inactiveTopicDeleteMode": "delete_when_no_subscriptions"}`,
		Command:   "inactive-topic-policies", Params: []Param{
			{Flag: "enable-delete-while-inactive", Short: "e", Key: "deleteWhileInactive", Unit: On, Usage: "delete it", Example: "true"},
			{Flag: "disable-delete-while-inactive", Short: "d", Key: "deleteWhileInactive", Unit: Off, Usage: "keep it"},
			{Flag: "max-inactive-duration", Short: "t", Key: "maxInactiveDurationSeconds", Unit: Seconds, Usage: "after how long", Required: true, Example: "1h"},
			{Flag: "delete-mode", Short: "m", Key: "inactiveTopicDeleteMode", Choices: []string{whenNoSubscriptions, whenCaughtUp}, Default: whenNoSubscriptions},
		},
	},
	{
		Name: "subscriptionExpirationTime", Description: "how long an unused subscription is kept",
		field: bind(func(p *Policies) **time.Duration { return &p.SubscriptionExpiry },
			durationCodec(time.Minute, "Invalid value for subscription expiration time")),
		defaultValue: time.Duration(0), ObjectKey: "subscription_expiration_time_minutes", Example: "60", InQueryAs: "a number of minutes",
		Command: "subscription-expiration-time", Params: oneValue("time", "t", Count, "minutes, or 0 for ever", "60"),
	},

	{
		Name: "schemaCompatibilityStrategy", Description: "which schemas may follow a topic's",
		field:     bind(func(p *Policies) **SchemaStrategy { return &p.SchemaStrategy }, schemaStrategyCodec),
		SetMethod: http.MethodPut, ObjectKey: "schema_compatibility_strategy", Example: `"BACKWARD"`, Unset: []any{"UNDEFINED"}, AnswersUnset: NamespaceLevel,
		Command: "schema-compatibility-strategy", Params: strategyParams("compatibility", "c"),
		onTopic: topicOverrides{Params: strategyParams("strategy", "s")}, RemovedByNull: NamespaceLevel | TopicLevel,
	},
	{
		Name: "schemaAutoUpdateCompatibilityStrategy", Description: "the older form of the compatibility strategy", only: NamespaceLevel,
		field:     bind(func(p *Policies) **string { return &p.LegacySchemaStrategy }, legacySchemaStrategyCodec),
		SetMethod: http.MethodPut, ObjectKey: "schema_auto_update_compatibility_strategy", Example: `"Backward"`, Unset: []any{"Full"}, AnswersUnset: NamespaceLevel,
		Command: "schema-autoupdate-strategy", Params: []Param{
			{
				Flag: "compatibility", Short: "c", Usage: "FULL, BACKWARD, FORWARD or NONE", Example: "BACKWARD",
				Spellings: map[string]string{"FULL": "Full", "BACKWARD": "Backward", "FORWARD": "Forward", "NONE": "AlwaysCompatible"},
			},
			{Flag: "disabled", Short: "d", Unit: Off, Sends: "AutoUpdateDisabled", Usage: "allow no new schema"},
		},
	},
	{
		Name: "isAllowAutoUpdateSchema", Description: "whether clients may add schemas",
		field: bind(func(p *Policies) **bool { return &p.AutoUpdateSchema }, boolCodec), defaultValue: true,
		ObjectKey: "is_allow_auto_update_schema", Example: "false", Unset: []any{true}, AnswersUnset: NamespaceLevel,
		Command: "is-allow-auto-update-schema", Params: onOrOff("", "it"),
	},
	{
		Name: "schemaValidationEnforced", Description: "whether a topic with a schema refuses producers without one",
		field: bind(func(p *Policies) **bool { return &p.SchemaRequired }, boolCodec), defaultValue: false,
		ObjectKey: "schema_validation_enforced", Example: "true", Unset: []any{false, 0.0}, AnswersUnset: NamespaceLevel | TopicLevel,
		Command: "schema-validation-enforce", Params: onOrOff("", "it"),
	},

	{
		Name: "deduplicationSnapshotInterval", Description: "Pulsar's snapshot interval, which is only stored",
		field:     bind(func(p *Policies) **int { return &p.DeduplicationSnapshotInterval }, countCodec),
		ObjectKey: "deduplicationSnapshotIntervalSeconds", Example: "120", RemovedByNull: NamespaceLevel | TopicLevel,
		Command: "deduplication-snapshot-interval", Params: oneValue("interval", "i", Seconds, "the interval", "2m"),
	},
	{
		Name: "dispatcherPauseOnAckStatePersistent", Description: "Pulsar's pause for too many ack holes, which is only stored",
		field:     bind(func(p *Policies) **bool { return &p.PauseOnAckState }, boolCodec),
		ObjectKey: "dispatcherPauseOnAckStatePersistentEnabled", Example: "true", TrueWithoutBody: true,
		Unset: []any{false, 0.0}, AnswersUnset: NamespaceLevel | TopicLevel,
		Command: "dispatcher-pause-on-ack-state-persistent", Params: []Param{},
	},
	{
		Name: "antiAffinityGroup", Description: "its anti-affinity group, which is only stored", only: NamespaceLevel,
		field: bind(func(p *Policies) **string { return &p.AntiAffinityGroup }, plainCodec(anyValue[string])),
		Path:  "antiAffinity", ObjectKey: "antiAffinityGroup", Example: `"stores"`, PlainTextOf: "the group's name",
	},
	{
		Name: "allowedTopicPropertyKeysForMetrics", Description: "the properties of topics for Pulsar's metrics, which are only stored", only: NamespaceLevel,
		field: bind(func(p *Policies) **[]string { return &p.MetricPropertyKeys },
			plainCodec(func(keys []string) error { return checkStringList("keys", keys) })),
		ObjectKey: "allowed_topic_property_keys_for_metrics", Example: `["owner"]`, RemovedByNull: NamespaceLevel,
		Command: "allowed-topic-property-keys-for-metrics", Params: oneValue("keys", "k", List, "the properties' names", "owner"),
	},
	{
		Name: "offloadPolicies", Description: "where to offload, which is only stored",
		field:         bind(func(p *Policies) **Offload { return &p.Offload }, plainCodec(Offload.check)),
		AlsoRemovedAt: "removeOffloadPolicies", ObjectKey: "offload_policies", Example: `{"managedLedgerOffloadDriver": "aws-s3"}`, MayBeEmpty: true, Secret: true,
	},
	{
		Name: "offloadThreshold", Description: "the bytes after which to offload, which are only stored", only: NamespaceLevel,
		field:     bind(func(p *Policies) **int64 { return &p.OffloadThresholdBytes }, thresholdCodec("offloadThreshold")),
		SetMethod: http.MethodPut, ObjectKey: "offload_threshold", Example: "1073741824", Unset: []any{-1.0, 0.0},
	},
	{
		Name: "offloadThresholdInSeconds", Description: "the seconds after which to offload, which are only stored", only: NamespaceLevel,
		field:     bind(func(p *Policies) **int64 { return &p.OffloadThresholdSeconds }, thresholdCodec("offloadThresholdInSecond")),
		SetMethod: http.MethodPut, ObjectKey: "offload_threshold_in_seconds", Example: "3600", Unset: []any{-1.0},
	},
	{
		Name: "offloadDeletionLagMs", Description: "how long to keep what is offloaded, which is only stored", only: NamespaceLevel,
		field:     bind(func(p *Policies) **int64 { return &p.OffloadDeletionLag }, thresholdCodec("offloadDeletionLagMs")),
		SetMethod: http.MethodPut, ObjectKey: "offload_deletion_lag_ms", Example: "3600000",
	},
}

// The catalog reads these two policies from a record by name.
const (
	autoFailoverPolicy   = "autoFailover"
	bookieAffinityPolicy = "bookieAffinity"
)

// ResourceGroupPolicy is the name of the policy that puts a namespace in a resource group.
const ResourceGroupPolicy = "resourceGroup"

// DefaultQuotaType is the type of a backlog quota for which a request names none.
const DefaultQuotaType = "destination_storage"

const (
	dispatchExample = `{"dispatchThrottlingRateInMsg": 1000, "dispatchThrottlingRateInByte": -1, "ratePeriodInSecond": 1}`
	quotaExample    = `{"limitSize": 1073741824, "limitTime": -1, "policy": "producer_request_hold"}`
)

var dispatchParams = []Param{
	{Flag: "msg-dispatch-rate", Key: "dispatchThrottlingRateInMsg", Usage: "messages in each period, or -1 for no limit", Default: "-1", Example: "1000"},
	{Flag: "byte-dispatch-rate", Key: "dispatchThrottlingRateInByte", Unit: Bytes, Usage: "bytes in each period, or -1 for no limit", Default: "-1"},
	{Flag: "dispatch-rate-period", Key: "ratePeriodInSecond", Unit: Seconds, Usage: "the period", Default: "1"},
	{Flag: "relative-to-publish-rate", Key: "relativeToPublishRate", Unit: On, Usage: "allow this on top of the rate at which the topic takes messages"},
}

// limitSpec completes the declaration of a count whose default a dynamic setting of the same name changes.
func limitSpec(field func(*Policies) **int, defaultValue int, s Spec) Spec {
	s.field, s.defaultValue = bind(field, countCodec), defaultValue
	s.settings = settings{s.Name: countSetting}
	return s
}

// oneValue is the parameter of a policy whose body is a single value.
func oneValue(flag, short string, unit Unit, usage, example string) []Param {
	return []Param{{Flag: flag, Short: short, Unit: unit, Usage: usage, Required: true, Example: example}}
}

func oneLimit(flag, short string) []Param {
	return oneValue(flag, short, Count, "the limit, or 0 for none", "100")
}

func onOrOff(key, what string) []Param {
	return []Param{
		{Flag: "enable", Short: "e", Key: key, Unit: On, Usage: "turn " + what + " on", Example: "true"},
		{Flag: "disable", Short: "d", Key: key, Unit: Off, Usage: "turn " + what + " off"},
	}
}

func strategyParams(flag, short string) []Param {
	return []Param{{
		Flag: flag, Short: short, Required: true, Example: "BACKWARD",
		Usage: "FULL, BACKWARD or FORWARD, each also with _TRANSITIVE; ALWAYS_COMPATIBLE or ALWAYS_INCOMPATIBLE",
		Choices: []string{
			"FULL", "BACKWARD", "FORWARD", "FULL_TRANSITIVE", "BACKWARD_TRANSITIVE", "FORWARD_TRANSITIVE", "ALWAYS_COMPATIBLE", "ALWAYS_INCOMPATIBLE", "UNDEFINED",
		},
	}}
}
