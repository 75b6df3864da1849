package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

// A log's metadata is a head, and a part for each segment and state log:
//
//	logs/<name>
//	log-parts/<escaped name>/segment/<ledger id>
//	log-parts/<escaped name>/next-ledger
//	log-parts/<escaped name>/cursor/<cursor name>
//	log-parts/<escaped name>/snapshot
const (
	headPrefix   = "logs/"
	partsPrefix  = "log-parts/"
	segmentPart  = "segment/"
	cursorPart   = "cursor/"
	snapshotPart = "snapshot"
	// nextLedgerPart is the segment of a ledger that was made ahead, and is not in the chain yet. Its Start means nothing.
	nextLedgerPart = "next-ledger"
)

var headFormat = stored.Format{Name: "log record", Version: 1}

type headRecord struct {
	// Incarnation is the random part of the log's origin.
	Incarnation uint64 `json:"life,string"`
	// Earlier are the origins that it has had before, as long as it keeps entries of them.
	Earlier []earlierOrigin `json:"earlier,omitempty"`
	OriginState
	Generation string `json:"generation,omitempty"`
	// Created is in Unix milliseconds.
	Created int64 `json:"created,omitempty"`
	// Properties are the broker's. The map is replaced, never changed.
	Properties map[string]string `json:"properties,omitempty"`
	// Start is the index of the first entry that has not been trimmed.
	Start     int64     `json:"start"`
	Evictions Evictions `json:"evictions,omitzero"`
	// Deleting says that the parts are being removed, and what is left of them means nothing.
	Deleting bool `json:"deleting,omitempty"`
	// Stamp is new in every write, so that a write whose reply was lost can be recognised.
	Stamp uint64 `json:"stamp,string"`
}

// logRecords writes one log's metadata. Each write rewrites the head, and holds
// only if the bundle has the same owner and the head is as this log left it.
// So a deposed owner changes nothing, and neither does a write that arrives
// late from a log that has since been opened again.
type logRecords struct {
	store     Metadata
	name      string
	owner     cluster.Guard
	onFailure func(error)

	// head is as it was last written, for those who cannot wait for a commit. It is replaced under mu, never changed.
	head atomic.Pointer[headRecord]

	mu       sync.Mutex
	revision int64
	err      error
}

func (s *Service) recordsOf(name string, owner cluster.Guard) *logRecords {
	r := &logRecords{store: s.store, name: name, owner: owner, onFailure: func(error) {}}
	r.head.Store(&headRecord{})
	return r
}

func (r *logRecords) key() string { return headPrefix + r.name }

func (r *logRecords) partKey(part string) string {
	return partsPrefix + url.PathEscape(r.name) + "/" + part
}

// load reads the head, or returns ErrNoLog. Nothing else uses the records yet.
func (r *logRecords) load(ctx context.Context) error {
	record, err := r.store.Get(ctx, r.key())
	if err != nil || record.Revision == 0 {
		return cmp.Or(err, ErrNoLog)
	}
	r.revision = record.Revision
	return headFormat.Unmarshal(record.Value, r.head.Load())
}

// commit applies a change. If it fails, what the metadata holds is no longer
// known, so the log is lost and every later commit fails too.
func (r *logRecords) commit(ctx context.Context, change cluster.Change) (revision int64, err error) {
	return r.commitHead(ctx, change, func(*headRecord) {})
}

func (r *logRecords) commitHead(ctx context.Context, change cluster.Change, edit func(*headRecord)) (revision int64, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	err = r.write(ctx, change, edit)
	return r.revision, err
}

// amendHead edits the head in memory. The next commit stores that.
func (r *logRecords) amendHead(edit func(*headRecord)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	head := *r.head.Load()
	edit(&head)
	r.head.Store(&head)
}

// write is commitHead with mu held.
func (r *logRecords) write(ctx context.Context, change cluster.Change, edit func(*headRecord)) (err error) {
	head := *r.head.Load()
	edit(&head)
	head.Stamp = rand.Uint64()
	change.Puts = append([]cluster.Record{{Key: r.key(), Value: headFormat.Marshal(head)}}, change.Puts...)
	r.revision, err = r.guarded(ctx, change)
	if err == nil {
		r.head.Store(&head)
	}
	return err
}

func (r *logRecords) guarded(ctx context.Context, change cluster.Change) (int64, error) {
	if r.err != nil {
		return 0, r.err
	}
	change.Guards = append(change.Guards, cluster.Guard{Key: r.key(), Revision: r.revision})
	if r.owner.Key != "" {
		change.Guards = append(change.Guards, r.owner)
	}
	revision, err := r.store.Commit(ctx, change)
	if errors.Is(err, cluster.ErrConflict) {
		err = errors.New("another owner has taken it over")
	}
	if err != nil {
		r.err = fmt.Errorf("log %s: %w", r.name, err)
		r.onFailure(r.err)
	}
	return revision, r.err
}

// delete removes the log. No commit can come in between or follow, since that would leave a part behind or bring the
// head back.
func (r *logRecords) delete(ctx context.Context) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	err := r.deleteParts(ctx)
	r.err = cmp.Or(r.err, errClosed)
	return err
}

