package storage

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
)

// Retention says how much to keep of what every cursor and peer is done with.
// Either limit at zero keeps nothing; a negative one is no limit.
type Retention struct {
	Time time.Duration
	Size int64
	// Unset says that no policy gives the limits. A log with no subscription then keeps its entries for one to come.
	Unset bool
	// Independent says that this region has chosen the limits for itself. It then keeps nothing for what its peers
	// keep, and they keep nothing for it.
	Independent bool
}

func (r Retention) forever() bool { return r.Time < 0 && r.Size < 0 }

func (r Retention) none() bool { return r.Time == 0 || r.Size == 0 }

// TrimRules is all that decides which of a log's segments may go at one moment. Its methods are pure functions, so
// the simulation of replication runs them too.
//
// A replicated subscription can be made, or sought back, in a region that is cut off, and then needs its messages in
// every region. So a log with peers releases entries in two steps. Where a log without peers would trim them, it
// declares them unneeded, which is a promise that no subscription of its own will start among them. It trims them once
// every peer has declared the same. The first step waits for no peer's declaration, so regions never wait for each other.
type TrimRules struct {
	Now       time.Time
	Retention Retention
	// Needed is the lowest index that any hold keeps.
	Needed int64
	// Truncated is the index below which retention keeps nothing.
	Truncated int64
	// Unneeded is the index below which no subscription may start, and Declared the part of that which is durable.
	Unneeded, Declared int64
	// Unsubscribed says that the log has neither a subscription nor a retention policy. It then keeps a segment for
	// UnsubscribedRetention, unless that is up to the ledger EvictThrough.
	Unsubscribed          bool
	UnsubscribedRetention time.Duration
	EvictThrough          int64
	Peers                 PeerView
}

// PeerView is what trimming needs to know of a log's peers.
type PeerView struct {
	// Known says that the log has been told its Regions.
	Known   bool
	Self    string
	Regions []string
	Reports Peers
	Lists   OriginLists
	// Marks are the log's, which are those of a segment that is not sealed.
	Marks Marks
	// SkippedBelow is the index below which entries are not kept or sent for peers.
	SkippedBelow int64
	// NumbersReused says that the peers' marks stand for other messages than the log has.
	NumbersReused bool
}

// Expired returns the oldest segments, as far as nothing in this region has a claim on them.
func (r *TrimRules) Expired(segments []*Segment) []*Segment {
	keep, unretained := r.Retention, max(r.Truncated, r.Unneeded)
	if len(segments) == 0 || segments[0].end() > r.Needed || keep.forever() && segments[0].end() > unretained {
		return nil
	}
	// newer is the size of the acked entries after the segment in hand.
	newer := bytesFrom(segments, 0) - bytesFrom(segments, r.Needed)
	for i, s := range segments {
		newer -= s.Bytes
		kept := r.awaitsSubscription(s) && s.Ledger > r.EvictThrough
		if !keep.none() {
			kept = (keep.Time < 0 || s.idleFor(r.Now) < keep.Time) && (keep.Size < 0 || newer < keep.Size)
		}
		if kept && s.end() > unretained || s.end() > r.Needed || s.end() > r.Unneeded && !r.Peers.have(s) {
			return segments[:i]
		}
	}
	return segments
}

// ToDeclare returns the index below which the sealed ones among the expired segments are yet to be declared unneeded, or zero.
func (r *TrimRules) ToDeclare(expired []*Segment) int64 {
	if n := len(expired); n > 0 && !expired[n-1].Sealed {
		expired = expired[:n-1]
	}
	if !r.waitsForPeers() || endOf(expired) <= r.Declared {
		return 0
	}
	return endOf(expired)
}

// Trimmable returns the first of the expired segments, as far as no peer may need them either.
func (r *TrimRules) Trimmable(expired []*Segment) []*Segment {
	for i, s := range expired {
		// A peer that has been added or rebuilt may lack what was declared unneeded before.
		if !s.Sealed || !r.Peers.have(s) {
			return expired[:i]
		}
		// A policy or an operator has dropped it, or a disk is nearly full.
		forced := s.end() <= max(r.Peers.SkippedBelow, r.Truncated) || s.Ledger <= r.EvictThrough
		if r.waitsForPeers() && !forced && r.Peers.mayNeed(s.marks()) {
			return expired[:i]
		}
	}
	return expired
}

// waitsForPeers reports whether entries are released in two steps.
func (r *TrimRules) waitsForPeers() bool { return len(r.Peers.Regions) > 0 && !r.Retention.Independent }

// awaitsSubscription reports whether a segment is kept for a first subscription, while there is room.
func (r *TrimRules) awaitsSubscription(s *Segment) bool {
	return r.Unsubscribed && s.end() > r.Truncated && s.idleFor(r.Now) < r.UnsubscribedRetention
}

