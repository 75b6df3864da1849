package topic

import (
	"math"
	"sync"
	"sync/atomic"
	"time"
)

// The upper bounds of Pulsar's buckets. A last bucket has whatever is beyond them.
var (
	latencyBounds = [...]time.Duration{
		500 * time.Microsecond, time.Millisecond, 5 * time.Millisecond, 10 * time.Millisecond, 20 * time.Millisecond,
		50 * time.Millisecond, 100 * time.Millisecond, 200 * time.Millisecond, time.Second,
	}
	sizeBounds = [...]int{128, 512, 1 << 10, 2 << 10, 4 << 10, 16 << 10, 100 << 10, 1 << 20}
)

// writeWindow is how far back Writes looks. Pulsar's dashboards divide by it.
const writeWindow = time.Minute

// processStart lets a send note when it began in one word, and with one reading of the monotonic clock alone.
var processStart = time.Now()

// Writes counts the entries that a topic's producers have stored. Each is in one bucket of each kind.
type Writes struct {
	ByLatency [len(latencyBounds) + 1]int64
	BySize    [len(sizeBounds) + 1]int64
	Latency   time.Duration // of all together
	Bytes     int64
}

// writeMeter counts the writes of the last minute, with no timer. It is one nil pointer while there have been none.
type writeMeter struct{ windows atomic.Pointer[writeWindows] }

type writeWindows struct {
	mu                sync.Mutex
	start             time.Duration // of the current window, since processStart
	previous, current Writes
}

func bucketOf[N int | time.Duration](bounds []N, value N) (bucket int) {
	for bucket < len(bounds) && value > bounds[bucket] {
		bucket++
	}
	return bucket
}

// add counts a write. Both times are since processStart.
func (m *writeMeter) add(began, ended time.Duration, size int) {
	w := m.windows.Load()
	for ; w == nil; w = m.windows.Load() {
		m.windows.CompareAndSwap(nil, &writeWindows{start: ended})
	}
	w.mu.Lock()
	w.advance(ended)
	w.current.ByLatency[bucketOf(latencyBounds[:], ended-began)]++
	w.current.BySize[bucketOf(sizeBounds[:], size)]++
	w.current.Latency += ended - began
	w.current.Bytes += int64(size)
	w.mu.Unlock()
}

func (w *writeWindows) advance(now time.Duration) {
	switch age := now - w.start; {
	case age >= 2*writeWindow:
		w.start, w.previous, w.current = now, Writes{}, Writes{}
	case age >= writeWindow:
		w.start, w.previous, w.current = w.start+writeWindow, w.current, Writes{}
	}
}

// read returns the current window, and as much of the previous one as makes up a minute. Recent is false if neither has a write.
func (m *writeMeter) read(now time.Time) (sum Writes, recent bool) {
	w, at := m.windows.Load(), now.Sub(processStart)
	if w == nil {
		return sum, false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.advance(at)
	share := 1 - float64(max(at-w.start, 0))/float64(writeWindow)
	part := func(n int64) int64 { return int64(math.Round(float64(n) * share)) }
	sum = w.current
	for i, n := range w.previous.ByLatency {
		sum.ByLatency[i] += part(n)
	}
	for i, n := range w.previous.BySize {
		sum.BySize[i] += part(n)
	}
	sum.Latency += time.Duration(part(int64(w.previous.Latency)))
	sum.Bytes += part(w.previous.Bytes)
	return sum, w.previous != Writes{} || w.current != Writes{}
}

// forgetIfIdle frees the windows once they are empty. A write at that very moment may go uncounted.
func (m *writeMeter) forgetIfIdle(now time.Time) {
	if w := m.windows.Load(); w != nil {
		if _, recent := m.read(now); !recent {
			m.windows.CompareAndSwap(w, nil)
		}
	}
}

// Writes returns those of the last minute, and whether there have been any lately.
func (s *Producers) Writes(now time.Time) (_ Writes, recent bool) { return s.writes.read(now) }
