package policy

import (
	"context"
	"sync"

	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// SetIssuer gives a tenant its own token issuer, or with nil removes it.
func (c *Catalog) SetIssuer(ctx context.Context, tenant string, issuer *auth.Issuer) error {
	if issuer != nil {
		if err := issuer.Check(); err != nil {
			return invalid(err)
		}
	}
	return c.write(ctx, func() (record.Record, error) {
		r, err := c.findTenant(tenant)
		return c.setFields(r, fields{issuerField: issuer}), err
	})
}

// Issuers returns an index of the tenants' issuers, which follows the catalog. It is meant to be kept.
func (c *Catalog) Issuers() auth.Issuers { return &issuerIndex{catalog: c} }

// issuerIndex spares each token, good or bad, a walk through the catalog.
type issuerIndex struct {
	catalog *Catalog

	mu       sync.Mutex
	sequence uint64
	byName   map[string]map[string]auth.Issuer // never changed in place
}

func (x *issuerIndex) IssuersNamed(name string) map[string]auth.Issuer {
	x.mu.Lock()
	defer x.mu.Unlock()
	if sequence := x.catalog.records.Sequence(); sequence != x.sequence {
		x.sequence, x.byName = sequence, nil
		for _, tenant := range x.catalog.Tenants() {
			r, _ := x.catalog.findTenant(tenant)
			if issuer := record.Value[*auth.Issuer](r, issuerField); issuer != nil {
				x.byName = withEntry(x.byName, issuer.Name, withEntry(x.byName[issuer.Name], tenant, *issuer))
			}
		}
	}
	return x.byName[name]
}
