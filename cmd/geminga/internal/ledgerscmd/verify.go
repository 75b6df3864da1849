package ledgerscmd

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/words"
	"github.com/geminga-mq/geminga/storage"
)

const (
	orphansRoute               = "geminga/v1/orphans"
	maxConcurrentVerifications = 4
	recheckInterval            = 250 * time.Millisecond
)

// findingKinds are in order of severity.
var findingKinds = []string{"lost", "dangling", "damaged", "missing", "under-replicated", "unchecked", "orphan-record", "orphan-data"}

type finding struct {
	Kind    string               `json:"kind"`
	Ledger  int64                `json:"ledger,omitempty"`
	Topic   string               `json:"topic,omitempty"`
	Node    string               `json:"node,omitempty"`
	Entries []storage.EntryRange `json:"entries,omitempty"`
	Detail  string               `json:"detail"`
}

// mayBeTransient reports whether a healthy region shows this for a moment: one member is slower than the others,
// or a deleted ledger has yet to be dropped.
func (f finding) mayBeTransient() bool {
	return f.Kind == "missing" || f.Kind == "lost" || f.Kind == "orphan-data"
}

// persistsIn reports whether a later check found the same problem. A member that is keeping up with a busy ledger
// lacks different entries by then.
func (f finding) persistsIn(later []finding) bool {
	return slices.ContainsFunc(later, func(g finding) bool {
		return g.Kind == f.Kind && g.Ledger == f.Ledger && g.Node == f.Node &&
			(len(f.Entries) == 0 || g.Entries[0][0] <= f.Entries[len(f.Entries)-1][1])
	})
}

type verification struct {
	*ledgerSource
	gracePeriod time.Duration
	progress    *cli.Progress
}

func verifyCommand() *cobra.Command {
	var v verification
	cmd := &cobra.Command{
		Use:   "verify",
		Short: "Read every copy of every ledger, and look for orphans",
		Long: `Have each bookie read its copies, and compare them with the ledgers' records and with what refers to those.
It can run on a busy region, and exits 1 on any finding. With a filter, it does not look for orphans.`,
		Example: `  geminga ledgers verify
  geminga ledgers verify --topic acme/shop/orders --json`,
		Args: cli.NoArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ledgers, err := v.list(cmd.Context(), cmd.ErrOrStderr())
			if err != nil {
				return err
			}
			v.progress = cli.NewProgress(cmd.ErrOrStderr())
			findings, err := v.run(cmd.Context(), ledgers)
			v.progress.End()
			if err != nil {
				return err
			}
			return v.report(cmd.OutOrStdout(), ledgers, findings)
		},
	}
	v.ledgerSource = newLedgerSource(cmd)
	v.registerFilters(cmd)
	cmd.Flags().Var(cli.Duration(&v.gracePeriod, 10*time.Second), "settle", "how long a copy may stay behind, or a deleted ledger on disk, before that is a finding")
	return cmd
}

func (v *verification) run(ctx context.Context, ledgers []adminapi.Ledger) ([]finding, error) {
	ids := make([]int64, len(ledgers))
	for i, l := range ledgers {
		ids[i] = l.ID
	}
	findings, err := v.checkLedgers(ctx, ids, true, len(v.filters) == 0)
	for deadline := time.Now().Add(v.gracePeriod); err == nil && slices.ContainsFunc(findings, finding.mayBeTransient) && time.Now().Before(deadline); {
		if !tasks.Sleep(ctx, recheckInterval) {
			return nil, cli.ErrInterrupted
		}
		suspects, strays := map[int64]bool{}, false
		for _, f := range findings {
			if f.Kind == "orphan-data" {
				strays = true
			} else if f.mayBeTransient() {
				suspects[f.Ledger] = true
			}
		}
		var later []finding
		later, err = v.checkLedgers(ctx, slices.Collect(maps.Keys(suspects)), false, strays)
		byLedger := map[int64][]finding{}
		for _, f := range later {
			byLedger[f.Ledger] = append(byLedger[f.Ledger], f)
			// A bookie that has fallen silent has not been seen to recover.
			if f.Kind == "unchecked" && !f.persistsIn(findings) {
				findings = append(findings, f)
			}
		}
		findings = slices.DeleteFunc(findings, func(f finding) bool { return f.mayBeTransient() && !f.persistsIn(byLedger[f.Ledger]) })
	}
	slices.SortFunc(findings, func(a, b finding) int {
		return cmp.Or(slices.Index(findingKinds, a.Kind)-slices.Index(findingKinds, b.Kind), cmp.Compare(a.Ledger, b.Ledger), cmp.Compare(a.Node, b.Node))
	})
	return findings, err
}

