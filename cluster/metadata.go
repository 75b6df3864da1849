package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/geminga-mq/geminga/cluster/internal/etcd"
)

// Metadata says where a region keeps its metadata. If it is empty, this node does, alone.
type Metadata struct {
	// Members has the address of each node that embeds an etcd member, by name.
	Members map[string]string
	// URLs are those of an external etcd, which is then used instead.
	URLs []string
	// TLS is for its https URLs; nil trusts the system's authorities.
	TLS            *tls.Config
	User, Password string
	// Quota is the most that the store should hold, in bytes; 8 GiB if zero.
	Quota int64
	// HeartbeatFile is where the node keeps what shows a restore of the store or of its own folder; in Options.Dir if empty.
	HeartbeatFile string
	// AcceptRestore lets the node go on with a store that has gone back in time, at its first start with this value.
	AcceptRestore string
}

// embeddedIn reports whether a node has a member of the store.
func (m Metadata) embeddedIn(node string) bool {
	_, listed := m.Members[node]
	return len(m.URLs) == 0 && (listed || len(m.Members) == 0)
}

func (n *Node) connectStore(ctx context.Context, opts Options) (err error) {
	m := opts.Metadata
	var others []etcd.Peer
	for name, address := range m.Members {
		if name != n.self.Name {
			others = append(others, etcd.Peer{Name: name, Address: address})
		}
	}
	n.metadataAddresses = slices.Sorted(maps.Values(m.Members))
	if len(m.URLs) > 0 {
		n.metadataAddresses = m.URLs
	} else if len(m.Members) == 0 {
		n.metadataAddresses = []string{n.self.Address}
	}
	var client *clientv3.Client
	switch {
	case len(m.URLs) > 0:
		client, err = etcd.Dial(ctx, m.URLs, m.TLS, m.User, m.Password, n.logger)
	case m.embeddedIn(n.self.Name):
		client, err = n.embed(ctx, opts, others)
	default:
		client, err = etcd.DialMembers(n.port, others, etcd.ClientService, n.logger)
	}
	if err != nil {
		return err
	}
	n.closers = append(n.closers, func() { _ = client.Close() })
	if len(m.URLs) == 0 {
		n.followMetadataMembers(ctx, client, m)
	}
	n.store = &Store{
		client: client, root: rootOf(n.region), limiter: newCallLimiter(),
		cutOff: func() bool { return n.majorityGone() || n.Detached() },
	}
	n.store.rollback.onFound = n.fail
	return n.startSpaceManager(ctx, m, others)
}

func (n *Node) embed(ctx context.Context, opts Options, others []etcd.Peer) (*clientv3.Client, error) {
	outdated, err := n.memberOutdated(ctx, others)
	if err != nil {
		return nil, err
	}
	self := etcd.Peer{Name: n.self.Name, Address: n.self.Address}
	listed := etcd.Peer{Name: self.Name, Address: cmp.Or(opts.Metadata.Members[self.Name], self.Address)}
	member, err := etcd.Start(ctx, etcd.Options{
		Dir: opts.Dir, Region: n.region, Self: self, Peers: append([]etcd.Peer{listed}, others...), Port: n.port,
		Identity: opts.Identity, Logger: n.logger, Quota: opts.Metadata.quota(), Outdated: outdated,
	})
	if err != nil {
		return nil, n.heartbeat.noteLostLog(err)
	}
	n.closers = append(n.closers, member.Close)
	n.tasks.Go(func(ctx context.Context) {
		if err := member.Wait(ctx); err != nil {
			n.fail(n.heartbeat.noteLostLog(err))
		}
	})
	return member.Client, nil
}

// Detached reports whether this broker has been without the store for so long that it has let its bundles go.
func (n *Node) Detached() bool {
	self, _ := n.liveNode(n.self.Name)
	return self.Phase == phaseDetached
}

// majorityGone reports whether gossip has given up on so many metadata members that the store cannot answer.
func (n *Node) majorityGone() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	down := 0
	for _, name := range n.metadataMembers.Voters {
		if _, alive := n.alive[name]; !alive {
			down++
		}
	}
	return !n.started.IsZero() && 2*down > len(n.metadataMembers.Voters)
}

const listMembersInterval = time.Second

// MetadataMembers names the nodes that keep the region's metadata. Both lists are empty with an external etcd.
type MetadataMembers struct {
	Voters []string
	// Awaited are configured or admitted as members, and have no vote yet. The region cannot rely on them.
	Awaited []string
}

// MetadataAddresses returns the URLs of an external etcd, or else the addresses of the nodes that are configured to embed it.
func (n *Node) MetadataAddresses() []string { return n.metadataAddresses }

