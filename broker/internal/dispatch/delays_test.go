package dispatch

import (
	"context"
	"log/slog"
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// countingLog is a log of entries that nobody acks, and counts how many are read.
type countingLog struct {
	Log
	forgetfulCursor
	end, read int64
}

func (l *countingLog) Bounds() (int64, int64)       { return 0, l.end }
func (l *countingLog) Durable() bool                { return true }
func (*countingLog) SetReadCompacted(bool)          {}
func (l *countingLog) Remaining(int64) []uint64     { return nil }
func (l *countingLog) NextUnacked(from int64) int64 { return from }

func (l *countingLog) Read(_ context.Context, from int64, count, _ int) (entries []storage.Entry, _ error) {
	for index := from; index < min(from+int64(count), l.end); index++ {
		entries = append(entries, storage.Entry{Index: index, Position: storage.Position{Entry: index}, Count: 1})
		l.read++
	}
	return entries, nil
}

// stopwatch is a sink that notes how long after its start each entry came.
type stopwatch struct {
	Sink
	start time.Time
	laps  []time.Duration
}

func (w *stopwatch) Deliver(Delivery) bool {
	w.laps = append(w.laps, time.Since(w.start))
	return true
}

func TestDelayedEntriesAreReadOnlyWhenDueAndNeedATimerOnlyUntilThen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const ms = time.Millisecond
		log, sink := &countingLog{end: 10_000}, &stopwatch{start: time.Now()}
		schedule := times{nextToDispatch: map[int64]int64{}}
		for index := range log.end {
			schedule.nextToDispatch[index] = math.MaxInt64
		}
		for index, delay := range map[int64]time.Duration{9000: 100 * ms, 7: 200 * ms, 5000: 300 * ms, 200: 90 * time.Second} {
			schedule.nextToDispatch[index] = sink.start.Add(delay).UnixMilli()
		}
		s := New(Options{Log: log, Cursor: log, Schedule: schedule, Partition: -1, Out: &Meter{}, Logger: slog.New(slog.DiscardHandler)})
		defer s.Close(nil)
		s.SetLimits(Limits{DelayTick: time.Second})
		timed := func() bool {
			synctest.Wait()
			s.mu.Lock()
			defer s.mu.Unlock()
			return s.delayTimer.at != 0
		}
		consumer, err := s.Join(ConsumerOptions{Mode: Shared, Sink: sink})
		if err != nil || timed() {
			t.Fatalf("with no permits: error %v, timer %t", err, timed())
		}
		consumer.Flow(100_000)
		<-time.After(5 * time.Minute) // on the bubble's clock
		if want := []time.Duration{100 * ms, 1100 * ms, 1100 * ms, 90 * time.Second}; !timed() || !slices.Equal(sink.laps, want) || log.read != 4 {
			t.Errorf("%d entries were read, and came after %v, want %v", log.read, sink.laps, want)
		}
		consumer.Close()
		if timed() {
			t.Error("there is a timer and no consumer")
		}

		if consumer, err = s.Join(ConsumerOptions{Mode: Shared, Sink: sink}); err != nil {
			t.Fatal(err)
		}
		defer consumer.Close()
		consumer.Flow(100_000)
		s.SetLimits(Limits{IgnoreDelays: true})
		if timed() || len(sink.laps) != 4+int(log.end) {
			t.Errorf("with delays off: timer %t, %d deliveries", timed(), len(sink.laps))
		}
	})
}

// restoredLog learns when its first entry is due only as that is read, as when it was lost until then.
type restoredLog struct {
	countingLog
	schedule times
	due      int64
}

func (l *restoredLog) Read(ctx context.Context, from int64, count, size int) ([]storage.Entry, error) {
	entries, err := l.countingLog.Read(ctx, from, count, size)
	if from == 0 {
		entries[0].Due, l.schedule.nextToDispatch[0] = l.due, l.due
	}
	return entries, err
}

func TestARestoredEntryWaitsForItsTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sink, schedule := &stopwatch{start: time.Now()}, times{nextToDispatch: map[int64]int64{}}
		log := &restoredLog{countingLog: countingLog{end: 2}, schedule: schedule, due: sink.start.Add(time.Minute).UnixMilli()}
		s := New(Options{Log: log, Cursor: log, Schedule: schedule, Partition: -1, Out: &Meter{}, Logger: slog.New(slog.DiscardHandler)})
		defer s.Close(nil)
		consumer, err := s.Join(ConsumerOptions{Mode: Shared, Sink: sink})
		if err != nil {
			t.Fatal(err)
		}
		defer consumer.Close()
		consumer.Flow(10)
		<-time.After(5 * time.Minute) // on the bubble's clock
		synctest.Wait()
		if want := []time.Duration{0, time.Minute}; !slices.Equal(sink.laps, want) {
			t.Errorf("the entries came after %v, want %v", sink.laps, want)
		}
	})
}
