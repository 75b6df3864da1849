package cluster

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

// maxConcurrentCalls is enough to fill the store's batches, and few enough for each call to be answered at its first attempt.
const maxConcurrentCalls = 128

var errStoreSilent = errors.New("it has answered none of the calls before this one")

type urgentKey struct{}

// Urgent marks calls that bypass the limit on concurrent calls. The caller must bound their number.
func Urgent(ctx context.Context) context.Context { return context.WithValue(ctx, urgentKey{}, true) }

// callLimiter bounds a node's concurrent calls to the store. Thousands of topics may want it at once. Together they
// would all time out and try again, and the node would take the store for lost and close every topic.
type callLimiter struct {
	free       *semaphore.Weighted
	lastAnswer atomic.Pointer[time.Time] // when the store last did
}

func newCallLimiter() *callLimiter {
	t := &callLimiter{free: semaphore.NewWeighted(maxConcurrentCalls)}
	t.lastAnswer.Store(&time.Time{})
	return t
}

// acquire waits for a free slot, and returns the time from which the call's timeout counts. Time spent waiting while
// the store answers other calls does not count. Time spent waiting on a silent store does, so that no call outlasts its
// timeout then.
func (t *callLimiter) acquire(ctx context.Context, limit time.Duration, cutOff func() bool) (from time.Time, end func(), err error) {
	from, end = time.Now(), func() { t.free.Release(1) }
	if ctx.Value(urgentKey{}) != nil {
		return from, func() {}, nil
	}
	if t.free.TryAcquire(1) {
		return from, end, nil
	}
	if err := t.free.Acquire(ctx, 1); err != nil {
		return from, nil, err
	}
	answered := *t.lastAnswer.Load()
	if answered.After(from) {
		from = answered
	}
	if silence := time.Since(from); silence >= limit || (silence >= firstAttemptTimeout && cutOff()) {
		end()
		return from, nil, errStoreSilent
	}
	return from, end, nil
}

func (t *callLimiter) recordAnswer() { t.lastAnswer.Store(new(time.Now())) }
