package storage

import (
	"context"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

// maxFailedLedgers is how many new ledgers the queue is tried in before its appends fail.
const maxFailedLedgers = 3

// Placement is what a policy asks of a log's ledgers. Its zero value leaves it to the region.
type Placement struct {
	// AckQuorum is how many bookies must sync an entry. There are then twice as
	// many copies less one, as far as the region has the bookies.
	AckQuorum int
	// Bookies says which nodes may hold them, and Policy names the rule that it comes from.
	Bookies func(node string) bool
	Policy  string
}

// SetPlacement holds for every entry appended from now on. Earlier ones stay where they are, and may get more copies.
func (l *Log) SetPlacement(p Placement) {
	if before := l.placement(); before.AckQuorum != p.AckQuorum || before.Policy != p.Policy {
		defer l.service.bookieWatcher.PlacementChanged()
	}
	l.placementPolicy.Store((*ledger.Placement)(&p))
	l.mu.Lock()
	if l.open != nil && l.service.bookieWatcher.ShouldRollOver(l.open.writer, l.placement()) {
		l.open.full = true
	}
	l.advanceAndUnlock()
}

func (l *Log) placement() ledger.Placement {
	if p := l.placementPolicy.Load(); p != nil {
		return *p
	}
	return ledger.Placement{}
}

// startRollover closes the open ledger, if there is one, and makes the next if
// appends are waiting. This is also how a log gets away from bookies that have
// failed: a ledger never changes its members. l.mu is held.
func (l *Log) startRollover() {
	if l.rollover != nil {
		return
	}
	l.scanHandle.MarkActive()
	rolling := make(chan struct{})
	started := l.tasks.Go(func(ctx context.Context) {
		defer close(rolling)
		err := l.rollOver(ctx)
		l.mu.Lock()
		if err != nil {
			l.failQueue(err)
			l.failedLedgers = 0
		}
		l.rollover = nil
		l.advanceAndUnlock()
	})
	if started {
		l.rollover = rolling
	} else {
		l.abandonWriting(errClosed)
	}
}

func (l *Log) rollOver(ctx context.Context) error {
	// Entries are sent again only once the old ledger's end is on record. Had a
	// recovery closed it instead, it might have kept them.
	if err := l.closeLedger(ctx); err != nil {
		return err
	}
	l.mu.Lock()
	start, before, wanted := l.chain.end, l.summary.tally, l.queue.len() > 0
	l.mu.Unlock()
	if !wanted {
		return nil
	}

	l.awaitDiskSpace(ctx)
	record, err := l.service.ledgers.Prepare(ctx, l.ledgerMetadata(""), l.placement(), false)
	if err != nil {
		return err
	}
	s := &segment{Ledger: record.ID, Start: start, Before: before}
	change := record.Save()
	change.Puts = append(change.Puts, cluster.Record{Key: l.records.partKey(s.part()), Value: segmentFormat.Marshal(s)})
	record.Revision, err = l.records.commit(ctx, change)
	if err != nil {
		return err
	}
	writer := l.service.ledgers.Write(record, false, l.onWriterProgress)

	l.mu.Lock()
	defer l.mu.Unlock()
	l.chain.segments = append(l.chain.segments, s)
	l.open = &openLedger{record: record, writer: writer, segment: s, opened: time.Now()}
	s.Written = l.open.opened.UnixMilli()
	return nil
}

func (l *Log) closeLedger(ctx context.Context) error {
	l.mu.Lock()
	open := l.open
	if open == nil {
		l.mu.Unlock()
		return nil
	}
	_, broken := open.writer.Confirmed()
	end := open.writer.Stop()
	l.completeAppends(end.Entries)
	l.open, l.sentToWriter = nil, 0
	if broken != nil && end.Entries == 0 {
		l.failedLedgers++
	}
	hopeless := l.failedLedgers >= maxFailedLedgers
	change := l.seal(open.record.ClosedAt(end).Save())
	l.runCallbacksAndUnlock()

	if broken != nil {
		l.service.logger.Warn("closing a ledger early", "log", l.records.name, "ledger", open.record.ID, "error", broken)
	}
	if _, err := l.records.commit(ctx, change); err != nil || !hopeless {
		return err
	}
	return broken
}

// seal ends the last segment where it is, and adds that to a change. An empty one is removed.
func (l *Log) seal(change cluster.Change) cluster.Change {
	last := len(l.chain.segments) - 1
	s := l.chain.segments[last]
	key := l.records.partKey(s.part())
	if s.Entries == 0 {
		l.chain.segments = l.chain.segments[:last]
		return cluster.Change{Guards: change.Guards, Deletes: []string{key, ledger.Key(s.Ledger)}}
	}
	s.Sealed, s.Marks = true, l.summary.marks.append(nil)
	change.Puts = append(change.Puts, cluster.Record{Key: key, Value: segmentFormat.Marshal(s)})
	return change
}

// finishWriting waits for the appends under way and closes the open ledger. No new ones are being admitted.
func (l *Log) finishWriting(ctx context.Context) error {
	drained := make(chan struct{})
	l.NewAppender().Append(Entry{}, func(Position, error) { close(drained) }) // refused, but in its turn
	for wait := drained; wait != nil; {
		select {
		case <-wait:
		case <-ctx.Done():
			return ctx.Err()
		}
		l.mu.Lock()
		if l.open != nil {
			l.startRollover()
		}
		wait = l.rollover
		l.mu.Unlock()
	}
	return nil
}

// abandonWriting leaves the open ledger for the next owner to recover. l.mu is held.
func (l *Log) abandonWriting(err error) {
	if l.open != nil {
		l.open.writer.Stop()
		l.open = nil
	}
	l.failQueue(err)
}
