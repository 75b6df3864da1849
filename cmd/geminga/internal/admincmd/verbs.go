package admincmd

import (
	"maps"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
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
var subscription = pathOption("subscription", "s", "subscription", subscriptionValue, "the subscription").required("audit")

type adminNoun struct {
	name, short string
	verbs       []adminVerb
}

func adminNouns() []adminNoun {
	return []adminNoun{
		{"clusters", "Regions, and how to reach them", slices.Concat(clusterVerbs(), clusterHintVerbs())},
		{"tenants", "Tenants and their limits", tenantVerbs()},
		{"namespaces", "Namespaces, their policies and permissions", slices.Concat(namespaceVerbs(), antiAffinityVerbs(), namespaceBacklogVerbs(), policyVerbs(policy.NamespaceLevel))},
		{"topics", "Topics, partitions and subscriptions", topicVerbs()},
		{"topicPolicies", "The policies of one topic", policyVerbs(policy.TopicLevel)},
		{"schemas", "The schemas of a topic", schemaVerbs()},
		{"brokers", "A region's brokers", slices.Concat(brokerVerbs(), brokerSettingVerbs())},
		{"broker-stats", "The broker that answers", brokerStatsVerbs()},
		{"resource-quotas", "Pulsar's quotas for bundles, which are only stored", resourceQuotaVerbs()},
		{"ns-isolation-policy", "Pinning namespaces to brokers", isolationVerbs()},
	}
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
	return queryOption("force", "f", "force", boolValue, usage)
}

func clusterVerbs() []adminVerb {
	addresses := []adminOption{
		fieldOption("url", "", "serviceUrl", textValue, "its http:// address, for clients"),
		fieldOption("broker-url", "", "brokerServiceUrl", textValue, "its pulsar:// address, for clients").withExample("pulsar://127.0.0.1:6650"),
		fieldOption("url-secure", "", "serviceUrlTls", textValue, "its https:// address, for clients"),
		fieldOption("broker-url-secure", "", "brokerServiceUrlTls", textValue, "its pulsar+ssl:// address, for clients"),
		fieldOption("geo-addresses", "", "geoAddresses", listValue, "the host:port addresses that other regions dial"),
	}
	return []adminVerb{
		verb("list", "List the regions", "GET admin/v2/clusters"),
		verb("get CLUSTER", "Show a region's addresses", "GET "+clusterRoute),
		verb("create CLUSTER", "Add a region", "PUT "+clusterRoute, addresses...),
		verb("update CLUSTER", "Change a region's addresses", "POST "+clusterRoute, addresses...).withPrepare(mergeWithCurrent),
		verb("delete CLUSTER", "Remove a region that no tenant allows", "DELETE "+clusterRoute),
	}
}

func tenantVerbs() []adminVerb {
	const own = "geminga/v1/tenants/{TENANT}/"
	settings := []adminOption{
		fieldOption("admin-roles", "r", "adminRoles", listValue, "the roles that manage its namespaces").withExample("acme-ops"),
		fieldOption("allowed-clusters", "c", "allowedClusters", listValue, "the regions that may hold its data"),
	}
	allowAll := func(r *adminRequest) error {
		var regions []string
		err := r.server.Get(r.ctx, "admin/v2/clusters", &regions)
		if r.object()["allowedClusters"] == nil {
			r.object()["allowedClusters"] = regions
			return err
		}
		return nil
	}
	return slices.Concat([]adminVerb{
		verb("list", "List the tenants", "GET admin/v2/tenants"),
		verb("get TENANT", "Show a tenant's roles and regions", "GET "+tenantRoute),
		verb("create TENANT", "Add a tenant, by default allowed in every region", "PUT "+tenantRoute, settings...).withPrepare(allowAll),
		verb("update TENANT", "Change a tenant's roles or regions", "POST "+tenantRoute, settings...).withPrepare(mergeWithCurrent),
		verb("delete TENANT", "Delete a tenant", "DELETE "+tenantRoute, forceOption("delete its namespaces and topics too")),
		verb("get-issuer TENANT", "Show a tenant's own token issuer", "GET "+own+"issuer"),
		verb("set-issuer TENANT", "Take a tenant's tokens from an issuer of its own", "PUT "+own+"issuer",
			fieldOption("issuer", "", "issuer", textValue, "what the claim iss must be").required("https://login.acme.example"),
			fieldOption("audience", "", "audience", textValue, "what the claim aud must include"),
			fieldOption("role-claim", "", "roleClaim", textValue, "the claim that holds the role (default sub)"),
			fieldOption("public-key-file", "", "publicKey", fileValue, "a PEM file with its key").withExample("acme.pem"),
			fieldOption("jwks-url", "", "jwksUrl", textValue, "the https:// address of its keys")),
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
	role := pathOption("role", "r", "role", textValue, "the role").required("billing")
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
	key := pathOption("key", "k", "key", textValue, "the property's name").required("owner")
	bundle := pathOption("bundle", "b", "bundle", textValue, "the bundle's range")
	allBundles := func(r *adminRequest) error {
		r.path = strings.Replace(r.path, "{bundle}/", "", 1)
		return nil
	}
	return append(permissionVerbs("NAMESPACE", n),
		verb("list TENANT", "List a tenant's namespaces", "GET admin/v2/namespaces/{TENANT}"),
		verb("topics NAMESPACE", "List a namespace's topics", "GET "+n+"/topics"),
		verb("policies NAMESPACE", "Show all of a namespace's policies", "GET "+n),
		verb("create NAMESPACE", "Add a namespace", "PUT "+n,
			fieldOption("clusters", "c", "replication_clusters", listValue, "the regions that copy its messages to each other (default this one alone)"),
			fieldOption("bundles", "b", "bundles.numBundles", intValue, "how many bundles it starts with")),
		verb("delete NAMESPACE", "Delete a namespace in every region", "DELETE "+n, forceOption("delete its topics too")),
		verb("bundles NAMESPACE", "Show a namespace's bundles", "GET "+n+"/bundles"),
		verb("unload NAMESPACE", "Have a bundle, or all of them, placed afresh", "PUT "+n+"/{bundle}/unload", bundle).withPrepare(allBundles),
		verb("split-bundle NAMESPACE", "Halve a bundle", "PUT "+n+"/{bundle}/split", bundle.required("0x00000000_0x40000000"),
			queryOption("unload", "u", "unload", boolValue, "has no effect: both halves are always placed afresh")),
		verb("get-clusters NAMESPACE", "List the regions that copy its messages to each other", "GET "+n+"/replication"),
		verb("set-clusters NAMESPACE", "Set the regions that copy its messages to each other", "POST "+n+"/replication", regions),
		verb("get-allowed-clusters NAMESPACE", "List the regions that serve it", "GET "+n+"/allowedClusters"),
		verb("set-allowed-clusters NAMESPACE", "Set the regions that serve it", "POST "+n+"/allowedClusters", regions),
		verb("get-properties NAMESPACE", "Show its properties", "GET "+n+"/properties"),
		verb("set-properties NAMESPACE", "Set some properties", "PUT "+n+"/properties", bodyOption("properties", "p", pairsValue, "the properties").required("owner=billing")),
		verb("clear-properties NAMESPACE", "Remove all its properties", "DELETE "+n+"/properties"),
		verb("get-property NAMESPACE", "Show a property", "GET "+n+"/property/{key}", key),
		verb("set-property NAMESPACE", "Set a property", "PUT "+n+"/property/{key}/{value}", key, pathOption("value", "v", "value", textValue, "its value").required("billing")),
		verb("remove-property NAMESPACE", "Remove a property", "DELETE "+n+"/property/{key}", key),
		verb("subscription-permission NAMESPACE", "Show which roles may use each subscription", "GET "+n+"/permissions/subscription"),
		verb("grant-subscription-permission NAMESPACE", "Keep a subscription for some roles", "POST "+n+"/permissions/subscription/{subscription}",
			subscription, bodyOption("roles", "", listValue, "the roles").required("billing")),
		verb("revoke-subscription-permission NAMESPACE", "Take a role off a subscription", "DELETE "+n+"/permissions/{subscription}/{role}",
			subscription, pathOption("role", "r", "role", textValue, "the role").required("billing")),
	)
}

func topicVerbs() []adminVerb {
	const t = topicRoute
	partitions := fieldOption("partitions", "p", "partitions", intValue, "how many partitions").required("4")
	evict := forceOption("close its clients first")
	return slices.Concat(permissionVerbs("TOPIC", t), messageVerbs(), replicatedVerbs(), policyVerbsOfTopics(), []adminVerb{
		verb("list NAMESPACE", "List a namespace's topics and partitions", "GET admin/v2/namespaces/{NAMESPACE}/topics",
			queryOption("topic-domain", "", "mode", domainValue, "only the persistent or the non-persistent ones").withDefault("all")),
		verb("list-partitioned-topics NAMESPACE", "List a namespace's partitioned topics", "GET admin/v2/persistent/{NAMESPACE}/partitioned"),
		verb("create TOPIC", "Add a topic", "PUT "+t, bodyOption("metadata", "m", pairsValue, "its properties")),
		verb("create-partitioned-topic TOPIC", "Add a partitioned topic", "PUT "+t+"/partitions", partitions, fieldOption("metadata", "m", "properties", pairsValue, "its properties")),
		verb("update-partitioned-topic TOPIC", "Raise the number of partitions", "POST "+t+"/partitions", partitions),
		verb("get-partitioned-topic-metadata TOPIC", "Show the number of partitions", "GET "+t+"/partitions"),
		verb("stats TOPIC", "Show a topic's traffic, clients and backlogs", "GET "+t+"/stats"),
		verb("stats-internal TOPIC", "Show a topic's ledgers and cursors", "GET "+t+"/internalStats"),
		verb("info-internal TOPIC", "Show a topic's ledgers and cursors, in brief", "GET "+t+"/internal-info"),
		verb("partitioned-stats TOPIC", "Show the stats of all partitions together", "GET "+t+"/partitioned-stats",
			queryOption("per-partition", "", "perPartition", boolValue, "show each partition too").withDefault("false")),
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
			queryOption("replicated", "r", "replicated", boolValue, "have its acks reach the other regions")),
		verb("unsubscribe TOPIC", "Delete a subscription", "DELETE "+t+"/subscription/{subscription}", subscription, evict),
		verb("get-properties TOPIC", "Show a topic's properties", "GET "+t+"/properties"),
		verb("update-properties TOPIC", "Set some properties", "PUT "+t+"/properties", bodyOption("property", "p", pairsValue, "the properties").required("owner=billing")),
		verb("remove-properties TOPIC", "Remove a property", "DELETE "+t+"/properties", queryOption("key", "k", "key", textValue, "its name").required("owner")),
		verb("delete TOPIC", "Delete a topic, here and where it is replicated", "DELETE "+t, evict),
		verb("delete-partitioned-topic TOPIC", "Delete a partitioned topic, here and where it is replicated", "DELETE "+t+"/partitions", evict),
	})
}

func brokerVerbs() []adminVerb {
	return []adminVerb{
		verb("list CLUSTER", "List a region's brokers", "GET admin/v2/brokers/{CLUSTER}"),
		verb("namespaces CLUSTER", "Show the bundles that a broker owns", "GET admin/v2/brokers/{CLUSTER}/{broker}/ownedNamespaces",
			pathOption("url", "u", "broker", textValue, "the broker, as the list of brokers shows it").required("127.0.0.1:8080")),
		verb("healthcheck", "Check the node that answers", "GET admin/v2/brokers/health"),
		verb("version", "Show the version of the node that answers", "GET admin/v2/brokers/version"),
	}
}

func isolationVerbs() []adminVerb {
	return []adminVerb{
		verb("list CLUSTER", "Show a region's isolation policies", "GET "+isolationRoute),
		verb("brokers CLUSTER", "Show which policy names each broker", "GET "+isolationRoute+"/brokers"),
		verb("get CLUSTER POLICY", "Show an isolation policy", "GET "+isolationRoute+"/{POLICY}"),
		verb("set CLUSTER POLICY", "Make or replace an isolation policy", "POST "+isolationRoute+"/{POLICY}",
			fieldOption("namespaces", "", "namespaces", listValue, "patterns for the namespaces").required("'acme/.*'"),
			fieldOption("primary", "", "primary", listValue, "patterns for the names of the brokers that serve them").required("'us-west-[12]'"),
			fieldOption("secondary", "", "secondary", listValue, "patterns for the brokers that stand in"),
			fieldOption("auto-failover-policy-type", "", "auto_failover_policy.policy_type", oneOf("min_available"), "when they stand in"),
			fieldOption("auto-failover-policy-params", "", "auto_failover_policy.parameters", pairsValue, "min_limit=N: while fewer primary brokers are up")),
		verb("delete CLUSTER POLICY", "Remove an isolation policy", "DELETE "+isolationRoute+"/{POLICY}"),
	}
}

func replicatedVerbs() []adminVerb {
	const status = topicRoute + "/subscription/{subscription}/replicatedSubscriptionStatus"
	either := func(r *adminRequest) error {
		if r.body == nil {
			return cli.Usagef("set-replicated-subscription-status needs --enable or --disable")
		}
		return nil
	}
	return []adminVerb{
		verb("get-replicated-subscription-status TOPIC", "Show whether a subscription's acks reach other regions", "GET "+status, subscription),
		verb("set-replicated-subscription-status TOPIC", "Start or stop replicating a subscription, in every region", "POST "+status,
			bodyOption("enable", "e", boolValue, "turn replication on").withExample("true"),
			bodyOption("disable", "d", boolValueMeaning(false), "turn replication off"), subscription).withPrepare(either),
	}
}
