package etcd

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"go.etcd.io/raft/v3/raftpb"

	"github.com/geminga-mq/geminga/cluster/internal/port"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// A node with no data cannot tell by itself whether its region is new or its
// disk was emptied. If it took its former place in Raft, it would have forgotten
// its votes and what it acknowledged. So it asks the other members, and founds
// the region only if every one of them agrees that it has never taken part.
// Otherwise one of them removes its former self, if it had one, and adds it as a new member.

const (
	joinService       = "metadata-join"
	changeTimeout     = 5 * time.Second
	joinRetryInterval = 50 * time.Millisecond
	warnInterval      = 5 * time.Second
	maxMessage        = 64 << 10
)

type joinRequest struct {
	Peer
	// Members are the addresses of all that it is configured with. A node that gives none cannot start as a learner.
	Members []string `json:"members,omitempty"`
}

type joinResponse struct {
	// Founder says that, as far as this member knows, the node has never started.
	Founder bool `json:"founder,omitempty"`
	// Members is the cluster that the node has been added to.
	Members []Peer `json:"members,omitempty"`
	Error   string `json:"error,omitempty"`
}

// join waits until it knows how this node is to start, and says so in config.
//
// An outdated member has a majority replace it with a new one, as if its disk had been emptied. Its data is set
// aside only then: if most members are older copies there is no such majority, and they are all that the region has.
func (m *Member) join(ctx context.Context, config *embed.Config) error {
	if m.blank.Load() {
		defer m.blank.Store(false)
		const warning = "this node has no data, and waits for all metadata members to found the region or a majority to admit it"
		return tasks.Until(ctx, joinRetryInterval, m.opts.Logger, warning, func() (bool, error) {
			admittedBy, err := m.askToJoin(ctx, config)
			if admittedBy != "" {
				m.opts.Logger.Info("joining the region's metadata as a new member", "through", admittedBy)
			}
			return err == nil, err // it is admitted, or all say that it has never taken part
		})
	}
	if !m.opts.Outdated {
		return nil
	}
	m.opts.Logger.Warn("this node's metadata is an older copy, so it asks to join as a new member")
	const warning = "this node's metadata is an older copy, so it has no vote until a majority of the others admits it; " +
		"start them, or if theirs are older copies too, follow docs/operations.md and set metadata.acceptRestore"
	err := tasks.Until(ctx, joinRetryInterval, m.opts.Logger, warning, func() (bool, error) {
		admittedBy, err := m.askToJoin(ctx, config)
		return admittedBy != "", err
	})
	if err != nil {
		return err
	}
	return setAside(m.opts.Dir)
}

// askToJoin asks the other members in turn. If one admits this node, it sets config to start as a new member.
// Otherwise the error is that of the last member which did not take it for a founder.
func (m *Member) askToJoin(ctx context.Context, config *embed.Config) (admittedBy string, lastErr error) {
	for _, peer := range m.opts.Peers {
		if peer.Name == m.opts.Self.Name {
			continue
		}
		response, err := m.requestJoin(ctx, peer)
		if len(response.Members) > 0 {
			config.ClusterState = embed.ClusterStateFlagExisting
			config.InitialCluster = m.initialCluster(response.Members)
			return peer.Name, nil
		}
		if !response.Founder {
			lastErr = fmt.Errorf("node %s: %w", peer.Name, err)
		}
	}
	return "", lastErr
}

func (m *Member) requestJoin(ctx context.Context, peer Peer) (response joinResponse, err error) {
	conn, err := m.opts.Port.Dial(ctx, peer.Address, peer.Name, joinService)
	if err != nil {
		return response, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(2 * changeTimeout))
	request := joinRequest{Peer: m.opts.Self}
	for _, member := range m.opts.Peers {
		request.Members = append(request.Members, member.Address)
	}
	if err := json.NewEncoder(conn).Encode(request); err != nil {
		return response, err
	}
	if err = json.NewDecoder(io.LimitReader(conn, maxMessage)).Decode(&response); err == nil && response.Error != "" {
		err = errors.New(response.Error)
	}
	return response, err
}

