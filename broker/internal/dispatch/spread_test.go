package dispatch

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"testing"

	"github.com/RoaringBitmap/roaring/v2/roaring64"
	"pgregory.net/rapid"
)

// times is a schedule that looks at every entry.
type times struct {
	acked          ackSet
	nextToDispatch map[int64]int64
}

func (s times) Due(from, end, after, until int64) *roaring64.Bitmap {
	found := roaring64.New()
	for index, nextToDispatch := range s.nextToDispatch {
		if from <= index && index < end && after < nextToDispatch && nextToDispatch <= until && !s.acked[index] {
			found.Add(uint64(index))
		}
	}
	return found
}

func (s times) NextDue(after int64) int64 {
	next := int64(math.MaxInt64)
	for _, nextToDispatch := range s.nextToDispatch {
		if nextToDispatch > after {
			next = min(next, nextToDispatch)
		}
	}
	return next
}

func (s times) KeepUnacked(indexes *roaring64.Bitmap) {
	for index := range s.acked {
		indexes.Remove(uint64(index))
	}
}

// someSlots has a slot in each sixth of the ring.
var someSlots = []int32{0, 11_000, 22_000, 33_000, 44_000, hashSlots - 1}

// spread drives a core in a mode that spreads, and keeps its own account of who holds what.
type spread struct {
	times
	core    core
	mode    Mode
	keys    Keys
	log     []entryInfo
	now     int64
	members []*member
	holder  map[int64]*member
}

func (w *spread) join(keys Keys) {
	if m := (&member{keys: keys, permits: 2}); w.core.ranges.admit(keys) == nil {
		w.core.join(m, w.mode)
		w.members = append(w.members, m)
	}
}

func (w *spread) leave(m *member) {
	w.core.leave(m)
	w.members = slices.DeleteFunc(w.members, func(other *member) bool { return other == m })
	w.forget(m)
}

func (w *spread) forget(m *member) {
	maps.DeleteFunc(w.holder, func(_ int64, by *member) bool { return by == m })
}

// message returns the chunks of an entry's message, or the entry alone. Clients ack and give back whole messages.
func (w *spread) message(index int64) (indexes []int64) {
	for _, it := range w.log {
		if it.index == index || it.chunkOf != "" && it.chunkOf == w.log[index].chunkOf {
			indexes = append(indexes, it.index)
		}
	}
	return indexes
}

func (w *spread) ack(index int64, tell bool) {
	for _, index := range w.message(index) {
		w.acked[index] = true
		delete(w.holder, index)
		if tell {
			w.core.acked(index)
		}
	}
}

// complete returns the entries of the messages of which one member has every chunk.
func (w *spread) complete() (indexes []int64) {
	for _, index := range slices.Sorted(maps.Keys(w.holder)) {
		if !slices.ContainsFunc(w.message(index), func(i int64) bool { return w.holder[i] != w.holder[index] }) {
			indexes = append(indexes, index)
		}
	}
	return indexes
}

func (w *spread) waits(index int64) bool {
	return !w.acked[index] && w.holder[index] == nil && w.nextToDispatch[index] <= w.now
}

// mayGet is the specification: whether an entry that waits could be sent to m now.
func (w *spread) mayGet(m *member, it entryInfo) bool {
	if m.permits <= 0 || m.backedUp {
		return false
	}
	if it.chunkOf != "" && !it.first {
		before := slices.DeleteFunc(w.message(it.index), func(i int64) bool { return i >= it.index })
		return !slices.ContainsFunc(before, func(i int64) bool { return w.holder[i] != m })
	}
	if m.blocked || w.core.blocked || w.mode == KeyShared && w.core.ranges.owner(it.slot) != m {
		return false
	}
	for _, other := range w.log {
		if by := w.holder[other.index]; w.mode == KeyShared && other.slot == it.slot {
			// Chunks follow their first, so out of order they may wait for a key's former consumer.
			ahead := other.index < it.index && w.waits(other.index) && (!w.keys.OutOfOrder || other.chunkOf == "" || other.first)
			if ahead || by != nil && by != m && !w.keys.OutOfOrder {
				return false
			}
		}
	}
	return true
}

