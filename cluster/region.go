package cluster

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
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
	ID      string `json:"id"`
	version int
}

func (r regionRecord) FormatVersion() int { return r.version }

func decodeRegion(data []byte) (record regionRecord, err error) {
	record.version, err = regionFormat.Decode(data, &record)
	return record, err
}

// regionVersion is the version that a node last read in its region's record.
type regionVersion struct {
	reading sync.Mutex // one read at a time, so that a slow one is not taken for a step back
	current atomic.Int64
}

// identifyRegion founds the region if it is new. Nodes start in any order, so it waits for the store.
func (n *Node) identifyRegion(ctx context.Context) error {
	founding := Change{
		Guards: []Guard{{Key: regionKey}},
		Puts:   []Record{{Key: regionKey, Value: regionFormat.Marshal(regionRecord{ID: rand.Text(), version: version.Newest})}},
	}
	for {
		_, err := n.store.Commit(ctx, founding)
		if err == nil || errors.Is(err, ErrConflict) {
			break
		}
		if !tasks.Sleep(ctx, retryPause) {
			return ctx.Err()
		}
		n.logger.Warn("waiting for the metadata store", "error", err)
	}
	found, err := n.store.Get(ctx, regionKey)
	if err != nil {
		return err
	}
	record, err := decodeRegion(found.Value)
	if err != nil {
		return err
	}
	n.regionID = record.ID
	n.version.current.Store(int64(record.version))
	n.tasks.Every(regionCheckInterval, func(ctx context.Context) {
		_ = n.checkRegion(ctx) // Ownership.checkStore notices a silent store
	})
	return nil
}

// checkRegion reads the region's record again. It takes up a higher version, and stops the node on any other change.
func (n *Node) checkRegion(ctx context.Context) error {
	n.version.reading.Lock()
	defer n.version.reading.Unlock()
	found, err := n.store.Get(ctx, regionKey)
	if err != nil {
		return err
	}
	record, err := decodeRegion(found.Value)
	switch known := n.RegionVersion(); {
	case found.Revision == 0, err == nil && (record.ID != n.regionID || record.version < known):
		// In a store that was emptied under a running node, every ledger would look deleted.
		err = fmt.Errorf("the metadata of region %s has been emptied or replaced", n.region)
	case err == nil && record.version > known:
		n.version.current.Store(int64(record.version))
		n.logger.Info("the region's upgrade is finalized", "version", record.version)
	}
	if err != nil {
		n.fail(err)
	}
	return err
}

// RegionVersion says which formats this node may write. It never falls, and costs no call.
func (n *Node) RegionVersion() int { return int(n.version.current.Load()) }
