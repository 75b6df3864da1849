package messageid

import (
	"context"
	"maps"

	"github.com/geminga-mq/geminga/internal/errcode"
	"github.com/geminga-mq/geminga/storage"
)

// Log is a topic's entries as a consumer sees them: the whole log, or its compacted view.
type Log interface {
	Bounds() (first, end int64)
	IndexOf(storage.Position) (int64, storage.Match)
}

// Start is where delivery begins for an id that a client names.
type Start struct {
	// Index is that of the first entry to deliver.
	Index int64
	// Exact says that the id is that of the entry at Index.
	Exact bool

	requested storage.Position // zero for a start that is no id
	id        portableID       // if that is portable
	// seenMarks is what the id's owner has had of each origin. In another region's order, some of it may lie beyond Index, or be yet to arrive.
	seenMarks storage.Marks
	// entryIndex is the index that the id's entry has or will have, or -1.
	entryIndex int64
	// epoch puts what follows above the id.
	epoch int64
}

// Resolve finds where delivery begins for an id, or for one of the two ends.
//
// For an id of this log, that is its entry. Another region's log has its own order, of which this is certain: it had that
// origin's earlier entries before the entry, and whatever the origin had held when it wrote them. Everything else is delivered.
func (t *Topic) Resolve(ctx context.Context, log Log, p storage.Position) (Start, error) {
	if p.Ledger < -1 || p.Entry < -1 {
		return Start{}, errInvalid(p, "neither part can be below -1")
	}
	if !p.Portable() {
		index, match := log.IndexOf(p)
		if match == storage.Foreign {
			return Start{}, t.errForeign(p)
		}
		return Start{Index: index, Exact: match == storage.Exact, requested: p}, nil
	}
	i, err := decode(p)
	if err != nil {
		return Start{}, err
	}
	if i.order>>epochShift > maxEpoch() {
		return Start{}, errInvalid(p, "it is years ahead of the clock")
	}
	s, f := Start{requested: p, id: i, entryIndex: -1}, t.codec.find(i)
	switch {
	case f.issuedHere:
		s.Index, s.entryIndex = f.Next, f.Next
		if i.adjust == plusOne {
			s.Index++
		}
	case f.number == 0 && !t.Portable():
		return Start{}, t.errForeign(p)
	case f.number == 0:
	case t.codec.mayBeReused(&f, i):
		s.Index, _ = log.IndexOf(storage.StartOfLedgerNumber(i.order>>epochShift + 1))
		s.Index = min(s.Index, f.Next)
	case i.logTag == t.codec.logTag && !f.Exact && f.number <= f.Mark:
		s.Index = f.Previous + 1 // it is trimmed and forgotten
	default:
		if err := t.translate(ctx, &s, &f); err != nil {
			return Start{}, errcode.Unavailable.Errorf("reading %s: %v", t.name, err)
		}
	}
	first, _ := log.Bounds()
	s.Index = max(s.Index, first)
	s.Exact = f.Held && s.Index == s.entryIndex && i.adjust == unadjusted
	s.epoch = epochAbove(i.order, s.Index)
	if f.issuedHere {
		s.epoch = (i.order - f.Next) >> epochShift
	}
	return s, nil
}

// ForTableView returns a start for a consumer that keeps the latest value of each key. If that is due messages
// from before ones that it has had elsewhere, it gets those again: it would otherwise end on older values.
func (t *Topic) ForTableView(s Start) Start {
	if _, end := t.log.Bounds(); len(t.log.Sequences.Marks()) > 1 && t.nextMessage(s.Index) < end {
		s.seenMarks = nil
	}
	return s
}

func (t *Topic) errForeign(p storage.Position) error {
	return errcode.NotAllowed.Errorf("message id %d:%d is not from region %s, and an id from another region works only if its topic was replicated, among regions that were all finalized, when it was given out",
		p.Ledger, p.Entry, t.regions.region)
}

// translate places an id that another log gave out, of an origin that this one knows.
func (t *Topic) translate(ctx context.Context, s *Start, f *lookupResult) error {
	nearest, passed := f.Previous, s.id.adjust == plusOne || s.id.unnumbered
	if f.Exact {
		nearest = f.Next
	}
	s.seenMarks = storage.Marks{}
	if nearest >= 0 {
		seen, err := t.log.SeenBy(ctx, nearest)
		if err != nil {
			return err
		}
		maps.Copy(s.seenMarks, seen)
	}
	s.seenMarks[f.origin] = f.number - 1
	if passed {
		s.seenMarks[f.origin] = f.number
	}

	// Local entries count as passed if they lie before the nearest entry.
	s.Index = nearest + 1
	if f.Exact && !passed {
		s.Index = nearest
	}
	for origin := range t.log.Sequences.Marks() {
		s.Index = min(s.Index, t.firstMessageAbove(origin, s.seenMarks[origin]))
	}
	_, end := t.log.Bounds()
	switch next := t.nextMessage(s.Index); {
	case s.id.unnumbered:
	case f.Exact && next == f.Next:
		s.Index, s.entryIndex = next, next
	case f.number > f.Mark && next == end:
		s.entryIndex = end + int64(f.number-f.Mark-1)
	}
	return nil
}

// firstMessageAbove returns an index before which an origin has no message with a number above a mark.
func (t *Topic) firstMessageAbove(origin storage.Origin, mark uint64) int64 {
	for {
		at := t.log.Sequences.FindNumber(origin, mark+1)
		if !at.Exact || t.nextMessage(at.Next) == at.Next {
			return at.Next
		}
		mark++
	}
}

// nextMessage passes over the entries that are never delivered.
func (t *Topic) nextMessage(index int64) int64 {
	first, end := t.log.Bounds()
	if index < first {
		return index
	}
	if next, found := t.log.NthMessage(index, 1); found {
		return next
	}
	return end
}

// Excluding returns the id after a portable one, which stands for what follows its entry. It returns any other as it is.
func Excluding(p storage.Position) storage.Position {
	if p.Portable() && adjustment(p.Entry&adjustmentMask) == unadjusted {
		p.Entry++
	}
	return p
}

// PositionOf returns the position of the entry that an id names, if the log holds it. An id that is not portable is its own position.
func (t *Topic) PositionOf(p storage.Position) (position storage.Position, held bool) {
	if !p.Portable() {
		p, _ = p.SplitFailoverEpoch()
		return p, true
	}
	i, err := decode(p)
	if err != nil || i.adjust != unadjusted {
		return p, false
	}
	f := t.codec.find(i)
	return f.Position, t.codec.holds(&f, i)
}
