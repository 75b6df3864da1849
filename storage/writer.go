package storage

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/storage/internal/appendq"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

var (
	// ErrDuplicate says that the log already holds the entry, durably.
	ErrDuplicate = errors.New("the entry is a duplicate")
	// ErrOutOfOrder refuses a copy that does not follow on from its origin's mark.
	ErrOutOfOrder = errors.New("an earlier entry of the origin is missing")
)

// Appender is one producer's way into a log. Once one of its appends has failed,
// every later one does, so that a resend cannot be overtaken.
type Appender struct {
	writer *logWriter
	err    error
	// after is what the log must have before it takes anything from the appender.
	after Marks
	// While it is corked, unflushed is the ledger's writer that has its entries and has not sent them.
	corked    bool
	unflushed *ledger.Writer
}

// NewAppender returns an appender, which needs no closing.
func (l *Log) NewAppender() *Appender { return l.NewAppenderAfter(nil) }

// NewAppenderAfter returns an appender that fails with ErrOutOfOrder unless its entries would be stored after some marks.
func (l *Log) NewAppenderAfter(marks Marks) *Appender {
	return &Appender{writer: &l.writer, after: marks}
}

// AppendAndWait returns once the entries are durable.
func (a *Appender) AppendAndWait(ctx context.Context, entries ...Entry) (err error) {
	outcomes := make(chan error, len(entries))
	for _, e := range entries {
		a.Append(e, func(_ Position, err error) { outcomes <- err })
	}
	for i := 0; i < len(entries) && err == nil; i++ {
		err = tasks.AwaitOutcome(ctx, outcomes)
	}
	return err
}

// Append copies an entry into the log, and never blocks: the caller bounds what it has in flight.
//
// done runs once the entry is synced on an ack quorum, or cannot be. It runs in
// the order of the calls, perhaps before Append returns, and must not block.
// ErrDuplicate comes only once the original is safe, and is not a failure.
func (a *Appender) Append(e Entry, done func(Position, error)) {
	e.setTime()
	switch written := a.writer.apply(func() { a.writer.push(a, &e, done) }); {
	case written == nil:
	case a.corked:
		a.unflushed = written // any earlier one's ledger has ended
	default:
		written.Flush()
	}
}

// Cork has Append keep entries back until Uncork, so that they go to the bookies as one batch. Other writes to the log
// may wait for them, so the caller must not block meanwhile. Only an appender that one goroutine uses may be corked.
func (a *Appender) Cork() { a.corked = true }

// Uncork sends what was kept back.
func (a *Appender) Uncork() {
	written := a.unflushed
	a.corked, a.unflushed = false, nil
	if written != nil {
		written.Flush()
	}
}

// AppendAll is Append for a run of entries, which go to the bookies together. done runs once, after the outcomes of
// these and all earlier appends, with what was stored of them and the first failure. A duplicate is none.
func (a *Appender) AppendAll(entries []Entry, done func(stored MessageCount, err error)) {
	var stored MessageCount
	var failure error
	left := make([]MessageCount, max(len(entries), 1))
	each := func(_ Position, err error) {
		if err == nil {
			stored = stored.plus(left[0])
		} else if failure == nil && !errors.Is(err, ErrDuplicate) {
			failure = err
		}
		left = left[1:]
		if len(left) == 0 {
			done(stored, failure)
		}
	}
	a.writer.update(func() {
		for i, e := range entries {
			left[i].Add(&e)
			e.setTime()
			a.writer.push(a, &e, each)
		}
		if len(entries) == 0 {
			turn := Duplicate() // which only waits for those before it
			a.writer.push(a, &turn, each)
		}
	})
}

