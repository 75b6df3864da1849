package storage

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

// A blob set is one record. A ledger that is being added to one, or removed from it, is named by a record of
// unreferenced ledgers meanwhile, so that a crash leaves no orphan. Their keys are:
//
//	shelves/<name>
//	loose-ledgers/<first ledger id>
const (
	blobSetPrefix      = "shelves/"
	unreferencedPrefix = "loose-ledgers/"

	// pendingBlobTTL is how long a pending blob is safe from SweepBlobSets. A slower writer fails, and harms nothing.
	pendingBlobTTL = 5 * time.Minute
	deletesAtOnce  = 100
)

var (
	blobSetFormat      = stored.Format{Name: "shelf record", Version: 1}
	unreferencedFormat = stored.Format{Name: "record of loose ledgers", Version: 1}
)

// BlobSet is a set of small immutable blobs, such as a topic's schemas. Each is a ledger of one entry. Unlike a log it
// has no owner: any node reads it, and changes it by compare-and-set.
type BlobSet struct {
	Name string `json:"-"`
	// Revision is zero if there is no such blob set.
	Revision int64 `json:"-"`
	// Index is the user's description of the blobs. Storage does not look into it.
	Index   json.RawMessage `json:"index"`
	Ledgers []int64         `json:"ledgers"`
}

// unreferencedLedgers is a record of ledgers that are being added to a blob set or removed from one.
type unreferencedLedgers struct {
	Ledgers []int64 `json:"ledgers"`
	// Until is when they may be deleted, in Unix milliseconds.
	Until int64 `json:"until,omitempty"`
	// guard holds for as long as the record is unchanged.
	guard cluster.Guard
}

// addTo has a change write the record. The guard then needs that change's revision.
func (l *unreferencedLedgers) addTo(change *cluster.Change) {
	l.guard.Key = unreferencedPrefix + strconv.FormatInt(l.Ledgers[0], 10)
	change.Puts = append(change.Puts, cluster.Record{Key: l.guard.Key, Value: unreferencedFormat.Marshal(l)})
}

// PendingBlob is a blob that is durable, and in no set yet.
type PendingBlob struct {
	closed       ledger.Ledger
	unreferenced unreferencedLedgers
}

// Ledger returns the id by which the blob is read.
func (b PendingBlob) Ledger() int64 { return b.closed.ID }

func (b PendingBlob) Size() int64 { return b.closed.Bytes }

func parseBlobSet(record cluster.Record) (BlobSet, error) {
	set := BlobSet{Name: strings.TrimPrefix(record.Key, blobSetPrefix), Revision: record.Revision}
	if record.Value == nil {
		return set, nil
	}
	err := blobSetFormat.Unmarshal(record.Value, &set)
	return set, err
}

// BlobSet reads a blob set as it is now.
func (s *Service) BlobSet(ctx context.Context, name string) (BlobSet, error) {
	record, err := s.store.Get(ctx, blobSetPrefix+name)
	if err != nil {
		return BlobSet{}, err
	}
	return parseBlobSet(record)
}

func (s *Service) BlobSets(ctx context.Context, prefix string) ([]BlobSet, error) {
	records, err := s.store.List(ctx, blobSetPrefix+prefix)
	sets := make([]BlobSet, len(records))
	for i := 0; i < len(records) && err == nil; i++ {
		sets[i], err = parseBlobSet(records[i])
	}
	return sets, err
}

// FollowBlobSets passes every blob set to apply, returns, and then passes each change until stop.
// A blob set that was removed has no index.
func (s *Service) FollowBlobSets(ctx context.Context, apply func(BlobSet, error)) (stop func(), err error) {
	return s.store.Watch(ctx, blobSetPrefix, func(record cluster.Record) { apply(parseBlobSet(record)) })
}

