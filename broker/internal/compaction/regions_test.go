package compaction

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// replica is one region's log, with a reader that has followed it from the start.
type replica struct {
	t      *testing.T
	name   string
	log    *storage.Log
	view   *View
	next   int64
	follow map[string]string
	// originals, unless nil, has the index of each entry by its data, so that a second is stored as a Repeat.
	originals map[string]int64
}

func markDuplicate(e *storage.Entry, original int64) {
	e.Kind, e.DuplicateOf = storage.DuplicateCopy, []storage.OriginalRef{{Index: original, Length: e.Count, OriginalCount: e.Count}}
}

// assembling prefixes the keys under which a table notes how many chunks of a message have come in order.
const assembling = "assembling "

// assemble takes an entry's chunks as a stock consumer does, and reports whether they complete their message.
func assemble(table map[string]string, e *storage.Entry) (complete bool) {
	for _, data := range append(slices.Clone(e.EarlierChunks), e.Data) {
		h, _ := batch.ReadHeader(data)
		key := assembling + string(h.ChunkOf)
		if h.Chunk == 0 || h.Chunk == len(table[key]) {
			table[key] = strings.Repeat("+", h.Chunk+1)
		}
		complete = len(table[key]) == h.Chunks
		if complete {
			delete(table, key)
		}
	}
	return complete
}

func (r *replica) append(e storage.Entry) {
	if r.originals != nil {
		e.ForPeers()
		if index, held := r.originals[string(e.Data)]; held {
			markDuplicate(&e, index)
		} else {
			r.originals[string(e.Data)] = r.end()
		}
	}
	stored := make(chan error, 1)
	r.log.NewAppender().Append(e, func(_ storage.Position, err error) { stored <- err })
	must(r.t, <-stored)
}

// copyFrom takes some of what another log has and this one lacks, in the other's order, and hears of its marks.
func (r *replica) copyFrom(other *replica, most int) {
	for e, err := range entries(r.t.Context(), other.log.WithTrimmedSurvivors(), 0, other.end()) {
		must(r.t, err)
		if e.Sequence > r.log.Sequences.Mark(e.Origin) && most > 0 {
			r.append(*e)
			most--
		}
	}
	r.log.Replication.SetPeer(other.name, storage.Peer{Incarnation: other.log.Origin().Incarnation, Marks: other.log.Sequences.Marks()})
}

func (r *replica) end() int64 {
	_, end := r.log.Bounds()
	return end
}

// read applies a view's messages from an index on to a table, and returns how many tombstones it met.
func (r *replica) read(view *View, from int64, table map[string]string) (tombstones int) {
	return r.readTo(view, from, r.end(), table)
}

func (r *replica) readTo(view *View, from, end int64, table map[string]string) (tombstones int) {
	last := int64(-1)
	for e, err := range entries(r.t.Context(), view, from, end) {
		must(r.t, err)
		if e.Kind != storage.Message {
			continue
		}
		if h, _ := batch.ReadHeader(e.Data); h.Opaque() {
			// Each chunk has the whole value.
			if h.Chunks < 2 || assemble(table, e) {
				apply(table, []write{{string(h.Key), string(h.Payload)}})
			}
			last = e.Index
			continue
		}
		b, err := batch.Open(r.t.Context(), e.Data)
		must(r.t, err)
		for _, m := range b.Messages() {
			if !m.CompactedOut {
				apply(table, []write{{string(m.Key), string(m.Payload)}})
				tombstones += 1 - min(len(m.Payload), 1)
			}
		}
		b.Close()
		last = e.Index
	}
	promised, err := view.LastEntry(r.t.Context(), end)
	must(r.t, err)
	if last >= 0 && (promised == nil || promised.Index != last) {
		r.t.Fatalf("the last message in %s is in entry %d, and a reader is promised %+v", r.name, last, promised)
	}
	return tombstones
}

func (r *replica) newView(maxKeys int) *View {
	view := NewView(r.log, r.log.Compacted())
	view.maxKeys = maxKeys
	return view
}

// threeRegions returns what opens a new topic in each.
func threeRegions(t *testing.T) func(t *testing.T, topic int) []*replica {
	names, services := []string{"a", "b", "c"}, map[string]*storage.Service{}
	for _, name := range names {
		service, err := storage.Open(t.Context(), storage.Options{Node: regiontest.Named(t, name), Dir: t.TempDir()})
		must(t, err)
		t.Cleanup(func() { must(t, service.Close()) })
		services[name] = service
	}
	return func(t *testing.T, topic int) (replicas []*replica) {
		for i, name := range names {
			log, err := services[name].OpenLog(t.Context(), fmt.Sprint("t/n/persistent/", topic), storage.LogOptions{Create: true})
			must(t, err)
			t.Cleanup(func() { must(t, log.Close(context.Background())) })
			log.Replication.SetPeers([]string{names[(i+1)%3], names[(i+2)%3]})
			replicas = append(replicas, &replica{t: t, name: name, log: log, follow: map[string]string{}})
		}
		return replicas
	}
}

