package topic

import (
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// viewFor returns the view of a consumer that joins. If the subscription may have delivered
// a key's value before, that has the tombstones which compaction has dropped since.
func (s *subscription) viewFor(view storage.CompactedView, fresh bool) storage.CompactedView {
	if fresh {
		return view
	}
	if s.cursor.Floor() == 0 && s.cursor.Holes() == 0 && s.cursor.Remaining(0) == nil && s.Stats(time.Now()).Out.Messages == 0 {
		return view
	}
	return view.Resumed(s.cursor)
}

// isFresh reports whether a subscription that starts at a place has no earlier messages to go on from.
func (p StartPosition) isFresh() bool {
	return !p.Time.IsZero() || p.Position == Earliest || p.Position == Latest
}
