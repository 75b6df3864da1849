package admin

import (
	"net/http"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// A topic has local policies, which hold in this region, and global ones, which isGlobal selects and
// which hold wherever the namespace is served. A partition has those of its topic.
var topicLevel = policyLevel{
	level: policy.TopicLevel, path: topicPath, read: (*api).readTopicPolicies, write: (*api).writeTopicPolicies,
}

// ownPolicies returns the topic that the path names, and the policies that are set on it.
func (a *api) ownPolicies(r *request) (name names.Topic, own events.TopicPolicies, err error) {
	name, partitions, err := a.servedTopic(r)
	if err != nil {
		return name, own, err
	}
	if events.IsTopic(name) {
		return name, own, statusErrorf(http.StatusMethodNotAllowed, "%s holds the policies of other topics, and has none of its own", name)
	}
	if own, err = a.Events.Read(r.ctx, name); err != nil {
		return name, own, err
	}
	// A global policy may be here before any message of its topic is.
	if partitions > 0 || len(own.Local)+len(own.Global) > 0 {
		return name, own, nil
	}
	exists, err := a.Lookup.Exists(r.ctx, name)
	if err == nil && !exists {
		err = errNoTopic(name)
	}
	return name, own, err
}

func (a *api) readTopicPolicies(r *request) (policy.Policies, error) {
	name, own, err := a.ownPolicies(r)
	if err != nil {
		return policy.Policies{}, err
	}
	global := r.boolQuery("isGlobal")
	if !r.boolQuery("applied") {
		return own.Scope(global).Policies(), nil
	}
	if global {
		own.Local = nil
	}
	applied := own.Policies().Or(a.Catalog.Defaults.Inherited(name.Namespace))
	if applied.TopicReplication == nil {
		namespace, _ := a.Catalog.Namespaces.Get(name.Namespace)
		applied.TopicReplication = nonNilSlice(namespace.Replication)
	}
	return applied, nil
}

func (a *api) writeTopicPolicies(r *request, change policy.Values) error {
	name, own, err := a.ownPolicies(r)
	if err != nil {
		return err
	}
	if parent, index := name.Partition(); index >= 0 {
		return statusErrorf(http.StatusMethodNotAllowed, "a partition has the policies of its topic: set them on %s", parent)
	}
	global := r.boolQuery("isGlobal")
	if change, err = change.Checked(policy.TopicLevel, own.Scope(global).Policies()); err != nil || len(change) == 0 {
		return err
	}
	namespace, _ := a.Catalog.Namespaces.Get(name.Namespace)
	for _, region := range change.Policies().TopicReplication {
		if !namespace.ServedIn(region) {
			return statusErrorf(http.StatusForbidden, "namespace %s is not served in region %.255q: add that to its allowedClusters first", name.Namespace, region)
		}
	}
	return a.Events.Write(r.ctx, events.Change{Topic: name, Global: global, Values: change, By: r.role()})
}
