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
	// CloseLedger asks for the writer to be stopped, and the ledger's end to be recorded. Closed tells the result.
	CloseLedger
	// CreateLedger asks for the next ledger to be made and recorded. Created tells the result.
	CreateLedger
	// OpenLedger says that the ledger which was made is the one to write to from now on.
	OpenLedger
)

// stage is how far a ledger has come.
type stage int

const (
	absent stage = iota
	creating
	created
	open
	closing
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
	// failedLedgers counts the ledgers in a row that broke before confirming anything.
	failedLedgers int
}

type ledger struct {
	stage   stage
	created time.Time
	size    int64 // of all that was written
	// The writer has confirmed so many entries, and Confirm has been given for so many.
	confirmed, reported int64
	// full says that it takes no more entries, and is closed once those that it has are confirmed.
	full   bool
	limit  int64
	broken error
}

func (q *Queue[T]) Push(a Append[T]) { q.appends.Push(a) }

// Progress says how many entries the open ledger's writer has confirmed, and why it will confirm no more, if that is so.
func (q *Queue[T]) Progress(confirmed int64, broken error) {
	q.current.confirmed, q.current.broken = confirmed, broken
}

// RollOver has the open ledger, if there is one, take no more entries.
func (q *Queue[T]) RollOver() { q.current.full = true }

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
		err = q.current.broken
	}
	q.current = ledger{}
	if err != nil {
		q.failure, q.failedLedgers = err, 0
	}
}

// Created tells whether the next ledger has been made. It is full once it has limit bytes.
func (q *Queue[T]) Created(now time.Time, limit int64, err error) {
	q.next = ledger{stage: created, created: now, limit: limit}
	if err != nil {
		q.next, q.failure, q.failedLedgers = ledger{}, err, 0
	}
}

// Abandon fails every append, and leaves the open ledger as it is. The owner has stopped its writer.
func (q *Queue[T]) Abandon(err error) {
	if q.current.stage == open {
		q.current = ledger{}
	}
	q.failure, q.sent = err, 0
}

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
	case l.stage == open && l.reported < l.confirmed:
		l.reported++
		q.failedLedgers = 0
		return Confirm
	}
	return Wait
}

// nextRolloverStep is also how a log gets away from bookies that have failed, since a ledger never changes its members.
func (q *Queue[T]) nextRolloverStep() Action {
	switch l := &q.current; {
	case l.stage == open && (l.broken != nil || l.full && q.sent == 0):
		if l.broken != nil && l.confirmed == 0 {
			q.failedLedgers++
		}
		l.stage, q.sent = closing, 0
		return CloseLedger
	case l.stage == absent && q.next.stage == created:
		q.current, q.next = q.next, ledger{}
		q.current.stage = open
		return OpenLedger
	case q.next.stage == absent && q.wantsNextLedger():
		q.next.stage = creating
		return CreateLedger
	}
	return Wait
}

// wantsNextLedger decides when a ledger is made. No invariant rests on it: they rest on when that ledger is opened.
func (q *Queue[T]) wantsNextLedger() bool { return q.current.stage == absent && q.appends.Len() > 0 }

// Rolling reports whether a Closed or a Created is awaited.
func (q *Queue[T]) Rolling() bool { return q.current.stage == closing || q.next.stage == creating }

// LedgerAge returns how long ago the open ledger was made.
func (q *Queue[T]) LedgerAge(now time.Time) time.Duration { return now.Sub(q.current.created) }

// LedgerSize returns the size of all that has been written to the open ledger.
func (q *Queue[T]) LedgerSize() int64 { return q.current.size }

// Pending returns the appends that await their outcome, oldest first. They are valid until the next event.
func (q *Queue[T]) Pending() []Append[T] { return q.appends.Items() }

// InFlight returns those of them that are past Write.
func (q *Queue[T]) InFlight() []Append[T] { return q.appends.Items()[:q.sent] }

func (q *Queue[T]) Shrink() { q.appends.Shrink() }
