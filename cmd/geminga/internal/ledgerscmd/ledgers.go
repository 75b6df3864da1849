// Package ledgerscmd is `geminga ledgers`, which looks at what a region or a stopped node stores.
package ledgerscmd

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/node"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/ledgerlabel"
	"github.com/geminga-mq/geminga/storage"
)

const ledgersRoute = "geminga/v1/ledgers"

type listedLedger struct {
	storage.LedgerInfo
	ledgerlabel.Label
}

type ledgerDetail struct {
	storage.LedgerDetail
	ledgerlabel.Label
}

// ledgerSource holds the flags that say which ledgers to look at: a region's, or those in a stopped node's folder.
type ledgerSource struct {
	node    nodeclient.Client
	dir     string
	json    bool
	filters map[string]*string
}

// Command returns `geminga ledgers`.
func Command() *cobra.Command {
	return cli.Group(&cobra.Command{
		Use:   "ledgers",
		Short: "List, measure and verify what a region stores",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return cli.Usagef("ledgers has no verb %q; write list, show, usage, verify or give-up", args[0])
			}
			return nil
		},
	}, listLedgersCommand(), showLedgerCommand(), usageCommand(), verifyCommand(), giveUpCommand())
}

func (s *ledgerSource) register(cmd *cobra.Command) {
	s.node.RegisterAdmin(cmd)
	cmd.Flags().BoolVar(&s.json, "json", false, "print JSON")
}

func (s *ledgerSource) registerDir(cmd *cobra.Command) {
	cmd.Flags().StringVar(&s.dir, "dir", "", "read the data `folder` of a stopped node, in place of asking a running one")
}

func (s *ledgerSource) registerFilters(cmd *cobra.Command) {
	s.filters = map[string]*string{}
	for name, usage := range map[string]string{
		"tenant":    "only this `tenant`'s ledgers",
		"namespace": "only those of this `tenant/namespace`",
		"topic":     "only those of this `topic` and its partitions",
		"component": "only those of this `component`: managed-ledger, compacted-ledger or schema",
		"cursor":    "only those of the cursors with this `name`",
	} {
		s.filters[name] = cmd.Flags().String(name, "", usage)
	}
}

func (s *ledgerSource) query() url.Values {
	query := url.Values{}
	for name, value := range s.filters {
		if *value != "" {
			query.Set(name, *value)
		}
	}
	return query
}

func (s *ledgerSource) readFolder(notices io.Writer) (ledgers []ledgerDetail, err error) {
	if s.node.URL != "" {
		return nil, cli.Usagef("give only one of --dir and --url")
	}
	details, unreadable, err := node.StoppedLedgers(s.dir)
	for _, volume := range unreadable {
		fmt.Fprintf(notices, "The volume %s is damaged, and may hold more than is shown.\n", cli.Printable(volume))
	}
	for _, detail := range details {
		ledgers = append(ledgers, ledgerDetail{detail, ledgerlabel.Of(detail.Metadata)})
	}
	return ledgers, err
}

func (s *ledgerSource) list(ctx context.Context, notices io.Writer) ([]listedLedger, error) {
	filter, err := ledgerlabel.ParseFilter(s.query())
	if err != nil {
		return nil, cli.Usage(err)
	}
	listed := []listedLedger{}
	if s.dir != "" {
		all, err := s.readFolder(notices)
		for _, l := range all {
			if filter.Selects(l.Label) {
				listed = append(listed, listedLedger{l.LedgerInfo, l.Label})
			}
		}
		return listed, err
	}
	if err := s.node.ProbeAdmin(ctx); err != nil {
		return nil, err
	}
	if err := s.node.Get(ctx, ledgersRoute+"?"+s.query().Encode(), &listed); err != nil {
		return nil, err
	}
	if len(listed) == 0 {
		err = s.checkNames(ctx)
	}
	return listed, err
}

// checkNames keeps a mistyped name from passing for one that stores nothing, or is sound.
func (s *ledgerSource) checkNames(ctx context.Context) error {
	for _, named := range []struct{ filter, route string }{
		{"tenant", "admin/v2/namespaces/%s"}, {"namespace", "admin/v2/namespaces/%s"}, {"topic", "admin/v2/%s/entries?end=0"},
	} {
		name := s.query().Get(named.filter)
		if name == "" {
			continue
		}
		path, err := nodeclient.PathOf(strings.ToUpper(named.filter), name)
		if err != nil {
			return cli.Usage(err)
		}
		if err := s.node.Get(ctx, fmt.Sprintf(named.route, path)); err != nil {
			return err
		}
	}
	return nil
}

