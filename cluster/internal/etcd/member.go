// Package etcd gives a node its way to the region's metadata: a member embedded in it, the members in other nodes, or
// an etcd that somebody else runs.
//
// [Member] is an embedded member. [DialMembers] and [Dial] return clients for the other two cases. [SpaceManager] keeps
// the store within its quota.
//
// A member that has lost data never returns to Raft under its old id, since it would have forgotten its votes. It is
// replaced by a new member (join.go).
package etcd

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/etcdhttp"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3rpc"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"

	"github.com/geminga-mq/geminga/cluster/internal/port"
	"github.com/geminga-mq/geminga/internal/certs"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
)

const (
	// ClientService is etcd's API, for the nodes that embed no member.
	ClientService = "metadata"
	// A stopping etcd waits many seconds on a peer that is silent, or is stopping
	// too. It is left to that after stopTimeout: what it has acknowledged is on disk.
	stopTimeout = 2 * time.Second
	// etcd runs on while it tries to pass on the leadership, and ends the process if its folder goes meanwhile.
	// So it is stopped without that after transferTimeout, before the folder is given up.
	transferTimeout = time.Second
)

func init() {
	// etcd allocates two segments ahead, at 64 MB each by default: far more
	// than a store that holds no messages needs.
	wal.SegmentSizeBytes = 8 << 20
}

// Peer is a node that embeds a member.
type Peer struct{ Name, Address string }

type Options struct {
	Dir    string
	Region string
	Self   Peer
	// Peers are all the members that the region is configured to have, Self among them.
	Peers    []Peer
	Port     *port.Port
	Identity *certs.Identity // the port's; nil without TLS
	Logger   *slog.Logger
	Quota    int64
	// Outdated says that Dir is an older copy, whose member must not return to Raft.
	Outdated bool
}

type Member struct {
	Client *clientv3.Client

	opts    Options
	blank   atomic.Bool // it has no data, and has not decided how to start
	ready   atomic.Bool // it serves, and the store has its present address
	server  atomic.Pointer[embed.Etcd]
	logLost chan struct{}
	tasks   *tasks.Group

	maintaining sync.RWMutex
	closing     bool
}

// Start returns once the member can serve, which takes a majority of the members.
func Start(ctx context.Context, opts Options) (*Member, error) {
	m := &Member{opts: opts, tasks: tasks.NewGroup(), logLost: make(chan struct{})}
	if err := m.start(ctx); err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

func (m *Member) start(ctx context.Context) error {
	blank, err := clearIfBlank(m.opts.Dir)
	if err != nil {
		return err
	}
	m.blank.Store(blank)
	m.serveJoins()
	config := m.configure()
	if err := m.secure(config); err != nil {
		return err
	}
	if err := m.join(ctx, config); err != nil {
		return err
	}
	server, err := embed.StartEtcd(config)
	if err != nil {
		return fmt.Errorf("opening the metadata in %s: %w", m.opts.Dir, err)
	}
	m.Client = v3client.New(server.Server)
	m.Client.Maintenance = localMaintenance{m.Client.Maintenance, m}
	m.server.Store(server)
	if err := m.checkScheme(server); err != nil {
		return err
	}
	m.serve(server)
	m.tasks.Go(func(ctx context.Context) { campaignIfAlone(ctx, server.Server) })

	for warnings := time.Tick(warnInterval); ; {
		select {
		case <-server.Server.ReadyNotify():
			if err := m.updateAddress(ctx, server); err != nil {
				return err
			}
			m.ready.Store(true)
			return m.awaitPromotion(ctx, server.Server)
		case <-m.logLost:
			return ErrLogLost
		case <-warnings:
			m.opts.Logger.Warn("waiting for a majority of the region's metadata members")
		case <-server.Server.StopNotify():
			return errors.New("the metadata store stopped as it started; if this node was replaced, empty its data folder")
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (m *Member) configure() *embed.Config {
	config := embed.NewConfig()
	config.Name, config.Dir = m.opts.Self.Name, m.opts.Dir
	// The node's own port carries all of it, so etcd listens on nothing.
	config.ListenPeerUrls, config.ListenClientUrls = nil, nil
	config.AdvertisePeerUrls = []url.URL{{Scheme: m.scheme(), Host: m.opts.Self.Address}}
	config.AdvertiseClientUrls = config.AdvertisePeerUrls
	config.InitialCluster = m.initialCluster(m.opts.Peers)
	config.TickMs, config.ElectionMs = 50, 500
	// The check has a wiped node wait five seconds, and a change needs a majority anyway.
	config.StrictReconfigCheck = false
	config.AutoCompactionMode, config.AutoCompactionRetention = embed.CompactorModePeriodic, "5m"
	// At its own quota etcd refuses every put, and a delete, a takeover and a start each need one.
	// So it has none, and the nodes refuse what the region can do without.
	config.QuotaBackendBytes = -1
	config.BootstrapDefragThresholdMegabytes = uint(max(m.opts.Quota/8, worthDefragment) >> 20)
	config.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zapLogger(m.opts.Logger).WithOptions(zap.WithPanicHook(panicHook{m})))
	return config
}

func (m *Member) initialCluster(peers []Peer) string {
	pairs := make([]string, len(peers))
	for i, peer := range peers {
		pairs[i] = peer.Name + "=" + m.url(peer)
	}
	return strings.Join(pairs, ",")
}

// serve answers the other members, and the nodes that embed none.
func (m *Member) serve(server *embed.Etcd) {
	members := &http.Server{
		Handler:           etcdhttp.NewPeerHandler(server.GetLogger(), server.Server),
		ReadHeaderTimeout: 5 * time.Second,
		IdleTimeout:       time.Minute,
		ErrorLog:          slog.NewLogLogger(m.opts.Logger.Handler(), slog.LevelDebug),
	}
	clients := v3rpc.Server(server.Server, nil, m.interceptMaintenance,
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}))
	forMembers, forClients := m.opts.Port.Listen(port.Plain), m.opts.Port.Listen(ClientService)
	m.tasks.Go(func(context.Context) { _ = members.Serve(forMembers) })
	m.tasks.Go(func(context.Context) { _ = clients.Serve(forClients) })
	forMaintenance := m.opts.Port.Listen(MaintenanceService)
	m.tasks.Go(func(context.Context) { _ = clients.Serve(forMaintenance) })
	m.tasks.OnStop(clients.Stop, func() { _ = members.Close() })
}

// updateAddress tells the other members if this one has moved. Raft drops such a change in silence while an earlier
// one has yet to be applied, as may be so just after a start, so it is proposed again until it shows.
func (m *Member) updateAddress(ctx context.Context, server *embed.Etcd) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	id, want := server.Server.MemberID(), []string{m.url(m.opts.Self)}
	for {
		if self := server.Server.Cluster().Member(id); self == nil || slices.Equal(self.PeerURLs, want) {
			return nil
		}
		attempt, cancelAttempt := context.WithTimeout(ctx, time.Second)
		_, err := m.Client.MemberUpdate(attempt, uint64(id), want)
		timedOut := attempt.Err() != nil
		cancelAttempt()
		if err == nil {
			return nil
		}
		if !timedOut || ctx.Err() != nil {
			return fmt.Errorf("recording this node's new address: %w", err)
		}
	}
}

