package schema

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"hash/maphash"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	release "github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// Rules are what a topic's policies say of its schemas.
type Rules struct {
	Strategy policy.SchemaStrategy
	// AutoUpdate lets clients add versions. Required turns away a producer without a schema, if the topic has one.
	AutoUpdate, Required bool
	Peers                []string
	Placement            storage.Placement
}

func (r Rules) replicated() bool { return len(r.Peers) > 0 }

// Options are what a Registry is built on. It closes none of them.
type Options struct {
	Node    *cluster.Node
	Storage *storage.Service
	Catalog *policy.Catalog
	Links   *geo.Links
	// Memory is charged for the lists of versions.
	Memory *memory.Share
	// Rules answers for any topic of a namespace that is served here, whether or not the topic exists.
	Rules  func(context.Context, names.Topic) (Rules, error)
	Logger *slog.Logger
}

// Registry is one node's access to the schemas of its region.
type Registry struct {
	Options
	syncer *syncer

	seed        maphash.Seed
	updateLocks [64]*semaphore.Weighted
	// parseSlots bounds the schemas being parsed, each of which takes many times its size.
	parseSlots *semaphore.Weighted

	mu    sync.RWMutex
	cache map[names.Topic]record
}

// Open reads the indexes of the region's schemas, and follows them.
func Open(ctx context.Context, o Options) (*Registry, error) {
	r := &Registry{
		Options: o, seed: maphash.MakeSeed(), cache: map[names.Topic]record{},
		parseSlots: semaphore.NewWeighted(int64(max(runtime.GOMAXPROCS(0)/2, 1))),
	}
	for i := range r.updateLocks {
		r.updateLocks[i] = semaphore.NewWeighted(1)
	}
	r.syncer = &syncer{
		registry: r, tasks: tasks.NewGroup(),
		due: map[syncTask]bool{}, running: map[syncTask]bool{}, failed: map[syncTask]bool{}, confirmed: map[syncTask]int64{},
	}
	var unreadable atomic.Pointer[error]
	stop, err := r.Storage.FollowBlobSets(ctx, func(blobSet storage.BlobSet, err error) {
		if err == nil && strings.HasPrefix(blobSet.Name, blobSetPrefix) {
			_, err = r.updateCache(blobSet)
		}
		if err != nil {
			unreadable.Store(&err)
			r.Logger.Error("a topic's schemas cannot be read", "error", err)
		}
	})
	if err != nil {
		return nil, err
	}
	if err := unreadable.Load(); err != nil {
		stop()
		return nil, *err
	}
	r.syncer.tasks.OnStop(stop)
	return r, nil
}

func (r *Registry) Close() { r.syncer.tasks.Stop() }

// withParseSlot runs something that keeps a processor busy.
func (r *Registry) withParseSlot(ctx context.Context, task func() error) error {
	if err := r.parseSlots.Acquire(ctx, 1); err != nil {
		return err
	}
	defer r.parseSlots.Release(1)
	return task()
}

func (r *Registry) parse(ctx context.Context, s Schema) (p *parsed, err error) {
	err = r.withParseSlot(ctx, func() error {
		p, err = parse(s)
		return err
	})
	return p, err
}

// inspect hands look the schema of a version.
func (r *Registry) inspect(ctx context.Context, v version, rules Rules, look func(*parsed) error) error {
	s, err := r.load(ctx, v)
	if err != nil {
		return err
	}
	return r.withParseSlot(ctx, func() error {
		p, err := parse(s)
		if err != nil {
			return refuse(ErrIncompatible, "this node cannot read version %d: %v", v.clientVersion(rules.replicated()), err)
		}
		return look(p)
	})
}

// check returns why a schema may not follow the live versions before it.
func (r *Registry) check(ctx context.Context, p *parsed, earlier history, d requirement, rules Rules) error {
	for _, v := range slices.Backward(d.versionsToCheck(earlier)) {
		if p.flaw == nil && bytes.Equal(v.Digest, p.digest[:]) {
			continue
		}
		err := r.inspect(ctx, v, rules, func(old *parsed) error { return d.check(p, old, v.clientVersion(rules.replicated())) })
		if err != nil {
			return err
		}
	}
	return nil
}

// checkFlaw refuses a schema that has a flaw, unless its own version, or else the latest, has one too. So a topic goes on with what
// 0.1.0 let in.
func (r *Registry) checkFlaw(ctx context.Context, p *parsed, live history, rules Rules) error {
	if p.flaw == nil || len(live) == 0 {
		return p.flaw
	}
	v, found := live.find(p.digest[:])
	if !found {
		v = live[len(live)-1]
	}
	return r.inspect(ctx, v, rules, func(old *parsed) error {
		if old.flaw == nil {
			return p.flaw
		}
		return nil
	})
}

// A search looks for the version of one schema.
type search struct {
	registry *Registry
	wanted   *parsed
	// passed has the ledgers of the versions that are not it, and unread why one of them could not be compared.
	passed map[int64]bool
	unread error
}

func (r *Registry) searchFor(p *parsed) *search {
	return &search{registry: r, wanted: p, passed: map[int64]bool{}}
}

// in goes by the digest, and else reads the versions, since Pulsar disregards aliases and the digest does not.
func (s *search) in(ctx context.Context, live history) (v version, found bool) {
	v, found = live.find(s.wanted.digest[:])
	if found || s.wanted.avro == nil && s.wanted.Type != KeyValue {
		return v, found
	}
	return live.first(func(v version) (same bool) {
		if s.passed[v.Ledger] {
			return false
		}
		s.passed[v.Ledger] = true
		err := s.registry.inspect(ctx, v, Rules{}, func(old *parsed) error {
			same = s.wanted.sameVersion(old)
			return nil
		})
		s.unread = cmp.Or(s.unread, errcode.Ignore(errcode.IncompatibleSchema, err))
		return same
	})
}

