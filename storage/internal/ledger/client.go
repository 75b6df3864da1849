package ledger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unique"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/ledgerlabel"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

// An id is a number that only grows, above a tag of the region. Ids stay below
// 2^53, where JSON keeps them exact, for some decades.
const tagBits = 13

var ErrDeleted = errors.New("the ledger has been deleted")

// Metadata is what the recovery of a ledger needs of a cluster.Store.
type Metadata interface {
	Get(ctx context.Context, key string) (cluster.Record, error)
	Commit(ctx context.Context, change cluster.Change) (revision int64, err error)
}

// Client makes, recovers and reads the ledgers of a region.
type Client struct {
	node    *cluster.Node
	bookies Bookies
	watcher *BookieWatcher
	ids     idSequence
	tag     int64
	stop    func()

	known recordCache
	// deletions rises whenever the disk may have a ledger to drop.
	deletions atomic.Int64
}

// NewClient fails if a record is of a newer format.
func NewClient(ctx context.Context, node *cluster.Node, network *bookie.Network, watcher *BookieWatcher) (*Client, error) {
	c := &Client{
		node: node, ids: idSequence{node: node}, bookies: watchedNetwork{network, watcher}, watcher: watcher, known: recordCache{byID: map[int64]Ledger{}},
		tag: int64(crc32.ChecksumIEEE([]byte(node.RegionID())) % (1 << tagBits)),
	}
	var unreadable atomic.Pointer[error]
	stop, err := node.Store().Watch(ctx, prefix, func(record cluster.Record) {
		l, err := parse(record)
		if err != nil {
			unreadable.Store(&err)
			c.known.apply(Ledger{Revision: record.Revision}, true) // only the revision counts
			return
		}
		l.Metadata, l.topic = nil, unique.Make(ledgerlabel.Of(l.Metadata).Owner())
		c.known.apply(l, record.Value == nil)
		if record.Value == nil {
			c.deletions.Add(1)
		} else if c.hasTooFewMembers(l) {
			watcher.PlacementChanged()
		}
	})
	if err != nil {
		return nil, err
	}
	if err := unreadable.Load(); err != nil {
		stop()
		return nil, *err
	}
	c.stop = stop
	return c, nil
}

func (c *Client) Close() { c.stop() }

// Foreign reports whether an id was made in another region.
func (c *Client) Foreign(id int64) bool { return id%(1<<tagBits) != c.tag }

// Prepare picks an id and members for a new ledger. The caller saves the record
// in the change that refers to it, so that no crash can leave an orphan.
// An urgent ledger may go to bookies whose disks are down to their reserve.
func (c *Client) Prepare(ctx context.Context, metadata map[string]string, p Placement, urgent bool) (Ledger, error) {
	s := c.watcher.snapshot().withPolicy(p)
	chosen, err := s.chooseEnsemble(urgent)
	if err != nil {
		return Ledger{}, err
	}
	l := Ledger{State: Open, AckQuorum: s.quorum.Ack, Group: s.group, Copies: s.policyCopies, Metadata: metadata}
	for _, member := range chosen {
		l.Members = append(l.Members, member.ID)
	}
	l.Metadata = c.watcher.withPlacement(l)
	next, err := c.ids.next(ctx)
	l.ID = next<<tagBits | c.tag
	return l, err
}

// Write returns the writer of a prepared ledger, once its record is saved.
func (c *Client) Write(l Ledger, urgent bool, progress func()) *Writer {
	return NewWriter(c.bookies, l, urgent, progress)
}

// Get reads a ledger's record as it is now.
func (c *Client) Get(ctx context.Context, id int64) (Ledger, error) {
	return get(ctx, c.node.Store(), id)
}

func get(ctx context.Context, store Metadata, id int64) (Ledger, error) {
	record, err := store.Get(ctx, Key(id))
	if err != nil {
		return Ledger{}, err
	}
	if record.Revision == 0 {
		return Ledger{}, fmt.Errorf("ledger %d: %w", id, ErrDeleted)
	}
	return parse(record)
}

// saveMembers writes a record whose members have changed.
func (c *Client) saveMembers(ctx context.Context, l Ledger) error {
	l.Metadata = c.watcher.withPlacement(l)
	_, err := c.node.Store().Commit(ctx, l.Save())
	return err
}

// List reads every record, in order of id.
func (c *Client) List(ctx context.Context) ([]Ledger, error) {
	records, err := c.node.Store().List(ctx, prefix)
	if err != nil {
		return nil, err
	}
	return parseAll(records)
}

func parseAll(records []cluster.Record) (ledgers []Ledger, err error) {
	ledgers = make([]Ledger, len(records))
	for i, record := range records {
		ledgers[i], err = parse(record)
		if err != nil {
			return nil, err
		}
	}
	return ledgers, nil
}

// Recover returns a ledger's record once it is closed, taking it from its writer
// if need be. It changes nothing unless the owner's guard holds.
func (c *Client) Recover(ctx context.Context, id int64, owner cluster.Guard) (Ledger, error) {
	return recoverLedger(ctx, c.node.Store(), id, owner, c.closePastDamage)
}

// recoverLedger is Recover. closeAtEnd returns a record that is marked Recovering, closed at the end that it finds.
func recoverLedger(ctx context.Context, store Metadata, id int64, owner cluster.Guard, closeAtEnd func(context.Context, Ledger) (Ledger, error)) (Ledger, error) {
	l, err := get(ctx, store, id)
	for err == nil && l.State != Closed {
		next := l
		if l.State == Open {
			next.State = Recovering
		} else if next, err = closeAtEnd(ctx, l); err != nil {
			return Ledger{}, err
		}
		change := next.Save()
		change.Guards = append(change.Guards, owner)
		next.Revision, err = store.Commit(ctx, change)
		if errors.Is(err, cluster.ErrConflict) {
			// If another recoverer got there first, its result stands. If not, we are not the owner.
			if next, err = get(ctx, store, id); err == nil && next.Revision == l.Revision {
				err = cluster.ErrConflict
			}
		}
		l = next
	}
	return l, err
}

