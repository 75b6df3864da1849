package replicator

import (
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// originStream is the part of a stream that carries one origin's entries.
type originStream struct {
	origin storage.Origin
	// mark is this log's, or zero if the peer is not owed the origin.
	mark uint64
	// open says that entries go out as they come. Another origin's do so only
	// once the peer has stayed behind on them, as it has since behindSince.
	open        bool
	behindSince time.Time
	// awaitsOrigin says that none may go yet, since their numbers may stand for other entries elsewhere.
	awaitsOrigin bool

	// acked is what the peer holds, and sent what it will hold if nothing is lost.
	acked, sent position
	inflight    []inflightRequest
	// received is how far the peer last said it had them, where that was beyond its mark.
	received uint64
	// unavailable is the last run of numbers that the lane has found it cannot give.
	unavailable unavailableRange
}

// position is a number of the origin, and an index of the log at or before the entry that follows it.
type position struct {
	sequence uint64
	index    int64
}

// inflightRequest is an offer that has not been reported on.
type inflightRequest struct {
	// after is the number before its first entry.
	after uint64
	end   position
	size  int
	// tally counts its entries as this log holds them, and messages those that went with their content.
	tally    storage.Tally
	messages int64
	// oldest and newest are the times of its first and last entries.
	oldest, newest int64
}

func (l *originStream) behind() bool { return l.acked.sequence < l.mark }

// blocked says that the peer has to get its next numbers elsewhere, or pass over them.
func (l *originStream) blocked() bool {
	return l.behind() && !l.awaitsOrigin && l.unavailable.blocks(l.sent.sequence)
}

func (l *originStream) canSend() bool {
	return l.open && !l.awaitsOrigin && l.sent.sequence < l.mark && !l.blocked()
}

// meantFor reports whether a region is to have an entry's content. Its origin's
// region always is, which matters once that has been rebuilt.
func meantFor(e *storage.Entry, region string) bool {
	return e.ReplicateTo == nil || e.Origin.Region == region || slices.Contains(e.ReplicateTo, region)
}

// placeholderOf returns all that a region learns of an entry that is not meant for it.
func placeholderOf(e *storage.Entry) storage.Entry {
	return storage.Entry{Index: e.Index, Kind: storage.Placeholder, Origin: e.Origin, Sequence: e.Sequence, Time: e.Time, Stamp: e.Stamp, Seen: e.Seen, ReplicateTo: e.ReplicateTo}
}

// takeEntries takes the entries that the log has from l.sent.index, and returns those to
// offer to a peer. It stops at the first number that it cannot give: one that is
// trimmed or was passed over here, or a stub of something that the peer is to have.
// mark is the log's mark from before they were read.
func (l *originStream) takeEntries(read []storage.Entry, mark uint64, peer string) (entries []storage.Entry) {
	f, lacked := inflightRequest{after: l.sent.sequence}, l.sent.sequence
	if len(read) == 0 {
		lacked = mark
	}
	for _, e := range read {
		if e.Origin == l.origin && e.Sequence > l.sent.sequence {
			if e.Kind == storage.Gap || (e.Kind == storage.Placeholder && meantFor(&e, peer)) {
				lacked = e.Sequence
			} else if e.Sequence > l.sent.sequence+1 {
				lacked = e.Sequence - 1
				break
			} else {
				f.tally.Add(&e)
				if !meantFor(&e, peer) {
					e = placeholderOf(&e)
				}
				f.size, f.messages = f.size+entrySize(&e), f.messages+int64(e.Count)
				entries, l.sent.sequence = append(entries, e), e.Sequence
			}
		}
		l.sent.index = e.Index + 1
	}
	if lacked > l.sent.sequence {
		l.unavailable = unavailableRange{origin: l.origin, after: l.sent.sequence, through: lacked}
	}
	if len(entries) > 0 {
		f.end, f.oldest, f.newest = l.sent, entries[0].Time, entries[len(entries)-1].Time
		l.inflight = append(l.inflight, f)
	}
	return entries
}

// applyMark takes the peer's mark, and returns the flights that have arrived.
// If the mark has gone down, the caller must rewind the lane.
func (l *originStream) applyMark(now time.Time, mark uint64) (arrived []inflightRequest) {
	if mark == l.acked.sequence {
		return nil
	}
	if mark < l.acked.sequence {
		l.acked.index = 0 // the peer has lost entries, and the log will have to say where they are
	}
	count := 0
	for ; count < len(l.inflight) && l.inflight[count].end.sequence <= mark; count++ {
		l.acked = l.inflight[count].end
	}
	arrived, l.inflight = l.inflight[:count], l.inflight[count:]
	l.acked.sequence, l.behindSince = mark, now
	if mark > l.sent.sequence {
		l.sent.sequence = mark // it has got them elsewhere, or passed over them
		l.acked = l.sent
	}
	return arrived
}

func (l *originStream) rewind() { l.sent, l.inflight, l.received = l.acked, nil, 0 }

// inflightBytesAbove returns the bytes of the flights that end above a number.
func (l *originStream) inflightBytesAbove(number uint64) (size int) {
	for i := range l.inflight {
		if l.inflight[i].end.sequence > number {
			size += l.inflight[i].size
		}
	}
	return size
}
