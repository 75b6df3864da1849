package policy

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/jackson"
)

// This file has each policy's form in Pulsar's JSON, and the values that it may have. Programs written for Pulsar
// compare some of these error texts in full, which is why they are terse.

// codec converts between a field of Policies, of type F, and W, which has the shape of Pulsar's JSON.
type codec[F, W any] struct {
	encode  func(F) *W // nil if the field is not set
	decode  func(W) (F, error)
	pointTo func(value any) F // for a default
}

// convertingCodec is the codec of a pointer field.
func convertingCodec[T, W any](show func(T) W, parse func(W) (T, error)) codec[*T, W] {
	return codec[*T, W]{
		encode: func(value *T) *W {
			if value == nil {
				return nil
			}
			return new(show(*value))
		},
		decode: func(given W) (*T, error) {
			value, err := parse(given)
			return &value, err
		},
		pointTo: func(value any) *T { return new(value.(T)) },
	}
}

// plainCodec is the codec of a type that has Pulsar's shape already.
func plainCodec[T any](check func(T) error) codec[*T, T] {
	return convertingCodec(func(value T) T { return value }, func(value T) (T, error) { return value, check(value) })
}

// unmarshal reads a stored value or, if strict, an admin's. That may set no key that it does not know: a typing error
// would otherwise set a limit to 0.
func unmarshal[W any](name string, data []byte, into *W, strict bool) (err error) {
	var unknown []string
	if strict && jackson.IsBlank(data, into) {
		return errcode.Malformed.Errorf("the value of %s is blank", name)
	}
	if strict {
		unknown, err = jackson.Unmarshal(data, into)
	} else {
		err = json.Unmarshal(data, into)
	}
	if err == nil && len(unknown) > 0 {
		err = fmt.Errorf("unknown field %q", unknown[0])
	}
	if err == nil {
		return nil
	}
	problem := strings.TrimPrefix(err.Error(), "json: ")
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		problem = fmt.Sprintf("%s cannot be a JSON %s", cmp.Or(mismatch.Field, "it"), mismatch.Value)
	}
	return errcode.Malformed.Errorf("the value of %s cannot be read: %.200s", name, problem)
}

func anyValue[T any](T) error { return nil }

// errNegative is reported after the policy's name.
var errNegative = errors.New("must be 0 or more")

func notNegative[N int32 | int64](n N) error {
	if n < 0 {
		return errNegative
	}
	return nil
}

var boolCodec = plainCodec(anyValue[bool])

var countCodec = convertingCodec(
	func(n int) int32 { return int32(min(n, math.MaxInt32)) },
	func(n int32) (int, error) { return int(n), notNegative(n) })

func durationCodec(unit time.Duration, negative string) codec[*time.Duration, int64] {
	return convertingCodec(func(d time.Duration) int64 { return ceilUnits(d, unit) }, func(n int64) (time.Duration, error) {
		d, err := durationOf(n, unit)
		return d, cmp.Or(require(n >= 0, "%s", negative), err)
	})
}

func thresholdCodec(name string) codec[*int64, int64] {
	return plainCodec(func(n int64) error { return require(n >= -1, "Invalid value for %s", name) })
}

func require(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return errcode.Invalid.Errorf(format, args...)
}

// durationOf refuses what would overflow into a short time.
func durationOf(n int64, unit time.Duration) (time.Duration, error) {
	most := int64(math.MaxInt64 / unit)
	return time.Duration(n) * unit, require(-most <= n && n <= most, "%d times %v is more than 292 years: use 0 for no limit", n, unit)
}

// ceilUnits rounds up, because 0 would be no limit.
func ceilUnits(d, unit time.Duration) int64 {
	if d%unit > 0 {
		return int64(d/unit) + 1
	}
	return int64(d / unit)
}

// Pulsar has the status 400 for what these two checks refuse, and 412 for most others.

func (r Retention) check() error {
	return errcode.Malformed.Wrap(cmp.Or(
		require(r.Minutes >= -1 && r.Megabytes >= -1, "a retention limit cannot be below -1, which means no limit"),
		require((r.Minutes == 0) == (r.Megabytes == 0), "a retention limit of 0 keeps nothing, whatever the other is: use -1 for no limit, or 0 for both")))
}

func (p Persistence) check() error {
	const most = 5
	return errcode.Malformed.Wrap(cmp.Or(
		require(p.Ensemble >= p.WriteQuorum && p.WriteQuorum >= p.AckQuorum && p.AckQuorum >= 0,
			"persistence needs bookkeeperEnsemble >= bookkeeperWriteQuorum >= bookkeeperAckQuorum >= 0, not %d, %d and %d", p.Ensemble, p.WriteQuorum, p.AckQuorum),
		require(p.Ensemble <= most, "bookkeeperEnsemble can be at most %d, not %d", most, p.Ensemble),
		require(p.MarkDeleteRate >= 0, "managedLedgerMaxMarkDeleteRate must be 0 or more")))
}

