package storage

import (
	"context"
	"encoding/binary"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
)

// A replicated subscription can be made, or sought back, in a region that is cut off, and then needs its messages in
// every region. So a log with peers releases entries in two steps. Where a log without peers would trim them, it
// declares them unneeded, which is a promise that no subscription of its own will start among them. It trims them once
// every peer has declared the same. The first step waits for no peer's declaration, so regions never wait for each other.

// unneededProperty is the index below which the log has declared its entries unneeded.
const unneededProperty = "unneededBelow"

// maxMissingSpans bounds what a region tells of one origin's gaps. Older ones are told as one, with what lies between them.
const maxMissingSpans = 32

// Holdings is what a region reports about the entries below its marks: which it no longer needs, and which it lacks.
// It is never changed.
type Holdings struct {
	// Unneeded is how far it has declared each origin's entries unneeded.
	Unneeded Marks
	// Independent says that it has a retention of its own, and asks nobody to keep anything for it.
	Independent bool
	// Missing has the sequence numbers that it has trimmed or recorded as gaps.
	Missing []Span
	// Compacted has those that its compacted ledger stands for.
	Compacted []Span
}

// Span is the numbers of an origin from First to Last.
type Span struct {
	Origin      Origin
	First, Last uint64
}

// Equal reports whether two holdings, either of which may be nil, say the same.
func (h *Holdings) Equal(other *Holdings) bool {
	return h == other || h != nil && other != nil &&
		h.Independent == other.Independent && maps.Equal(h.Unneeded, other.Unneeded) &&
		slices.Equal(h.Missing, other.Missing) && slices.Equal(h.Compacted, other.Compacted)
}

// Append encodes the holdings: unneeded marks | u8 independent | missing | compacted. The last two
// are lists of spans: region | u64 incarnation | first | last.
func (h *Holdings) Append(dst []byte) []byte {
	independent := byte(0)
	if h.Independent {
		independent = 1
	}
	dst = append(h.Unneeded.append(dst), independent)
	for _, spans := range [][]Span{h.Missing, h.Compacted} {
		dst = stored.AppendInt(dst, int64(len(spans)))
		for _, s := range spans {
			dst = binary.AppendUvarint(binary.AppendUvarint(s.Origin.append(dst), s.First), s.Last)
		}
	}
	return dst
}

// ReadHoldings reads what Append wrote.
func ReadHoldings(fields *stored.Fields) *Holdings {
	return &Holdings{Unneeded: readMarks(fields), Independent: fields.Byte() != 0, Missing: readSpans(fields), Compacted: readSpans(fields)}
}

func readSpans(fields *stored.Fields) (spans []Span) {
	for left := fields.Count(); left > 0 && fields.Err() == nil; left-- {
		spans = append(spans, Span{Origin: readOrigin(fields), First: fields.Uint(), Last: fields.Uint()})
	}
	return spans
}

// MayNeed reports whether a subscription that a peer of region self has, or may yet make, can need an entry up to some marks.
func (ps Peers) MayNeed(region, self string, marks Marks) bool {
	p := ps[region]
	// One whose own list leaves this region out sends it no subscriptions.
	if p.Holdings == nil || p.Holdings.Independent || p.LocalReplicationList != nil && !slices.Contains(p.LocalReplicationList, self) {
		return false
	}
	for origin, mark := range marks {
		if p.Holdings.Unneeded[origin] < mark && (origin.Region == region || ps.ShouldReplicate(region, origin)) {
			return true
		}
	}
	return false
}

// appendHoldings encodes a snapshot's section: for each peer that has told them, region | holdings.
func (ps Peers) appendHoldings(dst []byte) []byte {
	for region, p := range ps {
		if p.Holdings != nil {
			dst = p.Holdings.Append(stored.AppendBytes(dst, region))
		}
	}
	return dst
}

func (ps Peers) restoreHoldings(section []byte) error {
	fields := stored.Read(section)
	for len(fields.Rest()) > 0 {
		region := fields.Text()
		p := ps[region]
		p.Holdings = ReadHoldings(&fields)
		ps[region] = p
	}
	return fields.Err()
}

// releaseState is the part of a Log that tracks which entries it has declared unneeded.
type releaseState struct {
	// unneeded is the index below which no subscription may start, and declared the part of that which is durable.
	unneeded, declared int64
	// holdings is what Holdings last returned, and holdingsBasis the state from which that was worked out.
	holdings      *Holdings
	holdingsBasis holdingsBasis
}

type holdingsBasis struct {
	first, declared int64
	skipped         uint64
	independent     bool
	compacted       *compactedLedger
}

func (l *Log) loadUnneeded() {
	l.declared, _ = strconv.ParseInt(l.Property(unneededProperty), 10, 64) // zero if there is none
	l.declared = min(l.declared, l.chain.end)
	l.unneeded = l.declared
}

