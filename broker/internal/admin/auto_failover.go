package admin

import (
	"cmp"
	"encoding/json"
	"slices"

	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/policy"
)

// changeAutoFailover answers 204 once every region acts on the change, and otherwise 202 with those that will later.
func (a *api) changeAutoFailover(r *request, spec policy.Spec) (any, error) {
	n, err := a.findNamespace(r)
	if err == nil && r.Method == post {
		err = cmp.Or(a.checkAutoFailoverVersions(n), a.checkNewHome(r, n))
	}
	if err == nil {
		err = namespaceLevel.change(a, r, spec)
	}
	if err != nil {
		return nil, err
	}
	if pending := a.Failover.AwaitRegions(r.ctx, n); len(pending) > 0 {
		return pendingRegions{pending}, nil
	}
	return nil, nil
}

// checkNewHome refuses a policy that would move the namespace to a region which is out of reach, and so leave it unserved.
func (a *api) checkNewHome(r *request, n policy.Namespace) error {
	var p policy.AutoFailover
	_ = json.Unmarshal(r.body, &p) // the change itself says what is wrong with a body
	term := a.Catalog.Failovers.Get(n.Name).Term
	if len(p.Regions) == 0 || term.Home == "" || term.KeepsHomeUnder(p.Regions) {
		return nil
	}
	if home := p.Regions[0]; home != a.Node.Region() && slices.Contains(a.Catalog.Regions.Voters(), home) && !a.Links.Up(home) {
		return preconditionFailed("this policy would move namespace %s from %s to %s, and the link to that is down: put a region that answers first", n.Name, term.Home, home)
	}
	return nil
}

// checkAutoFailoverVersions refuses the policy while a region could ignore it, and serve the namespace beside its home.
func (a *api) checkAutoFailoverVersions(n policy.Namespace) error {
	if err := version.Require(a.Node.RegionVersion(), version.V2, "policy autoFailover"); err != nil {
		return preconditionFailed("%v", err)
	}
	// A policy that is set can be changed while a region is away: that is when it needs changing.
	for _, link := range a.Links.Status() {
		if !link.Up && n.AutoFailover == nil && !a.Catalog.Regions.Retired(link.Region) {
			return preconditionFailed("policy autoFailover needs version %d in every region, and %s cannot be asked for its own, since the link to it is down: "+
				"mend the link, or retire the region", version.V2, link.Region)
		}
	}
	return a.refuseVersion1Regions(a.Catalog.Regions.Voters())
}

func (a *api) refuseVersion1Regions(regions []string) error {
	for _, link := range a.Links.Status() {
		if link.Up && link.Version < version.V2 && slices.Contains(regions, link.Region) {
			return preconditionFailed("policy autoFailover needs version %d in every region, and %s has version %d: there, %v", version.V2, link.Region, link.Version, version.ErrNotFinalized)
		}
	}
	return nil
}
