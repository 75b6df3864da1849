package topic

import (
	"net"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/policy"
)

// maxTrackedSubscribers bounds the consumers whose attempts a topic counts in one period. Further ones are let in.
const maxTrackedSubscribers = 1000

// subscribeAttempts counts how often each consumer has tried to attach in the current period.
type subscribeAttempts struct {
	mu     sync.Mutex
	began  time.Time
	counts map[subscriberKey]int32
}

// subscriberKey identifies a consumer. It has no port, since a client that comes back has another.
type subscriberKey struct{ host, subscription, name string }

// allow counts an attempt, unless it is one too many.
func (a *subscribeAttempts) allow(rate policy.SubscribeRate, who subscriberKey, now time.Time) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if now.Sub(a.began) >= time.Duration(rate.Seconds)*time.Second {
		a.began, a.counts = now, map[subscriberKey]int32{}
	}
	count := a.counts[who]
	if count >= rate.Times {
		return false
	}
	if count > 0 || len(a.counts) < maxTrackedSubscribers {
		a.counts[who]++
	}
	return true
}

// checkSubscribeRate refuses for the time being only. Pulsar's refusal ends a Go consumer that is reconnecting for good.
func (t *Topic) checkSubscribeRate(o SubscribeOptions) error {
	rate := t.rules.Load().subscribeRate
	if rate.Times <= 0 {
		return nil
	}
	host, _, _ := net.SplitHostPort(o.Client.Address) // with no address, the names alone tell consumers apart
	if t.attempts.allow(rate, subscriberKey{host, o.Subscription, o.Name}, time.Now()) {
		return nil
	}
	return refuse(Unavailable, "a consumer may attach to %s only %d times in %d s (policy subscribeRate)", t.name, rate.Times, rate.Seconds)
}
