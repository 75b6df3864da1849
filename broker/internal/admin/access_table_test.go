package admin_test

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/broker/internal/admin"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/policy"
)

// audience has a letter for each caller who is let in: nobody, a stranger (who administers another
// tenant), the tenant's user, its admin, and a superuser (root).
type audience string

const (
	forAll       audience = "nsuar"
	forAnyRole   audience = "suar"
	forAnyAdmin  audience = "sar" // each sees its own tenant
	forUsers     audience = "uar"
	forAdmins    audience = "ar"
	forSuperuser audience = "r"
)

const (
	atCluster   = "/admin/v2/clusters/{cluster}"
	atNamespace = "/admin/v2/namespaces/{tenant}/{namespace}"
	atTopic     = "/admin/v2/persistent/{tenant}/{namespace}/{topic}"
	atTenant    = "/geminga/v1/tenants/{tenant}"
)

// routeAudiences has every route: each method with each ending of the path. "." is the path alone. A policy that it
// leaves out is held to its declaration.
var routeAudiences = []struct {
	who                    audience
	methods, path, endings string
}{
	{forAll, "GET", "/admin/v2/brokers", "health ready"},
	{forAnyRole, "GET", "/admin/v2", "clusters brokers/version"},
	{forAnyAdmin, "GET", "", "metrics admin/v2/tenants geminga/v1/ledgers"},
	{forAnyAdmin, "GET", "/geminga/v1", "ledgers/{ledger} changes"},
	{forSuperuser, "GET", "/geminga/v1", "ledgers/{ledger}/verify orphans"},

	{forSuperuser, "GET", "/debug/pprof", "{profile}"},
	{forSuperuser, "GET PUT POST DELETE", atCluster, "."},
	{forSuperuser, "GET", atCluster + "/namespaceIsolationPolicies", ". brokers brokers/{broker}"},
	{forSuperuser, "GET POST DELETE", atCluster + "/namespaceIsolationPolicies", "{policy}"},
	{forSuperuser, "GET", "/admin/v2/brokers", ". {cluster} {cluster}/{broker}/ownedNamespaces"},
	{forSuperuser, "GET", "/admin/v2/brokers", "leaderBroker internal-configuration backlog-quota-check configuration configuration/values configuration/runtime"},
	{forSuperuser, "POST", "/admin/v2/brokers/configuration", "{setting}/{value}"},
	{forSuperuser, "DELETE", "/admin/v2/brokers/configuration", "{setting}"},
	{forSuperuser, "GET", "/admin/v2/broker-stats", "metrics topics load-report mbeans"},
	{forAnyRole, "GET", "/admin/v2/broker-stats", "allocator-stats/{allocator} bookieops broker-resource-availability/{tenant}/{namespace}"},
	{forAnyRole, "GET", "/admin/v2", "clusters/{cluster}/migrate metadata/migration/status namespaces/{tenant}/{namespace}/scanOffloadedLedgers"},
	{forAnyRole, "POST", "/admin/v2", "clusters/{cluster}/migrate metadata/migration/start namespaces/{tenant}/{namespace}/migration"},
	{forSuperuser, "GET", "/admin/v2", "bookies/all bookies/racks-info resourcegroups"},
	{forSuperuser, "GET POST DELETE", "/admin/v2/bookies/racks-info", "{bookie}"},
	{forSuperuser, "GET PUT DELETE", "/admin/v2/resourcegroups", "{group}"},
	{forSuperuser, "POST", "/admin/v2", "brokers/shutdown namespaces/{tenant}/{namespace}/resourcegroup/{group}"},
	{forAnyAdmin, "POST", "/admin/v2/namespaces", "grantPermissionsOnTopics revokePermissionsOnTopics"},
	{forAdmins, "GET", atNamespace, "{bundle}/topicHashPositions"},
	{forSuperuser, "GET POST", "/admin/v2", "clusters/{cluster}/peers resource-quotas"},
	{forSuperuser, "GET", atCluster, "failureDomains"},
	{forSuperuser, "GET POST DELETE", "/admin/v2", "clusters/{cluster}/failureDomains/{domain} resource-quotas/{tenant}/{namespace}/{bundle}"},
	{forAnyAdmin, "GET", "/admin/v2/namespaces/{cluster}", "antiAffinity/{group}"},
	{forSuperuser, "GET", "/geminga/v1", "conflicts regions nodes lag"},
	{forSuperuser, "GET", "/geminga/v1", "status"},
	{forSuperuser, "GET POST", "/geminga/v1", "upgrade"},
	{forAnyRole, "GET", "/geminga/v1", "caller namespaces topics"},
	{forAdmins, "GET", "/geminga/v1/topics/persistent/{tenant}/{namespace}/{topic}", "policies history"},
	{forUsers, "GET", "/geminga/v1/topics/persistent/{tenant}/{namespace}/{topic}", "messages subscription/{subscription}/messages"},
	{forSuperuser, "GET", "/geminga/v1/regions/{cluster}", "retirement"},
	{forSuperuser, "POST", "/geminga/v1/regions/{cluster}", "retirement"},
	{forSuperuser, "DELETE", "/geminga/v1/regions/{cluster}", "retirement"},
	{forSuperuser, "DELETE", "/geminga/v1/nodes/{node}", ". drain"},
	{forSuperuser, "POST", "/geminga/v1/nodes/{node}", "drain"},

	{forAdmins, "GET", "/admin/v2", "tenants/{tenant} namespaces/{tenant}"},
	{forSuperuser, "PUT POST DELETE", "/admin/v2/tenants/{tenant}", "."},
	{forAdmins, "GET", atTenant, "storageQuota bandwidth messageTTL"},
	{forSuperuser, "POST DELETE", atTenant, "storageQuota bandwidth messageTTL"},
	{forAdmins, "GET PUT DELETE", atTenant, "issuer"},
	{forAdmins, "GET POST", "/geminga/v1/failover/{tenant}/{namespace}", "."},
	{forUsers, "GET", "/geminga/v1/failover/{tenant}/{namespace}", "serviceUrl"},

	{forUsers, "GET", atNamespace, "topics"},
	{forUsers, "GET", "/admin/v2/persistent/{tenant}/{namespace}", ". partitioned"},
	{forAdmins, "GET", atNamespace, `bundles backlogQuotaMap permissions permissions/subscription property/{key} persistence/bookieAffinity`},
	{forAdmins, "GET POST DELETE", atNamespace, "publishRate dispatchRate subscriptionDispatchRate replicatorDispatchRate"},
	{forAdmins, "GET POST DELETE", atNamespace, "subscribeRate deduplicationSnapshotInterval antiAffinity"},
	{forSuperuser, "POST DELETE", atNamespace, "persistence/bookieAffinity"},
	{forSuperuser, "PUT", atNamespace, "unload {bundle}/unload {bundle}/split"},
	{forAdmins, "GET PUT DELETE", atNamespace, ". properties compactionThreshold offloadThreshold offloadThresholdInSeconds offloadDeletionLagMs"},
	{forAdmins, "GET POST", atNamespace, "replication allowedClusters subscriptionAuthMode"},
	{forAdmins, "GET POST DELETE", atNamespace, `retention messageTTL deduplication persistence maxProducersPerTopic maxConsumersPerTopic
		maxConsumersPerSubscription maxSubscriptionsPerTopic maxTopicsPerNamespace remoteAcks autoFailover maxMessageSize maxUnackedMessagesPerConsumer
		maxUnackedMessagesPerSubscription autoTopicCreation autoSubscriptionCreation inactiveTopicPolicies subscriptionExpirationTime offloadPolicies
		delayedDelivery messageTTLFromDueTime encryptionRequired`},
	{forAdmins, "POST DELETE", atNamespace, "backlogQuota permissions/{role}"},
	{forAdmins, "POST", atNamespace, "permissions/subscription/{subscription}"},
	{forAdmins, "PUT", atNamespace, "property/{key}/{value}"},
	{forAdmins, "DELETE", atNamespace, "permissions/{subscription}/{role} property/{key} removeOffloadPolicies"},

	{forUsers, "GET", "/admin/v2/schemas/{tenant}/{namespace}/{topic}", "schema schema/{version} schemas metadata"},
	{forUsers, "POST", "/admin/v2/schemas/{tenant}/{namespace}/{topic}", "version compatibility"},
	{forAdmins, "POST DELETE", "/admin/v2/schemas/{tenant}/{namespace}/{topic}", "schema"},
	{forAdmins, "GET PUT DELETE", atNamespace, "schemaCompatibilityStrategy schemaAutoUpdateCompatibilityStrategy"},
	{forAdmins, "GET POST DELETE", atNamespace, "isAllowAutoUpdateSchema schemaValidationEnforced"},
	{forAdmins, "GET PUT DELETE", atTopic, "schemaCompatibilityStrategy"},
	{forAdmins, "GET POST DELETE", atTopic, "isAllowAutoUpdateSchema schemaValidationEnforced"},

	{forUsers, "GET", "/lookup/v2/topic/persistent/{tenant}/{namespace}/{topic}", ". bundle"},
	{forUsers, "GET", atTopic, "partitions stats internalStats partitioned-stats partitioned-internalStats subscriptions"},
	{forUsers, "PUT DELETE", atTopic, "subscription/{subscription}"},
	{forUsers, "GET POST", atTopic, "subscription/{subscription}/replicatedSubscriptionStatus"},
	{forAdmins, "GET", atTopic, "permissions backlogQuotaMap internal-info lostEntries"},
	{forAdmins, "POST", atTopic, "lostEntries"},
	{forAdmins, "GET POST DELETE", atTopic, "subscribeRate deduplicationSnapshotInterval"},
	{forUsers, "GET", atTopic, "subscription/{subscription}/position/{count} ledger/{ledger}/entry/{entry} examinemessage messageid/{time} lastMessageId entries"},
	{forUsers, "POST", atTopic + "/subscription/{subscription}", "skip/{count} skip_all expireMessages expireMessages/{seconds} resetcursor resetcursor/{time}"},
	{forAdmins, "POST", atTopic, "terminate terminate/partitions all_subscription/expireMessages/{seconds}"},
	{forUsers, "GET", atTopic, "backlog getMessageIdByIndex"},
	{forUsers, "PUT", atTopic, "backlogSize"},
	{forUsers, "POST", atTopic, "subscription/{subscription}/analyzeBacklog"},
	{forUsers, "GET PUT", atTopic, "subscription/{subscription}/properties"},
	{forUsers, "GET", "/admin/v2/non-persistent/{tenant}/{namespace}", "{bundle}"},
	{forAdmins, "POST", atTopic, "trim createMissedPartitions"},
	{forAdmins, "DELETE", atTopic, "policies"},
	{forAdmins, "GET POST DELETE", atTopic, "entryFilters {subscription}/dispatchRate"},
	{forAdmins, "GET POST DELETE", atNamespace, "entryFilters"},
	{forAdmins, "GET PUT DELETE", atTopic, "shadowTopics"},
	{forAdmins, "DELETE", atTopic, "truncate"},
	{forAdmins, "POST", atNamespace, "clearBacklog clearBacklog/{subscription} unsubscribe/{subscription}"},
	{forAdmins, "POST", atNamespace + "/{bundle}", "clearBacklog clearBacklog/{subscription} unsubscribe/{subscription}"},
	{forAdmins, "PUT", atTopic, "unload"},
	{forUsers, "GET", "/ws/v2", `producer/persistent/{tenant}/{namespace}/{topic} reader/persistent/{tenant}/{namespace}/{topic}
		consumer/persistent/{tenant}/{namespace}/{topic}/{subscription}`},
	{forUsers, "GET", atTopic, "compaction"},
	{forAdmins, "PUT DELETE", atTopic, ". compaction"},
	{forAdmins, "PUT POST DELETE", atTopic, "partitions"},
	{forAdmins, "GET PUT DELETE", atTopic, "properties"},
	{forAdmins, "POST DELETE", atTopic, "backlogQuota permissions/{role}"},
	{forAdmins, "GET POST DELETE", atTopic, `compactionThreshold retention messageTTL deduplicationEnabled persistence replication publishRate dispatchRate
		subscriptionDispatchRate replicatorDispatchRate maxProducers maxConsumers maxConsumersPerSubscription maxSubscriptionsPerTopic
		remoteAcks maxMessageSize maxUnackedMessagesOnConsumer maxUnackedMessagesOnSubscription autoSubscriptionCreation inactiveTopicPolicies
		subscriptionExpirationTime offloadPolicies delayedDelivery messageTTLFromDueTime encryptionRequired`},
}

