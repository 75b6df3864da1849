package broker_test

import (
	"strings"
	"testing"

	"github.com/coder/websocket/wsjson"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// unopened reads the frame of an entry that the socket could not open.
func (s *socket) unopened(why, stored string) frame {
	s.t.Helper()
	var f struct {
		frame
		Error         string
		StoredPayload []byte
	}
	check(s.t, wsjson.Read(s.ctx, s.conn, &f))
	if !strings.Contains(f.Error, why) || f.Payload != nil || string(f.StoredPayload) != stored {
		s.t.Fatalf("got %+v, want an error with %q", f, why)
	}
	return f.frame
}

func TestASocketIsToldOfEachEntryThatItCannotOpen(t *testing.T) {
	r := startRegion(t)
	c := r.raw()
	c.produce("t", "p")
	inflatingTo := func(size uint64) *pb.Metadata {
		const compression, zlib, plainSize = 8 << 3, 2, 9 << 3
		metadata := &pb.Metadata{}
		metadata.ProtoReflect().SetUnknown(protowire.AppendVarint([]byte{compression, zlib, plainSize}, size))
		return metadata
	}
	c.write(
		sendWith(0, "garbled", inflatingTo(100)),
		sendWith(1, "huge", inflatingTo(33<<20)),
		sendWith(2, "tail", &pb.Metadata{Chunks: new(int32(2)), Chunk: new(int32(1))}),
		sendOf(3, "sound"),
	)
	for sequence := range uint64(4) {
		c.receipt(sequence)
	}
	read := func(s *socket) []frame {
		return []frame{s.unopened("cannot be opened", "garbled"), s.unopened("inflate beyond", "huge"), s.unopened("chunks", ""), s.expect("sound")[0]}
	}

	s := r.socket("consumer", "t/s?subscriptionInitialPosition=Earliest")
	frames := read(s)
	s.ack(frames[3])
	r.awaitBacklog("t", 3)
	s.ack(frames[:3]...)
	r.awaitBacklog("t", 0)

	read(r.socket("reader", "t?messageId=earliest"))
	r.socket("reader", "t?messageId="+frames[2].MessageID).expect("sound")

	s = r.socket("consumer", "t/letters?subscriptionInitialPosition=Earliest&subscriptionType=Shared&maxRedeliverCount=1&negativeAckRedeliveryDelay=1&deadLetterTopic=dead")
	s.send(fields{"type": "negativeAcknowledge", "messageId": read(s)[0].MessageID})
	s.send(fields{"type": "negativeAcknowledge", "messageId": s.unopened("cannot be opened", "garbled").MessageID})
	r.socket("reader", "dead?messageId=earliest").unopened("cannot be opened", "garbled")
}
