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

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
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
	DisconnectClients bool                              `json:"vacate,omitempty"`
	Handovers         map[string]topic.ProducerHandover `json:"inherit,omitempty"`
	ListSchemas       bool                              `json:"schemas,omitempty"` // asks for their versions
	// RequireLease has a broker of the home answer only once it holds the lease.
	RequireLease bool `json:"serving,omitempty"`
	// ClientsToAuthorize are another region's clients, to be checked against this region's permissions.
	ClientsToAuthorize []movingClient `json:"visitors,omitempty"`

	// Topics are those that a broker is to answer for.
	Topics []string `json:"topics,omitempty"`
}

type movingClient struct {
	Topic string `json:"topic"`
	topic.AttachedClient
}

type regionState struct {
	Topics map[string]topic.FailoverStatus `json:"topics"`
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

// requireExpectedState returns a query's namespace, or an error if this node's failover state differs from the
// sender's.
func (s *Service) requireExpectedState(ctx context.Context, q *regionQuery) (names.Namespace, error) {
	namespace, err := names.ParseNamespace(q.Namespace)
	if err := cmp.Or(err, s.Catalog.Refresh(ctx)); err != nil {
		return namespace, err
	}
	if stateFingerprint(s.Catalog.Failovers.Get(namespace)) != q.ExpectedState {
		return namespace, errors.New("it has yet to hear of the move's last step")
	}
	return namespace, nil
}

func (s *Service) handleRegionQuery(ctx context.Context, q regionQuery) (regionState, error) {
	namespace, err := s.requireExpectedState(ctx, &q)
	if err != nil {
		return regionState{}, err
	}
	byOwner, err := s.topicsByOwner(ctx, namespace, q.CreateTopics)
	if err != nil {
		return regionState{}, err
	}
	whole := regionState{Topics: map[string]topic.FailoverStatus{}, Unauthorized: s.authorizationFailures(q.ClientsToAuthorize), KeyFingerprints: s.Auth.KeyFingerprints()}
	lease, _ := s.Topics.Leases().Status(namespace)
	whole.NoMajority = lease.CutOff
	q.ClientsToAuthorize = nil
	var mu sync.Mutex
	tasks.Each(slices.Collect(maps.Keys(byOwner)), maxConcurrency, func(broker string) {
		own := q
		own.Topics = byOwner[broker]
		ctx, cancel := s.whileAlive(ctx, broker)
		defer cancel()
		part, failure := geo.Call[regionState](ctx, s.Links, geo.Address{Region: s.Node.Region(), Node: broker}, brokerSubject, own)
		mu.Lock()
		defer mu.Unlock()
		maps.Copy(whole.Topics, part.Topics)
		if failure != nil {
			err = fmt.Errorf("node %s: %w", broker, failure)
		}
	})
	return whole, err
}

// topicsByOwner returns the topics of each live broker. One that has none still answers lookups, and so is asked too.
func (s *Service) topicsByOwner(ctx context.Context, namespace names.Namespace, more []string) (map[string][]string, error) {
	stored, err := s.Topics.List(ctx, namespace)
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
	for _, member := range s.Node.Members() {
		if member.Broker {
			byOwner[member.Name] = nil
		}
	}
	for _, name := range slices.Compact(all) {
		owner, _, err := s.Topics.Ownership().Locate(ctx, namespace.String(), name)
		if err != nil {
			return nil, err
		}
		byOwner[owner.Name] = append(byOwner[owner.Name], name)
	}
	return byOwner, nil
}

// whileAlive returns a context that ends once gossip has given a node up.
func (s *Service) whileAlive(ctx context.Context, node string) (context.Context, func()) {
	ctx, cancel := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for tasks.Sleep(ctx, 5*pollInterval) && s.Node.Alive(node) {
			continue
		}
		cancel()
	})
	return ctx, func() { cancel(); watcher.Wait() }
}

func (s *Service) handleBrokerQuery(ctx context.Context, q regionQuery) (regionState, error) {
	namespace, err := s.requireExpectedState(ctx, &q)
	if err != nil {
		return regionState{}, err
	}
	if lease, _ := s.Topics.Leases().Status(namespace); q.RequireLease && !lease.Serving && s.Catalog.Failovers.Get(namespace).Term.Home == s.Node.Region() {
		return regionState{}, errors.New("it is the home, and will serve once a majority of the regions has voted for it")
	}
	s.Topics.RefreshNamespace(namespace, q.DisconnectClients)
	a := regionState{Topics: map[string]topic.FailoverStatus{}}
	var mu sync.Mutex
	tasks.Each(q.Topics, maxConcurrency, func(name string) {
		status, failure := s.queryTopic(ctx, name, &q)
		mu.Lock()
		defer mu.Unlock()
		if failure == nil {
			a.Topics[name] = status
		} else if topic.CodeOf(failure) != topic.NotFound { // it has just been deleted
			err = failure
		}
	})
	return a, err
}

func (s *Service) queryTopic(ctx context.Context, name string, q *regionQuery) (topic.FailoverStatus, error) {
	parsed, err := names.ParseTopic(name)
	if err != nil {
		return topic.FailoverStatus{}, err
	}
	_, create := slices.BinarySearch(q.CreateTopics, name)
	t, err := s.Topics.Open(ctx, parsed, create)
	if err != nil {
		return topic.FailoverStatus{}, err
	}
	if q.ReplicateSubscriptions {
		err = t.ReplicateSubscriptions(ctx, q.ExceptSubscriptions[name])
	}
	if handover, given := q.Handovers[name]; given && err == nil {
		err = t.ApplyHandover(ctx, handover)
	}
	if q.DisconnectClients && err == nil {
		err = s.terminations.announce(ctx, announcement{t, q.Peer})
	}
	status := t.FailoverStatus(q.Peer, q.DisconnectClients)
	if q.ListSchemas && err == nil {
		status.Schemas, err = s.Topics.Schemas().Versions(ctx, parsed)
	}
	return status, err
}

func (s *Service) authorizationFailures(clients []movingClient) (reasons []string) {
	for _, v := range clients {
		name, _ := names.ParseTopic(v.Topic) // one that is no topic's is refused below
		who, err := s.Auth.CheckLogin(v.Pass)
		switch {
		case err != nil:
			reasons = append(reasons, err.Error())
		case v.Subscription == "" && !s.Catalog.Permissions.May(who, name, policy.Produce):
			reasons = append(reasons, fmt.Sprintf("role %q may not produce to %s", who.Name(), name))
		case v.Subscription != "" && !s.Catalog.Permissions.MaySubscribe(who, name, v.Subscription):
			reasons = append(reasons, fmt.Sprintf("role %q may not consume from %s", who.Name(), name))
		}
	}
	slices.Sort(reasons)
	return slices.Compact(reasons)
}
