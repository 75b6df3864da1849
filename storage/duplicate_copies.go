package storage

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"sort"
	"time"

	"github.com/geminga-mq/geminga/internal/wire"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/version"
)

// A producer that changes regions resends what had no receipt, and the region that it left may have stored that too.
// The two entries then reach each log in either order, and the log delivers each message from the first that has it.
// A second entry with no other messages is stored as a DuplicateCopy. One that also has new ones stays a Message, of
// which only those are Surviving. Either is stored whole and numbered, since a peer may get that one first.

// maxMisses is how many entries in a row may be sought in a run in vain, before they are taken for another application's.
const maxMisses = 64

// maxDuplicateCopies bounds the duplicate copies whose originals a log remembers. After a failover, a subscription may
// get the messages of older ones again.
const maxDuplicateCopies = 128 << 10

// OriginalRef says that Length messages of an entry, from batch index At on, are those of an earlier entry from its
// batch index OriginalAt on. The earlier entry has OriginalCount messages.
type OriginalRef struct {
	Index                                 int64
	At, OriginalAt, Length, OriginalCount int32
}

func appendOriginalRefs(dst []byte, list []OriginalRef) []byte {
	dst = stored.AppendInt(dst, int64(len(list)))
	for _, r := range list {
		dst = stored.AppendInts(dst, r.Index, int64(r.At), int64(r.OriginalAt), int64(r.Length), int64(r.OriginalCount))
	}
	return dst
}

// readOriginalRefs reads the list of an entry that has count messages.
func readOriginalRefs(fields *stored.Fields, count int32) (list []OriginalRef, err error) {
	next := func() int32 { return int32(min(fields.Uint(), wire.MaxBatch+1)) }
	for range fields.Count() {
		r := OriginalRef{Index: fields.Int(), At: next(), OriginalAt: next(), Length: next(), OriginalCount: next()}
		if r.At+r.Length > count || r.OriginalAt+r.Length > r.OriginalCount || max(count, r.OriginalCount) > wire.MaxBatch {
			return nil, errors.New("it names a duplicate message that lies outside its batch")
		}
		list = append(list, r)
	}
	return list, nil
}

// originalRefsOf groups the originals of an entry's messages, of which it has count.
func originalRefsOf(originals []Original, count int32) (list []OriginalRef) {
	for at, o := range originals {
		if !o.Found {
			continue
		}
		if len(originals) != int(count) { // it cannot be opened, and so is like its original or not at all
			return []OriginalRef{{Index: o.Index, Length: count, OriginalCount: count}}
		}
		if n := len(list) - 1; n >= 0 && list[n].Index == o.Index && list[n].At+list[n].Length == int32(at) && list[n].OriginalAt+list[n].Length == o.place {
			list[n].Length++
		} else {
			list = append(list, OriginalRef{Index: o.Index, At: int32(at), OriginalAt: o.place, Length: 1, OriginalCount: o.count})
		}
	}
	return list
}

// batchMask has a bit for each message of a batch.
type batchMask []uint64

func fullMask(count int32) batchMask {
	m := slices.Repeat(batchMask{math.MaxUint64}, int(count/64))
	if count%64 > 0 {
		m = append(m, 1<<(count%64)-1)
	}
	return m
}

func (m batchMask) has(at int32) bool { return int(at/64) < len(m) && m[at/64]>>(at%64)&1 != 0 }
func (m batchMask) clear(at int32)    { m[at/64] &^= 1 << (at % 64) }

// newMessages returns a 1 for each message that has no original, or nil if all have one.
func newMessages(originals []OriginalRef, count int32) batchMask {
	left := count
	for _, r := range originals {
		left -= r.Length
	}
	if left <= 0 {
		return nil
	}
	mask := fullMask(count)
	for _, r := range originals {
		for i := range r.Length {
			mask.clear(r.At + i)
		}
	}
	return mask
}

func (e *Entry) setOriginals(originals []OriginalRef) {
	e.DuplicateOf, e.Surviving = originals, newMessages(originals, e.Count)
	if e.Surviving == nil {
		e.Kind = DuplicateCopy
	}
}

// duplicateCopy is what a log remembers of a numbered entry that has originals.
type duplicateCopy struct {
	index     int64
	origin    Origin
	sequence  uint64
	count     int32
	originals []OriginalRef
}

// duplicateCopies are in the order of their indexes. An item never changes, so a copy of the slice can be read without a lock.
type duplicateCopies []duplicateCopy

func duplicateCopyOf(e *Entry) *duplicateCopy {
	return &duplicateCopy{index: e.Index, origin: e.Origin, sequence: e.Sequence, count: e.Count, originals: e.DuplicateOf}
}

