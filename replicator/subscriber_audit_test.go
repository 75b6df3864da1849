package replicator

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/internal/tier"
	"github.com/geminga-mq/geminga/replicator/internal/progress"
	"github.com/geminga-mq/geminga/storage"
)

// ackAudit is what consumers and operators really did. The checks rest on it, and not on any region's state.
type ackAudit struct {
	acks []ackEvent
	// given is the messages that a seek or an unsubscribe gave up in a region which had seen them.
	given map[number]bool
	// began is the furthest that a first creation began.
	began storage.Marks
	// replays has, for the epoch of each seek, the numbers before which it went.
	replays   map[progress.Epoch]storage.Marks
	creations []creation
	// ended has the logs in which the subscription has ended at some time, and so stopped holding peers back.
	ended map[*memoryLog]bool
	// passed is the furthest that each region's cursor has come, in any epoch (the zero one) and in each.
	passed map[regionEpoch]storage.Marks
	// unasked is the furthest that some region came while it did not count the given one as a peer.
	unasked    map[string]storage.Marks
	lastUpdate time.Time
}

type number struct {
	origin   storage.Origin
	sequence uint64
}

type regionEpoch struct {
	region string
	epoch  progress.Epoch
}

type ackEvent struct {
	number
	mask    uint64
	epoch   progress.Epoch
	log     *memoryLog
	durable *bool
}

type creation struct {
	log   *memoryLog
	peers []string
	// marks are the log's at the time, and start is where the subscription began.
	marks, start storage.Marks
}

func newAckAudit() ackAudit {
	return ackAudit{
		given: map[number]bool{}, ended: map[*memoryLog]bool{}, replays: map[progress.Epoch]storage.Marks{},
		passed: map[regionEpoch]storage.Marks{}, unasked: map[string]storage.Marks{},
	}
}

func (u *subscriber) noteAck(d *desk, e *storage.Entry, mask uint64) {
	durable := new(false)
	u.acks = append(u.acks, ackEvent{number{e.Origin, e.Sequence}, mask, d.progress.State().Epoch, d.log, durable})
	d.afterSave = append(d.afterSave, func() { *durable = true })
}

func (u *subscriber) noteSeen(d *desk, below int64) {
	for _, e := range d.log.entries[:below] {
		if e.Kind == storage.Message {
			u.given[number{e.Origin, e.Sequence}] = true
		}
	}
}

func (u *subscriber) noteSeek(d *desk, index int64) {
	u.noteSeen(d, index)
	u.replays[d.progress.State().Epoch] = d.place(index).Through
}

func (u *subscriber) noteCreation(d *desk, index int64) {
	if d.progress.Ended() {
		u.noteSeen(d, index)
		return
	}
	start := d.place(index).Through
	u.began = mergeMarks(u.began, start)
	u.creations = append(u.creations, creation{d.log, u.site(d.log.origin.Region).peers, d.log.marks.Clone(), start})
}

func (u *subscriber) notePassed(d *desk, passed storage.Marks) {
	s := u.site(d.log.origin.Region)
	for _, key := range []regionEpoch{{region: s.name}, {s.name, d.progress.State().Epoch}} {
		u.passed[key] = mergeMarks(u.passed[key], passed)
	}
	for _, other := range u.sites {
		if other != s && !slices.Contains(u.site(s.name).peers, other.name) && (s.only == nil || slices.Contains(s.only, other.name)) {
			u.unasked[other.name] = mergeMarks(u.unasked[other.name], passed)
		}
	}
}

// auditDiscard checks that there is a reason for a region not to deliver a message, at another's word.
func (u *subscriber) auditDiscard(d *desk, e *storage.Entry, mask uint64) {
	region, epoch, n := d.log.origin.Region, d.progress.State().Epoch, number{e.Origin, e.Sequence}
	before, sought := u.replays[epoch]
	replayed, key := sought && e.Sequence > before.Of(e.Origin), regionEpoch{region: region}
	if replayed {
		key.epoch = epoch
	} else if u.given[n] || e.Sequence <= u.began.Of(e.Origin) {
		return
	}
	for _, a := range u.acks {
		if a.number == n && (!replayed || a.epoch == epoch) {
			mask &^= a.mask
		}
	}
	if mask != 0 && e.Sequence > u.passed[key].Of(e.Origin) && e.Sequence > u.unasked[region].Of(e.Origin) {
		u.failf("discard: %s passes entry %d of %s, which nobody has acked or given up (after a seek before it: %v)", region, e.Sequence, e.Origin.Region, replayed)
	}
}

