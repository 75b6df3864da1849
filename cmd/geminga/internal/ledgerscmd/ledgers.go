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

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/node"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/ledgerlabel"
	"github.com/geminga-mq/geminga/internal/words"
	"github.com/geminga-mq/geminga/storage"
)

const ledgersRoute = "geminga/v1/ledgers"

// ledgerSource holds the flags that say which ledgers to look at: a region's, or those in a stopped node's folder.
type ledgerSource struct {
	node    *nodeclient.Client
	dir     string
	json    bool
	filters url.Values
}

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

func newLedgerSource(cmd *cobra.Command) *ledgerSource {
	s := &ledgerSource{node: nodeclient.NewAdmin(cmd), filters: url.Values{}}
	cmd.Flags().BoolVar(&s.json, "json", false, "print JSON")
	return s
}

func (s *ledgerSource) registerDir(cmd *cobra.Command) {
	cmd.Flags().StringVar(&s.dir, "dir", "", "read the data `folder` of a stopped node, in place of asking a running one")
}

func (s *ledgerSource) registerFilters(cmd *cobra.Command) {
	for name, usage := range map[string]string{
		"tenant":    "only this `tenant`'s ledgers",
		"namespace": "only those of this `tenant/namespace`",
		"topic":     "only those of this `topic` and its partitions",
		"component": "only those of this `component`: managed-ledger, compacted-ledger or schema",
		"cursor":    "only those of the cursors with this `name`",
	} {
		cmd.Flags().Func(name, usage, func(value string) error {
			s.filters.Set(name, value)
			if value == "" {
				s.filters.Del(name)
			}
			return nil
		})
	}
}

func (s *ledgerSource) readFolder(notices io.Writer) (ledgers []adminapi.LedgerDetail, err error) {
	if s.node.URL != "" {
		return nil, cli.Usagef("give only one of --dir and --url")
	}
	details, unreadable, err := node.StoppedLedgers(s.dir)
	for _, volume := range unreadable {
		fmt.Fprintf(notices, "The volume %s is damaged, and may hold more than is shown.\n", cli.Printable(volume))
	}
	for _, detail := range details {
		ledgers = append(ledgers, adminapi.LedgerDetail{LedgerDetail: detail, Label: ledgerlabel.Of(detail.Metadata)})
	}
	return ledgers, err
}

func (s *ledgerSource) list(ctx context.Context, notices io.Writer) ([]adminapi.Ledger, error) {
	filter, err := ledgerlabel.ParseFilter(s.filters)
	if err != nil {
		return nil, cli.Usage(err)
	}
	listed := []adminapi.Ledger{}
	if s.dir != "" {
		all, err := s.readFolder(notices)
		for _, l := range all {
			if filter.Selects(l.Label) {
				listed = append(listed, adminapi.Ledger{LedgerInfo: l.LedgerInfo, Label: l.Label})
			}
		}
		return listed, err
	}
	if err := s.node.Get(ctx, ledgersRoute+"?"+s.filters.Encode(), &listed); err != nil {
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
		name := s.filters.Get(named.filter)
		if name == "" {
			continue
		}
		path, err := nodeclient.PathOf(strings.ToUpper(named.filter), name)
		if err == nil {
			err = s.node.Get(ctx, fmt.Sprintf(named.route, path))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func listLedgersCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List ledgers, and what each is for",
		Example: `  geminga ledgers list --topic acme/shop/orders
  geminga ledgers list --component compacted-ledger --json`,
		Args: cli.NoArguments,
	}
	s := newLedgerSource(cmd)
	s.registerDir(cmd)
	s.registerFilters(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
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
				cmp.Or(l.Component, "-"), shortTopic(l.Topic), notesOn(l))
		}
		return table.Flush()
	}
	return cmd
}

func shortTopic(name string) string { return cmp.Or(strings.TrimPrefix(name, "persistent://"), "-") }

func notesOn(l adminapi.Ledger) string {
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
	cmd := &cobra.Command{
		Use:   "show ID",
		Short: "Show a ledger's record, and what each member holds of it",
		Example: `  geminga ledgers show 139743
  geminga ledgers show 139743 --dir /var/lib/geminga`,
	}
	s := newLedgerSource(cmd)
	s.registerDir(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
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
		return printLedger(cmd.OutOrStdout(), l)
	}
	return cmd
}

