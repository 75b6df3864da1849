// Package events keeps topic policies, as events in each namespace's __change_events topic.
//
// The node that owns that topic has its [PolicyLog], which writes the events and merges them with those of other
// regions. Every node has a [Service], which sends changes to that owner. For each namespace of which the node owns a
// bundle, the Service also follows the PolicyLog by long polling, and keeps the result in a policyCache.
//
// These hold throughout:
//
//   - Events merge policy by policy, on a hybrid logical clock, so neither their order nor repeats matter.
//   - The log is not trimmed beyond the point from which its last snapshot must be replayed.
package events

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/memory"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// A namespace that has an events topic has a flag in the metadata, and each node watches them all at once.
// So a namespace without one needs no goroutine, and its topics wait for no other node.
const flagPrefix = "events/"

var flagFormat = stored.Format{Name: "flag of a namespace's events", Version: 1}

type flag struct {
	Generation policy.Generation `json:"generation"`
}

// retryFor outlasts a takeover.
const retryFor = 15 * time.Second

// Host is the node's topics, as a Service needs them.
type Host interface {
	// PolicyLog returns a namespace's policy log, making its topic if need be, or else the node that has it.
	PolicyLog(context.Context, names.Namespace) (pl *PolicyLog, owner string, err error)
	// Owner returns the node that owns a topic.
	Owner(context.Context, names.Topic) (string, error)
	// Apply brings the loaded topics of a namespace in line with [Service.Cached]. Changed is given a topic's name
	// within the namespace, without a partition's suffix.
	Apply(namespace names.Namespace, changed func(topic string) bool)
}

// Service is one node's access to the topic policies of its region.
type Service struct {
	node    *cluster.Node
	catalog *policy.Catalog
	host    Host
	memory  *memory.Share // is charged for the caches
	logger  *slog.Logger
	tasks   *tasks.Group

	mu     sync.Mutex
	flags  map[names.Namespace]cluster.Record
	caches map[names.Namespace]*policyCache
}

// Start returns a service that must be given its host by Serve before it is used.
func Start(ctx context.Context, node *cluster.Node, catalog *policy.Catalog, share *memory.Share, logger *slog.Logger) (*Service, error) {
	s := &Service{
		node: node, catalog: catalog, memory: share, logger: logger, tasks: tasks.NewGroup(),
		flags: map[names.Namespace]cluster.Record{}, caches: map[names.Namespace]*policyCache{},
	}
	stopWatch, err := node.Store().Watch(ctx, flagPrefix, s.observe)
	if err != nil {
		return nil, err
	}
	s.tasks.OnStop(stopWatch)
	return s, nil
}

// Serve starts answering the other nodes.
func (s *Service) Serve(host Host) {
	s.host = host
	s.node.Serve(method, s.tasks.Go, errClosed, s.handle)
}

// Close ends the calls under way.
func (s *Service) Close() { s.tasks.Stop() }

// Announce has the region's nodes follow a namespace's events. It comes before the first is written.
func (s *Service) Announce(ctx context.Context, namespace names.Namespace, generation policy.Generation, owner cluster.Guard) error {
	record := cluster.Record{Key: flagPrefix + namespace.String(), Value: flagFormat.Marshal(flag{generation})}
	held, err := s.node.Store().Get(ctx, record.Key)
	if err != nil || string(held.Value) == string(record.Value) {
		return err
	}
	_, err = s.node.Store().Commit(ctx, cluster.Change{Guards: []cluster.Guard{owner}, Puts: []cluster.Record{record}})
	return err
}

// Withdraw undoes Announce, for a namespace that has been deleted.
func (s *Service) Withdraw(ctx context.Context, namespace names.Namespace, owner cluster.Guard) error {
	_, err := s.node.Store().Commit(ctx, cluster.Change{
		Guards: []cluster.Guard{owner}, Deletes: []string{flagPrefix + namespace.String()},
	})
	return err
}

