package storage

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"time"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/acks"
	"github.com/geminga-mq/geminga/storage/internal/schedule"
)

// summary is the state that is derived from a log's entries up to end. It is saved now and then as a snapshot, and
// brought up to date at open by replaying the entries after that, so it cannot disagree with the log.
//
// A new kind of derived state is a derivedState with a field here, a line in add and in sections, and
// one in forget if it grows.
type summary struct {
	// These are in the snapshot's positional part, which version 1 has fixed.
	end           int64
	marks         Marks
	skipped       Marks             // how many numbers of each origin were passed over
	gapEnds       Marks             // and the last of them
	ownCount      MessageCount      // of the log's own numbered entries
	hidden        *roaring64.Bitmap // the indexes of entries that are not messages
	schedule      schedule.Schedule
	sequenceIndex sequenceIndex

	producers       producerTable
	clock           Clock
	runs            producerRuns
	duplicateCopies duplicateCopies
	replicateTo     replicateToIndex
	messageNumbers  messageNumbers

	// unsavedBytes is the size of the entries after the saved snapshot. stale says that the summary has learnt
	// something since then which no replay would tell again.
	unsavedBytes int64
	stale        bool
}

// derivedState is a part of a summary that is saved as a tagged section of the snapshot. A node of version 1 reads no
// section and writes none, so each holds only what a log can do without.
type derivedState interface {
	// encode returns the section, or nothing if there is nothing to save.
	encode() []byte
	// decode reads the section, which is empty if the snapshot lacks it.
	decode(section []byte) error
}

type section struct {
	tag   int64
	state derivedState
}

const sequenceIDsSection = 1

// sections lists them in the order in which they are written. A tag is never used for anything else.
func (s *summary) sections(peers Peers) []section {
	return []section{
		{5, &s.runs},
		{6, &s.duplicateCopies},
		{2, &s.clock},
		{8, &s.replicateTo},
		{9, peerRetentionReport(peers)},
		{12, &s.messageNumbers},
		{sequenceIDsSection, &s.producers},
	}
}

func newSummary() summary {
	return summary{marks: Marks{}, skipped: Marks{}, gapEnds: Marks{}, hidden: roaring64.New()}
}

// add takes in the next entry. It runs for every append, so it calls each state directly and not through derivedState.
func (s *summary) add(e *Entry, own Origin) {
	s.end = e.Index + 1
	if e.Kind != Message {
		s.hidden.Add(uint64(e.Index))
	}
	if e.Due > 0 {
		s.schedule.Add(e.Index, e.Due)
	}
	if e.Kind == Gap {
		s.skipped.Set(e.Origin, s.skipped.Of(e.Origin)+e.Sequence-s.marks.Of(e.Origin))
		s.gapEnds.Set(e.Origin, e.Sequence)
	}
	if e.Origin == own {
		s.ownCount.Add(e)
	}
	if !e.Local {
		s.marks.Set(e.Origin, e.Sequence)
		s.sequenceIndex.add(e)
	}
	s.replicateTo.add(e)
	s.messageNumbers.add(e)
	s.clock.Observe(e)
	s.duplicateCopies.add(e)
	if e.Producer != "" {
		startedHere := e.Local || e.Origin == own
		s.runs.add(e, startedHere, s.producers.byName[e.Producer])
		if startedHere {
			s.producers.change(e.Producer, func(p *producerState, keep int) { p.add(e, keep) })
		}
	}
}

// deliveryTimeRetention is how long a retained entry's time is kept once it has passed and every cursor has acked it.
const deliveryTimeRetention = 24 * time.Hour

// forget is given the log's first index, the first that some cursor has not acked, and the compacted ledger.
func (s *summary) forget(now time.Time, first, unacked int64, compacted *compactedLedger) {
	s.hidden.RemoveRange(0, uint64(first))
	s.sequenceIndex.forget(first, compacted)
	s.schedule.Forget(first, math.MaxInt64)
	s.schedule.Forget(unacked, now.Add(-deliveryTimeRetention).UnixMilli())
	s.duplicateCopies = s.duplicateCopies.from(first)
	s.replicateTo.forget(first)
	s.messageNumbers.forget(first)
	s.producers.remove(func(_ string, p *producerState) bool { return p.silentFor(now) > producerRetention })
}

// encodeSnapshot writes a summary and what peers last reported. Lists have their length before them.
//
//	end | marks | skipped | producers (name, last, time) | sequence index | schedule | bitmap of hidden | gap ends
//	| own messages | own bytes | peers (region, incarnation, marks, local replication list) | sections (tag, bytes)
//
// Marks are a list of: region | u64 incarnation | number.
func encodeSnapshot(s *summary, peers Peers) []byte {
	data := stored.AppendInt(nil, s.end)
	data = s.marks.append(data)
	data = s.skipped.append(data)
	data = s.producers.appendList(data)
	data = s.sequenceIndex.append(data)
	data = s.schedule.Append(data)
	data = acks.AppendBitmap(data, s.hidden)
	data = s.gapEnds.append(data)
	data = stored.AppendInts(data, s.ownCount.Messages, s.ownCount.Bytes)
	data = peers.append(data)
	for _, section := range s.sections(peers) {
		data = appendSection(data, section.tag, section.state.encode())
	}
	return data
}

