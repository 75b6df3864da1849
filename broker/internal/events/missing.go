package events

import (
	"context"
	"fmt"

	"github.com/geminga-mq/geminga/internal/names"
)

// Events merge in any order. So a policy log goes on past those that have no sound copy, and merges them if they come back.

// indexRange is a run of a log's entries. End is exclusive.
type indexRange struct{ first, end int64 }

// catchUp merges the entries that are in the log by now.
func (pl *PolicyLog) catchUp(ctx context.Context) error {
	_, end := pl.log.Bounds()
	var missing []indexRange
	for _, r := range append(pl.missing[:len(pl.missing):len(pl.missing)], indexRange{pl.next, end}) {
		lost, err := pl.mergeRange(ctx, r)
		if err != nil {
			return fmt.Errorf("reading %s: %w", TopicOf(pl.namespace), err)
		}
		missing = append(missing, lost...)
	}
	pl.missing, pl.next = missing, max(pl.next, end)

	pl.mu.Lock()
	defer pl.mu.Unlock()
	if incomplete := len(missing) > 0; incomplete != pl.incomplete {
		pl.incomplete = incomplete
		pl.bumpRevision()
	}
	return nil
}

func (pl *PolicyLog) mergeRange(ctx context.Context, r indexRange) (missing []indexRange, err error) {
	for next := r.first; next < r.end; {
		entries, err := pl.log.Read(ctx, next, int(min(r.end-next, readEntries)), readBytes)
		if err != nil {
			end, lost := pl.log.LostRun(ctx, next)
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
			if err := pl.applyEntry(&entries[i]); err != nil {
				return nil, err
			}
		}
		next += int64(len(entries))
	}
	return missing, nil
}

// bumpRevision tells the followers of a change. pl.mu is held.
func (pl *PolicyLog) bumpRevision() {
	pl.revision.Version++
	close(pl.changed)
	pl.changed = make(chan struct{})
}

// Incomplete reports whether some events of a namespace have no sound copy, so that any of its topics may have a policy
// which Cached lacks.
func (s *Service) Incomplete(namespace names.Namespace) bool {
	cache := s.cacheOf(namespace)
	return cache != nil && cache.incomplete.Load()
}
