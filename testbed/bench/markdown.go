package main

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

func (r *report) markdown() string {
	var text strings.Builder
	builds := slices.Compact(slices.Sorted(maps.Values(r.Builds)))
	fmt.Fprintf(&text, "# Benchmark results\n\nMachine: %s.\n\nPrograms: %s.\n", r.Machine, strings.Join(builds, "; "))
	section := func(heading, body string) {
		if body != "" {
			fmt.Fprintf(&text, "\n## %s\n\n%s", heading, body)
		}
	}
	section("Targets", r.targetTable())
	section("Growth", r.growthTable(growthDimensions))
	section("Features", r.growthTable(featureDimensions))
	section("The disk's own limit", r.diskTable())
	text.WriteString("\nEach figure is the median of its rounds. The lowest and highest follow it in brackets.\n")
	for _, c := range allCases() {
		section(c.about, caseTable(r.seriesOf(c.name)))
	}
	return text.String()
}

// caseTable has a column for each figure that any of the series has.
func caseTable(all []*series) string {
	present := figures{}
	for _, s := range all {
		for _, round := range s.rounds {
			maps.Copy(present, round)
		}
	}
	delete(present, count)
	delete(present, seconds)
	headings, shown := []string{"System", "Rounds"}, []string(nil)
	for _, c := range columns {
		if _, ok := present[c.figure]; ok {
			headings, shown = append(headings, c.heading), append(shown, c.figure)
			delete(present, c.figure)
		}
	}
	others := slices.Sorted(maps.Keys(present))
	headings, shown = append(headings, others...), append(shown, others...)

	var rows [][]string
	for _, s := range all {
		row := []string{s.title(), strconv.Itoa(len(s.rounds))}
		if s.failed > 0 {
			row[1] += fmt.Sprintf(", and %d failed", s.failed)
		}
		for _, figure := range shown {
			cell := ""
			if value, ok := s.spread(figure); ok {
				cell = number(value.median)
				if len(s.rounds) > 1 && !slices.Contains([]string{serverCPU, clientCPU, anonymous, resident}, figure) {
					cell += fmt.Sprintf(" (%s-%s)", number(value.low), number(value.high))
				}
			}
			row = append(row, cell)
		}
		rows = append(rows, row)
	}
	return table(headings, rows)
}

// number writes a figure to about three digits, which is more than a run can repeat.
func number(value float64) string {
	switch size := math.Abs(value); {
	case size >= 1e6:
		return fmt.Sprintf("%.2fM", value/1e6)
	case size >= 1e5:
		return fmt.Sprintf("%.0fk", value/1e3)
	case size >= 1e4:
		return fmt.Sprintf("%.1fk", value/1e3)
	case size >= 100:
		return fmt.Sprintf("%.0f", value)
	case size >= 10:
		return fmt.Sprintf("%.1f", value)
	}
	return fmt.Sprintf("%.2f", value)
}
