package compaction

import (
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/cluster/regiontest"
	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// write is a message as its consumer sees it. No key is "", and so is the value of a tombstone.
type write struct{ key, value string }

// written is an entry, with what a consumer that can open any would find in it.
type written struct {
	data   []byte
	writes []write
	// unopened says that the broker cannot see its keys, and encrypted that it sees only the key.
	unopened, encrypted bool
}

func number(dst []byte, field protowire.Number, value int) []byte {
	return protowire.AppendVarint(protowire.AppendTag(dst, field, protowire.VarintType), uint64(value))
}

func text(dst []byte, field protowire.Number, value string) []byte {
	if value == "" {
		return dst
	}
	return protowire.AppendString(protowire.AppendTag(dst, field, protowire.BytesType), value)
}

func drawEntry(t *rapid.T, serial *int) written {
	var e written
	batched := rapid.Bool().Draw(t, "batched")
	for len(e.writes) == 0 || batched && rapid.Bool().Draw(t, "more") {
		w := write{key: rapid.SampledFrom([]string{"", "a", "b", "c", "d", "e"}).Draw(t, "key")}
		*serial++
		if w.key == "" || rapid.IntRange(0, 2).Draw(t, "live") > 0 {
			w.value = fmt.Sprint(*serial)
		}
		e.writes = append(e.writes, w)
	}
	metadata := number(number(text(nil, 1, "producer"), 2, 1), 3, 1)
	var payload []byte
	if batched {
		metadata = number(metadata, 11, len(e.writes))
		for _, w := range e.writes {
			single := number(text(nil, 2, w.key), 3, len(w.value))
			payload = append(append(binary.BigEndian.AppendUint32(payload, uint32(len(single))), single...), w.value...)
		}
	} else {
		metadata, payload = text(metadata, 6, e.writes[0].key), []byte(e.writes[0].value)
	}
	switch rapid.IntRange(0, 14).Draw(t, "kind") {
	case 12:
		e.encrypted = !batched && e.writes[0].key != ""
		metadata, e.unopened = text(metadata, 13, "encrypted"), !e.encrypted
	case 13:
		metadata, e.unopened = number(metadata, 27, 2), true // a chunk
	case 14:
		metadata, e.unopened = number(number(metadata, 8, int(batch.Zstd)), 9, 1<<30), true
	}
	e.data = wire.FromParts(metadata, payload)
	return e
}

func apply(table map[string]string, writes []write) {
	for _, w := range writes {
		if w.key == "" {
			table["keyless "+w.value] = w.value
		} else if w.value == "" {
			delete(table, w.key)
		} else {
			table[w.key] = w.value
		}
	}
}

func TestAReaderOfTheViewArrivesWhereAReaderOfTheLogDoes(t *testing.T) {
	ctx := t.Context()
	service, err := storage.Open(ctx, storage.Options{Node: regiontest.Node(t), Dir: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	defer service.Close()
	for seed := range 25 {
		check := func(err error) {
			t.Helper()
			if err != nil {
				t.Fatalf("seed %d: %v", seed, err)
			}
		}
		log, err := service.OpenLog(ctx, fmt.Sprint("t/n/persistent/", seed), storage.LogOptions{Create: true})
		check(err)
		serial := 0
		all := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) written { return drawEntry(t, &serial) }), 12, 20).Example(seed)
		want, stored, appender := map[string]string{}, make(chan error, len(all)), log.NewAppender()
		for _, e := range all {
			apply(want, e.writes)
			appender.Append(storage.Entry{Count: int32(len(e.writes)), Data: e.data}, func(_ storage.Position, err error) { stored <- err })
		}
		for range all {
			check(<-stored)
		}
		// The second run takes several rounds, since its table holds few keys.
		for i, end := range []int{len(all) / 2, len(all)} {
			_, err := run(ctx, "topic", log, int64(end), false, []int{100, 3}[i])
			check(err)
		}

		got, seen, unopened := map[string]string{}, map[string]bool{}, 0
		for e, err := range entries(ctx, log.Compacted(), 0, int64(len(all))) {
			check(err)
			original := all[e.Index]
			if original.unopened {
				unopened++
				if !slices.Equal(e.Data, original.data) {
					t.Fatalf("seed %d: entry %d has changed", seed, e.Index)
				}
				apply(got, original.writes)
				continue
			}
			if original.encrypted {
				if key := original.writes[0].key; seen[key] || !slices.Equal(e.Data, original.data) {
					t.Fatalf("seed %d: entry %d has changed, or its key has two values", seed, e.Index)
				}
				seen[original.writes[0].key] = true
				apply(got, original.writes)
				continue
			}
			b, err := batch.Open(ctx, e.Data)
			check(err)
			for i, m := range b.Messages() {
				w := write{string(m.Key), string(m.Payload)}
				if m.CompactedOut != (e.Surviving != nil && e.Surviving[0]&(1<<i) == 0) {
					t.Fatalf("seed %d: message %d of entry %d does not match its mask", seed, i, e.Index)
				} else if m.CompactedOut {
					continue
				}
				if w != original.writes[i] || w.key != "" && (seen[w.key] || w.value == "" && unopened == 0) {
					t.Fatalf("seed %d: message %d of entry %d is %v", seed, i, e.Index, w)
				}
				seen[w.key] = true
				apply(got, []write{w})
			}
			b.Close()
		}
		if !maps.Equal(got, want) || unopened != len(slices.DeleteFunc(all, func(e written) bool { return !e.unopened })) {
			t.Fatalf("seed %d: got %v and %d sealed entries, want %v", seed, got, unopened, want)
		}
		check(log.Close(ctx))
	}
}
