package storage

import (
	"encoding/binary"
	"maps"
	"slices"

	"github.com/geminga-mq/geminga/internal/stored"
)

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
		h.Independent == other.Independent && maps.Equal(h.Unneeded, other.Unneeded) &&
		slices.Equal(h.Missing, other.Missing) && slices.Equal(h.Compacted, other.Compacted)
}

// Append encodes the retention report: unneeded marks | u8 independent | missing | compacted. The last two
// are lists of spans: region | u64 incarnation | first | last.
func (h *RetentionReport) Append(dst []byte) []byte {
	dst = stored.AppendBool(h.Unneeded.append(dst), h.Independent)
	for _, spans := range [][]Span{h.Missing, h.Compacted} {
		dst = stored.AppendInt(dst, int64(len(spans)))
		for _, s := range spans {
			dst = binary.AppendUvarint(binary.AppendUvarint(s.Origin.append(dst), s.First), s.Last)
		}
	}
	return dst
}

// ReadRetentionReport reads what Append wrote.
func ReadRetentionReport(fields *stored.Fields) *RetentionReport {
	return &RetentionReport{Unneeded: readMarks(fields), Independent: fields.Byte() != 0, Missing: readSpans(fields), Compacted: readSpans(fields)}
}

func readSpans(fields *stored.Fields) (spans []Span) {
	for left := fields.Count(); left > 0 && fields.Err() == nil; left-- {
		spans = append(spans, Span{Origin: readOrigin(fields), First: fields.Uint(), Last: fields.Uint()})
	}
	return spans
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
	for _, passed := range tr.summary.gapEnds {
		basis.skipped += passed
	}
	if tr.retentionReport == nil || basis != tr.retentionReportBasis {
		h := &RetentionReport{Unneeded: tr.summary.sequenceIndex.through(max(basis.first, basis.declared)), Independent: basis.independent}
		maps.DeleteFunc(h.Unneeded, func(_ Origin, mark uint64) bool { return mark == 0 })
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
