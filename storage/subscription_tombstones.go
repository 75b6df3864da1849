package storage

import (
	"context"
	"sync"
)

const (
	subscriptionTombstonesPart = "farewells"
	// subscriptionTombstonesCursor names their ledger, should they need one.
	subscriptionTombstonesCursor = "geminga.farewells"
)

// subscriptionTombstones holds the tombstones of deleted replicated subscriptions, which keep another region from
// bringing them back. The replicator saves them here because the cursor's own record is gone.
type subscriptionTombstones struct {
	mu       sync.Mutex // held while saving
	stateLog *stateLog
	data     []byte
}

// SubscriptionTombstones returns what SaveSubscriptionTombstones last stored.
func (l *Log) SubscriptionTombstones() []byte {
	l.subscriptionTombstones.mu.Lock()
	defer l.subscriptionTombstones.mu.Unlock()
	return l.subscriptionTombstones.data
}

// SaveSubscriptionTombstones durably replaces the tombstones. The log does not look into them.
func (l *Log) SaveSubscriptionTombstones(ctx context.Context, data []byte) error {
	return l.runTask(context.WithoutCancel(ctx), func(ctx context.Context) error {
		t := &l.subscriptionTombstones
		t.mu.Lock()
		defer t.mu.Unlock()
		err := t.stateLog.checkpointAndClose(ctx, data)
		if err == nil {
			t.data = data
		}
		return err
	})
}

func (t *subscriptionTombstones) load(ctx context.Context, record []byte) error {
	return t.stateLog.load(ctx, record, func(_ bool, data []byte) error {
		t.data = data
		return nil
	})
}
