package topic

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/storage"
)

const (
	lostEntriesSubject = "lost-entries"
	fetchTimeout       = 5 * time.Second
)

// lostEntries asks another region for an origin's entries from one number to another.
type lostEntries struct {
	Topic      string `json:"topic"`
	Generation string `json:"generation"`
	// Region is the one that asks.
	Region            string `json:"region"`
	OriginRegion      string `json:"originRegion"`
	OriginIncarnation uint64 `json:"originLife,string"`
	First             uint64 `json:"first"`
	Last              uint64 `json:"last"`
}

// heldEntries is the answer. A node that does not own the topic names the one that does.
type heldEntries struct {
	Owner   string      `json:"owner,omitempty"`
	Entries []heldEntry `json:"entries,omitempty"`
}

type heldEntry struct {
	Kind        storage.Kind `json:"kind"`
	Sequence    uint64       `json:"sequence"`
	Time        int64        `json:"time"`
	Count       int32        `json:"count"`
	ReplicateTo []string     `json:"audience"`
	Data        []byte       `json:"data"`
	// Version 1 lacks the rest.
	Stamp         int64      `json:"stamp,omitempty"`
	Producer      string     `json:"producer,omitempty"`
	ProducerFirst int64      `json:"producerFirst,omitempty"`
	ProducerLast  int64      `json:"producerLast,omitempty"`
	Resent        bool       `json:"resent,omitempty"`
	ExplicitIDs   bool       `json:"explicitIds,omitempty"`
	Seen          []seenMark `json:"seen,omitempty"`
}

// seenMark is one of an entry's Seen marks.
type seenMark struct {
	Region      string `json:"region"`
	Incarnation uint64 `json:"life"`
	Mark        uint64 `json:"mark"`
}

func (w *Losses) answer(ctx context.Context, q lostEntries) (a heldEntries, err error) {
	r := w.registry
	if r.catalog.Regions.Retired(q.Region) {
		return a, nil
	}
	t, owner, err := r.loadForRegion(ctx, q.Topic)
	if t == nil {
		return heldEntries{Owner: owner}, err
	}
	if t.log.Generation() != q.Generation {
		return a, nil
	}
	held, err := t.replica.ReadForRestore(ctx, q.Region, storage.Origin{
		Region: q.OriginRegion, Incarnation: q.OriginIncarnation,
	}, q.First, q.Last)
	for _, e := range held {
		var seen []seenMark
		for origin, mark := range e.Seen {
			seen = append(seen, seenMark{origin.Region, origin.Incarnation, mark})
		}
		a.Entries = append(a.Entries, heldEntry{
			e.Kind, e.Sequence, e.Time, e.Count, e.ReplicateTo, e.Data, e.Stamp, e.Producer, e.ProducerFirst, e.ProducerLast, e.Resent, e.ExplicitIDs, seen,
		})
	}
	return a, err
}

// fetcher asks other regions for one topic's lost entries. It asks no more of one that has failed to answer.
type fetcher struct {
	registry    *Registry
	topic       *Topic
	unreachable map[string]error
}

// fetch is a storage.Fetch. Its caller goes on after the last that it returns, so it merges all that the regions
// have up to where the shortest answer ends.
func (f *fetcher) fetch(ctx context.Context, origin storage.Origin, first, last uint64) (found []storage.Entry) {
	regions := f.topic.rules.Load().peers
	// A region with a replication list of its own may send to this one without being its peer.
	if !slices.Contains(regions, origin.Region) &&
		slices.Contains(f.registry.catalog.Namespaces.OtherServingRegions(f.topic.name.Namespace), origin.Region) {
		regions = append(slices.Clone(regions), origin.Region)
	}
	bySequence := map[uint64]storage.Entry{}
	for _, region := range regions {
		if f.unreachable[region] != nil || f.registry.catalog.Regions.Retired(region) || uint64(len(bySequence)) > last-first {
			continue
		}
		held, err := f.ask(ctx, region, origin, first, last)
		if err != nil {
			f.unreachable[region] = err
		}
		entries := f.topic.replica.PrepareRestored(held, origin)
		for _, e := range entries {
			bySequence[e.Sequence] = e
		}
		if len(entries) > 0 {
			last = max(min(last, entries[len(entries)-1].Sequence), first)
		}
	}
	for _, sequence := range slices.Sorted(maps.Keys(bySequence)) {
		if first <= sequence && sequence <= last {
			found = append(found, bySequence[sequence])
		}
	}
	return found
}

func (f *fetcher) ask(ctx context.Context, region string, origin storage.Origin, first, last uint64) ([]storage.Entry, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	t := f.topic
	q := lostEntries{t.name.String(), t.log.Generation(), t.region, origin.Region, origin.Incarnation, first, last}
	a, err := geo.Call[heldEntries](ctx, f.registry.links, geo.Address{Region: region}, lostEntriesSubject, q)
	if err == nil && a.Owner != "" {
		a, err = geo.Call[heldEntries](ctx, f.registry.links, geo.Address{Region: region, Node: a.Owner}, lostEntriesSubject, q)
	}
	if err == nil && a.Owner != "" {
		err = errors.New("the topic is moving to another node there")
	}
	var held []storage.Entry
	for _, e := range a.Entries {
		seen := storage.Marks{}
		for _, s := range e.Seen {
			seen[storage.Origin{Region: s.Region, Incarnation: s.Incarnation}] = s.Mark
		}
		held = append(held, storage.Entry{
			Origin: origin, Kind: e.Kind, Sequence: e.Sequence, Time: e.Time, Count: e.Count,
			ReplicateTo: e.ReplicateTo, Data: e.Data,
			Stamp: e.Stamp, Producer: e.Producer, ProducerFirst: e.ProducerFirst, ProducerLast: e.ProducerLast,
			Resent:      e.Resent,
			ExplicitIDs: e.ExplicitIDs, Seen: seen,
		})
	}
	return held, err
}
