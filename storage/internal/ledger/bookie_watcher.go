package ledger

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

const (
	bookiesPrefix  = "bookies/"
	bookiesHeadKey = "bookies-head"
	pollInterval   = 500 * time.Millisecond
)

var (
	// ErrNoBookie reports a node that has no bookie on the roster.
	ErrNoBookie = errors.New("the region has no such bookie")
	// ErrNeeded refuses to let a bookie go.
	ErrNeeded = errors.New("the bookie is needed")
)

var registrationFormat = stored.Format{Name: "bookie record", Version: 1}

// registration is a bookie's record in the metadata. It is written at each start,
// so its revision tells which ledgers the bookie may have missed entries of.
type registration struct {
	ID   bookie.ID `json:"id"`
	Rack string    `json:"rack,omitempty"`
	// Draining says that the bookie is to get no new ledger, and give up those it has.
	Draining bool `json:"draining,omitempty"`
	// Copies is the node's setting of how many each ledger should have.
	Copies int `json:"copies,omitempty"`

	revision int64
}

// Quorum says how many members a ledger has, and how many must sync an entry.
type Quorum struct{ Write, Ack int }

// BookieWatcher knows the region's bookies, and chooses among them.
type BookieWatcher struct {
	node       *cluster.Node
	configured Quorum
	// raisedCopies is the copies that another bookie is set to keep, if that is more than configured.
	raisedCopies     atomic.Int64
	placementChanged atomic.Bool
	// repairDelay is how long a bookie may be down before it is replaced in its ledgers.
	repairDelay time.Duration
	local       *Local // nil on a node that stores nothing
	stop        func()
	tasks       *tasks.Group

	mu            sync.Mutex
	registrations map[string]registration // by node
	writeErrors   map[bookie.ID]error     // why a bookie took no messages when last asked
}

// NewBookieWatcher lists this node's bookie, if it has one, and follows the others.
func NewBookieWatcher(ctx context.Context, node *cluster.Node, network *bookie.Network, quorum Quorum, repairDelay time.Duration, local *Local) (*BookieWatcher, error) {
	r := &BookieWatcher{
		node: node, configured: quorum, repairDelay: repairDelay, local: local,
		registrations: map[string]registration{}, writeErrors: map[bookie.ID]error{}, tasks: tasks.NewGroup(),
	}
	var err error
	if local != nil {
		err = r.edit(ctx, node.Self().Name, func(l *registration) error {
			*l = registration{ID: local.ID, Rack: node.Self().Rack, Draining: l.Draining && l.ID == local.ID, Copies: quorum.Write}
			return nil
		})
	}
	if err == nil {
		r.stop, err = node.Store().Watch(ctx, bookiesPrefix, r.observe)
	}
	if err != nil {
		return nil, err
	}
	r.tasks.Every(pollInterval, func(context.Context) {
		for _, c := range r.snapshot().bookies {
			if !c.down && !r.isLocal(c.ID) {
				network.Writable(c.ID, func(err error) { r.recordWriteResult(c.ID, err) })
			}
		}
	})
	return r, nil
}

// recordWriteResult notes what another node's answer, or the lack of one, says of its bookie.
func (r *BookieWatcher) recordWriteResult(id bookie.ID, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err == nil {
		delete(r.writeErrors, id)
	} else if !r.isLocal(id) && r.registrations[id.Node()].ID == id {
		r.writeErrors[id] = err
	}
}

// reachable is false for a bookie that gossip vouches for but this node cannot get through to.
func (r *BookieWatcher) reachable(id bookie.ID) bool {
	r.mu.Lock()
	err := r.writeErrors[id]
	r.mu.Unlock()
	return r.node.Alive(id.Node()) && (err == nil || errors.Is(err, volume.ErrFull) || errors.Is(err, volume.ErrFailed))
}

// Close stops following the bookies.
func (r *BookieWatcher) Close() {
	r.tasks.Stop()
	r.stop()
}

func (r *BookieWatcher) observe(record cluster.Record) {
	name := strings.TrimPrefix(record.Key, bookiesPrefix)
	r.mu.Lock()
	defer r.mu.Unlock()
	l := registration{revision: record.Revision}
	if record.Revision <= r.registrations[name].revision {
		return
	}
	delete(r.writeErrors, r.registrations[name].ID) // it has started again
	if registrationFormat.Unmarshal(record.Value, &l) == nil {
		r.registrations[name] = l
	} else {
		delete(r.registrations, name)
	}
	raised := 0
	for _, other := range r.registrations {
		if other.Copies > r.configured.Write && other.Copies <= len(r.registrations) && !other.Draining {
			raised = max(raised, other.Copies)
		}
	}
	r.raisedCopies.Store(int64(raised))
	r.PlacementChanged()
}

