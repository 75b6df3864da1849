package topic

import (
	"strconv"
	"strings"

	"github.com/geminga-mq/geminga/internal/wire"
	"github.com/geminga-mq/geminga/storage"
)

// IsReplicator reports whether a producer's name is that of a Pulsar cluster's replicator.
func IsReplicator(name string) bool { return strings.HasPrefix(name, "pulsar.repl.") }

// identifyCopy has a replicator's entry deduplicated by its position in the source cluster. Its sequence id is that of
// whichever producer wrote it there, and says nothing of its place in the stream. With no position it is always stored.
//
// Each source ledger counts as a producer of its own, whose sequence ids are the entry ids. So a position needs no
// packing into one number, and a replicator that is moved back to ledgers that it never sent is not taken to repeat itself.
func identifyCopy(entry *storage.Entry, replicator string) {
	if ledger, id, ok := wire.SourcePosition(entry.Data); ok {
		entry.Producer = replicator + "@" + strconv.FormatInt(ledger, 10)
		entry.ProducerFirst, entry.ProducerLast = id, id
	}
}
