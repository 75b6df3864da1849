package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/testbed/internal/load"
)

// figures are what one trial measured. A name carries its unit.
type figures map[string]float64

const (
	count        = "messages"
	seconds      = "seconds"
	rate         = "messagesPerSecond"
	serverCPU    = "serverMicrosPerMessage"
	clientCPU    = "clientMicrosPerMessage"
	anonymous    = "anonymousMB"
	resident     = "residentMB"
	p50          = "p50Millis"
	p99          = "p99Millis"
	firstArrival = "firstArrivalMillis"
)

// columns are the figures that most cases have, as tables show them. Any others are listed by name.
var columns = []struct{ figure, heading, brief string }{
	{rate, "msg/s", "%s msg/s"},
	{p50, "p50, ms", "p50 %s ms"},
	{p99, "p99, ms", "p99 %s ms"},
	{serverCPU, "Server CPU, µs/msg", "server %s µs"},
	{clientCPU, "Client CPU, µs/msg", "client %s µs"},
	{anonymous, "Anonymous, MB", "anonymous %s MB"},
	{resident, "Resident, MB", "resident %s MB"},
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

func (f figures) addLatency(h *load.Histogram) {
	if h.Count() > 0 {
		f[p50], f[p99] = milliseconds(h.Quantile(0.5)), milliseconds(h.Quantile(0.99))
	}
}

// others describes the figures that have no column.
func (f figures) others() (parts []string) {
	rest := maps.Clone(f)
	for _, c := range columns {
		delete(rest, c.figure)
	}
	for _, name := range slices.Sorted(maps.Keys(rest)) {
		if name != count && name != seconds {
			parts = append(parts, name+" "+number(f[name]))
		}
	}
	return parts
}

type result struct {
	Case    string  `json:"case"`
	System  string  `json:"system"`
	Mode    mode    `json:"mode,omitempty"`
	Round   int     `json:"round"`
	Figures figures `json:"figures,omitempty"`
	Error   string  `json:"error,omitempty"`
}

func (r result) String() string {
	var parts []string
	for _, c := range columns {
		if value, ok := r.Figures[c.figure]; ok {
			parts = append(parts, fmt.Sprintf(c.brief, number(value)))
		}
	}
	parts = append(parts, r.Figures.others()...)
	if r.Error != "" {
		parts = []string{"FAILED: " + r.Error}
	}
	return fmt.Sprintf("%d %-10s %-16s %-7s %s", r.Round, r.Case, r.System, r.Mode, strings.Join(parts, ", "))
}

// A report is the content of results.json.
type report struct {
	Machine string            `json:"machine"`
	Builds  map[string]string `json:"builds"` // by system
	Results []result          `json:"results"`
}

func (r *report) save(dir string) error {
	text, err := json.MarshalIndent(r, "", " ")
	if err != nil {
		return err
	}
	write := func(name, content string) error {
		draft := filepath.Join(dir, "."+name)
		if err := os.WriteFile(draft, []byte(content), 0o644); err != nil {
			return err
		}
		return os.Rename(draft, filepath.Join(dir, name))
	}
	return errors.Join(write("results.json", string(text)+"\n"), write("results.md", r.markdown()), write("results.svg", r.chart()))
}

// merge adds a later run's results as further rounds. Those of an earlier build of a system are dropped, since one
// median must not span two programs.
func (r *report) merge(later report) error {
	if r.Machine != "" && r.Machine != later.Machine {
		return fmt.Errorf("it was measured on %s, and the others on %s", later.Machine, r.Machine)
	}
	r.Machine = later.Machine
	r.Results = slices.DeleteFunc(r.Results, func(old result) bool {
		build, rerun := later.Builds[old.System]
		return rerun && build != r.Builds[old.System]
	})
	maps.Copy(r.Builds, later.Builds)
	r.Results = append(r.Results, later.Results...)
	return nil
}

func mergeFiles(out string, paths []string) (*report, error) {
	merged := &report{Builds: map[string]string{}}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		var part report
		if err = json.Unmarshal(text, &part); err == nil && len(part.Results) == 0 {
			err = errors.New("it holds no results")
		} else if err == nil {
			err = merged.merge(part)
		}
		if err != nil {
			return nil, fmt.Errorf("cannot merge %s: %w", path, err)
		}
	}
	if err := os.MkdirAll(out, 0o755); err != nil {
		return nil, err
	}
	return merged, merged.save(out)
}

// A series is the rounds of one case, system and mode.
type series struct {
	name, system string
	mode         mode
	rounds       []figures
	failed       int
}

// seriesOf lists a case's series, in the order of allSystems.
func (r *report) seriesOf(name string) (all []*series) {
	for _, result := range r.Results {
		if result.Case != name {
			continue
		}
		i := slices.IndexFunc(all, func(s *series) bool { return s.system == result.System && s.mode == result.Mode })
		if i < 0 {
			i, all = len(all), append(all, &series{name: name, system: result.System, mode: result.Mode})
		}
		if result.Error != "" {
			all[i].failed++
		} else {
			all[i].rounds = append(all[i].rounds, result.Figures)
		}
	}
	slices.SortStableFunc(all, func(a, b *series) int { return cmp.Compare(systemIndex(a.system), systemIndex(b.system)) })
	return all
}

func systemIndex(name string) int {
	return slices.IndexFunc(allSystems(), func(s *system) bool { return s.name == name })
}

func (s *series) title() string {
	i := systemIndex(s.system)
	if i < 0 {
		return s.system
	}
	system := allSystems()[i]
	if slices.Contains(system.modes, s.mode) && len(system.modes) > 1 {
		return fmt.Sprintf("%s (%s)", system.title, s.mode)
	}
	return system.title
}

// spread is a figure over the rounds.
type spread struct{ median, low, high float64 }

func (s *series) spread(figure string) (_ spread, ok bool) {
	if s == nil {
		return spread{}, false
	}
	var values []float64
	for _, round := range s.rounds {
		if value, ok := round[figure]; ok {
			values = append(values, value)
		}
	}
	n := len(values)
	if n == 0 {
		return spread{}, false
	}
	slices.Sort(values)
	return spread{median: (values[(n-1)/2] + values[n/2]) / 2, low: values[0], high: values[n-1]}, true
}

// fastest returns the series with the highest median rate among those of a case and some systems, or nil.
// An empty mode matches any.
func (r *report) fastest(name string, m mode, systems ...string) (best *series) {
	var highest float64
	for _, s := range r.seriesOf(name) {
		if speed, ok := s.spread(rate); ok && slices.Contains(systems, s.system) && (m == "" || m == s.mode) && speed.median > highest {
			best, highest = s, speed.median
		}
	}
	return best
}
