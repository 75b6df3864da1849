package policy_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

func TestEveryPolicyIsStoredAndInherited(t *testing.T) {
	rate := func(n int64) *policy.Rate { return &policy.Rate{Messages: n, Bytes: -1, Period: 2 * time.Second} }
	all := policy.Policies{
		Retention: forever, MessageTTL: new(time.Minute), Deduplication: new(false), TopicReplication: both,
		BacklogSize:     &policy.BacklogQuota{Size: 1, Action: policy.HoldProducers},
		BacklogAge:      &policy.BacklogQuota{Age: time.Hour, Action: policy.EvictBacklog},
		Persistence:     &policy.Persistence{Ensemble: 3, WriteQuorum: 2, AckQuorum: 1},
		DelayedDelivery: &policy.DelayedDelivery{Active: true, Tick: time.Second, MaxDelay: time.Hour}, TTLFromDueTime: new(true),
		AutoFailover:       &policy.AutoFailover{Regions: both, AfterSeconds: 3},
		EncryptionRequired: new(true), CompactionThreshold: new(int64(9)),
		PublishRate: &policy.Rate{Bytes: 1}, DispatchRate: rate(2), SubscriptionDispatchRate: rate(3), ReplicatorDispatchRate: rate(4),
		MaxProducers: new(0), MaxConsumers: new(1), MaxConsumersPerSubscription: new(2), MaxSubscriptions: new(3), MaxTopics: new(4),
		MaxMessageSize: new(5), MaxUnackedPerConsumer: new(6), MaxUnackedPerSubscription: new(7),
		AutoTopicCreation: &policy.AutoTopicCreation{Allow: true, Partitions: 2}, AutoSubscriptionCreation: new(false),
		InactiveTopics: &policy.InactiveTopics{Delete: true, After: time.Second, CaughtUp: true}, SubscriptionExpiry: new(time.Hour),
		SchemaStrategy: new(policy.Backward), LegacySchemaStrategy: new("Forward"), AutoUpdateSchema: new(false), SchemaRequired: new(true),
		SubscribeRate: &policy.SubscribeRate{Times: 1, Seconds: 2}, DeduplicationSnapshotInterval: new(8), AntiAffinityGroup: new("g"),
		BookieAffinity: &policy.BookieAffinity{Primary: "n1"}, Properties: map[string]string{"a/b": ""}, SubscriptionRates: map[string]policy.Rate{"a/b": *rate(5)},
		Offload: &policy.Offload{"driver": "none"}, OffloadThresholdBytes: new(int64(1)), OffloadThresholdSeconds: new(int64(2)), OffloadDeletionLag: new(int64(3)),
	}
	// A policy that is not named above takes the example in its declaration.
	examples := policy.Values{}
	for _, spec := range slices.Concat(policy.Specs(policy.NamespaceLevel), policy.Specs(policy.TopicLevel)) {
		examples[spec.Name] = json.RawMessage(spec.Example)
	}
	for field, value := range reflect.ValueOf(&all).Elem().Fields() {
		if value.IsNil() {
			value.Set(reflect.ValueOf(examples.Policies()).FieldByIndex(field.Index))
		}
		if value.IsNil() {
			t.Errorf("no declaration's example sets %s", field.Name)
		}
	}
	for how, got := range map[string]policy.Policies{"stored": all.Values().Policies(), "inherited": policy.Policies{}.Or(all), "kept": all.Or(policy.Policies{MaxProducers: new(9)})} {
		if !reflect.DeepEqual(got, all) {
			t.Errorf("%s: got %s", how, got.Values())
		}
	}
}

func TestValuesOfANewerBinaryAreRead(t *testing.T) {
	p := policy.Values{"future": json.RawMessage("1"), "retention": json.RawMessage(`{"retentionTimeInMinutes":-1,"retentionSizeInMB":-1,"more":1}`)}.Policies()
	if !reflect.DeepEqual(p, policy.Policies{Retention: forever}) {
		t.Errorf("got %s", p.Values())
	}
}

func TestTheFirstLevelThatIsSetWins(t *testing.T) {
	ctx, c := t.Context(), seedRecord(t, "a")
	for _, step := range []struct {
		change func() error
		want   time.Duration
	}{
		{func() error { return nil }, 0},
		{func() error { return c.Tenants.SetLimit(ctx, "acme", policy.DefaultTTL, 60) }, time.Minute},
		{func() error {
			return c.Namespaces.SetPolicies(ctx, shop, policy.Policies{MessageTTL: new(time.Duration)}.Values())
		}, 0},
		{func() error { return c.Namespaces.SetPolicies(ctx, shop, policy.Values{"messageTTL": nil}) }, time.Minute},
	} {
		must(t, step.change())
		if got := *c.Defaults.Inherited(shop).MessageTTL; got != step.want {
			t.Fatalf("the TTL is %v, want %v", got, step.want)
		}
	}
}

func TestRemovedPropertiesCannotPileUpWithoutBound(t *testing.T) {
	ctx, c := t.Context(), seedRecord(t, "a")
	var err error
	for round := 0; err == nil && round < 20; round++ {
		set, remove := policy.Values{}, policy.Values{}
		for i := range 100 {
			name := fmt.Sprintf("%s%d-%0500d", policy.PropertyPrefix, round, i)
			set[name], remove[name] = json.RawMessage(`""`), nil
		}
		err = errors.Join(c.Namespaces.SetPolicies(ctx, shop, set), c.Namespaces.SetPolicies(ctx, shop, remove))
	}
	if errcode.Of(err) != errcode.Invalid {
		t.Fatalf("got %v", err)
	}
	must(t, c.Namespaces.Delete(ctx, shop))
}

func TestIsolation(t *testing.T) {
	ctx, c := t.Context(), seedRecord(t, "a")
	other := names.Namespace{Tenant: "acme", Name: "shop2"}
	if got := c.Isolation.Of(shop); got.Brokers != nil || got.Bookies != nil {
		t.Fatalf("got %+v", got)
	}
	must(t, c.Isolation.Set(ctx, "b", "elsewhere", &policy.IsolationPolicy{Namespaces: []string{".*"}, Primary: []string{"n9"}}),
		c.Isolation.Set(ctx, "a", "own", &policy.IsolationPolicy{
			Namespaces: []string{"acme/shop"}, Primary: []string{"n1|n2"}, Secondary: []string{"n3"}, MinAvailable: map[string]string{"min_limit": "2"},
		}),
		c.Namespaces.SetPolicies(ctx, shop, policy.Policies{BookieAffinity: &policy.BookieAffinity{Primary: "n2, n3", Secondary: "n1."}}.Values()))
	nodes := []string{"n1", "n2", "n3", "n10"}
	for _, test := range []struct {
		name     names.Namespace
		up, want []string
	}{
		{shop, nodes, nodes[:2]},
		{shop, nodes[1:], nodes[1:3]},
		{other, nodes, nodes[2:]},
	} {
		isolation := c.Isolation.Of(test.name)
		if got := slices.DeleteFunc(slices.Clone(test.up), func(node string) bool { return !isolation.MayOwn(node, test.up) }); !slices.Equal(got, test.want) {
			t.Errorf("of %v, %s may be served by %v, want %v", test.up, test.name, got, test.want)
		}
	}
	if may := c.Isolation.Of(shop).Bookies; may("n1") || !may("n2") || !may("n3") || !may("n10") {
		t.Error("the bookies are not those of the two groups")
	}
}
