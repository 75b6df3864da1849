// Package throttle holds traffic to a rate in messages and bytes. Traffic is paid
// for after it has passed, so an entry larger than the whole allowance still gets
// through, and what follows it waits the longer.
package throttle

import (
	"cmp"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

const (
	// Pauses are long enough for a batch of work to build up at high rates, and
	// short enough for a change of limit to be noticed.
	shortestPause = 5 * time.Millisecond
	longestPause  = 100 * time.Millisecond
)

// Limit is what may pass in a period, and so also the largest burst. An amount
// that is not positive is no limit.
type Limit struct {
	Messages, Bytes int64
	Period          time.Duration // a second if zero
}

// Throttle applies a Limit. It has no timer, and with no limit it takes no lock.
// The zero Throttle has no limit.
type Throttle struct {
	limited atomic.Bool

	mu              sync.Mutex
	messages, bytes bucket
	shared          *Throttle // see Within
	// Since Demand was last called.
	passedMessages, passedBytes int64
	heldBack                    bool
	pauses                      Pauses
}

// Set changes the limit. Debt is carried over, and paid off at the new rate.
func (t *Throttle) Set(l Limit) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now, period := time.Now(), cmp.Or(l.Period, time.Second)
	t.messages.set(now, l.Messages, period)
	t.bytes.set(now, l.Bytes, period)
	t.noteLimited()
}

// Within has the traffic also pass a throttle that it shares with others, or with nil no longer. Unlike a Chain, that can
// change while traffic passes.
func (t *Throttle) Within(shared *Throttle) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.shared = shared
	t.noteLimited()
}

func (t *Throttle) noteLimited() {
	t.limited.Store(t.messages.limiter != nil || t.bytes.limiter != nil || t.shared != nil)
}

// Demand is what would pass in a second if it could.
type Demand struct{ Messages, Bytes int64 }

// Demand makes its estimate from the time since it was last called, and leaves room to grow.
func (t *Throttle) Demand(elapsed time.Duration) Demand {
	t.mu.Lock()
	defer t.mu.Unlock()
	demand := Demand{Unbounded, Unbounded}
	if !t.heldBack {
		factor := 1.25 / max(elapsed, time.Millisecond).Seconds()
		demand = Demand{int64(math.Ceil(factor * float64(t.passedMessages))), int64(factor * float64(t.passedBytes))}
	}
	t.passedMessages, t.passedBytes, t.heldBack = 0, 0, false
	return demand
}

// Pauses counts how often each limit of a throttle has held traffic back.
type Pauses struct{ ForMessages, ForBytes uint32 }

func (t *Throttle) Pauses() Pauses {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.pauses
}

func (t *Throttle) pause() time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	forMessages, forBytes := t.messages.shortfall(now), t.bytes.shortfall(now)
	if forMessages > 0 {
		t.pauses.ForMessages++
	}
	if forBytes > 0 {
		t.pauses.ForBytes++
	}
	seconds := max(forMessages, forBytes)
	if seconds <= 0 && t.shared != nil {
		return Chain{t.shared}.Pause()
	}
	if seconds <= 0 {
		return 0
	}
	t.heldBack = true
	return max(shortestPause, time.Duration(min(seconds, longestPause.Seconds())*float64(time.Second)))
}

func (t *Throttle) spend(messages, bytes int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	t.messages.spend(now, messages)
	t.bytes.spend(now, bytes)
	t.passedMessages, t.passedBytes = t.passedMessages+messages, t.passedBytes+bytes
	if t.shared != nil {
		Chain{t.shared}.Spend(messages, bytes)
	}
}

// Chain is the throttles that the same traffic must all pass.
type Chain []*Throttle

// Pause returns zero if more may pass now, or else when to ask again.
func (c Chain) Pause() time.Duration {
	for _, t := range c {
		if t.limited.Load() {
			if pause := t.pause(); pause > 0 {
				return pause
			}
		}
	}
	return 0
}

// Spend pays for what has passed.
func (c Chain) Spend(messages, bytes int64) {
	for _, t := range c {
		if t.limited.Load() {
			t.spend(messages, bytes)
		}
	}
}

// bucket is a token bucket that can go into debt. Without a limiter it is no limit.
type bucket struct{ limiter *rate.Limiter }

func (b *bucket) set(now time.Time, amount int64, period time.Duration) {
	perSecond, burst := rate.Limit(float64(amount)/period.Seconds()), int(min(amount, math.MaxInt))
	switch {
	case amount <= 0:
		b.limiter = nil
	case b.limiter == nil:
		b.limiter = rate.NewLimiter(perSecond, burst)
	default:
		b.limiter.SetLimitAt(now, perSecond)
		b.limiter.SetBurstAt(now, burst)
	}
}

// shortfall returns the seconds until there is a token, which are negative if there are more.
func (b *bucket) shortfall(now time.Time) float64 {
	if b.limiter == nil {
		return 0
	}
	return (1 - b.limiter.TokensAt(now)) / float64(b.limiter.Limit())
}

func (b *bucket) spend(now time.Time, amount int64) {
	if b.limiter == nil {
		return
	}
	// A limiter lends no more than its burst at once. Raising that for an instant adds no tokens.
	if burst := b.limiter.Burst(); int(amount) > burst {
		b.limiter.SetBurstAt(now, int(amount))
		defer b.limiter.SetBurstAt(now, burst)
	}
	b.limiter.ReserveN(now, int(amount))
}

// Unbounded is the demand of a party that was held back, or of which nothing is known.
const Unbounded = int64(math.MaxInt64)

// Share returns one party's part of a limit that it has in common with others.
// Those that want less than an equal part get what they want, the rest divide
// what is left, and any surplus goes to all alike. Parties that know the same
// demands arrive at parts that add up to the limit.
func Share(limit, own int64, others []int64) int64 {
	demands := append(slices.Clone(others), own)
	slices.Sort(demands)
	parties := int64(len(demands))
	// A party that is idle keeps a little, so that it can start at once.
	least := limit / parties / 10
	left, part := limit, int64(0)
	for i, demand := range demands {
		wanted, equal := max(demand, least), left/(parties-int64(i))
		if wanted > equal {
			return max(1, min(max(own, least), equal))
		}
		left -= wanted
		if demand == own {
			part = wanted
		}
	}
	return max(1, part+left/parties)
}
