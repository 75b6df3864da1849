package ledger

import (
	"context"

	"github.com/geminga-mq/geminga/storage/internal/volume"
)

// CopyStatus is what a ledger's members say they hold.
type CopyStatus struct {
	// Size is exact for a closed ledger. For an open one, Entries is what the
	// fullest member has, and Bytes leaves out the last few batches.
	Size Point
	// Complete says that every member answered, has checked its disk since it started, and lacks nothing.
	Complete bool
}

// CopyStatus asks the members of a ledger what they hold.
func (c *Client) CopyStatus(ctx context.Context, l Ledger) CopyStatus {
	holdings := c.holdings(ctx, l)
	status := CopyStatus{Size: Point{Entries: l.Entries, Bytes: l.Bytes}, Complete: len(holdings) == len(l.Members)}
	due := l.Entries
	if l.State != Closed {
		status.Complete = status.Complete && l.State == Open && !c.watcher.stale(l)
		for _, holding := range holdings {
			status.Size.Bytes = max(status.Size.Bytes, holding.Confirmed.Bytes)
			if n := len(holding.Ranges); n > 0 {
				status.Size.Entries = max(status.Size.Entries, holding.Ranges[n-1].End)
			}
		}
		due = status.Size.Entries
		// The ledger may be growing, so members are held only to what was there before they were asked again.
		if status.Complete {
			holdings = c.holdings(ctx, l)
		}
	}
	for _, holding := range holdings {
		status.Complete = status.Complete && len(holdings) == len(l.Members) && !holding.Unchecked && len(lacking(holding.Ranges, due)) == 0
	}
	return status
}

// holdings returns the answers of those members that give one.
func (c *Client) holdings(ctx context.Context, l Ledger) (holdings []volume.Holding) {
	for _, member := range l.Members {
		if !c.bookies.Reachable(member) {
			continue
		}
		holding, err := await(ctx, func(done func(volume.Holding, error)) { c.bookies.Inspect(member, l.ID, false, done) })
		if err == nil {
			holdings = append(holdings, holding)
		}
	}
	return holdings
}

// lacking returns the parts of the first count entries that are not in held.
func lacking(held []volume.Range, count int64) (missing []volume.Range) {
	next := int64(0)
	for _, r := range held {
		if end := min(r.First, count); next < end {
			missing = append(missing, volume.Range{First: next, End: end})
		}
		next = r.End
	}
	if next < count {
		missing = append(missing, volume.Range{First: next, End: count})
	}
	return missing
}
