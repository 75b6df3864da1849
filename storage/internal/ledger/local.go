package ledger

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

const (
	maxDiskReads  = 16
	sweepInterval = time.Minute
	// Deletions are looked for every second. The slow pass finds what a late add brought back.
	collectInterval     = time.Second
	slowCollectInterval = time.Minute
)

var identityFormat = stored.Format{Name: "bookie's identity", Version: 1}

type identity struct {
	RegionID string    `json:"regionId"`
	Bookie   bookie.ID `json:"bookie"`
	Starts   int64     `json:"starts,omitempty"`
	// RestoredAt is cluster.Node's as the bookie last saw it. Of ledgers below FirstCertain it may have lost entries in a restore.
	RestoredAt   int64 `json:"restoredAt,omitempty"`
	FirstCertain int64 `json:"firstCertain,omitempty"`
}

// Local is this node's bookie, with its disk.
type Local struct {
	ID     bookie.ID
	Bookie *bookie.Bookie

	disk  *volume.Store
	store *cluster.Store
	tasks *tasks.Group
	reads chan struct{}

	caughtUp     context.Context
	markCaughtUp context.CancelFunc
}

// OpenLocal opens the bookie in a folder, or starts a new one there.
func OpenLocal(ctx context.Context, node *cluster.Node, opts volume.Options) (*Local, error) {
	path := filepath.Join(opts.Dir, "identity.json")
	var found identity
	if err := identityFormat.ReadFile(path, &found); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	ours := found.RegionID == node.RegionID()
	ids := &idSequence{node: node}
	before, err := ids.offset(ctx)
	if err != nil {
		return nil, err
	}
	if ours {
		next, err := ids.next(ctx)
		if err != nil {
			return nil, err
		}
		opts.Newest = next << tagBits
		if err := found.countStart(ctx, node, path, opts.Newest); err != nil {
			return nil, err
		}
	}
	opts.Dir = filepath.Join(opts.Dir, "volumes")
	disk, err := volume.Open(opts)
	if err != nil {
		return nil, err
	}
	if !ours {
		found, err = newIdentity(path, node, disk)
	}
	if err == nil {
		err = checkNotAhead(ctx, node, disk, before.Offset)
	}
	if err != nil {
		return nil, errors.Join(err, disk.Close())
	}
	l := &Local{ID: found.Bookie, disk: disk, store: node.Store(), tasks: tasks.NewGroup(), reads: make(chan struct{}, maxDiskReads)}
	l.caughtUp, l.markCaughtUp = context.WithCancel(context.Background())
	l.Bookie = bookie.New(bookie.Env{Disk: restoredDisk{disk, found.FirstCertain}, IsOpen: l.isOpen, RunBlocking: l.runBlocking})
	l.tasks.Every(sweepInterval, func(context.Context) { l.Bookie.Sweep() })
	return l, nil
}

// newIdentity ties an empty disk to its region's metadata. Against other metadata,
// every ledger on a disk would look deleted, and would be collected.
func newIdentity(path string, node *cluster.Node, disk *volume.Store) (identity, error) {
	if len(disk.Ledgers()) > 0 {
		return identity{}, fmt.Errorf("the ledgers in %s do not belong to the metadata of region %s; restore that metadata, or move the folder away",
			filepath.Dir(path), node.Region())
	}
	fresh := identity{RegionID: node.RegionID(), Bookie: bookie.ID(node.Self().Name + "/" + strings.ToLower(rand.Text()[:12]))}
	fresh.RestoredAt = node.RestoredAt()
	return fresh, identityFormat.WriteFile(path, fresh)
}

// Close waits for the writes under way.
func (l *Local) Close() error {
	l.tasks.Stop()
	return l.disk.Close()
}

// Holds reports whether the disk has any entry of a ledger.
func (l *Local) Holds(id int64) bool { return len(l.disk.Contents(id).Ranges) > 0 }

// holdsFirst reports whether the disk has all of a ledger's first count entries.
func (l *Local) holdsFirst(id, count int64) bool {
	return len(volume.Lacking(count, l.disk.Contents(id).Ranges)) == 0
}

func (l *Local) isMember(record Ledger) bool { return slices.Contains(record.Members, l.ID) }

func (l *Local) isOpen(id int64, done func(bool, error)) {
	if !l.tasks.Go(func(ctx context.Context) {
		// The ledger has had its turn at the store, and its writer will not wait long.
		record, err := get(cluster.Urgent(ctx), l.store, id)
		if errors.Is(err, ErrDeleted) {
			err = nil
		}
		done(record.State == Open && l.isMember(record), err)
	}) {
		done(false, volume.ErrClosed)
	}
}

