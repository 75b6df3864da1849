package replicator

import (
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/replicator/internal/progress"
	"github.com/geminga-mq/geminga/storage"
)

// Every message of the simulation is a batch of two, and a mask says which of them are acked.
const wholly = 3

// subscriber runs one replicated subscription in a world. It stands in for
// Subscriptions and the cursor, and uses the real merge, exchange and encodings.
type subscriber struct {
	*world
	rules ackFlaw
	desks map[*memoryLog]*desk
	// calm leaves out seeks and unsubscribes, which wipe the slate. Until deafUntil, only entries get through.
	calm      bool
	deafUntil time.Time
	ackAudit
}

func subscribing(rules ackFlaw) func(*world) passenger {
	return func(w *world) passenger {
		u := &subscriber{world: w, rules: rules, desks: map[*memoryLog]*desk{}, calm: w.random.IntN(3) == 0, ackAudit: newAckAudit()}
		if w.random.IntN(2) == 0 {
			u.deafUntil = w.now.Add(w.upTo(time.Minute))
		}
		return u
	}
}

// desk is the subscription in one log.
type desk struct {
	log      *memoryLog
	progress *progress.Subscription
	// cursor has a mask for each index. It is nil if the region has no such subscription.
	cursor map[int64]uint64
	// applied is what the cursor has been told of other regions' acks.
	applied storage.SequenceSet
	// The rest of a write waits for it to be durable.
	dirty, saving bool
	afterSave     []func()
	due           time.Time

	savedCursor map[int64]uint64
	records     [][]byte
	// caughtUp is the log's bounds when the cursor was last looked at, or zero if it has changed since.
	caughtUp [2]int64
	// trimmed is how far the audit has followed the log.
	trimmed int64
}

func passes(cursor map[int64]uint64, e *storage.Entry) bool {
	return e.Kind != storage.Message || cursor[e.Index] == wholly
}

func (d *desk) floor(cursor map[int64]uint64) int64 {
	index := d.log.first
	for index < d.log.end() && passes(cursor, &d.log.entries[index]) {
		index++
	}
	return index
}

func (d *desk) place(index int64) storage.GlobalPosition {
	p := storage.GlobalPosition{Through: d.log.through(index)}
	for _, e := range d.log.entries[:index] {
		if !e.Local && e.Kind == storage.Message {
			p.Seen.Add(e.Origin, e.Sequence, e.Sequence)
		}
	}
	return p
}

func (d *desk) moveTo(index int64) {
	d.cursor, d.applied = map[int64]uint64{}, storage.SequenceSet{}
	for i := range index {
		d.cursor[i] = wholly
	}
}

func maskIn(n storage.SequenceSet, e *storage.Entry) uint64 {
	if remaining := n.Remaining(e.Origin, e.Sequence); remaining != nil {
		return wholly &^ remaining[0]
	} else if n.Has(e.Origin, e.Sequence) {
		return wholly
	}
	return 0
}

// restore gives a desk the state that it has saved.
func (u *subscriber) restore(d *desk) {
	d.progress = progress.New(d.log.origin.Region, u.random.Uint64(), d.log.ShouldReplicate)
	if err := d.progress.Restore(d.records...); err != nil {
		u.failf("restoring: %v", err)
	}
}

func (u *subscriber) started(s *site) {
	d := u.desks[s.log]
	if d == nil {
		d = &desk{log: s.log}
		u.desks[s.log] = d
	}
	u.restore(d)
	s.exchange.paused = func(peer string) bool { return !d.progress.PeerStatus(peer).HasSubscription && !u.rules.noGate }
	d.cursor, d.applied = maps.Clone(d.savedCursor), storage.SequenceSet{}
	d.dirty, d.saving, d.afterSave, d.due, d.caughtUp = false, false, nil, time.Time{}, [2]int64{}
	if d.progress.Live() {
		u.apply(d, d.progress.State().Done())
	}
}

func (u *subscriber) linkedUp(s *site, peer string) {
	if !u.rules.noResync {
		u.desks[s.log].progress.Resync(peer)
	}
}

func (u *subscriber) hold(s *site) int64 {
	if d := u.desks[s.log]; d.cursor != nil {
		return min(d.floor(d.cursor), d.floor(d.savedCursor))
	}
	return s.log.end()
}