// serveJoins serves one at a time, since each may change the membership.
func (m *Member) serveJoins() {
	listener := m.opts.Port.Listen(joinService)
	m.tasks.OnStop(func() { _ = listener.Close() })
	m.tasks.Go(func(ctx context.Context) {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			m.serveJoin(ctx, conn)
		}
	})
}

func (m *Member) serveJoin(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	_ = conn.SetReadDeadline(time.Now().Add(time.Second))
	var newcomer joinRequest
	if json.NewDecoder(io.LimitReader(conn, maxMessage)).Decode(&newcomer) != nil {
		return
	}
	response, err := m.decideJoin(ctx, newcomer)
	if err != nil {
		response.Error = err.Error()
	}
	_ = json.NewEncoder(conn).Encode(response) // if it does not hear, it asks again
}

func (m *Member) decideJoin(ctx context.Context, request joinRequest) (joinResponse, error) {
	newcomer := request.Peer
	if m.blank.Load() {
		return joinResponse{Founder: true}, nil
	}
	server := m.server.Load()
	if server == nil {
		return joinResponse{}, errors.New("it is starting")
	}
	var former *membership.Member
	for _, member := range server.Server.Cluster().Members() {
		if former == nil && (member.Name == newcomer.Name || slices.Contains(member.PeerURLs, m.url(newcomer))) {
			former = member
		}
	}

	// A member publishes its client URL when it first starts, and one that was added, its name too.
	switch {
	case former != nil && former.Name == "":
		return m.memberList(newcomer), nil
	case former != nil && len(former.ClientURLs) == 0:
		return joinResponse{Founder: true}, nil
	case server.Server.Leader() == 0:
		return joinResponse{}, errors.New("too few metadata members are up to admit another")
	case !m.ready.Load():
		return joinResponse{}, errors.New("it is starting")
	case former != nil && former.ID == server.Server.MemberID():
		return joinResponse{}, errors.New("it has the same name or address as this node")
	case former != nil:
		m.opts.Logger.Warn("replacing the metadata member of a node that has lost its data", "peer", newcomer.Name)
		if _, err := m.Client.MemberRemove(ctx, uint64(former.ID)); err != nil {
			return joinResponse{}, fmt.Errorf("removing the former member: %w", err)
		}
	}
	// One that replaces a voter leaves the majority as it was, so it votes at once.
	var err error
	if former != nil && !former.IsLearner || len(request.Members) == 0 {
		_, err = m.Client.MemberAdd(ctx, []string{m.url(newcomer)})
	} else {
		err = m.admitLearner(ctx, server.Server, request)
	}
	if err != nil {
		return joinResponse{}, fmt.Errorf("adding the member: %w", err)
	}
	return m.memberList(newcomer), nil
}

func (m *Member) memberList(newcomer Peer) (response joinResponse) {
	for _, member := range m.server.Load().Server.Cluster().Members() {
		peer := Peer{Name: member.ID.String(), Address: AddressOf(member.PeerURLs[0])}
		if peer.Address == newcomer.Address {
			peer = newcomer
		}
		response.Members = append(response.Members, peer)
	}
	return response
}

// ErrLogLost reports a member that lacks entries which it has acknowledged to its leader.
var ErrLogLost = errors.New("this node's metadata member has lost part of its log, as happens when its folder is an older copy; " +
	"start the node again, and it joins as a new member")

func IsServing(ctx context.Context, p *port.Port, peer Peer) bool {
	conn, err := p.Dial(ctx, peer.Address, peer.Name, ClientService)
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}

// A member that a region gains starts as a learner, and gets its vote once it has caught up, so the region never
// waits for it. etcd has one learner at a time. Two voters would stop with the loss of either, so the second member
// stays a learner until the third asks to be admitted.

const campaignInterval = 10 * time.Millisecond

// admitLearner adds a newcomer, once any learner before it is out of the way.
func (m *Member) admitLearner(ctx context.Context, server *etcdserver.EtcdServer, newcomer joinRequest) error {
	members := server.Cluster().Members()
	if i := slices.IndexFunc(members, func(member *membership.Member) bool { return member.IsLearner }); i >= 0 {
		learner, address := uint64(members[i].ID), AddressOf(members[i].PeerURLs[0])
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