var regionListCodec = codec[[]string, []string]{
	encode: func(regions []string) *[]string {
		if len(regions) == 0 {
			return nil
		}
		return &regions
	},
	decode: func(regions []string) ([]string, error) {
		return sortedSet(regions), cmp.Or(checkStringList("regions", regions),
			require(len(regions) > 0, "a topic's replication list cannot be empty: name this region alone to copy nothing, or remove the list"))
	},
}

type backlogQuotaData struct {
	Limit     *int64      `json:"limit,omitempty"` // the older name of limitSize
	LimitSize int64       `json:"limitSize"`
	LimitTime int64       `json:"limitTime"`
	Policy    QuotaAction `json:"policy"`
}

func quotaData(q BacklogQuota) backlogQuotaData {
	return backlogQuotaData{LimitSize: q.Size, LimitTime: ceilUnits(q.Age, time.Second), Policy: q.Action}
}

// A quota heeds only the limit of its own type, so one with only the other would do nothing.
func sizeQuota(d backlogQuotaData) (BacklogQuota, error) {
	q, err := d.quota()
	return q, cmp.Or(err, require(q.Size != 0 || q.Age <= 0, "this quota needs limitSize: for limitTime, add ?backlogQuotaType=message_age"))
}

func ageQuota(d backlogQuotaData) (BacklogQuota, error) {
	q, err := d.quota()
	return q, cmp.Or(err, require(q.Age != 0 || q.Size <= 0, "a quota of the type message_age needs limitTime"))
}

func (d backlogQuotaData) quota() (BacklogQuota, error) {
	if d.Limit != nil {
		d.LimitSize = cmp.Or(d.LimitSize, *d.Limit)
	}
	actions := d.Policy.Constants()
	age, err := durationOf(d.LimitTime, time.Second)
	return BacklogQuota{Size: d.LimitSize, Age: age, Action: d.Policy}, cmp.Or(err,
		errcode.Malformed.Wrap(require(slices.Contains(actions, string(d.Policy)), "the policy of a backlog quota is one of %v, not %.100q", actions, d.Policy)),
		require(d.LimitSize >= -1 && d.LimitTime >= -1, "a backlog limit cannot be below -1, which means no limit"))
}

func (r Rate) check() error {
	return require(r.Messages >= -1 && r.Bytes >= -1, "a rate cannot be below -1, which means no limit")
}

type publishRateData struct {
	Messages int64 `json:"publishThrottlingRateInMsg"`
	Bytes    int64 `json:"publishThrottlingRateInByte"`
}

var publishRateCodec = convertingCodec(
	func(r Rate) publishRateData { return publishRateData{r.Messages, r.Bytes} },
	func(d publishRateData) (Rate, error) {
		r := Rate{Messages: d.Messages, Bytes: d.Bytes}
		return r, r.check()
	})

type dispatchRateData struct {
	Messages int64 `json:"dispatchThrottlingRateInMsg"`
	Bytes    int64 `json:"dispatchThrottlingRateInByte"`
	Period   int64 `json:"ratePeriodInSecond"`
	Relative bool  `json:"relativeToPublishRate"`
}

var dispatchRateCodec = convertingCodec(
	func(r Rate) dispatchRateData {
		return dispatchRateData{Messages: r.Messages, Bytes: r.Bytes, Period: max(ceilUnits(r.Period, time.Second), 1), Relative: r.Relative}
	},
	func(d dispatchRateData) (Rate, error) {
		period, err := durationOf(d.Period, time.Second)
		r := Rate{Messages: d.Messages, Bytes: d.Bytes, Period: period, Relative: d.Relative}
		return r, cmp.Or(err, r.check(), require(d.Period >= 0, "ratePeriodInSecond cannot be negative"))
	})

func (s SubscribeRate) check() error {
	return cmp.Or(
		require(s.Times >= -1, "a rate cannot be below -1, which means no limit"),
		require(s.Seconds > 0 || s.Seconds == 0 && s.Times <= 0, "ratePeriodInSecond must be 1 or more"))
}

type delayedDeliveryData struct {
	Active   bool    `json:"active"`
	Tick     float64 `json:"tickTime"` // Go's admin client may send a fraction
	MaxDelay int64   `json:"maxDeliveryDelayInMillis"`
	// GoMaxDelay is what Go's admin client calls it.
	GoMaxDelay int64 `json:"maxDelayInMillis,omitempty"`
}

var delayedDeliveryCodec = convertingCodec(
	func(d DelayedDelivery) delayedDeliveryData {
		limit := ceilUnits(d.MaxDelay, time.Millisecond)
		return delayedDeliveryData{d.Active, float64(ceilUnits(d.Tick, time.Millisecond)), limit, limit}
	},
	func(d delayedDeliveryData) (DelayedDelivery, error) {
		const longestTick = 24 * time.Hour
		limit, err := durationOf(cmp.Or(d.MaxDelay, d.GoMaxDelay), time.Millisecond)
		return DelayedDelivery{Active: d.Active, Tick: time.Duration(math.Ceil(d.Tick)) * time.Millisecond, MaxDelay: limit}, cmp.Or(err,
			require(0 <= d.Tick && d.Tick <= float64(longestTick.Milliseconds()), "tickTime must be from 0 to %d milliseconds", longestTick.Milliseconds()),
			require(limit >= 0, "maxDeliveryDelayInMillis must be 0 or more"))
	})

