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
	// mostMessages bounds the memory, should a library put what varies into its message.
	mostMessages = 1000
)

// damped is a handler whose warnings and errors pass a damper.
type damped struct {
	slog.Handler
	damper *damper
}

func (d damped) WithAttrs(attrs []slog.Attr) slog.Handler {
	return damped{d.Handler.WithAttrs(attrs), d.damper}
}

func (d damped) WithGroup(name string) slog.Handler {
	return damped{d.Handler.WithGroup(name), d.damper}
}

func (d damped) Handle(ctx context.Context, record slog.Record) error {
	if record.Level >= slog.LevelWarn && d.damper.holds(d.Handler, record) {
		return nil
	}
	return d.Handler.Handle(ctx, record)
}

// damper counts lines by their message alone, since one fault may show on thousands of topics.
type damper struct {
	mu       sync.Mutex
	messages map[string]*repeats
}

// repeats is a message that has come in every interval since it first did.
type repeats struct {
	timer         *time.Timer
	written, held int
	lately        bool // it has come in this interval
	// The latest that was held, and where it was going.
	record  slog.Record
	handler slog.Handler
}

func (d *damper) holds(handler slog.Handler, record slog.Record) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	message := record.Message
	if d.messages[message] == nil && len(d.messages) >= mostMessages {
		message = ""
	}
	r := d.messages[message]
	if r == nil {
		r = &repeats{timer: time.AfterFunc(interval, func() { d.endInterval(message) })}
		d.messages[message] = r
	}
	r.lately = true
	if r.written < burst {
		r.written++
		return false
	}
	r.held, r.record, r.handler = r.held+1, record.Clone(), handler
	return true
}

func (d *damper) endInterval(message string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch r := d.messages[message]; {
	case r == nil: // flushed meanwhile
	case r.lately:
		r.release()
		r.lately = false
		r.timer.Reset(interval)
	default:
		delete(d.messages, message)
	}
}

// release writes the latest line that was held, with how many it stands for.
func (r *repeats) release() {
	if r.held > 0 {
		r.record.AddAttrs(slog.Int("repeats", r.held))
		_ = r.handler.Handle(context.Background(), r.record) // there is nowhere else to say so
		r.held = 0
	}
}

func (d *damper) flush() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, r := range d.messages {
		r.timer.Stop()
		r.release()
	}
	clear(d.messages)
}
