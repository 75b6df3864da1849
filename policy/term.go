package policy

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// Terms are counts, which merge to the larger, so no clock decides which region is a namespace's home.
const (
	termPrefix      = "term/"      // + region: the last term in which it was the home
	forcedPrefix    = "forced/"    // + region: the last term that an operator forced on it
	confirmedPrefix = "confirmed/" // + region: the last forced term that a majority then voted for
	votersField     = "voters"

	termsPerCommit = 90
)

// Term is the time in which one region is the home of a namespace that has the policy autoFailover.
type Term struct {
	Number int
	// Home is empty if the namespace lacks the policy.
	Home string
	// Forced says that an operator forced this term, and no majority has voted for it yet. The home serves without
	// votes until then.
	Forced bool
	// Regions and After are the policy's.
	Regions []string
	After   time.Duration
	// Voters are the deployment's regions as they last all agreed on them.
	Voters []string
}

// termOf finds the region on the policy's list that has the highest term, or else the first.
func termOf(r record.Record) Term {
	p := record.Value[*AutoFailover](r, AutoFailoverPolicy)
	if p == nil || len(p.Regions) == 0 {
		return Term{}
	}
	t := Term{Home: p.Regions[0], Regions: p.Regions, After: p.After(), Voters: record.Value[[]string](r, votersField)}
	for _, region := range p.Regions {
		if number := r.Counts[termPrefix+region]; number > t.Number {
			t.Number, t.Home = number, region
		}
	}
	t.Forced = r.Counts[forcedPrefix+t.Home] == t.Number && r.Counts[confirmedPrefix+t.Home] < t.Number
	return t
}

// IsWitnessFor reports whether this region only votes on a namespace's home: the namespace has the policy
// autoFailover, and is not served here.
func (c *Catalog) IsWitnessFor(name names.Namespace) bool {
	r, _ := c.findNamespace(name)
	t := termOf(r)
	return t.Home != "" && t.Home != c.region && !c.namespaceOf(name, r).ServedIn(c.region)
}

// Voters returns the regions that vote on homes, sorted: all that have not been retired.
func (c *Catalog) Voters() []string { return c.withoutRetired(c.Regions()) }

// Revision differs after any change that this node's reads can see.
func (c *Catalog) Revision() int64 { return c.records.Revision() }

// Terms returns the current term of each namespace with the policy autoFailover. A term's Regions leave out the
// standbys that do not serve the namespace.
func (c *Catalog) Terms() map[names.Namespace]Term {
	all := map[names.Namespace]Term{}
	for _, r := range c.records.Scan(namespacePrefix) {
		name, err := names.ParseNamespace(strings.TrimPrefix(r.Key, namespacePrefix))
		if err != nil || r.Fields[AutoFailoverPolicy].Value == nil {
			continue
		}
		r, _ = c.findNamespace(name) // an ancestor may have been deleted
		if t := termOf(r); t.Home != "" {
			tenant, _ := c.findTenant(name.Tenant)
			n := Namespace{
				Regions: record.Value[[]string](r, "regions"), Replication: record.Value[[]string](r, "replication"),
				tenantRegions: record.Value[[]string](tenant, "regions"),
			}
			t.Regions = slices.DeleteFunc(t.Regions, func(region string) bool { return region != t.Home && !n.ServedIn(region) })
			all[name] = t
		}
	}
	return all
}

// TermChange is a change to a namespace's term that the regions' votes allow this region to make.
type TermChange struct {
	Namespace names.Namespace
	// Term is the one in which they voted. If it is over, nothing is changed.
	Term int
	// TakeOver makes this region the home, by a forced move. Confirm ends Term.Forced. Voters, if any, replace the term's.
	TakeOver, Confirm bool
	Voters            []string
}