// checkLedgers checks the ledgers concurrently. A bookie that does not answer gets one finding, however many ledgers
// it has.
func (v *verification) checkLedgers(ctx context.Context, ids []int64, read, orphans bool) (findings []finding, err error) {
	var mu sync.Mutex
	silent := map[string]bool{}
	add := func(found []finding) {
		for _, f := range found {
			if f.Kind != "unchecked" || !silent[f.Node] {
				findings = append(findings, f)
				silent[f.Node] = silent[f.Node] || f.Kind == "unchecked"
			}
		}
	}
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(maxConcurrentVerifications)
	done := 0
	for _, id := range ids {
		group.Go(func() error {
			found, err := v.checkLedger(groupCtx, id, read)
			mu.Lock()
			defer mu.Unlock()
			add(found)
			if read {
				done++
				v.progress.Show("Read %d of %d ledgers", done, len(ids))
			}
			return err
		})
	}
	if err := group.Wait(); err != nil || !orphans {
		return findings, err
	}
	found, err := v.findOrphans(ctx)
	add(found)
	return findings, err
}

func (v *verification) checkLedger(ctx context.Context, id int64, read bool) ([]finding, error) {
	// Repair may mend what one step of the reading has found before the last is done.
	kept := map[[2]string]finding{}
	for l := (adminapi.LedgerDetail{}); ; {
		route := fmt.Sprint(ledgersRoute, "/", id)
		if read {
			route += fmt.Sprint("/verify?from=", l.Resume)
		}
		l = adminapi.LedgerDetail{}
		if err := v.node.Get(ctx, route, &l); nodeclient.RefusedWith(err, http.StatusNotFound) {
			return nil, nil // deleted meanwhile
		} else if err != nil {
			return nil, err
		}
		for _, f := range findingsIn(l) {
			kept[[2]string{f.Kind, f.Node}] = f
		}
		if l.Resume == 0 {
			return slices.Collect(maps.Values(kept)), nil
		}
	}
}

func unchecked(node, why string) finding {
	return finding{Kind: "unchecked", Node: node, Detail: "not all its copies could be checked: " + why}
}

func findingsIn(l adminapi.LedgerDetail) (found []finding) {
	note := func(kind, node string, entries []storage.EntryRange, format string) {
		if len(entries) > 0 {
			found = append(found, finding{kind, l.ID, l.Topic, node, entries, fmt.Sprintf(format, storage.RangesText(entries))})
		}
	}
	note("lost", "", l.Lost, "no member has entries %s intact; see `geminga ledgers give-up`")
	if len(l.Members) < l.WantedCopies {
		detail := fmt.Sprintf("it has %d of the %d copies that are wanted", len(l.Members), l.WantedCopies)
		found = append(found, finding{Kind: "under-replicated", Ledger: l.ID, Topic: l.Topic, Detail: detail})
	}
	for _, c := range l.Copies {
		note("damaged", c.Node, c.Damaged, "entries %s could not be read")
		note("missing", c.Node, c.Missing, "it lacks entries %s")
		if c.Error != "" {
			found = append(found, unchecked(c.Node, c.Error))
		}
	}
	return found
}

func (v *verification) findOrphans(ctx context.Context) (found []finding, err error) {
	var o storage.Orphans
	err = v.node.Get(ctx, orphansRoute, &o)
	for _, id := range o.Unreferenced {
		found = append(found, finding{Kind: "orphan-record", Ledger: id, Detail: "no log, cursor or schema refers to it"})
	}
	for _, l := range o.Dangling {
		found = append(found, finding{Kind: "dangling", Ledger: l.Ledger, Detail: "it has no record, yet " + l.Where + " refers to it"})
	}
	for _, l := range o.Stray {
		found = append(found, finding{Kind: "orphan-data", Ledger: l.Ledger, Node: l.Where, Detail: "it is on disk, and has no record"})
	}
	for node, why := range o.Silent {
		found = append(found, unchecked(node, why))
	}
	return found, err
}

func (v *verification) report(out io.Writer, ledgers []adminapi.Ledger, findings []finding) (err error) {
	total := useOf("", ledgers)
	checked := fmt.Sprintf("%s, %s with all copies", words.Plural(total.Ledgers, "ledger", "ledgers"), cli.FormatBytes(total.StoredBytes))
	table := cli.NewColumns(out)
	switch {
	case v.json:
		err = cli.WriteJSON(out, map[string]any{"ledgers": total.Ledgers, "storedBytes": total.StoredBytes, "findings": append([]finding{}, findings...)})
	case len(findings) == 0:
		table.Add("Verified " + checked + ": nothing is wrong.")
	default:
		table.Add("FINDING", "LEDGER", "TOPIC", "NODE", "DETAIL")
		for _, f := range findings {
			ledger := fmt.Sprint(f.Ledger)
			if f.Ledger == 0 {
				ledger = "-"
			}
			table.Add(f.Kind, ledger, shortTopic(f.Topic), cmp.Or(f.Node, "-"), f.Detail)
		}
	}
	if err = cmp.Or(err, table.Flush()); err == nil && len(findings) > 0 {
		err = fmt.Errorf("%s in %s; %s", words.Plural(len(findings), "finding", "findings"), checked, adviceOn(findings))
	}
	return err
}

func adviceOn(findings []finding) string {
	if slices.ContainsFunc(findings, func(f finding) bool { return f.Kind != "unchecked" }) {
		return "see `geminga ledgers show ID`, and verify again once repair has run"
	}
	return "verify again once `geminga status` shows every node up"
}