// auditRelease checks that a region which has not heard of the subscription lets go of nothing that it needs.
func (u *subscriber) auditRelease(s *site, d *desk) {
	firstLife := u.audit.logs[slices.IndexFunc(u.audit.logs, func(l *memoryLog) bool { return l.origin.Region == s.name })] == s.log
	if d.progress.Ended() {
		u.ended[s.log] = true
	}
	for ; d.trimmed < s.log.first; d.trimmed++ {
		e := &s.log.entries[d.trimmed]
		if e.Kind != storage.Message || e.Local || e.Index < s.log.expired || len(d.records) > 0 || !firstLife {
			continue
		}
		for _, c := range u.creations {
			maker := u.site(c.log.origin.Region)
			// A region that has lost its folders may have reported the entry before it made the subscription.
			reported := slices.ContainsFunc(u.audit.logs, func(l *memoryLog) bool {
				return l != c.log && l.origin.Region == maker.name && l.marks.Of(e.Origin) >= e.Sequence
			})
			if maker.log == c.log && !u.ended[c.log] && !reported && slices.Contains(c.peers, s.name) && slices.Contains(s.peers, maker.name) &&
				e.Sequence > c.marks.Of(e.Origin) && u.isFor(e, maker.name) {
				u.failf("release: %s lets entry %d of %s go before it knows of %s's subscription", s.name, e.Sequence, e.Origin.Region, maker.name)
			}
		}
	}
}

// mesh returns the members that send to all the others.
func (u *subscriber) mesh() (desks []*desk) {
	for _, name := range u.members {
		if s := u.site(name); len(s.peers) == len(u.members)-1 {
			desks = append(desks, u.desks[s.log])
		}
	}
	return desks
}

func (u *subscriber) verify() {
	if u.now.Sub(u.lastUpdate) < time.Minute {
		u.failf("stall: regions still send acks")
	}
	mesh := u.mesh()
	if len(mesh) == 0 {
		return
	}
	first := mesh[0].progress
	for _, d := range mesh {
		name, state := d.log.origin.Region, d.progress.State()
		if state.Epoch != first.State().Epoch || d.progress.Live() != first.Live() {
			u.failf("apart: %s is in epoch %v, and %s in %v", name, state.Epoch, mesh[0].log.origin.Region, first.State().Epoch)
		}
		if d.progress.Live() {
			u.verifyResumes(d, mesh)
			u.auditBacklogIsKept(u.site(name), max(d.floor(d.cursor), d.log.unneeded))
		}
	}
	if u.failure == nil && first.Live() && len(mesh) == len(u.members) {
		u.verifyDetour(mesh)
		u.verifyHolesClose(mesh)
	}
}

// verifyResumes checks that a consumer which moved here would get nothing that it has acked, and all that it has asked for.
func (u *subscriber) verifyResumes(d *desk, mesh []*desk) {
	name, state := d.log.origin.Region, d.progress.State()
	done := state.Done()
	for _, other := range mesh {
		if !done.Beyond(other.progress.State().Done()).Empty() {
			u.failf("apart: %s is done with more than %s", name, other.log.origin.Region)
		}
	}
	for _, e := range d.log.entries[d.log.first:] {
		if e.Kind != storage.Message || e.Local {
			continue
		}
		for _, a := range u.acks {
			survives := *a.durable && slices.Contains(mesh, u.desks[a.log])
			if survives && a.epoch == state.Epoch && a.number == (number{e.Origin, e.Sequence}) && a.mask&^d.cursor[e.Index] != 0 {
				u.failf("repeat: %s would deliver entry %d of %s, which was acked in %s", name, e.Sequence, e.Origin.Region, a.log.origin.Region)
			}
		}
		for _, c := range u.creations {
			if c.log == d.log && state.Epoch == (progress.Epoch{}) && e.Sequence > c.start.Of(e.Origin) && state.Start.Beyond(state.Acks).Has(e.Origin, e.Sequence) &&
				!state.Acks.Has(e.Origin, e.Sequence) {
				u.failf("start: %s made the subscription before entry %d of %s, and does not get it", name, e.Sequence, e.Origin.Region)
			}
		}
	}
}

// verifyDetour checks that an ack gets round a link that is cut, within a second.
func (u *subscriber) verifyDetour(mesh []*desk) {
	if len(mesh) < 3 {
		return
	}
	from, to := u.site(mesh[0].log.origin.Region), mesh[1]
	_ = u.append(from, storage.Entry{Count: 1}, func() {}) // a log refuses only copies
	u.run(5 * time.Second)
	u.cut[pair(from.name, to.log.origin.Region)] = true
	last := from.log.end() - 1
	u.ack(mesh[0], last, wholly)
	u.world.step(from)
	u.run(time.Second)
	if e := &from.log.entries[last]; !to.progress.State().Acks.Has(e.Origin, e.Sequence) {
		u.failf("detour: an ack in %s does not reach %s", from.name, to.log.origin.Region)
	}
	u.heal()
}

// verifyHolesClose has every region drop what it has left, one after the other. The state must then be only floors.
func (u *subscriber) verifyHolesClose(mesh []*desk) {
	for _, d := range mesh {
		u.drop(d, d.log.end())
		u.world.step(u.site(d.log.origin.Region))
		u.run(5 * time.Second)
	}
	for _, d := range mesh {
		state := d.progress.State()
		for origin := range d.log.marks.All() {
			// Acks may stay beyond the marks, for messages that were lost with their region.
			floor := state.Acks.Floors().Of(origin)
			// So do the holes of a region that has been retired, since it may come back with them.
			if state.Acks.HasAcksAboveFloor(origin) && slices.Contains(u.members, origin.Region) && !slices.ContainsFunc(mesh, func(d *desk) bool { return d.log.marks.Of(origin) <= floor }) {
				u.failf("pinned: %s keeps holes in the acks of %s, which every region has passed", d.log.origin.Region, origin.Region)
			}
		}
	}
}

