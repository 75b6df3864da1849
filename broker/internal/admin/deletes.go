package admin

import (
	"net/http"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/internal/names"
)

// These delete this region's logs, and write to the catalog what other regions need to do the same.

// deleteTopic does not require the namespace to be served here. A region keeps the topics of a namespace that it no
// longer serves, and this is how an admin removes them.
func (a *api) deleteTopic(r *request) (any, error) {
	name, err := r.topic()
	if err != nil {
		return nil, err
	}
	exists, err := a.Lookup.Exists(r.ctx, name)
	switch {
	case err != nil:
		return nil, err
	case !exists && a.Catalog.Partitions.Count(name) > 0:
		return nil, statusErrorf(http.StatusConflict, "topic %s is partitioned: delete it through its partitions route", name)
	case !exists:
		return nil, errNoTopic(name)
	}
	peers, err := a.Deletions.Peers(r.ctx, name, r.boolQuery("force"))
	if err != nil {
		return nil, err
	}
	if !r.boolQuery("force") {
		// A topic that this region kept after another deleted it can be removed without asking the peers.
		living, err := a.Directory.HasLiveLog(r.ctx, name)
		if living {
			err = a.checkPeersAllowDelete(r, peers, deleteCheckRequest{name.Namespace, name.Local, !name.Persistent}, http.StatusPreconditionFailed)
		}
		if err != nil {
			return nil, err
		}
	}
	if err := a.removeTopics(r, []names.Topic{name}, r.boolQuery("force")); err != nil {
		return nil, err
	}
	return a.awaitDeleteReplicated(r, peers)
}

// removeTopics passes over those that have no log, such as a partition that was never used.
func (a *api) removeTopics(r *request, topics []names.Topic, force bool) error {
	return forEach(topics, func(name names.Topic) error {
		return ignoreStatus(http.StatusNotFound, a.doAtOwner(r, name, forwardedCall{method: del, path: forceQuery(force)}, func() error {
			return a.Topics.Delete(r.ctx, name, force, r.role())
		}))
	})
}

func (a *api) deletePartitioned(r *request) (any, error) {
	name, count, err := a.servedTopic(r)
	if err != nil {
		return nil, err
	}
	if count == 0 {
		return nil, errNotPartitioned(name)
	}
	partitions, force := partitionsOf(name, count), r.boolQuery("force")
	if !force {
		// A refusal must not come after some partitions are gone.
		if err := a.checkStats(r, partitions, checkUnused); err != nil {
			return nil, err
		}
	}
	peers, err := a.Deletions.Peers(r.ctx, name, force)
	if err != nil {
		return nil, err
	}
	if !force {
		if err := a.checkPeersAllowDelete(r, peers, deleteCheckRequest{name.Namespace, name.Local, !name.Persistent}, http.StatusPreconditionFailed); err != nil {
			return nil, err
		}
	}
	// The partition count is deleted after the logs, so that a failed request can be repeated.
	if err := a.removeTopics(r, partitions, force); err != nil {
		return nil, err
	}
	if err := a.Deletions.DeletePartitioned(r.ctx, name, peers, force, r.role()); err != nil {
		return nil, err
	}
	// Until the count was deleted, the disconnected clients could create partitions again.
	if force {
		if err := a.removeTopics(r, partitions, force); err != nil {
			return nil, err
		}
	}
	return a.awaitDeleteReplicated(r, peers)
}

func clientsOf(stats stats.Topic) int {
	clients := len(stats.Publishers)
	for _, subscription := range stats.Subscriptions {
		clients += len(subscription.Consumers)
	}
	return clients
}

func checkUnused(name names.Topic, stats stats.Topic) error {
	if clients := clientsOf(stats); clients > 0 {
		return preconditionFailed("topic %s has %d producers and consumers: close them, or use force=true", name, clients)
	}
	for region, peer := range stats.Replication {
		if peer.ReplicationBacklog > 0 {
			return preconditionFailed("topic %s has %d entries that region %s has yet to get: wait, or use force=true", name, peer.ReplicationBacklog, region)
		}
	}
	return nil
}

func (a *api) deleteNamespace(r *request) (any, error) {
	name, err := r.namespace()
	if err != nil {
		return nil, err
	}
	regions := a.Catalog.Namespaces.OtherServingRegions(name)
	if r.boolQuery("force") {
		err = a.purgeNamespace(r, name)
	} else {
		err = a.deleteEmptyNamespace(r, name)
	}
	if err != nil {
		return nil, err
	}
	return a.awaitDeleteReplicated(r, regions)
}

func (a *api) deleteEmptyNamespace(r *request, name names.Namespace) error {
	if _, err := a.findNamespace(r); err != nil {
		return err
	}
	topics, err := a.Directory.List(r.ctx, name)
	if err != nil {
		return err
	}
	if len(topics) > 0 {
		return statusErrorf(http.StatusConflict, "namespace %s still has topics, such as %s: delete them first, or use force=true", name, topics[0])
	}
	if err := a.checkPeersAllowDelete(r, a.Catalog.Namespaces.OtherServingRegions(name), deleteCheckRequest{Namespace: name}, http.StatusConflict); err != nil {
		return err
	}
	if err := a.Catalog.Namespaces.Delete(r.ctx, name); err != nil {
		return err
	}
	return a.removeNamespaceState(r, name)
}

// purgeNamespace deletes a namespace and its topics. Topics that have outlived their namespace go too,
// so it may be repeated.
func (a *api) purgeNamespace(r *request, name names.Namespace) error {
	// The topics go first, since their deletes tell other regions which messages this one had seen.
	removed, err := a.removeAllTopics(r, name)
	if err != nil {
		return err
	}
	missing := a.Catalog.Namespaces.Delete(r.ctx, name)
	if err := ignoreStatus(http.StatusNotFound, missing); err != nil {
		return err
	}
	if missing != nil && removed == 0 {
		return missing
	}
	// Until the namespace was deleted, the disconnected clients could create topics again.
	if _, err := a.removeAllTopics(r, name); err != nil {
		return err
	}
	return a.removeNamespaceState(r, name)
}

func (a *api) removeAllTopics(r *request, namespace names.Namespace) (count int, err error) {
	topics, err := a.Directory.List(r.ctx, namespace)
	if err != nil {
		return 0, err
	}
	return len(topics), a.removeTopics(r, topics, true)
}

// removeNamespaceState removes the events and the bundles of a namespace that has been deleted.
func (a *api) removeNamespaceState(r *request, name names.Namespace) error {
	system := events.TopicOf(name)
	exists, err := a.Lookup.Exists(r.ctx, system)
	if exists {
		err = a.removeTopics(r, []names.Topic{system}, true)
	}
	if err != nil {
		return err
	}
	return a.Ownership.DeleteBundles(r.ctx, name.String())
}

// clearPreviousGeneration prepares for creating a namespace that another region deleted. If topics remain here, they
// hold messages which that region had not seen, so it refuses: they must be neither inherited nor dropped unasked.
func (a *api) clearPreviousGeneration(r *request, name names.Namespace) error {
	left, err := a.Directory.List(r.ctx, name)
	if err != nil {
		return err
	}
	if len(left) > 0 {
		return statusErrorf(http.StatusConflict, "region %s still holds topics of a deleted namespace %s, such as %s: "+
			"to drop them, delete it here with force=true first; to read them, create it through another region", a.Node.Region(), name, left[0])
	}
	return a.removeNamespaceState(r, name)
}
