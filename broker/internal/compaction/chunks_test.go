package compaction

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

func chunksOf(uuid string, count int, w write) (chunks []storage.Entry) {
	for i := range count {
		metadata := text(number(number(text(nil, 1, "producer"), 2, 1), 3, 1), 6, w.key)
		metadata = number(number(text(metadata, 26, uuid), 27, count), 29, i)
		chunks = append(chunks, storage.Entry{Producer: "producer", ProducerFirst: 1, Count: 1, Data: wire.FromParts(metadata, []byte(w.value))})
	}
	return chunks
}

func TestRegionsAgreeOnKeysOfChunkedMessages(t *testing.T) {
	t.Parallel()
	agreeOnRandomWrites(t, 10, func(random *rand.Rand, step int) []storage.Entry {
		w := write{fmt.Sprint("k", random.IntN(3)), fmt.Sprint(step)}
		if random.IntN(2) == 0 {
			return chunksOf(w.value, 2+random.IntN(2), w)
		}
		return []storage.Entry{batchOf(w.value, 0, write{w.key, []string{"", w.value}[random.IntN(2)]})}
	})
}

func TestRegionsAgreeOnKeysOfChunkedMessagesThatWereResent(t *testing.T) {
	t.Parallel()
	var sent [][]storage.Entry
	agreeOnRandomWrites(t, 16, func(random *rand.Rand, step int) []storage.Entry {
		w := write{fmt.Sprint("k", random.IntN(2)), fmt.Sprint(step)}
		sent = append(sent[:step], chunksOf(w.value, 2+random.IntN(2), w))
		if random.IntN(3) == 0 {
			sent[step] = []storage.Entry{batchOf(w.value, 0, w)}
		}
		// A region stores only the chunks that it lacks.
		return sent[max(step-random.IntN(3), 0)]
	})
}

func TestAMessageWinsItsKeyBackWhenOnlyItsLastChunkIsResent(t *testing.T) {
	t.Parallel()
	replicas := threeRegions(t)(t, 0)
	first, second, chunks := replicas[0], replicas[1], chunksOf("uuid", 3, write{"k", "a"})
	for _, r := range replicas {
		r.originals = map[string]int64{}
	}
	compact := func(r *replica) {
		_, err := run(t.Context(), "topic", r.log, r.end(), false, keysPerRound)
		must(t, err)
	}
	for i, e := range append(slices.Clone(chunks), batchOf("x", 0, write{"k", "x"})) {
		e.Time = int64(1 + i)
		first.append(e)
	}
	open := &follower{view: first.newView(100), table: map[string]string{}}
	open.advance(first, 100)
	compact(first)
	if got := first.shown(); got != "x" {
		t.Errorf("before the resend, a consumer gets %q", got)
	}
	second.copyFrom(first, 2)
	second.append(chunks[2])
	level(replicas)
	open.advance(first, 100)
	if open.table["k"] != "a" {
		t.Errorf("an open view has %v", open.table)
	}
	for _, r := range replicas {
		compact(r)
		if got := r.shown(); got != "a0 a1 a2" {
			t.Errorf("a consumer in %s gets %q", r.name, got)
		}
	}

	first.append(batchOf("y", 0, write{"k", "y"}))
	compact(first)
	level(replicas)
	compact(first)
	if info, _ := first.log.Compactor.Info(); info.Entries != 1 || first.log.Compactor.KeepsUnstable() {
		t.Errorf("once no resend can come, the compacted ledger has %d entries", info.Entries)
	}
}

// shown lists what a new consumer is sent, with the numbers of chunks.
func (r *replica) shown() string {
	var all []string
	for e, err := range entries(r.t.Context(), r.newView(100), 0, r.end()) {
		must(r.t, err)
		if h, _ := batch.ReadHeader(e.Data); e.Kind == storage.Message && h.Chunks > 1 {
			for _, data := range append(slices.Clone(e.EarlierChunks), e.Data) {
				h, _ = batch.ReadHeader(data)
				all = append(all, fmt.Sprintf("%s%d", h.Payload, h.Chunk))
			}
		} else if e.Kind == storage.Message {
			all = append(all, string(h.Producer))
		}
	}
	return strings.Join(all, " ")
}

// copyOf returns an entry as a copy from a region.
func (r *replica) copyOf(region string, stamp int64, e storage.Entry) storage.Entry {
	e.Origin, e.Time, e.Stamp = storage.Origin{Region: region, Incarnation: 1}, stamp, stamp
	e.Sequence = r.log.Sequences.Mark(e.Origin) + 1
	return e
}

func TestChunksSurviveOrGoTogetherWhereverARoundEnds(t *testing.T) {
	t.Parallel()
	open, topics := threeRegions(t), 0
	a, b := chunksOf("uuid", 3, write{"k", "a"}), chunksOf("uuid", 3, write{"k", "b"})
	x := []storage.Entry{batchOf("x", 0, write{"k", "x"})}
	for name, c := range map[string]struct {
		log  []storage.Entry
		want string
	}{
		"replaced":             {slices.Concat(a, x), "x"},
		"replacing":            {slices.Concat(x, a), "a0 a1 a2"},
		"around another":       {slices.Concat(a[:2], x, a[2:]), "a0 a1 a2"},
		"with its uuid reused": {slices.Concat(a, b), "b0 b1 b2"},
		"incomplete":           {slices.Concat(a, x, b[:2]), "x b0 b1"},
		"without a beginning":  {slices.Concat(x, a[1:]), "x a1 a2"},
		"resent":               {slices.Concat(a, x, a), "a0 a1 a2"},
		"resent in part":       {slices.Concat(a[:2], x, a), "a0 a1 a2"},
	} {
		for end := 1; end < len(c.log); end += 2 {
			topics++
			r := open(t, topics)[0]
			r.originals = map[string]int64{}
			for i, e := range c.log {
				r.append(r.copyOf("z", int64(1+i), e))
			}
			for _, end := range []int{end, len(c.log)} {
				_, err := run(t.Context(), "topic", r.log, int64(end), false, keysPerRound)
				must(t, err)
			}
			if got := r.shown(); got != c.want {
				t.Errorf("a message that is %s, with a round that ends at %d: got %q, want %q", name, end, got, c.want)
			}
		}
	}
}

func TestAConsumerGetsNoChunkOfAnOlderValue(t *testing.T) {
	t.Parallel()
	r := threeRegions(t)(t, 0)[0]
	r.append(r.copyOf("y", 20, batchOf("x", 0, write{"k", "x"})))
	for i, e := range slices.Concat(chunksOf("old", 2, write{"k", "a"}), chunksOf("new", 2, write{"k", "b"})) {
		r.append(r.copyOf("z", int64(7*i+1), e))
	}
	if got := r.shown(); got != "x b0 b1" {
		t.Errorf("got %q", got)
	}
}
