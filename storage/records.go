package storage

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/url"
	"slices"
	"sync"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

// A log's metadata is a head, and a part for each segment and state log:
//
//	logs/<name>
//	log-parts/<escaped name>/segment/<ledger id>
//	log-parts/<escaped name>/cursor/<cursor name>
//	log-parts/<escaped name>/snapshot
const (
	headPrefix   = "logs/"
	partsPrefix  = "log-parts/"
	segmentPart  = "segment/"
	cursorPart   = "cursor/"
	snapshotPart = "snapshot"
)

var headFormat = stored.Format{Name: "log record", Version: 1}

type headRecord struct {
	// Incarnation is the random part of the log's origin.
	Incarnation uint64 `json:"life,string"`
	originRecord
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

	mu       sync.Mutex
	head     headRecord
	revision int64
	err      error
}

func (s *Service) recordsOf(name string, owner cluster.Guard) *logRecords {
	return &logRecords{store: s.store, name: name, owner: owner, onFailure: func(error) {}}
}

func (r *logRecords) key() string { return headPrefix + r.name }

func (r *logRecords) partKey(part string) string {
	return partsPrefix + url.PathEscape(r.name) + "/" + part
}

// load reads the head, and reports whether there is one.
func (r *logRecords) load(ctx context.Context) (found bool, err error) {
	record, err := r.store.Get(ctx, r.key())
	if err != nil || record.Revision == 0 {
		return false, err
	}
	r.revision = record.Revision
	return true, headFormat.Unmarshal(record.Value, &r.head)
}

// commit applies a change. If it fails, what the metadata holds is no longer
// known, so the log is lost and every later commit fails too.
func (r *logRecords) commit(ctx context.Context, change cluster.Change) (revision int64, err error) {
	return r.commitHead(ctx, change, func(*headRecord) {})
}

func (r *logRecords) commitHead(ctx context.Context, change cluster.Change, edit func(*headRecord)) (revision int64, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	edit(&r.head)
	r.head.Stamp = rand.Uint64()
	change.Puts = append([]cluster.Record{{Key: r.key(), Value: headFormat.Marshal(r.head)}}, change.Puts...)
	r.revision, err = r.guarded(ctx, change)
	return r.revision, err
}

// removeHead is the last step of deleting a log.
func (r *logRecords) removeHead(ctx context.Context) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, err := r.guarded(ctx, cluster.Change{Deletes: []string{r.key(), lossesPrefix + r.name}})
	r.head, r.revision = headRecord{}, 0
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

// delete marks the log as being deleted, and then removes it.
func (r *logRecords) delete(ctx context.Context) error {
	if _, err := r.commitHead(ctx, cluster.Change{}, func(h *headRecord) { h.Deleting = true }); err != nil {
		return err
	}
	return r.deleteParts(ctx)
}

// deleteParts removes what is left of a log that is marked as being deleted. Each
// part goes in one change with its ledgers, so a crash leaves no orphan.
func (r *logRecords) deleteParts(ctx context.Context) error {
	parts, err := r.store.List(ctx, r.partKey(""))
	if err != nil {
		return err
	}
	for some := range slices.Chunk(parts, partsPerChange) {
		var change cluster.Change
		for _, record := range some {
			ids, err := referredBy(record)
			if err != nil {
				return err
			}
			change.Deletes = append(append(change.Deletes, record.Key), ledgerKeys(ids)...)
		}
		if _, err := r.commit(ctx, change); err != nil {
			return err
		}
	}
	return r.removeHead(ctx)
}

func ledgerKeys(ids []int64) []string {
	keys := make([]string, len(ids))
	for i, id := range ids {
		keys[i] = ledger.Key(id)
	}
	return keys
}
