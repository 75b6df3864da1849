package storage

import (
	"context"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
)

// ProducerHistory says in which region a producer name last published, as far as a log knows. Publish times decide,
// and not the order in which entries arrived, because a region that returns brings old ones.
type ProducerHistory struct {
	// Published is the latest publish time that StoredIDs stands for, or zero.
	Published int64
	// Inherited says that StoredIDs does not follow from the log's own entries, so it may stand for other regions'.
	// HandedOver says that a move has given it those of another region.
	Inherited, HandedOver bool
	// Copies says that the log has taken entries of the name from other regions, and Elsewhere that one is the latest.
	Copies, Elsewhere bool
	// Overruled says that StoredIDs has been set by a SequenceResetEntry, so that it may leave out messages which the log holds.
	Overruled bool
	// Resumes says that a producer is to go on from LastID, which is another region's, and not from StoredIDs.
	Resumes bool
	LastID  int64
	// Explicit says that the name's application has been seen to choose its sequence ids.
	Explicit bool
}

// SequenceResetEntry returns an entry that holds no message and sets a name's sequence ids, even to lower ones. last is the last that
// a SEND showed and highest the highest, or both are -1. published, unless zero, is the publish time of their message.
func SequenceResetEntry(name string, last, highest, published int64) Entry {
	entry := Entry{Kind: ControlEntry, Local: true, Producer: name, ProducerFirst: highest, ProducerLast: last}
	if published != 0 {
		entry.Data = stored.AppendInt(nil, published)
	}
	return entry
}

// TrackProducerRuns says whether the log's producers may also publish in other regions, so that it must remember their
// runs. It does so until it is told otherwise, and again once it has peers.
func (dd *Duplicates) TrackProducerRuns(follow bool) {
	dd.mu.Lock()
	defer dd.mu.Unlock()
	dd.summary.runs.off = !follow
	if !follow {
		dd.summary.runs.names = nil
	}
}

// ProducerHistory returns where a name last ran. It may have to open a batch.
func (dd *Duplicates) ProducerHistory(ctx context.Context, name string) ProducerHistory {
	dd.mu.Lock()
	place, _, latest := dd.producerHistory(name, time.Now())
	dd.mu.Unlock()
	if place.Resumes {
		place.LastID = dd.highestID(ctx, latest)
	}
	return place
}

// producerHistory also returns the run that StoredIDs describes, and the latest of another region. mu is held.
func (dd *Duplicates) producerHistory(name string, now time.Time) (place ProducerHistory, own, latest *producerRun) {
	p, n := dd.summary.producers.byName[name], dd.summary.runs.names[name]
	if p != nil && p.time != 0 {
		place.Published, place.Inherited = p.time, true
	}
	if n == nil {
		return place, nil, nil
	}
	if p != nil && p.time == n.resetTime && n.resetPublished != 0 {
		place.Published, place.HandedOver = n.resetPublished, true
	}
	for _, r := range n.runs {
		switch {
		case r.own:
			if p != nil && r.time == p.time && r.lastID == p.last {
				own, place.Published, place.Inherited = r, r.latest, false
			}
		case now.Sub(time.UnixMilli(r.time)) > producerRetention:
		case latest == nil || r.latest > latest.latest || r.latest == latest.latest && r.lastID > latest.lastID:
			latest = r
		}
	}
	place.Explicit, place.Copies, place.Overruled = n.explicit, latest != nil, n.resetTime != 0
	if latest != nil {
		place.Elsewhere = latest.latest > place.Published || latest.latest == place.Published && (p == nil || latest.lastID > p.last)
		// An application that shares its name would skip messages if it went on from the other's id.
		place.Resumes = place.Elsewhere && (own == nil || !own.trailing)
	}
	return place, own, latest
}

// retriedRun returns the run that a client which has reconnected, and whose ids are not beyond it, has most likely
// written itself. That is the latest, unless a region may have told some client an id without knowing of it. mu is held.
func (dd *Duplicates) retriedRun(name string) *producerRun {
	place, own, latest := dd.producerHistory(name, time.Now())
	if !place.Elsewhere {
		peers := dd.replication.view()
		if own == nil || len(peers.Regions) == 0 {
			return nil
		}
		written := dd.summary.sequenceIndex.through(max(own.last+1, dd.chain.first))[own.origin]
		if slices.ContainsFunc(peers.Regions, func(peer string) bool { return peers.Reports[peer].Marks[own.origin] < written }) {
			return nil
		}
		latest = own
	}
	if slices.ContainsFunc(dd.summary.runs.names[name].runs, latest.overlaps) {
		return nil
	}
	return latest
}

// highestID returns the highest sequence id in a run's last entry, or the one that it showed if it cannot be opened.
func (dd *Duplicates) highestID(ctx context.Context, r *producerRun) int64 {
	dd.mu.Lock()
	seen, format := *r, dd.format
	dd.mu.Unlock()
	if seen.highestKnown {
		return seen.highest
	}
	highest := seen.lastID
	if e, _ := dd.entryAt(ctx, seen.last); format != nil && e != nil {
		if ids, err := format.SequenceIDs(ctx, e); err == nil && !ids.Estimated {
			highest = max(highest, ids.Highest())
		}
	}
	dd.mu.Lock()
	defer dd.mu.Unlock()
	if r.last == seen.last && ctx.Err() == nil {
		r.highest, r.highestKnown = highest, true
	}
	return highest
}

// RecordExplicitIDs records that a name's application chooses its sequence ids. It saves that, since the application may
// send nothing but duplicates for long, and those leave no entry.
func (dd *Duplicates) RecordExplicitIDs(ctx context.Context, name string) error {
	dd.mu.Lock()
	if dd.summary.runs.off || dd.nonPersistent {
		dd.mu.Unlock()
		return nil
	}
	n := dd.summary.runs.name(name)
	n.explicit, n.lastUnreplicated, dd.summary.stale = true, time.Now().UnixMilli(), true
	dd.mu.Unlock()
	return dd.whileOpen(ctx, dd.snapshots.save)
}

// PublishTimes returns the Published of each name in LastSequenceIDs.
func (dd *Duplicates) PublishTimes() map[string]int64 {
	dd.mu.Lock()
	defer dd.mu.Unlock()
	times, now := make(map[string]int64, len(dd.summary.producers.byName)), time.Now()
	for name, p := range dd.summary.producers.byName {
		if p.time != 0 {
			place, _, _ := dd.producerHistory(name, now)
			times[name] = place.Published
		}
	}
	return times
}