// commandAnswer is what the tenant's callers get for a command, and what a stranger does. Each has first
// tried to attach a producer and a consumer. Where there is no answer, a PONG shows that.
type commandAnswer struct {
	body          proto.Message
	own, stranger string
}

var commandAnswers = map[pb.Kind]commandAnswer{
	pb.Kind_PING:          {nil, "PONG", "PONG"},
	pb.Kind_PONG:          {nil, "PONG", "PONG"},
	pb.Kind_AUTH_RESPONSE: {&pb.Challenge{}, "closed", "closed"},

	pb.Kind_LOOKUP:                  {&pb.Lookup{Topic: new(guardedOrders)}, "LOOKUP_RESPONSE", "AUTHORIZATION_ERROR"},
	pb.Kind_PARTITIONED_METADATA:    {&pb.Partitions{Topic: new(guardedOrders)}, "PARTITIONED_METADATA_RESPONSE", "AUTHORIZATION_ERROR"},
	pb.Kind_GET_TOPICS_OF_NAMESPACE: {&pb.ListTopics{Namespace: new("acme/shop")}, "GET_TOPICS_OF_NAMESPACE_RESPONSE", "AUTHORIZATION_ERROR"},
	pb.Kind_WATCH_TOPIC_LIST:        {&pb.Watch{Namespace: new("acme/shop")}, "WATCH_TOPIC_LIST_SUCCESS", "AUTHORIZATION_ERROR"},
	pb.Kind_WATCH_TOPIC_LIST_CLOSE:  {&pb.Watch{}, "SUCCESS", "SUCCESS"},

	pb.Kind_SCALABLE_TOPIC_LOOKUP: {&pb.LayoutLookup{Session: sole, Topic: new(guardedOrders)}, "SCALABLE_TOPIC_UPDATE", "AUTHORIZATION_ERROR"},
	pb.Kind_SCALABLE_TOPIC_CLOSE:  {&pb.LayoutLookup{Session: sole}, "PONG", "PONG"},
	pb.Kind_SCALABLE_TOPIC_SUBSCRIBE: {
		&pb.JoinGroup{Request: sole, Consumer: sole, Topic: new(guardedOrders), Group: new("s"), Name: new("c")},
		"SCALABLE_TOPIC_SUBSCRIBE_RESPONSE", "AUTHORIZATION_ERROR",
	},
	pb.Kind_SCALABLE_TOPIC_UNSUBSCRIBE: {&pb.LeaveGroup{Request: sole, Consumer: sole}, "SUCCESS", "SUCCESS"},

	pb.Kind_PRODUCER:       {producing(guardedOrders), "PRODUCER_SUCCESS", "AUTHORIZATION_ERROR"},
	pb.Kind_SEND:           {&pb.Send{Producer: sole, Sequence: sole}, "SEND_RECEIPT", "PONG"},
	pb.Kind_CLOSE_PRODUCER: {&pb.ClientRequest{Client: sole}, "SUCCESS", "SUCCESS"},

	pb.Kind_GET_OR_CREATE_SCHEMA: {&pb.DeclareSchema{Topic: new(guardedOrders)}, "GET_OR_CREATE_SCHEMA_RESPONSE", "AUTHORIZATION_ERROR"},
	pb.Kind_GET_SCHEMA:           {&pb.GetSchema{Topic: new(guardedOrders)}, "TOPIC_NOT_FOUND", "AUTHORIZATION_ERROR"},

	pb.Kind_SUBSCRIBE: {subscribing(guardedOrders, "s"), "SUCCESS", "AUTHORIZATION_ERROR"},
	pb.Kind_FLOW:      {&pb.Flow{Consumer: sole, Permits: new(uint32(1))}, "MESSAGE", "PONG"},
	pb.Kind_ACK:       {&pb.Ack{Consumer: sole, Request: sole}, "ACK_RESPONSE", "CONSUMER_NOT_FOUND"},
	pb.Kind_REDELIVER_UNACKNOWLEDGED_MESSAGES: {&pb.Redeliver{Consumer: sole}, "PONG", "PONG"},
	pb.Kind_SEEK:                {&pb.Seek{Consumer: sole, PublishTime: new(int64(0))}, "CLOSE_CONSUMER", "CONSUMER_NOT_FOUND"},
	pb.Kind_GET_LAST_MESSAGE_ID: {&pb.ClientRequest{Client: sole}, "GET_LAST_MESSAGE_ID_RESPONSE", "CONSUMER_NOT_FOUND"},
	pb.Kind_CONSUMER_STATS:      {&pb.ConsumerStats{Consumer: sole}, "CONSUMER_STATS_RESPONSE", "CONSUMER_NOT_FOUND"},
	pb.Kind_UNSUBSCRIBE:         {&pb.Unsubscribe{Consumer: sole}, "SUCCESS", "CONSUMER_NOT_FOUND"},
	pb.Kind_CLOSE_CONSUMER:      {&pb.ClientRequest{Client: sole}, "SUCCESS", "SUCCESS"},
}

