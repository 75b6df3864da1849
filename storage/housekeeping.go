package storage

import (
	"context"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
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

const (
	// minEarlyCloseBytes is the least for which a ledger that is still being written is closed early.
	minEarlyCloseBytes = 256 << 10
	// snapshotBytes bounds the replay after a crash, give or take a tick's worth of writes.
	snapshotBytes = 8 << 20
)

// Retention says how much to keep of what every cursor and peer is done with.
// Either limit at zero keeps nothing; a negative one is no limit.
type Retention struct {
	Time time.Duration
	Size int64
	// Unset says that no policy gives the limits. A log with no subscription then keeps its entries for one to come.
	Unset bool
	// Independent says that this region has chosen the limits for itself. It then keeps nothing for what its peers
	// keep, and they keep nothing for it.
	Independent bool
}

func (r Retention) forever() bool { return r.Time < 0 && r.Size < 0 }

func (r Retention) none() bool { return r.Time == 0 || r.Size == 0 }

// retentionState is the part of a Log that decides what may be trimmed. l.mu guards it.
type retentionState struct {
	retention Retention
	peerState
	releaseState
	// holdFrom, unless nil, is an index from which nothing is trimmed.
	holdFrom *int64
	// truncated is the index below which retention has none.
	truncated int64
	// evictThrough is the last ledger that an eviction under way may take.
	evictThrough int64
	evictions    Evictions
	// Nothing is trimmed until the log has been told both.
	retentionSet, peersSet bool

	// snapshotEnd is where the saved snapshot ends, and unsnapshotted the size of the entries after it.
	snapshotEnd, unsnapshotted int64
	housekeepingRunning        bool
}

// SetRetention sets what is kept beyond what cursors and peers need.
func (l *Log) SetRetention(r Retention) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.retention, l.retentionSet = r, true
	l.scanHandle.MarkActive()
}

// Hold keeps the entries from an index on, in place of any earlier hold. Unlike
// a cursor, it can keep a ControlEntry. It is not saved.
func (l *Log) Hold(from int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.holdFrom = &from
}

// checkHousekeeping starts whatever housekeeping is due. For an idle log it is only a few comparisons.
func (l *Log) checkHousekeeping(now time.Time) {
	l.mu.Lock()
	if l.err != nil || l.nonPersistent {
		l.mu.Unlock()
		return
	}
	expired := l.expired(now)
	due := l.wantsSnapshot(now) || l.toDeclare(expired) > 0 || l.trimmable(min(expired, 1)) > 0
	for _, c := range l.cursors {
		due = due || c.shouldCloseLedger(now)
	}
	if due && !l.housekeepingRunning {
		l.housekeepingRunning = l.tasks.Go(l.runHousekeeping)
		l.scanHandle.MarkActive()
	}
	l.checkNames(now)
	l.queue.shrink()
	if l.queue.len() == 0 {
		l.pendingMarks, l.pendingProducers = nil, nil
	}
	if open := l.open; open != nil {
		t, idle := &l.service.timing, now.Sub(time.UnixMilli(open.segment.Written))
		age := now.Sub(open.opened)
		drained := idle > t.trimDelay && max(expired, l.expiredOnceCompacted(now)) == len(l.chain.segments)
		// A trickle of writes would keep a ledger open, and all that is in it, for hours.
		// Where older ledgers are held anyway, nothing is gained by making more.
		nextInLine := age > t.trimDelay && open.size >= minEarlyCloseBytes && len(l.chain.segments) <= 2 && !l.retention.forever()
		open.full = open.full || idle > t.ledgerIdle || age > t.ledgerAge || drained || nextInLine ||
			l.service.bookieWatcher.ShouldRollOver(open.writer, l.placement())
	}
	l.advanceAndUnlock()
}

func (l *Log) wantsSnapshot(now time.Time) bool {
	// A large summary is saved less often, so that snapshots stay a small share of what is written.
	interval := max(snapshotBytes, replayPerDelayed*l.summary.schedule.Len(),
		replayPerExtent*l.summary.sequenceIndex.extentCount(), l.summary.producerBytes)
	if l.unsnapshotted >= interval || (l.open == nil && l.snapshotEnd < l.chain.end) {
		return true
	}
	return l.peersWantSaving(now)
}

func (l *Log) runHousekeeping(ctx context.Context) {
	l.housekeeping.Lock()
	defer l.housekeeping.Unlock()
	now := time.Now()
	l.mu.Lock()
	expired, closed, first, declared := l.trimmable(l.expired(now)), l.err != nil, l.chain.first, l.declared
	snapshot := l.wantsSnapshot(now) || (expired > 0 && l.chain.segments[expired-1].end() > l.snapshotEnd)
	l.mu.Unlock()

	var err error
	if snapshot && !closed {
		err = l.saveSnapshot(ctx)
	}
	if err == nil && !closed {
		err = l.declareUnneeded(ctx, now)
	}
	if err == nil && !closed {
		err = l.trim(ctx, now)
	}
	for _, c := range l.Cursors() {
		if err == nil && !closed && c.shouldCloseLedger(now) {
			err = c.checkpointAndClose(ctx)
		}
	}
	if err != nil && ctx.Err() == nil {
		l.service.logger.Warn("a log could not be tidied", "log", l.records.name, "error", err)
	}
	l.mu.Lock()
	l.housekeepingRunning = false
	news := len(l.peerRegions) > 0 && (l.chain.first != first || l.declared != declared)
	l.mu.Unlock()
	if news && l.opts.OnAppend != nil {
		l.opts.OnAppend()
	}
}

