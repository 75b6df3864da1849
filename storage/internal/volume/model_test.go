package volume

import (
	"flag"
	"maps"
	"os"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

// entrySet is the plainest possible ranges.
type entrySet map[int64]bool

func (set entrySet) put(r Range, present bool) {
	for entry := r.First; entry < r.End; entry++ {
		delete(set, entry)
		if present {
			set[entry] = true
		}
	}
}

func (set entrySet) ranges() (rs []Range) {
	for _, entry := range slices.Sorted(maps.Keys(set)) {
		if !set[entry-1] {
			rs = append(rs, Range{First: entry})
		}
		rs[len(rs)-1].End = entry + 1
	}
	return rs
}

func drawRange(t *rapid.T, within, length int64) Range {
	first := rapid.Int64Range(0, within).Draw(t, "first")
	return Range{first, first + rapid.Int64Range(0, length).Draw(t, "length")}
}

func TestRangesMatchASet(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var rs ranges
		set := entrySet{}
		for range 30 {
			r, present := drawRange(t, 60, 12), rapid.Bool().Draw(t, "present")
			set.put(r, present)
			if present {
				rs = rs.add(r)
			} else {
				rs = rs.without(ranges{}.add(r))
			}
			if !slices.Equal(rs, set.ranges()) {
				t.Fatalf("got %v, want %v", rs, set.ranges())
			}
		}
	})
}

// model is what a store should hold. Each slot stands for one ledger after another.
type model struct {
	*fixture
	ledgers   [3]int64
	entries   [3]entrySet
	confirmed [3]Point
	dropped   []int64
}

func (m *model) append(t *rapid.T) {
	count := rapid.IntRange(1, 5).Draw(t, "batches")
	results := make(chan error, count)
	for range count {
		slot, r := rapid.IntRange(0, 2).Draw(t, "slot"), drawRange(t, 150, 60)
		b := m.batch(m.ledgers[slot], r.First, r.End)
		m.Append(b, func(err error) { results <- err })
		m.entries[slot].put(r, true)
		m.confirmed[slot] = m.confirmed[slot].max(b.Confirmed)
	}
	for range count {
		m.must(<-results)
	}
}

func (m *model) drop(t *rapid.T) {
	slot := rapid.IntRange(0, 2).Draw(t, "slot")
	m.Drop(m.ledgers[slot])
	m.dropped = append(m.dropped, m.ledgers[slot])
	m.ledgers[slot], m.entries[slot], m.confirmed[slot] = m.ledgers[slot]+3, entrySet{}, Point{}
}

func (m *model) restart(t *rapid.T) {
	if rapid.Bool().Draw(t, "crash") {
		m.crash()
	} else {
		m.close()
	}
	m.open()
	for _, ledger := range m.dropped {
		m.Drop(ledger)
	}
}

func (m *model) check(t *rapid.T) {
	for slot, ledger := range m.ledgers {
		want := m.entries[slot].ranges()
		m.wantContents(ledger, false, want...)
		if got := m.Contents(ledger).Confirmed; got != m.confirmed[slot] {
			t.Fatalf("ledger %d: confirmed %v, want %v", ledger, got, m.confirmed[slot])
		}
		for _, r := range want {
			middle := (r.First + r.End) / 2
			m.wantEntries(ledger, r.First, middle)
			m.wantEntries(ledger, middle, r.End)
			m.wantUnreadable(ledger, r.End, ErrAbsent)
		}
	}
	for _, ledger := range m.Ledgers() {
		if !slices.Contains(m.ledgers[:], ledger) {
			t.Fatalf("ledger %d is listed", ledger)
		}
	}
}

// fewCases is for properties whose every case syncs many times. -rapid.checks overrides it.
func fewCases(t *testing.T) {
	if checks := flag.Lookup("rapid.checks"); checks.Value.String() == checks.DefValue {
		_ = checks.Value.Set("15")
		t.Cleanup(func() { _ = checks.Value.Set(checks.DefValue) })
	}
}

func TestStoreMatchesAModel(t *testing.T) {
	fewCases(t)
	parent := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(parent, "")
		m := &model{fixture: closedFixture(t, dir, 300<<10), ledgers: [3]int64{0, 1, 2}, entries: [3]entrySet{{}, {}, {}}}
		m.must(err)
		t.Cleanup(func() { _ = os.RemoveAll(dir) })
		m.size = func(ledger, entry int64) int { return mixedSizes(ledger, entry) / []int{1, 100}[ledger%2] }
		m.open()
		t.Repeat(map[string]func(*rapid.T){
			"append":      m.append,
			"append more": m.append,
			"drop":        m.drop,
			"restart":     m.restart,
			"reclaim":     func(*rapid.T) { m.settle() },
			"":            m.check,
		})
	})
}
