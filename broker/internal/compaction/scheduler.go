package compaction

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// maxConcurrent bounds the memory and the disk traffic that a node spends on compaction.
	maxConcurrent = 2
	// After a compaction, the threshold starts no other for this multiple of the time that it took. A small threshold
	// would otherwise have a large ledger rewritten without end.
	cooldown = 4
	// trimCooldown is the same for a compaction that only lets the log be trimmed. Nobody has asked for that,
	// so it waits longer.
	trimCooldown = 20
	// failureCooldown is added to the cooldown after a failure.
	failureCooldown = 10 * time.Second
	// requestTimeout is for recording that a compaction was asked for.
	requestTimeout = 25 * time.Second
)

// The states of a topic's compaction, under Pulsar's names.
const (
	NotRun    = "NOT_RUN"
	Running   = "RUNNING"
	Succeeded = "SUCCESS"
	Failed    = "ERROR"
)

// Status tells of the last compaction since the topic was loaded.
type Status struct {
	Status    string `json:"status"`
	LastError string `json:"lastError"`
}

// Stats describe the last compaction in Pulsar's JSON. Times are in milliseconds.
type Stats struct {
	Removed   int64 `json:"lastCompactionRemovedEventCount"`
	Succeeded int64 `json:"lastCompactionSucceedTimestamp"`
	Failed    int64 `json:"lastCompactionFailedTimestamp"`
	Duration  int64 `json:"lastCompactionDurationTimeInMills"`
}

// Totals count a topic's compactions since it was loaded.
type Totals struct {
	Succeeded, Failed, Removed int64
	Took                       time.Duration
}

// Slots limit how many of a node's topics compact at once.
type Slots chan struct{}

func NewSlots() Slots { return make(Slots, maxConcurrent) }

// Scheduler decides when one topic is compacted, and runs its compactions one at a time.
type Scheduler struct {
	topic  string
	log    *storage.Log
	slots  Slots
	logger *slog.Logger

	mu      sync.Mutex
	tasks   *tasks.Group // nil until the first compaction
	stopped bool
	pauses  int // interruptions that have not ended
	status  Status
	stats   Stats
	totals  Totals
	wanted  goal
	// cooldownUntil holds back the threshold, and trimCooldownUntil a compaction for the sake of trimming.
	cooldownUntil, trimCooldownUntil time.Time
}

// NewScheduler returns one that has no goroutine until a compaction starts.
func NewScheduler(topic string, log *storage.Log, slots Slots, logger *slog.Logger) *Scheduler {
	return &Scheduler{topic: topic, log: log, slots: slots, logger: logger}
}

// Request starts compacting what the topic holds now, and whoever loads it next goes on
// with that. A compaction that is under way goes on to include it.
func (c *Scheduler) Request() error {
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	_, end := c.log.Bounds()
	if err := c.log.Compactor.Request(ctx, end); err != nil {
		return errcode.Unavailable.Errorf("recording the compaction of %s: %v", c.topic, err)
	}
	return c.start(goal{below: end})
}

// goal is the index to compact up to. Zero is none.
type goal struct {
	below int64
	// expired says that nothing but compaction keeps those entries.
	expired bool
}

func (c *Scheduler) start(wanted goal) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stopped {
		return errcode.Unavailable.Errorf("topic %s is being unloaded", c.topic)
	}
	if c.pauses > 0 {
		return errcode.Unavailable.Errorf("topic %s is being truncated", c.topic)
	}
	if c.status.Status == Running {
		if !wanted.expired && wanted.below > c.wanted.below {
			c.wanted = wanted
		}
		return nil
	}
	if c.tasks == nil {
		c.tasks = tasks.NewGroup()
	}
	c.wanted, c.status = wanted, Status{Status: Running}
	c.tasks.Go(c.compact)
	return nil
}

