package topic

import (
	"context"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/compaction"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	// maxConcurrentCompactions bounds the memory and the disk traffic that a node spends on compaction.
	maxConcurrentCompactions = 2
	// After a compaction, the threshold starts no other for this multiple of the time that it took. A small threshold
	// would otherwise have a large ledger rewritten without end.
	compactionCooldown = 4
	// trimCompactionCooldown is the same for a compaction that only lets the log be trimmed. Nobody has asked for that,
	// so it waits longer.
	trimCompactionCooldown = 20
	// compactionRetry is added to the cooldown after a failure.
	compactionRetry = 10 * time.Second
	// requestTimeout is for recording that a compaction was asked for.
	requestTimeout = 25 * time.Second
)

// The states of a topic's compaction, under Pulsar's names.
const (
	CompactionNotRun    = "NOT_RUN"
	CompactionRunning   = "RUNNING"
	CompactionSucceeded = "SUCCESS"
	CompactionFailed    = "ERROR"
)

// CompactionStatus tells of the last compaction since the topic was loaded.
type CompactionStatus struct {
	Status    string `json:"status"`
	LastError string `json:"lastError"`
}

// CompactionStats describe the last compaction in Pulsar's JSON. Times are in milliseconds.
type CompactionStats struct {
	Removed   int64 `json:"lastCompactionRemovedEventCount"`
	Succeeded int64 `json:"lastCompactionSucceedTimestamp"`
	Failed    int64 `json:"lastCompactionFailedTimestamp"`
	Duration  int64 `json:"lastCompactionDurationTimeInMills"`
}

// compactionTotals count a topic's compactions since it was loaded.
type compactionTotals struct {
	succeeded, failed, removed int64
	took                       time.Duration
}

// compactor runs a topic's compactions, one at a time.
type compactor struct {
	semaphore chan struct{} // shared by the node's topics, to limit how many compact at once

	mu      sync.Mutex
	tasks   *tasks.Group // nil until the first compaction
	stopped bool
	pauses  int // interruptions that have not ended
	status  CompactionStatus
	stats   CompactionStats
	totals  compactionTotals
	wanted  compactionGoal
	// cooldownUntil holds back the threshold, and trimCooldownUntil a compaction for the sake of trimming.
	cooldownUntil, trimCooldownUntil time.Time
}

// Compact starts compacting what the topic holds now, and whoever loads it next goes on
// with that. A compaction that is under way goes on to include it.
func (t *Topic) Compact() error {
	if err := t.requirePersistent("compacted"); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	_, end := t.log.Bounds()
	if err := t.log.RequestCompaction(ctx, end); err != nil {
		return refuse(Unavailable, "recording the compaction of %s: %v", t.name, err)
	}
	return t.startCompacting(compactionGoal{below: end})
}

// compactionGoal is the index to compact up to. Zero is none.
type compactionGoal struct {
	below int64
	// expired says that nothing but compaction keeps those entries.
	expired bool
}

func (t *Topic) startCompacting(goal compactionGoal) error {
	c := &t.compactor
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stopped {
		return errUnloading(t.name)
	}
	if c.pauses > 0 {
		return refuse(Unavailable, "topic %s is being truncated", t.name)
	}
	if c.status.Status == CompactionRunning {
		if !goal.expired && goal.below > c.wanted.below {
			c.wanted = goal
		}
		return nil
	}
	if c.tasks == nil {
		c.tasks = tasks.NewGroup()
	}
	c.wanted, c.status = goal, CompactionStatus{Status: CompactionRunning}
	c.tasks.Go(t.compact)
	return nil
}

func (t *Topic) compact(ctx context.Context) {
	c := &t.compactor
	select {
	case c.semaphore <- struct{}{}:
		defer func() { <-c.semaphore }()
	case <-ctx.Done():
		return
	}
	started := time.Now()
	var removed int64
	var err error
	c.mu.Lock()
	defer c.mu.Unlock()
	for done := (compactionGoal{}); done.below < c.wanted.below && err == nil; {
		done = c.wanted
		c.mu.Unlock()
		var n int64
		n, err = compaction.Run(ctx, t.name.String(), t.log, done.below, done.expired)
		removed += n
		c.mu.Lock()
	}

	now := time.Now()
	took := now.Sub(started)
	c.stats.Removed, c.stats.Duration, c.cooldownUntil = removed, took.Milliseconds(), now.Add(compactionCooldown*took)
	c.trimCooldownUntil = now.Add(trimCompactionCooldown * took)
	c.totals.removed, c.totals.took = c.totals.removed+removed, c.totals.took+took
	if err == nil {
		c.status.Status, c.stats.Succeeded = CompactionSucceeded, now.UnixMilli()
		c.totals.succeeded++
	} else if ctx.Err() == nil {
		t.logger.Warn("compaction failed", "error", err)
		c.status, c.stats.Failed = CompactionStatus{CompactionFailed, err.Error()}, now.UnixMilli()
		c.cooldownUntil = c.cooldownUntil.Add(compactionRetry)
		c.totals.failed++
	}
}

