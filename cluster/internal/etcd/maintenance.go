package etcd

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	// fullKey is there while the store is full, so that all nodes agree, and still do after a restart.
	fullKey = "space/full"
	// defragmentKey is held, under a lease, by the node that defragments the members.
	defragmentKey = "space/defragmenting"

	statusTimeout = time.Second
	// maintenanceTimeout allows for a member that reads or rewrites a file of many gigabytes.
	maintenanceTimeout = 10 * time.Minute
)

// maintenance makes etcd's maintenance calls, each with a deadline.
type maintenance struct {
	SpaceOptions
	members []clientv3.Maintenance // each reaches one, whatever endpoint it is given
	conns   []*grpc.ClientConn
}

type memberStatus struct {
	*clientv3.StatusResponse
	member clientv3.Maintenance
}

func (m memberStatus) alarmed() bool {
	return slices.ContainsFunc(m.Errors, func(text string) bool { return strings.Contains(text, etcdserverpb.AlarmType_NOSPACE.String()) })
}

func newMaintenance(opts SpaceOptions) (*maintenance, error) {
	m := &maintenance{SpaceOptions: opts}
	if opts.Embedded {
		m.members = append(m.members, opts.Client.Maintenance)
	}
	if opts.Remote == nil {
		return m, nil
	}
	for _, endpoint := range opts.Remote.Endpoints() {
		conn, err := opts.Remote.Dial(endpoint)
		if err != nil {
			m.close()
			return nil, fmt.Errorf("dialling the metadata member at %s: %w", endpoint, err)
		}
		// Without the client's own options, a call to a member that is down fails at once.
		m.members = append(m.members, clientv3.NewMaintenanceFromMaintenanceClient(etcdserverpb.NewMaintenanceClient(conn), nil))
		m.conns = append(m.conns, conn)
	}
	return m, nil
}

func (m *maintenance) close() {
	for _, conn := range m.conns {
		_ = conn.Close()
	}
}

// statuses leaves out the members that do not answer, or whose figures may be far behind.
func (m *maintenance) statuses(ctx context.Context) []memberStatus {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	all, _ := tasks.Map(m.members, func(member clientv3.Maintenance) (memberStatus, error) {
		status, err := member.Status(ctx, "")
		if err != nil || status.Leader == 0 || status.IsLearner {
			return memberStatus{}, err
		}
		return memberStatus{status, member}, nil
	})
	return slices.DeleteFunc(all, func(status memberStatus) bool { return status.member == nil })
}

func (m *maintenance) revision(ctx context.Context) (int64, error) {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	found, err := m.Client.Get(ctx, m.Root+fullKey)
	if err != nil {
		return 0, err
	}
	return found.Header.Revision, nil
}

