package dedup

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/storage"
)

// numberer is an application that chooses its sequence ids, and that has shown every region so.
type numberer struct {
	producer
	// step is the distance between its ids, and clock the last publish time.
	step, clock int64
}

func newNumberer(c client, step int64, sites []*site) *numberer {
	app := &numberer{producer: producer{client: c}, step: step, clock: time.Now().Add(-time.Hour).UnixMilli()}
	for end := range int64(2) {
		app.attach(sites[0], false)
		app.sendRange(0, end+1)
	}
	catchUp(sites)
	return app
}

// sendRange sends its messages from one number up to another in one flush. Their tags are their numbers.
func (app *numberer) sendRange(from, end int64) {
	var ids []int64
	for n := from; n < end; n++ {
		ids = append(ids, n*app.step)
	}
	for _, ids := range app.client.flush(ids, func(id int64) int { return int(id / app.step % 3) }) {
		var messages []message
		for _, id := range ids {
			messages = append(messages, message{id: id, tag: id / app.step, payload: fmt.Sprint(id)})
		}
		app.clock++
		app.send(app.client.batchOf(messages, app.clock))
	}
}

func upTo(end int64) (tags []int64) {
	for tag := range end {
		tags = append(tags, tag)
	}
	return tags
}

func TestALateOriginalIsDeliveredOnlyAsFarAsItIsNew(t *testing.T) {
	t.Parallel()
	newTopic := threeRegions(t)
	// Each pair is the start and the end of a batch. The old home stores the first ones alone.
	for name, c := range map[string]struct{ old, next [][2]int64 }{
		"the original had lost messages to deduplication": {[][2]int64{{5, 11}}, [][2]int64{{8, 11}, {11, 12}}},
		"the resend has new messages too":                 {[][2]int64{{8, 10}}, [][2]int64{{8, 12}}},
		"the original has messages that were not resent":  {[][2]int64{{8, 12}}, [][2]int64{{8, 10}}},
		"no two batches end together":                     {[][2]int64{{8, 10}, {10, 12}}, [][2]int64{{7, 9}, {9, 11}}},
	} {
		sites := newTopic(t)
		app := newNumberer(goDefault, 1, sites)
		app.sendRange(2, 5)
		app.sendRange(5, 8)
		catchUp(sites)
		for i, batches := range [][][2]int64{c.old, c.next} {
			app.attach(sites[i], false)
			for _, b := range batches {
				app.sendRange(b[0], b[1])
			}
		}
		catchUp(sites)
		for i, s := range sites {
			if got := s.delivered(); !slices.Equal(got, upTo(12)) {
				t.Errorf("%s: region %d delivers %v", name, i, got)
			}
			s.close()
		}
	}
}

// Receipts wait for a second region, and the home moves at any moment to any region, however far that lags.
func TestAnApplicationThatRestartsThroughFailoversIsDeliveredOnceAndInOrder(t *testing.T) {
	t.Parallel()
	newTopic := threeRegions(t)
	rapid.Check(t, func(t *rapid.T) {
		sites := newTopic(t)
		defer func() {
			for _, s := range sites {
				s.close()
			}
		}()
		draw := func(label string, low, high int) int64 { return int64(rapid.IntRange(low, high).Draw(t, label)) }
		c := rapid.SampledFrom([]client{goDefault, java, cpp, goByKey, javaByKey}).Draw(t, "client")
		steps := []int64{1, 5000}
		if c.byKey {
			steps[1] = 7
		}
		app := newNumberer(c, rapid.SampledFrom(steps).Draw(t, "step"), sites)
		next, receipted, sent, ordered := int64(2), int64(2), int64(2), !c.byKey
		var acked storage.SequenceSet
		var consumed []int64
		restart := func(home *site) {
			app.attach(home, false)
			next = max(receipted-draw("overlap", 0, 6), 0)
			// What the home lacks of the messages that are not resent comes late.
			for tag := range next {
				ordered = ordered && slices.Contains(home.delivered(), tag)
			}
		}
		for range draw("steps", 5, 40) {
			other := sites[draw("site", 0, 2)]
			switch draw("action", 0, 9) {
			case 0, 1, 2, 3:
				end := next + draw("batch", 1, 8)
				app.sendRange(next, end)
				next, sent = end, max(sent, end)
			case 4:
				if other != app.site {
					other.copyFrom(app.site, 1<<20)
					receipted = max(receipted, next)
				}
			case 5, 6:
				restart(other)
			case 7:
				sites[draw("to", 0, 2)].copyFrom(other, int(draw("copies", 1, 4)))
			case 8:
				consumed = append(consumed, other.consume(int(draw("acks", 1, 6)), &acked)...)
				sites[draw("told", 0, 2)].cursor.ApplyRemoteAcks(acked)
			case 9:
				other.close()
				other.open()
				if other == app.site {
					restart(other)
				}
			}
		}
		catchUp(sites)
		unacked := slices.DeleteFunc(upTo(sent), func(tag int64) bool { return slices.Contains(consumed, tag) })
		for i, s := range sites {
			got := s.delivered()
			if !ordered {
				slices.Sort(got)
			}
			if !slices.Equal(got, upTo(sent)) {
				t.Fatalf("region %d delivers %v of %d messages", i, got, sent)
			}
			s.cursor.ApplyRemoteAcks(acked)
			if backlog := slices.Sorted(slices.Values(s.backlog())); !slices.Equal(backlog, unacked) {
				t.Fatalf("region %d has the backlog %v, and %v are not acked", i, backlog, unacked)
			}
		}
	})
}

func TestAResendIsStoredAgainIfItsProducersEarlierOneOutranksTheOriginal(t *testing.T) {
	t.Parallel()
	sites := threeRegions(t)(t)
	p, batches := producer{client: java}, []sending(nil)
	p.attach(sites[0], false)
	for id := range int64(2) {
		batches = append(batches, java.batchOf([]message{{id, id, fmt.Sprint(id)}}, 1+id))
		p.send(batches[id])
	}
	p.attach(sites[1], true)
	p.send(batches[0])
	catchUp(sites)
	p.attach(sites[1], true)
	p.send(batches[1])
	catchUp(sites)
	for i, s := range sites {
		all := slices.DeleteFunc(s.entries(), func(e storage.Entry) bool { return !e.HasMessages() })
		slices.SortStableFunc(all, func(a, b storage.Entry) int { return a.Rank().Compare(b.Rank()) })
		if latest := tagsOf(t, all[len(all)-1].Data); latest[0] != 1 || !slices.Equal(s.delivered(), upTo(2)) {
			t.Errorf("region %d delivers %v, and would compact to %v", i, s.delivered(), latest)
		}
		s.close()
	}
}

func TestAnApplicationThatReturnsAndBatchesByKeyHasTheRestOfItsResendStoredOnce(t *testing.T) {
	t.Parallel()
	newTopic := threeRegions(t)
	for _, c := range []client{goByKey, javaByKey} {
		sites := newTopic(t)
		app := newNumberer(c, 1, sites)
		app.sendRange(2, 8)
		app.attach(sites[1], false)
		app.sendRange(1, 4)
		catchUp(sites)
		app.attach(sites[0], false)
		app.sendRange(3, 5)
		app.sendRange(5, 12)
		catchUp(sites)
		for i, s := range sites {
			if got := slices.Sorted(slices.Values(s.delivered())); !slices.Equal(got, upTo(12)) {
				t.Errorf("%+v: region %d delivers %v", c, i, got)
			}
			s.close()
		}
	}
}
