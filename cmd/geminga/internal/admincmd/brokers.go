package admincmd

import (
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
)

func brokerSettingVerbs() []adminVerb {
	const route = "admin/v2/brokers/configuration"
	name := pathOption("config", "c", "setting", textValue, "the setting's name").required("maxProducersPerTopic")
	return []adminVerb{
		verb("leader-broker", "Show the first broker that is up; none leads", "GET admin/v2/brokers/leaderBroker"),
		verb("backlog-quota-check", "Have the node that answers check its topics' policies now", "GET admin/v2/brokers/backlog-quota-check"),
		verb("list-dynamic-config", "List the defaults that can be changed while a region runs", "GET "+route),
		verb("get-all-dynamic-config", "Show the defaults that have been changed", "GET "+route+"/values"),
		verb("get-runtime-config", "Show the defaults in force", "GET "+route+"/runtime"),
		verb("update-dynamic-config", "Change a default in this region", "POST "+route+"/{setting}/{value}",
			name, pathOption("value", "v", "value", textValue, "its value").required("100")),
		verb("delete-dynamic-config", "Undo the change of a default", "DELETE "+route+"/{setting}", name),
	}
}

func brokerStatsVerbs() []adminVerb {
	return []adminVerb{
		verb("monitoring-metrics", "Show its counters and gauges as JSON", "GET admin/v2/broker-stats/metrics"),
		verb("topics", "Show the stats of all its topics", "GET admin/v2/broker-stats/topics"),
		verb("load-report", "Show its load, in all and by bundle", "GET admin/v2/broker-stats/load-report"),
	}
}

// The rest are hints for Pulsar's load manager, which are only stored.

func clusterHintVerbs() []adminVerb {
	const domain = clusterRoute + "/failureDomains/{domain}"
	name := pathOption("domain-name", "", "domain", textValue, "the domain's name").required("east")
	brokers := fieldOption("broker-list", "", "brokers", listValue, "its brokers").required("127.0.0.1:8080")
	return []adminVerb{
		verb("get-peer-clusters CLUSTER", "Show a region's peers", "GET "+clusterRoute+"/peers"),
		verb("update-peer-clusters CLUSTER", "Set a region's peers, which are only stored", "POST "+clusterRoute+"/peers",
			bodyOption("peer-clusters", "", listValue, "the other regions").withExample("eu-central")),
		verb("list-failure-domains CLUSTER", "Show a region's failure domains", "GET "+clusterRoute+"/failureDomains"),
		verb("get-failure-domain CLUSTER", "Show a failure domain", "GET "+domain, name),
		verb("create-failure-domain CLUSTER", "Add a failure domain, which is only stored", "POST "+domain, name, brokers),
		verb("update-failure-domain CLUSTER", "Change a failure domain", "POST "+domain, name, brokers),
		verb("delete-failure-domain CLUSTER", "Remove a failure domain", "DELETE "+domain, name),
	}
}

func antiAffinityVerbs() []adminVerb {
	const route = namespaceRoute + "/antiAffinity"
	const usage = "the group's name"
	return []adminVerb{
		verb("get-anti-affinity-group NAMESPACE", "Show a namespace's anti-affinity group", "GET "+route),
		verb("set-anti-affinity-group NAMESPACE", "Set its anti-affinity group, which is only stored", "POST "+route, bodyOption("group", "g", textValue, usage).required("stores")),
		verb("delete-anti-affinity-group NAMESPACE", "Unset its anti-affinity group", "DELETE "+route),
		verb("get-anti-affinity-namespaces", "List the namespaces of an anti-affinity group", "GET admin/v2/namespaces/{cluster}/antiAffinity/{group}",
			pathOption("cluster", "c", "cluster", textValue, "the region").required("us-west"),
			pathOption("group", "g", "group", textValue, usage).required("stores")),
	}
}

func resourceQuotaVerbs() []adminVerb {
	const route = "admin/v2/resource-quotas/{namespace}/{bundle}"
	which := []adminOption{
		pathOption("namespace", "n", "namespace", textValue, "the namespace; without it, the region's default"),
		pathOption("bundle", "b", "bundle", textValue, "the bundle's range"),
	}
	ofBundle := []adminOption{which[0].required("acme/shop"), which[1].required("0x00000000_0x40000000")}
	amount := func(flag, what string) adminOption {
		return fieldOption(flag, "", flag, decimalValue, what).required("100")
	}
	return []adminVerb{
		verb("get", "Show a bundle's quota, or the default", "GET "+route, which...).withPrepare(resourceQuotaPath),
		verb("set", "Set a bundle's quota, or the default", "POST "+route, slices.Concat(which, []adminOption{
			amount("msgRateIn", "messages a second in"), amount("msgRateOut", "messages a second out"),
			amount("bandwidthIn", "bytes a second in"), amount("bandwidthOut", "bytes a second out"), amount("memory", "megabytes"),
			fieldOption("dynamic", "d", "dynamic", boolValue, "Pulsar's flag of that name").withDefault("false"),
		})...).withPrepare(resourceQuotaPath),
		verb("reset-namespace-bundle-quota", "Return a bundle to the default", "DELETE "+route, ofBundle...).withPrepare(resourceQuotaPath),
	}
}

// resourceQuotaPath shortens the path if no flag named a bundle, and otherwise restores the slash in the namespace's name.
func resourceQuotaPath(r *adminRequest) error {
	r.path = strings.Replace(strings.TrimSuffix(r.path, "/{namespace}/{bundle}"), "%2F", "/", 1)
	if strings.Contains(r.path, "{") {
		return cli.Usagef("give both --namespace and --bundle, or neither")
	}
	return nil
}
