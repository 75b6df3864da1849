package topic

import (
	"context"

	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// search returns the first entry that was published at or after a time. Those
// are the producers' clocks, so it is only as exact as they are in order.
func (t *Topic) search(ctx context.Context, millis int64) (int64, error) {
	return t.searchIn(ctx, wholeLog{t.log}, millis)
}

func (t *Topic) searchIn(ctx context.Context, log readable, millis int64) (int64, error) {
	found, err := t.bisect(ctx, log, millis)
	if err != nil || !t.holdsCopies() {
		return found, err
	}
	// A copy that came late is older than the entries before it, and may have led the bisection past them.
	next := t.log.Since(millis)
	if first, _ := t.log.Bounds(); next <= first {
		next, _ = log.Bounds() // a compacted view may reach further back
	}
	for next < found {
		entries, err := pastLost{log, t.log}.Read(ctx, next, int(min(found-next, scanEntries)), scanBytes)
		if err != nil {
			return 0, refuse(Unavailable, "reading %s: %v", t.name, err)
		}
		if len(entries) == 0 {
			break
		}
		for i := range entries {
			if entries[i].Kind == storage.Message && publishTime(&entries[i]) >= millis {
				if i == 0 {
					return next, nil // a lost entry just before it may come back, and be the first
				}
				return min(found, entries[i].Index), nil
			}
		}
		next = entries[len(entries)-1].Index + 1
	}
	return found, nil
}

func (t *Topic) holdsCopies() bool {
	marks := t.log.Marks()
	delete(marks, t.log.Origin())
	return len(marks) > 0
}

func (t *Topic) bisect(ctx context.Context, log readable, millis int64) (int64, error) {
	low, high := log.Bounds()
	for low < high {
		middle := low + (high-low)/2
		entry, err := t.entryFrom(ctx, pastLost{log, t.log}, middle)
		if err != nil {
			return 0, err
		}
		if entry == nil || publishTime(entry) >= millis {
			high = middle
		} else {
			low = middle + 1
		}
	}
	return low, nil
}

func publishTime(entry *storage.Entry) int64 {
	if metadata, err := wire.ScanMetadata(entry.Data); err == nil {
		return metadata.PublishTime
	}
	return entry.Time // a stub or a gap
}
