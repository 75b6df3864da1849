package storage

import (
	"context"
	"fmt"
	"maps"
	"time"
)

// Sequencer numbers and stamps the entries that start in a log, and decides which copies of other regions' entries
// follow on. It goes by what the log will have once the appends under way are stored, so that none waits for an
// earlier one. It does no I/O and reads no clock, so the simulation of replication runs it too.
type Sequencer struct {
	// Stored are the log's marks, which it only reads, and Pending those of the entries that it has admitted.
	Stored, Pending Marks
	Clock           Clock
	// changed has the marks of other origins that have moved since the log's last own entry. It is all that the next
	// one has to tell if continues says that this Sequencer has numbered that one.
	changed   Marks
	continues bool
}

func (s *Sequencer) mark(origin Origin) uint64 { return max(s.Pending[origin], s.Stored[origin]) }

// Reached reports whether the next entry would be stored after some marks.
func (s *Sequencer) Reached(marks Marks) bool {
	for origin, mark := range marks {
		if s.mark(origin) < mark {
			return false
		}
	}
	return true
}

// Number gives an entry that starts in the log the next number of own, unless it is local. Only a region of version 2
// may stamp it too.
func (s *Sequencer) Number(e *Entry, own Origin, stamp bool) {
	if !e.Local {
		e.Origin, e.Sequence = own, s.mark(own)+1
		s.Pending[own] = e.Sequence
	}
	if stamp {
		s.Clock.Stamp(e, own)
		e.Seen = s.takeSeen(e)
	}
}

// AdmitCopy takes a copy that is its origin's next entry, or returns why not. That is all it takes to store each entry once.
func (s *Sequencer) AdmitCopy(e *Entry, own Origin, now time.Time) error {
	mark, start := s.mark(e.Origin), e.Sequence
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
	s.Pending[e.Origin] = e.Sequence
	s.noteChanged(e.Origin)
	e.Late = s.Clock.Receive(e, now)
	return nil
}

// seenInterval is how often an origin's entry lists all that its writer holds, and not only what has changed.
const seenInterval = 64

func (s *Sequencer) noteChanged(origin Origin) {
	if s.changed == nil {
		s.changed = Marks{}
	}
	s.changed[origin] = s.mark(origin)
}

// takeSeen returns the Seen of the log's next entry.
func (s *Sequencer) takeSeen(e *Entry) Marks {
	if e.Local {
		return nil
	}
	if !s.continues || e.Sequence%seenInterval == 0 {
		for _, marks := range []Marks{s.Stored, s.Pending} {
			for origin := range marks {
				if origin != e.Origin {
					s.noteChanged(origin)
				}
			}
		}
	}
	seen := s.changed
	s.changed, s.continues = nil, true
	return seen
}

// SeenBy returns how far the writer of an entry held the other origins when it wrote it. The marks may be lower,
// or absent, if the entries of its origin just before it are trimmed or were passed over, or came in version 1.
func (l *Log) SeenBy(ctx context.Context, index int64) (Marks, error) {
	l.mu.Lock()
	origin, number := l.summary.sequenceIndex.numberAt(index)
	l.mu.Unlock()
	// Whatever the writer held lies before its entry here too.
	unknown, seen := l.Sequences.MarksBefore(index), Marks{}
	maps.DeleteFunc(unknown, func(other Origin, mark uint64) bool { return other == origin || mark == 0 })
	for ; number > 0 && len(unknown) > 0; number-- {
		entries, err := l.WithTrimmedSurvivors().Read(ctx, index, 1, 1)
		if err != nil {
			return nil, err
		}
		if len(entries) == 0 || entries[0].Origin != origin || entries[0].Sequence != number {
			break
		}
		for other, mark := range entries[0].Seen {
			seen[other] = max(seen[other], mark)
			delete(unknown, other)
		}
		if number%seenInterval == 0 || number == 1 {
			break
		}
		index = l.Sequences.IndexAfter(origin, number-2)
	}
	return seen, nil
}
