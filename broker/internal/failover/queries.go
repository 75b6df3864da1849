package failover

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/internal/words"
	"github.com/geminga-mq/geminga/policy"
)

// The node that takes a step queries any node of a region, and that node queries each of the region's brokers.
const (
	regionSubject = "failover"
	brokerSubject = "failover of a broker"

	maxConcurrency = 16
)

// regionQuery asks for the failover status of a namespace's topics, after applying the actions in its other fields.
type regionQuery struct {
	Namespace string `json:"namespace"`
	// Peer is the region that the clients go to.
	Peer string `json:"peer"`
	// ExpectedState is the sender's stateFingerprint. A node whose catalog has a different one refuses the query.
	ExpectedState string `json:"expect"`

	// CreateTopics names topics that must exist, whatever the policy on making them.
	CreateTopics []string `json:"create,omitempty"`
	// ReplicateSubscriptions has every durable subscription replicated, but for those in ExceptSubscriptions.
	ReplicateSubscriptions bool                `json:"replicate,omitempty"`
	ExceptSubscriptions    map[string][]string `json:"except,omitempty"`
	// DisconnectClients closes the clients, and asks for the producer state that the target will need.
	DisconnectClients bool                     `json:"vacate,omitempty"`
	ProducerStates    map[string]producerState `json:"inherit,omitempty"`
	ListSchemas       bool                     `json:"schemas,omitempty"` // asks for their versions
	// RequireLease has a broker of the home answer only once it holds the lease.
	RequireLease bool `json:"serving,omitempty"`
	// ClientsToAuthorize are another region's clients, to be checked against this region's permissions.
	ClientsToAuthorize []movingClient `json:"visitors,omitempty"`

	// Topics are those that a broker is to answer for.
	Topics []string `json:"topics,omitempty"`
}

type movingClient struct {
	Topic string `json:"topic"`
	attachedClient
}

// regionState is the answer to a regionQuery.
type regionState struct {
	Topics map[string]topicStatus `json:"topics"`
	// Unauthorized says why some of the query's ClientsToAuthorize would be refused.
	Unauthorized    []string `json:"unwelcome,omitempty"`
	KeyFingerprints []string `json:"keyPrints,omitempty"`
	// NoMajority says that the region could not be the home under the policy autoFailover.
	NoMajority bool `json:"noMajority,omitempty"`
}

func stateFingerprint(f policy.Failover) string {
	f.LastMove = nil                            // a node of version 1 does not read it
	text, _ := json.Marshal([]any{f, f.Epochs}) // maps are written in order
	if f.Term.Home != "" {
		return fmt.Sprint(string(text), f.Term.Number, f.Term.Regions, f.Term.After)
	}
	return string(text)
}

func (a regionState) replicatedTopics() []string { return slices.Sorted(maps.Keys(a.producerStates())) }

func (a regionState) backlog() (entries int64) {
	for _, t := range a.Topics {
		entries += t.Backlog
	}
	return entries
}

func (a regionState) anyTopic(is func(topicStatus) bool) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(a.Topics)), is)
}

// describeLag says what a peer lacks, if anything.
func (a regionState) describeLag(peer string) string {
	for _, name := range a.replicatedTopics() {
		switch t := a.Topics[name]; {
		case t.CaughtUp:
		case t.Waiting != "":
			return fmt.Sprintf("%s is not copied: %s", name, t.Waiting)
		case t.Unconfirmed && t.Backlog == 0:
			return fmt.Sprintf("%s has messages that fewer than the %s of policy remoteAcks hold", name, words.Plural(t.RemoteAcks, "region", "regions"))
		default:
			return fmt.Sprintf("%s has yet to get %s, and the last acks of %s", peer, words.Plural(a.backlog(), "entry", "entries"), name)
		}
	}
	return ""
}

// localSubscriptions returns, by topic, the subscriptions that are not replicated.
func (a regionState) localSubscriptions() map[string][]string {
	local := map[string][]string{}
	for name, t := range a.Topics {
		for subscription, s := range t.Subscriptions {
			if !s.Replicated {
				local[name] = append(local[name], subscription)
			}
		}
	}
	return local
}

