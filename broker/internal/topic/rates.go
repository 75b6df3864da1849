package topic

import (
	"math"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/throttle"
	"github.com/geminga-mq/geminga/policy"
)

// inboundRate is what a topic takes in a second, copies included.
type inboundRate struct{ messages, bytes float64 }

func (t *Topic) inboundRate(now time.Time) inboundRate {
	own := t.in.Read(now)
	in := inboundRate{own.MessageRate, own.ByteRate}
	for _, peer := range t.replicationStats(now) {
		in.messages, in.bytes = in.messages+peer.MsgRateIn, in.bytes+peer.MsgThroughputIn
	}
	return in
}

// absolute returns what a rate allows at this inbound rate.
func (in inboundRate) absolute(rate policy.Rate) policy.Rate {
	raised := func(limit int64, perSecond float64) int64 {
		if limit <= 0 || !rate.Relative {
			return limit
		}
		return limit + int64(min(perSecond*max(rate.Period, time.Second).Seconds(), float64((math.MaxInt64-limit)/2)))
	}
	return policy.Rate{Messages: raised(rate.Messages, in.messages), Bytes: raised(rate.Bytes, in.bytes), Period: rate.Period}
}

func (in inboundRate) limit(rate policy.Rate) throttle.Limit {
	rate = in.absolute(rate)
	return throttle.Limit{Messages: rate.Messages, Bytes: rate.Bytes, Period: rate.Period}
}

// dispatchRates are the policies that may be relative to the inbound rate.
type dispatchRates struct{ topic, subscription, replicator policy.Rate }

func (d dispatchRates) relative() bool {
	return d.topic.Relative || d.subscription.Relative || d.replicator.Relative
}

// updateRelativeRates brings the rates that are relative up to date.
func (t *Topic) updateRelativeRates(now time.Time) {
	if !t.rules.Load().rates.relative() {
		return
	}
	t.scanHandle.MarkActive()
	t.policyMu.Lock()
	defer t.policyMu.Unlock()
	r := t.rules.Load()
	if t.isClosed() {
		return
	}
	in, limits := t.inboundRate(now), r.subscription
	t.dispatchRate.Set(in.limit(r.rates.topic))
	t.replica.SetRate(new(in.absolute(r.rates.replicator)).PerSecond())
	limits.Rate = in.limit(r.rates.subscription)
	for _, sub := range *t.subsSnapshot.Load() {
		sub.SetLimits(limits)
	}
}
