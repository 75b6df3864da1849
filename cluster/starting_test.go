package cluster

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlyAStartingNodeSitsOutALongSilenceOfTheStore(t *testing.T) {
	for name, c := range map[string]struct {
		starting, cutOff, answered bool
		silence, ends              time.Duration
	}{
		"serving":                    {silence: 50 * time.Second, ends: callTimeout},
		"serving, and cut off":       {cutOff: true, silence: 50 * time.Second, ends: 2 * time.Second},
		"starting":                   {starting: true, silence: 50 * time.Second, ends: 51 * time.Second, answered: true},
		"starting, and cut off":      {starting: true, cutOff: true, silence: 50 * time.Second, ends: 51 * time.Second, answered: true},
		"starting, and never served": {starting: true, silence: time.Hour, ends: time.Minute},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, began := t.Context(), time.Now()
			if c.starting {
				ctx = Starting(ctx)
			}
			_, err := retry(ctx, &Store{limiter: newCallLimiter(), cutOff: func() bool { return c.cutOff }}, firstAttemptTimeout, func(ctx context.Context) (any, error) {
				select {
				case <-time.After(c.silence - time.Since(began)):
					return nil, nil
				case <-ctx.Done():
					return nil, ctx.Err()
				}
			})
			if took := time.Since(began); (err == nil) != c.answered || took > c.ends || took < c.ends-time.Second {
				t.Errorf("%s: after %v: %v", name, took, err)
			}
		})
	}
}
