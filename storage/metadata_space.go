package storage

import (
	"context"
	"time"
)

// inlineRate is how many bytes of a large state a cursor that has no ledger may write to the metadata store in a second.
const inlineRate = 128 << 10

// CheckMetadataRoom is cluster.Store.CheckRoom, for the store that has the log's records.
func (l *Log) CheckMetadataRoom(ctx context.Context) error { return l.records.store.CheckRoom(ctx) }

// inlinePause returns how long the cursor's next save must wait. While it can get no ledger each
// save writes all its acks, and the metadata store keeps every version until it is compacted.
func (c *Cursor) inlinePause() time.Duration {
	c.saving.Lock()
	defer c.saving.Unlock()
	size := len(c.stateLog.record.Inline)
	if size <= smallState {
		return 0
	}
	return time.Duration(size) * time.Second / inlineRate
}