// follower is a compacted consumer that reads a few entries at a time, and now and then attaches anew.
type follower struct {
	view  *View
	next  int64
	table map[string]string
}

func (f *follower) advance(r *replica, most int64) {
	end := min(f.next+most, r.end())
	r.readTo(f.view, f.next, end, f.table)
	f.next = end
}

// level has each region get all that the others have.
func level(replicas []*replica) {
	for range 2 {
		for i, r := range replicas {
			r.copyFrom(replicas[(i+1)%3], 1000)
			r.copyFrom(replicas[(i+2)%3], 1000)
		}
	}
}

// agreeOnRandomWrites has regions write, copy, compact and read in a random order. draw returns the entries of a
// message, which a region stores unless it holds them. Every consumer must end on the same table.
func agreeOnRandomWrites(t *testing.T, seeds int, draw func(random *rand.Rand, step int) []storage.Entry) {
	open := threeRegions(t)
	for seed := range seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			random, replicas := rand.New(rand.NewPCG(uint64(seed), 0)), open(t, seed)
			followers := map[*replica][]*follower{}
			for _, r := range replicas {
				r.originals = map[string]int64{}
				for range 3 {
					followers[r] = append(followers[r], &follower{view: r.newView([]int{2, 100}[seed%2]), table: map[string]string{}})
				}
			}
			stir := func() {
				if from, to := replicas[random.IntN(3)], replicas[random.IntN(3)]; from != to && random.IntN(3) == 0 {
					to.copyFrom(from, random.IntN(8))
				}
				r := replicas[random.IntN(3)]
				if random.IntN(3) == 0 {
					_, err := run(t.Context(), "topic", r.log, r.end(), false, 2+random.IntN(5))
					must(t, err)
				}
				followers[r][0].advance(r, 100)
				for _, f := range followers[r][1:] {
					f.advance(r, random.Int64N(3))
				}
				cursor, err := r.log.NewCursor(t.Context(), "resumed", 0, false)
				must(t, err)
				followers[r][2].view = NewView(r.log, r.log.Compacted().Resumed(cursor))
				must(t, cursor.Delete(t.Context()))
			}
			for step := range 14 {
				r := replicas[random.IntN(3)]
				for _, e := range draw(random, step) {
					if _, held := r.originals[string(e.Data)]; !held {
						e.Time = int64(1000 + step/2*3)
						r.append(e)
					}
					stir()
				}
			}
			level(replicas)
			want := map[string]string{}
			replicas[0].read(replicas[0].newView(100), 0, want)
			incomplete := func(key, _ string) bool { return strings.HasPrefix(key, assembling) }
			maps.DeleteFunc(want, incomplete)
			for _, r := range replicas {
				_, err := run(t.Context(), "topic", r.log, r.end(), false, keysPerRound)
				must(t, err)
				for i, f := range append(followers[r], &follower{view: r.newView(100), table: map[string]string{}}) {
					f.advance(r, r.end())
					maps.DeleteFunc(f.table, incomplete)
					if !maps.Equal(f.table, want) {
						t.Errorf("consumer %d in %s has %v, want %v", i, r.name, f.table, want)
					}
				}
			}
		})
	}
}

func batchOf(producer string, sequence int, writes ...write) storage.Entry {
	var payload []byte
	for _, w := range writes {
		single := number(text(nil, 2, w.key), 3, len(w.value))
		payload = append(append(append(payload, 0, 0, 0, byte(len(single))), single...), w.value...)
	}
	metadata := number(number(number(text(nil, 1, producer), 2, sequence), 3, 1), 11, len(writes))
	return storage.Entry{Producer: producer, Count: int32(len(writes)), Data: wire.FromParts(metadata, payload)}
}

func TestRegionsAgreeOnKeysThatWereResentWheneverTheyCompact(t *testing.T) {
	t.Parallel()
	var sent []storage.Entry
	agreeOnRandomWrites(t, 20, func(random *rand.Rand, step int) []storage.Entry {
		writes := make([]write, 1+random.IntN(2))
		for i := range writes {
			writes[i] = write{fmt.Sprint("k", random.IntN(3)), []string{"", fmt.Sprint(step), fmt.Sprint(step)}[random.IntN(3)]}
		}
		e := batchOf(fmt.Sprint("producer", step%2), step, writes...)
		e.ProducerFirst, e.ProducerLast = 1, 0 // which the log's own deduplication lets pass
		sent = append(sent[:step], e)
		if step < 6 {
			return sent[step:]
		}
		return []storage.Entry{sent[random.IntN(step+1)]}
	})
}

