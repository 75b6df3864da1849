package storage

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

// maxUnconfirmedCompactedBytes bounds the bytes of a new compacted ledger that are not yet confirmed.
const maxUnconfirmedCompactedBytes = 8 << 20

var errCompacting = errors.New("the log is being compacted already")

// Compactor keeps a log's compacted ledger, lets one Compaction at a time replace it, and holds back from trimming the
// entries that are yet to be compacted.
type Compactor struct {
	*logEnv
	properties *Properties
	trimmer    *Trimmer

	// record is as the metadata has it, and is replaced, never changed. Guarded by housekeeping.
	record *compactedRecord
	// Guarded by mu.
	due, running bool
}

// KeepUncompacted has the log keep every entry until it has been compacted. One
// that has a compacted ledger does so anyway, since that would otherwise go stale.
func (cp *Compactor) KeepUncompacted(keep bool) {
	cp.mu.Lock()
	defer cp.mu.Unlock()
	cp.due = keep
}

// uncompactedFrom returns the index from which compaction has a claim on the entries. mu is held.
func (cp *Compactor) uncompactedFrom() int64 {
	if c := cp.chain.compacted.Load(); c.exists() {
		return c.Horizon
	}
	if cp.due || cp.running || cp.requested() > 0 {
		return cp.trimmer.firstUntruncated()
	}
	return math.MaxInt64
}

type CompactedInfo struct {
	SegmentInfo
	// Horizon is the index of the first entry that has not been compacted.
	Horizon int64
}

func (cp *Compactor) Info() (CompactedInfo, bool) {
	c := cp.chain.compacted.Load()
	return CompactedInfo{SegmentInfo{Ledger: c.Ledger, Entries: c.Entries, Bytes: c.Bytes}, c.Horizon}, c.exists()
}

// Drop deletes the log's compacted ledger. It fails while another is being made.
func (cp *Compactor) Drop() error {
	c, err := cp.NewCompaction()
	if err != nil {
		return err
	}
	defer c.Close()
	return cp.whileOpen(context.Background(), func(ctx context.Context) error {
		cp.chain.compacted.Store(noSurvivors)
		_, err := cp.save(ctx, cluster.Change{}, compactedRecord{})
		return err
	})
}

// Compaction replaces a log's compacted ledger. Its user reads the log's
// CompactedView, which stays whole meanwhile, and decides what survives: Begin,
// Add for each survivor, Commit, and in any case Close.
type Compaction struct {
	compactor *Compactor
	next      *compactedLedger
	writer    *ledger.BlockingWriter // nil unless a new ledger is being written
}

// NewCompaction starts the only compaction that the log can have at a time.
func (cp *Compactor) NewCompaction() (*Compaction, error) {
	cp.mu.Lock()
	defer cp.mu.Unlock()
	if cp.running {
		return nil, errCompacting
	}
	cp.running = true
	return &Compaction{compactor: cp}, nil
}

// setDraft names the ledger that is being written, or with zero deletes it. Like every change of the record it is not
// cut short, so what follows knows the outcome.
func (cp *Compactor) setDraft(change cluster.Change, draft int64) (revision int64, err error) {
	err = cp.whileOpen(context.Background(), func(ctx context.Context) (err error) {
		record := *cp.record
		record.Draft = draft
		revision, err = cp.save(ctx, change, record)
		return err
	})
	return revision, err
}

// Begin makes the ledger that is to stand for the entries below a horizon.
func (c *Compaction) Begin(ctx context.Context, horizon int64, metadata map[string]string) error {
	cp := c.compactor
	draft, err := cp.service.ledgers.Prepare(ctx, metadata, cp.placement(), false)
	if err == nil {
		draft.Revision, err = cp.setDraft(draft.Save(), draft.ID)
	}
	if err != nil {
		return err
	}
	c.next = &compactedLedger{compactedRecord: compactedRecord{Ledger: draft.ID, Horizon: horizon, Covered: cp.spansOnceCompacted(horizon)}}
	first, _ := cp.reader.Bounds()
	c.next.tombstones = *cp.chain.compacted.Load().tombstones.Clone()
	c.next.tombstones.RemoveRange(0, uint64(first))
	c.writer = cp.service.ledgers.WriteBlocking(draft, false)
	return nil
}

