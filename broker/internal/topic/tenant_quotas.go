package topic

import (
	"encoding/json"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/throttle"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/policy"
)

// A tenant's storage quota and bandwidth hold for all its topics in a region. So
// a broker that serves a limited tenant asks the others, once a round, what they
// hold and carry for it. Nothing is asked per message, and nothing is stored.

const usageMethod = "tenant-usage"

// tenantUsage is one tenant's storage and traffic on one broker.
type tenantUsage struct {
	// Stored counts one copy of every retained entry. Unreplicated is the part that is in topics of which a peer region
	// has yet to get something.
	Stored       int64 `json:"stored"`
	Unreplicated int64 `json:"owing"`
	// Demand is how many bytes a second its producers would publish.
	Demand int64 `json:"demand"`
}

// tenantQuota enforces one tenant's storage quota and bandwidth on this broker.
type tenantQuota struct {
	tenant    string
	bandwidth throttle.Throttle
	// quota is zero for none. The others are the region's totals.
	quota, stored, unreplicated atomic.Int64

	// Guarded by tenantQuotas.mu.
	topics int
	limit  int64 // on bandwidth
}

func (a *tenantQuota) checkProducersAllowed() error { return a.checkStored(a.stored.Load()) }

// checkCopiesAllowed leaves out what may be kept only for peers, which may in turn be waiting for this region.
func (a *tenantQuota) checkCopiesAllowed() error {
	return a.checkStored(a.stored.Load() - a.unreplicated.Load())
}

func (a *tenantQuota) checkStored(size int64) error {
	if quota := a.quota.Load(); quota > 0 && size > quota {
		return refuse(QuotaRejectProducer, "storage quota exceeded: tenant %s stores %d bytes in this region, and its policy storageQuota allows %d "+
			"(what topics keep for a first subscription counts too)",
			a.tenant, a.stored.Load(), quota)
	}
	return nil
}

// tenantQuotas are those of the tenants that have topics on this broker.
type tenantQuotas struct {
	node    *cluster.Node
	catalog *policy.Catalog
	// report is this broker's latest, encoded.
	report atomic.Pointer[[]byte]

	mu       sync.Mutex
	open     map[string]*tenantQuota
	brokers  map[string]*brokerUsage // the others
	balanced time.Time
}

// brokerUsage is what another broker last reported.
type brokerUsage struct {
	tenants map[string]tenantUsage
	// current says that it answered the last call to have ended.
	current bool
	asking  bool
}

func newTenantQuotas(node *cluster.Node, catalog *policy.Catalog) *tenantQuotas {
	all := &tenantQuotas{node: node, catalog: catalog, open: map[string]*tenantQuota{}, balanced: time.Now()}
	all.report.Store(new([]byte("{}")))
	node.Handle(usageMethod, func(_ []byte, reply func(error, ...[]byte)) { reply(nil, *all.report.Load()) })
	return all
}

// acquire returns a tenant's quota for one more topic, which must release it.
func (all *tenantQuotas) acquire(tenant string) *tenantQuota {
	all.mu.Lock()
	defer all.mu.Unlock()
	a := all.open[tenant]
	if a == nil {
		a = &tenantQuota{tenant: tenant}
		all.open[tenant] = a
		all.readLimits(a)
	}
	a.topics++
	return a
}

func (all *tenantQuotas) release(a *tenantQuota) {
	all.mu.Lock()
	defer all.mu.Unlock()
	a.topics--
}

// readLimits reads a tenant's limits from the catalog, and reports whether it has any. all.mu is held.
func (all *tenantQuotas) readLimits(a *tenantQuota) bool {
	tenant, _ := all.catalog.Tenants.Get(a.tenant)
	quota, limit := tenant.StorageQuota, tenant.Bandwidth
	a.quota.Store(quota)
	if limit != a.limit {
		a.limit = limit
		// Until the brokers have heard from each other, each takes an equal part.
		a.bandwidth.Set(throttle.Limit{Bytes: min(limit, max(1, limit/int64(len(all.others())+1)))})
	}
	return quota > 0 || limit > 0
}

