package etcd

import (
	"log/slog"
	"net"
	"testing"

	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"go.uber.org/zap"

	"github.com/geminga-mq/geminga/cluster/internal/port"
)

// The moment cannot be brought about in a running member, so a Raft of the test's own logs through that member's hook.
func TestACampaignJustAfterAStartDoesNotEndTheProcess(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)
	self, logger := Peer{Name: "only", Address: listener.Addr().String()}, slog.New(slog.DiscardHandler)
	between := port.Open(listener, "test", self.Name, nil, logger)
	defer between.Close()
	member, err := Start(t.Context(), Options{Dir: t.TempDir(), Region: "test", Self: self, Peers: []Peer{self}, Port: between, Logger: logger})
	must(err)
	defer member.Close()

	log, term := raft.NewMemoryStorage(), new(uint64(1))
	must(log.Append([]*raftpb.Entry{{Index: new(uint64(1)), Term: term}, {Index: new(uint64(2)), Term: term}}))
	must(log.SetHardState(&raftpb.HardState{Term: term, Commit: new(uint64(2))}))
	node, err := raft.NewRawNode(&raft.Config{
		ID: 1, ElectionTick: 10, HeartbeatTick: 1, MaxInflightMsgs: 1, MaxSizePerMsg: 1 << 20, Storage: log,
		Logger: etcdserver.NewRaftLoggerZap(zapLogger(logger).WithOptions(zap.WithPanicHook(panicHook{member}))),
	})
	must(err)
	node.ApplyConfChange(&raftpb.ConfChange{Type: raftpb.ConfChangeAddNode.Enum(), NodeId: new(uint64(1))})
	must(log.Compact(1))
	must(node.Campaign())
	if state := node.BasicStatus().RaftState; state != raft.StateCandidate {
		t.Errorf("it is in %v", state)
	}
}
