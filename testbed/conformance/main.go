// Conformance runs stock Pulsar clients against Geminga, and prints how many of their tests pass.
//
//	go run ./testbed/conformance                    the quick part
//	go run ./testbed/conformance -all               every suite, whole
//	go run ./testbed/conformance -run Seek go       the tests of one suite whose names match
//	go run ./testbed/conformance failover-time      a benchmark, which is no part of -all
//
// It exits with 1 if a test fails or does not run, and with 2 for wrong usage.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
)

type options struct {
	suites      []suite
	run         *regexp.Regexp
	geminga     string
	cache       string
	parallel    int
	rounds      int
	quick       bool // only the quick part of each suite
	reference   bool
	hostNetwork bool
	list        bool
	verbose     bool
	keep        bool
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// A developer's own settings must not reach the servers.
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "GEMINGA_") && name != "GEMINGA_LOG_LEVEL" {
			os.Unsetenv(name)
		}
	}
	if len(os.Args) == 3 && os.Args[1] == shardArgument {
		exit(serveShard(ctx, os.Args[2]), 1)
		return
	}
	o, err := parseOptions()
	exit(err, 2)
	exit(conform(ctx, o), 1)
}

func exit(err error, code int) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "conformance:", err)
		os.Exit(code)
	}
}

func parseOptions() (o options, err error) {
	userCache, _ := os.UserCacheDir() // without one, -cache must be given
	if userCache != "" {
		userCache = filepath.Join(userCache, "geminga-conformance")
	}
	pattern := flag.String("run", "", "run only the tests whose names match this `regexp`")
	all := flag.Bool("all", false, "run every suite whole, and not only the quick part")
	flag.StringVar(&o.geminga, "geminga", "", "the `binary` to test (default: built from this checkout)")
	flag.StringVar(&o.cache, "cache", userCache, "the `folder` in which clients are installed")
	flag.IntVar(&o.parallel, "parallel", 4, "how many shards of a suite run at once, each with servers of its own")
	flag.IntVar(&o.rounds, "rounds", 9, "how many times failover-time measures")
	flag.BoolVar(&o.hostNetwork, "host-network", false, "use this machine's loopback, one shard at a time, in place of network namespaces")
	flag.BoolVar(&o.reference, "pulsar", false, "run the named suites against a real Pulsar, to check what they expect")
	flag.BoolVar(&o.list, "list", false, "print the tests' names, and run none")
	flag.BoolVar(&o.verbose, "v", false, "print each test's verdict and time")
	flag.BoolVar(&o.keep, "keep", false, "keep the logs and data even if everything passes")
	flag.Usage = func() {
		fmt.Fprint(os.Stderr, "Usage: go run ./testbed/conformance [flags] [SUITE...]\n\nSuites:\n")
		for _, s := range suites {
			fmt.Fprintf(os.Stderr, "  %-16s%s\n", s.name, s.about)
		}
		fmt.Fprint(os.Stderr, "\nFlags:\n")
		flag.PrintDefaults()
	}
	flag.Parse()

	o.run, err = regexp.Compile(*pattern)
	if err != nil {
		return o, fmt.Errorf("-run: %w", err)
	}
	for _, name := range flag.Args() {
		s, err := suiteNamed(name)
		if err != nil {
			return o, err
		}
		o.suites = append(o.suites, s)
	}
	if o.suites == nil {
		o.quick = !*all
		o.suites = slices.DeleteFunc(slices.Clone(suites), func(s suite) bool { return s.onRequest || s.slow && o.quick })
	}
	if i := slices.IndexFunc(o.suites, func(s suite) bool { return !s.takesReference }); o.reference && i >= 0 {
		return o, fmt.Errorf("-pulsar cannot run the suite %s", o.suites[i].name)
	}
	switch {
	case o.cache == "":
		return o, errors.New("this user has no cache folder; name one with -cache")
	case o.parallel < 1 || o.rounds < 1:
		return o, errors.New("-parallel and -rounds must be at least 1")
	case o.hostNetwork:
		o.parallel = 1 // the ports are fixed
	}
	if o.geminga != "" {
		o.geminga, err = filepath.Abs(o.geminga)
		if err != nil {
			return o, err
		}
	}
	o.cache, err = filepath.Abs(o.cache)
	return o, err
}
