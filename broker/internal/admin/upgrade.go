package admin

import (
	"errors"
	"net/http"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/version"
)

const upgradePath = "/geminga/v1/upgrade"

var upgradeRoutes = []route{
	{get, upgradePath, superuser, getUpgrade},
	{post, upgradePath, superuser, finalizeUpgrade},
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

func getUpgrade(a *api, r *request) (any, error) {
	u, err := a.Node.Upgrade(r.ctx)
	if err != nil {
		return nil, err
	}
	s := upgradeStatus{Region: a.Node.Region(), Version: u.Version, NewestVersion: version.Newest, Nodes: u.Nodes, Links: []linkVersion{}}
	for _, node := range u.Nodes {
		s.NewestVersion = max(s.NewestVersion, node.MaxVersion)
	}
	s.OlderNodes = nonNilSlice(u.OlderNodes(s.NewestVersion))
	for _, l := range a.Links.Status() {
		s.Links = append(s.Links, linkVersion{Region: l.Region, Up: l.Up, Version: l.Version, PeerVersion: l.PeerVersion})
	}
	return s, nil
}

func finalizeUpgrade(a *api, r *request) (any, error) {
	if err := a.Node.FinalizeUpgrade(r.ctx); errors.Is(err, cluster.ErrOlderNodes) {
		return nil, statusErrorf(http.StatusConflict, "%v", err)
	} else if err != nil {
		return nil, err
	}
	return getUpgrade(a, r)
}
