package dispatch

import (
	"log/slog"
	"testing"
	"testing/synctest"
)

func TestAPausedSubscriptionSendsNothingAndKeepsItsPlace(t *testing.T) {
	for _, mode := range []Mode{Exclusive, Shared} {
		synctest.Test(t, func(t *testing.T) {
			log, sink := &flakyLog{}, &recorder{room: 100}
			s := New(Options{Log: log, Cursor: log, Partition: -1, Out: &Meter{}, Logger: slog.New(slog.DiscardHandler)})
			defer s.Close(nil)
			expect := func(want string, outstanding bool) {
				t.Helper()
				synctest.Wait()
				if sink.got != want || s.Outstanding() != outstanding {
					t.Fatalf("%v got %q and outstanding %t, want %q and %t", mode, sink.got, s.Outstanding(), want, outstanding)
				}
			}
			s.SetLimits(Limits{Paused: true})
			consumer, err := s.Join(ConsumerOptions{Mode: mode, Sink: sink})
			if err != nil {
				t.Fatal(err)
			}
			consumer.Flow(1)
			expect("", false)
			s.SetLimits(Limits{})
			expect("0", true)

			s.SetLimits(Limits{Paused: true})
			consumer.Flow(10)
			consumer.Redeliver(nil, 0)
			expect("0", false)
			s.SetLimits(Limits{})
			expect("00134", true)
		})
	}
}
