// Package bookie stores ledger entries for writers, and stops a writer once its
// ledger is being recovered.
//
// A [Bookie] serves one [Disk], and a [Network] reaches all of the region's bookies.
//
// A fence is never written to disk. Instead a bookie takes a ledger's first add
// since start-up only after reading, linearizably, that the ledger is still open.
// Recovery marks the record before it fences, so a bookie that has forgotten a
// fence, or has seen the ledger deleted, refuses the old writer all the same.
package bookie

import (
	"errors"
	"sync"

	"github.com/geminga-mq/geminga/storage/internal/volume"
)

// maxWaiting bounds the adds held for one ledger while its record is read.
const maxWaiting = 64

// ErrFenced tells a writer that its ledger takes no more entries here.
var ErrFenced = errors.New("the ledger is fenced")

// Disk is what a bookie needs of a volume.Store, whose comments give the rules.
type Disk interface {
	Append(batch volume.Batch, done func(error))
	Barrier(done func(error))
	Read(ledger, first, end int64, maxBytes int) ([][]byte, error)
	Contents(ledger int64) volume.Contents
	Writable() error
}

// Env is a bookie's surroundings. None of its functions may block.
type Env struct {
	Disk Disk
	// IsOpen reads whether a ledger is open with this bookie among its members.
	IsOpen func(ledger int64, done func(open bool, err error))
	// RunBlocking starts work that waits for the disk, unless the bookie is closing. Its caller may be the disk's committer.
	RunBlocking func(work func()) (started bool)
}

// Query asks for a run of entries from First, up to End and about MaxBytes.
type Query struct {
	Ledger, First, End int64
	MaxBytes           int
	// Fence makes an answer of "absent" stay true.
	Fence bool
}

// Bookie serves one disk. Its methods never block; each calls done once,
// perhaps before it returns.
type Bookie struct {
	env Env

	mu    sync.Mutex
	gates map[int64]*gate
}

// gate holds a ledger's admission and its fence together, so that neither can
// overtake the other. It exists before the record is read.
type gate struct {
	admitted, fenced bool
	waiting          []add
	used             bool // since the last Sweep
}

type add struct {
	batch volume.Batch
	done  func(error)
}

// New returns a bookie that has admitted no ledger.
func New(env Env) *Bookie { return &Bookie{env: env, gates: map[int64]*gate{}} }

// Add stores a writer's entries, unless the ledger is fenced.
func (b *Bookie) Add(batch volume.Batch, done func(error)) {
	var refusal error
	b.mu.Lock()
	g, known := b.gate(batch.Ledger)
	switch {
	case g.fenced:
		refusal = ErrFenced
	case g.admitted:
		// Under the lock, so that a fence's barrier comes after it.
		b.env.Disk.Append(batch, done)
	case len(g.waiting) == maxWaiting:
		refusal = volume.ErrBusy
	default:
		g.waiting = append(g.waiting, add{batch, done})
	}
	b.mu.Unlock()

	if refusal != nil {
		done(refusal)
	} else if !known {
		b.env.IsOpen(batch.Ledger, func(open bool, err error) { b.admit(batch.Ledger, g, open, err) })
	}
}

func (b *Bookie) admit(ledger int64, g *gate, open bool, err error) {
	b.mu.Lock()
	waiting := g.waiting
	g.waiting = nil
	switch {
	case g.fenced:
		err = ErrFenced
	case err != nil:
		delete(b.gates, ledger) // the next add asks again
	case !open:
		g.fenced, err = true, ErrFenced
	default:
		g.admitted = true
		for _, a := range waiting {
			b.env.Disk.Append(a.batch, a.done)
		}
		waiting = nil
	}
	b.mu.Unlock()
	for _, a := range waiting {
		a.done(err)
	}
}

// Restore stores entries for recovery or repair. It passes a fence, and admits nobody.
func (b *Bookie) Restore(batch volume.Batch, done func(error)) { b.env.Disk.Append(batch, done) }

// Inspect reports what the bookie holds of a ledger, after fencing it if asked to.
func (b *Bookie) Inspect(ledger int64, fence bool, done func(volume.Contents, error)) {
	b.afterFence(fence, ledger, func(err error) { done(b.env.Disk.Contents(ledger), err) })
}

// Read answers a query with at least one entry, volume.ErrAbsent, or an error that proves nothing.
func (b *Bookie) Read(q Query, done func([][]byte, error)) {
	b.afterFence(q.Fence, q.Ledger, func(err error) {
		if err != nil {
			done(nil, err)
		} else if !b.env.RunBlocking(func() { done(b.env.Disk.Read(q.Ledger, q.First, q.End, q.MaxBytes)) }) {
			done(nil, volume.ErrClosed)
		}
	})
}

// afterFence calls next at once, or else once the ledger is fenced and every add
// that got in before the fence is on disk.
func (b *Bookie) afterFence(fence bool, ledger int64, next func(error)) {
	if !fence {
		next(nil)
		return
	}
	b.mu.Lock()
	g, _ := b.gate(ledger)
	g.fenced = true
	b.mu.Unlock()
	b.env.Disk.Barrier(next)
}

// Sweep forgets the ledgers not heard of since the last sweep. That is as safe
// as a restart, provided no read of the record is in flight: it may be stale.
func (b *Bookie) Sweep() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for ledger, g := range b.gates {
		if !g.used && len(g.waiting) == 0 {
			delete(b.gates, ledger)
		}
		g.used = false
	}
}

func (b *Bookie) gate(ledger int64) (g *gate, known bool) {
	g, known = b.gates[ledger]
	if !known {
		g = &gate{}
		b.gates[ledger] = g
	}
	g.used = true
	return g, known
}
