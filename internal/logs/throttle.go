package logs

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

const (
	// A warning or error is written burst times, and then once an interval for as long as it keeps coming.
	burst    = 10
	interval = time.Minute
	// maxMessages bounds the memory, should a library put what varies into its message.
	maxMessages = 1000
)

// throttledHandler is a handler whose warnings and errors pass through a throttle.
type throttledHandler struct {
	slog.Handler
	throttle *throttle
}

func (d throttledHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return throttledHandler{d.Handler.WithAttrs(attrs), d.throttle}
}

func (d throttledHandler) WithGroup(name string) slog.Handler {
	return throttledHandler{d.Handler.WithGroup(name), d.throttle}
}

func (d throttledHandler) Handle(ctx context.Context, record slog.Record) error {
	if record.Level >= slog.LevelWarn && d.throttle.suppress(d.Handler, record) {
		return nil
	}
	return d.Handler.Handle(ctx, record)
}

// throttle counts lines by their message alone, since one fault may show on thousands of topics.
type throttle struct {
	mu       sync.Mutex
	messages map[string]*repeats
}

// repeats is a message that has come in every interval since it first did.
type repeats struct {
	timer               *time.Timer
	written, suppressed int
	seenThisInterval    bool // it has come in this interval
	// The latest that was suppressed, and where it was going.
	record  slog.Record
	handler slog.Handler
}

func (d *throttle) suppress(handler slog.Handler, record slog.Record) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	message := record.Message
	if d.messages[message] == nil && len(d.messages) >= maxMessages {
		message = ""
	}
	r := d.messages[message]
	if r == nil {
		r = &repeats{timer: time.AfterFunc(interval, func() { d.endInterval(message) })}
		d.messages[message] = r
	}
	r.seenThisInterval = true
	if r.written < burst {
		r.written++
		return false
	}
	r.suppressed, r.record, r.handler = r.suppressed+1, record.Clone(), handler
	return true
}

func (d *throttle) endInterval(message string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch r := d.messages[message]; {
	case r == nil: // flushed meanwhile
	case r.seenThisInterval:
		r.release()
		r.seenThisInterval = false
		r.timer.Reset(interval)
	default:
		delete(d.messages, message)
	}
}

// release writes the latest line that was suppressed, with how many it stands for.
func (r *repeats) release() {
	if r.suppressed > 0 {
		r.record.AddAttrs(slog.Int("repeats", r.suppressed))
		_ = r.handler.Handle(context.Background(), r.record) // there is nowhere else to say so
		r.suppressed = 0
	}
}

func (d *throttle) flush() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, r := range d.messages {
		r.timer.Stop()
		r.release()
	}
	clear(d.messages)
}
