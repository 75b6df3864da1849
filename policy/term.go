package policy

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/errcode"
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
	// TiedWith is a region that started a term of the same number during a cut, and lost by being later on the list.
	TiedWith string
	// Regions and After are the policy's.
	Regions []string
	After   time.Duration
	// Voters are the deployment's regions as they last all agreed on them.
	Voters []string
}

// termOf finds the region on the policy's list that has the highest term, and the first of those if there are several.
func termOf(r record.Record) Term {
	p := record.Value[*AutoFailover](r, autoFailoverPolicy)
	if p == nil || len(p.Regions) == 0 {
		return Term{}
	}
	t := Term{Home: p.Regions[0], Regions: p.Regions, After: p.After(), Voters: record.Value[[]string](r, votersField)}
	for _, region := range p.Regions {
		if number := r.Counts[termPrefix+region]; number > t.Number {
			t.Number, t.Home, t.TiedWith = number, region, ""
		} else if number == t.Number && number > 0 {
			t.TiedWith = region
		}
	}
	t.Forced = r.Counts[forcedPrefix+t.Home] == t.Number && r.Counts[confirmedPrefix+t.Home] < t.Number
	return t
}

// Terms keeps the home of each namespace that has the policy autoFailover. Every change of home starts a higher term.
type Terms struct {
	store   *store
	regions *Regions
}

// IsWitnessFor reports whether this region only votes on a namespace's home: the namespace has the policy
// autoFailover, and is not served here.
func (ts *Terms) IsWitnessFor(name names.Namespace) bool {
	r, _ := ts.store.find(namespacePath(name))
	t := termOf(r)
	return t.Home != "" && t.Home != ts.store.region && !ts.store.regionsIn(name, r).ServedIn(ts.store.region)
}

