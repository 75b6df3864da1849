package cluster

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

// callsAtOnce is enough to fill the store's batches, and few enough for each call to be answered at its first attempt.
const callsAtOnce = 128

var errNoTurn = errors.New("it has answered none of the calls before this one")

type urgent struct{}

// Urgent marks calls that must not wait behind a crowd of others. Something else has to bound their number.
func Urgent(ctx context.Context) context.Context { return context.WithValue(ctx, urgent{}, true) }

// turns lets a node's calls at the store a few at a time. Thousands of topics may want it at once. Together
// they would all time out and try again, and the node would take the store for lost and close every topic.
type turns struct {
	free     *semaphore.Weighted
	answered atomic.Pointer[time.Time] // when the store last did
}

func newTurns() *turns {
	t := &turns{free: semaphore.NewWeighted(callsAtOnce)}
	t.answered.Store(&time.Time{})
	return t
}

// take waits for a turn, and returns from when the call's time limit counts. To wait while the
// store answers others costs it nothing. To wait for a silent store does, so that no call outlasts its limit.
func (t *turns) take(ctx context.Context, limit time.Duration, cutOff func() bool) (from time.Time, end func(), err error) {
	from, end = time.Now(), func() { t.free.Release(1) }
	if ctx.Value(urgent{}) != nil {
		return from, func() {}, nil
	}
	if t.free.TryAcquire(1) {
		return from, end, nil
	}
	if err := t.free.Acquire(ctx, 1); err != nil {
		return from, nil, err
	}
	answered := *t.answered.Load()
	if answered.After(from) {
		from = answered
	}
	if silence := time.Since(from); silence >= limit || (silence >= firstAttempt && cutOff()) {
		end()
		return from, nil, errNoTurn
	}
	return from, end, nil
}

func (t *turns) heard() { t.answered.Store(new(time.Now())) }
