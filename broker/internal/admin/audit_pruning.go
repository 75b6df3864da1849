package admin

import (
	"context"
	"path"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/policy"
)

// PruneAuditRecords limits the audit records of all deleted tenants together to one tenant's allowance, by dropping
// the oldest.
func PruneAuditRecords(ctx context.Context, store *cluster.Store, catalog *policy.Catalog) error {
	records, err := store.List(ctx, auditPrefix)
	if err == nil {
		err = catalog.Refresh(ctx)
	}
	if err != nil {
		return err
	}
	tenants := catalog.Tenants.Names()
	var keys []string
	for _, record := range records {
		tenant, _, _ := strings.Cut(strings.TrimPrefix(record.Key, auditPrefix), "/")
		if _, exists := slices.BinarySearch(tenants, tenant); !exists && tenant != "~" {
			keys = append(keys, record.Key)
		}
	}
	slices.SortFunc(keys, func(a, b string) int { return strings.Compare(path.Base(a), path.Base(b)) })
	for some := range slices.Chunk(keys[:max(len(keys)-maxAuditRecords, 0)], pruneBatchSize) {
		if _, err := store.Commit(ctx, cluster.Change{Deletes: some}); err != nil {
			return err
		}
	}
	return nil
}
