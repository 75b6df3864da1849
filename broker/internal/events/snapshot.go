package events

import (
	"cmp"
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage"
)

// A snapshot is the merged state, written to the log as control entries, which no client is given. Its parts merge just
// as events do, so a replay is only a matter of where to start. Those with global policies are copied to the peers, and
// that is how a region that joins late learns what trimmed events had said.
const (
	// A snapshot is due after so many changes, or as many as there are topics if that is more.
	snapshotChanges = 256
	// It is also due at the first chance once a change is this old, since no later event is trimmed until then.
	snapshotAge = 24 * time.Hour
	partBytes   = 256 << 10
)

var snapshotFormat = stored.Format{Name: "topic policy snapshot", Version: 1}

type snapshotPart struct {
	Sets []policySet `json:"sets,omitempty"`
	// End makes the part a snapshot's last. Without it, those before it count for no more than events.
	End *snapshotEnd `json:"end,omitempty"`
}

type snapshotEnd struct {
	// From is the index that a replay starts at.
	From int64 `json:"from"`
	// Peers is the regions that the snapshot was written for.
	Peers []string `json:"peers,omitempty"`
}

// lastSnapshot searches the log from its end. If there is no snapshot, a replay starts at 0.
func lastSnapshot(ctx context.Context, log *storage.Log) (snapshotEnd, error) {
	first, end := log.Bounds()
	// Where the last snapshot may be lost, an earlier one does too, and so does all that trimming has left.
	var earliest int64
	for ; end > first; end -= readEntries {
		var found *snapshotEnd
		missing, err := scan(ctx, log, indexRange{max(first, end-readEntries), end}, true, func(e *storage.Entry) (err error) {
			if e.Kind == storage.Placeholder || e.Kind == storage.Gap {
				earliest = first
			} else if e.Kind == storage.ControlEntry && e.Local {
				var part snapshotPart
				err = snapshotFormat.Unmarshal(e.Data, &part)
				found = cmp.Or(part.End, found)
			}
			return err
		})
		if err != nil {
			return snapshotEnd{}, err
		}
		if len(missing) > 0 {
			earliest = first
		}
		if found != nil {
			found.From = max(found.From, earliest)
			return *found, nil
		}
	}
	return snapshotEnd{From: earliest}, nil
}

// snapshotIfDue is called with logLock held, and the log read up to pl.next.
func (pl *PolicyLog) snapshotIfDue(ctx context.Context) error {
	pl.mu.Lock()
	peers, topics := pl.peers, len(pl.topics)
	pl.mu.Unlock()
	joined := pl.anyGlobal && slices.ContainsFunc(peers, func(peer string) bool { return !slices.Contains(pl.snapshotPeers, peer) })
	stale := pl.changesSinceSnapshot > 0 && time.Since(pl.firstChangeAt) > snapshotAge
	// A snapshot would let a lost event be trimmed before it is back or given up.
	if len(pl.missing) > 0 || !joined && !stale && pl.changesSinceSnapshot < max(snapshotChanges, topics) {
		return nil
	}

	global, local := pl.liveSets()
	end := snapshotEnd{From: pl.next, Peers: peers}
	entries := slices.Concat(snapshotEntries(global, false), snapshotEntries(local, true))
	entries = append(entries, storage.Entry{
		Kind: storage.ControlEntry, Local: true, Data: snapshotFormat.Marshal(snapshotPart{End: &end}),
	})
	if err := pl.append(ctx, entries...); err != nil {
		return err
	}
	pl.log.Trimmer.Hold(snapshotHold, end.From)
	pl.changesSinceSnapshot, pl.snapshotPeers = 0, peers
	return nil
}

// liveSets returns the sets that can still matter.
func (pl *PolicyLog) liveSets() (global, local []policySet) {
	pl.mu.Lock()
	topics := maps.Clone(pl.topics)
	pl.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(topics)) {
		generations := pl.catalog.Deletes.Generations(pl.topic(name))
		var own []policySet
		for _, s := range topics[name].topicSets {
			switch {
			case generations.IsDeleted(s.Generation):
			case s.Global:
				global = append(global, s)
			default:
				own = append(own, s)
			}
		}
		// Local changes come in order, so a removal has nothing older to wait for.
		if len(own) > 1 || len(own) == 1 && (own[0].Hides != hlc.Stamp{} || len(own[0].values(hlc.Stamp{})) > 0) {
			local = append(local, own...)
		}
	}
	return global, local
}

func snapshotEntries(sets []policySet, local bool) (entries []storage.Entry) {
	for len(sets) > 0 {
		count, size := 0, 0
		for ; count < len(sets) && size < partBytes; count++ {
			size += len(snapshotFormat.Marshal(sets[count]))
		}
		entries = append(entries, storage.Entry{
			Kind: storage.ControlEntry, Local: local,
			Data: snapshotFormat.Marshal(snapshotPart{Sets: sets[:count]}),
		})
		sets = sets[count:]
	}
	return entries
}

// snapshotHold keeps the log from being trimmed past its latest snapshot.
const snapshotHold = "policy snapshot"

// pruneEvery spaces out the walks through all of a policy log's topics.
const pruneEvery = 2 * time.Second

// pruneUnderPressure has a policy log forget the policies of deleted topics, once its tenant has need of the memory.
func (s *Service) pruneUnderPressure(ctx context.Context, pl *PolicyLog) error {
	account := s.memory.Account(pl.namespace.Tenant)
	defer account.Close()
	if !account.HalfFull() {
		return nil
	}
	return pl.withLogLock(ctx, func(context.Context) error {
		if time.Since(pl.pruned) >= pruneEvery {
			pl.pruned = time.Now()
			pl.prune()
		}
		return nil
	})
}

// prune drops the topics that a snapshot would leave out. It starts a new epoch, since an update cannot express a
// removal. logLock is held.
func (pl *PolicyLog) prune() {
	// A lost event that comes back would be merged out of order, and needs the removals after it.
	if len(pl.missing) > 0 {
		return
	}
	global, local := pl.liveSets()
	pl.mu.Lock()
	defer pl.mu.Unlock()
	kept := map[string]versioned{}
	for _, s := range slices.Concat(global, local) {
		kept[s.Topic] = pl.topics[s.Topic]
	}
	if len(kept) < len(pl.topics) {
		pl.topics, pl.revision.Epoch = kept, rand.Uint64()|1
		pl.bumpRevision()
	}
}