// logWriter carries out what its appendq.Queue decides: it writes, closes and makes the log's ledgers, adds confirmed
// entries to the log, and delivers the outcomes. Every event goes through update. mu guards it.
type logWriter struct {
	*logEnv
	tail       *tailCache
	cursors    *cursorSet
	origins    *Origins
	sequences  *Sequences
	producers  *Producers
	duplicates *Duplicates
	// onDelivered follows each delivery, with no lock held.
	onDelivered func(delivery)

	queue appendq.Queue[pendingAppend]
	// open is the ledger at the end of the chain while this log writes it, and next one that is yet to be opened.
	open, next *openLedger
	// rollover is not nil while a ledger is being closed or made, and is closed when that ends.
	rollover chan struct{}
	// due waits to be delivered, by one goroutine at a time so that the outcomes stay in order.
	due        delivery
	delivering bool
}

type openLedger struct {
	writer  *ledger.Writer
	segment *Segment
	// madeUnder is the log's placement from before the members were chosen.
	madeUnder *Placement
}

type queuedAppend = appendq.Append[pendingAppend]

type pendingAppend struct {
	entry    Entry
	appender *Appender
	done     func(Position, error)
	// duplicateCheck is set if the entry may be a DuplicateCopy.
	duplicateCheck *duplicateCheck
}

// delivery is some outcomes, and what their entries have added to the log and to its cache.
type delivery struct {
	outcomes    []outcome
	grew        bool
	end, cached int64
}

type outcome struct {
	done     func(Position, error)
	position Position
	err      error
}

// update runs an event under mu, and acts on it. It runs callbacks and sends entries only once it has released mu.
func (w *logWriter) update(event func()) {
	if written := w.apply(event); written != nil {
		written.Flush()
	}
}

// apply is update, but returns the ledger's writer if that has entries to flush.
func (w *logWriter) apply(event func()) (written *ledger.Writer) {
	w.mu.Lock()
	event()
	written = w.advance()
	due := w.takeDelivery()
	w.mu.Unlock()

	for len(due.outcomes) > 0 {
		for _, o := range due.outcomes {
			o.done(o.position, o.err)
		}
		w.onDelivered(due)
		w.mu.Lock()
		w.delivering = false
		due = w.takeDelivery()
		w.mu.Unlock()
	}
	return written
}

// takeDelivery returns nothing if another goroutine is delivering, since that one will come back for more.
func (w *logWriter) takeDelivery() (due delivery) {
	if !w.delivering && len(w.due.outcomes) > 0 {
		due, w.due, w.delivering = w.due, delivery{}, true
		due.end, due.cached = w.chain.end, w.tail.uncharged
		w.tail.uncharged = 0
	}
	return due
}

// push is the event of an append.
func (w *logWriter) push(a *Appender, e *Entry, done func(Position, error)) {
	p := queuedAppend{Err: w.admit(a, e), Value: pendingAppend{appender: a, done: done}}
	if p.Err == nil {
		a.after = nil // if an earlier append fails, so does this one
		p.Raw = e.encodeInPlace()
		p.Value.entry = *e
	} else if !errors.Is(p.Err, ErrDuplicate) {
		a.err = p.Err
	}
	if !w.nonPersistent {
		w.queue.Push(p)
		return
	}
	if p.Err == nil {
		w.chain.extend(&p.Value.entry)
		w.chain.readable.Store(w.chain.end)
		w.tail.add(&p.Value.entry, p.Raw)
		w.due.grew = true
	}
	w.answer(&p, p.Value.entry.Position)
}

// admit decides whether an entry is new. One that a producer has sent here gets the next sequence number.
func (w *logWriter) admit(a *Appender, e *Entry) error {
	sequencer, own := w.sequences.sequencer(), w.origins.current()
	switch {
	case a.err != nil:
		return a.err
	case !sequencer.Reached(a.after):
		return ErrOutOfOrder
	case w.err != nil:
		return w.err
	case e.Origin != (Origin{}):
		err := sequencer.AdmitCopy(e, own, time.Now())
		if err == nil {
			w.summary.clock.lead = sequencer.Clock.lead // no entry tells when it came
		}
		return err
	}
	err := w.producers.admit(e)
	if err == nil {
		sequencer.Number(e, own, w.service.node.RegionVersion() >= version.V2)
	}
	return err
}

