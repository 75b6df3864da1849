package dispatch

import "github.com/geminga-mq/geminga/storage"

// View is a log from which compaction has taken entries, such as a compaction.View.
type View interface {
	Log
	// Next returns the first index from the given one that the view may have.
	Next(from int64) int64
	// Compacts reports whether an index is in the part that compaction has been through.
	Compacts(index int64) bool
	// Footprint returns about how many bytes of memory it takes.
	Footprint() int64
}

// rangeAcker is a cursor that can go past what was compacted away. That counts as acked: were other regions
// not told, they would deliver a key's old values after its latest.
type rangeAcker interface {
	AckRange(from, end int64)
	SetReadCompacted(compacted bool)
}

// view returns what the active consumer reads in place of the log, if anything. s.mu is held.
func (s *Subscription) view() View {
	if active := s.core.active; active != nil {
		return active.consumer.view
	}
	return nil
}

// source returns what is read for the present consumers. s.mu is held.
func (s *Subscription) source() Log {
	if view := s.view(); view != nil {
		return view
	}
	return s.log
}

// nextToDispatch is core.nextToDispatch, after acking what was compacted away. s.mu is held.
func (s *Subscription) nextToDispatch() int64 {
	s.announceView()
	if view := s.view(); view != nil {
		// An entry may also be compacted away after it was sent, and its ack then names nothing.
		s.ackCompactedRanges(view, 0)
		s.ackCompactedRanges(view, s.core.nextToDispatch())
	}
	return s.core.nextToDispatch()
}

// announceView tells the cursor whether a new active consumer reads compacted. That
// consumer starts from the first unacked entry, so it meets what the cursor unacks. s.mu is held.
func (s *Subscription) announceView() {
	if len(s.core.members) == 0 || s.announced != nil && *s.announced == s.view() {
		return
	}
	s.announced = new(s.view())
	if cursor, ok := s.cursor.(rangeAcker); ok {
		cursor.SetReadCompacted(s.view() != nil)
	}
}

func (s *Subscription) ackCompactedRanges(view View, from int64) {
	cursor, ok := s.cursor.(rangeAcker)
	for ok {
		from = s.cursor.NextUnacked(from)
		next := view.Next(from)
		if next == from {
			return
		}
		cursor.AckRange(from, next)
		from = next
	}
}

// skipTrimmed moves the cursor up to the log's first entry if the consumers do not read compacted. An earlier consumer
// may have left it among entries that only the compacted ledger has.
func (s *Subscription) skipTrimmed(first int64) {
	if len(s.core.members) > 0 && s.view() == nil && s.cursor.NextUnacked(0) < first {
		s.cursor.Drop(first)
	}
}

// ackCompactedOut acks the compacted-out messages of a batch. Not every client knows that flag, but all skip what is
// acked. It reports whether the whole batch is now acked.
func (s *Subscription) ackCompactedOut(entry *storage.Entry) bool {
	if entry.Surviving == nil {
		return false
	}
	return s.cursor.AckPart(entry.Index, entry.Surviving)
}

// dropPartlyReadBatches runs after a reader's ack. Some clients never ack a batch of which they skipped a part, which
// would keep all that follows it in the log.
func (s *Subscription) dropPartlyReadBatches(acked int64) {
	if s.view() == nil || s.cursor.Durable() {
		return
	}
	for floor := s.cursor.Floor(); floor < acked && s.cursor.Remaining(floor) != nil; floor = s.cursor.Floor() {
		s.cursor.DropEach(floor)
	}
}
