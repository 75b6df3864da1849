package schema

import (
	"cmp"
	"context"
	"errors"
	"fmt"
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
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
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

// check returns why a schema may not follow the live versions before it.
func (r *Registry) check(ctx context.Context, p *parsed, earlier history, d requirement, rules Rules) error {
	for _, v := range slices.Backward(d.versionsToCheck(earlier)) {
		s, err := r.load(ctx, v)
		if err != nil {
			return err
		}
		err = r.withParseSlot(ctx, func() error {
			old, err := parse(s)
			if err != nil {
				return refuse(ErrIncompatible, "this node cannot read version %d: %v", v.clientVersion(rules.replicated()), err)
			}
			return d.check(p, old, v.clientVersion(rules.replicated()))
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// add returns a schema's version. If the topic lacks it, it is added, provided that mayAdd does not object.
func (r *Registry) add(ctx context.Context, topic names.Topic, p *parsed, rules Rules, mayAdd func(live history) error) (int64, error) {
	seen, err := r.read(ctx, topic)
	v, found := seen.current.live().find(p.digest[:])
	if err == nil && !found {
		err = r.update(ctx, topic, func(e *edit) error {
			live := e.current.live()
			v, found = live.find(p.digest[:])
			if found {
				return nil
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
		return 0, err
	}
	return v.clientVersion(rules.replicated()), nil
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
	if err != nil {
		return err
	}
	v, err := r.read(ctx, topic)
	if err != nil {
		return err
	}
	live := v.current.live()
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
	switch _, found := live.find(p.digest[:]); {
	case found:
		return nil
	case len(live) > 0:
		return r.check(ctx, p, live, requirementOf(rules.Strategy).forConsumers(), rules)
	case rules.Strategy == policy.AlwaysCompatible, len(v.deletedTopic) > 0, rules.replicated():
		return nil // on a replicated topic, a schema may be on its way
	}
	return refuse(ErrIncompatible, "topic %s is in use without a schema, so a consumer cannot give it one", v.topic)
}

// reads returns why p could not read all that a writer writes.
func (p *parsed) reads(writer *parsed) error {
	switch {
	case p.Type != writer.Type:
		return fmt.Errorf("%v cannot be read as %v", writer.Type, p.Type)
	case p.root != writer.root:
		// Protobuf's own rules let a message evolve, so as in Pulsar only its name is held to.
		return fmt.Errorf("message %s cannot be read as %s", writer.root, p.root)
	case p.Type != KeyValue:
		return avroReads(p.avro, writer.avro)
	case p.encoding() != writer.encoding():
		return fmt.Errorf("the encoding %s cannot be read as %s", writer.encoding(), p.encoding())
	}
	return cmp.Or(within("the key", p.key.reads(writer.key)), within("the value", p.value.reads(writer.value)))
}

func within(part string, err error) error {
	if err != nil {
		return fmt.Errorf("%s: %w", part, err)
	}
	return nil
}

// requirement is what a strategy asks of a schema.
type requirement struct {
	strategy                      policy.SchemaStrategy
	backward, forward, transitive bool
}

func requirementOf(s policy.SchemaStrategy) requirement {
	full := s == policy.Full || s == policy.FullTransitive
	return requirement{
		strategy:   s,
		backward:   full || s == policy.Backward || s == policy.BackwardTransitive,
		forward:    full || s == policy.Forward || s == policy.ForwardTransitive,
		transitive: s == policy.BackwardTransitive || s == policy.ForwardTransitive || s == policy.FullTransitive,
	}
}

// forConsumers returns the requirement for a schema that only reads.
func (d requirement) forConsumers() requirement {
	d.transitive = d.transitive && d.backward
	d.backward, d.forward = d.backward || d.forward, false
	return d
}

// versionsToCheck returns the versions that a schema is compared with, of those before it.
func (d requirement) versionsToCheck(earlier history) history {
	switch {
	case d.strategy == policy.AlwaysCompatible:
		return nil
	case d.transitive:
		return earlier
	}
	return earlier[max(len(earlier)-1, 0):]
}

// check returns why a schema may not follow an earlier one, which has the given version.
func (d requirement) check(p, earlier *parsed, version int64) error {
	if d.strategy == policy.AlwaysIncompatible {
		return refuse(ErrIncompatible, "strategy %s allows no schema but those that the topic has", d.strategy)
	}
	if d.backward {
		if err := p.reads(earlier); err != nil {
			return refuse(ErrIncompatible, "under strategy %s it must read what version %d writes, but %v", d.strategy, version, err)
		}
	}
	if d.forward {
		if err := earlier.reads(p); err != nil {
			return refuse(ErrIncompatible, "under strategy %s version %d must read what it writes, but %v", d.strategy, version, err)
		}
	}
	return nil
}
