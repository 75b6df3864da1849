package cluster

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/cluster/internal/etcd"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// A metadata member whose folder is an older copy has forgotten votes and entries, and must not return to Raft.
// It has to know that before its member starts, and so before it can read the store. So it asks the
// other members for the last heartbeat that they saw of it, which they answer from the moment that they start.

const (
	heartbeatService = "heartbeats"
	askTimeout       = 2 * time.Second
	maxAnswer        = 1 << 20
)

// serveHeartbeats sends each caller what this node's heartbeat file holds.
func (n *Node) serveHeartbeats() {
	answering := tasks.NewGroup()
	answering.Accept(n.port.Listen(heartbeatService), func(_ context.Context, conn net.Conn) {
		defer conn.Close()
		_ = conn.SetDeadline(time.Now().Add(askTimeout))
		_, _ = conn.Write(heartbeatFileFormat.Marshal(n.heartbeat.current())) // if it does not hear, it asks again
	})
	n.closers = append(n.closers, answering.Stop)
}

// memberOutdated reports whether this node's folder is older than another member knows it to have been.
// It waits to hear from as many as it would need for a majority.
func (n *Node) memberOutdated(ctx context.Context, peers []etcd.Peer) (outdated bool, err error) {
	h := n.heartbeat
	own := h.current()
	if own.LogLost && !h.accepting {
		return true, nil
	}
	// The others may be configured, and yet never have joined.
	members := 1
	for _, peer := range peers {
		if _, known := own.Others[peer.Name]; known {
			members++
		}
	}
	err = tasks.Until(ctx, 2*retryPause, n.logger, "waiting for a majority of the region's metadata members", func() (bool, error) {
		answers := n.askMembers(ctx, peers)
		outdated = slices.ContainsFunc(answers, func(other heartbeatFile) bool {
			sameRegion := own.RegionID == "" || other.RegionID == own.RegionID
			// A value that another member has used already was meant for an earlier restore.
			accepted := h.accepting && other.Accepted != h.accept
			return sameRegion && !accepted && own.olderThan(other.Others[h.node])
		})
		// A node that has turned TLS on or off can reach nobody. Its member refuses to start, and says why.
		return outdated || 2*(len(answers)+1) > members || own.TLS != h.tls, nil
	})
	return outdated, err
}

// askMembers returns the answers of those that give one.
func (n *Node) askMembers(ctx context.Context, peers []etcd.Peer) (answers []heartbeatFile) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	var mu sync.Mutex
	tasks.Each(peers, len(peers), func(peer etcd.Peer) {
		if peer.Name == n.self.Name {
			return
		}
		if answer, err := n.askMember(ctx, peer); err == nil {
			mu.Lock()
			defer mu.Unlock()
			answers = append(answers, answer)
		}
	})
	return answers
}

func (n *Node) askMember(ctx context.Context, peer etcd.Peer) (answer heartbeatFile, err error) {
	conn, err := n.port.Dial(ctx, peer.Address, peer.Name, heartbeatService)
	if err != nil {
		// A node whose member is up, and that has no such service, keeps no heartbeats and so has none to tell.
		if !etcd.IsServing(ctx, n.port, peer) {
			return answer, err
		}
		if conn, err = n.port.Dial(ctx, peer.Address, peer.Name, heartbeatService); err != nil {
			return answer, ctx.Err()
		}
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	err = json.NewDecoder(io.LimitReader(conn, maxAnswer)).Decode(&answer)
	return answer, err
}
