package etcd

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	measureInterval = time.Second
	// A full store is compacted again and again, to find what has been deleted. That ends other
	// users' watches and lists, so it is done less often to one that is shared.
	fullPause, sharedFullPause = 2 * time.Second, time.Minute
	// alarmPause is between attempts to end an alarm, each of which defragments.
	alarmPause = 10 * time.Second
	// historyRetention is how long an old revision is kept while there is room for it.
	historyRetention = 5 * time.Minute
	// A member serves nothing while it is defragmented, for a time that grows with what it holds.
	// Up to quickDefragment that is too short to notice, so it is done for as little gain as worthDefragment.
	quickDefragment, worthDefragment = 32 << 20, 64 << 20
	defragmentRetryPause             = time.Minute
)

// Usage is how much of its quota the store takes. The sizes are zero while no member tells them, unless it is full.
type Usage struct {
	// Size is that of the largest member's file, and InUse what records and their history take of it.
	Size, InUse, Quota int64
	// Full says that compaction did not make enough room.
	Full bool
	// Alarm says that etcd has raised NOSPACE, and refuses every put.
	Alarm bool
	// LastError is why the last attempt to make room failed.
	LastError error
}

// Limit is where the store counts as full. The rest of the quota is for the writes that must go on.
func (u Usage) Limit() int64 { return u.Quota / 4 * 3 }

// ResumeBelow is where a full store has room again.
func (u Usage) ResumeBelow() int64 { return u.Quota / 10 * 7 }

type SpaceOptions struct {
	Client *clientv3.Client
	// Embedded says that Client calls a member in this process. Remote, if set, has the endpoints of all the others.
	Embedded bool
	Remote   *clientv3.Client
	// External says that somebody else runs the store: it may have other users, and may never compact itself.
	External bool
	// Regions is the prefix of all regions' keys, and Root that of this one's.
	Regions, Root string
	Quota         int64
	Logger        *slog.Logger
}

// SpaceManager keeps the store within its quota: it compacts, defragments and disarms the NOSPACE alarm.
// Every node runs one. Each step is harmless to repeat, so there is no leader, whose election would need a put.
type SpaceManager struct {
	SpaceOptions
	members  []clientv3.Maintenance // each reaches one, whatever endpoint it is given
	tasks    *tasks.Group
	wake     chan struct{}
	written  atomic.Int64 // by this node, since the last measurement
	usage    atomic.Pointer[Usage]
	measured tasks.Broadcast // when usage is replaced

	// The rest belongs to the goroutine that runs check.
	lowest                         int64 // in use, since the last compaction
	nextCompaction, nextDefragment time.Time
	historyRetention               time.Duration
	sampledAt                      time.Time
	sampledRevision                int64
}

// StartSpaceManager starts looking after a store, which need not answer yet.
func StartSpaceManager(ctx context.Context, opts SpaceOptions) (*SpaceManager, error) {
	s, err := newSpaceManager(opts)
	if err != nil {
		return nil, err
	}
	s.measure(ctx) // so that a node which starts on a full store knows it from its first request
	s.tasks.NowAndEvery(10*time.Millisecond, func(ctx context.Context) {
		s.check(ctx)
		tasks.AwaitAtMost(ctx, s.wake, measureInterval)
	})
	return s, nil
}

func newSpaceManager(opts SpaceOptions) (*SpaceManager, error) {
	s := &SpaceManager{SpaceOptions: opts, tasks: tasks.NewGroup(), historyRetention: historyRetention, wake: make(chan struct{}, 1)}
	s.usage.Store(&Usage{})
	if s.Embedded {
		s.members = append(s.members, s.Client.Maintenance)
	}
	if s.Remote == nil {
		return s, nil
	}
	for _, endpoint := range s.Remote.Endpoints() {
		conn, err := s.Remote.Dial(endpoint)
		if err != nil {
			s.Close()
			return nil, fmt.Errorf("dialling the metadata member at %s: %w", endpoint, err)
		}
		context.AfterFunc(s.tasks.Context(), func() { _ = conn.Close() })
		// Without the client's own options, a call to a member that is down fails at once.
		s.members = append(s.members, clientv3.NewMaintenanceFromMaintenanceClient(etcdserverpb.NewMaintenanceClient(conn), nil))
	}
	return s, nil
}

// Close waits for a compaction or defragmentation of this node's member that is under way.
func (s *SpaceManager) Close() { s.tasks.Stop() }

func (s *SpaceManager) Usage() Usage { return *s.usage.Load() }

