package topic

import (
	"context"
	"errors"
	"slices"

	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// A witness region only votes on a namespace's home, and holds none of its topics. Clients that list all regions still
// ask it for schemas and lists of topics, and those responses cannot redirect. So it passes the requests on.

const unservedSubject = "unserved-namespace"

// unservedRequest asks for a namespace's topics, or if it names a topic for a version of its schema.
type unservedRequest struct {
	Namespace string `json:"namespace,omitempty"`
	Topic     string `json:"topic,omitempty"`
	Version   *int64 `json:"version,omitempty"`
}

type unservedResponse struct {
	Topics []string        `json:"topics,omitempty"`
	Schema *schema.Version `json:"schema,omitempty"`
}

// IsWitnessFor reports whether a namespace has the policy autoFailover, and is not served in this region.
func (r *Registry) IsWitnessFor(namespace names.Namespace) bool {
	return r.catalog.Terms.IsWitnessFor(namespace)
}

// servedElsewhere reports whether other regions answer clients' questions about a namespace for this one.
func (r *Registry) servedElsewhere(namespace names.Namespace) bool {
	_, pinned := r.PinnedElsewhere(namespace)
	return pinned || r.IsWitnessFor(namespace)
}

// RegionToAsk returns one that serves a namespace which this region does not. A standby will do if the home is out of reach.
func (r *Registry) RegionToAsk(ctx context.Context, namespace names.Namespace) policy.Region {
	if namespace.Region != "" {
		return r.addressesOf(namespace.Region)
	}
	home := r.awaitHome(ctx, namespace, false)
	status, _ := r.leases.Status(namespace)
	for _, region := range append([]string{home}, r.catalog.Failovers.Get(namespace).Term.Regions...) {
		if slices.Contains(status.Reachable, region) {
			return r.addressesOf(region)
		}
	}
	return r.addressesOf(home)
}

func (r *Registry) askServingRegion(ctx context.Context, namespace names.Namespace, q unservedRequest) (unservedResponse, error) {
	region := r.RegionToAsk(ctx, namespace).Name
	answer, err := geo.Call[unservedResponse](ctx, r.links, geo.Address{Region: region}, unservedSubject, q)
	if err != nil {
		return answer, refuse(Unavailable, "asking region %s, which serves namespace %s: %v", region, namespace, err)
	}
	return answer, nil
}

// ListForClient is List in a region that serves the namespace.
func (r *Registry) ListForClient(ctx context.Context, namespace names.Namespace) (topics []names.Topic, err error) {
	if !r.IsWitnessFor(namespace) {
		return r.List(ctx, namespace)
	}
	answer, err := r.askServingRegion(ctx, namespace, unservedRequest{Namespace: namespace.String()})
	for _, text := range answer.Topics {
		if name, err := names.ParseTopic(text); err == nil {
			topics = append(topics, name)
		}
	}
	return topics, err
}

// SchemaForClient returns a version of a topic's schema, or with nil the latest, from a region that serves it.
func (r *Registry) SchemaForClient(ctx context.Context, name names.Topic, version *int64) (schema.Version, error) {
	if !r.IsWitnessFor(name.Namespace) {
		return r.ownSchema(ctx, name, version)
	}
	answer, err := r.askServingRegion(ctx, name.Namespace, unservedRequest{Topic: name.String(), Version: version})
	if err == nil && answer.Schema == nil {
		err = schema.ErrNotFound
	}
	return valueOf(answer.Schema), err
}

func (r *Registry) ownSchema(ctx context.Context, name names.Topic, version *int64) (schema.Version, error) {
	if version == nil {
		return r.schemas.Latest(ctx, name)
	}
	return r.schemas.Get(ctx, name, *version)
}

func (r *Registry) answerUnserved(ctx context.Context, q unservedRequest) (answer unservedResponse, err error) {
	if q.Topic != "" {
		name, err := names.ParseTopic(q.Topic)
		if err != nil {
			return answer, err
		}
		found, err := r.ownSchema(ctx, name, q.Version)
		if errors.Is(err, schema.ErrNotFound) {
			return answer, nil
		}
		return unservedResponse{Schema: &found}, err
	}
	namespace, err := names.ParseNamespace(q.Namespace)
	if err != nil {
		return answer, err
	}
	topics, err := r.List(ctx, namespace)
	for _, name := range topics {
		answer.Topics = append(answer.Topics, name.String())
	}
	return answer, err
}
