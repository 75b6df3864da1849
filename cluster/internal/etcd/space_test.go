package etcd

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/geminga-mq/geminga/cluster/internal/port"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startAlone(t *testing.T, dir string) *Member {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	logger, self := slog.New(slog.DiscardHandler), Peer{Name: "one", Address: listener.Addr().String()}
	p := port.Open(listener, "test", self.Name, nil, logger)
	t.Cleanup(p.Close)
	m, err := Start(t.Context(), Options{Dir: dir, Region: "test", Self: self, Peers: []Peer{self}, Port: p, Logger: logger})
	must(t, err)
	return m
}

// spaceOf returns a Space that does nothing until it is told to check.
func spaceOf(t *testing.T, m *Member, external bool) *SpaceManager {
	t.Helper()
	s, err := newSpaceManager(SpaceOptions{
		Client: m.Client, Embedded: true, External: external, Regions: "/geminga/", Root: "/geminga/test/",
		Quota: 8 << 20, Logger: slog.New(slog.DiscardHandler),
	})
	must(t, err)
	t.Cleanup(s.Close)
	return s
}

// rewrite puts 256 KiB so many times, and returns the first revision.
func rewrite(t *testing.T, m *Member, key string, times int) (first int64) {
	t.Helper()
	for i := range times {
		reply, err := m.Client.Put(t.Context(), key, strings.Repeat("x", 256<<10))
		must(t, err)
		if i == 0 {
			first = reply.Header.Revision
		}
	}
	m.server.Load().Server.Backend().ForceCommit()
	return first
}

func compacted(t *testing.T, m *Member, revision int64) bool {
	t.Helper()
	_, err := m.Client.Get(t.Context(), "any", clientv3.WithRev(revision))
	if !errors.Is(err, rpctypes.ErrCompacted) {
		must(t, err)
	}
	return err != nil
}

func TestAlarmInAMembersFolderIsDisarmed(t *testing.T) {
	dir := t.TempDir()
	m := startAlone(t, dir)
	rewrite(t, m, "/geminga/test/key", 40)
	server := m.server.Load().Server
	_, err := server.Alarm(t.Context(), &etcdserverpb.AlarmRequest{
		MemberID: uint64(server.MemberID()), Action: etcdserverpb.AlarmRequest_ACTIVATE, Alarm: etcdserverpb.AlarmType_NOSPACE,
	})
	must(t, err)
	m.Close()

	m = startAlone(t, dir)
	defer m.Close()
	if _, err := m.Client.Put(t.Context(), "key", ""); !errors.Is(err, rpctypes.ErrNoSpace) {
		t.Fatalf("the alarm did not outlast the restart: %v", err)
	}
	s := spaceOf(t, m, false)
	s.check(t.Context())
	if usage := s.Usage(); usage.Alarm || usage.Full || usage.Size > 2<<20 {
		t.Errorf("the store is left at %+v", usage)
	}
	rewrite(t, m, "/geminga/test/key", 1)
}

func TestHistoryAloneDoesNotFillAnIdleStore(t *testing.T) {
	m := startAlone(t, t.TempDir())
	defer m.Close()
	rewrite(t, m, "/geminga/test/key", 40)
	s := spaceOf(t, m, false)
	s.check(t.Context())
	if usage := s.Usage(); usage.Full || usage.InUse > 2<<20 {
		t.Errorf("after compaction it is at %+v", usage)
	}
	s.check(t.Context())
	if usage := s.Usage(); usage.Size > 2<<20 {
		t.Errorf("it was not defragmented: %+v", usage)
	}
}

func TestExternalStoreKeepsHistoryOnlyForOtherUsersAndWhileThereIsRoom(t *testing.T) {
	for name, c := range map[string]struct {
		key       string
		writes    int
		compacted bool
	}{
		"ours alone":         {"/geminga/other-region/key", 2, true},
		"shared":             {"/registry/key", 8, false},
		"shared, key before": {"/apisix/key", 8, false},
		"shared, half full":  {"/registry/key", 18, true},
	} {
		t.Run(name, func(t *testing.T) {
			m := startAlone(t, t.TempDir())
			defer m.Close()
			old := rewrite(t, m, c.key, c.writes)
			s := spaceOf(t, m, true)
			s.lowest = s.Quota // so that only age and the quota count, not growth
			s.check(t.Context())
			if compacted(t, m, old) {
				t.Fatal("history was dropped before its time")
			}
			reply, err := m.Client.Put(t.Context(), c.key, "")
			must(t, err)
			recent := reply.Header.Revision
			s.historyRetention = 0
			s.check(t.Context())
			if compacted(t, m, old) != c.compacted || compacted(t, m, recent-1) {
				t.Errorf("old history is gone: %v; recent history is gone: %v", compacted(t, m, old), compacted(t, m, recent-1))
			}
		})
	}
}

func TestStatusOfAMemberThatHasStoppedIsAnError(t *testing.T) {
	m := startAlone(t, t.TempDir())
	defer m.Close()
	remote, err := DialMembers(m.opts.Port, m.opts.Peers, MaintenanceService, m.opts.Logger)
	must(t, err)
	defer remote.Close()
	calls, err := newSpaceManager(SpaceOptions{Client: m.Client, Embedded: true, Remote: remote})
	must(t, err)
	defer calls.Close()
	for _, stopped := range []bool{false, true} {
		for i, member := range calls.members {
			if _, err := member.Status(t.Context(), ""); (err != nil) != stopped {
				t.Errorf("stopped: %v; by way %d: %v", stopped, i, err)
			}
		}
		m.server.Load().Server.Stop()
	}
}

// slowMember counts how many members are being defragmented at once, and lets other nodes try meanwhile.
type slowMember struct {
	clientv3.Maintenance
	busy, done *atomic.Int64
	meanwhile  func()
}

func (m slowMember) Defragment(ctx context.Context, endpoint string) (*clientv3.DefragmentResponse, error) {
	if m.busy.Add(1) > 1 {
		return nil, errors.New("two members are being defragmented at once")
	}
	defer m.busy.Add(-1)
	m.meanwhile()
	m.done.Add(1)
	return m.Maintenance.Defragment(ctx, endpoint)
}

func TestMembersAreDefragmentedOneAtATime(t *testing.T) {
	m := startAlone(t, t.TempDir())
	defer m.Close()
	var busy, done atomic.Int64
	first, second := spaceOf(t, m, false), spaceOf(t, m, false)
	run := func(node *SpaceManager) {
		must(t, node.defragmentUnderLock(t.Context(), node.statuses(t.Context()), func(memberStatus) bool { return true }))
	}
	var once sync.Once
	member := slowMember{m.Client.Maintenance, &busy, &done, func() { once.Do(func() { run(second) }) }}
	first.members = []clientv3.Maintenance{member, member, member}
	second.members = first.members
	run(first)
	if done.Load() != 3 {
		t.Errorf("%d of 3 were done in the first node's turn", done.Load())
	}
	run(second)
	if done.Load() != 6 {
		t.Errorf("the second node got no turn after it: %d were done", done.Load())
	}
}
