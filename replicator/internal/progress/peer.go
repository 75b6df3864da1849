package progress

import (
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage"
)

// A peer is sent one update at a time, with all that it has not confirmed. Acks that come meanwhile gather
// for the next, so their cost goes by round trips and not by messages. Repeating an update is harmless.
const (
	// An update that is not confirmed is sent again after a pause that doubles between these.
	minResendDelay, maxResendDelay = 250 * time.Millisecond, 4 * time.Second
	// fullStateInterval is how often an update carries the full state while acks flow, so that no difference lasts.
	fullStateInterval = time.Minute
)

type Outcome byte

const (
	// Stored says that the region has all of it, durably.
	Stored Outcome = iota
	// NeedsFullState says that the region lacks the subscription or this epoch, so acks alone are of no use to it.
	NeedsFullState
	// Outdated says that the region is in a later epoch.
	Outdated
	// Refused says that the region cannot take it now.
	Refused
)

type Response struct {
	UpdateID uint64
	Outcome  Outcome
	Refusal  string
	// Passed is how far the region's cursor has come, and Peers is whom it sends acks to.
	Passed storage.Marks
	Peers  []string
}

type peer struct {
	// What the next update must carry: the full state, some acks, or nothing, just to get a response.
	needsFull     bool
	acks          storage.SequenceSet
	wantsResponse bool
	// beforeBarrier says that some of those acks are before the barrier: see SetBarrier.
	beforeBarrier bool

	inflight     *inflightUpdate
	sendAt       time.Time
	resendPauses tasks.Backoff
	fullSentAt   time.Time

	hasSubscription bool
	outdated        bool
	refusal         string
	synced          time.Time
	passed          storage.Marks
	sendsTo         []string
}

type inflightUpdate struct {
	id            uint64
	sent          time.Time
	full          bool
	acks          storage.SequenceSet
	beforeBarrier bool
}

func (p *peer) queueAcks(acks storage.SequenceSet) {
	if !p.needsFull {
		p.acks.AddAll(acks)
	}
}

func (p *peer) queueFullState() { p.needsFull, p.acks = true, storage.SequenceSet{} }

// reset forgets the update in flight, since its response would confirm a state that has been replaced.
func (p *peer) reset() {
	p.queueFullState()
	p.inflight, p.sendAt, p.passed = nil, time.Time{}, nil
}

func (p *peer) hasQueued() bool { return p.needsFull || !p.acks.Empty() }

func (p *peer) setBarrier() {
	p.beforeBarrier = p.hasQueued()
	if p.inflight != nil {
		p.inflight.beforeBarrier = p.inflight.full || !p.inflight.acks.Empty()
	}
}

// SetBarrier puts a barrier after all that the peers have yet to confirm. Only the acks that come from other regions,
// or follow from theirs, fall after it: any other change moves it along.
func (s *Subscription) SetBarrier() {
	for _, p := range s.peers {
		p.setBarrier()
	}
}

// SetPeers names the regions that are to have the subscription.
func (s *Subscription) SetPeers(regions []string) {
	peers := make(map[string]*peer, len(regions))
	for _, region := range regions {
		peers[region] = s.peers[region]
		if peers[region] == nil {
			peers[region] = &peer{needsFull: true}
		}
	}
	s.peers = peers
}

// Resync takes it that a peer knows nothing, as after its link was down: it may have been rebuilt.
func (s *Subscription) Resync(region string) {
	if p := s.peers[region]; p != nil {
		p.reset()
		p.hasSubscription = false
	}
}

// SendFullState has every peer sent the full state, for a change to what accompanies it.
func (s *Subscription) SendFullState() {
	for _, p := range s.peers {
		p.queueFullState()
	}
}

// NextUpdate returns when an update for a peer is due, if one is.
func (s *Subscription) NextUpdate(region string) (at time.Time, due bool) {
	p := s.peers[region]
	if p == nil || !s.exists {
		return at, false
	}
	return p.sendAt, p.inflight != nil || p.hasQueued() || p.wantsResponse
}

