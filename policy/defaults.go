package policy

import (
	"context"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
)

// Pulsar's dynamic configuration changes a broker's settings while it runs. Here it changes the defaults
// of policies, in one region.
const dynamicSettingPrefix = "setting/"

// A dynamicSetting reads and changes a default, as text. Its set reports whether the text was valid.
type dynamicSetting struct {
	get func(*Policies) string
	set func(*Policies, string) bool
	// lenient accepts an invalid value, as programs written for Pulsar expect. The default then applies.
	lenient bool
}

var dynamicSettings = map[string]dynamicSetting{
	"allowAutoTopicCreation":        boolSetting(func(p *Policies) *bool { return &p.AutoTopicCreation.Allow }),
	"allowAutoSubscriptionCreation": boolSetting(func(p *Policies) *bool { return p.AutoSubscriptionCreation }),
	"brokerDeduplicationEnabled":    boolSetting(func(p *Policies) *bool { return p.Deduplication }),

	"brokerDeleteInactiveTopicsEnabled":                    boolSetting(func(p *Policies) *bool { return &p.InactiveTopics.Delete }),
	"brokerDeleteInactiveTopicsMaxInactiveDurationSeconds": numberSetting(1, time.Second, func(p *Policies) *time.Duration { return &p.InactiveTopics.After }),
	"ttlDurationDefaultInSeconds":                          numberSetting(0, time.Second, func(p *Policies) *time.Duration { return p.MessageTTL }),

	"maxProducersPerTopic":              limitSetting(func(p *Policies) *int { return p.MaxProducers }),
	"maxConsumersPerTopic":              limitSetting(func(p *Policies) *int { return p.MaxConsumers }),
	"maxConsumersPerSubscription":       limitSetting(func(p *Policies) *int { return p.MaxConsumersPerSubscription }),
	"maxSubscriptionsPerTopic":          limitSetting(func(p *Policies) *int { return p.MaxSubscriptions }),
	"maxTopicsPerNamespace":             limitSetting(func(p *Policies) *int { return p.MaxTopics }),
	"maxUnackedMessagesPerConsumer":     limitSetting(func(p *Policies) *int { return p.MaxUnackedPerConsumer }),
	"maxUnackedMessagesPerSubscription": limitSetting(func(p *Policies) *int { return p.MaxUnackedPerSubscription }),

	"maxPublishRatePerTopicInMessages":            rateSetting(func(p *Policies) *int64 { return &ensureRate(&p.PublishRate).Messages }),
	"maxPublishRatePerTopicInBytes":               rateSetting(func(p *Policies) *int64 { return &ensureRate(&p.PublishRate).Bytes }),
	"dispatchThrottlingRatePerTopicInMsg":         rateSetting(func(p *Policies) *int64 { return &ensureRate(&p.DispatchRate).Messages }),
	"dispatchThrottlingRatePerTopicInByte":        rateSetting(func(p *Policies) *int64 { return &ensureRate(&p.DispatchRate).Bytes }),
	"dispatchThrottlingRatePerSubscriptionInMsg":  rateSetting(func(p *Policies) *int64 { return &ensureRate(&p.SubscriptionDispatchRate).Messages }),
	"dispatchThrottlingRatePerSubscriptionInByte": rateSetting(func(p *Policies) *int64 { return &ensureRate(&p.SubscriptionDispatchRate).Bytes }),
	"dispatchThrottlingRatePerReplicatorInMsg":    rateSetting(func(p *Policies) *int64 { return &ensureRate(&p.ReplicatorDispatchRate).Messages }),
	"dispatchThrottlingRatePerReplicatorInByte":   rateSetting(func(p *Policies) *int64 { return &ensureRate(&p.ReplicatorDispatchRate).Bytes }),
}

func ensureRate(rate **Rate) *Rate {
	if *rate == nil {
		*rate = &Rate{}
	}
	return *rate
}

func boolSetting(field func(*Policies) *bool) dynamicSetting {
	return dynamicSetting{
		lenient: true,
		get:     func(p *Policies) string { return strconv.FormatBool(*field(p)) },
		set: func(p *Policies, text string) bool {
			on := strings.EqualFold(text, "true")
			if !on && !strings.EqualFold(text, "false") {
				return false
			}
			*field(p) = on
			return true
		},
	}
}

func numberSetting[N ~int | ~int64](least int64, unit N, field func(*Policies) *N) dynamicSetting {
	return dynamicSetting{
		get: func(p *Policies) string { return strconv.FormatInt(int64(*field(p)/unit), 10) },
		set: func(p *Policies, text string) bool {
			n, err := strconv.ParseInt(text, 10, 64)
			if err != nil || n < least || n > math.MaxInt64/int64(unit) {
				return false
			}
			*field(p) = N(n) * unit
			return true
		},
	}
}

func limitSetting(field func(*Policies) *int) dynamicSetting { return numberSetting(0, 1, field) }

func rateSetting(field func(*Policies) *int64) dynamicSetting { return numberSetting(-1, 1, field) }

// Defaults says what holds where a policy is not set: the levels above a topic, down to this region's dynamic settings.
type Defaults struct {
	store      *store
	tenants    *Tenants
	namespaces *Namespaces
}

// Inherited returns what holds for a topic that sets nothing: the namespace's policies, then the
// tenant's, then the region's defaults. Properties describe their owner alone, so it has none.
func (ds *Defaults) Inherited(name names.Namespace) Policies {
	n, _ := ds.namespaces.Get(name)
	n.Properties = nil
	var tenant Policies
	if t, _ := ds.tenants.Get(name.Tenant); t.MessageTTL > 0 {
		tenant.MessageTTL = &t.MessageTTL
	}
	n.SchemaStrategy = new(n.Strategy())
	return n.Or(tenant).Or(ds.Region())
}

func (ds *Defaults) overrides() map[string]string {
	r, _ := ds.store.Find(regionPath(ds.store.region))
	return fieldsUnder[string](r, dynamicSettingPrefix)
}

// Settings returns the values that an admin has given this region's settings, and the value in force of every one.
func (ds *Defaults) Settings() (given, inForce map[string]string) {
	given, inForce = ds.overrides(), map[string]string{}
	p := ds.Region()
	for name, setting := range dynamicSettings {
		inForce[name] = setting.get(&p)
	}
	return given, inForce
}

// Region returns the built-in defaults, with this region's changes.
func (ds *Defaults) Region() Policies {
	p := defaults()
	for name, text := range ds.overrides() {
		if setting, known := dynamicSettings[name]; known { // a newer binary may have set others
			setting.set(&p, text)
		}
	}
	return p
}

// Set changes one of this region's settings, or with nil returns it to its default.
func (ds *Defaults) Set(ctx context.Context, name string, value *string) error {
	setting, known := dynamicSettings[name]
	settings := FieldSet{ds.store, regionPath(ds.store.region), dynamicSettingPrefix}
	switch {
	case !known:
		return errcode.Invalid.Errorf("%.200q is no dynamic setting: those are %s", name, strings.Join(slices.Sorted(maps.Keys(dynamicSettings)), ", "))
	case value == nil:
		return settings.Set(ctx, name, nil)
	case !setting.set(new(defaults()), *value) && !setting.lenient:
		return errcode.Invalid.Errorf("%s cannot be %.100q: it takes a whole number, such as 100", name, *value)
	}
	return settings.Set(ctx, name, *value)
}
