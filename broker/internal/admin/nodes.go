package admin

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/storage"
)

// nodeStatus has every key for every node, which cluster.Status would leave out when empty.
type nodeStatus struct {
	Name    string       `json:"name"`
	Address string       `json:"address"`
	Pulsar  string       `json:"pulsar"`
	HTTP    string       `json:"http"`
	Rack    string       `json:"rack"`
	Broker  bool         `json:"broker"`
	Bookie  bool         `json:"bookie"`
	Alive   bool         `json:"alive"`
	Load    cluster.Load `json:"load"`
	Bundles int          `json:"bundles"`
	storage.BookieInfo
}

func (a *api) listNodes(r *request) (any, error) { return a.nodeStatuses(r.ctx) }

// nodeStatuses lists the nodes even with an error, which means that their ledgers could not be counted.
func (a *api) nodeStatuses(ctx context.Context) ([]nodeStatus, error) {
	bookies, err := a.Storage.Bookies(ctx)
	bundles := map[string]int{}
	for _, owner := range a.Ownership.Owners() {
		bundles[owner]++
	}
	nodes := []nodeStatus{}
	for _, n := range a.Node.RegisteredNodes() {
		nodes = append(nodes, nodeStatus{
			Name: n.Name, Address: n.Address, Pulsar: n.Pulsar, HTTP: n.HTTP, Rack: n.Rack, Broker: n.Broker, Bookie: n.Bookie,
			Alive: n.Alive, Load: n.Load, Bundles: bundles[n.Name], BookieInfo: bookies[n.Name],
		})
	}
	return nodes, err
}

func (a *api) findNode(name string, is func(cluster.NodeStatus) bool) (cluster.NodeStatus, error) {
	registered := a.Node.RegisteredNodes()
	if i := slices.IndexFunc(registered, is); i >= 0 {
		return registered[i], nil
	}
	return cluster.NodeStatus{}, statusErrorf(http.StatusNotFound, "region %s has no node %.200q", a.Node.Region(), name)
}

func (a *api) namedNode(r *request) (cluster.NodeStatus, error) {
	name := r.pathValues["node"]
	return a.findNode(name, func(n cluster.NodeStatus) bool { return n.Name == name })
}

// drainNode starts a drain on POST, and calls it off on DELETE.
func (a *api) drainNode(r *request) (any, error) {
	node, err := a.namedNode(r)
	if err != nil {
		return nil, err
	}
	on := r.Method == post
	if err := a.Storage.Drain(r.ctx, node.Name, on); err != nil {
		return nil, bookieRefusal("drain", node.Name, err)
	}
	awaitVisible(a, r, nodesPath, func(nodes []nodeStatus) bool {
		return slices.ContainsFunc(nodes, func(n nodeStatus) bool { return n.Name == node.Name && n.Draining == on })
	})
	return nil, nil
}

func (a *api) removeNode(r *request) (any, error) {
	node, err := a.namedNode(r)
	if err != nil {
		return nil, err
	}
	if node.Alive {
		return nil, statusErrorf(http.StatusConflict, "node %s is running: drain it and stop it first", node.Name)
	}
	// The bookie goes first, so that a request which failed half way can be repeated.
	if err := a.Storage.RemoveBookie(r.ctx, node.Name); err != nil {
		return nil, bookieRefusal("remove", node.Name, err)
	}
	if found, err := a.Node.Remove(r.ctx, node.Name); err != nil {
		return nil, err
	} else if !found {
		return nil, statusErrorf(http.StatusNotFound, "region %s has no node %s", a.Node.Region(), node.Name)
	}
	awaitVisible(a, r, nodesPath, func(nodes []nodeStatus) bool {
		return !slices.ContainsFunc(nodes, func(n nodeStatus) bool { return n.Name == node.Name })
	})
	return nil, nil
}

func bookieRefusal(verb, node string, err error) error {
	if errors.Is(err, storage.ErrBookieNeeded) || errors.Is(err, storage.ErrNoBookie) {
		return statusErrorf(http.StatusConflict, "cannot %s node %s: %v", verb, node, err)
	}
	return err
}

func (a *api) brokers() []cluster.Member {
	return slices.DeleteFunc(a.Node.Members(), func(m cluster.Member) bool { return !m.Broker })
}

// brokerID names a broker by the host and port of its HTTP address, as Pulsar does.
func brokerID(m cluster.Member) string {
	_, address, _ := strings.Cut(cmp.Or(m.HTTP, m.HTTPS), "://")
	return address
}

// checkOwnRegion refuses a path that names another region than this one.
func (a *api) checkOwnRegion(r *request) error {
	name, given := r.pathValues["cluster"]
	if !given || name == a.Node.Region() {
		return nil
	}
	if _, err := a.findRegion(r); err != nil {
		return err
	}
	return statusErrorf(http.StatusNotImplemented, "region %s knows only its own brokers: ask region %s", a.Node.Region(), name)
}

func (a *api) listBrokers(r *request) (any, error) {
	ids := []string{}
	for _, broker := range a.brokers() {
		ids = append(ids, brokerID(broker))
	}
	return ids, a.checkOwnRegion(r)
}

// listOwnedBundles takes a broker's id, or its node's name.
func (a *api) listOwnedBundles(r *request) (any, error) {
	if err := a.checkOwnRegion(r); err != nil {
		return nil, err
	}
	id := r.pathValues["broker"]
	node, err := a.findNode(id, func(n cluster.NodeStatus) bool { return n.Name == id || brokerID(n.Member) == id })
	if err != nil {
		return nil, err
	}
	owned := jsonObject{}
	for bundle, owner := range a.Ownership.Owners() {
		if owner == node.Name {
			owned[bundle.Namespace+"/"+bundle.String()] = jsonObject{"broker_assignment": "shared", "is_controlled": false, "is_active": node.Alive}
		}
	}
	return owned, nil
}