func TestRegionsAndTheirReadersAgreeOnEveryKey(t *testing.T) {
	open := threeRegions(t)
	for seed := range 8 {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			random, serial, replicas := rand.New(rand.NewPCG(uint64(seed), 0)), 0, open(t, seed)
			for _, r := range replicas {
				r.view = r.newView([]int{2, 100}[seed%2])
			}
			// causal has what a region wrote to a key while it held all that had been written.
			causal, total := map[string]string{}, int64(0)
			for step, e := range rapid.SliceOfN(rapid.Custom(func(t *rapid.T) written { return drawOpenEntry(t, &serial) }), 60, 60).Example(seed) {
				i := random.IntN(3)
				r, caughtUp := replicas[i], replicas[i].end() == total
				// The clocks are hours apart.
				r.append(storage.Entry{Time: int64((1+(i+seed)%3)*3_600_000 + step/3), Count: int32(len(e.writes)), Data: e.data})
				total++
				for _, w := range e.writes {
					delete(causal, w.key)
					if caughtUp && w.key != "" {
						causal[w.key] = w.value
					}
				}
				for range random.IntN(4) {
					if from, to := replicas[random.IntN(3)], replicas[random.IntN(3)]; from != to {
						to.copyFrom(from, random.IntN(20))
					}
				}
				r = replicas[random.IntN(3)]
				if random.IntN(5) == 0 {
					_, err := run(t.Context(), "topic", r.log, r.end(), false, 3+random.IntN(5))
					must(t, err)
				}
				r.read(r.view, r.next, r.follow)
				r.next = r.end()
			}
			level(replicas)

			want := replicas[0].follow
			for _, r := range replicas {
				r.read(r.view, r.next, r.follow)
				before, after := map[string]string{}, map[string]string{}
				r.read(r.newView(100), 0, before)
				_, err := run(t.Context(), "topic", r.log, r.end(), false, keysPerRound)
				must(t, err)
				if tombstones := r.read(r.newView(100), 0, after); tombstones > 0 {
					t.Errorf("%s keeps %d tombstones that are stable", r.name, tombstones)
				}
				if !maps.Equal(r.follow, want) || !maps.Equal(before, want) || !maps.Equal(after, want) {
					t.Errorf("in %s, want %v\nfollowed: %v\nbefore compacting: %v\nafter: %v", r.name, want, r.follow, before, after)
				}
			}
			for key, value := range causal {
				if want[key] != value {
					t.Errorf("%s is %q, though %q was written after all else", key, want[key], value)
				}
			}
		})
	}
}

func TestAResentMessageHasTheSameRankWhereverItsCopiesLie(t *testing.T) {
	service, err := storage.Open(t.Context(), storage.Options{Node: regiontest.Node(t), Dir: t.TempDir()})
	must(t, err)
	defer service.Close()
	log, err := service.OpenLog(t.Context(), "t/n/persistent/resent", storage.LogOptions{Create: true})
	must(t, err)
	defer func() { must(t, log.Close(t.Context())) }()
	r := &replica{t: t, log: log}
	copyOf := func(region string, stamp int64, value string) storage.Entry {
		origin := storage.Origin{Region: region, Incarnation: 1}
		data := wire.FromParts(text(number(number(text(nil, 1, "producer"), 2, 1), 3, 1), 6, "k"), []byte(value))
		return storage.Entry{Origin: origin, Sequence: log.Sequences.Mark(origin) + 1, Time: stamp, Stamp: stamp, Count: 1, Data: data}
	}
	wantResent := func() {
		t.Helper()
		_, err := run(t.Context(), "topic", log, r.end(), false, keysPerRound)
		must(t, err)
		table := map[string]string{}
		r.read(r.newView(100), 0, table)
		if table["k"] != "resent" {
			t.Errorf("got %v", table)
		}
	}
	r.append(copyOf("a", 10, "resent"))
	r.append(copyOf("b", 30, "between"))
	repeat := copyOf("b", 50, "resent")
	markDuplicate(&repeat, 0)
	r.append(repeat)
	wantResent()
	r.append(copyOf("c", 40, "late"))
	wantResent()
}

