package events

import (
	"context"
	"fmt"

	"github.com/geminga-mq/geminga/internal/names"
)

// Events merge in any order. So a journal goes on past those that have no sound copy, and merges them if they come back.

// indexRange is a run of a log's entries. End is exclusive.
type indexRange struct{ first, end int64 }

// catchUp merges the entries that are in the log by now.
func (j *PolicyLog) catchUp(ctx context.Context) error {
	_, end := j.log.Bounds()
	var missing []indexRange
	for _, r := range append(j.missing[:len(j.missing):len(j.missing)], indexRange{j.next, end}) {
		lost, err := j.mergeRange(ctx, r)
		if err != nil {
			return fmt.Errorf("reading %s: %w", TopicOf(j.namespace), err)
		}
		missing = append(missing, lost...)
	}
	j.missing, j.next = missing, max(j.next, end)

	j.mu.Lock()
	defer j.mu.Unlock()
	if incomplete := len(missing) > 0; incomplete != j.incomplete {
		j.incomplete = incomplete
		j.bumpRevision()
	}
	return nil
}

func (j *PolicyLog) mergeRange(ctx context.Context, r indexRange) (missing []indexRange, err error) {
	for next := r.first; next < r.end; {
		entries, err := j.log.Read(ctx, next, int(min(r.end-next, readEntries)), readBytes)
		if err != nil {
			end, lost := j.log.LostRun(ctx, next)
			if !lost {
				return nil, err
			}
			missing, next = append(missing, indexRange{next, min(end, r.end)}), end
			continue
		}
		if len(entries) == 0 || entries[0].Index != next {
			return nil, fmt.Errorf("entry %d is gone, and no snapshot covers it", next)
		}
		for i := range entries {
			if err := j.applyEntry(&entries[i]); err != nil {
				return nil, err
			}
		}
		next += int64(len(entries))
	}
	return missing, nil
}

// bumpRevision tells the followers of a change. j.mu is held.
func (j *PolicyLog) bumpRevision() {
	j.revision.Version++
	close(j.changed)
	j.changed = make(chan struct{})
}

// Incomplete reports whether some events of a namespace have no sound copy, so that any of its topics may have a policy which Own lacks.
func (s *Service) Incomplete(namespace names.Namespace) bool {
	v := s.cacheOf(namespace)
	return v != nil && v.incomplete.Load()
}
