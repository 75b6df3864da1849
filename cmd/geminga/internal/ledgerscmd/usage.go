package ledgerscmd

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
)

// usageGroups name what a ledger counts towards, for each value of --by.
var usageGroups = map[string]func(listedLedger) string{
	"tenant":    func(l listedLedger) string { return l.Owner().Namespace.Tenant },
	"namespace": func(l listedLedger) string { return strings.Trim(l.Owner().Namespace.String(), "/") },
	"component": func(l listedLedger) string { return l.Component },
	"topic": func(l listedLedger) string {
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

func (u diskUse) with(l listedLedger) diskUse {
	return diskUse{u.Name, u.Ledgers + 1, u.Entries + l.Entries, u.Bytes + l.Bytes, u.StoredBytes + l.Bytes*int64(max(len(l.Members), 1))}
}

// diskUseBy puts the largest first.
func diskUseBy(group func(listedLedger) string, ledgers []listedLedger) []diskUse {
	sums := map[string]diskUse{}
	for _, l := range ledgers {
		name := cmp.Or(group(l), "-")
		sums[name] = cmp.Or(sums[name], diskUse{Name: name}).with(l)
	}
	sorted := slices.AppendSeq([]diskUse{}, maps.Values(sums))
	slices.SortFunc(sorted, func(a, b diskUse) int {
		return cmp.Or(cmp.Compare(b.StoredBytes, a.StoredBytes), strings.Compare(a.Name, b.Name))
	})
	return sorted
}

func usageCommand() *cobra.Command {
	var (
		s  ledgerSource
		by []string
	)
	cmd := &cobra.Command{
		Use:   "usage",
		Short: "Show disk use by tenant, topic and component",
		Example: `  geminga ledgers usage
  geminga ledgers usage --tenant acme --by namespace`,
		Args: cli.NoArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			for _, group := range by {
				if usageGroups[group] == nil {
					return cli.Usagef("--by cannot be %q; write tenant, namespace, topic or component", group)
				}
			}
			ledgers, err := s.list(cmd.Context(), cmd.ErrOrStderr())
			if err != nil {
				return err
			}
			var total diskUse
			for _, l := range ledgers {
				total = total.with(l)
			}
			if s.json {
				report := map[string]any{"total": total}
				for _, group := range by {
					report[group+"s"] = diskUseBy(usageGroups[group], ledgers)
				}
				return cli.WriteJSON(cmd.OutOrStdout(), report)
			}
			table := cli.NewColumns(cmd.OutOrStdout())
			for _, group := range by {
				table.Add(strings.ToUpper(group), "LEDGERS", "ENTRIES", "SIZE", "ALL COPIES")
				for _, u := range diskUseBy(usageGroups[group], ledgers) {
					table.Add(u.Name, u.Ledgers, u.Entries, cli.FormatBytes(u.Bytes), cli.FormatBytes(u.StoredBytes))
				}
				table.Add()
			}
			table.Add("In all: " + cli.Plural(int64(total.Ledgers), "ledger", "ledgers") + " of " + cli.FormatBytes(total.Bytes) +
				", " + cli.FormatBytes(total.StoredBytes) + " with all copies.")
			return table.Flush()
		},
	}
	s.register(cmd)
	s.registerDir(cmd)
	s.registerFilters(cmd)
	cmd.Flags().StringSliceVar(&by, "by", []string{"tenant", "topic", "component"}, "the `groups` to sum by: tenant, namespace, topic or component")
	return cmd
}
