package main

const (
	attachCPU       = "attachMicros"
	compactCPU      = "compactMicrosPerMessage"
	compactAgain    = "compactAgainMillis"
	readCompacted   = "readCompactedMillis"
	sqlScan         = "scanMillis"
	sqlFirst        = "firstRowsMillis"
	sqlRecent       = "recentRowsMillis"
	statsTime       = "statsMillis"
	namesTime       = "topicNamesMillis"
	searchTime      = "topicSearchMillis"
	namespacesTime  = "namespacesMillis"
	statusTime      = "statusMillis"
	ledgersTime     = "ledgersMillis"
	topicLedgerTime = "topicLedgersMillis"
	metricsTime     = "metricsMillis"
)

var flowRows = []growthRow{{rate, "Publish and consume, msg/s", 0}, {serverCPU, "The same, µs/msg", 0}}

// featureDimensions use each feature through the interface that its users have.
var featureDimensions = []dimension{
	{"java", "partitions, from the Java client", 4, oneNode, (*growing).withJava, flowRows},
	{"websocket", "WebSockets each way", 10, oneNode, (*growing).withSockets, flowRows},
	{"keys", "messages of Key_Shared backlog", 20_000, oneNode, (*growing).withKeys, []growthRow{
		{rate, "Consume while consumers come and go, msg/s", 0},
		{serverCPU, "The same, µs/msg", 0},
	}},
	{"producers", "producers on 16 partitions", 20, oneNode, (*growing).withProducers, []growthRow{
		{attachCPU, "Attach to a partition, µs", 0},
		{rate, "Publish, msg/s", 0},
		{serverCPU, "The same, µs/msg", 0},
	}},
	{"remote-acks", "senders that wait under remoteAcks", 100, twoRegions, (*growing).withRemoteAcks, []growthRow{
		{p50, "Receipt, p50, ms", 0},
		{p99, "Receipt, p99, ms", 0},
		{serverCPU, "Publish and copy, µs/msg", 0},
	}},
	{"compaction", "messages to compact", 50_000, oneNode, (*growing).withCompaction, []growthRow{
		{compactCPU, "Compact, µs/msg", 0},
		{compactAgain, "Compact again after 1% more, ms", 0},
		{readCompacted, "Read the compacted topic, ms", 0},
	}},
	{"sql", "messages for sql", 30_000, oneNode, (*growing).withSQL, []growthRow{
		{sqlScan, "GROUP BY a field of the JSON, ms", 0},
		{sqlFirst, "The first 10 rows, ms", 0},
		{sqlRecent, "The last 100 rows, by their time, ms", 0},
	}},
	{"lists", "topics to list", 800, oneNode, (*growing).withLists, []growthRow{
		{statsTime, "A topic's stats, ms", 0},
		{namesTime, "The namespace's topics, ms", 0},
		{searchTime, "Console: topics by backlog, ms", 0},
		{namespacesTime, "Console: namespaces, ms", 0},
		{statusTime, "Console: status, ms", 0},
		{ledgersTime, "Console: all ledgers, ms", 0},
		{topicLedgerTime, "Console: a topic's ledgers, ms", 0},
		{metricsTime, "/metrics, ms", 0},
		{restartStopped, "Restart after a stop, ms", 0},
	}},
	{"ledgers", "ledgers", 3000, shape{regions: 1, nodes: 1, setting: "GEMINGA_STORAGE_LEDGER_SIZE=64KiB"}, (*growing).withLedgers, []growthRow{
		{restartCrashed, "Restart after SIGKILL, ms", 0},
		{restartStopped, "Restart after a stop, ms", 0},
	}},
}
