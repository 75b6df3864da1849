package replicator

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// listKeeper follows the replication lists that bind other logs' origins. A list belongs to the origin and not to its
// region, which loses it with its disks. It is stored before any entry that came with it, so no crash can part the
// two. Anyone's word narrows it, and only that of the log which wrote the entries widens it.
type listKeeper struct {
	// wanted is what the log is to store. It is nil until it has been read from there, and is never changed.
	wanted  storage.OriginLists
	storing bool
	retryAt time.Time
}

var errListUnsaved = errors.New("it is storing the replication list of the entries' origin")

func (x *exchange) wantedLists() storage.OriginLists {
	if x.lists.wanted == nil {
		x.lists.wanted = storage.OriginLists{}
		maps.Copy(x.lists.wanted, x.log.OriginLists())
		// Version 1 keeps a list only with what its region last said.
		for origin := range x.log.Marks() {
			if p := x.log.Peer(origin.Region); p.Life == origin.Life {
				x.narrowList(origin, p.Only)
			}
		}
	}
	return x.lists.wanted
}

// setList binds an origin by a list, or with nil by none.
func (x *exchange) setList(origin storage.Origin, only []string) {
	if before, bound := x.wantedLists()[origin]; bound == (only != nil) && slices.Equal(before, only) {
		return
	}
	x.lists.wanted = maps.Clone(x.lists.wanted)
	if x.lists.wanted[origin] = only; only == nil {
		delete(x.lists.wanted, origin)
	}
}

// narrowList binds an origin by a list as well as by the one that it has.
func (x *exchange) narrowList(origin storage.Origin, only []string) {
	if only == nil || origin == x.self {
		return
	}
	if before, bound := x.wantedLists()[origin]; bound {
		only = slices.DeleteFunc(slices.Clone(before), func(region string) bool { return !slices.Contains(only, region) })
	}
	x.setList(origin, only)
}

// hearList takes what a region says of the lists of origins.
func (x *exchange) hearList(region string, st *standing) {
	hear := func(origin storage.Origin, written uint64) {
		// If this log has more, the word is old, or that of a log which was put back to before it had the list.
		if origin.Region == region && written >= x.log.MarkAhead(origin) {
			x.setList(origin, st.only)
		} else {
			x.narrowList(origin, st.only)
		}
	}
	present := storage.Origin{Region: region, Life: st.life}
	hear(present, st.marks[present])
	for origin, last := range st.earlier {
		hear(origin, last)
	}
	// A region that has only passed over an origin's entries needs its list too, or would wait for all its peers to do the same.
	for origin, only := range st.lists {
		if !x.hearsWriterOf(origin) {
			x.narrowList(origin, only)
		}
	}
}

// hearsWriterOf reports whether the log that wrote under an origin is this one, or speaks for itself.
func (x *exchange) hearsWriterOf(origin storage.Origin) bool {
	s := x.stream(origin.Region)
	return x.origin.own.Last(origin) > 0 || s != nil && (s.theirs.life == origin.Life || s.theirs.earlier[origin] > 0)
}

// earlierOrigins returns the last number that the log has given out under each origin but its present one.
func (x *exchange) earlierOrigins() (earlier storage.Marks) {
	for _, o := range x.origin.own {
		if o.Origin != x.self {
			if earlier == nil {
				earlier = storage.Marks{}
			}
			earlier[o.Origin] = o.Last
		}
	}
	return earlier
}

// admitList takes the lists in an offer, and refuses its entries until theirs is stored.
func (x *exchange) admitList(o *offer) error {
	if x.hearList(o.from.Region, &o.standing); len(o.entries) == 0 {
		return nil
	}
	x.narrowList(o.origin, o.originOnly)
	wanted, bound := x.wantedLists()[o.origin]
	if stored, is := x.log.OriginLists()[o.origin]; bound && (x.lists.storing || !is || !slices.Equal(wanted, stored)) {
		return errListUnsaved
	}
	return nil
}

func (x *exchange) reviewLists(now time.Time, a *actions) {
	switch wanted := x.wantedLists(); {
	case x.lists.storing || maps.EqualFunc(wanted, x.log.OriginLists(), slices.Equal):
	case now.Before(x.lists.retryAt):
		a.wakeAt(x.lists.retryAt)
	default:
		x.lists.storing, a.lists = true, wanted
	}
}

func (x *exchange) listsStored(now time.Time, err error) {
	if x.lists.storing = false; err != nil {
		x.lists.retryAt = now.Add(lastRetry)
	}
}

// sharedListWait is how long a new log refuses entries for want of a list that their sender has. The
// limit is for a region in which that list does not hold, as after the topic was deleted there alone.
const sharedListWait = time.Minute

// awaitsSharedList keeps a region that has been rebuilt or added from taking entries, and so from passing
// them on, before it has the topic's replication list for all regions. That comes by another way.
func (t *Topic) awaitsSharedList(o *offer) error {
	if o.sharedList && len(o.entries) > 0 && !t.sharedList.Load() && time.Since(time.UnixMilli(t.log.Created())) < sharedListWait {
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
		t.update(func(x *exchange, now time.Time) { x.listsStored(now, err) })
	})
}
