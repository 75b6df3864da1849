package schema

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// What admins ask and do, and what clients ask about a message's version.

// maxListed bounds the bytes of the schemas in one list.
const maxListed = 64 << 20

type Version struct {
	Number int64
	// Time is when it was added, in Unix milliseconds.
	Time         int64
	Ledger, Size int64
	// Schema is left out of an index.
	Schema Schema
}

func (v version) described(number int64) Version {
	return Version{Number: number, Time: v.Time, Ledger: v.Ledger, Size: v.Size}
}

func (r *Registry) readLive(ctx context.Context, topic names.Topic) (history, Rules, error) {
	rules, err := r.Rules(ctx, topic)
	if err != nil {
		return nil, rules, err
	}
	v, err := r.read(ctx, topic)
	return v.current.live(), rules, err
}

func (r *Registry) loaded(ctx context.Context, v version, number int64) (described Version, err error) {
	described = v.described(number)
	described.Schema, err = r.load(ctx, v)
	return described, err
}

// Get returns the version that a message names.
func (r *Registry) Get(ctx context.Context, topic names.Topic, number int64) (Version, error) {
	if number == rawVersion {
		return Version{Number: number}, nil
	}
	seen, err := r.read(ctx, topic)
	if err != nil {
		return Version{}, err
	}
	v, found := seen.current.live().byNumber(number)
	if old, deleted := seen.deletedTopic.live().byNumber(number); deleted && !found {
		v = old
		if found, err = r.hasRetainedLog(ctx, seen.topic); err != nil {
			return Version{}, err
		}
	}
	if !found {
		return Version{}, refuse(ErrNotFound, "topic %s has no version %d", seen.topic, number)
	}
	return r.loaded(ctx, v, number)
}

// Counted is Get for an admin, who may also count a replicated topic's versions from 0.
func (r *Registry) Counted(ctx context.Context, topic names.Topic, number int64) (Version, error) {
	seen, err := r.read(ctx, topic)
	if err != nil {
		return Version{}, err
	}
	unnumbered := seen.current.live().where(func(v version) bool { return len(v.Numbers) == 0 })
	if i := number - seen.all.nextNumber(); number >= 0 && i >= 0 && i < int64(len(unnumbered)) {
		return r.loaded(ctx, unnumbered[i], number)
	}
	return r.Get(ctx, topic, number)
}

// Latest returns the version that was added last.
func (r *Registry) Latest(ctx context.Context, topic names.Topic) (Version, error) {
	live, rules, err := r.readLive(ctx, topic)
	if err != nil {
		return Version{}, err
	}
	if len(live) == 0 {
		return Version{}, refuse(ErrNotFound, "topic %s has none", topic)
	}
	v := live[len(live)-1]
	return r.loaded(ctx, v, v.clientVersion(rules.replicated()))
}

// Index lists a topic's versions, oldest first, without their schemas.
func (r *Registry) Index(ctx context.Context, topic names.Topic) ([]Version, error) {
	live, rules, err := r.readLive(ctx, topic)
	all := make([]Version, len(live))
	for i, v := range live {
		all[i] = v.described(v.clientVersion(rules.replicated()))
	}
	return all, err
}

// All is Index with the schemas.
func (r *Registry) All(ctx context.Context, topic names.Topic) ([]Version, error) {
	all, err := r.Index(ctx, topic)
	size := int64(0)
	for i := 0; i < len(all) && err == nil; i++ {
		size += all[i].Size
		if size > maxListed {
			return nil, errcode.Invalid.Errorf("invalid name or value: the schemas of %s have more than %d bytes: read them one by one", topic, maxListed)
		}
		all[i].Schema, err = r.load(ctx, version{Ledger: all[i].Ledger})
	}
	return all, err
}

// Versions returns the ids of a topic's versions, sorted. Regions that have the same schemas have the same ids.
func (r *Registry) Versions(ctx context.Context, topic names.Topic) (ids []int64, err error) {
	seen, err := r.read(ctx, topic)
	for _, v := range seen.current.live() {
		ids = append(ids, v.id())
	}
	slices.Sort(ids)
	return ids, err
}

// Find returns the version of a schema, or -1 if the topic does not have it.
func (r *Registry) Find(ctx context.Context, topic names.Topic, s Schema) (int64, error) {
	p, err := r.parse(ctx, s)
	if err != nil {
		return 0, err
	}
	live, rules, err := r.readLive(ctx, topic)
	search := r.searchFor(p)
	if v, found := search.in(ctx, live); found {
		return v.clientVersion(rules.replicated()), err
	}
	return -1, cmp.Or(err, search.unread)
}

