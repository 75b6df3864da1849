package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

func messageOf(t fataler, m *pb.Metadata, payload []byte) []byte {
	metadata := marshal(t, m)
	return AppendChecksummed(nil, slices.Concat(binary.BigEndian.AppendUint32(nil, uint32(len(metadata))), metadata, payload))
}

func drawMetadata(t *rapid.T) *pb.Metadata {
	text := rapid.String()
	m := &pb.Metadata{
		Producer: some(t, text), Sequence: some(t, u64), PublishTime: some(t, i64),
		Properties:     []*pb.Property{{Key: some(t, text), Value: some(t, text)}},
		ReplicatedFrom: maybe(t, text), ReplicateTo: rapid.SliceOfN(text, 0, 3).Draw(t, "regions"),
		BatchSize: maybe(t, rapid.Int32Range(1, MaxBatch)), DeliverAt: maybe(t, i64), Marker: maybe(t, rapid.Int32()),
		Chunk: maybe(t, rapid.Int32()), Chunks: maybe(t, rapid.Int32()),
	}
	m.ProtoReflect().SetUnknown([]byte{8 << 3, 3}) // the compression, which we do not read
	return m
}

func TestScanMetadataAgreesWithGeneratedCode(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := drawMetadata(t)
		got, err := ScanMetadata(messageOf(t, m, []byte("payload")))
		if err != nil || string(got.Producer) != m.GetProducer() || got.PublishTime != m.GetPublishTime() ||
			got.DeliverAt != m.GetDeliverAt() || got.Count != max(1, m.GetBatchSize()) || got.Batched != (m.BatchSize != nil) ||
			got.Marker != (m.Marker != nil) || got.Chunk != m.GetChunk() || got.Chunks != m.GetChunks() ||
			!slices.Equal(got.ReplicateTo, m.ReplicateTo) {
			t.Fatalf("got %+v, %v; want %v", got, err, m)
		}
	})
}

func TestScanMetadataRefusesWhatNoConsumerCouldRead(t *testing.T) {
	batchOf := func(n int32) []byte {
		return messageOf(t, &pb.Metadata{Producer: new(""), Sequence: new(uint64(0)), PublishTime: new(int64(0)), BatchSize: &n}, nil)
	}
	if _, err := ScanMetadata(batchOf(1)); err != nil {
		t.Fatal(err)
	}
	for name, message := range map[string][]byte{
		"nothing":            nil,
		"no required fields": messageOf(t, &pb.Metadata{}, nil),
		"an empty batch":     batchOf(0),
		"a size too large":   AppendChecksummed(nil, []byte{0xff, 0xff, 0xff, 0xff, 1}),
		"broken metadata":    AppendChecksummed(nil, []byte{0, 0, 0, 1, 0xff}),
	} {
		if _, err := ScanMetadata(message); !errors.Is(err, ErrMalformed) {
			t.Errorf("%s: %v", name, err)
		}
	}
	if _, err := ScanMetadata(batchOf(MaxBatch + 1)); !errors.Is(err, ErrTooLarge) {
		t.Errorf("an absurd batch: got %v", err)
	}
}

func TestChecksumIsCRC32C(t *testing.T) {
	if got := AppendChecksummed(nil, []byte("123456789"))[:6]; !bytes.Equal(got, []byte{0x0e, 0x01, 0xe3, 0x06, 0x92, 0x83}) {
		t.Errorf("got %x", got)
	}
}

func TestAppendReplicatedChangesOneField(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want, payload := drawMetadata(t), rapid.SliceOf(rapid.Byte()).Draw(t, "payload")
		out, err := AppendReplicated([]byte("before"), messageOf(t, want, payload), "eu")
		message, kept := bytes.CutPrefix(out, []byte("before"))
		if err != nil || !kept || Verify(message) != nil {
			t.Fatalf("got %x, %v", out, err)
		}
		metadata, gotPayload, err := Parts(message)
		var got pb.Metadata
		want.ReplicatedFrom = new("eu")
		if err != nil || proto.Unmarshal(metadata, &got) != nil || !proto.Equal(&got, want) ||
			len(metadata) != proto.Size(want) || !bytes.Equal(gotPayload, payload) {
			t.Fatalf("got %v and %x, %v", &got, gotPayload, err)
		}
	})
}

func TestAppendReplicatedDoesNotLaunderDamage(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		message := messageOf(t, drawMetadata(t), []byte("payload"))
		message[rapid.IntRange(0, len(message)-1).Draw(t, "at")] ^= rapid.ByteMin(1).Draw(t, "bits")
		if out, err := AppendReplicated(nil, message, "eu"); err == nil || len(out) > 0 {
			t.Fatalf("got %x, %v", out, err)
		}
	})
}

// A C++ consumer that cannot parse a message's metadata reconnects for ever, and never gets past it.
func TestUnreadableNestedMetadataIsRefused(t *testing.T) {
	const required, pair = "\x0a\x01p\x10\x01\x18\x01", "\x0a\x01k\x12\x01v"
	for nested, sound := range map[string]bool{
		"\x22\x06" + pair: true, "\x6a\x0e" + pair + "\x1a\x06" + pair: true,
		"\x22\x02\xff\xff": false, "\x22\x03\x0a\x01k": false, "\x6a\x08" + pair + "\x1a\x00": false,
	} {
		bare := append([]byte{0, 0, 0, byte(len(required + nested))}, required+nested...)
		if _, err := ScanMetadata(AppendChecksummed(nil, bare)); (err == nil) != sound {
			t.Errorf("%q: %v", nested, err)
		}
	}
}
