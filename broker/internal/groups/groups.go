// Package groups shares a topic's partitions among the consumers of a group, for Pulsar 5's stream and checkpoint consumers.
//
// A member may join at any broker. Each broker keeps a record of its own members in the metadata store, follows the records of
// all, and works out the same shares from them. So no broker leads a group, and moving a topic does not disturb one.
//
// Brokers learn of a change at different times, so two members may briefly have the same partition. A stream consumer takes its
// partitions as Exclusive, which keeps that from doing harm.
package groups

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	prefix = "group-members/"
	// Grace is how long a member keeps its share without a connection. A checkpoint consumer that is given a partition reads it
	// from its own start position, so a short break should move none.
	Grace = 10 * time.Second

	maxMembers = 10_000 // of a node
	maxWrites  = 128    // of a commit
	tick       = 250 * time.Millisecond
)

var format = stored.Format{Name: "group member", Version: 1}

// Group names one. Stream and checkpoint consumers of the same name are different groups.
type Group struct {
	Topic      string `json:"topic"`
	Name       string `json:"group"`
	Checkpoint bool   `json:"checkpoint,omitempty"`
}

// Share is a member's place among so many. The zero value has no partition.
type Share struct{ Index, Of int }

// Has reports whether a partition is in the share.
func (s Share) Has(partition int) bool { return s.Of > 0 && partition%s.Of == s.Index }

type record struct {
	Group
	Member string `json:"member"`
	Node   string `json:"node"`

	revision int64
}

// Member is a consumer that has joined at this broker. Its coordinator's lock guards it.
type Member struct {
	record
	coordinator *Coordinator
	changed     func(Share)
	told        *Share
	saved       bool
	leaves      time.Time // zero while it has a connection
}

// Coordinator is one broker's part in the groups of its region.
type Coordinator struct {
	node           *cluster.Node
	logger         *slog.Logger
	grace          time.Duration
	tasks          *tasks.Group
	toSave, toDeal chan struct{}

	mu      sync.Mutex
	records map[string]record  // of the region, by key
	own     map[string]*Member // by key
	joined  int
}

// Start follows the region's groups until Close.
func Start(ctx context.Context, node *cluster.Node, grace time.Duration, logger *slog.Logger) (*Coordinator, error) {
	c := &Coordinator{
		node: node, logger: logger, grace: grace, tasks: tasks.NewGroup(), toSave: make(chan struct{}, 1), toDeal: make(chan struct{}, 1),
		records: map[string]record{}, own: map[string]*Member{},
	}
	stop, err := node.Store().Watch(ctx, prefix, c.apply)
	if err != nil {
		return nil, fmt.Errorf("reading the groups of consumers: %w", err)
	}
	c.tasks.OnStop(stop)
	c.tasks.OnSignal(c.toSave, c.save)
	c.tasks.OnSignal(c.toDeal, c.deal)
	c.tasks.Every(tick, func(context.Context) {
		c.mu.Lock()
		defer c.mu.Unlock()
		if len(c.records)+len(c.own) > 0 { // graces end, nodes die, and commits fail
			tasks.Signal(c.toSave)
			tasks.Signal(c.toDeal)
		}
	})
	return c, nil
}

// Close leaves this broker's records, so that its members keep their shares while they find another.
func (c *Coordinator) Close() { c.tasks.Stop() }

func (c *Coordinator) apply(change cluster.Record) {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer tasks.Signal(c.toDeal)
	r, m := record{revision: change.Revision}, c.own[change.Key]
	if change.Value == nil {
		delete(c.records, change.Key)
		if m != nil {
			m.saved = false
		}
		return
	}
	if err := format.Unmarshal(change.Value, &r); err != nil {
		c.logger.Warn("a group's member cannot be read, and is removed", "key", change.Key, "error", err)
	}
	c.records[change.Key] = r
	if m == nil && r.Node == c.node.Self().Name { // from before a restart
		c.own[change.Key] = &Member{leaves: time.Now().Add(c.grace)}
	}
}

