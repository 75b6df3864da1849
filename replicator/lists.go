package replicator

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// originListState tracks the local replication lists that restrict where other logs' origins are relayed.
//
// A list belongs to the origin and not to its region, which would lose it with its disks. It is stored before any entry
// that came with it, so no crash can leave the entries without it. Any region's report may narrow a list, but only the
// log that wrote the entries may widen it.
type originListState struct {
	// wanted is what the log is to store. It is nil until it has been read from the log. It is replaced, never
	// modified.
	wanted storage.OriginLists
	pendingIO
}

var errListUnsaved = errors.New("it is storing the replication list of the entries' origin")

func (pr *protocol) wantedLists() storage.OriginLists {
	if pr.lists.wanted == nil {
		pr.lists.wanted = storage.OriginLists{}
		maps.Copy(pr.lists.wanted, pr.log.OriginLists())
		// Version 1 keeps a list only with what its region last said.
		for origin := range pr.log.Marks().All() {
			if p := pr.log.Peer(origin.Region); p.Incarnation == origin.Incarnation {
				pr.narrowList(origin, p.LocalReplicationList)
			}
		}
	}
	return pr.lists.wanted
}

// setList restricts an origin to a list, or with nil lifts the restriction.
func (pr *protocol) setList(origin storage.Origin, localList []string) {
	if before, bound := pr.wantedLists()[origin]; bound == (localList != nil) && slices.Equal(before, localList) {
		return
	}
	pr.lists.wanted = maps.Clone(pr.lists.wanted)
	pr.lists.wanted[origin] = localList
	if localList == nil {
		delete(pr.lists.wanted, origin)
	}
}

// narrowList restricts an origin to the regions that are on both its present list and the given one.
func (pr *protocol) narrowList(origin storage.Origin, localList []string) {
	if localList == nil || origin == pr.self {
		return
	}
	if before, bound := pr.wantedLists()[origin]; bound {
		localList = slices.DeleteFunc(slices.Clone(before), func(region string) bool { return !slices.Contains(localList, region) })
	}
	pr.setList(origin, localList)
}

// learnLists takes what a region says of the lists of origins.
func (pr *protocol) learnLists(region string, st *logState) {
	hear := func(origin storage.Origin, written uint64) {
		// If this log has more of the origin than its writer reports, the frame is old, or the writer was restored to a
		// time before it had the list.
		if origin.Region == region && written >= pr.log.PendingMark(origin) {
			pr.setList(origin, st.localList)
		} else {
			pr.narrowList(origin, st.localList)
		}
	}
	present := storage.Origin{Region: region, Incarnation: st.incarnation}
	hear(present, st.marks.Of(present))
	for origin, last := range st.earlierOrigins.All() {
		hear(origin, last)
	}
	// A region that has only skipped an origin's entries needs its list too, or would wait for all its peers to do the
	// same.
	for origin, localList := range st.lists {
		if !pr.knowsWriterOf(origin) {
			pr.narrowList(origin, localList)
		}
	}
}

// knowsWriterOf reports whether the log that wrote an origin's entries is this one, or one that reports its list
// directly.
func (pr *protocol) knowsWriterOf(origin storage.Origin) bool {
	s := pr.stream(origin.Region)
	return pr.origin.own.Last(origin) > 0 || s != nil && (s.remote.incarnation == origin.Incarnation || s.remote.earlierOrigins.Of(origin) > 0)
}

func (pr *protocol) earlierOrigins() (earlier storage.Marks) {
	for _, o := range pr.origin.own {
		if o.Origin != pr.self {
			earlier.Raise(o.Origin, o.Last)
		}
	}
	return earlier
}

// admitList takes the lists in a request, and refuses its entries until their origin's list is stored.
func (pr *protocol) admitList(req *appendRequest) error {
	pr.learnLists(req.from.Region, &req.logState)
	if len(req.entries) == 0 {
		return nil
	}
	pr.narrowList(req.origin, req.originLocalList)
	wanted, bound := pr.wantedLists()[req.origin]
	if stored, is := pr.log.OriginLists()[req.origin]; bound && (pr.lists.running || !is || !slices.Equal(wanted, stored)) {
		return errListUnsaved
	}
	return nil
}

func (pr *protocol) checkLists(now time.Time, a *actions) {
	if wanted := pr.wantedLists(); !maps.EqualFunc(wanted, pr.log.OriginLists(), slices.Equal) && pr.lists.mayStart(now, a) {
		pr.lists.running, a.lists = true, wanted
	}
}

// globalListWait is how long a new log refuses entries because it lacks a global replication list that their sender
// has. The wait is bounded because the list may not apply here, as after the topic was deleted in this region alone.
const globalListWait = time.Minute

// awaitsGlobalList keeps a region that has been rebuilt or added from taking entries, and so from relaying them, before
// it has the topic's global replication list. That is a topic policy, and arrives separately.
func (t *Topic) awaitsGlobalList(req *appendRequest) bool {
	return req.hasGlobalList && len(req.entries) > 0 && !t.hasGlobalList.Load() && time.Since(time.UnixMilli(t.log.Created())) < globalListWait
}

func (t *Topic) storeLists(lists storage.OriginLists) {
	t.tasks.Go(func(ctx context.Context) {
		err := t.log.Replication.SetOriginLists(ctx, lists)
		if err != nil && ctx.Err() == nil {
			t.service.logger.Warn("a topic takes no copies of an origin until its replication list is stored", "topic", t.name, "error", err)
		}
		t.update(func(pr *protocol, now time.Time) { pr.lists.finish(now, err) })
	})
}
