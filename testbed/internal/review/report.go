// Package review presents what drills found: as a table, as JSON, and as a page with timelines.
package review

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/judge"
)

// Verdict is how a drill ended.
type Verdict string

const (
	Passed Verdict = "passed"
	Failed Verdict = "failed"
	NotRun Verdict = "not run"
)

// Report is report.json.
type Report struct {
	Seed    uint64    `json:"seed"`
	Version string    `json:"version"`
	Began   time.Time `json:"began"`
	Drills  []Result  `json:"drills"`
}

// Result is one drill's.
type Result struct {
	Name       string  `json:"name"`
	About      string  `json:"about,omitempty"`
	Deployment string  `json:"deployment,omitempty"`
	Verdict    Verdict `json:"verdict"`
	// Reason says why the drill was not run, or could not be carried out.
	Reason  string  `json:"reason,omitempty"`
	Seconds float64 `json:"seconds"`
	Faults  int     `json:"faults"`
	judge.Figures
	Checks []judge.Check `json:"checks"`
	Events []Event       `json:"events"`
	// Kept is the folder with a failed drill's logs and history, and Repeat the command that runs it again.
	Kept   string `json:"kept,omitempty"`
	Repeat string `json:"repeat,omitempty"`
}

// Event is a step that was taken. Its times are seconds since the clients started.
type Event struct {
	At     float64 `json:"at"`
	Until  float64 `json:"until"`
	Step   string  `json:"step"`
	Remark string  `json:"remark,omitempty"`
	Fault  bool    `json:"fault"`
	// Impaired says that some fault was still in effect after it.
	Impaired bool `json:"impaired"`
}

// Count returns how many drills had a verdict.
func (r *Report) Count(verdict Verdict) (count int) {
	for _, result := range r.Drills {
		if result.Verdict == verdict {
			count++
		}
	}
	return count
}

// Summary is the report in a sentence.
func (r *Report) Summary() string {
	return fmt.Sprintf("%d passed, %d failed, %d not run, with seed %d.", r.Count(Passed), r.Count(Failed), r.Count(NotRun), r.Seed)
}

// Save writes report.json and report.html.
func (r *Report) Save(dir string) error {
	text, err := json.MarshalIndent(r, "", "  ")
	var html bytes.Buffer
	if err := cmp.Or(err, page.Execute(&html, r)); err != nil {
		return err
	}
	return cmp.Or(
		os.WriteFile(filepath.Join(dir, "report.json"), append(text, '\n'), 0o644),
		os.WriteFile(filepath.Join(dir, "report.html"), html.Bytes(), 0o644),
	)
}

// Columns head the figures that Cells gives.
var Columns = []string{"Faults", "Receipted", "At risk", "Lost", "Redelivered", "No service", "Took"}

// Cells are the result's figures as text.
func (r Result) Cells() []string {
	if len(r.Regions) == 0 {
		return strings.Fields(strings.Repeat("- ", len(Columns)))
	}
	atRisk := "-"
	if r.AtRisk != nil {
		atRisk = fmt.Sprint(*r.AtRisk)
	}
	return []string{
		fmt.Sprint(r.Faults), fmt.Sprint(r.Receipted), atRisk, figure(r.Lost), fmt.Sprint(r.Redelivered),
		fmt.Sprintf("%.1f s", r.SecondsWithoutService), fmt.Sprintf("%.0f s", r.Seconds),
	}
}

func figure(count *int) string {
	if count == nil {
		return "?"
	}
	return fmt.Sprint(*count)
}

// Table prints a row as each drill ends, so its columns cannot depend on the figures.
type Table struct {
	Out       io.Writer
	NameWidth int
	begun     bool
}

// Add prints a result's row.
func (t *Table) Add(r Result) {
	if !t.begun {
		t.begun = true
		t.row("DRILL", "VERDICT", strings.Split(strings.ToUpper(strings.Join(Columns, ",")), ","))
	}
	t.row(r.Name, string(r.Verdict), r.Cells())
}

func (t *Table) row(name, verdict string, cells []string) {
	line := fmt.Sprintf("%-*s  %-7s", max(t.NameWidth, len("DRILL")), name, verdict)
	for i, cell := range cells {
		line += fmt.Sprintf("  %*s", max(len(Columns[i]), 5), cell)
	}
	fmt.Fprintln(t.Out, line)
}

// Explain prints why each drill that did not pass did not.
func (r *Report) Explain(out io.Writer) {
	for _, result := range r.Drills {
		switch result.Verdict {
		case NotRun:
			fmt.Fprintf(out, "\n%s was not run: %s\n", result.Name, result.Reason)
		case Failed:
			fmt.Fprintf(out, "\n%s failed.\n", result.Name)
			if result.Reason != "" {
				fmt.Fprintf(out, "  %s\n", result.Reason)
			}
			for _, check := range result.Checks {
				if check.Unknown != "" {
					fmt.Fprintf(out, "  Unknown: %s, since %s\n", check.Name, check.Unknown)
				} else if !check.Holds {
					fmt.Fprintf(out, "  Does not hold: %s. Cases: %d\n    %s\n", check.Name, check.Problems, strings.Join(check.Examples, "\n    "))
				}
			}
			if result.Kept != "" {
				fmt.Fprintf(out, "  Its logs and history are in %s\n", result.Kept)
			}
			fmt.Fprintf(out, "  To repeat it: %s\n", result.Repeat)
		}
	}
}
