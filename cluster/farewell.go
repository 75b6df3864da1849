package cluster

import (
	"context"
	"time"

	"github.com/geminga-mq/geminga/cluster/internal/rpc"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// Gossip reports a stop as it does a death. A farewell tells them apart, for the log and nothing else.
const (
	farewellMethod  = "farewell"
	farewellTimeout = 300 * time.Millisecond
)

func (n *Node) sayFarewell() {
	ctx, cancel := context.WithTimeout(context.Background(), farewellTimeout)
	defer cancel()
	tasks.Each(n.cards(), 16, func(c card) {
		if c.Name != n.self.Name {
			_ = n.call(ctx, c.Name, farewellMethod, []byte(n.self.Name)) // one that misses it logs a warning
		}
	})
}

func (n *Node) hearFarewell(name []byte, reply rpc.Reply) {
	n.mu.Lock()
	if c, alive := n.alive[string(name)]; alive {
		n.stopped[c.Name] = c.Life
	}
	n.mu.Unlock()
	reply(nil)
}