func (u *subscriber) act(s *site) {
	d, l := u.desks[s.log], s.log
	u.catchUp(s, d)
	d.caughtUp = [2]int64{}
	somewhere := l.first + u.random.Int64N(l.end()-l.first+1)
	switch luck := u.random.IntN(100); {
	case d.cursor == nil && luck < 25:
		somewhere = u.startFrom(s, somewhere, l.end())
		d.moveTo(somewhere)
		u.replicate(d)
	case d.cursor == nil:
	case !d.progress.Live():
		if luck < 25 {
			u.replicate(d)
		}
	case luck < 45:
		for range 3 {
			u.ack(d, l.first+u.random.Int64N(l.end()-l.first+1), 1+u.random.Uint64N(wholly))
		}
	case luck < 55: // a cumulative ack, or a skip
		for index := d.floor(d.cursor); index < somewhere; index++ {
			u.ack(d, index, wholly)
		}
		if u.rules.cumulativeFloors {
			d.progress.Ack(storage.SequencesThrough(d.place(somewhere).Through))
		}
	case luck < 63:
		u.drop(d, somewhere)
	case u.calm:
	case luck < 70:
		somewhere = u.startFrom(s, somewhere, d.floor(d.cursor))
		d.progress.Seek(u.clock(s), u.placeFor(d, somewhere))
		d.moveTo(somewhere)
		u.noteSeek(d, somewhere)
		u.saveWhole(d)
	case luck < 73:
		d.progress.Unsubscribe(u.clock(s), l.origin, u.placeFor(d, l.end()))
		u.noteSeen(d, l.end())
		d.cursor = nil
		u.saveWhole(d)
	case luck < 74:
		d.progress.Stop(u.clock(s))
		u.saveWhole(d)
	}
}

// startFrom returns where a cursor with a floor comes to stand if it is put to an index.
func (u *subscriber) startFrom(s *site, index, floor int64) int64 {
	if u.rules.startsAmongUnneeded {
		u.auditBacklogIsKept(s, s.log.first)
		return s.log.first
	}
	// What lies below the promise is kept by the subscription itself, in the regions that have it.
	u.auditBacklogIsKept(s, max(index, s.log.unneeded))
	return max(index, min(s.log.unneeded, floor))
}

// clock is a region's own, which may be minutes off.
func (u *subscriber) clock(s *site) time.Time {
	return u.now.Add(time.Duration(s.log.origin.Incarnation%7) * 20 * time.Second)
}

func (u *subscriber) placeFor(d *desk, index int64) storage.GlobalPosition {
	p := d.place(index)
	if u.rules.seenThrough {
		p.Seen = storage.SequencesThrough(p.Through)
	}
	return p
}

func (u *subscriber) replicate(d *desk) {
	floor := d.floor(d.cursor)
	u.noteCreation(d, floor)
	d.progress.Create(u.clock(u.site(d.log.origin.Region)), d.place(floor), storage.SequenceSet{})
	u.saveWhole(d)
}

func (u *subscriber) ack(d *desk, index int64, mask uint64) {
	if index == d.log.end() || passes(d.cursor, &d.log.entries[index]) {
		return
	}
	e := &d.log.entries[index]
	d.cursor[index], d.dirty = d.cursor[index]|mask, true
	if !e.Local {
		var n storage.SequenceSet
		n.AddPart(e.Origin, e.Sequence, []uint64{wholly &^ mask})
		d.progress.Ack(n)
		u.noteAck(d, e, mask)
	}
}

func (u *subscriber) drop(d *desk, below int64) {
	for index := range below {
		d.cursor[index], d.dirty, d.caughtUp = wholly, true, [2]int64{}
	}
	if u.rules.dropsAreAcks {
		d.progress.Ack(d.place(below).Seen)
	}
}

// apply takes acks from other regions, for the entries that are there and those to come.
func (u *subscriber) apply(d *desk, news storage.SequenceSet) {
	d.applied.AddAll(news)
	if d.applied.Empty() {
		return
	}
	for i := d.log.first; i < d.log.end(); i++ {
		if e := &d.log.entries[i]; !e.Local && !passes(d.cursor, e) {
			if mask := maskIn(d.applied, e) &^ d.cursor[i]; mask != 0 {
				u.auditDiscard(d, e, mask)
				d.cursor[i], d.dirty = d.cursor[i]|mask, true
			}
		}
	}
	if u.rules.noEarlyAcks {
		d.applied = storage.SequenceSet{}
	}
}

func (u *subscriber) saveWhole(d *desk) {
	d.savedCursor, d.records = maps.Clone(d.cursor), [][]byte{d.progress.Encode(true)}
}

