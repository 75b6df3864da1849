package admincmd

import (
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
)

// policySetting is a policy as pulsar-admin knows it. Each level has "name path", or nothing if the
// policy cannot be set there.
type policySetting struct {
	namespace, topic string
	what             string
	options          []adminOption
}

func sameAtBothLevels(nameAndPath, what string, options ...adminOption) policySetting {
	return policySetting{nameAndPath, nameAndPath, what, options}
}

// limitSettings are a limit at each level, because its flag differs between the two.
func limitSettings(what, namespace, namespaceFlag, topic, topicFlag string) []policySetting {
	limit := func(flag string) []adminOption {
		name, short, _ := strings.Cut(flag, " ")
		return []adminOption{bodyOption(name, short, intValue, "the limit, or 0 for none").required("100")}
	}
	return []policySetting{{namespace, "", what, limit(namespaceFlag)}, {"", topic, what, limit(topicFlag)}}
}

func enableOrDisable(key, what string) []adminOption {
	return []adminOption{
		fieldOption("enable", "e", key, boolValue, "turn "+what+" on").withExample("true"),
		fieldOption("disable", "d", key, boolValueMeaning(false), "turn "+what+" off"),
	}
}

var quotaType = oneOf("destination_storage", "message_age")

func policySettings() []policySetting {
	dispatch := []adminOption{
		fieldOption("msg-dispatch-rate", "", "dispatchThrottlingRateInMsg", intValue, "messages in each period, or -1 for no limit").withDefault("-1").withExample("1000"),
		fieldOption("byte-dispatch-rate", "", "dispatchThrottlingRateInByte", sizeValue, "bytes in each period, or -1 for no limit").withDefault("-1"),
		fieldOption("dispatch-rate-period", "", "ratePeriodInSecond", secondsValue, "the period").withDefault("1"),
		fieldOption("relative-to-publish-rate", "", "relativeToPublishRate", boolValue, "allow this on top of the rate at which the topic takes messages"),
	}
	const ttl, expiry = "how long a message may stay unacknowledged", "how long an unused subscription is kept"
	settings := []policySetting{
		sameAtBothLevels("retention retention", "how much is kept of what is acknowledged",
			fieldOption("time", "t", "retentionTimeInMinutes", timeIn(60), "for how long, or -1 for ever").required("7d"),
			fieldOption("size", "s", "retentionSizeInMB", sizeIn(1<<20), "up to what size, or -1 for any").required("10G")),
		{"message-ttl messageTTL", "", ttl, []adminOption{bodyOption("messageTTL", "", secondsValue, "the time, or 0 for ever").required("1h")}},
		{"", "message-ttl messageTTL", ttl, []adminOption{queryOption("ttl", "t", "messageTTL", secondsValue, "the time, or 0 for ever").required("1h")}},
		sameAtBothLevels("message-ttl-from-due-time messageTTLFromDueTime", "whether a delayed message's time to live starts when it is due", enableOrDisable("", "it")...),
		sameAtBothLevels("delayed-delivery delayedDelivery", "whether messages wait for their delivery time", append(enableOrDisable("active", "it"),
			fieldOption("time", "t", "tickTime", millisValue, "how late one may be").withDefault("1s"),
			fieldOption("maxDelay", "", "maxDeliveryDelayInMillis", millisValue, "the longest delay, or 0 for any").withDefault("0"))...),
		sameAtBothLevels("backlog-quota backlogQuota", "the bounds on a backlog",
			fieldOption("limit", "l", "limitSize", sizeValue, "its size").withDefault("-1").withExample("10G"),
			fieldOption("limitTime", "", "limitTime", secondsValue, "its age, with --type message_age").withDefault("-1"),
			fieldOption("policy", "p", "policy", oneOf("producer_request_hold", "producer_exception", "consumer_backlog_eviction"),
				"producer_request_hold, producer_exception or consumer_backlog_eviction").required("producer_request_hold"),
			queryOption("type", "t", "backlogQuotaType", quotaType, "destination_storage or message_age").withDefault("destination_storage")),
		{"deduplication deduplication", "deduplication deduplicationEnabled", "whether producers' repeats are dropped", enableOrDisable("", "deduplication")},
		sameAtBothLevels("encryption-required encryptionRequired", "whether producers must encrypt their messages", enableOrDisable("", "it")...),
		sameAtBothLevels("persistence persistence", "how many bookies confirm a write",
			fieldOption("bookkeeper-ensemble", "e", "bookkeeperEnsemble", intValue, "only kept; at least the write quorum").withDefault("2"),
			fieldOption("bookkeeper-write-quorum", "w", "bookkeeperWriteQuorum", intValue, "only kept; at least the ack quorum").withDefault("2"),
			fieldOption("bookkeeper-ack-quorum", "a", "bookkeeperAckQuorum", intValue, "the bookies that must sync an entry").withDefault("2").withExample("1"),
			fieldOption("ml-mark-delete-max-rate", "r", "managedLedgerMaxMarkDeleteRate", decimalValue, "only kept")),
		sameAtBothLevels("publish-rate publishRate", "how fast a topic takes messages",
			fieldOption("msg-publish-rate", "m", "publishThrottlingRateInMsg", intValue, "messages a second, or -1 for no limit").withDefault("-1").withExample("1000"),
			fieldOption("byte-publish-rate", "b", "publishThrottlingRateInByte", sizeValue, "bytes a second, or -1 for no limit").withDefault("-1")),
		sameAtBothLevels("dispatch-rate dispatchRate", "how fast a topic delivers", dispatch...),
		sameAtBothLevels("subscription-dispatch-rate subscriptionDispatchRate", "how fast a subscription delivers", dispatch...),
		sameAtBothLevels("replicator-dispatch-rate replicatorDispatchRate", "how fast a topic is copied to a region", dispatch...),
		sameAtBothLevels("subscribe-rate subscribeRate", "how often one consumer may attach",
			fieldOption("subscribe-rate", "", "subscribeThrottlingRatePerConsumer", intValue, "times in each period, or -1 for no limit").withDefault("-1").withExample("10"),
			fieldOption("subscribe-rate-period", "", "ratePeriodInSecond", secondsValue, "the period").withDefault("30")),
		sameAtBothLevels("deduplication-snapshot-interval deduplicationSnapshotInterval", "Pulsar's snapshot interval, which is only stored",
			bodyOption("interval", "i", secondsValue, "the interval").required("2m")),
		sameAtBothLevels("remote-acks remoteAcks", "how many other regions must hold a message before its receipt",
			bodyOption("regions", "r", intValue, "their number, or 0 for none").required("1")),
		{"auto-failover autoFailover", "", "which region serves it, and which take over when that one is lost", []adminOption{
			fieldOption("regions", "r", "regions", listValue, "the home, then its standbys in order").required("us-west,eu-central"),
			fieldOption("after", "a", "afterSeconds", secondsValue, "how long the home may be silent").withDefault("10s").withExample("3s"),
		}},
		sameAtBothLevels("compaction-threshold compactionThreshold", "how much may gather before a topic is compacted",
			bodyOption("threshold", "t", sizeValue, "its size, or 0 for never").required("100M")),
		sameAtBothLevels("max-message-size maxMessageSize", "the largest message", bodyOption("max-message-size", "m", sizeValue, "its size").required("1M")),
		{
			"auto-topic-creation autoTopicCreation", "", "whether clients make the topics that they name",
			append(enableOrDisable("allowAutoTopicCreation", "it"),
				fieldOption("type", "t", "topicType", oneOf("non-partitioned", "partitioned"), "non-partitioned or partitioned").withDefault("non-partitioned"),
				fieldOption("num-partitions", "n", "defaultNumPartitions", intValue, "how many partitions")),
		},
		sameAtBothLevels("auto-subscription-creation autoSubscriptionCreation", "whether clients make the subscriptions that they name",
			fieldOption("enable", "e", "allowAutoSubscriptionCreation", boolValue, "they do; without this flag they do not").withDefault("false")),
		sameAtBothLevels("inactive-topic-policies inactiveTopicPolicies", "when an unused topic is deleted",
			fieldOption("enable-delete-while-inactive", "e", "deleteWhileInactive", boolValue, "delete it").withExample("true"),
			fieldOption("disable-delete-while-inactive", "d", "deleteWhileInactive", boolValueMeaning(false), "keep it"),
			fieldOption("max-inactive-duration", "t", "maxInactiveDurationSeconds", secondsValue, "after how long").required("1h"),
			fieldOption("delete-mode", "m", "inactiveTopicDeleteMode", oneOf("delete_when_no_subscriptions", "delete_when_subscriptions_caught_up"),
				"delete_when_no_subscriptions or delete_when_subscriptions_caught_up").withDefault("delete_when_no_subscriptions")),
		sameAtBothLevels("subscription-expiration-time subscriptionExpirationTime", expiry, bodyOption("time", "t", intValue, "minutes, or 0 for ever").required("60")),
		{"bookie-affinity-group persistence/bookieAffinity", "", "the bookies that hold its ledgers", []adminOption{
			fieldOption("primary-group", "", "bookkeeperAffinityGroupPrimary", textValue, "patterns for their names, with commas between").required("'us-west-.*'"),
			fieldOption("secondary-group", "", "bookkeeperAffinityGroupSecondary", textValue, "patterns for more of them"),
		}},
	}
	for _, limit := range [][5]string{
		{"the most producers of a topic", "max-producers-per-topic maxProducersPerTopic", "max-producers-per-topic p", "max-producers maxProducers", "max-producers p"},
		{"the most consumers of a topic", "max-consumers-per-topic maxConsumersPerTopic", "max-consumers-per-topic c", "max-consumers maxConsumers", "max-consumers c"},
		{
			"the most consumers of a subscription", "max-consumers-per-subscription maxConsumersPerSubscription", "max-consumers-per-subscription c",
			"max-consumers-per-subscription maxConsumersPerSubscription", "max-consumers-per-subscription c",
		},
		{
			"the most subscriptions of a topic", "max-subscriptions-per-topic maxSubscriptionsPerTopic", "max-subscriptions-per-topic m",
			"max-subscriptions-per-topic maxSubscriptionsPerTopic", "max-subscriptions-per-topic s",
		},
		{
			"the most unacknowledged messages of a consumer", "max-unacked-messages-per-consumer maxUnackedMessagesPerConsumer", "max-unacked-messages-per-topic c",
			"max-unacked-messages-per-consumer maxUnackedMessagesOnConsumer", "maxNum m",
		},
		{
			"the most unacknowledged messages of a subscription", "max-unacked-messages-per-subscription maxUnackedMessagesPerSubscription",
			"max-unacked-messages-per-subscription c", "max-unacked-messages-per-subscription maxUnackedMessagesOnSubscription", "maxNum m",
		},
		{"the most topics of a namespace", "max-topics-per-namespace maxTopicsPerNamespace", "max-topics-per-namespace t", "", ""},
	} {
		settings = append(settings, limitSettings(limit[0], limit[1], limit[2], limit[3], limit[4])...)
	}
	return settings
}