// Read returns a run of at least one entry from first, which the caller knows to
// be confirmed, as it does end. It tries every member before it gives up.
func (c *Client) Read(ctx context.Context, id, first, end int64, maxBytes int) ([][]byte, error) {
	query := bookie.Query{Ledger: id, First: first, End: end, MaxBytes: maxBytes}
	cached, ok := c.known.get(id)
	var err error
	if ok {
		var entries [][]byte
		if entries, err = c.readFrom(ctx, cached.Members, query); err == nil {
			return entries, nil
		}
	}
	current, getErr := c.Get(ctx, id)
	if getErr != nil || slices.Equal(current.Members, cached.Members) {
		return nil, cmp.Or(getErr, err)
	}
	return c.readFrom(ctx, current.Members, query)
}

func (c *Client) readFrom(ctx context.Context, members []bookie.ID, query bookie.Query) ([][]byte, error) {
	var problem error
	for _, member := range c.watcher.nearestFirst(members) {
		entries, err := tasks.AwaitCallback(ctx, func(done func([][]byte, error)) { c.bookies.Read(member, query, done) })
		if err == nil {
			return entries, nil
		}
		if problem == nil || errors.Is(problem, volume.ErrAbsent) {
			problem = err
		}
	}
	return nil, fmt.Errorf("no bookie could read entry %d of ledger %d: %w", query.First, query.Ledger, problem)
}

// call asks another node, and decodes its reply.
func (c *Client) call(ctx context.Context, node, method string, format stored.Format, request, response any) error {
	parts := [][]byte{format.Marshal(request)}
	reply, err := tasks.AwaitCallback(ctx, func(done func([]byte, error)) { c.node.Send(node, method, parts, done) })
	if err != nil {
		return err
	}
	return format.Unmarshal(reply, response)
}

// serve answers such calls, each in a task that start starts. No bytes are the zero request.
func serve[Request, Response any](c *Client, method string, format stored.Format, start func(func(context.Context)) bool, answer func(context.Context, Request) (Response, error)) {
	c.node.Serve(method, start, volume.ErrClosed, func(ctx context.Context, data []byte) ([]byte, error) {
		var request Request
		if len(data) > 0 {
			if err := format.Unmarshal(data, &request); err != nil {
				return nil, err
			}
		}
		response, err := answer(ctx, request)
		return format.Marshal(response), err
	})
}

// restore stores entries on a bookie, past any fence.
func (c *Client) restore(ctx context.Context, member bookie.ID, id, first int64, entries [][]byte) error {
	batch := volume.Batch{Ledger: id, First: first, Entries: entries, Urgent: true}
	outcome := make(chan error, 1)
	c.bookies.Restore(member, batch, func(err error) { outcome <- err })
	return tasks.AwaitOutcome(ctx, outcome)
}

const followTimeout = 2 * time.Second

// recordCache follows the record of every ledger, without its metadata. It may lag, so nothing unsafe rests on it.
type recordCache struct {
	mu   sync.Mutex
	byID map[int64]Ledger
	// changed has those that the repairer has yet to look at. It is nil if there is no repairer.
	changed map[int64]bool
	// revision is that of the latest change that it has. It is set under the lock.
	revision atomic.Int64
}

func (r *recordCache) apply(l Ledger, deleted bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.revision.Store(max(r.revision.Load(), l.Revision))
	if deleted {
		delete(r.byID, l.ID)
		delete(r.changed, l.ID)
		return
	}
	r.byID[l.ID] = l
	if r.changed != nil {
		r.changed[l.ID] = true
	}
}

func (r *recordCache) get(id int64) (l Ledger, known bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	l, known = r.byID[id]
	return l, known
}

func (r *recordCache) len() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.byID)
}

// all is an iterator. It holds the lock, so a loop over it must be quick and must not use the cache.
func (r *recordCache) all(yield func(Ledger) bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.Values(r.byID)(yield)
}

// where returns copies, so a loop over them may take its time.
func (r *recordCache) where(wanted func(Ledger) bool) (ledgers []Ledger) {
	for l := range r.all {
		if wanted(l) {
			ledgers = append(ledgers, l)
		}
	}
	return ledgers
}

func (r *recordCache) count(counts func(Ledger) bool) (count int) {
	for l := range r.all {
		if counts(l) {
			count++
		}
	}
	return count
}

// takeChanged returns every ledger if asked to. Otherwise it returns those that have changed since the last call, and
// if there are any, those to retry too.
func (r *recordCache) takeChanged(every bool, retry map[int64]error) (ledgers []Ledger) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if every {
		ledgers = slices.AppendSeq(make([]Ledger, 0, len(r.byID)), maps.Values(r.byID))
	} else if len(r.changed) > 0 {
		for id := range retry {
			r.changed[id] = true
		}
		for id := range r.changed {
			if l, ok := r.byID[id]; ok {
				ledgers = append(ledgers, l)
			}
		}
	}
	r.changed = map[int64]bool{}
	return ledgers
}

func (r *recordCache) awaitRevision(ctx context.Context, revision int64) error {
	ctx, cancel := context.WithTimeout(ctx, followTimeout)
	defer cancel()
	for r.revision.Load() < revision {
		if !tasks.Sleep(ctx, followTimeout/100) {
			return errors.New("its view of the ledgers is behind")
		}
	}
	return nil
}
