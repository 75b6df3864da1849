// Package compaction writes the latest message of each key to a log's compacted ledger.
//
// A round has two phases. The first reads what is new since the last round, and notes where each key was last seen. The
// second reads the compacted ledger and the new entries, and copies those messages that nothing later replaces. Only
// the new keys are held in memory, and a round that has too many stops short. A batch that loses only some of its
// messages is "thinned": it keeps its message count, and those messages are flagged as compacted out.
//
// "Latest" is by [storage.Rank], on which all regions agree whatever order their logs have. A tombstone stays until no
// message of a lower rank can follow it. A [View] applies the same rule to the entries that are yet to be compacted.
//
// Regions differ in which copy of a resent message they have first, so each copy counts as a write
// of its own, under its own index. A chunked message counts as written with its last chunk.
package compaction

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"iter"
	"unique"

	"github.com/bits-and-blooms/bitset"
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

// run compacts a topic's log up to an index, in rounds of so many keys, and returns how many messages it left out.
// If the entries that are new to it have expired, it keeps none of their messages that has no key.
func run(ctx context.Context, topic string, log *storage.Log, end int64, expired bool, maxKeys int) (removed int64, err error) {
	compaction, err := log.Compactor.NewCompaction()
	if err != nil {
		return 0, err
	}
	defer compaction.Close()
	// Tombstones may have become stable since the last run, so there is work even with no new entry.
	for due := log.Compactor.KeepsUnstable(); ; due = false {
		info, _ := log.Compactor.Info()
		first, _ := log.Bounds()
		from := max(info.Horizon, first, log.Trimmer.Truncated())
		if from >= end && !due {
			return removed, nil
		}
		r := &round{
			log: log, view: log.Compacted(), maxKeys: maxKeys, truncated: log.Trimmer.Truncated(), from: from, horizon: from,
			latest: latestByKey{}, highest: map[storage.Origin]storage.Rank{}, unopenedKeys: map[keyHash]bool{},
			chunkedKeys: map[keyHash]bool{}, expiredFrom: max(end, from),
		}
		if expired {
			r.expiredFrom = from
		}
		if err := r.findLatest(ctx, end); err != nil {
			return removed, err
		}
		r.stability = log.Replication.Stability(r.horizon, r.highest)
		if err := compaction.Begin(ctx, r.horizon, ledgerMetadata(topic, log.PositionOf(r.horizon-1))); err != nil {
			return removed, err
		}
		if err := r.copySurvivors(ctx, compaction); err != nil {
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

// keyHash stands for a message's key. It is long enough that two never meet by chance.
type keyHash [16]byte

func keyOf(m *batch.Message) keyHash {
	sum := sha256.Sum256(m.Key)
	return keyHash(sum[:])
}

// messagePosition is a message's entry, and its batch index.
type messagePosition struct {
	index int64
	at    int
}

// originalOf returns the earlier copy of the message at a batch index, if it has one.
func originalOf(originals []storage.OriginalRef, at int) (original messagePosition, duplicate bool) {
	for _, r := range originals {
		if offset := at - int(r.At); offset >= 0 && offset < int(r.Length) {
			return messagePosition{r.Index, int(r.OriginalAt) + offset}, true
		}
	}
	return original, false
}

type latestMessage struct {
	messagePosition
	version version
}

func messageAt(e *storage.Entry, at int) latestMessage {
	return latestMessage{messagePosition{e.Index, at}, versionOf(e)}
}

// beats reports whether a message holds against another of its key.
func (m latestMessage) beats(other latestMessage) bool {
	if m.index < other.index {
		return m.version.supersedes(other.version)
	}
	return !other.version.supersedes(m.version)
}

// latestByKey has the latest message of each key among those that it has been shown.
type latestByKey map[keyHash]latestMessage

func (l latestByKey) compete(k keyHash, m latestMessage) {
	if m.beats(l[k]) {
		l[k] = m
	}
}

type round struct {
	log     *storage.Log
	view    storage.CompactedView
	maxKeys int
	// The entries between from and horizon are new. highest has the rank of each origin's last.
	from, horizon int64
	truncated     int64
	latest        latestByKey
	highest       map[storage.Origin]storage.Rank
	stability     *storage.CausalStability
	removed       int64
	// expiredFrom is the index from which a message is kept only for the sake of its key.
	expiredFrom int64

	// chunkedKeys are those of the new chunks. chunked is nil until findChunked has run.
	chunkedKeys map[keyHash]bool
	chunked     chunkedMessages

	// An entry that cannot be opened survives whole, unless clearKey can read its key. A later tombstone must then
	// stay too, or the key would come back. unopenedKeys has the keys of such entries, and unopenedAnyKey says that one
	// of them could hold any key.
	unopenedKeys   map[keyHash]bool
	unopenedAnyKey bool
}

// entrySource is a log that may lack some indexes.
type entrySource interface {
	Next(from int64) int64
	Read(ctx context.Context, from int64, maxEntries, maxBytes int) ([]storage.Entry, error)
}

// entries yields a view's entries in a range.
func entries(ctx context.Context, view entrySource, from, end int64) iter.Seq2[*storage.Entry, error] {
	return func(yield func(*storage.Entry, error) bool) {
		for view.Next(from) < end {
			run, err := view.Read(ctx, from, int(min(end-from, readEntries)), readBytes)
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

// findLatest is the first phase. It sets the horizon.
func (r *round) findLatest(ctx context.Context, end int64) error {
	for e, err := range entries(ctx, r.view, r.from, end) {
		if err != nil {
			return err
		}
		if e.Stamp != 0 {
			r.highest[e.Origin] = e.Rank()
		}
		if c, is := chunkOf(e); is {
			r.chunkedKeys[c.key] = true
		} else if err := eachKey(ctx, e, r.latest.compete); err != nil {
			return err
		}
		r.horizon = e.Index + 1
		if len(r.latest)+len(r.chunkedKeys) >= r.maxKeys {
			break
		}
	}
	if len(r.chunkedKeys) == 0 {
		return nil
	}
	return r.findChunked(ctx)
}

// clearKey returns the key that an entry writes though it cannot be opened: that of an encrypted
// message which is in no batch, or of a message's last chunk.
func clearKey(e *storage.Entry) (k keyHash, known bool) {
	if c, is := chunkOf(e); is {
		return c.key, c.last()
	}
	h, err := batch.ReadHeader(e.Data)
	if err != nil || !h.Encrypted || h.Batched || h.Chunks > 1 || h.Key == nil {
		return k, false
	}
	return keyOf(&h.Message), true
}

// eachKey visits each message of an entry that has a key which can be read.
func eachKey(ctx context.Context, e *storage.Entry, visit func(keyHash, latestMessage)) error {
	if !e.HasMessages() {
		return nil
	}
	b, err := batch.TryOpen(ctx, e.Data)
	if b == nil {
		if k, known := clearKey(e); known && err == nil {
			visit(k, messageAt(e, 0))
		}
		return err
	}
	defer b.Close()
	for i, m := range b.Messages() {
		if m.Key != nil && !m.CompactedOut {
			visit(keyOf(&m), messageAt(e, i))
		}
	}
	return nil
}

// copySurvivors is the second phase.
func (r *round) copySurvivors(ctx context.Context, to *storage.Compaction) error {
	for e, err := range entries(ctx, r.view, r.truncated, r.horizon) {
		if err != nil {
			return err
		}
		var survivor *storage.Entry
		if c, is := chunkOf(e); is {
			survivor, err = r.compactChunk(ctx, *e, c, to)
		} else if e.HasMessages() {
			survivor, err = r.compactEntry(ctx, *e, to)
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

// compactEntry returns what survives of an entry, or nil.
func (r *round) compactEntry(ctx context.Context, e storage.Entry, to *storage.Compaction) (*storage.Entry, error) {
	// Of a duplicate copy, what has no key to go by is kept in the original.
	duplicate, originals := e.Kind == storage.DuplicateCopy, e.DuplicateOf
	e.ForPeers()
	b, err := batch.TryOpen(ctx, e.Data)
	if err != nil {
		return nil, err
	}
	if b == nil {
		if h, err := batch.ReadHeader(e.Data); err == nil && !h.Batched && h.Key == nil && e.Index >= r.expiredFrom {
			return nil, nil
		}
		if k, known := clearKey(&e); !known && duplicate {
			return nil, nil
		} else if known && !r.isLatest(k, messageAt(&e, 0)) {
			r.removed++
			return nil, nil
		}
		r.recordUnopened(e.Data)
		return &e, nil
	}
	defer b.Close()

	kept, removed, err := filterBatch(b, &e, func(at int, m *batch.Message) bool {
		if m.Key == nil {
			_, duplicate := originalOf(originals, at)
			return !duplicate && e.Index < r.expiredFrom
		}
		return r.survives(&e, m, at, to)
	})
	r.removed += int64(removed)
	if kept == 0 || err != nil {
		return nil, err
	}
	return &e, nil
}

// filterBatch removes from an opened entry the messages for which keep is false. If none is kept, it leaves the entry's
// data as it is.
func filterBatch(b *batch.Batch, e *storage.Entry, keep func(at int, m *batch.Message) bool) (kept, removed int, err error) {
	surviving := bitset.New(uint(b.Count))
	for i, m := range b.Messages() {
		switch {
		case m.CompactedOut:
		case keep(i, &m):
			surviving.Set(uint(i))
			kept++
		default:
			removed++
		}
	}
	e.Surviving = nil
	if kept > 0 && kept < b.Count {
		e.Surviving = surviving.Words()
	}
	if kept > 0 && removed > 0 {
		e.Data, err = b.Retain(func(i int) bool { return surviving.Test(uint(i)) })
	}
	return kept, removed, err
}

func (r *round) isLatest(k keyHash, m latestMessage) bool {
	latest, seen := r.latest[k]
	if !seen || latest.messagePosition == m.messagePosition {
		return true
	}
	// The first phase has not seen the survivors of earlier rounds.
	if m.index >= r.from || !m.beats(latest) {
		return false
	}
	r.latest[k] = m
	return true
}

func (r *round) survives(e *storage.Entry, m *batch.Message, at int, to *storage.Compaction) bool {
	k := keyOf(m)
	if !r.isLatest(k, messageAt(e, at)) {
		return false
	}
	// Only some clients mark a tombstone as null. The others send an empty value.
	if r.unopenedKeys[k] || r.unopenedAnyKey || (!m.Null && len(m.Payload) > 0) {
		return true
	}
	if !r.stability.Stable(e) {
		to.KeptUnstable()
		return true
	}
	to.DroppedTombstone(e.Index)
	return false
}

func (r *round) recordUnopened(data []byte) {
	h, err := batch.ReadHeader(data)
	switch {
	case err != nil || h.Batched || len(r.unopenedKeys) >= r.maxKeys:
		r.unopenedAnyKey = true
	case h.Key != nil:
		r.unopenedKeys[keyOf(&h.Message)] = true
	}
}

// version decides which of two messages of a key is the latest. It is their entry's rank, in half the space. The zero
// value is that of an entry with no stamp.
type version struct {
	stamp  int64
	origin unique.Handle[storage.Origin]
}

func versionOf(e *storage.Entry) version {
	if e.Stamp == 0 {
		return version{}
	}
	return version{e.Stamp, unique.Make(e.Origin)}
}

func (v version) rank() storage.Rank { return storage.Rank{Stamp: v.stamp, Origin: v.origin.Value()} }

// supersedes reports whether a message wins against one that comes later in the log. If either has no stamp, the order
// of the log decides. A local message always wins against those before it.
func (v version) supersedes(later version) bool {
	return v.stamp != 0 && later.stamp != 0 && later.origin.Value() != storage.Origin{} && v.rank().Compare(later.rank()) > 0
}
