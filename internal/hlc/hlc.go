// Package hlc is a hybrid logical clock. Its stamps follow the wall clock, yet a change made after
// seeing another always has the later stamp, however far the two machines' clocks are apart.
package hlc

import (
	"cmp"
	"sync"
	"time"
)

// Stamp is one reading of a clock. The zero Stamp is before every reading.
type Stamp struct {
	Millis  int64  `json:"ms,omitempty"`     // since the Unix epoch
	Counter uint32 `json:"n,omitempty"`      // orders readings while Millis stands still
	Region  string `json:"region,omitempty"` // who read the clock; breaks ties
}

// Compare orders stamps totally, as [cmp.Compare] does numbers.
func (s Stamp) Compare(other Stamp) int {
	return cmp.Or(
		cmp.Compare(s.Millis, other.Millis),
		cmp.Compare(s.Counter, other.Counter),
		cmp.Compare(s.Region, other.Region),
	)
}

// Next returns the reading that a region's clock gives after s if no time has passed.
func (s Stamp) Next(region string) Stamp {
	next := Stamp{Millis: s.Millis, Counter: s.Counter + 1, Region: region}
	if next.Counter == 0 {
		next.Millis++
	}
	return next
}

// Clock hands out increasing stamps. It is safe for concurrent use.
type Clock struct {
	region string
	wall   func() time.Time

	mu   sync.Mutex
	last Stamp
}

func New(region string, wall func() time.Time) *Clock {
	return &Clock{region: region, wall: wall}
}

// Now returns a stamp later than any that the clock has returned or observed.
func (c *Clock) Now() Stamp {
	c.mu.Lock()
	defer c.mu.Unlock()
	next := c.last.Next(c.region)
	if wall := c.wall().UnixMilli(); wall > next.Millis {
		next.Millis, next.Counter = wall, 0
	}
	c.last = next
	return next
}

// Observe makes every later reading come after s.
func (c *Clock) Observe(s Stamp) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.Compare(c.last) > 0 {
		c.last = s
	}
}
