package geo

import (
	"context"
	"strings"
	"sync"
	"time"
)

const (
	electionService = "speaker"
	claimInterval   = 250 * time.Millisecond
	claimTTL        = 1500 * time.Millisecond
)

// senderElection picks, for each other region, the one node here that keeps it up to date. All nodes see every
// change to the catalog, and would otherwise each send it.
//
// A node tells the brokers after it by name which regions it has a link to, and speaks to those that
// no node before it claims. Two that speak at once only repeat each other.
type senderElection struct {
	links     *Links
	onElected func(*session)

	mu      sync.Mutex
	claimed map[string]time.Time // when a node before this one last claimed each region
	elected map[string]*session  // by region: the session that it has been greeted on
}

func newSenderElection(l *Links, greet func(*session)) *senderElection {
	s := &senderElection{links: l, onElected: greet, claimed: map[string]time.Time{}}
	l.Handle(electionService, s.receiveClaim)
	return s
}

// receiveClaim takes a claim, which is the names of regions with a space between them.
func (s *senderElection) receiveClaim(from Address, claim []byte) {
	if from.Region != s.links.self.Region {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for region := range strings.FieldsSeq(string(claim)) {
		if s.links.link(region) != nil {
			s.claimed[region] = time.Now()
		}
	}
}

// runRound sends this node's claim, and greets the regions that have fallen to it.
func (s *senderElection) runRound(context.Context) {
	l, first := s.links, true
	var juniors, linked []string
	if l.mesh != nil {
		for _, node := range liveBrokers(l.mesh) {
			first = first && node >= l.self.Node
			if node > l.self.Node {
				juniors = append(juniors, node)
			}
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	speaking := map[string]*session{}
	for _, k := range l.remoteLinks() {
		session := k.session.Load()
		if session == nil || l.detached.Load() {
			continue
		}
		linked = append(linked, k.region)
		// A heal brings every node's link up at about the same time, so the claims need time to arrive.
		if first || min(time.Since(session.started), time.Since(s.claimed[k.region])) > claimTTL {
			speaking[k.region] = session
			if s.elected[k.region] != session {
				s.onElected(session)
			}
		}
	}
	s.elected = speaking
	if len(linked) > 0 {
		for _, node := range juniors {
			l.Send(Address{l.self.Region, node}, electionService, []byte(strings.Join(linked, " ")))
		}
	}
}

// electedRegions returns the regions that this node speaks to.
func (s *senderElection) electedRegions() (regions []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for region := range s.elected {
		regions = append(regions, region)
	}
	return regions
}
