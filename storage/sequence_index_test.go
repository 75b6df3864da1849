package storage

import (
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/acks"
)

var someOrigins = []Origin{{"a", 1}, {"a", 2}, {"b", 1}}

// drawLog returns entries whose origins alternate in runs of all lengths, with local entries and gaps among them.
func drawLog(t *rapid.T) (entries []Entry, n sequenceIndex) {
	marks := Marks{}
	for range rapid.IntRange(0, 30).Draw(t, "runs") {
		e := Entry{Origin: rapid.SampledFrom(someOrigins).Draw(t, "origin"), Kind: rapid.SampledFrom([]Kind{Message, Message, Message, Gap}).Draw(t, "kind")}
		e.Local = e.Kind == Message && rapid.IntRange(0, 4).Draw(t, "local") == 0
		length := rapid.SampledFrom([]int{1, 1, 2, 63, 64, 500, extentSpan + 1}).Draw(t, "length")
		if e.Kind == Gap {
			marks.Set(e.Origin, marks.Of(e.Origin)+uint64(length))
			length = 1
		}
		for range length {
			e.Index = int64(len(entries))
			if !e.Local {
				marks.Set(e.Origin, marks.Of(e.Origin)+1)
				e.Sequence = marks.Of(e.Origin)
				n.add(&e)
			}
			entries = append(entries, e)
		}
	}
	return entries, n
}

func TestSequenceIndexAgreesWithTheEntries(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		entries, n := drawLog(t)
		end := int64(len(entries))
		first := rapid.Int64Range(0, end).Draw(t, "first")
		n.forget(first, noSurvivors)
		fields := stored.Read(n.snapshot().append(nil))
		n = readSequenceIndex(&fields)

		chosen := acks.From(0)
		for range rapid.IntRange(0, 6).Draw(t, "ranges") {
			from := rapid.Int64Range(0, end).Draw(t, "from")
			for _, e := range entries[from:min(end, from+rapid.SampledFrom([]int64{1, 3, 100, 6000}).Draw(t, "size"))] {
				if e.Kind != Gap && e.Index == from && from%2 == 1 {
					chosen.AckPart(from, []uint64{5})
				} else if e.Kind != Gap {
					chosen.Ack(e.Index)
				}
			}
		}
		numbers := n.toSequences(chosen, first)
		back := n.toIndexes(numbers, first)
		through := n.through(first)
		for _, e := range entries {
			mapped := e.Index >= first && !e.Local && e.Kind != Gap
			acked, remaining := mapped && chosen.Acked(e.Index), chosen.Remaining(e.Index)
			if !mapped {
				remaining = nil
			}
			if back.Acked(e.Index) != acked || !slices.Equal(back.Remaining(e.Index), remaining) {
				t.Fatalf("entry %+v came back as acked: %v, remaining: %v", e, back.Acked(e.Index), back.Remaining(e.Index))
			}
			if e.Local {
				continue
			}
			if numbers.Has(e.Origin, e.Sequence) != acked || !slices.Equal(numbers.Remaining(e.Origin, e.Sequence), remaining) {
				t.Fatalf("entry %+v has the wrong number", e)
			}
			if e.Kind != Gap && (e.Sequence <= through.Of(e.Origin)) != (e.Index < first) {
				t.Fatalf("entry %+v is on the wrong side of %v", e, through)
			}
		}
	})
}

func TestNumbersBehaveAsSets(t *testing.T) {
	t.Parallel()
	origin := someOrigins[0]
	// The model has a mask of two messages for each number.
	draw := func(t *rapid.T) (n SequenceSet, acked [40]uint64) {
		for range rapid.IntRange(0, 5).Draw(t, "steps") {
			first := rapid.Uint64Range(1, 20).Draw(t, "first")
			if mask := rapid.Uint64Range(1, 5).Draw(t, "mask"); mask < 3 {
				n.AddPart(origin, first, []uint64{3 &^ mask})
				acked[first] |= mask
				continue
			}
			last := first + rapid.Uint64Range(0, 19).Draw(t, "more")
			for n.Add(origin, first, last); first <= last; first++ {
				acked[first] = 3
			}
		}
		return n, acked
	}
	maskOf := func(n SequenceSet, number uint64) uint64 {
		if remaining := n.Remaining(origin, number); remaining != nil {
			return 3 &^ remaining[0]
		}
		return map[bool]uint64{true: 3}[n.Has(origin, number)]
	}
	rapid.Check(t, func(t *rapid.T) {
		a, inA := draw(t)
		b, inB := draw(t)
		fields := stored.Read(a.With(b).Append(nil))
		either, err := ReadSequenceSet(&fields)
		if err != nil {
			t.Fatal(err)
		}
		both, news, anyNews := a.Common(b), a.Beyond(b), false
		for number := uint64(1); number < 40; number++ {
			x, y := inA[number], inB[number]
			anyNews = anyNews || x&^y != 0
			if maskOf(a, number) != x || maskOf(either, number) != x|y || both.Has(origin, number) != (x&y == 3) ||
				maskOf(news, number)|y != x|y || maskOf(news, number)&^x != 0 {
				t.Fatalf("number %d, with masks %b and %b", number, x, y)
			}
		}
		if news.Empty() == anyNews {
			t.Fatalf("there is news: %v, but the difference is %v", anyNews, slices.Collect(maps.Keys(news.sets)))
		}
	})
}

// millionHoles returns a log of three origins that alternate, and every other index of it.
func millionHoles() (n sequenceIndex, acked *acks.Set) {
	acked = acks.From(0)
	for index := range int64(2_000_000) {
		n.add(&Entry{Index: index, Origin: someOrigins[index%3], Sequence: uint64(index/3 + 1)})
		if index%2 == 1 {
			acked.AckRange(index, index+1)
		}
	}
	return n, acked
}

func TestAMillionHolesTranslate(t *testing.T) {
	t.Parallel()
	n, acked := millionHoles()
	numbers := n.toSequences(acked, 0)
	if back := n.toIndexes(numbers, 0); back.Beyond(acked, 0) != nil || acked.Beyond(back, 0) != nil {
		t.Error("the acks came back changed")
	}
	if numbering, state := len(n.append(nil)), len(numbers.Append(nil)); numbering > 1<<20 || state > 300<<10 {
		t.Errorf("the numbering takes %d bytes, and the acks %d", numbering, state)
	}
}

func BenchmarkTranslatingAMillionHoles(b *testing.B) {
	n, acked := millionHoles()
	for b.Loop() {
		n.toIndexes(n.toSequences(acked, 0), 0)
	}
}
