package status

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/words"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// These keep the status short when one policy shuts out thousands of namespaces, or a disk takes as many ledgers with it.
const maxProblemsPerKind, maxLosses = 10, 20

func (s *Report) addProblem(format string, args ...any) {
	s.Problems = append(s.Problems, fmt.Sprintf(format, args...))
}

// addProblems adds the first few of a kind, and counts the others in the format rest.
func (s *Report) addProblems(problems []string, rest string) {
	s.Problems = append(s.Problems, words.Abridged(problems, maxProblemsPerKind, rest)...)
}

// evaluate adds the problems that the collected figures show, and sets Healthy.
func (s *Report) evaluate(maxLag time.Duration) {
	for _, n := range s.Nodes {
		if !n.Alive {
			s.addProblem("node %s is down", n.Name)
		}
	}
	s.checkLedgerCopies()
	var linked []string
	for _, r := range s.Regions {
		switch {
		case r.State == "local":
			if r.Retired {
				s.addProblem("%s has been retired: the other regions take nothing from it", r.Name)
			}
			if r.BacklogPartial {
				s.addProblem("some topics are between owners, and are not counted")
			}
		case !r.Retired:
			s.checkPeer(r, maxLag)
			if r.State == "up" {
				linked = append(linked, r.Name)
			}
		}
	}
	// A region that this one cannot reach either has been reported already.
	for _, l := range s.RemoteLinks {
		if !l.Up && slices.Contains(linked, l.From) && slices.Contains(linked, l.To) {
			s.addProblem("the link from %s to %s is down: %s", l.From, l.To, l.Problem)
		}
	}
	s.Healthy = len(s.Problems) == 0
}

func (s *Report) checkLedgerCopies() {
	ledgers := func(count int) string { return words.Plural(count, "ledger", "ledgers") }
	if s.copies.Degraded > 0 {
		s.addProblem("a copy of %s is on a node that is down or was emptied; stop no other node", ledgers(s.copies.Degraded))
	}
	if s.copies.TooFewMembers > 0 {
		s.addProblem("there are fewer copies than are wanted of %s; stop no node until repair has made more", ledgers(s.copies.TooFewMembers))
	}
	for _, n := range s.Nodes {
		if count := s.copies.Incomplete[n.Name]; count > 0 {
			s.addProblem("node %s lacks entries of %s; if that lasts, run `geminga ledgers verify`", n.Name, ledgers(count))
		}
		if n.Alive && slices.Contains(s.copies.Silent, n.Name) {
			s.addProblem("node %s does not say which copies it has", n.Name)
		}
	}
}

func (s *Report) checkPeer(r adminapi.Region, maxLag time.Duration) {
	switch {
	case r.State != "up":
		s.addProblem("the link to %s is down: %s", r.Name, r.Problem)
	case r.Waiting != "":
		s.addProblem("%s to %s: %s", words.Plural(r.TopicsWaiting, "stream waits", "streams wait"), r.Name, r.Waiting)
	}
	if r.Missing != "" {
		s.addProblem("%s", r.Missing)
	}
	if ageExceeds(r.OldestAgeMillis, maxLag) {
		s.addProblem("%s is %s behind", r.Name, words.Age(*r.OldestAgeMillis))
	}
	if ageExceeds(r.AcksAgeMillis, maxLag) {
		s.addProblem("acks last synced to %s %s ago", r.Name, words.Age(*r.AcksAgeMillis))
	}
	// A consumer would not get these after a failover, and replication will not restore them.
	if r.LostBacklog > 0 {
		s.addProblem("%s has dropped %s that replicated subscriptions here have yet to ack: consume or skip them here before a failover", r.Name, words.Plural(r.LostBacklog, "entry", "entries"))
	}
}

// ageExceeds reports whether an age is known and over a limit.
func ageExceeds(millis *int64, limit time.Duration) bool {
	return millis != nil && time.Duration(*millis)*time.Millisecond > limit
}

// checkMoves reports the moved namespaces whose clients no region serves.
func (s *Report) checkMoves() {
	var problems []string
	for _, summary := range s.Failovers {
		problems = append(problems, summary.Problems...)
	}
	s.addProblems(problems, "problems with the failover of namespaces: %d more")
}

// brokerProblems looks twice if it finds any. Policies and deletes arrive in steps, and a topic may refuse producers
// between two of those.
func (r *Reporter) brokerProblems(ctx context.Context) []string {
	if found := r.Topics.Problems(ctx); len(found) == 0 || !tasks.Sleep(ctx, settleTime) {
		return found
	}
	return r.Topics.Problems(ctx)
}

