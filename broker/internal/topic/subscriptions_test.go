package topic

import (
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/broker/internal/dispatch"
	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/policy"
	"github.com/geminga-mq/geminga/storage"
)

// wantSubscriptions also checks that the log has no cursor out of sight, which would hold messages back for ever.
func (f *fixture) wantSubscriptions(want ...string) {
	f.t.Helper()
	var cursors []string
	for _, cursor := range f.Log().Cursors() {
		cursors = append(cursors, cursor.Name())
	}
	slices.Sort(cursors)
	if got := f.Subscriptions().Names(); !slices.Equal(got, want) || !slices.Equal(cursors, want) {
		f.t.Fatalf("the subscriptions are %q and the cursors %q, want %q", got, cursors, want)
	}
}

func wantPosition(t *testing.T, got, want storage.Position) {
	t.Helper()
	if got != want {
		t.Fatalf("got message %v, want %v", got, want)
	}
}

// race runs steps at once, and fails on an error with a code that is not listed.
func race(t *testing.T, allowed []errcode.Code, steps ...func() error) {
	t.Helper()
	var racing sync.WaitGroup
	for i, step := range steps {
		racing.Go(func() {
			if err := step(); err != nil && !slices.Contains(allowed, errcode.Of(err)) {
				t.Errorf("step %d: %v", i, err)
			}
		})
	}
	racing.Wait()
}

