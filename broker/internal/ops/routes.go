package ops

// Patterns of the admin API's paths.
const (
	NamespacePath    = "/admin/v2/namespaces/{tenant}/{namespace}"
	TopicPath        = "/admin/v2/persistent/{tenant}/{namespace}/{topic}"
	SubscriptionPath = TopicPath + "/subscription/{subscription}"
)

// The routes that operations call on other nodes. The admin API serves them from these same declarations. The nodes of
// the last release send and answer them too, so a new one may be called only once the region's version has it.
const (
	CreateTopicRoute   = "PUT " + TopicPath
	DeleteTopicRoute   = "DELETE " + TopicPath
	UnloadTopicRoute   = "PUT " + TopicPath + "/unload"
	TerminateRoute     = "POST " + TopicPath + "/terminate"
	TruncateRoute      = "DELETE " + TopicPath + "/truncate"
	CompactRoute       = "PUT " + TopicPath + "/compaction"
	DropCompactedRoute = "DELETE " + TopicPath + "/compaction"
	GiveUpRoute        = "POST " + TopicPath + "/lostEntries"

	StatsRoute         = "GET " + TopicPath + "/stats"
	InternalStatsRoute = "GET " + TopicPath + "/internalStats"
	CompactionRoute    = "GET " + TopicPath + "/compaction"
	LostEntriesRoute   = "GET " + TopicPath + "/lostEntries"
	SubscriptionsRoute = "GET " + TopicPath + "/subscriptions"
	ReplicatedRoute    = "GET " + SubscriptionPath + "/replicatedSubscriptionStatus"

	PeekRoute          = "GET " + SubscriptionPath + "/position/{count}"
	MessageAtRoute     = "GET " + TopicPath + "/ledger/{ledger}/entry/{entry}"
	ExamineRoute       = "GET " + TopicPath + "/examinemessage"
	MessageIDAtRoute   = "GET " + TopicPath + "/messageid/{time}"
	LastMessageIDRoute = "GET " + TopicPath + "/lastMessageId"
	ScanRoute          = "GET " + TopicPath + "/entries"

	SubscribeRoute     = "PUT " + SubscriptionPath
	UnsubscribeRoute   = "DELETE " + SubscriptionPath
	SetReplicatedRoute = "POST " + SubscriptionPath + "/replicatedSubscriptionStatus"
	SkipThroughRoute   = "POST " + SubscriptionPath + "/skip_all"
	ExpireOlderRoute   = "POST " + SubscriptionPath + "/expireMessages/{seconds}"
	ExpireThroughRoute = "POST " + SubscriptionPath + "/expireMessages"
	ResetToTimeRoute   = "POST " + SubscriptionPath + "/resetcursor/{time}"
	ResetToRoute       = "POST " + SubscriptionPath + "/resetcursor"

	BundlesRoute = "GET " + NamespacePath + "/bundles"
	NodesRoute   = "GET /geminga/v1/nodes"
)
