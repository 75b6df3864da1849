package main

import (
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
	"time"
)

// failoverRow says where a namespace's clients are served, and what took them there.
type failoverRow struct {
	Namespace, Home, Why string
	Last                 struct {
		From, To, Stage string
		Time            time.Time
	}
}

// printFailovers has the latest moves first.
func printFailovers(out io.Writer, rows []failoverRow) {
	const most = 20
	if len(rows) == 0 {
		return
	}
	slices.SortStableFunc(rows, func(a, b failoverRow) int { return b.Last.Time.Compare(a.Last.Time) })
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nNAMESPACE\tSERVED IN\tLAST MOVE\tSTAGE\tTIME\tCAUSE")
	for _, r := range rows[:min(most, len(rows))] {
		move := "-\t-\t-\t-"
		if last := r.Last; last.Stage != "" {
			move = fmt.Sprintf("%s to %s\t%s\t%s\t%s", last.From, last.To, last.Stage, last.Time.Format("2006-01-02 15:04:05 UTC"), r.Why)
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", r.Namespace, r.Home, move)
	}
	table.Flush()
	if len(rows) > most {
		fmt.Fprintf(out, "and %d more, which --json lists\n", len(rows)-most)
	}
}
