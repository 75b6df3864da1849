package lease

import (
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/policy"
)

// Machine is one broker's part in the protocol: it votes for its region, and asks for votes for itself.
// It is for one goroutine. Whoever runs it must apply [Machine.Leases] before sending what a call has returned,
// since a request gives up the votes that it does not claim.
type Machine struct {
	self         Address
	boot         uint64
	started      Time
	disabledRule rule

	view       View
	viewAt     Time // when the read that last confirmed the view began
	namespaces map[string]*namespaceState
	homes      uint64   // a digest of the view's
	contacts   []string // of this region

	// As a voter.
	candidates   map[candidateID]*candidate
	changingHome map[string]*namespaceState

	// As a candidate.
	claims               *claims
	rounds               map[Time]*claims // those whose votes may still count
	lastRound, nextRound Time
	replies              map[Address]*Reply // the latest of each broker
	regions              map[string]*regionState
	// reachSince is when a majority last came within reach, and agreedSince when all the regions came to have one list of regions.
	reachSince, agreedSince Time
}

// namespaceState is a term, and what this broker knows about it.
type namespaceState struct {
	policy.Term
	// termSince is when this broker first saw the term as it is, and homeSince when it first saw its home.
	termSince, homeSince Time
	// changingSince is the time before which the region may have voted for another home.
	changingSince Time
	// votes says until when each region's holds, if this one is the home.
	votes map[string]Time
}

func (n *namespaceState) lease() time.Duration { return min(n.After, MaxLease) }

// New returns the machine of a broker that has just started. Boot must differ from that of each earlier start.
func New(self Address, boot uint64, now Time) *Machine {
	return &Machine{
		self: self, boot: boot, started: now, viewAt: never, reachSince: never, agreedSince: never,
		namespaces: map[string]*namespaceState{}, candidates: map[candidateID]*candidate{},
		changingHome: map[string]*namespaceState{},
		claims:       newClaims(nil), rounds: map[Time]*claims{}, replies: map[Address]*Reply{}, regions: map[string]*regionState{},
	}
}

// Read takes the outcome of a read of the metadata that ran from began until now. The view is nil if it has not changed.
func (m *Machine) Read(began, now Time, view *View) {
	gap := now - m.viewAt
	m.viewAt = began
	if view != nil {
		m.setView(now, *view)
	}
	// That was time enough for the other brokers to vote for a home which came and went.
	if gap >= MaxLease && m.disabledRule != doubtAfterGap {
		for name, n := range m.namespaces {
			n.changingSince, m.changingHome[name] = now, n
		}
	}
}

func (m *Machine) setView(now Time, view View) {
	m.view = view
	gone := func(name string, n *namespaceState) bool { return view.Terms[name].Home != n.Home }
	maps.DeleteFunc(m.namespaces, gone)
	maps.DeleteFunc(m.changingHome, gone)
	var homes []string
	var own []Claim
	for _, name := range slices.Sorted(maps.Keys(view.Terms)) {
		term, n := view.Terms[name], m.namespaces[name]
		if n == nil {
			n = &namespaceState{termSince: now, homeSince: now, changingSince: now, votes: map[string]Time{}}
			m.namespaces[name], m.changingHome[name] = n, n
		}
		if term.Number != n.Number || term.Forced != n.Forced {
			n.termSince = now
		}
		n.Term, homes = term, append(homes, name, term.Home)
		if term.Home == m.self.Region {
			own = append(own, Claim{Namespace: name, Term: term.Number, Lease: n.lease()})
		}
	}
	m.claims = newClaims(own)
	if digest := digestOf(homes); digest != m.homes {
		m.homes, m.nextRound = digest, now
	}
}

// SetLive names the brokers of this region that seem to be alive, sorted. It is only a hint of whom to ask.
func (m *Machine) SetLive(brokers []string) { m.contacts = brokers[:min(len(brokers), maxContacts)] }

func (m *Machine) viewIsFresh(now Time) bool { return now-m.viewAt <= staleAfter }

// Tick is due at least every [Interval], and after each Read. It returns the messages to send.
func (m *Machine) Tick(now Time) []Envelope {
	m.updateQuorumTimes(now)
	if now < m.nextRound || m.rounds[now] != nil {
		return nil
	}
	m.lastRound = now
	m.nextRound = now + Interval*3/4 // so that a tick which comes a little early is not passed over
	m.dropExpired(now)
	if len(m.namespaces) == 0 || !m.viewIsFresh(now) && m.disabledRule != stopWithoutMetadata {
		return nil
	}
	return m.requestVotes(now)
}

// Hurry brings the next round forward, for a caller who waits to hear of the home.
func (m *Machine) Hurry() { m.nextRound = min(m.nextRound, m.lastRound+Interval/4) }

// Receive takes another broker's message, and returns those to send.
func (m *Machine) Receive(now Time, from Address, message Message) []Envelope {
	m.updateQuorumTimes(now)
	if message.Reply != nil {
		m.countVotes(now, from, message.Reply)
	} else if reply := m.vote(now, from, message.Request); reply != nil {
		return []Envelope{{from, Message{Reply: reply}}}
	}
	return nil
}

func (m *Machine) dropExpired(now Time) {
	maps.DeleteFunc(m.rounds, func(sent Time, _ *claims) bool { return now-sent > MaxLease })
	maps.DeleteFunc(m.replies, func(_ Address, r *Reply) bool { return now-r.Sent > MaxLease })
	maps.DeleteFunc(m.candidates, func(_ candidateID, c *candidate) bool { return now-c.heard > MaxLease })
	maps.DeleteFunc(m.regions, func(name string, _ *regionState) bool { return !slices.Contains(m.view.Regions, name) })
}

// Status is how one namespace stands, as a broker finds it.
type Status struct {
	Home string
	// Forced says that the home needs no majority to serve.
	Forced bool
	// Voters are the regions of which it takes a majority. Reachable are those that answer, and Majority says that they are enough.
	Voters, Reachable []string
	Majority          bool
	// CutOff says that there is no majority, and not just because the broker has only begun to ask.
	CutOff bool
	// HomeSilent is how long ago some region last heard from the home, and HomeAnswers says that this is no longer than usual.
	HomeSilent  time.Duration
	HomeAnswers bool
}

// Status is zero if the view lacks the namespace.
func (m *Machine) Status(now Time, name string) Status {
	n := m.namespaces[name]
	if n == nil {
		return Status{}
	}
	reaches := func(region string) bool { return m.reaches(now, region) }
	s := Status{Home: n.Home, Forced: n.Forced, Voters: m.view.Regions, Majority: m.majority(n.Term, reaches)}
	s.Reachable = slices.DeleteFunc(slices.Clone(s.Voters), func(region string) bool { return !reaches(region) })
	s.CutOff = !s.Majority && now-n.homeSince > reachFor
	heard := m.region(n.Home).answered
	for from, reply := range m.replies {
		if silent, told := reply.Silent[n.Home]; told && from.Region != m.self.Region {
			heard = max(heard, reply.Sent-silent)
		}
	}
	s.HomeSilent = now - heard
	s.HomeAnswers = s.HomeSilent < maxNormalSilence
	return s
}

// lessDrift shortens a span by the drift margin, so that it ends on this node's clock before it does on the voter's.
func (m *Machine) lessDrift(span time.Duration) time.Duration {
	if m.disabledRule == allowForDrift {
		return span
	}
	return span - span/driftMargin
}