// deleteParts removes a log's parts and its head, in one change if they are few. Otherwise the first change marks the log
// as being deleted, for its next owner to finish. Each part goes in one change with its ledgers, so a crash leaves no
// orphan. mu is held, or the log is being opened.
func (r *logRecords) deleteParts(ctx context.Context) error {
	parts, err := r.store.List(ctx, r.partKey(""))
	if err != nil {
		return err
	}
	for ; len(parts) > partsPerChange; parts = parts[partsPerChange:] {
		keys, err := keysWithLedgers(parts[:partsPerChange])
		if err == nil {
			err = r.write(ctx, cluster.Change{Deletes: keys}, func(h *headRecord) { h.Deleting = true })
		}
		if err != nil {
			return err
		}
	}
	keys, err := keysWithLedgers(parts)
	if err == nil {
		_, err = r.guarded(ctx, cluster.Change{Deletes: append([]string{r.key(), lossesPrefix + r.name}, keys...)})
		r.revision = 0
	}
	return err
}

func keysWithLedgers(parts []cluster.Record) (keys []string, _ error) {
	for _, part := range parts {
		ids, err := referredBy(part)
		if err != nil {
			return nil, err
		}
		keys = append(append(keys, part.Key), ledgerKeys(ids)...)
	}
	return keys, nil
}

// without returns the items of a list that another lacks.
func without[T comparable](list, other []T) []T {
	return slices.DeleteFunc(slices.Clone(list), func(item T) bool { return slices.Contains(other, item) })
}

// setKey assigns to a map, which it makes if need be. A node has many logs, and most of their maps stay empty.
func setKey[M ~map[K]V, K comparable, V any](m *M, key K, value V) {
	if *m == nil {
		*m = M{}
	}
	(*m)[key] = value
}

func ledgerKeys(ids []int64) []string {
	keys := make([]string, len(ids))
	for i, id := range ids {
		keys[i] = ledger.Key(id)
	}
	return keys
}

// LogMetadata is what the metadata says of a log. Any node can read it, whoever has the log open.
type LogMetadata struct {
	Generation string
	Properties map[string]string
	Cursors    map[string]*Attributes // the durable ones, by name
}

// LogMetadata returns ErrNoLog for a log that does not exist, or is being deleted.
func (s *Service) LogMetadata(ctx context.Context, name string) (LogMetadata, error) {
	r := s.recordsOf(name, cluster.Guard{})
	err := r.load(ctx)
	head := r.head.Load()
	if err == nil && head.Deleting {
		err = ErrNoLog
	}
	if err != nil {
		return LogMetadata{}, fmt.Errorf("reading log %s: %w", name, err)
	}
	prefix := r.partKey(cursorPart)
	cursors, err := r.store.List(ctx, prefix)
	if err != nil {
		return LogMetadata{}, fmt.Errorf("reading the cursors of log %s: %w", name, err)
	}
	o := LogMetadata{Generation: head.Generation, Properties: head.Properties}
	for _, cursor := range cursors {
		var record stateLogRecord
		_ = stateLogFormat.Unmarshal(cursor.Value, &record) // opening the log reports the damage
		setKey(&o.Cursors, strings.TrimPrefix(cursor.Key, prefix), record.Attributes)
	}
	return o, nil
}

func (s *Service) Logs(ctx context.Context, prefix string) ([]string, error) {
	records, err := s.store.List(ctx, headPrefix+prefix)
	names := make([]string, len(records))
	for i, record := range records {
		names[i] = strings.TrimPrefix(record.Key, headPrefix)
	}
	return names, err
}

func (s *Service) HasLog(ctx context.Context, name string) (bool, error) {
	record, err := s.store.Get(ctx, headPrefix+name)
	return record.Revision != 0, err
}

func (s *Service) Generations(ctx context.Context, prefix string) (map[string]string, error) {
	records, err := s.store.List(ctx, headPrefix+prefix)
	generations := make(map[string]string, len(records))
	for _, record := range records {
		var h headRecord
		if err := headFormat.Unmarshal(record.Value, &h); err != nil {
			return nil, err
		}
		generations[strings.TrimPrefix(record.Key, headPrefix)] = h.Generation
	}
	return generations, err
}

// FollowLogs tells seen of the region's logs that start with a prefix, returns, and then
// tells it of each that is made, changed or deleted, from one goroutine until stop.
func (s *Service) FollowLogs(ctx context.Context, prefix string, seen func(name string, exists bool)) (stop func(), err error) {
	return s.store.Watch(ctx, headPrefix+prefix, func(record cluster.Record) {
		seen(strings.TrimPrefix(record.Key, headPrefix), record.Value != nil)
	})
}

// DeletedLogInfo is what the metadata alone says of a log. Marks and GapEnds may be behind, or empty.
type DeletedLogInfo struct {
	Generation     string
	Origin         Origin
	Marks, GapEnds Marks
}

// DeleteLog removes a log without opening it, so that no ledger has to be read. It first passes what it
// knows of the log to before, which may refuse. A Log that is open under that name fails at its next change.
func (s *Service) DeleteLog(ctx context.Context, name string, guard cluster.Guard, before func(DeletedLogInfo) error) error {
	r := s.recordsOf(name, guard)
	if err := r.load(ctx); err != nil {
		return err
	}
	head := r.head.Load()
	remains := DeletedLogInfo{Generation: head.Generation, Origin: Origin{Region: s.node.Region(), Incarnation: head.Incarnation}}
	var snapshot stateLogRecord
	if record, err := r.store.Get(ctx, r.partKey(snapshotPart)); err == nil && stateLogFormat.Unmarshal(record.Value, &snapshot) == nil {
		if summary, _, err := decodeSnapshot(snapshot.Inline); err == nil {
			remains.Marks, remains.GapEnds = summary.marks, summary.gapEnds
		}
	}
	if err := before(remains); err != nil {
		return err
	}
	return r.delete(ctx)
}