func listLedgersCommand() *cobra.Command {
	var s ledgerSource
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List ledgers, and what each is for",
		Example: `  geminga ledgers list --topic acme/shop/orders
  geminga ledgers list --component compacted-ledger --json`,
		Args: cli.NoArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ledgers, err := s.list(cmd.Context(), cmd.ErrOrStderr())
			if err != nil {
				return err
			}
			if s.json {
				return cli.WriteJSON(cmd.OutOrStdout(), ledgers)
			}
			table := cli.NewColumns(cmd.OutOrStdout())
			table.Add("ID", "STATE", "ENTRIES", "SIZE", "MEMBERS", "COMPONENT", "TOPIC", "NOTES")
			for _, l := range ledgers {
				table.Add(l.ID, l.State, l.Entries, cli.FormatBytes(l.Bytes), cmp.Or(strings.Join(l.Members, ","), "-"),
					cmp.Or(l.Component, "-"), shortTopic(l.Topic), l.notes())
			}
			return table.Flush()
		},
	}
	s.register(cmd)
	s.registerDir(cmd)
	s.registerFilters(cmd)
	return cmd
}

func shortTopic(name string) string { return cmp.Or(strings.TrimPrefix(name, "persistent://"), "-") }

func (l listedLedger) notes() string {
	var notes []string
	if l.Cursor != "" {
		notes = append(notes, "cursor "+l.Cursor)
	}
	if l.CompactedTo != "" {
		notes = append(notes, "compacted to "+l.CompactedTo)
	}
	if l.UnderReplicated {
		notes = append(notes, "under-replicated")
	}
	return cmp.Or(strings.Join(notes, ", "), "-")
}

func showLedgerCommand() *cobra.Command {
	var s ledgerSource
	cmd := &cobra.Command{
		Use:   "show ID",
		Short: "Show a ledger's record, and what each member holds of it",
		Example: `  geminga ledgers show 139743
  geminga ledgers show 139743 --dir /var/lib/geminga`,
		RunE: func(cmd *cobra.Command, args []string) error {
			id, err := strconv.ParseUint(strings.Join(args, " "), 10, 63)
			if err != nil {
				return cli.Usagef("show takes the id of one ledger; `geminga ledgers list` has them")
			}
			l, err := s.find(cmd.Context(), int64(id), cmd.ErrOrStderr())
			if err != nil {
				return err
			}
			if s.json {
				return cli.WriteJSON(cmd.OutOrStdout(), l)
			}
			return l.print(cmd.OutOrStdout())
		},
	}
	s.register(cmd)
	s.registerDir(cmd)
	return cmd
}

func (s *ledgerSource) find(ctx context.Context, id int64, notices io.Writer) (l ledgerDetail, err error) {
	if s.dir == "" {
		if err = s.node.ProbeAdmin(ctx); err == nil {
			err = s.node.Get(ctx, fmt.Sprint(ledgersRoute, "/", id), &l)
		}
		return l, err
	}
	all, err := s.readFolder(notices)
	if err != nil {
		return l, err
	}
	stored, _ := storage.Position{Ledger: id}.SplitFailoverEpoch()
	if i := slices.IndexFunc(all, func(l ledgerDetail) bool { return l.ID == stored.Ledger }); i >= 0 {
		return all[i], nil
	}
	return l, fmt.Errorf("%s has nothing of ledger %d; see `geminga ledgers list --dir %s`", s.dir, id, cli.ShellQuote(s.dir))
}

func (l ledgerDetail) print(out io.Writer) error {
	table := cli.NewColumns(out)
	field := func(name, value string) {
		if value != "" {
			table.Add(name, value)
		}
	}
	table.Add("Ledger", l.ID)
	field("State", l.State)
	field("Component", l.Component)
	field("Topic", l.Topic)
	field("Cursor", l.Cursor)
	field("Compacted to", l.CompactedTo)
	table.Add("Size", cli.Plural(l.Entries, "entry", "entries")+", "+cli.FormatBytes(l.Bytes))
	if len(l.Members) > 0 {
		table.Add("Members", fmt.Sprintf("%s (ack quorum %d)", strings.Join(l.Members, ", "), l.AckQuorum))
	}
	field("Lost entries", storage.RangesText(l.Lost))
	if len(l.Copies) > 0 {
		table.Add()
		table.Add("COPY", "ENTRIES", "MISSING", "DAMAGED")
	}
	for _, c := range l.Copies {
		if c.Error != "" {
			table.Add(c.Node, "?", "?", "? ("+c.Error+")")
		} else {
			table.Add(c.Node, c.Entries, cmp.Or(storage.RangesText(c.Missing), "-"), cmp.Or(storage.RangesText(c.Damaged), "-"))
		}
	}
	if len(l.Metadata) > 0 {
		table.Add()
		table.Add("METADATA", "VALUE")
	}
	for _, name := range slices.Sorted(maps.Keys(l.Metadata)) {
		table.Add(name, l.Metadata[name])
	}
	return table.Flush()
}
