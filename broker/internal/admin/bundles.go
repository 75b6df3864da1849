package admin

import (
	"cmp"
	"fmt"
	"math"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/geminga-mq/geminga/broker/internal/ops"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// bundleHandlers show, move and split a namespace's bundles.
type bundleHandlers struct{ *services }

func (h *bundleHandlers) routes() []route {
	const path = ops.NamespacePath + "/{bundle}"
	return []route{
		on(ops.BundlesRoute, tenantAdmin, with(h.findNamespace, h.getBundles)),
		on(put+ops.NamespacePath+"/unload", superuser, performWith(h.findBundle, h.destination, h.ops.Bundles.Unload), allowedWhenFull),
		on(put+path+"/unload", superuser, performWith(h.findBundle, h.destination, h.ops.Bundles.Unload), allowedWhenFull),
		on(put+path+"/split", superuser, with(h.findBundle, h.split)),
		on(get+path+"/topicHashPositions", tenantAdmin, with(h.findBundle, h.getHashPositions)),
	}
}

type bundlesData struct {
	Boundaries []string `json:"boundaries"`
	Count      int      `json:"numBundles"`
}

func (h *bundleHandlers) getBundles(r *request, n policy.Namespace) (any, error) {
	bundles, err := h.Ownership.Bundles(r.ctx, n.Name.String())
	data := bundlesData{Count: len(bundles), Boundaries: []string{"0x00000000"}}
	for _, bundle := range bundles {
		data.Boundaries = append(data.Boundaries, fmt.Sprintf("0x%08x", bundle.High))
	}
	return data, err
}

// parse returns the number of bundles, and the hashes between them unless they are equal.
func (b bundlesData) parse() (count int, cuts []uint32, err error) {
	if len(b.Boundaries) == 0 {
		return b.Count, nil, nil
	}
	for _, text := range b.Boundaries {
		hash, err := strconv.ParseUint(text, 0, 32)
		if err != nil {
			return 0, nil, errcode.Malformed.Errorf("a bundle's boundary is a hash such as 0x40000000, not %.50q", text)
		}
		cuts = append(cuts, uint32(hash))
	}
	cuts = slices.Compact(slices.Sorted(slices.Values(cuts)))
	count = len(cuts) - 1
	if cuts[0] != 0 || cuts[count] != math.MaxUint32 {
		return 0, nil, errcode.Malformed.Errorf("the bundles' boundaries must go from 0x00000000 to 0xffffffff")
	}
	for i, cut := range cuts[:count] {
		if uint64(cut) != uint64(i)*((math.MaxUint32+1)/uint64(count)) {
			return count, cuts[1:count], nil
		}
	}
	return count, nil, nil
}

// findBundle also takes LARGEST, for the bundle with most topics, and HOT, for the one with most traffic.
func (h *bundleHandlers) findBundle(r *request) (ops.Scope, error) {
	by, chosen := map[string]ops.Measure{"LARGEST": ops.ByCount, "HOT": ops.ByBytes}[r.pathValues["bundle"]]
	if !chosen {
		return h.findScope(r)
	}
	n, err := h.findNamespace(r)
	if err != nil {
		return ops.Scope{}, err
	}
	return h.ops.Bundles.Heaviest(r.ctx, r.caller, n.Name, by)
}

// destination returns the node that the query names, if it names one.
func (h *bundleHandlers) destination(r *request) (string, error) {
	given := r.query.Get("destinationBroker")
	if given == "" {
		return "", nil
	}
	node, err := h.findBroker(given)
	if err != nil || !node.Alive || !node.Broker {
		return "", errcode.Conflict.Errorf("%.200q is no broker that is up: those are %s", given, strings.Join(listOf(h.Node.LiveBrokers(), brokerID), ", "))
	}
	return node.Name, nil
}

func (h *bundleHandlers) split(r *request, scope ops.Scope) (any, error) {
	// With no word on it, the parts are placed afresh.
	keep := r.query.Has("unload") && !r.boolQuery("unload")
	at, err := h.splitPoints(r, scope)
	if err != nil {
		return nil, err
	}
	if len(at) == 0 { // Pulsar reports success
		r.query.Ignore("the split, which would divide nothing")
		return nil, nil
	}
	return nil, h.ops.Bundles.Split(r.ctx, r.caller, scope, at, keep)
}

func (h *bundleHandlers) splitPoints(r *request, scope ops.Scope) (at []uint32, err error) {
	const inHalves, byTopics, byTraffic, atPositions = "range_equally_divide", "topic_count_equally_divide", "flow_or_qps_equally_divide", "specified_positions_divide"
	var positions []int64
	if err := r.decodeIfGiven(&positions, "[1073741824]"); err != nil {
		return nil, err
	}
	switch algorithm := cmp.Or(r.query.Get("splitAlgorithmName"), inHalves); {
	case (algorithm == atPositions) != (len(positions) > 0):
		return nil, errcode.Invalid.Errorf("%s needs positions, such as [1073741824], and no other algorithm takes any", atPositions)
	case algorithm == inHalves:
		return []uint32{scope.Bundle.Middle()}, nil
	case algorithm == byTopics:
		return h.ops.Bundles.Median(r.ctx, r.caller, scope, ops.ByCount)
	case algorithm == byTraffic:
		return h.ops.Bundles.Median(r.ctx, r.caller, scope, ops.ByMessages)
	case algorithm != atPositions:
		return nil, errcode.Invalid.Errorf("there is no algorithm %.100q: there are %s, %s, %s and %s", algorithm, inHalves, byTopics, byTraffic, atPositions)
	}
	for _, position := range slices.Compact(slices.Sorted(slices.Values(positions))) {
		if int64(scope.Bundle.Low) < position && position < int64(scope.Bundle.High) {
			at = append(at, uint32(position))
		} else {
			r.query.Ignore(fmt.Sprintf("the position %d, which is not inside the bundle", position))
		}
	}
	return at, nil
}

// getHashPositions keeps to the topics that the query names, and their partitions, if it names any.
func (h *bundleHandlers) getHashPositions(r *request, scope ops.Scope) (any, error) {
	wanted := map[names.Topic]bool{}
	for _, given := range r.query.All("topics") {
		if given == "" {
			continue
		}
		if unescaped, err := url.QueryUnescape(given); err == nil { // the Java client escapes it twice
			given = unescaped
		}
		name, err := names.ParseTopic(given)
		if err != nil {
			return nil, errcode.Invalid.Wrap(err)
		}
		wanted[name] = true
	}
	topics, err := h.ops.Bundles.Topics(r.ctx, scope)
	positions := map[string]uint32{}
	for _, name := range topics {
		if parent, _ := name.Partition(); len(wanted) == 0 || wanted[name] || wanted[parent] {
			positions[name.String()] = cluster.Hash(name.String())
		}
	}
	return jsonObject{"namespace": scope.Namespace.String(), "bundle": scope.Bundle.String(), "topicHashPositions": positions}, err
}
