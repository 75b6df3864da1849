package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// dimensionGroups has the dimensions of each table, under the name that stands for all of their cases in -cases.
var dimensionGroups = map[string][]dimension{"growth": growthDimensions, "features": featureDimensions}

var allDimensions = slices.Concat(growthDimensions, featureDimensions)

const (
	size           = "size"
	publishCPU     = "publishMicrosPerMessage"
	deliverCPU     = "deliverMicrosPerMessage"
	keySharedCPU   = "keySharedMicrosPerMessage"
	idleCPU        = "idlePercentOfCore"
	restartCrashed = "restartAfterKillMillis"
	restartStopped = "restartAfterStopMillis"
)

// A dimension is something that Geminga is given a usual amount of, and then ten times that, each time on new servers.
type dimension struct {
	name, unit string
	usual      int
	shape      shape
	run        func(g *growing, ctx context.Context, size int) error
	rows       []growthRow
}

// A growthRow is a figure for the table. With a limit, it must stay below that at the larger size.
type growthRow struct {
	figure, heading string
	limit           float64
}

var growthDimensions = []dimension{
	{"topics", "replicated topics", 1000, twoRegions, (*growing).withTopics, []growthRow{
		{publishCPU, "Publish and copy, µs/msg", 0},
		{resident, "Idle: resident MB of a node", 500},
		{idleCPU, "Idle: % of a core for a node", 5},
	}},
	{"backlog", "messages of backlog", 500_000, oneNode, (*growing).withBacklog, []growthRow{
		{publishCPU, "Publish, µs/msg", 0},
		{deliverCPU, "Consume, µs/msg", 0},
		{restartCrashed, "Restart after SIGKILL, ms", 0},
		{restartStopped, "Restart after a stop, ms", 0},
	}},
	{"consumers", "consumers", 100, oneNode, (*growing).withConsumers, []growthRow{
		{deliverCPU, "Publish and consume, Shared, µs/msg", 0},
		{keySharedCPU, "The same, Key_Shared", 0},
	}},
	{"delayed", "delayed messages", 100_000, oneNode, (*growing).withDelays, []growthRow{
		{publishCPU, "Publish, µs/msg", 0},
		{deliverCPU, "Deliver, µs/msg", 0},
		{p99, "Lateness, p99, ms", 0},
	}},
}

func (d dimension) caseName(times int) string { return fmt.Sprintf("%s-x%d", d.name, times) }

func growthCases(dimensions []dimension) (cases []benchCase) {
	for _, d := range dimensions {
		for _, times := range []int{1, 10} {
			cases = append(cases, benchCase{
				name: d.caseName(times), about: fmt.Sprintf("Growth: %d %s", d.usual*times, d.unit), systems: []string{ours}, extra: true,
				run: func(ctx context.Context, t *trial) (figures, error) { return d.measure(ctx, t, d.usual*times) },
			})
		}
	}
	return cases
}

// expandGroups replaces the names of dimensionGroups in a list of cases.
func expandGroups(list string) string {
	var names []string
	for name := range strings.SplitSeq(list, ",") {
		if dimensionGroups[name] == nil {
			names = append(names, name)
		}
		for _, c := range growthCases(dimensionGroups[name]) {
			names = append(names, c.name)
		}
	}
	return strings.Join(names, ",")
}

// growing is a trial of one size.
type growing struct {
	*trial
	*gemingaServer
	figures figures
}

func (d dimension) measure(ctx context.Context, t *trial, amount int) (figures, error) {
	amount = max(int(float64(amount)*t.growthScale), 1)
	t.dir = filepath.Join(t.dir, t.name)
	started, err := startGeminga(ctx, t.program, t.dir, d.shape)
	if err != nil {
		return nil, err
	}
	t.server = started
	g := &growing{trial: t, gemingaServer: started.(*gemingaServer), figures: figures{size: float64(amount)}}
	err = d.run(g, ctx, amount)
	g.close()
	if err != nil {
		keepLogs(t.dir, filepath.Join(t.out, t.name))
	}
	_ = os.RemoveAll(t.dir) // the runner tries again
	return g.figures, err
}

// cost records the servers' CPU time for each message that work moves.
func (g *growing) cost(ctx context.Context, figure string, work func() (int64, error)) error {
	measured, err := g.phase(ctx, figure, work)
	g.figures[figure] = measured[serverCPU]
	return err
}

// elapsed records how many milliseconds work takes.
func (g *growing) elapsed(ctx context.Context, figure string, work func() error) error {
	measured, err := g.phase(ctx, figure, func() (int64, error) { return 1, work() })
	g.figures[figure] = measured[seconds] * 1000
	return err
}

// phase measures one part of a trial, whose profiles get a name of their own.
func (g *growing) phase(ctx context.Context, name string, work func() (int64, error)) (figures, error) {
	part := *g.trial
	part.name += "-" + name
	return part.measure(ctx, work)
}

// growthTable has the rows of each dimension of which both sizes were measured.
func (r *report) growthTable(dimensions []dimension) string {
	var rows [][]string
	for _, d := range dimensions {
		usual, larger := r.seriesOf(d.caseName(1)), r.seriesOf(d.caseName(10))
		if len(usual) == 0 || len(larger) == 0 {
			continue
		}
		medians := func(figure string) (from, to float64, ok bool) {
			low, haveLow := usual[0].spread(figure)
			high, haveHigh := larger[0].spread(figure)
			return low.median, high.median, haveLow && haveHigh
		}
		from, to, _ := medians(size)
		sizes := fmt.Sprintf("%.0f and %.0f %s", from, to, d.unit)
		for _, row := range d.rows {
			from, to, ok := medians(row.figure)
			if !ok {
				continue
			}
			target := ""
			if row.limit > 0 {
				target = fmt.Sprintf("under %g: %s", row.limit, verdict(to < row.limit))
			}
			rows = append(rows, []string{sizes, row.heading, number(from), number(to), fmt.Sprintf("%.2f×", to/from), target})
			sizes = ""
		}
	}
	return table([]string{"Sizes", "Figure", "Usual", "Ten times", "Ratio", "Target"}, rows)
}