type autoTopicCreationData struct {
	Allow      bool   `json:"allowAutoTopicCreation"`
	Type       string `json:"topicType"`
	Partitions *int   `json:"defaultNumPartitions,omitempty"`
}

var autoTopicCreationCodec = convertingCodec(
	func(a AutoTopicCreation) autoTopicCreationData {
		if a.Partitions > 0 {
			return autoTopicCreationData{a.Allow, "partitioned", &a.Partitions}
		}
		return autoTopicCreationData{a.Allow, "non-partitioned", nil}
	},
	func(d autoTopicCreationData) (AutoTopicCreation, error) {
		const bad = "Invalid configuration for autoTopicCreationOverride. the detail is "
		a := AutoTopicCreation{Allow: d.Allow}
		switch partitioned := strings.EqualFold(d.Type, "partitioned"); {
		case partitioned && d.Partitions != nil && *d.Partitions > 0:
			a.Partitions = *d.Partitions
			return a, checkPartitions(a.Partitions)
		case !d.Allow:
			return a, nil
		case partitioned && d.Partitions == nil:
			return a, errcode.Invalid.Errorf(bad + "[defaultNumPartitions] cannot be null when the type is partitioned.")
		case partitioned:
			return a, errcode.Invalid.Errorf(bad + "[defaultNumPartitions] cannot be less than 1 for partition type.")
		case !strings.EqualFold(d.Type, "non-partitioned"):
			return a, errcode.Invalid.Errorf(bad+"Unknown topic type [%.100s]: use partitioned or non-partitioned", d.Type)
		}
		return a, require(d.Partitions == nil, bad+"[defaultNumPartitions] is not allowed to be set when the type is non-partition.")
	})

// subscriptionTypes are in the order of their numbers in the protocol.
var subscriptionTypes = []string{"Exclusive", "Shared", "Failover", "Key_Shared"}

// subscriptionTypesCodec takes an empty list for no policy, which is how Pulsar reads it.
var subscriptionTypesCodec = codec[[]string, []subscriptionType]{
	encode: func(types []string) *[]subscriptionType {
		if len(types) == 0 {
			return nil
		}
		var shown []subscriptionType
		for _, name := range types {
			shown = append(shown, subscriptionType(name))
		}
		return &shown
	},
	decode: func(given []subscriptionType) (types []string, _ error) {
		for _, name := range given {
			if !slices.Contains(subscriptionTypes, string(name)) {
				return nil, errcode.Invalid.Errorf("a subscription type is one of %v, not %.100q", subscriptionTypes, name)
			}
			types = append(types, string(name))
		}
		return sortedSet(types), nil
	},
}

type subscriptionType string

func (subscriptionType) Constants() []string { return subscriptionTypes }

type autoSubscriptionCreationData struct {
	Allow bool `json:"allowAutoSubscriptionCreation"`
}

var autoSubscriptionCreationCodec = convertingCodec(
	func(allow bool) autoSubscriptionCreationData { return autoSubscriptionCreationData{allow} },
	func(d autoSubscriptionCreationData) (bool, error) { return d.Allow, nil })

const (
	whenNoSubscriptions = "delete_when_no_subscriptions"
	whenCaughtUp        = "delete_when_subscriptions_caught_up"
)

type deleteMode string

func (deleteMode) Constants() []string { return []string{whenNoSubscriptions, whenCaughtUp} }

type inactiveTopicsData struct {
	Mode    deleteMode `json:"inactiveTopicDeleteMode"`
	Seconds int64      `json:"maxInactiveDurationSeconds"`
	Delete  bool       `json:"deleteWhileInactive"`
}

var inactiveTopicsCodec = convertingCodec(
	func(i InactiveTopics) inactiveTopicsData {
		d := inactiveTopicsData{whenNoSubscriptions, ceilUnits(i.After, time.Second), i.Delete}
		if i.CaughtUp {
			d.Mode = whenCaughtUp
		}
		return d
	},
	func(d inactiveTopicsData) (InactiveTopics, error) {
		after, err := durationOf(d.Seconds, time.Second)
		return InactiveTopics{Delete: d.Delete, After: after, CaughtUp: d.Mode == whenCaughtUp}, cmp.Or(err,
			require(d.Mode == "" || d.Mode == whenNoSubscriptions || d.Mode == whenCaughtUp,
				"inactiveTopicDeleteMode is %s or %s, not %.100q", whenNoSubscriptions, whenCaughtUp, d.Mode),
			require(d.Seconds > 0 || d.Seconds == 0 && !d.Delete, "maxInactiveDurationSeconds must be 1 or more"))
	})

func (settings Offload) check() error {
	for key, value := range settings {
		if strings.Contains(strings.ToLower(key), "secret") && value != nil && value != "" {
			return errcode.Invalid.Errorf("leave out %.100s: nothing is offloaded, and whoever may read the policy would see it", key)
		}
	}
	return nil
}
