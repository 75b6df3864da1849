package admincmd

import (
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/policy"
)

const (
	clusterRoute   = "admin/v2/clusters/{CLUSTER}"
	isolationRoute = clusterRoute + "/namespaceIsolationPolicies"
	tenantRoute    = "admin/v2/tenants/{TENANT}"
	namespaceRoute = "admin/v2/namespaces/{NAMESPACE}"
	topicRoute     = "admin/v2/{TOPIC}"
)

// subscription is the flag of every verb that is about one.
var subscription = inPath.option("subscription", "s", "subscription", subscriptionValue, "the subscription").required("audit")

func addNouns(admin *cobra.Command, s *nodeclient.Client) {
	noun := func(name, short string, verbs []adminVerb) {
		group := adminGroup(name, short)
		for _, verb := range verbs {
			group.AddCommand(verb.command(s, name))
		}
		admin.AddCommand(group)
	}
	namespacePolicies := policyVerbs(policy.NamespaceLevel, policy.Specs(policy.NamespaceLevel))
	noun("clusters", "Regions, and how to reach them", clusterVerbs())
	noun("tenants", "Tenants and their limits", tenantVerbs())
	noun("namespaces", "Namespaces, their policies and permissions", slices.Concat(namespaceVerbs(), bundleVerbs(), bulkGrantVerbs(), namespaceBacklogVerbs(), namespacePolicies))
	noun("topics", "Topics, partitions and subscriptions", topicVerbs())
	noun("topicPolicies", "The policies of one topic", append(policyVerbs(policy.TopicLevel, policy.Specs(policy.TopicLevel)),
		verb("delete TOPIC", "Unset all of a topic's policies, local and global", "DELETE "+topicRoute+"/policies")))
	noun("schemas", "The schemas of a topic", schemaVerbs())
	noun("brokers", "A region's brokers", brokerVerbs())
	noun("broker-stats", "The broker that answers", brokerStatsVerbs)
	noun("bookies", "A region's bookies and their racks", bookieVerbs())
	noun("resourcegroups", "Rates that several namespaces share", resourceGroupVerbs())
	noun("resource-quotas", "Pulsar's quotas for bundles, which are only stored", resourceQuotaVerbs())
	noun("ns-isolation-policy", "Pinning namespaces to brokers", isolationVerbs)
}

// mergeWithCurrent fills in what the flags leave out, because the server replaces the whole object.
func mergeWithCurrent(r *adminRequest) error {
	if r.body == nil {
		return cli.Usagef("no flag says what to change")
	}
	var whole map[string]any
	if err := r.server.Get(r.ctx, r.path, &whole); err != nil {
		return err
	}
	maps.Copy(whole, r.object())
	r.body = whole
	return nil
}

func forceOption(usage string) adminOption {
	return inQuery.option("force", "f", "force", boolValue, usage)
}

