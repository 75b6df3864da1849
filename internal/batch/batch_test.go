package batch

import (
	"bytes"
	"compress/zlib"
	"context"
	"encoding/binary"
	"errors"
	"maps"
	"reflect"
	"runtime"
	"testing"

	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/internal/wire"
)

var codecs = []Compression{None, LZ4, Zlib, Zstd, Snappy}

func frame(payloads ...[]byte) (plain []byte) {
	for i, payload := range payloads {
		m := encoder(nil).text(singleKey, string(rune('a'+i))).number(singleSize, uint64(len(payload)))
		plain = append(append(binary.BigEndian.AppendUint32(plain, uint32(len(m))), m...), payload...)
	}
	return plain
}

func entry(codec Compression, count, plainSize int, packed []byte) []byte {
	m := encoder(nil).text(entryProducer, "p").number(entrySequence, 0).number(entryPublishTime, 1)
	m = m.number(entryCompression, uint64(codec)).number(entryPlainSize, uint64(plainSize)).number(entryCount, uint64(count))
	return wire.FromParts(m, packed)
}

func pack(t rapid.TB, codec Compression, plain []byte) []byte {
	packed, err := codec.compress(plain)
	if err != nil {
		t.Fatal(err)
	}
	return packed
}

func open(t rapid.TB, stored []byte) *Batch {
	b, err := Open(context.Background(), stored)
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func TestRetainedMessagesKeepTheirIndexes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		codec := rapid.SampledFrom(codecs).Draw(t, "codec")
		payloads := rapid.SliceOfN(rapid.SliceOf(rapid.Byte()), 1, 20).Draw(t, "payloads")
		keep := rapid.SliceOfN(rapid.Bool(), len(payloads), len(payloads)).Draw(t, "keep")
		plain := frame(payloads...)
		before := open(t, entry(codec, len(payloads), len(plain), pack(t, codec, plain)))
		stored, err := before.Retain(func(i int) bool { return keep[i] })
		before.Close()
		if err = errors.Join(err, wire.Verify(stored)); err != nil {
			t.Fatal(err)
		}
		after := open(t, stored)
		defer after.Close()
		seen := 0
		for i, m := range after.Messages() {
			if m.CompactedOut == keep[i] || keep[i] && (!bytes.Equal(m.Payload, payloads[i]) || m.Key[0] != byte('a'+i)) {
				t.Fatalf("message %d is %+v", i, m)
			}
			seen++
		}
		if seen != len(payloads) || after.Compression != codec {
			t.Fatalf("%d messages in %v", seen, after.Compression)
		}
	})
}

func TestAZlibStreamThatIsFlushedAndNeverEndedOpens(t *testing.T) {
	plain := frame(bytes.Repeat([]byte("java "), 20_000))
	var packed bytes.Buffer
	w := zlib.NewWriter(&packed)
	if _, err := w.Write(plain); errors.Join(err, w.Flush()) != nil {
		t.Fatal("compressing failed")
	}
	b := open(t, entry(Zlib, 1, len(plain), packed.Bytes()))
	defer b.Close()
	if !bytes.Equal(b.Plain, plain) {
		t.Fatal("it opened as something else")
	}
}

func TestFalseClaimsAreRefusedCheaply(t *testing.T) {
	small, huge := frame([]byte("x")), make([]byte, 16<<20)
	cases := map[string][]byte{
		"a huge count":     entry(None, wire.MaxBatch, len(small), small),
		"an absurd count":  entry(None, 1<<31-1, len(small), small),
		"a cut message":    entry(None, 1, len(small), small[:len(small)-1]),
		"an unknown codec": entry(9, 1, len(small), small),
	}
	for _, codec := range codecs[1:] {
		cases[codec.String()+" that inflates beyond its claim"] = entry(codec, 1, 100, pack(t, codec, huge))
		cases[codec.String()+" that claims too much"] = entry(codec, 1, 1<<31, pack(t, codec, small))
		cases[codec.String()+" that falls short"] = entry(codec, 1, 100, pack(t, codec, small))
	}
	for name, stored := range cases {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := Open(t.Context(), stored)
		runtime.ReadMemStats(&after)
		if spent := after.TotalAlloc - before.TotalAlloc; !errors.Is(err, ErrUnreadable) || spent > 2<<20 {
			t.Errorf("%s: %v, after allocating %d bytes", name, err, spent)
		}
	}
	all := budget.Load()
	if !all.TryAcquire(all.size) {
		t.Fatal("a refused entry kept its room")
	}
	all.Release(all.size)
}

func TestCallersShareOneBudget(t *testing.T) {
	plain := frame(make([]byte, MaxSize-100))
	stored := entry(LZ4, 1, len(plain), pack(t, LZ4, plain))
	first := open(t, stored)
	if budget.Load().TryAcquire(codecState) {
		t.Fatal("there is room beside the largest entry")
	}
	second := make(chan error)
	go func() {
		b, err := Open(t.Context(), stored)
		if err == nil {
			b.Close()
		}
		second <- err
	}()
	first.Close()
	if err := <-second; err != nil {
		t.Fatal(err)
	}
}

func TestDamagedEntriesNeverPanic(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		codec := rapid.SampledFrom(codecs).Draw(t, "codec")
		plain := frame([]byte("one"), []byte("two two two two"), nil)
		stored := entry(codec, 3, len(plain), pack(t, codec, plain))
		for range 3 {
			stored[rapid.IntRange(0, len(stored)-1).Draw(t, "at")] = rapid.Byte().Draw(t, "value")
		}
		b, err := Open(context.Background(), stored)
		if err == nil {
			b.Close()
		} else if !errors.Is(err, ErrUnreadable) && !errors.Is(err, ErrOpaque) {
			t.Fatal(err)
		}
	})
}

func TestADraftReadsBack(t *testing.T) {
	d := Draft{Producer: "p", Sequence: 7, PublishTime: 1, EventTime: 2, Key: new(""), Properties: map[string]string{"a": "b"}, Payload: []byte("hello")}
	for _, d.Compression = range codecs {
		stored, err := d.Encode()
		if _, scanned := wire.ScanMetadata(stored); errors.Join(err, scanned) != nil {
			t.Fatal(err, scanned)
		}
		b := open(t, stored)
		for _, m := range b.Messages() {
			if m.Key == nil || m.Sequence != 7 || m.EventTime != 2 || string(m.Payload) != "hello" || !maps.Equal(maps.Collect(m.Properties()), d.Properties) {
				t.Errorf("%v: %+v", d.Compression, m)
			}
		}
		b.Close()
	}

	d.Encrypted = &EncryptedPayload{PlainSize: 3, Encryption: Encryption{Param: []byte{1}, Keys: []EncryptionKey{{"k", []byte{2}, map[string]string{"v": "1"}}}}}
	stored, _ := d.Encode()
	h, _ := ReadHeader(stored)
	if _, err := Open(t.Context(), stored); !errors.Is(err, ErrOpaque) || !reflect.DeepEqual(h.Encryption(), d.Encrypted.Encryption) {
		t.Errorf("%v, %+v", err, h.Encryption())
	}
}