// refusedCommands get the same answer whoever sends them: they are not built, or not a client's to send.
var refusedCommands = map[string]string{
	"NOT_ALLOWED": `TC_CLIENT_CONNECT_REQUEST NEW_TXN WATCH_SCALABLE_TOPICS WATCH_TC_ASSIGNMENTS
		ADD_PARTITION_TO_TXN ADD_SUBSCRIPTION_TO_TXN END_TXN END_TXN_ON_PARTITION END_TXN_ON_SUBSCRIPTION`,
	"PONG": `WATCH_SCALABLE_TOPICS_CLOSE WATCH_TC_ASSIGNMENTS_CLOSE`,
	"closed": `CONNECT CONNECTED SUCCESS ERROR AUTH_CHALLENGE PARTITIONED_METADATA_RESPONSE LOOKUP_RESPONSE GET_TOPICS_OF_NAMESPACE_RESPONSE
		WATCH_TOPIC_LIST_SUCCESS WATCH_TOPIC_UPDATE TOPIC_MIGRATED SEND_RECEIPT SEND_ERROR PRODUCER_SUCCESS MESSAGE CONSUMER_STATS_RESPONSE
		REACHED_END_OF_TOPIC GET_LAST_MESSAGE_ID_RESPONSE ACTIVE_CONSUMER_CHANGE ACK_RESPONSE GET_SCHEMA_RESPONSE GET_OR_CREATE_SCHEMA_RESPONSE
		NEW_TXN_RESPONSE ADD_PARTITION_TO_TXN_RESPONSE ADD_SUBSCRIPTION_TO_TXN_RESPONSE END_TXN_RESPONSE END_TXN_ON_PARTITION_RESPONSE
		END_TXN_ON_SUBSCRIPTION_RESPONSE TC_CLIENT_CONNECT_RESPONSE SCALABLE_TOPIC_UPDATE SCALABLE_TOPIC_SUBSCRIBE_RESPONSE
		SCALABLE_TOPIC_ASSIGNMENT_UPDATE WATCH_SCALABLE_TOPICS_UPDATE WATCH_TC_ASSIGNMENTS_UPDATE`,
}

