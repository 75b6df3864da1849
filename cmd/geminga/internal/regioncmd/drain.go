package regioncmd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	nodesRoute    = "geminga/v1/nodes"
	drainInterval = 500 * time.Millisecond
)

// Drain returns `geminga drain`.
func Drain() *cobra.Command {
	var (
		s    nodeclient.Client
		undo bool
	)
	cmd := &cobra.Command{
		Use:   "drain NODE",
		Short: "Move a node's ledgers to other bookies",
		Long: `Move a node's ledgers to the region's other bookies, and wait until no ledger names it.
The node gets no new ledgers until the drain is undone. Interrupting the command ends only the wait.`,
		Example: `  geminga drain us-west-4
  geminga drain us-west-4 --undo`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) != 1 {
				return cli.Usagef("drain takes one node; see `geminga drain --help`")
			}
			ctx, node := cmd.Context(), args[0]
			if err := names.Check("node", node); err != nil {
				return cli.Usage(err)
			}
			if err := s.ProbeAdmin(ctx); err != nil {
				return err
			}
			route := nodesRoute + "/" + node + "/drain"
			if undo {
				if err := s.Call(ctx, http.MethodDelete, route, nil); err != nil {
					return err
				}
				_, err := fmt.Fprintln(cmd.OutOrStdout(), node, "takes ledgers again.")
				return err
			}
			if err := s.Call(ctx, http.MethodPost, route, nil); err != nil {
				return err
			}
			return awaitDrained(ctx, &s, node, cmd.OutOrStdout())
		},
	}
	s.RegisterAdmin(cmd)
	cmd.Flags().BoolVar(&undo, "undo", false, "stop draining, and let the node take ledgers again")
	return cmd
}

// awaitDrained prints the count of ledgers whenever it changes. It sits out failures that last less than the timeout.
func awaitDrained(ctx context.Context, s *nodeclient.Client, node string, progress io.Writer) error {
	type entry struct {
		Name     string
		Draining bool
		Ledgers  int
	}
	// The node that answers may hear of the drain a moment after it was recorded.
	begun := false
	for shown, heard := -1, time.Now(); ; {
		var nodes []entry
		err := s.Get(ctx, nodesRoute, &nodes)
		i := slices.IndexFunc(nodes, func(e entry) bool { return e.Name == node })
		switch {
		case err == nil && (i < 0 || !nodes[i].Draining):
			if begun || time.Since(heard) > time.Duration(s.Timeout) {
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
		case time.Since(heard) > time.Duration(s.Timeout):
			return fmt.Errorf("%w; the drain goes on", err)
		}
		if !tasks.Sleep(ctx, drainInterval) {
			return errors.New("interrupted; the drain goes on, unless it is undone with --undo")
		}
	}
}
