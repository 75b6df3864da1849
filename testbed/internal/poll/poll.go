// Package poll waits for what another process is to bring about.
package poll

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Until repeats an attempt until it succeeds, fails for good, or has begun after the limit.
func Until(ctx context.Context, limit, interval time.Duration, attempt func() error) error {
	for deadline := time.Now().Add(limit); ; {
		late := time.Now().After(deadline)
		err := attempt()
		switch {
		case err == nil, IsFinal(err):
			return err
		case late:
			return fmt.Errorf("after %v, %w", limit, err)
		}
		if stopped := Sleep(ctx, interval); stopped != nil {
			return fmt.Errorf("%w (%w)", err, stopped)
		}
	}
}

// IsFinal reports whether an error says, by a method Final, that trying again could change nothing.
func IsFinal(err error) bool {
	var final interface{ Final() bool }
	return errors.As(err, &final) && final.Final()
}

// Sleep returns early, with its error, if ctx ends.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
