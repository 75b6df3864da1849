package topic

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/geminga-mq/geminga/broker/internal/rules"
	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/errcode"
)

func (f *fixture) wantProducerRefused(o ProducerOptions, code errcode.Code) {
	f.t.Helper()
	_, err := f.tryProducer(o)
	wantCode(f.t, err, code)
}

func (p *publisher) await(ctx context.Context) <-chan error {
	granted := make(chan error, 1)
	go func() { granted <- p.Await(ctx) }()
	return granted
}

func TestExclusiveAccess(t *testing.T) {
	cases(t, map[string]func(*testing.T, *fixture){
		"an exclusive producer and a shared one keep each other out": func(t *testing.T, f *fixture) {
			shared := f.producer(ProducerOptions{})
			f.wantProducerRefused(ProducerOptions{Access: Exclusive}, errcode.Fenced)
			shared.Close(func() {})
			f.producer(ProducerOptions{Access: Exclusive})
			f.wantProducerRefused(ProducerOptions{}, errcode.Busy)
			f.wantProducerRefused(ProducerOptions{Access: Exclusive}, errcode.Fenced)
		},
		"of many at once one gets the topic": func(t *testing.T, f *fixture) {
			var racing sync.WaitGroup
			var winners atomic.Int32
			for range 16 {
				racing.Go(func() {
					if _, err := f.tryProducer(ProducerOptions{Access: Exclusive}); err == nil {
						winners.Add(1)
					}
				})
			}
			racing.Wait()
			if epoch := f.Producers().Epoch(); winners.Load() != 1 || epoch != 1 {
				t.Fatalf("%d producers have the topic, at epoch %d", winners.Load(), epoch)
			}
		},
		"a dead client's name and access are taken over": func(t *testing.T, f *fixture) {
			for _, access := range []Access{Shared, Exclusive} {
				first := f.producer(ProducerOptions{Name: "p", Access: access})
				f.wantProducerRefused(ProducerOptions{Name: "p"}, errcode.Busy)
				first.gone.Store(true)
				f.producer(ProducerOptions{Name: "p", Access: access}).Close(func() {})
			}
		},
		"waiters get the topic in order, but for one that leaves": func(t *testing.T, f *fixture) {
			holder := f.producer(ProducerOptions{Access: Exclusive})
			waiting := ProducerOptions{Access: WaitForExclusive}
			leaver, second, third := f.producer(waiting), f.producer(waiting), f.producer(waiting)
			thirdGranted, secondGranted := third.await(t.Context()), second.await(t.Context())
			holder.Close(func() {})
			f.wantProducerRefused(ProducerOptions{}, errcode.Busy)
			f.wantProducerRefused(ProducerOptions{Access: Exclusive}, errcode.Fenced)

			ended, cancel := context.WithCancel(t.Context())
			cancel()
			wantCode(t, leaver.Await(ended), errcode.Unavailable)
			wantCode(t, receive(t, secondGranted), errcode.None)
			second.Close(func() {})
			wantCode(t, receive(t, thirdGranted), errcode.None)
			if second.Epoch != 2 || third.Epoch != 3 {
				t.Fatalf("their epochs are %d and %d", second.Epoch, third.Epoch)
			}
		},
		"fencing waits for what the holder sent, and turns the waiters away": func(t *testing.T, f *fixture) {
			holder := f.producer(ProducerOptions{Access: Exclusive})
			granted := f.producer(ProducerOptions{Access: WaitForExclusive}).await(t.Context())
			for range 100 {
				holder.send(1000)
			}
			f.producer(ProducerOptions{Access: ExclusiveWithFencing})
			if _, end := f.Log().Bounds(); end != 100 {
				t.Fatalf("the new holder may write after %d of the old one's 100 messages", end)
			}
			wantCode(t, receive(t, granted), errcode.Fenced)
			holder.wantInOrder(t, 100, func(uint64) errcode.Code { return errcode.None })
			holder.wantEvicted(t)
		},
		"an epoch outlives the topic, and only its last holder comes back": func(t *testing.T, f *fixture) {
			replaced := f.producer(ProducerOptions{Access: Exclusive}).Epoch
			last := f.producer(ProducerOptions{Access: ExclusiveWithFencing}).Epoch
			f.reload()
			f.wantProducerRefused(ProducerOptions{Access: ExclusiveWithFencing, FormerEpoch: &replaced}, errcode.Fenced)
			f.wantProducerRefused(ProducerOptions{Access: Exclusive, FormerEpoch: new(uint64(1) << 63)}, errcode.Invalid)
			back := f.producer(ProducerOptions{Access: Exclusive, FormerEpoch: &last})
			if back.Epoch != last {
				t.Fatalf("it came back with epoch %d, and has %d", last, back.Epoch)
			}
			wantCode(t, f.Producers().RaiseEpoch(t.Context(), last+1), errcode.None)
			back.wantEvicted(t)
		},
	})
}

