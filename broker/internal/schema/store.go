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

const shelfPrefix = "schemas/"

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

// subjectOf returns the name under which a topic's schemas are kept. As in Pulsar, its partitions share
// them, and so does a non-persistent namesake.
func subjectOf(topic names.Topic) names.Topic {
	topic, _ = topic.Partition()
	topic.Persistent = true
	return topic
}

// record is a topic's shelf, read.
type record struct {
	topic names.Topic
	shelf storage.Shelf
	all   history
}

// footprint returns about how many bytes of memory each node spends on the record, and on those of its versions' ledgers.
func (rec record) footprint() int64 {
	const versionCost = 1 << 10
	return int64(len(rec.all) * (versionCost + len(rec.topic.Local)))
}

// view is a record in the light of the catalog.
type view struct {
	record
	generation policy.Generation
	// former holds the versions of a topic that has been deleted. They go once no log of it is kept.
	current, former history
}

func (r *Registry) viewOf(rec record) view {
	lives := r.catalog.Lives(rec.topic)
	v := view{record: rec, generation: lives.Current, current: rec.all}
	if ended := func(v version) bool { return lives.Ended(v.Generation) }; slices.ContainsFunc(rec.all, ended) {
		v.former, v.current = rec.all.where(ended), rec.all.where(func(v version) bool { return !ended(v) })
	}
	return v
}

// learn reads a shelf, and notes it for those who cannot wait for the metadata.
func (r *Registry) learn(shelf storage.Shelf) (rec record, err error) {
	rec.shelf = shelf
	if rec.topic, err = names.TopicOfLog(shelf.Name[len(shelfPrefix):]); err != nil {
		return rec, err
	}
	if shelf.Index != nil {
		if rec.all, err = readIndex(shelf.Index); err != nil {
			return rec, fmt.Errorf("topic %s: %w", rec.topic, err)
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	before := r.known[rec.topic].footprint()
	switch {
	case shelf.Revision < r.known[rec.topic].shelf.Revision:
	case shelf.Index == nil:
		delete(r.known, rec.topic)
	default:
		r.known[rec.topic] = record{topic: rec.topic, shelf: storage.Shelf{Revision: shelf.Revision}, all: rec.all}
	}
	r.memory.Add(rec.topic.Namespace.Tenant, r.known[rec.topic].footprint()-before)
	return rec, nil
}

// recall returns what this node last learnt of a subject.
func (r *Registry) recall(subject names.Topic) (record, bool) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	rec, ok := r.known[subject]
	return rec, ok
}

// CatchUp learns a namespace's schemas. Whoever takes over topics calls it, since their last owner may have
// stored messages under a version that this node has yet to hear of.
func (r *Registry) CatchUp(ctx context.Context, namespace names.Namespace) error {
	shelves, err := r.storage.Shelves(ctx, shelfPrefix+namespace.String()+"/")
	for i := 0; i < len(shelves) && err == nil; i++ {
		_, err = r.learn(shelves[i])
	}
	return err
}

// read returns a topic's versions as they are now.
func (r *Registry) read(ctx context.Context, topic names.Topic) (view, error) {
	subject := subjectOf(topic)
	before, _ := r.recall(subject)
	shelf, err := r.storage.Shelf(ctx, shelfPrefix+subject.LogName())
	if err != nil {
		return view{}, fmt.Errorf("reading the schemas of %s: %w", subject, err)
	}
	if shelf.Revision == 0 {
		// A slow read may have been learnt after the shelf's removal.
		_, err = r.learn(storage.Shelf{Name: shelf.Name, Revision: before.shelf.Revision})
		return r.viewOf(record{topic: subject, shelf: shelf}), err
	}
	// The topic may just have been deleted through another node.
	if err := r.catalog.Refresh(ctx); err != nil {
		return view{}, err
	}
	rec, err := r.learn(shelf)
	return r.viewOf(rec), err
}

// edit is a change to a topic's versions in the making.
type edit struct {
	view
	drafts []storage.Draft
	// changed says that current and former are to be saved.
	changed bool
}

// update has change edit the topic's versions, again if another node changes them first.
func (r *Registry) update(ctx context.Context, topic names.Topic, change func(*edit) error) error {
	// A client declares its schema to all partitions at once, and only one of them need write it.
	turn := r.turns[maphash.Comparable(r.seed, subjectOf(topic))%uint64(len(r.turns))]
	select {
	case turn <- struct{}{}:
		defer func() { <-turn }()
	case <-ctx.Done():
		return fmt.Errorf("waiting to change the schemas of %s: %w", topic, ctx.Err())
	}
	for {
		// What is added in a generation that is over would be taken for a deleted topic's.
		if err := r.catalog.Refresh(ctx); err != nil {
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
		for _, draft := range e.drafts {
			r.storage.DiscardDraft(ctx, draft)
		}
		if !errors.Is(err, cluster.ErrConflict) {
			return err
		}
	}
}

func (r *Registry) save(ctx context.Context, e *edit) error {
	all := slices.Concat(e.former, e.current)
	var encoded []byte
	if len(all) > 0 {
		encoded = indexFormat.Marshal(index{all})
	}
	var ledgers []int64
	for _, v := range all.live() {
		ledgers = append(ledgers, v.Ledger)
	}
	shelf, err := r.storage.SaveShelf(ctx, e.shelf, encoded, ledgers, e.drafts)
	if err != nil {
		return fmt.Errorf("saving the schemas of %s: %w", e.topic, err)
	}
	rec, err := r.learn(shelf)
	r.courier.visit(rec)
	return err
}

// put adds a version to an edit, and writes its schema unless it has a ledger or needs none.
func (r *Registry) put(ctx context.Context, e *edit, v version, s Schema, rules Rules) error {
	if v.live() && v.Ledger == 0 {
		draft, err := r.storage.WriteDraft(ctx, schemaFormat.Marshal(s), map[string]string{
			"application": "pulsar", "component": "schema", "pulsar/schemaId": e.topic.Namespace.String() + "/" + e.topic.Local,
		}, rules.Placement)
		if err != nil {
			return fmt.Errorf("writing a schema of %s: %w", e.topic, err)
		}
		e.drafts, v.Ledger, v.Size = append(e.drafts, draft), draft.Ledger(), draft.Size()
	}
	v.Generation = e.generation
	e.current, e.changed = e.current.with(v), true
	return nil
}

func (r *Registry) load(ctx context.Context, v version) (s Schema, err error) {
	document, err := r.storage.ReadDocument(ctx, v.Ledger)
	if err != nil {
		return s, fmt.Errorf("reading a schema: %w", err)
	}
	err = schemaFormat.Unmarshal(document, &s)
	return s, err
}

// isKept reports whether this region has a log of a topic that has been deleted, whose messages need their schemas.
func (r *Registry) isKept(ctx context.Context, subject names.Topic) (bool, error) {
	generations, err := r.storage.Generations(ctx, subject.LogName())
	for log, text := range generations {
		name, notATopic := names.TopicOfLog(log)
		generation, unreadable := policy.ParseGeneration(text)
		if notATopic == nil && subjectOf(name) == subject && (unreadable != nil || r.catalog.Lives(name).Ended(generation)) {
			return true, nil
		}
	}
	return false, err
}

// Sweep removes the schemas of a topic's former lives, unless a log of one is kept.
func (r *Registry) Sweep(ctx context.Context, topic names.Topic) error {
	return r.update(ctx, topic, func(e *edit) error {
		if len(e.former) == 0 {
			return nil
		}
		kept, err := r.isKept(ctx, e.topic)
		e.former, e.changed = nil, !kept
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
