package compaction

import (
	"context"
	"math"

	"github.com/geminga-mq/geminga/storage"
)

// resends tells which messages of a duplicate copy a view's consumer can do without: those whose key it last got from
// the same producer, in the original or after it. A producer that is alone in writing a key thus has its messages
// delivered once and in order. Only the log counts, since the next compaction may drop what the compacted ledger has.
type resends struct {
	// keys are those of the duplicate copies up to limit, as the entries from first up to scanned leave them.
	keys                  map[keyHash]delivered
	first, limit, scanned int64
	// floor is the lowest rank of their originals.
	floor storage.Rank
}

// delivered is the highest version of a key, and who wrote the value that a consumer has.
type delivered struct {
	version  version
	producer string
	// through is the index up to which the consumer has that producer's writes of the key.
	through int64
}

// has reports whether the value is that of a duplicate copy's original, or a later one of the same producer.
func (d delivered) has(e *storage.Entry) bool {
	_, last := originalsOf(e)
	return d.producer != "" && d.producer == e.Producer && d.through >= last
}

// originalsOf returns the lowest and the highest index of a duplicate copy's originals.
func originalsOf(e *storage.Entry) (first, last int64) {
	first = e.Index
	for _, original := range e.DuplicateOf {
		first, last = min(first, original.Index), max(last, original.Index)
	}
	return first, last
}

// loadResendsFor has v.resends hold for a duplicate copy. If it fails, the next call goes on from there.
func (v *View) loadResendsFor(ctx context.Context, duplicate *storage.Entry) (err error) {
	r := &v.resends
	if duplicate.Index < max(r.first, r.scanned) || duplicate.Index >= r.limit {
		if *r, err = v.resendsFrom(ctx, duplicate); err != nil {
			return err
		}
	}
	for e, err := range entries(ctx, v.held, r.scanned, duplicate.Index) {
		if err == nil && (e.Stamp == 0 || e.Rank().Compare(r.floor) >= 0) {
			err = r.add(ctx, e, v.Compacts(e.Index))
		}
		if err != nil {
			return err
		}
		r.scanned = e.Index + 1
	}
	r.scanned = duplicate.Index
	return nil
}

func (r *resends) add(ctx context.Context, e *storage.Entry, compacted bool) error {
	written := delivered{versionOf(e), e.Producer, e.Index}
	duplicate := e.Kind == storage.DuplicateCopy
	if duplicate {
		if written.through, _ = originalsOf(e); len(e.DuplicateOf) != 1 || e.DuplicateOf[0].Others != nil {
			written.through-- // the rest of that batch may follow in another
		}
	}
	if _, chunk := chunkOf(e); compacted || duplicate && chunk {
		written.producer = ""
	}
	return eachKey(ctx, e, func(k keyHash, _ int) {
		switch d, found := r.keys[k]; {
		case !found || d.version.supersedes(written.version):
		case duplicate && d.has(e):
			d.version = written.version
			r.keys[k] = d
		default:
			r.keys[k] = written
		}
	})
}

// resendsFrom returns an empty table for the keys of a duplicate copy, and of those that follow it.
func (v *View) resendsFrom(ctx context.Context, first *storage.Entry) (resends, error) {
	r := resends{keys: map[keyHash]delivered{}, first: first.Index, limit: first.Index + 1, floor: storage.Rank{Stamp: math.MaxInt64}}
	_, end := v.held.Bounds()
	low, high := first.Index, int64(0)
	for e, err := range entries(ctx, v.held, first.Index, min(end, first.Index+int64(4*v.maxKeys))) {
		if err == nil && e.Kind == storage.DuplicateCopy {
			from, to := originalsOf(e)
			low, high = min(low, from), max(high, to)
			err = eachKey(ctx, e, func(k keyHash, _ int) { r.keys[k] = delivered{} })
		}
		if err != nil {
			return resends{}, err
		}
		if r.limit = max(r.limit, e.Index+1); len(r.keys) >= v.maxKeys {
			break
		}
	}
	trimmed, _ := v.log.Bounds()
	low = max(low, trimmed)
	for e, err := range entries(ctx, v.held, low, high+1) {
		if err != nil {
			return resends{}, err
		}
		if e.Kind == storage.Message && e.Rank().Compare(r.floor) < 0 {
			r.floor = e.Rank()
		}
	}
	var err error
	if r.scanned, err = v.scanStartFor(ctx, low, r.floor); err != nil {
		return resends{}, err
	}
	return r, nil
}

// replacesOriginal reports whether compaction has kept the duplicate copy of a chunk, and the view may lack its original.
func (v *View) replacesOriginal(ctx context.Context, e *storage.Entry) (bool, error) {
	now := v.log.Compacted()
	if first, _ := originalsOf(e); !v.Compacts(first) || !now.Compacts(e.Index) {
		return false, nil
	}
	for survivor, err := range entries(ctx, now, e.Index, e.Index+1) {
		return err == nil && survivor.Kind == storage.Message, err
	}
	return false, nil
}
