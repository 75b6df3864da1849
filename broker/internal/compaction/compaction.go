// Package compaction writes the latest message of each key to a log's compacted ledger.
//
// A round has two phases. The first reads what is new since the last round, and
// notes where each key was last seen. The second reads the compacted ledger and
// the new entries, and copies those messages that nothing later replaces. Only
// the new keys are held in memory, and a round that has too many stops short.
//
// "Latest" is by the log's own order, so compacting never changes the state at
// which a reader of the whole log arrives.
package compaction

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"iter"

	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/wire/pb"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// keysPerRound keeps a round's table to some tens of megabytes, however long the keys are.
	keysPerRound = 1 << 19

	readEntries = 1024
	readBytes   = 4 << 20
)

// Run compacts a topic's log up to an index, and returns how many messages it left out.
// If the entries that are new to it have expired, it keeps none of their messages that has no key.
func Run(ctx context.Context, topic string, log *storage.Log, end int64, expired bool) (removed int64, err error) {
	return run(ctx, topic, log, end, expired, keysPerRound)
}

func run(ctx context.Context, topic string, log *storage.Log, end int64, expired bool, maxKeys int) (removed int64, err error) {
	compaction, err := log.NewCompaction()
	if err != nil {
		return 0, err
	}
	defer compaction.Close()
	for {
		info, _ := log.CompactedInfo()
		first, _ := log.Bounds()
		from := max(info.Horizon, first, log.Truncated())
		if from >= end {
			return removed, nil
		}
		r := &round{view: log.Compacted(), maxKeys: maxKeys, latest: map[key]place{}, sealedKeys: map[key]struct{}{}}
		r.expiredFrom = end
		if expired {
			r.expiredFrom = from
		}
		if err := r.findLatest(ctx, from, end); err != nil {
			return removed, err
		}
		if err := compaction.Begin(ctx, r.horizon, ledgerMetadata(topic, log.PositionOf(r.horizon-1))); err != nil {
			return removed, err
		}
		if err := r.copySurvivors(ctx, log.Truncated(), compaction); err != nil {
			return removed, err
		}
		if err := compaction.Commit(ctx); err != nil {
			return removed, err
		}
		removed += r.removed
	}
}

// ledgerMetadata is what Pulsar's tools expect on a compacted ledger.
func ledgerMetadata(topic string, last storage.Position) map[string]string {
	id, _ := proto.Marshal(&pb.ID{Ledger: &last.Ledger, Entry: &last.Entry}) // two numbers always encode
	return map[string]string{
		"application": "pulsar", "component": "compacted-ledger",
		"pulsar/compactedTopic": topic, "pulsar/compactedTo": base64.StdEncoding.EncodeToString(id),
	}
}

// key stands for a message's key. It is long enough that two never meet by chance.
type key [16]byte

func keyOf(m *batch.Message) key {
	sum := sha256.Sum256(m.Key)
	return key(sum[:])
}

// place is a message's entry, and its batch index.
type place struct {
	index int64
	at    int
}

type round struct {
	view    storage.CompactedView
	maxKeys int
	horizon int64
	latest  map[key]place
	removed int64
	// expiredFrom is the index from which a message is kept only for the sake of its key.
	expiredFrom int64

	// An entry that cannot be opened is sealed, and survives whole. A tombstone
	// after it must then stay too, or the key would come back. sealedKeys are
	// those seen so far, and sealedAny says that they could be any at all.
	sealedKeys map[key]struct{}
	sealedAny  bool
}

// entries yields the view's entries in a range.
func (r *round) entries(ctx context.Context, from, end int64) iter.Seq2[*storage.Entry, error] {
	return func(yield func(*storage.Entry, error) bool) {
		for r.view.Next(from) < end {
			run, err := r.view.Read(ctx, from, readEntries, readBytes)
			if err = errors.Join(err, ctx.Err()); err == nil && len(run) == 0 {
				err = errors.New("the log ends early")
			}
			if err != nil {
				yield(nil, err)
				return
			}
			for i := range run {
				if run[i].Index >= end || !yield(&run[i], nil) {
					return
				}
				from = run[i].Index + 1
			}
		}
	}
}

func isSealed(err error) bool {
	return errors.Is(err, batch.ErrOpaque) || errors.Is(err, batch.ErrUnreadable)
}

// findLatest is the first phase. It sets the horizon.
func (r *round) findLatest(ctx context.Context, from, end int64) error {
	for e, err := range r.entries(ctx, from, end) {
		if err == nil && e.Kind == storage.Message {
			err = r.note(ctx, e)
		}
		if err != nil {
			return err
		}
		if r.horizon = e.Index + 1; len(r.latest) >= r.maxKeys {
			break
		}
	}
	return nil
}

func (r *round) note(ctx context.Context, e *storage.Entry) error {
	b, err := batch.Open(ctx, e.Data)
	if isSealed(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer b.Close()
	for i, m := range b.Messages() {
		if m.Key != nil && !m.CompactedOut {
			r.latest[keyOf(&m)] = place{e.Index, i}
		}
	}
	return nil
}

// copySurvivors is the second phase.
func (r *round) copySurvivors(ctx context.Context, from int64, to *storage.Compaction) error {
	for e, err := range r.entries(ctx, from, r.horizon) {
		var survivor *storage.Entry
		if err == nil && e.Kind == storage.Message {
			survivor, err = r.sift(ctx, *e, to)
		}
		if survivor != nil {
			err = to.Add(ctx, survivor)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// sift returns what survives of an entry, or nil.
func (r *round) sift(ctx context.Context, e storage.Entry, to *storage.Compaction) (*storage.Entry, error) {
	b, err := batch.Open(ctx, e.Data)
	if isSealed(err) {
		if h, err := batch.ReadHeader(e.Data); err == nil && !h.Batched && h.Key == nil && e.Index >= r.expiredFrom {
			return nil, nil
		}
		r.noteSealed(e.Data)
		return &e, nil
	} else if err != nil {
		return nil, err
	}
	defer b.Close()

	surviving := make([]uint64, (b.Count+63)/64)
	kept, removed := 0, 0
	for i, m := range b.Messages() {
		switch {
		case m.CompactedOut:
		case r.survives(&m, place{e.Index, i}, to):
			surviving[i/64] |= 1 << (i % 64)
			kept++
		default:
			removed++
		}
	}
	r.removed += int64(removed)
	if kept == 0 {
		return nil, nil
	}
	if kept < b.Count {
		e.Surviving = surviving
	}
	if removed > 0 {
		if e.Data, err = b.Retain(func(i int) bool { return surviving[i/64]&(1<<(i%64)) != 0 }); err != nil {
			return nil, err
		}
	}
	return &e, nil
}

func (r *round) survives(m *batch.Message, at place, to *storage.Compaction) bool {
	if m.Key == nil {
		return at.index < r.expiredFrom
	}
	k := keyOf(m)
	if latest, seen := r.latest[k]; seen && latest != at {
		return false
	}
	// Only some clients mark a tombstone as null. The others send an empty value.
	if m.Null || len(m.Payload) == 0 {
		_, sealed := r.sealedKeys[k]
		if !sealed && !r.sealedAny {
			to.DroppedTombstone(at.index)
			return false
		}
	}
	return true
}

func (r *round) noteSealed(data []byte) {
	h, err := batch.ReadHeader(data)
	switch {
	case err != nil || h.Batched || len(r.sealedKeys) >= r.maxKeys:
		r.sealedAny = true
	case h.Key != nil:
		r.sealedKeys[keyOf(&h.Message)] = struct{}{}
	}
}
