package policy

import (
	"strings"

	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// bundleCost is about what a node spends on knowing who owns a bundle, and on owning it, in bytes.
const bundleCost = 1 << 10

// ChargeMemoryTo charges each tenant for its records, now and as they change.
func (c *Catalog) ChargeMemoryTo(share *memory.Share) {
	c.records.Observe(func(root string, r record.Record, sign int64) {
		tenant, owned := strings.CutPrefix(root, tenantPrefix)
		if !owned {
			return
		}
		bytes := r.Footprint()
		if r.Live && strings.HasPrefix(r.Key, namespacePrefix) {
			bytes += bundleCost * int64(record.Value[int](r, "bundles"))
		}
		share.Add(tenant, sign*bytes)
	})
}
