package storage

import (
	"context"
	"strconv"
)

// truncatedProperty keeps what Truncated returns.
const truncatedProperty = "truncated"

// Truncated returns the index below which entries only wait to be deleted.
func (l *Log) Truncated() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.truncated
}

// Truncate deletes the ledgers below an index, whatever the retention. Those that a cursor
// or a peer still needs go once it does not.
func (l *Log) Truncate(ctx context.Context, below int64) error {
	if err := l.SetProperty(ctx, truncatedProperty, strconv.FormatInt(max(below, l.Truncated()), 10)); err != nil {
		return err
	}
	return l.runTask(ctx, func(ctx context.Context) error {
		l.mu.Lock()
		l.truncated = max(l.truncated, below)
		if l.open != nil {
			l.open.full = true
		}
		l.advanceAndUnlock()
		// Only a closed ledger can go. One with writes under way is left to the next check.
		l.mu.Lock()
		rolling := l.rollover
		l.mu.Unlock()
		if rolling != nil {
			select {
			case <-rolling:
			case <-ctx.Done():
				return errClosed
			}
		}
		l.runHousekeeping(ctx)
		return nil
	})
}
