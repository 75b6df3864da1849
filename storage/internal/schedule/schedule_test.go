package schedule

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/internal/stored"
)

func TestAScheduleAnswersAsAListWould(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var s Schedule
		var indexes, times []int64
		var end int64
		gaps, anyTime := rapid.SampledFrom([]int64{0, 1, blockSize / 2, blockSize - 1, 3 * blockSize}), rapid.Int64Range(1, 20)
		for _, time := range rapid.SliceOf(rapid.OneOf(anyTime, rapid.Just[int64](math.MaxInt64))).Draw(t, "times") {
			end += gaps.Draw(t, "gap") + 1
			s.Add(end-1, time)
			indexes, times = append(indexes, end-1), append(times, min(time, latest))
		}
		anyIndex := rapid.OneOf(rapid.Int64Range(0, end+1), rapid.SampledFrom(append(slices.Clone(indexes), end)))
		from, to := anyIndex.Draw(t, "from"), anyIndex.Draw(t, "to")
		after, until := anyTime.Draw(t, "after"), anyTime.Draw(t, "until")
		s.Forget(from, math.MaxInt64*rapid.Int64Range(0, 1).Draw(t, "forget"))
		fields := stored.Read(s.Append(nil))
		s = Read(&fields)
		if fields.Err() != nil || len(fields.Rest()) > 0 {
			t.Fatalf("reading it back: %v, with %d bytes left", fields.Err(), len(fields.Rest()))
		}

		var got, want []uint64
		first, next := to, int64(math.MaxInt64)
		for i, index := range indexes {
			if index >= from && times[i] > after {
				first, next = min(first, index), min(next, times[i])
				if index < to && times[i] <= until {
					want = append(want, uint64(index))
				}
			}
		}
		if due := s.Due(from, to, after, until); due != nil {
			got = due.ToArray()
		}
		if !slices.Equal(got, want) || s.First(from, to, after) != first || s.Next(after) > next || s.Next(after) <= after {
			t.Fatalf("got %v, %d and %d, want %v, %d and at most %d", got, s.First(from, to, after), s.Next(after), want, first, next)
		}
	})
}

const (
	million = 1_000_000
	day     = 86_400_000
	today   = 20_000 * day
)

// aMillion are due at random times of one day.
func aMillion() (s *Schedule) {
	s, random := &Schedule{}, rand.New(rand.NewPCG(1, 2))
	for index := range int64(million) {
		s.Add(index, today+random.Int64N(day))
	}
	return s
}

func TestAMillionAreCompact(t *testing.T) {
	s := aMillion()
	s.Forget(million, today+day/2)
	if size := len(s.Append(nil)); s.Len() != million || size > 5*million {
		t.Errorf("%d entries take %d bytes", s.Len(), size)
	}
	s.Forget(million, today+day)
	if s.Len() != 0 {
		t.Errorf("%d entries were kept", s.Len())
	}
}

func BenchmarkAMillion(b *testing.B) {
	s := aMillion()
	encoded := s.Append(nil)
	b.Run("add all", func(b *testing.B) {
		for b.Loop() {
			aMillion()
		}
	})
	b.Run("one second's", func(b *testing.B) {
		for now := int64(today); b.Loop(); now = today + (now+1000)%day {
			s.Due(0, million, now, now+1000)
			s.Next(now + 1000)
		}
	})
	b.Run("save", func(b *testing.B) {
		for b.Loop() {
			s.Append(nil)
		}
	})
	b.Run("load", func(b *testing.B) {
		for b.Loop() {
			fields := stored.Read(encoded)
			loaded := Read(&fields)
			loaded.Due(0, million, today, math.MaxInt64)
		}
	})
}
