package compaction

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/geminga-mq/geminga/internal/batch"
	"github.com/geminga-mq/geminga/storage"
)

const (
	// keysPerView keeps a view's table to a few megabytes.
	keysPerView = 1 << 15
	// keyCost is about what a key takes in a table, in bytes.
	keyCost = 80
	// probeEntries is how many entries are looked at in each step back through the log.
	probeEntries = 32
)

// View is what one consumer that reads compacted gets. It leaves out each message that an earlier one of its key
// outranks, as when a region returns with old writes. So a table view ends on the value that compaction keeps,
// in every region, without waiting for a compaction.
//
// Only an entry that is [storage.Entry.Late] or has duplicates is opened, along with those before it that may rank
// higher, so a topic with one writer costs nothing.
//
// The second copy of a resent message is a write like any other. It is left out too if the consumer has that very
// message as its key's value, or if another resend of the key follows at once.
type View struct {
	storage.CompactedView
	log     *storage.Log
	held    storage.CompactedView
	maxKeys int

	mu         sync.Mutex
	table      versionTable
	ackedAhead ackedAhead
	// readHereFrom is the index from which the consumer has had the entries from this log, and in its order.
	readHereFrom int64
	lastChunk    lastChunk
	// keys counts those in the tables.
	keys atomic.Int64
	// supersededRange is a run of indexes in which nothing is left to deliver; end is exclusive.
	supersededRange struct{ from, end int64 }
}

// NewView returns a view over that of a log's compacted ledger.
func NewView(log *storage.Log, compacted storage.CompactedView) *View {
	return &View{CompactedView: compacted, log: log, held: log.WithTrimmedSurvivors(), maxKeys: keysPerView}
}

