package dedup

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/sequence"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// client batches as a stock one does.
type client struct {
	version          string
	byKey, encrypted bool
}

var (
	goDefault, goByKey = client{version: "Pulsar-Go-v0.20.0"}, client{version: "Pulsar-Go-v0.20.0", byKey: true}
	java, javaByKey    = client{version: "Pulsar-Java-v4.0.8"}, client{version: "Pulsar-Java-v4.0.8", byKey: true}
	cpp, cppByKey      = client{version: "Pulsar-CPP-v3.7.0"}, client{version: "Pulsar-CPP-v3.7.0", byKey: true}
)

// shows returns the two ids of a batch's SEND.
func (c client) shows(ids []int64) (id, highest int64) {
	first, last := ids[0], ids[len(ids)-1]
	switch {
	case c.version == goDefault.version:
		return first, 0
	case c.version == cpp.version:
		return last, 0
	case c.byKey:
		return last, last
	}
	return first, last
}

// flush returns the batches of some messages, in the order that they are sent.
func (c client) flush(ids []int64, keyOf func(int64) int) [][]int64 {
	if !c.byKey {
		return [][]int64{ids}
	}
	byKey := map[int][]int64{}
	for _, id := range ids {
		byKey[keyOf(id)] = append(byKey[keyOf(id)], id)
	}
	return slices.SortedFunc(maps.Values(byKey), func(a, b []int64) int {
		x, _ := c.shows(a)
		y, _ := c.shows(b)
		return cmp.Compare(x, y)
	})
}

func number(dst []byte, field protowire.Number, value int64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(dst, field, protowire.VarintType), uint64(value))
}

func (c client) encode(ids []int64) []byte {
	id, _ := c.shows(ids)
	metadata := number(number(number([]byte{1<<3 | 2, 1, 'p'}, 2, id), 3, 1), 11, int64(len(ids)))
	if c.encrypted {
		metadata = append(metadata, 13<<3|2, 4, 1<<3|2, 0, 2<<3|2, 0)
	}
	var payload []byte
	for _, id := range ids {
		single := number(number(nil, 3, 0), 8, id)
		payload = append(binary.BigEndian.AppendUint32(payload, uint32(len(single))), single...)
	}
	return wire.FromParts(metadata, payload)
}

// countingFormat counts the batches that a log opens.
type countingFormat struct {
	Format
	opened *atomic.Int64
}

func (f countingFormat) SequenceIDs(ctx context.Context, e *storage.Entry) (*sequence.Set, error) {
	f.opened.Add(1)
	return f.Format.SequenceIDs(ctx, e)
}

type failer interface{ Fatalf(string, ...any) }

// run is one attachment of a producer.
type run struct {
	t        failer
	client   client
	filter   *Filter
	appender *storage.Appender
	outcomes chan error
	pending  int
}

func openLog(t *testing.T) (*storage.Log, *atomic.Int64) {
	service, err := storage.Open(t.Context(), storage.Options{Node: regiontest.Node(t), Dir: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { service.Close() })
	log, err := service.OpenLog(t.Context(), "t/n/persistent/t", storage.LogOptions{Create: true})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { log.Close(context.Background()) })
	format := countingFormat{opened: new(atomic.Int64)}
	log.Producers.SetFormat(format)
	return log, format.opened
}

func attach(t failer, log *storage.Log, name string, c client) *run {
	filter, err := New(context.Background(), &log.Producers, ProducerInfo{Name: name, GoClient: c.version == goDefault.version, JavaClient: c.version == java.version})
	if err != nil {
		t.Fatalf("attaching: %v", err)
	}
	return &run{t: t, client: c, filter: filter, appender: log.NewAppender(), outcomes: make(chan error, 1000)}
}

func (r *run) sendBytes(data []byte, ids []int64) Outcome {
	metadata, err := wire.ScanMetadata(data)
	if err != nil {
		r.t.Fatalf("%v", err)
	}
	e := storage.Entry{Count: metadata.Count, Data: data}
	id, highest := r.client.shows(ids)
	outcome, err := r.filter.Apply(&e, &metadata, id, highest)
	if err != nil {
		r.t.Fatalf("sending %v: %v", ids, err)
	}
	r.pending++
	r.appender.Append(e, func(_ storage.Position, err error) { r.outcomes <- err })
	return outcome
}

func (r *run) send(ids ...int64) Outcome { return r.sendBytes(r.client.encode(ids), ids) }

func (r *run) await() {
	for ; r.pending > 0; r.pending-- {
		if err := <-r.outcomes; err != nil && !errors.Is(err, storage.ErrDuplicate) {
			r.t.Fatalf("%v", err)
		}
	}
}

func storedFrom(t failer, log *storage.Log, from int64) (ids []int64) {
	for {
		entries, err := log.Read(context.Background(), from, 1000, 1<<20)
		if err != nil {
			t.Fatalf("%v", err)
		}
		if len(entries) == 0 {
			return ids
		}
		for _, e := range entries {
			b, err := batch.Open(context.Background(), e.Data)
			if err != nil || b.Count != int(e.Count) {
				t.Fatalf("entry %d: %v", e.Index, err)
			}
			ids, from = append(ids, b.SequenceIDs()...), e.Index+1
			b.Close()
		}
	}
}

