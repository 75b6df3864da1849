// Package drill carries out a plan while a workload runs, and has the history judged.
//
// An exercise hands each step to one of its parts: the injector for faults, the mover for failovers, the namespace for
// policies, and the ledgerChecker for repairs. They note what the judge must know in the recorder. One goroutine takes
// all the steps, so only the statusPoller has a lock.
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
	"github.com/geminga-mq/geminga/testbed/internal/poll"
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

// exercise is one drill under way. It hands each step to the part that takes it, and makes a result of what they saw.
type exercise struct {
	Options
	plan      plan.Plan
	random    *rand.Rand
	dir       string // for logs and data, until the drill ends
	result    review.Result
	admin     admin
	namespace *namespace
	// client is for the clients of a region, and direct for one that is to reach just that region.
	client, direct func(region string) pulsar.ClientOptions
	// site is nil on a deployment that is not the drill's own.
	site *site

	// The rest is there once the clients run.
	recorder recorder
	statuses *statusPoller
	ledgers  *ledgerChecker
	mover    *mover
	faults   *injector // nil without a site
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
	e.recorder.history.Regions, e.recorder.history.Watched = e.plan.Regions, e.site != nil
	e.recorder.history.RemoteAcks, e.recorder.history.AutoFailover = e.plan.RemoteAcks > 0, e.plan.Automatic()
	e.recorder.history.Finalized = e.plan.Uses("finalize")
	setup, cancel := context.WithTimeout(ctx, setupTimeout)
	defer cancel()
	if err := e.namespace.setPolicies(setup, &e.plan, e.site != nil); err != nil {
		return fmt.Errorf("cannot prepare %s: %w", e.namespace.name, err)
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
	e.recorder.load, err = workload.Start(setup, workload.Options{
		Namespace: e.namespace.name, Regions: e.plan.Regions, Rate: e.plan.Rate,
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
	defer e.recorder.load.Close()
	e.statuses = pollStatuses(ctx, e.admin, e.plan.Regions, e.recorder.load.Now)
	defer e.statuses.stop()
	e.recorder.patience = e.plan.Patience
	e.ledgers = &ledgerChecker{admin: e.admin, namespace: e.namespace, site: e.site, now: e.recorder.load.Now}
	e.mover = newMover(&e.plan, e.namespace, e.site, &e.recorder)
	if e.site != nil {
		e.faults = &injector{
			plan: &e.plan, random: e.random, dir: e.dir, admin: e.admin, namespace: e.namespace, site: e.site, recorder: &e.recorder, statuses: e.statuses,
			metadata: metadataFiller{admin: e.admin}, copies: map[string]time.Duration{},
		}
	}

	e.mover.assign()
	if err := poll.Until(setup, setupTimeout, pollInterval, func() error { return e.recorder.load.Progressed(e.plan.Regions, 0) }); err != nil {
		return fmt.Errorf("the clients made no progress before the first step: %w", err)
	}
	err = poll.Sleep(ctx, calm)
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
	e.recorder.history.Healed = e.recorder.load.Now()
	if err == nil && e.plan.Automatic() {
		_, err = e.mover.awaitHome(ctx, e.plan.AutoFailover)
	}
	undisturbed := e.recorder.load.Now()
	e.recorder.awaitProgress(ctx, e.plan.Regions)
	err = cmp.Or(err, poll.Sleep(ctx, calm))
	if err == nil && e.plan.Runs(plan.Seeks) {
		// A seek is judged only if no move can have come within it, and the steps may have left no room for one.
		e.recorder.await(ctx, undisturbed, func() error { return e.recorder.load.Sought(undisturbed) })
	}
	return errors.Join(err, e.settle(ctx))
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
	history, err := json.Marshal(e.recorder.history)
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
