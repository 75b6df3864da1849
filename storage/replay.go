package storage

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/geminga-mq/geminga/internal/words"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

// replay brings a log's summary from the snapshot to the end of the log, past any entries that have no sound copy.
type replay struct {
	log *Log
	// rebuilding says that the snapshot is lost, and marksKnown that the marks have been learnt since.
	rebuilding, marksKnown bool
	// metLoss says that lost entries were met. Another replay might not give the same summary, so it has to be saved.
	metLoss bool
	// renew says that the origin may have given out sequence numbers of which no trace is left, so it must be
	// replaced.
	renew bool
}

func (l *Log) replay(ctx context.Context) error {
	r := &replay{log: l, marksKnown: true}
	if err := r.begin(ctx); err != nil {
		return err
	}
	if l.summary.end < l.chain.first || l.summary.end > l.chain.end {
		return fmt.Errorf("its snapshot ends at entry %d, outside its entries %d to %d", l.summary.end, l.chain.first, l.chain.end)
	}
	for l.summary.end < l.chain.end {
		s := l.chain.segmentOf(l.summary.end)
		if err := r.segment(ctx, s); err != nil {
			return err
		}
		// A long log may take more than one attempt at loading it.
		if r.rebuilding && s.Sealed {
			if err := l.snapshots.rewrite(ctx); err != nil {
				return err
			}
		}
	}
	// An origin whose numbers are known to be reused is about to be replaced anyway.
	if (r.renew || !r.marksKnown && l.summary.marks.Of(l.Origins.current()) == 0) && !l.Origins.OriginState().Reused.Pending() {
		// Peers would drop new entries under those numbers as duplicates. They send back what they have of the old origin.
		if err := l.Origins.Replace(ctx); err != nil {
			return err
		}
	}
	if r.metLoss || r.rebuilding || r.renew {
		return l.snapshots.rewrite(ctx)
	}
	return nil
}

// begin deals with a lost snapshot, and with a last ledger whose end is unknown.
func (r *replay) begin(ctx context.Context) error {
	l := r.log
	r.rebuilding = l.snapshots.stateLog.lostEntries && l.summary.end == 0
	if r.rebuilding {
		l.summary.end, r.marksKnown = l.chain.first, l.chain.first == 0
		if len(l.chain.segments) > 0 {
			l.summary.ownCount = l.chain.segments[0].Before
		}
	}
	l.snapshots.end = l.summary.end
	n := len(l.chain.segments)
	if n == 0 || !l.chain.segments[n-1].endUnknown {
		return nil
	}
	r.renew = true
	last, end := l.chain.segments[n-1], max(l.chain.end, l.summary.end, l.Compactor.record.Horizon)
	for _, c := range l.cursors.byName {
		end = max(end, c.acks.Last()+1)
	}
	// Entries that anything else knows of existed. Were their indexes given out again, new messages would count as acked.
	if end > l.chain.end {
		record, err := l.service.ledgers.Get(ctx, last.Ledger)
		if err != nil {
			return err
		}
		last.Entries, l.chain.end = end-last.Start, end
		if _, err := l.records.commit(ctx, record.ClosedAt(ledger.Point{Entries: last.Entries, Bytes: last.Bytes}).Save()); err != nil {
			return err
		}
	}
	return l.Losses.addNotice(ctx, fmt.Sprintf("the end of ledger %d is lost, so it may have had messages after its first %s", last.Ledger, words.Plural(last.Entries, "entry", "entries")))
}

func (r *replay) segment(ctx context.Context, s *Segment) error {
	l := r.log
	// From the first entry of which nothing is known, the rest of the segment is needed to tell what that was.
	var run []Entry
	var unknown []int
	var loss ledger.Loss
	for next := l.summary.end; next < s.end(); {
		entries, err := l.service.readSegment(ctx, s, next, s.end(), replayBytes)
		if err != nil {
			end, lost := loss.Run(next - s.Start)
			if !lost {
				loss = l.service.readerOf(s).loss(ctx, s)
				end, lost = loss.Run(next - s.Start)
				if !lost {
					return err
				}
			}
			r.metLoss = true
			for id := next - s.Start; id < min(end, s.Entries); id++ {
				e, err := decodeEntry(loss.Headers[id])
				if err != nil {
					e, unknown = Entry{Count: 1, Local: true, Time: s.Written}, append(unknown, len(run)+len(entries))
				}
				e.Index, e.Position, e.Data = s.Start+id, Position{Ledger: s.Ledger, Entry: id}, nil
				e.Producer = "" // a resend must not get a receipt on the strength of this copy
				entries = append(entries, e)
			}
		}
		next += int64(len(entries))
		if len(unknown) > 0 {
			run = append(run, entries...)
		} else {
			r.add(entries)
		}
	}
	var after Marks
	if s.Sealed {
		after = s.marks()
	}
	if len(unknown) > 0 {
		n := sequenceInference{run: run, unknown: unknown, before: l.summary.marks, after: after, own: l.Origins.current(), marksKnown: r.marksKnown}
		exact, passed := n.number()
		r.add(run)
		for origin, number := range passed.All() {
			l.summary.recordGap(origin, number, l.Origins.current())
		}
		if !exact {
			if err := r.forgetPartialAcks(ctx, run, unknown); err != nil {
				return err
			}
		}
	}
	for origin, mark := range after.All() {
		if mark > l.summary.marks.Of(origin) {
			l.summary.recordGap(origin, mark, l.Origins.current())
		}
	}
	r.marksKnown = r.marksKnown || s.Sealed
	return nil
}

