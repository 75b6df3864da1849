package failover

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"sync"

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

// gather calls ask for all the keys, several at a time, and returns the answers and the failures by key.
func gather[T any](keys []string, ask func(key string) (T, error)) (answers map[string]T, failures map[string]error) {
	answers, failures = map[string]T{}, map[string]error{}
	var mu sync.Mutex
	tasks.Each(keys, maxConcurrency, func(key string) {
		answer, err := ask(key)
		mu.Lock()
		defer mu.Unlock()
		if err != nil {
			failures[key] = err
		} else {
			answers[key] = answer
		}
	})
	return answers, failures
}

func (a regionState) topicNames() []string { return slices.Sorted(maps.Keys(a.Topics)) }

func (a regionState) replicatedTopics() []string {
	return slices.DeleteFunc(a.topicNames(), func(name string) bool { return !a.Topics[name].Replicated })
}

func (a regionState) backlog() (entries int64) {
	for _, t := range a.Topics {
		entries += t.Backlog
	}
	return entries
}

func (a regionState) hasUnackedDeliveries() bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(a.Topics)), func(t topicStatus) bool { return t.Outstanding })
}

func (a regionState) heldUp() bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(a.Topics)), func(t topicStatus) bool { return t.Waiting != "" && !t.CaughtUp })
}

// describeLag says what a peer lacks, if anything.
func (a regionState) describeLag(peer string) string {
	for _, name := range a.replicatedTopics() {
		switch t := a.Topics[name]; {
		case t.CaughtUp:
		case t.Waiting != "":
			return fmt.Sprintf("%s is not copied: %s", name, t.Waiting)
		case t.Unconfirmed && t.Backlog == 0:
			return fmt.Sprintf("%s has messages that fewer than the %d regions of policy remoteAcks hold", name, t.RemoteAcks)
		default:
			return fmt.Sprintf("%s has yet to get %s, and the last acks of %s", peer, plural(a.backlog(), "entry", "entries"), name)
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
	for _, name := range a.topicNames() {
		for _, c := range a.Topics[name].Clients {
			all = append(all, movingClient{Topic: name, attachedClient: c})
		}
	}
	return all
}
