// Bench runs the same work on Geminga and its peers, as real processes on loopback, and writes the results as JSON, a
// table and a chart. docs/performance.md has the method. It needs Linux, and Java and Maven for Kafka and Pulsar.
//
//	go run ./testbed/bench
//	go run ./testbed/bench -cases publish -systems geminga,jetstream -rounds 1
//	go run ./testbed/bench -out merged first/results.json second/results.json
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/load"
)

type options struct {
	cases, systems, modes string
	rounds, minutes       int
	duration, warmUp      time.Duration
	backlog, catchUp      int64
	growthScale           float64
	geminga               string
	out, dir, cache       string
	profile               bool
}

func main() {
	var o options
	cache, _ := os.UserCacheDir() // without one, the cache is in the working folder
	flag.StringVar(&o.cases, "cases", "", "the `cases` to run, separated by commas; growth and features are all of those kinds (default: all that are not marked extra)")
	flag.StringVar(&o.systems, "systems", "", "the `systems` to run them on (default: all)")
	flag.StringVar(&o.modes, "modes", "", "only these publish `modes`, where a system has several (default: all)")
	flag.IntVar(&o.rounds, "rounds", 3, "how often to run everything")
	flag.DurationVar(&o.duration, "duration", 2*time.Second, "the timed part of a case")
	flag.DurationVar(&o.warmUp, "warm-up", 500*time.Millisecond, "the untimed part before it; a JVM gets several times as long")
	flag.Int64Var(&o.backlog, "backlog", 500_000, "`messages` in the case backlog")
	flag.Int64Var(&o.catchUp, "catch-up", 1_000_000, "`messages` in the case catch-up")
	flag.IntVar(&o.minutes, "minutes", 10, "the length of the case sustained")
	flag.Float64Var(&o.growthScale, "growth-scale", 1, "a `factor` for the sizes of the growth and feature cases")
	flag.StringVar(&o.geminga, "geminga", "", "the `binary` to measure (default: build it)")
	flag.StringVar(&o.out, "out", "geminga-data/bench", "`folder` for results.json, results.md and results.svg")
	flag.StringVar(&o.dir, "dir", os.TempDir(), "a `folder` on the disk that the servers are to use")
	flag.StringVar(&o.cache, "cache", filepath.Join(cache, "geminga-bench"), "`folder` for the peers' programs")
	flag.BoolVar(&o.profile, "profile", false, "save profiles in -out, of the CPU and allocations of Geminga's nodes and of the client's CPU, which slows both")
	flag.Usage = usage
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	var err error
	if flag.NArg() > 0 {
		var merged *report
		if merged, err = mergeFiles(o.out, flag.Args()); err == nil {
			fmt.Print(merged.targetTable(), merged.growthTable(allDimensions))
		}
	} else {
		err = run(ctx, o)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func usage() {
	out := flag.CommandLine.Output()
	fmt.Fprint(out, "Usage: bench [flags]                   measure\n       bench [-out DIR] RESULTS.json...  merge earlier runs into one report\n\n")
	flag.PrintDefaults()
	fmt.Fprintln(out, "\nCases:")
	for _, c := range allCases() {
		if c.extra {
			c.about += " (extra)"
		}
		fmt.Fprintf(out, "  %-18s %s\n", c.name, c.about)
	}
	fmt.Fprintln(out, "\nSystems:")
	for _, s := range allSystems() {
		fmt.Fprintf(out, "  %-18s %s\n", s.name, s.title)
	}
}

// choose returns the named items in their own order or, if none is named, the usual ones.
func choose[T any](kind, list string, items []T, describe func(T) (name string, usual bool)) (chosen []T, err error) {
	named := strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == ' ' })
	var known []string
	for _, item := range items {
		name, usual := describe(item)
		known = append(known, name)
		if slices.Contains(named, name) || len(named) == 0 && usual {
			chosen = append(chosen, item)
		}
	}
	for _, name := range named {
		if !slices.Contains(known, name) {
			return nil, fmt.Errorf("there is no %s %q; choose from %s", kind, name, strings.Join(known, ", "))
		}
	}
	return chosen, nil
}

func run(ctx context.Context, o options) error {
	if o.rounds < 1 || o.minutes < 1 || o.duration <= 0 || o.warmUp < 0 || o.backlog < 1 || o.catchUp < 1 || !(o.growthScale > 0) {
		return errors.New("-rounds, -minutes, -duration, -backlog, -catch-up and -growth-scale must be more than 0, and -warm-up not less")
	}
	cases, caseErr := choose("case", expandGroups(o.cases), allCases(), func(c benchCase) (string, bool) { return c.name, !c.extra })
	systems, systemErr := choose("system", o.systems, allSystems(), func(s *system) (string, bool) { return s.name, true })
	modes, modeErr := choose("mode", o.modes, bulkModes, func(m mode) (string, bool) { return string(m), true })
	if err := errors.Join(caseErr, systemErr, modeErr); err != nil {
		return err
	}
	sessions := schedule(cases, systems, o.rounds)
	if len(sessions) == 0 {
		return errors.New("none of these cases runs on these systems")
	}
	defer load.Ballast()()
	r, err := newRunner(ctx, o, modes, sessions)
	if err != nil {
		return err
	}
	return r.run(ctx, sessions)
}
