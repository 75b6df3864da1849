package regioncmd

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
)

type upgrade struct {
	adminapi.Upgrade
	raw json.RawMessage
}

func Upgrade() *cobra.Command {
	return cli.Group(&cobra.Command{
		Use:   "upgrade",
		Short: "Show how far an upgrade has come, and finalize it",
		Long: `A region has a version, which says what its nodes may write. Nodes that run a newer release keep to it, so they can
go back, until you finalize the upgrade. A link between two regions uses the newest version that both have.`,
		Example: `  geminga upgrade status
  geminga upgrade finalize`,
		Args: cli.RefuseUnknownCommand,
	}, upgradeStatusCommand(), upgradeFinalizeCommand())
}

func upgradeStatusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "status",
		Short:   "Show the version of a region, and of its nodes and links",
		Example: "  geminga upgrade status --url http://localhost:8081",
		Args:    cli.NoArguments,
	}
	s := nodeclient.NewAdmin(cmd)
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		u, err := callUpgrade(cmd.Context(), s, http.MethodGet)
		if err != nil {
			return err
		}
		return u.print(cmd.OutOrStdout(), *asJSON)
	}
	return cmd
}

func upgradeFinalizeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "finalize",
		Short: "Raise a region's version, after which its nodes cannot go back",
		Long: `Raise the version of the region behind --url to the newest that its nodes have. It is refused while one of them, up or down,
last ran an older release. Afterwards an older release refuses to start there. On a terminal the command asks first.`,
		Example: "  geminga upgrade finalize --yes",
		Args:    cli.NoArguments,
	}
	s := nodeclient.NewAdmin(cmd)
	cmd.Flags().BoolP("yes", "y", false, "do not ask")
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		u, err := callUpgrade(cmd.Context(), s, http.MethodGet)
		if err != nil {
			return err
		}
		if u.ready() && cli.IsTerminal(cmd.InOrStdin()) {
			question := fmt.Sprintf("Raise region %s from version %d to %d? Its nodes can then never go back.", u.Region, u.Version, u.NewestVersion)
			if err := cli.Confirm(cmd, question); err != nil {
				return err
			}
		}
		u, err = callUpgrade(cmd.Context(), s, http.MethodPost)
		if err != nil {
			return err
		}
		return u.print(cmd.OutOrStdout(), *asJSON)
	}
	return cmd
}

func callUpgrade(ctx context.Context, s *nodeclient.Client, method string) (u upgrade, err error) {
	err = s.Call(ctx, method, "geminga/v1/upgrade", nil, &u.raw, &u)
	if nodeclient.RefusedWith(err, http.StatusNotImplemented) {
		return u, fmt.Errorf("that node has not been upgraded; name one that has with --url (%w)", err)
	}
	return u, err
}

func (u *upgrade) ready() bool { return u.Version < u.NewestVersion && len(u.OlderNodes) == 0 }

func (u *upgrade) print(out io.Writer, asJSON bool) error {
	if asJSON {
		return json.NewEncoder(out).Encode(u.raw)
	}
	fmt.Fprintf(out, "Region %s has version %d.\n\n", u.Region, u.Version)
	table := cli.NewColumns(out)
	fmt.Fprintln(table, "NODE\tSTATE\tRELEASE\tNEWEST VERSION")
	for _, n := range u.Nodes {
		fmt.Fprintf(table, "%s\t%s\t%s\t%d\n", n.Name, upOrDown(n.Alive), n.Release, n.MaxVersion)
	}
	if len(u.Links) > 0 {
		fmt.Fprintln(table, "\nREGION\tLINK\tITS VERSION\tLINK'S VERSION")
	}
	for _, l := range u.Links {
		versions := "?\t?"
		if l.Up {
			versions = fmt.Sprintf("%d\t%d", l.PeerVersion, l.Version)
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", l.Region, upOrDown(l.Up), versions)
	}
	switch {
	case u.ready():
		fmt.Fprintf(table, "\nEvery node has version %d, and can still go back. To use it, run `geminga upgrade finalize`.\n", u.NewestVersion)
	case u.Version < u.NewestVersion:
		fmt.Fprintf(table, "\nStill to be upgraded: %s.\n", strings.Join(u.OlderNodes, ", "))
	default:
		fmt.Fprintln(table, "\nThe upgrade is finalized.")
	}
	return table.Flush()
}

func upOrDown(up bool) string {
	if up {
		return "up"
	}
	return "down"
}
