package cluster

import (
	"context"
	"time"

	"github.com/geminga-mq/geminga/cluster/internal/rpc"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// Gossip reports a graceful stop as it does a crash. So a node that stops tells the others first, which only changes
// what they log.
const (
	leaveMethod  = "farewell"
	leaveTimeout = 300 * time.Millisecond
)

func (n *Node) announceLeave() {
	ctx, cancel := context.WithTimeout(context.Background(), leaveTimeout)
	defer cancel()
	tasks.Each(n.liveNodes(), 16, func(c nodeInfo) {
		if c.Name != n.self.Name {
			_ = n.call(ctx, c.Name, leaveMethod, []byte(n.self.Name)) // one that misses it logs a warning
		}
	})
}

func (n *Node) serveLeave(name []byte, reply rpc.Reply) {
	n.mu.Lock()
	if c, alive := n.alive[string(name)]; alive {
		n.leftIncarnation[c.Name] = c.Incarnation
	}
	n.mu.Unlock()
	reply(nil)
}
