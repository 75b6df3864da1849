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

// One region asks another whether its catalog holds some records. The question is those records, and the
// answer is the question sent back, or silence.
const (
	recordsProbeService = "catalog-ask"
	recordsHeldService  = "catalog-held"

	recordsProbeInterval   = 50 * time.Millisecond
	replicationWaitTimeout = 2 * time.Second
)

// replicationWaiters are the questions that this node has open.
type replicationWaiters struct {
	mu   sync.Mutex
	open map[*replicationWaiter]struct{}
}

type replicationWaiter struct {
	records string
	pending []string // the regions that have not answered; guarded by inquiries.mu
}

// listen takes questions and answers until the links close.
func (in *replicationWaiters) listen(links *geo.Links, catalog *policy.Catalog) {
	in.open = map[*replicationWaiter]struct{}{}
	links.Handle(recordsProbeService, func(from geo.Address, question []byte) {
		if catalog.HasRecords(question) {
			links.Send(from, recordsHeldService, question)
		}
	})
	links.Handle(recordsHeldService, func(from geo.Address, question []byte) {
		in.mu.Lock()
		defer in.mu.Unlock()
		for q := range in.open {
			if q.records == string(question) {
				q.pending = slices.DeleteFunc(q.pending, func(region string) bool { return region == from.Region })
			}
		}
	})
}

// wait returns the regions that have not answered by the time ctx ends, or none of them is within reach.
func (in *replicationWaiters) wait(ctx context.Context, links *geo.Links, question []byte, regions []string) []string {
	q := &replicationWaiter{records: string(question), pending: slices.Clone(regions)}
	in.mu.Lock()
	in.open[q] = struct{}{}
	in.mu.Unlock()
	defer func() {
		in.mu.Lock()
		delete(in.open, q)
		in.mu.Unlock()
	}()
	for {
		in.mu.Lock()
		pending := slices.Clone(q.pending)
		in.mu.Unlock()
		asked := false
		for _, region := range pending {
			asked = links.Send(geo.Address{Region: region}, recordsProbeService, question) || asked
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
