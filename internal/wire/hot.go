package wire

import (
	"fmt"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/geminga-mq/geminga/internal/wire/pb"
)

// This file has the commands that run once per message. Each mirrors the
// message of the same name in package pb.

// ID names an entry.
type ID struct {
	Ledger, Entry int64
	// Remaining has a bit for each message of a batch, set while that message
	// is not acked. Empty means the whole entry.
	Remaining []uint64
}

// Send is the command in front of a producer's message.
type Send struct {
	Producer, Sequence, HighestSequence uint64
	Transactional                       bool
}

func ParseSend(body []byte) (Send, error) {
	var s Send
	f := fields{rest: body}
	for f.next() {
		switch {
		case f.IsVarint(1):
			s.Producer = f.Value
		case f.IsVarint(2):
			s.Sequence = f.Value
		case f.IsVarint(4), f.IsVarint(5):
			s.Transactional = true
		case f.IsVarint(6):
			s.HighestSequence = f.Value
		}
	}
	if f.broken {
		return Send{}, malformed("SEND cannot be read")
	}
	return s, nil
}

// Flow lets the broker send a consumer more messages.
type Flow struct {
	Consumer uint64
	Permits  uint32
}

func ParseFlow(body []byte) (Flow, error) {
	var flow Flow
	f := fields{rest: body}
	for f.next() {
		switch {
		case f.IsVarint(1):
			flow.Consumer = f.Value
		case f.IsVarint(2):
			flow.Permits = uint32(f.Value)
		}
	}
	if f.broken {
		return Flow{}, malformed("FLOW cannot be read")
	}
	return flow, nil
}

type Ack struct {
	Consumer      uint64
	Cumulative    bool
	Transactional bool
	Unreadable    bool // the client library gives it for an entry that it cannot open
	WantsReceipt  bool
	Request       uint64
	IDs           []ID

	words []uint64 // backs every Remaining
}

// KeepUnreadable is the property by which a consumer has its Unreadable acks ignored.
const KeepUnreadable = "geminga.keepUnreadable"

// maxReused is how many ids and words an Ack keeps room for, so that one huge
// command does not cost its connection memory for good.
const maxReused = 8 << 10

// Parse parses the body of ACK, reusing the memory of the previous one.
func (a *Ack) Parse(body []byte) error {
	if cap(a.IDs)+cap(a.words) > maxReused {
		a.IDs, a.words = nil, nil
	}
	*a = Ack{IDs: a.IDs[:0], words: a.words[:0]}
	f := fields{rest: body}
	for f.next() {
		switch {
		case f.IsVarint(1):
			a.Consumer = f.Value
		case f.IsVarint(2):
			a.Cumulative = f.Value != 0
		case f.IsBytes(3):
			if !a.parseID(f.Bytes) {
				return malformed("ACK has a message id that cannot be read")
			}
			if bits := 64 * len(a.IDs[len(a.IDs)-1].Remaining); bits > MaxBatch {
				return fmt.Errorf("%w: the ack of a batch has %d bits, and the limit is %d", ErrTooLarge, bits, MaxBatch)
			}
		case f.IsVarint(4):
			a.Unreadable = true
		case f.IsVarint(6), f.IsVarint(7):
			a.Transactional = true
		case f.IsVarint(8):
			a.Request, a.WantsReceipt = f.Value, true
		}
	}
	if f.broken {
		return malformed("ACK cannot be read")
	}
	return nil
}

func (a *Ack) parseID(b []byte) bool {
	var id ID
	var hasLedger, hasEntry bool
	first := len(a.words)
	f := fields{rest: b}
	for f.next() {
		switch {
		case f.IsVarint(1):
			id.Ledger, hasLedger = int64(f.Value), true
		case f.IsVarint(2):
			id.Entry, hasEntry = int64(f.Value), true
		case f.IsVarint(5):
			a.words = append(a.words, f.Value)
		case f.IsBytes(5): // the packed form
			for packed := f.Bytes; len(packed) > 0; {
				word, n := protowire.ConsumeVarint(packed)
				if n < 0 {
					return false
				}
				a.words, packed = append(a.words, word), packed[n:]
			}
		}
	}
	if end := len(a.words); end > first {
		id.Remaining = a.words[first:end:end]
	}
	a.IDs = append(a.IDs, id)
	return !f.broken && hasLedger && hasEntry
}

// Receipt tells a producer where its message is stored.
type Receipt struct {
	Producer, Sequence, HighestSequence uint64
	Ledger, Entry                       int64
}

// Append appends the whole SEND_RECEIPT frame.
func (r *Receipt) Append(dst []byte) []byte {
	id := sizeVarint(uint64(r.Ledger)) + sizeVarint(uint64(r.Entry))
	size := sizeVarint(r.Producer) + sizeVarint(r.Sequence) + 2 + id + sizeVarint(r.HighestSequence)
	dst = appendHead(dst, pb.Kind_SEND_RECEIPT, size, 0)
	dst = appendVarint(dst, 1, r.Producer)
	dst = appendVarint(dst, 2, r.Sequence)
	dst = append(dst, 3<<3|byte(protowire.BytesType), byte(id))
	dst = appendVarint(dst, 1, uint64(r.Ledger))
	dst = appendVarint(dst, 2, uint64(r.Entry))
	return appendVarint(dst, 4, r.HighestSequence)
}

// Delivery is the command in front of a consumer's message.
type Delivery struct {
	Consumer     uint64
	ID           ID
	Partition    int32 // -1 when the topic is not one
	Redeliveries uint32
	Epoch        uint64
	HasEpoch     bool
}

// Append appends a MESSAGE frame up to its message, of which the caller must
// send messageSize bytes next.
func (d *Delivery) Append(dst []byte, messageSize int) []byte {
	id := sizeVarint(uint64(d.ID.Ledger)) + sizeVarint(uint64(d.ID.Entry))
	if d.Partition >= 0 {
		id += sizeVarint(uint64(d.Partition))
	}
	size := sizeVarint(d.Consumer) + 2 + id + sizeVarint(uint64(d.Redeliveries))
	for _, word := range d.ID.Remaining {
		size += sizeVarint(word)
	}
	if d.HasEpoch {
		size += sizeVarint(d.Epoch)
	}

	dst = appendHead(dst, pb.Kind_MESSAGE, size, messageSize)
	dst = appendVarint(dst, 1, d.Consumer)
	dst = append(dst, 2<<3|byte(protowire.BytesType), byte(id))
	dst = appendVarint(dst, 1, uint64(d.ID.Ledger))
	dst = appendVarint(dst, 2, uint64(d.ID.Entry))
	if d.Partition >= 0 {
		dst = appendVarint(dst, 3, uint64(d.Partition))
	}
	dst = appendVarint(dst, 3, uint64(d.Redeliveries))
	for _, word := range d.ID.Remaining {
		dst = appendVarint(dst, 4, word)
	}
	if d.HasEpoch {
		dst = appendVarint(dst, 5, d.Epoch)
	}
	return dst
}