// wantInOrder takes the outcomes of a producer's first sends.
func (p *publisher) wantInOrder(t *testing.T, count uint64, code func(sequence uint64) errcode.Code) {
	t.Helper()
	for sequence := range count {
		got := receive(t, p.outcomes)
		if got.evicted || got.sequence != sequence {
			t.Fatalf("got %+v, want the outcome of send %d", got, sequence)
		}
		wantCode(t, got.err, code(sequence))
	}
}

func (p *publisher) wantEvicted(t *testing.T) {
	t.Helper()
	if got := receive(t, p.outcomes); !got.evicted {
		t.Fatalf("got %+v, want the producer to be closed", got)
	}
}

func TestReceipts(t *testing.T) {
	// Every third message is too large.
	sendMixed := func(p *publisher, count int) {
		for i := range count {
			p.send(1 + 500*(i%3))
		}
	}
	mixed := func(sequence uint64) errcode.Code {
		return []errcode.Code{errcode.None, errcode.None, errcode.Exceeded}[sequence%3]
	}
	// holdReceipts returns once a producer's receipts wait for a region that cannot be reached.
	holdReceipts := func(t *testing.T, f *fixture, count int) *publisher {
		p := f.producer(ProducerOptions{})
		f.apply(func(r *rules.Rules) { r.Peers, r.RemoteAcks, r.MaxMessageSize = []string{"far"}, 1, 1000 })
		sendMixed(p, count)
		regiontest.Eventually(t, "the receipts wait", func() bool { return f.Producers().ReceiptsWaiting() == int64(count) })
		if len(p.outcomes) > 0 {
			t.Fatalf("%+v came though no peer has any message", <-p.outcomes)
		}
		return p
	}
	cases(t, map[string]func(*testing.T, *fixture){
		"a refusal waits for the sends before it": func(t *testing.T, f *fixture) {
			f.apply(func(r *rules.Rules) { r.MaxMessageSize = 1000 })
			p := f.producer(ProducerOptions{})
			sendMixed(p, 900)
			p.wantInOrder(t, 900, mixed)
			if _, end := f.Log().Bounds(); end != 600 {
				t.Fatalf("%d messages are stored, and 600 have receipts", end)
			}
		},
		"those that wait for peers keep their order": func(t *testing.T, f *fixture) {
			p := holdReceipts(t, f, 30)
			f.apply(func(r *rules.Rules) { r.Peers = []string{"far"} })
			p.wantInOrder(t, 30, mixed)
			if waiting := f.Producers().ReceiptsWaiting(); waiting != 0 {
				t.Fatalf("%d receipts are still counted", waiting)
			}
		},
		"closing gives none that the peers have not earned": func(t *testing.T, f *fixture) {
			p := holdReceipts(t, f, 2)
			wantCode(t, f.close(), errcode.None)
			for range 2 {
				if got := receive(t, p.outcomes); !errors.Is(got.err, ErrDropped) {
					t.Fatalf("got %+v, want the send to be dropped", got)
				}
			}
			p.wantEvicted(t)
		},
		"an eviction comes after the receipts, and later sends are not stored": func(t *testing.T, f *fixture) {
			p := f.producer(ProducerOptions{})
			for range 200 {
				p.send(1)
			}
			p.Evict()
			p.wantInOrder(t, 200, func(uint64) errcode.Code { return errcode.None })
			p.wantEvicted(t)
			p.send(1)
			if _, end := f.Log().Bounds(); !errors.Is(receive(t, p.outcomes).err, ErrDropped) || end != 200 {
				t.Fatalf("a closed producer's send was not dropped; %d messages are stored", end)
			}
		},
		"a lower limit closes the producers that came last": func(t *testing.T, f *fixture) {
			first, last := f.producer(ProducerOptions{}), f.producer(ProducerOptions{})
			f.apply(func(r *rules.Rules) { r.MaxProducers = 1 })
			last.wantEvicted(t)
			first.send(1)
			first.wantInOrder(t, 1, mixed)
			f.wantProducerRefused(ProducerOptions{}, errcode.Busy)
		},
	})
}
