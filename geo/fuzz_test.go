package geo

import (
	"bytes"
	"slices"
	"testing"

	"github.com/klauspost/compress/s2"
)

// Two messages in a row give only datagrams of the size that they state, and leave no memory counted.
func FuzzEnvelope(f *testing.F) {
	e := envelope{kind: kindChunk, bootID: 1, number: 1, size: 9, from: Address{Region: "eu", Node: "n"}, to: "us", service: "offer"}
	first := e.encode([]byte("four"))
	e.kind, e.offset = kindCompressedChunk, 4
	f.Add(first, e.encode(s2.Encode(nil, []byte(" more"))))
	f.Add(first, e.encode([]byte("\xff\xff\xff\xff\x0f")))
	packet := envelope{kind: kindPacket, bootID: 1, number: 1}
	part := fragment{datagram: &datagram{service: "offer", id: 1, size: 9, parts: [][]byte{[]byte("four more")}}, length: 4}
	f.Add(packet.encode(part.appendTo(appendPacketHeader(nil, 0))), packet.encode(fragment{part.datagram, 4, 5}.appendTo(appendPacketHeader(nil, 1))))
	f.Add(ack{stream: 1, taken: 2, outOfOrder: true}.encode(), first)
	f.Fuzz(func(t *testing.T, first, second []byte) {
		a := assembler{memory: new(assemblyMemory)}
		for _, data := range [][]byte{slices.Clone(first), slices.Clone(second)} {
			if len(data) >= 5 {
				checksummed(data) // which the search would never find
			}
			e, body, err := parseEnvelope(data)
			if err != nil {
				continue
			}
			parseNodeHealth(body)
			parseAck(data)
			if !bytes.Equal(e.encode(body), data) {
				t.Fatalf("%+v is not what was sent", e)
			}
			if e.size > 1<<20 {
				continue // such a claim is charged to the limit, and would only slow the search
			}
			isPacket := e.kind == kindPacket || e.kind == kindCompressedPacket
			a.deliver = func(_ string, payload []byte) {
				if !isPacket && len(payload) != e.size {
					t.Fatalf("%+v gave %d bytes", e, len(payload))
				}
			}
			if isPacket {
				_ = a.addPacket(e, body, func(ack) {})
			} else {
				_ = a.addChunk(e, body)
			}
		}
		a.dropAll()
		if held := a.memory.used.Load(); held != 0 {
			t.Fatalf("%d bytes are still counted", held)
		}
	})
}