// Holdings returns what to tell other regions. It is the same pointer for as long as there is nothing new to tell.
func (l *Log) Holdings() *Holdings {
	l.mu.Lock()
	defer l.mu.Unlock()
	basis := holdingsBasis{first: l.chain.first, declared: l.declared, independent: l.retention.Independent, compacted: l.compacted.Load()}
	for _, passed := range l.summary.gapEnds {
		basis.skipped += passed
	}
	if l.holdings == nil || basis != l.holdingsBasis {
		h := &Holdings{Unneeded: l.summary.sequenceIndex.through(max(basis.first, basis.declared)), Independent: basis.independent}
		maps.DeleteFunc(h.Unneeded, func(_ Origin, mark uint64) bool { return mark == 0 })
		for i := range l.summary.sequenceIndex {
			h.Missing = append(h.Missing, l.summary.sequenceIndex[i].missing(basis.first)...)
		}
		h.Compacted = l.compactedSpans(basis.compacted)
		l.holdings, l.holdingsBasis = h, basis
	}
	return l.holdings
}

// missing returns the numbers up to the mark that have no entry from an index on.
func (o *originIndex) missing(first int64) (spans []Span) {
	_, next := o.around(first)
	if next > firstSequence {
		spans = append(spans, Span{o.origin, firstSequence, next - 1})
	}
	for i := range len(o.extents) + 1 {
		x := o.extent(i)
		if x.number > next {
			spans = append(spans, Span{o.origin, next, x.number - 1})
		}
		next = max(next, x.number+uint64(x.count))
	}
	if o.mark >= next {
		spans = append(spans, Span{o.origin, next, o.mark})
	}
	if surplus := len(spans) - maxMissingSpans; surplus > 0 {
		spans[surplus].First = spans[0].First
		spans = spans[surplus:]
	}
	return spans
}

// Retained returns the first index that the log keeps for its own region. What lies before it is there only for the peers.
func (l *Log) Retained() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.retained()
}

func (l *Log) retained() int64 { return max(l.chain.first, min(l.unneeded, l.needed())) }

// lowestIndexFor returns the first index to which a cursor may be put. The log's mu is held, and the cursor's unless it is new.
func (l *Log) lowestIndexFor(c *Cursor, compacted bool) int64 {
	lowest, promised := l.lowestIndex(compacted), l.unneeded
	if ledger := l.compacted.Load(); compacted && ledger != nil && ledger.Entries > 0 {
		promised = min(promised, ledger.nth(0)) // every region keeps its own survivors
	}
	switch {
	case !c.Durable():
		return lowest
	case l.cursors[c.name] == c:
		return max(lowest, min(promised, c.acks.Floor()))
	case c.replicated != nil: // it comes from a peer, which has kept the entries too
		return lowest
	}
	return max(lowest, promised)
}

// waitsForPeers reports whether entries are released in two steps. l.mu is held.
func (l *Log) waitsForPeers() bool { return len(l.peerRegions) > 0 && !l.retention.Independent }

// toDeclare returns the index below which the sealed ones among the expired segments are yet to be declared unneeded, or zero. l.mu is held.
func (l *Log) toDeclare(expired int) int64 {
	if expired > 0 && !l.chain.segments[expired-1].Sealed {
		expired--
	}
	if !l.waitsForPeers() || expired == 0 || l.chain.segments[expired-1].end() <= l.declared {
		return 0
	}
	return l.chain.segments[expired-1].end()
}

// trimmable returns how many of the expired segments no peer may need either. l.mu is held.
func (l *Log) trimmable(expired int) int {
	lists := l.OriginLists()
	for i, s := range l.chain.segments[:expired] {
		// A peer that has been added or rebuilt may lack what was declared unneeded before.
		if !s.Sealed || !l.peersHave(s) {
			return i
		}
		// The last two: a policy or an operator has dropped it, or a disk is nearly full.
		if !l.waitsForPeers() || s.end() <= max(l.replicationSkippedBelow, l.truncated) || s.Ledger <= l.evictThrough {
			continue
		}
		marks := s.marks()
		if slices.ContainsFunc(l.peerRegions, func(region string) bool {
			return l.peerReports.MayNeed(region, l.origin.Region, lists.Narrow(region, marks))
		}) {
			return i
		}
	}
	return expired
}

// declareUnneeded takes the first step with the expired segments, if it is due. l.housekeeping is held.
func (l *Log) declareUnneeded(ctx context.Context, now time.Time) error {
	l.mu.Lock()
	below := l.toDeclare(l.expired(now))
	l.unneeded = max(l.unneeded, below)
	l.mu.Unlock()
	if below == 0 {
		return nil
	}
	if err := l.SetProperty(ctx, unneededProperty, strconv.FormatInt(below, 10)); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.declared = below
	return nil
}
