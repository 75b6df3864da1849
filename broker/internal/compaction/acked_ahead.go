package compaction

import (
	"context"
	"sync"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/geminga-mq/geminga/storage"
)

// For ties the view to a subscription. A subscription that comes from another region may have acked a key's latest
// value there, while an older value lies unacked before it in this log. The view then leaves out the older one too.
func (v *View) For(cursor *storage.Cursor) *View {
	if !cursor.Durable() || cursor.IsReplicated() {
		v.readHereFrom = cursor.Floor()
	}
	v.ackedAhead.acked = sync.OnceValue(cursor.MessagesAckedAhead)
	return v
}

// ackedAhead knows what a subscription had acked beyond its first unacked entry when its consumer began to read.
type ackedAhead struct {
	acked func() *roaring64.Bitmap // nil for a view of no subscription

	// versions has the keys of the unacked entries from first up to limit, each
	// with its highest version in the acked ones from first up to scanned.
	versions              map[keyHash]version
	first, limit, scanned int64
}

// end returns the index after the last acked message, or zero.
func (a *ackedAhead) end() int64 {
	if a.acked == nil || a.acked().IsEmpty() {
		return 0
	}
	return int64(a.acked().Maximum()) + 1
}

// mayBeSuperseded reports whether an entry is unacked and has a stamp, so that an acked one may supersede it.
func (a *ackedAhead) mayBeSuperseded(e *storage.Entry) bool {
	return e.Stamp != 0 && !a.acked().Contains(uint64(e.Index))
}

// loadVersionsFor makes versions cover the keys of the entry at an index. If it fails, the next call resumes where it
// stopped.
func (a *ackedAhead) loadVersionsFor(ctx context.Context, view, held entrySource, index int64, maxKeys int) error {
	if index < a.first || index >= a.limit {
		a.versions, a.first, a.limit, a.scanned = map[keyHash]version{}, index, index, index
		limit := index + 1
		for e, err := range entries(ctx, view, index, min(a.end(), index+int64(4*maxKeys))) {
			if err == nil && a.mayBeSuperseded(e) {
				err = eachKey(ctx, e, func(k keyHash, _ int) { a.versions[k] = version{} })
			}
			if err != nil {
				return err
			}
			limit = e.Index + 1
			if len(a.versions) >= maxKeys {
				break
			}
		}
		a.limit = limit
	}
	for e, err := range entries(ctx, held, a.scanned, a.end()) {
		if err == nil && e.Stamp != 0 && !a.mayBeSuperseded(e) {
			acked := versionOf(e)
			err = eachKey(ctx, e, func(k keyHash, _ int) {
				if highest, found := a.versions[k]; found && (highest.stamp == 0 || acked.supersedes(highest)) {
					a.versions[k] = acked
				}
			})
		}
		if err != nil {
			return err
		}
		a.scanned = e.Index + 1
	}
	a.scanned = a.end()
	return nil
}