// WriteBlob stores a blob, which is then to be passed to SaveBlobSet or DiscardBlob.
func (s *Service) WriteBlob(ctx context.Context, blob []byte, metadata map[string]string, p Placement) (PendingBlob, error) {
	l, err := s.ledgers.Prepare(ctx, metadata, p, false)
	if err != nil {
		return PendingBlob{}, err
	}
	b := PendingBlob{unreferenced: unreferencedLedgers{Ledgers: []int64{l.ID}, Until: time.Now().Add(pendingBlobTTL).UnixMilli()}}
	change := l.Save()
	b.unreferenced.addTo(&change)
	l.Revision, err = s.store.Commit(ctx, change)
	if err != nil {
		return PendingBlob{}, err
	}
	b.unreferenced.guard.Revision = l.Revision

	w := s.ledgers.WriteBlocking(l, false)
	defer w.Stop()
	w.Add(blob)
	if err := w.Await(ctx, 0); err != nil {
		s.DiscardBlob(ctx, b)
		return PendingBlob{}, err
	}
	b.closed = w.Finish()
	return b, nil
}

// DiscardBlob deletes a pending blob, unless it has been saved in a set. If that fails, SweepBlobSets does it later.
func (s *Service) DiscardBlob(ctx context.Context, b PendingBlob) {
	_ = s.deleteUnreferenced(ctx, b.unreferenced)
}

// SaveBlobSet replaces a set's index and list of ledgers. Each ledger must be in the set already or be one of the
// pending blobs, of which there may be up to 32. Ledgers that are no longer listed are deleted, and with a nil index
// so is the set. It fails with cluster.ErrConflict if the set has changed since it was read.
func (s *Service) SaveBlobSet(ctx context.Context, before BlobSet, index json.RawMessage, ledgers []int64, pending []PendingBlob) (BlobSet, error) {
	key, after := blobSetPrefix+before.Name, BlobSet{Name: before.Name, Index: index, Ledgers: ledgers}
	change := cluster.Change{Guards: []cluster.Guard{{Key: key, Revision: before.Revision}}}
	if index == nil {
		change.Deletes = []string{key}
	} else {
		change.Puts = []cluster.Record{{Key: key, Value: blobSetFormat.Marshal(after)}}
	}
	for _, b := range pending {
		closing := b.closed.Save()
		change.Guards = append(append(change.Guards, closing.Guards...), b.unreferenced.guard)
		change.Puts, change.Deletes = append(change.Puts, closing.Puts...), append(change.Deletes, b.unreferenced.guard.Key)
	}
	dropped := unreferencedLedgers{Ledgers: without(before.Ledgers, ledgers)}
	if len(dropped.Ledgers) > 0 {
		dropped.addTo(&change)
	}
	var err error
	after.Revision, err = s.store.Commit(ctx, change)
	if err == nil && len(dropped.Ledgers) > 0 {
		dropped.guard.Revision = after.Revision
		_ = s.deleteUnreferenced(ctx, dropped) // or else the sweep does
	}
	return after, err
}

func (s *Service) ReadBlob(ctx context.Context, id int64) ([]byte, error) {
	entries, err := s.ledgers.Read(ctx, id, 0, 1, 1)
	if err != nil {
		return nil, err
	}
	return entries[0], nil
}

// deleteUnreferenced deletes a record of unreferenced ledgers and those ledgers, provided that the record is
// unchanged.
func (s *Service) deleteUnreferenced(ctx context.Context, l unreferencedLedgers) error {
	for keys := range slices.Chunk(append(ledgerKeys(l.Ledgers), l.guard.Key), deletesAtOnce) {
		if _, err := s.store.Commit(ctx, cluster.Change{Guards: []cluster.Guard{l.guard}, Deletes: keys}); err != nil {
			return err
		}
	}
	return nil
}

// SweepBlobSets deletes the unreferenced ledgers that a crash has left behind.
func (s *Service) SweepBlobSets(ctx context.Context, now time.Time) error {
	records, err := s.store.List(ctx, unreferencedPrefix)
	for _, record := range records {
		l := unreferencedLedgers{guard: cluster.Guard{Key: record.Key, Revision: record.Revision}}
		err := unreferencedFormat.Unmarshal(record.Value, &l)
		if err == nil && l.Until <= now.UnixMilli() {
			err = s.deleteUnreferenced(ctx, l)
		}
		if err != nil && !errors.Is(err, cluster.ErrConflict) {
			return fmt.Errorf("%s: %w", record.Key, err)
		}
	}
	return err
}