// quorum is the highest that this node or any bookie is set to, once the region has the bookies for that.
// So all nodes agree on what is wanted, and one that has not been restarted with a new setting follows it too.
func (r *BookieWatcher) quorum() Quorum {
	if copies := int(r.raisedCopies.Load()); copies > 0 {
		return Quorum{Write: copies, Ack: copies/2 + 1}
	}
	return r.configured
}

// edit changes a node's listing, which is zero if it has none. The roster is up to
// date when change runs, and stays so until the write: edits take turns at rosterHead.
func (r *BookieWatcher) edit(ctx context.Context, node string, change func(*registration) error) error {
	for store := r.node.Store(); ; {
		head, err := store.Get(ctx, bookiesHeadKey)
		if err != nil {
			return err
		}
		records, err := store.List(ctx, bookiesPrefix)
		if err != nil {
			return err
		}
		var l registration
		own := cluster.Record{Key: bookiesPrefix + node}
		for _, record := range records {
			r.observe(record)
			if record.Key == own.Key {
				err = registrationFormat.Unmarshal(record.Value, &l)
			}
		}
		if err == nil {
			err = change(&l)
		}
		if err != nil {
			return err
		}
		own.Value = registrationFormat.Marshal(l)
		own.Revision, err = store.Commit(ctx, cluster.Change{
			Guards: []cluster.Guard{{Key: bookiesHeadKey, Revision: head.Revision}},
			Puts:   []cluster.Record{{Key: bookiesHeadKey, Value: []byte(rand.Text())}, own},
		})
		if err == nil {
			r.observe(own)
		}
		if !errors.Is(err, cluster.ErrConflict) {
			return err
		}
	}
}

// Drain starts or stops moving a node's ledgers to other bookies.
func (r *BookieWatcher) Drain(ctx context.Context, node string, on bool) error {
	return r.edit(ctx, node, func(l *registration) error {
		if l.ID == "" {
			return ErrNoBookie
		}
		others := 0
		for _, c := range r.snapshot().bookies {
			if c.ID.Node() != node && !c.down && !c.Draining {
				others++
			}
		}
		if copies := r.quorum().Write; on && others < copies {
			return fmt.Errorf("%w: ledgers have %d copies, and only %d other bookies can take them", ErrNeeded, copies, others)
		}
		l.Draining = on
		return nil
	})
}

// Draining reports whether a node's bookie is being drained.
func (r *BookieWatcher) Draining(node string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.registrations[node].Draining
}

// Remove takes a node's bookie off the roster, so that it is never named in a new ledger.
func (r *BookieWatcher) Remove(ctx context.Context, node string) error {
	_, err := r.node.Store().Commit(ctx, cluster.Change{Deletes: []string{bookiesPrefix + node}})
	return err
}

// Writable returns why a new ledger could not be written now, or nil.
func (r *BookieWatcher) Writable(p Placement) error {
	_, err := r.snapshot().withPolicy(p).chooseEnsemble(false)
	return err
}

// stale reports whether a member of an open ledger has restarted, been replaced
// or begun to drain since it was made. Repair can see to it only once it is closed.
func (r *BookieWatcher) stale(l Ledger) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.ContainsFunc(l.Members, func(member bookie.ID) bool {
		now := r.registrations[member.Node()]
		return now.ID != member || now.revision > l.Revision
	})
}

// ShouldRollOver reports whether a writer would do better with a new ledger.
func (r *BookieWatcher) ShouldRollOver(w *Writer, p Placement) bool {
	l := w.ledger
	barred := func(member bookie.ID) bool { return p.Bookies != nil && !p.Bookies(member.Node()) }
	if r.stale(l) || l.AckQuorum != cmp.Or(p.AckQuorum, r.quorum().Ack) || slices.ContainsFunc(l.Members, barred) || r.needsMoreMembers(l, p) {
		return true
	}
	if !w.degraded() && !slices.ContainsFunc(l.Members, func(member bookie.ID) bool { return !r.node.Alive(member.Node()) }) {
		return false
	}
	members, err := r.snapshot().withPolicy(p).chooseEnsemble(false)
	return err == nil && !slices.ContainsFunc(members, func(member bookieStatus) bool { return !member.writable() })
}

// watchedNetwork lets the roster learn of trouble from a writer, before the next ledger is placed.
type watchedNetwork struct {
	*bookie.Network
	watcher *BookieWatcher
}

func (w watchedNetwork) Reachable(id bookie.ID) bool { return w.watcher.reachable(id) }

func (w watchedNetwork) Add(id bookie.ID, batch volume.Batch, done func(error)) {
	w.Network.Add(id, batch, func(err error) {
		if err != nil && !errors.Is(err, bookie.ErrFenced) && !errors.Is(err, volume.ErrBusy) {
			w.watcher.recordWriteResult(id, err)
		}
		done(err)
	})
}
