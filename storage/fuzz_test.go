package storage

import (
	"math"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/acks"
)

var fuzzedOrigin = Origin{Region: "eu", Incarnation: 7}

func fuzzedEntries() []Entry {
	return []Entry{
		{Index: 0, Local: true, Count: 1, Time: 5, Data: []byte("data")},
		{Index: 1, Origin: fuzzedOrigin, Sequence: 1, ReplicateTo: []string{"us"}, Producer: "p", ProducerLast: 3, Due: 9},
		{Index: 2, Kind: Gap, Origin: Origin{Region: "us"}, GapStart: 1, Sequence: 4},
		{Index: 3, Origin: fuzzedOrigin, Sequence: 2, Time: 5, Stamp: 6, Resent: true, Surviving: []uint64{5}},
		{Index: 4, Kind: DuplicateCopy, Origin: Origin{Region: "us"}, Sequence: 5, Producer: "p", ExplicitIDs: true, Count: 2, DuplicateOf: []OriginalRef{{1, 0, 1, 1, 2}, {3, 1, 0, 1, 1}}},
	}
}

func FuzzEntry(f *testing.F) {
	for _, e := range fuzzedEntries() {
		f.Add(e.encode())
		f.Add(encodeSurvivor(&e))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		// A time to deliver that is not above zero means none, and a producer with no name likewise.
		plain := func(e Entry, err error) (Entry, error) {
			e.Due = max(e.Due, 0)
			if e.Producer == "" {
				e.ProducerFirst, e.ProducerLast = 0, 0
			}
			return e, err
		}
		fuzztest.RoundTrip(t, data, func(b []byte) (Entry, error) { return plain(decodeEntry(b)) }, func(e Entry) []byte { return e.encode() })
		fuzztest.RoundTrip(t, data, func(b []byte) (Entry, error) { return plain(decodeSurvivor(b)) }, func(e Entry) []byte { return encodeSurvivor(&e) })
	})
}

func FuzzSnapshot(f *testing.F) {
	s := newSummary()
	for _, e := range fuzzedEntries() {
		s.add(&e, fuzzedOrigin)
	}
	f.Add(encodeSnapshot(&s, Peers{"us": {Incarnation: 1, Marks: MarkOf(fuzzedOrigin, 2), LocalReplicationList: []string{"eu"}, RetentionReport: &RetentionReport{
		Unneeded: MarkOf(fuzzedOrigin, 1), Missing: []Span{{fuzzedOrigin, 1, 1}},
	}}}))
	f.Fuzz(func(t *testing.T, data []byte) {
		var peers Peers
		s, ok := fuzztest.Decode(t, data, func(data []byte) (s summary, err error) {
			s, peers, err = decodeSnapshot(data)
			return s, err
		})
		if !ok {
			return
		}
		again, peersAgain, err := decodeSnapshot(encodeSnapshot(&s, peers))
		if err != nil || !again.hidden.Equals(s.hidden) || !slices.Equal(again.replicateTo.encode(), s.replicateTo.encode()) || !reflect.DeepEqual(peersAgain, peers) {
			t.Fatalf("it is not the same once written: %v", err)
		}
		again.hidden, again.replicateTo = s.hidden, s.replicateTo
		if !reflect.DeepEqual(again, s) {
			t.Fatalf("read %+v, and then %+v", s, again)
		}
		s.sequenceIndex.through(2)
		s.schedule.Due(0, math.MaxInt64, 3, 99)
		s.schedule.First(0, s.end, 3)
		s.forget(time.Now(), 2, 0, noSurvivors)
	})
}

func FuzzCursor(f *testing.F) {
	set := acks.From(2)
	set.Ack(9)
	set.AckPart(5, []uint64{6})
	f.Add(append(MarkOf(fuzzedOrigin, 3).append(stored.AppendBytes(nil, set.Whole())), 1, 2, 'h', 'i'))
	f.Fuzz(func(t *testing.T, data []byte) {
		read := func(data []byte) (*Cursor, error) {
			c := &Cursor{}
			return c, c.replay(true, data)
		}
		c, ok := fuzztest.Decode(t, data, read)
		if !ok {
			return
		}
		written, _ := c.encodeState(true)
		again, err := read(written)
		if err != nil || again.acks.Beyond(c.acks, 0) != nil || c.acks.Beyond(again.acks, 0) != nil ||
			!reflect.DeepEqual(again.skippedThrough, c.skippedThrough) || !reflect.DeepEqual(again.savedState, c.savedState) {
			t.Fatalf("it is not the same once written: %v", err)
		}
	})
}

// Every survivor of a directory that is accepted has a position, which leads back to it.
func FuzzCompactedDirectory(f *testing.F) {
	c := &compactedLedger{}
	c.indexes.AddMany([]uint64{1, 4, 12})
	for _, c.sources = range [][]sourceLedger{
		{{3, 0, 5}, {8, 10, 13}},
		{{3, 0, 5}},              // a survivor beyond them
		{{3, 0, 4}, {8, 10, 13}}, // one between them
		{{8, 0, 5}, {3, 10, 13}},
	} {
		f.Add(c.directory(), int64(3))
	}
	f.Fuzz(func(t *testing.T, data []byte, entries int64) {
		c := &compactedLedger{compactedRecord: compactedRecord{Entries: entries}}
		if _, ok := fuzztest.Decode(t, data, func(data []byte) (any, error) { return nil, c.readDirectory(data) }); !ok {
			return
		}
		for n := range min(entries, 100) {
			if index, exact := c.indexOf(c.positionOf(c.nth(n))); !exact || index != c.nth(n) {
				t.Fatalf("survivor %d is at index %d, and its position leads to %d", n, c.nth(n), index)
			}
		}
	})
}