// ackFlaw takes a rule of replicated subscriptions out.
type ackFlaw struct {
	dropsAreAcks, cumulativeFloors, seenThrough, noEarlyAcks, noPassingOn, noResync, noGate, startsAmongUnneeded bool

	update  func(mine, theirs *progress.State)
	receipt func(*progress.Response)
}

func TestSimulationOfAcks(t *testing.T) {
	t.Parallel()
	var acks, seeks int
	for seed := *firstSeed; seed < *firstSeed+*schedules; seed++ {
		w := simulate(seed, flaw{}, subscribing(ackFlaw{}))
		if w.failure != nil {
			t.Fatalf("-schedule %d: %v", seed, w.failure)
		}
		u := w.passengers[0].(*subscriber)
		acks, seeks = acks+len(u.acks), seeks+len(u.replays)
	}
	if *schedules > 20 && (acks == 0 || seeks == 0) {
		t.Errorf("the schedules had %d acks and %d seeks", acks, seeks)
	}
}

func TestSimulationFailsIfAcksAheadOfTheirEntriesAreOverlooked(t *testing.T) {
	t.Parallel()
	for seed := range uint64(1000) {
		if err := simulate(seed, flaw{overlooksAcks: true}, subscribing(ackFlaw{})).failure; err != nil && strings.Contains(err.Error(), ": acked reuse") {
			t.Logf("schedule %d: %v", seed, err)
			return
		}
	}
	t.Error("no schedule shows that the rule is needed")
}

func TestSimulationFailsIfNothingIsKeptForThePeersSubscriptions(t *testing.T) {
	t.Parallel()
	for seed := range uint64(100) {
		if err := simulate(seed, flaw{keepsNothingForPeers: true}, subscribing(ackFlaw{})).failure; err != nil && strings.Contains(err.Error(), ": backlog") {
			t.Logf("schedule %d: %v", seed, err)
			return
		}
	}
	t.Error("no schedule shows that the rule is needed")
}

func TestSimulationFailsWithoutEachRuleForAcks(t *testing.T) {
	tier.Full(t)
	t.Parallel()
	for _, c := range []struct {
		rule, failure string
		// seed is where the search starts, so that it is short.
		seed uint64
		ackFlaw
	}{
		{"what a policy drops is not acked", "discard", 0, ackFlaw{dropsAreAcks: true}},
		{"a cumulative ack leaves out stubs and gaps", "discard", 0, ackFlaw{cumulativeFloors: true}},
		{"a seek or an unsubscribe gives up only what was seen", "discard", 0, ackFlaw{seenThrough: true}},
		{"an ack waits for its message", "repeat", 0, ackFlaw{noEarlyAcks: true}},
		{"acks are passed on", "detour", 0, ackFlaw{noPassingOn: true}},
		{"a peer whose link comes up is told everything", "apart", 626, ackFlaw{noResync: true}},
		{"a peer learns of a subscription first", "release", 26, ackFlaw{noGate: true}},
		{"a subscription does not start among unneeded entries", "backlog", 268, ackFlaw{startsAmongUnneeded: true}},
		{"acks from before a seek do not count after it", "discard", 0, ackFlaw{update: func(mine, theirs *progress.State) {
			if !theirs.Full && theirs.Epoch.Compare(mine.Epoch) < 0 {
				theirs.Epoch = mine.Epoch
			}
		}}},
		{"two creations take the earlier start", "start", 72, ackFlaw{update: func(mine, theirs *progress.State) {
			if theirs.Full && theirs.Epoch == mine.Epoch {
				mine.Start = mine.Start.With(theirs.Start)
				theirs.Start = mine.Start.With(storage.SequenceSet{})
			}
		}}},
		{"a floor waits for every region", "discard", 0, ackFlaw{receipt: func(r *progress.Response) {
			for origin := range r.Passed.All() {
				r.Passed.Set(origin, r.Passed.Of(origin)+1000)
			}
		}}},
		{"a floor passes what every region has", "pinned", 0, ackFlaw{receipt: func(r *progress.Response) { r.Passed = r.Passed[:0] }}},
	} {
		t.Run(c.rule, func(t *testing.T) {
			t.Parallel()
			for i := range uint64(1000) {
				seed := (c.seed + i) % 1000
				if err := simulate(seed, flaw{}, subscribing(c.ackFlaw)).failure; err != nil && strings.Contains(err.Error(), ": "+c.failure) {
					t.Logf("schedule %d: %v", seed, err)
					return
				}
			}
			t.Error("no schedule shows that the rule is needed")
		})
	}
}