// awaitPending returns once the appends under way have their outcomes. It runs first under mu, which may report that
// there is no need to wait.
func (w *logWriter) awaitPending(ctx context.Context, first func() (wait bool)) error {
	outcome := make(chan error, 1)
	done := func(_ Position, err error) { outcome <- err }
	wait := false
	w.update(func() {
		wait = first()
		if wait {
			w.queue.Push(queuedAppend{Value: pendingAppend{appender: &Appender{}, done: done}})
		}
	})
	if !wait {
		return nil
	}
	return tasks.AwaitOutcome(ctx, outcome)
}

// advance carries out the queue's actions. It returns the ledger's writer if that has entries to flush.
func (w *logWriter) advance() (written *ledger.Writer) {
	answered := len(w.due.outcomes)
	for {
		switch action, p := w.queue.Next(); action {
		case appendq.Confirm:
			w.confirm(&p.Value.entry, p.Raw)
			w.answer(p, p.Value.entry.Position)
		case appendq.Answer:
			w.answer(p, Position{})
		case appendq.Fail:
			p.Value.appender.err = p.Err
			w.sequences.forgetPending()
			w.answer(p, Position{})
		case appendq.Write:
			if !w.duplicates.readyToWrite(p) {
				w.queue.HoldBack()
				continue
			}
			written = w.open.writer
			written.Add(p.Raw)
			w.queue.Written()
		case appendq.CloseLedger:
			w.makeReadable()
			w.closeLedger()
		case appendq.CreateLedger:
			w.createLedger()
		case appendq.OpenLedger:
			w.openNext()
		case appendq.CreateAhead:
			w.createAhead()
		case appendq.SwitchLedger:
			w.makeReadable()
			w.switchLedger()
		case appendq.Wait:
			if len(w.due.outcomes) > answered {
				w.scanHandle.MarkActive()
				w.makeReadable()
				if len(w.queue.Pending()) == 0 {
					w.producers.forgetPending()
				}
			}
			if w.rollover != nil && !w.queue.Rolling() {
				close(w.rollover)
				w.rollover = nil
			}
			return written
		}
	}
}

// pending returns the appends that await their outcome, and inFlight those of them that the ledger's writer has.
func (w *logWriter) pending() []queuedAppend  { return w.queue.Pending() }
func (w *logWriter) inFlight() []queuedAppend { return w.queue.InFlight() }

func (w *logWriter) rolling() bool { return w.queue.Rolling() }

// openedWithin reports whether a segment's ledger is the open one, and is younger than an age.
func (w *logWriter) openedWithin(s *Segment, now time.Time, age time.Duration) bool {
	return w.open != nil && w.open.segment == s && w.queue.LedgerAge(now) < age
}

// progressCallback returns what a ledger's writer is to call. That runs on a goroutine which all logs share, the
// bookie's or a connection's, so it takes no lock of the log and leaves the rest to a worker.
func (w *logWriter) progressCallback() func() {
	var queued atomic.Bool
	job := func() {
		w.update(func() {
			queued.Store(false)
			w.readProgress()
		})
	}
	return func() {
		if !queued.Swap(true) {
			w.service.workers.Run(job)
		}
	}
}

func (w *logWriter) readProgress() {
	if w.open != nil {
		confirmed, broken := w.open.writer.Confirmed()
		w.queue.Progress(confirmed.Entries, broken)
		w.due.outcomes = slices.Grow(w.due.outcomes, int(confirmed.Entries-w.open.segment.Entries))
	}
}

func (w *logWriter) answer(p *queuedAppend, position Position) {
	w.due.outcomes = append(w.due.outcomes, outcome{done: p.Value.done, position: position, err: p.Err})
}