func (ds *duplicateCopies) add(e *Entry) {
	if e.DuplicateOf != nil && !e.Local {
		*ds = append((*ds)[max(len(*ds)+1-maxDuplicateCopies, 0):], *duplicateCopyOf(e))
	}
}

func (ds duplicateCopies) from(index int64) duplicateCopies {
	ds = ds[sort.Search(len(ds), func(i int) bool { return ds[i].index >= index }):]
	if len(ds) == 0 {
		return nil
	}
	return ds
}

// encode returns a snapshot's section. Each item is: index | region | u64 incarnation | sequence | count | its originals.
func (ds duplicateCopies) encode() (dst []byte) {
	for _, d := range ds {
		dst = d.origin.append(stored.AppendInt(dst, d.index))
		dst = stored.AppendInts(dst, int64(d.sequence), int64(d.count))
		dst = appendOriginalRefs(dst, d.originals)
	}
	return dst
}

func (ds *duplicateCopies) decode(section []byte) (err error) {
	fields := stored.Read(section)
	for len(fields.Rest()) > 0 && err == nil {
		d := duplicateCopy{index: fields.Int(), origin: readOrigin(&fields), sequence: fields.Uint(), count: int32(fields.Int())}
		d.originals, err = readOriginalRefs(&fields, d.count)
		*ds = append(*ds, d)
	}
	return cmp.Or(fields.Err(), err)
}

// Duplicates finds the messages that a producer has sent to more than one region. mu guards it, but for its index.
type Duplicates struct {
	*logEnv
	writer      *logWriter
	snapshots   *snapshots
	origins     *Origins
	replication *Replication

	index        messageIndex
	recentWrites recentWrites
	// receiptsWait says that a message which no other region holds has had no receipt.
	receiptsWait bool
}

// duplicateCheck is the search for the originals of an append. mu guards it.
type duplicateCheck struct {
	done      bool
	originals []OriginalRef
}

// recentWrites describes the entries that were last given to the writer, so that most appends can be cleared without
// searching the queue for an original.
type recentWrites struct {
	origin Origin
	// sameOrigin counts the latest entries of that origin, and sinceResent those after the last that is Resent.
	sameOrigin, sinceResent int
}

func (w *recentWrites) add(e *Entry) {
	if e.Origin != w.origin {
		w.origin, w.sameOrigin = e.Origin, 0
	}
	w.sameOrigin, w.sinceResent = w.sameOrigin+1, w.sinceResent+1
	if e.Resent {
		w.sinceResent = 0
	}
}

// readyToWrite reports whether the next append can go to the writer, and gives it its originals if it has any.
// If it cannot, the writer will get another event. mu is held.
func (dd *Duplicates) readyToWrite(next *queuedAppend) bool {
	p, e := &next.Value, &next.Value.entry
	if p.duplicateCheck == nil && e.Producer != "" && e.Kind == Message && dd.format != nil && dd.service.node.RegionVersion() >= version.V2 {
		if e.ExplicitIDs && !dd.summary.runs.off {
			// The entries behind this one must know that before it is confirmed.
			n := dd.summary.runs.name(e.Producer)
			n.explicit, n.lastUnreplicated = true, max(n.lastUnreplicated, e.Time)
		}
		if dd.originalInFlight(e) {
			return false
		}
		s := dd.candidateRunsOf(e)
		if len(dd.writer.inFlight()) > 0 && slices.ContainsFunc(s.takeovers, func(related runSuccession) bool { return related.later == nil }) {
			return false // its run may begin with an entry that is not yet confirmed
		}
		if len(s.runs) > 0 {
			p.duplicateCheck = dd.startDuplicateCheck(*e, s)
		}
	}
	if c := p.duplicateCheck; c != nil && !c.done {
		return false
	} else if c != nil && c.originals != nil && e.DuplicateOf == nil {
		e.setOriginals(c.originals)
		next.Raw = e.encodeInPlace()
	}
	dd.recentWrites.add(e)
	return true
}

