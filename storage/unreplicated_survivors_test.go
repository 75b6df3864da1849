package storage

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

func TestAtRiskCountsTheSurvivorsThatNoPeerHolds(t *testing.T) {
	t.Parallel()
	s := startService(t, Options{}, quickTiming)
	l := openLog(t, s)
	random, other := rand.New(rand.NewPCG(1, 0)), Origin{Region: "north", Incarnation: 1}
	var entries []Entry
	for n := range int64(3 * blockSpan) {
		e := message(n)
		if n%3 == 0 {
			e.Origin, e.Sequence = other, uint64(n/3+1)
		} else if n > 2*blockSpan {
			e.ReplicateTo, e.Local = [][]string{nil, {"east"}, {"west"}}[random.IntN(3)], n%10 == 0
		}
		entries = append(entries, e)
	}
	for _, err := range appendAll(l, entries...) {
		must(t, err)
	}
	survivors := compact(t, l, func(index int64) bool { return index%7 != 0 })
	want := []Span{{other, 1, l.Sequences.Mark(other)}, {l.Origin(), 1, l.Sequences.Mark(l.Origin())}}
	check := func(when string) {
		l.Replication.SetPeers([]string{"east", "west"})
		for range 20 {
			peers := Peers{}
			for _, region := range []string{"east", "west"} {
				p := Peer{Incarnation: 2, Marks: l.Sequences.Marks(), RetentionReport: &RetentionReport{}}
				for _, span := range want {
					trimmed := Span{span.Origin, 1, min(1+random.Uint64N(2*span.Last), span.Last)}
					p.RetentionReport.Missing = append(p.RetentionReport.Missing, trimmed)
					if first := 1 + random.Uint64N(2*span.Last); first <= span.Last {
						p.RetentionReport.Compacted = append(p.RetentionReport.Compacted, Span{span.Origin, first, span.Last})
					}
				}
				l.Replication.SetPeer(region, p)
				peers[region] = p
			}
			var count int64
			for _, e := range survivors {
				held := false
				for region, p := range peers {
					inLog, trimmed := holdsMessage(region, p, &e)
					held = held || inLog || trimmed && slices.ContainsFunc(p.RetentionReport.Compacted, Span{e.Origin, e.Sequence, e.Sequence}.within)
				}
				if !held {
					count++
				}
			}
			var got MessageCount
			regiontest.Eventually(t, "the count is known", func() (known bool) {
				got, _, known = l.UnreplicatedCounter.Count(l.UnreplicatedCounter.CompareWithPeers())
				return known
			})
			if got.Messages != count {
				t.Fatalf("%s, %d messages are at risk, and %d are counted", when, count, got.Messages)
			}
		}
		l.Replication.SetPeers(nil)
	}
	must(t, newCursor(t, l, "done").Seek(t.Context(), 3*blockSpan))
	check("while the log has the entries")
	crash(l)
	l = openLog(t, s)
	keepNothing(l)
	if first := housekeepNow(t, l); first != 3*blockSpan {
		t.Fatalf("the log starts at %d", first)
	}
	check("once the log is trimmed")
	if got := l.Trimmer.RetentionReport().Compacted; fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("the peers are told of %v, want %v", got, want)
	}
}

func TestACompactedLedgerStandsOnlyForWhatItsLogHad(t *testing.T) {
	t.Parallel()
	l := openLog(t, startService(t, Options{}, quickTiming))
	other := Origin{Region: "north", Incarnation: 1}
	for _, run := range [][]uint64{{5, 6}, {7, 10}} {
		for _, n := range run {
			if mark := l.Sequences.Mark(other); n > mark+1 {
				must(t, appendAll(l, Entry{Kind: Gap, Origin: other, GapStart: mark + 1, Sequence: n - 1})[0])
			}
			must(t, appendAll(l, Entry{Origin: other, Sequence: n, Count: 1, Data: []byte("data")})[0])
		}
		compact(t, l, func(int64) bool { return false })
	}
	if got, want := l.Trimmer.RetentionReport().Compacted, []Span{{other, 5, 7}, {other, 10, 10}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
