package topic

import (
	"cmp"
	"context"
	"time"

	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// What an admin can ask of a backlog beyond its count. These may read entries.

// OldestInBacklog returns the durable subscription that is furthest behind, and when the first entry that it has not
// acked was stored. The name is empty if none has a backlog. It reads that entry once, however often it is asked.
func (t *Topic) OldestInBacklog(ctx context.Context) (subscription string, stored time.Time, err error) {
	_, oldest := t.log.Bounds()
	for _, sub := range t.subs.All() {
		if floor := sub.cursor.Floor(); sub.cursor.Durable() && floor < oldest && sub.cursor.Backlog() > 0 {
			subscription, oldest = sub.cursor.Name(), floor
		}
	}
	known := t.backlog.oldestRead.Load()
	if subscription == "" {
		t.backlog.oldestRead.Store(nil)
		return "", stored, nil
	}
	if known == nil || known.index != oldest {
		entry, err := t.Messages().firstFrom(ctx, oldest)
		if entry == nil {
			return "", stored, err
		}
		known = &timedIndex{index: oldest, time: entry.Time}
		t.backlog.oldestRead.Store(known)
	}
	return subscription, time.UnixMilli(known.time), nil
}

// firstFrom returns the first entry from an index on that can be read, or nil.
func (m Messages) firstFrom(ctx context.Context, index int64) (*storage.Entry, error) {
	entries, err := m.log.WithTrimmedSurvivors().Read(ctx, index, 1, 1)
	if err != nil {
		entries, err = ReadSkippingLost(ctx, m.log, index, 1, 1)
	}
	if err != nil {
		return nil, m.errReading(err)
	} else if len(entries) == 0 {
		return nil, nil
	}
	return &entries[0], nil
}

// EarliestPublishTime returns the publish time of a subscription's first unacked entry, in Unix milliseconds, or -1 if
// it has none.
func (m Messages) EarliestPublishTime(ctx context.Context, sub *Subscription) (int64, error) {
	index, found := m.nthUnacked(sub.cursor, 1)
	if !found {
		return -1, nil
	}
	entry, err := m.firstFrom(ctx, index)
	if entry == nil {
		return -1, err
	}
	if metadata, err := wire.ScanMetadata(entry.Data); err == nil {
		return metadata.PublishTime, nil
	}
	return entry.Time, nil
}

// BytesAfter estimates the size of the entries after a message.
func (m Messages) BytesAfter(ctx context.Context, id storage.Position) (int64, error) {
	if err := m.requirePersistent("measured"); err != nil {
		return 0, err
	}
	start, err := m.startIn(ctx, wholeLog{m.log}, StartPosition{Position: id})
	if start.Exact {
		start.Index++
	}
	return m.log.BytesFrom(start.Index), err
}

// One analysis ends after so many entries, as Pulsar's does, or after so long.
const (
	maxAnalyzedEntries = 10_000
	maxAnalysisTime    = 5 * time.Second
)

// BacklogAnalysis counts what a subscription has not acked. A batch that is partly acked counts whole.
type BacklogAnalysis struct {
	Entries, Messages int64
	First, Last       storage.Position // ids, unless there are no entries
	// Aborted says that there is more, which an analysis that starts after Last will count.
	Aborted bool
}

// AnalyzeBacklog reads a subscription's unacked entries, from a message on. It moves nothing.
func (s *Subscriptions) AnalyzeBacklog(ctx context.Context, name string, from Target) (a BacklogAnalysis, _ error) {
	sub, err := s.named(name)
	if err := cmp.Or(s.requirePersistent("analyzed"), err); err != nil {
		return a, err
	}
	log, began := s.log.WithTrimmedSurvivors(), time.Now()
	start, _, err := s.messages.startAt(ctx, log, from)
	if err != nil {
		return a, err
	}
	_, end := log.Bounds()
	for next := sub.cursor.NextUnacked(max(start.Index, sub.cursor.Floor())); next < end; next = sub.cursor.NextUnacked(next) {
		if a.Entries == maxAnalyzedEntries || a.Entries > 0 && time.Since(began) > maxAnalysisTime {
			a.Aborted = true
			break
		}
		entries, err := log.Read(ctx, next, int(min(scanEntries, maxAnalyzedEntries-a.Entries)), scanBytes)
		if err != nil {
			return a, s.messages.errReading(err)
		} else if len(entries) == 0 {
			break
		}
		for i := range entries {
			if e := &entries[i]; e.HasMessages() && e.Index < end && !sub.cursor.Acked(e.Index) {
				a.Entries, a.Messages, a.Last = a.Entries+1, a.Messages+int64(e.Count), s.ids.IDOf(e.Position)
				if a.Entries == 1 {
					a.First = a.Last
				}
			}
		}
		next = entries[len(entries)-1].Index + 1
	}
	return a, nil
}
