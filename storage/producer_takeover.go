package storage

import (
	"context"
)

// An application that starts again in another region may go on from the very id that it is told, and then looks like one whose
// library numbers its messages. If the region that it left had stored more, the same ids and content arrive from both.
// They are taken for one message only where receipts wait for other regions, so that the first very likely had none, and
// only if one run took over from the other: it began once that one had ended, and not from its start.

// takeover is two runs of which one may have taken over from the other.
type takeover struct {
	// other is the one that is not the new entry's.
	other *producerRun
	// earlierFirstID is the firstID of the earlier. later is nil if the later begins with the new entry.
	earlierFirstID int64
	later          *producerRun
}

// SetReceiptsWait says whether a receipt means that other regions hold the message.
func (dd *Duplicates) SetReceiptsWait(wait bool) {
	dd.mu.Lock()
	defer dd.mu.Unlock()
	dd.receiptsWait = wait
}

// takeover relates a run to that of a new entry, by their times.
func (n *nameRuns) takeover(e *Entry, other *producerRun) (s takeover, is bool) {
	published := publishTimeOf(e)
	mine, began := n.continuedBy(e, published), published
	if mine != nil {
		if max(published, mine.latest) < other.earliest {
			return takeover{other, mine.firstID, other}, true
		}
		began = mine.earliest
	}
	return takeover{other, other.firstID, mine}, other.latest < began
}

// takesOver reports whether the later run began beyond the earlier one's first id. digests are the new entry's.
func (dd *Duplicates) takesOver(ctx context.Context, s takeover, format ProducerFormat, digests []Digest) bool {
	if s.later != nil {
		dd.mu.Lock()
		first, lowest := s.later.first, s.later.lowest
		dd.mu.Unlock()
		if lowest > s.earlierFirstID {
			return true
		}
		entries, _ := dd.reader.Read(ctx, first, 1, 1)
		if len(entries) == 0 || entries[0].Index != first {
			return false
		}
		digests, _ = format.Digests(ctx, &entries[0]) // none, if it fails
	}
	return len(digests) > 0 && lowestOf(digests) > s.earlierFirstID
}