// originalInFlight reports whether an entry that the writer has yet to confirm may have the same messages.
func (dd *Duplicates) originalInFlight(e *Entry) bool {
	under := dd.writer.inFlight()
	w, unknown := &dd.recentWrites, len(under)
	if e.Origin == w.origin {
		unknown -= w.sameOrigin
	}
	if unknown <= 0 {
		return false
	}
	n := dd.summary.runs.names[e.Producer]
	moved := n == nil || len(n.runs) != 1 || n.runs[0].origin != e.Origin
	anew := e.ExplicitIDs || n != nil && n.explicit || moved && dd.receiptsWait
	if !anew && !e.Resent && w.sinceResent >= len(under) {
		return false
	}
	for i := range under {
		other := &under[i].Value.entry
		if other.Producer != e.Producer || other.Origin == e.Origin || dd.origins.StartedHere(other) && dd.origins.StartedHere(e) {
			continue
		}
		if (e.Resent || other.Resent) && publishTimeOf(other) == publishTimeOf(e) || anew && !n.conflicts(e.Origin, n.latestOf(other.Origin)) {
			return true
		}
	}
	return false
}

// conflicts reports whether an origin's present run and another have lately used one sequence id for different
// messages. They are then two applications under one name, and comparing all that they send would slow both.
func (n *nameRuns) conflicts(origin Origin, other *producerRun) bool {
	against := func(r *producerRun, origin Origin) bool {
		return r != nil && r.conflictingOrigin == origin && r.conflictExplicit == n.explicit && time.Since(r.conflictSeen) < indexIdle
	}
	return other != nil && (against(other, origin) || against(n.latestOf(origin), other.origin))
}

type candidateRuns struct {
	runs []*producerRun
	// explicit says that an original in any of the runs may have another publish time. Otherwise that holds only in
	// the runs of takeovers.
	explicit  bool
	takeovers []runSuccession
}

// candidateRunsOf returns the runs that may have some of an entry's messages. The ids in its header do not say: they
// are one end of a batch, or lie below all of a batch that lost messages to deduplication. So every entry is opened
// until its own run has passed the other.
func (dd *Duplicates) candidateRunsOf(e *Entry) (s candidateRuns) {
	n := dd.summary.runs.names[e.Producer]
	if n == nil {
		return s
	}
	s.explicit = n.explicit || e.ExplicitIDs
	reached := int64(-1)
	outOfOrder := s.explicit && e.ProducerFirst > e.ProducerLast
	if mine := n.latestOf(e.Origin); mine != nil && mine.lastID <= e.ProducerLast && !outOfOrder {
		reached = mine.lastID
	}
	if s.explicit {
		reached -= disorderEntries // it may have batched the same messages by key in another way
	}
	for _, r := range n.runs {
		sameLog := r.origin == e.Origin || r.own && dd.origins.StartedHere(e)
		if sameLog || r.last < dd.chain.first || r.highestKnown && reached > r.highest || time.Since(r.unreadable) < indexIdle {
			continue
		}
		published := publishTimeOf(e)
		anew := s.explicit && !n.conflicts(e.Origin, r)
		if related, is := n.takeover(e, r); is && !s.explicit && dd.receiptsWait && !n.conflicts(e.Origin, r) {
			anew, s.takeovers = true, append(s.takeovers, related)
		}
		if anew || (e.Resent || published <= r.resent) && r.earliest <= published && published <= r.latest {
			s.runs = append(s.runs, r)
		}
	}
	return s
}

func (dd *Duplicates) startDuplicateCheck(e Entry, suspected candidateRuns) *duplicateCheck {
	check, format, runs := &duplicateCheck{}, dd.format, suspected.runs
	check.done = !dd.tasks.Go(func(ctx context.Context) {
		var c Comparison
		var differing []*producerRun
		opening, cancel := context.WithTimeout(ctx, batchReadTimeout)
		defer cancel()
		s := duplicateSearch{name: e.Producer, published: publishTimeOf(&e), explicit: suspected.explicit, resent: e.Resent}
		s.digests, _ = format.Digests(opening, &e) // none, if it fails
		if len(s.digests) > 0 {
			for _, related := range suspected.takeovers {
				if dd.takesOver(opening, related, format, s.digests) {
					s.retried = append(s.retried, related.other)
				}
			}
			c, differing = dd.compare(ctx, &s, runs)
		}
		dd.writer.update(func() {
			// After a message that differs, one that is alike is so by chance.
			clear(c.Originals[c.alike:])
			check.done, check.originals = true, originalRefsOf(c.Originals, e.Count)
			for _, r := range runs {
				// An entry from before the run's end is no sign of another application, since a backlog comes to an end.
				if check.originals != nil {
					r.misses = 0
				} else if s.published >= r.latest && lowestOf(s.digests) <= r.highest {
					r.misses++
				}
				if r.misses > maxMisses || slices.Contains(differing, r) {
					r.conflictingOrigin, r.conflictSeen, r.misses = e.Origin, time.Now(), 0
					r.conflictExplicit = s.explicit
				}
			}
		})
	})
	return check
}
