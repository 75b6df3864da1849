package failover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// responder answers the queries of a move's steps, for the whole region or for this broker's topics.
type responder struct {
	*Options
	terminations *terminationAnnouncer
	barriers     *handoverBarriers
}

// requireExpectedState returns a query's namespace, or an error if this node's failover state differs from the
// sender's.
func (r responder) requireExpectedState(ctx context.Context, q *regionQuery) (names.Namespace, error) {
	namespace, err := names.ParseNamespace(q.Namespace)
	if err := cmp.Or(err, r.Catalog.Refresh(ctx)); err != nil {
		return namespace, err
	}
	if stateFingerprint(r.Catalog.Failovers.Get(namespace)) != q.ExpectedState {
		return namespace, errors.New("it has yet to hear of the move's last step")
	}
	return namespace, nil
}

func (r responder) answerForRegion(ctx context.Context, q regionQuery) (regionState, error) {
	namespace, err := r.requireExpectedState(ctx, &q)
	if err != nil {
		return regionState{}, err
	}
	byOwner, err := r.topicsByOwner(ctx, namespace, q.CreateTopics)
	if err != nil {
		return regionState{}, err
	}
	whole := regionState{Topics: map[string]topicStatus{}, Unauthorized: r.authorizationFailures(q.ClientsToAuthorize), KeyFingerprints: r.Auth.KeyFingerprints()}
	lease, _ := r.Leases.Status(namespace)
	whole.NoMajority = lease.CutOff
	q.ClientsToAuthorize = nil
	parts, failures := gather(slices.Collect(maps.Keys(byOwner)), func(broker string) (regionState, error) {
		own := q
		own.Topics = byOwner[broker]
		ctx, cancel := r.Node.WhileAlive(ctx, broker)
		defer cancel()
		return geo.Call[regionState](ctx, r.Links, geo.Address{Region: r.Node.Region(), Node: broker}, brokerSubject, own)
	})
	for broker, err := range failures {
		return regionState{}, fmt.Errorf("node %s: %w", broker, err)
	}
	for _, part := range parts {
		maps.Copy(whole.Topics, part.Topics)
	}
	return whole, nil
}

// topicsByOwner returns the topics of each live broker. One that has none still answers lookups, and so is asked too.
func (r responder) topicsByOwner(ctx context.Context, namespace names.Namespace, more []string) (map[string][]string, error) {
	stored, err := r.Directory.List(ctx, namespace)
	if err != nil {
		return nil, err
	}
	all := slices.Clone(more)
	for _, name := range stored {
		if name.Persistent { // the others have nothing to hand over
			all = append(all, name.String())
		}
	}
	slices.Sort(all)
	byOwner := map[string][]string{}
	for _, member := range r.Node.Members() {
		if member.Broker {
			byOwner[member.Name] = nil
		}
	}
	for _, name := range slices.Compact(all) {
		owner, _, err := r.Ownership.Locate(ctx, namespace.String(), name)
		if err != nil {
			return nil, err
		}
		byOwner[owner.Name] = append(byOwner[owner.Name], name)
	}
	return byOwner, nil
}

func (r responder) answerForBroker(ctx context.Context, q regionQuery) (regionState, error) {
	namespace, err := r.requireExpectedState(ctx, &q)
	if err != nil {
		return regionState{}, err
	}
	if lease, _ := r.Leases.Status(namespace); q.RequireLease && !lease.Serving && r.Catalog.Failovers.Get(namespace).Term.Home == r.Node.Region() {
		return regionState{}, errors.New("it is the home, and will serve once a majority of the regions has voted for it")
	}
	r.Topics.RefreshNamespace(namespace, q.DisconnectClients)
	statuses, failures := gather(q.Topics, func(name string) (topicStatus, error) { return r.queryTopic(ctx, name, &q) })
	for _, err := range failures {
		if errcode.Of(err) != errcode.NotFound { // or it has just been deleted
			return regionState{}, err
		}
	}
	return regionState{Topics: statuses}, nil
}

func (r responder) queryTopic(ctx context.Context, name string, q *regionQuery) (topicStatus, error) {
	parsed, err := names.ParseTopic(name)
	if err != nil {
		return topicStatus{}, err
	}
	_, create := slices.BinarySearch(q.CreateTopics, name)
	t, err := r.Topics.Open(ctx, parsed, create)
	if err != nil {
		return topicStatus{}, err
	}
	if q.ReplicateSubscriptions {
		err = t.Subscriptions().ReplicateAll(ctx, q.ExceptSubscriptions[name])
	}
	if producers, given := q.ProducerStates[name]; given && err == nil {
		err = adoptProducerState(ctx, t, producers)
	}
	if q.DisconnectClients && err == nil {
		err = r.terminations.announce(ctx, announcement{t, q.Peer})
	}
	status := r.barriers.status(t, q.Peer, q.DisconnectClients)
	if q.ListSchemas && err == nil {
		status.Schemas, err = r.Schemas.Versions(ctx, parsed)
	}
	return status, err
}

func (r responder) authorizationFailures(clients []movingClient) (reasons []string) {
	for _, c := range clients {
		name, _ := names.ParseTopic(c.Topic) // one that is no topic's is refused below
		who, err := r.Auth.CheckLogin(c.Pass)
		switch {
		case err != nil:
			reasons = append(reasons, err.Error())
		case c.Subscription == "" && !r.Catalog.Permissions.May(who, name, policy.Produce):
			reasons = append(reasons, fmt.Sprintf("role %q may not produce to %s", who.Name(), name))
		case c.Subscription != "" && !r.Catalog.Permissions.MaySubscribe(who, name, c.Subscription):
			reasons = append(reasons, fmt.Sprintf("role %q may not consume from %s", who.Name(), name))
		}
	}
	slices.Sort(reasons)
	return slices.Compact(reasons)
}
