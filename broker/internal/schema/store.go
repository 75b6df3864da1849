package schema

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"slices"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

const blobSetPrefix = "schemas/"

var (
	indexFormat  = stored.Format{Name: "schema index", Version: 1}
	schemaFormat = stored.Format{Name: "schema", Version: 1}
)

type index struct {
	Versions history `json:"versions"`
}

func readIndex(data []byte) (history, error) {
	var i index
	if err := indexFormat.Unmarshal(data, &i); err != nil {
		return nil, err
	}
	if slices.ContainsFunc(i.Versions, func(v version) bool { return !v.valid() }) {
		return nil, fmt.Errorf("the %s is damaged: a version lacks its digest or its count of turns", indexFormat.Name)
	}
	return i.Versions, nil
}

// subjectOf returns the name under which a topic's schemas are kept. As in Pulsar, its partitions share them, and so
// does a non-persistent topic of the same name.
func subjectOf(topic names.Topic) names.Topic {
	topic, _ = topic.Partition()
	topic.Persistent = true
	return topic
}

// record is a topic's blob set, with its index decoded.
type record struct {
	topic   names.Topic
	blobSet storage.BlobSet
	all     history
}

// footprint returns about how many bytes of memory each node spends on the record, and on those of its versions' ledgers.
func (rec record) footprint() int64 {
	const versionCost = 1 << 10
	return int64(len(rec.all) * (versionCost + len(rec.topic.Local)))
}

// view is a record whose versions are split by the topic's generation in the catalog.
type view struct {
	record
	generation policy.Generation
	// deletedTopic has the versions of an earlier, deleted topic of this name. They are removed once no log of it is
	// left.
	current, deletedTopic history
}

func (r *Registry) viewOf(rec record) view {
	generations := r.Catalog.Deletes.Generations(rec.topic)
	v := view{record: rec, generation: generations.Current, current: rec.all}
	if ended := func(v version) bool { return generations.IsDeleted(v.Generation) }; slices.ContainsFunc(rec.all, ended) {
		v.deletedTopic, v.current = rec.all.where(ended), rec.all.where(func(v version) bool { return !ended(v) })
	}
	return v
}

