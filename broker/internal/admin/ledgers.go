package admin

import (
	"slices"

	"github.com/geminga-mq/geminga/internal/ledgerlabel"
	"github.com/geminga-mq/geminga/storage"
)

type labelledLedger struct {
	storage.LedgerInfo
	ledgerlabel.Label
}

// seesLedger returns a test of whether a ledger is the caller's. One that names no tenant is only a superuser's.
func (a *api) seesLedger(r *request) func(ledgerlabel.Label) bool {
	tenants := a.tenantsOf(r)
	return func(l ledgerlabel.Label) bool {
		return r.caller.Superuser || slices.Contains(tenants, l.Owner().Namespace.Tenant)
	}
}

func (a *api) listLedgers(r *request) (any, error) {
	filter, err := ledgerlabel.ParseFilter(r.query)
	if err != nil {
		return nil, invalid("%v", err)
	}
	sees := a.seesLedger(r)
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