type walker struct {
	letter, name, token string
}

func TestEveryRouteAndCommandAsEveryCaller(t *testing.T) {
	t.Parallel()
	g := startGuarded(t, 1, 0)
	// Another tenant can give its own tokens any role's name.
	g.do("root", "POST /admin/v2/tenants/rival", `{"allowedClusters": ["a"], "adminRoles": ["rival-admin", "root", "acme-admin"]}`)
	rivals := g.ownIssuer("rival", "rival")
	callers := []walker{
		{"n", "nobody", ""},
		{"s", "another tenant's admin", g.token("rival-admin")},
		{"s", "another tenant's root", rivals("root")},
		{"s", "another tenant's acme-admin", rivals("acme-admin")},
		{"u", "the tenant's user", g.token("user")},
		{"a", "the tenant's admin", g.token("acme-admin")},
		{"r", "a superuser", g.token("root")},
	}
	g.do("root", "PUT "+guardedTopics+"orders", "") // keeps the namespace and the tenant from being deleted
	g.do("root", "PUT "+guardedTopics+"orders/subscription/keeper", "")
	must(t, g.publish(g.client("user"), guardedOrders))
	walkCommands(g, append(callers, walker{"s", "another tenant's user", rivals("user")}))
	walkRoutes(g, callers)
}

