package ledger

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

var errLost = errors.New("no answer")

// world runs real bookies on simulated disks behind a simulated network. All
// that happens is an event, and the seed picks which comes next.
type world struct {
	random *rand.Rand
	events []event
	now    int
	// Links are sound until troubleAt, and from healAt on so that every recovery can finish.
	troubleAt, healAt int

	record Ledger // as the metadata store has it
	nodes  map[bookie.ID]*simulatedNode
}

type event struct {
	at  int
	run func()
}

// later delays most events a little, and a few for so long that everything else overtakes them.
func (w *world) later(run func()) {
	delay := w.random.IntN(10)
	if w.random.IntN(12) == 0 {
		delay = w.random.IntN(400)
	}
	w.at(w.now+delay, run)
}

func (w *world) at(time int, run func()) {
	i, _ := slices.BinarySearchFunc(w.events, time+1, func(e event, time int) int { return e.at - time })
	w.events = slices.Insert(w.events, i, event{time, run})
}

func (w *world) run() {
	for len(w.events) > 0 {
		next := w.events[0]
		w.events, w.now = w.events[1:], next.at
		next.run()
	}
}

func (w *world) chance(p float64) bool { return w.random.Float64() < p }

// simulatedNode is a bookie and its disk. Writes wait in a queue until a sync, and a restart may drop them.
type simulatedNode struct {
	world       *world
	id          bookie.ID
	bookie      *bookie.Bookie
	incarnation int

	queue     []queuedWrite
	entries   map[int64][]byte
	confirmed Point
	// calls are those under way, which a restart fails.
	calls []func()
}

type queuedWrite struct {
	batch volume.Batch
	done  func(error)
}

func (n *simulatedNode) restart() {
	for _, write := range n.queue {
		if n.world.chance(0.5) {
			n.store(write.batch)
		}
	}
	for _, fail := range n.calls {
		fail()
	}
	n.incarnation++
	n.queue, n.calls = nil, nil
	n.bookie = bookie.New(bookie.Env{
		Disk:        n,
		RunBlocking: n.later,
		IsOpen: func(_ int64, done func(bool, error)) {
			n.later(func() {
				open := n.world.record.State == Open
				n.later(func() { done(open, nil) })
			})
		},
	})
}

// later runs work in this incarnation of the node, or never.
func (n *simulatedNode) later(work func()) {
	incarnation := n.incarnation
	n.world.later(func() {
		if n.incarnation == incarnation {
			work()
		}
	})
}

func (n *simulatedNode) Append(batch volume.Batch, done func(error)) {
	n.queue = append(n.queue, queuedWrite{batch, done})
	n.later(func() {
		write := n.queue[0]
		n.queue = n.queue[1:]
		n.store(write.batch)
		write.done(nil)
	})
}

func (n *simulatedNode) store(batch volume.Batch) {
	for i, entry := range batch.Entries {
		n.entries[batch.First+int64(i)] = slices.Clone(entry)
	}
	if batch.Confirmed.Entries > n.confirmed.Entries {
		n.confirmed = batch.Confirmed
	}
}

func (n *simulatedNode) Barrier(done func(error)) { n.Append(volume.Batch{}, done) }

func (n *simulatedNode) Read(_, first, end int64, _ int) (run [][]byte, err error) {
	for id := first; id < min(end, first+2) && n.entries[id] != nil; id++ {
		run = append(run, n.entries[id])
	}
	if run == nil {
		return nil, volume.ErrAbsent
	}
	return run, nil
}

func (n *simulatedNode) Writable() error { return nil }

func (n *simulatedNode) Holding(int64) volume.Holding { return volume.Holding{Confirmed: n.confirmed} }

// simulatedNetwork is one client's view of the bookies.
type simulatedNetwork struct {
	world *world
	// suspected is a bookie that this client's gossip wrongly holds to be down.
	suspected bookie.ID
	links     map[bookie.ID]link
}

// Real faults stick to a link, and it takes several alike in a row to reach the rare cases.
type link struct {
	loss  float64
	delay int
}

func (w *world) newNetwork(kinds ...link) simulatedNetwork {
	s := simulatedNetwork{world: w, links: map[bookie.ID]link{}}
	for _, member := range w.record.Members {
		s.links[member] = kinds[w.random.IntN(len(kinds))]
	}
	return s
}

// call delivers a request late or never, and its reply late or never. The caller
// may time out first, while the request is still on its way.
func call[T any](s simulatedNetwork, id bookie.ID, serve func(*bookie.Bookie, func(T, error)), done func(T, error)) {
	w, via, answered := s.world, s.links[id], false
	if w.now < w.troubleAt || w.now >= w.healAt {
		via = link{}
	}
	answer := func(value T, err error) {
		w.later(func() {
			if !answered {
				answered = true
				done(value, err)
			}
		})
	}
	var none T
	fail := func() { answer(none, errLost) }
	if w.chance(via.loss) {
		fail()
		if w.chance(0.5) {
			return
		}
	}
	w.at(w.now+via.delay, func() {
		w.later(func() {
			n := w.nodes[id]
			n.calls = append(n.calls, fail)
			serve(n.bookie, answer)
		})
	})
}

func (s simulatedNetwork) write(id bookie.ID, method func(*bookie.Bookie, volume.Batch, func(error)), batch volume.Batch, done func(error)) {
	call(s, id, func(b *bookie.Bookie, reply func(struct{}, error)) {
		method(b, batch, func(err error) { reply(struct{}{}, err) })
	}, func(_ struct{}, err error) { done(err) })
}

func (s simulatedNetwork) Add(id bookie.ID, batch volume.Batch, done func(error)) {
	s.write(id, (*bookie.Bookie).Add, batch, done)
}

func (s simulatedNetwork) Restore(id bookie.ID, batch volume.Batch, done func(error)) {
	s.write(id, (*bookie.Bookie).Restore, batch, done)
}

func (s simulatedNetwork) Inspect(id bookie.ID, ledger int64, fence bool, done func(volume.Holding, error)) {
	call(s, id, func(b *bookie.Bookie, reply func(volume.Holding, error)) { b.Inspect(ledger, fence, reply) }, done)
}

func (s simulatedNetwork) Read(id bookie.ID, query bookie.Query, done func([][]byte, error)) {
	call(s, id, func(b *bookie.Bookie, reply func([][]byte, error)) { b.Read(query, reply) }, done)
}

func (s simulatedNetwork) Reachable(id bookie.ID) bool { return id != s.suspected }

func newWorld(seed uint64, quorum Quorum) *world {
	w := &world{random: rand.New(rand.NewPCG(seed, 0)), nodes: map[bookie.ID]*simulatedNode{}}
	w.troubleAt, w.healAt = w.random.IntN(900), 5000
	w.record = Ledger{ID: 1, Revision: 1, State: Open, AckQuorum: quorum.Ack}
	for i := range quorum.Write {
		n := &simulatedNode{world: w, id: bookie.ID(fmt.Sprintf("node-%d/disk", i)), entries: map[int64][]byte{}}
		n.restart()
		w.nodes[n.id], w.record.Members = n, append(w.record.Members, n.id)
	}
	return w
}

// swap is the metadata store's compare-and-set.
func (w *world) swap(next Ledger) bool {
	if next.Revision != w.record.Revision {
		return false
	}
	w.record = next
	w.record.Revision++
	return true
}

func (w *world) anyMember() bookie.ID { return w.record.Members[w.random.IntN(len(w.record.Members))] }
