package wire

import (
	"bytes"
	"slices"
	"testing"
	"testing/iotest"

	"google.golang.org/protobuf/proto"

	"github.com/geminga-mq/geminga/internal/fuzztest"
	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// However a stream is cut into reads, it holds the same frames.
func FuzzReader(f *testing.F) {
	f.Add(AppendFrame(AppendFrame(nil, pb.Kind_PING, nil, nil), pb.Kind_SEND, &pb.Send{Producer: new(uint64(1))}, []byte("message")))
	f.Add([]byte("\x03\xff\xff\xff and no more"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		fuzztest.CheckAllocations(t, len(stream), func() {
			whole, bytewise := NewReader(bytes.NewReader(stream), 64<<20), NewReader(iotest.OneByteReader(bytes.NewReader(stream)), 64<<20)
			for {
				a, errA := whole.Next()
				b, errB := bytewise.Next()
				if (errA == nil) != (errB == nil) || a.Kind != b.Kind || !bytes.Equal(a.Body, b.Body) || !bytes.Equal(a.Message, b.Message) {
					t.Fatalf("read %+v, %v at once, and %+v, %v by the byte", a, errA, b, errB)
				}
				if errA != nil {
					return
				}
			}
		})
	})
}

func FuzzHotCommands(f *testing.F) {
	one := new(uint64(1))
	f.Add(marshal(f, &pb.Send{Producer: one, Sequence: one, HighestSequence: one, TransactionLow: one}))
	f.Add(marshal(f, &pb.Ack{Consumer: one, Request: one, Ids: []*pb.ID{{Ledger: new(int64(1)), Entry: new(int64(-1)), Remaining: []uint64{5, 0}}}}))
	f.Add([]byte("\x1a\x08\x08\x01\x10\x01\x2a\x02\x01\x02")) // a packed mask
	f.Fuzz(func(t *testing.T, body []byte) {
		var send pb.Send
		failed := proto.Unmarshal(body, &send) != nil
		want := Send{send.GetProducer(), send.GetSequence(), send.GetHighestSequence(), send.TransactionLow != nil || send.TransactionHigh != nil}
		if got, err := ParseSend(body); (err != nil) != failed || !failed && got != want {
			t.Fatalf("SEND is %+v, %v; the generated code reads %v", got, err, &send)
		}

		var flow pb.Flow
		failed = proto.Unmarshal(body, &flow) != nil
		if got, err := ParseFlow(body); (err != nil) != failed || !failed && got != (Flow{flow.GetConsumer(), flow.GetPermits()}) {
			t.Fatalf("FLOW is %+v, %v; the generated code reads %v", got, err, &flow)
		}

		var ack pb.Ack
		failed = proto.Unmarshal(body, &ack) != nil || slices.ContainsFunc(ack.Ids, func(id *pb.ID) bool {
			return id.Ledger == nil || id.Entry == nil || len(id.Remaining) > MaxBatch/64
		})
		var got Ack
		_, ok := fuzztest.Decode(t, body, func(body []byte) (any, error) { return nil, got.Parse(body) })
		same := got.Consumer == ack.GetConsumer() && got.Cumulative == ack.GetCumulative() && got.Request == ack.GetRequest() &&
			got.WantsReceipt == (ack.Request != nil) && slices.EqualFunc(got.IDs, ack.Ids, func(a ID, b *pb.ID) bool {
			return a.Ledger == b.GetLedger() && a.Entry == b.GetEntry() && slices.Equal(a.Remaining, b.Remaining)
		})
		if ok == failed || ok && !same {
			t.Fatalf("ACK is %+v, accepted: %v; the generated code reads %v", got, ok, &ack)
		}
	})
}

// Metadata that the broker takes is the same to a client, and survives what the broker does to it.
func FuzzMetadata(f *testing.F) {
	f.Add(marshal(f, &pb.Metadata{
		Producer: new("p"), Sequence: new(uint64(1)), PublishTime: new(int64(1)), BatchSize: new(int32(2)), DeliverAt: new(int64(9)),
		Properties: []*pb.Property{{Key: new("k"), Value: new("v")}}, ReplicateTo: []string{"eu"}, ReplicatedFrom: new("us"), Chunks: new(int32(2)),
	}))
	f.Add([]byte("\x0a\x00\x10\x01\x18\x01\x32\x04a2V5\x88\x01\x01\x82\x01\x0812345678")) // a key in base64, and a schema version
	f.Fuzz(func(t *testing.T, metadata []byte) {
		message := FromParts(metadata, []byte("payload"))
		got, ok := fuzztest.Decode(t, message, ScanMetadata)
		key := RoutingKey(message)
		if !ok {
			return
		}
		var want pb.Metadata
		if err := proto.Unmarshal(metadata, &want); err != nil || string(got.Producer) != want.GetProducer() ||
			got.PublishTime != want.GetPublishTime() || got.DeliverAt != want.GetDeliverAt() || DeliverAt(message) != got.DeliverAt ||
			got.Batched != (want.BatchSize != nil) || got.Count != max(1, want.GetBatchSize()) || got.Marker != (want.Marker != nil) ||
			got.Chunk != want.GetChunk() || got.Chunks != want.GetChunks() || !slices.Equal(got.ReplicateTo, want.ReplicateTo) {
			t.Fatalf("got %+v; the generated code reads %v, %v", got, &want, err)
		}
		copied, err := AppendReplicated(nil, WithSchemaVersion(message, 7), "eu")
		if err != nil || Verify(copied) != nil {
			t.Fatalf("it cannot be copied: %v", err)
		}
		_, versioned := SchemaVersion(message)
		version, _ := SchemaVersion(copied)
		metadata, payload, _ := Parts(copied)
		if proto.Unmarshal(metadata, &want) != nil || want.GetReplicatedFrom() != "eu" || string(payload) != "payload" ||
			versioned != (version == 7) || !bytes.Equal(RoutingKey(copied), key) {
			t.Fatalf("its copy is %q", copied)
		}
	})
}
