package ops

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/adminrpc"
	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/broker/internal/stats"
	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/auth"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/policy"
)

// Deletes deletes this region's logs, and writes to the catalog what other regions need to do the same. Each operation
// returns the regions that have yet to hear of it, and will act on it later.
type Deletes struct {
	*Options
	reader *Reader
	probes sync.Map // of the *probeRound that are open
}

// Topic deletes a topic that has no partitions. Its namespace need not be served here: a region keeps the topics of a
// namespace that it no longer serves, and this is how an admin removes them.
func (o *Deletes) Topic(ctx context.Context, caller adminrpc.Caller, name names.Topic, force bool) (pending []string, _ error) {
	if err := o.reader.Require(ctx, name); errcode.Of(err) == errcode.NotFound && o.Catalog.Partitions.Count(name) > 0 {
		return nil, errcode.Conflict.Errorf("topic %s is partitioned: please call delete-partitioned-topic (DELETE .../partitions)", name) // programs compare these words
	} else if err != nil {
		return nil, err
	}
	peers, err := o.Deletions.Peers(ctx, name, force)
	// A topic that this region kept after another deleted it can be removed without asking the peers.
	ask := false
	if err == nil && !force {
		ask, err = o.Directory.HasLiveLog(ctx, name)
	}
	if ask {
		err = o.checkPeers(ctx, caller, peers, name, errcode.Busy)
	}
	if err != nil {
		return nil, err
	}
	if err := o.removeLogs(ctx, caller, []names.Topic{name}, force); err != nil {
		return nil, err
	}
	return o.awaitRegions(ctx, caller, name, peers), nil
}

// removeLogs passes over the topics that have none, such as a partition that was never used.
func (o *Deletes) removeLogs(ctx context.Context, caller adminrpc.Caller, topics []names.Topic, force bool) error {
	return tasks.All(topics, func(name names.Topic) error {
		err := doAtOwner(ctx, o.Options, caller, name, call(DeleteTopicRoute).withQuery("force=%t", force), func() error {
			return o.Topics.Delete(ctx, name, force, caller.NameIn(name.Namespace.Tenant))
		})
		return errcode.Ignore(errcode.NotFound, err)
	})
}

// PartitionedTopic deletes a topic and its partitions.
func (o *Deletes) PartitionedTopic(ctx context.Context, caller adminrpc.Caller, t Topic, force bool) (pending []string, _ error) {
	err := t.RequirePartitions()
	if errcode.Of(err) == errcode.NotFound && o.reader.Require(ctx, t.Name) == nil {
		return nil, errcode.Conflict.Errorf("topic %s has no partitions. Instead of calling delete-partitioned-topic please call delete", t.Name) // programs compare this sentence
	}
	if err == nil && !force {
		err = o.reader.checkStats(ctx, caller, t, checkUnused) // a refusal must not come after some partitions are gone
	}
	if err != nil {
		return nil, err
	}
	peers, err := o.Deletions.Peers(ctx, t.Name, force)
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
	if err := o.Deletions.DeletePartitioned(ctx, t.Name, peers, force, caller.NameIn(t.Name.Namespace.Tenant)); err != nil {
		return nil, err
	}
	// Until the count was deleted, the disconnected clients could create partitions again.
	if force {
		if err := o.removeLogs(ctx, caller, t.Logs(), force); err != nil {
			return nil, err
		}
	}
	return o.awaitRegions(ctx, caller, t.Name, peers), nil
}

func checkNoClients(name names.Topic, found stats.Topic) error {
	consumers := 0
	for _, subscription := range found.Subscriptions {
		consumers += len(subscription.Consumers)
	}
	return topic.CheckNoClients(name, len(found.Publishers), consumers)
}

func checkUnused(name names.Topic, found stats.Topic) error {
	err := checkNoClients(name, found)
	for region, peer := range found.Replication {
		err = cmp.Or(err, topic.CheckNoBacklog(name, region, peer.ReplicationBacklog))
	}
	return err
}

