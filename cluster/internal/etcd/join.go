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
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"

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

// joinRequest is what a node that has no data sends to each other member.
type joinRequest struct {
	Peer
	// Members are the addresses of all that it is configured with. A node that gives none cannot start as a learner.
	Members []string `json:"members,omitempty"`
}

// joinResponse is a member's answer to a node that has no data.
type joinResponse struct {
	// Founder says that, as far as this member knows, the node has never started.
	Founder bool `json:"founder,omitempty"`
	// Members is the cluster that the node has been added to.
	Members []Peer `json:"members,omitempty"`
	Error   string `json:"error,omitempty"`
}

// foundOrJoin waits until it knows how this node is to start, and says so in config.
func (m *Member) foundOrJoin(ctx context.Context, config *embed.Config) error {
	defer m.blank.Store(false)
	for lastWarning := time.Now(); ; {
		var lastErr error
		for _, peer := range m.opts.Peers {
			if peer.Name == m.opts.Self.Name {
				continue
			}
			response, err := m.requestJoin(ctx, peer)
			if len(response.Members) > 0 {
				m.opts.Logger.Info("joining the region's metadata as a new member", "through", peer.Name)
				config.ClusterState = embed.ClusterStateFlagExisting
				config.InitialCluster = m.initialCluster(response.Members)
				return nil
			}
			if !response.Founder {
				lastErr = fmt.Errorf("node %s: %w", peer.Name, err)
			}
		}
		if lastErr == nil {
			return nil
		}
		if time.Since(lastWarning) > warnInterval {
			lastWarning = time.Now()
			m.opts.Logger.Warn("this node has no data, and waits for all metadata members to found the region or a majority to admit it", "error", lastErr)
		}
		if !tasks.Sleep(ctx, joinRetryInterval) {
			return ctx.Err()
		}
	}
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
	m.closers = append(m.closers, func() { _ = listener.Close() })
	m.tasks.Go(func(ctx context.Context) {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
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
	members := server.Server.Cluster().Members()
	var former *membership.Member
	if i := slices.IndexFunc(members, func(member *membership.Member) bool {
		return member.Name == newcomer.Name || slices.Contains(member.PeerURLs, m.url(newcomer))
	}); i >= 0 {
		former = members[i]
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

// memberList lists the members for a newcomer that is one of them.
func (m *Member) memberList(newcomer Peer) (response joinResponse) {
	for _, member := range m.server.Load().Server.Cluster().Members() {
		peer := Peer{Name: member.ID.String(), Address: addressOf(member.PeerURLs[0])}
		if peer.Address == newcomer.Address {
			peer = newcomer
		}
		response.Members = append(response.Members, peer)
	}
	return response
}
