package ledger

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

// runBytes is how much recovery and repair read at a time.
const runBytes = 2 << 20

// findEnd stops the writer of a ledger whose record is already marked Recovering,
// and calls done with an end that covers all the writer can have confirmed.
// Every entry before that end has been on an ack quorum. After an error, try again.
// What lies before from is kept without being read.
func findEnd(bookies Bookies, l Ledger, from Point, done func(Point, error)) {
	r := &recovery{bookies: bookies, ledger: l, done: done, end: from}
	r.fence()
}

// undecidedEntryError is the error of a recovery that has met an entry which is neither readable nor absent.
type undecidedEntryError struct {
	at    Point
	cause error
}

func (u *undecidedEntryError) Error() string { return u.cause.Error() }
func (u *undecidedEntryError) Unwrap() error { return u.cause }

// recovery sends one request at a time to all members, and only the response that decides it goes on to the next. So
// its fields need no lock of their own.
type recovery struct {
	bookies Bookies
	ledger  Ledger
	done    func(Point, error)
	// start is the most that the writer is known to have confirmed; end moves on from there.
	start, end Point
}

// fence leaves the writer too few members for an ack quorum.
func (r *recovery) fence() {
	q := newQuorumTracker(r.ledger)
	for _, member := range r.ledger.Members {
		r.bookies.Inspect(member, r.ledger.ID, true, func(contents volume.Contents, err error) {
			decided := q.count(member, err, func() bool {
				if err == nil && contents.Confirmed.Entries > r.start.Entries {
					r.start = contents.Confirmed
				}
				return q.successes >= r.ledger.quorumCoverage()
			})
			switch {
			case !decided:
			case q.successes < r.ledger.quorumCoverage():
				r.fail("fence it", q)
			default:
				if r.start.Entries >= r.end.Entries {
					r.end = r.start
				}
				r.read()
			}
		})
	}
}

// read asks every member for the entry at the end. One copy is enough to keep it. To call it absent takes
// quorumCoverage members that say so, and an answer from every member within reach.
func (r *recovery) read() {
	q := newQuorumTracker(r.ledger)
	absent := 0
	// A member that missed the fence could otherwise say "absent" and then take the entry.
	query := bookie.Query{Ledger: r.ledger.ID, First: r.end.Entries, End: math.MaxInt64, MaxBytes: runBytes, Fence: true}
	for _, member := range r.ledger.Members {
		r.bookies.Read(member, query, func(entries [][]byte, err error) {
			decided := q.count(member, err, func() bool {
				if errors.Is(err, volume.ErrAbsent) {
					absent++
				}
				return err == nil || (absent >= r.ledger.quorumCoverage() && !slices.ContainsFunc(q.pending, r.bookies.Reachable))
			})
			switch {
			case !decided:
			case err == nil:
				r.writeBack(entries)
			case absent >= r.ledger.quorumCoverage():
				r.done(r.end, nil)
			default:
				r.done(Point{}, &undecidedEntryError{r.end, r.tooFew(fmt.Sprintf("tell whether entry %d exists", query.First), q)})
			}
		})
	}
}

// writeBack puts recovered entries on an ack quorum.
func (r *recovery) writeBack(entries [][]byte) {
	q := newQuorumTracker(r.ledger)
	// Confirmed stays at the start: another recoverer may yet close the ledger before these entries.
	batch := volume.Batch{Ledger: r.ledger.ID, First: r.end.Entries, Entries: entries, Confirmed: r.start, Urgent: true}
	for _, member := range r.ledger.Members {
		r.bookies.Restore(member, batch, func(err error) {
			switch {
			case !q.count(member, err, func() bool { return q.successes >= r.ledger.AckQuorum }):
			case q.successes < r.ledger.AckQuorum:
				r.fail("copy its last entries", q)
			default:
				r.end = advancedBy(r.end, entries)
				r.read()
			}
		})
	}
}

func (r *recovery) fail(step string, q *quorumTracker) { r.done(Point{}, r.tooFew(step, q)) }

func (r *recovery) tooFew(step string, q *quorumTracker) error {
	return fmt.Errorf("too few bookies of ledger %d answered to %s: %w", r.ledger.ID, step, q.problem)
}

// quorumTracker counts the members' responses to one request. Once it has decided, it never changes.
type quorumTracker struct {
	mu        sync.Mutex
	pending   []bookie.ID
	successes int
	problem   error
	decided   bool
}

func newQuorumTracker(l Ledger) *quorumTracker {
	return &quorumTracker{pending: slices.Clone(l.Members)}
}

// count takes a response and reports whether it is the one that decides the request: because it is the last, or
// because enough says so. enough runs under the tracker's lock.
func (q *quorumTracker) count(member bookie.ID, err error, enough func() bool) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.decided {
		return false
	}
	q.pending = slices.DeleteFunc(q.pending, func(id bookie.ID) bool { return id == member })
	if err == nil {
		q.successes++
	} else if !errors.Is(err, volume.ErrAbsent) {
		q.problem = err
	}
	q.decided = enough() || len(q.pending) == 0
	return q.decided
}
