package replicator

import (
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// lane is the part of a stream that carries one origin's entries.
type lane struct {
	origin storage.Origin
	// mark is this log's, or zero if the peer is not owed the origin.
	mark uint64
	// open says that entries go out as they come. Another origin's do so only
	// once the peer has stayed behind on them, as it has since behindSince.
	open        bool
	behindSince time.Time
	// waits says that none may go yet, since their numbers may stand for other entries elsewhere.
	waits bool

	// acked is what the peer holds, and sent what it will hold if nothing is lost.
	acked, sent place
	flights     []flight
	// taken is how far the peer last said it had them, where that was beyond its mark.
	taken uint64
	// hole is the last run of numbers that the lane has found it cannot give.
	hole hole
}

// place is a number of the origin, and an index of the log at or before the entry that follows it.
type place struct {
	sequence uint64
	index    int64
}

// flight is an offer that has not been reported on.
type flight struct {
	// after is the number before its first entry.
	after uint64
	end   place
	size  int
	// tally counts its entries as this log holds them, and messages those that went with their content.
	tally    storage.Tally
	messages int64
	// oldest and newest are the times of its first and last entries.
	oldest, newest int64
}

func (l *lane) behind() bool { return l.acked.sequence < l.mark }

// blocked says that the peer has to get its next numbers elsewhere, or pass over them.
func (l *lane) blocked() bool { return l.behind() && !l.waits && l.hole.blocks(l.sent.sequence) }

func (l *lane) canSend() bool { return l.open && !l.waits && l.sent.sequence < l.mark && !l.blocked() }

// meantFor reports whether a region is to have an entry's content. Its origin's
// region always is, which matters once that has been rebuilt.
func meantFor(e *storage.Entry, region string) bool {
	return e.Audience == nil || e.Origin.Region == region || slices.Contains(e.Audience, region)
}

// stubOf returns all that a region learns of an entry that is not meant for it.
func stubOf(e *storage.Entry) storage.Entry {
	return storage.Entry{Index: e.Index, Kind: storage.Stub, Origin: e.Origin, Sequence: e.Sequence, Time: e.Time, Stamp: e.Stamp, Seen: e.Seen, Audience: e.Audience}
}

// pack takes the entries that the log has from l.sent.index, and returns those to
// offer to a peer. It stops at the first number that it cannot give: one that is
// trimmed or was passed over here, or a stub of something that the peer is to have.
// mark is the log's mark from before they were read.
func (l *lane) pack(read []storage.Entry, mark uint64, peer string) (entries []storage.Entry) {
	f, lacked := flight{after: l.sent.sequence}, l.sent.sequence
	if len(read) == 0 {
		lacked = mark
	}
	for _, e := range read {
		if e.Origin == l.origin && e.Sequence > l.sent.sequence {
			if e.Kind == storage.Gap || (e.Kind == storage.Stub && meantFor(&e, peer)) {
				lacked = e.Sequence
			} else if e.Sequence > l.sent.sequence+1 {
				lacked = e.Sequence - 1
				break
			} else {
				f.tally.Add(&e)
				if !meantFor(&e, peer) {
					e = stubOf(&e)
				}
				f.size, f.messages = f.size+entrySize(&e), f.messages+int64(e.Count)
				entries, l.sent.sequence = append(entries, e), e.Sequence
			}
		}
		l.sent.index = e.Index + 1
	}
	if lacked > l.sent.sequence {
		l.hole = hole{origin: l.origin, after: l.sent.sequence, through: lacked}
	}
	if len(entries) > 0 {
		f.end, f.oldest, f.newest = l.sent, entries[0].Time, entries[len(entries)-1].Time
		l.flights = append(l.flights, f)
	}
	return entries
}

// settle takes the peer's mark, and returns the flights that have arrived.
// If the mark has gone down, the caller must rewind the lane.
func (l *lane) settle(now time.Time, mark uint64) (arrived []flight) {
	if mark == l.acked.sequence {
		return nil
	}
	if mark < l.acked.sequence {
		l.acked.index = 0 // the peer has lost entries, and the log will have to say where they are
	}
	count := 0
	for ; count < len(l.flights) && l.flights[count].end.sequence <= mark; count++ {
		l.acked = l.flights[count].end
	}
	arrived, l.flights = l.flights[:count], l.flights[count:]
	l.acked.sequence, l.behindSince = mark, now
	if mark > l.sent.sequence {
		l.sent.sequence = mark // it has got them elsewhere, or passed over them
		l.acked = l.sent
	}
	return arrived
}

func (l *lane) rewind() { l.sent, l.flights, l.taken = l.acked, nil, 0 }

// sizeAbove returns the bytes of the flights that end above a number.
func (l *lane) sizeAbove(number uint64) (size int) {
	for i := range l.flights {
		if l.flights[i].end.sequence > number {
			size += l.flights[i].size
		}
	}
	return size
}
