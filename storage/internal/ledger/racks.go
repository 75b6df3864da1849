package ledger

import (
	"cmp"
	"context"
	"strings"
	"sync"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/stored"
)

const (
	racksPrefix  = "racks/"
	maxRackInfos = 1024
)

var rackInfoFormat = stored.Format{Name: "rack record", Version: 1}

// RackInfo is where an admin has said that a bookie stands.
type RackInfo struct {
	// Rack, if it is not empty, takes the place of the one in the node's configuration.
	Rack string `json:"rack,omitempty"`
	// Group is a second name by which a Placement can allow the bookie.
	Group string `json:"group"`
	// Hostname is only kept.
	Hostname string `json:"hostname,omitempty"`
}

// Racks follows what admins have said of the bookies' places. That is kept by node, and apart from a bookie's registration,
// so that it can be said before the node joins, and outlives its disk. It bears on new ledgers and on repairs.
type Racks struct {
	store *cluster.Store

	mu        sync.Mutex
	infos     map[string]RackInfo
	revisions map[string]int64
}

func (r *Racks) observe(record cluster.Record) {
	node := strings.TrimPrefix(record.Key, racksPrefix)
	r.mu.Lock()
	defer r.mu.Unlock()
	if record.Revision <= r.revisions[node] {
		return
	}
	r.revisions[node] = record.Revision
	var info RackInfo
	if rackInfoFormat.Unmarshal(record.Value, &info) == nil {
		r.infos[node] = info
	} else {
		delete(r.infos, node)
	}
}

func (r *Racks) of(node string) RackInfo {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.infos[node]
}

// Effective returns the rack by which a node's bookie is placed, given the one in its configuration.
func (r *Racks) Effective(node, configured string) string {
	return cmp.Or(strings.Trim(r.of(node).Rack, "/"), configured) // Pulsar's manual writes racks as /r1
}

// All reads what has been said, by node.
func (r *Racks) All(ctx context.Context) (map[string]RackInfo, error) {
	records, err := r.store.List(ctx, racksPrefix)
	infos := map[string]RackInfo{}
	for _, record := range records {
		var info RackInfo
		err = cmp.Or(err, rackInfoFormat.Unmarshal(record.Value, &info))
		infos[strings.TrimPrefix(record.Key, racksPrefix)] = info
	}
	return infos, err
}

// Set records a bookie's place, or with nil forgets it.
func (r *Racks) Set(ctx context.Context, node string, info *RackInfo) (err error) {
	record := cluster.Record{Key: racksPrefix + node}
	change := cluster.Change{Deletes: []string{record.Key}}
	if info != nil {
		r.mu.Lock()
		_, known := r.infos[node]
		full := len(r.infos) >= maxRackInfos
		r.mu.Unlock()
		if full && !known {
			return errcode.Exceeded.Errorf("the racks of %d bookies are on record, which is the limit: delete some", maxRackInfos)
		}
		record.Value = rackInfoFormat.Marshal(info)
		change = cluster.Change{Puts: []cluster.Record{record}}
	}
	record.Revision, err = r.store.Commit(ctx, change)
	if err == nil {
		r.observe(record)
	}
	return err
}

// allows reports whether a placement lets a bookie be a member, by its node's name or its group's.
func (p Placement) allows(node, group string) bool {
	return p.Bookies == nil || p.Bookies(node) || group != "" && p.Bookies(group)
}