// olderForm writes a route as Pulsar's first API has it.
func olderForm(route string) string {
	if strings.Contains(route, " /geminga/") || strings.Contains(route, "/v2/bookies") || strings.Contains(route, "/v2/resourcegroups") {
		return route
	}
	return strings.NewReplacer("/admin/v2/tenants", "/admin/properties", "/admin/v2/", "/admin/", "/ws/v2/", "/ws/", "/lookup/v2/topic/", "/lookup/v2/destination/",
		"{tenant}/{namespace}", "{tenant}/global/{namespace}").Replace(route)
}

// declaredAudiences returns the routes of every policy, and who may call them by its declaration.
func declaredAudiences() map[string]audience {
	audiences := map[string]audience{}
	for level, at := range map[policy.Level]string{policy.NamespaceLevel: atNamespace, policy.TopicLevel: atTopic} {
		for _, spec := range policy.Specs(level) {
			path, writers := " "+at+"/"+spec.Path, forAdmins
			if spec.SuperuserOnly {
				writers = forSuperuser
			}
			audiences[spec.SetMethod+path], audiences[http.MethodDelete+path] = writers, writers
			if spec.QuotaType == "" { // the quotas are read all together
				audiences[http.MethodGet+path] = forAdmins
			}
		}
	}
	return audiences
}

