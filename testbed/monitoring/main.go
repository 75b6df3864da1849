// Monitoring has a real Prometheus scrape `geminga up`, with the alert rules and the dashboard in configs/.
// Run it from the root of the checkout:
//
//	go run ./testbed/monitoring [-prometheus PROGRAM] [-geminga PROGRAM]
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/testbed"
	"github.com/geminga-mq/geminga/testbed/internal/deployment"
	"github.com/geminga-mq/geminga/testbed/internal/poll"
	"github.com/geminga-mq/geminga/testbed/internal/ports"
	"github.com/geminga-mq/geminga/testbed/internal/process"
)

const (
	rulesFile     = "configs/prometheus-alerts.yaml"
	ruleTestFile  = "testbed/monitoring/failover_rules.yaml"
	dashboardFile = "configs/grafana-dashboard.json"
	// patience bounds each wait. It is only ever used up by a failure.
	patience = time.Minute
)

// trial is one run of the check.
type trial struct {
	geminga, prometheus, dir string
}

func main() {
	var t trial
	flag.StringVar(&t.prometheus, "prometheus", "prometheus", "the Prometheus `program`")
	flag.StringVar(&t.geminga, "geminga", "", "the geminga `program`; built from the checkout if empty")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	var err error
	t.dir, err = os.MkdirTemp("", "geminga-monitoring")
	if err == nil {
		err = t.run(ctx)
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "monitoring: %v\nThe logs are in %s.\n", err, t.dir)
		os.Exit(1)
	}
	os.RemoveAll(t.dir)
}

func (t *trial) run(ctx context.Context) error {
	queries, err := dashboardQueries()
	if err != nil {
		return fmt.Errorf("%w; run this from the root of the checkout", err)
	}
	// It comes with Prometheus, and is found the same way.
	folder, _ := filepath.Split(t.prometheus)
	if err := command(ctx, "", folder+"promtool", "test", "rules", ruleTestFile); err != nil {
		return err
	}
	if t.geminga == "" {
		t.geminga = filepath.Join(t.dir, "geminga")
		if err := command(ctx, "", "go", "build", "-buildvcs=false", "-o", t.geminga, "./cmd/geminga"); err != nil {
			return err
		}
	}
	dir := filepath.Join(t.dir, "up")
	stopUp, err := t.start("up", t.geminga, "up", "--dir", dir, "--base-port", "0", "--regions", "west,east")
	if err != nil {
		return err
	}
	defer stopUp()
	var manifest struct{ Regions map[string][]deployment.Node }
	if err := await(ctx, "two regions are up", func() error { return readJSON(filepath.Join(dir, "testbed.json"), &manifest) }); err != nil {
		return err
	}
	west, east := manifest.Regions["west"][0], manifest.Regions["east"][0]

	block, err := ports.ClaimAny()
	if err != nil {
		return err
	}
	defer block.Release()
	p := prometheus(ports.Address(block.First))
	stopPrometheus, err := t.startPrometheus(p, west, east)
	if err != nil {
		return err
	}
	defer stopPrometheus()

	fault := func(verb string, targets ...string) error {
		_, err := testbed.Fault(ctx, dir, verb, targets...)
		return err
	}
	for _, step := range []struct {
		do    func() error
		until string
		holds func() error
	}{
		{func() error { return t.work(ctx, west) }, "Prometheus scrapes both nodes", func() error { return p.finds(ctx, `sum(up) == 2`) }},
		{nil, fmt.Sprintf("all %d queries of the dashboard have data", len(queries)), func() error { return p.finds(ctx, queries...) }},
		{nil, "every rule evaluates, and nothing is critical", func() error { return p.alerts(ctx) }},
		{func() error { return fault("cut", "west", "east") }, "a cut link raises an alert in each region", func() error {
			return p.alerts(ctx, "A broker of east has no link to west.", "A broker of west has no link to east.")
		}},
		{func() error { return fault("heal") }, "healing clears them", func() error { return p.alerts(ctx) }},
		{func() error { return fault("kill", "east") }, "a dead node raises an alert", func() error {
			return p.alerts(ctx, address(east)+" cannot be scraped.", "A broker of west has no link to east.")
		}},
	} {
		if step.do != nil {
			if err := step.do(); err != nil {
				return err
			}
		}
		if err := await(ctx, step.until, step.holds); err != nil {
			return err
		}
	}
	return nil
}

// work gives every panel something to show.
func (t *trial) work(ctx context.Context, n deployment.Node) error {
	const topic = "public/global/watched"
	if err := command(ctx, "one\ntwo\n", t.geminga, "produce", topic, "--url", n.HTTP); err != nil {
		return err
	}
	return command(ctx, "", t.geminga, "consume", topic, "--url", n.HTTP, "-s", "watcher", "--replicated", "-n", "1")
}

func (t *trial) startPrometheus(p prometheus, a, b deployment.Node) (stop func(), err error) {
	rules, err := filepath.Abs(rulesFile)
	if err != nil {
		return nil, err
	}
	file := filepath.Join(t.dir, "prometheus.yaml")
	if err := os.WriteFile(file, fmt.Appendf(nil, `global: {scrape_interval: 1s, evaluation_interval: 500ms}
rule_files: [%q]
scrape_configs: [{job_name: geminga, static_configs: [{targets: [%q, %q]}]}]
`, rules, address(a), address(b)), 0o644); err != nil {
		return nil, err
	}
	return t.start("prometheus", t.prometheus, "--config.file", file, "--web.listen-address", string(p), "--storage.tsdb.path", filepath.Join(t.dir, "tsdb"))
}

func address(n deployment.Node) string { return strings.TrimPrefix(n.HTTP, "http://") }

// start runs a program in the background, with its output in NAME.log.
func (t *trial) start(name, program string, args ...string) (stop func(), err error) {
	log, err := os.Create(filepath.Join(t.dir, name+".log"))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := exec.Command(program, args...)
	cmd.Stdout, cmd.Stderr = log, log
	child, err := process.Start(cmd)
	if err != nil {
		return nil, err
	}
	return func() { _ = child.Stop(patience) }, nil // how it ends is not what is checked
}

func command(ctx context.Context, input, program string, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, 10*patience) // a first build is slow
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdin = strings.NewReader(input)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", cmd, err, output)
	}
	return nil
}

func await(ctx context.Context, what string, holds func() error) error {
	began := time.Now()
	if err := poll.Until(ctx, patience, 100*time.Millisecond, holds); err != nil {
		return fmt.Errorf("gave up waiting until %s: %w", what, err)
	}
	fmt.Printf("ok  %4.1f s  %s\n", time.Since(began).Seconds(), what)
	return nil
}

func readJSON(path string, into any) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return json.Unmarshal(text, into)
}

// dashboardQueries returns the panels' queries as Grafana would send them, with one region and one namespace chosen.
func dashboardQueries() (queries []string, err error) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	if err := readJSON(dashboardFile, &dashboard); err != nil {
		return nil, err
	}
	variables := strings.NewReplacer("$cluster", "west", "$namespace", "public/global", "$__rate_interval", "1m")
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, variables.Replace(target.Expr))
		}
	}
	if len(queries) == 0 {
		return nil, errors.New(dashboardFile + " has no queries")
	}
	return queries, nil
}
