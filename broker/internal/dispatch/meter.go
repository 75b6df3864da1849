package dispatch

import (
	"sync"
	"time"
)

// RateWindow is how far back a rate looks: between one and two of these.
const RateWindow = 10 * time.Second

// Meter counts messages and bytes, and knows their recent rates with no timer:
// its windows move on when it is used. The zero Meter is ready.
type Meter struct {
	mu                       sync.Mutex
	start                    time.Time // of the current window
	last                     time.Time
	total, previous, current meterCounts
}

type meterCounts struct{ messages, bytes int64 }

// Reading is what a Meter shows.
type Reading struct {
	Messages, Bytes       int64
	MessageRate, ByteRate float64 // per second
	LastMillis            int64   // when it last counted, or zero
}

// Add counts messages.
func (m *Meter) Add(now time.Time, messages, bytes int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.advance(now)
	m.last = now
	m.total = meterCounts{m.total.messages + messages, m.total.bytes + bytes}
	m.current = meterCounts{m.current.messages + messages, m.current.bytes + bytes}
}

// Read returns the totals and the rates.
func (m *Meter) Read(now time.Time) Reading {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.last.IsZero() {
		return Reading{}
	}
	m.advance(now)
	seconds := (RateWindow + max(0, now.Sub(m.start))).Seconds()
	return Reading{
		Messages: m.total.messages, Bytes: m.total.bytes, LastMillis: m.last.UnixMilli(),
		MessageRate: float64(m.previous.messages+m.current.messages) / seconds,
		ByteRate:    float64(m.previous.bytes+m.current.bytes) / seconds,
	}
}

func (m *Meter) advance(now time.Time) {
	switch age := now.Sub(m.start); {
	case age >= 2*RateWindow:
		m.start, m.previous, m.current = now, meterCounts{}, meterCounts{}
	case age >= RateWindow:
		m.start, m.previous, m.current = m.start.Add(RateWindow), m.current, meterCounts{}
	}
}