// UsageAfterCompaction is Usage for a write that can wait. If the store has reached its limit, it waits
// for compaction to show whether that was only history.
func (s *SpaceManager) UsageAfterCompaction(ctx context.Context) (Usage, error) {
	for {
		measured := s.measured.Next()
		usage := s.Usage()
		if usage.Full || (!usage.Alarm && (usage.Quota == 0 || usage.InUse+s.written.Load() < usage.Limit())) {
			return usage, nil
		}
		s.Wake()
		if !tasks.Await(ctx, measured) {
			return usage, ctx.Err()
		}
	}
}

// RecordWrite counts a write, so that a burst of them does not outrun the measurements.
func (s *SpaceManager) RecordWrite(bytes int) {
	if quota := s.Usage().Quota; s.written.Add(int64(bytes)) > quota/32 && quota > 0 {
		s.Wake()
	}
}

// Wake has the store measured at once.
func (s *SpaceManager) Wake() { tasks.Signal(s.wake) }

func (s *SpaceManager) check(ctx context.Context) {
	members := s.measure(ctx)
	usage := s.Usage()
	s.expireHistory(ctx, usage)
	if len(members) == 0 {
		return
	}
	if usage.Alarm || usage.InUse >= usage.Limit() || usage.Full {
		if !usage.Full || time.Now().After(s.nextCompaction) {
			members = s.reclaim(ctx, usage)
		}
	} else if usage.InUse-s.lowest >= usage.Quota/8 {
		s.lowest = usage.InUse
		if !s.hasOtherUsers(ctx) {
			s.warnOnError(ctx, "the metadata store cannot be compacted", s.compactAll(ctx))
			members = s.measure(ctx)
		}
	}
	s.defragment(ctx, members)
}

func (s *SpaceManager) measure(ctx context.Context) []memberStatus {
	written := s.written.Load()
	members := s.statuses(ctx)
	before := s.Usage()
	usage := Usage{Full: before.Full, LastError: before.LastError}
	if len(members) == 0 && before.Full {
		usage = before // a refusal keeps its figures
	} else if len(members) > 0 {
		usage.InUse, usage.Quota = members[0].DbSizeInUse, s.Quota
		for _, member := range members {
			// All hold the same records. One that shows more has yet to finish a compaction.
			usage.Size = max(usage.Size, member.DbSize)
			usage.InUse = min(usage.InUse, member.DbSizeInUse)
			usage.Alarm = usage.Alarm || member.alarmed()
			if member.DbSizeQuota > 0 {
				usage.Quota = min(usage.Quota, member.DbSizeQuota)
			}
		}
		s.lowest = min(s.lowest, usage.InUse)
		if found, err := s.readFullKey(ctx, statusTimeout); err == nil {
			marked := len(found.Kvs) > 0
			usage.Full = (usage.Alarm && before.Full) || (marked && usage.InUse >= usage.ResumeBelow())
			if marked && !usage.Full {
				_ = s.markFull(ctx, false) // the next measurement tries again
			}
		}
	}
	s.publish(usage)
	s.written.Add(-written)
	return members
}

func (s *SpaceManager) publish(usage Usage) {
	before := s.usage.Swap(&usage)
	if usage.Full && !before.Full {
		s.Logger.Error("the metadata store is full", "in_use", usage.InUse, "quota", usage.Quota, "alarm", usage.Alarm)
	} else if !usage.Full && before.Full {
		s.Logger.Info("the metadata store has room again", "in_use", usage.InUse, "quota", usage.Quota)
	}
	s.measured.Notify()
}

// reclaim drops all history of a store that has reached its limit. If that is not enough, it is full.
// Writes that can wait are held meanwhile, so what is left is not history that they have added since.
func (s *SpaceManager) reclaim(ctx context.Context, before Usage) []memberStatus {
	began := time.Now()
	lastErr := s.compactAll(ctx)
	refused := errors.Is(lastErr, rpctypes.ErrPermissionDenied)
	if lastErr != nil && !refused && !before.Alarm {
		s.warnOnError(ctx, "the metadata store cannot be compacted", lastErr)
		tasks.Sleep(ctx, measureInterval)
		return nil
	}
	if before.Alarm {
		s.Logger.Warn("the metadata store has run out of space, and is being compacted and defragmented")
		lastErr = errors.Join(lastErr, s.disarm(ctx, before.Limit()))
	}
	s.warnOnError(ctx, "no room can be made in the metadata store", lastErr)
	members := s.measure(ctx)
	usage := s.Usage()
	s.lowest, usage.LastError = usage.InUse, lastErr
	if usage.Alarm {
		usage.Full = true
	} else if !usage.Full && len(members) > 0 && usage.InUse >= usage.Limit() {
		usage.Full = true
		s.warnOnError(ctx, "the other nodes cannot be told that the metadata store is full", s.markFull(ctx, true))
	}
	s.publish(usage)

	// Compaction ends the lists that are under way, so they are left time to finish.
	pause := max(fullPause, 4*time.Since(began))
	if usage.Alarm {
		pause = max(pause, alarmPause)
	} else if usage.Full && s.hasOtherUsers(ctx) {
		pause = max(pause, sharedFullPause)
	}
	s.nextCompaction = time.Now().Add(pause)
	return members
}

