package topic

import (
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/compaction"
	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/replicator"
	"github.com/geminga-mq/geminga/storage"
)

// Snapshot is a topic's state as plain values, from which its statistics and metrics are made. Counters run from
// LoadedAt.
type Snapshot struct {
	Name     names.Topic
	LoadedAt time.Time
	Rules    *rules.Rules
	In, Out  dispatch.Reading // In leaves out copies from other regions

	Created, StorageSize int64
	Evictions            storage.Evictions
	MemoryBytes          int64 // apart from the subscriptions' acks
	BlockedOnMemory      error

	Compaction                       compaction.Stats
	Compactions                      compaction.Totals
	CompactedEntries, CompactedBytes int64
	ProducerNames                    storage.ProducerNames
	UnsplittableBatches              int64

	Producers     []ProducerSnapshot
	Subscriptions map[string]SubscriptionSnapshot
	Replication   ReplicationSnapshot
}

// ProducerSnapshot is one producer's part of a Snapshot.
type ProducerSnapshot struct {
	Name   string
	ID     uint64
	Access Access
	Client dispatch.Client
	In     dispatch.Reading
}

// SubscriptionSnapshot is one subscription's part of a Snapshot.
type SubscriptionSnapshot struct {
	dispatch.Stats
	Acks                                      dispatch.AckState
	Durable                                   bool
	Properties                                map[string]string
	Backlog, BacklogBytes, AckedAhead, Missed int64
}

// ReplicationSnapshot is the part of a Snapshot that concerns other regions.
type ReplicationSnapshot struct {
	At    time.Time
	Peers map[string]PeerSnapshot
	// Acks has the replicated subscriptions, by name and then by peer.
	Acks            map[string]map[string]AckSnapshot
	ReceiptsWaiting int64
	Skipped         uint64
	// These measure the messages that are only here, apart from the backlog of the peer that is least behind.
	OnlyHereMessages, OnlyHereBytes, OnlyHereSince int64
	OnlyHereUnknown                                bool
	// These count the durable subscriptions that no peer is known to have, and their unacked entries.
	SubscriptionsOnlyHere int
	BacklogOnlyHere       int64
}

// PeerSnapshot is the exchange with one other region.
type PeerSnapshot struct {
	replicator.PeerStats
	In, Out dispatch.Reading
}

// AckSnapshot is how far one other region is with a replicated subscription.
type AckSnapshot struct {
	replicator.AckStatus
	Missing storage.MissingBacklog
}

// Snapshot reads the topic's state. Its parts are read one after another, not at one instant.
func (t *Topic) Snapshot() *Snapshot {
	now := time.Now()
	compacted, _ := t.log.Compactor.Info()
	s := &Snapshot{
		Name: t.name, LoadedAt: t.loadedAt, Rules: t.rules.Load(), In: t.producers.in.Read(now), Out: t.subs.out.Read(now),
		Created: t.log.Created(), StorageSize: t.log.Stats().Size, Evictions: t.log.Trimmer.Evictions(),
		MemoryBytes: t.footprint.Bytes(), BlockedOnMemory: t.footprint.GrowthBlocked(),
		CompactedEntries: compacted.Entries, CompactedBytes: compacted.Bytes,
		ProducerNames: t.log.Producers.Names(), UnsplittableBatches: t.producers.unsplittableBatches.Load(),
		Subscriptions: map[string]SubscriptionSnapshot{}, Replication: t.Replication(),
	}
	s.Compaction, s.Compactions = t.compactor.Stats()
	for _, p := range t.producers.All() {
		s.Producers = append(s.Producers, ProducerSnapshot{p.Name, p.ID, p.Access, p.Client, p.in.Read(now)})
	}
	for _, sub := range t.subs.All() {
		cursor := sub.cursor
		s.Subscriptions[cursor.Name()] = SubscriptionSnapshot{
			Stats: sub.Stats(now), Acks: sub.AckState(), Durable: cursor.Durable(), Properties: sub.Properties(),
			Backlog: cursor.Backlog(), BacklogBytes: t.log.BytesFrom(cursor.Floor()), AckedAhead: cursor.Holes(), Missed: cursor.Missed(),
		}
	}
	return s
}

