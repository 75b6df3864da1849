package geo

import (
	"context"
	"encoding/binary"
	"net"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
)

const (
	storeInterval = 500 * time.Millisecond
	storeTimeout  = 2 * time.Second // longer than an election

	stallInterval = 100 * time.Millisecond
)

// membership is a node's place in a region of several. A [*cluster.Node] is one.
type membership interface {
	RegisteredNodes() []cluster.NodeStatus
	LiveBrokerNames() []string
	RegionVersion() int
	Listen(service string) net.Listener
	Dial(ctx context.Context, node, service string) (net.Conn, error)
}

func (l *Links) liveBrokers() []string {
	if l.mesh == nil {
		return nil
	}
	return l.mesh.LiveBrokerNames()
}

// nodeHealth says how much of its region a node can reach. It is the body of each pong: three big-endian
// numbers of two bytes. A pong that ends after the second is from a region of version 1.
//
// A node cannot tell being cut off from being the last one alive, so it never refuses a link. It says
// how much of its region it reaches, and a dialler that hears of less than all looks for a better one.
type nodeHealth struct {
	reachable  int // nodes, itself included; none if it has lost the metadata store
	registered int // nodes that have joined the region
	version    int // of the region
}

func (s nodeHealth) partial() bool { return s.reachable < s.registered }

func (s nodeHealth) encode() (body []byte) {
	for _, number := range []int{s.reachable, s.registered, s.version} {
		body = binary.BigEndian.AppendUint16(body, uint16(number))
	}
	return body
}

func parseNodeHealth(body []byte) nodeHealth {
	s := nodeHealth{version: version.V1}
	if len(body) >= 4 {
		s.reachable = int(binary.BigEndian.Uint16(body))
		s.registered = int(binary.BigEndian.Uint16(body[2:]))
	}
	if len(body) >= 6 {
		s.version = max(int(binary.BigEndian.Uint16(body[4:])), version.V1)
	}
	return s
}

func (l *Links) regionVersion() int {
	if l.mesh == nil {
		return version.Newest
	}
	return l.mesh.RegionVersion()
}

func (l *Links) health() nodeHealth {
	if l.mesh == nil {
		return nodeHealth{reachable: 1, registered: 1, version: l.regionVersion()}
	}
	nodes := l.mesh.RegisteredNodes()
	s := nodeHealth{registered: len(nodes), version: l.regionVersion()}
	if l.detached.Load() {
		return s
	}
	for _, node := range nodes {
		needsRoute := l.routes != nil && node.Broker && node.Name != l.self.Node
		if node.Alive && (!needsRoute || l.routes.has(node.Name)) {
			s.reachable++
		}
	}
	return s
}

// checkStore finds out whether this node could place an entry or merge a record that it was sent.
func (l *Links) checkStore(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	l.detached.Store(l.catalog.Refresh(ctx) != nil)
}

// measureStalls sees how late timers fire, so that a busy machine is not taken for a full link.
func (l *Links) measureStalls(ctx context.Context) {
	for asleep := l.now(); tasks.Sleep(ctx, stallInterval); asleep = l.now() {
		l.stall.Store(max(int64(l.now()-asleep-stallInterval), l.stall.Load()*19/20))
	}
}
