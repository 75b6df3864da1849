package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/broker/internal/audit"
	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/broker/internal/status"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/ledgerlabel"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// statusHandlers tell operators how a region is doing, and who changed what.
type statusHandlers struct{ *services }

func (h *statusHandlers) routes() []route {
	return []route{
		on(get+gemingaV1+"/caller", authenticated, h.getCaller),
		on(get+gemingaV1+"/status", superuser, h.getStatus),
		on(status.RegionsRoute, superuser, h.listRegions),
		on(get+gemingaV1+"/regions/{cluster}/retirement", superuser, with(h.findRegion, h.previewRetirement)),
		on(get+gemingaV1+"/lag", superuser, h.listLag),
		on(get+gemingaV1+"/conflicts", superuser, h.listConflicts),
		on(get+gemingaV1+"/changes", anyAdmin, h.listAuditRecords),
	}
}

// getCaller tells callers who they are taken for, and by which region.
func (h *statusHandlers) getCaller(r *request) (any, error) {
	return jsonObject{
		"region": h.Node.Region(), "role": r.role(), "anonymous": r.caller.Anonymous, "superuser": r.caller.Superuser,
		"tenants": nonNilSlice(h.tenantsOf(r)),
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
	return h.reporter.Lag(r.ctx, r.caller, r.line(), func(l *adminapi.TopicLag) bool { return l.Region == region.Name && l.MattersToRetirement() }), nil
}

// listLag leaves out the topics that are caught up and have no problem, unless the query has all=true.
func (h *statusHandlers) listLag(r *request) (any, error) {
	all := r.boolQuery("all")
	return h.reporter.Lag(r.ctx, r.caller, r.line(), func(l *adminapi.TopicLag) bool { return all || !l.CaughtUp() }), nil
}

// listConflicts adds to the catalog's the plain topics whose names another region has given to partitioned ones.
func (h *statusHandlers) listConflicts(r *request) (any, error) {
	conflicts, err := h.Catalog.Conflicts.List(r.ctx)
	if err != nil {
		return nil, err
	}
	logs, err := h.Storage.Logs(r.ctx, "")
	for _, log := range logs {
		name, notATopic := names.TopicOfLog(log)
		if count := h.Catalog.Partitions.Count(name); notATopic == nil && count > 0 {
			conflicts = append(conflicts, policy.Conflict{
				ID: "hidden/" + log, Kind: policy.Impossible, Subject: name.String(), Field: "partitions", FoundBy: h.Node.Region(),
				Lost: policy.ConflictValue{Value: "0", Region: h.Node.Region()}, Kept: policy.ConflictValue{Value: fmt.Sprint(count)},
				Reason: "it was made with partitions in one region and without in another: its messages are kept here, but new clients reach only the partitions",
			})
		}
	}
	return nonNilSlice(conflicts), err
}

func (h *statusHandlers) listAuditRecords(r *request) (any, error) {
	if r.caller.Superuser {
		return audit.Log{Node: h.Node}.All(r.ctx)
	}
	records, err := audit.Log{Node: h.Node}.OfTenants(r.ctx, h.tenantsOf(r))
	return nonNilSlice(records), err
}

// nodeHandlers list a region's nodes, take them out of it, and finalize its upgrade.
type nodeHandlers struct{ *services }

func (h *nodeHandlers) routes() []route {
	const path = gemingaV1 + "/nodes/{node}"
	return []route{
		on(ops.NodesRoute, superuser, func(r *request) (any, error) { return h.reporter.Nodes(r.ctx) }),
		on(del+path, superuser, perform(h.findNode, h.ops.Nodes.Remove)),
		on(post+del+path+"/drain", superuser, with(h.findNode, h.drain), allowedWhenFull),
		on(get+gemingaV1+"/upgrade", superuser, h.getUpgrade),
		on(post+gemingaV1+"/upgrade", superuser, h.finalizeUpgrade, allowedWhenFull),
	}
}

// drain starts a drain on POST, and calls it off on DELETE.
func (h *nodeHandlers) drain(r *request, node cluster.NodeStatus) (any, error) {
	return nil, h.ops.Nodes.Drain(r.ctx, r.caller, node, r.Method == http.MethodPost)
}

func (h *nodeHandlers) getUpgrade(r *request) (any, error) {
	u, err := h.Node.Upgrade(r.ctx)
	if err != nil {
		return nil, err
	}
	s := adminapi.Upgrade{Region: h.Node.Region(), Version: u.Version, NewestVersion: version.Newest, Nodes: u.Nodes, Links: []adminapi.LinkVersion{}}
	for _, node := range u.Nodes {
		s.NewestVersion = max(s.NewestVersion, node.MaxVersion)
	}
	s.OlderNodes = nonNilSlice(u.OlderNodes(s.NewestVersion))
	for _, l := range h.Links.Status() {
		s.Links = append(s.Links, adminapi.LinkVersion{Region: l.Region, Up: l.Up, Version: l.Version, PeerVersion: l.PeerVersion})
	}
	return s, nil
}

func (h *nodeHandlers) finalizeUpgrade(r *request) (any, error) {
	if err := h.Node.FinalizeUpgrade(r.ctx); errors.Is(err, cluster.ErrOlderNodes) {
		return nil, errcode.Conflict.Wrap(err)
	} else if err != nil {
		return nil, err
	}
	return h.getUpgrade(r)
}

// ledgerHandlers show what is stored. A tenant's admin sees only what is known to be its own.
type ledgerHandlers struct{ *services }

func (h *ledgerHandlers) routes() []route {
	return []route{
		on(get+gemingaV1+"/ledgers", anyAdmin, h.listLedgers),
		on(get+gemingaV1+"/ledgers/{ledger}", anyAdmin, func(r *request) (any, error) { return h.withLedger(r, h.Storage.Ledger) }),
		on(get+gemingaV1+"/ledgers/{ledger}/verify", superuser, h.verifyLedger),
		on(get+gemingaV1+"/orphans", superuser, func(r *request) (any, error) { return h.Storage.Orphans(r.ctx) }),
	}
}

// ledgerVisibility returns a test of whether a ledger is the caller's. One that names no tenant is only a superuser's.
func (h *ledgerHandlers) ledgerVisibility(r *request) func(ledgerlabel.Label) bool {
	tenants := h.tenantsOf(r)
	return func(l ledgerlabel.Label) bool {
		return r.caller.Superuser || slices.Contains(tenants, l.Owner().Namespace.Tenant)
	}
}

func (h *ledgerHandlers) listLedgers(r *request) (any, error) {
	filter, err := ledgerlabel.ParseFilter(r.query)
	if err != nil {
		return nil, errcode.Invalid.Wrap(err)
	}
	sees := h.ledgerVisibility(r)
	ledgers, err := h.Storage.Ledgers(r.ctx, func(metadata map[string]string) bool {
		label := ledgerlabel.Of(metadata)
		return sees(label) && filter.Selects(label)
	})
	return listOf(ledgers, func(l storage.LedgerInfo) adminapi.Ledger {
		return adminapi.Ledger{LedgerInfo: l, Label: ledgerlabel.Of(l.Metadata)}
	}), err
}

func (h *ledgerHandlers) verifyLedger(r *request) (any, error) {
	from, err := parseInt(cmp.Or(r.query.Get("from"), "0"), "from", 0)
	if err != nil {
		return nil, err
	}
	return h.withLedger(r, func(ctx context.Context, id int64) (storage.LedgerDetail, error) {
		return h.Storage.VerifyLedger(ctx, id, from)
	})
}

// withLedger takes an id as it is stored or as clients see it. Another tenant's ledger is as good as absent.
func (h *ledgerHandlers) withLedger(r *request, describe func(context.Context, int64) (storage.LedgerDetail, error)) (any, error) {
	id, err := parseInt(r.pathValues["ledger"], "the ledger", 0)
	if err != nil {
		return nil, err
	}
	stored, _ := storage.Position{Ledger: id}.SplitFailoverEpoch()
	detail, err := describe(r.ctx, stored.Ledger)
	label := ledgerlabel.Of(detail.Metadata)
	if errors.Is(err, storage.ErrNoLedger) || err == nil && !h.ledgerVisibility(r)(label) {
		return nil, errcode.NotFound.Errorf("region %s has no ledger %d", h.Node.Region(), id)
	}
	return adminapi.LedgerDetail{LedgerDetail: detail, Label: label}, err
}
