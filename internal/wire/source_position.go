package wire

import (
	"strconv"
	"strings"
)

const sourcePositionKey = "__MSG_PROP_REPL_SOURCE_POSITION"

// SourcePosition returns where a message that Pulsar's replicator has sent lies in its own cluster.
// The replicator adds the property at the end, so an earlier one is a copy that an application has passed on.
func SourcePosition(message []byte) (ledger, entry int64, ok bool) {
	metadata, _, err := splitMessage(message)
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
