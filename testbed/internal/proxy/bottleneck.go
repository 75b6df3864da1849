package proxy

import (
	"fmt"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
)

const (
	minBandwidth, maxBandwidth = 100e3, 100e9

	// routerBuffer is how long a bottleneck's queue may be. Beyond that, bytes wait in their senders' sockets.
	routerBuffer = time.Second
	segmentSize  = 1460
)

// Bandwidth is in bits a second. Zero is no limit.
type Bandwidth float64

// ParseBandwidth reads a number of bits a second, such as 10Mbit.
func ParseBandwidth(text string) (Bandwidth, error) {
	bits, unit, err := humanize.ParseSI(text)
	if err != nil || unit != "bit" || bits < minBandwidth || bits > maxBandwidth {
		return 0, fmt.Errorf("bandwidth must be bits a second, from 100kbit to 100Gbit, such as 10Mbit, not %q", text)
	}
	return Bandwidth(bits), nil
}

func (b Bandwidth) String() string { return humanize.SI(float64(b), "bit/s") }

// Bottleneck is the slowest stretch of a link, in one direction. All connections queue for it in the order of their
// bytes, as at a router with a deep buffer. A nil one has no limit.
type Bottleneck struct {
	bytesPerSecond float64

	mu        sync.Mutex
	busyUntil time.Time
}

// NewBottleneck returns nil for no limit.
func NewBottleneck(b Bandwidth) *Bottleneck {
	if b == 0 {
		return nil
	}
	return &Bottleneck{bytesPerSecond: float64(b) / 8}
}

// readSize keeps a read to about 5 ms of the link, so that bytes trickle out and connections take turns.
func (b *Bottleneck) readSize() int {
	if b == nil {
		return readSize
	}
	return min(max(int(b.bytesPerSecond/200), segmentSize), readSize)
}

// enqueue returns when some bytes will have passed.
func (b *Bottleneck) enqueue(now time.Time, bytes int) time.Time {
	if b == nil {
		return now
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if now.After(b.busyUntil) {
		b.busyUntil = now
	}
	b.busyUntil = b.busyUntil.Add(time.Duration(float64(bytes) / b.bytesPerSecond * float64(time.Second)))
	return b.busyUntil
}
