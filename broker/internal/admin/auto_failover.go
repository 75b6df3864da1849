package admin

import (
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/version"
)

// checkAutoFailoverVersions refuses the policy while a region could ignore it, and serve the namespace beside its home.
func (a *api) checkAutoFailoverVersions(name names.Namespace) error {
	if err := version.Require(a.Node.RegionVersion(), version.V2, "policy autoFailover"); err != nil {
		return invalid("%v", err)
	}
	// A policy that is set can be changed while a region is away: that is when it needs changing.
	n, _ := a.Catalog.Namespace(name)
	for _, link := range a.Links.Status() {
		switch {
		case a.Catalog.Retired(link.Region):
		case link.Up && link.Version < version.V2:
			return invalid("policy autoFailover needs version %d in every region, and %s has version %d: there, %v", version.V2, link.Region, link.Version, version.ErrNotFinalized)
		case !link.Up && n.AutoFailover == nil:
			return invalid("policy autoFailover needs version %d in every region, and %s cannot be asked for its own, since the link to it is down: "+
				"mend the link, or retire the region", version.V2, link.Region)
		}
	}
	return nil
}
