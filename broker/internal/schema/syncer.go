package schema

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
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

// syncer decides when schemas are offered. A node offers what it changes, and what a peer asks for. The
// region's first broker makes rounds as well, for what a crash, a cut or a new peer has left undone.
type syncer struct {
	registry *Registry
	tasks    *tasks.Group

	mu sync.Mutex
	// Each of these holds an errand at most once.
	due, running, failed map[syncTask]bool
	workers              int
	// confirmed holds the revision that each peer has confirmed.
	confirmed map[syncTask]int64
	roundDue  bool
}

func newSyncer(r *Registry) *syncer {
	return &syncer{
		registry: r, tasks: tasks.NewGroup(), roundDue: true,
		due: map[syncTask]bool{}, running: map[syncTask]bool{}, failed: map[syncTask]bool{}, confirmed: map[syncTask]int64{},
	}
}

func (c *syncer) start() (stop func()) {
	r := c.registry
	stops := []func(){
		r.links.Handle(syncRequestService, c.handleSyncRequest),
		// The region may have been rebuilt while it was out of sight.
		r.links.OnUp(func(region string) { c.forget(func(e syncTask) bool { return e.peer == region }) }),
		r.catalog.Watch(c.wantRound),
		c.tasks.Stop,
	}
	ticks := 0
	c.tasks.Every(tick, func(ctx context.Context) {
		ticks++
		if ticks%forgetEvery == 0 {
			c.forget(func(syncTask) bool { return true })
		}
		c.onTick(ctx, ticks%roundEvery == 0)
	})
	return func() {
		for _, stop := range stops {
			stop()
		}
	}
}

func (c *syncer) wantRound() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.roundDue = true
}

func (c *syncer) forget(which func(syncTask) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.confirmed, func(e syncTask, _ int64) bool { return which(e) })
	c.roundDue = true
}

func (c *syncer) onTick(ctx context.Context, regular bool) {
	r := c.registry
	c.mu.Lock()
	for e := range c.failed {
		c.add(e)
	}
	clear(c.failed)
	round := regular || c.roundDue
	c.roundDue = false
	c.mu.Unlock()
	if !round || !r.isFirstBroker() {
		return
	}
	r.mu.RLock()
	records := slices.Collect(maps.Values(r.cache))
	r.mu.RUnlock()
	for _, rec := range records {
		c.schedule(rec)
	}
	if regular {
		if err := r.storage.SweepBlobSets(ctx, time.Now()); err != nil && ctx.Err() == nil {
			r.logger.Warn("unused schema ledgers cannot be deleted yet", "error", err)
		}
	}
}

func (r *Registry) isFirstBroker() bool {
	members := r.node.Members()
	i := slices.IndexFunc(members, func(m cluster.Member) bool { return m.Broker })
	return i >= 0 && members[i].Name == r.node.Self().Name
}

// schedule starts whatever a topic's record calls for.
func (c *syncer) schedule(rec record) {
	v, regions := c.registry.viewOf(rec), c.registry.catalog.OtherServingRegions(rec.topic.Namespace)
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(v.deletedTopic) > 0 {
		c.add(syncTask{topic: rec.topic})
	}
	for _, region := range regions {
		if e := (syncTask{rec.topic, region}); len(v.current) > 0 && c.confirmed[e] < rec.blobSet.Revision {
			c.add(e)
		}
	}
}

func (c *syncer) handleSyncRequest(from geo.Address, payload []byte) {
	topic, err := names.ParseTopic(string(payload))
	if _, known := c.registry.cached(topic); err == nil && known {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.add(syncTask{topic, from.Region})
	}
}

// add queues an errand. c.mu is held.
func (c *syncer) add(e syncTask) {
	c.due[e] = true
	if c.workers < maxSyncWorkers && !c.running[e] && c.tasks.Go(c.work) {
		c.workers++
	}
}

func (c *syncer) work(ctx context.Context) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for e, ok := c.take(); ok && ctx.Err() == nil; e, ok = c.take() {
		c.mu.Unlock()
		revision, err := c.run(ctx, e)
		if err != nil {
			c.registry.logger.Debug("a topic's schemas have yet to be sent or swept", "topic", e.topic.String(), "peer", e.peer, "error", err)
		}
		c.mu.Lock()
		delete(c.running, e)
		if err != nil {
			c.failed[e] = true
		} else if revision > 0 {
			c.confirmed[e] = revision
		}
	}
	c.workers--
}

func (c *syncer) take() (syncTask, bool) {
	for e := range c.due {
		if !c.running[e] {
			delete(c.due, e)
			c.running[e] = true
			return e, true
		}
	}
	return syncTask{}, false
}

// run returns the revision that the peer has confirmed, if it was offered one.
func (c *syncer) run(ctx context.Context, e syncTask) (revision int64, err error) {
	r := c.registry
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if e.peer == "" {
		return 0, r.Sweep(ctx, e.topic)
	}
	// Either of these changing brings a round.
	if namespace, _ := r.catalog.Namespace(e.topic.Namespace); !r.links.Up(e.peer) || !namespace.ServedIn(r.node.Region()) {
		return 0, nil
	}
	rules, err := r.rulesOf(ctx, e.topic)
	if err != nil || !slices.Contains(rules.Peers, e.peer) {
		return 0, err
	}
	v, err := r.read(ctx, e.topic)
	if err != nil || len(v.current) == 0 {
		return 0, err
	}
	return v.blobSet.Revision, r.send(ctx, e.peer, v)
}
