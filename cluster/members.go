package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/cluster/internal/rpc"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
)

const nodesPrefix = "nodes/"

// Member is a node as the others know it.
type Member struct {
	Name string `json:"name"`
	// Address is the host and port at which other nodes reach it.
	Address string `json:"address"`
	// Pulsar and HTTP are the URLs at which clients reach it.
	Pulsar string `json:"pulsar,omitempty"`
	HTTP   string `json:"http,omitempty"`
	// PulsarTLS and HTTPS are the same over TLS. Any of the four may be empty.
	PulsarTLS string `json:"pulsarTls,omitempty"`
	HTTPS     string `json:"https,omitempty"`
	Rack      string `json:"rack,omitempty"`
	Broker    bool   `json:"broker,omitempty"`
	Bookie    bool   `json:"bookie,omitempty"`
}

var nodeInfoFormat = stored.Format{Name: "node record", Version: 1}

// nodeInfo is what a node says of itself, in gossip and in the metadata.
type nodeInfo struct {
	Member
	// Incarnation grows each time the node starts.
	Incarnation int64 `json:"life"`
	// Build is only in the metadata, since gossip has little room.
	Build
	// Listeners has the URL of each named listener. It too is only in the metadata, and a pointer keeps nodeInfo comparable.
	Listeners *map[string]string `json:"listeners,omitempty"`
	// Phase and Load are only gossiped.
	Phase phase `json:"phase,omitempty"`
	Load  Load  `json:"load,omitzero"`
}

// phase says whether a node is one to give bundles to. It is empty for a broker
// that is starting or stopping, and for a node that is no broker.
type phase string

const (
	phaseServing phase = "serving"
	// A phaseDetached broker has lost the metadata store, and has let its bundles go.
	phaseDetached phase = "detached"
)

// announce changes what this node says of itself. It does not block.
func (n *Node) announce(edit func(*nodeInfo)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	c := n.alive[n.self.Name]
	edit(&c)
	if c != n.alive[n.self.Name] {
		n.alive[n.self.Name] = c
		n.pool.SetMeta(nodeInfoFormat.Marshal(c))
	}
}

type NodeStatus struct {
	Member
	Alive bool `json:"alive"`
	Load  Load `json:"load"`
}

// RegisteredNodes returns every node that has joined the region, by name.
func (n *Node) RegisteredNodes() []NodeStatus {
	n.mu.Lock()
	defer n.mu.Unlock()
	var nodes []NodeStatus
	for _, name := range slices.Sorted(maps.Keys(n.registered)) {
		gossiped, alive := n.alive[name]
		nodes = append(nodes, NodeStatus{Member: n.registered[name].Member, Alive: alive, Load: gossiped.Load})
	}
	return nodes
}

// ListenersOf returns the URL of each of a node's named listeners. The map must not be changed.
func (n *Node) ListenersOf(name string) map[string]string {
	n.mu.Lock()
	defer n.mu.Unlock()
	if listeners := n.registered[name].Listeners; listeners != nil {
		return *listeners
	}
	return nil
}

// Remove unregisters a node that is down, and reports whether it was registered. If it starts again, it joins again.
func (n *Node) Remove(ctx context.Context, name string) (found bool, err error) {
	record, err := n.store.Get(ctx, nodesPrefix+name)
	if err != nil || record.Revision == 0 {
		return false, err
	}
	_, err = n.store.Commit(ctx, Change{Guards: []Guard{{Key: record.Key, Revision: record.Revision}}, Deletes: []string{record.Key}})
	return true, err
}

// DownSince returns when gossip gave up on a node. For one that this node has
// never heard from, that is when this node started.
func (n *Node) DownSince(name string) (since time.Time, down bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if _, alive := n.alive[name]; alive {
		return time.Time{}, false
	}
	return cmp.Or(n.downSince[name], n.started), true
}

func (n *Node) seesMajority() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return 2*len(n.alive) > len(n.registered)
}

func (n *Node) Self() Member { return n.self.Member }

// Members returns the nodes that gossip holds to be alive, this one included, by name.
func (n *Node) Members() []Member {
	var members []Member
	for _, c := range n.liveNodes() {
		members = append(members, c.Member)
	}
	return members
}

func (n *Node) LiveBrokers() []Member {
	return slices.DeleteFunc(n.Members(), func(m Member) bool { return !m.Broker })
}

func (n *Node) LiveBrokerNames() (names []string) {
	for _, broker := range n.LiveBrokers() {
		names = append(names, broker.Name)
	}
	return names
}

func (n *Node) OtherBrokers() []Member {
	return slices.DeleteFunc(n.LiveBrokers(), func(m Member) bool { return m.Name == n.self.Name })
}

// IsFirstBroker reports whether this node is the first of the LiveBrokers, which does the work that a region needs only
// once. Gossip is only a hint, so two nodes may both think so.
func (n *Node) IsFirstBroker() bool { return slices.Index(n.LiveBrokerNames(), n.self.Name) == 0 }

func (n *Node) Alive(name string) bool {
	_, ok := n.liveNode(name)
	return ok
}

// WhileAlive returns a context that ends once gossip has given a node up, for a call that would otherwise hang: a node
// that is paused or cut off closes no connection.
func (n *Node) WhileAlive(ctx context.Context, name string) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for tasks.Sleep(ctx, 100*time.Millisecond) {
			if !n.Alive(name) {
				cancel(errors.New("it is down"))
			}
		}
	})
	return ctx, func() { cancel(nil); watcher.Wait() }
}

