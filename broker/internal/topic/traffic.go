package topic

import (
	"sync"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/replicator"
)

// What a topic counts for its statistics, from when it was loaded.

// Traffic returns what its clients have published and have been sent.
func (t *Topic) Traffic(now time.Time) (in, out dispatch.Reading) {
	return t.producers.in.Read(now), t.subs.out.Read(now)
}

func (p *Producer) Traffic(now time.Time) dispatch.Reading { return p.in.Read(now) }

// ReceiptsWaiting counts those that policy remoteAcks holds back.
func (s *Producers) ReceiptsWaiting() int64 { return s.receipts.count.Load() }

// TimesThrottled counts how often the topic's publish rate has held a producer back.
func (s *Producers) TimesThrottled() int64 {
	pauses := s.rate.Pauses()
	return int64(pauses.ForMessages) + int64(pauses.ForBytes)
}

// UnsplittableBatches counts those that deduplication had to store whole.
func (s *Producers) UnsplittableBatches() int64 { return s.unsplittableBatches.Load() }

// Peer is the exchange with one other region.
type Peer struct {
	replicator.PeerStats
	In, Out dispatch.Reading
}

// peerRates turns the totals of a topic's peers into rates. Samples are taken when somebody asks,
// so a rate covers the time since the last look that is a window old.
type peerRates struct {
	mu      sync.Mutex
	samples map[string]peerSamples // nil for a topic with no peers
}

type peerSamples struct{ older, newer peerSample }

type peerSample struct {
	at      time.Time
	in, out dispatch.Reading
}

// advance takes in the latest sample, and returns the one to compare it with.
func (s *peerSamples) advance(latest peerSample) peerSample {
	if latest.at.Sub(s.newer.at) >= dispatch.RateWindow {
		s.older, s.newer = s.newer, latest
	}
	return s.older
}

// Peers returns the exchange with each region that the topic is copied to.
func (t *Topic) Peers(now time.Time) map[string]Peer {
	r := &t.peerRates
	r.mu.Lock()
	defer r.mu.Unlock()
	before, peers := r.samples, map[string]Peer{}
	r.samples = nil
	for region, peer := range t.replica.Stats() {
		in := dispatch.Reading{Messages: peer.MessagesIn, Bytes: peer.BytesIn}
		out := dispatch.Reading{Messages: peer.MessagesOut, Bytes: peer.BytesOut}
		s, known := before[region]
		if !known {
			s.older.at, s.newer.at = t.loadedAt, t.loadedAt
		}
		since := s.advance(peerSample{now, in, out})
		if r.samples == nil {
			r.samples = map[string]peerSamples{}
		}
		r.samples[region] = s
		elapsed := now.Sub(since.at)
		peers[region] = Peer{peer, withRates(in, since.in, elapsed), withRates(out, since.out, elapsed)}
	}
	return peers
}

func withRates(now, before dispatch.Reading, elapsed time.Duration) dispatch.Reading {
	if elapsed > 0 {
		now.MessageRate = float64(max(0, now.Messages-before.Messages)) / elapsed.Seconds()
		now.ByteRate = float64(max(0, now.Bytes-before.Bytes)) / elapsed.Seconds()
	}
	return now
}
