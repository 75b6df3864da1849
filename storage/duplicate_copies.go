package storage

import (
	"context"
	"slices"
	"sort"
	"time"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/version"
	"github.com/geminga-mq/geminga/storage/internal/acks"
)

// A producer that changes regions resends what had no receipt, and the region that it left may have stored that too.
// The two entries then reach each log in either order. A log stores the second as a DuplicateCopy, which is not
// delivered. It is still stored whole and numbered, since a peer may get that one first. An ack of it in another
// region counts here as an ack of its originals.

// maxMisses is how many entries in a row may be sought in a run in vain, before they are taken for another application's.
const maxMisses = 64

// maxDuplicateCopies bounds the duplicate copies whose originals a log remembers. After a failover, a subscription may
// get the messages of older ones again.
const maxDuplicateCopies = 128 << 10

// OriginalRef is the messages of one earlier entry that a DuplicateCopy has too.
type OriginalRef struct {
	Index int64
	// Others has a 1 for each message of that entry which it has not. It is nil if the two have the same messages in the same order.
	Others []uint64
}

func appendOriginalRefs(dst []byte, list []OriginalRef) []byte {
	dst = stored.AppendInt(dst, int64(len(list)))
	for _, r := range list {
		dst = stored.AppendInt(stored.AppendInt(dst, r.Index), int64(len(r.Others)))
		for _, word := range r.Others {
			dst = stored.AppendInt(dst, int64(word))
		}
	}
	return dst
}

func readOriginalRefs(fields *stored.Fields) (list []OriginalRef) {
	for range fields.Count() {
		r := OriginalRef{Index: fields.Int()}
		for range fields.Count() {
			r.Others = append(r.Others, fields.Uint())
		}
		list = append(list, r)
	}
	return list
}

// originalRefsOf groups the originals of all of an entry's messages. It returns nil if some message has none.
func originalRefsOf(originals []Original) (list []OriginalRef) {
	identical := true
	for i, o := range originals {
		if !o.Found {
			return nil
		}
		identical = identical && o.Index == originals[0].Index && int(o.place) == i && int(o.count) == len(originals)
	}
	if identical && len(originals) > 0 {
		return []OriginalRef{{Index: originals[0].Index}}
	}
	for _, o := range originals {
		at := slices.IndexFunc(list, func(r OriginalRef) bool { return r.Index == o.Index })
		if at < 0 {
			others := make([]uint64, (o.count+63)/64)
			for i := range o.count {
				others[i/64] |= 1 << (i % 64)
			}
			at, list = len(list), append(list, OriginalRef{Index: o.Index, Others: others})
		}
		list[at].Others[o.place/64] &^= 1 << (o.place % 64)
	}
	return list
}

// duplicateCopy is what a log remembers of a numbered DuplicateCopy.
type duplicateCopy struct {
	index     int64
	origin    Origin
	sequence  uint64
	originals []OriginalRef
}

// ackOriginals adds the originals to a set of indexes, as far as the duplicate copy is among some acks. It reports
// whether it is among them, wholly or in part.
func (d *duplicateCopy) ackOriginals(acked SequenceSet, indexes *acks.Set) bool {
	whole, remaining := acked.Has(d.origin, d.sequence), acked.Remaining(d.origin, d.sequence)
	for _, original := range d.originals {
		switch {
		case whole && original.Others == nil:
			indexes.Ack(original.Index)
		case whole:
			indexes.AckPart(original.Index, original.Others)
		case remaining != nil && original.Others == nil:
			indexes.AckPart(original.Index, remaining)
		}
	}
	return whole || remaining != nil
}

// duplicateCopies are in the order of their indexes. An item never changes, so a copy of the slice can be read without a lock.
type duplicateCopies []duplicateCopy

func duplicateCopyOf(e *Entry) *duplicateCopy {
	return &duplicateCopy{index: e.Index, origin: e.Origin, sequence: e.Sequence, originals: e.DuplicateOf}
}

func (ds *duplicateCopies) add(e *Entry) {
	if e.Kind == DuplicateCopy && !e.Local {
		*ds = append((*ds)[max(len(*ds)+1-maxDuplicateCopies, 0):], *duplicateCopyOf(e))
	}
}

// from returns those from an index on.
func (ds duplicateCopies) from(index int64) duplicateCopies {
	ds = ds[sort.Search(len(ds), func(i int) bool { return ds[i].index >= index }):]
	if len(ds) == 0 {
		return nil
	}
	return ds
}

func (ds duplicateCopies) ackOriginals(acked SequenceSet, indexes *acks.Set) {
	for i := range ds {
		ds[i].ackOriginals(acked, indexes)
	}
}

func (ds *duplicateCopies) forget(h horizon) { *ds = ds.from(h.first) }

// encode returns a snapshot's section. Each item is: index | region | u64 incarnation | sequence | its originals.
func (ds duplicateCopies) encode() (dst []byte) {
	for _, d := range ds {
		dst = appendOriginalRefs(stored.AppendInt(d.origin.append(stored.AppendInt(dst, d.index)), int64(d.sequence)), d.originals)
	}
	return dst
}

func (ds *duplicateCopies) decode(section []byte) error {
	fields := stored.Read(section)
	for len(fields.Rest()) > 0 {
		*ds = append(*ds, duplicateCopy{index: fields.Int(), origin: readOrigin(&fields), sequence: fields.Uint(), originals: readOriginalRefs(&fields)})
	}
	return fields.Err()
}

