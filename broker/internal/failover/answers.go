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

// A move's leader asks any node of a region, and that one asks each of the region's brokers.
const (
	regionSubject = "failover"
	brokerSubject = "failover of a broker"

	atOnce = 16
)

// question asks how a namespace's topics stand, after doing what its other fields say.
type question struct {
	Namespace string `json:"namespace"`
	// Peer is the region that the clients go to.
	Peer string `json:"peer"`
	// Expect is the state of the move that the catalog must have.
	Expect string `json:"expect"`

	// Create names topics that must exist, whatever the policy on making them.
	Create []string `json:"create,omitempty"`
	// Replicate has every durable subscription replicated, but for those in Except.
	Replicate bool                `json:"replicate,omitempty"`
	Except    map[string][]string `json:"except,omitempty"`
	// Vacate closes the clients, and asks for the topics' legacies.
	Vacate  bool                    `json:"vacate,omitempty"`
	Inherit map[string]topic.Legacy `json:"inherit,omitempty"`
	Schemas bool                    `json:"schemas,omitempty"` // asks for their versions
	// Serving has a broker of the home answer only once it holds the lease.
	Serving bool `json:"serving,omitempty"`
	// Visitors are another region's clients, to be held against this one's permissions.
	Visitors []visitor `json:"visitors,omitempty"`

	// Topics are those that a broker is to answer for.
	Topics []string `json:"topics,omitempty"`
}

type visitor struct {
	Topic string `json:"topic"`
	topic.Attached
}

type answer struct {
	Topics map[string]topic.Standing `json:"topics"`
	// Unwelcome says why some of the visitors would be refused.
	Unwelcome []string `json:"unwelcome,omitempty"`
	KeyPrints []string `json:"keyPrints,omitempty"`
	// NoMajority says that the region could not be the home under the policy autoFailover.
	NoMajority bool `json:"noMajority,omitempty"`
}

func versionOf(f policy.Failover) string {
	f.Last = nil                                // a node of version 1 does not read it
	text, _ := json.Marshal([]any{f, f.Counts}) // maps are written in order
	if f.Term.Home != "" {
		return fmt.Sprint(string(text), f.Term.Number, f.Term.Regions, f.Term.After)
	}
	return string(text)
}

// catchUp returns a question's namespace, if this node knows what the asker knows.
func (s *Service) catchUp(ctx context.Context, q *question) (names.Namespace, error) {
	namespace, err := names.ParseNamespace(q.Namespace)
	if err := cmp.Or(err, s.Catalog.Refresh(ctx)); err != nil {
		return namespace, err
	}
	if versionOf(s.Catalog.Failover(namespace)) != q.Expect {
		return namespace, errors.New("it has yet to hear of the move's last step")
	}
	return namespace, nil
}

func (s *Service) answerForRegion(ctx context.Context, q question) (answer, error) {
	namespace, err := s.catchUp(ctx, &q)
	if err != nil {
		return answer{}, err
	}
	shares, err := s.share(ctx, namespace, q.Create)
	if err != nil {
		return answer{}, err
	}
	whole := answer{Topics: map[string]topic.Standing{}, Unwelcome: s.unwelcome(q.Visitors), KeyPrints: s.Auth.KeyPrints()}
	lease, _ := s.Topics.Leases().Status(namespace)
	whole.NoMajority, q.Visitors = lease.CutOff, nil
	var mu sync.Mutex
	tasks.Each(slices.Collect(maps.Keys(shares)), atOnce, func(broker string) {
		own := q
		own.Topics = shares[broker]
		ctx, cancel := s.whileAlive(ctx, broker)
		defer cancel()
		part, failure := geo.Ask[answer](ctx, s.Links, geo.Address{Region: s.Node.Region(), Node: broker}, brokerSubject, own)
		mu.Lock()
		defer mu.Unlock()
		if maps.Copy(whole.Topics, part.Topics); failure != nil {
			err = fmt.Errorf("node %s: %w", broker, failure)
		}
	})
	return whole, err
}

// share returns the topics of each live broker. One that has none still answers lookups, and so is asked too.
func (s *Service) share(ctx context.Context, namespace names.Namespace, more []string) (map[string][]string, error) {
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
	shares := map[string][]string{}
	for _, member := range s.Node.Members() {
		if member.Broker {
			shares[member.Name] = nil
		}
	}
	for _, name := range slices.Compact(all) {
		owner, _, err := s.Topics.Ownership().Locate(ctx, namespace.String(), name)
		if err != nil {
			return nil, err
		}
		shares[owner.Name] = append(shares[owner.Name], name)
	}
	return shares, nil
}

// whileAlive returns a context that ends once gossip has given a node up.
func (s *Service) whileAlive(ctx context.Context, node string) (context.Context, func()) {
	ctx, cancel := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for tasks.Sleep(ctx, 5*pollPause) && s.Node.Alive(node) {
			continue
		}
		cancel()
	})
	return ctx, func() { cancel(); watcher.Wait() }
}

func (s *Service) answerForBroker(ctx context.Context, q question) (answer, error) {
	namespace, err := s.catchUp(ctx, &q)
	if err != nil {
		return answer{}, err
	}
	if lease, _ := s.Topics.Leases().Status(namespace); q.Serving && !lease.Serving && s.Catalog.Failover(namespace).Term.Home == s.Node.Region() {
		return answer{}, errors.New("it is the home, and will serve once a majority of the regions has voted for it")
	}
	s.Topics.Review(namespace, q.Vacate)
	a := answer{Topics: map[string]topic.Standing{}}
	var mu sync.Mutex
	tasks.Each(q.Topics, atOnce, func(name string) {
		standing, failure := s.visit(ctx, name, &q)
		mu.Lock()
		defer mu.Unlock()
		if failure == nil {
			a.Topics[name] = standing
		} else if topic.CodeOf(failure) != topic.NotFound { // it has just been deleted
			err = failure
		}
	})
	return a, err
}

func (s *Service) visit(ctx context.Context, name string, q *question) (topic.Standing, error) {
	parsed, err := names.ParseTopic(name)
	if err != nil {
		return topic.Standing{}, err
	}
	_, create := slices.BinarySearch(q.Create, name)
	t, err := s.Topics.Open(ctx, parsed, create)
	if err != nil {
		return topic.Standing{}, err
	}
	if q.Replicate {
		err = t.ReplicateSubscriptions(ctx, q.Except[name])
	}
	if legacy, given := q.Inherit[name]; given && err == nil {
		err = t.Inherit(ctx, legacy)
	}
	if q.Vacate && err == nil {
		err = s.terminations.announce(ctx, announcement{t, q.Peer})
	}
	standing := t.Standing(q.Peer, q.Vacate)
	if q.Schemas && err == nil {
		standing.Schemas, err = s.Topics.Schemas().Versions(ctx, parsed)
	}
	return standing, err
}

func (s *Service) unwelcome(visitors []visitor) (reasons []string) {
	for _, v := range visitors {
		name, _ := names.ParseTopic(v.Topic) // one that is no topic's is refused below
		who, err := s.Auth.Honours(v.Pass)
		switch {
		case err != nil:
			reasons = append(reasons, err.Error())
		case v.Subscription == "" && !s.Catalog.May(who, name, policy.Produce):
			reasons = append(reasons, fmt.Sprintf("role %q may not produce to %s", who.Name(), name))
		case v.Subscription != "" && !s.Catalog.MaySubscribe(who, name, v.Subscription):
			reasons = append(reasons, fmt.Sprintf("role %q may not consume from %s", who.Name(), name))
		}
	}
	slices.Sort(reasons)
	return slices.Compact(reasons)
}
