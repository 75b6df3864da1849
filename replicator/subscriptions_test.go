package replicator

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/storage"
)

const subscriptionName = "s"

// host is a topic with no consumers.
type host struct {
	log  *storage.Log
	turn chan struct{}
	kept atomic.Bool
}

func (h *host) LockSubscriptions(ctx context.Context) (func(), error) {
	select {
	case h.turn <- struct{}{}:
		return func() { <-h.turn }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (h *host) DurableCursor(_ context.Context, name string) (*storage.Cursor, error) {
	for _, cursor := range h.log.Cursors() {
		if cursor.Name() == name {
			return cursor, nil
		}
	}
	return nil, nil
}

func (h *host) Remove(ctx context.Context, name string) error {
	cursor, _ := h.DurableCursor(ctx, name)
	return cursor.Delete(ctx)
}

func (h *host) ExtendToPartition(context.Context, int, string, []byte) error { return nil }

func (h *host) Acked(string)                                {}
func (h *host) AddSubscription(*storage.Cursor) error       { return nil }
func (h *host) DisconnectConsumers(string) bool             { return false }
func (h *host) KeptAsLocal(context.Context, string, string) { h.kept.Store(true) }

func (r *region) host() *host { return r.load().subscriptions.currentHost().(*host) }

func (r *region) cursor() *storage.Cursor {
	cursor, _ := r.host().DurableCursor(r.t.Context(), subscriptionName)
	return cursor
}

func (r *region) inTurn(work func(context.Context, *Subscriptions) error) {
	r.t.Helper()
	a := r.load().subscriptions
	must(r.t, a.withSubscriptionLock(r.t.Context(), func(ctx context.Context, _ Host) error { return work(ctx, a) }))
}

// subscribe makes the subscription at an index, unless the region has it, and has it replicated.
func (r *region) subscribe(start int64) {
	r.t.Helper()
	r.inTurn(func(ctx context.Context, a *Subscriptions) error {
		if _, err := a.topic.log.NewCursor(ctx, subscriptionName, start, true); err != nil && !errors.Is(err, storage.ErrCursorExists) {
			return err
		}
		return a.Replicate(ctx, r.cursor())
	})
}

func (r *region) unsubscribe() {
	r.inTurn(func(ctx context.Context, a *Subscriptions) error {
		return errors.Join(a.Unsubscribe(ctx, subscriptionName), r.cursor().Delete(ctx))
	})
}

func (r *region) seek(index int64) {
	r.inTurn(func(ctx context.Context, _ *Subscriptions) error { return r.cursor().Seek(ctx, index) })
}

// unacked returns the texts that the subscription would deliver, sorted.
func (r *region) unacked() (texts []string) {
	cursor := r.cursor()
	if cursor == nil {
		return []string{"no subscription"}
	}
	for next := cursor.Floor(); ; next = cursor.NextUnacked(next + 1) {
		entries, err := r.load().log.Read(r.t.Context(), next, 1, 1)
		must(r.t, err)
		if len(entries) == 0 {
			slices.Sort(texts)
			return texts
		}
		data := entries[0].Data
		texts = append(texts, string(data[slices.Index(data[10:], '|')+11:]))
	}
}

// settle waits until some regions have caught up with each other.
func settle(regions ...*region) {
	regiontest.Eventually(regions[0].t, "the regions are level", func() bool {
		level := true
		for _, r := range slices.Concat(regions, regions) {
			for _, peer := range regions {
				level = (r == peer || (r.load().CaughtUp(peer.name) && r.load().AcksCaughtUp(peer.name))) && level
			}
		}
		return level
	})
}

func (r *region) wantUnacked(want ...string) {
	r.t.Helper()
	if got := r.unacked(); !slices.Equal(got, want) {
		r.t.Fatalf("%s would deliver %v, not %v", r.name, got, want)
	}
}

func (r *region) state(read func(acks storage.SequenceSet) bool) bool {
	f := r.load().subscriptions.lookup(subscriptionName)
	f.Lock()
	defer f.Unlock()
	return read(f.progress.State().Acks)
}

func twoRegions(t *testing.T) (n *network, a, b *region) {
	t.Parallel()
	n = newNetwork(t)
	return n, n.region(t, "a", "b"), n.region(t, "b", "a")
}

func loseAll(_, _, _ string) bool { return true }

func TestCumulativeAckCoversOnlyWhatItsLogHeld(t *testing.T) {
	n, a, b := twoRegions(t)
	a.subscribe(0)
	settle(a, b)
	n.setLoss(loseAll)
	a.publish(storage.Entry{}, "a-0", "a-1", "a-2")
	b.publish(storage.Entry{}, "b-0")
	b.publish(storage.Entry{Local: true}, "b-local")
	b.publish(storage.Entry{ReplicateTo: []string{"b"}}, "b-stub")
	a.cursor().AckThrough(1)
	a.cursor().AckPart(2, []uint64{2})

	// The acks come ahead of their messages, and outlive the owner that took them.
	n.setLoss(func(_, _, service string) bool { return service == appendRequestService })
	regiontest.Eventually(t, "b has the acks", func() bool { return a.load().AcksCaughtUp("b") })
	b.unload((*storage.Log).Close)
	n.setLoss(nil)
	settle(a, b)
	b.wantUnacked("a-2", "b-0", "b-local", "b-stub")
	if remaining := b.cursor().Remaining(5); !slices.Equal(remaining, []uint64{2}) {
		t.Errorf("of the batch, b has %v left", remaining)
	}

	b.publish(storage.Entry{}, "b-1")
	settle(a, b)
	a.cursor().AckThrough(100)
	settle(a, b)
	b.wantUnacked("b-local", "b-stub")
}

func TestASubscriptionFromTheEarliestKeepsWhatItsRegionHasOnlyStubsOf(t *testing.T) {
	_, a, b := twoRegions(t)
	b.publish(storage.Entry{ReplicateTo: []string{"b"}}, "only for b")
	b.publish(storage.Entry{}, "for all")
	settle(a, b)
	a.subscribe(0)
	settle(a, b)
	b.wantUnacked("for all", "only for b")
}

func TestDroppingIsNoAckAndPinsNoFloor(t *testing.T) {
	_, a, b := twoRegions(t)
	a.subscribe(0)
	a.publish(storage.Entry{}, "0", "1", "2", "3")
	a.cursor().Drop(2)
	a.cursor().Ack(2)
	settle(a, b)
	b.wantUnacked("0", "1", "3")

	b.cursor().DropEach(0, 1)
	origin := a.load().log.Origin()
	for _, r := range []*region{a, b} {
		regiontest.Eventually(t, "the hole is closed", func() bool {
			return r.state(func(acks storage.SequenceSet) bool { return acks.Floors().Of(origin) == 3 })
		})
		r.wantUnacked("3")
	}
}

func TestARegionThatComesBackDeliversWhatTheOthersPassedOver(t *testing.T) {
	n, a, b := twoRegions(t)
	a.subscribe(0)
	settle(a, b)
	n.setLoss(loseAll)
	b.publish(storage.Entry{}, "only in b")
	a.load().SetPeers(nil)
	a.publish(storage.Entry{Kind: storage.Gap, Origin: b.load().log.Origin(), GapStart: 1, Sequence: 1}, "")
	a.publish(storage.Entry{}, "acked")
	a.cursor().AckThrough(1)
	origin := a.load().log.Origin()
	regiontest.Eventually(t, "a has taken its acks", func() bool {
		f := a.load().subscriptions.lookup(subscriptionName)
		f.Lock()
		defer f.Unlock()
		f.syncWithCursor()
		return f.progress.State().Acks.Has(origin, 1)
	})
	a.load().SetPeers([]string{"b"})
	n.setLoss(nil)
	settle(a, b)
	b.wantUnacked("only in b")
}

func TestANewLogTakesNoEntriesBeforeItHasTheTopicsList(t *testing.T) {
	_, a, b := twoRegions(t)
	a.load().SetGlobalList([]string{"a", "b"})
	a.publish(storage.Entry{}, "0")
	regiontest.Eventually(t, "b refuses", func() bool { return strings.Contains(a.load().Stats()["b"].Waiting, "replication list") })
	b.load().SetGlobalList([]string{"a", "b"})
	settle(a, b)
}

func TestStandbyReleasesWhatIsAckedElsewhere(t *testing.T) {
	_, a, b := twoRegions(t)
	a.subscribe(0)
	a.publish(storage.Entry{}, numbered("a", 0, 1000)...)
	settle(a, b)
	log := b.load().log
	log.Trimmer.SetRetention(storage.Retention{})
	a.load().log.Trimmer.SetRetention(storage.Retention{})
	a.cursor().AckThrough(899)
	regiontest.Eventually(t, "b has deleted ledgers", func() bool {
		first, _ := log.Bounds()
		return first > 0
	})
	b.wantUnacked(numbered("a", 900, 1000)...)
}

func TestNewOwnerSendsWhatTheLastCouldNot(t *testing.T) {
	n, a, b := twoRegions(t)
	a.subscribe(0)
	a.publish(storage.Entry{}, "0", "1", "2")
	settle(a, b)
	n.setLoss(loseAll)
	a.cursor().Ack(1)
	a.unload((*storage.Log).Close)
	if standing := a.load().subscriptions.AckStatuses(subscriptionName)["b"]; standing.CaughtUp || !standing.Synced.IsZero() {
		t.Errorf("a new owner claims to know that %+v", standing)
	}
	n.setLoss(nil)
	settle(a, b)
	b.wantUnacked("0", "2")

	// A region that has lost everything is told again.
	b.unload((*storage.Log).Delete)
	a.service.linkCameUp("b")
	settle(a, b)
	b.wantUnacked("0", "2")

	for _, r := range []*region{a, b} {
		regiontest.Eventually(t, "a level topic has no goroutine", func() bool {
			s := r.load().subscriptions
			s.mailboxMu.Lock()
			defer s.mailboxMu.Unlock()
			return !s.running
		})
	}
}

func TestPeerThatLosesOnlyTheTopicIsToldAgain(t *testing.T) {
	_, a, b := twoRegions(t)
	a.subscribe(0)
	a.publish(storage.Entry{}, "0")
	settle(a, b)
	b.unload((*storage.Log).Delete)
	a.publish(storage.Entry{}, "1")
	settle(a, b)
	b.wantUnacked("0", "1")
}

func TestUnlistedRegionHearsOnlyOneWithItsOwnList(t *testing.T) {
	_, a, b := twoRegions(t)
	b.load().SetGlobalList([]string{"a"})
	a.publish(storage.Entry{}, "0")
	regiontest.Eventually(t, "the entry is refused", func() bool { return strings.Contains(a.load().Stats()["b"].Waiting, ErrUnlisted.Error()) })
	a.subscribe(0)
	regiontest.Eventually(t, "the subscription is refused", func() bool {
		return strings.Contains(a.load().subscriptions.AckStatuses(subscriptionName)["b"].Waiting, ErrUnlisted.Error())
	})
	b.wantTexts("a", nil)
	b.wantUnacked("no subscription")

	a.load().SetLocalList([]string{"a", "b"})
	settle(a, b)
	b.wantUnacked("0")
}

func TestPeerGetsNoMessageBeforeTheSubscription(t *testing.T) {
	n, a, b := twoRegions(t)
	var updates atomic.Int64
	n.setLoss(func(_, _, service string) bool { return service == ackUpdateService && updates.Add(1) > 0 })
	a.subscribe(0)
	a.publish(storage.Entry{}, "a-0")
	b.publish(storage.Entry{}, "b-0")
	regiontest.Eventually(t, "a has tried a few times", func() bool { return updates.Load() >= 3 })
	if got, backlog := b.texts("a"), b.load().Stats()["a"].Backlog; len(got) > 0 || backlog == 0 {
		t.Fatalf("b could release messages: it has %v of a's, and keeps %d of its own", got, backlog)
	}
	n.setLoss(nil)
	settle(a, b)
	b.wantUnacked("a-0", "b-0")
}

func TestConfirmingASubscriptionIsTroubleOnlyIfItLasts(t *testing.T) {
	n, a, b := twoRegions(t)
	n.setLoss(func(_, _, service string) bool { return service == ackUpdateService })
	a.subscribe(0)
	b.publish(storage.Entry{}, "b-0")
	for r, peer := range map[*region]string{a: "b", b: "a"} {
		topic := r.load()
		var atFirst, later string
		regiontest.Eventually(t, r.name+" is held up", func() bool {
			topic.mu.Lock()
			defer topic.mu.Unlock()
			s := topic.senders[peer]
			since := s.confirmingSince
			if since.IsZero() {
				return false
			}
			atFirst, later = s.waitReason(since), s.waitReason(since.Add(2*slowPeerAfter))
			return true
		})
		if atFirst != "" || !strings.Contains(later, "confirm a replicated subscription") {
			t.Errorf("%s waits for %q at first, and for %q later", r.name, atFirst, later)
		}
	}
}

func TestTwoCreationsTakeTheEarlierStart(t *testing.T) {
	n, a, b := twoRegions(t)
	a.publish(storage.Entry{}, "0", "1", "2", "3", "4")
	settle(a, b)
	// This one is local, and has consumed one message and been put after another.
	local, err := b.load().log.NewCursor(t.Context(), subscriptionName, 1, true)
	must(t, err)
	local.Ack(1)
	n.setLoss(loseAll)
	a.subscribe(4)
	n.setLoss(nil)
	settle(a, b)
	a.wantUnacked("2", "3", "4")
	b.wantUnacked("2", "3", "4")
}

func TestSeekAndUnsubscribeSpareWhatWasNotSeen(t *testing.T) {
	n, a, b := twoRegions(t)
	a.subscribe(0)
	a.publish(storage.Entry{}, "a-0", "a-1")
	settle(a, b)
	b.publish(storage.Entry{ReplicateTo: []string{"b"}}, "b-stub")
	b.cursor().Ack(0, 1)
	settle(a, b)

	a.seek(1)
	settle(a, b)
	b.wantUnacked("a-1", "b-stub")
	n.setLoss(loseAll)
	b.publish(storage.Entry{}, "b-late")
	a.seek(100)
	n.setLoss(nil)
	settle(a, b)
	a.wantUnacked("b-late")
	b.wantUnacked("b-late", "b-stub")

	n.setLoss(loseAll)
	a.unsubscribe()
	a.unload((*storage.Log).Close)
	n.setLoss(nil)
	settle(a, b)
	a.wantUnacked("no subscription")
	b.wantUnacked("b-stub")
	if !b.host().kept.Load() || b.cursor().IsReplicated() {
		t.Error("b does not keep the subscription as a local one")
	}

	b.cursor().AckThrough(100)
	b.subscribe(0)
	settle(a, b)
	a.wantUnacked()
	b.unsubscribe()
	settle(a, b)
	a.wantUnacked("no subscription")
}

func TestAMillionHoles(t *testing.T) {
	const entries = 2_000_000
	_, a, b := twoRegions(t)
	a.subscribe(0)
	settle(a, b)
	// No entry has arrived yet, so b must keep the acks by number.
	origin := storage.Origin{Region: "c", Incarnation: 1}
	var acks storage.SequenceSet
	for number := uint64(2); number <= entries; number += 2 {
		acks.Add(origin, number, number)
	}
	f := a.load().subscriptions.lookup(subscriptionName)
	f.Lock()
	f.progress.Ack(acks)
	f.Unlock()
	f.CursorChanged()
	settle(a, b)
	b.unload((*storage.Log).Close)
	if !b.state(func(got storage.SequenceSet) bool { return acks.Beyond(got).Empty() && got.Beyond(acks).Empty() }) {
		t.Error("b has other acks than a")
	}
}
