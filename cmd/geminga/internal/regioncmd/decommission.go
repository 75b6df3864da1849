package regioncmd

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/words"
	"github.com/geminga-mq/geminga/policy"
)

const maxTopicsShown = 15

func Retire() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "retire REGION",
		Short: "Give up on a region",
		Long: `Give up on a region: no other waits for it or keeps anything for it any more, and none takes entries from it.
The command first shows what that would lose, as the region behind --url sees it, and asks.
A region that is only to be rebuilt need not be retired.`,
		Example: `  geminga retire ap-south --dry-run
  geminga retire ap-south --yes
  geminga retire ap-south --undo`,
	}
	s := nodeclient.NewAdmin(cmd)
	flags := cmd.Flags()
	flags.Lookup("url").Usage = "the http(s):// `address` of a node in another region (default $GEMINGA_URL, or " + nodeclient.DefaultURL + ")"
	flags.BoolP("yes", "y", false, "do not ask")
	dryRun := flags.Bool("dry-run", false, "only show what would be lost")
	asJSON := flags.Bool("json", false, "with --dry-run, print every topic concerned as JSON")
	undo := flags.Bool("undo", false, "take the region back")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		switch {
		case len(args) != 1:
			return cli.Usagef("retire takes one region; see `geminga retire --help`")
		case *undo && *dryRun:
			return cli.Usagef("--undo loses nothing, so it has no --dry-run")
		case *asJSON && !*dryRun:
			return cli.Usagef("--json goes with --dry-run")
		}
		ctx, out, region := cmd.Context(), cmd.OutOrStdout(), args[0]
		if err := names.Check("region", region); err != nil {
			return cli.Usage(err)
		}
		route := regionsRoute + "/" + region + "/retirement"
		if *undo {
			return change(cmd, s, http.MethodDelete, route, region+" is a peer again, and is sent what the others have retained.")
		}

		var st status
		var raw json.RawMessage
		if err := s.Get(ctx, route, &st.topics, &raw); err != nil {
			return err
		}
		if err := s.Get(ctx, regionsRoute, &st.Regions); err != nil {
			return err
		}
		i := slices.IndexFunc(st.Regions, func(r adminapi.Region) bool { return r.Name == region })
		switch {
		case i < 0 || st.Regions[i].State == "local":
			return fmt.Errorf("region %s cannot retire itself: give the --url of a region that is to stay", region)
		case *asJSON:
			return json.NewEncoder(out).Encode(raw)
		case st.Regions[i].Retired:
			_, err := fmt.Fprintln(out, region, "is retired already.")
			return err
		}
		st.printLoss(out, st.Regions[i])
		if err := warnOfTooFewVoters(ctx, out, s, st.Regions, region); err != nil || *dryRun {
			return err
		}
		if err := cli.Confirm(cmd, "Retire "+region+"?"); err != nil {
			return err
		}
		return change(cmd, s, http.MethodPost, route, region+" is retired.")
	}
	return cmd
}

// change calls a route that has no answer, and says what that has done.
func change(cmd *cobra.Command, s *nodeclient.Client, method, route, outcome string) error {
	err := s.Call(cmd.Context(), method, route, nil)
	if err == nil {
		_, err = fmt.Fprintln(cmd.OutOrStdout(), outcome)
	}
	return err
}

// warnOfTooFewVoters says which namespaces could no longer fail over by themselves without a region.
func warnOfTooFewVoters(ctx context.Context, out io.Writer, node *nodeclient.Client, regions []adminapi.Region, retiring string) error {
	var voters, namespaces []string
	for _, r := range regions {
		if !r.Retired && r.Name != retiring {
			voters = append(voters, r.Name)
		}
	}
	if len(voters) >= policy.MinVotingRegions {
		return nil
	}
	var st status
	if err := node.Get(ctx, statusRoute, &st); err != nil {
		return err
	}
	for _, f := range st.Failovers {
		if f.Automatic {
			namespaces = append(namespaces, f.Namespace)
		}
	}
	if len(namespaces) == 0 {
		return nil
	}
	outcome := "could no longer fail over, and would stop if one more region were lost"
	if len(voters) == 1 {
		outcome = "would have no majority, and would stop unless forced"
	}
	_, err := fmt.Fprintf(out, "\nWarning: only %s would be left to vote, and policy autoFailover needs %d regions.\n%s, such as %s, %s. Add a region, or remove the policy.\n",
		strings.Join(voters, " and "), policy.MinVotingRegions, words.Plural(len(namespaces), "namespace", "namespaces"), namespaces[0], outcome)
	return err
}

