package storage

import (
	"context"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/internal/memory"
)

// readGate bounds the bytes that all logs are reading from bookies at one time. Readers take turns.
type readGate struct {
	limit int64
	free  *semaphore.Weighted
	// background lets one log at a time read what no client has asked for.
	background *semaphore.Weighted
}

func newReadGate(limit int64) readGate {
	return readGate{limit, semaphore.NewWeighted(limit), semaphore.NewWeighted(1)}
}

// enter waits for room to read from a ledger. A read returns its first entry whatever the size, and
// only the ledger's average tells what that may be.
func (g readGate) enter(ctx context.Context, s *segment, maxBytes int) (leave func(), err error) {
	size := min(memory.Weight(max(min(int64(maxBytes), s.Bytes), s.Bytes/max(s.Entries, 1))), g.limit)
	if err := g.free.Acquire(ctx, size); err != nil {
		return nil, err
	}
	return func() { g.free.Release(size) }, nil
}

func (g readGate) enterBackground(ctx context.Context) (leave func(), err error) {
	return func() { g.background.Release(1) }, g.background.Acquire(ctx, 1)
}
