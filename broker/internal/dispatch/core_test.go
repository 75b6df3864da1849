package dispatch

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

type ackSet map[int64]bool

func (a ackSet) NextUnacked(from int64) int64 {
	for a[from] {
		from++
	}
	return from
}

func (ackSet) Redeliveries() map[int64]uint32 { return nil }
func (ackSet) SetRedeliveries(int64, uint32)  {}
func (ackSet) ForgetRedeliveries()            {}

// countingAcks also saves redelivery counts.
type countingAcks struct {
	ackSet
	counts map[int64]uint32
}

func (a countingAcks) Redeliveries() map[int64]uint32 { return maps.Clone(a.counts) }
func (a countingAcks) ForgetRedeliveries()            { clear(a.counts) }

func (a countingAcks) SetRedeliveries(index int64, count uint32) {
	a.counts[index] = count
	if count == 0 {
		delete(a.counts, index)
	}
}

// forgetfulCursor saves no redelivery counts.
type forgetfulCursor struct{ Cursor }

func (forgetfulCursor) Redeliveries() map[int64]uint32 { return nil }
func (forgetfulCursor) SetRedeliveries(int64, uint32)  {}
func (forgetfulCursor) ForgetRedeliveries()            {}

// world drives a core, and keeps its own account of what each consumer was sent.
type world struct {
	core    core
	mode    Mode
	acked   ackSet
	log     []entryInfo
	clients []*client
	joined  int
	active  *member
	given   map[int64]uint32 // how often an entry was given back
}

type client struct {
	member  member
	permits int64
	holds   []int64
}

func (w *world) clientOf(m *member) *client {
	return w.clients[slices.IndexFunc(w.clients, func(c *client) bool { return &c.member == m })]
}

func (w *world) anyClient(t *rapid.T) *client {
	if len(w.clients) == 0 {
		return &client{} // a stranger, whom the core must ignore
	}
	return rapid.SampledFrom(w.clients).Draw(t, "client")
}

func (w *world) join(priority int32) *client {
	w.joined++
	c := &client{member: member{name: fmt.Sprint(w.joined * 7 % 10), priority: priority}}
	w.clients = append(w.clients, c)
	w.core.join(&c.member, w.mode)
	w.noteSwitch()
	return c
}

func (w *world) leave(c *client) {
	w.clients = slices.DeleteFunc(w.clients, func(other *client) bool { return other == c })
	w.core.leave(&c.member)
	w.noteSwitch()
}

// noteSwitch voids what the former active consumer held.
func (w *world) noteSwitch() {
	if w.active != w.core.active {
		w.active = w.core.active
		for _, c := range w.clients {
			c.holds = nil
		}
	}
}

func (w *world) flow(c *client, permits int64) {
	c.permits += permits
	w.core.permit(&c.member, permits)
}

func (w *world) ack(index int64) {
	w.acked[index] = true
	w.core.acked(index)
	for _, c := range w.clients {
		c.holds = slices.DeleteFunc(c.holds, func(held int64) bool { return held == index })
	}
}

func (w *world) unacked(c *client) (messages int64) {
	for _, index := range c.holds {
		messages += w.log[index].messages
	}
	return messages
}

// step hands out one entry if it can, and checks the choice.
func (w *world) step(t *rapid.T) bool {
	index := w.core.nextToDispatch()
	if index >= int64(len(w.log)) {
		return false
	}
	it := w.log[index]
	m, _ := w.core.pick(it)
	if (m == nil) != w.core.noDemand() {
		t.Fatalf("picked %v with a demand of %d", m, w.core.demand(1))
	}
	if m == nil {
		return false
	}
	c := w.clientOf(m)
	if c.permits <= 0 || m.backedUp || w.acked[index] {
		t.Fatalf("entry %d (acked: %t) went to %+v", index, w.acked[index], c)
	}
	for _, other := range w.clients {
		if slices.Contains(other.holds, index) {
			t.Fatalf("entry %d is outstanding twice", index)
		}
		if other.member.priority < m.priority && (w.mode != Shared || other.member.ready()) {
			t.Fatalf("%+v was passed over for %+v", other, c)
		}
	}
	if w.mode == Shared {
		if w.unacked(c) >= w.core.maxUnacked || w.core.redeliveries[index] != w.given[index] {
			t.Fatalf("entry %d, given back %d times, went to %+v with count %d", index, w.given[index], c, w.core.redeliveries[index])
		}
	} else {
		for earlier := range index {
			if !w.acked[earlier] && !slices.Contains(c.holds, earlier) {
				t.Fatalf("entry %d overtook entry %d", index, earlier)
			}
		}
	}
	w.core.markSent(m, it)
	c.permits -= it.messages
	c.holds = append(c.holds, index)
	return true
}

