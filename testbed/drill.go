package testbed

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"

	"github.com/geminga-mq/geminga/testbed/internal/drill"
	"github.com/geminga-mq/geminga/testbed/internal/plan"
	"github.com/geminga-mq/geminga/testbed/internal/review"
)

//go:embed drills/*.yaml
var drillFiles embed.FS

// DrillOptions are common to Drill and Rehearse.
type DrillOptions struct {
	// Seed decides what a drill leaves to chance.
	Seed uint64
	// Report is the folder for report.json and report.html. With none, only the table is printed.
	Report string
	// Version is the program's, for the report.
	Version string
	// Binary is the program that the nodes run; empty is the running one. Previous is the release that a drill upgrades from.
	Binary, Previous string
	// Repeat gives the command that runs one drill again. The drill is empty for a rehearsal.
	Repeat func(drill string) string
	// Output is told the results.
	Output io.Writer
}

// Rehearsal describes a running deployment, and a move to rehearse on it.
type Rehearsal struct {
	// URL is any node's HTTP address.
	URL string
	// Namespace is TENANT/NAME. It is never changed.
	Namespace string
	// From and To are two of its regions. The defaults are that of URL, and the first other one.
	From, To string
	// Send makes a request as a superuser, and Client has the same credentials.
	Send   func(*http.Request) (*http.Response, error)
	Client pulsar.ClientOptions
}

// job is a drill that is ready to run. Its argument names it on the command line.
type job struct {
	name, argument string
	run            func(drill.Options) review.Result
}

// Drill runs drills, each on a deployment of its own. A name is that of a
// built-in drill, "all", or a file's. It fails if any drill does, or if one that was asked for by name could not be run.
func Drill(ctx context.Context, options DrillOptions, names ...string) error {
	binaries, err := options.binaries()
	if err != nil {
		return err
	}
	var jobs []job
	required := map[string]bool{}
	for _, name := range names {
		arguments := []string{name}
		required[name] = true
		if name == "all" {
			arguments = builtIn()
		}
		for _, argument := range arguments {
			p, err := loadPlan(argument)
			if err != nil {
				return usageError{err}
			}
			jobs = append(jobs, job{p.Name, argument, func(o drill.Options) review.Result { return drill.Run(ctx, binaries, p, o) }})
		}
	}
	return options.run(ctx, jobs, required)
}

func (o DrillOptions) binaries() (b drill.Binaries, err error) {
	b = drill.Binaries{Current: o.Binary, Previous: o.Previous}
	for _, given := range []*string{&b.Current, &b.Previous} {
		if *given == "" {
			continue
		}
		*given, err = exec.LookPath(*given)
		if err != nil {
			return b, usageError{err}
		}
	}
	if b.Current == "" {
		b.Current, err = os.Executable()
	}
	return b, err
}

// Rehearse moves canary clients of a running deployment to another region and back, and judges them as Drill does.
func Rehearse(ctx context.Context, options DrillOptions, r Rehearsal) error {
	rehearsal := job{name: "rehearsal", run: func(o drill.Options) review.Result { return drill.Rehearse(ctx, drill.Target(r), o) }}
	return options.run(ctx, []job{rehearsal}, map[string]bool{rehearsal.argument: true})
}

// ListDrills prints the built-in drills.
func ListDrills(out io.Writer) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, name := range builtIn() {
		p, err := loadPlan(name)
		if err != nil {
			return err
		}
		fmt.Fprintf(table, "%s\t%s\n", name, p.About)
	}
	return table.Flush()
}

func builtIn() (names []string) {
	files, _ := drillFiles.ReadDir("drills") // it is there, or the build fails
	for _, file := range files {
		names = append(names, strings.TrimSuffix(file.Name(), ".yaml"))
	}
	return names
}

func loadPlan(argument string) (p plan.Plan, err error) {
	text, err := drillFiles.ReadFile("drills/" + argument + ".yaml")
	if err != nil {
		text, err = readDrillFile(argument)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return p, fmt.Errorf("there is no drill or file %q; the drills are all, %s", argument, strings.Join(builtIn(), ", "))
	} else if err != nil {
		return p, err
	}
	name := filepath.Base(argument)
	if p, err = plan.Parse(strings.TrimSuffix(name, filepath.Ext(name)), text); err != nil {
		return p, fmt.Errorf("%s: %w", argument, err)
	}
	return p, nil
}

// CheckDrill reports whether a file is meant as a drill, and if so what is wrong with it.
func CheckDrill(path string) (isDrill bool, err error) {
	text, err := readDrillFile(path)
	if err != nil || !plan.IsDrill(text) {
		return false, err
	}
	if _, err := plan.Parse("drill", text); err != nil {
		return true, fmt.Errorf("%s: %w", path, err)
	}
	return true, nil
}

func readDrillFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, plan.MaxSize+1))
}

func (o DrillOptions) run(ctx context.Context, jobs []job, required map[string]bool) error {
	report := review.Report{Seed: o.Seed, Version: o.Version, Began: time.Now(), Drills: []review.Result{}}
	// It is saved first, so that a bad folder costs no time and no old report outlives a crash, and then after each drill.
	if err := o.save(&report); err != nil {
		return err
	}
	table, steps := review.Table{Out: o.Output}, io.Discard
	for _, j := range jobs {
		table.NameWidth = max(table.NameWidth, len(j.name))
	}
	if len(jobs) == 1 {
		steps = o.Output
	}
	var missed []string
	for _, j := range jobs {
		result := j.run(drill.Options{Seed: o.Seed, Steps: steps, Keep: func() (string, error) { return o.keep(j.name) }})
		if result.Verdict == review.Failed {
			result.Repeat = o.Repeat(j.argument)
		}
		if result.Verdict == review.Failed || result.Verdict == review.NotRun && required[j.argument] {
			missed = append(missed, fmt.Sprint(result.Name, ": ", result.Verdict))
		}
		if len(result.Events) > 0 {
			fmt.Fprintln(steps)
		}
		table.Add(result)
		report.Drills = append(report.Drills, result)
		if err := o.save(&report); err != nil {
			return err
		}
	}
	report.Explain(o.Output)
	fmt.Fprintf(o.Output, "\n%s\n", report.Summary())
	if o.Report != "" {
		fmt.Fprintln(o.Output, "The report is", filepath.Join(o.Report, "report.html"))
	}
	if ctx.Err() != nil {
		return errors.New("interrupted")
	} else if len(missed) > 0 {
		return errors.New(strings.Join(missed, "; "))
	}
	return nil
}

func (o DrillOptions) save(report *review.Report) (err error) {
	if o.Report == "" {
		return nil
	}
	if err = os.MkdirAll(o.Report, 0o755); err == nil {
		err = report.Save(o.Report)
	}
	if err != nil {
		return fmt.Errorf("cannot write the report: %w", err)
	}
	return nil
}

// keep makes a new folder beside the report, or among the system's temporary files.
func (o DrillOptions) keep(name string) (string, error) {
	return os.MkdirTemp(o.Report, fmt.Sprintf("failed-%s-seed-%d-*", name, o.Seed))
}