func (s *ledgerSource) find(ctx context.Context, id int64, notices io.Writer) (l adminapi.LedgerDetail, err error) {
	if s.dir == "" {
		err = s.node.Get(ctx, fmt.Sprint(ledgersRoute, "/", id), &l)
		return l, err
	}
	all, err := s.readFolder(notices)
	stored, _ := storage.Position{Ledger: id}.SplitFailoverEpoch()
	if i := slices.IndexFunc(all, func(l adminapi.LedgerDetail) bool { return l.ID == stored.Ledger }); i >= 0 {
		return all[i], err
	}
	return l, cmp.Or(err, fmt.Errorf("%s has nothing of ledger %d; see `geminga ledgers list --dir %s`", s.dir, id, cli.ShellQuote(s.dir)))
}

func printLedger(out io.Writer, l adminapi.LedgerDetail) error {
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
	table.Add("Size", words.Plural(l.Entries, "entry", "entries")+", "+cli.FormatBytes(l.Bytes))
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

// usageGroups name what a ledger counts towards, for each value of --by.
var usageGroups = map[string]func(adminapi.Ledger) string{
	"tenant":    func(l adminapi.Ledger) string { return l.Owner().Namespace.Tenant },
	"namespace": func(l adminapi.Ledger) string { return strings.Trim(l.Owner().Namespace.String(), "/") },
	"component": func(l adminapi.Ledger) string { return l.Component },
	"topic": func(l adminapi.Ledger) string {
		if topic, _ := l.Owner().Partition(); topic.Local != "" {
			return shortTopic(topic.String())
		}
		return ""
	},
}

type diskUse struct {
	Name    string `json:"name,omitempty"`
	Ledgers int    `json:"ledgers"`
	Entries int64  `json:"entries"`
	Bytes   int64  `json:"bytes"`
	// StoredBytes counts every copy.
	StoredBytes int64 `json:"storedBytes"`
}

func useOf(name string, ledgers []adminapi.Ledger) diskUse {
	total := diskUse{Name: name, Ledgers: len(ledgers)}
	for _, l := range ledgers {
		total.Entries += l.Entries
		total.Bytes += l.Bytes
		total.StoredBytes += l.Bytes * int64(max(len(l.Members), 1))
	}
	return total
}

// diskUseBy puts the largest first.
func diskUseBy(group func(adminapi.Ledger) string, ledgers []adminapi.Ledger) []diskUse {
	groups := map[string][]adminapi.Ledger{}
	for _, l := range ledgers {
		name := cmp.Or(group(l), "-")
		groups[name] = append(groups[name], l)
	}
	sorted := []diskUse{}
	for name, members := range groups {
		sorted = append(sorted, useOf(name, members))
	}
	slices.SortFunc(sorted, func(a, b diskUse) int {
		return cmp.Or(cmp.Compare(b.StoredBytes, a.StoredBytes), strings.Compare(a.Name, b.Name))
	})
	return sorted
}

func usageCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "usage",
		Short: "Show disk use by tenant, topic and component",
		Example: `  geminga ledgers usage
  geminga ledgers usage --tenant acme --by namespace`,
		Args: cli.NoArguments,
	}
	s := newLedgerSource(cmd)
	s.registerDir(cmd)
	s.registerFilters(cmd)
	by := cmd.Flags().StringSlice("by", []string{"tenant", "topic", "component"}, "the `groups` to sum by: tenant, namespace, topic or component")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		for _, group := range *by {
			if usageGroups[group] == nil {
				return cli.Usagef("--by cannot be %q; write tenant, namespace, topic or component", group)
			}
		}
		ledgers, err := s.list(cmd.Context(), cmd.ErrOrStderr())
		if err != nil {
			return err
		}
		total := useOf("", ledgers)
		if s.json {
			report := map[string]any{"total": total}
			for _, group := range *by {
				report[group+"s"] = diskUseBy(usageGroups[group], ledgers)
			}
			return cli.WriteJSON(cmd.OutOrStdout(), report)
		}
		table := cli.NewColumns(cmd.OutOrStdout())
		for _, group := range *by {
			table.Add(strings.ToUpper(group), "LEDGERS", "ENTRIES", "SIZE", "ALL COPIES")
			for _, u := range diskUseBy(usageGroups[group], ledgers) {
				table.Add(u.Name, u.Ledgers, u.Entries, cli.FormatBytes(u.Bytes), cli.FormatBytes(u.StoredBytes))
			}
			table.Add()
		}
		table.Add("In all: " + words.Plural(total.Ledgers, "ledger", "ledgers") + " of " + cli.FormatBytes(total.Bytes) +
			", " + cli.FormatBytes(total.StoredBytes) + " with all copies.")
		return table.Flush()
	}
	return cmd
}
