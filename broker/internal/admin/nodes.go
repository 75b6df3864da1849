package admin

import (
	"errors"
	"net/http"

	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/broker/internal/status"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/version"
)

// nodeHandlers list a region's nodes, take them out of it, and finalize its upgrade.
type nodeHandlers struct {
	find     finder
	node     *cluster.Node
	links    *geo.Links
	reporter *status.Reporter
	nodes    *ops.Nodes
}

func (h *nodeHandlers) routes() []route {
	const path = gemingaV1 + "/nodes/{node}"
	named := h.find.registeredNode
	return []route{
		on(ops.NodesRoute, superuser, func(r *request) (any, error) { return h.reporter.Nodes(r.ctx) }),
		on(del+path, superuser, perform(named, h.nodes.Remove)),
		on(post+path+"/drain", superuser, with(named, h.drain), allowedWhenFull),
		on(del+path+"/drain", superuser, with(named, h.drain)),
		on(get+gemingaV1+"/upgrade", superuser, h.getUpgrade),
		on(post+gemingaV1+"/upgrade", superuser, h.finalizeUpgrade, allowedWhenFull),
	}
}

// drain starts a drain on POST, and calls it off on DELETE.
func (h *nodeHandlers) drain(r *request, node cluster.NodeStatus) (any, error) {
	return nil, h.nodes.Drain(r.ctx, r.caller, node, r.Method == http.MethodPost)
}

type upgradeStatus struct {
	Region  string `json:"region"`
	Version int    `json:"version"`
	// NewestVersion is the highest that any node has, and OlderNodes are those that lack it.
	NewestVersion int                 `json:"newestVersion"`
	OlderNodes    []string            `json:"olderNodes"`
	Nodes         []cluster.NodeBuild `json:"nodes"`
	Links         []linkVersion       `json:"links"`
}

// linkVersion has no versions while the link is down.
type linkVersion struct {
	Region      string `json:"region"`
	Up          bool   `json:"up"`
	Version     int    `json:"version,omitempty"`
	PeerVersion int    `json:"peerVersion,omitempty"`
}

func (h *nodeHandlers) getUpgrade(r *request) (any, error) {
	u, err := h.node.Upgrade(r.ctx)
	if err != nil {
		return nil, err
	}
	s := upgradeStatus{Region: h.node.Region(), Version: u.Version, NewestVersion: version.Newest, Nodes: u.Nodes, Links: []linkVersion{}}
	for _, node := range u.Nodes {
		s.NewestVersion = max(s.NewestVersion, node.MaxVersion)
	}
	s.OlderNodes = nonNilSlice(u.OlderNodes(s.NewestVersion))
	for _, l := range h.links.Status() {
		s.Links = append(s.Links, linkVersion{Region: l.Region, Up: l.Up, Version: l.Version, PeerVersion: l.PeerVersion})
	}
	return s, nil
}

func (h *nodeHandlers) finalizeUpgrade(r *request) (any, error) {
	if err := h.node.FinalizeUpgrade(r.ctx); errors.Is(err, cluster.ErrOlderNodes) {
		return nil, errcode.Conflict.Wrap(err)
	} else if err != nil {
		return nil, err
	}
	return h.getUpgrade(r)
}
