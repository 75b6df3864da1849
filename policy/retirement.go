package policy

import (
	"context"
	"slices"

	"github.com/geminga-mq/geminga/policy/internal/record"
)

const retiredField = "retired"

// Retired reports whether a region has been given up. It stays on every list that names it, but is nobody's peer.
func (c *Catalog) Retired(region string) bool {
	r, ok := c.records.Find(record.Path{regionPrefix + region})
	return ok && record.Value[bool](r, retiredField)
}

// SetRetired gives up on another region, or takes any region back.
func (c *Catalog) SetRetired(ctx context.Context, region string, retired bool) error {
	return c.write(ctx, func() (record.Record, error) {
		r, err := c.findRegion(region)
		if err != nil {
			return r, err
		}
		if retired && region == c.region {
			return r, refuse(ErrInUse, "region %s cannot retire itself: ask a region that is to stay", region)
		}
		return c.setChangedFields(r, fields{retiredField: retired}), nil
	})
}

func (c *Catalog) withoutRetired(regions []string) []string {
	regions = slices.DeleteFunc(regions, c.Retired)
	if len(regions) == 0 {
		return nil
	}
	return regions
}
