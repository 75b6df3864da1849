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

// seenWhole is the mark that a delete gives the origin of the log that it deletes, which may still be growing.
const seenWhole = math.MaxInt64

func originKey(origin storage.Origin) string {
	return fmt.Sprintf("%s/%016x", origin.Region, origin.Life)
}

// passedKey has the end of the last gap, below which a mark does not show that a message was seen.
func passedKey(origin storage.Origin) string { return originKey(origin) + "/passed" }

// Delete removes a topic that this node owns, with its policies and grants, here and in its peers. Without
// force it refuses while the topic has clients, or entries that a peer has yet to get. By is the caller's role.
func (r *Registry) Delete(ctx context.Context, name names.Topic, force bool, by string) error {
	s, err := r.loadToDelete(ctx, name, force)
	if force && err != nil && CodeOf(err) == Unavailable {
		return r.deleteUnloaded(ctx, name, by)
	}
	if err != nil {
		return err
	}
	if err := s.beginDeleting(force); err != nil {
		return err
	}
	// The log goes last. If it stays behind, a replicated one is found to be deleted when it is next
	// loaded, and for any other the call can be repeated.
	if err := r.forgetLoaded(ctx, s, force, by); err != nil {
		r.reload(s)
		return refuse(Unavailable, "deleting topic %s: %v", name, err)
	}
	if !r.retire(s, true) {
		return errUnloading(name)
	}
	if err := await(ctx, s.gone, name); err != nil {
		return err
	}
	if s.closeErr != nil {
		r.reload(s)
		return refuse(Unavailable, "deleting topic %s: %v", name, s.closeErr)
	}
	return nil
}

func (s *slot) beginDeleting(force bool) error {
	s.resolving.Lock()
	defer s.resolving.Unlock()
	switch {
	case s.journal != nil:
		return errEventsStay(s.name)
	case s.deleting:
		return errUnloading(s.name)
	case !force:
		if err := s.topic.Load().closeIfUnused(); err != nil {
			return err
		}
	}
	s.deleting = true
	return nil
}

func (r *Registry) forgetLoaded(ctx context.Context, s *slot, force bool, by string) error {
	log := s.topic.Load().log
	return r.forgetLog(ctx, s.name, s.generation, storage.Remains{Origin: log.Origin(), Marks: log.Marks(), Passed: log.Passed()}, force, by)
}

func (r *Registry) forgetLog(ctx context.Context, name names.Topic, generation policy.Generation, log storage.Remains, force bool, by string) error {
	if err := r.refresh(ctx); err != nil {
		return err
	}
	seen := map[string]uint64{}
	switch ended := r.catalog.Lives(name).Ended(generation); {
	case ended && force:
		// Clients that a forced delete threw out may have written this log while it went on. Peers
		// are not to keep their copies of that.
		return r.catalog.NoteSeen(ctx, name, originKey(log.Origin), seenWhole)
	case ended, r.catalog.Partitions(name) > 0:
		return nil // the name belongs to another topic by now
	}
	for origin, mark := range log.Marks {
		seen[originKey(origin)] = mark
	}
	for origin, passed := range log.Passed {
		seen[passedKey(origin)] = passed
	}
	seen[originKey(log.Origin)] = seenWhole
	return r.forget(ctx, name, r.peersOf(name, r.events.Own(name)), seen, force, by)
}

// forget drops all that the name of a topic has besides logs.
func (r *Registry) forget(ctx context.Context, name names.Topic, peers []string, seen map[string]uint64, force bool, by string) error {
	// With peers, the new generation leaves the policies and schemas behind.
	if _, index := name.Partition(); len(peers) == 0 && index < 0 {
		own, current, err := r.policiesToDelete(ctx, name, force)
		if err == nil && len(own.Global) > 0 {
			err = r.catalog.Track(ctx, name)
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
	return r.catalog.DeleteTopic(ctx, name, peers, seen)
}

// DeletePartitioned removes what is left of a partitioned topic after its partitions, here and in its peers.
func (r *Registry) DeletePartitioned(ctx context.Context, name names.Topic, peers []string, force bool, by string) error {
	if err := r.forget(ctx, name, peers, nil, force, by); err != nil {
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

func (r *Registry) peersOf(name names.Topic, own events.Own) []string {
	return r.catalog.PeersOf(name.Namespace, own.Policies().TopicReplication, r.node.Region())
}
