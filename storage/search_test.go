package storage

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/cluster"
)

func TestATimeIndexPassesOverOnlyOlderEntries(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var x timeIndex
		times := rapid.SliceOfN(rapid.Int64Range(0, 100), 1, 200).Draw(t, "times")
		for _, published := range times {
			x.add(published, rapid.IntRange(0, 4*timeBlockBytes).Draw(t, "size"))
		}
		from, millis := rapid.Int64Range(0, int64(len(times))).Draw(t, "from"), rapid.Int64Range(0, 101).Draw(t, "time")
		next := x.next(from, millis)
		if slices.ContainsFunc(times[from:next], func(published int64) bool { return published >= millis }) || len(x.Blocks) > timeBlocks {
			t.Fatalf("%v passes over entries %d to %d", x.Blocks, from, next)
		}
	})
}

func TestASearchFindsTheFirstMessageFromATimeAndReadsLittle(t *testing.T) {
	const entries, size = 240, 64 << 10
	registry := prometheus.NewRegistry()
	entriesRead := func() (count float64) {
		families, err := registry.Gather()
		must(t, err)
		for _, family := range families {
			for _, m := range family.Metric {
				if family.GetName() == "geminga_log_read_entries_total" {
					count += m.Counter.GetValue()
				}
			}
		}
		return count
	}
	s := startService(t, Options{LedgerSize: 4 << 20, Metrics: registry}, quickTiming)
	l := openLog(t, s)
	l.Producers.SetFormat(byteFormat{})
	random := rand.New(rand.NewPCG(1, 2))
	var all []Entry
	for i := range entries {
		data := make([]byte, size)
		data[0] = byte(max(i-random.IntN(2)*random.IntN(100), 0)) // every other one was long in its producer's buffer
		all = append(all, Entry{Count: 1, Data: data})
	}
	must(t, cmp.Or(appendAll(l, all...)...))

	search := func(when string, in func(millis int64) (int64, error), has func(index int) bool) {
		t.Helper()
		for millis := int64(0); millis <= entries; millis += 20 {
			want := 0
			for want < entries && (int64(all[want].Data[0]) < millis || !has(want)) {
				want++
			}
			before := entriesRead()
			got, err := in(millis)
			if read := entriesRead() - before; err != nil || got != int64(want) || read > entries/4 {
				t.Fatalf("%s, a search for %d reads %v entries and finds %d (%v), want %d", when, millis, read, got, err, want)
			}
		}
	}
	inLog := func(millis int64) (int64, error) { return l.Search(t.Context(), millis) }
	search("at first", inLog, func(int) bool { return true })

	// The last ledger then has no index.
	crash(l)
	l = openLog(t, s)
	l.Producers.SetFormat(byteFormat{})
	search("after a crash", inLog, func(int) bool { return true })

	c, err := l.Compactor.NewCompaction()
	must(t, err)
	must(t, c.Begin(t.Context(), entries-10, nil))
	survives := func(index int) bool { return index%3 == 0 || index >= entries-10 }
	for _, e := range readAll(t, l)[:entries-10] {
		if survives(int(e.Index)) {
			must(t, c.Add(t.Context(), &e))
		}
	}
	must(t, c.Commit(t.Context()))
	c.Close()
	must(t, l.Close(t.Context()))
	l = openLog(t, s)
	l.Producers.SetFormat(byteFormat{})
	search("once compacted", func(millis int64) (int64, error) { return l.Compacted().Search(t.Context(), millis) }, survives)
}

// aheadFormat takes an entry that starts with 1 for that of a producer whose clock is a year ahead.
type aheadFormat struct{ byteFormat }

func (aheadFormat) PublishTime(e *Entry) int64 {
	return e.Time + int64(e.Data[0])*(365*24*time.Hour).Milliseconds()
}

func TestASearchIsExactInLedgersThatHaveNoIndexAndTheyAreGivenOne(t *testing.T) {
	s := startService(t, Options{LedgerSize: 64 << 10}, quickTiming)
	l := openLog(t, s)
	for i := range 40 {
		e := Entry{Count: 1, Time: time.Now().UnixMilli(), Data: make([]byte, 8<<10)}
		if i == 1 {
			e.Data[0] = 1
		}
		must(t, cmp.Or(appendAll(l, e)...))
	}
	must(t, l.Close(t.Context()))
	// As version 1 wrote them, and each claims a size at which reading it would cost a search dearly.
	for _, old := range l.chain.segments {
		old.timeIndex, old.Bytes = timeIndex{}, 1<<30
		_, err := s.node.Store().Commit(t.Context(), cluster.Change{Puts: []cluster.Record{old.record(l.records)}})
		must(t, err)
	}
	openAndSearch := func() {
		t.Helper()
		l = openLog(t, s)
		l.Producers.SetFormat(aheadFormat{})
		if got, err := l.Search(t.Context(), time.Now().Add(time.Hour).UnixMilli()); err != nil || got != 1 {
			t.Fatalf("the search finds %d (%v), want 1", got, err)
		}
	}
	openAndSearch()
	must(t, l.Close(t.Context()))

	l = openLog(t, s)
	l.Producers.SetFormat(aheadFormat{})
	l.IndexTimes()
	for end := time.Now().Add(time.Minute); ; time.Sleep(5 * time.Millisecond) {
		records, err := s.node.Store().List(t.Context(), l.records.partKey(segmentPart))
		must(t, err)
		if !slices.ContainsFunc(records, func(r cluster.Record) bool { return !bytes.Contains(r.Value, []byte(`"published"`)) }) {
			break
		} else if time.Now().After(end) {
			t.Fatal("the indexes were not saved")
		}
	}
	must(t, l.Close(t.Context()))
	openAndSearch()
}
