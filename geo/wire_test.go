package geo

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"testing"
	"time"

	"pgregory.net/rapid"
)

// noise does not compress, and differs by seed.
func noise(seed, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(data)
	return data
}

func TestLostAndLateChunksNeverCorruptOrReorder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c := chunker{size: chunkSize}
		var payloads, messages [][]byte
		for i := range rapid.IntRange(1, 5).Draw(t, "datagrams") {
			payload := noise(i, rapid.SampledFrom([]int{0, 1, chunkSize, chunkSize + 1, 3*chunkSize - 7}).Draw(t, "size"))
			if rapid.Bool().Draw(t, "compressible") {
				clear(payload[len(payload)/5:])
			}
			payloads = append(payloads, payload)
			at := rapid.IntRange(0, len(payload)).Draw(t, "cut")
			_ = c.split(envelope{bootID: 7, number: uint64(i + 1)}, [][]byte{payload[:at], nil, payload[at:]}, func(m []byte) error {
				messages = append(messages, bytes.Clone(m))
				return nil
			})
		}
		faulty := rapid.Bool().Draw(t, "faulty")

		var a assembler
		var last, delivered uint64
		for i, m := range messages {
			if faulty && rapid.IntRange(0, 3).Draw(t, "fault") == 0 {
				m = rapid.SampledFrom(messages[:i+1]).Draw(t, "in its place")
			}
			e, body, err := parseEnvelope(m)
			if err != nil {
				t.Fatal(err)
			}
			if got, _ := a.add(a.sender(e.from, time.Unix(0, 0)), e, body); got != nil {
				if e.number <= last || !bytes.Equal(got, payloads[e.number-1]) {
					t.Fatalf("datagram %d is wrong, or came after %d", e.number, last)
				}
				last = e.number
				delivered++
				if len(got) > chunkSize {
					clear(got)
					a.recycle(got)
				}
			}
		}
		if !faulty && delivered != uint64(len(payloads)) {
			t.Fatalf("%d of %d arrived", delivered, len(payloads))
		}
		a.expire(time.Unix(60, 0))
		if a.assembling != 0 || len(a.senders) != 0 {
			t.Fatalf("%d bytes are still held", a.assembling)
		}
	})
}

func TestDamagedMessagesAreRefused(t *testing.T) {
	var message []byte
	_ = (&chunker{size: chunkSize}).split(envelope{number: 1, from: Address{"r", "n"}, to: "q", service: "s"}, [][]byte{make([]byte, 4096)}, func(m []byte) error {
		message = m
		return nil
	})
	if len(message) > 100 {
		t.Fatalf("4 KiB of zeros took %d bytes", len(message))
	}
	rapid.Check(t, func(t *rapid.T) {
		m := bytes.Clone(message)
		m[rapid.IntRange(0, len(m)-1).Draw(t, "at")] = rapid.Byte().Draw(t, "byte")
		m = m[:len(m)-rapid.IntRange(0, len(m)).Draw(t, "cut")]
		if _, _, err := parseEnvelope(m); err == nil && !bytes.Equal(m, message) {
			t.Fatal("the damage went unnoticed")
		}
		// A faulty sender puts a good checksum on bad content.
		if len(m) >= 5 {
			binary.BigEndian.PutUint32(m[1:], crc32.Checksum(m[5:], castagnoli))
		}
		e, body, err := parseEnvelope(m)
		if err != nil {
			return
		}
		var a assembler
		if got, _ := a.add(&senderState{}, e, body); got != nil && len(got) != e.size {
			t.Fatalf("got %d bytes for a size of %d", len(got), e.size)
		}
	})
}

func TestReassemblyIsBounded(t *testing.T) {
	a := assembler{limit: 2 * maxDatagram}
	var err error
	for i := 0; err == nil && i < 10; i++ {
		from := a.sender(Address{Node: fmt.Sprint(i)}, time.Now())
		_, err = a.add(from, envelope{kind: kindChunk, number: 1, size: maxDatagram}, []byte{1})
	}
	if !errors.Is(err, errNoRoom) || a.assembling != a.limit {
		t.Fatalf("holding %d bytes, got %v", a.assembling, err)
	}
}

func TestTheCatalogPassesAFullQueue(t *testing.T) {
	var o outbox
	bulk := datagram{service: "bulk", parts: [][]byte{make([]byte, queueLimit)}}
	if !o.add(bulk) || o.add(datagram{service: "bulk"}) || !o.add(datagram{service: catalogService}) {
		t.Fatal("want the first and the catalog's accepted, and no more")
	}
	first, _ := o.next()
	second, _ := o.next()
	if first.service != catalogService || second.service != "bulk" || !o.add(bulk) {
		t.Fatalf("got %s, then %s; or the room did not come back", first.service, second.service)
	}
}
