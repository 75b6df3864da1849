package geo

import (
	"context"
	"encoding/binary"
	"net"
	"time"

	"github.com/geminga-mq/geminga/cluster"
)

const (
	storeInterval = 500 * time.Millisecond
	storePatience = 2 * time.Second // longer than an election
)

// membership is a node's place in a region of several. A [*cluster.Node] is one.
type membership interface {
	Roll() []cluster.Status
	Listen(service string) net.Listener
	Dial(ctx context.Context, node, service string) (net.Conn, error)
}

func liveBrokers(mesh membership) (names []string) {
	for _, node := range mesh.Roll() {
		if node.Alive && node.Broker {
			names = append(names, node.Name)
		}
	}
	return names
}

// standing is how good a way into its region a node is. It is the body of each pong: two big-endian
// numbers of two bytes.
//
// A node cannot tell being cut off from being the last one alive, so it never refuses a link. It says
// how much of its region it reaches, and a dialler that hears of less than all looks for a better one.
type standing struct {
	reach int // nodes, itself included; none if it has lost the metadata store
	roll  int // nodes that have joined the region
}

func (s standing) partial() bool { return s.reach < s.roll }

func (s standing) encode() []byte {
	return binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(nil, uint16(s.reach)), uint16(s.roll))
}

func parseStanding(body []byte) standing {
	if len(body) < 4 {
		return standing{}
	}
	return standing{reach: int(binary.BigEndian.Uint16(body)), roll: int(binary.BigEndian.Uint16(body[2:]))}
}

func (l *Links) standing() standing {
	if l.mesh == nil {
		return standing{reach: 1, roll: 1}
	}
	roll := l.mesh.Roll()
	s := standing{roll: len(roll)}
	if l.detached.Load() {
		return s
	}
	for _, node := range roll {
		needsRoute := l.routes != nil && node.Broker && node.Name != l.self.Node
		if node.Alive && (!needsRoute || l.routes.has(node.Name)) {
			s.reach++
		}
	}
	return s
}

// checkStore finds out whether this node could place an entry or merge a record that it was sent.
func (l *Links) checkStore(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, storePatience)
	defer cancel()
	l.detached.Store(l.catalog.Refresh(ctx) != nil)
}
