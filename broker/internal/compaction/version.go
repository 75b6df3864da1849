package compaction

import (
	"unique"

	"github.com/geminga-mq/geminga/storage"
)

// version decides which of two messages of a key is the latest. It is their entry's rank, in half the space. The zero
// value is that of an entry with no stamp.
type version struct {
	stamp  int64
	origin unique.Handle[storage.Origin]
}

func versionOf(e *storage.Entry) version {
	if e.Stamp == 0 {
		return version{}
	}
	return version{e.Stamp, unique.Make(e.Origin)}
}

func (v version) rank() storage.Rank { return storage.Rank{Stamp: v.stamp, Origin: v.origin.Value()} }

// supersedes reports whether a message wins against one that comes later in the log. If either has no stamp, the order
// of the log decides. A local message always wins against those before it.
func (v version) supersedes(later version) bool {
	return v.stamp != 0 && later.stamp != 0 && later.origin.Value() != storage.Origin{} && v.rank().Compare(later.rank()) > 0
}