// Wait returns why the member has failed, which may be ErrLogLost, or nil once ctx has ended.
func (m *Member) Wait(ctx context.Context) error {
	select {
	case <-m.server.Load().Server.StopNotify():
		return errors.New("this node's metadata member has stopped; if another has replaced it, empty this node's data folder")
	case <-m.logLost:
		return ErrLogLost
	case <-ctx.Done():
		return nil
	}
}

// Close stops the member, passing on the leadership first if it has it.
func (m *Member) Close() {
	if server := m.server.Load(); server != nil {
		_ = m.Client.Close()
		closed := make(chan struct{})
		go func() {
			defer close(closed)
			m.maintaining.Lock() // waits for the calls under way
			m.closing = true
			m.maintaining.Unlock()
			defer time.AfterFunc(transferTimeout, server.Server.HardStop).Stop()
			server.Close()
		}()
		tasks.AwaitAtMost(context.Background(), closed, stopTimeout)
	}
	m.tasks.Stop()
}

// Raft's connections come in through the node's port, but etcd dials them itself, and takes
// certificates only as files. It reads the key pair at each handshake, so it gets a copy that is
// always whole. It reads the authorities once.

func (m *Member) scheme() string {
	if m.opts.Identity != nil {
		return "https"
	}
	return "http"
}

func (m *Member) url(peer Peer) string { return m.scheme() + "://" + peer.Address }

func AddressOf(url string) string {
	_, address, _ := strings.Cut(url, "://")
	return address
}

// secure has etcd dial with this node's certificate, and accept only one of this region in answer.
func (m *Member) secure(config *embed.Config) error {
	if m.opts.Identity == nil {
		return nil
	}
	pairFile, caFile := filepath.Join(m.opts.Dir, "tls", "node.pem"), filepath.Join(m.opts.Dir, "tls", "ca.pem")
	var trusted []byte
	var first error
	stop := m.opts.Identity.Watch(func(keyPair, authorities []byte) {
		err := replaceFile(pairFile, keyPair)
		switch {
		case trusted == nil:
			trusted, first = authorities, errors.Join(err, replaceFile(caFile, authorities))
		case err != nil:
			m.opts.Logger.Error("the metadata member keeps its former certificate", "error", err)
		case len(m.opts.Peers) > 1 && !bytes.Equal(trusted, authorities):
			m.opts.Logger.Warn("the trusted authorities have changed; restart this metadata member before another gets a certificate from a new one")
		}
	})
	m.tasks.OnStop(stop, func() { _ = os.Remove(pairFile) })
	if first != nil {
		return fmt.Errorf("giving the metadata member its certificate: %w", first)
	}
	info := &config.PeerTLSInfo
	info.CertFile, info.KeyFile, info.TrustedCAFile = pairFile, pairFile, caFile
	info.ServerName, info.MinVersion = certs.RegionName(m.opts.Region), tls.VersionTLS13
	return nil
}

func replaceFile(path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return stored.ReplaceFile(path, ".new", bytes.NewReader(data))
}

// checkScheme refuses to turn TLS on or off in a region of several members. Their URLs are in Raft's
// log, and changing one takes a majority, which cannot form while they are wrong.
func (m *Member) checkScheme(server *embed.Etcd) error {
	for _, member := range server.Server.Cluster().Members() {
		if member.ID != server.Server.MemberID() && !strings.HasPrefix(member.PeerURLs[0], m.scheme()+"://") {
			founded := "with"
			if m.opts.Identity != nil {
				founded = "without"
			}
			return fmt.Errorf("region %s was founded %s TLS between its nodes, and a region of several metadata members cannot change that; "+
				"restore the tls settings, or make a new region and replicate to it", m.opts.Region, founded)
		}
	}
	return nil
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