func TestAResendWinsThoughItsOriginalWasCompactedAway(t *testing.T) {
	service, err := storage.Open(t.Context(), storage.Options{Node: regiontest.Node(t), Dir: t.TempDir()})
	must(t, err)
	defer service.Close()
	log, err := service.OpenLog(t.Context(), "t/n/persistent/resent", storage.LogOptions{Create: true})
	must(t, err)
	defer func() { must(t, log.Close(t.Context())) }()
	r := &replica{t: t, log: log}
	add := func(region string, stamp, repeats int64, writes ...write) {
		origin := storage.Origin{Region: region, Incarnation: 1}
		var payload []byte
		for _, w := range writes {
			single := number(text(nil, 2, w.key), 3, len(w.value))
			payload = append(append(append(payload, 0, 0, 0, byte(len(single))), single...), w.value...)
		}
		data := wire.FromParts(number(number(number(text(nil, 1, "producer"), 2, 1), 3, 1), 11, len(writes)), payload)
		e := storage.Entry{Origin: origin, Sequence: log.Sequences.Mark(origin) + 1, Time: stamp, Stamp: stamp, Count: int32(len(writes)), Data: data}
		if repeats >= 0 {
			markDuplicate(&e, repeats)
		}
		r.append(e)
	}
	want := func(want map[string]string) {
		t.Helper()
		_, err := run(t.Context(), "topic", log, r.end(), false, keysPerRound)
		must(t, err)
		got := map[string]string{}
		r.read(r.newView(100), 0, got)
		if !maps.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
	first, second := []write{{"k", "1"}, {"l", "1"}}, []write{{"k", "2"}, {"l", "2"}, {"m", "2"}}
	add("z", 10, -1, first...)
	add("z", 11, -1, second...)
	add("z", 12, -1, write{"k", "3"})
	add("c", 90, -1, write{"l", "4"})
	want(map[string]string{"k": "3", "l": "4", "m": "2"})
	add("b", 50, 2, write{"k", "3"})
	add("b", 51, 1, second...)
	want(map[string]string{"k": "2", "l": "4", "m": "2"})
	add("b", 51, 0, first...)
	want(map[string]string{"k": "1", "l": "4", "m": "2"})
}

// silent is the replicated state of a subscription whose other regions need not be told anything.
type silent struct {
	sync.Mutex
	acked storage.SequenceSet
}

func (*silent) CursorChanged()                 {}
func (*silent) Seeking(storage.GlobalPosition) {}
func (*silent) Encode(bool) []byte             { return []byte{0} }
func (s *silent) Acked() storage.SequenceSet   { return s.acked }

func TestASubscriptionThatMovesGetsNoValueOlderThanOneItHasAcked(t *testing.T) {
	service, err := storage.Open(t.Context(), storage.Options{Node: regiontest.Node(t), Dir: t.TempDir()})
	must(t, err)
	defer service.Close()
	log, err := service.OpenLog(t.Context(), "t/n/persistent/moved", storage.LogOptions{Create: true})
	must(t, err)
	defer func() { must(t, log.Close(t.Context())) }()
	r := &replica{t: t, log: log}
	add := func(region string, stamp int64, key string) {
		origin := storage.Origin{Region: region, Incarnation: 1}
		data := wire.FromParts(text(number(number(text(nil, 1, "producer"), 2, 1), 3, 1), 6, key), []byte(region))
		r.append(storage.Entry{Origin: origin, Sequence: log.Sequences.Mark(origin) + 1, Time: stamp, Stamp: stamp, Count: 1, Data: data})
	}
	add("b", 10, "older")
	add("b", 11, "only")
	add("b", 12, "older too")
	add("b", 40, "newer")
	for _, key := range []string{"older", "older too", "newer"} {
		add("a", 20, key)
	}
	cursor, err := log.NewReplicatedCursor(t.Context(), "moved", &silent{})
	must(t, err)
	cursor.ApplyRemoteAcks(storage.SequencesThrough(storage.MarkOf(storage.Origin{Region: "a", Incarnation: 1}, 3)))
	for _, maxKeys := range []int{1, 100} {
		view := r.newView(maxKeys).For(cursor)
		var got []int64
		for e, err := range entries(t.Context(), view, 0, 4) {
			must(t, err)
			if e.Kind == storage.Message {
				got = append(got, e.Index)
			}
		}
		if !slices.Equal(got, []int64{1, 3}) || view.Footprint() == 0 {
			t.Errorf("got the entries %v, and a footprint of %d", got, view.Footprint())
		}
	}
}

func drawOpenEntry(t *rapid.T, serial *int) written {
	for {
		if e := drawEntry(t, serial); !e.unopened {
			return e
		}
	}
}
