package progress

import (
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

type Subscription struct {
	region string
	// receivesOrigin reports whether a peer is ever sent the entries of another region's origin.
	receivesOrigin func(region string, origin storage.Origin) bool
	// exists is false until the subscription has been made or heard of.
	exists bool
	state  State

	// unsaved is the acks since the last Encode, unless more than acks has changed.
	unsaved       storage.SequenceSet
	needsFullSave bool

	// peers is nil until SetPeers.
	peers map[string]*peer
	// passed is how far this region's cursor has come in this epoch.
	passed       storage.Marks
	lastUpdateID uint64
}

// New returns a subscription that does not exist yet. The seed starts its update ids, so that a response to an earlier
// owner matches none. receivesOrigin says which peers are sent which origins' entries.
func New(region string, seed uint64, receivesOrigin func(region string, origin storage.Origin) bool) *Subscription {
	return &Subscription{region: region, receivesOrigin: receivesOrigin, lastUpdateID: seed >> 16}
}

// State returns the present state, which must not be changed or kept.
func (s *Subscription) State() *State { return &s.state }

// Live reports whether the subscription exists and is replicated.
func (s *Subscription) Live() bool { return s.exists && !s.state.Epoch.Ended() }

// Ended reports whether only the subscription's end is remembered.
func (s *Subscription) Ended() bool { return s.state.Epoch.Ended() }

// Create starts a subscription that is not live at a position, with what its consumers have acked so far.
func (s *Subscription) Create(now time.Time, at storage.GlobalPosition, acked storage.SequenceSet) {
	created := s.state.stamp(s.region, now)
	s.begin(at, acked)
	s.state.Created = created
}

// CreateFromLocal is Create for a local subscription that has the name of one which a peer is telling of.
// It comes before the Receive that would make the subscription live.
func (s *Subscription) CreateFromLocal(theirs *State, at storage.GlobalPosition, acked storage.SequenceSet) {
	theirs.Epoch = theirs.epochAgainst(&s.state)
	s.begin(at, acked)
}

func (s *Subscription) begin(at storage.GlobalPosition, acked storage.SequenceSet) {
	next := State{Start: storage.SequencesThrough(at.Through), Acks: acked}
	if s.exists {
		// A peer that missed the end still has the subscription, and takes this for a seek.
		next.Epoch = Epoch{Stamp: s.state.Epoch.Stamp, Phase: Renewed}
		next.Start = s.state.before(at)
	}
	s.replace(next)
	s.state.Partitions = 0
}

// SetPartitions says how many of the topic's partitions have the subscription, or its end.
func (s *Subscription) SetPartitions(partitions int) {
	s.state.Partitions, s.needsFullSave = partitions, true
}

func (s *Subscription) Seek(now time.Time, to storage.GlobalPosition) {
	s.replace(State{Epoch: Epoch{Stamp: s.state.stamp(s.region, now)}, Created: s.state.Created, Start: s.state.before(to)})
}

func (s *Subscription) Stop(now time.Time) {
	s.replace(State{Epoch: Epoch{s.state.stamp(s.region, now), Stopped}, Start: s.state.Done()})
}

// Unsubscribe ends the subscription, and gives up the messages that were seen before the end of a log.
func (s *Subscription) Unsubscribe(now time.Time, log storage.Origin, end storage.GlobalPosition) {
	s.replace(State{Epoch: Epoch{s.state.stamp(s.region, now), Unsubscribed}, EndedBy: log, Start: s.state.Done().With(end.Seen)})
}

func (s *Subscription) replace(next State) {
	wasLive := s.Live()
	if wasLive {
		next.Partitions = fewerPartitions(next.Partitions, s.state.Partitions)
	}
	s.state, s.exists = next, true
	s.state.Full = true
	s.state.Attributes = nil
	s.stateReplaced()
	for _, p := range s.peers {
		p.hasSubscription = p.hasSubscription && wasLive
	}
}

// stateReplaced must be called after any change to the state other than added acks.
func (s *Subscription) stateReplaced() {
	s.unsaved, s.needsFullSave, s.passed = storage.SequenceSet{}, true, nil
	for _, p := range s.peers {
		p.reset()
	}
}

// Ack takes what a consumer or an operator has acked in this region.
func (s *Subscription) Ack(numbers storage.SequenceSet) {
	if s.Live() && !s.add(numbers, "").Empty() {
		s.SetBarrier()
	}
}

// add merges acks, and queues the new ones for every peer but the one that they came from. So they get around a link
// that is cut, and outlive the region that made them.
func (s *Subscription) add(numbers storage.SequenceSet, from string) (news storage.SequenceSet) {
	news = numbers.Beyond(s.state.Acks)
	if news.Empty() {
		return news
	}
	s.state.Acks.AddAll(news)
	s.unsaved.AddAll(news)
	for region, p := range s.peers {
		if region != from {
			p.queueAcks(news)
		}
	}
	return news
}

// OnlyAcks reports whether a peer's state can do no more than ack. Otherwise it ends the subscription, makes it live,
// or may undo acks, so that consumers must be closed first.
func (s *Subscription) OnlyAcks(theirs *State) bool {
	mine := &s.state
	order := theirs.epochAgainst(mine).Compare(mine.epochAgainst(theirs))
	switch {
	case !theirs.Full || (s.exists && order < 0):
		return true
	case theirs.Epoch.Ended():
		return order <= 0
	}
	return s.Live() && order == 0 && !s.startsLater(theirs)
}

// startsLater reports whether a peer's subscription is to deliver something that this one began after.
func (s *Subscription) startsLater(theirs *State) bool {
	return !s.state.Start.Beyond(theirs.Done().With(s.state.Acks)).Empty()
}

// Receive merges what a peer has sent, and takes it over. It returns the acks that are new, which
// is all that the cursor needs if OnlyAcks was true. The outcome is for the peer, once it is durable.
func (s *Subscription) Receive(from string, theirs *State) (news storage.SequenceSet, outcome Outcome) {
	mine, sender := &s.state, s.peers[from]
	if sender == nil {
		sender = &peer{} // a region that sends to this one, and is sent nothing
	}
	if epoch := mine.epochAgainst(theirs); epoch != mine.Epoch {
		mine.Epoch = epoch
		s.stateReplaced()
	}
	epoch := theirs.epochAgainst(mine)
	switch order := epoch.Compare(mine.Epoch); {
	case s.exists && order < 0:
		sender.queueFullState()
		return news, Outdated
	case (!s.exists || order > 0) && !theirs.Full:
		return news, NeedsFullState
	case !s.exists || order > 0:
		next := *theirs
		next.Epoch, next.Created = epoch, later(theirs.Created, mine.Created)
		s.replace(next)
		return news, Stored
	case s.Ended():
		return news, Stored
	}

	if theirs.Full {
		mine.Created = later(mine.Created, theirs.Created)
		if partitions := fewerPartitions(mine.Partitions, theirs.Partitions); partitions != mine.Partitions {
			s.SetPartitions(partitions)
		}
		if s.startsLater(theirs) {
			mine.Start = mine.Start.Common(theirs.Start)
			s.stateReplaced()
		}
	}
	news = s.add(theirs.Acks, from)
	if theirs.Full {
		// The peer may have lost what it once confirmed or sent.
		if sender.outdated || mine.lacks(theirs.Start) {
			sender.queueFullState()
		}
		sender.queueAcks(mine.Acks.Beyond(theirs.Acks))
		sender.setBarrier()
	}
	return news, Stored
}

// SetPassed says how far this region's cursor has come, by acks or otherwise. The cursor
// must have been told all of the state, and have had its own acks taken.
func (s *Subscription) SetPassed(passed storage.Marks) {
	if !s.Live() {
		return
	}
	floors, stuck := s.state.Acks.Floors(), false
	for origin, number := range passed.All() {
		advanced := number > max(s.passed.Of(origin), floors.Of(origin))
		stuck = stuck || (advanced && (s.state.Acks.HasAcksAboveFloor(origin) || s.state.Start.HasAcksAboveFloor(origin)))
	}
	s.passed = passed
	s.closeHoles()
	for _, p := range s.peers {
		// The last region to pass a hole is the one that finds out that all have.
		p.wantsResponse = p.wantsResponse || stuck
	}
	s.state.Start.AddAll(storage.SequencesThrough(s.state.Acks.Floors()))
}

// closeHoles counts as acked what no region will deliver.
func (s *Subscription) closeHoles() {
	if s.peers == nil {
		return
	}
	// A region that was retired, or taken off the list, may come back with messages of its own that the others have
	// skipped.
	floors := s.passed.Without(func(origin storage.Origin, _ uint64) bool {
		return origin.Region != s.region && s.peers[origin.Region] == nil
	})
	for region, p := range s.peers {
		if p.passed == nil || slices.ContainsFunc(p.sendsTo, func(other string) bool { return other != s.region && s.peers[other] == nil }) {
			return // the floor would reach a region that has not been asked
		}
		for origin, floor := range floors.All() {
			if theirs, has := p.passed.Lookup(origin); has || origin.Region == region || s.receivesOrigin(region, origin) {
				floors.Set(origin, min(floor, theirs))
			}
		}
	}
	s.add(storage.SequencesThrough(floors), "")
}

// Unsaved reports whether Encode has anything new.
func (s *Subscription) Unsaved() bool { return s.needsFullSave || !s.unsaved.Empty() }

// Encode returns the whole state, or what has changed since the last call.
func (s *Subscription) Encode(full bool) []byte {
	state := s.state
	if !full && !s.needsFullSave {
		state = State{Epoch: state.Epoch, Acks: s.unsaved}
	}
	s.unsaved, s.needsFullSave = storage.SequenceSet{}, false
	return state.Append(nil)
}

// Restore takes in, in order, what Encode returned from the last whole state on.
func (s *Subscription) Restore(records ...[]byte) error {
	for _, record := range records {
		state, err := Decode(record)
		if err != nil {
			return err
		}
		if state.Full {
			s.state, s.exists = *state, true
		} else {
			s.state.Acks.AddAll(state.Acks)
		}
	}
	return nil
}
