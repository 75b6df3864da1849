package admin_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/admin"
	"github.com/apache/pulsar-client-go/pulsaradmin/pkg/utils"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

const (
	ordersTopic = "acme/shop/orders"
	shopEvents  = "acme/shop/__change_events"
)

func (r *region) topicPolicies(global bool) admin.TopicPolicies {
	policies, err := admin.TopicPoliciesOf(r.Client, global)
	must(r.t, err)
	return policies
}

// takesTwo reports whether a topic takes two producers at once.
func (r *region) takesTwo(topic string) bool {
	r.t.Helper()
	first, err := r.client().CreateProducer(pulsar.ProducerOptions{Topic: topic})
	must(r.t, err)
	defer first.Close()
	err = r.offer(topic, pulsar.ProducerMessage{})
	if err != nil && !strings.Contains(err.Error(), "maxProducers") {
		r.t.Fatal(err)
	}
	return err == nil
}

// events describes each of acme/shop's events in a line.
func (r *region) events() (lines []string) {
	r.t.Helper()
	for _, message := range r.messages(shopEvents) {
		var e struct {
			EventType, ActionType, Region string
			ReplicateTo                   []string
			TopicPoliciesEvent            struct {
				Domain, Tenant, Namespace, Topic string
				Policies                         json.RawMessage
			}
		}
		must(r.t, json.Unmarshal(message.Payload(), &e))
		about := e.TopicPoliciesEvent
		name := fmt.Sprintf("%s://%s/%s/%s", about.Domain, about.Tenant, about.Namespace, about.Topic)
		if e.ReplicateTo == nil {
			name = "__G__" + name
		}
		if e.EventType != "TOPIC_POLICY" || message.Key() != name {
			r.t.Errorf("the key %q goes with %s", message.Key(), message.Payload())
		}
		lines = append(lines, fmt.Sprintf("%s %s %s %v %s", e.Region, e.ActionType, about.Topic, e.ReplicateTo, about.Policies))
	}
	return lines
}

