package ledgerscmd

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/internal/words"
	"github.com/geminga-mq/geminga/storage"
)

func giveUpCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "give-up TOPIC",
		Short: "Pass over the entries of a topic that have no sound copy",
		Long: `List the entries of a topic that have no sound copy, and pass over them for good: subscriptions, readers,
compaction and other regions then go on without them. Whatever another region still holds is fetched first.
The command refuses while a node or a region that may have a copy is out of reach, unless it is given --force.`,
		Example: `  geminga ledgers give-up acme/shop/orders --dry-run
  geminga ledgers give-up acme/shop/orders --yes`,
	}
	s := newLedgerSource(cmd)
	flags := cmd.Flags()
	yes := flags.BoolP("yes", "y", false, "do not ask")
	force := flags.Bool("force", false, "give up even what a node or a region that is out of reach may hold")
	dryRun := flags.Bool("dry-run", false, "only list the entries")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		topic, err := cli.TopicArgument(cmd, args)
		if err != nil {
			return err
		}
		ctx, out, route := cmd.Context(), cmd.OutOrStdout(), "admin/v2/"+topic.Path()+"/lostEntries"
		var listed, done adminapi.LossReport
		var raw json.RawMessage
		if err := s.node.Get(ctx, route, &listed, &raw); err != nil {
			return err
		}
		// With --json, standard output holds the result alone, and the list is only for one who is asked or refused.
		if s.json && (*dryRun || *yes && (*force || listed.Refusal() == nil)) {
			cmd.SetOut(io.Discard)
		} else if s.json {
			cmd.SetOut(cmd.ErrOrStderr())
		}
		if err := printLosses(cmd.OutOrStdout(), listed); err != nil {
			return err
		}
		if !*dryRun && len(listed.Ledgers)+len(listed.Notices) > 0 {
			if !*force && listed.Refusal() != nil {
				return errors.New("nothing was given up, because a sound copy may be out of reach; bring it back, or give --force")
			}
			if err := cli.Confirm(cmd, "Give this up for good?"); err != nil {
				return err
			}
			route += fmt.Sprintf("?force=%t&maxEntries=%d", *force, listed.Entries)
			if err := s.node.Call(ctx, http.MethodPost, route, nil, &raw, &done); err != nil {
				return err
			}
			for _, notice := range done.Notices {
				if !slices.Contains(listed.Notices, notice) {
					fmt.Fprintf(cmd.OutOrStdout(), "%s.\n", cli.Printable(notice))
				}
			}
			fmt.Fprintf(cmd.OutOrStdout(), "Gave up %s.\n", words.Plural(done.Entries, "entry", "entries"))
		}
		if s.json {
			return cli.WriteJSON(out, raw)
		}
		return nil
	}
	return cmd
}

func printLosses(out io.Writer, r adminapi.LossReport) error {
	if len(r.Ledgers) == 0 {
		fmt.Fprintln(out, "Every entry has a sound copy, as far as it has been read; `geminga ledgers verify` reads them all.")
	} else {
		table := cli.NewColumns(out)
		table.Add("LEDGER", "COMPONENT", "TOPIC", "CURSOR", "COUNT", "ENTRIES WITH NO SOUND COPY")
		for _, l := range r.Ledgers {
			entries := storage.RangesText(l.Entries)
			if l.EndUnknown {
				entries = cmp.Or(entries, "none known") + ", and its end is unknown"
			}
			table.Add(l.Ledger, l.Component, shortTopic(l.Topic), cmp.Or(l.Cursor, "-"), l.Count, entries)
		}
		if err := table.Flush(); err != nil {
			return err
		}
	}
	for _, l := range r.Ledgers {
		for _, node := range l.UnreachableNodes {
			fmt.Fprintf(out, "Ledger %d may have a sound copy on node %s.\n", l.Ledger, cli.Printable(node))
		}
		for _, region := range l.UnreachableRegions {
			fmt.Fprintf(out, "The entries of ledger %d may be in region %s.\n", l.Ledger, cli.Printable(region))
		}
	}
	for _, notice := range r.Notices {
		fmt.Fprintf(out, "%s.\n", cli.Printable(notice))
	}
	return nil
}
