package etcd

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"strings"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// zapLogger sends etcd's log to the node's. etcd warns of much that is normal
// here, such as a peer being down, so only its errors are shown by default.
func zapLogger(logger *slog.Logger) *zap.Logger {
	return zap.New(slogCore{logger.With("part", "etcd")}, zap.WithFatalHook(fatalHook{}))
}

// fatalHook says why etcd ends the process. The node's log is written in the background, and may never get to it.
type fatalHook struct{}

func (fatalHook) OnWrite(entry *zapcore.CheckedEntry, fields []zapcore.Field) {
	slog.New(slog.NewJSONHandler(os.Stderr, nil)).Error("the metadata store cannot go on: "+entry.Message, attributes(fields)...)
	os.Exit(1)
}

type slogCore struct{ logger *slog.Logger }

func level(l zapcore.Level) slog.Level {
	if l >= zapcore.ErrorLevel {
		return slog.LevelError
	}
	return slog.LevelDebug
}

func (c slogCore) Enabled(l zapcore.Level) bool {
	return l >= zapcore.InfoLevel && c.logger.Enabled(context.Background(), level(l))
}

func (c slogCore) With(fields []zapcore.Field) zapcore.Core {
	return slogCore{c.logger.With(attributes(fields)...)}
}

func (c slogCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if c.Enabled(entry.Level) {
		return checked.AddCore(entry, c)
	}
	return checked
}

func (c slogCore) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	// A new member tries the first before its first commit, and the second until it has caught up.
	if entry.Message == "failed to update storage version" || entry.Message == "rejecting promote learner: learner is not ready" {
		entry.Level = zapcore.InfoLevel
	}
	c.logger.Log(context.Background(), level(entry.Level), entry.Message, attributes(fields)...)
	return nil
}

func (slogCore) Sync() error { return nil }

func attributes(fields []zapcore.Field) []any {
	encoder := zapcore.NewMapObjectEncoder()
	for _, field := range fields {
		field.AddTo(encoder)
	}
	var attrs []any
	for key, value := range encoder.Fields {
		attrs = append(attrs, key, value)
	}
	return attrs
}

// panicHook decides what becomes of Raft's panics, which all go through its logger. It runs on Raft's goroutine.
type panicHook struct{ member *Member }

func (h panicHook) OnWrite(entry *zapcore.CheckedEntry, _ []zapcore.Field) {
	var from, end uint64
	if _, err := fmt.Sscanf(entry.Message, "error scanning unapplied entries [%d, %d)", &from, &end); err == nil && h.mayCampaign(end) {
		return
	}
	// This is a commit index beyond the end of the log. Without Raft's goroutine the member answers nothing more.
	if strings.Contains(entry.Message, "Was the raft log corrupted, truncated, or lost?") {
		close(h.member.logLost)
		runtime.Goexit()
	}
	panic(entry.Message)
}

// mayCampaign answers the question that Raft failed to. Before it campaigns, it scans the entries below end for a change
// of members that is not applied yet. Just after a start, etcd may have applied and compacted them without having told Raft.
func (h panicHook) mayCampaign(end uint64) bool {
	started := h.member.server.Load()
	return started != nil && (started.Server.AppliedIndex()+1 >= end || len(votersOf(started.Server)) == 1)
}