// add returns a schema's version. If the topic lacks it, it is added, provided that mayAdd does not object.
func (r *Registry) add(ctx context.Context, topic names.Topic, p *parsed, rules Rules, mayAdd func(live history) error) (int64, error) {
	seen, err := r.read(ctx, topic)
	if err != nil {
		return 0, err
	}
	if err := r.checkFlaw(ctx, p, seen.current.live(), rules); err != nil {
		return 0, err
	}
	search := r.searchFor(p)
	v, found := search.in(ctx, seen.current.live())
	if !found {
		err = r.update(ctx, topic, func(e *edit) error {
			live := e.current.live()
			v, found = search.in(ctx, live)
			if found {
				return nil
			}
			if err := r.checkReadable(p, rules); err != nil {
				return err
			}
			v = e.current.next(p.digest[:], time.Now().UnixMilli(), r.Node.Region(), !rules.replicated())
			if _, taken := live.byNumber(v.id()); taken {
				return refuse(ErrIncompatible, "its content gives version %d, which another schema has: change it in any way", v.id())
			}
			if len(live) >= maxVersions {
				return refuse(ErrIncompatible, "topic %s has %d versions, which is the limit", e.topic, len(live))
			}
			if err := r.Memory.CheckRoom(topic.Namespace.Tenant); err != nil {
				return refuse(ErrIncompatible, "no version can be added: %v", err)
			}
			if err := mayAdd(live); err != nil {
				return err
			}
			if err := r.check(ctx, p, live, requirementOf(rules.Strategy), rules); err != nil {
				return err
			}
			return r.put(ctx, e, v, &p.Schema, rules)
		})
	}
	if err != nil {
		return 0, cmp.Or(search.unread, err) // a refusal is final, and the version that was not read may be this schema
	}
	return v.clientVersion(rules.replicated()), nil
}

// checkReadable refuses a schema that nodes of version 1 would be given and could not read: they would refuse every client
// whose schema they have to compare with it. A peer that is out of reach has no known version, and holds nothing up.
func (r *Registry) checkReadable(p *parsed, rules Rules) error {
	if !p.needsV2 {
		return nil
	}
	if err := release.Require(r.Node.RegionVersion(), release.V2, "a definition that 0.1.0 cannot read"); err != nil {
		return refuse(ErrInvalid, "%v", err)
	}
	for _, peer := range rules.Peers {
		if r.Links.Version(peer) == release.V1 {
			return refuse(ErrInvalid, "0.1.0 cannot read this definition, and the topic is replicated to region %s: finalize the upgrade there first", peer)
		}
	}
	return nil
}

func (r Rules) allowsClientsToAdd(history) error {
	if r.AutoUpdate {
		return nil
	}
	return refuse(ErrIncompatible, "the topic does not have it, and schema auto updating is disabled (policy isAllowAutoUpdateSchema): upload it first")
}

// AdmitProducer returns the version for a producer's messages, and adds its schema if the rules allow.
// A producer without a schema has the type None.
func (r *Registry) AdmitProducer(ctx context.Context, topic names.Topic, s Schema, rules Rules) (int64, error) {
	if s.Type != None {
		p, err := r.parse(ctx, s)
		if err != nil {
			return 0, err
		}
		return r.add(ctx, topic, p, rules, rules.allowsClientsToAdd)
	}
	if !rules.Required {
		return rawVersion, nil
	}
	v, err := r.read(ctx, topic)
	if err == nil && len(v.current.live()) > 0 {
		err = refuse(ErrIncompatible, "topic %s has a schema, so its producers need one too (policy schemaValidationEnforced)", v.topic)
	}
	return rawVersion, err
}

// AdmitConsumer returns why a consumer could not read a topic. Its schema becomes the first of a topic that
// is unused, which means that it has no messages and no clients.
func (r *Registry) AdmitConsumer(ctx context.Context, topic names.Topic, s Schema, rules Rules, unused bool) error {
	if s.Type == None || s.Type == AutoConsume {
		return nil
	}
	p, err := r.parse(ctx, s)
	if p == nil {
		return err
	}
	v, err := r.read(ctx, topic)
	if err != nil {
		return err
	}
	live := v.current.live()
	if len(live) == 0 && unused && p.flaw != nil {
		return p.flaw
	}
	if len(live) == 0 && unused && (rules.AutoUpdate || !rules.replicated()) {
		errTaken := errors.New("another client was first")
		_, err := r.add(ctx, topic, p, rules, func(now history) error {
			live = now
			if len(live) > 0 {
				return errTaken
			}
			return rules.allowsClientsToAdd(live)
		})
		if !errors.Is(err, errTaken) {
			return err
		}
	}
	own, found := live.find(p.digest[:])
	if found {
		// Another region's version may never have been checked against this one.
		live = live.where(func(v version) bool { return v.Region == own.Region })
		if err := r.checkFlaw(ctx, p, live, rules); err == nil {
			p.incomparable = nil
		} else if !errors.Is(err, ErrInvalid) {
			return err
		}
	}
	switch {
	case found && rules.Strategy == policy.AlwaysIncompatible:
		return nil
	case len(live) > 0:
		return r.check(ctx, p, live, requirementOf(rules.Strategy).forConsumers(), rules)
	case rules.Strategy == policy.AlwaysCompatible, len(v.deletedTopic) > 0, rules.replicated():
		return nil // on a replicated topic, a schema may be on its way
	}
	return refuse(ErrIncompatible, "topic %s is in use without a schema, so a consumer cannot give it one", v.topic)
}