// Join adds a member, which replaces any of the same name. changed is told its first share and each new one, from one goroutine.
// It must not block.
func (c *Coordinator) Join(group Group, name string, changed func(Share)) (*Member, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.own) >= maxMembers {
		return nil, errcode.NotAllowed.Errorf("the node has reached its limit of %d stream and checkpoint consumers in groups", maxMembers)
	}
	m := &Member{record: record{Group: group, Member: name, Node: c.node.Self().Name}, coordinator: c, changed: changed}
	c.joined++
	c.own[fmt.Sprintf("%s%s/%d-%d", prefix, m.Node, c.node.StartRevision(), c.joined)] = m
	tasks.Signal(c.toSave)
	return m, nil
}

// Leave gives up the member's share at once.
func (m *Member) Leave() { m.leaveAfter(0) }

// Disconnect keeps its share for a while, for a member of the same name.
func (m *Member) Disconnect() { m.leaveAfter(m.coordinator.grace) }

func (m *Member) leaveAfter(grace time.Duration) {
	c := m.coordinator
	c.mu.Lock()
	defer c.mu.Unlock()
	m.leaves = time.Now().Add(grace)
	tasks.Signal(c.toSave)
}

// save makes the store agree with this broker's members.
func (c *Coordinator) save(ctx context.Context) {
	change := c.pendingChange()
	if len(change.Puts)+len(change.Deletes) == 0 {
		return
	}
	if _, err := c.node.Store().Commit(ctx, change); err != nil {
		c.logger.Debug("the members of groups have yet to be saved", "error", err)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, put := range change.Puts {
		c.own[put.Key].saved = true
	}
	for _, key := range change.Deletes {
		delete(c.own, key)
	}
	if len(change.Puts)+len(change.Deletes) == maxWrites {
		tasks.Signal(c.toSave)
	}
}

func (c *Coordinator) pendingChange() (change cluster.Change) {
	registered, sweeps := map[string]bool{c.node.Self().Name: true}, c.node.IsFirstBroker()
	for _, node := range c.node.RegisteredNodes() {
		registered[node.Name] = true
	}
	full := func() bool { return len(change.Puts)+len(change.Deletes) == maxWrites }
	c.mu.Lock()
	defer c.mu.Unlock()
	for key, m := range c.own {
		switch {
		case full():
		case m.leaves.IsZero() && !m.saved:
			change.Puts = append(change.Puts, cluster.Record{Key: key, Value: format.Marshal(m.record)})
		case !m.leaves.IsZero() && !time.Now().Before(m.leaves):
			change.Deletes = append(change.Deletes, key)
		}
	}
	for key, r := range c.records {
		if sweeps && !registered[r.Node] && c.own[key] == nil && !full() {
			change.Deletes = append(change.Deletes, key)
		}
	}
	return change
}

// deal tells this broker's members of their new shares.
func (c *Coordinator) deal(context.Context) {
	c.mu.Lock()
	records := maps.Clone(c.records)
	c.mu.Unlock()
	shares := sharesOf(records, func(node string) bool {
		since, down := c.node.DownSince(node)
		return node != c.node.Self().Name && down && time.Since(since) > c.grace
	})
	var tell []func()
	c.mu.Lock()
	for key, m := range c.own {
		if _, listed := records[key]; listed && m.leaves.IsZero() && (m.told == nil || *m.told != shares[key]) {
			m.told = new(shares[key])
			tell = append(tell, func() { m.changed(shares[key]) })
		}
	}
	c.mu.Unlock()
	for _, one := range tell {
		one()
	}
}

// sharesOf puts each group's members in the order of their names. Of those with one name, only the latest has a share.
func sharesOf(records map[string]record, gone func(node string) bool) map[string]Share {
	members := map[Group][]string{}
	for key, r := range records {
		if !gone(r.Node) {
			members[r.Group] = append(members[r.Group], key)
		}
	}
	shares := map[string]Share{}
	for _, keys := range members {
		slices.SortFunc(keys, func(a, b string) int {
			return cmp.Or(cmp.Compare(records[a].Member, records[b].Member), cmp.Compare(records[b].revision, records[a].revision), cmp.Compare(b, a))
		})
		keys = slices.CompactFunc(keys, func(a, b string) bool { return records[a].Member == records[b].Member })
		for i, key := range keys {
			shares[key] = Share{i, len(keys)}
		}
	}
	return shares
}
