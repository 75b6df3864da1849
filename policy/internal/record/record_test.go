package record

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/internal/hlc"
)

// anyRecord draws from few values, so that generations and stamps often tie.
var anyRecord = rapid.Custom(func(t *rapid.T) Record {
	r := Record{
		Key:        rapid.SampledFrom([]string{"a", "b"}).Draw(t, "key"),
		Generation: rapid.SliceOfN(rapid.Uint64Range(0, 1), 2, 2).Draw(t, "generation"),
		Live:       rapid.Bool().Draw(t, "live"),
		Counts:     rapid.MapOf(rapid.SampledFrom([]string{"m", "n"}), rapid.IntRange(0, 3)).Draw(t, "counts"),
	}
	for range rapid.IntRange(0, 3).Draw(t, "fields") {
		r = r.With(
			rapid.SampledFrom([]string{"x", "y", "z"}).Draw(t, "field"),
			rapid.SampledFrom([]any{nil, 1, 2, "<\u2028>", []string{"p", "q"}}).Draw(t, "value"),
			hlc.Stamp{Millis: rapid.Int64Range(0, 2).Draw(t, "millis"), Region: rapid.SampledFrom([]string{"", "eu"}).Draw(t, "region")},
		)
	}
	return r
})

func receive(t rapid.TB, table *Table, batches ...[]byte) {
	for _, batch := range batches {
		records, err := new(Table).decodeNew(batch)
		if err != nil {
			t.Fatal(err)
		}
		for _, r := range table.effectiveChanges(records) {
			table.put(r)
		}
	}
}

func TestMergeLaws(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		a, b, c := anyRecord.Draw(t, "a"), anyRecord.Draw(t, "b"), anyRecord.Draw(t, "c")
		b.Key, c.Key = a.Key, a.Key
		before := encode(a)
		for law, sides := range map[string][2]Record{
			"commutative": {Merge(a, b), Merge(b, a)},
			"associative": {Merge(Merge(a, b), c), Merge(a, Merge(b, c))},
			"idempotent":  {Merge(a, a), a},
		} {
			if left, right := encode(sides[0]), encode(sides[1]); !bytes.Equal(left, right) {
				t.Fatalf("not %s:\n%s\n%s", law, left, right)
			}
		}
		if !bytes.Equal(before, encode(a)) {
			t.Fatal("Merge changed its argument")
		}
	})
}

func TestFieldsThatDifferOnlyInTheirHistoryMergeAlike(t *testing.T) {
	stamp := hlc.Stamp{Millis: 1, Region: "eu"}
	once := Record{Key: "k", Generation: []uint64{0}}.With("x", 1, stamp)
	twice := once.With("x", 1, stamp)
	if left, right := encode(Merge(once, twice)), encode(Merge(twice, once)); !bytes.Equal(left, right) {
		t.Fatalf("they differ:\n%s\n%s", left, right)
	}
}

func TestAnyOrderOfArrivalAgrees(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		records := rapid.SliceOfN(anyRecord, 1, 12).Draw(t, "records")
		repeats := rapid.SliceOfN(rapid.SampledFrom(records), 0, 4).Draw(t, "repeats")
		var ordered, shuffled Table
		for _, r := range rapid.Permutation(append(repeats, records...)).Draw(t, "order") {
			receive(t, &shuffled, encode(r))
		}
		receive(t, &ordered, encodeBatches(records)...)
		if !bytes.Equal(ordered.Digest(), shuffled.Digest()) {
			left, _ := ordered.Changes(0)
			right, _ := shuffled.Changes(0)
			t.Fatalf("they differ:\n%s\n%s", left, right)
		}
	})
}

func TestFieldsOfANewerBinarySurvive(t *testing.T) {
	var table Table
	receive(t, &table, []byte(`{"version":1,"key":"k","generation":[0],"live":true,`+
		`"fields":{"future":{"value":{"big":12345678901234567890},"stamp":{"ms":5}}},"counts":{"moves":3}}`))
	receive(t, &table, encode(Record{Key: "k", Generation: []uint64{0}}.With("known", 1, hlc.Stamp{Millis: 9})))
	r, _ := table.Find(Path{"k"})
	if string(r.Fields["future"].Value) != `{"big":12345678901234567890}` || r.Counts["moves"] != 3 || Value[int](r, "known") != 1 {
		t.Fatalf("got %s", encode(r))
	}
}

func TestBadRecordsDoNotHoldUpGoodOnes(t *testing.T) {
	for line, want := range map[string]string{
		`{"version":2,"key":7}`:   "format version 2",
		`{"version":1,"key":"k"}`: "lacks a key or a generation",
		`{"version":1,`:           "damaged",
	} {
		records, err := new(Table).decodeNew([]byte(line + "\n" + `{"version":1,"key":"good","generation":[0]}`))
		if len(records) != 1 || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, %v; want the good record and %q", line, records, err, want)
		}
	}
}

func TestAChildAheadOfItsParentWaitsForIt(t *testing.T) {
	var table Table
	parent := Record{Key: "p", Generation: []uint64{0}, Live: true}
	table.put(parent)
	table.put(Record{Key: "c", Generation: []uint64{1, 0}, Live: true})
	if _, ok := table.Find(Path{"p", "c"}); ok {
		t.Error("the child is visible in its parent's former life")
	}
	if _, err := table.NewRecord(parent, "c"); err == nil {
		t.Error("a creation that the merge would discard was accepted")
	}
	table.put(Record{Key: "p", Generation: []uint64{1}, Live: true})
	if _, ok := table.Find(Path{"p", "c"}); !ok {
		t.Error("the child stays hidden after its parent has arrived")
	}
}

func TestOneDifferenceAmongManyIsCheapToFind(t *testing.T) {
	var a, b Table
	for i := range 20_000 {
		r := Record{Key: fmt.Sprint("topic/", i), Generation: []uint64{0}, Live: true}
		a.put(r)
		b.put(r)
	}
	_, mark := a.Changes(1 << 62)
	changed, _ := a.Get("topic/7")
	a.put(changed.Deleted())

	if pushed, _ := a.Changes(mark); len(pushed) != 1 || bytes.Count(pushed[0], []byte("\n")) != 1 {
		t.Errorf("the changes are %s, want one record", pushed)
	}
	batches, err := a.Differences(b.Digest())
	if err != nil || len(batches) != 1 {
		t.Fatalf("got %d batches, %v; want one", len(batches), err)
	}
	receive(t, &b, batches...)
	if left, err := a.Differences(b.Digest()); err != nil || len(left) != 0 {
		t.Errorf("%d batches still differ, %v", len(left), err)
	}
}
