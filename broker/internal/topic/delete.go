package topic

import (
	"context"
	"fmt"
	"math"

	"github.com/geminga-mq/geminga/broker/internal/events"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// seenAll is the mark that a delete gives the origin of the log that it deletes, which may still be growing.
const seenAll = math.MaxInt64

func originKey(origin storage.Origin) string {
	return fmt.Sprintf("%s/%016x", origin.Region, origin.Incarnation)
}

// gapEndKey is the key, in a delete's seen marks, for the end of an origin's last gap. Below that, a mark does not show
// that a message was seen.
func gapEndKey(origin storage.Origin) string { return originKey(origin) + "/passed" }

// Delete removes a topic that this node owns, with its policies and grants, here and in its peers. Without
// force it refuses while the topic has clients, or entries that a peer has yet to get. By is the caller's role.
func (r *Registry) Delete(ctx context.Context, name names.Topic, force bool, by string) error {
	handle, err := r.loadToDelete(ctx, name, force)
	if force && err != nil && CodeOf(err) == Unavailable {
		return r.deleteUnloaded(ctx, name, by)
	}
	if err != nil {
		return err
	}
	if err := handle.beginDeleting(force); err != nil {
		return err
	}
	// The log goes last. If it stays behind, a replicated one is found to be deleted when it is next
	// loaded, and for any other the call can be repeated.
	if err := r.recordLoadedDelete(ctx, handle, force, by); err != nil {
		r.reload(handle)
		return refuse(Unavailable, "deleting topic %s: %v", name, err)
	}
	if !r.startClose(handle, true) {
		return errUnloading(name)
	}
	if err := await(ctx, handle.released, name); err != nil {
		return err
	}
	if handle.closeErr != nil {
		r.reload(handle)
		return refuse(Unavailable, "deleting topic %s: %v", name, handle.closeErr)
	}
	return nil
}

func (handle *topicHandle) beginDeleting(force bool) error {
	handle.resolveMu.Lock()
	defer handle.resolveMu.Unlock()
	switch {
	case handle.policyLog != nil:
		return errEventsStay(handle.name)
	case handle.deleting:
		return errUnloading(handle.name)
	case !force:
		if err := handle.topic.Load().closeIfUnused(); err != nil {
			return err
		}
	}
	handle.deleting = true
	return nil
}

func (r *Registry) recordLoadedDelete(ctx context.Context, handle *topicHandle, force bool, by string) error {
	log := handle.topic.Load().log
	return r.recordLogDelete(ctx, handle.name, handle.generation, storage.DeletedLogInfo{
		Origin: log.Origin(), Marks: log.Marks(), GapEnds: log.GapEnds(),
	}, force, by)
}

func (r *Registry) recordLogDelete(ctx context.Context, name names.Topic, generation policy.Generation, log storage.DeletedLogInfo, force bool, by string) error {
	if err := r.refresh(ctx); err != nil {
		return err
	}
	seen := map[string]uint64{}
	switch ended := r.catalog.Deletes.Generations(name).IsDeleted(generation); {
	case ended && force:
		// Clients that a forced delete threw out may have written this log while it went on. Peers
		// are not to keep their copies of that.
		return r.catalog.Deletes.AddSeenMark(ctx, name, originKey(log.Origin), seenAll)
	case ended, r.catalog.Partitions.Count(name) > 0:
		return nil // the name belongs to another topic by now
	}
	for origin, mark := range log.Marks {
		seen[originKey(origin)] = mark
	}
	for origin, passed := range log.GapEnds {
		seen[gapEndKey(origin)] = passed
	}
	seen[originKey(log.Origin)] = seenAll
	return r.recordDelete(ctx, name, r.peersOf(name, r.events.Cached(name)), seen, force, by)
}

// recordDelete records a topic's delete in the catalog, and removes its policies and schemas. It leaves the log alone.
func (r *Registry) recordDelete(ctx context.Context, name names.Topic, peers []string, seen map[string]uint64, force bool, by string) error {
	// With peers, the new generation leaves the policies and schemas behind.
	if _, index := name.Partition(); len(peers) == 0 && index < 0 {
		own, current, err := r.policiesToDelete(ctx, name, force)
		if err == nil && len(own.Global) > 0 {
			err = r.catalog.Deletes.TrackTopic(ctx, name)
		}
		if err == nil && current {
			err = r.events.Clear(ctx, name, by)
		}
		if err == nil {
			err = r.dropSchemas(ctx, name)
		}
		if err != nil {
			return err
		}
		// Policies that cannot be cleared are left behind by a new generation, which concerns this region alone.
		if !current {
			peers = []string{r.node.Region()}
		}
	}
	return r.catalog.Deletes.DeleteTopic(ctx, name, peers, seen)
}

// DeletePartitioned removes what is left of a partitioned topic after its partitions, here and in its peers.
func (r *Registry) DeletePartitioned(ctx context.Context, name names.Topic, peers []string, force bool, by string) error {
	if err := r.recordDelete(ctx, name, peers, nil, force, by); err != nil {
		return refuse(Unavailable, "deleting topic %s: %v", name, err)
	}
	return nil
}

// Peers returns the regions that a topic is copied to, and that deleting it here concerns. Any node can tell.
func (r *Registry) Peers(ctx context.Context, name names.Topic, force bool) ([]string, error) {
	own, _, err := r.policiesToDelete(ctx, name, force)
	if err != nil {
		return nil, refuse(Unavailable, "%v", err)
	}
	return r.peersOf(name, own), nil
}

func (r *Registry) peersOf(name names.Topic, own events.TopicPolicies) []string {
	return r.catalog.Namespaces.PeersOf(name.Namespace, own.Policies().TopicReplication, r.node.Region())
}