// Add writes a survivor: an entry as it was read, but for its Data and Surviving. They come in the log's order.
func (c *Compaction) Add(ctx context.Context, e *Entry) error {
	next := c.next
	last := len(next.sources) - 1
	if e.Index >= next.Horizon || last >= 0 && e.Index < next.sources[last].end {
		return fmt.Errorf("entry %d is out of place in a ledger compacted up to %d", e.Index, next.Horizon)
	}
	if last < 0 || next.sources[last].ledger != e.Position.Ledger {
		next.sources = append(next.sources, sourceLedger{ledger: e.Position.Ledger, start: e.Index - e.Position.Entry})
		last++
	}
	next.sources[last].end = e.Index + 1
	next.indexes.Add(uint64(e.Index))
	next.Entries++
	next.noteSurvivor(e)
	c.compactor.mu.Lock()
	published := c.compactor.publishTime(e)
	c.compactor.mu.Unlock()
	next.add(published, len(e.Data))
	return c.write(ctx, encodeSurvivor(e))
}

func (c *Compaction) write(ctx context.Context, raw []byte) error {
	c.writer.Add(raw)
	return c.writer.Await(ctx, maxUnconfirmedCompactedBytes)
}

// Commit closes the ledger and puts it in the place of the former, in one change.
func (c *Compaction) Commit(ctx context.Context) error {
	cp, next := c.compactor, c.next
	next.Directory = next.directory()
	if len(next.Directory) > smallState {
		for piece := range slices.Chunk(next.Directory, pieceSize) {
			if err := c.write(ctx, piece); err != nil {
				return err
			}
			next.Pieces++
		}
		next.Directory = nil
	}
	if err := c.writer.Await(ctx, 0); err != nil {
		return err
	}
	closed := c.writer.Finish()
	next.Bytes = closed.Bytes
	return cp.whileOpen(context.Background(), func(ctx context.Context) error {
		_, err := cp.save(ctx, closed.Save(), next.compactedRecord)
		if err == nil {
			c.writer = nil
			cp.chain.compacted.Store(next)
		}
		return err
	})
}

// Close deletes a ledger that was not committed. If it cannot, whoever opens the log next does.
func (c *Compaction) Close() {
	cp := c.compactor
	if c.writer != nil {
		c.writer.Stop()
		_, _ = cp.setDraft(cluster.Change{}, 0) // a failure fails the log
	}
	cp.mu.Lock()
	defer cp.mu.Unlock()
	cp.running = false
}

// compactionProperty is the index up to which a compaction was last asked for.
const compactionProperty = "compactBelow"

// Request records, durably, that the entries below an index are to be compacted. Zero takes that back.
func (cp *Compactor) Request(ctx context.Context, below int64) error {
	value := ""
	if below > 0 {
		value = strconv.FormatInt(below, 10)
	}
	if cp.properties.Get(compactionProperty) == value {
		return nil
	}
	return cp.properties.Set(ctx, compactionProperty, value)
}

// Requested returns the index that was given to Request if no compaction has reached it, or else zero.
func (cp *Compactor) Requested() int64 {
	cp.mu.Lock()
	defer cp.mu.Unlock()
	return cp.requested()
}

func (cp *Compactor) requested() int64 {
	if below := cp.properties.index(compactionProperty); below > cp.firstUncompacted() {
		return below
	}
	return 0
}

// firstUncompacted returns the index at which the next compaction would begin. mu is held.
func (cp *Compactor) firstUncompacted() int64 {
	return max(cp.chain.compacted.Load().Horizon, cp.trimmer.firstUntruncated())
}

// KeptForCompaction returns the end of the closed ledgers that would be trimmed, but that the
// compacted ledger would then miss their keys. It is zero if there are none, or if a threshold sees to them.
func (cp *Compactor) KeptForCompaction(now time.Time) (below int64) {
	cp.mu.Lock()
	defer cp.mu.Unlock()
	for _, s := range cp.expiredOnceCompacted(now) {
		if s.Sealed && s.end() > cp.firstUncompacted() {
			below = s.end()
		}
	}
	return below
}