// Namespace deletes a namespace that has no topics, or with force, its topics too.
func (o *Deletes) Namespace(ctx context.Context, caller adminrpc.Caller, name names.Namespace, force bool) (pending []string, err error) {
	regions, remove := o.Catalog.Namespaces.OtherServingRegions(name), o.deleteEmptyNamespace
	if force {
		remove = o.purgeNamespace
	}
	if err := remove(ctx, caller, name); err != nil {
		return nil, err
	}
	return o.awaitRegions(ctx, caller, names.Topic{Persistent: true, Namespace: name}, regions), nil
}

// Tenant deletes a tenant that has no namespaces, or with force, all that it has.
func (o *Deletes) Tenant(ctx context.Context, caller adminrpc.Caller, t policy.Tenant, force bool) (pending []string, err error) {
	if force {
		for _, namespace := range o.Catalog.Namespaces.Names(t.Name) {
			if err := errcode.Ignore(errcode.NotFound, o.purgeNamespace(ctx, caller, namespace)); err != nil {
				return nil, err
			}
		}
	}
	if err := o.Catalog.Tenants.Delete(ctx, t.Name); err != nil {
		return nil, err
	}
	return o.awaitRegions(ctx, caller, names.Topic{Persistent: true, Namespace: names.Namespace{Tenant: t.Name}}, t.Regions), nil
}