// Duplicates finds the messages that a producer has sent to more than one region. mu guards it, but for its index.
type Duplicates struct {
	*logEnv
	chain       *chain
	summary     *summary
	reader      entryReader
	writer      *logWriter
	snapshots   *snapshots
	origins     *Origins
	producers   *Producers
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

// readyToWrite reports whether the next append can go to the writer, and makes it a DuplicateCopy if it is one.
// If it cannot, the writer will get another event. mu is held.
func (dd *Duplicates) readyToWrite(next *queuedAppend) bool {
	p, e := &next.Value, &next.Value.entry
	if p.duplicateCheck == nil && e.Producer != "" && e.Kind == Message && dd.producers.format != nil && dd.service.node.RegionVersion() >= version.V2 {
		if dd.originalInFlight(e) {
			return false
		}
		s := dd.candidateRunsOf(e)
		if len(dd.writer.queue.InFlight()) > 0 && slices.ContainsFunc(s.takeovers, func(related takeover) bool { return related.later == nil }) {
			return false // its run may begin with an entry that is not yet confirmed
		}
		if len(s.runs) > 0 {
			p.duplicateCheck = dd.startDuplicateCheck(*e, s)
		}
	}
	if c := p.duplicateCheck; c != nil && !c.done {
		return false
	} else if c != nil && c.originals != nil && e.Kind == Message {
		e.Kind, e.DuplicateOf = DuplicateCopy, c.originals
		next.Raw = e.encodeInPlace()
	}
	dd.recentWrites.add(e)
	return true
}

// originalInFlight reports whether an entry that the writer has yet to confirm may have the same messages.
func (dd *Duplicates) originalInFlight(e *Entry) bool {
	under := dd.writer.queue.InFlight()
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
		if (e.Resent || other.Resent) && publishTimeOf(other) == publishTimeOf(e) || anew && !n.conflicts(e.Origin, n.runOf(other.Origin)) {
			return true
		}
	}
	return false
}

func (n *nameRuns) runOf(origin Origin) *producerRun {
	if n == nil {
		return nil
	}
	return n.latestOf(origin)
}

// conflicts reports whether an origin's present run and another have lately used one sequence id for different
// messages. They are then two applications under one name, and comparing all that they send would slow both.
func (n *nameRuns) conflicts(origin Origin, other *producerRun) bool {
	against := func(r *producerRun, origin Origin) bool {
		return r != nil && r.conflictingOrigin == origin && time.Since(r.conflictSeen) < indexIdle
	}
	return other != nil && (against(other, origin) || against(n.runOf(origin), other.origin))
}

// candidateRuns is the producer runs in which an entry's originals may be.
type candidateRuns struct {
	runs []*producerRun
	// explicit says that an original in any of the runs may have another publish time. Otherwise that holds only in
	// the runs of takeovers.
	explicit  bool
	takeovers []takeover
}

// candidateRunsOf returns no runs unless they may have all of an entry's messages.
func (dd *Duplicates) candidateRunsOf(e *Entry) (s candidateRuns) {
	n := dd.summary.runs.names[e.Producer]
	if n == nil {
		return s
	}
	other := func(r *producerRun) bool {
		return r.origin != e.Origin && r.last >= dd.chain.first && (!r.own || !dd.origins.StartedHere(e))
	}
	if !slices.ContainsFunc(n.runs, func(r *producerRun) bool { return other(r) && r.mayHave(e.ProducerLast) }) {
		return s
	}
	s.explicit = n.explicit || e.ExplicitIDs
	published := publishTimeOf(e)
	for _, r := range n.runs {
		if !other(r) || time.Since(r.unreadable) < indexIdle {
			continue
		}
		anew := s.explicit && !n.conflicts(e.Origin, r)
		if related, is := n.takeover(e, r); is && !s.explicit && dd.receiptsWait && !n.conflicts(e.Origin, r) {
			anew, s.takeovers = true, append(s.takeovers, related)
		}
		if anew || (e.Resent || published <= r.resent) && r.earliest <= published && published <= r.latest {
			s.runs = append(s.runs, r)
		}
	}
	if !slices.ContainsFunc(s.runs, func(r *producerRun) bool { return r.mayHave(e.ProducerLast) }) {
		return candidateRuns{}
	}
	return s
}

func (r *producerRun) mayHave(id int64) bool {
	return id >= r.lowest && (!r.highestKnown || id <= r.highest)
}

func (dd *Duplicates) startDuplicateCheck(e Entry, suspected candidateRuns) *duplicateCheck {
	check, format, runs := &duplicateCheck{}, dd.producers.format, suspected.runs
	check.done = !dd.tasks.Go(func(ctx context.Context) {
		var c Comparison
		var differing []*producerRun
		opening, cancel := context.WithTimeout(ctx, batchReadTimeout)
		defer cancel()
		if digests, err := format.Digests(opening, &e); err == nil && len(digests) > 0 {
			s := duplicateSearch{name: e.Producer, digests: digests, published: publishTimeOf(&e), explicit: suspected.explicit, resent: e.Resent}
			for _, related := range suspected.takeovers {
				if dd.takesOver(opening, related, format, digests) {
					s.retried = append(s.retried, related.other)
				}
			}
			c, differing = dd.compare(ctx, &s, runs)
		}
		dd.writer.update(func() {
			check.done, check.originals = true, originalRefsOf(c.Originals)
			for _, r := range runs {
				if check.originals != nil {
					r.misses = 0
				} else if r.mayHave(e.ProducerLast) {
					r.misses++
				}
				if r.misses > maxMisses || slices.Contains(differing, r) {
					r.conflictingOrigin, r.conflictSeen, r.misses = e.Origin, time.Now(), 0
				}
			}
		})
	})
	return check
}
