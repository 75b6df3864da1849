package admin

import (
	"cmp"
	"errors"
	"slices"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/ledgerlabel"
	"github.com/geminga-mq/geminga/storage"
)

// ledgerHandlers show what is stored. A tenant's admin sees only what is known to be its own.
type ledgerHandlers struct {
	find    finder
	node    *cluster.Node
	storage *storage.Service
}

func (h *ledgerHandlers) routes() []route {
	return []route{
		on(get+gemingaV1+"/ledgers", anyAdmin, h.listLedgers),
		on(get+gemingaV1+"/ledgers/{ledger}", anyAdmin, h.getLedger),
		on(get+gemingaV1+"/ledgers/{ledger}/verify", superuser, h.verifyLedger),
		on(get+gemingaV1+"/orphans", superuser, func(r *request) (any, error) { return h.storage.Orphans(r.ctx) }),
	}
}

type labelledLedger struct {
	storage.LedgerInfo
	ledgerlabel.Label
}

// ledgerVisibility returns a test of whether a ledger is the caller's. One that names no tenant is only a superuser's.
func (h *ledgerHandlers) ledgerVisibility(r *request) func(ledgerlabel.Label) bool {
	tenants := h.find.tenantsOf(r)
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
	ledgers, err := h.storage.Ledgers(r.ctx, func(metadata map[string]string) bool {
		label := ledgerlabel.Of(metadata)
		return sees(label) && filter.Selects(label)
	})
	labelled := make([]labelledLedger, len(ledgers))
	for i, l := range ledgers {
		labelled[i] = labelledLedger{l, ledgerlabel.Of(l.Metadata)}
	}
	return labelled, err
}

func (h *ledgerHandlers) getLedger(r *request) (any, error) {
	return h.withLedger(r, func(id int64) (storage.LedgerDetail, error) { return h.storage.Ledger(r.ctx, id) })
}

func (h *ledgerHandlers) verifyLedger(r *request) (any, error) {
	from, err := parseInt(cmp.Or(r.query.Get("from"), "0"), "from", 0)
	if err != nil {
		return nil, err
	}
	return h.withLedger(r, func(id int64) (storage.LedgerDetail, error) { return h.storage.VerifyLedger(r.ctx, id, from) })
}

// withLedger takes an id as it is stored or as clients see it. Another tenant's ledger is as good as absent.
func (h *ledgerHandlers) withLedger(r *request, describe func(id int64) (storage.LedgerDetail, error)) (any, error) {
	id, err := parseInt(r.pathValues["ledger"], "the ledger", 0)
	if err != nil {
		return nil, err
	}
	stored, _ := storage.Position{Ledger: id}.SplitFailoverEpoch()
	detail, err := describe(stored.Ledger)
	label := ledgerlabel.Of(detail.Metadata)
	if errors.Is(err, storage.ErrNoLedger) || err == nil && !h.ledgerVisibility(r)(label) {
		return nil, errcode.NotFound.Errorf("region %s has no ledger %d", h.node.Region(), id)
	}
	return struct {
		storage.LedgerDetail
		ledgerlabel.Label
	}{detail, label}, err
}