// hasOtherUsers reports whether the store has, or may have, keys that are no region's.
func (m *maintenance) hasOtherUsers(ctx context.Context) bool {
	if !m.External {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	for _, outside := range [][2]string{{"\x00", m.Regions}, {clientv3.GetPrefixRangeEnd(m.Regions), "\x00"}} {
		if found, err := m.Client.Get(ctx, outside[0], clientv3.WithRange(outside[1]), clientv3.WithCountOnly()); err != nil || found.Count > 0 {
			return true
		}
	}
	return false
}

// compact returns once the history before a revision is gone, even if another node asked first.
func (m *maintenance) compact(ctx context.Context, revision int64) error {
	ctx, cancel := context.WithTimeout(ctx, maintenanceTimeout)
	defer cancel()
	if _, err := m.Client.Compact(ctx, revision, clientv3.WithCompactPhysical()); !errors.Is(err, rpctypes.ErrCompacted) {
		return err
	}
	return nil
}

// compactAll drops all history, and returns once a member's status shows it.
func (m *maintenance) compactAll(ctx context.Context) error {
	revision, err := m.revision(ctx)
	if err == nil {
		err = m.compact(ctx, revision)
	}
	if err != nil {
		return err
	}
	// A member counts freed pages only two commits later, which an idle one never makes.
	// Revoking a lease forces a commit, and adds no revision.
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	for range 3 {
		lease, err := m.Client.Grant(ctx, int64(time.Minute.Seconds()))
		if err == nil {
			_, err = m.Client.Revoke(ctx, lease.ID)
		}
		if errors.Is(err, rpctypes.ErrNoSpace) {
			break // defragmenting will count them
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (m *maintenance) markedFull(ctx context.Context) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	found, err := m.Client.Get(ctx, m.Root+fullKey)
	return err == nil && len(found.Kvs) > 0, err
}

func (m *maintenance) markFull(ctx context.Context, full bool) error {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	write := clientv3.OpDelete(m.Root + fullKey)
	if full {
		write = clientv3.OpPut(m.Root+fullKey, "")
	}
	_, err := m.Client.Txn(ctx).Then(write).Commit()
	return err
}

// defragmentUnderLock does the members that are due, one after another, unless another node is at it.
func (m *maintenance) defragmentUnderLock(ctx context.Context, members []memberStatus, due func(memberStatus) bool) error {
	if !slices.ContainsFunc(members, due) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, maintenanceTimeout)
	defer cancel()
	lease, err := m.Client.Grant(ctx, int64(maintenanceTimeout.Seconds()))
	if err != nil {
		return err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopTimeout)
		defer cancel()
		_, _ = m.Client.Revoke(ctx, lease.ID) // or else it expires
	}()
	key := m.Root + defragmentKey
	taken, err := m.Client.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", 0)).
		Then(clientv3.OpPut(key, "", clientv3.WithLease(lease.ID))).Commit()
	if err != nil || !taken.Succeeded {
		return err
	}
	return m.defragment(ctx, due)
}

// defragment asks each member how it stands just before its turn, since another node may have done it.
func (m *maintenance) defragment(ctx context.Context, due func(memberStatus) bool) error {
	for _, member := range m.members {
		asking, cancel := context.WithTimeout(ctx, changeTimeout)
		status, err := member.Status(asking, "")
		cancel()
		if err != nil || !due(memberStatus{status, member}) {
			continue
		}
		if _, err := member.Defragment(ctx, ""); err != nil {
			return fmt.Errorf("defragmenting member %x: %w", status.Header.MemberId, err)
		}
		m.Logger.Info("defragmented a metadata member", "member", fmt.Sprintf("%x", status.Header.MemberId), "size_before", status.DbSize)
	}
	return nil
}

// disarm ends the NOSPACE alarm, after defragmenting each member whose file has reached the limit. It takes no lock:
// none can be written, and the store takes no writes that defragmenting could hold up.
func (m *maintenance) disarm(ctx context.Context, limit int64) error {
	ctx, cancel := context.WithTimeout(ctx, maintenanceTimeout)
	defer cancel()
	defragmenting := m.defragment(ctx, func(member memberStatus) bool { return member.DbSize >= limit })
	for _, member := range m.statuses(ctx) {
		if member.DbSizeQuota > 0 && member.DbSize >= member.DbSizeQuota-member.DbSizeQuota/50 {
			return errors.Join(defragmenting, fmt.Errorf("member %x still takes %d of its %d bytes: raise its --quota-backend-bytes",
				member.Header.MemberId, member.DbSize, member.DbSizeQuota))
		}
	}
	ctx, cancel = context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	raised, err := m.Client.AlarmList(ctx)
	if err != nil {
		return fmt.Errorf("listing the alarms: %w", err)
	}
	for _, alarm := range raised.Alarms {
		if alarm.Alarm != etcdserverpb.AlarmType_NOSPACE {
			continue
		}
		if _, err := m.Client.AlarmDisarm(ctx, (*clientv3.AlarmMember)(alarm)); err != nil {
			return fmt.Errorf("disarming the alarm: %w", err)
		}
	}
	return defragmenting
}

// MaintenanceService is for a SpaceManager. etcd's maintenance calls panic on a member that has closed its database,
// which it does before its node stops serving. So only a node that guards against that offers this service.
const MaintenanceService = "metadata-maintenance"

var errStopping = errors.New("the metadata member is stopping")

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