// expireHistory does for an external store what an embedded member does itself. Compaction is of the whole
// store, so one that has other users keeps its history until that takes half of the quota.
func (s *SpaceManager) expireHistory(ctx context.Context, usage Usage) {
	if !s.External || time.Since(s.sampledAt) < s.historyRetention {
		return
	}
	now, err := s.readFullKey(ctx, changeTimeout)
	if err != nil {
		return
	}
	if s.sampledRevision > 0 && (2*usage.InUse > usage.Quota || !s.hasOtherUsers(ctx)) {
		s.warnOnError(ctx, "the external etcd cannot be compacted", s.compact(ctx, s.sampledRevision))
	}
	s.sampledAt, s.sampledRevision = time.Now(), now.Header.Revision
}

// defragment gives back the disk that compaction has freed, while all members are there to stand in for each other.
func (s *SpaceManager) defragment(ctx context.Context, members []memberStatus) {
	usage := s.Usage()
	if usage.Alarm || len(members) < len(s.members) || time.Now().Before(s.nextDefragment) {
		return
	}
	due := func(member memberStatus) bool {
		free := member.DbSize - member.DbSizeInUse
		return (member.DbSize >= usage.Limit() && free >= usage.Quota/8) ||
			(free >= worthDefragment && member.DbSizeInUse <= quickDefragment && !s.hasOtherUsers(ctx))
	}
	if err := s.defragmentUnderLock(ctx, members, due); err != nil {
		s.warnOnError(ctx, "the metadata store cannot be defragmented", err)
		s.nextDefragment = time.Now().Add(defragmentRetryPause)
	}
}

func (s *SpaceManager) warnOnError(ctx context.Context, message string, err error) {
	if err != nil && ctx.Err() == nil {
		s.Logger.Warn(message, "error", err)
	}
}

const (
	// fullKey is there while the store is full, so that all nodes agree, and still do after a restart.
	fullKey = "space/full"
	// defragmentKey is held, under a lease, by the node that defragments the members.
	defragmentKey = "space/defragmenting"

	statusTimeout = time.Second
	// maintenanceTimeout allows for a member that reads or rewrites a file of many gigabytes.
	maintenanceTimeout = 10 * time.Minute
)

type memberStatus struct {
	*clientv3.StatusResponse
	member clientv3.Maintenance
}

func (m memberStatus) alarmed() bool {
	return slices.ContainsFunc(m.Errors, func(text string) bool { return strings.Contains(text, etcdserverpb.AlarmType_NOSPACE.String()) })
}

// statuses leaves out the members that do not answer, or whose figures may be far behind.
func (s *SpaceManager) statuses(ctx context.Context) []memberStatus {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	all, _ := tasks.Map(s.members, func(member clientv3.Maintenance) (memberStatus, error) {
		status, err := member.Status(ctx, "")
		if err != nil || status.Leader == 0 || status.IsLearner {
			return memberStatus{}, err
		}
		return memberStatus{status, member}, nil
	})
	return slices.DeleteFunc(all, func(status memberStatus) bool { return status.member == nil })
}

// readFullKey also gives the store's revision.
func (s *SpaceManager) readFullKey(ctx context.Context, timeout time.Duration) (*clientv3.GetResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return s.Client.Get(ctx, s.Root+fullKey)
}