// startRead runs work that reads the disk as a task, of which only so many run at a time.
func (l *Local) startRead(work func(context.Context)) (started bool) {
	return l.tasks.Go(func(ctx context.Context) {
		l.reads <- struct{}{}
		defer func() { <-l.reads }()
		work(ctx)
	})
}

func (l *Local) runBlocking(work func()) (started bool) {
	return l.startRead(func(context.Context) { work() })
}

// StartGarbageCollector drops ledgers from the disk as their records go, until Close.
func (l *Local) StartGarbageCollector(c *Client) {
	var handled int64
	var lastPass time.Time
	l.tasks.Every(collectInterval, func(ctx context.Context) {
		deletions := c.deletions.Load()
		if (deletions != handled || time.Since(lastPass) > slowCollectInterval) && l.collectGarbage(ctx, c) == nil {
			handled, lastPass = deletions, time.Now()
		}
	})
}

// collectGarbage lets the followed records only nominate: a direct read decides, and an error means keep.
func (l *Local) collectGarbage(ctx context.Context, c *Client) error {
	return l.dropDeleted(ctx, slices.DeleteFunc(l.disk.Ledgers(), func(id int64) bool {
		_, known := c.known.get(id)
		return known
	}))
}

const (
	startsPrefix = "bookie-starts/"
	// dropsAtOnce is how many ledgers share one check of the store.
	dropsAtOnce = 64
)

var startsFormat = stored.Format{Name: "count of a bookie's starts", Version: 1}

// startCount is written after the bookie's identity file, so it is ahead of that only if the file is an older copy.
type startCount struct {
	Bookie bookie.ID `json:"bookie"`
	Count  int64     `json:"count"`
}

// restoredDisk is a disk that was put back from an older copy. What it holds is sound, since an entry never
// changes. But it may have acknowledged more of any ledger made until then, so it calls none of their entries absent.
type restoredDisk struct {
	bookie.Disk
	firstCertain int64 // ledger; zero for a disk that never was
}

// countStart has an identity doubt every ledger up to newest, if its disk has been put back from a copy. The node's
// heartbeat tells that of the whole folder. The bookie's own count tells it of a disk that is mounted there.
func (i *identity) countStart(ctx context.Context, node *cluster.Node, path string, newest int64) error {
	var known startCount
	key := startsPrefix + node.Self().Name
	_, err := node.Store().Read(ctx, key, startsFormat, &known)
	if err != nil {
		return err
	}
	if known.Bookie == i.Bookie && known.Count > i.Starts {
		i.Starts, i.FirstCertain = known.Count, newest
	}
	if revision := node.RestoredAt(); revision != i.RestoredAt {
		i.RestoredAt, i.FirstCertain = revision, newest
	}
	i.Starts++
	// A bookie must start on a full disk. It is then judged in the same way at its next start.
	if identityFormat.WriteFile(path, i) == nil {
		record := cluster.Record{Key: key, Value: startsFormat.Marshal(startCount{Bookie: i.Bookie, Count: i.Starts})}
		_, err = node.Store().Commit(ctx, cluster.Change{Puts: []cluster.Record{record}})
	}
	return err
}

// checkNotAhead refuses a store that has yet to give out the id of a ledger on the disk. Offset is as the store had it at start.
func checkNotAhead(ctx context.Context, node *cluster.Node, disk *volume.Store, offset int64) error {
	var revision int64
	if held := disk.Ledgers(); len(held) > 0 {
		revision = held[len(held)-1]>>tagBits - offset
	}
	return node.CheckIssuedRevision(ctx, revision)
}

// dropDeleted drops those of the ledgers whose records are gone from a store that has not gone back in time.
func (l *Local) dropDeleted(ctx context.Context, ids []int64) error {
	for some := range slices.Chunk(ids, dropsAtOnce) {
		var gone []int64
		for _, id := range some {
			if _, err := get(ctx, l.store, id); errors.Is(err, ErrDeleted) {
				gone = append(gone, id)
			} else if err != nil {
				return err
			}
		}
		if err := l.store.CheckNotRolledBack(ctx); err != nil {
			return err
		}
		for _, id := range gone {
			l.disk.Drop(id)
		}
	}
	return nil
}

func (d restoredDisk) Read(ledger, first, end int64, maxBytes int) ([][]byte, error) {
	entries, err := d.Disk.Read(ledger, first, end, maxBytes)
	if ledger < d.firstCertain && errors.Is(err, volume.ErrAbsent) {
		err = fmt.Errorf("ledger %d, entry %d: %w: the bookie's disk was put back from an older copy, which lacks it", ledger, first, volume.ErrDamaged)
	}
	return entries, err
}

func (d restoredDisk) Contents(ledger int64) volume.Contents {
	contents := d.Disk.Contents(ledger)
	contents.Doubtful = contents.Doubtful || ledger < d.firstCertain
	return contents
}