func appendSection(dst []byte, tag int64, section []byte) []byte {
	if len(section) == 0 {
		return dst
	}
	return stored.AppendBytes(stored.AppendInt(dst, tag), section)
}

// decodeSnapshot passes over a section whose tag it does not know.
func decodeSnapshot(data []byte) (s summary, peers Peers, err error) {
	fields := stored.Read(data)
	s = summary{end: fields.Int(), marks: readMarks(&fields), skipped: readMarks(&fields)}
	s.replicateTo = replicateToIndex{knownFrom: s.end, blockStatsFrom: s.end}
	s.producers.readList(&fields)
	s.sequenceIndex = readSequenceIndex(&fields)
	s.schedule = schedule.Read(&fields)
	s.hidden, err = acks.ReadBitmap(&fields)
	s.gapEnds = readMarks(&fields)
	s.ownCount = MessageCount{Messages: fields.Int(), Bytes: fields.Int()}
	peers = readPeers(&fields)
	byTag := map[int64][]byte{}
	for len(fields.Rest()) > 0 {
		tag := fields.Int()
		byTag[tag] = fields.Bytes()
	}
	err = cmp.Or(err, fields.Err())
	for _, section := range s.sections(peers) {
		err = cmp.Or(err, section.state.decode(byTag[section.tag]))
	}
	if err != nil {
		err = fmt.Errorf("the snapshot is damaged: %w", err)
	}
	return s, peers, err
}

const (
	// snapshotBytes bounds the replay after a crash, give or take a tick's worth of writes.
	snapshotBytes = 8 << 20
	// replayPerDelayed is how much further the log may get ahead of its snapshot for
	// each delayed entry in that. It keeps the writing of snapshots to a fixed share of all writes.
	replayPerDelayed = 16
)

// snapshots saves a log's summary, and knows how far the saved one reaches. mu guards it.
type snapshots struct {
	*logEnv
	cursors     *cursorSet
	replication *Replication

	stateLog *stateLog // guarded by housekeeping
	// end is where the saved snapshot ends.
	end int64
}

// covers reports whether the saved snapshot stands for all entries below an index. mu is held.
func (sn *snapshots) covers(below int64) bool { return below <= sn.end }

// due reports whether it is time for a snapshot. idle says that the log has no open ledger. mu is held.
func (sn *snapshots) due(now time.Time, idle bool) bool {
	// A large summary is saved less often, so that snapshots stay a small share of what is written.
	s := &sn.summary
	interval := max(snapshotBytes, replayPerDelayed*s.schedule.Len(), replayPerExtent*s.sequenceIndex.extentCount(), s.producers.bytes)
	return sn.summary.unsavedBytes >= interval || idle && sn.end < sn.chain.end || sn.replication.wantsSaving(now, idle)
}

// forget drops from the summary what no longer matters. mu is held.
func (sn *snapshots) forget(now time.Time) {
	unacked := sn.chain.end
	for _, c := range sn.cursors.all() {
		unacked = min(unacked, c.Floor())
	}
	sn.summary.forget(now, sn.chain.first, unacked, sn.chain.compacted.Load())
}

// save saves the summary and the peers' reports, if either has changed. housekeeping is held.
func (sn *snapshots) save(ctx context.Context) error {
	sn.mu.Lock()
	end, size := sn.summary.end, sn.summary.unsavedBytes
	reports, reportsChanged := sn.replication.takeUnsaved()
	if end == sn.end && !reportsChanged && !sn.summary.stale {
		sn.mu.Unlock()
		return nil
	}
	sn.summary.stale = false
	sn.forget(time.Now())
	snapshot := encodeSnapshot(&sn.summary, reports)
	sn.mu.Unlock()

	err := sn.stateLog.checkpointAndClose(ctx, snapshot)
	sn.mu.Lock()
	defer sn.mu.Unlock()
	if err != nil {
		sn.summary.stale = true
		return err
	}
	sn.end, sn.summary.unsavedBytes = end, sn.summary.unsavedBytes-size
	return nil
}

// rewrite is save for when the saved snapshot is damaged or wrong. Nothing is trimmed until it has succeeded.
func (sn *snapshots) rewrite(ctx context.Context) error {
	sn.mu.Lock()
	sn.end = -1
	sn.mu.Unlock()
	return sn.save(ctx)
}
