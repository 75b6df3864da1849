package ledger

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/storage/internal/bookie"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

// dropsAtOnce is how many ledgers share one check of the store.
const dropsAtOnce = 64

// restoredDisk is a disk that was put back from an older copy. What it holds is sound, since an entry never
// changes. But it may have acknowledged more of any ledger made until then, so it calls none of their entries absent.
type restoredDisk struct {
	bookie.Disk
	firstCertain int64 // ledger; zero for a disk that never was
}

// noteRestore has an identity doubt every ledger up to newest, if the node's folder has been put back since it last did so.
func (i *identity) noteRestore(node *cluster.Node, path string, newest int64) {
	if revision := node.RestoredAt(); revision != i.RestoredAt {
		i.RestoredAt, i.FirstCertain = revision, newest
		_ = identityFormat.WriteFile(path, i) // a bookie must start on a full disk, and then comes here again at its next start
	}
}

// checkNotAhead refuses a store that has yet to give out the id of a ledger on the disk. Offset is as the store had it at start.
func checkNotAhead(ctx context.Context, node *cluster.Node, disk *volume.Store, offset int64) error {
	var revision int64
	if held := disk.Ledgers(); len(held) > 0 {
		revision = held[len(held)-1]>>tagBits - offset
	}
	return node.CheckIssued(ctx, revision)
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
		err = fmt.Errorf("ledger %d, entry %d: %w: the node's folder was put back from an older copy, which lacks it", ledger, first, volume.ErrDamaged)
	}
	return entries, err
}

func (d restoredDisk) Holding(ledger int64) volume.Holding {
	holding := d.Disk.Holding(ledger)
	holding.Doubtful = holding.Doubtful || ledger < d.firstCertain
	return holding
}
