package policy

import (
	"time"
)

const bothLevels = NamespaceLevel | TopicLevel

// definitions is every policy but the properties. The names are stored, so they never change.
var definitions = []definition{
	define("retention", bothLevels, func(p *Policies) **Retention { return &p.Retention }, plain(Retention.check)),
	define("messageTTL", bothLevels, func(p *Policies) **time.Duration { return &p.MessageTTL }, duration(time.Second, "Invalid value for message TTL: give it in seconds, or 0 for none")),
	define("messageTTLFromDueTime", bothLevels, func(p *Policies) **bool { return &p.TTLFromDueTime }, plain(func(bool) error { return nil })),
	define("delayedDelivery", bothLevels, func(p *Policies) **DelayedDelivery { return &p.DelayedDelivery }, delayedDelivery),
	define("backlogSize", bothLevels, func(p *Policies) **BacklogQuota { return &p.BacklogSize }, converted(quotaData, sizeQuota)),
	define("backlogAge", bothLevels, func(p *Policies) **BacklogQuota { return &p.BacklogAge }, converted(quotaData, ageQuota)),
	define("deduplication", bothLevels, func(p *Policies) **bool { return &p.Deduplication }, plain(func(bool) error { return nil })),
	define("encryptionRequired", bothLevels, func(p *Policies) **bool { return &p.EncryptionRequired }, plain(func(bool) error { return nil })),
	define("persistence", bothLevels, func(p *Policies) **Persistence { return &p.Persistence }, plain(Persistence.check)),
	define("compactionThreshold", bothLevels, func(p *Policies) **int64 { return &p.CompactionThreshold },
		plain(func(n int64) error { return require(n >= 0, "compactionThreshold must be 0 or more") })),
	define("topicReplication", TopicLevel, func(p *Policies) *[]string { return &p.TopicReplication }, regionList),
	limit("remoteAcks", bothLevels, func(p *Policies) **int { return &p.RemoteAcks }),
	define(AutoFailoverPolicy, NamespaceLevel, func(p *Policies) **AutoFailover { return &p.AutoFailover }, plain(AutoFailover.check)),

	define("publishRate", bothLevels, func(p *Policies) **Rate { return &p.PublishRate }, publishRate),
	define("dispatchRate", bothLevels, func(p *Policies) **Rate { return &p.DispatchRate }, dispatchRate),
	define("subscriptionDispatchRate", bothLevels, func(p *Policies) **Rate { return &p.SubscriptionDispatchRate }, dispatchRate),
	define("replicatorDispatchRate", bothLevels, func(p *Policies) **Rate { return &p.ReplicatorDispatchRate }, dispatchRate),
	define("subscribeRate", bothLevels, func(p *Policies) **SubscribeRate { return &p.SubscribeRate }, plain(SubscribeRate.check)),

	limit("maxProducersPerTopic", bothLevels, func(p *Policies) **int { return &p.MaxProducers }),
	limit("maxConsumersPerTopic", bothLevels, func(p *Policies) **int { return &p.MaxConsumers }),
	limit("maxConsumersPerSubscription", bothLevels, func(p *Policies) **int { return &p.MaxConsumersPerSubscription }),
	limit("maxSubscriptionsPerTopic", bothLevels, func(p *Policies) **int { return &p.MaxSubscriptions }),
	limit("maxTopicsPerNamespace", NamespaceLevel, func(p *Policies) **int { return &p.MaxTopics }),
	limit("maxMessageSize", bothLevels, func(p *Policies) **int { return &p.MaxMessageSize }),
	limit("maxUnackedMessagesPerConsumer", bothLevels, func(p *Policies) **int { return &p.MaxUnackedPerConsumer }),
	limit("maxUnackedMessagesPerSubscription", bothLevels, func(p *Policies) **int { return &p.MaxUnackedPerSubscription }),

	define("autoTopicCreation", NamespaceLevel, func(p *Policies) **AutoTopicCreation { return &p.AutoTopicCreation }, autoTopicCreation),
	define("autoSubscriptionCreation", bothLevels, func(p *Policies) **bool { return &p.AutoSubscriptionCreation }, autoSubscriptionCreation),
	define("inactiveTopicPolicies", bothLevels, func(p *Policies) **InactiveTopics { return &p.InactiveTopics }, inactiveTopics),
	define("subscriptionExpirationTime", bothLevels, func(p *Policies) **time.Duration { return &p.SubscriptionExpiry },
		duration(time.Minute, "Invalid value for subscription expiration time")),
	define("bookieAffinity", NamespaceLevel, func(p *Policies) **BookieAffinity { return &p.BookieAffinity }, plain(BookieAffinity.check)),

	define("schemaCompatibilityStrategy", bothLevels, func(p *Policies) **SchemaStrategy { return &p.SchemaStrategy }, schemaStrategy),
	define("schemaAutoUpdateCompatibilityStrategy", NamespaceLevel, func(p *Policies) **string { return &p.OlderSchemaStrategy }, olderSchemaStrategy),
	define("isAllowAutoUpdateSchema", bothLevels, func(p *Policies) **bool { return &p.AutoUpdateSchema }, plain(func(bool) error { return nil })),
	define("schemaValidationEnforced", bothLevels, func(p *Policies) **bool { return &p.SchemaRequired }, plain(func(bool) error { return nil })),

	limit("deduplicationSnapshotInterval", bothLevels, func(p *Policies) **int { return &p.DeduplicationSnapshotInterval }),
	define("antiAffinityGroup", NamespaceLevel, func(p *Policies) **string { return &p.AntiAffinityGroup }, plain(func(string) error { return nil })),
	define("offloadPolicies", bothLevels, func(p *Policies) *map[string]any { return &p.Offload }, offload),
	define("offloadThreshold", NamespaceLevel, func(p *Policies) **int64 { return &p.OffloadThresholdBytes }, threshold("offloadThreshold")),
	define("offloadThresholdInSeconds", NamespaceLevel, func(p *Policies) **int64 { return &p.OffloadThresholdSeconds }, threshold("offloadThresholdInSecond")),
	define("offloadDeletionLagMs", NamespaceLevel, func(p *Policies) **int64 { return &p.OffloadDeletionLag }, threshold("offloadDeletionLagMs")),
}
