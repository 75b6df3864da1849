// Package logs makes a node's log: one structured stream that takes in what libraries
// would print themselves, and that a lasting fault does not flood.
package logs

import (
	"context"
	"io"
	"log"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/grpclog"
)

// New returns a logger of text or of JSON lines. Unless the level is debug it holds back
// repeated warnings, and flush writes what it still owes of them.
func New(to io.Writer, level slog.Level, json bool) (logger *slog.Logger, flush func()) {
	var handler slog.Handler = slog.NewTextHandler(to, &slog.HandlerOptions{Level: level})
	if json {
		handler = slog.NewJSONHandler(to, &slog.HandlerOptions{Level: level, ReplaceAttr: formatDurations})
	}
	if level <= slog.LevelDebug {
		return slog.New(handler), func() {}
	}
	d := &throttle{messages: map[string]*repeats{}}
	return slog.New(&deferredAttrs{Handler: throttledHandler{handler, d}}), d.flush
}

// formatDurations writes "1.5s" where JSON would have a bare count of nanoseconds.
func formatDurations(_ []string, a slog.Attr) slog.Attr {
	if a.Value.Kind() == slog.KindDuration {
		return slog.String(a.Key, a.Value.Duration().String())
	}
	return a
}

// Capture sends to the logger what libraries write to their process-wide ones. It must come before any use of gRPC.
func Capture(logger *slog.Logger) {
	slog.SetDefault(logger)
	log.SetOutput(lineWriter(func(text string) { logger.Warn("a library reported a problem", "error", text) }))
	// gRPC only carries calls to etcd, and their callers report what matters.
	grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, lineWriter(func(text string) {
		level := slog.LevelDebug
		if strings.Contains(text, "FATAL: ") {
			level = slog.LevelError
		}
		logger.Log(context.Background(), level, "gRPC reported a problem", "error", text)
	})))
}

// ForHTTP returns the ErrorLog of an HTTP server. A load balancer that only connects and hangs up is no fault.
func ForHTTP(logger *slog.Logger) *log.Logger {
	return log.New(lineWriter(func(text string) {
		hungUp := slices.ContainsFunc([]string{"EOF", "connection reset by peer", "broken pipe", "use of closed network connection"},
			func(ending string) bool { return strings.HasSuffix(text, ending) })
		switch {
		case strings.Contains(text, "panic serving"):
			logger.Error("an HTTP request has panicked", "error", text)
		case hungUp:
			logger.Debug("an HTTP client hung up", "error", text)
		default:
			logger.Warn("an HTTP connection failed", "error", text)
		}
	}), "", 0)
}

// lineWriter takes what a log.Logger writes, which is one whole entry at a time.
type lineWriter func(text string)

func (l lineWriter) Write(entry []byte) (int, error) {
	l(strings.TrimSpace(string(entry)))
	return len(entry), nil
}

const (
	// A warning or error is written burst times, and then once an interval for as long as it keeps coming.
	burst    = 10
	interval = time.Minute
	// maxMessages bounds the memory, should a library put what varies into its message.
	maxMessages = 1000
)

// deferredAttrs formats a logger's attributes only for a line that is written. Each topic and subscription has a logger,
// and few ever use it.
type deferredAttrs struct {
	slog.Handler
	attrs []slog.Attr
}

func (d *deferredAttrs) WithAttrs(attrs []slog.Attr) slog.Handler { return &deferredAttrs{d, attrs} }
func (d *deferredAttrs) WithGroup(name string) slog.Handler       { return d.formatted().WithGroup(name) }

func (d *deferredAttrs) Handle(ctx context.Context, record slog.Record) error {
	return d.formatted().Handle(ctx, record)
}

func (d *deferredAttrs) formatted() slog.Handler {
	if parent, ok := d.Handler.(*deferredAttrs); ok {
		return parent.formatted().WithAttrs(d.attrs)
	}
	return d.Handler.WithAttrs(d.attrs)
}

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
