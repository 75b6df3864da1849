package geo

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"
)

// noise does not compress, and differs by seed.
func noise(seed, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(data)
	return data
}

// testSender returns a sender whose messages go to a function.
func testSender(node string, inChunks bool, publish func(node string, message []byte)) *sender {
	s := &sender{queue: newQueue(), numbers: new(atomic.Uint64), envelope: envelope{bootID: 7, from: Address{"us-west", node}, to: "eu-central"}}
	s.connect(0, connection{maxBody: chunkSize, inChunks: inChunks, publish: func(node string, message []byte) error {
		publish(node, bytes.Clone(message))
		return nil
	}}, "", 0)
	return s
}

func chunksOf(datagrams ...[][]byte) (messages [][]byte) {
	s := testSender("n", true, func(_ string, m []byte) { messages = append(messages, m) })
	for _, parts := range datagrams {
		_ = s.sendChunks(0, &datagram{flow: new(Flow), service: "s", size: len(bytes.Join(parts, nil)), parts: parts})
	}
	return messages
}

func TestLostAndLateChunksNeverCorruptOrReorder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var payloads [][]byte
		var datagrams [][][]byte
		for i := range rapid.IntRange(1, 5).Draw(t, "datagrams") {
			payload := noise(i, rapid.SampledFrom([]int{0, 1, chunkSize, chunkSize + 1, 3*chunkSize - 7}).Draw(t, "size"))
			if rapid.Bool().Draw(t, "compressible") {
				clear(payload[len(payload)/5:])
			}
			at := rapid.IntRange(0, len(payload)).Draw(t, "cut")
			payloads, datagrams = append(payloads, payload), append(datagrams, [][]byte{payload[:at], nil, payload[at:]})
		}
		messages, faulty := chunksOf(datagrams...), rapid.Bool().Draw(t, "faulty")

		a := assembler{memory: new(assemblyMemory)}
		var last, delivered uint64
		a.deliver = func(_ string, got []byte) {
			if a.number <= last || !bytes.Equal(got, payloads[a.number-1]) {
				t.Fatalf("datagram %d is wrong, or came after %d", a.number, last)
			}
			last = a.number
			delivered++
		}
		for i, m := range messages {
			if faulty && rapid.IntRange(0, 3).Draw(t, "fault") == 0 {
				m = rapid.SampledFrom(messages[:i+1]).Draw(t, "in its place")
			}
			e, body, err := parseEnvelope(m)
			if err != nil {
				t.Fatal(err)
			}
			_ = a.addChunk(e, body)
		}
		if !faulty && delivered != uint64(len(payloads)) {
			t.Fatalf("%d of %d arrived", delivered, len(payloads))
		}
		a.dropAll()
		if held := a.memory.used.Load(); held != 0 {
			t.Fatalf("%d bytes are still held", held)
		}
	})
}

func TestDamagedMessagesAreRefused(t *testing.T) {
	message := chunksOf([][]byte{make([]byte, 4096)})[0]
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
			checksummed(m)
		}
		e, body, err := parseEnvelope(m)
		if err != nil {
			return
		}
		a := assembler{memory: new(assemblyMemory), deliver: func(_ string, got []byte) {
			if len(got) != e.size {
				t.Fatalf("got %d bytes for a size of %d", len(got), e.size)
			}
		}}
		_ = a.addChunk(e, body)
	})
}

func TestReassemblyIsBounded(t *testing.T) {
	memory := &assemblyMemory{limit: 2 * maxDatagram}
	var err error
	for i := 0; err == nil && i < 10; i++ {
		err = (&assembler{memory: memory}).addChunk(envelope{kind: kindChunk, number: 1, size: maxDatagram}, []byte{1})
	}
	if !errors.Is(err, errNoRoom) || memory.used.Load() != memory.limit {
		t.Fatalf("holding %d bytes, got %v", memory.used.Load(), err)
	}
}

func TestTheCatalogPassesAFullQueue(t *testing.T) {
	q, data := newQueue(), &Flow{Tenant: "t"}
	bulk := func(size int) bool { return q.add(&datagram{flow: data, service: "bulk", size: size}) }
	if !bulk(queueLimit) || bulk(0) || !q.add(&datagram{service: catalogService}) {
		t.Fatal("want the first and the catalog's accepted, and no more")
	}
	first, _ := q.take(maxDatagram, 1)
	second, _ := q.take(maxDatagram, 1)
	if first.service != catalogService || second.service != "bulk" || !bulk(queueLimit) {
		t.Fatalf("got %s, then %s; or the room did not come back", first.service, second.service)
	}
}
