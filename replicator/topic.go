package replicator

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage"
)

// Topic replicates one log's entries to its peers, and takes in theirs. It drives the protocol, and gives it a lock, a
// clock, the links and the log's I/O.
//
// Locks are taken in this order: peersMu or appendMu, then mu.
type Topic struct {
	service *Service
	name    string
	log     *storage.Log

	hooks         Hooks
	subscriptions *Subscriptions
	tasks         tasks.Group
	// originReady is closed once the log may number entries.
	originReady chan struct{}

	rateLimit atomic.Pointer[rateLimit]
	// watchedMarks is what PeerMarks last returned, or nil if that is out of date. It changes under mu.
	watchedMarks atomic.Pointer[PeerMarks]
	// suspended, unless it points to nil, is why no entries are sent.
	suspended atomic.Pointer[error]
	// hasLocalList mirrors protocol.localList, for readers that do not take mu. unlisted says that the global list
	// leaves this region out.
	hasLocalList, hasGlobalList, unlisted atomic.Bool

	// peersMu lets one SetPeers or Close run at a time.
	peersMu sync.Mutex
	// appendMu is held, before mu, from when copies are released until the log has them.
	appendMu sync.Mutex

	mu       sync.Mutex
	closed   bool
	protocol protocol
	senders  map[string]*sender
	inbound  map[string]*inboundCounters
	// heldBackBytes is this topic's part of the service's, and releasing says that a task is about to append some of it.
	heldBackBytes int
	releasing     bool
	// due is when the timer is to wake the topic, or zero. The timer is nil until it is first needed.
	due   time.Time
	timer *time.Timer
}

// Hooks are what a topic asks of its owner. They are called from the moment that it is
// attached, since frames may be waiting for it. Only Others and Fetch may block, and each may be nil.
type Hooks struct {
	// Admit is asked before copies are taken. An error makes their sender wait, and shows in its stats.
	Admit func() error
	// AdmitAcks is asked before another region's acks take so many more bytes of memory. An error makes them wait.
	AdmitAcks func(bytes int64) error
	// Schemas is consulted on every request with entries.
	Schemas Schemas
	// OnPeerMarks is called, with no lock held, once what PeerMarks last returned is out of date.
	OnPeerMarks func()
	// Others is asked after a start, if the topic has no peers.
	Others OtherRegions
	// Fetch returns what Topic.ReadForRestore does in another region.
	Fetch func(ctx context.Context, region string, origin storage.Origin, first, last uint64) ([]storage.Entry, error)
}

// Schemas keeps a topic's schemas ahead of the entries that use them. Neither method may block.
type Schemas interface {
	// Outgoing may replace the Data of a request's entries, and returns which schemas they need.
	Outgoing(entries []storage.Entry) (needs []byte)
	// Incoming returns an error until this region has those schemas.
	Incoming(from geo.Address, needs []byte) error
}

// SetPeers names the regions that get this log's entries. The log trims nothing until it is first called.
func (t *Topic) SetPeers(regions []string) {
	t.peersMu.Lock()
	defer t.peersMu.Unlock()
	t.subscriptions.setPeers(regions)
	t.changeStreams(func(pr *protocol) {
		if !t.closed {
			t.log.Replication.SetPeers(regions)
			pr.setPeers(regions)
		}
	})
}

// changeStreams makes a change, gives each peer's stream a sender, and stops those that are left over.
func (t *Topic) changeStreams(change func(*protocol)) {
	var gone []*sender
	t.update(func(pr *protocol, _ time.Time) {
		change(pr)
		for region, s := range t.senders {
			if pr.stream(region) != s.stream {
				gone = append(gone, s)
				s.releaseWindow(0)
				delete(t.senders, region)
			}
		}
		for _, st := range pr.streams {
			if st.isPeer && t.senders[st.region] == nil {
				t.senders[st.region] = newSender(t, st)
			}
		}
	})
	for _, s := range gone {
		s.tasks.Stop()
	}
}

// SetLocalList gives the replication list that this region has set for itself alone, or
// nil. Peers are told, and pass this region's entries on to no region outside it.
func (t *Topic) SetLocalList(regions []string) {
	t.hasLocalList.Store(regions != nil)
	t.update(func(pr *protocol, now time.Time) { pr.setLocalList(now, regions) })
}

// ErrUnlisted refuses a sender that has yet to hear of a topic's replication list, as one that has
// just been rebuilt. It goes by the namespace's meanwhile, and would relay to everyone on that.
var ErrUnlisted = errors.New("it is not on the topic's replication list")

// SetGlobalList gives the topic's replication list for all regions, or nil. If that leaves this one out, the topic
// takes entries and subscriptions only from a region that has a local list.
func (t *Topic) SetGlobalList(regions []string) {
	t.hasGlobalList.Store(regions != nil)
	t.unlisted.Store(regions != nil && !slices.Contains(regions, t.log.Origin().Region))
}

// SetRate limits what is sent to each peer in a second. Zero is no limit.
func (t *Topic) SetRate(messages, bytes float64) {
	if l := t.rateLimit.Load(); l.messages != messages || l.bytes != bytes {
		if l = t.rateLimit.Swap(&rateLimit{messages: messages, bytes: bytes, replaced: make(chan struct{})}); l.replaced != nil {
			close(l.replaced)
		}
	}
}