// MetadataMembers is at most a second old, while the store answers.
func (n *Node) MetadataMembers() MetadataMembers {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.metadataMembers
}

// followMetadataMembers goes by the store's own list, since a region may grow under a running node.
func (n *Node) followMetadataMembers(ctx context.Context, client *clientv3.Client, m Metadata) {
	dialled := !m.embeddedIn(n.self.Name)
	n.metadataMembers.Voters = slices.Sorted(maps.Keys(m.Members))
	refresh := func(ctx context.Context) {
		ctx, cancel := context.WithTimeout(ctx, listMembersInterval)
		defer cancel()
		listed, err := client.MemberList(ctx, clientv3.WithSerializable()) // which needs no majority
		if err != nil {
			return // whoever needs the store reports that
		}
		if dialled {
			etcd.AddEndpoints(client, listed.Members)
		}
		n.mu.Lock()
		defer n.mu.Unlock()
		n.metadataMembers = compareMembers(listed.Members, m.Members)
	}
	if !dialled {
		refresh(ctx)
	}
	n.tasks.Every(listMembersInterval, refresh)
}

func compareMembers(listed []*etcdserverpb.Member, configured map[string]string) (members MetadataMembers) {
	nameAt, awaited := map[string]string{}, map[string]bool{}
	for name, address := range configured {
		nameAt[address], awaited[name] = name, true
	}
	for _, member := range listed {
		address := etcd.AddressOf(member.PeerURLs[0])
		name := cmp.Or(member.Name, nameAt[address], address) // one that has never started has no name
		if member.IsLearner {
			awaited[name] = true
		} else {
			delete(awaited, name)
			members.Voters = append(members.Voters, name)
		}
	}
	slices.Sort(members.Voters)
	members.Awaited = slices.Sorted(maps.Keys(awaited))
	return members
}

const (
	defaultQuota = 8 << 30
	// recordOverhead is about what etcd stores with each key and value.
	recordOverhead = 256
)

// ErrFull refuses what would add to a store that is near its quota. It lasts until something is deleted, or the quota is raised.
var ErrFull = errors.New("the region's metadata store is full")

type Usage = etcd.Usage

func (m Metadata) quota() int64 { return cmp.Or(m.Quota, defaultQuota) }

// startSpaceManager starts looking after the store's size. That comes before any write, which a store with an alarm would refuse.
func (n *Node) startSpaceManager(ctx context.Context, m Metadata, others []etcd.Peer) (err error) {
	opts := etcd.SpaceOptions{
		Client: n.store.client, External: len(m.URLs) > 0, Embedded: m.embeddedIn(n.self.Name),
		Regions: regionsPrefix, Root: n.store.root, Quota: m.quota(), Logger: n.logger,
	}
	if opts.External {
		opts.Remote = n.store.client
	} else if len(others) > 0 {
		opts.Remote, err = etcd.DialMembers(n.port, others, etcd.MaintenanceService, n.logger)
		if err != nil {
			return err
		}
		n.closers = append(n.closers, func() { _ = opts.Remote.Close() })
	}
	n.store.space, err = etcd.StartSpaceManager(ctx, opts)
	if err == nil {
		n.closers = append(n.closers, n.store.space.Close)
	}
	return err
}

// Usage returns the store's size as last measured, which is about once a second.
func (s *Store) Usage() Usage { return s.space.Usage() }

// Full returns an ErrFull with its figures while the store is full, and otherwise nil. It does not wait.
func (s *Store) Full() error { return fullError(s.Usage()) }

// CheckRoom is for work that adds to the store and that the region can do without: a new topic, say.
// Commit itself refuses nothing, so that deletes, acks, rollover and takeover go on in a full store.
func (s *Store) CheckRoom(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 2*callTimeout)
	defer cancel()
	usage, err := s.space.UsageAfterCompaction(ctx)
	if err != nil {
		return fmt.Errorf("the region's metadata store is near its quota, and is still being compacted: %w", err)
	}
	return fullError(usage)
}

func fullError(u Usage) error {
	const mebibyte = 1 << 20
	var err error
	switch {
	case u.Alarm:
		err = fmt.Errorf("%w: etcd has raised its NOSPACE alarm, and takes no writes until room is made", ErrFull)
	case u.Full:
		err = fmt.Errorf("%w: it holds %.1f MiB of its quota of %.0f MiB; delete topics or namespaces until that is below %.1f MiB, or raise the quota (metadata.quota)",
			ErrFull, float64(u.InUse)/mebibyte, float64(u.Quota)/mebibyte, float64(u.ResumeBelow())/mebibyte)
	}
	if err != nil && u.LastError != nil {
		return fmt.Errorf("%w; making room failed: %w", err, u.LastError)
	}
	return err
}
