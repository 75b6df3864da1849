package schema

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

const (
	// syncRequestService carries the name of a topic whose schemas the sender lacks.
	syncRequestService = "schemas-wanted"

	maxSyncWorkers = 16
	tick           = 500 * time.Millisecond
	// These count ticks. A round looks at every topic, and what peers were told is forgotten now and then.
	roundEvery, forgetEvery = 30, 1200
)

// syncTask is to bring a peer up to date on a topic or, with no peer, to sweep the topic.
type syncTask struct {
	topic names.Topic
	peer  string
}

// syncer decides when schemas are sent to peers. A node sends what it changes, and what a peer asks for. The region's
// first broker also goes through all topics periodically, for what a crash, an outage or a new peer has left undone.
type syncer struct {
	registry *Registry
	tasks    *tasks.Group
	roundDue atomic.Bool

	mu sync.Mutex
	// Each of these holds a task at most once.
	due, running, failed map[syncTask]bool
	workers              int
	// confirmed holds the revision that each peer has confirmed.
	confirmed map[syncTask]int64
}

func newSyncer(r *Registry) *syncer {
	return &syncer{
		registry: r, tasks: tasks.NewGroup(),
		due: map[syncTask]bool{}, running: map[syncTask]bool{}, failed: map[syncTask]bool{}, confirmed: map[syncTask]int64{},
	}
}

func (s *syncer) start() {
	r := s.registry
	s.tasks.OnStop(
		r.Links.Handle(syncRequestService, s.handleSyncRequest),
		// The region may have been rebuilt while it was out of sight.
		r.Links.OnUp(func(region string) { s.forget(func(e syncTask) bool { return e.peer == region }) }),
		r.Catalog.Watch(func(policy.Change) { s.roundDue.Store(true) }),
	)
	s.roundDue.Store(true)
	ticks := 0
	s.tasks.Every(tick, func(ctx context.Context) {
		ticks++
		if ticks%forgetEvery == 0 {
			s.forget(func(syncTask) bool { return true })
		}
		s.onTick(ctx, ticks%roundEvery == 0)
	})
}

func (s *syncer) forget(which func(syncTask) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.confirmed, func(e syncTask, _ int64) bool { return which(e) })
	s.roundDue.Store(true)
}

func (s *syncer) onTick(ctx context.Context, regular bool) {
	r := s.registry
	s.mu.Lock()
	for e := range s.failed {
		s.add(e)
	}
	clear(s.failed)
	s.mu.Unlock()
	round := s.roundDue.Swap(false) || regular
	if !round || !r.isFirstBroker() {
		return
	}
	r.mu.RLock()
	records := slices.Collect(maps.Values(r.cache))
	r.mu.RUnlock()
	for _, rec := range records {
		s.schedule(rec)
	}
	if regular {
		if err := r.Storage.SweepBlobSets(ctx, time.Now()); err != nil && ctx.Err() == nil {
			r.Logger.Warn("unused schema ledgers cannot be deleted yet", "error", err)
		}
	}
}

func (r *Registry) isFirstBroker() bool {
	members := r.Node.Members()
	i := slices.IndexFunc(members, func(m cluster.Member) bool { return m.Broker })
	return i >= 0 && members[i].Name == r.Node.Self().Name
}

// schedule starts whatever a topic's record calls for.
func (s *syncer) schedule(rec record) {
	v, regions := s.registry.viewOf(rec), s.registry.Catalog.Namespaces.OtherServingRegions(rec.topic.Namespace)
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(v.deletedTopic) > 0 {
		s.add(syncTask{topic: rec.topic})
	}
	for _, region := range regions {
		if e := (syncTask{rec.topic, region}); len(v.current) > 0 && s.confirmed[e] < rec.blobSet.Revision {
			s.add(e)
		}
	}
}

func (s *syncer) handleSyncRequest(from geo.Address, payload []byte) {
	topic, err := names.ParseTopic(string(payload))
	if _, known := s.registry.cached(topic); err == nil && known {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.add(syncTask{topic, from.Region})
	}
}

// add queues a task. s.mu is held.
func (s *syncer) add(e syncTask) {
	s.due[e] = true
	if s.workers < maxSyncWorkers && !s.running[e] && s.tasks.Go(s.work) {
		s.workers++
	}
}

func (s *syncer) work(ctx context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for e, ok := s.take(); ok && ctx.Err() == nil; e, ok = s.take() {
		s.mu.Unlock()
		revision, err := s.run(ctx, e)
		if err != nil {
			s.registry.Logger.Debug("a topic's schemas have yet to be sent or swept", "topic", e.topic.String(), "peer", e.peer, "error", err)
		}
		s.mu.Lock()
		delete(s.running, e)
		if err != nil {
			s.failed[e] = true
		} else if revision > 0 {
			s.confirmed[e] = revision
		}
	}
	s.workers--
}

func (s *syncer) take() (syncTask, bool) {
	for e := range s.due {
		if !s.running[e] {
			delete(s.due, e)
			s.running[e] = true
			return e, true
		}
	}
	return syncTask{}, false
}

// run returns the revision that the peer has confirmed, if it was sent one.
func (s *syncer) run(ctx context.Context, e syncTask) (revision int64, err error) {
	r := s.registry
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if e.peer == "" {
		return 0, r.Sweep(ctx, e.topic)
	}
	// Either of these changing brings a round.
	if namespace, _ := r.Catalog.Namespaces.Get(e.topic.Namespace); !r.Links.Up(e.peer) || !namespace.ServedIn(r.Node.Region()) {
		return 0, nil
	}
	rules, err := r.Rules(ctx, e.topic)
	if err != nil || !slices.Contains(rules.Peers, e.peer) {
		return 0, err
	}
	v, err := r.read(ctx, e.topic)
	if err != nil || len(v.current) == 0 {
		return 0, err
	}
	return v.blobSet.Revision, r.send(ctx, e.peer, v)
}