// PeerMarks returns what the peers hold now. Few topics are ever asked, and the others do not keep track.
func (t *Topic) PeerMarks() PeerMarks {
	if marks := t.watchedMarks.Load(); marks != nil {
		return *marks
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	marks := t.protocol.peerMarks(t.service.links.Up)
	t.watchedMarks.Store(&marks)
	return marks
}

// SkipReplicationBelow gives up replicating the entries below an index, which a policy has dropped. It spares those of
// this region that fewer than minPeers peers hold. They may have no receipt yet, and a resend would wrongly get one
// once a gap had raised a peer's mark.
func (t *Topic) SkipReplicationBelow(below int64, minPeers int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.senders) > 0 {
		t.log.Replication.SkipBelow(min(below, t.protocol.skippableBelow(minPeers)))
	}
}

// CaughtUp reports whether a peer is known to hold all that this log holds for it,
// of every origin. If it is not, the peer is asked.
func (t *Topic) CaughtUp(region string) bool { return t.peerHolds(region, (*originStream).behind) }

// peerHolds reports whether a peer is known to be behind on no origin, and probes it if not.
func (t *Topic) peerHolds(region string, behind func(*originStream) bool) (caughtUp bool) {
	t.Notify()
	t.update(func(pr *protocol, now time.Time) {
		if s := pr.stream(region); s != nil && s.isPeer {
			caughtUp = len(s.originStreams) == 0 || (s.marksKnown && !slices.ContainsFunc(s.originStreams, behind))
			if !caughtUp && !s.probing() {
				s.requestProbe(now)
			}
		}
	})
	return caughtUp
}

// Notify says that the log has grown. It does not block.
func (t *Topic) Notify() { t.update(func(*protocol, time.Time) {}) }

// update changes the protocol, and then does what follows from its new state.
func (t *Topic) update(change func(pr *protocol, now time.Time)) {
	t.mu.Lock()
	pr, now := &t.protocol, time.Now()
	change(pr, now)
	var actions actions
	if t.closed {
		pr.streams = nil
	} else {
		t.observeLinks(now)
		wasReady := pr.origin.ready
		actions = pr.step(now, t.service.links.Up)
		if pr.origin.ready && !wasReady {
			close(t.originReady)
		}
	}
	if actions.originDecision != undecided {
		t.storeOriginDecision(actions.originDecision)
	}
	if actions.lists != nil {
		t.storeLists(actions.lists)
	}
	if actions.release && !t.releasing {
		t.releasing = t.tasks.Go(t.releaseHeldBack)
	}
	if size := pr.heldBackSize(); size != t.heldBackBytes {
		t.service.heldBackBytes.Add(int64(size - t.heldBackBytes))
		t.heldBackBytes = size
	}
	for _, st := range actions.probes {
		t.probe(st)
	}
	for _, s := range t.senders {
		s.reconcile(now)
	}
	t.wakeBy(now, actions.due)
	watched := t.watchedMarks.Load()
	moved, closed := watched != nil && !watched.equal(pr.peerMarks(t.service.links.Up)), t.closed
	if moved {
		t.watchedMarks.Store(nil)
	}
	t.mu.Unlock()

	for _, gap := range actions.gaps {
		t.appendGap(gap)
	}
	if moved && !closed && t.hooks.OnPeerMarks != nil {
		t.hooks.OnPeerMarks()
	}
}

// wakeBy has the topic woken no later than a time, or never if that is zero. To be woken early does no harm, and spares
// the timer. t.mu is held.
func (t *Topic) wakeBy(now, due time.Time) {
	wasSet := !t.due.IsZero()
	switch {
	case due.IsZero() && wasSet:
		t.service.activeTopics.Add(-1)
		t.timer.Stop()
	case due.IsZero() || wasSet && now.Before(t.due) && !due.Before(t.due):
		return
	case t.timer == nil:
		t.timer = time.AfterFunc(max(due.Sub(now), timerInterval), t.Notify)
	default:
		t.timer.Reset(max(due.Sub(now), timerInterval))
	}
	if !wasSet {
		t.service.activeTopics.Add(1)
	}
	t.due = due
}

// observeLinks tells the streams how busy the links and this node are. t.mu is held.
func (t *Topic) observeLinks(now time.Time) {
	interval := t.service.pollInterval()
	if slices.ContainsFunc(t.protocol.streams, func(st *peerStream) bool { return st.isPeer && !t.service.links.Up(st.region) }) {
		interval = 0 // that region's entries may need relaying
	}
	for _, st := range t.protocol.streams {
		st.pollInterval = interval
		if s := t.senders[st.region]; s != nil && s.flow.Pending() > 0 && t.service.links.Up(st.region) {
			st.stillOnLink(now, s.flow.Pending())
		}
	}
}

// appendGap appends a gap. If that fails, the protocol asks for it again.
func (t *Topic) appendGap(gap storage.Entry) {
	t.log.NewAppender().Append(gap, func(_ storage.Position, err error) {
		if err == nil {
			t.service.logger.Warn("passed over entries that no region within reach has",
				"topic", t.name, "origin", gap.Origin.Region, "first", gap.GapStart, "last", gap.Sequence)
		}
	})
}

// Close stops sending and receiving. The log keeps what its peers still need.
func (t *Topic) Close() {
	t.peersMu.Lock()
	defer t.peersMu.Unlock()
	t.service.loaded.CompareAndDelete(t.name, t)
	t.subscriptions.close()
	t.changeStreams(func(pr *protocol) { t.closed, pr.streams = true, nil })
	t.tasks.Stop()
}
