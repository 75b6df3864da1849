package failover

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/prom"
	"github.com/geminga-mq/geminga/policy"
)

// Summaries returns one for each namespace that has had a move or has a home, by name. It asks no other node.
func (s *Service) Summaries() (all []adminapi.FailoverSummary) {
	states, terms := s.Catalog.Failovers.All(), s.Catalog.Terms.All()
	for name := range terms {
		states[name] = s.Catalog.Failovers.Get(name)
	}
	byName := func(a, b names.Namespace) int { return strings.Compare(a.String(), b.String()) }
	for _, name := range slices.SortedFunc(maps.Keys(states), byName) {
		state := states[name]
		summary := adminapi.FailoverSummary{Namespace: name.String(), Home: state.Home(s.Node.Region()), Last: state.LastMove, Waiting: state.Handover != nil}
		if state.LastMove != nil {
			summary.Why = state.LastMove.DescribeCause()
		}
		if state.Handover != nil {
			summary.AddProblem("the clients of namespace %s wait while it is moved from %s to %s", name, state.Handover.From, state.Handover.To)
		}
		if term, automatic := terms[name]; automatic {
			s.checkHome(&summary, name, term)
		}
		all = append(all, summary)
	}
	return all
}

func (s *Service) checkHome(summary *adminapi.FailoverSummary, name names.Namespace, term policy.Term) {
	lease := s.Leases.Status(name)
	summary.Automatic = true
	summary.MajorityLost = lease.CutOff
	summary.HomeSilent = lease.Majority && !lease.HomeAnswers
	// A new policy, or a move on the other side of a cut, may have chosen another home and left no report.
	if last := summary.Last; last != nil && last.Stage == policy.Done && last.To != term.Home {
		summary.Why += "; overruled in favour of " + term.Home
	}
	if term.TiedWith != "" {
		summary.Why += fmt.Sprintf("; %s and %s both started term %d, and %[1]s comes first in policy autoFailover", term.Home, term.TiedWith, term.Number)
	}
	lost := fmt.Sprintf("%s reaches no majority of the regions (only %v of %v)", s.Node.Region(), lease.Reachable, lease.Voters)
	switch {
	case lease.CutOff && lease.Forced:
		summary.AddProblem("%s, so namespace %s cannot fail over: %s serves it on an operator's word", lost, name, term.Home)
	case lease.CutOff:
		survivor := s.Node.Region()
		if !slices.Contains(term.Regions, survivor) { // it only votes
			survivor = "REGION"
		}
		summary.AddProblem("%s, so namespace %s is not served here: if the others are gone, run `geminga failover %s --from %s --to %s --force`",
			lost, name, name, term.Home, survivor)
	case summary.HomeSilent:
		summary.AddProblem("%s, the home of namespace %s, does not answer, and no standby has taken over", term.Home, name)
	}
	if voters := s.Catalog.Regions.Voters(); len(voters) < policy.MinVotingRegions {
		summary.Unprotected = true
		summary.AddProblem("namespace %s cannot fail over, and losing any region stops it, since only %v are left to vote: add a region, or remove its policy autoFailover", name, voters)
	} else if !slices.ContainsFunc(term.Regions, func(region string) bool { return region != term.Home && !s.Catalog.Regions.Retired(region) }) {
		summary.Unprotected = true
		summary.AddProblem("namespace %s has no standby left: set its policy autoFailover again", name)
	}
}

var (
	descs prom.Descs

	lastMoveDesc = descs.New("geminga_failover_last_move_timestamp_seconds",
		"When a namespace's latest move was asked for, decided or called off. Its cause is planned, forced or automatic.", "namespace", "from", "to", "stage", "cause")
	waitingDesc = descs.New("geminga_failover_clients_waiting",
		"1 while a namespace's clients wait to be handed over to another region.", "namespace")
	majorityDesc = descs.New("geminga_failover_majority_lost",
		"1 while this region reaches no majority of the regions, for a namespace with the policy autoFailover.", "namespace")
	homeDesc = descs.New("geminga_failover_home_silent",
		"1 while a majority of the regions is within reach, and none of them hears from a namespace's home.", "namespace")
	unprotectedDesc = descs.New("geminga_failover_unprotected",
		"1 while a namespace with the policy autoFailover has no standby left, or fewer than three regions to vote.", "namespace")
)

func (*Service) Describe(out chan<- *prometheus.Desc) { descs.Describe(out) }

func (s *Service) Collect(out chan<- prometheus.Metric) {
	for _, summary := range s.Summaries() {
		flag := func(desc *prometheus.Desc, set bool) {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, prom.OneIf(set), summary.Namespace)
		}
		flag(waitingDesc, summary.Waiting)
		if summary.Automatic {
			flag(majorityDesc, summary.MajorityLost)
			flag(homeDesc, summary.HomeSilent)
			flag(unprotectedDesc, summary.Unprotected)
		}
		if last := summary.Last; last != nil {
			out <- prometheus.MustNewConstMetric(lastMoveDesc, prometheus.GaugeValue, float64(last.Time.Unix()),
				summary.Namespace, last.From, last.To, string(last.Stage), last.Kind())
		}
	}
}
