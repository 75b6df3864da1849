package record

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	prefix       = "catalog/"
	recordPrefix = prefix + "records/"
	// Every commit writes the head last, and it sorts last. So its revision says how far a node has
	// read, and a guard on it puts the region's writes in one order.
	headKey = prefix + "~head"

	timeout = 10 * time.Second
)

type Replica struct {
	Table
	Clock *hlc.Clock
	Close func()

	store     *cluster.Store
	logger    *slog.Logger
	changed   func(keys []string)
	applied   []string            // the keys since the last head; only apply uses it
	writeLock *semaphore.Weighted // a lock that a waiter can give up on

	revision   atomic.Int64 // of the head last applied
	advanced   tasks.Broadcast
	unreadable atomic.Pointer[error] // a stored record could not be read, so a write might destroy it
}

// Open loads the records and follows them. After each commit it calls changed, which must not block, with the keys
// that were written. A page of the archive is given as its parent's key, which may be empty.
func Open(ctx context.Context, store *cluster.Store, region string, parents ParentFunc, logger *slog.Logger, changed func(keys []string)) (*Replica, error) {
	r := &Replica{
		Table:     Table{parents: parents},
		Clock:     hlc.New(region, time.Now),
		store:     store,
		logger:    logger,
		changed:   changed,
		writeLock: semaphore.NewWeighted(1),
	}
	var err error
	r.Close, err = store.Watch(ctx, prefix, r.apply)
	if err != nil {
		return nil, fmt.Errorf("load the catalog: %w", err)
	}
	if err := r.unreadable.Load(); err != nil {
		r.Close()
		return nil, *err
	}
	return r, nil
}

func (r *Replica) apply(stored cluster.Record) {
	if stored.Value == nil {
		r.markRemoved(strings.TrimPrefix(stored.Key, recordPrefix)) // a page of the archive has superseded it
		return
	}
	if stored.Key == headKey {
		r.revision.Store(stored.Revision)
		r.advanced.Notify()
		r.changed(r.applied)
		r.applied = nil
		return
	}
	record, err := decode(stored.Value)
	if err != nil {
		r.logger.Error("cannot read a catalog record; this node will not change the catalog", "key", stored.Key, "error", err)
		r.unreadable.Store(new(fmt.Errorf("%s: %w", stored.Key, err)))
		return
	}
	for _, f := range record.Fields {
		r.Clock.Observe(f.Stamp)
	}
	r.put(record)
	key := record.Key
	if isPage(key) {
		key = r.parent(key)
	}
	r.applied = append(r.applied, key)
}

// Refresh returns once the table holds every write that any node of the region finished before the call.
func (r *Replica) Refresh(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, err := r.catchUp(ctx)
	return err
}

func (r *Replica) catchUp(ctx context.Context) (revision int64, err error) {
	head, err := r.store.Get(ctx, headKey)
	if err != nil {
		return 0, fmt.Errorf("read the catalog: %w", err)
	}
	return head.Revision, r.await(ctx, head.Revision)
}

func (r *Replica) await(ctx context.Context, revision int64) error {
	for advanced := r.advanced.Next(); r.Revision() < revision; advanced = r.advanced.Next() {
		if !tasks.Await(ctx, advanced) {
			return fmt.Errorf("wait for the catalog's changes: %w", ctx.Err())
		}
	}
	return nil
}

// Update merges in the records that decide returns, at most a batch of them. Decide reads the table,
// and runs again if the region wrote anything meanwhile, so what it checked still holds at the commit.
// On success the records are durable and in the table.
func (r *Replica) Update(ctx context.Context, decide func() ([]Record, error)) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if err := r.writeLock.Acquire(ctx, 1); err != nil {
		return fmt.Errorf("wait for other changes to the catalog: %w", err)
	}
	defer r.writeLock.Release(1)
	for {
		head, err := r.catchUp(ctx)
		if err != nil {
			return err
		}
		if err := r.unreadable.Load(); err != nil {
			return *err
		}
		records, err := decide()
		if err != nil {
			return err
		}
		if err := r.commit(ctx, head, r.effectiveChanges(records)); !errors.Is(err, cluster.ErrConflict) {
			return err
		}
	}
}

// Ensure is Update for what the table mostly has already, which then costs no call to the store.
func (r *Replica) Ensure(ctx context.Context, decide func() ([]Record, error)) error {
	if records, err := decide(); err == nil && len(r.effectiveChanges(records)) == 0 {
		return nil
	}
	return r.Update(ctx, decide)
}

func (r *Replica) commit(ctx context.Context, head int64, records []Record) error {
	if len(records) == 0 {
		return nil
	}
	change := cluster.Change{Guards: []cluster.Guard{{Key: headKey, Revision: head}}}
	for _, record := range records {
		change.Puts = append(change.Puts, cluster.Record{Key: recordPrefix + record.Key, Value: encode(record)})
	}
	change.Puts = append(change.Puts, cluster.Record{Key: headKey, Value: []byte{version}})
	revision, err := r.store.Commit(ctx, change)
	if err != nil {
		return fmt.Errorf("write the catalog: %w", err)
	}
	return r.await(ctx, revision)
}

// RemoveDropped deletes from the store the records that the table has dropped.
func (r *Replica) RemoveDropped(ctx context.Context) error {
	for len(r.pendingRemovals(1)) > 0 {
		if err := r.removeBatch(ctx); err != nil && !errors.Is(err, cluster.ErrConflict) {
			return err
		}
	}
	return nil
}

// removeBatch leaves the head as it is, since no table changes. The guard on it keeps a key that has been written again.
func (r *Replica) removeBatch(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	head, err := r.catchUp(ctx)
	keys := r.pendingRemovals(batchRecords)
	if err != nil || len(keys) == 0 {
		return err
	}
	change := cluster.Change{Guards: []cluster.Guard{{Key: headKey, Revision: head}}}
	for _, key := range keys {
		change.Deletes = append(change.Deletes, recordPrefix+key)
	}
	if _, err := r.store.Commit(ctx, change); err != nil {
		return fmt.Errorf("remove archived records from the catalog: %w", err)
	}
	r.markRemoved(keys...)
	return nil
}

// Add merges in any number of records, a batch at a time.
func (r *Replica) Add(ctx context.Context, records []Record) error {
	return r.add(ctx, records, func([]Record) []Record { return nil })
}

// AddBatch merges in a batch from another region's table. One bad record does not hold up the rest.
// Review sees the records before they are merged, and what it returns is committed with them.
func (r *Replica) AddBatch(ctx context.Context, batch []byte, review func(arriving []Record) []Record) error {
	records, refused := r.decodeNew(batch)
	return errors.Join(refused, r.add(ctx, records, review))
}

func (r *Replica) add(ctx context.Context, records []Record, review func([]Record) []Record) error {
	for batch := range slices.Chunk(records, batchRecords) {
		if err := r.Ensure(ctx, func() ([]Record, error) { return slices.Concat(batch, review(batch)), nil }); err != nil {
			return err
		}
	}
	return nil
}

func (r *Replica) Revision() int64 { return r.revision.Load() }
