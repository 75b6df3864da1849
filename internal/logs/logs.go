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
	return slog.New(throttledHandler{handler, d}), d.flush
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
