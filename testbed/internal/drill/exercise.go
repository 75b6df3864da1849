// Package drill carries out a plan while a workload runs, and has the history judged.
package drill

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
	"github.com/geminga-mq/geminga/testbed/internal/plan"
	"github.com/geminga-mq/geminga/testbed/internal/review"
	"github.com/geminga-mq/geminga/testbed/internal/workload"
)

const (
	// calm is how long the clients run undisturbed before the first step, and after the last.
	calm = 1500 * time.Millisecond
	// setupTimeout bounds all that comes before the first step. A plan's patience is for recovery.
	setupTimeout = 2 * time.Minute
)

// Options are common to all the drills of a run.
type Options struct {
	Seed uint64
	// Keep returns a folder for the logs and history of a drill that has failed.
	Keep func() (string, error)
	// Steps is told each step as it ends.
	Steps io.Writer
}

// exercise is one drill under way.
type exercise struct {
	Options
	plan      plan.Plan
	random    *rand.Rand
	dir       string // for logs and data, until the drill ends
	namespace string
	admin     admin
	// client is for the clients of a region, and direct for one that is to reach just that region.
	client, direct func(region string) pulsar.ClientOptions
	// site is nil on a deployment that is not the drill's own.
	site *site

	load    *workload.Workload
	history judge.History
	result  review.Result
	round   int          // of policy changes
	moves   []judge.Move // that have yet to be undone
	// repointed has the region that each one's service URL was last pointed at.
	repointed map[string]string
	// home is the region that was last seen to serve, under autoFailover.
	home string

	statuses *statusPoller
	// siteTroubles are those that the steps bring about, and ledgerTroubles those that a list of ledgers shows.
	siteTroubles, ledgerTroubles troubles
}

// notRun is the reason why a drill cannot be run here.
type notRun struct{ error }

// conduct gives body a folder, and makes a result of what it leaves in e.
func (e *exercise) conduct(ctx context.Context, body func() error) review.Result {
	began, r := time.Now(), &e.result
	var err error
	if err = ctx.Err(); err == nil {
		e.dir, err = os.MkdirTemp("", "geminga-drill-")
	}
	if err == nil {
		defer os.RemoveAll(e.dir)
		err = body()
	}
	r.Name, r.About, r.Seconds = e.plan.Name, e.plan.About, seconds(time.Since(began))
	switch {
	case ctx.Err() != nil:
		return review.Result{Name: r.Name, About: r.About, Verdict: review.NotRun, Reason: "it was interrupted"}
	case errors.As(err, new(notRun)):
		r.Verdict = review.NotRun
	case err == nil && len(r.Checks) > 0 && judge.Holds(r.Checks):
		r.Verdict = review.Passed
	default:
		r.Verdict = review.Failed
		err = errors.Join(err, e.keep())
	}
	if err != nil {
		r.Reason = e.relocate(err.Error())
	}
	return *r
}

