package storage

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

const (
	replayBytes = 4 << 20
	// partsPerChange keeps a change, with the ledgers of its parts, within the store's limit.
	partsPerChange = 32
)

// OpenLog takes a log over from whoever had it, and recovers what they left
// open. It must be closed before this node opens it again.
func (s *Service) OpenLog(ctx context.Context, name string, opts LogOptions) (*Log, error) {
	l := &Log{service: s, tasks: tasks.NewGroup(), summary: newSummary(), cursors: map[string]*Cursor{}}
	l.records = &logRecords{store: s.node.Store(), name: name, owner: opts.Guard, onFailure: l.fail}
	l.snapshotLog = l.newStateLog(snapshotPart, snapshotCursor)
	l.subscriptionTombstones.stateLog = l.newStateLog(subscriptionTombstonesPart, subscriptionTombstonesCursor)
	if err := l.start(ctx, opts); err != nil {
		l.tasks.Stop()
		return nil, fmt.Errorf("opening log %s: %w", name, err)
	}
	l.opts = opts
	s.track(l)
	return l, nil
}

func (l *Log) start(ctx context.Context, opts LogOptions) error {
	found, err := l.records.load(ctx)
	if err == nil && l.records.head.Deleting {
		found, err = false, l.deleteParts(ctx)
	}
	switch {
	case err != nil:
	case found:
		err = l.load(ctx)
	case opts.Create:
		_, err = l.records.commitHead(ctx, cluster.Change{}, func(h *headRecord) {
			h.Incarnation, h.Generation, h.Created = rand.Uint64(), opts.Generation, time.Now().UnixMilli()
			h.Confirmed = true
		})
		l.publishOrigin(&l.records.head)
	default:
		err = ErrNoLog
	}
	if err == nil && opts.NonPersistent {
		err = l.startNonPersistent(ctx)
	}
	l.created = l.records.head.Created
	l.generation.Store(new(l.records.head.Generation))
	l.properties.Store(new(l.records.head.Properties))
	l.truncated, _ = strconv.ParseInt(l.Property(truncatedProperty), 10, 64) // zero if it never was
	l.loadUnneeded()
	return cmp.Or(err, l.loadOriginLists())
}

func (l *Log) load(ctx context.Context) error {
	prefix := l.records.partKey("")
	parts, err := l.records.store.List(ctx, prefix)
	if err != nil {
		return err
	}
	l.loadOrigin()
	l.chain.first, l.chain.end = l.records.head.Start, l.records.head.Start
	for _, record := range parts {
		switch part := strings.TrimPrefix(record.Key, prefix); {
		case strings.HasPrefix(part, segmentPart):
			err = l.loadSegment(ctx, record.Value)
		case strings.HasPrefix(part, cursorPart):
			err = l.loadCursor(ctx, strings.TrimPrefix(part, cursorPart), record.Value)
		case part == subscriptionTombstonesPart:
			err = l.subscriptionTombstones.load(ctx, record.Value)
		case part == compactedPart:
			err = l.loadCompacted(ctx, record.Value)
		case part == snapshotPart:
			err = l.snapshotLog.load(ctx, record.Value, func(_ bool, data []byte) (err error) {
				l.summary, l.peerReports, err = decodeSnapshot(data)
				return err
			})
		default:
			err = fmt.Errorf("it has a part %q that this binary does not know; run a newer geminga", part)
		}
		if err != nil {
			return err
		}
	}
	if err := l.replay(ctx); err != nil {
		return err
	}
	l.forgetOrigins()
	l.readable.Store(l.chain.end)
	for _, c := range l.cursors {
		c.acks.AckBelow(l.lowestIndex(true))
		c.acks.AckAll(c.undelivered())
	}
	if n := len(l.chain.segments); n > 0 && !l.chain.segments[n-1].Sealed {
		// Its last write was at some time before now, and guessing late only keeps it longer.
		l.chain.segments[n-1].Written = time.Now().UnixMilli()
		_, err = l.records.commit(ctx, l.seal(cluster.Change{}))
	}
	return err
}

func (l *Log) loadSegment(ctx context.Context, record []byte) error {
	s := &segment{}
	if err := segmentFormat.Unmarshal(record, s); err != nil {
		return err
	}
	if s.Start != l.chain.end {
		return fmt.Errorf("ledger %d starts at entry %d, where %d is due", s.Ledger, s.Start, l.chain.end)
	}
	if !s.Sealed {
		closed, err := l.service.ledgers.Recover(ctx, s.Ledger, l.records.owner)
		if err != nil {
			return err
		}
		s.Entries, s.Bytes, s.endUnknown = closed.Entries, closed.Bytes, closed.EndUnknown()
		l.service.metrics.recoveries.Inc()
	}
	l.chain.segments, l.chain.end = append(l.chain.segments, s), s.end()
	return nil
}

// Close finishes the appends under way, closes the log's ledgers and saves its
// cursors, so that the next owner has nothing to recover. If it cannot, or ctx
// ends first, the log is closed all the same and nothing confirmed is lost.
func (l *Log) Close(ctx context.Context) error {
	return l.shutDown(ctx, func(ctx context.Context) error {
		err := l.saveSnapshot(ctx)
		for _, c := range l.Cursors() {
			err = cmp.Or(err, c.checkpointAndClose(ctx))
		}
		return err
	})
}

// Delete closes the log and removes it, with its ledgers and cursors.
func (l *Log) Delete(ctx context.Context) error {
	return l.shutDown(ctx, func(ctx context.Context) error {
		for _, c := range l.Cursors() {
			c.markDeleted()
		}
		if _, err := l.records.commitHead(ctx, cluster.Change{}, func(h *headRecord) { h.Deleting = true }); err != nil {
			return err
		}
		return l.deleteParts(ctx)
	})
}

func (l *Log) shutDown(ctx context.Context, last func(context.Context) error) error {
	l.mu.Lock()
	err := l.err
	l.err = cmp.Or(err, errClosed)
	l.mu.Unlock()
	if err == nil {
		err = l.runTask(ctx, func(ctx context.Context) error {
			l.housekeeping.Lock()
			defer l.housekeeping.Unlock()
			if err := l.finishWriting(ctx); err != nil {
				return err
			}
			return last(ctx)
		})
	}
	l.tasks.Stop()
	l.service.untrack(l)

	l.mu.Lock()
	l.abandonWriting(errClosed)
	l.uncache(l.chain.end)
	l.tail = tailCache{}
	l.runCallbacksAndUnlock()
	return err
}

// deleteParts removes what is left of a log that is marked as being deleted. Each
// part goes in one change with its ledgers, so a crash leaves no orphan.
func (l *Log) deleteParts(ctx context.Context) error {
	parts, err := l.records.store.List(ctx, l.records.partKey(""))
	if err != nil {
		return err
	}
	for some := range slices.Chunk(parts, partsPerChange) {
		var change cluster.Change
		for _, record := range some {
			ids, err := referredBy(record)
			if err != nil {
				return err
			}
			change.Deletes = append(append(change.Deletes, record.Key), ledgerKeys(ids)...)
		}
		if _, err := l.records.commit(ctx, change); err != nil {
			return err
		}
	}
	return l.records.removeHead(ctx)
}

func ledgerKeys(ids []int64) []string {
	keys := make([]string, len(ids))
	for i, id := range ids {
		keys[i] = ledger.Key(id)
	}
	return keys
}

// fail stops a log that has lost track of its metadata. Appends under way may yet
// turn up in it: whoever opens it next may find them on the bookies.
func (l *Log) fail(err error) {
	// The caller holds locks that the callbacks may want.
	l.tasks.Go(func(context.Context) {
		l.mu.Lock()
		closing := l.err != nil
		l.err = err
		l.abandonWriting(err)
		onFail := l.opts.OnFail
		l.runCallbacksAndUnlock()
		if !closing && onFail != nil {
			onFail(err)
		}
	})
}
