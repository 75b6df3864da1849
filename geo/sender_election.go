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

// senderElection picks, for each other region, the one node here that sends it the catalog. All nodes see every change
// to the catalog, and would otherwise each send it.
//
// Each node sends the brokers after it by name a claim, which lists the regions that it has a link to. It is elected
// for the regions that no node before it claims. If two are elected at once, they only repeat each other.
type senderElection struct {
	links     *Links
	onElected func(*session)

	mu      sync.Mutex
	claimed map[string]time.Time // when a node before this one last claimed each region
	elected map[string]*session  // by region: the session for which onElected was called
}

func newSenderElection(l *Links, onElected func(*session)) *senderElection {
	s := &senderElection{links: l, onElected: onElected, claimed: map[string]time.Time{}}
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

// runRound sends this node's claim, and calls onElected for each session that has newly fallen to it.
func (s *senderElection) runRound(context.Context) {
	l, first := s.links, true
	var laterNodes, linked []string
	if l.mesh != nil {
		for _, node := range liveBrokers(l.mesh) {
			first = first && node >= l.self.Node
			if node > l.self.Node {
				laterNodes = append(laterNodes, node)
			}
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	elected := map[string]*session{}
	for _, lnk := range l.remoteLinks() {
		session := lnk.session.Load()
		if session == nil || l.detached.Load() {
			continue
		}
		linked = append(linked, lnk.region)
		// A heal brings every node's link up at about the same time, so the claims need time to arrive.
		if first || min(time.Since(session.started), time.Since(s.claimed[lnk.region])) > claimTTL {
			elected[lnk.region] = session
			if s.elected[lnk.region] != session {
				s.onElected(session)
			}
		}
	}
	s.elected = elected
	if len(linked) > 0 {
		for _, node := range laterNodes {
			l.Send(Address{l.self.Region, node}, electionService, []byte(strings.Join(linked, " ")))
		}
	}
}

// electedRegions returns the regions to which this node sends the catalog.
func (s *senderElection) electedRegions() (regions []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for region := range s.elected {
		regions = append(regions, region)
	}
	return regions
}