// run takes the steps under load, undoes what they left, and judges. It judges after a step has failed, too.
func (e *exercise) run(ctx context.Context) error {
	e.history.Regions, e.history.Watched = e.plan.Regions, e.site != nil
	e.history.RemoteAcks, e.history.AutoFailover, e.repointed = e.plan.RemoteAcks > 0, e.plan.Automatic(), map[string]string{}
	if e.plan.Automatic() {
		e.home = e.plan.AutoFailover[0]
	}
	setup, cancel := context.WithTimeout(ctx, setupTimeout)
	defer cancel()
	if err := e.setPolicies(setup); err != nil {
		return fmt.Errorf("cannot prepare %s: %w", e.namespace, err)
	}
	clientLog, err := os.Create(filepath.Join(e.dir, "clients.log"))
	if err != nil {
		return err
	}
	defer clientLog.Close()
	logger := slog.New(slog.NewTextHandler(clientLog, nil))
	logged := func(client func(string) pulsar.ClientOptions) func(string) pulsar.ClientOptions {
		return func(region string) pulsar.ClientOptions {
			options := client(region)
			options.Logger = log.NewLoggerWithSlog(logger.With("region", region))
			return options
		}
	}
	cumulative := 0
	if e.plan.Runs(plan.Cumulative) {
		cumulative = e.plan.Consumers
	}
	e.load, err = workload.Start(setup, workload.Options{
		Namespace: e.namespace, Regions: e.plan.Regions, Rate: e.plan.Rate,
		Local:      e.plan.RemoteAcks == 0 && !e.plan.Automatic(), // the broker refuses them, or they stay behind in a former home
		Trim:       e.site != nil,                                 // another's ledgers are too large to fill
		Cumulative: cumulative, Seek: e.plan.Runs(plan.Seeks), Restart: e.plan.Runs(plan.Restarts), Compact: e.plan.Runs(plan.Compaction),
		Read: e.plan.Runs(plan.Readers), Probe: e.plan.Automatic(),
		// A subscription that is lost with its region starts afresh, and stands in the way of a failback. autoFailover sees to that itself.
		ReplicateAll: !e.plan.Automatic() && (e.plan.Uses("force-failover", "repoint") || e.plan.RemoteAcks > 0 && e.plan.Uses("wipe")),
		Client:       logged(e.client), Direct: logged(e.direct),
	})
	if err != nil {
		return err
	}
	defer e.load.Close()
	e.statuses = pollStatuses(ctx, e.admin, e.plan.Regions, e.load.Now)
	defer e.statuses.stop()

	e.post()
	if err := eventually(setup, setupTimeout, func() error { return e.load.Progressed(e.plan.Regions, 0) }); err != nil {
		return fmt.Errorf("the clients made no progress before the first step: %w", err)
	}
	err = sleep(ctx, calm)
	for _, step := range e.plan.Steps {
		if err == nil {
			err = e.take(ctx, step)
		}
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	for _, step := range e.undoing() {
		err = cmp.Or(err, e.take(ctx, step))
	}
	e.history.Healed = e.load.Now()
	if err == nil && e.plan.Automatic() {
		_, err = e.awaitHome(ctx, e.plan.AutoFailover)
	}
	undisturbed := e.load.Now()
	e.awaitProgress(ctx, e.plan.Regions)
	err = cmp.Or(err, sleep(ctx, calm))
	if err == nil && e.plan.Runs(plan.Seeks) {
		// A seek is judged only if no move can have come within it, and the steps may have left no room for one.
		e.await(ctx, undisturbed, func() error { return e.load.Sought(undisturbed) })
	}
	return errors.Join(err, e.settle(ctx))
}

func (e *exercise) awaitProgress(ctx context.Context, regions []string) {
	since := e.load.Now()
	e.await(ctx, since, func() error { return e.load.Progressed(regions, since) })
}

// await leaves a stall for the judge if the clients do not show progress in time.
func (e *exercise) await(ctx context.Context, since time.Duration, progressed func() error) {
	if err := e.eventually(ctx, progressed); err != nil {
		e.history.Stalls = append(e.history.Stalls, fmt.Sprintf("from %.1f s: %v", since.Seconds(), err))
	}
}

func (e *exercise) eventually(ctx context.Context, attempt func() error) error {
	return eventually(ctx, e.plan.Patience, attempt)
}

func seconds(d time.Duration) float64 { return math.Round(d.Seconds()*100) / 100 }

// keep saves the history, and every log and configuration.
func (e *exercise) keep() (err error) {
	if e.dir == "" {
		return nil
	}
	e.result.Kept, err = e.Keep()
	if err != nil {
		return err
	}
	history, err := json.Marshal(e.history)
	err = cmp.Or(err, os.WriteFile(filepath.Join(e.result.Kept, "history.json"), history, 0o644))
	for _, pattern := range []string{"*.log", "*/geminga.*"} {
		paths, _ := fs.Glob(os.DirFS(e.dir), pattern) // the patterns are well formed
		for _, path := range paths {
			text, readErr := os.ReadFile(filepath.Join(e.dir, path))
			to := filepath.Join(e.result.Kept, path)
			err = cmp.Or(err, readErr, os.MkdirAll(filepath.Dir(to), 0o755), os.WriteFile(to, text, 0o644))
		}
	}
	for _, check := range e.result.Checks {
		for i, example := range check.Examples {
			check.Examples[i] = e.relocate(example)
		}
	}
	return err
}

// relocate makes a text that points at a log point at the copy that was kept.
func (e *exercise) relocate(text string) string {
	if e.result.Kept == "" {
		return text
	}
	return strings.ReplaceAll(text, e.dir, e.result.Kept)
}
