package main

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/geminga-mq/geminga/testbed/conformance/sweep"
	"github.com/geminga-mq/geminga/testbed/internal/jvm"
)

// The sweep has a test for each of Pulsar's operations, and these.
const (
	operationsTest = "the list of operations is Pulsar's"
	namespaceTest  = "a namespace of Pulsar's can be put"
	listedTest     = "each listed difference is seen"
)

var sweepSuite = suite{
	name: "sweep", about: "the same admin calls, wrong ones too, to a real Pulsar " + jvm.PulsarJars.Version + " and to Geminga",
	prepare: prepareSweep, run: runSweep,
	// Most of the time goes into making a topic for each call.
	quick: regexp.MustCompile(`^[A-Z]+ (bookies|broker|clusters|resource|tenants|namespaces/T/N(/[a-z]\w*)?$|persistent/T/N/TOPIC/(stats|retention|partitions)$)|^a |^each `),
}

func prepareSweep(ctx context.Context, w *workshop) (plan, error) {
	tests := []string{operationsTest}
	for _, o := range sweep.Operations {
		tests = append(tests, o.Name())
	}
	return plan{tests: append(tests, namespaceTest, listedTest)}, jvm.PulsarJars.Fetch(ctx, w.Cache)
}

// A sweeper runs the sweep's tests against two servers.
type sweeper struct {
	*shard
	pulsar, geminga *sweep.Server
	listed          *sweep.Listed
}

func runSweep(ctx context.Context, s *shard) (err error) {
	w := sweeper{shard: s}
	w.listed, err = sweep.Known()
	if err != nil {
		return err
	}
	if err := s.startPulsar(ctx, "brokerDeleteInactiveTopicsEnabled=false", "forceDeleteNamespaceAllowed=true", "forceDeleteTenantAllowed=true"); err != nil {
		return err
	}
	if err := s.startStandalone(ctx, ""); err != nil {
		return err
	}
	w.pulsar, err = sweep.Connect(ctx, realHTTPURL, realPulsarURL, "sweep")
	if err != nil {
		return err
	}
	defer w.pulsar.Close()
	w.geminga, err = sweep.Connect(ctx, httpURL, pulsarURL, "sweep")
	if err != nil {
		return err
	}
	defer w.geminga.Close()
	return s.each(ctx, func(test string) error {
		switch test {
		case operationsTest:
			return w.checkOperations(ctx)
		case namespaceTest:
			return w.judge(sweep.CopyNamespace(ctx, w.pulsar, w.geminga))
		case listedTest:
			return w.checkListed()
		}
		return w.judge(w.compare(ctx, sweep.Operations[slices.IndexFunc(sweep.Operations, func(o sweep.Operation) bool { return o.Name() == test })]))
	})
}

func (w sweeper) checkOperations(ctx context.Context) error {
	cmd := java(jvm.PulsarJars.ClassPath(w.Cache), w.source("sweep/Operations.java"))
	printed, err := w.execute(ctx, "operations", cmd)
	if err == nil && printed != sweep.Declared {
		return fmt.Errorf("sweep/operations.jsonl should be as %s is", w.path("operations.log"))
	}
	return err
}

func (w sweeper) compare(ctx context.Context, o sweep.Operation) ([]sweep.Difference, error) {
	var theirs, ours []sweep.Answer
	var both errgroup.Group
	both.Go(func() (err error) { theirs, err = w.pulsar.Try(ctx, o); return err })
	both.Go(func() (err error) { ours, err = w.geminga.Try(ctx, o); return err })
	err := both.Wait()
	return sweep.Compare(o, theirs, ours), err
}

func (w sweeper) judge(found []sweep.Difference, err error) error {
	if err != nil {
		return err
	}
	for _, d := range w.listed.Unlisted(found) {
		err = errors.Join(err, fmt.Errorf("mend this, or list it in sweep/differences.txt: %s\n%s", d, d.Detail))
	}
	return err
}

func (w sweeper) checkListed() error {
	unseen := w.listed.Unseen(func(o sweep.Operation) bool {
		return slices.Contains(w.Tests, o.Name()) && (o.Name() != "PUT namespaces/T/N" || slices.Contains(w.Tests, namespaceTest))
	})
	if len(unseen) > 0 {
		return fmt.Errorf("no difference needs these any more:\n%s", strings.Join(unseen, "\n"))
	}
	return nil
}