func (u *subscriber) save(s *site, d *desk) {
	if d.saving || (!d.dirty && !d.progress.Unsaved() && len(d.afterSave) == 0) {
		return
	}
	delay := u.upTo(100 * time.Millisecond)
	d.saving = true
	if u.lossy && u.random.IntN(5) == 0 {
		delay = u.upTo(2 * time.Second)
	}
	u.within(s, delay, func() {
		d.savedCursor, d.records = maps.Clone(d.cursor), append(d.records, d.progress.Encode(false))
		waiting := d.afterSave
		d.dirty, d.saving, d.afterSave = false, false, nil
		for _, do := range waiting {
			do()
		}
	})
}

func (u *subscriber) catchUp(s *site, d *desk) {
	bounds := [2]int64{s.log.first - 1, s.log.end()}
	d.progress.SetPeers(s.peers)
	if d.progress.Live() && d.caughtUp != bounds {
		d.caughtUp = bounds
		u.apply(d, storage.SequenceSet{})
		passed := d.log.through(d.floor(d.cursor))
		u.notePassed(d, passed)
		d.progress.SetPassed(passed)
	}
}

func (u *subscriber) step(s *site) {
	d := u.desks[s.log]
	u.auditRelease(s, d)
	u.catchUp(s, d)
	for _, peer := range s.peers {
		if !u.linked(s.name, peer) {
			continue
		}
		if flight, update := d.progress.Update(u.now, peer); update != nil {
			frame := update.Append(nil)
			u.lastUpdate = u.now
			if u.now.After(u.deafUntil) {
				u.post(s, peer, func(to *site) { u.receive(to, s.name, flight, frame) })
			}
		}
		if at, due := d.progress.NextUpdate(peer); due && (!d.due.After(u.now) || at.Before(d.due)) {
			d.due = at
			u.poke(s, at.Sub(u.now))
		}
	}
	u.save(s, d)
}

func (u *subscriber) receive(s *site, from string, flight uint64, frame []byte) {
	d := u.desks[s.log]
	theirs, err := progress.Decode(frame)
	if err != nil {
		u.failf("an update: %v", err)
		return
	}
	u.catchUp(s, d)
	if u.rules.update != nil && d.progress.Live() {
		u.rules.update(d.progress.State(), theirs)
	}
	onlyAcks, ends, wasLive := d.progress.OnlyAcks(theirs), theirs.Epoch.Ended(), d.progress.Live()
	if !onlyAcks && !ends && !wasLive && d.cursor != nil {
		u.noteCreation(d, d.floor(d.cursor))
		d.progress.CreateFromLocal(theirs, d.place(d.floor(d.cursor)), storage.SequenceSet{})
	}
	news, outcome := d.progress.Receive(from, theirs)
	switch state := d.progress.State(); {
	case onlyAcks:
		if wasLive {
			u.apply(d, news)
		}
	case !ends:
		local := d.cursor
		d.moveTo(0)
		maps.Copy(d.cursor, local)
		maps.DeleteFunc(d.cursor, func(index int64, _ uint64) bool { return !d.log.entries[index].Local })
		u.apply(d, state.Done())
	case wasLive:
		u.apply(d, state.Start)
		d.applied = storage.SequenceSet{}
		if state.Epoch.Phase == progress.Unsubscribed && !slices.ContainsFunc(d.log.entries[d.log.first:], func(e storage.Entry) bool {
			return !passes(d.cursor, &e) && e.Origin != state.EndedBy
		}) {
			d.cursor = nil
		}
	}
	if !onlyAcks {
		u.saveWhole(d)
	}
	d.caughtUp = [2]int64{}
	u.catchUp(s, d)
	u.answer(s, from, d.progress.Respond(flight, outcome))
	if u.rules.noPassingOn && !news.Empty() {
		for _, peer := range s.peers {
			if id, update := d.progress.Update(u.now, peer); update != nil {
				d.progress.Confirm(peer, progress.Response{UpdateID: id})
			}
		}
	}
}

func (u *subscriber) answer(s *site, to string, r progress.Response) {
	if u.rules.receipt != nil {
		r.Passed = r.Passed.Clone()
		u.rules.receipt(&r)
	}
	d, frame := u.desks[s.log], r.Append(nil)
	d.afterSave = append(d.afterSave, func() {
		u.post(s, to, func(to *site) {
			r, err := progress.DecodeResponse(frame)
			if err != nil {
				u.failf("a receipt: %v", err)
			}
			u.desks[to.log].progress.Confirm(s.name, r)
		})
	})
}
