package lease

import (
	"iter"
	"slices"
)

// inlineClaims are few enough to send in every request, which saves a round trip.
const inlineClaims = 8

// requestVotes starts a round. Every broker asks, also one that claims nothing, since replies are how regions find each other alive.
func (m *Machine) requestVotes(now Time) (out []Envelope) {
	m.rounds[now] = m.claims
	short := &Request{Round: Round{m.boot, now}, Digest: m.claims.digest, Regions: m.view.Regions}
	whole := *short
	whole.Claims = m.claims.list
	m.countVotes(now, m.self, m.vote(now, m.self, &whole))

	for _, name := range m.view.Regions {
		for _, node := range m.brokersToAsk(now, name) {
			to, request := Address{name, node}, short
			last := m.replies[to]
			if len(whole.Claims) <= inlineClaims || last != nil && last.Digest != short.Digest && now-last.Sent <= reachFor {
				request = &whole
			}
			if to != m.self {
				out = append(out, Envelope{to, Message{Request: request}})
			}
		}
	}
	return out
}

func (m *Machine) brokersToAsk(now Time, name string) []string {
	switch r := m.region(name); {
	case name == m.self.Region && len(m.changingHome) > 0:
		return m.view.Brokers
	case name == m.self.Region:
		return m.contacts
	case now-r.answered > lateAfter || len(r.contacts) == 0:
		return append(slices.Clone(r.contacts), "")
	default:
		return r.contacts
	}
}

func (m *Machine) countVotes(now Time, from Address, reply *Reply) {
	asked := m.rounds[reply.Sent]
	if reply.Boot != m.boot || asked == nil {
		return
	}
	m.recordReply(from, reply)
	if reply.Digest != asked.digest {
		return
	}
	// The voter's time began after the request left, however long either message took.
	start, spent, refused := reply.Sent, reply.Spent, reply.Refused
	switch m.disabledRule {
	case countFromRequest:
		start = now
	case countViewAge:
		spent = 0
	}
	for i, claim := range asked.list {
		if len(refused) > 0 && refused[0] == i {
			refused = refused[1:]
			continue
		}
		// A request that left the namespace out in the meantime has given the vote up.
		n := m.namespaces[claim.Namespace]
		if n != nil && n.Home == m.self.Region && (reply.Sent >= n.homeSince || m.disabledRule == dropReleasedVotes) {
			n.votes[from.Region] = max(n.votes[from.Region], start+m.lessDrift(claim.Lease-spent))
		}
	}
}

// Leases yields each namespace that this broker may serve, and until when. A lease that it no longer yields has ended.
func (m *Machine) Leases(now Time) iter.Seq2[string, Time] {
	return func(yield func(string, Time) bool) {
		for _, claim := range m.claims.list {
			n := m.namespaces[claim.Namespace]
			until := m.votedUntil(n)
			if m.servesByForce(now, n) {
				until = max(until, m.viewAt+n.lease())
			}
			if until > now && !yield(claim.Namespace, until) {
				return
			}
		}
	}
}

// votedUntil returns the time up to which a majority's votes hold.
func (m *Machine) votedUntil(n *namespaceState) Time {
	best := never
	for _, until := range n.votes {
		if until > best && m.majority(n.Term, func(region string) bool { return n.votes[region] >= until }) {
			best = until
		}
	}
	return best
}

// servesByForce reports whether a forced home may serve without votes. If a majority is within reach, it first waits
// long enough for the former home's lease to end.
func (m *Machine) servesByForce(now Time, n *namespaceState) bool {
	return n.Forced && !m.starting(now) && (m.reachSince == never || now >= n.termSince+voteExpiryWait)
}
