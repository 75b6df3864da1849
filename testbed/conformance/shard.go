package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/process"
)

const (
	// shardArgument tells the program that it is a shard's process. The shard's folder follows it.
	shardArgument = "--shard"
	shardFile     = "shard.json"
	resultsFile   = "results.json"

	// testTimeout is only ever used up by a test that hangs.
	testTimeout = 4 * time.Minute
	// racyAttempts is enough for a test that loses its race one time in three.
	racyAttempts = 10
)

// A shard is some tests of one suite, with a folder, a network and servers of their own.
type shard struct {
	workshop
	Suite    string
	Tests    []string
	Dir      string
	Isolated bool
	Verbose  bool

	racy     map[string]string
	patience time.Duration
	servers  []*server
	journal  *json.Encoder
}

// A result is how one test went.
type result struct {
	Test    string
	Failure string // empty if it passed
	Skipped bool   // it did not run, or not all of it
	Seconds float64
	// Earlier has the failures of a racy test's attempts before the last.
	Earlier []string
}

// errSkipped marks the outcome of a test that skipped itself.
var errSkipped = errors.New("it skipped itself")

func (s *shard) path(name string) string { return filepath.Join(s.Dir, name) }

func serveShard(ctx context.Context, dir string) error {
	s := &shard{Dir: dir}
	description, err := os.ReadFile(s.path(shardFile))
	if err != nil {
		return err
	}
	if err := json.Unmarshal(description, s); err != nil {
		return err
	}
	suite, err := suiteNamed(s.Suite)
	if err != nil {
		return err
	}
	if s.Isolated {
		if err := raiseLoopback(); err != nil {
			return fmt.Errorf("cannot bring up the namespace's loopback: %w", err)
		}
	}
	journal, err := os.Create(s.path(resultsFile))
	if err != nil {
		return err
	}
	defer journal.Close()
	s.journal, s.racy, s.patience = json.NewEncoder(journal), suite.racy, cmp.Or(suite.patience, testTimeout)

	err = suite.run(ctx, s)
	for _, server := range slices.Backward(s.servers) {
		err = errors.Join(err, server.stop())
	}
	return err
}

// each runs the shard's tests one after another, and records how they went. It gives up if a server ends.
func (s *shard) each(ctx context.Context, run func(test string) error) error {
	for _, test := range s.Tests {
		began := time.Now()
		outcome := run(test)
		var earlier []string
		for outcome != nil && s.racy[test] != "" && len(earlier) < racyAttempts-1 {
			earlier, outcome = append(earlier, outcome.Error()), run(test)
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err := s.record(test, time.Since(began), outcome, earlier...); err != nil {
			return err
		}
		if slices.ContainsFunc(s.servers, func(server *server) bool { return !server.Alive() }) {
			return fmt.Errorf("a server ended during %s", test)
		}
	}
	return nil
}

// record writes down a test's outcome at once, so that it counts even if the shard then dies.
func (s *shard) record(test string, took time.Duration, outcome error, earlier ...string) error {
	r, verdict := result{Test: test, Seconds: took.Seconds(), Earlier: earlier}, "ok"
	if outcome != nil {
		r.Failure, r.Skipped, verdict = outcome.Error(), errors.Is(outcome, errSkipped), "FAIL"
	}
	if s.Verbose || outcome != nil {
		fmt.Printf("%-4s %s %s (%.1fs)\n", verdict, s.Suite, test, r.Seconds)
	}
	return s.journal.Encode(r)
}

// results returns whatever the shard's process recorded.
func (s *shard) results() (results []result) {
	journal, _ := os.ReadFile(s.path(resultsFile)) // a test with no result is reported as not run
	for decoder := json.NewDecoder(bytes.NewReader(journal)); ; {
		var r result
		if decoder.Decode(&r) != nil {
			return results
		}
		results = append(results, r)
	}
}

// execute runs a test's program to its end, and returns what it printed, which NAME.log keeps too.
func (s *shard) execute(ctx context.Context, name string, cmd *exec.Cmd) (printed string, err error) {
	child, err := s.spawn(name, cmd)
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, s.patience, fmt.Errorf("it did not end within %v", s.patience))
	defer cancel()
	select {
	case <-child.Ended():
		err = child.Outcome()
	case <-ctx.Done():
		child.Kill()
		err = context.Cause(ctx)
	}
	log, readErr := os.ReadFile(s.path(name + ".log"))
	return string(log), cmp.Or(err, readErr)
}

// check is execute for a program whose exit status is its verdict.
func (s *shard) check(ctx context.Context, name string, cmd *exec.Cmd) error {
	printed, err := s.execute(ctx, name, cmd)
	if err != nil {
		return fmt.Errorf("%w\n%s", err, lastLines(printed, 40))
	}
	return nil
}

func (s *shard) spawn(name string, cmd *exec.Cmd) (*process.Process, error) {
	log, err := os.Create(s.path(name + ".log"))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Dir, cmd.Stdout, cmd.Stderr = cmp.Or(cmd.Dir, s.Dir), log, log
	return process.Start(cmd)
}
