package etcd

import (
	"fmt"
	"runtime"
	"strings"

	"go.uber.org/zap/zapcore"
)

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
