package wire

import (
	"encoding/base64"
	"encoding/binary"
	"slices"
	"strconv"
	"strings"
)

// These each read one thing from a stored message's metadata, and leave the rest unparsed.

// RoutingKey returns the key by which Key_Shared routes an entry: its ordering
// key, or else its partition key. It is nil if there is neither, and may point
// into the message. A batch is not opened, so it goes by the key that it shows.
func RoutingKey(message []byte) (key []byte) {
	metadata, _, _ := Parts(message) // a malformed message has no key
	encoded := false
	for f := (fields{rest: metadata}); f.next(); {
		switch {
		case f.isBytes(18):
			return f.bytes
		case f.isBytes(6):
			key = f.bytes
		case f.isVarint(17):
			encoded = f.value != 0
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
	for f := (fields{rest: metadata}); f.next(); {
		if f.isVarint(19) {
			millis = int64(f.value)
		}
	}
	return millis
}

// PublishTime returns when a message was published, in Unix milliseconds. It reads no further than that field, which comes third.
func PublishTime(message []byte) (millis int64, ok bool) {
	metadata, _, _ := Parts(message) // a malformed message has no time
	for f := (fields{rest: metadata}); f.next(); {
		if f.isVarint(3) {
			return int64(f.value), true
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

// schemaVersionField points into the message. Of a repeated field the last counts, as it does for clients.
func schemaVersionField(message []byte) (field []byte) {
	metadata, _, err := Parts(message)
	for f := (fields{rest: metadata}); err == nil && f.next(); {
		if f.isBytes(fieldSchemaVersion) {
			field = f.bytes
		}
	}
	if len(field) != schemaVersionSize {
		return nil
	}
	return field
}

const sourcePositionKey = "__MSG_PROP_REPL_SOURCE_POSITION"

// SourcePosition returns where a message that Pulsar's replicator has sent lies in its own cluster.
// The replicator adds the property at the end, so an earlier one is a copy that an application has passed on.
func SourcePosition(message []byte) (ledger, entry int64, ok bool) {
	metadata, _, err := Parts(message)
	if err != nil {
		return 0, 0, false
	}
	var position []byte
	for f := (fields{rest: metadata}); f.next(); {
		if !f.isBytes(4) {
			continue
		}
		var key, value []byte
		for pair := (fields{rest: f.bytes}); pair.next(); {
			if pair.isBytes(1) {
				key = pair.bytes
			} else if pair.isBytes(2) {
				value = pair.bytes
			}
		}
		if string(key) == sourcePositionKey {
			position = value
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
