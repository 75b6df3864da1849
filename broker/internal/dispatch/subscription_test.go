package dispatch

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// flakyLog has five entries, of which the third is a placeholder, and no acks.
type flakyLog struct {
	forgetfulCursor
	failures atomic.Int32
	stubAck  atomic.Bool
}

func (l *flakyLog) Bounds() (int64, int64) { return 0, 5 }

func (l *flakyLog) IndexOf(p storage.Position) (int64, storage.Match) { return p.Entry, storage.Exact }

func (l *flakyLog) Read(_ context.Context, from int64, _, _ int) ([]storage.Entry, error) {
	if from == 1 && l.failures.Add(-1) >= 0 {
		return nil, errors.New("no bookie answers")
	}
	entry := storage.Entry{Index: from, Position: storage.Position{Entry: from}, Count: 1}
	if from == 2 {
		entry.Kind = storage.Placeholder
	}
	return []storage.Entry{entry}, nil
}

func (l *flakyLog) Durable() bool            { return true }
func (*flakyLog) SetReadCompacted(bool)      {}
func (l *flakyLog) Remaining(int64) []uint64 { return nil }
func (l *flakyLog) Ack(...int64)             { l.stubAck.Store(true) }

func (l *flakyLog) NextUnacked(from int64) int64 {
	if from == 2 && l.stubAck.Load() {
		return 3
	}
	return from
}

// recorder is a sink with room for so many entries. It is called under the subscription's lock.
type recorder struct {
	Sink
	room int
	got  string
}

func (r *recorder) Evicted() {}

func (r *recorder) Deliver(d Delivery) bool {
	if len(r.got) == r.room {
		return false
	}
	r.got += string(rune('0' + d.Position.Entry))
	return true
}

func TestPumpRetriesReadsAndWaitsForRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log, sink := &flakyLog{}, &recorder{room: 3}
		log.failures.Store(6)
		s := New(Options{Log: log, Cursor: log, Partition: -1, Out: &Meter{}, Logger: slog.New(slog.DiscardHandler)})
		defer s.Close(nil)
		expect := func(want string, pumping bool) {
			t.Helper()
			synctest.Wait()
			s.mu.Lock()
			defer s.mu.Unlock()
			if sink.got != want || s.pumping != pumping {
				t.Fatalf("got %q and pumping %t, want %q and %t", sink.got, s.pumping, want, pumping)
			}
		}
		consumer, err := s.Join(ConsumerOptions{Sink: sink})
		if err != nil {
			t.Fatal(err)
		}
		expect("", false)
		consumer.Flow(100)
		expect("0", true)
		<-time.After(time.Minute) // on the bubble's clock
		expect("013", false)

		sink.room = 100
		s.Notify()
		expect("013", false)
		consumer.Drained()
		expect("0134", false)
	})
}

func TestMeterRatesFadeWithNoTimer(t *testing.T) {
	var m Meter
	now := time.Unix(1000, 0)
	for range 60 {
		m.Add(now, 5, 500)
		now = now.Add(time.Second)
	}
	if r := m.Read(now); r.MessageRate != 5 || r.ByteRate != 500 {
		t.Errorf("under steady load: %+v", r)
	}
	if r := m.Read(now.Add(2 * RateWindow)); r.MessageRate != 0 || r.Messages != 300 || r.Bytes != 30_000 {
		t.Errorf("when idle: %+v", r)
	}
}
