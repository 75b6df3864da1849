package schema

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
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

// Versions stay below 2^53, where JSON keeps them exact.
const (
	// rawVersion marks the messages of a producer that has declared raw bytes, on any topic. Such a client
	// would ask for a version again with each message until it had one. Numbers are below it.
	rawVersion = 1 << 51
	// lostVersion replaces a number that means nothing here, and might mean something in another region.
	lostVersion = rawVersion + 1
	firstID     = 1 << 52

	// maxVersions bounds what one region adds to a topic, and maxDeleted the deletes that it remembers.
	maxVersions, maxDeleted = 1000, 1000
	maxNumbers              = 8
)

// versionState is what all regions come to agree on about one schema of a topic.
type versionState struct {
	Digest []byte `json:"digest"`
	// Revision counts its additions and deletes, so it is odd while the topic has it. A delete thus
	// undoes only the addition that its region had seen.
	Revision uint64 `json:"turns"`
	// Time orders the versions: when it was added, in Unix milliseconds, and later than any before it.
	Time   int64  `json:"time"`
	Region string `json:"region"`
}

func (m versionState) valid() bool { return len(m.Digest) == sha256.Size && m.Revision > 0 }

func (m versionState) live() bool { return m.Revision%2 == 1 }

func (m versionState) id() int64 { return firstID | int64(binary.BigEndian.Uint64(m.Digest)%firstID) }

// supersedes orders two states of one schema. If two regions added it at once, the earlier counts.
func (m versionState) supersedes(other versionState) bool {
	return cmp.Or(cmp.Compare(m.Revision, other.Revision), cmp.Compare(other.Time, m.Time), cmp.Compare(other.Region, m.Region)) > 0
}

// version is a schema as this region keeps it.
type version struct {
	versionState
	// Numbers has one for each time it was added while the topic was not replicated.
	Numbers    []int64           `json:"numbers,omitempty"`
	Generation policy.Generation `json:"generation,omitzero"`
	// Ledger holds the schema, unless it has been deleted.
	Ledger int64 `json:"ledger,omitempty"`
	Size   int64 `json:"size,omitempty"`
}

// clientVersion returns what clients are told to call it.
func (v version) clientVersion(replicated bool) int64 {
	if replicated || len(v.Numbers) == 0 {
		return v.id()
	}
	return v.Numbers[len(v.Numbers)-1]
}

// history is a topic's versions, oldest first. Its methods change nothing in place.
type history []version

func (h history) where(wanted func(version) bool) history {
	return slices.DeleteFunc(slices.Clone(h), func(v version) bool { return !wanted(v) })
}

func (h history) live() history { return h.where(version.live) }

func (h history) first(wanted func(version) bool) (version, bool) {
	if i := slices.IndexFunc(h, wanted); i >= 0 {
		return h[i], true
	}
	return version{}, false
}

func (h history) find(digest []byte) (version, bool) {
	return h.first(func(v version) bool { return bytes.Equal(v.Digest, digest) })
}

func (h history) byNumber(n int64) (version, bool) {
	return h.first(func(v version) bool { return v.id() == n || slices.Contains(v.Numbers, n) })
}

// with returns the history with v in its place, instead of any version of the same schema.
func (h history) with(v version) history {
	h = h.where(func(old version) bool { return !bytes.Equal(old.Digest, v.Digest) })
	at, _ := slices.BinarySearchFunc(h, v, func(a, b version) int {
		return cmp.Or(cmp.Compare(a.Time, b.Time), bytes.Compare(a.Digest, b.Digest))
	})
	return slices.Insert(h, at, v)
}

// next returns the version that a schema gets if it is added now.
func (h history) next(digest []byte, now int64, region string, numbered bool) version {
	v, _ := h.find(digest)
	v.versionState = versionState{Digest: digest, Revision: v.Revision + 1, Time: now, Region: region}
	for _, old := range h {
		v.Time = max(v.Time, old.Time+1)
	}
	if numbered {
		v.Numbers = append(slices.Clone(v.Numbers[max(len(v.Numbers)+1-maxNumbers, 0):]), h.nextNumber())
	}
	return v
}

func (h history) nextNumber() (number int64) {
	for _, v := range h {
		for _, n := range v.Numbers {
			number = max(number, n+1)
		}
	}
	return number
}

// deleted returns the history with every version deleted.
func (h history) deleted() history {
	h = slices.Clone(h[max(len(h)-max(maxDeleted, len(h.live())), 0):])
	for i := range h {
		if h[i].live() {
			h[i].Revision, h[i].Ledger, h[i].Size = h[i].Revision+1, 0, 0
		}
	}
	return h
}

// mergeRemote merges another region's state of a version, and reports whether that changed it. If the result is live
// and has no ledger, the schema itself is still needed.
func (h history) mergeRemote(m versionState) (v version, changed bool) {
	v, known := h.find(m.Digest)
	if known && !m.supersedes(v.versionState) {
		return v, false
	}
	v.versionState = m
	if !m.live() {
		v.Ledger, v.Size = 0, 0
	}
	return v, true
}
