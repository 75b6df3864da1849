package etcd

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/geminga-mq/geminga/internal/tasks"
)

// A member that a region gains starts as a learner, and gets its vote once it has caught up, so the region never
// waits for it. etcd has one learner at a time. Two voters would stop with the loss of either, so the second member
// stays a learner until the third asks to be admitted.

const campaignInterval = 10 * time.Millisecond

// admitLearner adds a newcomer, once any learner before it is out of the way.
func (m *Member) admitLearner(ctx context.Context, server *etcdserver.EtcdServer, newcomer joinRequest) error {
	members := server.Cluster().Members()
	if i := slices.IndexFunc(members, func(member *membership.Member) bool { return member.IsLearner }); i >= 0 {
		learner, address := uint64(members[i].ID), addressOf(members[i].PeerURLs[0])
		var err error
		switch {
		case !slices.Contains(newcomer.Members, address):
			m.opts.Logger.Warn("removing a new metadata member that is no longer configured", "address", address)
			_, err = server.RemoveMember(ctx, learner)
		case len(members[i].ClientURLs) == 0:
			err = errors.New("it has not started")
		default:
			_, err = server.PromoteMember(ctx, learner)
		}
		if err != nil {
			return fmt.Errorf("the new member at %s has to join first: %w", address, err)
		}
	}
	_, err := m.Client.MemberAddAsLearner(ctx, []string{m.url(newcomer.Peer)})
	return err
}

// awaitPromotion returns once this member is no learner.
func (m *Member) awaitPromotion(ctx context.Context, server *etcdserver.EtcdServer) error {
	for lastWarning := time.Now(); server.IsLearner(); {
		err := errors.New("a region of one member grows to three, and the third has not started")
		if len(votersOf(server)) > 1 {
			attempt, cancel := context.WithTimeout(ctx, changeTimeout)
			_, err = server.PromoteMember(attempt, uint64(server.MemberID()))
			cancel()
		}
		if err != nil && time.Since(lastWarning) > warnInterval {
			lastWarning = time.Now()
			m.opts.Logger.Warn("this new metadata member waits for its vote", "error", err)
		}
		select {
		case <-time.After(joinRetryInterval):
		case <-server.StopNotify():
			return errors.New("this node was removed from the region's metadata members before it had joined; empty its data folder")
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// campaignIfAlone spares the only voter an election's timeout at start. A short timeout would do the same,
// but would stay short when the region grows under the running node.
func campaignIfAlone(ctx context.Context, server *etcdserver.EtcdServer) {
	id := server.MemberID()
	for more := true; more && server.Leader() == 0; more = tasks.Sleep(ctx, campaignInterval) {
		switch voters := votersOf(server); {
		case len(voters) > 1:
			return
		case len(voters) == 1 && voters[0].ID == id:
			// Raft ignores this while a change of members waits to be applied.
			_ = server.Process(ctx, &raftpb.Message{Type: raftpb.MsgTimeoutNow.Enum(), From: new(uint64(id)), To: new(uint64(id))})
		}
	}
}

func votersOf(server *etcdserver.EtcdServer) []*membership.Member {
	return slices.DeleteFunc(server.Cluster().Members(), func(member *membership.Member) bool { return member.IsLearner })
}
