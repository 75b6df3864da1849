package admin

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/policy"
)

// brokerHandlers serve Pulsar's view of a region's brokers, and their dynamic settings.
type brokerHandlers struct {
	find      finder
	node      *cluster.Node
	catalog   *policy.Catalog
	ownership *cluster.Ownership
	registry  *registry.Registry
	rpc       *adminrpc.Client
}

func (h *brokerHandlers) routes() []route {
	const path, settings = v2 + "/brokers", v2 + "/brokers/configuration"
	return []route{
		on(get+path+"/version", authenticated, func(*request) (any, error) { return plainText(version.String()), nil }),
		on(get+path+"/leaderBroker", superuser, h.getLeader),
		on(get+path+"/backlog-quota-check", superuser, h.checkQuotas),
		on(get+path+"/internal-configuration", superuser, notImplementedBecause("a region has no ZooKeeper or BookKeeper whose addresses it could give")),
		on(get+settings, superuser, h.listSettings),
		on(get+settings+"/values", superuser, h.getSettingOverrides),
		on(get+settings+"/runtime", superuser, h.getEffectiveSettings),
		on(post+settings+"/{setting}/{value}", superuser, h.setSetting),
		on(del+settings+"/{setting}", superuser, h.resetSetting),
		// These go last, since they would take the others' names for those of clusters.
		on(get+path, superuser, h.listBrokers),
		on(get+path+"/{cluster}", superuser, h.listBrokers),
		on(get+path+"/{cluster}/{broker}/ownedNamespaces", superuser, h.listOwnedBundles),
	}
}

// getLeader names the first broker that is up. None leads, but tools need every node to name the same one.
func (h *brokerHandlers) getLeader(*request) (any, error) {
	brokers := h.rpc.Brokers()
	if len(brokers) == 0 {
		return nil, errcode.NotFound.Errorf("region %s has no broker up", h.node.Region())
	}
	return jsonObject{"brokerId": brokerID(brokers[0]), "serviceUrl": cmp.Or(brokers[0].HTTP, brokers[0].HTTPS)}, nil
}

func (h *brokerHandlers) checkQuotas(r *request) (any, error) {
	h.registry.CheckPolicies(r.ctx, time.Now())
	return nil, r.ctx.Err()
}

func (h *brokerHandlers) listSettings(*request) (any, error) {
	_, inForce := h.catalog.Defaults.Settings()
	return slices.Sorted(maps.Keys(inForce)), nil
}

func (h *brokerHandlers) getSettingOverrides(*request) (any, error) {
	given, _ := h.catalog.Defaults.Settings()
	return given, nil
}

func (h *brokerHandlers) getEffectiveSettings(*request) (any, error) {
	_, inForce := h.catalog.Defaults.Settings()
	return inForce, nil
}

// setSetting answers 200, unlike every other write. Programs written for Pulsar check that.
func (h *brokerHandlers) setSetting(r *request) (any, error) {
	return plainText(""), h.catalog.Defaults.Set(r.ctx, r.pathValues["setting"], new(r.pathValues["value"]))
}

func (h *brokerHandlers) resetSetting(r *request) (any, error) {
	return nil, h.catalog.Defaults.Set(r.ctx, r.pathValues["setting"], nil)
}

// brokerID names a broker by the host and port of its HTTP address, as Pulsar does.
func brokerID(m cluster.Member) string {
	_, address, _ := strings.Cut(cmp.Or(m.HTTP, m.HTTPS), "://")
	return address
}

// checkOwnRegion refuses a path that names another region than this one.
func (h *brokerHandlers) checkOwnRegion(r *request) error {
	name, given := r.pathValues["cluster"]
	if !given || name == h.node.Region() {
		return nil
	}
	if _, err := h.find.region(r); err != nil {
		return err
	}
	return errcode.Unsupported.Errorf("region %s knows only its own brokers: ask region %s", h.node.Region(), name)
}

func (h *brokerHandlers) listBrokers(r *request) (any, error) {
	ids := []string{}
	for _, broker := range h.rpc.Brokers() {
		ids = append(ids, brokerID(broker))
	}
	return ids, h.checkOwnRegion(r)
}

// listOwnedBundles takes a broker's id, or its node's name.
func (h *brokerHandlers) listOwnedBundles(r *request) (any, error) {
	if err := h.checkOwnRegion(r); err != nil {
		return nil, err
	}
	node, err := h.find.nodeCalled(r.pathValues["broker"], nodeName, brokerID)
	if err != nil {
		return nil, err
	}
	owned := jsonObject{}
	for bundle, owner := range h.ownership.Owners() {
		if owner == node.Name {
			owned[bundle.Namespace+"/"+bundle.String()] = jsonObject{"broker_assignment": "shared", "is_controlled": false, "is_active": node.Alive}
		}
	}
	return owned, nil
}