// ChangeTerms makes many changes in each write to the store.
func (c *Catalog) ChangeTerms(ctx context.Context, changes []TermChange) error {
	for batch := range slices.Chunk(changes, termsPerCommit) {
		err := c.records.Update(ctx, func() (changed []record.Record, err error) {
			for _, change := range batch {
				r, _ := c.findNamespace(change.Namespace)
				switch t := termOf(r); {
				case t.Home == "" || t.Number != change.Term:
				case change.TakeOver && t.Home != c.region:
					reason := fmt.Sprintf("a majority of the regions had not heard from %s for %v", t.Home, t.After)
					if c.Retired(t.Home) {
						reason = t.Home + " was retired"
					}
					changed = append(changed, c.withAutomaticMove(r, Move{From: t.Home, To: c.region}, reason))
				case change.Confirm && t.Home == c.region:
					changed = append(changed, withCount(r, confirmedPrefix+t.Home, t.Number))
				case change.Voters != nil:
					changed = append(changed, c.setChangedFields(r, fields{votersField: change.Voters}))
				}
			}
			return changed, nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// withAutomaticMove starts a term in the move's target with no hand-over. Unlike a term that an operator forces, it
// serves only with a majority's votes.
func (c *Catalog) withAutomaticMove(r record.Record, m Move, reason string) record.Record {
	f := Failover{Forced: true, LastTarget: m.To, LastMove: c.newMoveReport(m, Done, MoveCause{Automatic: true, Reason: reason})}
	f.LastMove.Forced = true
	return c.setFields(startTerm(r, m.To), fields{failoverField: f})
}

// startTerm gives a region a term higher than every other in the record.
func startTerm(r record.Record, home string) record.Record {
	last := 0
	for name, number := range r.Counts {
		if strings.HasPrefix(name, termPrefix) {
			last = max(last, number)
		}
	}
	return withCount(r, termPrefix+home, last+1)
}

func withCount(r record.Record, name string, count int) record.Record {
	counts := map[string]int{}
	maps.Copy(counts, r.Counts)
	counts[name] = count
	r.Counts = counts
	return r
}

// withTerm records the term that a move starts. Forcing a term also resets the voters to the current regions, so that
// an operator can recover when most of the former voters are gone for good.
func (c *Catalog) withTerm(r record.Record, t Term) record.Record {
	r = startTerm(r, t.Home)
	if t.Forced {
		r = c.setChangedFields(withCount(r, forcedPrefix+t.Home, r.Counts[termPrefix+t.Home]), fields{votersField: c.Voters()})
	}
	return r
}

// KeepsHomeUnder reports whether the home stays when the policy is given a list of regions. Neither list may be empty.
func (t Term) KeepsHomeUnder(regions []string) bool {
	return t.Home == regions[0] || t.Regions[0] == regions[0] && slices.Contains(regions, t.Home)
}

// applyAutoFailoverChange makes the first region of a new policy's list the home, unless that region was first before
// too. So writing the same policy again, as deployment tools do, does not move a namespace back after a failover.
func (c *Catalog) applyAutoFailoverChange(before Term, r record.Record) record.Record {
	now := termOf(r)
	switch {
	case now.Home == "":
		return r
	case before.Home == "":
		r = c.setChangedFields(startTerm(r, now.Regions[0]), fields{votersField: c.Voters()})
		if f := record.Value[Failover](r, failoverField); len(f.Redirects) > 0 {
			f.Redirects = nil // they would hold again once the policy is removed
			r = c.setFields(r, fields{failoverField: f})
		}
		return r
	case before.KeepsHomeUnder(now.Regions):
		if now.Home != before.Home { // a region that is back on the list had a later term
			r = startTerm(r, before.Home)
		}
		return r
	}
	return c.withAutomaticMove(r, Move{From: before.Home, To: now.Regions[0]}, "the policy autoFailover was given another home")
}

// applyTerm derives a namespace's redirects from its term, which takes precedence over the stored ones.
func (f *Failover) applyTerm(t Term) {
	f.Term = t
	if t.Home == "" {
		return
	}
	f.Redirects = map[string]string{}
	for _, region := range t.Regions[:slices.Index(t.Regions, t.Home)] {
		f.Redirects[region] = t.Home
	}
	// A home that was cut off may have begun a move after it was replaced.
	if m := f.UnfinishedMove(); m != nil && m.From != t.Home {
		f.Handover = nil
		f.LastMove = f.LastMove.withStage(Cancelled)
	}
}

// checkTarget refuses a move to a region that may not be the home.
func (f Failover) checkTarget(name names.Namespace, m Move) error {
	return require(len(f.Term.Regions) == 0 || slices.Contains(f.Term.Regions, m.To),
		"the policy autoFailover of namespace %s names %v: add %s to it first", name, f.Term.Regions, m.To)
}
