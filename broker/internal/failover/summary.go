package failover

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/prom"
	"github.com/geminga-mq/geminga/policy"
)

// Summary tells an operator where a namespace's clients are, and why.
type Summary struct {
	Namespace string `json:"namespace"`
	// Home is the region that serves the clients who ask this one.
	Home string             `json:"home"`
	Last *policy.MoveReport `json:"last,omitempty"`
	// Why is the cause of the last move, in words.
	Why     string `json:"why,omitempty"`
	Waiting bool   `json:"waiting,omitempty"` // the clients are being handed over

	// Automatic says that the namespace has the policy autoFailover, which the rest is about.
	Automatic    bool `json:"automatic,omitempty"`
	MajorityLost bool `json:"majorityLost,omitempty"`
	HomeSilent   bool `json:"homeSilent,omitempty"`
	Unprotected  bool `json:"unprotected,omitempty"` // no region could take over from the home

	Problems []string `json:"-"`
}

// Summaries returns one for each namespace that has had a move or has a home, by name. It asks no other node.
func (s *Service) Summaries() (all []Summary) {
	states, terms := s.Catalog.Failovers.All(), s.Catalog.Terms.All()
	for name := range terms {
		states[name] = s.Catalog.Failovers.Get(name)
	}
	byName := func(a, b names.Namespace) int { return strings.Compare(a.String(), b.String()) }
	for _, name := range slices.SortedFunc(maps.Keys(states), byName) {
		state := states[name]
		summary := Summary{Namespace: name.String(), Home: state.Home(s.Node.Region()), Last: state.LastMove, Waiting: state.Handover != nil}
		if state.LastMove != nil {
			summary.Why = state.LastMove.DescribeCause()
		}
		if state.Handover != nil {
			summary.addProblem("the clients of namespace %s wait while it is moved from %s to %s", name, state.Handover.From, state.Handover.To)
		}
		if term, automatic := terms[name]; automatic {
			s.checkHome(&summary, name, term)
		}
		all = append(all, summary)
	}
	return all
}

func (s *Service) checkHome(summary *Summary, name names.Namespace, term policy.Term) {
	lease, _ := s.Leases.Status(name)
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
		summary.addProblem("%s, so namespace %s cannot fail over: %s serves it on an operator's word", lost, name, term.Home)
	case lease.CutOff:
		summary.addProblem("%s, so namespace %s is not served here: if the others are gone, run `geminga failover %s --from %s --to %s --force`",
			lost, name, name, term.Home, s.survivor(term))
	case summary.HomeSilent:
		summary.addProblem("%s, the home of namespace %s, does not answer, and no standby has taken over", term.Home, name)
	}
	if voters := s.Catalog.Regions.Voters(); len(voters) < policy.MinVotingRegions {
		summary.Unprotected = true
		summary.addProblem("namespace %s cannot fail over, and losing any region stops it, since only %v are left to vote: add a region, or remove its policy autoFailover", name, voters)
	} else if !slices.ContainsFunc(term.Regions, func(region string) bool { return region != term.Home && !s.Catalog.Regions.Retired(region) }) {
		summary.Unprotected = true
		summary.addProblem("namespace %s has no standby left: set its policy autoFailover again", name)
	}
}

// survivor names this region as the target of a forced move, unless it only votes.
func (s *Service) survivor(term policy.Term) string {
	if slices.Contains(term.Regions, s.Node.Region()) {
		return s.Node.Region()
	}
	return "REGION"
}

func (s *Summary) addProblem(format string, args ...any) {
	s.Problems = append(s.Problems, fmt.Sprintf(format, args...))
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
