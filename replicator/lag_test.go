package replicator

import (
	"errors"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/storage"
)

func TestLagIsExactAndOutlivesAReload(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a, b := n.region(t, "a", "b"), n.region(t, "b", "a")
	a.publish(storage.Entry{}, numbered("a", 0, 333)...)
	b.publish(storage.Entry{}, numbered("b", 0, 50)...)
	a.drain()
	b.drain()
	b.objection.Store(new(errors.New("full")))
	b.load()
	a.publish(storage.Entry{Time: time.Now().Add(-time.Hour).UnixMilli()}, "a-333")
	a.publish(storage.Entry{Local: true}, "no backlog")
	a.publish(storage.Entry{}, numbered("a", 334, 900)...)

	size := int64(len(entryAt(t, a.load().log, 200).Data))
	wantLag := func(when string, messages int64, oldest func(time.Duration) bool) {
		t.Helper()
		regiontest.Eventually(t, "the lag is known "+when, func() bool {
			stats := a.load().Stats()["b"]
			if stats.Measured && stats.Backlog == 567 && stats.BacklogBytes != stats.BacklogMessages*size {
				t.Fatalf("%s, the stats are %+v", when, stats)
			}
			return stats.Measured && stats.BacklogMessages == messages && oldest(stats.Delay)
		})
	}
	wantLag("at first", 567, func(d time.Duration) bool { return d > 0 })
	a.unload((*storage.Log).Close)
	wantLag("after a reload", 567, func(d time.Duration) bool { return d >= time.Hour })
	_, end := a.load().log.Bounds()
	a.load().SkipReplicationBelow(end-100, 0)
	wantLag("once the oldest have expired", 100, func(d time.Duration) bool { return d > 0 && d < time.Hour })

	b.objection.Store(nil)
	wantLag("when the peer is level", 0, func(d time.Duration) bool { return d == 0 })
	if skipped := b.load().Stats()["a"].Skipped; skipped != 467 {
		t.Errorf("%d are counted as skipped", skipped)
	}
}

func entryAt(t *testing.T, log *storage.Log, index int64) storage.Entry {
	entries, err := log.Read(t.Context(), index, 1, 1)
	must(t, err)
	return entries[0]
}

func TestPassiveRegionsReleaseTheirDisksAndFallSilent(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a, b, c := n.region(t, "a", "b", "c"), n.region(t, "b", "a", "c"), n.region(t, "c", "a", "b")
	log := b.load().log
	cursor, err := log.NewCursor(t.Context(), "sub", 0, true)
	must(t, err)
	for _, r := range []*region{a, b, c} {
		r.load().log.Trimmer.SetRetention(storage.Retention{})
	}
	a.publish(storage.Entry{}, numbered("a", 0, 1000)...)
	a.drain()
	cursor.AckThrough(999)
	regiontest.Eventually(t, "b trims", func() bool { first, _ := log.Bounds(); return first > 500 })
	for _, r := range []*region{a, b, c} {
		regiontest.Eventually(t, r.name+" has nothing due", func() bool { return r.service.activeTopics.Load() == 0 })
		for peer, stats := range r.load().Stats() {
			if stats.Backlog+stats.RelayBacklog+stats.Incoming != 0 {
				t.Errorf("the stats of %s for %s are %+v", r.name, peer, stats)
			}
		}
	}
}

func TestARequestOnASlowLinkIsNotLate(t *testing.T) {
	now := time.Unix(3600, 0)
	ost := &originStream{mark: 1, sent: position{sequence: 1}, inflight: []inflightRequest{{}}}
	s := &peerStream{marksKnown: true, serial: 8, answeredSerial: 7, awaitingResponse: true, silentSince: now, originStreams: []*originStream{ost}}
	for range 100 {
		now = now.Add(responseTimeout)
		s.stillOnLink(now, 1)
		if s.shouldProbe(now) || s.unreachable(now) {
			t.Fatal("the peer is asked again, or given up, while its request is on the link")
		}
	}
	// It has arrived, and the next is on the link.
	s.serial, now = s.serial+1, now.Add(responseTimeout)
	s.stillOnLink(now, 1)
	if !s.shouldProbe(now) {
		t.Error("a peer that does not answer is not asked")
	}
}