func (c *Scheduler) compact(ctx context.Context) {
	if !tasks.Send(ctx, c.slots, struct{}{}) {
		return
	}
	defer func() { <-c.slots }()
	started := time.Now()
	var removed int64
	var err error
	c.mu.Lock()
	defer c.mu.Unlock()
	for done := (goal{}); done.below < c.wanted.below && err == nil; {
		done = c.wanted
		c.mu.Unlock()
		var n int64
		n, err = run(ctx, c.topic, c.log, done.below, done.expired, keysPerRound)
		removed += n
		c.mu.Lock()
	}

	now := time.Now()
	took := now.Sub(started)
	c.stats.Removed, c.stats.Duration, c.cooldownUntil = removed, took.Milliseconds(), now.Add(cooldown*took)
	c.trimCooldownUntil = now.Add(trimCooldown * took)
	c.totals.Removed, c.totals.Took = c.totals.Removed+removed, c.totals.Took+took
	if err == nil {
		c.status.Status, c.stats.Succeeded = Succeeded, now.UnixMilli()
		c.totals.Succeeded++
	} else if ctx.Err() == nil {
		c.logger.Warn("compaction failed", "error", err)
		c.status, c.stats.Failed = Status{Failed, err.Error()}, now.UnixMilli()
		c.cooldownUntil = c.cooldownUntil.Add(failureCooldown)
		c.totals.Failed++
	}
}

// Stop ends a compaction that is under way, and waits until its ledger is deleted.
func (c *Scheduler) Stop() {
	c.mu.Lock()
	c.stopped = true
	c.mu.Unlock()
	c.Interrupt()
}

// Interrupt ends a compaction that is under way, and lets no other start until resume is called.
func (c *Scheduler) Interrupt() (resume func()) {
	c.mu.Lock()
	c.pauses++
	running := c.tasks
	c.mu.Unlock()
	if running != nil {
		running.Stop()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tasks, c.status = nil, Status{}
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.pauses--
	}
}

func (c *Scheduler) Status() Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.status.Status != "":
		return c.status
	case c.log.Compactor.Requested() > 0:
		return Status{Status: Running} // the next round of checks resumes it
	}
	return Status{Status: NotRun}
}

func (c *Scheduler) Stats() (Stats, Totals) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.stats, c.totals
}

// Drop deletes the topic's compacted ledger, so that it holds nothing back for compaction any more.
func (c *Scheduler) Drop() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.status.Status == Running {
		return errcode.Busy.Errorf("topic %s is being compacted", c.topic)
	}
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	if err := c.log.Compactor.Request(ctx, 0); err != nil {
		return errcode.Unavailable.Errorf("calling off the compaction of %s: %v", c.topic, err)
	}
	if _, exists := c.log.Compactor.Info(); !exists {
		return nil
	}
	if err := c.log.Compactor.Drop(); err != nil {
		return errcode.Unavailable.Errorf("deleting the compacted ledger of %s: %v", c.topic, err)
	}
	c.status = Status{}
	return nil
}

// Due reports whether a compaction is to start unasked. It does no I/O.
func (c *Scheduler) Due(threshold int64, now time.Time) bool {
	return c.dueGoal(threshold, now).below > 0
}

func (c *Scheduler) StartIfDue(threshold int64, now time.Time) error {
	if due := c.dueGoal(threshold, now); due.below > 0 {
		return c.start(due)
	}
	return nil
}

// dueGoal applies the policy compactionThreshold, resumes a compaction that was
// asked for, and sees that a compacted ledger holds nothing in the log beyond its retention.
func (c *Scheduler) dueGoal(threshold int64, now time.Time) goal {
	c.mu.Lock()
	idle := c.pauses == 0 && c.status.Status != Running && !now.Before(c.cooldownUntil)
	cooledDown := !now.Before(c.trimCooldownUntil)
	c.mu.Unlock()
	if !idle {
		return goal{}
	}
	info, _ := c.log.Compactor.Info()
	if threshold > 0 && c.log.BytesFrom(max(info.Horizon, c.log.Trimmer.Truncated())) > threshold {
		_, end := c.log.Bounds()
		return goal{below: end}
	}
	if requested := c.log.Compactor.Requested(); requested > 0 || !cooledDown {
		return goal{below: requested}
	}
	return goal{below: c.log.Compactor.KeptForCompaction(now), expired: true}
}
