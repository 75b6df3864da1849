package lease

import (
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// regionState is what this broker has heard of a region. Its times are those at which the requests were sent, so a
// reply that has waited in a queue, or for the end of a pause, is not taken for a sign of life.
type regionState struct {
	// answered is the last request that was answered by a broker with a fresh view of its metadata. hadQuorum is the
	// last for which that broker also reached a majority, and so could have served.
	answered, hadQuorum Time
	contacts            []string
}

func (m *Machine) region(name string) *regionState {
	if m.regions[name] == nil {
		m.regions[name] = &regionState{answered: never, hadQuorum: never}
	}
	return m.regions[name]
}

func (m *Machine) recordReply(from Address, reply *Reply) {
	if last := m.replies[from]; last != nil && last.Sent > reply.Sent {
		return
	}
	m.replies[from] = reply
	r := m.region(from.Region)
	if reply.Age > staleAfter && m.disabledRule != stopWithoutMetadata {
		// It may be cut off from the rest of its region, but it knows who they are.
		if len(r.contacts) == 0 {
			r.contacts = reply.Contacts
		}
		return
	}
	// A read that is overdue may be the first that never ends.
	alive := reply.Sent
	if m.disabledRule != stopWithoutMetadata {
		alive -= max(0, reply.Age-2*Interval)
	}
	r.answered, r.contacts = max(r.answered, alive), reply.Contacts
	if reply.Silent != nil {
		r.hadQuorum = max(r.hadQuorum, alive)
	}
}

func (m *Machine) reaches(now Time, name string) bool {
	r := m.regions[name]
	return r != nil && now-r.answered <= reachFor
}

func (m *Machine) updateQuorumTimes(now Time) {
	since := func(start *Time, holds bool) {
		if !holds {
			*start = never
		} else if *start == never {
			*start = now
		}
	}
	since(&m.reachSince, majorityOf(m.view.Regions, func(name string) bool { return m.reaches(now, name) }))
	since(&m.agreedSince, !slices.ContainsFunc(m.view.Regions, func(name string) bool {
		return !m.regionConfirms(now, name, func(r *Reply) bool { return slices.Equal(r.Regions, m.view.Regions) })
	}))
}

// silences counts only the time in which this broker could have heard, so that the end of its own outage moves nothing.
func (m *Machine) silences(now Time) map[string]time.Duration {
	if m.reachSince == never {
		return nil
	}
	silent := map[string]time.Duration{}
	for _, name := range m.view.Regions {
		if name != m.self.Region {
			silent[name] = now - max(m.region(name).hadQuorum, m.reachSince)
		}
	}
	return silent
}

// regionConfirms reports whether a region has just answered, and each of its brokers that could serve agrees.
func (m *Machine) regionConfirms(now Time, name string, agrees func(*Reply) bool) (answered bool) {
	for from, reply := range m.replies {
		if from.Region == name && now-reply.Sent <= freshFor && reply.Age <= staleAfter && reply.Silent != nil {
			if !agrees(reply) {
				return false
			}
			answered = true
		}
	}
	return answered
}

// Decisions returns the changes that the catalog is to take. Each is returned again until the view has it.
func (m *Machine) Decisions(now Time) (all []policy.TermChange) {
	m.updateQuorumTimes(now)
	if !m.viewIsFresh(now) {
		return nil
	}
	type question struct {
		voter, suspect string
		after          time.Duration
	}
	answers := map[question]bool{} // most namespaces ask the same
	lost := func(n *namespaceState, suspect string) bool {
		findsSilent := func(voter string) bool {
			q := question{voter, suspect, n.After}
			if _, known := answers[q]; !known {
				answers[q] = m.regionConfirms(now, voter, func(r *Reply) bool { return r.Silent[suspect] >= n.After })
			}
			return answers[q]
		}
		return !slices.Contains(m.view.Regions, suspect) || m.majority(n.Term, findsSilent) ||
			m.disabledRule == needMajorityToMove && findsSilent(m.self.Region)
	}
	for name, n := range m.namespaces {
		d := policy.TermChange{Term: n.Number}
		switch home := n.Home == m.self.Region; {
		case !home && m.isSuccessor(now, n, lost):
			d.TakeOver = true
		// Votes from before the move was forced may be those of the majority that has just been lost.
		case home && n.Forced && m.votedUntil(n) > max(now, n.termSince+n.lease()):
			d.Confirm = true
		case home && m.mayChangeVoters(now, n):
			d.Voters = m.view.Regions
		default:
			continue
		}
		d.Namespace, _ = names.ParseNamespace(name) // it came from the catalog
		all = append(all, d)
	}
	return all
}

// isSuccessor reports whether the home is lost, and so is each region between it and this one on the list. A home that
// serves after a forced move would not stop, so only an operator replaces it.
func (m *Machine) isSuccessor(now Time, n *namespaceState, lost func(*namespaceState, string) bool) bool {
	if n.Forced || m.reachSince == never || now-n.termSince < n.After ||
		!slices.Contains(m.view.Regions, m.self.Region) || !lost(n, n.Home) {
		return false
	}
	place := slices.Index(n.Regions, n.Home)
	for i := range n.Regions {
		if next := n.Regions[(place+1+i)%len(n.Regions)]; next == m.self.Region || !lost(n, next) {
			return next == m.self.Region
		}
	}
	return false
}

// mayChangeVoters waits until every present region has had the list for so long that no vote under another holds.
func (m *Machine) mayChangeVoters(now Time, n *namespaceState) bool {
	if slices.Equal(n.Voters, m.view.Regions) || m.votedUntil(n) <= now {
		return false
	}
	return len(n.Voters) == 0 || m.agreedSince != never && now-m.agreedSince >= voteExpiryWait
}
