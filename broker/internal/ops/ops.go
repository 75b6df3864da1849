// Package ops has what an admin can do to a region's topics, subscriptions, namespaces and nodes, wherever that takes
// several steps or must run on a topic's owner. It knows nothing of who may do what, or of how a request is encoded.
//
// # Main types
//
// [Operations] has one value for each kind of work: [Reader], [Topics], [Subscriptions], [Namespaces], [Bundles],
// [Deletes] and [Nodes]. An operation takes a context and a [adminrpc.Caller], and returns an error with a code.
//
// # Invariants
//
//   - Any broker can run any operation. Its work on a topic is done at that topic's owner (atOwner), which is sent one
//     of the routes in owners.go and so runs the same operation on that topic alone.
//   - A change that fails half way can be repeated, and a refusal comes before anything is lost.
//   - Operations call each other and themselves, so the audit record of a whole call is left to its route.
package ops

import (
	"cmp"
	"sync/atomic"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

type Options struct {
	registry.Options
	Ownership *cluster.Ownership
	Topics    *registry.Registry
	Lookup    *lookup.Resolver
	RPC       *adminrpc.Client
}

type Operations struct {
	Reader        *Reader
	Topics        *Topics
	Subscriptions *Subscriptions
	Namespaces    *Namespaces
	Bundles       *Bundles
	Deletes       *Deletes
	Nodes         *Nodes
}

// New returns the operations. Other regions are answered once [Deletes.ServePeers] is called.
func New(o *Options) Operations {
	reader := &Reader{o}
	subscriptions, deletes := &Subscriptions{o, reader}, &Deletes{Options: o, reader: reader}
	return Operations{
		Reader: reader, Topics: &Topics{o, reader, subscriptions}, Subscriptions: subscriptions,
		Namespaces: &Namespaces{o, deletes}, Bundles: &Bundles{o, reader}, Deletes: deletes, Nodes: &Nodes{o},
	}
}

// Topic is a name in a namespace that this region serves. The topic need not exist.
type Topic struct {
	Name       names.Topic
	Partitions int // 0 if it is not partitioned
}

// Subscription is one of that name on a topic, or on each of its partitions.
type Subscription struct {
	Topic Topic
	Name  string
}

// Scope is a whole namespace, or one of its bundles.
type Scope struct {
	Namespace names.Namespace
	Bundle    *cluster.Bundle
}

// Logs returns the topic's partitions, or if it has none, the topic alone.
func (t Topic) Logs() []names.Topic {
	if t.Partitions == 0 {
		return []names.Topic{t.Name}
	}
	partitions := make([]names.Topic, t.Partitions)
	for i := range partitions {
		partitions[i] = t.Name.WithPartition(i)
	}
	return partitions
}

func (t Topic) RequirePartitions() error {
	if parent, index := t.Name.Partition(); index >= 0 && t.Partitions == 0 {
		return errcode.Invalid.Errorf("the name of a partitioned topic should not contain '-partition-': %s is a partition of %s", t.Name, parent)
	}
	if t.Partitions == 0 {
		return errcode.NotFound.Errorf("topic %s not found: there is no partitioned topic of that name", t.Name)
	}
	return nil
}

// RequireOneLog refuses a partitioned topic, for a request that goes by the order or the ids of one log.
func (t Topic) RequireOneLog() error {
	if t.Partitions > 0 {
		return errcode.NotAllowed.Errorf("topic %s has partitions, each with its own order and ids: name one, such as %s", t.Name, t.Name.WithPartition(0))
	}
	return nil
}

// onPartitions runs work on each log of a topic. It returns an error with the code doneAlready only if every partition
// does, so that a request which failed half way can be repeated.
func (t Topic) onPartitions(doneAlready errcode.Code, work func(names.Topic) error) error {
	var refusals atomic.Int64
	return tasks.All(t.Logs(), func(name names.Topic) error {
		err := work(name)
		if errcode.Of(err) == doneAlready && refusals.Add(1) < int64(t.Partitions) {
			return nil
		}
		return err
	})
}

func FindTenant(catalog *policy.Catalog, name string) (policy.Tenant, error) {
	t, ok := catalog.Tenants.Get(name)
	if !ok {
		return t, errcode.NotFound.Errorf("Tenant does not exist") // programs compare this sentence
	}
	return t, nil
}

func FindNamespace(catalog *policy.Catalog, name names.Namespace) (policy.Namespace, error) {
	if n, ok := catalog.Namespaces.Get(name); ok {
		return n, nil
	}
	_, err := FindTenant(catalog, name.Tenant)
	return policy.Namespace{}, cmp.Or(err, errcode.NotFound.Errorf("Namespace does not exist")) // programs compare this sentence
}
