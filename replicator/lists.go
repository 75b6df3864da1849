package replicator

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// originListState follows the replication lists that bind other logs' origins. A list belongs to the origin and not to its
// region, which loses it with its disks. It is stored before any entry that came with it, so no crash can part the
// two. Anyone's word narrows it, and only that of the log which wrote the entries widens it.
type originListState struct {
	// wanted is what the log is to store. It is nil until it has been read from there, and is never changed.
	wanted  storage.OriginLists
	storing bool
	retryAt time.Time
}

var errListUnsaved = errors.New("it is storing the replication list of the entries' origin")

func (pr *protocol) wantedLists() storage.OriginLists {
	if pr.lists.wanted == nil {
		pr.lists.wanted = storage.OriginLists{}
		maps.Copy(pr.lists.wanted, pr.log.OriginLists())
		// Version 1 keeps a list only with what its region last said.
		for origin := range pr.log.Marks() {
			if p := pr.log.Peer(origin.Region); p.Incarnation == origin.Incarnation {
				pr.narrowList(origin, p.LocalReplicationList)
			}
		}
	}
	return pr.lists.wanted
}

// setList binds an origin by a list, or with nil by none.
func (pr *protocol) setList(origin storage.Origin, only []string) {
	if before, bound := pr.wantedLists()[origin]; bound == (only != nil) && slices.Equal(before, only) {
		return
	}
	pr.lists.wanted = maps.Clone(pr.lists.wanted)
	pr.lists.wanted[origin] = only
	if only == nil {
		delete(pr.lists.wanted, origin)
	}
}

// narrowList binds an origin by a list as well as by the one that it has.
func (pr *protocol) narrowList(origin storage.Origin, only []string) {
	if only == nil || origin == pr.self {
		return
	}
	if before, bound := pr.wantedLists()[origin]; bound {
		only = slices.DeleteFunc(slices.Clone(before), func(region string) bool { return !slices.Contains(only, region) })
	}
	pr.setList(origin, only)
}

// learnLists takes what a region says of the lists of origins.
func (pr *protocol) learnLists(region string, st *logState) {
	hear := func(origin storage.Origin, written uint64) {
		// If this log has more, the word is old, or that of a log which was put back to before it had the list.
		if origin.Region == region && written >= pr.log.PendingMark(origin) {
			pr.setList(origin, st.localList)
		} else {
			pr.narrowList(origin, st.localList)
		}
	}
	present := storage.Origin{Region: region, Incarnation: st.incarnation}
	hear(present, st.marks[present])
	for origin, last := range st.earlierOrigins {
		hear(origin, last)
	}
	// A region that has only passed over an origin's entries needs its list too, or would wait for all its peers to do the same.
	for origin, only := range st.lists {
		if !pr.knowsWriterOf(origin) {
			pr.narrowList(origin, only)
		}
	}
}

// knowsWriterOf reports whether the log that wrote under an origin is this one, or speaks for itself.
func (pr *protocol) knowsWriterOf(origin storage.Origin) bool {
	s := pr.stream(origin.Region)
	return pr.origin.own.Last(origin) > 0 || s != nil && (s.remote.incarnation == origin.Incarnation || s.remote.earlierOrigins[origin] > 0)
}

// earlierOrigins returns the last number that the log has given out under each origin but its present one.
func (pr *protocol) earlierOrigins() (earlier storage.Marks) {
	for _, o := range pr.origin.own {
		if o.Origin != pr.self {
			if earlier == nil {
				earlier = storage.Marks{}
			}
			earlier[o.Origin] = o.Last
		}
	}
	return earlier
}

// admitList takes the lists in an offer, and refuses its entries until theirs is stored.
func (pr *protocol) admitList(o *appendRequest) error {
	pr.learnLists(o.from.Region, &o.logState)
	if len(o.entries) == 0 {
		return nil
	}
	pr.narrowList(o.origin, o.originLocalList)
	wanted, bound := pr.wantedLists()[o.origin]
	if stored, is := pr.log.OriginLists()[o.origin]; bound && (pr.lists.storing || !is || !slices.Equal(wanted, stored)) {
		return errListUnsaved
	}
	return nil
}

func (pr *protocol) checkLists(now time.Time, a *actions) {
	switch wanted := pr.wantedLists(); {
	case pr.lists.storing || maps.EqualFunc(wanted, pr.log.OriginLists(), slices.Equal):
	case now.Before(pr.lists.retryAt):
		a.wakeAt(pr.lists.retryAt)
	default:
		pr.lists.storing, a.lists = true, wanted
	}
}

func (pr *protocol) listsStored(now time.Time, err error) {
	pr.lists.storing = false
	if err != nil {
		pr.lists.retryAt = now.Add(maxRetryDelay)
	}
}

// globalListWait is how long a new log refuses entries for want of a list that their sender has. The
// limit is for a region in which that list does not hold, as after the topic was deleted there alone.
const globalListWait = time.Minute

// checkGlobalList keeps a region that has been rebuilt or added from taking entries, and so from passing
// them on, before it has the topic's replication list for all regions. That comes by another way.
func (t *Topic) checkGlobalList(o *appendRequest) error {
	if o.hasGlobalList && len(o.entries) > 0 && !t.hasGlobalList.Load() && time.Since(time.UnixMilli(t.log.Created())) < globalListWait {
		return errors.New("it has yet to get the topic's replication list")
	}
	return nil
}

// storeLists has the log store what the exchange has asked for.
func (t *Topic) storeLists(lists storage.OriginLists) {
	t.tasks.Go(func(ctx context.Context) {
		err := t.log.SetOriginLists(ctx, lists)
		if err != nil && ctx.Err() == nil {
			t.service.logger.Warn("a topic takes no copies of an origin until its replication list is stored", "topic", t.name, "error", err)
		}
		t.update(func(pr *protocol, now time.Time) { pr.listsStored(now, err) })
	})
}
