package etcd

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/server/v3/embed"

	"github.com/geminga-mq/geminga/cluster/internal/port"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// ErrLogLost reports a member that lacks entries which it has acknowledged to its leader.
var ErrLogLost = errors.New("this node's metadata member has lost part of its log, as happens when its folder is an older copy; " +
	"start the node again, and it joins as a new member")

// IsServing reports whether another node's member is up.
func IsServing(ctx context.Context, p *port.Port, peer Peer) bool {
	conn, err := p.Dial(ctx, peer.Address, peer.Name, clientService)
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}

// rejoin has a majority replace this member with a new one, as if its disk had been emptied. Its data is set
// aside only then: if most members are older copies there is no such majority, and they are all that the region has.
func (m *Member) rejoin(ctx context.Context, config *embed.Config) error {
	m.opts.Logger.Warn("this node's metadata is an older copy, so it asks to join as a new member")
	for lastWarning := time.Now(); ; {
		var lastErr error
		for _, peer := range m.opts.Peers {
			if peer.Name == m.opts.Self.Name {
				continue
			}
			response, err := m.requestJoin(ctx, peer)
			if len(response.Members) > 0 {
				config.ClusterState = embed.ClusterStateFlagExisting
				config.InitialCluster = m.initialCluster(response.Members)
				return setAside(m.opts.Dir)
			}
			if err != nil {
				lastErr = fmt.Errorf("node %s: %w", peer.Name, err)
			}
		}
		if time.Since(lastWarning) > warnInterval {
			lastWarning = time.Now()
			m.opts.Logger.Warn("this node's metadata is an older copy, so it has no vote until a majority of the others admits it; "+
				"start them, or if theirs are older copies too, follow docs/operations.md and set metadata.acceptRestore", "error", lastErr)
		}
		if !tasks.Sleep(ctx, joinRetryInterval) {
			return ctx.Err()
		}
	}
}

// LogLost is closed if the member has found that it lacks entries which it has acknowledged.
func (m *Member) LogLost() <-chan struct{} { return m.logLost }
