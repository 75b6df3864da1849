package admin

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
)

// servedTopic returns the topic that the path names, which need not exist, and how many partitions it
// has. Its namespace must be served in this region.
func (a *api) servedTopic(r *request) (name names.Topic, partitions int, err error) {
	if name, err = r.topic(); err != nil {
		return name, 0, err
	}
	if _, err = a.findNamespace(r); err != nil {
		return name, 0, err
	}
	partitions, err = a.Directory.Partitions(r.ctx, name)
	return name, partitions, err
}

// topicOrPartitions returns the partitions of the topic that the path names, or that topic alone.
func (a *api) topicOrPartitions(r *request) ([]names.Topic, error) {
	name, partitions, err := a.servedTopic(r)
	if partitions == 0 {
		return []names.Topic{name}, err
	}
	return partitionsOf(name, partitions), err
}

// withTopic runs work on the node that owns a topic, which it opens there.
func withTopic[T any](a *api, r *request, name names.Topic, c forwardedCall, work func(*topic.Topic) (T, error)) (T, error) {
	return atOwner(a, r, name, c, func() (result T, err error) {
		t, err := a.Topics.Open(r.ctx, name, false)
		if err != nil {
			return result, err
		}
		return work(t)
	})
}

func inDomain(topics []names.Topic, persistent bool) []names.Topic {
	return slices.DeleteFunc(topics, func(name names.Topic) bool { return name.Persistent != persistent })
}

func (a *api) topicsOf(r *request) ([]names.Topic, error) {
	n, err := a.findNamespace(r)
	if err != nil {
		return nil, err
	}
	if r.query.Get("bundle") != "" {
		return nil, statusErrorf(http.StatusNotImplemented, "listing the topics of one bundle is not implemented")
	}
	topics, err := a.Directory.List(r.ctx, n.Name)
	if system := events.TopicOf(n.Name); err == nil && r.boolQuery("includeSystemTopic") {
		var exists bool
		if exists, err = a.Lookup.Exists(r.ctx, system); exists {
			topics = append(topics, system)
		}
	}
	return topics, err
}

func (a *api) listTopics(r *request) (any, error) {
	topics, err := a.topicsOf(r)
	return r.topicNamesAsRequested(inDomain(topics, r.persistent())), err
}

func (a *api) listTopicsByMode(r *request) (any, error) {
	topics, err := a.topicsOf(r)
	switch mode := r.query.Get("mode"); mode {
	case "ALL":
		return r.topicNamesAsRequested(topics), err
	case "", "PERSISTENT", "NON_PERSISTENT":
		return r.topicNamesAsRequested(inDomain(topics, mode != "NON_PERSISTENT")), err
	default:
		return nil, preconditionFailed("the mode %.50q is not one of PERSISTENT, NON_PERSISTENT and ALL", mode)
	}
}

func (a *api) createTopic(r *request) (any, error) {
	name, partitions, err := a.servedTopic(r)
	if err != nil {
		return nil, err
	}
	var given map[string]string
	if !r.hasNoBody() {
		if err := r.decode(&given, `{"owner": "billing"}`); err != nil {
			return nil, err
		}
	}
	properties, err := initialProperties(name, given)
	if err != nil {
		return nil, err
	}
	if exists, err := a.Lookup.Exists(r.ctx, name); err != nil {
		return nil, err
	} else if exists || partitions > 0 {
		return nil, statusErrorf(http.StatusConflict, "topic %s exists already", name)
	}
	err = a.doAtOwner(r, name, forwardedCall{method: put}, func() error {
		return a.Topics.WithTopicLimit(r.ctx, name.Namespace, 1, func() error {
			_, err := a.Topics.Open(r.ctx, name, true)
			return err
		})
	})
	if err != nil {
		return nil, err
	}
	return nil, a.setInitialProperties(r, properties)
}

// initialProperties checks those that a topic is to be made with, before it is made.
func initialProperties(name names.Topic, given map[string]string) (policy.Values, error) {
	if parent, index := name.Partition(); index >= 0 && len(given) > 0 {
		return nil, statusErrorf(http.StatusMethodNotAllowed, "a partition has the properties of its topic: set them on %s", parent)
	}
	return policy.Policies{Properties: given}.Values().Checked(policy.TopicLevel, policy.Policies{})
}

func (a *api) setInitialProperties(r *request, properties policy.Values) error {
	if len(properties) == 0 {
		return nil
	}
	if err := topicLevel.write(a, r, properties); err != nil {
		return fmt.Errorf("the topic was made, but its properties may have to be set again: %w", err)
	}
	return nil
}

func errNoTopic(name names.Topic) error {
	return statusErrorf(http.StatusNotFound, "topic %s does not exist", name)
}

func forceQuery(force bool) string { return "?force=" + strconv.FormatBool(force) }

func (a *api) unloadTopic(r *request) (any, error) {
	targets, err := a.topicOrPartitions(r)
	if err != nil {
		return nil, err
	}
	return nil, forEach(targets, func(name names.Topic) error {
		return a.doAtOwner(r, name, forwardedCall{method: put, path: "/unload"}, func() error { return a.Topics.Unload(r.ctx, name) })
	})
}
