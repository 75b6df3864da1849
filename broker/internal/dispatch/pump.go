package dispatch

import (
	"context"
	"math/bits"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

const (
	readEntries = 512
	readBytes   = 1 << 20
	readTimeout = 30 * time.Second

	firstRetry = 20 * time.Millisecond
	lastRetry  = 5 * time.Second
)

// stir starts the pump if there is work for it. s.mu is held.
func (s *Subscription) stir() {
	s.stirred = true
	if !s.pumping {
		if _, entries := s.plan(); entries > 0 {
			s.pumping = s.tasks.Go(s.pump)
		}
	}
}

// plan returns what to read next. s.mu is held.
func (s *Subscription) plan() (from int64, entries int) {
	s.track()
	if s.core.sated() {
		s.alarm.stop()
		return 0, 0
	}
	end := s.ackState.deliverable(s.survey())
	s.setAlarm()
	from = s.due()
	most, among := min(end-from, readEntries), int64(1)
	if most <= 0 {
		return from, 0
	}
	if s.core.mode == KeyShared {
		among = int64(len(s.core.members)) // what they want lies among the others' entries
	}
	demand := among * s.core.demand(most*s.batch/among+1)
	return from, int(s.core.worthReading(min(most, demand/s.batch+1)))
}

// pump reads and delivers until it runs out of entries or takers. An entry that
// cannot be read stays due, so it is tried again and never skipped.
func (s *Subscription) pump(ctx context.Context) {
	for pause := firstRetry; ; {
		s.mu.Lock()
		from, count := s.plan()
		if count == 0 || !s.stirred {
			s.pumping = false
			s.mu.Unlock()
			return
		}
		s.reading = s.source()
		s.mu.Unlock()

		entries, err := s.read(ctx, from, count)
		if err == nil {
			if !s.deliverPaced(ctx, entries) {
				return
			}
			pause = firstRetry
			continue
		}
		if ctx.Err() == nil {
			s.logger.Warn("delivery waits for an entry that cannot be read", "index", from, "retry", pause, "error", err)
		}
		if !tasks.Sleep(ctx, pause) {
			return
		}
		pause = min(2*pause, lastRetry)
	}
}

func (s *Subscription) read(ctx context.Context, from int64, count int) ([]storage.Entry, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	return s.reading.Read(ctx, from, count, readBytes)
}

// deliverPaced keeps the entries in hand while a rate holds them back, so that
// they are read only once. It reports false if ctx ended first.
func (s *Subscription) deliverPaced(ctx context.Context, entries []storage.Entry) bool {
	for {
		done, pause := s.deliver(entries)
		if pause == 0 {
			return true
		}
		if entries = entries[done:]; !tasks.Sleep(ctx, pause) {
			return false
		}
	}
}

// deliver hands out those of a run of entries that are due. If a rate stops it,
// it returns how many it is done with, and when to go on.
func (s *Subscription) deliver(entries []storage.Entry) (done int, pause time.Duration) {
	now := time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.core.sated() || s.reading != s.source() {
		return 0, 0
	}
	s.survey()
	var due int64
	for i := range entries {
		entry := &entries[i]
		if entry.Index >= due {
			due = s.due()
		}
		switch {
		case entry.Index < due:
		case entry.Index > due:
			return 0, 0
		case entry.Kind != storage.Message:
			s.cursor.Ack(entry.Index)
		default:
			if pause := s.throttles.Pause(); pause > 0 && !s.core.sated() {
				return i, pause
			}
			if !s.handOut(entry, now) {
				// Nobody takes it until something changes, which stirs the pump.
				s.stirred = false
				return 0, 0
			}
		}
	}
	return 0, 0
}

// handOut sends the due entry or passes over it, and reports false if it could do neither.
func (s *Subscription) handOut(entry *storage.Entry, now time.Time) bool {
	if s.core.lease != nil && s.core.lease.Over() {
		return false
	}
	if s.passCompactedOut(entry) {
		return true
	}
	remaining := s.cursor.Remaining(entry.Index)
	it := s.describe(entry, remaining)
	if s.core.unwanted(it) {
		s.core.take(it.index)
		// A reader would keep it in the log. A subscription keeps it for its next consumer.
		if !s.cursor.Durable() {
			s.cursor.Ack(it.index)
		}
		return true
	}
	for {
		m, wait := s.core.pick(it)
		if m == nil {
			if !s.core.mayPassOver(it, wait) {
				return false
			}
			s.core.passOver(it, wait)
			return true
		}
		c, mask := m.consumer, remaining
		if c.renumbering != nil {
			mask = c.renumbering.outgoing(entry, remaining, s.cursor)
		}
		taken := c.sink.Deliver(Delivery{
			Entry: entry, Remaining: mask,
			Redeliveries: s.core.redeliveries[entry.Index], Epoch: c.epoch,
		})
		if !taken {
			s.core.setBackedUp(m, true)
			continue
		}
		s.core.handed(m, it)
		s.noteWidth(entry.Index, entry.Count)
		if s.fleeting {
			s.cursor.Ack(it.index)
			s.core.unhold(it.index) // further chunks must still follow it
		}
		s.throttles.Spend(it.messages, int64(len(entry.Data)))
		s.batch = max(1, int64(entry.Count))
		for _, meter := range [...]*Meter{&c.traffic.out, &s.traffic.out, s.topicOut} {
			meter.Add(now, it.messages, int64(len(entry.Data)))
		}
		return true
	}
}

func (s *Subscription) describe(entry *storage.Entry, remaining []uint64) item {
	it := item{index: entry.Index, messages: max(1, int64(entry.Count))}
	if remaining != nil {
		it.messages = min(it.messages, countBits(remaining))
	}
	if len(s.core.shares) > 0 {
		it.slot = slotOf(wire.RoutingKey(entry.Data))
	}
	if s.core.mode.Spreads() && entry.Count <= 1 {
		if m, err := wire.ScanMetadata(entry.Data); err == nil && m.Chunks > 1 {
			it.chunkOf, it.first, it.last = chunkedMessage(m.Producer, m.ChunkOf), m.Chunk == 0, !m.Partial()
		}
	}
	return it
}

func countBits(words []uint64) (n int64) {
	for _, word := range words {
		n += int64(bits.OnesCount64(word))
	}
	return n
}
