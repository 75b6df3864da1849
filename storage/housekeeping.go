package storage

import (
	"context"
	"time"
)

// timing holds the periods of a log's housekeeping.
type timing struct {
	// tick is how often logs are looked at. Where there are many, the idle ones take turns.
	tick time.Duration
	// An open ledger is closed after ledgerIdle without a write, or at ledgerAge. One
	// that stands in the way of trimming is closed after trimDelay.
	ledgerIdle, ledgerAge, trimDelay time.Duration
	// cursorIdle is how long a cursor keeps a ledger open for acks that do not come.
	cursorIdle time.Duration
	// unsubscribedRetention is how long a log with no subscription and no retention policy keeps a ledger.
	unsubscribedRetention time.Duration
	// peerStall is how long a peer that is behind stands still before its marks are saved.
	peerStall time.Duration
}

var defaultTiming = timing{
	tick:       time.Second,
	ledgerIdle: 10 * time.Minute, ledgerAge: 4 * time.Hour, trimDelay: 30 * time.Second,
	cursorIdle:            5 * time.Minute,
	unsubscribedRetention: 24 * time.Hour,
	peerStall:             2 * time.Second,
}

// minEarlyCloseBytes is the least for which a ledger that is still being written is closed early.
const minEarlyCloseBytes = 256 << 10

// checkHousekeeping starts whatever housekeeping is due. For an idle log it is only a few comparisons.
func (l *Log) checkHousekeeping(now time.Time) {
	l.writer.update(func() {
		if l.err != nil || l.nonPersistent {
			return
		}
		rules, expired := l.Trimmer.expired(now)
		due := l.snapshots.due(now, l.writer.open == nil) || rules.ToDeclare(expired) > 0 || len(rules.Trimmable(expired[:min(len(expired), 1)])) > 0
		for _, c := range l.cursors.byName {
			due = due || c.shouldCloseLedger(now)
		}
		if due && !l.housekeepingRunning {
			l.housekeepingRunning = l.tasks.Go(l.runHousekeeping)
			l.scanHandle.MarkActive()
		}
		l.Duplicates.index.forgetIfIdle(now)
		l.Producers.checkNames(now)
		l.writer.shrink(now)
		if l.writer.open != nil && l.shouldRollOver(now, len(expired)) {
			l.writer.queue.RollOver()
		}
	})
}

// shouldRollOver reports whether the open ledger is to be closed before it is full. mu is held.
func (l *Log) shouldRollOver(now time.Time, expired int) bool {
	t, open, segments := &l.service.timing, l.writer.open, len(l.chain.segments)
	idle, age := open.segment.idleFor(now), l.writer.queue.LedgerAge(now)
	drained := idle > t.trimDelay && max(expired, len(l.Compactor.expiredOnceCompacted(now))) == segments
	// A trickle of writes would keep a ledger open, and all that is in it, for hours.
	// Where older ledgers are held anyway, nothing is gained by making more.
	nextInLine := age > t.trimDelay && l.writer.queue.LedgerSize() >= minEarlyCloseBytes && segments <= 2 && !l.Trimmer.retention.forever()
	misplaced := l.shouldLeave(open.writer) || l.writer.next != nil && l.shouldLeave(l.writer.next.writer)
	return idle > t.ledgerIdle || age > t.ledgerAge || drained || nextInLine || misplaced
}

func (l *Log) runHousekeeping(ctx context.Context) {
	l.housekeeping.Lock()
	defer l.housekeeping.Unlock()
	l.mu.Lock()
	closed, first, declared := l.err != nil, l.chain.first, l.Trimmer.declared
	l.mu.Unlock()
	if !closed {
		if err := l.tidy(ctx, time.Now()); err != nil && ctx.Err() == nil {
			l.service.logger.Warn("a log could not be tidied", "log", l.records.name, "error", err)
		}
	}
	l.mu.Lock()
	l.housekeepingRunning = false
	news := len(l.Replication.regions) > 0 && (l.chain.first != first || l.Trimmer.declared != declared)
	l.mu.Unlock()
	if news && l.opts.OnAppend != nil {
		l.opts.OnAppend()
	}
}

