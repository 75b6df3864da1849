package geo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/time/rate"

	"github.com/geminga-mq/geminga/internal/geoaddr"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	// A dial made during a cut hangs, even past the heal, and one to a far region is merely slow.
	// Overlapping attempts suit both: each is given long, and a fresh one starts often.
	attemptTimeout  = 5 * time.Second
	attemptInterval = 500 * time.Millisecond

	// After a refusal, which is what a region that is still starting gives.
	minRetryDelay = 10 * time.Millisecond
	maxRetryDelay = 250 * time.Millisecond

	warnInterval = time.Minute
)

var errAttemptTimeout = fmt.Errorf("no answer came within %v", attemptTimeout)

// refusedError is an answer from something that must not be sent data. Unlike silence, it needs an operator.
type refusedError struct{ error }

type link struct {
	owner       *Links
	region      string
	addresses   []geoaddr.Address
	onUp        func()
	group       *tasks.Group
	dialNow     chan struct{}
	sender      sender // the goroutine that runs the link lends it to each session
	isLeaseLink bool

	// leaseLinks are further connections to the region, each to one of its servers, which carry only LeaseService. So a vote
	// waits neither behind messages in a socket's buffer, nor for the link to give up on a server that has stalled.
	leaseLinks     []*link
	openLeaseLinks sync.Once // at the first datagram

	session      atomic.Pointer[session] // nil while down
	problem      atomic.Pointer[string]
	warnings     rate.Sometimes
	addressIndex int // counts through the addresses across sessions, so that one which has just failed comes last
}

func newLink(owner *Links, region string, addresses []geoaddr.Address, onUp func()) *link {
	lnk := &link{
		owner: owner, region: region, addresses: addresses, onUp: onUp,
		group: tasks.NewGroup(), dialNow: make(chan struct{}, 1), warnings: rate.Sometimes{Interval: warnInterval},
		addressIndex: rand.IntN(len(addresses) + 1), // spreads a region's nodes over the other's
	}
	lnk.sender = sender{queue: newQueue(), numbers: &owner.numbers, envelope: envelope{bootID: owner.bootID, from: owner.self, to: region}}
	lnk.setProblem(errors.New("it has not answered yet"))
	if len(addresses) == 0 {
		lnk.setProblem(errors.New("it has no geo address"))
	}
	return lnk
}

func (lnk *link) dial(ctx context.Context, address geoaddr.Address) (net.Conn, error) {
	if l := lnk.owner; lnk.region == l.self.Region && l.server != nil {
		return l.server.InProcessConn()
	}
	return new(net.Dialer).DialContext(ctx, "tcp", address.HostPort())
}

// resumeWithin is how long a link may be down, and still go on with what it was sending. After that it is warned of.
const resumeWithin = 10 * time.Second

func (lnk *link) run(ctx context.Context) {
	logger := lnk.owner.logger.With("peer", lnk.region)
	up := lnk.owner.metrics.up.WithLabelValues(lnk.region)
	defer lnk.sender.giveUp()
	for len(lnk.addresses) > 0 {
		// A link drops whenever the node at its other end restarts, and then moves to another.
		soon, cancel := context.WithTimeout(ctx, resumeWithin)
		s := lnk.connect(soon, nil)
		cancel()
		if s == nil && ctx.Err() == nil {
			logger.Warn("the link to a region is down", "error", *lnk.problem.Load())
			lnk.sender.giveUp()
			s = lnk.connect(ctx, nil)
		}
		if s == nil {
			return
		}
		var err error
		for s != nil {
			s.adopt()
			up.Set(1)
			if lnk.region != lnk.owner.self.Region {
				logger.Info("the link to a region is up", "address", s.address.String(), "node", s.contact().node)
			}
			s, err = lnk.runSession(ctx, s)
		}
		lnk.setProblem(err)
		lnk.session.Store(nil)
		up.Set(0)
		if ctx.Err() != nil {
			return
		}
		logger.Info("the link to a region has dropped", "error", err)
		tasks.Sleep(ctx, minRetryDelay)
	}
}

// runSession runs a session until it fails, or until there is a better one, which it returns.
func (lnk *link) runSession(ctx context.Context, s *session) (better *session, err error) {
	ctx, cancel := context.WithCancel(ctx)
	var search sync.WaitGroup
	if lnk.region != lnk.owner.self.Region {
		search.Go(func() {
			defer cancel()
			better = lnk.connect(ctx, s)
		})
	}
	err = s.run(ctx)
	cancel()
	search.Wait()
	return better, err
}

