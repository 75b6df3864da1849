package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/cluster"
)

const (
	replayBytes = 4 << 20
	// partsPerChange keeps a change, with the ledgers of its parts, within the store's limit.
	partsPerChange = 32
)

// OpenLog takes a log over from whoever had it, and recovers what they left
// open. It must be closed before this node opens it again.
func (s *Service) OpenLog(ctx context.Context, name string, opts LogOptions) (*Log, error) {
	l := s.newLog(name, opts.Guard)
	if err := l.start(ctx, opts); err != nil {
		l.tasks.Stop()
		return nil, fmt.Errorf("opening log %s: %w", name, err)
	}
	l.opts = opts
	s.openLogs.Add(&l.scanHandle, l)
	return l, nil
}

func (l *Log) start(ctx context.Context, opts LogOptions) error {
	err := l.records.load(ctx)
	if err == nil && l.records.head.Load().Deleting {
		err = cmp.Or(l.records.deleteParts(ctx), ErrNoLog)
	}
	if err == nil {
		err = l.load(ctx)
	} else if errors.Is(err, ErrNoLog) && opts.Create {
		_, err = l.records.commitHead(ctx, cluster.Change{}, func(h *headRecord) {
			*h = headRecord{Incarnation: rand.Uint64(), Generation: opts.Generation, Created: time.Now().UnixMilli()}
			h.Confirmed = true
		})
		l.Origins.publish()
	}
	if err == nil && opts.NonPersistent {
		err = l.startNonPersistent(ctx)
	}
	l.Trimmer.load()
	return cmp.Or(err, l.Replication.loadOriginLists())
}

func (l *Log) load(ctx context.Context) error {
	prefix := l.records.partKey("")
	parts, err := l.records.store.List(ctx, prefix)
	if err != nil {
		return err
	}
	l.Origins.load()
	start := l.records.head.Load().Start
	l.chain.first, l.chain.end = start, start
	for _, record := range parts {
		switch part := strings.TrimPrefix(record.Key, prefix); {
		case strings.HasPrefix(part, segmentPart):
			err = l.loadSegment(ctx, record.Value)
		case part == nextLedgerPart:
			err = l.deleteNextLedger(ctx, record)
		case strings.HasPrefix(part, cursorPart):
			err = l.loadCursor(ctx, strings.TrimPrefix(part, cursorPart), record.Value)
		case part == subscriptionTombstonesPart:
			err = l.loadStateLog(ctx, l.Tombstones.stateLog, record.Value, l.Tombstones.apply,
				"its list of the replicated subscriptions that have ended had no sound copy, so another region may bring one back")
		case part == compactedPart:
			err = l.Compactor.load(ctx, record.Value)
		case part == snapshotPart:
			err = l.loadStateLog(ctx, l.snapshots.stateLog, record.Value, l.applySnapshot,
				"its snapshot had no sound copy and is made again from its messages, so what only trimmed ones told of producers and other regions is lost")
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
	l.Origins.forgetTrimmed()
	l.chain.readable.Store(l.chain.end)
	for _, c := range l.cursors.byName {
		c.acks.AckBelow(l.chain.lowestIndex(true))
		c.acks.AckAll(c.undelivered())
	}
	if n := len(l.chain.segments); n > 0 && !l.chain.segments[n-1].Sealed {
		// Its last write was at some time before now, and guessing late only keeps it longer.
		l.chain.segments[n-1].Written = time.Now().UnixMilli()
		_, err = l.records.commit(ctx, l.chain.sealLast(l.summary.marks, l.records, cluster.Change{}))
	}
	return err
}

// loadStateLog records a notice if some of the state is lost.
func (l *Log) loadStateLog(ctx context.Context, s *stateLog, record []byte, apply func(whole bool, data []byte) error, notice string) error {
	if err := s.load(ctx, record, apply); err != nil || !s.lostEntries {
		return err
	}
	return l.Losses.addNotice(ctx, notice)
}

func (l *Log) applySnapshot(_ bool, data []byte) (err error) {
	l.summary, l.Replication.reports, err = decodeSnapshot(data)
	return err
}

func (l *Log) loadSegment(ctx context.Context, record []byte) error {
	s := &Segment{}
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

// deleteNextLedger deletes the ledger that the last owner had made ahead. Nothing in it has been confirmed.
func (l *Log) deleteNextLedger(ctx context.Context, part cluster.Record) error {
	keys, err := keysWithLedgers([]cluster.Record{part})
	if err == nil {
		_, err = l.records.commit(ctx, cluster.Change{Deletes: keys})
	}
	return err
}

// Close finishes the appends under way, closes the log's ledgers and saves its
// cursors, so that the next owner has nothing to recover. If it cannot, or ctx
// ends first, the log is closed all the same and nothing confirmed is lost.
func (l *Log) Close(ctx context.Context) error {
	return l.CloseOrDelete(ctx, func(context.Context) bool { return false })
}

// Delete closes the log and removes it, with its ledgers and cursors.
func (l *Log) Delete(ctx context.Context) error {
	return l.CloseOrDelete(ctx, func(context.Context) bool { return true })
}

// CloseOrDelete asks which, once the last append has its outcome and while the log can still be read.
func (l *Log) CloseOrDelete(ctx context.Context, shouldDelete func(context.Context) bool) error {
	return l.shutDown(ctx, func(ctx context.Context) error {
		if shouldDelete(ctx) {
			for _, c := range l.Cursors() {
				c.markDeleted()
			}
			return l.records.delete(ctx)
		}
		if err := l.writer.finish(ctx); err != nil {
			return err
		}
		err := l.snapshots.save(ctx)
		for _, c := range l.Cursors() {
			err = cmp.Or(err, c.checkpointAndClose(ctx))
		}
		return err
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
			_ = l.writer.awaitPending(ctx, func() bool { return true }) // their callers are told if they fail
			if ctx.Err() != nil {
				return ctx.Err()
			}
			return last(ctx)
		})
	}
	l.tasks.Stop()
	l.scanHandle.Remove()

	l.writer.update(func() {
		l.writer.abandon(errClosed)
		l.uncache(l.chain.end)
		l.tail = tailCache{}
	})
	return err
}

// fail stops a log that has lost track of its metadata. Appends under way may yet
// turn up in it: whoever opens it next may find them on the bookies.
func (l *Log) fail(err error) {
	// The caller holds locks that the callbacks may want.
	l.tasks.Go(func(context.Context) {
		var onFail func(error)
		l.writer.update(func() {
			if l.err == nil {
				onFail = l.opts.OnFail
			}
			l.err = err
			l.writer.abandon(err)
		})
		if onFail != nil {
			onFail(err)
		}
	})
}

// A non-persistent log has a record, but no ledgers. It confirms an entry at once, and holds it only as long as
// the node's cache does. Its one segment stands for no ledger, and its cursors must not be durable.

// startNonPersistent gives the segment a ledger id such that positions grow from one opening of the log to the next.
func (l *Log) startNonPersistent(ctx context.Context) error {
	revision, err := l.records.commit(ctx, cluster.Change{})
	l.nonPersistent, l.chain.segments = true, []*Segment{{Ledger: revision}}
	return err
}
