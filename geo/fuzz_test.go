package geo

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"github.com/klauspost/compress/s2"
)

// Two messages in a row give only datagrams of the size that they state, and leave the count of bytes right.
func FuzzEnvelope(f *testing.F) {
	e := envelope{kind: kindChunk, bootID: 1, number: 1, size: 9, from: Address{Region: "eu", Node: "n"}, to: "us", service: "offer"}
	first := e.encode([]byte("four"))
	e.kind, e.offset = kindCompressedChunk, 4
	f.Add(first, e.encode(s2.Encode(nil, []byte(" more"))))
	f.Add(first, e.encode([]byte("\xff\xff\xff\xff\x0f")))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		a := assembler{limit: maxDatagram}
		s := a.sender(Address{}, time.Now())
		for _, data := range [][]byte{slices.Clone(first), slices.Clone(second)} {
			if len(data) >= 5 {
				checksummed(data) // which the search would never find
			}
			e, body, err := parseEnvelope(data)
			if err != nil {
				continue
			}
			parseNodeHealth(body)
			if !bytes.Equal(e.encode(body), data) {
				t.Fatalf("%+v is not what was sent", e)
			}
			if e.size > 1<<20 {
				continue // such a claim is charged to the limit, and would only slow the search
			}
			if datagram, _ := a.add(s, e, body); datagram != nil && len(datagram) != e.size || a.assembling != s.size {
				t.Fatalf("%+v gave %d bytes, and %d are counted for %d", e, len(datagram), a.assembling, s.size)
			}
		}
	})
}