// confirm makes an entry part of the log.
func (w *logWriter) confirm(e *Entry, raw []byte) {
	s, size := w.chain.extend(e), len(raw)
	s.Newest = max(s.Newest, e.Time)
	s.Bytes += int64(size)
	s.add(w.publishTime(e), size)
	w.summary.unsavedBytes += int64(size)
	w.summary.add(e, w.origins.current())
	w.tail.add(e, raw)
	w.cursors.onEntryAppended(e)
	w.due.grew = true
}

func (w *logWriter) makeReadable() {
	if w.chain.readable.Swap(w.chain.end) != w.chain.end {
		w.open.segment.Written = time.Now().UnixMilli()
	}
}

// startStep runs the slow part of a rollover in a task, and tells the queue its result.
func (w *logWriter) startStep(work func(context.Context) error, finished func(error)) {
	w.scanHandle.MarkActive()
	if w.rollover == nil {
		w.rollover = make(chan struct{})
	}
	started := w.tasks.Go(func(ctx context.Context) {
		err := work(ctx)
		w.update(func() { finished(err) })
	})
	if !started {
		finished(errClosed)
	}
}

// sealOpen stops the open ledger's writer. It returns the change that records its end, and forgets the ledger made ahead.
func (w *logWriter) sealOpen() cluster.Change {
	_, broken := w.open.writer.Confirmed()
	closed := w.open.writer.Finish()
	if broken != nil {
		w.tasks.Go(func(context.Context) { // writing the log may block, and mu is held
			w.service.logger.Warn("closing a ledger early", "log", w.records.name, "ledger", closed.ID, "error", broken)
		})
	}
	w.open = nil
	change := w.chain.sealLast(w.summary.marks, w.records, closed.Save())
	if w.next != nil {
		change.Deletes = append(change.Deletes, w.records.partKey(nextLedgerPart))
	}
	return change
}

// commitClose commits a change from sealOpen.
func (w *logWriter) commitClose(change cluster.Change) {
	w.startStep(func(ctx context.Context) error {
		_, err := w.records.commit(ctx, change)
		return err
	}, func(err error) {
		if err != nil {
			w.abandon(err)
		}
		w.queue.Closed(err)
	})
}

func (w *logWriter) closeLedger() {
	change := w.sealOpen()
	if w.next != nil {
		change.Deletes, w.next = append(change.Deletes, ledger.Key(w.next.segment.Ledger)), nil
	}
	w.commitClose(change)
}

func (w *logWriter) switchLedger() {
	change := w.sealOpen()
	w.openNext()
	change.Puts = append(change.Puts, w.open.segment.record(w.records))
	w.commitClose(change)
}

// openNext puts the ledger that was made at the end of the chain. Only now is it known where one made ahead starts.
func (w *logWriter) openNext() {
	w.open, w.next = w.next, nil
	s := w.open.segment
	s.Start, s.Before, s.Written = w.chain.end, w.summary.ownCount, time.Now().UnixMilli()
	w.chain.segments = append(w.chain.segments, s)
	w.readProgress() // a writer that is broken from the start never calls back
	if w.open.madeUnder != w.placementPolicy.Load() && w.shouldLeave(w.open.writer) {
		w.queue.RollOver() // SetPlacement could not see a ledger that was being made
	}
}

func (w *logWriter) createLedger() {
	var next *openLedger
	s := &Segment{Start: w.chain.end, Before: w.summary.ownCount}
	w.startStep(func(ctx context.Context) (err error) {
		w.awaitDiskSpace(ctx)
		next, err = w.makeLedger(ctx, s, s.key)
		return err
	}, func(err error) {
		w.next = next
		w.queue.Created(time.Now(), w.service.ledgerSize, err)
	})
}