func TestSubscriptions(t *testing.T) {
	cases(t, map[string]func(*testing.T, *fixture){
		"durable ones outlive the topic, in order of name": func(t *testing.T, f *fixture) {
			for _, name := range []string{"m", "z", "a", "k"} {
				wantCode(t, f.Subscriptions().Create(t.Context(), name, Earliest, nil), errcode.None)
			}
			wantCode(t, f.Subscriptions().Create(t.Context(), "m", Earliest, nil), errcode.Exists)
			wantCode(t, f.Subscriptions().Delete(t.Context(), "k", false), errcode.None)
			wantCode(t, f.Subscriptions().Delete(t.Context(), "k", false), errcode.NotFound)
			f.consumer("reader", dispatch.Exclusive, false)
			f.wantSubscriptions("a", "m", "reader", "z")
			f.reload()
			f.wantSubscriptions("a", "m", "z")
		},
		"consumers that come at once make one subscription": func(t *testing.T, f *fixture) {
			join := func() error { _, err := f.tryConsumer("s", dispatch.Shared, true); return err }
			race(t, nil, slices.Repeat([]func() error{join}, 12)...)
			f.wantSubscriptions("s")
			if got := f.subs.find("s").Consumers(); got != 12 {
				t.Fatalf("it has %d consumers", got)
			}
		},
		"unsubscribing needs force while others consume": func(t *testing.T, f *fixture) {
			one, other := f.consumer("s", dispatch.Shared, true), f.consumer("s", dispatch.Shared, true)
			wantCode(t, one.Unsubscribe(t.Context(), false), errcode.Busy)
			wantCode(t, one.Unsubscribe(t.Context(), true), errcode.None)
			receive(t, other.evicted)
			// A consumer of the old subscription has no say over a new one of its name.
			f.consumer("s", dispatch.Shared, true)
			wantCode(t, other.Unsubscribe(t.Context(), true), errcode.Unavailable)
			wantCode(t, other.Seek(t.Context(), StartPosition{Position: Latest}, nil), errcode.Unavailable)
			f.wantSubscriptions("s")
		},
		"a reader keeps the place that it sought, and goes with its consumer": func(t *testing.T, f *fixture) {
			ids := f.publish(5)
			reader := f.consumer("r", dispatch.Exclusive, false)
			wantPosition(t, reader.next(t), ids[0])
			wantCode(t, reader.Seek(t.Context(), StartPosition{Position: ids[3]}, nil), errcode.None)
			receive(t, reader.evicted)
			reader.Close()
			back := f.consumer("r", dispatch.Exclusive, false)
			wantPosition(t, back.next(t), ids[3])
			back.Close()
			f.wantSubscriptions()
		},
		"a reader that sought is given up once it has not come back for long": func(t *testing.T, f *fixture) {
			reader := f.consumer("r", dispatch.Exclusive, false)
			wantCode(t, reader.Seek(t.Context(), StartPosition{Position: Latest}, nil), errcode.None)
			reader.Close()
			f.Measure(time.Now())
			if f.subs.find("r") == nil {
				t.Fatal("it was given up at once")
			}
			reader.sub.soughtAt.Store(new(time.Now().Add(-seekGracePeriod)))
			f.Measure(time.Now())
			f.wantSubscriptions()
		},
		"a consumer that races a seek is closed, or starts at its target": func(t *testing.T, f *fixture) {
			ids := f.publish(10)
			for _, target := range ids {
				seeker := f.consumer("s", dispatch.Shared, true)
				var joiner *subscriber
				race(t, nil,
					func() error { return seeker.Seek(t.Context(), StartPosition{Position: target}, nil) },
					func() (err error) { joiner, err = f.tryConsumer("s", dispatch.Shared, true); return err })
				if joiner.Closed() {
					joiner = f.consumer("s", dispatch.Shared, true)
				}
				wantPosition(t, joiner.next(t), target)
				joiner.Close()
			}
		},
		"a consumer that races an unsubscribe is closed, or has a subscription": func(t *testing.T, f *fixture) {
			ids := f.publish(2)
			for range 15 {
				leaver, seeker := f.consumer("s", dispatch.Shared, true), f.consumer("s", dispatch.Shared, true)
				var joiner *subscriber
				race(t, []errcode.Code{errcode.Unavailable},
					func() error { return leaver.Unsubscribe(t.Context(), true) },
					func() error { return seeker.Seek(t.Context(), StartPosition{Position: ids[0]}, nil) },
					func() error { joiner = f.consumer("s", dispatch.Shared, true); return nil })
				if !joiner.Closed() {
					wantPosition(t, joiner.next(t), ids[0])
					f.wantSubscriptions("s")
				}
				wantCode(t, errcode.Ignore(errcode.NotFound, f.Subscriptions().Delete(t.Context(), "s", true)), errcode.None)
				f.wantSubscriptions()
			}
		},
		"a reader's name is free as soon as it is gone": func(t *testing.T, f *fixture) {
			for range 15 {
				reader := f.consumer("s", dispatch.Exclusive, false)
				race(t, []errcode.Code{errcode.Exists},
					func() error { reader.Close(); return nil },
					func() error { return f.Subscriptions().Create(t.Context(), "s", Earliest, nil) })
				wantCode(t, errcode.Ignore(errcode.NotFound, f.Subscriptions().Delete(t.Context(), "s", false)), errcode.None)
				f.wantSubscriptions()
			}
		},
		"a check expires messages, and then the idle subscription": func(t *testing.T, f *fixture) {
			wantCode(t, f.Subscriptions().Create(t.Context(), "s", Earliest, nil), errcode.None)
			f.publish(4)
			f.apply(func(r *rules.Rules) { r.TTL, r.SubscriptionExpiry = time.Hour, 3*time.Hour })
			for hours, backlog := range []int64{0: 4, 1: 0} {
				wantCode(t, f.Check(t.Context(), time.Now().Add(time.Duration(2*hours)*time.Hour)), errcode.None)
				if got := f.subs.find("s").cursor.Backlog(); got != backlog {
					t.Fatalf("after %d hours the backlog is %d", 2*hours, got)
				}
			}
			f.wantSubscriptions("s")
			wantCode(t, f.Check(t.Context(), time.Now().Add(4*time.Hour)), errcode.None)
			f.wantSubscriptions()
		},
	})
}