// tidy saves the snapshot, trims, and closes idle cursors' ledgers, as far as each is due. housekeeping is held.
func (l *Log) tidy(ctx context.Context, now time.Time) (err error) {
	l.mu.Lock()
	rules, expired := l.Trimmer.expired(now)
	snapshot := l.snapshots.due(now, l.writer.open == nil) || !l.snapshots.covers(endOf(rules.Trimmable(expired)))
	l.mu.Unlock()
	if snapshot {
		err = l.snapshots.save(ctx)
	}
	if err == nil {
		err = l.Trimmer.declareUnneeded(ctx, now)
	}
	if err == nil {
		err = l.Trimmer.trim(ctx, now)
	}
	for _, c := range l.Cursors() {
		if err == nil && c.shouldCloseLedger(now) {
			err = c.checkpointAndClose(ctx)
		}
	}
	return err
}

// Truncate deletes the ledgers below an index, whatever the retention. Those that a cursor
// or a peer still needs go once it does not.
func (l *Log) Truncate(ctx context.Context, below int64) error {
	if err := l.Properties.raise(ctx, truncatedProperty, below); err != nil {
		return err
	}
	return l.runTask(ctx, func(ctx context.Context) error {
		// Only a closed ledger can go. One with writes under way is left to the next check.
		if l.writer.rollOver(ctx) != nil {
			return errClosed
		}
		l.runHousekeeping(ctx)
		return nil
	})
}

// evict deletes the closed ledgers up to the given one, unless something has claimed them meanwhile.
func (l *Log) evict(ctx context.Context, through int64) error {
	return l.runTask(ctx, func(ctx context.Context) error {
		l.Trimmer.allowEviction(through)
		defer l.Trimmer.allowEviction(0)
		// An open one goes in a later round. Waiting for it could mean waiting for the room that this is to make.
		l.writer.rollOverIf(func(open *openLedger) bool { return open.segment.Ledger <= through })
		l.runHousekeeping(ctx)
		return nil
	})
}

// Shrink drops the state that no longer matters. A snapshot does so too, but a log that takes no entries makes none.
func (l *Log) Shrink(now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.Producers.sweepNames(now, true)
	l.snapshots.forget(now)
}

// About what a log spends on each of the things that it can have any number of, in bytes.
const (
	// segmentCost includes the ledger's record, which every node follows, and the bookie's record of it.
	segmentCost = 768
	originCost  = 256
	extentCost  = 32 + extentSpan/8
	delayedCost = 8
	// A subscription keeps a bitmap of the delayed entries that it holds back.
	delayedPerByte = 4
	// A replicated subscription's acks are also kept by number, and for each peer that lacks them.
	replicatedAckCopies = 4
)

// Footprint returns about how many bytes of memory the log's state takes: its chain, its sequence index and the times
// of its delayed entries, and apart from those the producers' names. Its cursors' acks and its cached entries are not in it.
func (l *Log) Footprint() (bytes, names int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	s := &l.summary
	delayed := s.schedule.Len()
	bytes = segmentCost*int64(len(l.chain.segments)) + originCost*int64(len(s.marks)) + extentCost*s.sequenceIndex.extentCount() +
		delayedCost*delayed + delayed*int64(len(l.cursors.byName))/delayedPerByte
	if !s.hidden.IsEmpty() {
		bytes += int64(s.hidden.GetSizeInBytes())
	}
	return bytes + s.replicateTo.bytes() + l.Duplicates.footprint(), s.producers.bytes
}

// Footprint returns about how many bytes of memory the cursor's acks take, and the index after the last of them.
func (c *Cursor) Footprint() (bytes, end int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	bytes = c.acks.Footprint()
	for _, set := range c.earlyAcks.sets {
		bytes += set.Footprint()
	}
	if c.replicated != nil {
		bytes *= replicatedAckCopies
	}
	return bytes, c.acks.Last() + 1
}

// Scatters reports whether an ack, of a whole entry or of a part, would add to the holes or the partly acked batches.
func (c *Cursor) Scatters(index int64, partly bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.acks.Scatters(index, partly)
}
