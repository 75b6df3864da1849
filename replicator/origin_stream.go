package replicator

import (
	"slices"
	"time"

	"github.com/geminga-mq/geminga/storage"
)

// originStream is the part of a peerStream that carries one origin's entries.
type originStream struct {
	origin storage.Origin
	// mark is this log's mark for the origin, or zero if the origin is not to be replicated to the peer.
	mark uint64
	// open says that entries are sent as they come, which this log's own always are. Those of another origin are
	// relayed only once the peer asks for them, or has been stuck behind them since behindSince for relayDelay.
	open        bool
	behindSince time.Time
	// awaitsOrigin says that nothing may be sent until the origin is checked, since its sequence numbers may stand for
	// other entries elsewhere.
	awaitsOrigin bool

	// acked is what the peer holds, and sent what it will hold if nothing is lost.
	acked, sent position
	inflight    []inflightRequest
	// received is how far the peer last said it had the entries, counting those that it holds back. It is zero unless
	// that was beyond its mark.
	received uint64
	// unavailable is the last run of sequence numbers that this log was found unable to supply.
	unavailable unavailableRange
}

// position is a sequence number of the origin, and an index of the log at or before the entry that follows it.
type position struct {
	sequence uint64
	index    int64
}

// inflightRequest is an append request that the peer's mark does not cover yet.
type inflightRequest struct {
	// after is the number before its first entry.
	after uint64
	end   position
	size  int
	// tally counts its entries as this log holds them, and messages those that went with their content.
	tally    storage.MessageCount
	messages int64
	// oldest and newest are the times of its first and last entries.
	oldest, newest int64
}

func (ost *originStream) behind() bool { return ost.acked.sequence < ost.mark }

// blocked says that the peer has to get its next numbers elsewhere, or skip them.
func (ost *originStream) blocked() bool {
	return ost.behind() && !ost.awaitsOrigin && ost.unavailable.blocks(ost.sent.sequence)
}

func (ost *originStream) canSend() bool {
	return ost.open && !ost.awaitsOrigin && ost.sent.sequence < ost.mark && !ost.blocked()
}

// meantFor reports whether a region is to have an entry's content. Its origin's
// region always is, which matters once that has been rebuilt.
func meantFor(e *storage.Entry, region string) bool {
	return e.ReplicateTo == nil || e.Origin.Region == region || slices.Contains(e.ReplicateTo, region)
}

// placeholderOf returns all that a region learns of an entry that is not meant for it.
func placeholderOf(e *storage.Entry) storage.Entry {
	return storage.Entry{
		Index:       e.Index,
		Kind:        storage.Placeholder,
		Origin:      e.Origin,
		Sequence:    e.Sequence,
		Time:        e.Time,
		Stamp:       e.Stamp,
		Seen:        e.Seen,
		ReplicateTo: e.ReplicateTo,
	}
}

// takeEntries takes the entries that were read from sent.index on, and returns those to send to a peer. It stops at the
// first that it cannot supply: one that was trimmed or skipped here, or a placeholder for a message that the peer is to
// have. mark is the log's mark from before the read.
func (ost *originStream) takeEntries(read []storage.Entry, mark uint64, peer string) (entries []storage.Entry) {
	f, lacked := inflightRequest{after: ost.sent.sequence}, ost.sent.sequence
	if len(read) == 0 {
		lacked = mark
	}
	for _, e := range read {
		if e.Origin == ost.origin && e.Sequence > ost.sent.sequence {
			if e.Kind == storage.Gap || (e.Kind == storage.Placeholder && meantFor(&e, peer)) {
				lacked = e.Sequence
			} else if e.Sequence > ost.sent.sequence+1 {
				lacked = e.Sequence - 1
				break
			} else {
				f.tally.Add(&e)
				if !meantFor(&e, peer) {
					e = placeholderOf(&e)
				}
				f.size, f.messages = f.size+entrySize(&e), f.messages+int64(e.Count)
				entries, ost.sent.sequence = append(entries, e), e.Sequence
			}
		}
		ost.sent.index = e.Index + 1
	}
	if lacked > ost.sent.sequence {
		ost.unavailable = unavailableRange{origin: ost.origin, after: ost.sent.sequence, through: lacked}
	}
	if len(entries) > 0 {
		f.end, f.oldest, f.newest = ost.sent, entries[0].Time, entries[len(entries)-1].Time
		ost.inflight = append(ost.inflight, f)
	}
	return entries
}

// applyMark takes the peer's mark, and returns the requests that it acks. If the mark has gone down, the caller must
// rewind the stream.
func (ost *originStream) applyMark(now time.Time, mark uint64) (arrived []inflightRequest) {
	if mark == ost.acked.sequence {
		return nil
	}
	if mark < ost.acked.sequence {
		ost.acked.index = 0 // the peer has lost entries, and the log will have to say where they are
	}
	count := 0
	for ; count < len(ost.inflight) && ost.inflight[count].end.sequence <= mark; count++ {
		ost.acked = ost.inflight[count].end
	}
	arrived, ost.inflight = ost.inflight[:count], ost.inflight[count:]
	ost.acked.sequence, ost.behindSince = mark, now
	if mark > ost.sent.sequence {
		ost.sent.sequence = mark // it has got them elsewhere, or skipped them
		ost.acked = ost.sent
	}
	return arrived
}

func (ost *originStream) rewind() { ost.sent, ost.inflight, ost.received = ost.acked, nil, 0 }

// inflightBytesAbove returns the bytes of the requests in flight that end above a sequence number.
func (ost *originStream) inflightBytesAbove(number uint64) (size int) {
	for i := range ost.inflight {
		if ost.inflight[i].end.sequence > number {
			size += ost.inflight[i].size
		}
	}
	return size
}
