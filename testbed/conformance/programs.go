package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A program is checks of our own, written for a stock client. It runs several at once.
//
//	list GROUP...           prints the checks' names, one a line
//	run VERDICTS CHECK...   appends a line to a file for each: its name, seconds and any failure, with tabs between
//
// It finds its servers and keys in variables that start with CHECK_.
type program interface {
	install(context.Context, *workshop) error
	command(w *workshop, args ...string) *exec.Cmd
}

// A stage starts servers, and returns the variables that tell of them.
type stage func(context.Context, *shard) (settings, error)

type settings map[string]string

// destructive is in the name of a check that leaves its servers unfit for another.
const destructive = "lost"

func programSuite(name, about string, p program, start stage, groups ...string) suite {
	prepare := func(ctx context.Context, w *workshop) (plan, error) {
		if err := p.install(ctx, w); err != nil {
			return plan{}, err
		}
		list := p.command(w, append([]string{"list"}, groups...)...)
		names, err := output(ctx, "", list.Path, list.Args[1:]...)
		return plan{tests: strings.Fields(names)}, err
	}
	run := func(ctx context.Context, s *shard) error {
		given, err := start(ctx, s)
		if err != nil {
			return err
		}
		isLast := func(test string) bool { return strings.Contains(test, "."+destructive) }
		return errors.Join(
			s.runProgram(ctx, "checks", p, given, slices.DeleteFunc(slices.Clone(s.Tests), isLast)),
			s.runProgram(ctx, "last-checks", p, given, slices.DeleteFunc(slices.Clone(s.Tests), func(test string) bool { return !isLast(test) })))
	}
	return suite{name: name, about: about, prepare: prepare, run: run}
}

// runProgram records each test's verdict. The racy ones that fail are run again, by a new process.
func (s *shard) runProgram(ctx context.Context, name string, p program, given settings, tests []string) (err error) {
	earlier := map[string][]string{}
	for attempt := 1; len(tests) > 0 && err == nil; attempt++ {
		var again []string
		err = s.runChecks(ctx, name+strings.Repeat("-again", attempt-1), p, given, tests, func(test string, took time.Duration, failure error) error {
			if failure == nil || s.racy[test] == "" || attempt == racyAttempts {
				return s.record(test, took, failure, earlier[test]...)
			}
			again, earlier[test] = append(again, test), append(earlier[test], failure.Error())
			return nil
		})
		tests = again
	}
	return err
}

// runChecks hands each verdict to heed.
func (s *shard) runChecks(ctx context.Context, name string, p program, given settings, tests []string, heed func(string, time.Duration, error) error) error {
	if len(tests) == 0 {
		return nil
	}
	verdicts := s.path(name + ".tsv")
	cmd := p.command(&s.workshop, append([]string{"run", verdicts}, tests...)...)
	cmd.Env = os.Environ()
	for variable, value := range given {
		cmd.Env = append(cmd.Env, "CHECK_"+variable+"="+value)
	}
	ended := s.check(ctx, name, cmd)
	written, _ := os.ReadFile(verdicts) // a check with no verdict is reported as not run
	for line := range strings.Lines(string(written)) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), "\t", 3)
		if len(fields) < 3 {
			return fmt.Errorf("%q in %s is no verdict", line, verdicts)
		}
		var failure error
		if fields[2] != "" {
			failure = errors.New(fields[2])
		}
		seconds, err := strconv.ParseFloat(fields[1], 64)
		ended = errors.Join(ended, err, heed(fields[0], time.Duration(seconds*float64(time.Second)), failure))
	}
	return ended
}

// source returns the path of a file of this command's folder.
func (w *workshop) source(name string) string {
	return filepath.Join(w.Checkout, "testbed", "conformance", name)
}

// fingerprint names an installation after the file that says what is in it.
func (w *workshop) fingerprint(name, file string) string {
	content, _ := os.ReadFile(w.source(file)) // the installer reports a file that is missing
	return fmt.Sprintf("%s-%.4x", name, sha256.Sum256(content))
}
