package load

import (
	"math"
	"math/bits"
	"sync/atomic"
	"time"
)

// precision is how many leading bits of a duration are kept, which bounds the error at 1 in 128.
const precision = 8

// Histogram counts durations of any size in fixed memory. It is safe for concurrent use.
type Histogram struct {
	buckets [(65 - precision) << (precision - 1)]atomic.Int64
	longest atomic.Int64
}

// Record counts one duration.
func (h *Histogram) Record(d time.Duration) {
	value := max(int64(d), 0)
	for seen := h.longest.Load(); value > seen && !h.longest.CompareAndSwap(seen, value); {
		seen = h.longest.Load()
	}
	shift := max(bits.Len64(uint64(value))-precision, 0)
	h.buckets[shift<<(precision-1)+int(value>>shift)].Add(1)
}

// Count is how many durations have been recorded.
func (h *Histogram) Count() (n int64) {
	for i := range h.buckets {
		n += h.buckets[i].Load()
	}
	return n
}

// Quantile returns a duration that the share q of those recorded did not exceed. It never understates.
func (h *Histogram) Quantile(q float64) time.Duration {
	rank := max(int64(math.Ceil(q*float64(h.Count()))), 1)
	for i := range h.buckets {
		rank -= h.buckets[i].Load()
		if rank <= 0 {
			shift := max(i>>(precision-1)-1, 0)
			top := uint64(i-shift<<(precision-1)+1)<<shift - 1
			return time.Duration(min(top, uint64(h.longest.Load())))
		}
	}
	return 0
}

func (h *Histogram) reset() {
	for i := range h.buckets {
		h.buckets[i].Store(0)
	}
	h.longest.Store(0)
}
