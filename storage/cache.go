package storage

import (
	"sync"
	"time"
	"unsafe"

	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/storage/internal/fifo"
)

// cacheTTL is how long an entry stays cached even if there is room. A reader
// further behind than this is catching up, and does better with long runs from disk.
const cacheTTL = 5 * time.Second

// tailCache holds a log's newest entries, so that readers who keep up never touch a bookie.
type tailCache struct {
	entries fifo.Queue[Entry]
	// uncharged is the size of those that the cache has not been charged for.
	uncharged int64
}

func (t *tailCache) add(e *Entry) {
	t.entries.Push(*e)
	t.uncharged += int64(len(e.Data)) + 2*int64(unsafe.Sizeof(*e))
}

func (t *tailCache) read(from int64, maxEntries, maxBytes int) []Entry {
	run := t.entries.Items()
	if len(run) == 0 || from < run[0].Index {
		return nil
	}
	run = run[from-run[0].Index:]
	count, size := 1, len(run[0].Data)
	for ; count < min(maxEntries, len(run)) && size+len(run[count].Data) <= maxBytes; count++ {
		size += len(run[count].Data)
	}
	return append([]Entry(nil), run[:count]...)
}

func (t *tailCache) dropBelow(index int64) {
	if run := t.entries.Items(); len(run) > 0 {
		t.entries.Pop(int(min(max(index-run[0].Index, 0), int64(len(run)))))
		t.entries.Shrink()
	}
}

// cache keeps the tails of a node's logs within one budget, by dropping the oldest entries first.
type cache struct {
	budget int64

	mu      sync.Mutex
	used    int64
	charges fifo.Queue[charge]
}

// charge stands for a log's cached entries between its previous charge and end.
type charge struct {
	log       *Log
	end, size int64
	at        time.Time
}

// charge counts new entries against the budget. No log's lock is held.
func (c *cache) charge(l *Log, end, size int64) {
	if size == 0 {
		return
	}
	now := time.Now()
	c.mu.Lock()
	c.used += size
	c.charges.Push(charge{log: l, end: end, size: size, at: now})
	c.mu.Unlock()
	c.evict(now)
}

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
		return charge{}, false
	}
	oldest = c.charges.Items()[0]
	if c.used <= memory.Scaled(c.budget) && now.Sub(oldest.at) < cacheTTL {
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
