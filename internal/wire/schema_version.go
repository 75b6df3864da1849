package wire

import (
	"encoding/binary"
	"slices"
)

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
	metadata, _, err := splitMessage(message)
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