func TestOpeningAndClosing(t *testing.T) {
	cases(t, map[string]func(*testing.T, *fixture){
		"a topic with no rules takes no clients or copies": func(t *testing.T, f *fixture) {
			wantCode(t, f.close(), errcode.None)
			f.load()
			f.wantProducerRefused(ProducerOptions{}, errcode.NotAllowed)
			_, err := f.tryConsumer("s", dispatch.Shared, true)
			wantCode(t, err, errcode.NotAllowed)
			wantCode(t, f.checkCopiesAllowed(), errcode.NotAllowed)
		},
		"closing completes each send once, and keeps what has a receipt": func(t *testing.T, f *fixture) {
			p, consumer := f.producer(ProducerOptions{}), f.consumer("s", dispatch.Shared, true)
			p.send(1)
			race(t, nil, f.close, func() error {
				for range 499 {
					p.send(1)
				}
				return nil
			})
			receive(t, consumer.evicted)
			var completed, receipts int64
			for range 501 { // with the eviction
				switch got := receive(t, p.outcomes); {
				case got.evicted:
					continue
				case got.sequence != uint64(completed), got.err == nil && receipts != completed, got.err != nil && !errors.Is(got.err, ErrDropped):
					t.Fatalf("got %+v after %d sends, of which %d have receipts", got, completed, receipts)
				case got.err == nil:
					receipts++
				}
				completed++
			}
			f.reload()
			if _, end := f.Log().Bounds(); completed != 500 || end < receipts {
				t.Fatalf("%d sends are complete, %d have receipts, and %d are stored", completed, receipts, end)
			}
		},
		"no client that races a close stays attached": func(t *testing.T, f *fixture) {
			for range 10 {
				var p *publisher
				var consumer *subscriber
				race(t, []errcode.Code{errcode.Unavailable}, f.close,
					func() (err error) { p, err = f.tryProducer(ProducerOptions{}); return err },
					func() (err error) { consumer, err = f.tryConsumer("r", dispatch.Shared, false); return err })
				if p.Producer != nil {
					p.wantEvicted(t)
				}
				if consumer.Consumer != nil {
					receive(t, consumer.evicted)
				}
				f.wantProducerRefused(ProducerOptions{}, errcode.Unavailable)
				f.reload()
			}
		},
		"only an unused topic closes for a delete": func(t *testing.T, f *fixture) {
			p, consumer := f.producer(ProducerOptions{}), f.consumer("s", dispatch.Shared, true)
			wantCode(t, f.CloseIfUnused(), errcode.Busy)
			p.Close(func() {})
			wantCode(t, f.CloseIfUnused(), errcode.Busy)
			consumer.Close()
			wantCode(t, f.CloseIfUnused(), errcode.None)
			f.wantProducerRefused(ProducerOptions{}, errcode.Unavailable)
		},
		"only a topic that has long been unused is inactive": func(t *testing.T, f *fixture) {
			f.apply(func(r *rules.Rules) { r.Inactive = policy.InactiveTopics{Delete: true, After: time.Hour} })
			later, p := time.Now().Add(2*time.Hour), f.producer(ProducerOptions{})
			inUse := f.CloseIfInactive(t.Context(), later)
			p.Close(func() {})
			if early := f.CloseIfInactive(t.Context(), time.Now()); inUse || early || !f.CloseIfInactive(t.Context(), later) || !f.Closed() {
				t.Fatalf("closed while in use: %t; early: %t; in the end: %t", inUse, early, f.Closed())
			}
		},
		"a terminated topic stays so": func(t *testing.T, f *fixture) {
			ids, p := f.publish(3), f.producer(ProducerOptions{})
			last := must(f.Terminate(t.Context(), false))
			wantPosition(t, storage.Position{Ledger: last.Ledger, Entry: last.Entry}, ids[2])
			p.wantEvicted(t)
			f.reload()
			f.wantProducerRefused(ProducerOptions{}, errcode.Terminated)
		},
	})
}
