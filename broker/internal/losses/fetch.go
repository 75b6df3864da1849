package losses

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/topic"
	"github.com/geminga-mq/geminga/geo"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/replicator"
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

type seenMark struct {
	Region      string `json:"region"`
	Incarnation uint64 `json:"life"`
	Mark        uint64 `json:"mark"`
}

func (s *Service) answer(ctx context.Context, q lostEntries) (a heldEntries, err error) {
	if s.Catalog.Regions.Retired(q.Region) {
		return a, nil
	}
	t, owner, err := s.topics.LoadForRegion(ctx, q.Topic)
	if t == nil || t.Log().Generation() != q.Generation {
		return heldEntries{Owner: owner}, err
	}
	origin := storage.Origin{Region: q.OriginRegion, Incarnation: q.OriginIncarnation}
	held, err := t.Replica().ReadForRestore(ctx, q.Region, origin, q.First, q.Last)
	for _, e := range held {
		var seen []seenMark
		for origin, mark := range e.Seen.All() {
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
	asks        questions
	topic       *topic.Topic
	unreachable map[string]error
}

// fetch is a storage.Fetch. Its caller goes on after the last that it returns, so it merges all that the regions
// have up to where the shortest answer ends.
func (f *fetcher) fetch(ctx context.Context, origin storage.Origin, first, last uint64) (found []storage.Entry) {
	regions, catalog := f.topic.Rules().Peers, f.asks.Catalog
	// A region with a replication list of its own may send to this one without being its peer.
	if !slices.Contains(regions, origin.Region) && slices.Contains(catalog.Namespaces.OtherServingRegions(f.topic.Name().Namespace), origin.Region) {
		regions = append(slices.Clone(regions), origin.Region)
	}
	bySequence := map[uint64]storage.Entry{}
	for _, region := range regions {
		if f.unreachable[region] != nil || catalog.Regions.Retired(region) || uint64(len(bySequence)) > last-first {
			continue
		}
		held, err := f.asks.entries(ctx, region, origin, first, last)
		if err != nil {
			f.unreachable[region] = err
		}
		entries := f.topic.Replica().PrepareRestored(held, origin)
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

// Hooks returns those with which a topic's replication asks other regions what they hold.
func (s *Service) Hooks(name *names.Topic, log *storage.Log) replicator.Hooks {
	q := &questions{&s.Options, name, log}
	return replicator.Hooks{Fetch: q.entries, Others: q}
}

// questions asks other regions about one topic.
type questions struct {
	*Options
	topic *names.Topic
	log   *storage.Log
}

// askOwner asks any node of a region, and then the topic's owner if that node names one.
func askOwner[Answer interface{ owner() string }](ctx context.Context, links *geo.Links, region, subject string, question any) (Answer, error) {
	a, err := geo.Call[Answer](ctx, links, geo.Address{Region: region}, subject, question)
	if err == nil && a.owner() != "" {
		a, err = geo.Call[Answer](ctx, links, geo.Address{Region: region, Node: a.owner()}, subject, question)
	}
	if err == nil && a.owner() != "" {
		err = errors.New("the topic is moving to another node there")
	}
	return a, err
}

func (a heldEntries) owner() string        { return a.Owner }
func (a originMarkResponse) owner() string { return a.Owner }

func (q questions) entries(ctx context.Context, region string, origin storage.Origin, first, last uint64) ([]storage.Entry, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	question := lostEntries{q.topic.String(), q.log.Generation(), q.Region, origin.Region, origin.Incarnation, first, last}
	a, err := askOwner[heldEntries](ctx, q.Links, region, lostEntriesSubject, question)
	var held []storage.Entry
	for _, e := range a.Entries {
		seen := storage.Marks{}
		for _, s := range e.Seen {
			seen.Set(storage.Origin{Region: s.Region, Incarnation: s.Incarnation}, s.Mark)
		}
		held = append(held, storage.Entry{
			Origin: origin, Kind: e.Kind, Sequence: e.Sequence, Time: e.Time, Count: e.Count,
			ReplicateTo: e.ReplicateTo, Data: e.Data,
			Stamp: e.Stamp, Producer: e.Producer, ProducerFirst: e.ProducerFirst, ProducerLast: e.ProducerLast,
			Resent: e.Resent, ExplicitIDs: e.ExplicitIDs, Seen: seen,
		})
	}
	return held, err
}

// A topic that has no peers may have had some since the copy from which its region was put back. So before it
// goes on under its origin, it asks every other region how far that one knows the origin.

const originMarkSubject = "origin-mark"

type originMarkRequest struct {
	Topic       string `json:"topic"`
	Region      string `json:"region"`
	Incarnation uint64 `json:"life,string"`
}

// originMarkResponse has only the Owner if it comes from a node that does not own the topic.
type originMarkResponse struct {
	Owner   string `json:"owner,omitempty"`
	Highest uint64 `json:"highest,omitempty"`
}

// Regions returns the regions that the topic could have been replicated to.
func (q questions) Regions() []string {
	if q.topic.Namespace.Region != "" {
		return nil
	}
	return slices.DeleteFunc(q.Catalog.Regions.Voters(), func(name string) bool {
		region, _ := q.Catalog.Regions.Get(name)
		return name == q.Region || len(region.Geo) == 0 && !q.Links.Up(name)
	})
}

// Highest returns the highest number of an origin that a region holds, or has an ack of.
func (q questions) Highest(ctx context.Context, region string, origin storage.Origin) (uint64, error) {
	question := originMarkRequest{q.topic.String(), origin.Region, origin.Incarnation}
	answer, err := askOwner[originMarkResponse](ctx, q.Links, region, originMarkSubject, question)
	if err != nil {
		return 0, fmt.Errorf("asking %s: %w", region, err)
	}
	return answer.Highest, nil
}

func (s *Service) answerOriginMark(ctx context.Context, q originMarkRequest) (originMarkResponse, error) {
	t, owner, err := s.topics.LoadForRegion(ctx, q.Topic)
	if t == nil {
		return originMarkResponse{Owner: owner}, err
	}
	return originMarkResponse{Highest: t.Replica().Highest(storage.Origin{Region: q.Region, Incarnation: q.Incarnation})}, nil
}
