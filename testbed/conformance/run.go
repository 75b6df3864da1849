package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/geminga-mq/geminga/testbed/internal/process"
)

// conform prepares the suites, runs their shards and reports.
func conform(ctx context.Context, o options) (err error) {
	var isolate []string
	if !o.hostNetwork && !o.list {
		if isolate, err = isolation(ctx); err != nil {
			return err
		}
	}
	w, err := openWorkshop(ctx, o)
	if err != nil {
		return err
	}
	defer func() {
		if o.keep || errors.Is(err, errNotConformant) {
			fmt.Println("Logs and data are in", w.Scratch)
		} else {
			os.RemoveAll(w.Scratch)
		}
	}()

	var scores []*score
	for _, s := range o.suites {
		p, err := s.prepare(ctx, w)
		if err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
		p = p.narrow(o.run.MatchString)
		if o.quick && s.quick != nil {
			p = p.narrow(s.quick.MatchString)
		}
		if len(p.tests) > 0 {
			scores = append(scores, &score{suite: s, plan: p})
		}
	}
	if len(scores) == 0 {
		return fmt.Errorf("no test that can run matches %q", o.run)
	}
	if o.list {
		printTests(os.Stdout, scores)
		return nil
	}
	if err := w.buildGeminga(ctx); err != nil {
		return err
	}

	// One suite at a time: the Go client's tests have short deadlines, which a JVM that is starting would make them miss.
	for _, sc := range scores {
		runSuite(ctx, sc, w, o, isolate)
	}
	if ctx.Err() != nil {
		return errors.New("interrupted")
	}
	return report(os.Stdout, scores)
}

func runSuite(ctx context.Context, sc *score, w *workshop, o options, isolate []string) {
	var running errgroup.Group
	running.SetLimit(o.parallel)
	for i, tests := range sc.suite.deal(sc.plan.tests) {
		s := &shard{
			workshop: *w, Suite: sc.suite.name, Tests: tests, Isolated: isolate != nil, Verbose: o.verbose,
			Dir: filepath.Join(w.Scratch, fmt.Sprint(sc.suite.name, "-", i+1)),
		}
		running.Go(func() error {
			if err := s.launch(ctx, isolate); err != nil {
				sc.addProblem(fmt.Errorf("%s: %w", filepath.Base(s.Dir), err))
			}
			sc.add(s.results())
			return nil
		})
	}
	_ = running.Wait() // the score holds the errors
}

func (p plan) narrow(wanted func(test string) bool) plan {
	keep := func(tests []string) []string {
		return slices.DeleteFunc(slices.Clone(tests), func(test string) bool { return !wanted(test) })
	}
	narrowed := plan{tests: keep(p.tests), serverless: p.serverless}
	for _, e := range p.excluded {
		e.tests = keep(e.tests)
		if len(e.tests) > 0 {
			narrowed.excluded = append(narrowed.excluded, e)
		}
	}
	return narrowed
}

// isolation returns the words that start a command in a network namespace of its own. Other projects' tests have
// Pulsar's ports written into them, and must not meet whatever else this machine runs or can reach.
func isolation(ctx context.Context) ([]string, error) {
	var err error
	for _, words := range [][]string{{"unshare", "--net"}, {"unshare", "--net", "--map-root-user"}} {
		if _, err = output(ctx, "", words[0], append(words[1:], "true")...); err == nil {
			return words, nil
		}
	}
	return nil, fmt.Errorf("cannot make a network namespace: %w\n"+
		"With -host-network the tests use this machine's loopback, and need ports 6650, 6651, 8080, 8081 and 8443 free", err)
}

// launch runs the shard in a process of its own, which goes on in serveShard.
func (s *shard) launch(ctx context.Context, isolate []string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	description, err := json.Marshal(s)
	if err != nil {
		return err
	}
	if err := os.Mkdir(s.Dir, 0o755); err != nil {
		return err
	}
	if err := os.WriteFile(s.path(shardFile), description, 0o644); err != nil {
		return err
	}
	words := append(slices.Clone(isolate), self, shardArgument, s.Dir)
	cmd := exec.Command(words[0], words[1:]...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	fmt.Printf("running %s: %d tests\n", filepath.Base(s.Dir), len(s.Tests))
	child, err := process.Start(cmd)
	if err != nil {
		return err
	}
	select {
	case <-child.Ended():
		return child.Outcome()
	case <-ctx.Done():
		return child.Stop(stopGrace + 5*time.Second)
	}
}
