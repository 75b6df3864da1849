package admin

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/policy"
)

// changeAutoFailover answers 204 once every region acts on the change, and otherwise 202 with those that will later.
func (h *namespacePolicyHandlers) changeAutoFailover(r *request, spec policy.Spec) (any, error) {
	n, err := h.find.namespace(r)
	if err == nil && r.Method == http.MethodPost {
		err = cmp.Or(h.checkAutoFailoverVersions(n), h.checkNewHome(r, n))
	}
	if err == nil {
		err = h.level().change(r, spec)
	}
	if err != nil {
		return nil, err
	}
	return pendingRegions(h.failover.AwaitRegions(r.ctx, n), nil)
}

// checkNewHome refuses a policy that would move the namespace to a region which is out of reach, and so leave it unserved.
func (h *namespacePolicyHandlers) checkNewHome(r *request, n policy.Namespace) error {
	var p policy.AutoFailover
	_ = json.Unmarshal(r.body, &p) // the change itself says what is wrong with a body
	term := h.catalog.Failovers.Get(n.Name).Term
	if len(p.Regions) == 0 || term.Home == "" || term.KeepsHomeUnder(p.Regions) {
		return nil
	}
	if home := p.Regions[0]; home != h.node.Region() && slices.Contains(h.catalog.Regions.Voters(), home) && !h.links.Up(home) {
		return errcode.Invalid.Errorf("this policy would move namespace %s from %s to %s, and the link to that is down: put a region that answers first", n.Name, term.Home, home)
	}
	return nil
}

// checkAutoFailoverVersions refuses the policy while a region could ignore it, and serve the namespace beside its home.
func (h *namespacePolicyHandlers) checkAutoFailoverVersions(n policy.Namespace) error {
	if err := version.Require(h.node.RegionVersion(), version.V2, "policy autoFailover"); err != nil {
		return errcode.Invalid.Wrap(err)
	}
	// A policy that is set can be changed while a region is away: that is when it needs changing.
	for _, link := range h.links.Status() {
		if !link.Up && n.AutoFailover == nil && !h.catalog.Regions.Retired(link.Region) {
			return errcode.Invalid.Errorf("policy autoFailover needs version %d in every region, and %s cannot be asked for its own, since the link to it is down: "+
				"mend the link, or retire the region", version.V2, link.Region)
		}
	}
	return h.refuseVersion1Regions(h.catalog.Regions.Voters())
}

func (h *namespacePolicyHandlers) refuseVersion1Regions(regions []string) error {
	for _, link := range h.links.Status() {
		if link.Up && link.Version < version.V2 && slices.Contains(regions, link.Region) {
			return errcode.Invalid.Errorf("policy autoFailover needs version %d in every region, and %s has version %d: there, %v", version.V2, link.Region, link.Version, version.ErrNotFinalized)
		}
	}
	return nil
}