// MessageRate returns how many messages a second its clients publish and are sent.
func (t *Topic) MessageRate(now time.Time) float64 {
	return t.producers.in.Read(now).MessageRate + t.subs.out.Read(now).MessageRate
}

// Replication reads only the part of Snapshot that concerns other regions.
func (t *Topic) Replication() ReplicationSnapshot {
	now, coverage, replicated := time.Now(), t.log.UnreplicatedCounter.CompareWithPeers(), t.replica.Subscriptions()
	s := ReplicationSnapshot{
		At: now, Peers: t.peerRates.read(t.replica, t.loadedAt, now), Acks: map[string]map[string]AckSnapshot{},
		ReceiptsWaiting: t.producers.receipts.count.Load(),
	}
	for _, skipped := range t.log.Replication.Skipped() {
		s.Skipped += skipped
	}
	// What a region keeps to itself in the topic of its policies is no application's message.
	exposed := len(s.Peers) > 0 && !t.rules.Load().System
	if exposed {
		tally, oldest, known := t.log.UnreplicatedCounter.Count(coverage)
		s.OnlyHereMessages, s.OnlyHereBytes, s.OnlyHereSince, s.OnlyHereUnknown = tally.Messages, tally.Bytes, oldest, !known
	}
	for _, sub := range t.subs.All() {
		name := sub.cursor.Name()
		if statuses := replicated.AckStatuses(name); statuses != nil {
			s.Acks[name] = map[string]AckSnapshot{}
			for region, status := range statuses {
				s.Acks[name][region] = AckSnapshot{status, coverage.MissingBacklog(sub.cursor, region)}
			}
		}
		if exposed && sub.cursor.Durable() && !replicated.Confirmed(name) {
			s.SubscriptionsOnlyHere++
			s.BacklogOnlyHere += sub.cursor.Backlog()
		}
	}
	return s
}

// peerRates turns the totals of a topic's peers into rates.
type peerRates struct {
	mu      sync.Mutex
	samples map[string]rateSamples // nil for a topic with no peers
}

func (r *peerRates) read(replica *replicator.Topic, loadedAt, now time.Time) map[string]PeerSnapshot {
	r.mu.Lock()
	defer r.mu.Unlock()
	before, peers := r.samples, map[string]PeerSnapshot{}
	r.samples = nil
	for region, peer := range replica.Stats() {
		s, known := before[region]
		if !known {
			s.older.at, s.newer.at = loadedAt, loadedAt
		}
		since := s.advance(rateSample{now, peer.MessagesIn, peer.BytesIn, peer.MessagesOut, peer.BytesOut})
		if r.samples == nil {
			r.samples = map[string]rateSamples{}
		}
		r.samples[region] = s
		reading := func(messages, messagesBefore, bytes, bytesBefore int64) dispatch.Reading {
			r := dispatch.Reading{Messages: messages, Bytes: bytes}
			if seconds := now.Sub(since.at).Seconds(); seconds > 0 {
				r.MessageRate, r.ByteRate = float64(max(0, messages-messagesBefore))/seconds, float64(max(0, bytes-bytesBefore))/seconds
			}
			return r
		}
		peers[region] = PeerSnapshot{
			PeerStats: peer,
			In:        reading(peer.MessagesIn, since.messagesIn, peer.BytesIn, since.bytesIn),
			Out:       reading(peer.MessagesOut, since.messagesOut, peer.BytesOut, since.bytesOut),
		}
	}
	return peers
}

// rateSamples turn a peer's totals into rates. They are taken when somebody asks,
// so a rate covers the time since the last look that is a window old.
type rateSamples struct{ older, newer rateSample }

type rateSample struct {
	at                                         time.Time
	messagesIn, bytesIn, messagesOut, bytesOut int64
}

// advance takes in the latest sample, and returns the one to compare it with.
func (s *rateSamples) advance(latest rateSample) rateSample {
	if latest.at.Sub(s.newer.at) >= dispatch.RateWindow {
		s.older, s.newer = s.newer, latest
	}
	return s.older
}
