package wire

import (
	"cmp"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
)

// A message has the same form on the wire and in storage:
//
//	u16 0x0e01 | u32 CRC32C of the rest | u32 size of the metadata | metadata | payload
const (
	checksumMagic = 0x0e01
	checksumEnd   = 6

	fieldReplicatedFrom = 5
)

// MaxBatch is the most messages that one entry may claim to hold. A consumer
// pays permits for each, so an absurd claim would stall it for good.
const MaxBatch = 1 << 20

var ErrChecksum = errors.New("the message does not match its checksum")

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// HasChecksum reports whether a message starts with a checksum. Producers may
// leave it out, but consumers need one.
func HasChecksum(message []byte) bool {
	return len(message) >= checksumEnd && binary.BigEndian.Uint16(message) == checksumMagic
}

func Verify(message []byte) error {
	if !HasChecksum(message) ||
		binary.BigEndian.Uint32(message[2:]) != crc32.Checksum(message[checksumEnd:], castagnoli) {
		return ErrChecksum
	}
	return nil
}

// AppendChecksummed appends a message that came without a checksum, with one.
func AppendChecksummed(dst, bare []byte) []byte {
	start := len(dst)
	dst = append(append(dst, make([]byte, checksumEnd)...), bare...)
	writeChecksum(dst[start:])
	return dst
}

func writeChecksum(message []byte) {
	binary.BigEndian.PutUint16(message, checksumMagic)
	binary.BigEndian.PutUint32(message[2:], crc32.Checksum(message[checksumEnd:], castagnoli))
}

// Parts returns a message's encoded metadata and its payload, without verifying the checksum.
func Parts(message []byte) (metadata, payload []byte, err error) {
	if !HasChecksum(message) {
		return nil, nil, malformed("the message has no checksum")
	}
	metadata, payload, ok := CutSized(message[checksumEnd:])
	if !ok {
		return nil, nil, malformed("the metadata does not fit in its message of %d bytes", len(message))
	}
	return metadata, payload, nil
}

// Metadata is what the broker needs to know of a message.
type Metadata struct {
	Producer      []byte // points into the message
	PublishTime   int64  // milliseconds
	DeliverAt     int64  // milliseconds, or zero
	Count         int32  // messages in the entry
	Batched       bool   // a batch may hold just one message
	Encrypted     bool
	PlainSize     int64  // of the payload, or what that claims to be once decompressed
	Marker        bool   // a message between brokers
	Chunk, Chunks int32  // which part of how many; Chunks is below 2 for a whole message
	ChunkOf       []byte // what the chunks of one message share; points into the message
	ReplicateTo   []string
}

// Partial reports whether more chunks of the same message follow.
func (m *Metadata) Partial() bool { return m.Chunks > 1 && m.Chunk < m.Chunks-1 }

// ScanMetadata reads a message's metadata, without verifying the checksum. It
// allocates only for a replication list. Metadata that no client could parse
// is an error.
func ScanMetadata(message []byte) (Metadata, error) {
	encoded, payload, err := Parts(message)
	if err != nil {
		return Metadata{}, err
	}
	m := Metadata{Count: 1}
	var sequenced, timed, compressed bool
	f := fields{rest: encoded}
	for f.next() {
		switch {
		case f.IsBytes(1):
			m.Producer = f.Bytes
		case f.IsVarint(2):
			sequenced = true
		case f.IsVarint(3):
			m.PublishTime, timed = int64(f.Value), true
		case f.IsBytes(4), f.IsBytes(13):
			if !isPair(f.Bytes, f.Number == 13) {
				return Metadata{}, malformed("a property or encryption key of the message cannot be read")
			}
			m.Encrypted = m.Encrypted || f.Number == 13
		case f.IsVarint(8):
			compressed = f.Value != 0
		case f.IsVarint(9):
			m.PlainSize = int64(uint32(f.Value))
		case f.IsBytes(7):
			m.ReplicateTo = append(m.ReplicateTo, string(f.Bytes))
		case f.IsVarint(11):
			m.Count, m.Batched = int32(f.Value), true
		case f.IsVarint(19):
			m.DeliverAt = int64(f.Value)
		case f.IsVarint(20):
			m.Marker = true
		case f.IsBytes(26):
			m.ChunkOf = f.Bytes
		case f.IsVarint(27):
			m.Chunks = int32(f.Value)
		case f.IsVarint(29):
			m.Chunk = int32(f.Value)
		}
	}
	if !compressed {
		m.PlainSize = int64(len(payload))
	}
	switch {
	case f.broken:
		return Metadata{}, malformed("the message's metadata cannot be read")
	case m.Producer == nil || !sequenced || !timed:
		return Metadata{}, malformed("the message lacks a producer name, a sequence id or a publish time")
	case m.Count < 1:
		return Metadata{}, malformed("a batch claims %d messages", m.Count)
	case m.Count > MaxBatch:
		return Metadata{}, fmt.Errorf("%w: a batch claims %d messages, and the limit is %d", ErrTooLarge, m.Count, MaxBatch)
	}
	return m, nil
}

// isPair reports whether a property or an encryption key has its two required
// fields. A key has properties of its own, which may not nest any deeper.
func isPair(encoded []byte, nests bool) bool {
	var key, value bool
	f := fields{rest: encoded}
	for f.next() {
		key, value = key || f.IsBytes(1), value || f.IsBytes(2)
		if nests && f.IsBytes(3) && !isPair(f.Bytes, false) {
			return false
		}
	}
	return key && value && !f.broken
}