func clusterVerbs() []adminVerb {
	addresses := []adminOption{
		inBody.option("url", "", "serviceUrl", textValue, "its http:// address, for clients"),
		inBody.option("broker-url", "", "brokerServiceUrl", textValue, "its pulsar:// address, for clients").withExample("pulsar://127.0.0.1:6650"),
		inBody.option("url-secure", "", "serviceUrlTls", textValue, "its https:// address, for clients"),
		inBody.option("broker-url-secure", "", "brokerServiceUrlTls", textValue, "its pulsar+ssl:// address, for clients"),
		inBody.option("geo-addresses", "", "geoAddresses", listValue, "the host:port addresses that other regions dial"),
		inBody.option("listener-urls", "", "listenerUrls", pairsValue, "the pulsar:// or pulsar+ssl:// address of each named listener"),
	}
	const domain = clusterRoute + "/failureDomains/{domain}"
	name := inPath.option("domain-name", "", "domain", textValue, "the domain's name").required("east")
	brokers := inBody.option("broker-list", "", "brokers", listValue, "its brokers").required("127.0.0.1:8080")
	return []adminVerb{
		verb("list", "List the regions", "GET admin/v2/clusters"),
		verb("get CLUSTER", "Show a region's addresses", "GET "+clusterRoute),
		verb("create CLUSTER", "Add a region", "PUT "+clusterRoute, addresses...),
		verb("update CLUSTER", "Change a region's addresses", "POST "+clusterRoute, addresses...).withPrepare(mergeWithCurrent),
		verb("delete CLUSTER", "Remove a region that no tenant allows", "DELETE "+clusterRoute),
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

func tenantVerbs() []adminVerb {
	const own = "geminga/v1/tenants/{TENANT}/"
	settings := []adminOption{
		inBody.option("admin-roles", "r", "adminRoles", listValue, "the roles that manage its namespaces").withExample("acme-ops"),
		inBody.option("allowed-clusters", "c", "allowedClusters", listValue, "the regions that may hold its data"),
	}
	allowAll := func(r *adminRequest) error {
		if r.object()["allowedClusters"] != nil {
			return nil
		}
		regions := new([]string)
		r.object()["allowedClusters"] = regions
		return r.server.Get(r.ctx, "admin/v2/clusters", regions)
	}
	return slices.Concat([]adminVerb{
		verb("list", "List the tenants", "GET admin/v2/tenants"),
		verb("get TENANT", "Show a tenant's roles and regions", "GET "+tenantRoute),
		verb("create TENANT", "Add a tenant, by default allowed in every region", "PUT "+tenantRoute, settings...).withPrepare(allowAll),
		verb("update TENANT", "Change a tenant's roles or regions", "POST "+tenantRoute, settings...).withPrepare(mergeWithCurrent),
		verb("delete TENANT", "Delete a tenant", "DELETE "+tenantRoute, forceOption("delete its namespaces and topics too")),
		verb("get-issuer TENANT", "Show a tenant's own token issuer", "GET "+own+"issuer"),
		verb("set-issuer TENANT", "Take a tenant's tokens from an issuer of its own", "PUT "+own+"issuer",
			inBody.option("issuer", "", "issuer", textValue, "what the claim iss must be").required("https://login.acme.example"),
			inBody.option("audience", "", "audience", textValue, "what the claim aud must include"),
			inBody.option("role-claim", "", "roleClaim", textValue, "the claim that holds the role (default sub)"),
			inBody.option("public-key-file", "", "publicKey", fileValue, "a PEM file with its key").withExample("acme.pem"),
			inBody.option("jwks-url", "", "jwksUrl", textValue, "the https:// address of its keys")),
		verb("remove-issuer TENANT", "Stop taking tokens from a tenant's own issuer", "DELETE "+own+"issuer"),
	},
		settingVerbs("storage-quota TENANT", "the most that a tenant may store in a region", own+"storageQuota",
			bodyOption("size", "s", sizeValue, "the quota").required("100G")),
		settingVerbs("bandwidth TENANT", "how fast a tenant may publish", own+"bandwidth",
			bodyOption("byte-rate", "b", sizeValue, "bytes a second").required("10M")),
		settingVerbs("message-ttl TENANT", "the TTL of a tenant's namespaces that set none", own+"messageTTL",
			bodyOption("ttl", "t", secondsValue, "how long a message may stay unacknowledged").required("7d")))
}

// settingVerbs are the three verbs of something that can be read, set and removed.
func settingVerbs(use, what, route string, options ...adminOption) []adminVerb {
	return []adminVerb{
		verb("get-"+use, "Show "+what, "GET "+route),
		verb("set-"+use, "Set "+what, "POST "+route, options...),
		verb("remove-"+use, "Unset "+what, "DELETE "+route),
	}
}

func permissionVerbs(kind, route string) []adminVerb {
	role := inPath.option("role", "r", "role", textValue, "the role").required("billing")
	return []adminVerb{
		verb("permissions "+kind, "Show what each role may do", "GET "+route+"/permissions"),
		verb("grant-permission "+kind, "Say what a role may do", "POST "+route+"/permissions/{role}",
			role, bodyOption("actions", "a", listValue, "what it may do").required("produce,consume")),
		verb("revoke-permission "+kind, "Take back what a role was granted", "DELETE "+route+"/permissions/{role}", role),
	}
}

func namespaceVerbs() []adminVerb {
	const n = namespaceRoute
	regions := bodyOption("clusters", "c", listValue, "the regions").required("us-west,eu-central")
	key := inPath.option("key", "k", "key", textValue, "the property's name").required("owner")
	return append(permissionVerbs("NAMESPACE", n),
		verb("list TENANT", "List a tenant's namespaces", "GET admin/v2/namespaces/{TENANT}"),
		verb("topics NAMESPACE", "List a namespace's topics", "GET "+n+"/topics"),
		verb("policies NAMESPACE", "Show all of a namespace's policies", "GET "+n),
		verb("create NAMESPACE", "Add a namespace", "PUT "+n,
			inBody.option("clusters", "c", "replication_clusters", listValue, "the regions that copy its messages to each other (default this one alone)"),
			inBody.option("bundles", "b", "bundles.numBundles", intValue, "how many bundles it starts with")),
		verb("delete NAMESPACE", "Delete a namespace in every region", "DELETE "+n, forceOption("delete its topics too")),
		verb("get-clusters NAMESPACE", "List the regions that copy its messages to each other", "GET "+n+"/replication"),
		verb("set-clusters NAMESPACE", "Set the regions that copy its messages to each other", "POST "+n+"/replication", regions),
		verb("get-allowed-clusters NAMESPACE", "List the regions that serve it", "GET "+n+"/allowedClusters"),
		verb("set-allowed-clusters NAMESPACE", "Set the regions that serve it", "POST "+n+"/allowedClusters", regions),
		verb("get-properties NAMESPACE", "Show its properties", "GET "+n+"/properties"),
		verb("set-properties NAMESPACE", "Set some properties", "PUT "+n+"/properties", bodyOption("properties", "p", pairsValue, "the properties").required("owner=billing")),
		verb("clear-properties NAMESPACE", "Remove all its properties", "DELETE "+n+"/properties"),
		verb("get-property NAMESPACE", "Show a property", "GET "+n+"/property/{key}", key),
		verb("set-property NAMESPACE", "Set a property", "PUT "+n+"/property/{key}/{value}", key, inPath.option("value", "v", "value", textValue, "its value").required("billing")),
		verb("remove-property NAMESPACE", "Remove a property", "DELETE "+n+"/property/{key}", key),
		verb("subscription-permission NAMESPACE", "Show which roles may use each subscription", "GET "+n+"/permissions/subscription"),
		verb("grant-subscription-permission NAMESPACE", "Keep a subscription for some roles", "POST "+n+"/permissions/subscription/{subscription}",
			subscription, bodyOption("roles", "", listValue, "the roles").required("billing")),
		verb("revoke-subscription-permission NAMESPACE", "Take a role off a subscription", "DELETE "+n+"/permissions/{subscription}/{role}",
			subscription, inPath.option("role", "r", "role", textValue, "the role").required("billing")),
		verb("get-subscription-auth-mode NAMESPACE", "Show whether a role's subscriptions must start with its name", "GET "+n+"/subscriptionAuthMode"),
		verb("set-subscription-auth-mode NAMESPACE", "Say whether a role's subscriptions must start with its name", "POST "+n+"/subscriptionAuthMode",
			bodyOption("subscription-auth-mode", "m", oneOf("None", "Prefix"), "None or Prefix").required("None")),
		verb("get-anti-affinity-group NAMESPACE", "Show a namespace's anti-affinity group", "GET "+n+"/antiAffinity"),
		verb("set-anti-affinity-group NAMESPACE", "Set its anti-affinity group, which is only stored", "POST "+n+"/antiAffinity",
			bodyOption("group", "g", textValue, "the group's name").required("stores")),
		verb("delete-anti-affinity-group NAMESPACE", "Unset its anti-affinity group", "DELETE "+n+"/antiAffinity"),
		verb("get-anti-affinity-namespaces", "List the namespaces of an anti-affinity group", "GET admin/v2/namespaces/{cluster}/antiAffinity/{group}",
			inQuery.option("tenant", "p", "tenant", textValue, "only this tenant's"),
			inPath.option("cluster", "c", "cluster", textValue, "the region").required("us-west"),
			inPath.option("group", "g", "group", textValue, "the group's name").required("stores")),
	)
}

func topicVerbs() []adminVerb {
	const t, replicated = topicRoute, topicRoute + "/subscription/{subscription}/replicatedSubscriptionStatus"
	either := needsChoice("", "set-replicated-subscription-status needs --enable or --disable")
	partitions := inBody.option("partitions", "p", "partitions", intValue, "how many partitions").required("4")
	policies := slices.DeleteFunc(policy.Specs(policy.TopicLevel), func(spec policy.Spec) bool { return !spec.AlsoUnderTopics })
	evict := forceOption("close its clients first")
	figures := []adminOption{
		inQuery.option("get-precise-backlog", "", "getPreciseBacklog", boolValue, "has no effect: backlogs are always exact"),
		inQuery.option("get-subscription-backlog-size", "", "subscriptionBacklogSize", boolValue, "show each backlog's bytes (default true)"),
		inQuery.option("get-earliest-time-in-backlog", "", "getEarliestTimeInBacklog", boolValue, "show the publish time at which each backlog starts"),
	}
	const properties = t + "/subscription/{subscription}/properties"
	return slices.Concat(permissionVerbs("TOPIC", t), messageVerbs(), policyVerbs(policy.TopicLevel, policies), []adminVerb{
		verb("list NAMESPACE", "List a namespace's topics and partitions", "GET admin/v2/namespaces/{NAMESPACE}/topics",
			inQuery.option("topic-domain", "", "mode", domainValue, "only the persistent or the non-persistent ones").withDefault("all"),
			inQuery.option("bundle", "b", "bundle", textValue, "only those of this bundle"),
			inQuery.option("include-system-topic", "", "includeSystemTopic", boolValue, "also the topic that holds the others' policies")),
		verb("list-partitioned-topics NAMESPACE", "List a namespace's partitioned topics", "GET admin/v2/persistent/{NAMESPACE}/partitioned"),
		verb("create TOPIC", "Add a topic", "PUT "+t, bodyOption("metadata", "m", pairsValue, "its properties")),
		verb("create-partitioned-topic TOPIC", "Add a partitioned topic", "PUT "+t+"/partitions", partitions, inBody.option("metadata", "m", "properties", pairsValue, "its properties")),
		verb("update-partitioned-topic TOPIC", "Raise the number of partitions", "POST "+t+"/partitions", partitions),
		verb("create-missed-partitions TOPIC", "Make the partitions that have not been used yet", "POST "+t+"/createMissedPartitions"),
		verb("get-partitioned-topic-metadata TOPIC", "Show the number of partitions, and the properties", "GET "+t+"/partitions"),
		verb("stats TOPIC", "Show a topic's traffic, clients and backlogs", "GET "+t+"/stats", figures...),
		verb("stats-internal TOPIC", "Show a topic's ledgers and cursors", "GET "+t+"/internalStats",
			inQuery.option("metadata", "m", "metadata", boolValue, "also show where each ledger is")),
		verb("info-internal TOPIC", "Show a topic's ledgers and cursors, in brief", "GET "+t+"/internal-info"),
		verb("partitioned-stats TOPIC", "Show the stats of all partitions together", "GET "+t+"/partitioned-stats",
			append(figures, inQuery.option("per-partition", "", "perPartition", boolValue, "show each partition too").withDefault("false"))...),
		verb("partitioned-stats-internal TOPIC", "Show each partition's ledgers and cursors", "GET "+t+"/partitioned-internalStats"),
		verb("lookup TOPIC", "Show the broker that owns a topic", "GET lookup/v2/topic/{TOPIC}"),
		verb("bundle-range TOPIC", "Show a topic's bundle", "GET lookup/v2/topic/{TOPIC}/bundle"),
		verb("unload TOPIC", "Close a topic, so that its clients attach afresh", "PUT "+t+"/unload"),
		verb("compact TOPIC", "Start compacting a topic", "PUT "+t+"/compaction"),
		verb("compaction-status TOPIC", "Show how a topic's last compaction went", "GET "+t+"/compaction"),
		verb("delete-compacted TOPIC", "Delete a topic's compacted ledger", "DELETE "+t+"/compaction"),
		verb("subscriptions TOPIC", "List a topic's subscriptions", "GET "+t+"/subscriptions"),
		verb("create-subscription TOPIC", "Add a subscription", "PUT "+t+"/subscription/{subscription}", subscription,
			bodyOption("messageId", "m", messageIDValue, "where it starts: earliest, latest or LEDGER:ENTRY").withDefault("latest"),
			inQuery.option("replicated", "r", "replicated", boolValue, "have its acks reach the other regions"),
			inBody.option("property", "p", "properties", pairsValue, "its properties")),
		verb("get-subscription-properties TOPIC", "Show a subscription's properties", "GET "+properties, subscription),
		verb("update-subscription-properties TOPIC", "Replace a subscription's properties", "PUT "+properties, subscription,
			bodyOption("property", "p", pairsValue, "the properties").withExample("owner=billing"),
			bodyOption("clear", "c", noPairsValue, "remove them all")).withPrepare(needsChoice("", "give --property or --clear")),
		verb("get-replicated-subscription-status TOPIC", "Show whether a subscription's acks reach other regions", "GET "+replicated, subscription),
		verb("set-replicated-subscription-status TOPIC", "Start or stop replicating a subscription, in every region", "POST "+replicated,
			bodyOption("enable", "e", boolValue, "turn replication on").withExample("true"),
			bodyOption("disable", "d", boolValueMeaning(false), "turn replication off"), subscription).withPrepare(either),
		verb("unsubscribe TOPIC", "Delete a subscription", "DELETE "+t+"/subscription/{subscription}", subscription, evict),
		verb("get-properties TOPIC", "Show a topic's properties", "GET "+t+"/properties"),
		verb("update-properties TOPIC", "Set some properties", "PUT "+t+"/properties", bodyOption("property", "p", pairsValue, "the properties").required("owner=billing")),
		verb("remove-properties TOPIC", "Remove a property", "DELETE "+t+"/properties", inQuery.option("key", "k", "key", textValue, "its name").required("owner")),
		verb("delete TOPIC", "Delete a topic, here and where it is replicated", "DELETE "+t, evict),
		verb("delete-partitioned-topic TOPIC", "Delete a partitioned topic, here and where it is replicated", "DELETE "+t+"/partitions", evict),
	})
}

var brokerStatsVerbs = []adminVerb{
	verb("monitoring-metrics", "Show its counters and gauges as JSON", "GET admin/v2/broker-stats/metrics"),
	verb("topics", "Show the stats of all its topics", "GET admin/v2/broker-stats/topics"),
	verb("mbeans", "Show the counters and gauges of its runtime and process", "GET admin/v2/broker-stats/mbeans"),
	verb("load-report", "Show its load, in all and by bundle", "GET admin/v2/broker-stats/load-report"),
}

func brokerVerbs() []adminVerb {
	const route = "admin/v2/brokers/configuration"
	name := inPath.option("config", "c", "setting", textValue, "the setting's name").required("maxProducersPerTopic")
	return []adminVerb{
		verb("list CLUSTER", "List a region's brokers", "GET admin/v2/brokers/{CLUSTER}"),
		verb("namespaces CLUSTER", "Show the bundles that a broker owns", "GET admin/v2/brokers/{CLUSTER}/{broker}/ownedNamespaces",
			inPath.option("url", "u", "broker", textValue, "the broker, as the list of brokers shows it").required("127.0.0.1:8080")),
		verb("healthcheck", "Check the node that answers", "GET admin/v2/brokers/health",
			inQuery.option("broker-id", "", "brokerId", textValue, "check this broker instead")),
		verb("get-internal-config", "Show where the region's metadata is", "GET admin/v2/brokers/internal-configuration"),
		verb("shutdown", "Stop the node that answers, once it has handed its bundles over", "POST admin/v2/brokers/shutdown",
			inQuery.option("max-concurrent-unload-per-sec", "m", "maxConcurrentUnloadPerSec", intValue, "hand over so many bundles a second, not all at once").withExample("100"),
			inQuery.option("forced-terminate-topic", "f", "forcedTerminateTopic", boolValue, "do not wait for clients to leave, as is always so")),
		verb("version", "Show the version of the node that answers", "GET admin/v2/brokers/version"),
		verb("leader-broker", "Show the first broker that is up; none leads", "GET admin/v2/brokers/leaderBroker"),
		verb("backlog-quota-check", "Have the node that answers check its topics' policies now", "GET admin/v2/brokers/backlog-quota-check"),
		verb("list-dynamic-config", "List the defaults that can be changed while a region runs", "GET "+route),
		verb("get-all-dynamic-config", "Show the defaults that have been changed", "GET "+route+"/values"),
		verb("get-runtime-config", "Show the defaults in force", "GET "+route+"/runtime"),
		verb("update-dynamic-config", "Change a default in this region", "POST "+route+"/{setting}/{value}",
			name, inPath.option("value", "v", "value", textValue, "its value").required("100")),
		verb("delete-dynamic-config", "Undo the change of a default", "DELETE "+route+"/{setting}", name),
	}
}

var isolationVerbs = []adminVerb{
	verb("list CLUSTER", "Show a region's isolation policies", "GET "+isolationRoute),
	verb("brokers CLUSTER", "Show which policy names each broker", "GET "+isolationRoute+"/brokers"),
	verb("broker CLUSTER", "Show which policy names a broker", "GET "+isolationRoute+"/brokers/{broker}",
		inPath.option("broker", "", "broker", textValue, "its node's name").required("us-west-1")),
	verb("get CLUSTER POLICY", "Show an isolation policy", "GET "+isolationRoute+"/{POLICY}"),
	verb("set CLUSTER POLICY", "Make or replace an isolation policy", "POST "+isolationRoute+"/{POLICY}",
		inBody.option("namespaces", "", "namespaces", listValue, "patterns for the namespaces").required("'acme/.*'"),
		inBody.option("primary", "", "primary", listValue, "patterns for the names of the brokers that serve them").required("'us-west-[12]'"),
		inBody.option("secondary", "", "secondary", listValue, "patterns for the brokers that stand in"),
		inBody.option("unload-scope", "", "unload_scope", oneOf(policy.UnloadScope("").Constants()...), "only stored"),
		inBody.option("auto-failover-policy-type", "", "auto_failover_policy.policy_type", oneOf("min_available"), "when they stand in"),
		inBody.option("auto-failover-policy-params", "", "auto_failover_policy.parameters", pairsValue, "min_limit=N: while fewer primary brokers are up")),
	verb("delete CLUSTER POLICY", "Remove an isolation policy", "DELETE "+isolationRoute+"/{POLICY}"),
}

// Resource quotas are hints for Pulsar's load manager, which are only stored.
func resourceQuotaVerbs() []adminVerb {
	const route = "admin/v2/resource-quotas/{namespace}/{bundle}"
	which := []adminOption{
		inPath.option("namespace", "n", "namespace", textValue, "the namespace; without it, the region's default"),
		inPath.option("bundle", "b", "bundle", textValue, "the bundle's range"),
	}
	ofBundle := []adminOption{which[0].required("acme/shop"), which[1].required("0x00000000_0x40000000")}
	amount := func(flag, what string) adminOption {
		return inBody.option(flag, "", flag, decimalValue, what).required("100")
	}
	return []adminVerb{
		verb("get", "Show a bundle's quota, or the default", "GET "+route, which...).withPrepare(resourceQuotaPath),
		verb("set", "Set a bundle's quota, or the default", "POST "+route, slices.Concat(which, []adminOption{
			amount("msgRateIn", "messages a second in"), amount("msgRateOut", "messages a second out"),
			amount("bandwidthIn", "bytes a second in"), amount("bandwidthOut", "bytes a second out"), amount("memory", "megabytes"),
			inBody.option("dynamic", "d", "dynamic", boolValue, "Pulsar's flag of that name").withDefault("false"),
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

const schemasRoot = "admin/v2/schemas/"

var schemaFileValue = valueKind{name: "file", parse: func(path string) (any, error) {
	text, err := readText(path)
	if err == nil && !json.Valid([]byte(text)) {
		err = errors.New("it is not JSON")
	}
	return json.RawMessage(text), err
}}

func schemaVerbs() []adminVerb {
	const route = schemasRoot + "{TOPIC}/"
	file := bodyOption("filename", "f", schemaFileValue, `a file such as {"type": "AVRO", "schema": "...", "properties": {}}`).required("schema.json")
	return []adminVerb{
		verb("get TOPIC", "Show a topic's latest schema", "GET "+route+"schema",
			inQuery.option("version", "v", "version", intValue, "show this version"),
			inQuery.option("all-version", "a", "all", boolValue, "show every version, oldest first")).withPrepare(chooseSchemaVersion),
		verb("upload TOPIC", "Add a version", "POST "+route+"schema", file).withPrepare(withoutDomain),
		verb("compatibility TOPIC", "Say whether a schema could be added", "POST "+route+"compatibility", file).withPrepare(withoutDomain),
		verb("metadata TOPIC", "Show the ledger of each version", "GET "+route+"metadata").withPrepare(withoutDomain),
		verb("delete TOPIC", "Delete every version", "DELETE "+route+"schema", forceOption("count versions from 0 again")).withPrepare(withoutDomain),
	}
}

func withoutDomain(r *adminRequest) error {
	_, topic, _ := strings.Cut(strings.TrimPrefix(r.path, schemasRoot), "/")
	r.path = schemasRoot + topic
	return nil
}

func chooseSchemaVersion(r *adminRequest) error {
	switch version, all := r.query.Get("version"), r.query.Get("all") == "true"; {
	case version != "" && all:
		return cli.Usagef("give --version or --all-version, not both")
	case version != "":
		r.path += "/" + version
	case all:
		r.path += "s"
	}
	clear(r.query)
	return withoutDomain(r)
}
