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

// summary is the state that is derived from a log's entries up to end. It is saved now and then as a snapshot, and
// brought up to date at open by replaying the entries after that, so it cannot disagree with the log.
type summary struct {
	end           int64
	marks         Marks
	skipped       Marks             // how many numbers of each origin were passed over
	gapEnds       Marks             // and the last of them
	tally         Tally             // of the log's own numbered entries
	hidden        *roaring64.Bitmap // the indexes of entries that are not messages
	schedule      schedule.Schedule
	sequenceIndex sequenceIndex
	replicateTo   replicateToIndex
	clock         Clock

	producers       map[string]*producerState
	producerBytes   int64
	runs            producerRuns
	duplicateCopies duplicateCopies
}

func newSummary() summary {
	return summary{marks: Marks{}, skipped: Marks{}, gapEnds: Marks{}, producers: map[string]*producerState{}, hidden: roaring64.New()}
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
		s.gapEnds[e.Origin] = e.Sequence
	}
	if e.Origin == own {
		s.tally.Add(e)
	}
	if !e.Local {
		s.marks[e.Origin] = e.Sequence
		s.sequenceIndex.add(e)
	}
	s.replicateTo.add(e)
	s.clock.Observe(e)
	s.duplicateCopies.add(e)
	if e.Producer != "" {
		s.runs.add(e, e.Local || e.Origin == own, s.producers[e.Producer])
	}
	if e.Producer != "" && (e.Local || e.Origin == own) {
		s.changeProducer(e.Producer, func(p *producerState, keep int) { p.add(e, keep) })
	}
}

// forget drops what no longer matters once the log starts at first.
func (s *summary) forget(first int64, survivors *compactedLedger, now time.Time) {
	s.hidden.RemoveRange(0, uint64(first))
	s.duplicateCopies = s.duplicateCopies.from(first)
	s.sequenceIndex.forget(first, survivors)
	s.replicateTo.forget(first)
	s.forgetProducers(func(_ string, p *producerState) bool { return p.silentFor(now) > producerRetention })
}

// encodeSnapshot writes a summary and what peers last reported. Lists have their length before them.
//
//	end | marks | skipped | producers (name, last, time) | sequence index | schedule | bitmap of hidden | gap ends
//	| own messages | own bytes | peers (region, incarnation, marks, local replication list) | sections
//
// Marks are a list of: region | u64 incarnation | number.
func encodeSnapshot(s *summary, peers Peers) []byte {
	data := stored.AppendInt(nil, s.end)
	data = s.marks.append(data)
	data = s.skipped.append(data)
	data, sequenceIDs := s.appendProducers(data)
	data = s.sequenceIndex.append(data)
	data = s.schedule.Append(data)
	data = acks.AppendBitmap(data, s.hidden)
	data = s.gapEnds.append(data)
	data = stored.AppendInt(data, s.tally.Messages)
	data = stored.AppendInt(data, s.tally.Bytes)
	data = peers.append(data)

	data = appendSection(data, runsSection, s.runs.encode())
	data = appendSection(data, duplicateCopiesSection, s.duplicateCopies.encode())
	if highest := s.clock.highest; highest.Stamp != 0 {
		clock := stored.AppendInt(nil, highest.Stamp)
		clock = highest.Origin.append(clock)
		clock = stored.AppendInt(clock, s.clock.lead)
		data = appendSection(data, clockSection, clock)
	}
	data = appendSection(data, replicateToSection, s.replicateTo.append(nil))
	data = appendSection(data, holdingsSection, peers.appendHoldings(nil))
	return appendSection(data, sequenceIDsSection, sequenceIDs)
}

func decodeSnapshot(data []byte) (s summary, peers Peers, err error) {
	fields := stored.Read(data)
	s = summary{end: fields.Int(), marks: readMarks(&fields), skipped: readMarks(&fields), producers: map[string]*producerState{}}
	producers := readProducerList(&fields)
	s.sequenceIndex = readSequenceIndex(&fields)
	s.schedule = schedule.Read(&fields)
	s.hidden, err = acks.ReadBitmap(&fields)
	s.gapEnds = readMarks(&fields)
	s.tally = Tally{Messages: fields.Int(), Bytes: fields.Int()}
	peers = readPeers(&fields)
	sections := readSections(&fields)
	clock := stored.Read(sections[clockSection])
	if stamp := clock.Int(); stamp != 0 {
		s.clock = Clock{highest: Rank{Stamp: stamp, Origin: readOrigin(&clock)}, lead: clock.Int()}
	}
	if err == nil {
		s.replicateTo, err = readReplicateToIndex(sections[replicateToSection], s.end)
	}
	err = cmp.Or(err, fields.Err(), peers.restoreHoldings(sections[holdingsSection]), s.restoreProducers(producers, sections[sequenceIDsSection]),
		s.runs.decode(sections[runsSection]), s.duplicateCopies.decode(sections[duplicateCopiesSection]))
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