// versionTable has the latest message of keys among the entries before next, if that is above floor.
type versionTable struct {
	versions latestByKey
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
	suspect := func(e storage.Entry) bool {
		return e.HasMessages() && (e.DuplicateOf != nil || v.isLate(&e) || e.Index < ackedEnd && v.ackedAhead.mayBeSuperseded(&e))
	}
	if !slices.ContainsFunc(read, suspect) {
		return read, nil
	}
	resends, read, err := latestResends(ctx, read)
	if err != nil {
		return nil, err
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	defer func() { v.keys.Store(int64(len(v.table.versions) + len(v.ackedAhead.versions))) }()
	read = slices.Clone(read) // the log's cache may share them
	for i := range read {
		if e := &read[i]; suspect(*e) {
			if err := v.filterEntry(ctx, e, resends); err != nil {
				return nil, err
			}
			if e.EarlierChunks != nil {
				return read[:i+1], nil // one such message at a time is enough to hold
			}
		}
	}
	return read, nil
}

func (v *View) isLate(e *storage.Entry) bool { return e.Late && !v.IsThinned(e.Index) }

// latestResends returns the latest of each key among some entries with duplicates, so that a producer which resends
// several values does not take a consumer back through them. It also returns the entries that it had room for.
func latestResends(ctx context.Context, read []storage.Entry) (latestByKey, []storage.Entry, error) {
	latest := latestByKey{}
	for i := range read {
		if len(latest) >= keysPerView {
			return latest, read[:i], nil
		}
		e := &read[i]
		if e.DuplicateOf == nil {
			continue
		}
		if _, chunked := chunkOf(e); !chunked {
			if err := eachKey(ctx, e, latest.compete); err != nil {
				return nil, nil, err
			}
		}
	}
	return latest, read, nil
}

func (v *View) Footprint() int64 { return keyCost * v.keys.Load() }

// filterEntry removes the messages of an entry that an earlier one supersedes, or a later one that the subscription has
// acked, and the duplicates that the consumer can do without.
func (v *View) filterEntry(ctx context.Context, e *storage.Entry, resends latestByKey) (err error) {
	// The tables come first, so that no two batches are open at once.
	late, overtaken := v.isLate(e), e.Index < v.ackedAhead.end() && v.ackedAhead.mayBeSuperseded(e)
	floor, delivered := v.deliveredOriginals(ctx, e)
	if late || delivered != nil {
		if err := v.advanceTable(ctx, e, floor); err != nil {
			return err
		}
	}
	if overtaken {
		if err := v.ackedAhead.loadVersionsFor(ctx, v.CompactedView, v.held, e.Index, v.maxKeys); err != nil {
			return err
		}
	}
	own, originals := versionOf(e), e.DuplicateOf
	holds := func(k keyHash, at int) bool {
		if late && v.table.versions[k].version.supersedes(own) || overtaken && v.ackedAhead.versions[k].supersedes(own) {
			return false
		}
		if original, has := originalOf(delivered, at); has && v.table.versions[k].messagePosition == original {
			return false
		}
		_, duplicate := originalOf(originals, at)
		next, follows := resends[k]
		if follows && next.index == e.Index {
			return next.at == at
		}
		return !duplicate || !follows || next.index < e.Index || own.supersedes(next.version)
	}
	var keep bool
	switch c, chunked := chunkOf(e); {
	case chunked && originals != nil:
		if c.last() && holds(c.key, 0) {
			e.EarlierChunks, err = earlierChunks(ctx, v.held, e.Index, c)
		}
		keep = e.EarlierChunks != nil
	case chunked && !c.last() && !holds(c.key, 0):
		var found bool
		own, found, err = v.lastChunk.find(ctx, v.held, e.Index, c)
		keep = !found || holds(c.key, 0)
	default:
		keep, err = filterByKey(ctx, e, holds)
	}
	e.Kind, e.DuplicateOf = storage.Message, nil
	if !keep {
		e.Kind, e.Count, e.Data = storage.Placeholder, 0, nil
	}
	return err
}

// deliveredOriginals returns those of an entry's originals that the consumer has met in this log, and a rank that
// is below them and not above the entry. Compaction may drop an original, so only what it has not been through counts.
func (v *View) deliveredOriginals(ctx context.Context, e *storage.Entry) (floor storage.Rank, delivered []storage.OriginalRef) {
	floor = e.Rank()
	for _, r := range e.DuplicateOf {
		if r.Index < max(v.readHereFrom, v.ackedAhead.end()) || v.log.Compacted().Compacts(r.Index) {
			continue
		}
		// One that cannot be read is only delivered again.
		if read, _ := v.log.Read(ctx, r.Index, 1, 1); len(read) > 0 && read[0].Index == r.Index {
			delivered = append(delivered, r)
			if stamp := read[0].Rank().Stamp; stamp <= floor.Stamp {
				floor = storage.Rank{Stamp: stamp - 1}
			}
		}
	}
	return floor, delivered
}

// filterByKey leaves in an entry the keys that hold, and the messages with no known key that are no duplicates. It
// reports whether anything is left.
func filterByKey(ctx context.Context, e *storage.Entry, holds func(k keyHash, at int) bool) (bool, error) {
	b, err := batch.TryOpen(ctx, e.Data)
	if b == nil {
		k, known := clearKey(e)
		return known && holds(k, 0) || !known && e.DuplicateOf == nil, err
	}
	defer b.Close()
	left, _, err := filterBatch(b, e, func(at int, m *batch.Message) bool {
		if m.Key != nil {
			return holds(keyOf(m), at)
		}
		_, duplicate := originalOf(e.DuplicateOf, at)
		return !duplicate
	})
	return left > 0, err
}

// advanceTable has the table cover the entries before one that rank above a floor.
func (v *View) advanceTable(ctx context.Context, e *storage.Entry, floor storage.Rank) (err error) {
	t := &v.table
	fits := t.versions != nil && t.next <= e.Index && t.floor.Compare(floor) <= 0 && (t.onlyBelow == 0 || e.Index < t.onlyBelow)
	if fits && (t.onlyBelow > 0 || e.Index-t.next <= readEntries) {
		if whole, err := v.fillTable(ctx, e.Index); whole || err != nil {
			return err
		}
		fits = false
	}
	start, err := v.scanStartFor(ctx, e.Index, floor)
	if err != nil {
		return err
	}
	if !fits || start > t.next {
		*t = versionTable{versions: latestByKey{}, floor: floor, next: start}
	}
	if whole, err := v.fillTable(ctx, e.Index); whole || err != nil {
		return err
	}
	// Too many keys were written meanwhile. Each pass over them then serves as many late keys as fit.
	*t, err = v.tableOfLateKeys(ctx, e, floor)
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
			err = eachKey(ctx, e, func(k keyHash, later latestMessage) {
				if earlier, found := t.versions[k]; (found || t.onlyBelow == 0) && later.beats(earlier) {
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

// tableOfLateKeys returns an empty table for the keys of an entry, and of the late or resent ones that follow it.
func (v *View) tableOfLateKeys(ctx context.Context, first *storage.Entry, floor storage.Rank) (t versionTable, err error) {
	t = versionTable{versions: latestByKey{}, floor: floor}
	_, end := v.held.Bounds()
	for e, err := range entries(ctx, v.held, first.Index, min(end, first.Index+int64(4*v.maxKeys))) {
		if err == nil && (e.Late || e.DuplicateOf != nil) {
			if e.Rank().Compare(t.floor) < 0 {
				t.floor = e.Rank()
			}
			err = eachKey(ctx, e, func(k keyHash, _ latestMessage) { t.versions[k] = latestMessage{} })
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

// For ties the view to a subscription. A subscription that comes from another region may have acked a key's latest
// value there, while an older value lies unacked before it in this log. The view then leaves out the older one too.
func (v *View) For(cursor *storage.Cursor) *View {
	if !cursor.Durable() || cursor.IsReplicated() {
		v.readHereFrom = cursor.Floor()
	}
	v.ackedAhead.acked = sync.OnceValue(cursor.MessagesAckedAhead)
	return v
}

// ackedAhead knows what a subscription had acked beyond its first unacked entry when its consumer began to read.
type ackedAhead struct {
	acked func() *roaring64.Bitmap // nil for a view of no subscription

	// versions has the keys of the unacked entries from first up to limit, each
	// with its highest version in the acked ones from first up to scanned.
	versions              map[keyHash]version
	first, limit, scanned int64
}

// end returns the index after the last acked message, or zero.
func (a *ackedAhead) end() int64 {
	if a.acked == nil || a.acked().IsEmpty() {
		return 0
	}
	return int64(a.acked().Maximum()) + 1
}

// mayBeSuperseded reports whether an entry is unacked and has a stamp, so that an acked one may supersede it.
func (a *ackedAhead) mayBeSuperseded(e *storage.Entry) bool {
	return e.Stamp != 0 && !a.acked().Contains(uint64(e.Index))
}

// loadVersionsFor makes versions cover the keys of the entry at an index. If it fails, the next call resumes where it
// stopped.
func (a *ackedAhead) loadVersionsFor(ctx context.Context, view, held entrySource, index int64, maxKeys int) error {
	if index < a.first || index >= a.limit {
		a.versions, a.first, a.limit, a.scanned = map[keyHash]version{}, index, index, index
		limit := index + 1
		for e, err := range entries(ctx, view, index, min(a.end(), index+int64(4*maxKeys))) {
			if err == nil && a.mayBeSuperseded(e) {
				err = eachKey(ctx, e, func(k keyHash, _ latestMessage) { a.versions[k] = version{} })
			}
			if err != nil {
				return err
			}
			limit = e.Index + 1
			if len(a.versions) >= maxKeys {
				break
			}
		}
		a.limit = limit
	}
	for e, err := range entries(ctx, held, a.scanned, a.end()) {
		if err == nil && e.Stamp != 0 && !a.mayBeSuperseded(e) {
			err = eachKey(ctx, e, func(k keyHash, acked latestMessage) {
				if highest, found := a.versions[k]; found && (highest.stamp == 0 || acked.version.supersedes(highest)) {
					a.versions[k] = acked.version
				}
			})
		}
		if err != nil {
			return err
		}
		a.scanned = e.Index + 1
	}
	a.scanned = a.end()
	return nil
}
