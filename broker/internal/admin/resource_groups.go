package admin

import (
	"maps"
	"slices"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/policy"
)

// resourceGroupHandlers serve this region's resource groups.
type resourceGroupHandlers struct{ *services }

func (h *resourceGroupHandlers) routes() []route {
	const path = v2 + "/resourcegroups/{group}"
	return []route{
		on(get+v2+"/resourcegroups", superuser, h.list),
		on(get+path, superuser, h.get),
		on(put+path, superuser, h.change),
		on(del+path, superuser, h.delete),
	}
}

func (h *resourceGroupHandlers) list(*request) (any, error) {
	return nonNilSlice(slices.Sorted(maps.Keys(h.Catalog.Groups.All()))), nil
}

func (h *resourceGroupHandlers) get(r *request) (any, error) {
	group, exists := h.Catalog.Groups.Get(r.pathValues["group"])
	if !exists {
		return nil, errcode.NotFound.Errorf("region %s has no resource group %.200q", h.Node.Region(), r.pathValues["group"])
	}
	return group, nil
}

// change makes a group, or sets those of its rates that the body has.
func (h *resourceGroupHandlers) change(r *request) (any, error) {
	if err := version.Require(h.Node.RegionVersion(), version.V2, "a resource group"); err != nil {
		return nil, errcode.Invalid.Wrap(err)
	}
	return nil, h.Catalog.Groups.Change(r.ctx, r.pathValues["group"], func(g *policy.ResourceGroup) error {
		return r.decode(jsonObject{
			"publishRateInMsgs": &g.PublishMessages, "publishRateInBytes": &g.PublishBytes,
			"dispatchRateInMsgs": &g.DispatchMessages, "dispatchRateInBytes": &g.DispatchBytes,
		}, `{"publishRateInMsgs": 1000}`)
	})
}

func (h *resourceGroupHandlers) delete(r *request) (any, error) {
	return nil, h.Catalog.Groups.Delete(r.ctx, r.pathValues["group"])
}