// hasOtherUsers reports whether the store has, or may have, keys that are no region's.
func (s *SpaceManager) hasOtherUsers(ctx context.Context) bool {
	if !s.External {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	for _, outside := range [][2]string{{"\x00", s.Regions}, {clientv3.GetPrefixRangeEnd(s.Regions), "\x00"}} {
		if found, err := s.Client.Get(ctx, outside[0], clientv3.WithRange(outside[1]), clientv3.WithCountOnly()); err != nil || found.Count > 0 {
			return true
		}
	}
	return false
}

// compact returns once the history before a revision is gone, even if another node asked first.
func (s *SpaceManager) compact(ctx context.Context, revision int64) error {
	ctx, cancel := context.WithTimeout(ctx, maintenanceTimeout)
	defer cancel()
	if _, err := s.Client.Compact(ctx, revision, clientv3.WithCompactPhysical()); !errors.Is(err, rpctypes.ErrCompacted) {
		return err
	}
	return nil
}

// compactAll drops all history, and returns once a member's status shows it.
func (s *SpaceManager) compactAll(ctx context.Context) error {
	now, err := s.readFullKey(ctx, changeTimeout)
	if err == nil {
		err = s.compact(ctx, now.Header.Revision)
	}
	if err != nil {
		return err
	}
	// A member counts freed pages only two commits later, which an idle one never makes.
	// Revoking a lease forces a commit, and adds no revision.
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	for range 3 {
		lease, err := s.Client.Grant(ctx, int64(time.Minute.Seconds()))
		if err == nil {
			_, err = s.Client.Revoke(ctx, lease.ID)
		}
		if errors.Is(err, rpctypes.ErrNoSpace) {
			break // defragmenting will count them
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (s *SpaceManager) markFull(ctx context.Context, full bool) error {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	write := clientv3.OpDelete(s.Root + fullKey)
	if full {
		write = clientv3.OpPut(s.Root+fullKey, "")
	}
	_, err := s.Client.Txn(ctx).Then(write).Commit()
	return err
}

// defragmentUnderLock does the members that are due, one after another, unless another node is at it.
func (s *SpaceManager) defragmentUnderLock(ctx context.Context, members []memberStatus, due func(memberStatus) bool) error {
	if !slices.ContainsFunc(members, due) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, maintenanceTimeout)
	defer cancel()
	lease, err := s.Client.Grant(ctx, int64(maintenanceTimeout.Seconds()))
	if err != nil {
		return err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopTimeout)
		defer cancel()
		_, _ = s.Client.Revoke(ctx, lease.ID) // or else it expires
	}()
	key := s.Root + defragmentKey
	taken, err := s.Client.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", 0)).
		Then(clientv3.OpPut(key, "", clientv3.WithLease(lease.ID))).Commit()
	if err != nil || !taken.Succeeded {
		return err
	}
	return s.defragmentEach(ctx, due)
}

// defragmentEach asks each member how it stands just before its turn, since another node may have done it.
func (s *SpaceManager) defragmentEach(ctx context.Context, due func(memberStatus) bool) error {
	for _, member := range s.members {
		asking, cancel := context.WithTimeout(ctx, changeTimeout)
		status, err := member.Status(asking, "")
		cancel()
		if err != nil || !due(memberStatus{status, member}) {
			continue
		}
		if _, err := member.Defragment(ctx, ""); err != nil {
			return fmt.Errorf("defragmenting member %x: %w", status.Header.MemberId, err)
		}
		s.Logger.Info("defragmented a metadata member", "member", fmt.Sprintf("%x", status.Header.MemberId), "size_before", status.DbSize)
	}
	return nil
}

// disarm ends the NOSPACE alarm, after defragmenting each member whose file has reached the limit. It takes no lock:
// none can be written, and the store takes no writes that defragmenting could hold up.
func (s *SpaceManager) disarm(ctx context.Context, limit int64) error {
	ctx, cancel := context.WithTimeout(ctx, maintenanceTimeout)
	defer cancel()
	defragmenting := s.defragmentEach(ctx, func(member memberStatus) bool { return member.DbSize >= limit })
	for _, member := range s.statuses(ctx) {
		if member.DbSizeQuota > 0 && member.DbSize >= member.DbSizeQuota-member.DbSizeQuota/50 {
			return errors.Join(defragmenting, fmt.Errorf("member %x still takes %d of its %d bytes: raise its --quota-backend-bytes",
				member.Header.MemberId, member.DbSize, member.DbSizeQuota))
		}
	}
	ctx, cancel = context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	raised, err := s.Client.AlarmList(ctx)
	if err != nil {
		return fmt.Errorf("listing the alarms: %w", err)
	}
	for _, alarm := range raised.Alarms {
		if alarm.Alarm != etcdserverpb.AlarmType_NOSPACE {
			continue
		}
		if _, err := s.Client.AlarmDisarm(ctx, (*clientv3.AlarmMember)(alarm)); err != nil {
			return fmt.Errorf("disarming the alarm: %w", err)
		}
	}
	return defragmenting
}
