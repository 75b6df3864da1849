// Package appendq is the state machine that takes a log's appends through one ledger after another.
//
// A [Queue] does no I/O, reads no clock and takes no lock. After each event, its owner calls [Queue.Next] and carries
// out the actions until it gets [Wait]. So the ledger simulation runs the code that decides on receipts.
//
// # Invariants
//
//   - Appends get their outcomes in the order in which they were pushed.
//   - An append is confirmed only once the ledger's writer has confirmed its entry.
//   - A ledger is closed at the last entry that was confirmed, and only when no other can be.
//   - What a ledger did not confirm is written to the next one, but only once that end is on record. Had a recovery
//     closed the ledger instead, it might have kept those entries.
//   - A ledger that is made ahead is no part of the log until the change that closes the one before it. It may be written
//     meanwhile, but nothing in it is confirmed, since the next owner would delete it.
package appendq

import (
	"time"

	"github.com/geminga-mq/geminga/storage/internal/fifo"
)

// maxFailedLedgers is how many new ledgers the queue is tried in before its appends fail.
const maxFailedLedgers = 3

// Append is an entry that awaits its outcome.
type Append[T any] struct {
	// Raw is nil for an append that stores nothing, and only waits its turn to be told Err.
	Raw   []byte
	Err   error
	Value T
}

// Action is what the owner of a Queue is to do next.
type Action int

const (
	// Wait says that there is nothing to do until the next event.
	Wait Action = iota
	// Confirm gives the outcome of an append that is now the open ledger's next entry.
	Confirm
	// Answer gives the outcome of an append that stores nothing.
	Answer
	// Fail gives the outcome of an append that the queue has given up, for the reason in its Err.
	Fail
	// Write asks for an append to be given to the ledger's writer. The owner replies at once, with Written or HoldBack.
	Write
	// CloseLedger asks for the writer to be stopped, the ledger's end to be recorded, and any ledger that was made ahead
	// to be deleted. Closed tells the result.
	CloseLedger
	// CreateLedger asks for the next ledger to be made and recorded. Created tells the result.
	CreateLedger
	// OpenLedger says that the ledger which was made is the one to write to from now on.
	OpenLedger
	// CreateAhead asks for a ledger to be made that can follow the open one. CreatedAhead tells the result.
	CreateAhead
	// SwitchLedger asks for one change that records the open ledger's end, and puts the one that was made ahead after it.
	// That is the one to write to from now on. Closed tells the result, and if that is a failure the owner stops its writer.
	SwitchLedger
)

// stage is how far a ledger has come.
type stage int

const (
	absent stage = iota
	creating
	created
	open
)

// Queue holds the appends under way. The zero value is empty, and has no ledger.
type Queue[T any] struct {
	appends fifo.Queue[Append[T]]
	// sent counts the first appends, which are past Write. answered says that Next has given the outcome of the first.
	sent               int
	answered, heldBack bool
	// failure, unless nil, is the outcome of every append in the queue.
	failure error

	current, next ledger
	// closing says that a Closed is awaited.
	closing bool
	// failedLedgers counts the ledgers in a row that broke before confirming anything, the last of them for lastBreak.
	failedLedgers int
	lastBreak     error
}

type ledger struct {
	stage   stage
	created time.Time
	size    int64 // of all that was written
	// The writer has confirmed so many entries, and Confirm has been given for so many.
	confirmed, reported int64
	// full says that it takes no more entries, and is closed once those that it has are confirmed.
	full bool
	// madeAhead says that it was made while another was open, and askedAhead that one has been asked for while it was.
	madeAhead, askedAhead bool
	// rolledOver says that the owner has ended it, for a reason that may hold for a ledger made ahead too.
	rolledOver bool
	limit      int64
	broken     error
}

func (q *Queue[T]) Push(a Append[T]) { q.appends.Push(a) }

// Progress says how many entries the open ledger's writer has confirmed, and why it will confirm no more, if that is so.
func (q *Queue[T]) Progress(confirmed int64, broken error) {
	q.current.confirmed, q.current.broken = confirmed, broken
}

// RollOver has the open ledger, if there is one, take no more entries. Nor does any that has been made ahead.
func (q *Queue[T]) RollOver() { q.current.full, q.current.rolledOver = true, true }

// Written replies to Write. The owner may have changed Raw first.
func (q *Queue[T]) Written() {
	l := &q.current
	l.size += int64(len(q.appends.Items()[q.sent].Raw))
	l.full = l.size >= l.limit
	q.sent++
}

// HoldBack replies to Write. That append and those after it wait until the next event.
func (q *Queue[T]) HoldBack() { q.heldBack = true }

// Closed tells whether the ledger's end is on record.
func (q *Queue[T]) Closed(err error) {
	if err == nil && q.failedLedgers >= maxFailedLedgers {
		err = q.lastBreak
	}
	q.closing = false
	if err != nil {
		q.Abandon(err)
		q.failedLedgers = 0
	}
}

