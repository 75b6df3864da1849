package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/load"
)

const trialTimeout = 15 * time.Minute

// A session is one life of a system's servers, and the cases that are run on them.
type session struct {
	round  int
	system *system
	shape  shape
	cases  []benchCase
}

// schedule lets the systems take turns at each shape, so that a slow spell of the machine falls on all of them.
// Each round starts with another system.
func schedule(cases []benchCase, systems []*system, rounds int) (sessions []session) {
	var shapes []shape
	for _, c := range cases {
		if !slices.Contains(shapes, c.shape) {
			shapes = append(shapes, c.shape)
		}
	}
	for round := range rounds {
		for _, shape := range shapes {
			for i := range systems {
				s := session{round: round + 1, system: systems[(i+round)%len(systems)], shape: shape}
				for _, c := range cases {
					if c.shape == shape && slices.Contains(c.systems, s.system.name) {
						s.cases = append(s.cases, c)
					}
				}
				if len(s.cases) > 0 {
					sessions = append(sessions, s)
				}
			}
		}
	}
	return sessions
}

type runner struct {
	options  options
	modes    []mode
	scratch  string
	programs map[string]string // by system
	report   report
	trials   int
	failures int
}

// newRunner installs every system first, since building one would disturb the measuring of another.
func newRunner(ctx context.Context, o options, modes []mode, sessions []session) (_ *runner, err error) {
	for _, dir := range []*string{&o.out, &o.dir, &o.cache} {
		*dir, err = filepath.Abs(*dir)
		if err != nil {
			return nil, err
		}
		if err := os.MkdirAll(*dir, 0o755); err != nil {
			return nil, err
		}
	}
	r := &runner{options: o, modes: modes, programs: map[string]string{}, report: report{Machine: describeMachine(), Builds: map[string]string{}}}
	for _, s := range sessions {
		name := s.system.name
		if _, done := r.programs[name]; !done && s.system.install != nil {
			r.programs[name], r.report.Builds[name], err = s.system.install(ctx, o)
			if err != nil {
				return nil, fmt.Errorf("cannot install %s (leave it out with -systems): %w", name, err)
			}
		}
	}
	r.scratch, err = os.MkdirTemp(o.dir, "geminga-bench-")
	return r, err
}

func (r *runner) run(ctx context.Context, sessions []session) error {
	defer os.RemoveAll(r.scratch)
	for _, s := range sessions {
		if err := r.hold(ctx, s); err != nil {
			return err
		}
	}
	fmt.Print(r.report.targetTable(), r.report.growthTable(allDimensions))
	fmt.Fprintln(os.Stderr, "The results are in", r.options.out)
	if r.failures > 0 {
		return fmt.Errorf("%d of %d runs failed", r.failures, len(r.report.Results))
	}
	return nil
}

// hold runs a session. A case that fails is recorded, and the others go on.
func (r *runner) hold(ctx context.Context, s session) error {
	dir := filepath.Join(r.scratch, fmt.Sprintf("%s-%v-%d", s.system.name, s.shape, s.round))
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	defer func(before int) {
		if r.failures > before {
			keepLogs(dir, filepath.Join(r.options.out, filepath.Base(dir)))
		}
	}(r.failures)

	var running server
	var startErr error
	if s.shape != (shape{}) {
		running, startErr = s.system.start(ctx, r.programs[s.system.name], dir, s.shape)
		if startErr == nil {
			defer running.close()
		}
	}
	cold := s.system.jvm
	for _, c := range s.cases {
		for _, m := range r.modesOf(c, s.system) {
			r.trials++
			t := &trial{
				options: r.options, system: s.system, program: r.programs[s.system.name], dir: dir, server: running,
				name: fmt.Sprintf("%s-%d", c.name, r.trials), sending: sending{m, c.window}, size: cmp.Or(c.size, messageSize),
				meter: load.NewMeter(patience),
			}
			if cold {
				t.warmUp, cold = t.warmUp*jvmFirstWarmUp, false
			} else if s.system.jvm {
				t.warmUp *= jvmWarmUp
			}
			outcome, err := result{Case: c.name, System: s.system.name, Mode: m, Round: s.round}, startErr
			if err == nil {
				outcome.Figures, err = attempt(ctx, c, t)
			}
			if ctx.Err() != nil {
				return fmt.Errorf("interrupted; the results so far are in %s", r.options.out)
			} else if err != nil {
				outcome.Figures, outcome.Error = nil, err.Error()
				r.failures++
			}
			fmt.Fprintln(os.Stderr, outcome)
			r.report.Results = append(r.report.Results, outcome)
			if err := r.report.save(r.options.out); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *runner) modesOf(c benchCase, s *system) []mode {
	switch {
	case c.everyMode && len(s.modes) > 1:
		return slices.DeleteFunc(slices.Clone(s.modes), func(m mode) bool { return !slices.Contains(r.modes, m) })
	case c.window > 0:
		return s.modes[:1] // JetStream's batches have windows of their own
	case c.mode != "":
		return []mode{c.mode}
	}
	return []mode{s.filling}
}

func attempt(ctx context.Context, c benchCase, t *trial) (figures, error) {
	ctx, cancel := context.WithTimeout(ctx, trialTimeout+time.Duration(t.minutes)*time.Minute)
	defer cancel()
	syscall.Sync() // or this case would pay for what the last left unwritten
	measured, err := c.run(ctx, t)
	if err == nil && len(t.topics) > 0 {
		err = t.server.remove(ctx, t.topics)
	}
	return measured, err
}

// keepLogs saves what it can of a failed session.
func keepLogs(dir, to string) {
	logs, _ := filepath.Glob(filepath.Join(dir, "*", "*.log"))
	for _, log := range logs {
		if text, err := os.ReadFile(log); err == nil && os.MkdirAll(to, 0o755) == nil {
			_ = os.WriteFile(filepath.Join(to, filepath.Base(filepath.Dir(log))+".log"), text, 0o644)
		}
	}
	fmt.Fprintln(os.Stderr, "The servers' logs are in", to)
}