// policyVerbs returns the verbs of every policy of a namespace, or of a topic.
func policyVerbs(ofTopic bool) (all []adminVerb) {
	for _, setting := range policySettings() {
		nameAndPath, argument, route := setting.namespace, " NAMESPACE", namespaceRoute
		if ofTopic {
			nameAndPath, argument, route = setting.topic, " TOPIC", topicRoute
		}
		name, path, ok := strings.Cut(nameAndPath, " ")
		if !ok {
			continue
		}
		verbs := settingVerbs(name+argument, setting.what, route+"/"+path, setting.options...)
		get, set, remove := &verbs[0], &verbs[1], &verbs[2]
		// The server reads a switch that is left out as off.
		if i := slices.IndexFunc(setting.options, func(o adminOption) bool { return strings.HasPrefix(o.name, "disable") }); i >= 0 {
			set.prepare = needsChoice(setting.options[i].key)
		}
		switch name {
		case "backlog-quota":
			get.use = "get-backlog-quotas" + argument
			get.route = get.route + "Map"
			set.prepare = needsQuotaLimit
			remove.options = setting.options[len(setting.options)-1:]
		case "compaction-threshold":
			if !ofTopic {
				set.route = strings.Replace(set.route, "POST", "PUT", 1)
			}
		case "bookie-affinity-group":
			remove.use = "delete-" + name + argument
		}
		all = append(all, withLevelFlags(verbs, ofTopic)...)
	}
	if ofTopic {
		all = append(all, replicationVerbs()...)
	}
	return all
}

