package storage

import (
	"context"
	"maps"
)

// seenInterval is how often an origin's entry lists all that its writer holds, and not only what has changed.
const seenInterval = 64

// seenSoFar follows what a log holds of other origins, between one of its own entries and the next.
type seenSoFar struct {
	// changed has the marks that have moved since the last, if that was written since the log was opened or failed.
	changed   Marks
	continues bool
}

func (s *seenSoFar) add(e *Entry) {
	if s.changed == nil {
		s.changed = Marks{}
	}
	s.changed[e.Origin] = e.Sequence
}

// take returns the Seen of a log's next entry. Its marks are the later of two sets.
func (s *seenSoFar) take(e *Entry, durable, ahead Marks) Marks {
	if e.Local {
		return nil
	}
	if !s.continues || e.Sequence%seenInterval == 0 {
		for _, marks := range []Marks{durable, ahead} {
			for origin, mark := range marks {
				if origin != e.Origin {
					s.add(&Entry{Origin: origin, Sequence: mark})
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
	unknown, seen := l.MarksBefore(index), Marks{}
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
		index = l.IndexAfter(origin, number-2)
	}
	return seen, nil
}
