package admin

import (
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// A region probes whether another's catalog has some records by sending it those records. The other sends them back if
// it has them all, and otherwise stays silent.
const (
	recordsProbeService = "catalog-ask"
	recordsHeldService  = "catalog-held"

	recordsProbeInterval   = 50 * time.Millisecond
	replicationWaitTimeout = 2 * time.Second
)

// replicationWaiters are this node's requests that wait for other regions to have their change to the catalog.
type replicationWaiters struct {
	mu   sync.Mutex
	open map[*replicationWaiter]struct{}
}

type replicationWaiter struct {
	records string
	pending []string // the regions that have not answered; guarded by replicationWaiters.mu
}

// listen handles probes and their replies until the links close.
func (ws *replicationWaiters) listen(links *geo.Links, catalog *policy.Catalog) {
	ws.open = map[*replicationWaiter]struct{}{}
	links.Handle(recordsProbeService, func(from geo.Address, batch []byte) {
		if catalog.HasRecords(batch) {
			links.Send(from, recordsHeldService, batch)
		}
	})
	links.Handle(recordsHeldService, func(from geo.Address, batch []byte) {
		ws.mu.Lock()
		defer ws.mu.Unlock()
		for waiter := range ws.open {
			if waiter.records == string(batch) {
				waiter.pending = slices.DeleteFunc(waiter.pending, func(region string) bool { return region == from.Region })
			}
		}
	})
}

// wait probes the regions until all have answered, ctx ends, or none of the rest is reachable. It returns those that
// have not answered.
func (ws *replicationWaiters) wait(ctx context.Context, links *geo.Links, batch []byte, regions []string) []string {
	waiter := &replicationWaiter{records: string(batch), pending: slices.Clone(regions)}
	ws.mu.Lock()
	ws.open[waiter] = struct{}{}
	ws.mu.Unlock()
	defer func() {
		ws.mu.Lock()
		delete(ws.open, waiter)
		ws.mu.Unlock()
	}()
	for {
		ws.mu.Lock()
		pending := slices.Clone(waiter.pending)
		ws.mu.Unlock()
		asked := false
		for _, region := range pending {
			asked = links.Send(geo.Address{Region: region}, recordsProbeService, batch) || asked
		}
		if !asked || !tasks.Sleep(ctx, recordsProbeInterval) {
			return pending
		}
	}
}

// awaitDeleteReplicated ends a request that has deleted the tenant, namespace or topic of its path. It answers 204
// once all these regions have heard, and otherwise 202 with those that will hear later.
func (a *api) awaitDeleteReplicated(r *request, regions []string) (any, error) {
	others := slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(regions))), func(region string) bool { return region == a.Node.Region() })
	if len(others) == 0 || r.forwarded() {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(r.ctx, replicationWaitTimeout)
	defer cancel()
	subject := names.Topic{Persistent: r.persistent(), Namespace: names.Namespace{Tenant: r.pathValues["tenant"]}, Local: r.pathValues["topic"]}
	if namespace, err := r.namespace(); err == nil { // a tenant's path has none
		subject.Namespace = namespace
	}
	if pending := a.replicationWaiters.wait(ctx, a.Links, a.Catalog.ExportTopicRecords(subject), others); len(pending) > 0 {
		return pendingRegions{pending}, nil
	}
	return nil, nil
}

type pendingRegions struct {
	Regions []string `json:"pendingRegions"`
}

func (p pendingRegions) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(http.StatusAccepted)
	_ = json.NewEncoder(w).Encode(p) // the client has gone
}
