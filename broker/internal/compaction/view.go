package compaction

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// keysPerView keeps a view's table to a few megabytes.
	keysPerView = 1 << 15
	// keyCost is about what a key takes in a table, in bytes.
	keyCost = 64
	// probeEntries is how many entries are looked at in each step back through the log.
	probeEntries = 32
)

// View is what one consumer that reads compacted gets. It leaves out each message that an earlier one of its key
// outranks, as when a region returns with old writes. So a table view ends on the value that compaction keeps,
// in every region, without waiting for a compaction.
//
// What is left out of an entry depends only on the entries before it, and on those that [View.For] adds. Only a [storage.Entry.Late] entry
// is opened, along with those before it that may rank higher, so a topic with one writer costs nothing.
//
// It delivers the second copy of a resent message if that takes its key back from another value. See [resends].
type View struct {
	storage.CompactedView
	log     *storage.Log
	held    storage.CompactedView
	maxKeys int

	mu         sync.Mutex
	table      versionTable
	ackedAhead ackedAhead
	resends    resends
	lastChunk  lastChunk
	// keys counts those in the tables.
	keys atomic.Int64
	// supersededRange is a run of indexes in which nothing is left to deliver; end is exclusive.
	supersededRange struct{ from, end int64 }
}

// NewView returns a view over that of a log's compacted ledger.
func NewView(log *storage.Log, compacted storage.CompactedView) *View {
	return &View{CompactedView: compacted, log: log, held: log.WithTrimmedSurvivors(), maxKeys: keysPerView}
}

// versionTable has the highest version of keys among the entries before next, if that is above floor.
type versionTable struct {
	versions map[keyHash]version
	floor    storage.Rank
	next     int64
	// onlyBelow, unless zero, says that it has just the keys of the late entries from next up to that index.
	onlyBelow int64
}