// connect tries the addresses in turn until one answers. It returns nil once ctx has ended.
//
// Given a current session, it tries them only while the node behind that reaches just a part of its region, and until it
// finds one that reaches more.
func (lnk *link) connect(ctx context.Context, current *session) *session {
	ctx, cancel := context.WithCancel(ctx)
	var attempts sync.WaitGroup
	defer attempts.Wait()
	defer cancel()

	outcomes := make(chan attemptOutcome)
	next := time.NewTimer(0)
	retry := tasks.Backoff{Min: minRetryDelay, Max: maxRetryDelay}
	if current != nil {
		next.Reset(attemptInterval)
	}
	for {
		select {
		case <-next.C:
			if current == nil || current.contact().partial() {
				lnk.addressIndex++
				address := lnk.addresses[lnk.addressIndex%len(lnk.addresses)]
				attempts.Go(func() { lnk.attempt(ctx, address, outcomes) })
			}
			next.Reset(attemptInterval)
		case <-lnk.dialNow:
			next.Reset(0)
		case o := <-outcomes:
			switch {
			case o.err == nil && (current == nil || o.session.reachesMoreThan(current)):
				return o.session
			case o.err == nil:
				o.session.close()
			case current != nil:
				lnk.owner.logger.Debug("found no better way into a region", "peer", lnk.region, "error", o.err)
			case lnk.reportFailure(o.err):
				next.Reset(retry.Next())
			}
		case <-ctx.Done():
			return nil
		}
	}
}

func (s *session) reachesMoreThan(other *session) bool {
	return s.contact().node != other.contact().node && s.contact().reachable > other.contact().reachable
}

// reportFailure tells the operator of a failed attempt, and reports whether to bring the next one forward. Only a prompt
// failure may do that, or a long cut would pile them up.
func (lnk *link) reportFailure(err error) (retrySoon bool) {
	lnk.setProblem(err)
	if lnk.region == lnk.owner.self.Region && lnk.owner.server == nil && !errors.Is(err, nats.ErrNoResponders) {
		lnk.warn("cannot use this region's external NATS", err) // no status page shows this link
	}
	if errors.As(err, new(refusedError)) || errors.Is(err, nats.ErrAuthorization) {
		lnk.warn("refused a link", err)
		return false
	}
	return !errors.Is(err, errAttemptTimeout)
}

type attemptOutcome struct {
	session *session
	err     error
}

func (lnk *link) attempt(ctx context.Context, address geoaddr.Address, outcomes chan<- attemptOutcome) {
	limited, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	s, err := openSession(limited, lnk, address)
	if err != nil {
		err = cmp.Or(limited.Err(), err)
		if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded) {
			err = errAttemptTimeout
		} else if dial, ok := errors.AsType[*net.OpError](err); ok && dial.Op == "dial" {
			err = dial.Err // the rest repeats the address
		}
		err = fmt.Errorf("%s: %w", address, err)
	}
	if !tasks.Send(ctx, outcomes, attemptOutcome{s, err}) && s != nil {
		s.close()
	}
}

// dialIfDown starts an attempt now if the link is down: the region has just reached us, and will want answers.
func (lnk *link) dialIfDown() {
	if lnk.session.Load() == nil {
		tasks.Signal(lnk.dialNow)
	}
}

func (lnk *link) setProblem(problem error) { lnk.problem.Store(new(problem.Error())) }

func (lnk *link) warn(message string, err error) {
	if !lnk.isLeaseLink {
		lnk.warnings.Do(func() { lnk.owner.logger.Error(message, "peer", lnk.region, "error", err) })
	}
}

func (lnk *link) status() LinkStatus {
	if s := lnk.session.Load(); s != nil {
		return LinkStatus{
			Region:      lnk.region,
			Up:          true,
			RoundTrip:   time.Duration(s.roundTrip.Load()),
			Version:     s.version(),
			PeerVersion: s.contact().version,
		}
	}
	return LinkStatus{Region: lnk.region, Problem: *lnk.problem.Load()}
}

// LeaseService carries the votes of automatic failover. Its datagrams may overtake each other, and go only where the link has version 2.
const LeaseService = "lease"

const maxLeaseLinks = 3

// leaseSession returns the best way to a node, or nil: straight to it, or else by the server that was heard last.
func (lnk *link) leaseSession(node string) *session {
	if lnk.region == lnk.owner.self.Region {
		return lnk.session.Load()
	}
	lnk.openLeaseLinks.Do(func() {
		for i := range min(len(lnk.addresses), maxLeaseLinks) {
			side := newLink(lnk.owner, lnk.region, lnk.addresses[i:i+1], func() {})
			side.isLeaseLink = true
			lnk.leaseLinks = append(lnk.leaseLinks, side)
			lnk.group.Go(side.runLeaseLink)
		}
	})
	var best *session
	for _, side := range lnk.leaseLinks {
		switch s := side.session.Load(); {
		case s == nil:
		case s.contact().node == node && s.silence() < 2*pingInterval:
			return s
		case best == nil || s.silence() < best.silence():
			best = s
		}
	}
	if main := lnk.session.Load(); best == nil || main != nil && best.silence() > 2*pingInterval && main.silence() < best.silence() {
		return main
	}
	return best
}

// runLeaseLink keeps a lease link connected. It logs nothing, since the main link reports on the region.
func (lnk *link) runLeaseLink(ctx context.Context) {
	for s := lnk.connect(ctx, nil); s != nil; s = lnk.connect(ctx, nil) {
		s.adopt()
		_ = s.run(ctx)
		lnk.session.Store(nil)
		tasks.Sleep(ctx, minRetryDelay)
	}
}