func (s *Service) observe(record cluster.Record) {
	namespace, err := names.ParseNamespace(strings.TrimPrefix(record.Key, flagPrefix))
	if err != nil {
		s.logger.Error("ignoring a record that is no namespace's", "key", record.Key, "error", err)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if record.Value == nil {
		delete(s.flags, namespace)
		return
	}
	s.flags[namespace] = record
	s.startFollowing(namespace)
}

// flagIsCurrent reports whether a flag is there, and is not left over from a deleted namespace of the same name.
func (s *Service) flagIsCurrent(namespace names.Namespace, record cluster.Record) bool {
	var f flag
	// If the flag cannot be read, the policy log will say what is wrong.
	return record.Revision != 0 && (flagFormat.Unmarshal(record.Value, &f) != nil || !s.catalog.Deletes.Generations(TopicOf(namespace)).IsDeleted(f.Generation))
}

// hasEvents asks the metadata store, since the watch may be behind.
func (s *Service) hasEvents(ctx context.Context, namespace names.Namespace) (bool, error) {
	record, err := s.node.Store().Get(ctx, flagPrefix+namespace.String())
	return s.flagIsCurrent(namespace, record), err
}

// askIfHasEvents returns an empty update for a namespace without events, since asking would create its events topic.
func (s *Service) askIfHasEvents(ctx context.Context, c rpcRequest) (n update, err error) {
	err = retry(ctx, func() error {
		used, err := s.hasEvents(ctx, c.Namespace)
		if used {
			n, err = s.ask(ctx, c)
		}
		return err
	})
	return n, err
}

// Read returns a topic's policies as they are now, on any node. Those of a partition are its topic's.
func (s *Service) Read(ctx context.Context, topic names.Topic) (TopicPolicies, error) {
	topic, _ = topic.Partition()
	n, err := s.askIfHasEvents(ctx, rpcRequest{Namespace: topic.Namespace, Read: Key(topic)})
	if err != nil {
		return TopicPolicies{}, fmt.Errorf("reading the policies of %s: %w", topic, err)
	}
	return n.Topics[Key(topic)].topicPolicies(s.catalog.Deletes.Generations(topic)), nil
}

// Write publishes a change as one event, and returns once the owners of the topic have applied it.
func (s *Service) Write(ctx context.Context, change Change) error {
	return s.write(ctx, writeRequest{Change: change})
}

// Clear removes the policies of a topic that is deleted in this region alone.
func (s *Service) Clear(ctx context.Context, topic names.Topic, by string) error {
	own, err := s.Read(ctx, topic)
	if err == nil && len(own.Global) > 0 && len(s.catalog.Namespaces.OtherServingRegions(topic.Namespace)) == 0 {
		// No other region has a topic of this name that needs them, and a region that joins later must not be given
		// them.
		err, own.Global = s.write(ctx, writeRequest{Change: Change{Topic: topic, Global: true, By: by}, Clear: true}), nil
	}
	if err != nil || len(own.Local)+len(own.Global) == 0 {
		return err
	}
	return s.write(ctx, writeRequest{Change: Change{Topic: topic, By: by}, Clear: true})
}

func (s *Service) write(ctx context.Context, r writeRequest) error {
	r.Call = rand.Text()[:12]
	err := retry(ctx, func() error {
		_, err := s.ask(ctx, rpcRequest{Namespace: r.Topic.Namespace, Write: &r})
		return err
	})
	if err != nil {
		return fmt.Errorf("the change to the policies of %s may not have been stored: %w", r.Topic, err)
	}
	if err := retry(ctx, func() error { return s.syncOwners(ctx, r.Topic) }); err != nil {
		return fmt.Errorf("the change to the policies of %s is stored, but its owner has yet to apply it: %w", r.Topic, err)
	}
	return nil
}

// syncOwners has the owners of a topic and its partitions catch up. One that takes over later does so unasked.
func (s *Service) syncOwners(ctx context.Context, topic names.Topic) error {
	topics := []names.Topic{topic}
	for i := range s.catalog.Partitions.Count(topic) {
		topics = append(topics, topic.WithPartition(i))
	}
	reached := map[string]bool{}
	for _, topic := range topics {
		owner, err := s.host.Owner(ctx, topic)
		switch {
		case err != nil || reached[owner]:
		case owner == s.node.Self().Name:
			err = s.CatchUp(ctx, topic.Namespace)
		default:
			_, err = s.send(ctx, owner, rpcRequest{Namespace: topic.Namespace, CatchUp: true})
		}
		if err != nil {
			return err
		}
		reached[owner] = true
	}
	return nil
}

// retry takes every failure for temporary, refusals too: the node that has the policy log may be behind this one.
func retry(ctx context.Context, attempt func() error) error {
	ctx, cancel := context.WithTimeout(ctx, retryFor)
	defer cancel()
	return tasks.RetryIf(ctx, tasks.Backoff{Min: minRetryDelay, Max: maxRetryDelay / 4}, func(error) bool { return true }, attempt)
}

const (
	method = "events"
	// The port between nodes takes a node for down if it leaves any call unanswered for 10 s.
	answerTimeout   = 8 * time.Second
	longPollTimeout = 4 * time.Second
)

var callFormat = stored.Format{Name: "call about topic policies", Version: 1}

// rpcRequest is what one node asks of another. One field after Namespace is set.
type rpcRequest struct {
	Namespace names.Namespace
	// These are for the node that has the policy log.
	Write *writeRequest  `json:",omitempty"`
	Read  string         `json:",omitempty"` // a topic
	Since *stateRevision `json:",omitempty"`
	Poll  *stateRevision `json:",omitempty"` // Since, as a long poll
	Past  *historyQuery  `json:",omitempty"`
	// CatchUp is for a node that follows it.
	CatchUp bool `json:",omitempty"`

	relayed bool // it has come from another node
}

// ask makes a call to a namespace's policy log, wherever that is.
func (s *Service) ask(ctx context.Context, c rpcRequest) (update, error) {
	pl, owner, err := s.host.PolicyLog(ctx, c.Namespace)
	switch {
	case err != nil:
		return update{}, err
	case pl == nil && c.relayed:
		return update{}, errClosed // passing the call on could loop
	case pl == nil:
		return s.send(ctx, owner, c)
	case c.Write != nil:
		if err := s.checkMemory(c.Write.Change); err != nil {
			return update{}, err
		}
		return update{}, pl.write(ctx, *c.Write)
	case c.Past != nil:
		past, err := pl.readChangeHistory(ctx, *c.Past)
		return update{Past: past}, err
	case c.Since != nil:
		return pl.updatesSince(ctx, *c.Since, 0)
	case c.Poll != nil:
		if err := s.pruneUnderPressure(ctx, pl); err != nil {
			return update{}, err
		}
		return pl.updatesSince(ctx, *c.Poll, longPollTimeout)
	}
	return update{Topics: map[string]topicSets{c.Read: pl.setsOf(c.Read)}}, nil
}

// send drops the code of a refusal: the other node may be behind this one, and a client that is given the code gives up.
func (s *Service) send(ctx context.Context, node string, c rpcRequest) (n update, err error) {
	reply, err := s.node.Call(ctx, node, method, callFormat.Marshal(c))
	if err == nil {
		err = callFormat.Unmarshal(reply, &n)
	}
	return n, errcode.Unavailable.Wrap(err)
}

func (s *Service) handle(ctx context.Context, data []byte) ([]byte, error) {
	c := rpcRequest{relayed: true}
	if err := callFormat.Unmarshal(data, &c); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	if c.CatchUp {
		return callFormat.Marshal(update{}), s.CatchUp(ctx, c.Namespace)
	}
	n, err := s.ask(ctx, c)
	return callFormat.Marshal(n), err
}