// have reports whether no peer is still to be sent an entry of a segment.
func (v *PeerView) have(s *Segment) bool {
	if v.NumbersReused {
		return false
	}
	if len(v.Regions) == 0 || s.end() <= v.SkippedBelow {
		return true
	}
	marks := v.Marks
	if s.Sealed {
		marks = s.marks()
	}
	return !slices.ContainsFunc(v.Regions, func(region string) bool { return !v.Reports.Holds(region, v.Lists.Narrow(region, marks)) })
}

// mayNeed reports whether a subscription that any peer has, or may yet make, can need an entry up to some marks.
func (v *PeerView) mayNeed(marks Marks) bool {
	return slices.ContainsFunc(v.Regions, func(region string) bool {
		p := v.Reports[region]
		// One whose own list leaves this region out sends it no subscriptions.
		if p.RetentionReport == nil || p.RetentionReport.Independent || p.LocalReplicationList != nil && !slices.Contains(p.LocalReplicationList, v.Self) {
			return false
		}
		for origin, mark := range v.Lists.Narrow(region, marks).All() {
			if p.RetentionReport.Unneeded.Of(origin) < mark && (origin.Region == region || v.Reports.ShouldReplicate(region, origin)) {
				return true
			}
		}
		return false
	})
}

// endOf returns the index after some segments, or zero if there are none.
func endOf(segments []*Segment) int64 {
	if len(segments) == 0 {
		return 0
	}
	return segments[len(segments)-1].end()
}

// maxMissingSpans bounds what a region tells of one origin's gaps. Older ones are told as one, with what lies between them.
const maxMissingSpans = 32

// RetentionReport is what a region reports about the entries below its marks: which it no longer needs, and which it lacks.
// It is never changed.
type RetentionReport struct {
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

// Equal reports whether two reports, either of which may be nil, say the same.
func (h *RetentionReport) Equal(other *RetentionReport) bool {
	return h == other || h != nil && other != nil &&
		h.Independent == other.Independent && h.Unneeded.Equal(other.Unneeded) &&
		slices.Equal(h.Missing, other.Missing) && slices.Equal(h.Compacted, other.Compacted)
}

// Append encodes the retention report: unneeded marks | u8 independent | missing | compacted. The last two
// are lists of spans: region | u64 incarnation | first | last.
func (h *RetentionReport) Append(dst []byte) []byte {
	dst = stored.AppendBool(h.Unneeded.append(dst), h.Independent)
	for _, spans := range [][]Span{h.Missing, h.Compacted} {
		dst = stored.AppendList(dst, spans, func(dst []byte, s Span) []byte {
			return binary.AppendUvarint(binary.AppendUvarint(s.Origin.append(dst), s.First), s.Last)
		})
	}
	return dst
}

func ReadRetentionReport(fields *stored.Fields) *RetentionReport {
	return &RetentionReport{Unneeded: readMarks(fields), Independent: fields.Byte() != 0, Missing: readSpans(fields), Compacted: readSpans(fields)}
}

func readSpans(fields *stored.Fields) []Span {
	return stored.ReadList(fields, func() Span { return Span{readOrigin(fields), fields.Uint(), fields.Uint()} })
}

// peerRetentionReport is a snapshot's section: for each peer that has sent one, region | report.
type peerRetentionReport Peers

func (ps peerRetentionReport) encode() (dst []byte) {
	for region, p := range ps {
		if p.RetentionReport != nil {
			dst = p.RetentionReport.Append(stored.AppendBytes(dst, region))
		}
	}
	return dst
}

func (ps peerRetentionReport) decode(section []byte) error {
	fields := stored.Read(section)
	for len(fields.Rest()) > 0 {
		region := fields.Text()
		p := ps[region]
		p.RetentionReport = ReadRetentionReport(&fields)
		ps[region] = p
	}
	return fields.Err()
}

type retentionReportBasis struct {
	first, declared int64
	skipped         uint64
	independent     bool
	compacted       *compactedLedger
}

// RetentionReport returns what to tell other regions. It is the same pointer for as long as there is nothing new to tell.
func (tr *Trimmer) RetentionReport() *RetentionReport {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	basis := retentionReportBasis{first: tr.chain.first, declared: tr.declared, independent: tr.retention.Independent, compacted: tr.chain.compacted.Load()}
	for _, passed := range tr.summary.gapEnds.All() {
		basis.skipped += passed
	}
	if tr.retentionReport == nil || basis != tr.retentionReportBasis {
		h := &RetentionReport{Unneeded: tr.summary.sequenceIndex.through(max(basis.first, basis.declared)), Independent: basis.independent}
		h.Unneeded = h.Unneeded.Without(func(_ Origin, mark uint64) bool { return mark == 0 })
		for i := range tr.summary.sequenceIndex {
			h.Missing = append(h.Missing, tr.summary.sequenceIndex[i].missing(basis.first)...)
		}
		h.Compacted = tr.summary.compactedSpans(basis.compacted)
		tr.retentionReport, tr.retentionReportBasis = h, basis
	}
	return tr.retentionReport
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
