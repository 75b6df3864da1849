package main

import (
	"fmt"
	"slices"
	"strings"
)

// A target compares one of Geminga's figures with the same figure of another series.
type target struct {
	work, name, figure string
	// The other is the fastest series of otherCase, or else of the same case, among these systems.
	systems   []string
	mode      mode
	otherCase string
	// Our figure must be at least factor times the other's or, for a time or a size, at most.
	factor float64
}

func allTargets() []target {
	var (
		unsynced, synced = []string{jetStream}, []string{jetStreamSynced}
		own              = []string{ours}
		either           = []string{jetStream, jetStreamSynced}
		flushed, pulsar  = []string{kafkaFlushed}, []string{apachePulsar}
	)
	return []target{
		{work: "1,000 topics in three regions, unbatched, beside one", name: "replicated-many", figure: rate, systems: own, otherCase: "replicated", factor: 0.5},
		{work: "1,000 topics in three regions, unbatched", name: "replicated-many", figure: rate, systems: unsynced, factor: 2},
		{work: "64 senders that each wait, 1 copy", name: "waiting", figure: rate, systems: unsynced, factor: 0.7},
		{work: "64 senders that each wait, 1 copy", name: "waiting", figure: rate, systems: synced, factor: 2},
		{work: "64 senders that each wait, 3 copies", name: "waiting-3", figure: rate, systems: unsynced, factor: 0.7},
		{work: "64 senders that each wait, 3 copies", name: "waiting-3", figure: rate, systems: synced, factor: 2},
		{work: "1 KB, 1,000 in flight, 1 copy", name: "stock", figure: rate, systems: unsynced, factor: 2},
		{work: "1 KB, 1,000 in flight, 3 copies", name: "stock-3", figure: rate, systems: unsynced, factor: 2},
		{work: "100 B, 4,000 in flight, 1 copy", name: "small", figure: rate, systems: unsynced, factor: 3},
		{work: "100 B, 4,000 in flight, 3 copies", name: "small-3", figure: rate, systems: unsynced, factor: 3},
		{work: "200 KB, 100 in flight, 1 copy", name: "large", figure: rate, systems: unsynced, factor: 1},
		{work: "200 KB, 100 in flight, 3 copies", name: "large-3", figure: rate, systems: unsynced, factor: 1.3},
		{work: "Unbatched end to end with TLS, beside without", name: "through-tls", figure: rate, systems: own, otherCase: "through", factor: 0.9},
		{work: "Batched publish, 1 copy", name: "publish", figure: rate, systems: unsynced, mode: async, factor: 1.4},
		{work: "Batched publish, 1 copy", name: "publish", figure: rate, systems: synced, factor: 3},
		{work: "Batched publish, 3 copies", name: "publish-3", figure: rate, systems: unsynced, mode: async, factor: 1.5},
		{work: "Batched publish, 3 copies", name: "publish-3", figure: rate, systems: synced, factor: 2},
		{work: "Unbatched async publish, 1 copy", name: "unbatched", figure: rate, systems: synced, factor: 10},
		{work: "One at a time, 1 copy, p50", name: "latency", figure: p50, systems: synced, factor: 1},
		{work: "One at a time, 1 copy, p99", name: "latency", figure: p99, systems: synced, factor: 1},
		{work: "One at a time, 3 copies, p50", name: "latency-3", figure: p50, systems: synced, factor: 1},
		{work: "One at a time, 3 copies, p99", name: "latency-3", figure: p99, systems: synced, factor: 1},
		{work: "Consume from the tail", name: "tail", figure: rate, systems: either, factor: 1.5},
		{work: "Consume from a backlog on disk", name: "backlog", figure: rate, systems: either, factor: 1.5},
		{work: "Catch up over an 80 ms link", name: "catch-up", figure: rate, systems: either, factor: 2},
		{work: "1,000 topics, a message to each in turn, beside one", name: "topics", figure: rate, systems: own, otherCase: "publish", factor: 0.7},
		{work: "1,000 topics, a batch to each in turn, beside one", name: "topics-runs", figure: rate, systems: own, otherCase: "publish", factor: 0.7},
		{work: "Server CPU for a batched message", name: "publish", figure: serverCPU, systems: []string{kafka}, factor: 0.5},
		{work: "Batched publish, 1 copy", name: "publish", figure: rate, systems: flushed, factor: 1},
		{work: "Its anonymous memory", name: "publish", figure: anonymous, systems: flushed, factor: 0.25},
		{work: "Its resident memory", name: "publish", figure: resident, systems: flushed, factor: 0.25},
		{work: "Batched publish, 3 copies", name: "publish-3", figure: rate, systems: flushed, factor: 1},
		{work: "Its anonymous memory", name: "publish-3", figure: anonymous, systems: flushed, factor: 0.25},
		{work: "Its resident memory", name: "publish-3", figure: resident, systems: flushed, factor: 0.25},
		{work: "Batched publish, 1 copy", name: "publish", figure: rate, systems: pulsar, factor: 1},
		{work: "Its anonymous memory", name: "publish", figure: anonymous, systems: pulsar, factor: 0.25},
		{work: "Its resident memory", name: "publish", figure: resident, systems: pulsar, factor: 0.25},
	}
}