// Created tells whether the next ledger has been made. It is full once it has limit bytes.
func (q *Queue[T]) Created(now time.Time, limit int64, err error) {
	q.next = ledger{stage: created, created: now, limit: limit}
	if err != nil {
		q.next, q.failure, q.failedLedgers = ledger{}, err, 0
	}
}

// CreatedAhead is Created for CreateAhead. A failure costs no append: the next ledger is then made when it is needed.
func (q *Queue[T]) CreatedAhead(now time.Time, limit int64, err error) {
	q.next = ledger{}
	if err == nil {
		q.next = ledger{stage: created, created: now, limit: limit, madeAhead: true}
	}
}

// Abandon fails every append, and leaves the open ledger as it is. The owner has stopped its writer.
func (q *Queue[T]) Abandon(err error) { q.current, q.failure, q.sent = ledger{}, err, 0 }

// Next returns what is to be done. The append, if the action has one, is valid until the next call.
func (q *Queue[T]) Next() (Action, *Append[T]) {
	if q.answered {
		q.appends.Pop(1)
		q.sent, q.answered = max(q.sent-1, 0), false
	}
	appends, l := q.appends.Items(), &q.current
	if len(appends) > 0 {
		if action := q.outcomeOf(&appends[0]); action != Wait {
			q.answered = true
			return action, &appends[0]
		}
	}
	q.failure = nil
	if l.stage == open {
		for ; q.sent < len(appends) && !l.full && l.broken == nil && !q.heldBack; q.sent++ {
			if appends[q.sent].Raw != nil {
				return Write, &appends[q.sent]
			}
		}
	}
	q.heldBack = false
	return q.nextRolloverStep(), nil
}

func (q *Queue[T]) outcomeOf(first *Append[T]) Action {
	switch l := &q.current; {
	case q.failure != nil:
		first.Err = q.failure
		return Fail
	case first.Raw == nil:
		return Answer
	case !q.closing && l.reported < l.confirmed:
		l.reported++
		q.failedLedgers = 0
		return Confirm
	}
	return Wait
}

// nextRolloverStep is also how a log gets away from bookies that have failed, since a ledger never changes its members.
func (q *Queue[T]) nextRolloverStep() Action {
	switch l := &q.current; {
	case q.Rolling():
	case l.stage == open && (l.broken != nil || l.full && q.sent == 0):
		return q.closeCurrent()
	case l.stage == open && q.wantsLedgerAhead():
		l.askedAhead, q.next.stage = true, creating
		return CreateAhead
	case l.stage == absent && q.next.stage == created && !q.next.madeAhead:
		q.openNext()
		return OpenLedger
	case l.stage == absent && q.appends.Len() > 0:
		q.next = ledger{stage: creating}
		return CreateLedger
	}
	return Wait
}

// closeCurrent goes on in the ledger made ahead only from one that has simply filled up, and has confirmed all that it got.
func (q *Queue[T]) closeCurrent() Action {
	l := q.current
	q.closing, q.sent = true, 0
	if q.next.stage == created && l.broken == nil && !l.rolledOver {
		q.openNext()
		return SwitchLedger
	}
	if l.broken != nil && l.confirmed == 0 {
		q.failedLedgers, q.lastBreak = q.failedLedgers+1, l.broken
	}
	q.current, q.next = ledger{}, ledger{}
	return CloseLedger
}

func (q *Queue[T]) openNext() {
	q.current, q.next = q.next, ledger{}
	q.current.stage = open
}

// wantsLedgerAhead decides when a ledger is made ahead: once the open one is three quarters full, unless it has all that
// there is to write and can take no more. No invariant rests on that.
func (q *Queue[T]) wantsLedgerAhead() bool {
	l := &q.current
	return !l.askedAhead && !l.rolledOver && l.size >= l.limit-l.limit/4 && (!l.full || q.sent < q.appends.Len())
}

// Rolling reports whether a Closed, a Created or a CreatedAhead is awaited.
func (q *Queue[T]) Rolling() bool { return q.closing || q.next.stage == creating }

// LedgerAge returns how long ago the open ledger was made.
func (q *Queue[T]) LedgerAge(now time.Time) time.Duration { return now.Sub(q.current.created) }

// LedgerSize returns the size of all that has been written to the open ledger.
func (q *Queue[T]) LedgerSize() int64 { return q.current.size }

// Pending returns the appends that await their outcome, oldest first. They are valid until the next event.
func (q *Queue[T]) Pending() []Append[T] { return q.appends.Items() }

// InFlight returns those of them that are past Write.
func (q *Queue[T]) InFlight() []Append[T] { return q.appends.Items()[:q.sent] }

func (q *Queue[T]) Shrink() { q.appends.Shrink() }
