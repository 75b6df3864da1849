package lookup

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/broker/internal/schema"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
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
func (r *Resolver) PinnedElsewhere(name names.Namespace) (region Endpoint, elsewhere bool) {
	if name.Region == "" || name.Region == r.Region {
		return region, false
	}
	if namespace, _ := r.Catalog.Namespaces.Get(name); !namespace.ServedIn(name.Region) {
		return region, false
	}
	return r.addressesOf(name.Region), true
}

func (r *Resolver) askPinnedRegion(ctx context.Context, name names.Topic, mayCreate bool) (pinnedResponse, error) {
	region := r.RegionToAsk(ctx, name.Namespace).Name
	answer, err := geo.Call[pinnedResponse](ctx, r.Links, geo.Address{Region: region}, pinnedSubject, pinnedRequest{name.String(), mayCreate})
	if err != nil {
		return answer, errcode.Unavailable.Errorf("asking region %s, which serves topic %s: %v", region, name, err)
	}
	return answer, nil
}

func (r *Resolver) answerPinned(ctx context.Context, q pinnedRequest) (answer pinnedResponse, err error) {
	name, err := names.ParseTopic(q.Topic)
	if err != nil {
		return answer, err
	}
	if r.servedElsewhere(name.Namespace) {
		return answer, rules.ErrNotServed(name.Namespace, r.Region)
	}
	answer.Partitions, err = r.Partitions(ctx, name, q.MayCreate)
	if err == nil {
		answer.Exists, err = r.Exists(ctx, name)
	}
	return answer, err
}

// Partitions returns how many a topic has, for a client that is about to use it, in a region that serves it.
func (r *Resolver) Partitions(ctx context.Context, name names.Topic, mayCreate bool) (int, error) {
	if !r.servedElsewhere(name.Namespace) {
		return r.Topics.PartitionsForClient(ctx, name, mayCreate)
	}
	answer, err := r.askPinnedRegion(ctx, name, mayCreate)
	return answer.Partitions, err
}

// Exists reports whether a topic or a partition exists, in a region that serves it.
func (r *Resolver) Exists(ctx context.Context, name names.Topic) (bool, error) {
	if !r.servedElsewhere(name.Namespace) {
		return r.Directory.Exists(ctx, name)
	}
	answer, err := r.askPinnedRegion(ctx, name, false)
	return answer.Exists, err
}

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

// servedElsewhere reports whether other regions answer clients' questions about a namespace for this one.
func (r *Resolver) servedElsewhere(namespace names.Namespace) bool {
	_, pinned := r.PinnedElsewhere(namespace)
	return pinned || r.Catalog.Terms.IsWitnessFor(namespace)
}

// RegionToAsk returns one that serves a namespace which this region does not. A standby will do if the home is out of reach.
func (r *Resolver) RegionToAsk(ctx context.Context, namespace names.Namespace) Endpoint {
	if namespace.Region != "" {
		return r.addressesOf(namespace.Region)
	}
	home := r.awaitHome(ctx, namespace, false)
	status, _ := r.Leases.Status(namespace)
	for _, region := range append([]string{home}, r.Catalog.Failovers.Get(namespace).Term.Regions...) {
		if slices.Contains(status.Reachable, region) {
			return r.addressesOf(region)
		}
	}
	return r.addressesOf(home)
}

func (r *Resolver) askServingRegion(ctx context.Context, namespace names.Namespace, q unservedRequest) (unservedResponse, error) {
	region := r.RegionToAsk(ctx, namespace).Name
	answer, err := geo.Call[unservedResponse](ctx, r.Links, geo.Address{Region: region}, unservedSubject, q)
	if err != nil {
		return answer, errcode.Unavailable.Errorf("asking region %s, which serves namespace %s: %v", region, namespace, err)
	}
	return answer, nil
}

// List returns a namespace's topics, from a region that serves it.
func (r *Resolver) List(ctx context.Context, namespace names.Namespace) (topics []names.Topic, err error) {
	if !r.Catalog.Terms.IsWitnessFor(namespace) {
		return r.Directory.List(ctx, namespace)
	}
	answer, err := r.askServingRegion(ctx, namespace, unservedRequest{Namespace: namespace.String()})
	for _, text := range answer.Topics {
		if name, err := names.ParseTopic(text); err == nil {
			topics = append(topics, name)
		}
	}
	return topics, err
}

// Schema returns a version of a topic's schema, or with nil the latest, from a region that serves it.
func (r *Resolver) Schema(ctx context.Context, name names.Topic, version *int64) (schema.Version, error) {
	if !r.Catalog.Terms.IsWitnessFor(name.Namespace) {
		return r.ownSchema(ctx, name, version)
	}
	answer, err := r.askServingRegion(ctx, name.Namespace, unservedRequest{Topic: name.String(), Version: version})
	if err != nil || answer.Schema == nil {
		return schema.Version{}, cmp.Or(err, schema.ErrNotFound)
	}
	return *answer.Schema, nil
}

func (r *Resolver) ownSchema(ctx context.Context, name names.Topic, version *int64) (schema.Version, error) {
	if version == nil {
		return r.Schemas.Latest(ctx, name)
	}
	return r.Schemas.Get(ctx, name, *version)
}

func (r *Resolver) answerUnserved(ctx context.Context, q unservedRequest) (answer unservedResponse, err error) {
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
	topics, err := r.Directory.List(ctx, namespace)
	for _, name := range topics {
		answer.Topics = append(answer.Topics, name.String())
	}
	return answer, err
}