// updateCache decodes a blob set and caches it, for callers that cannot wait for the metadata store.
func (r *Registry) updateCache(blobSet storage.BlobSet) (rec record, err error) {
	rec.blobSet = blobSet
	rec.topic, err = names.TopicOfLog(blobSet.Name[len(blobSetPrefix):])
	if err != nil {
		return rec, err
	}
	if blobSet.Index != nil {
		rec.all, err = readIndex(blobSet.Index)
		if err != nil {
			return rec, fmt.Errorf("topic %s: %w", rec.topic, err)
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	before := r.cache[rec.topic].footprint()
	switch {
	case blobSet.Revision < r.cache[rec.topic].blobSet.Revision:
	case blobSet.Index == nil:
		delete(r.cache, rec.topic)
	default:
		r.cache[rec.topic] = record{topic: rec.topic, blobSet: storage.BlobSet{Revision: blobSet.Revision}, all: rec.all}
	}
	r.Memory.Add(rec.topic.Namespace.Tenant, r.cache[rec.topic].footprint()-before)
	return rec, nil
}

// cached returns the cached record of a subject.
func (r *Registry) cached(subject names.Topic) (record, bool) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	rec, ok := r.cache[subject]
	return rec, ok
}

// CatchUp caches a namespace's schemas. Whoever takes over topics calls it, since their last owner may have stored
// messages under a version that this node has yet to hear of.
func (r *Registry) CatchUp(ctx context.Context, namespace names.Namespace) error {
	blobSets, err := r.Storage.BlobSets(ctx, blobSetPrefix+namespace.String()+"/")
	for i := 0; i < len(blobSets) && err == nil; i++ {
		_, err = r.updateCache(blobSets[i])
	}
	return err
}

// read returns a topic's versions as they are now.
func (r *Registry) read(ctx context.Context, topic names.Topic) (view, error) {
	subject := subjectOf(topic)
	before, _ := r.cached(subject)
	blobSet, err := r.Storage.BlobSet(ctx, blobSetPrefix+subject.LogName())
	if err != nil {
		return view{}, fmt.Errorf("reading the schemas of %s: %w", subject, err)
	}
	if blobSet.Revision == 0 {
		// A slow read may have cached the blob set again after its removal.
		_, err = r.updateCache(storage.BlobSet{Name: blobSet.Name, Revision: before.blobSet.Revision})
		return r.viewOf(record{topic: subject, blobSet: blobSet}), err
	}
	// The topic may just have been deleted through another node.
	if err := r.Catalog.Refresh(ctx); err != nil {
		return view{}, err
	}
	rec, err := r.updateCache(blobSet)
	return r.viewOf(rec), err
}

// edit is a change to a topic's versions in the making.
type edit struct {
	view
	pendingBlobs []storage.PendingBlob
	// changed says that current and deletedTopic are to be saved.
	changed bool
}

// update has change edit the topic's versions, again if another node changes them first.
func (r *Registry) update(ctx context.Context, topic names.Topic, change func(*edit) error) error {
	// A client declares its schema to all partitions at once, and only one of them need write it.
	lock := r.updateLocks[maphash.Comparable(r.seed, subjectOf(topic))%uint64(len(r.updateLocks))]
	if err := lock.Acquire(ctx, 1); err != nil {
		return fmt.Errorf("waiting to change the schemas of %s: %w", topic, err)
	}
	defer lock.Release(1)
	for {
		// What is added in a generation that is over would be taken for a deleted topic's.
		if err := r.Catalog.Refresh(ctx); err != nil {
			return err
		}
		v, err := r.read(ctx, topic)
		if err != nil {
			return err
		}
		e := edit{view: v}
		if err = change(&e); err == nil && e.changed {
			err = r.save(ctx, &e)
		}
		if err == nil {
			return nil
		}
		for _, blob := range e.pendingBlobs {
			r.Storage.DiscardBlob(ctx, blob)
		}
		if !errors.Is(err, cluster.ErrConflict) {
			return err
		}
	}
}

func (r *Registry) save(ctx context.Context, e *edit) error {
	all := slices.Concat(e.deletedTopic, e.current)
	var encoded []byte
	if len(all) > 0 {
		encoded = indexFormat.Marshal(index{all})
	}
	var ledgers []int64
	for _, v := range all.live() {
		ledgers = append(ledgers, v.Ledger)
	}
	blobSet, err := r.Storage.SaveBlobSet(ctx, e.blobSet, encoded, ledgers, e.pendingBlobs)
	if err != nil {
		return fmt.Errorf("saving the schemas of %s: %w", e.topic, err)
	}
	rec, err := r.updateCache(blobSet)
	r.syncer.schedule(rec)
	return err
}

// put adds a version to an edit, and writes its schema unless it has a ledger or needs none.
func (r *Registry) put(ctx context.Context, e *edit, v version, s *Schema, rules Rules) error {
	if v.live() && v.Ledger == 0 {
		blob, err := r.Storage.WriteBlob(ctx, schemaFormat.Marshal(s), map[string]string{
			"application": "pulsar", "component": "schema", "pulsar/schemaId": e.topic.Namespace.String() + "/" + e.topic.Local,
		}, rules.Placement)
		if err != nil {
			return fmt.Errorf("writing a schema of %s: %w", e.topic, err)
		}
		e.pendingBlobs, v.Ledger, v.Size = append(e.pendingBlobs, blob), blob.Ledger(), blob.Size()
	}
	v.Generation = e.generation
	e.current, e.changed = e.current.with(v), true
	return nil
}

func (r *Registry) load(ctx context.Context, v version) (s Schema, err error) {
	document, err := r.Storage.ReadBlob(ctx, v.Ledger)
	if err != nil {
		return s, fmt.Errorf("reading a schema: %w", err)
	}
	err = schemaFormat.Unmarshal(document, &s)
	return s, err
}

// hasRetainedLog reports whether this region has a log of a topic that has been deleted, whose messages need their schemas.
func (r *Registry) hasRetainedLog(ctx context.Context, subject names.Topic) (bool, error) {
	generations, err := r.Storage.Generations(ctx, subject.LogName())
	for log, text := range generations {
		name, notATopic := names.TopicOfLog(log)
		generation, unreadable := policy.ParseGeneration(text)
		if notATopic == nil && subjectOf(name) == subject && (unreadable != nil || r.Catalog.Deletes.Generations(name).IsDeleted(generation)) {
			return true, nil
		}
	}
	return false, err
}

// Sweep removes the schemas of deleted topics of this name, unless a log of one is left.
func (r *Registry) Sweep(ctx context.Context, topic names.Topic) error {
	return r.update(ctx, topic, func(e *edit) error {
		if len(e.deletedTopic) == 0 {
			return nil
		}
		kept, err := r.hasRetainedLog(ctx, e.topic)
		e.deletedTopic, e.changed = nil, !kept
		return err
	})
}

// Drop removes the schemas of a topic that is deleted in this region alone.
func (r *Registry) Drop(ctx context.Context, topic names.Topic) error {
	return r.update(ctx, topic, func(e *edit) error {
		e.current, e.changed = nil, len(e.current) > 0
		return nil
	})
}
