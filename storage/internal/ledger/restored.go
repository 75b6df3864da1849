package ledger

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

const (
	startsPrefix = "bookie-starts/"
	// dropsAtOnce is how many ledgers share one check of the store.
	dropsAtOnce = 64
)

var startsFormat = stored.Format{Name: "count of a bookie's starts", Version: 1}

// starts is written after the bookie's identity file, so it is ahead of that only if the file is an older copy.
type starts struct {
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
	record, err := node.Store().Get(ctx, startsPrefix+node.Self().Name)
	var known starts
	if err == nil && record.Revision != 0 {
		err = startsFormat.Unmarshal(record.Value, &known)
	}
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
		record.Value = startsFormat.Marshal(starts{Bookie: i.Bookie, Count: i.Starts})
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
