package cluster

import (
	"context"
	"slices"
)

// Namespaces returns those that have bundles on record, sorted.
func (o *Ownership) Namespaces(ctx context.Context) ([]string, error) {
	records, err := o.node.store.List(ctx, bundlesPrefix)
	if err != nil {
		return nil, err
	}
	var namespaces []string
	for _, record := range records {
		c, err := parseBundleRecord(record)
		if err != nil {
			return nil, err
		}
		namespaces = append(namespaces, c.bundle.Namespace)
	}
	slices.Sort(namespaces)
	return slices.Compact(namespaces), nil
}
