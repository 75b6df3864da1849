package storage

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/acks"
	"github.com/geminga-mq/geminga/storage/internal/schedule"
)

// summary is what follows from a log's entries up to end. It is saved now and
// then as a snapshot, and brought up to date at open by replaying the entries
// after that, so it cannot disagree with the log.
type summary struct {
	end       int64
	marks     Marks
	skipped   Marks             // how many numbers of each origin were passed over
	passed    Marks             // and the last of them
	tally     Tally             // of the log's own numbered entries
	hidden    *roaring64.Bitmap // the indexes of entries that are not messages
	schedule  schedule.Schedule
	numbering numbering
	audiences audiences
	clock     Clock

	producers     map[string]*produced
	producerBytes int64
	runs          producerRuns
	repeats       repeats
}

func newSummary() summary {
	return summary{marks: Marks{}, skipped: Marks{}, passed: Marks{}, producers: map[string]*produced{}, hidden: roaring64.New()}
}

func (s *summary) add(e *Entry, own Origin) {
	s.end = e.Index + 1
	if e.Kind != Message {
		s.hidden.Add(uint64(e.Index))
	}
	if e.Due > 0 {
		s.schedule.Add(e.Index, e.Due)
	}
	if e.Kind == Gap {
		s.skipped[e.Origin] += e.Sequence - s.marks[e.Origin]
		s.passed[e.Origin] = e.Sequence
	}
	if e.Origin == own {
		s.tally.Add(e)
	}
	if !e.Local {
		s.marks[e.Origin] = e.Sequence
		s.numbering.add(e)
	}
	s.audiences.add(e)
	s.clock.Observe(e)
	s.repeats.add(e)
	if e.Producer != "" {
		s.runs.add(e, e.Local || e.Origin == own, s.producers[e.Producer])
	}
	if e.Producer != "" && (e.Local || e.Origin == own) {
		s.changeProducer(e.Producer, func(p *produced, keep int) { p.add(e, keep) })
	}
}

// forget drops what no longer matters once the log starts at first.
func (s *summary) forget(first int64, survivors *compacted, now time.Time) {
	s.hidden.RemoveRange(0, uint64(first))
	s.repeats = s.repeats.from(first)
	s.numbering.forget(first, survivors)
	s.audiences.forget(first)
	s.forgetProducers(func(_ string, p *produced) bool { return p.silentFor(now) > producerMemory })
}

// encodeSnapshot writes a summary and what peers last reported. Lists have their length before them.
//
//	end | marks | skipped | producers (name, last, time) | numbering | schedule | bitmap of hidden | passed
//	| own messages | own bytes | peers (region, life, marks, only) | sections
//
// Marks are a list of: region | u64 life | number.
func encodeSnapshot(s *summary, peers Peers) []byte {
	data := s.skipped.append(s.marks.append(stored.AppendInt(nil, s.end)))
	data, sequenceIDs := s.appendProducers(data)
	data = s.passed.append(acks.AppendBitmap(s.schedule.Append(s.numbering.append(data)), s.hidden))
	data = peers.append(stored.AppendInt(stored.AppendInt(data, s.tally.Messages), s.tally.Bytes))
	data = appendSection(appendSection(data, runsSection, s.runs.encode()), repeatsSection, s.repeats.encode())
	if stamp := s.clock.highest.Stamp; stamp != 0 {
		data = appendSection(data, clockSection, stored.AppendInt(s.clock.highest.Origin.append(stored.AppendInt(nil, stamp)), s.clock.lead))
	}
	data = appendSection(appendSection(data, audiencesSection, s.audiences.append(nil)), holdingsSection, peers.appendHoldings(nil))
	return appendSection(data, sequenceIDsSection, sequenceIDs)
}

func decodeSnapshot(data []byte) (s summary, peers Peers, err error) {
	fields := stored.Read(data)
	s = summary{end: fields.Int(), marks: readMarks(&fields), skipped: readMarks(&fields), producers: map[string]*produced{}}
	producers := readProducerList(&fields)
	s.numbering = readNumbering(&fields)
	s.schedule = schedule.Read(&fields)
	s.hidden, err = acks.ReadBitmap(&fields)
	s.passed, s.tally, peers = readMarks(&fields), Tally{Messages: fields.Int(), Bytes: fields.Int()}, readPeers(&fields)
	sections := readSections(&fields)
	clock := stored.Read(sections[clockSection])
	if stamp := clock.Int(); stamp != 0 {
		s.clock = Clock{highest: Rank{Stamp: stamp, Origin: readOrigin(&clock)}, lead: clock.Int()}
	}
	if err == nil {
		s.audiences, err = readAudiences(sections[audiencesSection], s.end)
	}
	err = cmp.Or(err, fields.Err(), peers.restoreHoldings(sections[holdingsSection]), s.restoreProducers(producers, sections[sequenceIDsSection]),
		s.runs.decode(sections[runsSection]), s.repeats.decode(sections[repeatsSection]))
	if err != nil {
		err = fmt.Errorf("the snapshot is damaged: %w", err)
	}
	return s, peers, err
}

func (m Marks) append(dst []byte) []byte {
	dst = stored.AppendInt(dst, int64(len(m)))
	for origin, mark := range m {
		dst = binary.AppendUvarint(origin.append(dst), mark)
	}
	return dst
}

func readMarks(fields *stored.Fields) Marks {
	marks := Marks{}
	for range fields.Count() {
		origin := readOrigin(fields)
		marks[origin] = fields.Uint()
	}
	return marks
}
