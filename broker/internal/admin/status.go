package admin

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/failover"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/storage"
)

// What is wrong with a region is decided here alone. The console and `geminga status` only show it.

const (
	defaultMaxLag = time.Minute
	linksSubject  = "links"
	linksTimeout  = time.Second // a link that has just been cut still counts as up
)

type status struct {
	Region   string   `json:"region"`
	Healthy  bool     `json:"healthy"`
	Problems []string `json:"problems"`
	// Notices are worth knowing, and no problem.
	Notices []string       `json:"notices,omitempty"`
	Regions []regionStatus `json:"regions"`
	Nodes   []nodeStatus   `json:"nodes"`
	// RemoteLinks are those between other regions, as told by the ones that answer.
	RemoteLinks []remoteLink `json:"farLinks"`
	// Failovers are the namespaces that have been moved, or have a home.
	Failovers []failover.Summary `json:"failovers"`
	// LedgersUnknown says that the nodes' counts of ledgers could not be read.
	LedgersUnknown bool `json:"ledgersUnknown,omitempty"`

	copies storage.Shortfall
}

type remoteLink struct {
	From            string  `json:"from"`
	To              string  `json:"to"`
	Up              bool    `json:"up"`
	RoundTripMillis float64 `json:"roundTripMillis"`
	Problem         string  `json:"problem,omitempty"`
}

// getStatus answers within seconds even if the metadata store does not, since that is when it is needed.
func (a *api) getStatus(r *request) (any, error) {
	maxLag := defaultMaxLag
	if r.query.Has("maxLag") {
		var err error
		if maxLag, err = time.ParseDuration(r.query.Get("maxLag")); err != nil || maxLag < 0 {
			return nil, preconditionFailed("maxLag should be a time such as 30s or 5m, not %.50q", r.query.Get("maxLag"))
		}
	}
	s := status{Region: a.Node.Region()}
	var metadataErr error
	var asking sync.WaitGroup
	asking.Go(func() { s.RemoteLinks = a.remoteLinks(r) })
	asking.Go(func() {
		ctx, cancel := context.WithTimeout(r.ctx, healthTimeout)
		defer cancel()
		s.Nodes, metadataErr = a.nodeStatuses(ctx)
	})
	asking.Go(func() {
		ctx, cancel := context.WithTimeout(r.ctx, healthTimeout)
		defer cancel()
		s.copies = a.Storage.Shortfall(ctx)
	})
	var shortages []string
	asking.Go(func() {
		ctx, cancel := context.WithTimeout(r.ctx, brokerQueryTimeout)
		defer cancel()
		shortages = a.Topics.Shortages(ctx)
	})
	var losses []string
	asking.Go(func() { losses = a.lossProblems(r.ctx) })
	s.Regions = a.regionStatuses(r)
	asking.Wait()

	s.Problems = []string{}
	s.LedgersUnknown = metadataErr != nil
	if metadataErr != nil {
		s.addProblem("node %s cannot read its region's metadata: %v", a.Node.Self().Name, metadataErr)
	}
	if err := a.Storage.Writable(); err != nil {
		s.addProblem("messages cannot be stored: %v", err)
	}
	s.Problems = append(s.Problems, losses...)
	s.Problems = append(s.Problems, shortages...)
	if err := a.Node.Store().Full(); err != nil {
		s.addProblem("new topics and admin writes are refused: %v", err)
	}
	s.addUpgradeNotice(a.Node.RegionVersion())
	s.checkPolicies(a)
	s.checkMoves(a.Failover.Summaries())
	s.checkMetadataMembers(a.Node.MetadataMembers())
	s.evaluate(maxLag)
	return s, nil
}

func (s *status) addProblem(format string, args ...any) {
	s.Problems = append(s.Problems, fmt.Sprintf(format, args...))
}

// evaluate adds the problems that the collected figures show, and sets Healthy.
func (s *status) evaluate(maxLag time.Duration) {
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
			s.checkLocalRegion(r)
		case !r.Retired:
			s.checkPeer(r, maxLag)
			s.checkLostBacklog(r)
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

func (s *status) checkLedgerCopies() {
	ledgers := func(count int) string {
		if count == 1 {
			return "1 ledger"
		}
		return fmt.Sprint(count, " ledgers")
	}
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

func (s *status) checkLocalRegion(r regionStatus) {
	if r.Retired {
		s.addProblem("%s has been retired: the other regions take nothing from it", r.Name)
	}
	if r.BacklogPartial {
		s.addProblem("some topics are between owners, and are not counted")
	}
}

func (s *status) checkPeer(r regionStatus, maxLag time.Duration) {
	switch {
	case r.State != "up":
		s.addProblem("the link to %s is down: %s", r.Name, r.Problem)
	case r.Waiting != "" && r.TopicsWaiting == 1:
		s.addProblem("1 stream waits to %s: %s", r.Name, r.Waiting)
	case r.Waiting != "":
		s.addProblem("%d streams wait to %s: %s", r.TopicsWaiting, r.Name, r.Waiting)
	}
	if r.Missing != "" {
		s.addProblem("%s", r.Missing)
	}
	if age, over := ageExceeds(r.OldestAgeMillis, maxLag); over {
		s.addProblem("%s is %s behind", r.Name, age)
	}
	if age, over := ageExceeds(r.AcksAgeMillis, maxLag); over {
		s.addProblem("acks last synced to %s %s ago", r.Name, age)
	}
}

// ageExceeds reports whether an age is known and over a limit, and rounds it for a sentence.
func ageExceeds(millis *int64, limit time.Duration) (age time.Duration, over bool) {
	if millis == nil {
		return 0, false
	}
	age = time.Duration(*millis) * time.Millisecond
	over = age > limit
	if age > 10*time.Second {
		age = age.Round(time.Second)
	}
	return age, over
}

// remoteLinks asks the other regions for their own links. That tells a region that is down from one that only this
// region cannot reach.
func (a *api) remoteLinks(r *request) []remoteLink {
	ctx, cancel := context.WithTimeout(r.ctx, linksTimeout)
	defer cancel()
	linked := slices.DeleteFunc(a.Links.Status(), func(l geo.LinkStatus) bool { return !l.Up })
	// The links of a region that does not answer are left out, as unknown.
	told, _ := mapConcurrently(linked, func(l geo.LinkStatus) ([]remoteLink, error) {
		return geo.Call[[]remoteLink](ctx, a.Links, geo.Address{Region: l.Region}, linksSubject, noContent{})
	})
	return nonNilSlice(slices.DeleteFunc(slices.Concat(told...), func(l remoteLink) bool { return l.To == a.Node.Region() }))
}

func (a *api) localLinks(context.Context, noContent) (links []remoteLink, _ error) {
	for _, l := range a.Links.Status() {
		links = append(links, remoteLink{From: a.Node.Region(), To: l.Region, Up: l.Up, RoundTripMillis: inMillis(l.RoundTrip), Problem: l.Problem})
	}
	return links, nil
}

func inMillis(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }
