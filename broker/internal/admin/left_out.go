package admin

import "github.com/geminga-mq/geminga/broker/internal/ops"

// leftOutRoutes refuse the operations of Pulsar's regions, brokers and namespaces that have no meaning here.
func leftOutRoutes() []route {
	const noMigration = "clients are moved to another region by a failover, one namespace at a time: see `geminga failover`"
	refuse := func(request, reason string) route {
		return on(request, authenticated, notImplementedBecause(reason), allowedWhenFull)
	}
	return []route{
		refuse(get+v2+"/broker-stats/allocator-stats/{allocator}", "a node has no Netty buffer pools: see the metrics geminga_memory_share_* and go_memstats_*"),
		refuse(get+v2+"/broker-stats/bookieops", "operations on ledgers are not counted for each topic: see /metrics and `geminga ledgers`"),
		refuse(get+v2+"/broker-stats/broker-resource-availability/{tenant}/{namespace}", "only Pulsar's SimpleLoadManager ranks brokers so: see broker-stats/load-report"),
		refuse(get+post+clusterPath+"/migrate", noMigration),
		refuse(post+ops.NamespacePath+"/migration", noMigration),
		refuse(get+ops.NamespacePath+"/scanOffloadedLedgers", "tiered storage is not supported"),
		refuse(get+v2+"/metadata/migration/status", "a region's metadata is always in etcd, and is not migrated"),
		refuse(post+v2+"/metadata/migration/start", "a region's metadata is always in etcd, and is not migrated"),
	}
}
