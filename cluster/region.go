package cluster

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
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
	founding := Change{
		Guards: []Guard{{Key: regionKey}},
		Puts:   []Record{{Key: regionKey, Value: regionFormat.Marshal(regionRecord{ID: rand.Text(), version: version.Newest})}},
	}
	err := tasks.Until(ctx, retryPause, n.logger, "waiting for the metadata store", func() (bool, error) {
		_, err := n.store.Commit(ctx, founding)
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
