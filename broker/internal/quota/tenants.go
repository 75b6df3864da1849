// Package quota holds tenants to what they may use: storage and bandwidth across a region ([Tenants]), and memory on
// this node ([Footprint]). It holds resource groups to their rates ([Groups]) as it does tenants to their bandwidth.
//
// A tenant's storage quota and bandwidth hold for all its topics in a region. So a broker that serves a limited tenant
// asks the others, once a round, what they hold and carry for it. Nothing is asked per message, and nothing is stored.
package quota

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/throttle"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy"
)

const usageMethod = "tenant-usage"

// usage is one tenant's storage and traffic on one broker.
type usage struct {
	// Stored counts one copy of every retained entry. Unreplicated is the part that is in topics of which a peer region
	// has yet to get something.
	Stored       int64 `json:"stored"`
	Unreplicated int64 `json:"owing"`
	// Demand is how many bytes a second its producers would publish.
	Demand int64 `json:"demand"`
}

// Topic is a loaded topic, as its tenant's quota needs it.
type Topic interface {
	Stored() (bytes int64, unreplicated bool)
	EvictIfRefused()
}

// Tenant enforces one tenant's storage quota and bandwidth on this broker.
type Tenant struct {
	Bandwidth throttle.Throttle
	tenant    string
	// quota is zero for none. The others are the region's totals.
	quota, stored, unreplicated atomic.Int64

	// Guarded by Tenants.mu.
	topics map[Topic]struct{}
	limit  int64 // on bandwidth
}

// CheckProducersAllowed returns why the tenant may store no more, or nil.
func (a *Tenant) CheckProducersAllowed() error { return a.checkStored(a.stored.Load()) }

// CheckCopiesAllowed leaves out what may be kept only for peers, which may in turn be waiting for this region.
func (a *Tenant) CheckCopiesAllowed() error {
	return a.checkStored(a.stored.Load() - a.unreplicated.Load())
}

func (a *Tenant) checkStored(size int64) error {
	if quota := a.quota.Load(); quota > 0 && size > quota {
		return errcode.QuotaRejectProducer.Errorf("storage quota exceeded: tenant %s stores %d bytes in this region, and its policy storageQuota allows %d "+
			"(what topics keep for a first subscription counts too)",
			a.tenant, a.stored.Load(), quota)
	}
	return nil
}

// Tenants are those of the tenants that have topics on this broker.
type Tenants struct {
	node   *cluster.Node
	limits func(tenant string) (policy.Tenant, bool)
	usage  *exchange[usage]

	mu       sync.Mutex
	open     map[string]*Tenant
	balanced time.Time
}

// NewTenants starts answering the other brokers. limits reads a tenant's record in the catalog.
func NewTenants(node *cluster.Node, limits func(tenant string) (policy.Tenant, bool)) *Tenants {
	return &Tenants{node: node, limits: limits, usage: newExchange[usage](node, usageMethod), open: map[string]*Tenant{}, balanced: time.Now()}
}

// Add counts a topic against its tenant's quota, until Remove.
func (all *Tenants) Add(tenant string, t Topic) *Tenant {
	all.mu.Lock()
	defer all.mu.Unlock()
	a := all.open[tenant]
	if a == nil {
		a = &Tenant{tenant: tenant, topics: map[Topic]struct{}{}}
		all.open[tenant] = a
		all.readLimits(a)
	}
	a.topics[t] = struct{}{}
	return a
}

func (all *Tenants) Remove(a *Tenant, t Topic) {
	all.mu.Lock()
	defer all.mu.Unlock()
	delete(a.topics, t)
}

// readLimits reads a tenant's limits from the catalog, and reports whether it has any. all.mu is held.
func (all *Tenants) readLimits(a *Tenant) bool {
	tenant, _ := all.limits(a.tenant)
	quota, limit := tenant.StorageQuota, tenant.Bandwidth
	a.quota.Store(quota)
	if limit != a.limit {
		a.limit = limit
		// Until the brokers have heard from each other, each takes an equal part.
		a.Bandwidth.Set(throttle.Limit{Bytes: min(limit, max(1, limit/int64(len(all.node.OtherBrokers())+1)))})
	}
	return quota > 0 || limit > 0
}

// Refresh applies a change of a tenant's limits ahead of the next round.
func (all *Tenants) Refresh(a *Tenant) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.readLimits(a)
}

// Rebalance is one round: it measures the limited tenants' topics, sets what is measured
// against what the other brokers last said, and asks them again.
func (all *Tenants) Rebalance(context.Context) {
	own, report := all.measureDemand(), map[string]usage{}
	for a, u := range own {
		for _, t := range all.topicsUnderQuota(a) {
			size, unreplicated := t.Stored()
			u.Stored += size
			if unreplicated {
				u.Unreplicated += size
			}
		}
		report[a.tenant] = *u
	}
	all.distribute(own, all.usage.round(report))
	for a := range own {
		if a.CheckProducersAllowed() != nil {
			for _, t := range all.topicsUnderQuota(a) {
				t.EvictIfRefused()
			}
		}
	}
}

func (all *Tenants) topicsUnderQuota(a *Tenant) []Topic {
	if a.quota.Load() == 0 {
		return nil
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	return slices.Collect(maps.Keys(a.topics))
}

// measureDemand forgets the tenants that have no topics here, and returns the demand of those that have limits.
func (all *Tenants) measureDemand() map[*Tenant]*usage {
	all.mu.Lock()
	defer all.mu.Unlock()
	elapsed := time.Since(all.balanced)
	all.balanced = time.Now()
	maps.DeleteFunc(all.open, func(_ string, a *Tenant) bool { return len(a.topics) == 0 })
	own := map[*Tenant]*usage{}
	for _, a := range all.open {
		if !all.readLimits(a) {
			a.stored.Store(0)
			continue
		}
		own[a] = &usage{Demand: a.Bandwidth.Demand(elapsed).Bytes}
	}
	return own
}

// distribute gives each tenant the region's totals and its part of the bandwidth.
func (all *Tenants) distribute(own map[*Tenant]*usage, others []report[usage]) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for a, u := range own {
		stored, unreplicated := u.Stored, u.Unreplicated
		for _, r := range others {
			stored, unreplicated = stored+r.parts[a.tenant].Stored, unreplicated+r.parts[a.tenant].Unreplicated
		}
		a.stored.Store(stored)
		a.unreplicated.Store(unreplicated)
		a.Bandwidth.Set(throttle.Limit{Bytes: share(a.limit, a.tenant, *u, others, func(u usage) int64 { return u.Demand })})
	}
}
