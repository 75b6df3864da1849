package tasks

import (
	"context"
	"log/slog"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/geminga-mq/geminga/internal/errcode"
)

// Backoff gives pauses that double from Min to Max. Each is cut by up to half at random, so that those who failed
// together do not try again together. A copy goes on by itself, and one is not for several goroutines at once.
type Backoff struct {
	Min, Max time.Duration
	// Exact turns the jitter off, for code that a seeded simulation must be able to repeat.
	Exact bool

	pauses backoff.ExponentialBackOff
}

func (b *Backoff) Next() time.Duration {
	if b.pauses.Multiplier == 0 {
		b.pauses = backoff.ExponentialBackOff{InitialInterval: b.Min, MaxInterval: b.Max, Multiplier: 2}
		if !b.Exact { // three quarters, give or take a third, is between a half and the whole
			b.pauses.InitialInterval, b.pauses.MaxInterval = b.Min*3/4, b.Max*3/4
			b.pauses.RandomizationFactor = 1.0 / 3
		}
	}
	return min(b.pauses.NextBackOff(), b.Max)
}

// Reset starts again from Min.
func (b *Backoff) Reset() { b.pauses.Reset() }

// Wait sleeps for the next pause, and reports false if ctx ended first.
func (b *Backoff) Wait(ctx context.Context) bool { return Sleep(ctx, b.Next()) }

// Retry calls work until it succeeds, or fails with a code other than [errcode.Unavailable], or ctx ends. It returns
// work's last error, which says more than ctx's. To limit the retries but not an attempt, give work another context.
func Retry(ctx context.Context, pauses Backoff, work func() error) error {
	return RetryIf(ctx, pauses, func(err error) bool { return errcode.Of(err) == errcode.Unavailable }, work)
}

// RetryIf is Retry for a caller that knows better than an error's code whether it is temporary.
func RetryIf(ctx context.Context, pauses Backoff, temporary func(error) bool, work func() error) error {
	for {
		err := work()
		if err == nil || !temporary(err) || !pauses.Wait(ctx) {
			return err
		}
	}
}

// Until polls for what a node cannot start without, for as long as ctx lasts. Every few seconds it logs a warning,
// with the reason that the last attempt gave, if any.
func Until(ctx context.Context, pause time.Duration, logger *slog.Logger, warning string, attempt func() (done bool, why error)) error {
	const warnInterval = 5 * time.Second
	for lastWarning := time.Now(); ; {
		done, why := attempt()
		if done {
			return nil
		}
		if time.Since(lastWarning) > warnInterval {
			lastWarning = time.Now()
			var reason slog.Attr
			if why != nil {
				reason = slog.Any("error", why)
			}
			logger.Warn(warning, reason)
		}
		if !Sleep(ctx, pause) {
			return ctx.Err()
		}
	}
}
