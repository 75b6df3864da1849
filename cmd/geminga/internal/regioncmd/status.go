// Package regioncmd has the commands that watch and steer a region: status, drain, retire, failover and upgrade.
// The node decides and does the work. A command only asks, waits and prints.
package regioncmd

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/words"
	"github.com/geminga-mq/geminga/policy"
)

const (
	statusRoute  = "geminga/v1/status"
	regionsRoute = "geminga/v1/regions"
	lagRoute     = "geminga/v1/lag"
)

// status is a region's view of itself and of the others. The server says what is wrong, as it does for the console.
type status struct {
	adminapi.Status
	topics adminapi.LagList
}

func Status() *cobra.Command {
	var maxLag time.Duration
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show a region's nodes, links and replication lag",
		Long: `Show the nodes of the region behind --url, its links, what each other region has yet to get, and what is wrong.
The exit code is 1 if anything is. A figure that is not known is shown as "?".`,
		Example: `  geminga status
  geminga status --topics --url http://localhost:8081`,
		Args: cli.NoArguments,
	}
	s := nodeclient.NewAdmin(cmd)
	flags := cmd.Flags()
	asJSON := flags.Bool("json", false, "print JSON")
	topics := flags.Bool("topics", false, "also list each topic that is behind, waits or has skipped entries")
	all := flags.Bool("all-topics", false, "also list every replicated topic")
	flags.Var(cli.Duration(&maxLag, time.Minute), "max-lag", "the age of an uncopied message or ack that counts as a problem")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx, out := cmd.Context(), cmd.OutOrStdout()
		var st status
		// The JSON is the server's own, so that it has every field that the routes have.
		var whole map[string]json.RawMessage
		if err := s.Get(ctx, statusRoute+"?maxLag="+url.QueryEscape(maxLag.String()), &st, &whole); err != nil {
			return err
		}
		if *topics || *all {
			var lag json.RawMessage
			if err := s.Get(ctx, fmt.Sprint(lagRoute, "?all=", *all), &st.topics, &lag); err != nil {
				return err
			}
			whole["lag"] = lag
		}
		if !*asJSON {
			st.print(out)
		} else if err := json.NewEncoder(out).Encode(whole); err != nil {
			return err
		}
		if !st.Healthy {
			return fmt.Errorf("%s is not healthy", st.localRegion().Name)
		}
		return nil
	}
	return cmd
}

func (st *status) localRegion() adminapi.Region {
	if i := slices.IndexFunc(st.Regions, func(r adminapi.Region) bool { return r.State == "local" }); i >= 0 {
		return st.Regions[i]
	}
	return adminapi.Region{}
}

func (st *status) print(out io.Writer) {
	here, alive := st.localRegion(), 0
	for _, n := range st.Nodes {
		if n.Alive {
			alive++
		}
	}
	fmt.Fprintf(out, "Region %s: %d of %d nodes up, %s\n", here.Name, alive, len(st.Nodes), words.Plural(here.Topics, "topic", "topics"))
	if len(st.Regions) > 1 {
		here.Exposure = cmp.Or(here.Exposure, new(adminapi.Exposure))
		fmt.Fprintf(out, "In no other region yet: %s messages, %s. Receipts waiting: %d. Entries skipped: %d.\n",
			orUnknown(here.OnlyHere.BacklogMessages, formatCount), orUnknown(here.OnlyHere.BacklogBytes, cli.FormatBytes), here.ReceiptsWaiting, here.ReplicationSkipped)
		if here.SubscriptionsOnlyHere > 0 {
			fmt.Fprintf(out, "Only in this region: %s of replicated topics, with a backlog of %s.\n",
				words.Plural(here.SubscriptionsOnlyHere, "subscription", "subscriptions"), words.Plural(here.BacklogOnlyHere, "entry", "entries"))
		}
		fmt.Fprintln(out)
		table := cli.NewColumns(out)
		fmt.Fprintln(table, "REGION\tLINK\tROUND TRIP\tTOPICS\t"+lagHeadings)
		for _, r := range st.Regions {
			trip := "?"
			if r.State == "up" {
				trip = fmt.Sprintf("%.1f ms", r.RoundTripMillis)
			}
			if r.Retired && r.State != "local" {
				fmt.Fprintf(table, "%s\tretired\t-\t-%s\n", r.Name, strings.Repeat("\t-", 1+strings.Count(lagHeadings, "\t")))
			} else if r.State != "local" {
				fmt.Fprintf(table, "%s\t%s\t%s\t%d\t%s\n", r.Name, r.State, trip, r.Topics, lagCells(r.Lag))
			}
		}
		table.Flush()
	}
	st.printNodes(out)
	printFailovers(out, st.Failovers)
	printLags(out, st.topics, len(st.topics.Topics))
	for _, notice := range st.Notices {
		fmt.Fprintf(out, "\nNote: %s.\n", notice)
	}
	if st.Healthy {
		fmt.Fprintln(out, "\nAll is well.")
	} else {
		fmt.Fprintln(out, "\nProblems:\n  "+strings.Join(st.Problems, "\n  "))
	}
}