// step deals with one entry if it can. If not, nothing may be waiting that somebody could get.
func (w *spread) step(t *rapid.T) bool {
	w.core.updateDelayed(w.now, int64(len(w.log)))
	if index := w.core.nextToDispatch(); !w.core.noDemand() && index < int64(len(w.log)) {
		it := w.log[index]
		m, wait := w.core.pick(it)
		if m == nil {
			w.core.postpone(it, wait)
			if w.core.nextToDispatch() == index {
				t.Fatalf("entry %d is due again at once", index)
			}
			return true
		}
		if !w.waits(index) || !w.mayGet(m, it) {
			t.Fatalf("%+v, due at %d, went to %+v at %d", it, w.nextToDispatch[index], m, w.now)
		}
		w.core.markSent(m, it)
		w.holder[index] = m
		return true
	}
	for _, it := range w.log {
		if w.waits(it.index) && slices.ContainsFunc(w.members, func(m *member) bool { return w.mayGet(m, it) }) {
			t.Fatalf("%+v is held up for nothing", it)
		}
	}
	return false
}

func (w *spread) publish(t *rapid.T) {
	add := func(it entryInfo, nextToDispatch int64) {
		it.index = int64(len(w.log))
		if nextToDispatch > 0 {
			w.nextToDispatch[it.index] = nextToDispatch
		}
		w.log = append(w.log, it)
	}
	slot := rapid.SampledFrom(someSlots)
	it, nextToDispatch := entryInfo{slot: slot.Draw(t, "slot"), messages: 1}, int64(0)
	if delay := rapid.Int64Range(-8, 5).Draw(t, "delay"); delay >= -1 {
		nextToDispatch = w.now + delay
	}
	chunks := rapid.IntRange(-3, 3).Draw(t, "chunks")
	if chunks < 2 {
		it.messages = rapid.Int64Range(1, 3).Draw(t, "size")
		add(it, nextToDispatch)
		return
	}
	it.chunkOf = fmt.Sprint(len(w.log))
	for i := range chunks {
		it.first, it.last = i == 0, i == chunks-1
		add(it, nextToDispatch)
		if rapid.Bool().Draw(t, "interleaved") {
			add(entryInfo{slot: slot.Draw(t, "slot"), messages: 1}, 0)
		}
	}
}

func (w *spread) actions() map[string]func(*rapid.T) {
	withMember := func(f func(*rapid.T, *member)) func(*rapid.T) {
		return func(t *rapid.T) {
			if len(w.members) > 0 {
				f(t, w.members[rapid.IntRange(0, len(w.members)-1).Draw(t, "member")])
			}
		}
	}
	withHeld := func(f func(int64)) func(*rapid.T) {
		return func(t *rapid.T) {
			if held := w.complete(); len(held) > 0 {
				f(rapid.SampledFrom(held).Draw(t, "held"))
			}
		}
	}
	pump := func(t *rapid.T) {
		for n := rapid.IntRange(1, 30).Draw(t, "entries"); n > 0 && w.step(t); {
			n--
		}
	}
	return map[string]func(*rapid.T){
		"publish": w.publish, "publish more": w.publish, "pump": pump, "pump more": pump,
		"wait": func(t *rapid.T) { w.now += rapid.Int64Range(1, 3).Draw(t, "time") },
		"join": func(t *rapid.T) {
			keys := w.keys
			if keys.Sticky {
				first := rapid.IntRange(0, len(someSlots)-1).Draw(t, "first")
				keys.Ranges = []Range{{someSlots[first], someSlots[min(first+2, len(someSlots)-1)]}}
			}
			w.join(keys)
		},
		"leave":   withMember(func(_ *rapid.T, m *member) { w.leave(m) }),
		"flow":    withMember(func(t *rapid.T, m *member) { w.core.permit(m, rapid.Int64Range(1, 12).Draw(t, "permits")) }),
		"back up": withMember(func(_ *rapid.T, m *member) { w.core.setBackedUp(m, !m.backedUp) }),
		"redeliver all": withMember(func(_ *rapid.T, m *member) {
			w.core.redeliverAll(m)
			w.forget(m)
		}),
		"redeliver one": withHeld(func(index int64) {
			for _, index := range w.message(index) {
				w.core.redeliver(w.holder[index], index)
				delete(w.holder, index)
			}
		}),
		"ack": withHeld(func(index int64) { w.ack(index, true) }),
		"ack from outside": func(t *rapid.T) {
			if len(w.log) > 0 {
				w.ack(rapid.Int64Range(0, int64(len(w.log))-1).Draw(t, "index"), false)
				w.core.reconcile()
			}
		},
		"": w.checkAccounts,
	}
}

