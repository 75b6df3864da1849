package admin

import (
	"fmt"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/audit"
	"github.com/geminga-mq/geminga/broker/internal/status"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// statusHandlers tell operators how a region is doing, and who changed what.
type statusHandlers struct {
	find     finder
	node     *cluster.Node
	catalog  *policy.Catalog
	storage  *storage.Service
	reporter *status.Reporter
	audit    *audit.Log
}

func (h *statusHandlers) routes() []route {
	return []route{
		on(get+gemingaV1+"/caller", authenticated, h.getCaller),
		on(get+gemingaV1+"/status", superuser, h.getStatus),
		on(status.RegionsRoute, superuser, h.listRegions),
		on(get+gemingaV1+"/regions/{cluster}/retirement", superuser, with(h.find.region, h.previewRetirement)),
		on(get+gemingaV1+"/lag", superuser, h.listLag),
		on(get+gemingaV1+"/conflicts", superuser, h.listConflicts),
		on(get+gemingaV1+"/changes", anyAdmin, h.listAuditRecords),
	}
}

// getCaller tells callers who they are taken for, and by which region.
func (h *statusHandlers) getCaller(r *request) (any, error) {
	return jsonObject{
		"region": h.node.Region(), "role": r.role(), "anonymous": r.caller.Anonymous, "superuser": r.caller.Superuser,
		"tenants": nonNilSlice(h.find.tenantsOf(r)),
	}, nil
}

func (h *statusHandlers) getStatus(r *request) (_ any, err error) {
	maxLag := status.DefaultMaxLag
	if r.query.Has("maxLag") {
		if maxLag, err = time.ParseDuration(r.query.Get("maxLag")); err != nil || maxLag < 0 {
			return nil, errcode.Invalid.Errorf("maxLag should be a time such as 30s or 5m, not %.50q", r.query.Get("maxLag"))
		}
	}
	return h.reporter.Status(r.ctx, r.caller, maxLag), nil
}

func (h *statusHandlers) listRegions(r *request) (any, error) {
	if r.caller.Forwarded {
		return h.reporter.LocalTotals(), nil
	}
	return h.reporter.Regions(r.ctx, r.caller), nil
}

// previewRetirement lists the topics that retiring a region would cost entries, or their producers.
func (h *statusHandlers) previewRetirement(r *request, region policy.Region) (any, error) {
	return h.reporter.Lag(r.ctx, r.caller, r.line(), func(l *status.TopicLag) bool { return l.Region == region.Name && l.MattersToRetirement() }), nil
}

// listLag leaves out the topics that are caught up and have no problem, unless the query has all=true.
func (h *statusHandlers) listLag(r *request) (any, error) {
	all := r.boolQuery("all")
	return h.reporter.Lag(r.ctx, r.caller, r.line(), func(l *status.TopicLag) bool { return all || !l.CaughtUp() }), nil
}

func (h *statusHandlers) listConflicts(r *request) (any, error) {
	conflicts, err := h.catalog.Conflicts.List(r.ctx)
	if err != nil {
		return nil, err
	}
	hidden, err := h.shadowedTopicConflicts(r)
	return append(nonNilSlice(conflicts), hidden...), err
}

// shadowedTopicConflicts finds this region's plain topics whose names another region has given to partitioned ones.
func (h *statusHandlers) shadowedTopicConflicts(r *request) (conflicts []policy.Conflict, err error) {
	logs, err := h.storage.Logs(r.ctx, "")
	for _, log := range logs {
		name, notATopic := names.TopicOfLog(log)
		if count := h.catalog.Partitions.Count(name); notATopic == nil && count > 0 {
			conflicts = append(conflicts, policy.Conflict{
				ID: "hidden/" + log, Kind: policy.Impossible, Subject: name.String(), Field: "partitions", FoundBy: h.node.Region(),
				Lost: policy.ConflictValue{Value: "0", Region: h.node.Region()}, Kept: policy.ConflictValue{Value: fmt.Sprint(count)},
				Reason: "it was made with partitions in one region and without in another: its messages are kept here, but new clients reach only the partitions",
			})
		}
	}
	return conflicts, err
}

func (h *statusHandlers) listAuditRecords(r *request) (any, error) {
	if r.caller.Superuser {
		return h.audit.All(r.ctx)
	}
	records, err := h.audit.OfTenants(r.ctx, h.find.tenantsOf(r))
	return nonNilSlice(records), err
}
