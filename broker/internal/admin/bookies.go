package admin

import (
	"cmp"
	"strings"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/storage"
)

// bookieHandlers list a region's bookies, and say where they stand. A bookie's id is its node's name.
type bookieHandlers struct{ *services }

func (h *bookieHandlers) routes() []route {
	const racks = v2 + "/bookies/racks-info"
	return []route{
		on(get+v2+"/bookies/all", superuser, h.listBookies),
		on(get+racks, superuser, with(h.places, h.listRacks)),
		on(get+racks+"/{bookie}", superuser, with(h.places, h.getRack)),
		on(post+racks+"/{bookie}", superuser, h.setRack),
		on(del+racks+"/{bookie}", superuser, h.deleteRack),
	}
}

func (h *bookieHandlers) listBookies(*request) (any, error) {
	bookies := []jsonObject{}
	for _, node := range h.Node.RegisteredNodes() {
		if node.Bookie {
			bookies = append(bookies, jsonObject{"bookieId": node.Name})
		}
	}
	return jsonObject{"bookies": bookies}, nil
}

// places returns what admins have said of the bookies. Where they have named no rack, it has that of the node's configuration.
func (h *bookieHandlers) places(r *request) (map[string]storage.RackInfo, error) {
	places, err := h.Storage.Racks().All(r.ctx)
	for _, node := range h.Node.RegisteredNodes() {
		if info := places[node.Name]; node.Bookie && node.Rack != "" {
			info.Rack, info.Group = cmp.Or(info.Rack, node.Rack), cmp.Or(info.Group, "default")
			places[node.Name] = info
		}
	}
	return places, err
}

// rackData is Pulsar's form of a bookie's place, without its group.
type rackData struct {
	Rack     string `json:"rack,omitempty"`
	Hostname string `json:"hostname,omitempty"`
}

func (h *bookieHandlers) listRacks(_ *request, places map[string]storage.RackInfo) (any, error) {
	groups := jsonObject{}
	for bookie, info := range places {
		groups.child(info.Group)[bookie] = rackData{info.Rack, info.Hostname}
	}
	return groups, nil
}

func (h *bookieHandlers) getRack(r *request, places map[string]storage.RackInfo) (any, error) {
	info, placed := places[r.pathValues["bookie"]]
	if !placed {
		return nil, errcode.NotFound.Errorf("bookie %.200q has no rack", r.pathValues["bookie"])
	}
	return rackData{info.Rack, info.Hostname}, nil
}

// setRack takes a bookie that has yet to join, with a warning.
func (h *bookieHandlers) setRack(r *request) (any, error) {
	const longest = 255
	bookie, info := r.pathValues["bookie"], storage.RackInfo{Group: r.query.Get("group")}
	err := r.decode(jsonObject{"rack": &info.Rack, "hostname": &info.Hostname}, `{"rack": "r1"}`)
	switch {
	case err != nil:
		return nil, err
	case info.Group == "":
		return nil, errcode.Invalid.Errorf("name the bookie's group, as in ?group=default")
	case strings.Contains(strings.Trim(info.Rack, "/"), "/"):
		return nil, errcode.Invalid.Errorf("the rack %.200q has a slash inside, but racks have no levels", info.Rack)
	case max(len(bookie), len(info.Group), len(info.Rack), len(info.Hostname)) > longest:
		return nil, errcode.Invalid.Errorf("the names of a bookie, its group, its rack and its host have at most %d bytes", longest)
	}
	if err := version.Require(h.Node.RegionVersion(), version.V2, "setting a bookie's rack"); err != nil {
		return nil, errcode.Invalid.Wrap(err)
	}
	if node, _ := h.nodeCalled(bookie); !node.Bookie {
		r.query.Ignore("the rack, until a bookie named " + bookie + " joins")
	}
	return nil, h.Storage.Racks().Set(r.ctx, bookie, &info)
}

func (h *bookieHandlers) deleteRack(r *request) (any, error) {
	places, err := h.Storage.Racks().All(r.ctx)
	if _, placed := places[r.pathValues["bookie"]]; err != nil || !placed {
		return nil, cmp.Or(err, errcode.NotFound.Errorf("bookie %.200q has been given no rack, unless in its configuration", r.pathValues["bookie"]))
	}
	return nil, h.Storage.Racks().Set(r.ctx, r.pathValues["bookie"], nil)
}