// All returns the current term of each namespace with the policy autoFailover. A term's Regions leave out the
// standbys that do not serve the namespace.
func (ts *Terms) All() map[names.Namespace]Term {
	all := map[names.Namespace]Term{}
	for name, r := range ts.store.namespacesWith(autoFailoverPolicy) {
		if t := termOf(r); t.Home != "" {
			n := ts.store.regionsIn(name, r)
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

// Change makes many changes in each write to the store.
func (ts *Terms) Change(ctx context.Context, changes []TermChange) error {
	for batch := range slices.Chunk(changes, termsPerCommit) {
		err := ts.store.Update(ctx, func() (changed []record.Record, err error) {
			for _, change := range batch {
				r, _ := ts.store.find(namespacePath(change.Namespace))
				switch t := termOf(r); {
				case t.Home == "" || t.Number != change.Term:
				case change.TakeOver && t.Home != ts.store.region:
					reason := fmt.Sprintf("a majority of the regions had not heard from %s for %v", t.Home, t.After)
					if ts.regions.Retired(t.Home) {
						reason = t.Home + " was retired"
					}
					changed = append(changed, ts.withAutomaticMove(r, Move{From: t.Home, To: ts.store.region}, reason))
				case change.Confirm && t.Home == ts.store.region:
					changed = append(changed, withCount(r, confirmedPrefix+t.Home, t.Number))
				case change.Voters != nil:
					changed = append(changed, ts.store.setChangedFields(r, fields{votersField: change.Voters}))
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
func (ts *Terms) withAutomaticMove(r record.Record, m Move, reason string) record.Record {
	f := Failover{Forced: true, LastTarget: m.To, LastMove: newMoveReport(ts.store.region, m, Done, MoveCause{Automatic: true, Reason: reason})}
	f.LastMove.Forced = true
	return ts.store.setFields(startTerm(r, m.To), fields{failoverField: f})
}

// startTerm gives a region a term higher than every other in the record.
func startTerm(r record.Record, home string) record.Record {
	return withCount(r, termPrefix+home, highest(countsUnder(r, termPrefix))+1)
}

func highest(counts map[string]int) (most int) {
	for _, count := range counts {
		most = max(most, count)
	}
	return most
}

func withCount(r record.Record, name string, count int) record.Record {
	r.Counts = record.WithEntry(maps.Clone(r.Counts), name, count)
	return r
}

// withTerm records the term that a move starts. Forcing a term also resets the voters to the current regions, so that
// an operator can recover when most of the former voters are gone for good.
func (ts *Terms) withTerm(r record.Record, t Term) record.Record {
	r = startTerm(r, t.Home)
	if t.Forced {
		r = ts.store.setChangedFields(withCount(r, forcedPrefix+t.Home, r.Counts[termPrefix+t.Home]), fields{votersField: ts.regions.Voters()})
	}
	return r
}

// KeepsHomeUnder reports whether the home stays when the policy is given a list of regions. Neither list may be empty.
func (t Term) KeepsHomeUnder(regions []string) bool {
	return t.Home == regions[0] || t.Regions[0] == regions[0] && slices.Contains(regions, t.Home)
}

// applyAutoFailoverChange makes the first region of a new policy's list the home, unless that region was first before
// too. So writing the same policy again, as deployment tools do, does not move a namespace back after a failover.
func (ts *Terms) applyAutoFailoverChange(before Term, r record.Record) record.Record {
	now := termOf(r)
	switch {
	case now.Home == "":
		return r
	case before.Home == "":
		r = ts.store.setChangedFields(startTerm(r, now.Regions[0]), fields{votersField: ts.regions.Voters()})
		if f := record.Value[Failover](r, failoverField); len(f.Redirects) > 0 {
			f.Redirects = nil // they would hold again once the policy is removed
			r = ts.store.setFields(r, fields{failoverField: f})
		}
		return r
	case before.KeepsHomeUnder(now.Regions):
		if now.Home != before.Home { // a region that is back on the list had a later term
			r = startTerm(r, before.Home)
		}
		return r
	}
	return ts.withAutomaticMove(r, Move{From: before.Home, To: now.Regions[0]}, "the policy autoFailover was given another home")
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
		f.setStage(Cancelled)
	}
}

// checkTarget refuses a move to a region that may not be the home.
func (f Failover) checkTarget(name names.Namespace, m Move) error {
	return require(len(f.Term.Regions) == 0 || slices.Contains(f.Term.Regions, m.To),
		"the policy autoFailover of namespace %s names %v: add %s to it first", name, f.Term.Regions, m.To)
}

const (
	// Below this, an election or a lost packet would move a namespace.
	minAfterSeconds = 2
	maxAfterSeconds = 3600
)

// MinVotingRegions is what [AutoFailover] needs: of two regions that are cut apart, neither can tell whether the other is lost.
const MinVotingRegions = 3

// AutoFailover has one region at a time serve a namespace, and a majority of the regions replace it when it is lost.
type AutoFailover struct {
	// Regions are the first home and then its standbys, in the order in which they are tried.
	Regions []string `json:"regions"`
	// AfterSeconds is how long the home may be silent.
	AfterSeconds int `json:"afterSeconds"`
}

func (p AutoFailover) After() time.Duration { return time.Duration(p.AfterSeconds) * time.Second }

// check validates the policy by itself, without reading the catalog.
func (p AutoFailover) check() error {
	return cmp.Or(
		checkStringList("regions", p.Regions),
		require(len(p.Regions) >= 2, "autoFailover needs at least two regions, the home and then its standbys, and was given %d", len(p.Regions)),
		require(len(sortedSet(p.Regions)) == len(p.Regions), "autoFailover names a region twice: %.255v", p.Regions),
		require(p.AfterSeconds >= minAfterSeconds && p.AfterSeconds <= maxAfterSeconds,
			"afterSeconds of autoFailover must be from %d to %d, not %d", minAfterSeconds, maxAfterSeconds, p.AfterSeconds))
}

// checkAutoFailover validates a new policy against the deployment's regions and the namespace's replication list.
func (ts *Terms) checkAutoFailover(n Namespace) error {
	if n.AutoFailover == nil {
		return nil
	}
	if voting := ts.regions.Voters(); len(voting) < MinVotingRegions {
		return errcode.Invalid.Errorf("autoFailover needs at least three regions, since a majority must agree that the home is lost, and this deployment has %v: "+
			"add a region, which need not serve the namespace", voting)
	}
	for _, region := range n.AutoFailover.Regions {
		if _, err := ts.store.find(regionPath(region)); err != nil {
			return errcode.Invalid.Errorf("autoFailover names region %.255q, which does not exist: the regions are %v", region, ts.regions.Names())
		}
		if ts.regions.Retired(region) {
			return errcode.Invalid.Errorf("autoFailover names region %s, which has been retired", region)
		}
	}
	return n.checkStandbys()
}

// checkStandbys requires every region that may become the home to be on the replication list, so that it has the
// namespace's messages when it takes over.
func (n Namespace) checkStandbys() error {
	if n.AutoFailover == nil {
		return nil
	}
	for _, region := range n.AutoFailover.Regions {
		if !slices.Contains(n.Replication, region) {
			return errcode.Invalid.Errorf("region %s must be on the replication list of namespace %s for as long as its policy autoFailover names it", region, n.Name)
		}
	}
	return nil
}