// stop ends a compaction that is under way, and waits until its ledger is deleted.
func (c *compactor) stop() {
	c.mu.Lock()
	c.stopped = true
	running := c.tasks
	c.mu.Unlock()
	if running != nil {
		running.Stop()
	}
}

// interrupt ends a compaction that is under way, and lets no other start until resume is called.
func (c *compactor) interrupt() (resume func()) {
	c.mu.Lock()
	c.pauses++
	running := c.tasks
	c.mu.Unlock()
	if running != nil {
		running.Stop()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tasks, c.status = nil, CompactionStatus{}
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.pauses--
	}
}

// Compaction returns how the topic's last compaction went.
func (t *Topic) Compaction() (CompactionStatus, CompactionStats) {
	c := &t.compactor
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.status.Status == "" && t.log.RequestedCompaction() > 0 {
		return CompactionStatus{Status: CompactionRunning}, c.stats // the next round of checks resumes it
	}
	if c.status.Status == "" {
		return CompactionStatus{Status: CompactionNotRun}, c.stats
	}
	return c.status, c.stats
}

func (c *compactor) readTotals() compactionTotals {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.totals
}

// DropCompacted deletes the topic's compacted ledger, so that it holds nothing back for compaction any more.
func (t *Topic) DropCompacted() error {
	c := &t.compactor
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.status.Status == CompactionRunning {
		return refuse(Busy, "topic %s is being compacted", t.name)
	}
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	if err := t.log.RequestCompaction(ctx, 0); err != nil {
		return refuse(Unavailable, "calling off the compaction of %s: %v", t.name, err)
	}
	if _, exists := t.log.CompactedInfo(); !exists {
		return nil
	}
	if err := t.log.DropCompacted(); err != nil {
		return refuse(Unavailable, "deleting the compacted ledger of %s: %v", t.name, err)
	}
	c.status = CompactionStatus{}
	return nil
}

// compactionDue reports whether a compaction is to start unasked. It does no I/O.
func (t *Topic) compactionDue(now time.Time) bool { return t.dueCompaction(now).below > 0 }

// compactIfDue starts that compaction.
func (t *Topic) compactIfDue(now time.Time) error {
	if goal := t.dueCompaction(now); goal.below > 0 {
		return t.startCompacting(goal)
	}
	return nil
}

// dueCompaction applies the policy compactionThreshold, resumes a compaction that was
// asked for, and sees that a compacted ledger holds nothing in the log beyond its retention.
func (t *Topic) dueCompaction(now time.Time) compactionGoal {
	c := &t.compactor
	c.mu.Lock()
	idle := c.pauses == 0 && c.status.Status != CompactionRunning && !now.Before(c.cooldownUntil)
	cooledDown := !now.Before(c.trimCooldownUntil)
	c.mu.Unlock()
	if !idle || !t.name.Persistent {
		return compactionGoal{}
	}
	info, _ := t.log.CompactedInfo()
	if threshold := t.rules.Load().compactionThreshold; threshold > 0 && t.log.BytesFrom(max(info.Horizon, t.log.Truncated())) > threshold {
		_, end := t.log.Bounds()
		return compactionGoal{below: end}
	}
	if requested := t.log.RequestedCompaction(); requested > 0 || !cooledDown {
		return compactionGoal{below: requested}
	}
	return compactionGoal{below: t.log.KeptForCompaction(now), expired: true}
}

// compactedSize returns the size of the compacted ledger.
func (t *Topic) compactedSize() int64 {
	info, _ := t.log.CompactedInfo()
	return info.Bytes
}

// hasCompactedState reports whether the topic has messages that compaction keeps, or has yet to look at.
func (t *Topic) hasCompactedState(r *rules) bool {
	info, compacted := t.log.CompactedInfo()
	return info.Entries > 0 || (compacted || r.compactionThreshold > 0) && t.log.BytesFrom(info.Horizon) > 0
}
