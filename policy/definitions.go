package policy

import (
	"time"
)

const bothLevels = NamespaceLevel | TopicLevel

// definitions is every policy but the properties. The names are stored, so they never change.
var definitions = []definition{
	define("retention", bothLevels, func(p *Policies) **Retention { return &p.Retention }, plainCodec(Retention.check)),
	define("messageTTL", bothLevels, func(p *Policies) **time.Duration { return &p.MessageTTL }, durationCodec(time.Second, "Invalid value for message TTL: give it in seconds, or 0 for none")),
	define("messageTTLFromDueTime", bothLevels, func(p *Policies) **bool { return &p.TTLFromDueTime }, plainCodec(func(bool) error { return nil })),
	define("delayedDelivery", bothLevels, func(p *Policies) **DelayedDelivery { return &p.DelayedDelivery }, delayedDeliveryCodec),
	define("backlogSize", bothLevels, func(p *Policies) **BacklogQuota { return &p.BacklogSize }, convertingCodec(quotaData, sizeQuota)),
	define("backlogAge", bothLevels, func(p *Policies) **BacklogQuota { return &p.BacklogAge }, convertingCodec(quotaData, ageQuota)),
	define("deduplication", bothLevels, func(p *Policies) **bool { return &p.Deduplication }, plainCodec(func(bool) error { return nil })),
	define("encryptionRequired", bothLevels, func(p *Policies) **bool { return &p.EncryptionRequired }, plainCodec(func(bool) error { return nil })),
	define("persistence", bothLevels, func(p *Policies) **Persistence { return &p.Persistence }, plainCodec(Persistence.check)),
	define("compactionThreshold", bothLevels, func(p *Policies) **int64 { return &p.CompactionThreshold },
		plainCodec(func(n int64) error { return require(n >= 0, "compactionThreshold must be 0 or more") })),
	define("topicReplication", TopicLevel, func(p *Policies) *[]string { return &p.TopicReplication }, regionListCodec),
	defineLimit("remoteAcks", bothLevels, func(p *Policies) **int { return &p.RemoteAcks }),
	define(AutoFailoverPolicy, NamespaceLevel, func(p *Policies) **AutoFailover { return &p.AutoFailover }, plainCodec(AutoFailover.check)),

	define("publishRate", bothLevels, func(p *Policies) **Rate { return &p.PublishRate }, publishRateCodec),
	define("dispatchRate", bothLevels, func(p *Policies) **Rate { return &p.DispatchRate }, dispatchRateCodec),
	define("subscriptionDispatchRate", bothLevels, func(p *Policies) **Rate { return &p.SubscriptionDispatchRate }, dispatchRateCodec),
	define("replicatorDispatchRate", bothLevels, func(p *Policies) **Rate { return &p.ReplicatorDispatchRate }, dispatchRateCodec),
	define("subscribeRate", bothLevels, func(p *Policies) **SubscribeRate { return &p.SubscribeRate }, plainCodec(SubscribeRate.check)),

	defineLimit("maxProducersPerTopic", bothLevels, func(p *Policies) **int { return &p.MaxProducers }),
	defineLimit("maxConsumersPerTopic", bothLevels, func(p *Policies) **int { return &p.MaxConsumers }),
	defineLimit("maxConsumersPerSubscription", bothLevels, func(p *Policies) **int { return &p.MaxConsumersPerSubscription }),
	defineLimit("maxSubscriptionsPerTopic", bothLevels, func(p *Policies) **int { return &p.MaxSubscriptions }),
	defineLimit("maxTopicsPerNamespace", NamespaceLevel, func(p *Policies) **int { return &p.MaxTopics }),
	defineLimit("maxMessageSize", bothLevels, func(p *Policies) **int { return &p.MaxMessageSize }),
	defineLimit("maxUnackedMessagesPerConsumer", bothLevels, func(p *Policies) **int { return &p.MaxUnackedPerConsumer }),
	defineLimit("maxUnackedMessagesPerSubscription", bothLevels, func(p *Policies) **int { return &p.MaxUnackedPerSubscription }),

	define("autoTopicCreation", NamespaceLevel, func(p *Policies) **AutoTopicCreation { return &p.AutoTopicCreation }, autoTopicCreationCodec),
	define("autoSubscriptionCreation", bothLevels, func(p *Policies) **bool { return &p.AutoSubscriptionCreation }, autoSubscriptionCreationCodec),
	define("inactiveTopicPolicies", bothLevels, func(p *Policies) **InactiveTopics { return &p.InactiveTopics }, inactiveTopicsCodec),
	define("subscriptionExpirationTime", bothLevels, func(p *Policies) **time.Duration { return &p.SubscriptionExpiry },
		durationCodec(time.Minute, "Invalid value for subscription expiration time")),
	define("bookieAffinity", NamespaceLevel, func(p *Policies) **BookieAffinity { return &p.BookieAffinity }, plainCodec(BookieAffinity.check)),

	define("schemaCompatibilityStrategy", bothLevels, func(p *Policies) **SchemaStrategy { return &p.SchemaStrategy }, schemaStrategyCodec),
	define("schemaAutoUpdateCompatibilityStrategy", NamespaceLevel, func(p *Policies) **string { return &p.OlderSchemaStrategy }, legacySchemaStrategyCodec),
	define("isAllowAutoUpdateSchema", bothLevels, func(p *Policies) **bool { return &p.AutoUpdateSchema }, plainCodec(func(bool) error { return nil })),
	define("schemaValidationEnforced", bothLevels, func(p *Policies) **bool { return &p.SchemaRequired }, plainCodec(func(bool) error { return nil })),

	defineLimit("deduplicationSnapshotInterval", bothLevels, func(p *Policies) **int { return &p.DeduplicationSnapshotInterval }),
	define("antiAffinityGroup", NamespaceLevel, func(p *Policies) **string { return &p.AntiAffinityGroup }, plainCodec(func(string) error { return nil })),
	define("offloadPolicies", bothLevels, func(p *Policies) *map[string]any { return &p.Offload }, offloadCodec),
	define("offloadThreshold", NamespaceLevel, func(p *Policies) **int64 { return &p.OffloadThresholdBytes }, thresholdCodec("offloadThreshold")),
	define("offloadThresholdInSeconds", NamespaceLevel, func(p *Policies) **int64 { return &p.OffloadThresholdSeconds }, thresholdCodec("offloadThresholdInSecond")),
	define("offloadDeletionLagMs", NamespaceLevel, func(p *Policies) **int64 { return &p.OffloadDeletionLag }, thresholdCodec("offloadDeletionLagMs")),
}
