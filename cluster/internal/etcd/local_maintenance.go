package etcd

import (
	"context"
	"errors"
	"log/slog"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/geminga-mq/geminga/cluster/internal/port"
)

// etcd's maintenance calls panic on a member that has closed its database, which it does before its node stops
// serving. So they have a service of their own, which only a node that guards against that offers.
const maintenanceService = "metadata-maintenance"

var errStopping = errors.New("the metadata member is stopping")

// DialMaintenance is DialMembers for a SpaceManager.
func DialMaintenance(p *port.Port, peers []Peer, logger *slog.Logger) (*clientv3.Client, error) {
	return dialService(p, peers, maintenanceService, logger)
}

// whileOpen makes a maintenance call, unless the member is stopping. One that was removed from the region stops unasked.
func whileOpen[T any](m *Member, call func() (T, error)) (reply T, err error) {
	m.maintaining.RLock()
	defer m.maintaining.RUnlock()
	select {
	case <-m.server.Load().Server.StoppingNotify():
		return reply, errStopping
	default:
	}
	if m.closing {
		return reply, errStopping
	}
	return call()
}

// endMaintenance waits for the calls under way, and refuses all later ones.
func (m *Member) endMaintenance() {
	m.maintaining.Lock()
	defer m.maintaining.Unlock()
	m.closing = true
}

func (m *Member) interceptMaintenance(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	if !strings.HasPrefix(info.FullMethod, "/etcdserverpb.Maintenance/") {
		return handle(ctx, request)
	}
	return whileOpen(m, func() (any, error) { return handle(ctx, request) })
}

// localMaintenance makes the calls of this node to its own member.
type localMaintenance struct {
	clientv3.Maintenance
	member *Member
}

func (o localMaintenance) Status(ctx context.Context, endpoint string) (*clientv3.StatusResponse, error) {
	return whileOpen(o.member, func() (*clientv3.StatusResponse, error) { return o.Maintenance.Status(ctx, endpoint) })
}

// Defragment goes round the embedded client's, which needs a gRPC health service that it is not given.
func (o localMaintenance) Defragment(context.Context, string) (*clientv3.DefragmentResponse, error) {
	return whileOpen(o.member, func() (*clientv3.DefragmentResponse, error) {
		return &clientv3.DefragmentResponse{}, o.member.server.Load().Server.Defragment()
	})
}
