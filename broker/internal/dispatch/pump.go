package dispatch

import (
	"context"
	"slices"
	"time"

	"github.com/bits-and-blooms/bitset"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

const (
	readEntries = 512
	readBytes   = 1 << 20
	readTimeout = 30 * time.Second
	// To deliver up to fewEntries costs less than to start the pump for them.
	fewEntries = 4
)

// cachedLog is a Log that can give its newest entries without waiting.
type cachedLog interface {
	ReadCached(from int64, maxEntries, maxBytes int) []storage.Entry
}

// deliverFewCached serves consumers that keep up with a quiet topic. Whatever it leaves is for the pump. s.mu is held.
func (s *Subscription) deliverFewCached() {
	log, cached := s.Log.(cachedLog)
	if !cached || s.pumping || s.view() != nil {
		return
	}
	if from, count := s.planRead(); 0 < count && count <= fewEntries {
		entries := log.ReadCached(from, count, readBytes)
		// A batch that has lost messages may have to be renumbered, which can wait for memory.
		if !slices.ContainsFunc(entries, func(e storage.Entry) bool { return e.Surviving != nil }) {
			s.dispatchRun(entries)
		}
	}
}

// wakePump starts the pump if there is work for it. s.mu is held.
func (s *Subscription) wakePump() {
	s.dirty = true
	if !s.pumping {
		if _, entries := s.planRead(); entries > 0 {
			s.pumping = s.tasks.Go(s.pump)
		}
	}
}

// planRead returns what to read next. s.mu is held.
func (s *Subscription) planRead() (from int64, entries int) {
	s.chargeTracking()
	if s.core.noDemand() {
		s.delayTimer.stop()
		return 0, 0
	}
	end := s.refreshBounds()
	if s.ackState.paused {
		end = min(end, s.ackState.end)
	}
	s.resetDelayTimer()
	from = s.nextToDispatch()
	most, among := min(end-from, readEntries), int64(1)
	if most <= 0 {
		return from, 0
	}
	if s.core.mode == KeyShared {
		among = int64(len(s.core.members)) // what they want lies among the others' entries
	}
	demand := among * s.core.demand(most*s.lastBatchSize/among+1)
	return from, int(s.core.readSize(min(most, demand/s.lastBatchSize+1)))
}

// pump reads and delivers until it runs out of entries or ready consumers. An entry that cannot be read stays current,
// so it is tried again and never skipped.
func (s *Subscription) pump(ctx context.Context) {
	retries := tasks.Backoff{Min: 20 * time.Millisecond, Max: 5 * time.Second}
	for ctx.Err() == nil {
		s.mu.Lock()
		from, count := s.planRead()
		if count == 0 || !s.dirty {
			s.pumping = false
			s.mu.Unlock()
			return
		}
		s.reading = s.source()
		s.mu.Unlock()

		readCtx, cancel := context.WithTimeout(ctx, readTimeout)
		entries, err := s.reading.Read(readCtx, from, count, readBytes)
		cancel()
		if err == nil {
			// The entries stay in hand while a rate holds them back, so that they are read only once.
			for rest, pause := s.deliver(entries); pause > 0 && tasks.Sleep(ctx, pause); {
				rest, pause = s.deliver(rest)
			}
			retries.Reset()
		} else if ctx.Err() == nil {
			pause := retries.Next()
			s.Logger.Warn("delivery waits for an entry that cannot be read", "index", from, "retry", pause, "error", err)
			tasks.Sleep(ctx, pause)
		}
	}
}

// deliver is dispatchRun for what the pump has read, unless that is no longer wanted.
func (s *Subscription) deliver(entries []storage.Entry) (rest []storage.Entry, pause time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.core.noDemand() || s.reading != s.source() {
		return nil, 0
	}
	s.refreshBounds()
	return s.dispatchRun(entries)
}

// dispatchRun dispatches entries for as long as they are current. If a rate limit stops it, it returns the rest, and how
// long to wait. s.mu is held.
func (s *Subscription) dispatchRun(entries []storage.Entry) (rest []storage.Entry, pause time.Duration) {
	now := time.Now()
	var nextToDispatch int64
	for i := range entries {
		entry := &entries[i]
		if entry.Index >= nextToDispatch {
			nextToDispatch = s.nextToDispatch()
		}
		switch {
		case entry.Index < nextToDispatch:
		case entry.Index > nextToDispatch:
			return nil, 0
		case entry.Kind != storage.Message:
			s.Cursor.Ack(entry.Index)
		case s.core.delayRestored(entry.Index, entry.Due):
		default:
			if pause := s.Throttles.Pause(); pause > 0 && !s.core.noDemand() {
				return entries[i:], pause
			}
			if !s.dispatchEntry(entry, now) {
				// Nobody can take it until something changes, which calls wakePump.
				s.dirty = false
				return nil, 0
			}
		}
	}
	return nil, 0
}

// dispatchEntry sends the current entry or postpones it, and reports false if it could do neither.
func (s *Subscription) dispatchEntry(entry *storage.Entry, now time.Time) bool {
	if s.core.lease != nil && s.core.lease.Over() {
		return false
	}
	// Not every client knows the flag for messages that are compacted out of a batch, but all skip what is acked.
	if entry.Surviving != nil && s.Cursor.AckPart(entry.Index, entry.Surviving) {
		return true
	}
	remaining := s.toDeliver(entry)
	info := s.describe(entry, remaining)
	if s.core.outsideRanges(info) {
		s.core.advancePast(info.index)
		// A reader would keep it in the log. A subscription keeps it for its next consumer.
		if !s.Cursor.Durable() {
			s.Cursor.Ack(info.index)
		}
		return true
	}
	for {
		m, wait := s.core.pick(info)
		if m == nil {
			if !s.core.mayPostpone(info, wait) {
				return false
			}
			s.core.postpone(info, wait)
			return true
		}
		c, mask := m.consumer, remaining
		if r := s.renumbering(); r != nil {
			mask = r.outgoing(entry, remaining, s.Cursor)
		}
		if !c.deliver(Delivery{Entry: entry, Remaining: mask, Redeliveries: s.core.redeliveries[entry.Index], Epoch: c.Epoch}) {
			s.core.setBackedUp(m, true)
			continue
		}
		s.core.markSent(m, info)
		s.noteWidth(entry.Index, entry.Count)
		if s.NonPersistent {
			s.Cursor.Ack(info.index)
			s.core.removePendingAck(info.index) // further chunks must still follow it
		}
		s.Throttles.Spend(info.messages, int64(len(entry.Data)))
		s.lastBatchSize = max(1, int64(entry.Count))
		for _, meter := range [...]*Meter{&c.traffic[sentMeter], &s.traffic[sentMeter], s.Out} {
			meter.Add(now, info.messages, int64(len(entry.Data)))
		}
		return true
	}
}

func (s *Subscription) describe(entry *storage.Entry, remaining []uint64) entryInfo {
	info := entryInfo{index: entry.Index, messages: max(1, int64(entry.Count)) + int64(len(entry.EarlierChunks))}
	if remaining != nil {
		info.messages = min(info.messages, countBits(remaining))
	}
	if len(s.core.ranges) > 0 {
		info.slot = slotOf(wire.RoutingKey(entry.Data))
	}
	if s.core.mode.IsShared() && entry.Count <= 1 {
		if m, err := wire.ScanMetadata(entry.Data); err == nil && m.Chunks > 1 {
			info.chunkOf, info.first, info.last = chunkedMessageID(m.Producer, m.ChunkOf), m.Chunk == 0, !m.Partial()
		}
	}
	return info
}

func countBits(words []uint64) int64 { return int64(bitset.From(words).Count()) }

// refreshBounds tells the core what has been trimmed and what is delayed. It returns the end of the log, up to which
// entries may now be sent. s.mu is held.
func (s *Subscription) refreshBounds() (end int64) {
	first, end := s.source().Bounds()
	s.skipTrimmed(first)
	s.core.trimmed(first)
	if s.core.delaying() {
		s.core.updateDelayed(time.Now().UnixMilli(), end)
	}
	return end
}