func (r *region) expectEvents(want ...string) {
	r.t.Helper()
	if got := r.events(); !slices.Equal(got, want) {
		r.t.Errorf("the events of %s are\n%s\nwant\n%s", r.self.Name, strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func TestEachPolicyCallMakesOneEvent(t *testing.T) {
	r, ctx, name := start(t, "a"), t.Context(), topicName(t, ordersTopic)
	local, global := r.topicPolicies(false), r.topicPolicies(true)
	refused(t, local.SetMaxProducers(ctx, name, 1), http.StatusNotFound)
	r.say(ordersTopic, "first")
	r.expect("GET "+orders+"/maxProducers", "", http.StatusNoContent, "")
	r.expect("GET "+orders+"/maxProducers?applied=true", "", http.StatusOK, "0")
	r.expect("POST "+orders+"/maxProducers", "-4", http.StatusPreconditionFailed, "")
	r.expect("POST "+orders+"/replication", `["a","z"]`, http.StatusForbidden, "allowedClusters")
	// Until a policy is set, the namespace has no such topic.
	r.expect("GET "+shop+"/topics?includeSystemTopic=true", "", http.StatusOK, `["persistent://acme/shop/orders"]`)

	must(t, local.SetMaxProducers(ctx, name, 1), local.SetMessageTTL(ctx, name, 60), global.SetMaxProducers(ctx, name, 2),
		local.RemoveMaxProducers(ctx, name), local.RemoveMessageTTL(ctx, name))
	r.expectEvents(
		`a INSERT orders [a] {"isGlobal":false,"maxProducersPerTopic":1}`,
		`a UPDATE orders [a] {"isGlobal":false,"maxProducersPerTopic":1,"messageTTL":60}`,
		`a INSERT orders [] {"isGlobal":true,"maxProducersPerTopic":2}`,
		`a UPDATE orders [a] {"isGlobal":false,"messageTTL":60}`,
		`a DELETE orders [a] {"isGlobal":false}`)

	const system = "/admin/v2/persistent/" + shopEvents
	if err := r.offer(shopEvents, pulsar.ProducerMessage{Payload: []byte("{}")}); err == nil {
		t.Error("a client has written an event")
	}
	r.expect("DELETE "+system+"?force=true", "", http.StatusMethodNotAllowed, "deleted only with")
	r.expect("POST "+system+"/messageTTL?messageTTL=1", "", http.StatusMethodNotAllowed, "none of its own")
	r.expect("GET "+shop+"/topics", "", http.StatusOK, `["persistent://acme/shop/orders"]`)
	r.expect("GET "+shop+"/topics?includeSystemTopic=true", "", http.StatusOK, shopEvents)

	// The events do not keep an empty namespace from being deleted, and go with it.
	r.do("DELETE "+orders, "")
	r.do("DELETE "+shop, "")
	r.do("PUT "+shop, "")
	r.expect("GET "+shop+"/topics?includeSystemTopic=true", "", http.StatusOK, "[]")
	r.expect("PUT "+system+"/partitions", "2", http.StatusMethodNotAllowed, "cannot have partitions")
	r.do("PUT "+orders, "")
	must(t, local.SetMaxProducers(ctx, name, 3))
	r.expectEvents(`a INSERT orders [a] {"isGlobal":false,"maxProducersPerTopic":3}`)
}

func TestTheNearestPolicyHolds(t *testing.T) {
	r, ctx, name := start(t, "a"), t.Context(), topicName(t, ordersTopic)
	local, global := r.topicPolicies(false), r.topicPolicies(true)
	r.do("PUT "+orders+"/partitions", "2")
	const partition = ordersTopic + "-partition-1"
	for _, step := range []struct {
		change  func()
		applied int
	}{
		{func() { r.do("POST "+shop+"/maxProducersPerTopic", "9") }, 9},
		{func() { must(t, global.SetMaxProducers(ctx, name, 1)) }, 1},
		{func() { must(t, local.SetMaxProducers(ctx, name, 8)) }, 8},
		{func() { r.do("PUT "+shop+"/unload", "") }, 8},
		{func() { must(t, local.RemoveMaxProducers(ctx, name)) }, 1},
		{func() { must(t, global.RemoveMaxProducers(ctx, name)) }, 9},
	} {
		step.change()
		got, err := local.GetMaxProducers(ctx, topicName(t, partition), true)
		if takes := r.takesTwo(partition); err != nil || *got != step.applied || takes != (step.applied > 1) {
			t.Fatalf("with %d to be applied, got %v, %v, and a second producer was taken: %t", step.applied, got, err, takes)
		}
	}
	refused(t, local.SetMaxProducers(ctx, topicName(t, partition), 1), http.StatusPreconditionFailed)
}

func TestStockAdminCallsReadBackWhatTheySet(t *testing.T) {
	r, ctx, name := start(t, "a"), t.Context(), topicName(t, ordersTopic)
	r.do("PUT "+orders, "")
	rate := utils.DispatchRateData{DispatchThrottlingRateInMsg: 5, DispatchThrottlingRateInByte: 6000, RatePeriodInSecond: 2}
	for _, global := range []bool{false, true} {
		p := r.topicPolicies(global)
		readsBack(t, name, 70, p.SetMessageTTL, p.GetMessageTTL, p.RemoveMessageTTL)
		readsBack(t, name, 2, p.SetMaxProducers, p.GetMaxProducers, p.RemoveMaxProducers)
		readsBack(t, name, 3, p.SetMaxConsumers, p.GetMaxConsumers, p.RemoveMaxConsumers)
		readsBack(t, name, 4, p.SetMaxConsumersPerSubscription, p.GetMaxConsumersPerSubscription, p.RemoveMaxConsumersPerSubscription)
		readsBack(t, name, 5, p.SetMaxSubscriptionsPerTopic, p.GetMaxSubscriptionsPerTopic, p.RemoveMaxSubscriptionsPerTopic)
		readsBack(t, name, 6, p.SetMaxUnackMessagesPerConsumer, p.GetMaxUnackMessagesPerConsumer, p.RemoveMaxUnackMessagesPerConsumer)
		readsBack(t, name, 7, p.SetMaxUnackMessagesPerSubscription, p.GetMaxUnackMessagesPerSubscription, p.RemoveMaxUnackMessagesPerSubscription)
		readsBack(t, name, true, p.SetDeduplicationStatus, p.GetDeduplicationStatus, p.RemoveDeduplicationStatus)
		readsBack(t, name, utils.NewRetentionPolicies(10, 20), p.SetRetention, p.GetRetention, p.RemoveRetention)
		readsBack(t, name, rate, p.SetDispatchRate, p.GetDispatchRate, p.RemoveDispatchRate)
		readsBack(t, name, rate, p.SetSubscriptionDispatchRate, p.GetSubscriptionDispatchRate, p.RemoveSubscriptionDispatchRate)
		readsBack(t, name, rate, p.SetReplicatorDispatchRate, p.GetReplicatorDispatchRate, p.RemoveReplicatorDispatchRate)
		readsBack(t, name, utils.PublishRateData{PublishThrottlingRateInMsg: 8, PublishThrottlingRateInByte: 900}, p.SetPublishRate, p.GetPublishRate, p.RemovePublishRate)
		readsBack(t, name, utils.PersistenceData{BookkeeperEnsemble: 1, BookkeeperWriteQuorum: 1, BookkeeperAckQuorum: 1}, p.SetPersistence, p.GetPersistence, p.RemovePersistence)
		readsBack(t, name, utils.NewInactiveTopicPolicies(new(utils.DeleteWhenNoSubscriptions), 600, true),
			p.SetInactiveTopicPolicies, p.GetInactiveTopicPolicies, p.RemoveInactiveTopicPolicies)
		readsBack(t, name, utils.AutoSubscriptionCreationOverride{}, p.SetAutoSubscriptionCreation, p.GetAutoSubscriptionCreation, p.RemoveAutoSubscriptionCreation)

		quota := utils.NewBacklogQuota(1000, -1, utils.ProducerException)
		must(t, p.SetBacklogQuota(ctx, name, quota, utils.DestinationStorage), p.SetReplicationClusters(ctx, name, []string{"b", "a"}))
		quotas, err := p.GetBacklogQuotaMap(ctx, name, false)
		must(t, err)
		regions, err := p.GetReplicationClusters(ctx, name, false)
		if err != nil || quotas[utils.DestinationStorage] != quota || !slices.Equal(regions, []string{"a", "b"}) {
			t.Errorf("got %v, %v, %v", quotas, regions, err)
		}
		must(t, p.RemoveBacklogQuota(ctx, name, utils.DestinationStorage), p.RemoveReplicationClusters(ctx, name))
	}
	must(t, r.Topics().UpdateProperties(name, map[string]string{"owner": "billing", "tier": "1"}), r.Topics().RemoveProperty(name, "tier"))
	r.expect("GET "+orders+"/properties", "", http.StatusOK, `{"owner":"billing"}`)
}

func readsBack[T any](t *testing.T, name utils.TopicName, value T,
	set func(context.Context, utils.TopicName, T) error,
	get func(context.Context, utils.TopicName, bool) (*T, error),
	remove func(context.Context, utils.TopicName) error,
) {
	t.Helper()
	must(t, set(t.Context(), name, value))
	if got, err := get(t.Context(), name, false); err != nil || !reflect.DeepEqual(got, &value) {
		t.Errorf("got %+v, %v; want %+v", got, err, value)
	}
	must(t, remove(t.Context(), name))
	if got, err := get(t.Context(), name, false); err != nil || got != nil {
		t.Errorf("once it was removed, got %+v, %v", got, err)
	}
}

func TestGlobalPoliciesReachEveryRegionThatServes(t *testing.T) {
	p := startPair(t)
	a, b := p.a, p.b
	// The namespace is not replicated, and b joins it late.
	a.do("POST "+shop+"/allowedClusters", `["a"]`)
	a.do("PUT "+orders, "")
	a.do("POST "+orders+"/maxProducers", "10")
	a.do("POST "+orders+"/maxProducers?isGlobal=true", "1")
	a.do("POST "+shop+"/allowedClusters", `["a","b"]`)
	b.await("GET "+orders+"/maxProducers?isGlobal=true", http.StatusOK, "1")
	b.expect("GET "+orders+"/maxProducers", "", http.StatusNoContent, "")
	if !a.takesTwo(ordersTopic) || b.takesTwo(ordersTopic) {
		t.Error("a is to take a second producer, and b is not")
	}
	b.expectEvents(`a INSERT orders [] {"isGlobal":true,"maxProducersPerTopic":1}`)

	p.cut()
	a.do("POST "+orders+"/maxSubscriptionsPerTopic?isGlobal=true", "7")
	a.do("POST "+orders+"/maxProducers?isGlobal=true", "2")
	b.do("POST "+orders+"/maxConsumers?isGlobal=true", "8")
	b.do("POST "+orders+"/maxProducers?isGlobal=true", "6")
	p.heal()
	for _, r := range []*region{a, b} {
		r.await("GET "+orders+"/maxSubscriptionsPerTopic?isGlobal=true", http.StatusOK, "7")
		r.await("GET "+orders+"/maxConsumers?isGlobal=true", http.StatusOK, "8")
		r.await("GET "+orders+"/maxProducers?isGlobal=true", http.StatusOK, "6")
		r.await("GET /geminga/v1/conflicts", http.StatusOK, `"subject":"persistent://acme/shop/orders","field":"maxProducersPerTopic","lost":{"value":"2","region":"a"`)
	}

	// A topic's own list has it replicated where its namespace is not.
	a.do("POST "+orders+"/replication?isGlobal=true", `["a","b"]`)
	a.say(ordersTopic, "copied")
	regiontest.Eventually(t, "b has the message", func() bool {
		return slices.ContainsFunc(b.messages(ordersTopic), func(m pulsar.Message) bool { return string(m.Payload()) == "copied" })
	})
}

func TestEveryBrokerFollowsPoliciesThroughTheDeathOfTheirOwner(t *testing.T) {
	all := startSeveral(t)
	all[0].do("PUT "+wide, `{"bundles":{"numBundles":12}}`)
	all[0].do("PUT "+wideOrders+"/partitions", "12")
	expectAll := func(through *region, takes bool) {
		t.Helper()
		for i := range 12 {
			if partition := fmt.Sprint("acme/wide/orders-partition-", i); through.takesTwo(partition) != takes {
				t.Fatalf("%s is to take a second producer: %t", partition, takes)
			}
		}
	}
	keeper := all[0].ownerOf("acme/wide/__change_events", all)
	first, second := all[(keeper+1)%3], all[(keeper+2)%3]
	expectAll(first, true)
	first.do("POST "+wideOrders+"/maxProducers", "1")
	expectAll(first, false)

	// Its topics come up elsewhere together with the events, and none may serve without them.
	all[keeper].crash()
	expectAll(second, false)
	second.do("POST "+wideOrders+"/maxProducers", "9")
	expectAll(second, true)
	first.expect("GET "+wideOrders+"/maxProducers", "", http.StatusOK, "9")
	if events := second.messages("acme/wide/__change_events"); len(events) != 2 {
		t.Errorf("got %d events", len(events))
	}
}
