package broker_test

import (
	"encoding/json"
	"net/http"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/broker"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/policy"
)

func TestASubscriberLearnsWhoChangedAPolicy(t *testing.T) {
	r := startRegion(t, func(o *broker.Options) {
		o.Auth = must(auth.New(auth.Settings{ClientCertificates: true, AnonymousRole: "alice"}, o.Logger))
		t.Cleanup(o.Auth.Close)
	})
	check(t, r.options.Catalog.Tenants.Update(t.Context(), policy.Tenant{Name: "public", Regions: []string{"test"}, AdminRoles: []string{"alice"}}))
	r.http(http.MethodPut, topics+"orders")
	// None of this holds for the events.
	hostile := policy.Policies{
		AutoTopicCreation: &policy.AutoTopicCreation{}, AutoSubscriptionCreation: new(false), MaxTopics: new(1), MaxMessageSize: new(10),
		BacklogSize: &policy.BacklogQuota{Size: 1, Action: policy.RefuseProducers},
	}
	check(t, r.options.Catalog.Namespaces.SetPolicies(t.Context(), public, hostile.Values()))
	audit := r.consumer(pulsar.ConsumerOptions{Topic: "__change_events"})

	r.http(http.MethodPost, topics+"orders/messageTTL?messageTTL=60")
	r.http(http.MethodPost, topics+"orders/messageTTL?messageTTL=90")
	r.http(http.MethodDelete, topics+"orders")
	var got []string
	for _, message := range r.receive(audit, 3) {
		var event struct{ ActionType, ChangedBy string }
		check(t, json.Unmarshal(message.Payload(), &event))
		got = append(got, event.ActionType+" "+event.ChangedBy)
	}
	same(t, got, []string{"INSERT alice", "UPDATE alice", "DELETE alice"})
}
