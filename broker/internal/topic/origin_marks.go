package topic

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/storage"
)

// A topic that has no peers may have had some since the copy from which its region was put back. So before it
// goes on under its origin, it asks every other region how far that one knows the origin.

const originMarkSubject = "origin-mark"

type originMarkRequest struct {
	Topic       string `json:"topic"`
	Region      string `json:"region"`
	Incarnation uint64 `json:"life,string"`
}

// originMarkResponse has only the Owner if it comes from a node that does not own the topic.
type originMarkResponse struct {
	Owner   string `json:"owner,omitempty"`
	Highest uint64 `json:"highest,omitempty"`
}

// originMarks asks about the origins of one topic.
type originMarks struct {
	registry *Registry
	topic    names.Topic
}

// Regions returns the regions that the topic could have been replicated to.
func (o originMarks) Regions() []string {
	r := o.registry
	if o.topic.Namespace.Region != "" {
		return nil
	}
	return slices.DeleteFunc(r.catalog.Regions.Names(), func(name string) bool {
		region, _ := r.catalog.Regions.Get(name)
		return name == r.node.Region() || r.catalog.Regions.Retired(name) || (len(region.Geo) == 0 && !r.links.Up(name))
	})
}

// Highest returns the highest number of an origin that a region holds, or has an ack of.
func (o originMarks) Highest(ctx context.Context, region string, origin storage.Origin) (uint64, error) {
	question := originMarkRequest{o.topic.String(), origin.Region, origin.Incarnation}
	answer, err := geo.Call[originMarkResponse](ctx, o.registry.links, geo.Address{Region: region}, originMarkSubject, question)
	if err == nil && answer.Owner != "" {
		answer, err = geo.Call[originMarkResponse](ctx, o.registry.links, geo.Address{Region: region, Node: answer.Owner}, originMarkSubject, question)
	}
	if err == nil && answer.Owner != "" {
		err = errors.New("the topic is moving to another node there")
	}
	if err != nil {
		return 0, fmt.Errorf("asking %s: %w", region, err)
	}
	return answer.Highest, nil
}

func (r *Registry) answerOriginMark(ctx context.Context, q originMarkRequest) (originMarkResponse, error) {
	t, owner, err := r.loadForRegion(ctx, q.Topic)
	if t == nil {
		return originMarkResponse{Owner: owner}, err
	}
	return originMarkResponse{Highest: t.replica.Highest(storage.Origin{Region: q.Region, Incarnation: q.Incarnation})}, nil
}

// loadForRegion returns a topic that another region asks about, or else the node that owns it. It returns neither if there is no such topic.
func (r *Registry) loadForRegion(ctx context.Context, topic string) (t *Topic, owner string, err error) {
	name, err := names.ParseTopic(topic)
	if err != nil {
		return nil, "", err
	}
	if exists, err := r.storage.HasLog(ctx, name.LogName()); !exists {
		return nil, "", err
	}
	node, local, err := r.Locate(ctx, name)
	if err != nil || !local {
		return nil, node.Name, err
	}
	handle, err := r.loadOwned(ctx, name, false)
	if err != nil {
		return nil, "", err
	}
	return handle.topic.Load(), "", nil
}
