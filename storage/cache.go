package storage

import (
	"sync"
	"time"
	"unsafe"

	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/storage/internal/fifo"
	"github.com/geminga-mq/geminga/storage/internal/workers"
)

// cacheTTL is how long an entry stays cached even if there is room. A reader
// further behind than this is catching up, and does better with long runs from disk.
const cacheTTL = 5 * time.Second

// tailCache holds a log's newest entries, so that readers who keep up never touch a bookie.
type tailCache struct {
	entries fifo.Queue[cachedEntry]
	end     int64 // the index after the last
	// uncharged is the size of those that the cache has not been charged for.
	uncharged int64
}

// cachedEntry is an entry as it is stored. An Entry is many times larger, and full of pointers for the garbage collector to follow.
type cachedEntry struct {
	position Position
	raw      []byte
}

func (t *tailCache) first() int64 { return t.end - int64(t.entries.Len()) }

func (t *tailCache) add(e *Entry, raw []byte) {
	t.entries.Push(cachedEntry{e.Position, raw})
	t.end = e.Index + 1
	t.uncharged += int64(cap(raw)) + 2*int64(unsafe.Sizeof(cachedEntry{}))
}

func (t *tailCache) read(from int64, maxEntries, maxBytes int) []Entry {
	if from < t.first() || from >= t.end {
		return nil
	}
	run := t.entries.Items()[from-t.first():]
	count, size := 1, len(run[0].raw)
	for ; count < min(maxEntries, len(run)) && size+len(run[count].raw) <= maxBytes; count++ {
		size += len(run[count].raw)
	}
	entries := make([]Entry, count)
	for i := range entries {
		var err error
		entries[i], err = decodeEntry(run[i].raw)
		if err != nil {
			return entries[:i] // reading it from a bookie reports why
		}
		entries[i].Index, entries[i].Position = from+int64(i), run[i].position
	}
	return entries
}

func (t *tailCache) dropBelow(index int64) {
	t.entries.Pop(int(max(min(index, t.end)-t.first(), 0)))
	t.entries.Shrink()
}

// cache keeps the tails of a node's logs within one budget, by dropping the oldest entries first.
type cache struct {
	budget  int64
	workers *workers.Pool

	mu       sync.Mutex
	used     int64
	charges  fifo.Queue[charge]
	evicting bool // a worker is, or is about to
}

// charge stands for a log's cached entries between its previous charge and end.
type charge struct {
	log       *Log
	end, size int64
	at        time.Time
}

// charge counts new entries against the budget. No log's lock is held.
//
// Evicting takes the locks of other logs. So a worker makes room ahead, and the caller only once that has fallen behind.
func (c *cache) charge(l *Log, end, size int64) {
	if size == 0 {
		return
	}
	now := time.Now()
	c.mu.Lock()
	c.used += size
	c.charges.Push(charge{log: l, end: end, size: size, at: now})
	budget := memory.Scaled(c.budget)
	full, start := c.used > budget, c.used > budget/16*15 && !c.evicting
	c.evicting = c.evicting || start
	c.mu.Unlock()
	switch {
	case full:
		c.evict(now)
	case start:
		c.workers.Run(func() { c.evict(time.Now()) })
	}
}

// evict drops what has expired, and frees an eighth of the budget.
func (c *cache) evict(now time.Time) {
	for oldest, due := c.takeOldest(now); due; oldest, due = c.takeOldest(now) {
		oldest.log.mu.Lock()
		oldest.log.uncache(oldest.end)
		oldest.log.mu.Unlock()
	}
}

func (c *cache) takeOldest(now time.Time) (oldest charge, due bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.charges.Len() == 0 {
		c.charges.Shrink()
		c.evicting = false
		return charge{}, false
	}
	oldest = c.charges.Items()[0]
	if c.used <= memory.Scaled(c.budget)/8*7 && now.Sub(oldest.at) < cacheTTL {
		c.evicting = false
		return charge{}, false
	}
	c.charges.Pop(1)
	c.used -= oldest.size
	return oldest, true
}

func (c *cache) size() float64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return float64(c.used)
}

// uncache drops the entries below an index from memory. A non-persistent log has then lost them. mu is held.
func (l *Log) uncache(below int64) {
	l.tail.dropBelow(below)
	if l.nonPersistent && below > l.chain.first {
		l.chain.first = below
		for _, c := range l.cursors.byName {
			c.mu.Lock()
			before := c.acks.Floor() + c.acks.Holes()
			c.acks.AckBelow(below)
			c.missed += c.acks.Floor() + c.acks.Holes() - before
			c.mu.Unlock()
		}
	}
}