// producerStates returns those of the topics that are replicated to the peer.
func (a regionState) producerStates() map[string]producerState {
	states := map[string]producerState{}
	for name, t := range a.Topics {
		if t.Replicated {
			states[name] = t.ProducerState
		}
	}
	return states
}

// runningProducers returns only the running producers of each topic. That part is harmless to apply even if the
// move never happens.
func (a regionState) runningProducers() map[string]producerState {
	states := a.producerStates()
	for name, state := range states {
		states[name] = producerState{Running: state.Running}
	}
	return states
}

func (a regionState) movingClients() (all []movingClient) {
	for name, t := range a.Topics {
		for _, c := range t.Clients {
			all = append(all, movingClient{Topic: name, attachedClient: c})
		}
	}
	return all
}

// responder answers the queries of a move's steps, for the whole region or for this broker's topics.
type responder struct {
	*Options
	terminations *terminationAnnouncer
	barriers     sync.Map // *topic.Topic to *handoverBarrier, for the topics whose clients a move has closed
}

// requireExpectedState returns a query's namespace, or an error if this node's failover state differs from the
// sender's.
func (r *responder) requireExpectedState(ctx context.Context, q *regionQuery) (names.Namespace, error) {
	namespace, err := names.ParseNamespace(q.Namespace)
	err = cmp.Or(err, r.Catalog.Refresh(ctx))
	if err == nil && stateFingerprint(r.Catalog.Failovers.Get(namespace)) != q.ExpectedState {
		err = errors.New("it has yet to hear of the move's last step")
	}
	return namespace, err
}

func (r *responder) answerForRegion(ctx context.Context, q regionQuery) (regionState, error) {
	namespace, err := r.requireExpectedState(ctx, &q)
	if err != nil {
		return regionState{}, err
	}
	byOwner, err := r.topicsByOwner(ctx, namespace, q.CreateTopics)
	if err != nil {
		return regionState{}, err
	}
	whole := regionState{Topics: map[string]topicStatus{}, Unauthorized: r.authorizationFailures(q.ClientsToAuthorize), KeyFingerprints: r.Auth.KeyFingerprints()}
	whole.NoMajority = r.Leases.Status(namespace).CutOff
	q.ClientsToAuthorize = nil
	parts, failures := tasks.Gather(slices.Collect(maps.Keys(byOwner)), maxConcurrency, func(broker string) (regionState, error) {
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
func (r *responder) topicsByOwner(ctx context.Context, namespace names.Namespace, more []string) (map[string][]string, error) {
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
	for _, broker := range r.Node.LiveBrokerNames() {
		byOwner[broker] = nil
	}
	for _, name := range slices.Compact(all) {
		owner, _, err := r.Topics.Ownership().Locate(ctx, namespace.String(), name)
		if err != nil {
			return nil, err
		}
		byOwner[owner.Name] = append(byOwner[owner.Name], name)
	}
	return byOwner, nil
}

func (r *responder) answerForBroker(ctx context.Context, q regionQuery) (regionState, error) {
	namespace, err := r.requireExpectedState(ctx, &q)
	if err != nil {
		return regionState{}, err
	}
	if q.RequireLease && !r.Leases.Status(namespace).Serving && r.Catalog.Failovers.Get(namespace).Term.Home == r.Node.Region() {
		return regionState{}, errors.New("it is the home, and will serve once a majority of the regions has voted for it")
	}
	r.Topics.RefreshNamespace(namespace, q.DisconnectClients)
	statuses, failures := tasks.Gather(q.Topics, maxConcurrency, func(name string) (topicStatus, error) { return r.queryTopic(ctx, name, &q) })
	for _, err := range failures {
		if errcode.Of(err) != errcode.NotFound { // or it has just been deleted
			return regionState{}, err
		}
	}
	return regionState{Topics: statuses}, nil
}

func (r *responder) queryTopic(ctx context.Context, name string, q *regionQuery) (topicStatus, error) {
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
	status := r.statusOf(t, q.Peer, q.DisconnectClients)
	if q.ListSchemas && err == nil {
		status.Schemas, err = r.Schemas.Versions(ctx, parsed)
	}
	return status, err
}

func (r *responder) authorizationFailures(clients []movingClient) (reasons []string) {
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
