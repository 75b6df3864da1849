package compaction

import (
	"context"
	"iter"
	"maps"
	"slices"

	"github.com/geminga-mq/geminga/storage"
)

// resentOriginals brings back the originals of a round's duplicate copies. A message that was resent in another region
// takes the higher of its two ranks, so one that an earlier round dropped may win after all. It survives under the
// original's index, since every cursor has acked the duplicate copy. The log keeps an original until its duplicate copy
// has been compacted.
type resentOriginals struct {
	log *storage.Log
	// earlier has the indexes of the originals that an earlier round has been through.
	earlier map[int64]bool
}

// original returns an entry whole if the log has it, else what has survived of it, else nil.
func (r resentOriginals) original(ctx context.Context, index int64) (*storage.Entry, error) {
	for e, err := range entries(ctx, r.log.WithTrimmedSurvivors(), index, index+1) {
		if err != nil || e.Kind == storage.Message {
			return e, err
		}
	}
	return nil, nil
}

// mergeInto yields a view's entries in a range, and the earlier originals whole. Their Surviving has what the view had of them.
func (r resentOriginals) mergeInto(ctx context.Context, view entrySource, from, end int64) iter.Seq2[*storage.Entry, error] {
	return func(yield func(*storage.Entry, error) bool) {
		originals := slices.Sorted(maps.Keys(r.earlier))
		for e, err := range entries(ctx, view, from, end) {
			for ; err == nil && len(originals) > 0 && originals[0] <= e.Index; originals = originals[1:] {
				var original *storage.Entry
				if original, err = r.original(ctx, originals[0]); original == nil {
					continue
				}
				whole := *original // the log's cache may share it
				if whole.Index == e.Index {
					whole.Stamp, whole.Surviving = e.Stamp, e.Surviving
					e = &whole
					continue
				}
				whole.Surviving = []uint64{}
				if !yield(&whole, nil) {
					return
				}
			}
			if !yield(e, err) {
				return
			}
		}
	}
}
