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

// subscriptionTombstones is what companions leave behind when their cursors go.
type subscriptionTombstones struct {
	mu       sync.Mutex // held while saving
	stateLog *stateLog
	data     []byte
}

// SubscriptionTombstones returns what SaveFarewells last stored.
func (l *Log) SubscriptionTombstones() []byte {
	l.subscriptionTombstones.mu.Lock()
	defer l.subscriptionTombstones.mu.Unlock()
	return l.subscriptionTombstones.data
}

// SaveSubscriptionTombstones durably replaces what the log remembers for companions that have no cursor any more.
func (l *Log) SaveSubscriptionTombstones(ctx context.Context, data []byte) error {
	return l.runTask(context.WithoutCancel(ctx), func(ctx context.Context) error {
		f := &l.subscriptionTombstones
		f.mu.Lock()
		defer f.mu.Unlock()
		err := f.stateLog.checkpointAndClose(ctx, data)
		if err == nil {
			f.data = data
		}
		return err
	})
}

func (f *subscriptionTombstones) load(ctx context.Context, record []byte) error {
	return f.stateLog.load(ctx, record, func(_ bool, data []byte) error {
		f.data = data
		return nil
	})
}
