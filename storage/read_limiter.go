package storage

import (
	"context"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/internal/memory"
)

// readLimiter bounds the bytes that all logs are reading from bookies at one time. Readers take turns.
type readLimiter struct {
	limit int64
	free  *semaphore.Weighted
	// background lets one log at a time read what no client has asked for.
	background *semaphore.Weighted
}

func newReadLimiter(limit int64) readLimiter {
	return readLimiter{limit, semaphore.NewWeighted(limit), semaphore.NewWeighted(1)}
}

// acquire waits for room to read from a ledger. A read returns its first entry whatever the size, and
// only the ledger's average tells what that may be.
func (r readLimiter) acquire(ctx context.Context, s *segment, maxBytes int) (leave func(), err error) {
	size := min(memory.Weight(max(min(int64(maxBytes), s.Bytes), s.Bytes/max(s.Entries, 1))), r.limit)
	if err := r.free.Acquire(ctx, size); err != nil {
		return nil, err
	}
	return func() { r.free.Release(size) }, nil
}

func (r readLimiter) acquireBackground(ctx context.Context) (leave func(), err error) {
	return func() { r.background.Release(1) }, r.background.Acquire(ctx, 1)
}