func (r *Reporter) lossProblems(ctx context.Context) (problems []string) {
	lost, notices, err := r.Losses.Survey(ctx)
	for _, l := range lost {
		problems = append(problems, describeLoss(l))
	}
	for _, name := range slices.SortedFunc(maps.Keys(notices), func(a, b names.Topic) int { return cmp.Compare(a.String(), b.String()) }) {
		problems = append(problems, fmt.Sprintf("topic %s: %s; %s clears this", name, strings.Join(notices[name], "; "), giveUpCommand(name.String())))
	}
	problems = words.Abridged(problems, maxLosses, "ledgers that have entries with no sound copy: %d more; `geminga ledgers verify` lists them")
	if err != nil {
		problems = append(problems, fmt.Sprintf("some ledgers may have lost entries, and could not be looked into: %v", err))
	}
	return problems
}

func giveUpCommand(topic string) string {
	return "`geminga ledgers give-up " + strings.TrimPrefix(topic, "persistent://") + "`"
}

func describeLoss(l adminapi.LostLedger) string {
	what := fmt.Sprint("ledger ", l.Ledger)
	switch {
	case l.Cursor != "":
		what += fmt.Sprintf(" (cursor %s)", l.Cursor)
	case l.Component != "managed-ledger":
		what += " (" + l.Component + ")"
	}
	switch l.Count {
	case 0:
		what = "the end of " + what
	case 1:
		what = fmt.Sprintf("entry %d of %s", l.Entries[0][0], what)
	default:
		what = fmt.Sprintf("%d entries (%s) of %s", l.Count, storage.RangesText(l.Entries), what)
	}
	if len(l.UnreachableNodes) > 0 {
		return fmt.Sprintf("topic %s: no sound copy of %s is within reach; bring back node %s, or else see %s",
			l.Topic, what, strings.Join(l.UnreachableNodes, ", "), giveUpCommand(l.Topic))
	}
	return fmt.Sprintf("topic %s: no sound copy of %s is left here; unless another region gives it back, see %s", l.Topic, what, giveUpCommand(l.Topic))
}

// lackingNodes finds the namespaces whose isolation, affinity or persistence policy leaves them without the nodes to
// serve them, and counts them by the role that they lack. It asks no other node, and leaves out what the whole region
// lacks, which is reported as such.
func lackingNodes(o registry.Options) (problems []string, byRole map[string]float64) {
	byRole = map[string]float64{"broker": 0, "bookie": 0}
	brokers, regionWritable := o.Node.LiveBrokerNames(), o.Storage.Writable() == nil
	for _, n := range o.Catalog.Namespaces.Of(o.Catalog.Tenants.Names()) {
		if !n.ServedIn(o.Node.Region()) {
			continue
		}
		isolation := o.Catalog.Isolation.Of(n.Name)
		if !slices.ContainsFunc(brokers, func(node string) bool { return isolation.MayOwn(node, brokers) }) {
			problems = append(problems, fmt.Sprintf("the isolation policies allow namespace %s no broker that is up", n.Name))
			byRole["broker"]++
		}
		placement := rules.Placement(o.Catalog.Defaults.Inherited(n.Name), isolation)
		if !regionWritable || placement.Bookies == nil && placement.AckQuorum == 0 {
			continue
		}
		if err := o.Storage.WritableUnder(placement); err != nil {
			problems = append(problems, fmt.Sprintf("messages of namespace %s cannot be stored: %v", n.Name, err))
			byRole["bookie"]++
		}
	}
	return problems, byRole
}

func unusableIssuers(catalog *policy.Catalog) (problems []string) {
	for _, name := range catalog.Tenants.Names() {
		if t, _ := catalog.Tenants.Get(name); t.Issuer != nil && t.Issuer.LacksAudience() {
			problems = append(problems, fmt.Sprintf("the tokens of tenant %s are refused: set its issuer again, with an audience beside jwksUrl", name))
		}
	}
	return problems
}

var (
	lackingDesc = prometheus.NewDesc("geminga_namespaces_lacking_nodes",
		"Namespaces whose isolation, affinity or persistence policy leaves them no broker that is up, or too few bookies.", []string{"role"}, nil)
	issuersDesc = prometheus.NewDesc("geminga_tenant_issuers_without_audience",
		"Tenants whose issuer has a jwksUrl and no audience, so that its tokens are refused.", nil, nil)
)

// PolicyCollector counts the namespaces and tenants whose policies shut their clients out.
func PolicyCollector(o registry.Options) prometheus.CollectorFunc {
	return func(out chan<- prometheus.Metric) {
		_, byRole := lackingNodes(o)
		for role, count := range byRole {
			out <- prometheus.MustNewConstMetric(lackingDesc, prometheus.GaugeValue, count, role)
		}
		out <- prometheus.MustNewConstMetric(issuersDesc, prometheus.GaugeValue, float64(len(unusableIssuers(o.Catalog))))
	}
}
