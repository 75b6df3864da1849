package storage

import (
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/cluster/regiontest"
)

// holdsMessage says from a peer's word alone whether it has an entry's message.
func holdsMessage(region string, p Peer, e *Entry) (holds, lost bool) {
	meant := !e.Local && (e.ReplicateTo == nil || e.Origin.Region == region || slices.Contains(e.ReplicateTo, region))
	lost = meant && slices.ContainsFunc(p.RetentionReport.Missing, func(s Span) bool {
		return s.Origin == e.Origin && s.First <= e.Sequence && e.Sequence <= s.Last
	})
	return meant && !lost && e.Sequence <= p.Marks.Of(e.Origin), lost
}

func TestReplicationCoverageMatchesACountOfEveryEntry(t *testing.T) {
	t.Parallel()
	s := startService(t, Options{}, quickTiming)
	regions, logs := []string{"east", "west"}, 0
	rapid.Check(t, func(rt *rapid.T) {
		logs++
		l, err := s.OpenLog(t.Context(), fmt.Sprint("exposure-", logs), LogOptions{Create: true})
		must(rt, err)
		defer func() { must(rt, l.Delete(t.Context())) }()
		l.Replication.SetPeers(regions)
		cursor, err := l.NewCursor(t.Context(), "sub", 0, true)
		must(rt, err)
		own, former := l.Origin(), Origin{Region: "east", Incarnation: 1}

		for range 3 {
			var entries []Entry
			next := l.Sequences.Mark(former) + 1
			for range rapid.IntRange(1, 6).Draw(rt, "runs") {
				e := Entry{Count: rapid.Int32Range(1, 5).Draw(rt, "batch"), Data: []byte("data")}
				e.ReplicateTo = rapid.SampledFrom([][]string{nil, nil, {"east"}, {"west"}, {"north"}}).Draw(rt, "list")
				kind := rapid.SampledFrom([]string{"own", "local", "copy", "placeholder", "gap"}).Draw(rt, "kind")
				for range rapid.SampledFrom([]int{1, 3, blockSpan}).Draw(rt, "run") {
					switch kind {
					case "local":
						e.Local, e.ReplicateTo = true, nil
					case "copy":
						e.Origin, e.Sequence, next = former, next, next+1
					case "placeholder":
						e.Kind, e.Origin, e.Sequence, next = Placeholder, former, next, next+1
					case "gap":
						e.Kind, e.Origin, e.GapStart, e.Sequence, next = Gap, former, next, next+1, next+2
					}
					entries = append(entries, e)
				}
			}
			for _, err := range appendAll(l, entries...) {
				must(rt, err)
			}
			peers, reached := Peers{}, uint64(0)
			for _, region := range regions {
				p := Peer{Incarnation: 2, Marks: Marks{}, RetentionReport: &RetentionReport{}}
				for _, origin := range []Origin{own, former} {
					p.Marks.Set(origin, l.Sequences.Mark(origin)-rapid.Uint64Range(0, l.Sequences.Mark(origin)).Draw(rt, "behind"))
					if last := rapid.Uint64Range(0, p.Marks.Of(origin)).Draw(rt, "last missing"); last > 0 {
						p.RetentionReport.Missing = append(p.RetentionReport.Missing, Span{origin, rapid.Uint64Range(1, last).Draw(rt, "first missing"), last})
					}
				}
				l.Replication.SetPeer(region, p)
				peers[region], reached = p, max(reached, p.Marks.Of(own))
			}
			_, end := l.Bounds()
			from := rapid.Int64Range(0, end).Draw(rt, "acked")
			cursor.AckRange(from, from+rapid.Int64Range(0, 300).Draw(rt, "acks"))
			if rapid.Bool().Draw(rt, "a snapshot of version 1") {
				l.mu.Lock()
				l.summary.replicateTo = replicateToIndex{knownFrom: end, blockStatsFrom: end}
				l.mu.Unlock()
				must(rt, err)
			}

			var want MessageCount
			missing := map[string]MissingBacklog{}
			for _, e := range readAll(rt, l) {
				held, owed := false, false
				for region, p := range peers {
					holds, lost := holdsMessage(region, p, &e)
					meant, _ := holdsMessage(region, Peer{Marks: l.Sequences.Marks(), RetentionReport: &RetentionReport{}}, &e)
					held, owed = held || holds, owed || meant && e.Sequence > p.Marks.Of(e.Origin)
					if m := missing[region]; !holds && !cursor.Acked(e.Index) {
						m.Entries++
						if lost {
							m.Lost++
						}
						missing[region] = m
					}
				}
				if !held && (owed || !cursor.Acked(e.Index)) && (e.Origin != own || e.Sequence <= reached) {
					want.Add(&e)
				}
			}
			var got MessageCount
			regiontest.Eventually(t, "it has been measured", func() (known bool) {
				got, _, known = l.UnreplicatedCounter.Count(l.UnreplicatedCounter.CompareWithPeers())
				return known
			})
			if got != want {
				rt.Fatalf("%+v are said to be only here, not %+v", got, want)
			}
			for _, region := range regions {
				if got := l.UnreplicatedCounter.CompareWithPeers().MissingBacklog(cursor, region); got != missing[region] {
					rt.Fatalf("%s is said to lack %+v of the backlog, not %+v", region, got, missing[region])
				}
			}
		}
	})
}
