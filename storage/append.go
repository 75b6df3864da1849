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

// writing is the part of a Log that takes entries in.
type writing struct {
	// queue is the appends that await their outcome, in order. The first handed
	// of them are with the open ledger's writer.
	queue  fifo[pending]
	handed int
	// aheadMarks, aheadClock and aheadProducers are where the summary will be once the queue is stored.
	aheadMarks     Marks
	aheadClock     Clock
	aheadProducers map[string]int64
	seen           seenSoFar
	dedup          deduplication

	open *openLedger
	// rolling is not nil while a task is closing or making a ledger, and is closed when it ends.
	rolling chan struct{}
	// fruitless counts the ledgers in a row that broke before confirming anything.
	fruitless int

	// outcomes wait to be delivered, by one goroutine at a time so that they stay in order.
	outcomes   []outcome
	delivering bool
	grew       bool
}

// openLedger is the ledger at the end of the chain, while this log writes it.
type openLedger struct {
	record  ledger.Ledger
	writer  *ledger.Writer
	segment *segment
	opened  time.Time
	size    int64 // of all that was handed to the writer
	// spent says that it is to be closed once what it has been handed is confirmed.
	spent bool
}

type pending struct {
	entry Entry
	// raw is nil for an append that stores nothing, and only waits its turn to be told err.
	raw  []byte
	err  error
	from *Appender
	done func(Position, error)
	// check is set if the entry may be a Repeat.
	check *repeatCheck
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
	l := a.log
	if e.Time == 0 {
		e.Time = time.Now().UnixMilli()
	}
	l.mu.Lock()
	p := pending{err: a.err, from: a, done: done}
	for origin, mark := range a.after {
		if p.err == nil && l.markAhead(origin) < mark {
			p.err = ErrOutOfOrder
		}
	}
	if p.err == nil {
		p.err = l.admit(&e)
	}
	if p.err == nil {
		a.after = nil // if an earlier append fails, so does this one
		p.raw = e.encode()
		e.Data = p.raw[len(p.raw)-len(e.Data):]
		p.entry = e
	} else if !errors.Is(p.err, ErrDuplicate) {
		a.err = p.err
	}
	if l.fleeting {
		l.appendFleeting(&p)
		return
	}
	l.queue.push(p)
	l.advance()
}

// admit decides whether an entry is new, and numbers it if it starts here.
func (l *Log) admit(e *Entry) error {
	if l.err != nil {
		return l.err
	}
	if l.aheadMarks == nil {
		l.aheadMarks, l.aheadClock, l.aheadProducers, l.seen = Marks{}, l.summary.clock, map[string]int64{}, seenSoFar{}
	}
	if e.Origin != (Origin{}) {
		return l.admitCopy(e)
	}
	if e.Producer != "" {
		if e.ProducerRevision != 0 && e.ProducerRevision != l.revisionOf(e.Producer) {
			return errStaleIDs
		}
		last, known := l.aheadProducers[e.Producer]
		if stored := l.summary.producers[e.Producer]; !known && stored != nil && stored.time != 0 {
			last, known = stored.last, true
		}
		// A note sets the id, even to a lower one.
		if known && e.ProducerFirst <= last && e.Kind != Note {
			return ErrDuplicate
		}
		l.aheadProducers[e.Producer] = e.ProducerLast
	}
	if !e.Local {
		e.Origin, e.Sequence = l.origin, l.markAhead(l.origin)+1
		l.aheadMarks[e.Origin] = e.Sequence
	}
	if l.service.node.RegionVersion() >= version.V2 {
		l.aheadClock.Stamp(e, l.origin)
		e.Seen = l.seen.take(e, l.summary.marks, l.aheadMarks)
	}
	return nil
}

func (l *Log) admitCopy(e *Entry) error {
	err := CheckCopy(e, l.markAhead(e.Origin), l.origin)
	if err == nil {
		l.aheadMarks[e.Origin] = e.Sequence
		l.seen.add(e)
		e.Late = l.aheadClock.Receive(e, time.Now())
		l.summary.clock.lead = l.aheadClock.lead // no entry tells when it came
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

func (l *Log) markAhead(origin Origin) uint64 {
	return max(l.aheadMarks[origin], l.summary.marks[origin])
}

// progress is the writer's callback.
func (l *Log) progress() {
	l.mu.Lock()
	l.advance()
}

// advance moves the queue on as far as it can go, and unlocks l.mu.
func (l *Log) advance() {
	var flush *ledger.Writer
	if open := l.open; open == nil {
		l.settle(0)
		if l.queue.len() > 0 {
			l.startRolling()
		}
	} else {
		confirmed, broken := open.writer.Confirmed()
		l.settle(confirmed.Entries)
		for ; l.handed < l.queue.len() && !open.spent; l.handed++ {
			if p := &l.queue.items()[l.handed]; p.raw != nil {
				if !l.readyToWrite(p) {
					break
				}
				open.writer.Add(p.raw)
				open.size += int64(len(p.raw))
				open.spent = open.size >= l.service.ledgerSize
				flush = open.writer
			}
		}
		if broken != nil || (open.spent && l.handed == 0) {
			l.startRolling()
		}
	}
	l.deliver()
	if flush != nil {
		flush.Flush()
	}
}

// settle takes from the queue what has its outcome, given how many entries of the open ledger are confirmed.
func (l *Log) settle(confirmed int64) {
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
	l.seat.Stir()
	l.queue.pop(settled)
	l.handed = max(l.handed-settled, 0)
	if l.queue.len() == 0 {
		clear(l.aheadProducers)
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
	if e.Kind != Message || l.expectsAcked {
		l.expectsAcked = false
		for _, c := range l.cursors {
			l.expectsAcked = c.arrived(e) || l.expectsAcked
		}
	}
	l.fruitless, l.grew = 0, true
}

// failQueue fails every append under way, and with them their appenders.
func (l *Log) failQueue(err error) {
	for _, p := range l.queue.items() {
		p.from.err = err
		l.outcomes = append(l.outcomes, outcome{done: p.done, err: err})
	}
	l.queue, l.handed, l.aheadMarks, l.aheadProducers = fifo[pending]{}, 0, nil, nil
}

// deliver unlocks l.mu and runs the callbacks that are due, unless another goroutine is doing so.
func (l *Log) deliver() {
	if l.delivering {
		l.mu.Unlock()
		return
	}
	for len(l.outcomes) > 0 {
		outcomes, grew, onAppend := l.outcomes, l.grew, l.opts.OnAppend
		cached, end := l.tail.unreported, l.chain.end
		l.outcomes, l.grew, l.tail.unreported, l.delivering = nil, false, 0, true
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
	if err != nil || l.fleeting {
		return err
	}
	if err := l.service.roster.Writable(l.placement()); !l.service.evictor.makingRoom(err) {
		return err
	}
	return nil
}
