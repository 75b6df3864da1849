package cluster

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// crowd makes far more calls at once than the store is given, and returns how many failed.
func crowd(ctx context.Context, s *Store, call func(context.Context) error) int64 {
	var callers sync.WaitGroup
	var failed atomic.Int64
	for range 50 * maxConcurrentCalls {
		callers.Go(func() {
			if _, err := retry(ctx, s, firstAttemptTimeout, func(ctx context.Context) (bool, error) { return true, call(ctx) }); err != nil {
				failed.Add(1)
			}
		})
	}
	callers.Wait()
	return failed.Load()
}

func TestABusyStoreAnswersEveryoneAndUrgentCallsAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &Store{limiter: newCallLimiter(), cutOff: func() bool { return false }}
		var running atomic.Int64
		var others sync.WaitGroup
		defer others.Wait()
		others.Go(func() {
			time.Sleep(time.Second)
			began := time.Now()
			_, err := retry(Urgent(t.Context()), s, firstAttemptTimeout, func(context.Context) (bool, error) { return true, nil })
			if waited := time.Since(began); err != nil || waited > 0 {
				t.Errorf("an urgent call took %v: %v", waited, err)
			}
		})
		// The last has to wait for twice callTimeout.
		failed := crowd(t.Context(), s, func(ctx context.Context) error {
			defer running.Add(-1)
			if running.Add(1) > maxConcurrentCalls {
				t.Error("too many calls are under way")
			}
			time.Sleep(callTimeout / 25)
			return ctx.Err()
		})
		if failed > 0 {
			t.Errorf("%d calls failed", failed)
		}
	})
}

func TestASilentStoreKeepsNoCallBeyondItsLimit(t *testing.T) {
	for cutOff, limit := range map[bool]time.Duration{false: callTimeout, true: 3 * firstAttemptTimeout} {
		synctest.Test(t, func(t *testing.T) {
			s, began := &Store{limiter: newCallLimiter(), cutOff: func() bool { return cutOff }}, time.Now()
			failed := crowd(t.Context(), s, func(ctx context.Context) error {
				<-ctx.Done()
				return ctx.Err()
			})
			if took := time.Since(began); failed != 50*maxConcurrentCalls || took > limit {
				t.Errorf("cut off %t: %d calls failed in %v", cutOff, failed, took)
			}
		})
	}
}
