package ops

import (
	"cmp"
	"sync/atomic"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// What operations work on.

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

// RequirePartitions refuses a topic that has none.
func (t Topic) RequirePartitions() error {
	if t.Partitions == 0 {
		return errcode.NotFound.Errorf("there is no partitioned topic %s", t.Name)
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

// FindTenant returns a tenant that must exist.
func FindTenant(catalog *policy.Catalog, name string) (policy.Tenant, error) {
	t, ok := catalog.Tenants.Get(name)
	if !ok {
		return t, errcode.NotFound.Errorf("Tenant does not exist") // programs compare this sentence
	}
	return t, nil
}

// FindNamespace returns a namespace that must exist.
func FindNamespace(catalog *policy.Catalog, name names.Namespace) (policy.Namespace, error) {
	if n, ok := catalog.Namespaces.Get(name); ok {
		return n, nil
	}
	_, err := FindTenant(catalog, name.Tenant)
	return policy.Namespace{}, cmp.Or(err, errcode.NotFound.Errorf("Namespace does not exist")) // programs compare this sentence
}

// NoSuchTopic is the error for a topic that does not exist.
func NoSuchTopic(name names.Topic) error {
	return errcode.NotFound.Errorf("topic %s does not exist", name)
}
