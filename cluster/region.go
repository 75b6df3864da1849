package cluster

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/version"
)

const (
	regionKey           = "region"
	regionCheckInterval = 2 * time.Second
)

// The version of this record is the region's. So a binary that lacks that version refuses to start, before it reads anything else.
var regionFormat = stored.Format{Name: "region's metadata", Version: version.Newest}

type regionRecord struct {
	ID       string `json:"id"`
	version  int
	revision int64
}

func (r regionRecord) FormatVersion() int { return r.version }

func decodeRegion(found Record) (record regionRecord, err error) {
	record.revision = found.Revision
	record.version, err = regionFormat.Decode(found.Value, &record)
	return record, err
}

func (n *Node) readRegion(ctx context.Context) (regionRecord, error) {
	found, err := n.store.Get(ctx, regionKey)
	if err != nil {
		return regionRecord{}, err
	}
	return decodeRegion(found)
}

// identifyRegion founds the region if it is new. Nodes start in any order, so it waits for the store.
func (n *Node) identifyRegion(ctx context.Context) error {
	founding := regionFormat.Marshal(regionRecord{ID: rand.Text(), version: version.Newest})
	err := tasks.Until(ctx, retryPause, n.logger, "waiting for the metadata store", func() (bool, error) {
		_, err := n.store.replace(ctx, regionKey, 0, founding)
		return err == nil || errors.Is(err, ErrConflict), err
	})
	if err != nil {
		return err
	}
	record, err := n.readRegion(ctx)
	if err != nil {
		return err
	}
	n.regionID = record.ID
	n.version.Store(int64(record.version))
	n.tasks.Every(regionCheckInterval, func(ctx context.Context) {
		_ = n.checkRegion(ctx) // Ownership.checkStore notices a silent store
	})
	return nil
}

// checkRegion reads the region's record again. It takes up a higher version, and stops the node on any other change.
func (n *Node) checkRegion(ctx context.Context) error {
	n.checkingRegion.Lock()
	defer n.checkingRegion.Unlock()
	found, err := n.store.Get(ctx, regionKey)
	if err != nil {
		return err
	}
	record, err := decodeRegion(found)
	switch known := n.RegionVersion(); {
	case found.Revision == 0, err == nil && (record.ID != n.regionID || record.version < known):
		// In a store that was emptied under a running node, every ledger would look deleted.
		err = fmt.Errorf("the metadata of region %s has been emptied or replaced", n.region)
	case err == nil && record.version > known:
		n.version.Store(int64(record.version))
		n.logger.Info("the region's upgrade is finalized", "version", record.version)
	}
	if err != nil {
		n.fail(err)
	}
	return err
}

// RegionVersion says which formats this node may write. It never falls, and costs no call.
func (n *Node) RegionVersion() int { return int(n.version.Load()) }

const (
	checkRegionMethod = "region.check"
	// firstRelease wrote no build into a node's record.
	firstRelease = "0.1.0"
)

// ErrOlderNodes refuses to raise a region's version while one of its nodes lacks the new one.
var ErrOlderNodes = errors.New("some nodes run an older release")

// Build is the binary that a node last started with.
type Build struct {
	Release string `json:"release,omitempty"`
	// MaxVersion is the highest region version that it has.
	MaxVersion int `json:"maxVersion,omitempty"`
}

type NodeBuild struct {
	Name  string `json:"name"`
	Alive bool   `json:"alive"`
	Build
}

type Upgrade struct {
	Version int
	// Nodes are all that have joined the region, by name. One that is down counts, since it may return.
	Nodes []NodeBuild

	record regionRecord
}

// OlderNodes names the nodes that lack a version.
func (u Upgrade) OlderNodes(than int) (names []string) {
	for _, node := range u.Nodes {
		if node.MaxVersion < than {
			names = append(names, node.Name)
		}
	}
	return names
}

func (n *Node) Upgrade(ctx context.Context) (Upgrade, error) {
	record, err := n.readRegion(ctx)
	if err != nil {
		return Upgrade{}, err
	}
	nodes, err := n.readNodes(ctx)
	if err != nil {
		return Upgrade{}, err
	}
	u := Upgrade{Version: record.version, record: record}
	for _, c := range nodes {
		build := cmp.Or(c.Build, Build{Release: firstRelease, MaxVersion: version.V1})
		u.Nodes = append(u.Nodes, NodeBuild{Name: c.Name, Alive: n.Alive(c.Name), Build: build})
	}
	return u, nil
}

// FinalizeUpgrade raises the region's version to the newest that this build has, after which no node can go back.
// It does nothing if the region has that version.
//
// A node that starts with an older build while this runs is not seen, and stops itself at its next check of the record.
func (n *Node) FinalizeUpgrade(ctx context.Context) error {
	u, err := n.Upgrade(ctx)
	if err != nil {
		return err
	}
	if u.Version < version.Newest {
		if older := u.OlderNodes(version.Newest); len(older) > 0 {
			return fmt.Errorf("%w, which lacks version %d: %s. Upgrade them, or remove any that is gone for good",
				ErrOlderNodes, version.Newest, strings.Join(older, ", "))
		}
		u.record.version = version.Newest
		_, err := n.store.replace(ctx, regionKey, u.record.revision, regionFormat.Marshal(u.record))
		if err != nil && !errors.Is(err, ErrConflict) { // a conflict is another call that did the same
			return err
		}
	}
	// The operator's next command may use a new feature through any node. One that misses this reads the record within seconds.
	n.tellOthers(ctx, regionCheckInterval, checkRegionMethod, nil)
	return n.checkRegion(ctx)
}