func (n *Node) liveNode(name string) (nodeInfo, bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	c, ok := n.alive[name]
	return c, ok
}

func (n *Node) liveNodes() []nodeInfo {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.SortedFunc(maps.Values(n.alive), func(a, b nodeInfo) int { return cmp.Compare(a.Name, b.Name) })
}

// register enters this node in the metadata, which is how the others find it to gossip with.
func (n *Node) register(ctx context.Context) (err error) {
	n.self.Incarnation, err = n.store.NextRevision(ctx)
	if err != nil {
		return err
	}
	self := n.self
	self.Build = Build{Release: version.String(), MaxVersion: version.Newest}
	if len(n.namedListeners) > 0 {
		self.Listeners = &n.namedListeners
	}
	record := Record{Key: nodesPrefix + self.Name, Value: nodeInfoFormat.Marshal(self)}
	if _, err := n.store.Commit(ctx, Change{Puts: []Record{record}}); err != nil {
		return err
	}
	stop, err := n.store.Watch(ctx, nodesPrefix, func(record Record) {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.storeNodeInfo(n.registered, strings.TrimPrefix(record.Key, nodesPrefix), record.Value)
	})
	if err == nil {
		n.closers = append(n.closers, stop)
	}
	return err
}

// onGossip takes what gossip says of a node: its encoded nodeInfo, or nil if it is said to be dead.
func (n *Node) onGossip(name string, encoded []byte) {
	if name == n.self.Name {
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if encoded == nil {
		if !n.suspected[name] {
			n.suspected[name] = n.tasks.Go(func(ctx context.Context) { n.confirmDeath(ctx, name) })
		}
		return
	}
	if _, wasAlive := n.alive[name]; !wasAlive {
		n.logger.Info("a node is up", "peer", name)
	}
	delete(n.suspected, name)
	n.storeNodeInfo(n.alive, name, encoded)
	n.membersChanged.Notify()
}

// confirmDeath keeps a node alive for as long as it answers. Gossip is tuned to
// be quick, so it also gives up on nodes that are only short of CPU. One that has
// really died refuses the call at once, and costs no time.
func (n *Node) confirmDeath(ctx context.Context, name string) {
	for {
		attempt, cancel := context.WithTimeout(ctx, pingTimeout)
		_, err := n.Call(attempt, name, pingMethod, nil)
		cancel()

		n.mu.Lock()
		suspected, stopped := n.suspected[name], n.leftIncarnation[name] == n.alive[name].Incarnation
		if suspected && err != nil {
			delete(n.suspected, name)
			delete(n.alive, name)
			delete(n.silentSince, name)
			n.downSince[name] = time.Now()
			n.membersChanged.Notify()
		}
		n.mu.Unlock()
		if suspected && err != nil && ctx.Err() == nil {
			if stopped {
				n.logger.Info("a node has stopped", "peer", name)
			} else {
				n.logger.Warn("a node is down", "peer", name)
			}
			n.client.Disconnect(name, errors.New("it is down"))
		}
		if !suspected || err != nil || !tasks.Sleep(ctx, pingTimeout/10) {
			return
		}
	}
}

func (n *Node) storeNodeInfo(nodes map[string]nodeInfo, name string, encoded []byte) {
	var c nodeInfo
	if encoded == nil {
		delete(nodes, name)
	} else if err := nodeInfoFormat.Unmarshal(encoded, &c); err != nil {
		n.logger.Error("ignoring a node", "peer", name, "error", err)
	} else {
		nodes[name] = c
	}
}

// joinMissingNodes contacts the registered nodes that gossip has not heard from. Gossip alone does not bring two halves
// back together once each gave the other up.
func (n *Node) joinMissingNodes(context.Context) {
	var missing []nodeInfo
	n.mu.Lock()
	for name, c := range n.registered {
		if n.alive[name].Incarnation < c.Incarnation || n.suspected[name] {
			missing = append(missing, c)
		}
	}
	n.mu.Unlock()
	tasks.Each(missing, 16, func(c nodeInfo) {
		if err := n.pool.Join(c.Address); err != nil {
			n.logger.Debug("a node is out of reach", "peer", c.Name, "error", err)
		}
	})
}

// Brokers returns the name of every registered broker, dead or alive. Unlike [Node.RegisteredNodes] it reads the store,
// so it leaves out none that had joined before the call.
func (n *Node) Brokers(ctx context.Context) (names []string, err error) {
	nodes, err := n.readNodes(ctx)
	for _, c := range nodes {
		if c.Broker {
			names = append(names, c.Name)
		}
	}
	return names, err
}

func (n *Node) readNodes(ctx context.Context) ([]nodeInfo, error) {
	records, err := n.store.List(ctx, nodesPrefix)
	nodes := make([]nodeInfo, len(records))
	for i, record := range records {
		if err := nodeInfoFormat.Unmarshal(record.Value, &nodes[i]); err != nil {
			return nil, fmt.Errorf("%s: %w", record.Key, err)
		}
	}
	return nodes, err
}

// Gossip reports a graceful stop as it does a crash. So a node that stops tells the others first, which only changes
// what they log.
const (
	leaveMethod  = "farewell"
	leaveTimeout = 300 * time.Millisecond
)

func (n *Node) serveLeave(name []byte, reply rpc.Reply) {
	n.mu.Lock()
	if c, alive := n.alive[string(name)]; alive {
		n.leftIncarnation[c.Name] = c.Incarnation
	}
	n.mu.Unlock()
	reply(nil)
}