func walkRoutes(g *guarded, callers []walker) {
	audiences := declaredAudiences()
	for _, row := range routeAudiences {
		for method := range strings.FieldsSeq(row.methods) {
			for ending := range strings.FieldsSeq(row.endings) {
				audiences[method+" "+strings.TrimSuffix(row.path+"/"+ending, "/.")] = row.who
			}
		}
	}
	named := strings.NewReplacer("{tenant}", "acme", "{namespace}", "shop", "{cluster}", "a", "{", "some-", "}", "")
	for _, route := range admin.Routes() {
		who, listed := audiences[route]
		delete(audiences, route)
		if !listed {
			g.t.Errorf("%s is missing from routeAudiences", route)
			continue
		}
		for _, form := range slices.Compact([]string{route, olderForm(route)}) {
			for _, caller := range callers {
				status, answer := g.call(caller.token, named.Replace(form), "{")
				want := 0
				if !strings.Contains(string(who), caller.letter) {
					want = cmp.Or(map[string]int{"n": http.StatusUnauthorized}[caller.letter], http.StatusForbidden)
				}
				if denied := status == http.StatusUnauthorized || status == http.StatusForbidden; status != want && (denied || want != 0) {
					g.t.Errorf("%s as %s: got %d %.200s", form, caller.name, status, answer)
				}
			}
		}
	}
	for route := range audiences {
		g.t.Errorf("%s is in routeAudiences, but is no route", route)
	}
}

func walkCommands(g *guarded, callers []walker) {
	answers := maps.Clone(commandAnswers)
	for answer, kinds := range refusedCommands {
		for name := range strings.FieldsSeq(kinds) {
			answers[pb.Kind(pb.Kind_value[name])] = commandAnswer{&pb.Request{}, answer, answer}
		}
	}
	for number := range pb.Kind_name {
		kind := pb.Kind(number)
		row, listed := answers[kind]
		if !listed {
			g.t.Errorf("%v is missing from commandAnswers", kind)
			continue
		}
		for _, caller := range callers {
			l, want := g.dial(), row.own
			l.send(pb.Kind_CONNECT, connectWith(auth.Token, caller.token))
			attached := []string{"PRODUCER_SUCCESS", "SUCCESS"}
			switch caller.letter {
			case "n":
				l.expect("AUTHENTICATION_ERROR")
				want = "closed"
			case "s":
				want, attached = row.stranger, []string{"AUTHORIZATION_ERROR", "AUTHORIZATION_ERROR"}
				fallthrough
			default:
				l.expect("CONNECTED")
			}
			if want != "closed" {
				l.send(pb.Kind_PRODUCER, producing(guardedOrders))
				l.expect(attached[0])
				l.send(pb.Kind_SUBSCRIBE, subscribing(guardedOrders, fmt.Sprint(kind, caller.letter)))
				l.expect(attached[1])
			}
			l.send(kind, row.body)
			if want == "PONG" && kind != pb.Kind_PING {
				l.send(pb.Kind_PING, nil)
			}
			if got := l.next(); got != want {
				g.t.Errorf("%v as %s: got %s, want %s", kind, caller.name, got, want)
			}
			l.socket.Close()
		}
	}
}
