package storage

import (
	"errors"
	"fmt"
	"time"

	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

var (
	// ErrDuplicate says that the log already holds the entry, durably.
	ErrDuplicate = errors.New("the entry is a duplicate")
	// ErrOutOfOrder refuses a copy that does not follow on from its origin's mark.
	ErrOutOfOrder = errors.New("an earlier entry of the origin is missing")
)

// appendState is the part of a Log that queues appends and writes them to the open ledger. l.mu guards it.
type appendState struct {
	// queue has the appends that await their outcome, in order. The first sentToWriter of them have been given to the
	// open ledger's writer.
	queue        fifo[pendingAppend]
	sentToWriter int
	// pendingMarks, pendingClock and pendingProducers are what the summary will have once the queue is stored. New
	// entries are numbered and deduplicated against them, so that they need not wait for the earlier ones.
	pendingMarks     Marks
	pendingClock     Clock
	pendingProducers map[string]int64
	seen             seenSoFar
	dedup            deduplication

	open *openLedger
	// rollover is not nil while a task is closing or making a ledger, and is closed when it ends.
	rollover chan struct{}
	// failedLedgers counts the ledgers in a row that broke before confirming anything.
	failedLedgers int

	// outcomes wait to be delivered, by one goroutine at a time so that they stay in order.
	outcomes   []outcome
	delivering bool
	appended   bool
}

// openLedger is the ledger at the end of the chain, while this log writes it.
type openLedger struct {
	record  ledger.Ledger
	writer  *ledger.Writer
	segment *segment
	opened  time.Time
	size    int64 // of all that was given to the writer
	// full says that the ledger takes no more entries, and is closed once those that it has are confirmed.
	full bool
}

type pendingAppend struct {
	entry Entry
	// raw is nil for an append that stores nothing, and only waits its turn to be told err.
	raw      []byte
	err      error
	appender *Appender
	done     func(Position, error)
	// duplicateCheck is set if the entry may be a DuplicateCopy.
	duplicateCheck *duplicateCheck
}

type outcome struct {
	done     func(Position, error)
	position Position
	err      error
}

// Appender is one producer's way into a log. Once one of its appends has failed,
// every later one does, so that a resend cannot be overtaken.
type Appender struct {
	log *Log
	err error
	// after is what the log must have before it takes anything from the appender.
	after Marks
}

// NewAppender returns an appender, which needs no closing.
func (l *Log) NewAppender() *Appender { return &Appender{log: l} }

// NewAppenderAfter returns an appender that fails with ErrOutOfOrder unless its entries would be stored after some marks.
func (l *Log) NewAppenderAfter(marks Marks) *Appender { return &Appender{log: l, after: marks} }

// Append copies an entry into the log, and never blocks: the caller bounds what it has in flight.
//
// done runs once the entry is synced on an ack quorum, or cannot be. It runs in
// the order of the calls, perhaps before Append returns, and must not block.
// ErrDuplicate comes only once the original is safe, and is not a failure.
func (a *Appender) Append(e Entry, done func(Position, error)) {
	if e.Time == 0 {
		e.Time = time.Now().UnixMilli()
	}
	a.log.mu.Lock()
	a.appendAndUnlock(&e, done)
}

func (a *Appender) appendAndUnlock(e *Entry, done func(Position, error)) {
	l := a.log
	p := pendingAppend{err: a.err, appender: a, done: done}
	for origin, mark := range a.after {
		if p.err == nil && l.pendingMark(origin) < mark {
			p.err = ErrOutOfOrder
		}
	}
	if p.err == nil {
		p.err = l.admit(e)
	}
	if p.err == nil {
		a.after = nil // if an earlier append fails, so does this one
		p.raw = e.encode()
		e.Data = p.raw[len(p.raw)-len(e.Data):]
		p.entry = *e
	} else if !errors.Is(p.err, ErrDuplicate) {
		a.err = p.err
	}
	if l.nonPersistent {
		l.appendNonPersistentAndUnlock(&p)
		return
	}
	l.queue.push(p)
	l.advanceAndUnlock()
}

// admit decides whether an entry is new. One that a producer has sent here gets the next sequence number.
func (l *Log) admit(e *Entry) error {
	if l.err != nil {
		return l.err
	}
	if l.pendingMarks == nil {
		l.pendingMarks, l.pendingClock, l.pendingProducers, l.seen = Marks{}, l.summary.clock, map[string]int64{}, seenSoFar{}
	}
	if e.Origin != (Origin{}) {
		return l.admitCopy(e)
	}
	if e.Producer != "" {
		if e.ProducerRevision != 0 && e.ProducerRevision != l.revisionOf(e.Producer) {
			return errStaleIDs
		}
		last, known := l.pendingProducers[e.Producer]
		if stored := l.summary.producers[e.Producer]; !known && stored != nil && stored.time != 0 {
			last, known = stored.last, true
		}
		// A control entry sets the id, even to a lower one.
		if known && e.ProducerFirst <= last && e.Kind != ControlEntry {
			return ErrDuplicate
		}
		l.pendingProducers[e.Producer] = e.ProducerLast
	}
	if !e.Local {
		e.Origin, e.Sequence = l.origin, l.pendingMark(l.origin)+1
		l.pendingMarks[e.Origin] = e.Sequence
	}
	if l.service.node.RegionVersion() >= version.V2 {
		l.pendingClock.Stamp(e, l.origin)
		e.Seen = l.seen.take(e, l.summary.marks, l.pendingMarks)
	}
	return nil
}

func (l *Log) admitCopy(e *Entry) error {
	err := CheckCopy(e, l.pendingMark(e.Origin), l.origin)
	if err == nil {
		l.pendingMarks[e.Origin] = e.Sequence
		l.seen.add(e)
		l.countCopy(e)
		e.Late = l.pendingClock.Receive(e, time.Now())
		l.summary.clock.lead = l.pendingClock.lead // no entry tells when it came
	}
	return err
}

// CheckCopy returns why a log with a mark of the copy's origin does not take it, if
// so. It is all of the deduplication between regions.
func CheckCopy(e *Entry, mark uint64, own Origin) error {
	start := e.Sequence
	if e.Kind == Gap {
		start = e.GapStart
	}
	switch {
	case e.Sequence <= mark:
		return ErrDuplicate
	case e.Origin == own || e.Local:
		return fmt.Errorf("entry %d cannot be a copy: it claims to start in this log", e.Sequence)
	case start > mark+1:
		return ErrOutOfOrder
	}
	return nil
}

func (l *Log) pendingMark(origin Origin) uint64 {
	return max(l.pendingMarks[origin], l.summary.marks[origin])
}

// onWriterProgress is the writer's callback.
func (l *Log) onWriterProgress() {
	l.mu.Lock()
	l.advanceAndUnlock()
}

// advanceAndUnlock completes the appends that are confirmed, gives further ones to the writer, and starts a rollover
// if one is due. It is called with l.mu held, and releases it before it runs callbacks or sends anything.
func (l *Log) advanceAndUnlock() {
	var flush *ledger.Writer
	if open := l.open; open == nil {
		l.completeAppends(0)
		if l.queue.len() > 0 {
			l.startRollover()
		}
	} else {
		confirmed, broken := open.writer.Confirmed()
		l.completeAppends(confirmed.Entries)
		for ; l.sentToWriter < l.queue.len() && !open.full; l.sentToWriter++ {
			if p := &l.queue.items()[l.sentToWriter]; p.raw != nil {
				if !l.readyToWrite(p) {
					break
				}
				open.writer.Add(p.raw)
				open.size += int64(len(p.raw))
				open.full = open.size >= l.service.ledgerSize
				flush = open.writer
			}
		}
		if broken != nil || (open.full && l.sentToWriter == 0) {
			l.startRollover()
		}
	}
	l.runCallbacksAndUnlock()
	if flush != nil {
		flush.Flush()
	}
}

// completeAppends moves the appends whose outcome is known from the queue to l.outcomes. confirmed is how many entries
// of the open ledger are confirmed.
func (l *Log) completeAppends(confirmed int64) {
	settled := 0
	for ; settled < l.queue.len(); settled++ {
		p := &l.queue.items()[settled]
		if p.raw != nil {
			if l.open == nil || l.open.segment.Entries == confirmed {
				break
			}
			l.confirm(&p.entry, len(p.raw))
		}
		l.outcomes = append(l.outcomes, outcome{done: p.done, position: p.entry.Position, err: p.err})
	}
	if settled == 0 {
		return
	}
	l.scanHandle.MarkActive()
	l.queue.pop(settled)
	l.sentToWriter = max(l.sentToWriter-settled, 0)
	if l.queue.len() == 0 {
		clear(l.pendingProducers)
	}
	if l.readable.Swap(l.chain.end) != l.chain.end {
		l.open.segment.Written = time.Now().UnixMilli()
	}
}

// confirm makes an entry part of the log.
func (l *Log) confirm(e *Entry, size int) {
	s := l.open.segment
	e.Index, e.Position = l.chain.end, Position{Ledger: s.Ledger, Entry: s.Entries}
	s.Entries++
	s.Newest = max(s.Newest, e.Time)
	s.Bytes += int64(size)
	s.add(l.publishTime(e), size)
	l.chain.end++
	l.unsnapshotted += int64(size)
	l.summary.add(e, l.origin)
	e.SequenceIDs = nil
	l.tail.add(e)
	if e.Kind != Message || l.hasEarlyAcks {
		l.hasEarlyAcks = false
		for _, c := range l.cursors {
			l.hasEarlyAcks = c.onEntryAppended(e) || l.hasEarlyAcks
		}
	}
	l.failedLedgers, l.appended = 0, true
}

// failQueue fails every append under way, and with them their appenders.
func (l *Log) failQueue(err error) {
	for _, p := range l.queue.items() {
		p.appender.err = err
		l.outcomes = append(l.outcomes, outcome{done: p.done, err: err})
	}
	l.queue, l.sentToWriter, l.pendingMarks, l.pendingProducers = fifo[pendingAppend]{}, 0, nil, nil
}

// runCallbacksAndUnlock unlocks l.mu and runs the callbacks that are due, unless another goroutine is doing so.
func (l *Log) runCallbacksAndUnlock() {
	if l.delivering {
		l.mu.Unlock()
		return
	}
	for len(l.outcomes) > 0 {
		outcomes, grew, onAppend := l.outcomes, l.appended, l.opts.OnAppend
		cached, end := l.tail.uncharged, l.chain.end
		l.outcomes, l.appended, l.tail.uncharged, l.delivering = nil, false, 0, true
		l.mu.Unlock()

		for _, o := range outcomes {
			o.done(o.position, o.err)
		}
		if grew && onAppend != nil {
			onAppend()
		}
		l.service.cache.charge(l, end, cached)
		l.mu.Lock()
	}
	l.delivering = false
	l.mu.Unlock()
}

// Writable returns why producers should be turned away for now, or nil.
func (l *Log) Writable() error {
	l.mu.Lock()
	err := l.err
	l.mu.Unlock()
	if err != nil || l.nonPersistent {
		return err
	}
	if err := l.service.bookieWatcher.Writable(l.placement()); !l.service.evictor.freeingSpace(err) {
		return err
	}
	return nil
}