// Test returns the topic's strategy, and the error with which that would refuse a schema as a new version.
func (r *Registry) Test(ctx context.Context, topic names.Topic, s Schema) (policy.SchemaStrategy, error) {
	p, err := r.parse(ctx, s)
	if err != nil {
		return "", err
	}
	live, rules, err := r.readLive(ctx, topic)
	if err == nil {
		err = r.checkFlaw(ctx, p, live, rules)
	}
	if err == nil {
		err = r.check(ctx, p, live, requirementOf(rules.Strategy), rules)
	}
	return rules.Strategy, err
}

// Upload adds an admin's schema, whether or not clients may add theirs, and returns its version.
func (r *Registry) Upload(ctx context.Context, topic names.Topic, s Schema) (int64, error) {
	p, err := r.parse(ctx, s)
	if err != nil {
		return 0, err
	}
	rules, err := r.Rules(ctx, topic)
	if err != nil {
		return 0, err
	}
	return r.add(ctx, topic, p, rules, func(history) error { return nil })
}

// Delete deletes every version of a topic, here and in its peers, and returns the latest that it had, or -1.
// With force the numbers start at 0 again, though stored messages may still name them.
func (r *Registry) Delete(ctx context.Context, topic names.Topic, force bool) (latest int64, err error) {
	rules, err := r.Rules(ctx, topic)
	if err != nil {
		return 0, err
	}
	latest = -1
	err = r.update(ctx, topic, func(e *edit) error {
		live := e.current.live()
		if len(live) > 0 {
			latest = live[len(live)-1].clientVersion(rules.replicated())
		}
		if force && !rules.replicated() {
			e.current, e.changed = nil, len(e.current) > 0
		} else {
			e.current, e.changed = e.current.deleted(), len(live) > 0
		}
		return nil
	})
	return latest, err
}

// Ledgers is Index as far as this node knows, and by ids. It asks nothing of the metadata.
func (r *Registry) Ledgers(topic names.Topic) (all []Version) {
	rec, _ := r.cached(subjectOf(topic))
	for _, v := range rec.all.live() {
		all = append(all, v.described(v.id()))
	}
	return all
}

const (
	lostSubject = "lost-schema"
	lostTimeout = 5 * time.Second
)

// lostSchema asks a peer for a schema of which no sound copy is left here.
type lostSchema struct {
	Topic  string `json:"topic"`
	Digest []byte `json:"digest"`
}

// AnswerLosses gives other regions the schemas that they have lost, until stop. Only one that had a schema knows its digest.
func (r *Registry) AnswerLosses() (stop func()) {
	return geo.HandleRPC(r.Links, lostSubject, func(ctx context.Context, q lostSchema) (*Schema, error) {
		topic, err := names.ParseTopic(q.Topic)
		if err != nil {
			return nil, err
		}
		seen, err := r.read(ctx, topic)
		v, found := seen.all.live().find(q.Digest)
		if !found {
			return nil, err
		}
		s, err := r.load(ctx, v)
		if err != nil {
			if losses, _ := r.Storage.LossesIn(ctx, []int64{v.Ledger}); len(losses) > 0 && len(losses[0].UnreachableNodes) == 0 {
				return nil, nil
			}
		}
		return &s, err
	})
}

// Restore fetches the schema of a ledger that has no sound copy. If no peer gives it, it returns those that did not answer.
func (r *Registry) Restore(ctx context.Context, topic names.Topic, ledger int64, peers []string) (unreachable []string, err error) {
	seen, err := r.read(ctx, topic)
	v, found := seen.all.first(func(v version) bool { return v.Ledger == ledger })
	if !found {
		return nil, err
	}
	for _, peer := range peers {
		asking, cancel := context.WithTimeout(ctx, lostTimeout)
		s, err := geo.Call[*Schema](asking, r.Links, geo.Address{Region: peer}, lostSubject, lostSchema{seen.topic.String(), v.Digest})
		cancel()
		if err != nil {
			unreachable = append(unreachable, peer+" ("+err.Error()+")")
		} else if s != nil {
			if p, err := r.parse(ctx, *s); err == nil && bytes.Equal(p.digest[:], v.Digest) {
				return nil, r.Storage.ReplaceBlob(ctx, ledger, schemaFormat.Marshal(*s))
			}
		}
	}
	return unreachable, nil
}

// GiveUp deletes the version whose schema was in a ledger. If the same schema is added again, old messages name it
// once more. Where a peer may still have it, the version is only forgotten, since a delete would reach that peer too.
func (r *Registry) GiveUp(ctx context.Context, topic names.Topic, ledger int64, peerMayHold bool) error {
	lost := func(v version) bool { return v.Ledger == ledger }
	sound := func(v version) bool { return !lost(v) }
	return r.update(ctx, topic, func(e *edit) error {
		v, current := e.current.first(lost)
		e.deletedTopic, e.current, e.changed = e.deletedTopic.where(sound), e.current.where(sound), true
		if current && !peerMayHold {
			e.current = e.current.with(history{v}.deleted()[0])
		}
		return nil
	})
}
