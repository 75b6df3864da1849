package lease

import (
	"maps"
	"slices"
)

// claims are the namespaces that a broker asks votes for, sorted.
type claims struct {
	list   []Claim
	terms  map[string]int
	digest uint64
}

func newClaims(list []Claim) *claims {
	c := &claims{list: list, terms: make(map[string]int, len(list)), digest: digestOf(list)}
	for _, claim := range list {
		c.terms[claim.Namespace] = claim.Term
	}
	return c
}

// candidateID names one start of a broker.
type candidateID struct {
	Address
	boot uint64
}

// candidate is a broker that asks this one for votes.
type candidate struct {
	sent, heard Time // its latest request, on its own clock and on this node's
	claims      *claims
	// votes says until when each holds, by namespace.
	votes map[string]Time
}

// vote answers a request, unless a later one has overtaken it.
func (m *Machine) vote(now Time, from Address, q *Request) *Reply {
	id := candidateID{from, q.Boot}
	c := m.candidates[id]
	if c == nil {
		c = &candidate{sent: never, claims: newClaims(nil), votes: map[string]Time{}}
		m.candidates[id] = c
	}
	if q.Sent < c.sent {
		return nil
	}
	c.sent, c.heard = q.Sent, now
	if c.claims.digest != q.Digest {
		if offered := newClaims(q.Claims); offered.digest == q.Digest {
			c.claims = offered
			maps.DeleteFunc(c.votes, func(name string, _ Time) bool { _, claimed := offered.terms[name]; return !claimed })
		}
	}
	m.finishHomeChanges(now)

	reply := &Reply{Round: q.Round, Age: now - m.viewAt, Regions: m.view.Regions, Silent: m.silences(now), Contacts: m.contacts}
	if from.Region == m.self.Region && m.votedOnlyForHomes(now) {
		reply.Homes = m.homes
	}
	if c.claims.digest != q.Digest {
		return reply
	}
	// Counted from the read, a vote cannot outlast a change of home by more than its length. A region
	// that asks but does not answer hears none of its votes, which would only hold up its successor.
	start := m.viewAt
	if from.Region != m.self.Region {
		start = min(start, m.region(from.Region).answered+lateAfter)
	}
	reply.Digest, reply.Spent = q.Digest, now-start
	// Regions that count majorities of different lists must not help each other to one.
	member := slices.Equal(q.Regions, m.view.Regions) && slices.Contains(m.view.Regions, from.Region)
	rivals := m.rivalsOf(from.Region)
	for i, claim := range c.claims.list {
		if member && m.grants(from.Region, claim, rivals) {
			c.votes[claim.Namespace] = max(c.votes[claim.Namespace], start+claim.Lease)
		} else {
			reply.Refused = append(reply.Refused, i)
		}
	}
	return reply
}

// rivalsOf returns the different lists that brokers of other regions claim.
func (m *Machine) rivalsOf(region string) map[uint64]*claims {
	rivals := map[uint64]*claims{}
	for id, c := range m.candidates {
		if id.Region != region {
			rivals[c.claims.digest] = c.claims
		}
	}
	return rivals
}

func (m *Machine) grants(region string, claim Claim, rivals map[uint64]*claims) bool {
	n := m.namespaces[claim.Namespace]
	if n == nil || n.Home != region || m.changingHome[claim.Namespace] != nil || claim.Lease > MaxLease {
		return false
	}
	// A catalog that was lost or put back lacks terms that this region has voted in. Their home still claims them.
	latest := n.Number
	for _, rival := range rivals {
		latest = max(latest, rival.terms[claim.Namespace])
	}
	return claim.Term >= latest || m.disabledRule == refuseEarlierTerms
}

// finishHomeChanges finds the namespaces for which no broker of this region has an unexpired vote for any but the home.
// The others say so if they can. One that does not has no vote left once the longest lease has passed.
func (m *Machine) finishHomeChanges(now Time) {
	if len(m.changingHome) == 0 || m.starting(now) {
		return
	}
	agreedAt := now
	for _, broker := range m.view.Brokers {
		if reply := m.replies[Address{m.self.Region, broker}]; reply != nil && reply.Homes == m.homes {
			agreedAt = min(agreedAt, reply.Sent)
		} else if broker != m.self.Node && m.disabledRule != waitForOtherBrokers {
			agreedAt = never
		}
	}
	maps.DeleteFunc(m.changingHome, func(name string, n *namespaceState) bool {
		return (agreedAt >= n.changingSince || m.viewAt >= n.changingSince+voteExpiryWait) && !m.votedForAnother(now, name, n.Home)
	})
}

// starting reports whether votes from before this broker's start may still hold.
func (m *Machine) starting(now Time) bool {
	return now < m.started+voteExpiryWait && m.disabledRule != waitAfterStart
}

func (m *Machine) votedForAnother(now Time, name, home string) bool {
	for id, c := range m.candidates {
		if until, voted := c.votes[name]; voted && id.Region != home && until > now {
			return m.disabledRule != waitForOwnVotes
		}
	}
	return false
}

func (m *Machine) votedOnlyForHomes(now Time) bool {
	for name, n := range m.changingHome {
		if m.votedForAnother(now, name, n.Home) {
			return false
		}
	}
	return !m.starting(now)
}