// refresh applies a change of a tenant's limits ahead of the next round.
func (all *tenantQuotas) refresh(a *tenantQuota) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.readLimits(a)
}

func (all *tenantQuotas) others() []cluster.Member {
	self := all.node.Self().Name
	return slices.DeleteFunc(all.node.Members(), func(m cluster.Member) bool { return !m.Broker || m.Name == self })
}

// rebalance is one round: it measures the limited tenants' topics, sets what is measured
// against what the other brokers last said, and asks them again.
func (all *tenantQuotas) rebalance(loaded func() []*Topic) {
	own := all.measureDemand()
	var topics []*Topic
	if len(own) > 0 {
		topics = loaded()
	}
	for _, t := range topics {
		if u := own[t.tenant]; u != nil && t.rules.Load().storageQuota > 0 {
			size := t.log.BytesFrom(t.log.Retained()) + t.compactedSize()
			u.Stored += size
			if t.hasReplicationBacklog() {
				u.Unreplicated += size
			}
		}
	}
	report := map[string]*tenantUsage{}
	for a, u := range own {
		report[a.tenant] = u
	}
	if encoded, err := json.Marshal(report); err == nil {
		all.report.Store(&encoded)
	}
	for name, b := range all.distribute(own) {
		all.node.Send(name, usageMethod, nil, func(reply []byte, err error) { all.recordReply(b, reply, err) })
	}
	for _, t := range topics {
		if t.tenant.checkProducersAllowed() != nil {
			t.evictProducers()
		}
	}
}

func (t *Topic) hasReplicationBacklog() bool {
	_, end := t.log.Bounds()
	return t.log.FirstUnreplicated() < end
}

// measureDemand forgets the tenants that have no topics here, and returns the demand of those that have limits.
func (all *tenantQuotas) measureDemand() map[*tenantQuota]*tenantUsage {
	all.mu.Lock()
	defer all.mu.Unlock()
	elapsed := time.Since(all.balanced)
	all.balanced = time.Now()
	maps.DeleteFunc(all.open, func(_ string, a *tenantQuota) bool { return a.topics == 0 })
	own := map[*tenantQuota]*tenantUsage{}
	for _, a := range all.open {
		if !all.readLimits(a) {
			a.stored.Store(0)
			continue
		}
		own[a] = &tenantUsage{Demand: a.bandwidth.Demand(elapsed)}
	}
	return own
}

// distribute gives each tenant the region's totals and its part of the bandwidth. It returns the brokers to ask.
func (all *tenantQuotas) distribute(own map[*tenantQuota]*tenantUsage) (ask map[string]*brokerUsage) {
	all.mu.Lock()
	defer all.mu.Unlock()
	before := all.brokers
	all.brokers, ask = map[string]*brokerUsage{}, map[string]*brokerUsage{}
	if len(own) == 0 {
		return nil
	}
	for _, m := range all.others() {
		b := before[m.Name]
		if b == nil {
			b = &brokerUsage{}
		}
		all.brokers[m.Name] = b
		if !b.asking {
			b.asking, ask[m.Name] = true, b
		}
	}
	for a, u := range own {
		stored, unreplicated := u.Stored, u.Unreplicated
		var demands []int64
		for _, b := range all.brokers {
			theirs, serves := b.tenants[a.tenant]
			stored, unreplicated = stored+theirs.Stored, unreplicated+theirs.Unreplicated
			if !b.current {
				demands = append(demands, throttle.Unbounded)
			} else if serves {
				demands = append(demands, theirs.Demand)
			}
		}
		a.stored.Store(stored)
		a.unreplicated.Store(unreplicated)
		if a.limit > 0 {
			a.bandwidth.Set(throttle.Limit{Bytes: throttle.Share(a.limit, u.Demand, demands)})
		}
	}
	return ask
}

// recordReply takes another broker's answer. One that is silent is taken to hold what it last did, and to want all it can get.
func (all *tenantQuotas) recordReply(b *brokerUsage, reply []byte, err error) {
	var tenants map[string]tenantUsage
	if err == nil {
		err = json.Unmarshal(reply, &tenants)
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	b.asking, b.current = false, err == nil
	if b.current {
		b.tenants = tenants
	}
}
