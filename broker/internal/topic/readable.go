package topic

import (
	"context"
	"math/bits"
	"slices"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/storage"
)

// readable is a topic's entries as a consumer sees them: the whole log, or its compacted view.
type readable interface {
	dispatch.Log
	PositionOf(index int64) storage.Position
	LastMessage() (index int64, ok bool)
	Search(ctx context.Context, millis int64) (int64, error)
	NewCursor(ctx context.Context, name string, start int64, durable bool) (*storage.Cursor, error)
	Seek(ctx context.Context, cursor *storage.Cursor, index int64) error
}

type wholeLog struct{ *storage.Log }

func (wholeLog) Seek(ctx context.Context, cursor *storage.Cursor, index int64) error {
	return cursor.Seek(ctx, index)
}

func (t *Topic) readable(view dispatch.View) readable {
	if compacted, ok := view.(readable); ok {
		return compacted
	}
	return wholeLog{t.log}
}

// seekableLog returns what an admin can move a subscription to. That includes what only the compacted
// ledger has, unless its consumers are known not to read that.
func (t *Topic) seekableLog(sub *subscription) readable {
	if sub.readsOnlyLog.Load() {
		return wholeLog{t.log}
	}
	return t.log.WithTrimmedSurvivors()
}

// nthUnacked is the cursor's, except that it does not count what is both trimmed and compacted away.
func (t *Topic) nthUnacked(cursor *storage.Cursor, n int64) (index int64, found bool) {
	first, end := t.log.Bounds()
	if n < 1 || cursor.Floor() >= first {
		return cursor.NthUnacked(n)
	}
	held := t.log.WithTrimmedSurvivors()
	for index = cursor.Floor(); index < end; index = cursor.NextUnacked(index) {
		if next := held.Next(index); next > index {
			index = next
			continue
		}
		n--
		if n == 0 {
			return index, true
		}
		index++
	}
	return end, false
}

// entryFrom returns the first entry at or after an index, or nil.
func (t *Topic) entryFrom(ctx context.Context, log dispatch.Log, index int64) (*storage.Entry, error) {
	entries, err := log.Read(ctx, index, 1, 1)
	if err != nil {
		return nil, refuse(Unavailable, "reading %s: %v", t.name, err)
	}
	if len(entries) == 0 {
		return nil, nil
	}
	return &entries[0], nil
}

// lastEntry returns the last entry that a consumer could get, or nil.
func (t *Topic) lastEntry(ctx context.Context, log readable) (*storage.Entry, error) {
	for {
		index, ok := log.LastMessage()
		if !ok {
			return nil, nil
		}
		entry, err := t.entryFrom(ctx, log, index)
		if err != nil {
			if _, lost := t.log.LostRun(ctx, index); lost {
				return &storage.Entry{Index: index, Position: log.PositionOf(index)}, nil // its id is all that is wanted
			}
		}
		// Unless it has been trimmed or compacted away meanwhile.
		if err != nil || entry != nil && entry.Index == index {
			return entry, err
		}
		if err := ctx.Err(); err != nil {
			return nil, refuse(Unavailable, "reading %s: %v", t.name, err)
		}
	}
}

// lastIndex returns the batch index of the last of count messages that compaction has left.
func lastIndex(surviving []uint64, count int32) int32 {
	for i, word := range slices.Backward(surviving) {
		if word != 0 {
			return int32(64*i + bits.Len64(word) - 1)
		}
	}
	return count - 1
}