func (st *status) printNodes(out io.Writer) {
	table := cli.NewColumns(out)
	fmt.Fprintln(table, "\nNODE\tSTATE\tROLES\tCPU\tMEMORY\tTOPICS\tMESSAGES/S\tLEDGERS")
	for _, n := range st.Nodes {
		state, load, ledgers := "down", "?\t?\t?\t?", fmt.Sprint(n.Ledgers)
		if n.Alive {
			state, load = "up", fmt.Sprintf("%.0f%%\t%.0f%%\t%d\t%.0f", 100*n.Load.CPU, 100*n.Load.Memory, n.Load.Topics, n.Load.Rate)
		}
		if n.Load.Overloaded {
			state += ", overloaded"
		}
		if n.Draining {
			state += ", draining"
		}
		var roles []string
		if n.Broker {
			roles = append(roles, "broker")
		}
		if n.Bookie {
			roles = append(roles, "bookie")
		}
		if st.LedgersUnknown {
			ledgers = "?"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", n.Name, state, cmp.Or(strings.Join(roles, ","), "-"), load, ledgers)
	}
	table.Flush()
}

const lagHeadings = "UNSENT\tSIZE\tOLDEST\tTO RELAY\tTO COME\tSKIPPED\tACKS SYNCED"

func lagCells(l adminapi.Lag) string {
	relay := fmt.Sprint(l.RelayBacklog)
	if l.Relaying {
		relay += " (relaying)"
	}
	acks := "now"
	switch {
	case l.ReplicatedSubscriptions == 0:
		acks = "-"
	case l.AcksAgeMillis == nil:
		acks = "?"
	case l.UnsyncedSubscriptions > 0 && (*l.AcksAgeMillis > 0 || l.MissingBacklog == 0):
		acks = orUnknown(l.AcksAgeMillis, words.Age) + " ago"
	}
	if l.MissingBacklog > 0 {
		acks += fmt.Sprintf(" (lacks %d)", l.MissingBacklog)
	}
	return fmt.Sprintf("%s\t%s\t%s\t%s\t%s\t%d\t%s",
		orUnknown(l.BacklogMessages, formatCount), orUnknown(l.BacklogBytes, cli.FormatBytes), orUnknown(l.OldestAgeMillis, words.Age), relay, orUnknown(l.IncomingBacklog, formatCount), l.Skipped, acks)
}

func printLags(out io.Writer, rows adminapi.LagList, most int) {
	if len(rows.Topics) == 0 {
		return
	}
	table := cli.NewColumns(out)
	fmt.Fprintln(table, "\nTOPIC\tREGION\t"+lagHeadings+"\tWAITS FOR")
	for _, t := range rows.Topics[:min(most, len(rows.Topics))] {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", strings.TrimPrefix(t.Topic, "persistent://"), t.Region, lagCells(t.Lag), cmp.Or(t.Missing, t.Waiting, "-"))
	}
	table.Flush()
	if more := len(rows.Topics) - most; more > 0 {
		fmt.Fprintf(out, "and %d more, which --json lists\n", more)
	}
}

func orUnknown(n *int64, format func(int64) string) string {
	if n == nil {
		return "?"
	}
	return format(*n)
}

func formatCount(n int64) string { return fmt.Sprint(n) }

// printFailovers has the latest moves first.
func printFailovers(out io.Writer, rows []adminapi.FailoverSummary) {
	const most = 20
	if len(rows) == 0 {
		return
	}
	none := new(policy.MoveReport)
	slices.SortStableFunc(rows, func(a, b adminapi.FailoverSummary) int {
		return cmp.Or(b.Last, none).Time.Compare(cmp.Or(a.Last, none).Time)
	})
	table := cli.NewColumns(out)
	fmt.Fprintln(table, "\nNAMESPACE\tSERVED IN\tLAST MOVE\tSTAGE\tTIME\tCAUSE")
	for _, r := range rows[:min(most, len(rows))] {
		move := "-\t-\t-\t-"
		if last := r.Last; last != nil {
			move = fmt.Sprintf("%s to %s\t%s\t%s\t%s", last.From, last.To, last.Stage, last.Time.Format("2006-01-02 15:04:05 UTC"), r.Why)
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", r.Namespace, r.Home, move)
	}
	table.Flush()
	if len(rows) > most {
		fmt.Fprintf(out, "and %d more, which --json lists\n", len(rows)-most)
	}
}
