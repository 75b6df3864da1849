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

// SubscriptionTombstones holds the tombstones of deleted replicated subscriptions, which keep another region from
// bringing them back. The replicator saves them here because the cursor's own record is gone.
type SubscriptionTombstones struct {
	mu       sync.Mutex // held while saving
	stateLog *stateLog
	data     []byte
}

// Get returns what Save last stored.
func (t *SubscriptionTombstones) Get() []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.data
}

// Save durably replaces the tombstones. The log does not look into them.
func (t *SubscriptionTombstones) Save(ctx context.Context, data []byte) error {
	return t.stateLog.runTask(context.WithoutCancel(ctx), func(ctx context.Context) error {
		t.mu.Lock()
		defer t.mu.Unlock()
		err := t.stateLog.checkpointAndClose(ctx, data)
		if err == nil {
			t.data = data
		}
		return err
	})
}

// rewrite saves them afresh.
func (t *SubscriptionTombstones) rewrite(ctx context.Context) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.stateLog.checkpointAndClose(ctx, t.data)
}

func (t *SubscriptionTombstones) apply(_ bool, data []byte) error {
	t.data = data
	return nil
}