func (w *spread) checkAccounts(t *rapid.T) {
	w.core.updateDelayed(w.now, int64(len(w.log)))
	if delayed := w.Due(0, math.MaxInt64, w.now, math.MaxInt64); !delayed.Equals(&w.core.delayed.waiting) {
		t.Fatalf("%v are held back, and %v are delayed", &w.core.delayed.waiting, delayed)
	}
	if w.core.outstanding() != (len(w.holder) > 0) || len(w.core.pendingAcks) != len(w.holder) {
		t.Fatalf("it counts %v as held, and not %v", w.core.pendingAcks, w.holder)
	}
	if w.mode == KeyShared && !w.keys.Sticky && len(w.members) > 0 {
		var next int32
		for _, sh := range w.core.ranges {
			if sh.First != next || sh.size() < 1 {
				t.Fatalf("the shares are %v", w.core.ranges)
			}
			next = sh.Last + 1
		}
		if next != hashSlots || len(w.core.ranges) != len(w.members) {
			t.Fatalf("the shares of %d members are %v", len(w.members), w.core.ranges)
		}
	}
}

// finish checks that nothing is lost: consumers that ack what they get are sent all the rest.
func (w *spread) finish(t *rapid.T) {
	if keys := w.keys; keys.Sticky {
		for _, slot := range someSlots {
			keys.Ranges = []Range{{slot, slot}}
			w.join(keys)
		}
	} else if len(w.members) == 0 {
		w.join(keys)
	}
	w.now += 10
	for _, m := range w.members {
		w.core.setBackedUp(m, false)
		w.core.permit(m, math.MaxInt32)
	}
	for more := true; more; more = w.step(t) {
		for _, index := range w.complete() {
			w.ack(index, true)
		}
	}
	if floor := w.acked.NextUnacked(0); floor != int64(len(w.log)) {
		t.Fatalf("entry %d of %d was never delivered", floor, len(w.log))
	}
	c := &w.core
	if len(c.pendingAcks)+len(c.redeliveries)+len(c.slotHolders)+len(c.chunked.byFirst)+len(c.chunked.byMessage) > 0 || c.unacked != 0 || c.firstQueue() != nil {
		t.Fatalf("state was left behind: %+v", c)
	}
}

func TestKeysDelaysAndChunksKeepTheirPromises(t *testing.T) {
	for name, kind := range map[string]ConsumerOptions{
		"Shared":       {Mode: Shared},
		"auto split":   {Mode: KeyShared},
		"sticky":       {Mode: KeyShared, Keys: Keys{Sticky: true}},
		"out of order": {Mode: KeyShared, Keys: Keys{OutOfOrder: true}},
	} {
		t.Run(name, rapid.MakeCheck(func(t *rapid.T) {
			w := &spread{times: times{ackSet{}, map[int64]int64{}}, mode: kind.Mode, keys: kind.Keys, now: 100, holder: map[int64]*member{}}
			w.core.coreConfig = coreConfig{
				acks: countingAcks{w.acked, map[int64]uint32{}}, schedule: w.times, mode: w.mode,
				maxUnacked: rapid.Int64Range(0, 6).Draw(t, "limit"), maxUnackedInAll: 4 * rapid.Int64Range(0, 4).Draw(t, "limit in all"),
			}
			for range 4 {
				t.Repeat(w.actions())
			}
			w.finish(t)
		}))
	}
}

func TestKeysHashAsInPulsar(t *testing.T) {
	// The low 16 bits of MurmurHash3's 32-bit form, with seed 0.
	for key, want := range map[string]int32{"": 0, "hello": 0x248bfa47 % hashSlots, "test": 0xba6bd213 % hashSlots} {
		if got := slotOf([]byte(key)); got != want {
			t.Errorf("%q has slot %d, want %d", key, got, want)
		}
	}
}