func replicationVerbs() []adminVerb {
	return withLevelFlags(settingVerbs("replication-clusters TOPIC", "the regions that copy a topic's messages to each other", topicRoute+"/replication",
		bodyOption("clusters", "c", listValue, "the regions").required("us-west,eu-central")), true)
}

func withLevelFlags(verbs []adminVerb, ofTopic bool) []adminVerb {
	for i, v := range verbs {
		var flags []adminOption
		if ofTopic {
			flags = append(flags, queryOption("global", "g", "isGlobal", boolValue, "the policy of every region, not this region's own"))
		}
		if strings.HasPrefix(v.use, "get-") {
			flags = append(flags, queryOption("applied", "", "applied", boolValue, "show what holds, at whichever level it is set"))
		}
		verbs[i].options = append(flags, v.options...)
	}
	return verbs
}

func needsChoice(key string) func(*adminRequest) error {
	return func(r *adminRequest) error {
		if r.body == nil || key != "" && r.object()[key] == nil {
			return cli.Usagef("say whether to enable or disable it; see --help")
		}
		return nil
	}
}

// needsQuotaLimit refuses a quota whose one limit is not the one that its type looks at.
func needsQuotaLimit(r *adminRequest) error {
	key, flag := "limitSize", "--limit"
	if r.query.Get("backlogQuotaType") == "message_age" {
		key, flag = "limitTime", "--limitTime"
	}
	if r.object()[key] == int64(-1) {
		return cli.Usagef("a quota of type %s needs %s", r.query.Get("backlogQuotaType"), flag)
	}
	return nil
}