// Read returns an entry whose messages are all superseded as a placeholder, and removes the superseded messages from a
// batch.
func (v *View) Read(ctx context.Context, from int64, maxEntries, maxBytes int) ([]storage.Entry, error) {
	read, err := v.CompactedView.Read(ctx, from, maxEntries, maxBytes)
	if err != nil {
		return nil, err
	}
	ackedEnd := v.ackedAhead.end()
	late := func(e *storage.Entry) bool { return e.Late && !v.IsThinned(e.Index) }
	suspect := func(e storage.Entry) bool {
		return e.Kind == storage.DuplicateCopy ||
			e.Kind == storage.Message && (late(&e) || e.Index < ackedEnd && v.ackedAhead.mayBeSuperseded(&e))
	}
	if !slices.ContainsFunc(read, suspect) {
		return read, nil
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	defer func() { v.keys.Store(int64(len(v.table.versions) + len(v.ackedAhead.versions) + len(v.resends.keys))) }()
	read = slices.Clone(read) // the log's cache may share them
	for i := range read {
		if e := &read[i]; suspect(*e) {
			if err := v.filterEntry(ctx, e, late(e), e.Index < ackedEnd && v.ackedAhead.mayBeSuperseded(e)); err != nil {
				return nil, err
			}
		}
	}
	return read, nil
}

// Footprint returns about how many bytes of memory the view's tables take.
func (v *View) Footprint() int64 { return keyCost * v.keys.Load() }

// filterEntry removes an entry's superseded messages. If late, it compares them with earlier entries. If overtaken, it
// compares them with later entries that the subscription has acked. Of a duplicate copy it also removes what the
// consumer has already.
func (v *View) filterEntry(ctx context.Context, e *storage.Entry, late, overtaken bool) (err error) {
	// The tables come first, so that no two batches are open at once.
	if late {
		if err := v.advanceTable(ctx, e); err != nil {
			return err
		}
	}
	if overtaken {
		if err := v.ackedAhead.loadVersionsFor(ctx, v.CompactedView, v.held, e.Index, v.maxKeys); err != nil {
			return err
		}
	}
	own, duplicate := versionOf(e), e.Kind == storage.DuplicateCopy
	holds := func(k keyHash) bool {
		if late && v.table.versions[k].supersedes(own) {
			return false
		}
		return !overtaken || !v.ackedAhead.versions[k].supersedes(own)
	}
	var keep bool
	switch c, chunked := chunkOf(e); {
	case chunked && duplicate:
		keep, err = v.replacesOriginal(ctx, e)
	case chunked && !c.last() && !holds(c.key):
		var found bool
		own, found, err = v.lastChunk.find(ctx, v.held, e.Index, c)
		keep = !found || holds(c.key)
	case duplicate:
		// Many are outranked by their originals, and then need no look at the entries since.
		err = eachKey(ctx, e, func(k keyHash, _ int) { keep = keep || holds(k) })
		if keep && err == nil {
			err = v.loadResendsFor(ctx, e)
		}
		if keep && err == nil {
			keep, err = filterByKey(ctx, e, false, func(k keyHash) bool { return holds(k) && !v.resends.keys[k].has(e) })
		}
	default:
		keep, err = filterByKey(ctx, e, true, holds)
	}
	e.ForPeers()
	if !keep {
		e.Kind, e.Count, e.Data = storage.Placeholder, 0, nil
	}
	return err
}

// filterByKey leaves in an entry the keys that hold, and reports whether anything is left. keyless says whether messages with no known key stay.
func filterByKey(ctx context.Context, e *storage.Entry, keyless bool, holds func(keyHash) bool) (bool, error) {
	b, err := batch.Open(ctx, e.Data)
	if isUnopenable(err) {
		k, known := clearKey(e)
		return known && holds(k) || !known && keyless, nil
	} else if err != nil {
		return false, err
	}
	defer b.Close()
	left, _, err := filterBatch(b, e, func(_ int, m *batch.Message) bool {
		return m.Key == nil && keyless || m.Key != nil && holds(keyOf(m))
	})
	return left > 0, err
}

// advanceTable has the table cover the entries before a late one that may outrank it.
func (v *View) advanceTable(ctx context.Context, e *storage.Entry) (err error) {
	t := &v.table
	fits := t.versions != nil && t.next <= e.Index && t.floor.Compare(e.Rank()) <= 0 && (t.onlyBelow == 0 || e.Index < t.onlyBelow)
	if fits && (t.onlyBelow > 0 || e.Index-t.next <= readEntries) {
		if whole, err := v.fillTable(ctx, e.Index); whole || err != nil {
			return err
		}
		fits = false
	}
	start, err := v.scanStartFor(ctx, e.Index, e.Rank())
	if err != nil {
		return err
	}
	if !fits || start > t.next {
		*t = versionTable{versions: map[keyHash]version{}, floor: e.Rank(), next: start}
	}
	if whole, err := v.fillTable(ctx, e.Index); whole || err != nil {
		return err
	}
	// Too many keys were written meanwhile. Each pass over them then serves as many late keys as fit.
	*t, err = v.tableOfLateKeys(ctx, e)
	if err == nil {
		_, err = v.fillTable(ctx, e.Index)
	}
	return err
}

// fillTable notes the entries up to an index, and reports false if their keys are too many.
func (v *View) fillTable(ctx context.Context, end int64) (whole bool, err error) {
	t := &v.table
	for e, err := range entries(ctx, v.held, t.next, end) {
		if err != nil {
			return false, err
		}
		if t.onlyBelow == 0 && len(t.versions) >= v.maxKeys {
			return false, nil
		}
		if e.Stamp == 0 || e.Rank().Compare(t.floor) > 0 {
			later := versionOf(e)
			err = eachKey(ctx, e, func(k keyHash, _ int) {
				if earlier, found := t.versions[k]; (found || t.onlyBelow == 0) && !earlier.supersedes(later) {
					t.versions[k] = later
				}
			})
		}
		if err != nil {
			return false, err
		}
		t.next = e.Index + 1
	}
	t.next = end
	return true, nil
}

// tableOfLateKeys returns an empty table for the keys of a late entry, and of those that follow it.
func (v *View) tableOfLateKeys(ctx context.Context, first *storage.Entry) (t versionTable, err error) {
	t = versionTable{versions: map[keyHash]version{}, floor: first.Rank()}
	_, end := v.held.Bounds()
	for e, err := range entries(ctx, v.held, first.Index, min(end, first.Index+int64(4*v.maxKeys))) {
		if err == nil && e.Late {
			if e.Rank().Compare(t.floor) < 0 {
				t.floor = e.Rank()
			}
			err = eachKey(ctx, e, func(k keyHash, _ int) { t.versions[k] = version{} })
		}
		if err != nil {
			return versionTable{}, err
		}
		t.onlyBelow = e.Index + 1
		if len(t.versions) >= v.maxKeys {
			break
		}
	}
	t.next, err = v.scanStartFor(ctx, first.Index, t.floor)
	if err != nil {
		return versionTable{}, err
	}
	t.onlyBelow = max(t.onlyBelow, first.Index+1)
	return t, nil
}

// scanStartFor returns an index before which no entry, of those before another, is above a rank.
// An entry that is not late ranks as high as all before it.
func (v *View) scanStartFor(ctx context.Context, before int64, rank storage.Rank) (int64, error) {
	first := v.held.Next(0)
	for step := int64(probeEntries); before-step > first; step *= 2 {
		probe, err := v.held.Read(ctx, before-step, probeEntries, readBytes)
		if err != nil {
			return 0, err
		}
		for _, e := range slices.Backward(probe) {
			if e.Index < before && e.Kind == storage.Message && !e.Late && (e.Stamp == 0 || e.Stamp < rank.Stamp) {
				return e.Index + 1, nil
			}
		}
	}
	return first, nil
}

// LastEntry returns the last entry before an index of which something is left, or nil. A reader
// that was promised one which is left out would wait for it for ever.
func (v *View) LastEntry(ctx context.Context, before int64) (*storage.Entry, error) {
	v.mu.Lock()
	known := v.supersededRange
	v.mu.Unlock()
	first, end := v.Next(0), before
	for step := int64(1); end > first; step *= 2 {
		from := max(end-step, first)
		if known.from < end && end <= known.end {
			end, step = known.from, 1
			from = max(end-step, first)
		} else if end > known.end {
			from = max(from, known.end)
		}
		var last *storage.Entry
		for e, err := range entries(ctx, v, from, end) {
			if err != nil {
				return nil, err
			}
			if e.Kind == storage.Message {
				last = e
			}
		}
		end = from
		if last != nil {
			v.mu.Lock()
			v.supersededRange.from, v.supersededRange.end = last.Index+1, before
			v.mu.Unlock()
			return last, nil
		}
	}
	return nil, nil
}
