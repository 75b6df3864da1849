package ledger

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"slices"

	"github.com/geminga-mq/geminga/cluster"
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

	quorum  Quorum
	members []bookie.ID
	nodes   map[bookie.ID]*simulatedNode
	// records and revision are the metadata store, and ledgers has what its records of ledgers say.
	records  map[string]cluster.Record
	revision int64
	ledgers  map[int64]Ledger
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
	entries   map[entryID][]byte
	confirmed map[int64]Point
	// calls are those under way, which a restart fails.
	calls []func()
}

type entryID struct{ ledger, entry int64 }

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
		Disk: n,
		RunBlocking: func(work func()) bool {
			n.later(work)
			return true
		},
		IsOpen: func(id int64, done func(bool, error)) {
			n.later(func() {
				open := n.world.ledgers[id].State == Open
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
		n.entries[entryID{batch.Ledger, batch.First + int64(i)}] = slices.Clone(entry)
	}
	if batch.Confirmed.Entries > n.confirmed[batch.Ledger].Entries {
		n.confirmed[batch.Ledger] = batch.Confirmed
	}
}

func (n *simulatedNode) Barrier(done func(error)) { n.Append(volume.Batch{}, done) }

func (n *simulatedNode) Read(ledger, first, end int64, _ int) (run [][]byte, err error) {
	for id := first; id < min(end, first+2) && n.entries[entryID{ledger, id}] != nil; id++ {
		run = append(run, n.entries[entryID{ledger, id}])
	}
	if run == nil {
		return nil, volume.ErrAbsent
	}
	return run, nil
}

func (n *simulatedNode) Writable() error { return nil }

func (n *simulatedNode) Contents(ledger int64) volume.Contents {
	return volume.Contents{Confirmed: n.confirmed[ledger]}
}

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
	for _, member := range w.members {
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

func (s simulatedNetwork) Inspect(id bookie.ID, ledger int64, fence bool, done func(volume.Contents, error)) {
	call(s, id, func(b *bookie.Bookie, reply func(volume.Contents, error)) { b.Inspect(ledger, fence, reply) }, done)
}

func (s simulatedNetwork) Read(id bookie.ID, query bookie.Query, done func([][]byte, error)) {
	call(s, id, func(b *bookie.Bookie, reply func([][]byte, error)) { b.Read(query, reply) }, done)
}

func (s simulatedNetwork) Reachable(id bookie.ID) bool { return id != s.suspected }

func newWorld(seed uint64, quorum Quorum) *world {
	w := &world{
		random: rand.New(rand.NewPCG(seed, 0)), quorum: quorum, nodes: map[bookie.ID]*simulatedNode{},
		records: map[string]cluster.Record{}, ledgers: map[int64]Ledger{},
	}
	w.troubleAt, w.healAt = w.random.IntN(900), 5000
	for i := range quorum.Write {
		n := &simulatedNode{world: w, id: bookie.ID(fmt.Sprintf("node-%d/disk", i)), entries: map[entryID][]byte{}, confirmed: map[int64]Point{}}
		n.restart()
		w.nodes[n.id], w.members = n, append(w.members, n.id)
	}
	return w
}

func (w *world) anyMember() bookie.ID { return w.members[w.random.IntN(len(w.members))] }

// disturbBookies has bookies restart, and forget which ledgers are open, until a time.
func (w *world) disturbBookies(until int) {
	for range w.random.IntN(3) {
		w.at(w.random.IntN(until), w.nodes[w.anyMember()].restart)
	}
	for range w.random.IntN(6) {
		n := w.nodes[w.anyMember()]
		w.at(w.random.IntN(until), func() { n.bookie.Sweep() })
	}
}

func (w *world) newLedger(id int64) Ledger {
	return Ledger{ID: id, State: Open, Members: w.members, AckQuorum: w.quorum.Ack}
}

// commit is the metadata store's transaction.
func (w *world) commit(change cluster.Change) (int64, error) {
	for _, guard := range change.Guards {
		if w.records[guard.Key].Revision != guard.Revision {
			return 0, cluster.ErrConflict
		}
	}
	w.revision++
	for _, record := range change.Puts {
		record.Revision = w.revision
		w.records[record.Key] = record
		if l, err := parse(record); err == nil {
			w.ledgers[l.ID] = l
		}
	}
	for _, key := range change.Deletes {
		delete(w.records, key)
		if l, err := parse(cluster.Record{Key: key}); err == nil {
			delete(w.ledgers, l.ID)
		}
	}
	return w.revision, nil
}

// process runs code that blocks as a coroutine, which the world's events wake. So the seed decides its schedule too.
// It is a Metadata, with a delay on the way to the store and on the way back.
type process struct {
	world   *world
	wake    func() (struct{}, bool)
	suspend func(struct{}) bool
}

func (w *world) spawn(run func(*process)) {
	p := &process{world: w}
	p.wake, _ = iter.Pull(func(suspend func(struct{}) bool) {
		p.suspend = suspend
		run(p)
	})
	p.wake()
}

// await suspends the process until a moment after done has been called.
func (p *process) await(start func(done func())) {
	start(func() { p.world.later(func() { p.wake() }) })
	p.suspend(struct{}{})
}

func (p *process) useStore(use func()) {
	p.await(func(done func()) {
		p.world.later(func() {
			use()
			done()
		})
	})
}

func (p *process) Get(_ context.Context, key string) (record cluster.Record, _ error) {
	p.useStore(func() { record = p.world.records[key] })
	return record, nil
}

func (p *process) Commit(_ context.Context, change cluster.Change) (revision int64, err error) {
	p.useStore(func() { revision, err = p.world.commit(change) })
	return revision, err
}

// recoverLedger runs the real recovery until the ledger is closed, or the owner's guard no longer holds.
func (p *process) recoverLedger(bookies Bookies, id int64, owner cluster.Guard) (Ledger, error) {
	closeAtEnd := func(_ context.Context, l Ledger) (closed Ledger, err error) {
		p.await(func(done func()) {
			findEnd(bookies, l, Point{}, func(end Point, failure error) {
				closed, err = l.ClosedAt(end), failure
				done()
			})
		})
		return closed, err
	}
	for {
		l, err := recoverLedger(context.Background(), p, id, owner, closeAtEnd)
		if err == nil || errors.Is(err, cluster.ErrConflict) {
			return l, err
		}
	}
}

// recoverersNetwork returns a view of the bookies for one who takes a ledger over.
func (w *world) recoverersNetwork() simulatedNetwork {
	network := w.newNetwork(link{}, link{loss: 0.4}, link{loss: 0.4}, link{delay: 200})
	if w.chance(0.3) {
		network.suspected = w.anyMember()
	}
	return network
}

// closedEntries returns a ledger's entries, and checks that it is closed, at their size, with each on an ack quorum.
func (w *world) closedEntries(id int64) (entries [][]byte, err error) {
	l := w.ledgers[id]
	if l.State != Closed {
		return nil, fmt.Errorf("ledger %d was left %s", id, l.State)
	}
	for entry := range l.Entries {
		var copies [][]byte
		for _, n := range w.nodes {
			if data := n.entries[entryID{id, entry}]; data != nil {
				copies = append(copies, data)
			}
		}
		if len(copies) < l.AckQuorum || slices.ContainsFunc(copies, func(data []byte) bool { return !bytes.Equal(data, copies[0]) }) {
			return nil, fmt.Errorf("entry %d of ledger %d has the copies %q", entry, id, copies)
		}
		entries = append(entries, copies[0])
	}
	if size := advancedBy(Point{}, entries).Bytes; size != l.Bytes {
		return nil, fmt.Errorf("ledger %d holds %d bytes, but its record says %d", id, size, l.Bytes)
	}
	return entries, nil
}