func (o *Deletes) deleteEmptyNamespace(ctx context.Context, caller adminrpc.Caller, name names.Namespace) error {
	_, missing := FindNamespace(o.Catalog, name)
	topics, err := o.Directory.List(ctx, name)
	if err := cmp.Or(missing, err); err != nil {
		return err
	}
	if len(topics) > 0 {
		return errcode.Conflict.Errorf("namespace %s still has topics, such as %s: delete them first"+topic.OrForce, name, topics[0])
	}
	if err := o.checkPeers(ctx, caller, o.Catalog.Namespaces.OtherServingRegions(name), names.Topic{Persistent: true, Namespace: name}, errcode.Conflict); err != nil {
		return err
	}
	if err := o.Catalog.Namespaces.Delete(ctx, name); err != nil {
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
	err = o.Catalog.Namespaces.Delete(ctx, name)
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
	topics, err := o.Directory.List(ctx, namespace)
	return len(topics), cmp.Or(err, o.removeLogs(ctx, caller, topics, true))
}

// removeNamespaceState removes the events and the bundles of a namespace that has been deleted.
func (o *Deletes) removeNamespaceState(ctx context.Context, caller adminrpc.Caller, name names.Namespace) error {
	system := events.TopicOf(name)
	exists, err := o.Lookup.Exists(ctx, system)
	if exists {
		err = o.removeLogs(ctx, caller, []names.Topic{system}, true)
	}
	if err != nil {
		return err
	}
	return o.Ownership.DeleteBundles(ctx, name.String())
}

// Before a delete without force, the other affected regions are asked whether they still use the topic or namespace. A
// region that is cut off does not block the delete: it later keeps whatever the deleting region had not seen.
const (
	deleteCheckSubject = "delete-objection"
	deleteCheckTimeout = 15 * time.Second // outlasts a takeover there
)

type deleteCheck struct {
	Namespace     names.Namespace `json:"namespace"`
	Topic         string          `json:"topic,omitempty"` // within the namespace; if empty, the whole namespace is to be deleted
	NonPersistent bool            `json:"nonPersistent,omitempty"`
}

// ServePeers answers what other regions ask before and after their own deletes, until the links close.
func (o *Deletes) ServePeers() {
	o.Links.Handle(probeService, func(from geo.Address, records []byte) {
		if o.Catalog.HasRecords(records) {
			o.Links.Send(from, heldService, records)
		}
	})
	o.Links.Handle(heldService, func(from geo.Address, records []byte) {
		for open := range o.probes.Range {
			if round := open.(*probeRound); bytes.Equal(round.records, records) {
				round.answered.Store(from.Region, true)
			}
		}
	})
	geo.HandleRPC(o.Links, deleteCheckSubject, o.reasonToKeep)
}

// checkPeers returns an error with the code inUse if any of the regions still uses the topic, or if that has no local
// name, its namespace.
func (o *Deletes) checkPeers(ctx context.Context, caller adminrpc.Caller, regions []string, name names.Topic, inUse errcode.Code) error {
	if caller.Forwarded {
		return nil // the node that took the call has asked
	}
	ctx, cancel := context.WithTimeout(ctx, deleteCheckTimeout)
	defer cancel()
	return tasks.All(regions, func(region string) error {
		reason, err := geo.Call[string](ctx, o.Links, geo.Address{Region: region}, deleteCheckSubject, deleteCheck{name.Namespace, name.Local, !name.Persistent})
		switch {
		case errors.Is(err, geo.ErrNoAnswer) && !o.Links.Up(region):
		case err != nil:
			return fmt.Errorf("region %s cannot tell whether it uses this: %v: try again"+topic.OrForce, region, err)
		case reason != "":
			return inUse.Errorf("in region %s, %s"+topic.OrForce, region, reason)
		}
		return nil
	})
}

// reasonToKeep returns this region's reason to refuse a delete, or "" if it has none.
func (o *Deletes) reasonToKeep(ctx context.Context, check deleteCheck) (string, error) {
	if err := o.Catalog.Refresh(ctx); err != nil {
		return "", err
	}
	if check.Topic == "" {
		return o.reasonToKeepNamespace(ctx, check.Namespace)
	}
	name := names.Topic{Persistent: !check.NonPersistent, Namespace: check.Namespace, Local: check.Topic}
	logs := slices.Compact(append(Topic{name, o.Catalog.Partitions.Count(name)}.Logs(), name))
	reasons, err := tasks.Map(logs, func(name names.Topic) (string, error) {
		// Asking for the stats of a partition would make its log.
		if living, err := o.Directory.HasLiveLog(ctx, name); !living {
			return "", err
		}
		found, err := o.reader.Stats(ctx, adminrpc.Caller{Identity: auth.Identity{Superuser: true}}, name)
		if busy := checkNoClients(name, found); busy != nil {
			return strings.TrimSuffix(busy.Error(), topic.OrForce), nil // the region that asked adds that
		}
		// It has gone meanwhile, or is not served here.
		return "", errcode.Ignore(errcode.NotFound, errcode.Ignore(errcode.NotAllowed, err))
	})
	if reason := cmp.Or(reasons...); reason != "" {
		return reason, nil
	}
	return "", err
}

func (o *Deletes) reasonToKeepNamespace(ctx context.Context, namespace names.Namespace) (string, error) {
	topics, err := o.Directory.List(ctx, namespace)
	for _, name := range topics {
		if living, err := o.Directory.HasLiveLog(ctx, name); err != nil {
			return "", err
		} else if living {
			return fmt.Sprintf("namespace %s still has topics, such as %s: delete them there first", namespace, name), nil
		}
	}
	return "", err
}

const (
	probeService = "catalog-ask"
	heldService  = "catalog-held"

	probeInterval = 50 * time.Millisecond
	probeTimeout  = 2 * time.Second
)

// probeRound finds out whether other regions' catalogs have some records, by sending them those records. A region
// sends them back if it has them all, and otherwise stays silent.
type probeRound struct {
	records  []byte
	answered sync.Map // of the regions' names
}

// awaitRegions probes other regions for the records of a topic, its namespace and its tenant, as far as the subject names
// those. It ends when all have answered, time is up, or none of the rest is reachable, and returns the rest.
func (o *Deletes) awaitRegions(ctx context.Context, caller adminrpc.Caller, subject names.Topic, regions []string) []string {
	pending := slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(regions))), func(region string) bool { return region == o.Links.Self().Region })
	if len(pending) == 0 || caller.Forwarded {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	round := &probeRound{records: o.Catalog.ExportTopicRecords(subject)}
	o.probes.Store(round, true)
	defer o.probes.Delete(round)
	for {
		for answered := range round.answered.Range {
			pending = slices.DeleteFunc(pending, func(region string) bool { return region == answered })
		}
		asked := false
		for _, region := range pending {
			asked = o.Links.Send(geo.Address{Region: region}, probeService, round.records) || asked
		}
		if !asked || !tasks.Sleep(ctx, probeInterval) {
			return pending
		}
	}
}