func (r *replay) add(entries []Entry) {
	l := r.log
	for i := range entries {
		l.summary.add(&entries[i], l.Origins.ownOriginOf(&entries[i]))
		l.summary.unsavedBytes += int64(len(entries[i].Data))
	}
}

// forgetPartialAcks has a cursor deliver all of some lost entries unless it has acked them all.
// They may come back from other regions in each other's places.
func (r *replay) forgetPartialAcks(ctx context.Context, run []Entry, unknown []int) error {
	indexes := roaring64.New()
	for _, i := range unknown {
		indexes.Add(uint64(run[i].Index))
	}
	for _, c := range r.log.cursors.byName {
		if slices.ContainsFunc(unknown, func(i int) bool { return !c.acks.Acked(run[i].Index) }) {
			c.acks.Unack(indexes)
			c.unsaved = true
			if err := c.checkpointAndClose(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}

// recordGap records that the log has gone past a sequence number of an origin without holding its message.
func (s *summary) recordGap(origin Origin, number uint64, own Origin) {
	if number > s.marks.Of(origin) {
		s.marks.Set(origin, number)
		s.sequenceIndex.add(&Entry{Kind: Gap, Origin: origin, Sequence: number})
	}
	if entries := s.sequenceIndex.forOrigin(origin); entries != nil {
		entries.lastWithoutMessage = max(entries.lastWithoutMessage, number)
	}
	if origin != own {
		s.gapEnds.Raise(origin, number)
	}
}

// sequenceInference gives numbers to lost entries, from those that their neighbours leave out.
type sequenceInference struct {
	run []Entry
	// unknown are the places in run of the lost entries, in order. Those are local until they get a number.
	unknown []int
	// before and after are the log's marks around the run. After is nil if they are not known.
	before, after Marks
	own           Origin
	// marksKnown says that an origin which before does not name had no entries.
	marksKnown bool
}

// missingSequences is numbers of an origin that were among the run's entries from one place up to another.
type missingSequences struct {
	origin      Origin
	first, last uint64
	from, to    int
}

// number reports whether it has given each entry the only number that it can have had. passed has
// numbers that fit nowhere, since they were in a gap.
func (n sequenceInference) number() (exact bool, passed Marks) {
	marks, since := n.before.Clone(), map[Origin]int{}
	var omissions []missingSequences
	reach := func(origin Origin, number uint64, place int) {
		if mark, met := marks.Lookup(origin); number > mark && (met || n.marksKnown) {
			omissions = append(omissions, missingSequences{origin, mark + 1, number, since[origin], place})
		}
	}
	for i := range n.run {
		if e := &n.run[i]; !e.Local {
			reach(e.Origin, cmp.Or(e.GapStart, e.Sequence)-1, i)
			marks.Set(e.Origin, e.Sequence)
			since[e.Origin] = i + 1
		}
	}
	for origin, mark := range n.after.All() {
		reach(origin, mark, len(n.run))
	}
	// If there is any way to fit them all, it is found by placing first those that must come soonest.
	slices.SortStableFunc(omissions, func(a, b missingSequences) int { return cmp.Compare(a.to, b.to) })
	passed, origins, placed := Marks{}, map[Origin]bool{}, 0
	for _, o := range omissions {
		free := n.free(o.from, o.to)
		if o.last-o.first >= uint64(len(free)) {
			passed.Set(o.origin, o.last)
			continue
		}
		count := int(o.last-o.first) + 1
		n.give(free[:count], o.origin, o.first)
		origins[o.origin], placed = true, placed+count
	}
	// No later entry shows how far the log's own numbers went, and a peer may hold any of them. So each
	// that can have been given stays taken. Another origin's are safe to forget: its region sends them again.
	if mark, met := marks.Lookup(n.own); n.after == nil && (met || n.marksKnown) {
		n.give(n.free(since[n.own], len(n.run)), n.own, mark+1)
	}
	return len(n.unknown) == 1 || len(origins) == 1 && placed == len(n.unknown), passed
}

func (n sequenceInference) free(from, to int) []int {
	first, _ := slices.BinarySearch(n.unknown, from)
	count, _ := slices.BinarySearch(n.unknown[first:], to)
	return slices.DeleteFunc(slices.Clone(n.unknown[first:][:count]), func(i int) bool { return !n.run[i].Local })
}

func (n sequenceInference) give(places []int, origin Origin, first uint64) {
	for k, i := range places {
		n.run[i].Local, n.run[i].Origin, n.run[i].Sequence = false, origin, first+uint64(k)
	}
}