// AppendReplicated appends a stored message with its replicated_from set to
// region, and a new checksum. It refuses a damaged message, which the new
// checksum would pass off as sound.
func AppendReplicated(dst, data []byte, region string) ([]byte, error) {
	metadata, payload, err := Parts(data)
	if err := cmp.Or(err, Verify(data)); err != nil {
		return dst, err
	}
	const head = checksumEnd + 4
	start := len(dst)
	dst = slices.Grow(dst, len(data)+1+protowire.SizeBytes(len(region)))
	dst = append(dst, data[:head]...)
	dst, err = AppendWithout(dst, metadata, fieldReplicatedFrom)
	if err != nil {
		return dst[:start], err
	}
	dst = protowire.AppendTag(dst, fieldReplicatedFrom, protowire.BytesType)
	dst = protowire.AppendString(dst, region)
	binary.BigEndian.PutUint32(dst[start+checksumEnd:], uint32(len(dst)-start-head))
	dst = append(dst, payload...)
	writeChecksum(dst[start:])
	return dst, nil
}

// AppendWithout appends encoded metadata but for some of its fields.
func AppendWithout(dst, metadata []byte, omitted ...protowire.Number) ([]byte, error) {
	f := fields{rest: metadata}
	for field := f.rest; f.next(); field = f.rest {
		if !slices.Contains(omitted, f.Number) {
			dst = append(dst, field[:len(field)-len(f.rest)]...)
		}
	}
	if f.broken {
		return dst, malformed("the message's metadata cannot be read")
	}
	return dst, nil
}

// WithoutReplicated returns a message as it was before AppendReplicated.
func WithoutReplicated(data []byte) ([]byte, error) {
	metadata, payload, err := Parts(data)
	kept, unreadable := AppendWithout(nil, metadata, fieldReplicatedFrom)
	if err := cmp.Or(err, Verify(data), unreadable); err != nil {
		return nil, err
	}
	return FromParts(kept, payload), nil
}

// FromParts returns the message that has these parts, with its checksum.
func FromParts(metadata, payload []byte) []byte {
	message := make([]byte, checksumEnd, checksumEnd+4+len(metadata)+len(payload))
	message = binary.BigEndian.AppendUint32(message, uint32(len(metadata)))
	message = append(append(message, metadata...), payload...)
	writeChecksum(message)
	return message
}

// These each read one thing from a stored message's metadata, and leave the rest unparsed.

// RoutingKey returns the key by which Key_Shared routes an entry: its ordering
// key, or else its partition key. It is nil if there is neither, and may point
// into the message. A batch is not opened, so it goes by the key that it shows.
func RoutingKey(message []byte) (key []byte) {
	metadata, _, _ := Parts(message) // a malformed message has no key
	encoded := false
	for f := (fields{rest: metadata}); f.next(); {
		switch {
		case f.IsBytes(18):
			return f.Bytes
		case f.IsBytes(6):
			key = f.Bytes
		case f.IsVarint(17):
			encoded = f.Value != 0
		}
	}
	if encoded {
		if decoded, err := base64.StdEncoding.AppendDecode([]byte{}, key); err == nil {
			return decoded
		}
	}
	return key
}

// DeliverAt returns the time until which a message is delayed, in Unix milliseconds, or zero.
func DeliverAt(message []byte) (millis int64) {
	metadata, _, _ := Parts(message) // a malformed message is not delayed
	return int64(Varint(metadata, 19))
}

// PublishTime returns when a message was published, in Unix milliseconds. It reads no further than that field, which comes third.
func PublishTime(message []byte) (millis int64, ok bool) {
	metadata, _, _ := Parts(message) // a malformed message has no time
	for f := (fields{rest: metadata}); f.next(); {
		if f.IsVarint(3) {
			return int64(f.Value), true
		}
	}
	return 0, false
}

const (
	fieldSchemaVersion = 16
	schemaVersionSize  = 8
)

// SchemaVersion returns the version of the schema that a message was written with, if it names one.
func SchemaVersion(message []byte) (version int64, ok bool) {
	field := schemaVersionField(message)
	if field == nil {
		return 0, false
	}
	return int64(binary.BigEndian.Uint64(field)), true
}

// WithSchemaVersion returns a copy of a message that names another version. A message that names none is
// returned as it is, and so is a damaged one, which a new checksum would pass off as sound.
func WithSchemaVersion(message []byte, version int64) []byte {
	changed := slices.Clone(message)
	field := schemaVersionField(changed)
	if field == nil || Verify(message) != nil {
		return message
	}
	binary.BigEndian.PutUint64(field, uint64(version))
	writeChecksum(changed)
	return changed
}

// schemaVersionField points into the message.
func schemaVersionField(message []byte) []byte {
	metadata, _, _ := Parts(message) // a malformed message names no version
	if field := Bytes(metadata, fieldSchemaVersion); len(field) == schemaVersionSize {
		return field
	}
	return nil
}

const sourcePositionKey = "__MSG_PROP_REPL_SOURCE_POSITION"

// SourcePosition returns where a message that Pulsar's replicator has sent lies in its own cluster.
// The replicator adds the property at the end, so an earlier one is a copy that an application has passed on.
func SourcePosition(message []byte) (ledger, entry int64, ok bool) {
	metadata, _, _ := Parts(message) // a malformed message has no position
	var position []byte
	for property := range Repeated(metadata, 4) {
		if string(Bytes(property, 1)) == sourcePositionKey {
			position = Bytes(property, 2)
		}
	}
	before, after, _ := strings.Cut(string(position), ":")
	l, ledgerErr := strconv.ParseUint(before, 10, 63)
	e, entryErr := strconv.ParseUint(after, 10, 63)
	if ledgerErr != nil || entryErr != nil {
		return 0, 0, false
	}
	return int64(l), int64(e), true
}