func (w *world) actions() map[string]func(*rapid.T) {
	anyIndex := func(t *rapid.T) int64 { return rapid.Int64Range(0, int64(len(w.log))-1).Draw(t, "index") }
	return map[string]func(*rapid.T){
		"publish": func(t *rapid.T) {
			for _, size := range rapid.SliceOfN(rapid.Int64Range(1, 4), 1, 5).Draw(t, "sizes") {
				w.log = append(w.log, entryInfo{index: int64(len(w.log)), messages: size})
			}
		},
		"join": func(t *rapid.T) {
			if admits := w.core.admits(w.mode, Keys{}); admits != (w.mode != Exclusive || len(w.clients) == 0) {
				t.Fatalf("admits is %t with %d consumers", admits, len(w.clients))
			} else if admits {
				w.flow(w.join(rapid.Int32Range(0, 1).Draw(t, "priority")), 3)
			}
		},
		"leave":   func(t *rapid.T) { w.leave(w.anyClient(t)) },
		"flow":    func(t *rapid.T) { w.flow(w.anyClient(t), rapid.Int64Range(1, 12).Draw(t, "permits")) },
		"back up": func(t *rapid.T) { w.core.setBackedUp(&w.anyClient(t).member, rapid.Bool().Draw(t, "full")) },
		"ack":     func(t *rapid.T) { w.ack(anyIndex(t)) },
		"pump": func(t *rapid.T) {
			for n := rapid.IntRange(1, 10).Draw(t, "entries"); n > 0 && w.step(t); {
				n--
			}
		},
		"redeliver one": func(t *rapid.T) {
			c, index := w.anyClient(t), anyIndex(t)
			w.core.redeliver(&c.member, index)
			if at := slices.Index(c.holds, index); at >= 0 && w.mode == Shared {
				c.holds = slices.Delete(c.holds, at, at+1)
				w.given[index]++
			}
		},
		"redeliver all": func(t *rapid.T) {
			c := w.anyClient(t)
			w.core.redeliverAll(&c.member)
			for _, index := range c.holds {
				w.given[index]++
			}
			c.holds = nil
		},
		"": func(t *rapid.T) {
			for _, c := range w.clients {
				if c.member.permits != c.permits || w.mode == Shared && c.member.unacked != w.unacked(c) {
					t.Fatalf("the accounts of %+v differ", c)
				}
			}
		},
	}
}

func TestCoreKeepsItsPromises(t *testing.T) {
	for _, mode := range []Mode{Exclusive, Shared, Failover} {
		t.Run(mode.String(), rapid.MakeCheck(func(t *rapid.T) {
			w := &world{mode: mode, acked: ackSet{}, given: map[int64]uint32{}, log: []entryInfo{{messages: 1}}}
			w.core = core{coreConfig: coreConfig{acks: countingAcks{w.acked, map[int64]uint32{}}, partition: rapid.IntRange(-1, 3).Draw(t, "partition"), maxUnacked: 8}}
			for range 3 {
				t.Repeat(w.actions())
			}

			// Nothing is lost: consumers that ack what they get are sent all the rest.
			if len(w.clients) == 0 {
				w.join(0)
			}
			for more := true; more; more = w.step(t) {
				for _, c := range w.clients {
					w.core.setBackedUp(&c.member, false)
					w.flow(c, 10)
					for len(c.holds) > 0 {
						w.ack(c.holds[0])
					}
				}
			}
			if floor := w.acked.NextUnacked(0); floor != int64(len(w.log)) {
				t.Fatalf("entry %d of %d was never delivered", floor, len(w.log))
			}
			if len(w.core.pendingAcks)+len(w.core.redeliveries) > 0 || !w.core.replay.IsEmpty() {
				t.Fatalf("state was left behind: %+v", &w.core)
			}
		}))
	}
}

func TestFailoverSpreadsPartitionsByName(t *testing.T) {
	for partition, want := range map[int]string{-1: "c", 0: "a", 1: "b", 2: "c", 3: "a"} {
		c := core{coreConfig: coreConfig{acks: ackSet{}, partition: partition}}
		for _, m := range []*member{{name: "0", priority: 1}, {name: "c"}, {name: "a"}, {name: "b"}} {
			c.join(m, Failover)
		}
		if c.active.name != want {
			t.Errorf("partition %d went to %s, want %s", partition, c.active.name, want)
		}
	}
}

func TestSharedTakesTurnsButKeepsChunksTogether(t *testing.T) {
	c := core{coreConfig: coreConfig{acks: ackSet{}}}
	c.join(&member{name: "a", permits: 9}, Shared)
	c.join(&member{name: "b", permits: 9}, Shared)
	var got string
	for i, it := range []entryInfo{{}, {chunkOf: "p", first: true}, {}, {}, {chunkOf: "p"}, {chunkOf: "p", last: true}, {}} {
		it.index, it.messages = int64(i), 1
		m, _ := c.pick(it)
		c.markSent(m, it)
		got += m.name
	}
	if got != "ababbba" || len(c.chunked.byMessage) != 0 {
		t.Errorf("got %s, still assembling %v", got, c.chunked.byMessage)
	}
}

func TestUnackedLimitLiftsAtHalf(t *testing.T) {
	c, m := core{coreConfig: coreConfig{acks: ackSet{}, maxUnacked: 10}}, &member{permits: 100}
	c.join(m, Shared)
	c.markSent(m, entryInfo{messages: 10})
	for _, left := range []int64{10, 6, 5} {
		c.partlyAcked(0, left)
		if m.ready() != (left == 5) {
			t.Errorf("with %d unacked, ready is %t", left, m.ready())
		}
	}
}

func TestSharedTakesTurnsAmongThoseOfManyWithPermits(t *testing.T) {
	c := core{coreConfig: coreConfig{acks: ackSet{}}}
	for range 200 {
		c.join(&member{}, Shared)
	}
	if !c.noDemand() {
		t.Fatal("there is demand, though nobody has permits")
	}
	places := []int{0, 63, 64, 130, 199}
	for _, index := range places {
		c.permit(c.members[index], 2)
	}
	for i, index := range slices.Repeat(places, 2) {
		it := entryInfo{index: int64(i), messages: 1}
		m, _ := c.pick(it)
		if m != c.members[index] {
			t.Fatalf("entry %d went to %+v, not to member %d", i, m, index)
		}
		c.markSent(m, it)
	}
	if !c.noDemand() {
		t.Fatal("there is demand, though the permits are spent")
	}
}
