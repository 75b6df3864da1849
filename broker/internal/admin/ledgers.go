package admin

import (
	"cmp"
	"errors"
	"net/http"
	"slices"

	"github.com/geminga-mq/geminga/internal/ledgerlabel"
	"github.com/geminga-mq/geminga/storage"
)

const ledgersPath = "/geminga/v1/ledgers"

// auditRoutes show what is stored and who changed what.
var auditRoutes = []route{
	{get, ledgersPath, anyAdmin, (*api).listLedgers},
	{get, ledgersPath + "/{ledger}", anyAdmin, (*api).getLedger},
	{get, ledgersPath + "/{ledger}/verify", superuser, (*api).verifyLedger},
	{get, "/geminga/v1/orphans", superuser, func(a *api, r *request) (any, error) { return a.Storage.Orphans(r.ctx) }},
	{get, "/geminga/v1/changes", anyAdmin, (*api).listAuditRecords},
	{get, topicPath + "/entries", mayConsume, (*api).scanEntries},
	{get, topicPath + lostEntriesPath, tenantAdmin, (*api).listLostEntries},
	{post, topicPath + lostEntriesPath, tenantAdmin, (*api).giveUpLostEntries},
}

type labelledLedger struct {
	storage.LedgerInfo
	ledgerlabel.Label
}

// ledgerVisibility returns a test of whether a ledger is the caller's. One that names no tenant is only a superuser's.
func (a *api) ledgerVisibility(r *request) func(ledgerlabel.Label) bool {
	tenants := a.tenantsOf(r)
	return func(l ledgerlabel.Label) bool {
		return r.caller.Superuser || slices.Contains(tenants, l.Owner().Namespace.Tenant)
	}
}

func (a *api) listLedgers(r *request) (any, error) {
	filter, err := ledgerlabel.ParseFilter(r.query)
	if err != nil {
		return nil, preconditionFailed("%v", err)
	}
	sees := a.ledgerVisibility(r)
	ledgers, err := a.Storage.Ledgers(r.ctx, func(metadata map[string]string) bool {
		label := ledgerlabel.Of(metadata)
		return sees(label) && filter.Selects(label)
	})
	labelled := make([]labelledLedger, len(ledgers))
	for i, l := range ledgers {
		labelled[i] = labelledLedger{l, ledgerlabel.Of(l.Metadata)}
	}
	return labelled, err
}

func (a *api) getLedger(r *request) (any, error) {
	return a.withLedger(r, func(id int64) (storage.LedgerDetail, error) { return a.Storage.Ledger(r.ctx, id) })
}

func (a *api) verifyLedger(r *request) (any, error) {
	from, err := parseInt(cmp.Or(r.query.Get("from"), "0"), "from", 0)
	if err != nil {
		return nil, err
	}
	return a.withLedger(r, func(id int64) (storage.LedgerDetail, error) { return a.Storage.VerifyLedger(r.ctx, id, from) })
}

// withLedger takes an id as it is stored or as clients see it. Another tenant's ledger is as good as absent.
func (a *api) withLedger(r *request, describe func(id int64) (storage.LedgerDetail, error)) (any, error) {
	id, err := parseInt(r.pathValues["ledger"], "the ledger", 0)
	if err != nil {
		return nil, err
	}
	stored, _ := storage.Position{Ledger: id}.SplitEpoch()
	detail, err := describe(stored.Ledger)
	label := ledgerlabel.Of(detail.Metadata)
	if errors.Is(err, storage.ErrNoLedger) || err == nil && !a.ledgerVisibility(r)(label) {
		return nil, statusErrorf(http.StatusNotFound, "region %s has no ledger %d", a.Node.Region(), id)
	}
	return struct {
		storage.LedgerDetail
		ledgerlabel.Label
	}{detail, label}, err
}
