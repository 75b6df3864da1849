package topic

import (
	"context"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// A namespace with a region in its name is served there alone, and other regions send its clients on. A client asks
// for a topic's partitions before it looks it up, and that answer cannot redirect. So the question is passed on.
// A region that only votes on the home of a namespace does the same.

const pinnedSubject = "pinned-topic"

type pinnedRequest struct {
	Topic     string `json:"topic"`
	MayCreate bool   `json:"mayCreate"`
}

type pinnedResponse struct {
	Partitions int  `json:"partitions"`
	Exists     bool `json:"exists"`
}

// PinnedElsewhere returns one address of each kind in the region that a namespace is pinned to, if that is not this one.
func (r *Registry) PinnedElsewhere(name names.Namespace) (region policy.Region, elsewhere bool) {
	if name.Region == "" || name.Region == r.node.Region() {
		return region, false
	}
	if namespace, _ := r.catalog.Namespaces.Get(name); !namespace.ServedIn(name.Region) {
		return region, false
	}
	return r.addressesOf(name.Region), true
}

func (r *Registry) askPinnedRegion(ctx context.Context, name names.Topic, mayCreate bool) (pinnedResponse, error) {
	region := r.RegionToAsk(ctx, name.Namespace).Name
	answer, err := geo.Call[pinnedResponse](ctx, r.links, geo.Address{Region: region}, pinnedSubject, pinnedRequest{name.String(), mayCreate})
	if err != nil {
		return answer, refuse(Unavailable, "asking region %s, which serves topic %s: %v", region, name, err)
	}
	return answer, nil
}

func (r *Registry) answerPinned(ctx context.Context, q pinnedRequest) (answer pinnedResponse, err error) {
	name, err := names.ParseTopic(q.Topic)
	if err != nil {
		return answer, err
	}
	if r.servedElsewhere(name.Namespace) {
		return answer, errNotServed(name.Namespace, r.node.Region())
	}
	answer.Partitions, err = r.PartitionsForClient(ctx, name, q.MayCreate)
	if err == nil {
		answer.Exists, err = r.Exists(ctx, name)
	}
	return answer, err
}
