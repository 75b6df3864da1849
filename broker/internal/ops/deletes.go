package ops

import (
	"context"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/deletion"
	"github.com/geminga-mq/geminga/broker/internal/directory"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/lookup"
	"github.com/geminga-mq/geminga/broker/internal/registry"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// Deletes deletes this region's logs, and writes to the catalog what other regions need to do the same. Each operation
// returns the regions that have yet to hear of it, and will act on it later.
type Deletes struct {
	owners    *owners
	reader    *Reader
	probe     *catalogProbe
	catalog   *policy.Catalog
	ownership *cluster.Ownership
	links     *geo.Links
	registry  *registry.Registry
	directory *directory.Directory
	lookup    *lookup.Resolver
	deletions *deletion.Recorder
}

// Topic deletes a topic that has no partitions. Its namespace need not be served here: a region keeps the topics of a
// namespace that it no longer serves, and this is how an admin removes them.
func (o *Deletes) Topic(ctx context.Context, caller adminrpc.Caller, name names.Topic, force bool) (pending []string, _ error) {
	switch exists, err := o.lookup.Exists(ctx, name); {
	case err != nil:
		return nil, err
	case !exists && o.catalog.Partitions.Count(name) > 0:
		return nil, errcode.Conflict.Errorf("topic %s is partitioned: delete it through its partitions route", name)
	case !exists:
		return nil, NoSuchTopic(name)
	}
	peers, err := o.deletions.Peers(ctx, name, force)
	if err != nil {
		return nil, err
	}
	if !force {
		// A topic that this region kept after another deleted it can be removed without asking the peers.
		living, err := o.directory.HasLiveLog(ctx, name)
		if living {
			err = o.checkPeers(ctx, caller, peers, name, errcode.Busy)
		}
		if err != nil {
			return nil, err
		}
	}
	if err := o.removeLogs(ctx, caller, []names.Topic{name}, force); err != nil {
		return nil, err
	}
	return o.probe.await(ctx, caller, name, peers), nil
}

// removeLogs passes over the topics that have none, such as a partition that was never used.
func (o *Deletes) removeLogs(ctx context.Context, caller adminrpc.Caller, topics []names.Topic, force bool) error {
	return tasks.All(topics, func(name names.Topic) error {
		err := o.owners.do(ctx, caller, name, call(DeleteTopicRoute).withQuery("force=%t", force), func() error {
			return o.registry.Delete(ctx, name, force, caller.NameIn(name.Namespace.Tenant))
		})
		return errcode.Ignore(errcode.NotFound, err)
	})
}

// PartitionedTopic deletes a topic and its partitions.
func (o *Deletes) PartitionedTopic(ctx context.Context, caller adminrpc.Caller, t Topic, force bool) (pending []string, _ error) {
	err := t.RequirePartitions()
	if err == nil && !force {
		err = o.reader.checkStats(ctx, caller, t, checkUnused) // a refusal must not come after some partitions are gone
	}
	if err != nil {
		return nil, err
	}
	peers, err := o.deletions.Peers(ctx, t.Name, force)
	if err == nil && !force {
		err = o.checkPeers(ctx, caller, peers, t.Name, errcode.Busy)
	}
	if err != nil {
		return nil, err
	}
	// The partition count is deleted after the logs, so that a failed request can be repeated.
	if err := o.removeLogs(ctx, caller, t.Logs(), force); err != nil {
		return nil, err
	}
	if err := o.deletions.DeletePartitioned(ctx, t.Name, peers, force, caller.NameIn(t.Name.Namespace.Tenant)); err != nil {
		return nil, err
	}
	// Until the count was deleted, the disconnected clients could create partitions again.
	if force {
		if err := o.removeLogs(ctx, caller, t.Logs(), force); err != nil {
			return nil, err
		}
	}
	return o.probe.await(ctx, caller, t.Name, peers), nil
}

func clientsOf(found stats.Topic) int {
	clients := len(found.Publishers)
	for _, subscription := range found.Subscriptions {
		clients += len(subscription.Consumers)
	}
	return clients
}

func checkUnused(name names.Topic, found stats.Topic) error {
	if clients := clientsOf(found); clients > 0 {
		return errcode.Busy.Errorf("topic %s has %d producers and consumers: close them, or use force=true", name, clients)
	}
	for region, peer := range found.Replication {
		if peer.ReplicationBacklog > 0 {
			return errcode.Busy.Errorf("topic %s has %d entries that region %s has yet to get: wait, or use force=true", name, peer.ReplicationBacklog, region)
		}
	}
	return nil
}

// Namespace deletes a namespace that has no topics, or with force, its topics too.
func (o *Deletes) Namespace(ctx context.Context, caller adminrpc.Caller, name names.Namespace, force bool) (pending []string, err error) {
	regions := o.catalog.Namespaces.OtherServingRegions(name)
	if force {
		err = o.purgeNamespace(ctx, caller, name)
	} else {
		err = o.deleteEmptyNamespace(ctx, caller, name)
	}
	if err != nil {
		return nil, err
	}
	return o.probe.await(ctx, caller, names.Topic{Persistent: true, Namespace: name}, regions), nil
}

// Tenant deletes a tenant that has no namespaces, or with force, all that it has.
func (o *Deletes) Tenant(ctx context.Context, caller adminrpc.Caller, t policy.Tenant, force bool) (pending []string, err error) {
	if force {
		for _, namespace := range o.catalog.Namespaces.Names(t.Name) {
			if err := errcode.Ignore(errcode.NotFound, o.purgeNamespace(ctx, caller, namespace)); err != nil {
				return nil, err
			}
		}
	}
	if err := o.catalog.Tenants.Delete(ctx, t.Name); err != nil {
		return nil, err
	}
	return o.probe.await(ctx, caller, names.Topic{Persistent: true, Namespace: names.Namespace{Tenant: t.Name}}, t.Regions), nil
}

func (o *Deletes) deleteEmptyNamespace(ctx context.Context, caller adminrpc.Caller, name names.Namespace) error {
	if _, err := FindNamespace(o.catalog, name); err != nil {
		return err
	}
	topics, err := o.directory.List(ctx, name)
	if err != nil {
		return err
	}
	if len(topics) > 0 {
		return errcode.Conflict.Errorf("namespace %s still has topics, such as %s: delete them first, or use force=true", name, topics[0])
	}
	if err := o.checkPeers(ctx, caller, o.catalog.Namespaces.OtherServingRegions(name), names.Topic{Persistent: true, Namespace: name}, errcode.Conflict); err != nil {
		return err
	}
	if err := o.catalog.Namespaces.Delete(ctx, name); err != nil {
		return err
	}
	return o.removeNamespaceState(ctx, caller, name)
}

// purgeNamespace deletes a namespace and its topics. Topics that have outlived their namespace go too,
// so it may be repeated.
func (o *Deletes) purgeNamespace(ctx context.Context, caller adminrpc.Caller, name names.Namespace) error {
	// The topics go first, since their deletes tell other regions which messages this one had seen.
	removed, err := o.removeAllLogs(ctx, caller, name)
	if err != nil {
		return err
	}
	err = o.catalog.Namespaces.Delete(ctx, name)
	if removed > 0 {
		err = errcode.Ignore(errcode.NotFound, err)
	}
	if err != nil {
		return err
	}
	// Until the namespace was deleted, the disconnected clients could create topics again.
	if _, err := o.removeAllLogs(ctx, caller, name); err != nil {
		return err
	}
	return o.removeNamespaceState(ctx, caller, name)
}

func (o *Deletes) removeAllLogs(ctx context.Context, caller adminrpc.Caller, namespace names.Namespace) (count int, err error) {
	topics, err := o.directory.List(ctx, namespace)
	if err != nil {
		return 0, err
	}
	return len(topics), o.removeLogs(ctx, caller, topics, true)
}

// removeNamespaceState removes the events and the bundles of a namespace that has been deleted.
func (o *Deletes) removeNamespaceState(ctx context.Context, caller adminrpc.Caller, name names.Namespace) error {
	system := events.TopicOf(name)
	exists, err := o.lookup.Exists(ctx, system)
	if exists {
		err = o.removeLogs(ctx, caller, []names.Topic{system}, true)
	}
	if err != nil {
		return err
	}
	return o.ownership.DeleteBundles(ctx, name.String())
}

// clearPreviousGeneration prepares for creating a namespace that another region deleted. If topics remain here, they
// hold messages which that region had not seen, so it refuses: they must be neither inherited nor dropped unasked.
func (o *Deletes) clearPreviousGeneration(ctx context.Context, caller adminrpc.Caller, name names.Namespace) error {
	left, err := o.directory.List(ctx, name)
	if err != nil {
		return err
	}
	if len(left) > 0 {
		return errcode.Conflict.Errorf("region %s still holds topics of a deleted namespace %s, such as %s: "+
			"to drop them, delete it here with force=true first; to read them, create it through another region", o.links.Self().Region, name, left[0])
	}
	return o.removeNamespaceState(ctx, caller, name)
}