func (st *status) printLoss(out io.Writer, r adminapi.Region) {
	say := func(format string, args ...any) { fmt.Fprintf(out, "  "+format+"\n", args...) }
	here := st.localRegion().Name
	fmt.Fprintf(out, "Retiring %s, as %s sees it:\n", r.Name, here)
	if r.State == "up" {
		say("Its link is up: it is not gone, and its clients' messages would no longer be copied.")
	}
	say("Kept for it, and no longer to be sent: %s messages (%s) of %s, and %d entries of other regions.",
		orUnknown(r.BacklogMessages, formatCount), orUnknown(r.BacklogBytes, cli.FormatBytes), here, r.RelayBacklog)
	var incoming, missing, blocked int64
	for _, t := range st.topics.Topics {
		if t.IncomingBacklog != nil {
			incoming += *t.IncomingBacklog
		}
		if t.Missing != "" {
			missing++
		}
		if t.RemoteAcks >= t.Peers {
			blocked++
		}
	}
	if incoming > 0 {
		say("It last said that it had %s that %s lacks.", words.Plural(incoming, "entry", "entries"), here)
	}
	if missing > 0 {
		say("%s for entries that only it may have, and would pass over them.", words.Plural(missing, "topic waits", "topics wait"))
	}
	say("What it took after it was last heard is not known. Whatever no other region holds is lost.")
	if blocked > 0 {
		say("%s too few peers for policy remoteAcks, and would refuse producers until that is lowered.", words.Plural(blocked, "topic would have", "topics would have"))
	}
	if st.topics.Partial {
		say("Some topics are between owners, and are not counted.")
	}
	printLags(out, st.topics, maxTopicsShown)
}

const (
	nodesRoute    = "geminga/v1/nodes"
	drainInterval = 500 * time.Millisecond
)

func Drain() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drain NODE",
		Short: "Move a node's ledgers to other bookies",
		Long: `Move a node's ledgers to the region's other bookies, and wait until no ledger names it.
The node gets no new ledgers until the drain is undone. Interrupting the command ends only the wait.`,
		Example: `  geminga drain us-west-4
  geminga drain us-west-4 --undo`,
	}
	s := nodeclient.NewAdmin(cmd)
	undo := cmd.Flags().Bool("undo", false, "stop draining, and let the node take ledgers again")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) != 1 {
			return cli.Usagef("drain takes one node; see `geminga drain --help`")
		}
		ctx, node := cmd.Context(), args[0]
		if err := names.Check("node", node); err != nil {
			return cli.Usage(err)
		}
		route := nodesRoute + "/" + node + "/drain"
		if *undo {
			return change(cmd, s, http.MethodDelete, route, node+" takes ledgers again.")
		}
		if err := s.Call(ctx, http.MethodPost, route, nil); err != nil {
			return err
		}
		return awaitDrained(ctx, s, node, cmd.OutOrStdout())
	}
	return cmd
}

// awaitDrained prints the count of ledgers whenever it changes. It sits out failures that last less than the timeout.
func awaitDrained(ctx context.Context, s *nodeclient.Client, node string, progress io.Writer) error {
	// The node that answers may hear of the drain a moment after it was recorded.
	begun := false
	for shown, heard := -1, time.Now(); ; {
		var nodes []adminapi.Node
		err := s.Get(ctx, nodesRoute, &nodes)
		i := slices.IndexFunc(nodes, func(n adminapi.Node) bool { return n.Name == node })
		switch {
		case err == nil && (i < 0 || !nodes[i].Draining):
			if begun || time.Since(heard) > s.Timeout {
				return fmt.Errorf("%s is no longer being drained", node)
			}
		case err == nil && nodes[i].Ledgers == 0:
			_, err := fmt.Fprintln(progress, node, "is drained: no ledger names it.")
			return err
		case err == nil:
			begun, heard = true, time.Now()
			if nodes[i].Ledgers != shown {
				shown = nodes[i].Ledgers
				fmt.Fprintf(progress, "Ledgers left on %s: %d\n", node, shown)
			}
		case time.Since(heard) > s.Timeout:
			return fmt.Errorf("%w; the drain goes on", err)
		}
		if !tasks.Sleep(ctx, drainInterval) {
			return errors.New("interrupted; the drain goes on, unless it is undone with --undo")
		}
	}
}
