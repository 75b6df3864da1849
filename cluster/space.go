package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/geminga-mq/geminga/cluster/internal/etcd"
)

const (
	defaultQuota = 8 << 30
	// recordOverhead is about what etcd stores with each key and value.
	recordOverhead = 256
)

// ErrFull refuses what would add to a store that is near its quota. It lasts until something is deleted, or the quota is raised.
var ErrFull = errors.New("the region's metadata store is full")

// Usage is how much of its quota the store takes.
type Usage = etcd.Usage

func (m Metadata) quota() int64 { return cmp.Or(m.Quota, defaultQuota) }

// startSpaceManager starts looking after the store's size. That comes before any write, which a store with an alarm would refuse.
func (n *Node) startSpaceManager(ctx context.Context, m Metadata, peers []etcd.Peer) (err error) {
	opts := etcd.SpaceOptions{
		Client: n.store.client, External: len(m.URLs) > 0,
		Regions: regionsPrefix, Root: n.store.root, Quota: m.quota(), Logger: n.logger,
	}
	others := slices.DeleteFunc(slices.Clone(peers), func(peer etcd.Peer) bool { return peer.Name == n.self.Name })
	opts.Embedded = !opts.External && len(others) < len(peers)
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
