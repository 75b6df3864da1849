// Stress loads a real node as no well-behaved application would, and checks that it keeps to its memory
// budget, is fair to its tenants, and leaks nothing.
//
//	go run ./testbed/stress                   every scenario, at full size
//	go run ./testbed/stress -small unread     one, scaled down
//
// It needs Linux, and at full size 10 GB of disk. It exits with 1 if a scenario fails, and with 2 for wrong usage.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"
	"time"
)

const mib = 1 << 20

type options struct {
	scenarios []scenario
	geminga   string
	size      size
	timeout   time.Duration
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	o, err := parseOptions()
	exit(err, 2)
	exit(stress(ctx, o), 1)
}

func exit(err error, code int) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "stress:", err)
		os.Exit(code)
	}
}

func parseOptions() (o options, err error) {
	flag.StringVar(&o.geminga, "geminga", "", "the `binary` to test (default: built from this checkout)")
	flag.DurationVar(&o.timeout, "timeout", 10*time.Minute, "how long one scenario may take")
	scaledDown := flag.Bool("small", false, "scale the loads down, and the budget to 256 MiB")
	budget := flag.Int64("budget", 0, "the node's memoryBudget in `MiB` (default 1024)")
	flag.Usage = func() {
		fmt.Fprint(os.Stderr, "Usage: go run ./testbed/stress [flags] [SCENARIO...]\n\nScenarios:\n")
		for _, s := range scenarios {
			fmt.Fprintf(os.Stderr, "  %-12s%s\n", s.name, s.about)
		}
		fmt.Fprint(os.Stderr, "\nFlags:\n")
		flag.PrintDefaults()
	}
	flag.Parse()

	o.size = full
	if *scaledDown {
		o.size = small
	}
	if *budget != 0 {
		o.size.budget = *budget * mib
	}
	for _, name := range flag.Args() {
		at := slices.IndexFunc(scenarios, func(s scenario) bool { return s.name == name })
		if at < 0 {
			return o, fmt.Errorf("there is no scenario %q; -h lists them", name)
		}
		o.scenarios = append(o.scenarios, scenarios[at])
	}
	if o.scenarios == nil {
		o.scenarios = scenarios
	}
	return o, nil
}

func stress(ctx context.Context, o options) error {
	scratch, err := os.MkdirTemp("", "geminga-stress-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	if o.geminga == "" {
		o.geminga = filepath.Join(scratch, "geminga")
		build := exec.CommandContext(ctx, "go", "build", "-buildvcs=false", "-o", o.geminga, "github.com/geminga-mq/geminga/cmd/geminga")
		if output, err := build.CombinedOutput(); err != nil {
			return fmt.Errorf("building geminga, which needs its checkout: %w\n%s", err, output)
		}
	}

	const row = "%-12s%-8s%11v%11v%11v%7v  %s\n"
	fmt.Printf(row, "SCENARIO", "RESULT", "PEAK", "BUDGET", "PEAK RSS", "TIME", "OUTCOME")
	failed := 0
	for _, s := range o.scenarios {
		began := time.Now()
		peak, outcome, err := s.play(ctx, o, filepath.Join(scratch, s.name))
		if ctx.Err() != nil {
			return ctx.Err()
		}
		result := "ok"
		if err != nil {
			result, failed = "FAILED", failed+1
		}
		seconds := fmt.Sprintf("%.0f s", time.Since(began).Seconds())
		fmt.Printf(row, s.name, result, inMiB(peak.anonymous), inMiB(o.size.budget), inMiB(peak.resident), seconds, outcome)
		if err != nil {
			fmt.Println(err)
		}
	}
	if failed > 0 {
		return fmt.Errorf("%d of %d scenarios failed", failed, len(o.scenarios))
	}
	return nil
}

func inMiB(bytes int64) string { return fmt.Sprintf("%d MiB", (bytes+mib-1)/mib) }