// A ceiling is a target that no peer sets. Geminga's figure may be at most allowance over the floor.
type ceiling struct {
	work, name, figure string
	floor, allowance   float64
}

func allCeilings() []ceiling {
	oneWay := milliseconds(twoRegions.rtt / 2)
	return []ceiling{
		{"Cross-region delivery at 10,000 msg/s, p99", "remote", p99, oneWay, 15},
		{"1,000 topics in three regions at 5,000 msg/s, p99", "replicated-paced", p99, oneWay, 15},
		{"Server CPU to make and delete a topic in three regions", "churn", topicCPU, 0, 6},
		{"Memory of an idle topic with a subscription", "idle", topicMemory, 0, 7},
	}
}

var units = map[string]string{
	rate: "msg/s", p50: "ms", p99: "ms", anonymous: "MB", resident: "MB", serverCPU: "µs", topicCPU: "ms", topicMemory: "KB",
}

func verdict(met bool) string {
	if met {
		return "met"
	}
	return "**missed**"
}

// targetTable has a row for each target of which both sides were measured.
func (r *report) targetTable() string {
	var rows [][]string
	for _, t := range allTargets() {
		if t.otherCase == "" {
			t.otherCase = t.name
		}
		peer := r.fastest(t.otherCase, t.mode, t.systems...)
		own, haveOwn := r.fastest(t.name, "", ours).spread(t.figure)
		other, haveOther := peer.spread(t.figure)
		if !haveOwn || !haveOther {
			continue
		}
		ratio, unit := own.median/other.median, " "+units[t.figure]
		bound, met := "≤", ratio <= t.factor
		if t.figure == rate {
			bound, met = "≥", ratio >= t.factor
		}
		rows = append(rows, []string{
			t.work, number(own.median) + unit, peer.title(), number(other.median) + unit,
			fmt.Sprintf("%.2f×", ratio), fmt.Sprintf("%s %g×", bound, t.factor), verdict(met),
		})
	}
	for _, c := range allCeilings() {
		for _, s := range r.seriesOf(c.name) {
			own, ok := s.spread(c.figure)
			if !ok || s.system != ours {
				continue
			}
			unit, over := " "+units[c.figure], own.median-c.floor
			beside := []string{"", "", "", fmt.Sprintf("≤ %g%s", c.allowance, unit)}
			if c.floor > 0 {
				beside = []string{"The one-way delay", number(c.floor) + unit, fmt.Sprintf("%+.1f%s", over, unit), fmt.Sprintf("≤ +%g%s", c.allowance, unit)}
			}
			rows = append(rows, slices.Concat([]string{c.work, number(own.median) + unit}, beside, []string{verdict(over <= c.allowance)}))
		}
	}
	return table([]string{"Work", "Geminga", "Beside", "Its figure", "Ratio", "Target", "Result"}, rows)
}

// diskTable says how near Geminga comes to a program that only writes and syncs.
func (r *report) diskTable() string {
	var rows [][]string
	for _, pair := range []struct{ work, name, disk, figure string }{
		{"Batched publish, beside writes of 4 MB", "publish", "disk-large", rate},
		{"One at a time, p50, beside writes of 1 KB", "latency", "disk-small", p50},
	} {
		own, haveOwn := r.fastest(pair.name, "", ours).spread(pair.figure)
		disk, haveDisk := r.fastest(pair.disk, "", bareDisk).spread(pair.figure)
		if unit := " " + units[pair.figure]; haveOwn && haveDisk {
			rows = append(rows, []string{pair.work, number(own.median) + unit, number(disk.median) + unit, fmt.Sprintf("%.2f×", own.median/disk.median)})
		}
	}
	return table([]string{"Work", "Geminga", "The disk alone", "Ratio"}, rows)
}

func table(headings []string, rows [][]string) string {
	if len(rows) == 0 {
		return ""
	}
	text := "| " + strings.Join(headings, " | ") + " |\n" + strings.Repeat("|---", len(headings)) + "|\n"
	for _, row := range rows {
		text += "| " + strings.Join(row, " | ") + " |\n"
	}
	return text
}
