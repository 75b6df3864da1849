package storage

import (
	"slices"

	"github.com/geminga-mq/geminga/internal/sequence"
	"github.com/geminga-mq/geminga/internal/stored"
)

const (
	// A producer whose ids come out of order has so many ranges of them remembered, and as many
	// batches that have not been opened.
	manyRanges = sequence.MaxRanges
	// fewRanges is for one whose ids come in order, and for all once the log's producers take maxProducerBytes.
	fewRanges        = 2
	maxProducerBytes = 32 << 20

	producerOverhead, rangeBytes = 192, 16
)

// producerState is what a log remembers of one producer name.
type producerState struct {
	// last is the ProducerLast of its latest entry, and time that entry's, or zero if it has none.
	last, time int64
	ids        sequence.Set
	// unopened are its latest batches whose ids are not in ids, oldest first.
	unopened []unopenedBatch
	// replayed says that the highest ids were stored before the log was opened, perhaps by a node
	// of version 1, which told the producer only the first id of its last batch.
	replayed bool

	// These are not saved.
	appends  int64
	attached int32
	finished bool // its client has closed it for good
}

// unopenedBatch names an entry, and has its ProducerLast. The index is unknownIndex if only the producer's time leads to it.
type unopenedBatch struct{ index, last int64 }

const unknownIndex = -1

func (p *producerState) size(name string) int64 {
	return int64(producerOverhead + len(name) + rangeBytes*(len(p.ids.Ranges)+len(p.unopened)))
}

// headerIDs returns the ids that an entry is known to hold without opening it, and whether those are all.
func headerIDs(e *Entry) (ids sequence.Range, all bool) {
	if e.Count > 1 {
		return sequence.Range{First: e.ProducerFirst, Last: e.ProducerLast}, e.ProducerFirst < e.ProducerLast
	}
	return sequence.Range{First: e.ProducerFirst, Last: e.ProducerFirst}, e.ProducerFirst <= e.ProducerLast
}

// add takes in one of the producer's entries, and keeps at most so many ranges and batches.
func (p *producerState) add(e *Entry, keep int) {
	p.last, p.time = e.ProducerLast, e.Time
	p.appends++
	if e.InOrder {
		keep, p.replayed, p.ids.Estimated = fewRanges, false, false
	}
	switch ids, all := headerIDs(e); {
	case e.Kind == ControlEntry:
		highest := max(e.ProducerFirst, e.ProducerLast)
		p.ids, p.unopened, p.replayed = *sequence.Of(highest), nil, false
		p.ids.Forget(highest)
	case e.SequenceIDs != nil:
		if r := e.SequenceIDs.Ranges; len(r) > 0 && len(p.unopened) == 0 && r[0].First > p.ids.Highest() {
			p.replayed, p.ids.Estimated = false, false
		}
		p.ids.Merge(e.SequenceIDs)
	case all:
		p.ids.Add(ids)
	default:
		p.unopened, p.replayed = append(p.unopened, unopenedBatch{e.Index, e.ProducerLast}), !e.InOrder
	}
	p.ids.Keep(keep)
	p.forgetUnopened(len(p.unopened) - keep)
}

// forgetUnopened gives up so many of the oldest batches.
func (p *producerState) forgetUnopened(count int) {
	if count <= 0 {
		return
	}
	p.ids.Forget(p.unopened[count-1].last)
	p.unopened = slices.Delete(p.unopened, 0, count)
	if cap(p.unopened) > 4*len(p.unopened)+4 {
		p.unopened = append([]unopenedBatch(nil), p.unopened...)
	}
}

// producerTable is the derived state of a log's own producers.
type producerTable struct {
	byName map[string]*producerState
	// bytes is about the memory that they take.
	bytes int64
	// listed is the list in a snapshot's positional part, until the section that follows its order is written or read.
	listed []listedProducer
}

type listedProducer struct {
	name       string
	last, time int64
}

// change edits a name's record, which it makes if need be. keep is how many ranges there is room for.
func (t *producerTable) change(name string, edit func(p *producerState, keep int)) {
	p, keep := t.byName[name], manyRanges
	if p == nil {
		p = &producerState{last: -1}
		setKey(&t.byName, name, p)
	} else {
		t.bytes -= p.size(name)
	}
	if t.bytes > maxProducerBytes {
		keep = fewRanges
	}
	edit(p, keep)
	t.bytes += p.size(name)
}

// remove drops the names that are not attached and that gone chooses, and counts them.
func (t *producerTable) remove(gone func(name string, p *producerState) bool) (count int) {
	for name, p := range t.byName {
		if p.attached == 0 && gone(name, p) {
			t.bytes -= p.size(name)
			delete(t.byName, name)
			count++
		}
	}
	return count
}

// appendList encodes the producers that have an entry: a list of name | last | time.
func (t *producerTable) appendList(dst []byte) []byte {
	for name, p := range t.byName {
		if p.time != 0 {
			t.listed = append(t.listed, listedProducer{name, p.last, p.time})
		}
	}
	return stored.AppendList(dst, t.listed, func(dst []byte, p listedProducer) []byte {
		return stored.AppendInts(stored.AppendBytes(dst, p.name), p.last, p.time)
	})
}

func (t *producerTable) readList(fields *stored.Fields) {
	t.listed = stored.ReadList(fields, func() listedProducer { return listedProducer{fields.Text(), fields.Int(), fields.Int()} })
}

// encode follows appendList. For each producer listed: 1 if replayed | ids | list of unopened batches (index | last).
func (t *producerTable) encode() (details []byte) {
	for _, listed := range t.listed {
		p := t.byName[listed.name]
		details = stored.AppendInt(p.ids.Append(stored.AppendBool(details, p.replayed)), int64(len(p.unopened)))
		for _, b := range p.unopened {
			details = stored.AppendInts(details, b.index, b.last)
		}
	}
	t.listed = nil
	return details
}

// decode follows readList. A node of version 1 writes no details.
func (t *producerTable) decode(details []byte) (err error) {
	list := t.listed
	t.listed = nil
	fields := stored.Read(details)
	for _, listed := range list {
		read := producerState{last: listed.last, time: listed.time}
		if len(details) == 0 {
			read.unopened, read.replayed = []unopenedBatch{{unknownIndex, listed.last}}, true
			read.ids.Forget(listed.last)
		} else {
			read.replayed = fields.Bool()
			read.ids, err = sequence.Read(&fields)
			if err != nil {
				return err
			}
			read.unopened = stored.ReadList(&fields, func() unopenedBatch { return unopenedBatch{fields.Int(), fields.Int()} })
		}
		if read.time != 0 {
			t.change(listed.name, func(p *producerState, _ int) { *p = read })
		}
	}
	return fields.Err()
}