// Update returns what to send to a peer now, if anything. It is to be encoded before the next call of any method.
func (s *Subscription) Update(now time.Time, region string) (id uint64, update *State) {
	if at, due := s.NextUpdate(region); !due || now.Before(at) {
		return 0, nil
	}
	p := s.peers[region]
	if p.inflight == nil {
		s.lastUpdateID++
		p.inflight = &inflightUpdate{
			id:   s.lastUpdateID,
			sent: now,
			full: p.needsFull || now.Sub(p.fullSentAt) > fullStateInterval,
			acks: p.acks,

			beforeBarrier: p.needsFull || p.beforeBarrier,
		}
		p.needsFull, p.acks, p.wantsResponse, p.beforeBarrier = false, storage.SequenceSet{}, false, false
		p.resendPauses = tasks.Backoff{Min: minResendDelay, Max: maxResendDelay, Exact: true}
	}
	p.sendAt = now.Add(p.resendPauses.Next())
	if p.inflight.full || p.needsFull {
		p.fullSentAt = now
		return p.inflight.id, &s.state
	}
	// Later acks go along, in case only the responses are being lost.
	return p.inflight.id, &State{Epoch: s.state.Epoch, Acks: p.inflight.acks.With(p.acks)}
}

// Respond returns the response to an update that Receive has taken. Call SetPassed between the two.
func (s *Subscription) Respond(updateID uint64, outcome Outcome) Response {
	return Response{UpdateID: updateID, Outcome: outcome, Passed: s.passed, Peers: slices.Sorted(maps.Keys(s.peers))}
}

func (s *Subscription) Confirm(region string, r Response) {
	p := s.peers[region]
	if p == nil || p.inflight == nil || p.inflight.id != r.UpdateID {
		return
	}
	p.refusal = r.Refusal
	switch r.Outcome {
	case Refused:
		return
	case NeedsFullState:
		p.synced = time.Time{}
		s.Resync(region)
		return
	case Stored:
		p.synced, p.passed, p.sendsTo = p.inflight.sent, r.Passed, r.Peers
	}
	// A peer that is ahead will send its state, unless replication goes one way only. Repeating would not help.
	p.outdated, p.hasSubscription = r.Outcome == Outdated, true
	p.inflight, p.sendAt = nil, time.Time{}
	if s.Live() {
		s.closeHoles()
	}
}

type PeerStatus struct {
	// HasSubscription says that the peer knows the subscription, and so keeps the messages that it needs.
	HasSubscription bool
	// CaughtUp says that it has confirmed the present state.
	CaughtUp bool
	// ReachedBarrier says that it has confirmed all that is before the barrier.
	ReachedBarrier bool
	// Synced is when the last state that it has confirmed was the present one. It is zero if that is unknown.
	Synced time.Time
	// Waiting says why it takes no more, if it has said so.
	Waiting string
}

// RefreshSynced brings Synced up to now for the peers that are caught up and reachable. Otherwise the first ack after
// an idle hour would look an hour late.
func (s *Subscription) RefreshSynced(now time.Time, up func(region string) bool) {
	for region, p := range s.peers {
		if !p.synced.IsZero() && s.PeerStatus(region).CaughtUp && up(region) {
			p.synced = now
		}
	}
}

func (s *Subscription) PeerStatus(region string) PeerStatus {
	p := s.peers[region]
	if p == nil {
		return PeerStatus{HasSubscription: s.peers != nil || !s.Live()}
	}
	confirmed := !p.hasQueued() && (p.inflight == nil || (!p.inflight.full && p.inflight.acks.Empty()))
	reached := !p.needsFull && !p.beforeBarrier && (p.inflight == nil || !p.inflight.beforeBarrier)
	status := PeerStatus{
		HasSubscription: p.hasSubscription || !s.Live(),
		CaughtUp:        !s.exists || (confirmed && !p.outdated),
		ReachedBarrier:  !s.exists || (reached && !p.outdated),
		Synced:          p.synced,
		Waiting:         p.refusal,
	}
	if p.outdated && p.refusal == "" {
		status.Waiting = region + " has a later seek or unsubscribe, which has yet to come here"
	}
	return status
}