// saveSnapshot saves the summary and the peers' marks, if either has changed. l.housekeeping is held.
func (l *Log) saveSnapshot(ctx context.Context) error {
	l.mu.Lock()
	end, size, changed := l.summary.end, l.unsnapshotted, l.summary.end != l.snapshotEnd || len(l.unsavedPeers) > 0 || l.dedup.unsaved
	l.unsavedPeers, l.dedup.unsaved = nil, false
	if !changed {
		l.mu.Unlock()
		return nil
	}
	l.summary.forget(l.chain.first, l.compacted.Load(), time.Now())
	l.forgetDue(time.Now())
	snapshot := encodeSnapshot(&l.summary, l.peerReports)
	l.mu.Unlock()

	err := l.snapshotLog.checkpointAndClose(ctx, snapshot)
	l.mu.Lock()
	defer l.mu.Unlock()
	if err != nil {
		l.dedup.unsaved = true
		return err
	}
	l.snapshotEnd, l.unsnapshotted = end, l.unsnapshotted-size
	return nil
}

func (l *Log) subscribed() bool {
	for _, c := range l.cursors {
		if c.Durable() {
			return true
		}
	}
	return false
}

// needed returns the first index that a cursor, a hold or compaction needs. l.mu is held.
func (l *Log) needed() int64 { return min(l.neededByReaders(), l.uncompactedFrom()) }

// neededByReaders is needed, but for compaction.
func (l *Log) neededByReaders() int64 {
	needed := l.chain.end
	for _, c := range l.cursors {
		needed = min(needed, c.firstNeeded())
	}
	if l.holdFrom != nil {
		needed = min(needed, *l.holdFrom)
	}
	return needed
}

// expired returns how many of the oldest segments nothing in this region has a claim on. l.mu is held.
func (l *Log) expired(now time.Time) int { return l.expiredBelow(now, l.needed()) }

func (l *Log) expiredBelow(now time.Time, needed int64) (count int) {
	if !l.retentionSet || !l.peersSet || len(l.chain.segments) == 0 {
		return 0
	}
	unsubscribed, r, unretained := l.unsubscribed(), l.retention, max(l.truncated, l.unneeded)
	if first := l.chain.segments[0].end(); first > needed || r.forever() && first > unretained {
		return 0
	}
	// newer is the size of the acked entries after the segment in hand.
	newer := l.chain.bytesFrom(l.chain.first) - l.chain.bytesFrom(needed)
	for _, s := range l.chain.segments {
		newer -= s.Bytes
		age := now.Sub(time.UnixMilli(s.Written))
		kept := unsubscribed && l.awaitsSubscription(s, now) && s.Ledger > l.evictThrough
		if !r.none() {
			kept = (r.Time < 0 || age < r.Time) && (r.Size < 0 || newer < r.Size)
		}
		if kept && s.end() > unretained || s.end() > needed || s.end() > l.unneeded && !l.peersHave(s) {
			break
		}
		count++
	}
	return count
}

// trim deletes the expired ledgers, as far as the snapshot reaches. l.housekeeping is held.
func (l *Log) trim(ctx context.Context, now time.Time) error {
	below, err := l.saveIDsOfExpired(ctx, now)
	if err != nil {
		return err
	}
	for {
		// They leave memory first, under the lock that a new cursor needs to claim them.
		l.mu.Lock()
		var change cluster.Change
		count, unsubscribed := 0, l.unsubscribed()
		for _, s := range l.chain.segments[:l.trimmable(min(l.expired(now), partsPerChange))] {
			// While a ledger rolls, the last one's seal may not be on record yet.
			if !s.Sealed || s.end() > min(l.snapshotEnd, below) || (l.rollover != nil && s.end() == l.chain.end) {
				break
			}
			change.Deletes = append(change.Deletes, l.records.partKey(s.part()), ledger.Key(s.Ledger))
			if unsubscribed && l.awaitsSubscription(s, now) && s.Ledger <= l.evictThrough {
				l.evictions = l.evictions.Plus(Evictions{Entries: s.Entries, Bytes: s.Bytes, Last: now.UnixMilli()})
				l.service.metrics.evictedEntries.Add(float64(s.Entries))
			}
			l.chain.first = s.end()
			count++
		}
		l.chain.segments = slices.Delete(l.chain.segments, 0, count)
		first, evictions := l.chain.first, l.evictions
		l.mu.Unlock()
		if count == 0 {
			return nil
		}
		if _, err := l.records.commitHead(ctx, change, func(h *headRecord) { h.Start, h.Evictions = first, evictions }); err != nil {
			return err
		}
	}
}
