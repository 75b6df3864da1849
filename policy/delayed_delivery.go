package policy

import (
	"cmp"
	"math"
	"time"
)

// DelayedDelivery says how Shared and Key_Shared subscriptions treat a message with a delivery time.
type DelayedDelivery struct {
	Active   bool          // otherwise it is delivered at once
	Tick     time.Duration // how late it may be
	MaxDelay time.Duration // beyond which it is refused; 0 is no limit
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