func TestEachMessageIsStoredOnceHoweverItIsBatchedAgain(t *testing.T) {
	log, _ := openLog(t)
	names := 0
	rapid.Check(t, func(t *rapid.T) {
		names++
		_, start := log.Bounds()
		name, c := fmt.Sprint(names), rapid.SampledFrom([]client{goDefault, goByKey, java, javaByKey, cpp, cppByKey}).Draw(t, "client")
		var ids []int64
		keys, step := map[int64]int{}, rapid.SampledFrom([]int64{1, 3}).Draw(t, "largest step")
		for id := rapid.Int64Range(0, 1).Draw(t, "first id"); len(ids) < 30; id += rapid.Int64Range(1, step).Draw(t, "step") {
			ids, keys[id] = append(ids, id), rapid.IntRange(0, 2).Draw(t, "key")
		}

		// Each run of the application starts at or before the first message that has no receipt.
		receipted := map[int64]bool{}
		for runs := rapid.IntRange(1, 4).Draw(t, "lives"); runs > 0; runs-- {
			owed := slices.IndexFunc(ids, func(id int64) bool { return !receipted[id] })
			if owed < 0 {
				owed = len(ids)
			}
			var batches [][]int64
			for rest := ids[rapid.IntRange(0, owed).Draw(t, "from"):]; len(rest) > 0; {
				n := rapid.IntRange(1, min(8, len(rest))).Draw(t, "flush")
				batches, rest = append(batches, c.flush(rest[:n], func(id int64) int { return keys[id] })...), rest[n:]
			}
			if runs > 1 {
				batches = batches[:rapid.IntRange(0, len(batches)).Draw(t, "batches before it dies")]
			}
			// Its connection drops once, and its library resends some batches as they were.
			dropped := rapid.IntRange(0, len(batches)).Draw(t, "dropped after")
			for _, sent := range [][][]int64{batches[:dropped], batches[rapid.IntRange(0, dropped).Draw(t, "resent from"):]} {
				r := attach(t, log, name, c)
				if highest := slices.Max(append(slices.Collect(maps.Keys(receipted)), -1)); r.filter.LastID() != highest {
					t.Fatalf("it is told %d, and its highest id is %d", r.filter.LastID(), highest)
				}
				t.Logf("an attachment sends %v", sent)
				for _, batch := range sent {
					if c == javaByKey && len(batch) == 1 {
						r.sendAlone([]string{"", "a", "b"}[keys[batch[0]]], batch[0])
					} else {
						r.send(batch...)
					}
					for _, id := range batch {
						receipted[id] = true
					}
				}
				r.await()
			}
		}
		got := storedFrom(t, log, start)
		if c.byKey {
			slices.Sort(got)
		}
		if !slices.Equal(got, ids) {
			t.Fatalf("stored %v, want %v", got, ids)
		}
	})
}

func TestBatchesThatFollowOnAreNotOpened(t *testing.T) {
	log, opened := openLog(t)
	for _, c := range []client{goDefault, java, cpp} {
		r := attach(t, log, c.version, c)
		r.send(0, 1, 2)
		for id := int64(3); id < 300; id += 3 {
			// Opened, such a batch would show no ids, and the producer would be taken for one that gives none.
			data := c.encode([]int64{id, id + 1, id + 2})
			metadata, _, _ := wire.Parts(data)
			r.sendBytes(wire.FromParts(metadata, []byte("not a batch")), []int64{id, id + 1, id + 2})
		}
		r.await()
		if r.filter.sendID == sendIDNone || opened.Load() > 0 {
			t.Errorf("%s: the filter has opened a batch, or the log %d", c.version, opened.Load())
		}
	}
	if _, end := log.Bounds(); end != 300 {
		t.Errorf("%d entries are stored", end)
	}
}

func TestAnEncryptedBatchIsDroppedOnlyIfNoneOfItCanBeNew(t *testing.T) {
	log, _ := openLog(t)
	for _, c := range []client{goDefault, java} {
		c.encrypted = true
		r := attach(t, log, c.version, c)
		r.send(1, 2, 3)
		r.send(4, 5)
		r.await()
		r = attach(t, log, c.version, c)
		_, before := log.Bounds()
		outcomes := []Outcome{r.send(1, 2, 3), r.send(4, 5), r.send(4, 5, 6), r.send(4, 5, 6), r.send(7, 8)}
		r.await()
		_, after := log.Bounds()
		if !slices.Equal(outcomes, []Outcome{Unchanged, Unchanged, Unsplittable, Unchanged, Unchanged}) || after-before != 2 || r.filter.LastID() != 5 {
			t.Errorf("%s: the outcomes are %v, %d entries are new, and the last id was %d", c.version, outcomes, after-before, r.filter.LastID())
		}
	}
}

func TestAGeneratedNameIsToldFromAChosenOne(t *testing.T) {
	for name, want := range map[string]bool{GenerateName("us"): true, "us-orderservice12345678": false, "p": false, "00000000": false} {
		if got := (Format{}).Generated(name); got != want {
			t.Errorf("%q: %t", name, got)
		}
	}
}

func TestARegionThatInheritsAProducerKnowsTheRestOfItsLastBatch(t *testing.T) {
	log, _ := openLog(t)
	r := attach(t, log, "there", goDefault)
	r.send(0, 1)
	r.send(2, 5, 9)
	r.await()
	last, highest := log.Producers.LastSequenceIDs()["there"], log.Producers.HighestSequenceIDs(t.Context())["there"]

	stored := make(chan error, 1)
	note := storage.Entry{Kind: storage.ControlEntry, Local: true, Producer: "here", ProducerFirst: highest, ProducerLast: last}
	log.NewAppender().Append(note, func(_ storage.Position, err error) { stored <- err })
	if err := <-stored; err != nil {
		t.Fatal(err)
	}
	_, start := log.Bounds()
	r = attach(t, log, "here", goDefault)
	r.send(2, 5, 9)
	r.send(5, 9, 10)
	r.await()
	if got := storedFrom(t, log, start); !slices.Equal(got, []int64{10}) || r.filter.LastID() != 9 {
		t.Errorf("it is told %d, and %v is stored", r.filter.LastID(), got)
	}
}