// createAhead does not wait for disk space, since that may have to come from closing the open ledger.
func (w *logWriter) createAhead() {
	var next *openLedger
	w.startStep(func(ctx context.Context) (err error) {
		err = version.Require(w.service.node.RegionVersion(), version.V2, "making a ledger ahead")
		if err == nil {
			next, err = w.makeLedger(ctx, &Segment{}, func(r *logRecords) string { return r.partKey(nextLedgerPart) })
		}
		if err == nil {
			next.writer.Announce()
		}
		return err
	}, func(err error) {
		w.next = next
		w.queue.CreatedAhead(time.Now(), w.service.ledgerSize, err)
	})
}

// makeLedger gives a segment a new ledger, and records both. key returns where the segment's record goes. mu is not held.
func (w *logWriter) makeLedger(ctx context.Context, s *Segment, key func(*logRecords) string) (*openLedger, error) {
	madeUnder := w.placementPolicy.Load()
	record, err := w.service.ledgers.Prepare(ctx, w.ledgerMetadata(""), w.placement(), false)
	if err != nil {
		return nil, err
	}
	s.Ledger = record.ID
	change := record.Save()
	change.Puts = append(change.Puts, cluster.Record{Key: key(w.records), Value: segmentFormat.Marshal(s)})
	record.Revision, err = w.records.commit(ctx, change)
	if err != nil {
		return nil, err
	}
	return &openLedger{segment: s, writer: w.service.ledgers.Write(record, false, w.progressCallback()), madeUnder: madeUnder}, nil
}

// awaitDiskSpace holds the log's appends back while too many disks are full, but about to have space again.
// A producer can outrun eviction, and is then to be slowed rather than refused.
func (w *logWriter) awaitDiskSpace(ctx context.Context) {
	for began := time.Now(); time.Since(began) < spaceWaitTimeout; {
		err := w.service.bookieWatcher.Writable(w.placement())
		expected := errors.Is(err, volume.ErrFull) && time.Since(began) < spaceNoticeTTL || w.service.evictor.freeingSpace(err)
		if !expected || w.failure() != nil || !tasks.Sleep(ctx, spacePollInterval) {
			return
		}
	}
}

// addOpenLedger puts the confirmed size of the open ledger, if there is one, under its id.
func (w *logWriter) addOpenLedger(sizes map[int64]ledger.Point) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.open != nil {
		sizes[w.open.segment.Ledger], _ = w.open.writer.Confirmed()
	}
}

// rollOverIf has the open ledger take no more entries if due, which runs under mu, says so of it or of the one made ahead.
func (w *logWriter) rollOverIf(due func(*openLedger) bool) {
	w.update(func() {
		if w.open != nil && (due(w.open) || w.next != nil && due(w.next)) {
			w.queue.RollOver()
		}
	})
}

// rollOver closes the open ledger. It waits for that unless the ledger has entries that are yet to be confirmed.
func (w *logWriter) rollOver(ctx context.Context) error {
	w.update(w.queue.RollOver)
	w.mu.Lock()
	rollover := w.rollover
	w.mu.Unlock()
	if rollover != nil && !tasks.Await(ctx, rollover) {
		return ctx.Err()
	}
	return nil
}

// finish waits for the appends under way and closes the open ledger. No new ones are being admitted.
func (w *logWriter) finish(ctx context.Context) error {
	_ = w.awaitPending(ctx, func() bool { return true }) // their callers are told if they fail
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return w.rollOver(ctx)
}

// abandon is the event that fails every append, and leaves the open ledger for the next owner to recover.
func (w *logWriter) abandon(err error) {
	if w.open != nil {
		w.open.writer.Stop()
		w.open = nil
	}
	w.queue.Abandon(err)
}

// shrink frees the memory of an idle log. One that has been written since the last tick would only need it again. mu is held.
func (w *logWriter) shrink(now time.Time) {
	if w.open != nil && w.open.segment.idleFor(now) < w.service.timing.tick {
		return
	}
	w.queue.Shrink()
	if len(w.queue.Pending()) == 0 {
		w.sequences.forgetPending()
		w.producers.shrink()
	}
}