// expiredOnceCompacted returns the segments that have expired, or only wait for KeptForCompaction to be acted on. mu is held.
func (cp *Compactor) expiredOnceCompacted(now time.Time) (expired []*Segment) {
	if cp.chain.compacted.Load().exists() && !cp.due {
		_, expired = cp.trimmer.expired(now, compactionHold)
	}
	return expired
}

// load also deletes the ledger of a compaction that never finished.
func (cp *Compactor) load(ctx context.Context, record []byte) error {
	c := &compactedLedger{}
	if err := compactedFormat.Unmarshal(record, &c.compactedRecord); err != nil {
		return err
	}
	cp.record = new(c.compactedRecord)
	if c.Draft != 0 {
		c.Draft = 0
		if _, err := cp.save(ctx, cluster.Change{}, c.compactedRecord); err != nil {
			return err
		}
	}
	if c.Ledger == 0 {
		return nil
	}
	directory := c.Directory
	for next, end := c.Entries, c.Entries+c.Pieces; next < end; {
		pieces, err := cp.service.ledgers.Read(ctx, c.Ledger, next, end, replayBytes)
		if err != nil {
			if _, lost := cp.service.knownLoss(ctx, c.Ledger).Run(next); !lost {
				return err
			}
			c.Entries, c.directoryLost = 0, true
			cp.chain.compacted.Store(c)
			return nil
		}
		directory, next = append(directory, slices.Concat(pieces...)...), next+int64(len(pieces))
	}
	if err := c.readDirectory(directory); err != nil {
		return fmt.Errorf("the directory of compacted ledger %d is damaged: %w", c.Ledger, err)
	}
	cp.chain.compacted.Store(c)
	return nil
}

// save writes the record, and in the same change deletes the ledgers
// that it no longer names. housekeeping is held, or the log is being opened.
func (cp *Compactor) save(ctx context.Context, change cluster.Change, record compactedRecord) (revision int64, err error) {
	key, named := cp.records.partKey(compactedPart), record.ledgers()
	if len(named) > 0 {
		change.Puts = append(change.Puts, cluster.Record{Key: key, Value: compactedFormat.Marshal(record)})
	} else {
		change.Deletes = append(change.Deletes, key)
	}
	change.Deletes = append(change.Deletes, ledgerKeys(without(cp.record.ledgers(), named))...)
	cp.record = &record
	return cp.records.commit(ctx, change)
}

// spansOnceCompacted returns what compactedSpans will once a compaction has reached a horizon.
func (cp *Compactor) spansOnceCompacted(horizon int64) []Span {
	cp.mu.Lock()
	defer cp.mu.Unlock()
	former, from := cp.chain.compacted.Load(), cp.firstUncompacted()
	covered, through := cp.summary.compactedSpans(former), cp.summary.sequenceIndex.through(horizon)
	all := []Span{}
	for i := range cp.summary.sequenceIndex {
		o := &cp.summary.sequenceIndex[i]
		spans := slices.DeleteFunc(slices.Clone(covered), func(s Span) bool { return s.Origin != o.origin })
		next := uint64(firstSequence)
		for _, missing := range o.missing(from) {
			spans, next = appendSpan(spans, Span{o.origin, next, min(missing.First-1, through.Of(o.origin))}), missing.Last+1
		}
		spans = appendSpan(spans, Span{o.origin, next, through.Of(o.origin)})
		all = append(all, spans[max(len(spans)-maxMissingSpans, 0):]...)
	}
	return all
}

// DroppedTombstone records that an entry, which need not survive, holds a tombstone that does not.
func (c *Compaction) DroppedTombstone(index int64) { c.next.tombstones.Add(uint64(index)) }

// KeptUnstable records that a tombstone survives because it is not stable. See CausalStability.
func (c *Compaction) KeptUnstable() { c.next.Unstable++ }

// KeepsUnstable reports whether the compacted ledger has tombstones that another compaction may drop.
func (cp *Compactor) KeepsUnstable() bool { return cp.chain.compacted.Load().Unstable > 0 }
