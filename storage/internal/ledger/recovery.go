package ledger

import (
	"errors"
	"fmt"
	"math"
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

// recovery runs one poll at a time, so its fields need no lock of their own.
type recovery struct {
	bookies Bookies
	ledger  Ledger
	done    func(Point, error)
	// start is the most that the writer is known to have confirmed; end moves on from there.
	start, end Point
}

// fence leaves the writer too few members for an ack quorum.
func (r *recovery) fence() {
	p := newQuorumTracker(r.ledger)
	for _, member := range r.ledger.Members {
		r.bookies.Inspect(member, r.ledger.ID, true, func(holding volume.Holding, err error) {
			decided := p.count(member, err, func() bool {
				if err == nil && holding.Confirmed.Entries > r.start.Entries {
					r.start = holding.Confirmed
				}
				return p.successes >= r.ledger.quorumCoverage()
			})
			switch {
			case !decided:
			case p.successes < r.ledger.quorumCoverage():
				r.fail("fence it", p)
			default:
				if r.start.Entries >= r.end.Entries {
					r.end = r.start
				}
				r.read()
			}
		})
	}
}

// read asks every member for the entry at the end. One copy is enough to keep it.
// To call it absent takes enough refusals, and a word from everyone within reach.
func (r *recovery) read() {
	p := newQuorumTracker(r.ledger)
	absent := 0
	// A member that missed the fence could otherwise say "absent" and then take the entry.
	query := bookie.Query{Ledger: r.ledger.ID, First: r.end.Entries, End: math.MaxInt64, MaxBytes: runBytes, Fence: true}
	for _, member := range r.ledger.Members {
		r.bookies.Read(member, query, func(entries [][]byte, err error) {
			decided := p.count(member, err, func() bool {
				if errors.Is(err, volume.ErrAbsent) {
					absent++
				}
				return err == nil || (absent >= r.ledger.quorumCoverage() && !p.awaits(r.bookies.Reachable))
			})
			switch {
			case !decided:
			case err == nil:
				r.writeBack(entries)
			case absent >= r.ledger.quorumCoverage():
				r.done(r.end, nil)
			default:
				r.done(Point{}, &undecidedEntryError{r.end, r.tooFew(fmt.Sprintf("tell whether entry %d exists", query.First), p)})
			}
		})
	}
}

// writeBack puts recovered entries on an ack quorum.
func (r *recovery) writeBack(entries [][]byte) {
	p := newQuorumTracker(r.ledger)
	// Confirmed stays at the start: another recoverer may yet close the ledger before these entries.
	batch := volume.Batch{Ledger: r.ledger.ID, First: r.end.Entries, Entries: entries, Confirmed: r.start, Urgent: true}
	for _, member := range r.ledger.Members {
		r.bookies.Restore(member, batch, func(err error) {
			switch {
			case !p.count(member, err, func() bool { return p.successes >= r.ledger.AckQuorum }):
			case p.successes < r.ledger.AckQuorum:
				r.fail("copy its last entries", p)
			default:
				r.end = advancedBy(r.end, entries)
				r.read()
			}
		})
	}
}

func (r *recovery) fail(step string, p *quorumTracker) { r.done(Point{}, r.tooFew(step, p)) }

func (r *recovery) tooFew(step string, p *quorumTracker) error {
	return fmt.Errorf("too few bookies of ledger %d answered to %s: %w", r.ledger.ID, step, p.problem)
}

// quorumTracker counts the members' answers to one question. Once decided, it never changes.
type quorumTracker struct {
	mu        sync.Mutex
	pending   map[bookie.ID]bool
	successes int
	problem   error
	decided   bool
}

func newQuorumTracker(l Ledger) *quorumTracker {
	p := &quorumTracker{pending: make(map[bookie.ID]bool, len(l.Members))}
	for _, member := range l.Members {
		p.pending[member] = true
	}
	return p
}

// count takes an answer and reports whether it is the one that decides the
// poll: because enough, which runs under the poll's lock, says so, or as the last.
func (p *quorumTracker) count(member bookie.ID, err error, enough func() bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.decided {
		return false
	}
	delete(p.pending, member)
	if err == nil {
		p.successes++
	} else if !errors.Is(err, volume.ErrAbsent) {
		p.problem = err
	}
	p.decided = enough() || len(p.pending) == 0
	return p.decided
}

func (p *quorumTracker) awaits(matters func(bookie.ID) bool) bool {
	for member := range p.pending {
		if matters(member) {
			return true
		}
	}
	return false
}
