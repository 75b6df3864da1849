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
	ErrNoBookie = errors.New("the region has no such bookie")
	ErrNeeded   = errors.New("the bookie is needed")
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

// BookieWatcher follows the region's registered bookies and their health, and chooses the members of ledgers among
// them.
type BookieWatcher struct {
	Racks *Racks

	node       *cluster.Node
	configured Quorum
	// raisedCopies is the copies that another bookie is set to keep, if that is more than configured.
	raisedCopies     atomic.Int64
	placementChanged atomic.Bool
	// repairDelay is how long a bookie may be down before it is replaced in its ledgers.
	repairDelay time.Duration
	local       *Local // nil on a node that stores nothing
	tasks       *tasks.Group

	mu            sync.Mutex
	registrations map[string]registration // by node
	writeErrors   map[bookie.ID]error     // why a bookie took no messages when last asked
}

// NewBookieWatcher registers this node's bookie, if it has one, and follows the others.
func NewBookieWatcher(ctx context.Context, node *cluster.Node, network *bookie.Network, quorum Quorum, repairDelay time.Duration, local *Local) (*BookieWatcher, error) {
	bw := &BookieWatcher{
		node: node, configured: quorum, repairDelay: repairDelay, local: local,
		registrations: map[string]registration{}, writeErrors: map[bookie.ID]error{}, tasks: tasks.NewGroup(),
		Racks: &Racks{store: node.Store(), infos: map[string]RackInfo{}, revisions: map[string]int64{}},
	}
	if local != nil {
		err := bw.edit(ctx, node.Self().Name, func(l *registration) error {
			*l = registration{ID: local.ID, Rack: node.Self().Rack, Draining: l.Draining && l.ID == local.ID, Copies: quorum.Write}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	stop, err := node.Store().Watch(ctx, bookiesPrefix, bw.observe)
	if err != nil {
		return nil, err
	}
	bw.tasks.OnStop(stop)
	stop, err = node.Store().Watch(ctx, racksPrefix, bw.Racks.observe)
	if err != nil {
		bw.Close()
		return nil, err
	}
	bw.tasks.OnStop(stop)
	bw.tasks.Every(pollInterval, func(context.Context) {
		for _, id := range bw.up() {
			if !bw.isLocal(id) {
				network.Writable(id, func(err error) { bw.recordWriteResult(id, err) })
			}
		}
	})
	return bw, nil
}

// recordWriteResult records whether another node's bookie takes writes, from its answer or the lack of one.
func (bw *BookieWatcher) recordWriteResult(id bookie.ID, err error) {
	bw.mu.Lock()
	defer bw.mu.Unlock()
	if err == nil {
		delete(bw.writeErrors, id)
	} else if !bw.isLocal(id) && bw.registrations[id.Node()].ID == id {
		bw.writeErrors[id] = err
	}
}

// reachable is false for a bookie that gossip vouches for but this node cannot get through to.
func (bw *BookieWatcher) reachable(id bookie.ID) bool {
	bw.mu.Lock()
	err := bw.writeErrors[id]
	bw.mu.Unlock()
	return bw.node.Alive(id.Node()) && (err == nil || errors.Is(err, volume.ErrFull) || errors.Is(err, volume.ErrFailed))
}

func (bw *BookieWatcher) Close() { bw.tasks.Stop() }

func (bw *BookieWatcher) observe(record cluster.Record) {
	name := strings.TrimPrefix(record.Key, bookiesPrefix)
	bw.mu.Lock()
	defer bw.mu.Unlock()
	l := registration{revision: record.Revision}
	if record.Revision <= bw.registrations[name].revision {
		return
	}
	delete(bw.writeErrors, bw.registrations[name].ID) // it has started again
	if registrationFormat.Unmarshal(record.Value, &l) == nil {
		bw.registrations[name] = l
	} else {
		delete(bw.registrations, name)
	}
	raised := 0
	for _, other := range bw.registrations {
		if other.Copies > bw.configured.Write && other.Copies <= len(bw.registrations) && !other.Draining {
			raised = max(raised, other.Copies)
		}
	}
	bw.raisedCopies.Store(int64(raised))
	bw.PlacementChanged()
}

// quorum is the highest that this node or any bookie is set to, once the region has the bookies for that.
// So all nodes agree on what is wanted, and one that has not been restarted with a new setting follows it too.
func (bw *BookieWatcher) quorum() Quorum {
	if copies := int(bw.raisedCopies.Load()); copies > 0 {
		return Quorum{Write: copies, Ack: copies/2 + 1}
	}
	return bw.configured
}

// edit changes a node's registration, which is zero if it has none. Every edit also rewrites bookiesHeadKey by
// compare-and-set, so no other edit can come between what change sees and the write.
func (bw *BookieWatcher) edit(ctx context.Context, node string, change func(*registration) error) error {
	for store := bw.node.Store(); ; {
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
			bw.observe(record)
			if record.Key == own.Key {
				if err := registrationFormat.Unmarshal(record.Value, &l); err != nil {
					return err
				}
			}
		}
		if err := change(&l); err != nil {
			return err
		}
		own.Value = registrationFormat.Marshal(l)
		own.Revision, err = store.Commit(ctx, cluster.Change{
			Guards: []cluster.Guard{{Key: bookiesHeadKey, Revision: head.Revision}},
			Puts:   []cluster.Record{{Key: bookiesHeadKey, Value: []byte(rand.Text())}, own},
		})
		if err == nil {
			bw.observe(own)
		}
		if !errors.Is(err, cluster.ErrConflict) {
			return err
		}
	}
}

func (bw *BookieWatcher) Drain(ctx context.Context, node string, on bool) error {
	return bw.edit(ctx, node, func(l *registration) error {
		if l.ID == "" {
			return ErrNoBookie
		}
		others := 0
		for _, c := range bw.snapshot().bookies {
			if c.ID.Node() != node && !c.down && !c.Draining {
				others++
			}
		}
		if copies := bw.quorum().Write; on && others < copies {
			return fmt.Errorf("%w: ledgers have %d copies, and only %d other bookies can take them", ErrNeeded, copies, others)
		}
		l.Draining = on
		return nil
	})
}

func (bw *BookieWatcher) Draining(node string) bool { return bw.registration(node).Draining }

func (bw *BookieWatcher) registration(node string) registration {
	bw.mu.Lock()
	defer bw.mu.Unlock()
	return bw.registrations[node]
}

// Remove deletes a bookie's registration, so that it is never named in a new ledger.
func (bw *BookieWatcher) Remove(ctx context.Context, node string) error {
	_, err := bw.node.Store().Commit(ctx, cluster.Change{Deletes: []string{bookiesPrefix + node}})
	return err
}

func (bw *BookieWatcher) Writable(p Placement) error {
	_, err := bw.snapshot().withPolicy(p).chooseEnsemble(false)
	return err
}

// stale reports whether a member of an open ledger has restarted, been replaced
// or begun to drain since it was made. Repair can see to it only once it is closed.
func (bw *BookieWatcher) stale(l Ledger) bool {
	return slices.ContainsFunc(l.Members, func(member bookie.ID) bool {
		now := bw.registration(member.Node())
		return now.ID != member || now.revision > l.Revision
	})
}

// ShouldRollOver reports whether a writer would do better with a new ledger.
func (bw *BookieWatcher) ShouldRollOver(w *Writer, p Placement) bool {
	l := w.ledger
	barred := func(member bookie.ID) bool {
		return p.Bookies != nil && !p.allows(member.Node(), bw.Racks.of(member.Node()).Group)
	}
	if bw.stale(l) || l.AckQuorum != cmp.Or(p.AckQuorum, bw.quorum().Ack) || slices.ContainsFunc(l.Members, barred) || bw.needsMoreMembers(l, p) {
		return true
	}
	if !w.degraded() && !slices.ContainsFunc(l.Members, func(member bookie.ID) bool { return !bw.node.Alive(member.Node()) }) {
		return false
	}
	members, err := bw.snapshot().withPolicy(p).chooseEnsemble(false)
	return err == nil && !slices.ContainsFunc(members, func(member bookieStatus) bool { return !member.writable() })
}

// watchedNetwork tells the watcher of a writer's failed adds, so that the next ledger avoids that bookie.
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
