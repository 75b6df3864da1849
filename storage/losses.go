package storage

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/internal/tasks"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

const (
	lossesPrefix = "losses/"
	maxNotices   = 32
)

var lossesFormat = stored.Format{Name: "record of a log's losses", Version: 1}

// Loss is the entries of one ledger that no bookie within reach can read.
type Loss struct {
	Ledger   int64             `json:"ledger"`
	Metadata map[string]string `json:"-"`
	Entries  []EntryRange      `json:"entries"`
	Count    int64             `json:"count"`
	// UnreachableNodes says of each node that may have a copy all the same why it cannot be asked.
	UnreachableNodes []string `json:"unreachableNodes"`
	// EndUnknown says that the ledger cannot be closed without those nodes, so its log does not open.
	EndUnknown bool `json:"endUnknown,omitempty"`
}

func describeLoss(s ledger.Loss) (loss Loss, lacks bool) {
	loss = Loss{Ledger: s.Ledger.ID, Metadata: s.Ledger.Metadata, Entries: []EntryRange{}, UnreachableNodes: []string{}, EndUnknown: s.Unrecoverable}
	for _, r := range s.Entries {
		loss.Entries = append(loss.Entries, EntryRange{r.First, r.End - 1})
		loss.Count += r.End - r.First
	}
	for _, node := range slices.Sorted(maps.Keys(s.Unreachable)) {
		loss.UnreachableNodes = append(loss.UnreachableNodes, node+" ("+s.Unreachable[node]+")")
	}
	return loss, loss.Count > 0 || loss.EndUnknown
}

// Losses returns those that the region's bookies have come upon. With none, it costs one call to each.
func (s *Service) Losses(ctx context.Context) ([]Loss, error) {
	return s.LossesIn(ctx, s.ledgers.Suspects(ctx))
}

// LossesIn asks the members of some ledgers.
func (s *Service) LossesIn(ctx context.Context, ledgers []int64) (losses []Loss, err error) {
	answers, err := tasks.Map(slices.Compact(slices.Sorted(slices.Values(ledgers))), func(id int64) (ledger.Loss, error) {
		answer, err := s.ledgers.Loss(ctx, id)
		if err != nil && !errors.Is(err, ErrNoLedger) {
			return ledger.Loss{}, err
		}
		return answer, nil
	})
	for _, answer := range answers {
		if loss, lacks := describeLoss(answer); lacks {
			losses = append(losses, loss)
		}
	}
	return losses, err
}

// knownLoss returns what a ledger is certain to have lost, which is nothing if that cannot be found out.
func (s *Service) knownLoss(ctx context.Context, id int64) ledger.Loss {
	loss, _ := s.ledgers.Loss(ctx, id) // the error to tell is that of the read which led here
	return loss
}

// LedgersOf returns the ledgers of a log, whether or not it can be opened.
func (s *Service) LedgersOf(ctx context.Context, name string) (ledgers []int64, err error) {
	parts, err := s.store.List(ctx, (&logRecords{name: name}).partKey(""))
	for i := 0; i < len(parts) && err == nil; i++ {
		var ids []int64
		ids, err = referredBy(parts[i])
		ledgers = append(ledgers, ids...)
	}
	return ledgers, err
}

func (s *Service) AbandonCopies(ctx context.Context, id int64) error {
	return s.ledgers.AbandonCopies(ctx, id)
}

// ReplaceBlob stores a blob again, if no sound copy of it is left.
func (s *Service) ReplaceBlob(ctx context.Context, id int64, blob []byte) error {
	loss, err := s.ledgers.Loss(ctx, id)
	if err != nil || len(loss.Entries) == 0 {
		return err
	}
	return s.ledgers.Replace(ctx, loss, 0, [][]byte{blob})
}

// Losses keeps the record of what a log has lost, and restores or gives up the entries that have no sound copy.
type Losses struct {
	*logEnv
	cursors    *cursorSet
	snapshots  *snapshots
	origins    *Origins
	compactor  *Compactor
	tombstones *SubscriptionTombstones

	// restoring lets one ledger's lost entries be restored or given up at a time.
	restoring sync.Mutex
}

// LostRun returns the end of the run of entries, from an index on, that are certain to have no sound copy in this region.
func (ls *Losses) LostRun(ctx context.Context, index int64) (end int64, lost bool) {
	ls.mu.Lock()
	if index < ls.chain.first || index >= ls.chain.end {
		ls.mu.Unlock()
		return 0, false
	}
	s := *ls.chain.segmentOf(index)
	ls.mu.Unlock()
	end, lost = ls.service.readerOf(&s).loss(ctx, &s).Run(index - s.Start)
	return min(s.Start+end, s.end()), lost
}

// LossRecord is what a log has lost for good.
type LossRecord struct {
	// Created tells the log from an earlier one of its name, which a release that keeps no such record has deleted.
	Created int64 `json:"created"`
	// GivenUp counts the entries that an operator has given up.
	GivenUp int64 `json:"givenUp,omitempty"`
	// Notices tell of losses that the log has gone on without, until an operator has seen them.
	Notices []string `json:"notices,omitempty"`
	// LastLedger and LastEntries are what was last given up, so that an attempt which is repeated counts once.
	LastLedger  int64        `json:"lastLedger,omitempty"`
	LastEntries []EntryRange `json:"lastEntries,omitempty"`
}

// LossRecord returns that of a log, or ErrNoLog.
func (s *Service) LossRecord(ctx context.Context, name string) (LossRecord, error) {
	r := s.recordsOf(name, cluster.Guard{})
	if err := r.load(ctx); err != nil {
		return LossRecord{}, err
	}
	record, err := r.store.Get(ctx, lossesPrefix+name)
	var losses LossRecord
	if err == nil && record.Revision != 0 {
		err = lossesFormat.Unmarshal(record.Value, &losses)
	}
	if created := r.head.Load().Created; losses.Created != created {
		losses = LossRecord{Created: created}
	}
	return losses, err
}

// FollowLossRecords passes each log's record to seen, returns, and then passes each change until stop.
// That of a deleted log is zero.
func (s *Service) FollowLossRecords(ctx context.Context, seen func(log string, record LossRecord)) (stop func(), err error) {
	return s.store.Watch(ctx, lossesPrefix, func(record cluster.Record) {
		var losses LossRecord
		if record.Value != nil {
			if err := lossesFormat.Unmarshal(record.Value, &losses); err != nil {
				losses.Notices = []string{err.Error()}
			}
		}
		seen(strings.TrimPrefix(record.Key, lossesPrefix), losses)
	})
}

// editLossRecord is called while the log is being opened, or under housekeeping.
func (ls *Losses) editLossRecord(ctx context.Context, edit func(*LossRecord)) error {
	losses, err := ls.service.LossRecord(ctx, ls.records.name)
	if err != nil {
		return err
	}
	edit(&losses)
	_, err = ls.records.commit(ctx, cluster.Change{Puts: []cluster.Record{{Key: lossesPrefix + ls.records.name, Value: lossesFormat.Marshal(losses)}}})
	return err
}

func (ls *Losses) addNotice(ctx context.Context, notice string) error {
	ls.service.logger.Error("a log has lost data", "log", ls.records.name, "loss", notice)
	return ls.editLossRecord(ctx, func(r *LossRecord) {
		if !slices.Contains(r.Notices, notice) {
			r.Notices = append(r.Notices[max(len(r.Notices)+1-maxNotices, 0):], notice)
		}
	})
}

// ClearNotices records that an operator has seen them.
func (ls *Losses) ClearNotices(ctx context.Context, seen []string) error {
	return ls.whileOpen(ctx, func(ctx context.Context) error {
		return ls.editLossRecord(ctx, func(r *LossRecord) {
			r.Notices = without(r.Notices, seen)
		})
	})
}

// messageMagic starts a message, and is followed by the CRC-32C of the rest.
const messageMagic = 0x0e01

// checksumAt finds the producer's checksum in an entry of a log or of a compacted ledger, or returns -1.
func checksumAt(raw []byte) int {
	for _, decode := range []func([]byte) (Entry, error){decodeEntry, decodeSurvivor} {
		if e, err := decode(raw); err == nil && e.HasMessages() && len(e.Data) > 2 && binary.BigEndian.Uint16(e.Data) == messageMagic {
			return len(raw) - len(e.Data) + 2
		}
	}
	return -1
}

// restoreEntries is how many lost entries are dealt with at a time.
const restoreEntries = 1024

// Fetch returns, in order and as this log would store them, some of an origin's entries from one number to
// another. It returns none if none is to be had.
type Fetch func(ctx context.Context, origin Origin, first, last uint64) []Entry

// lostEntry is what is known of an entry that has no sound copy.
type lostEntry struct {
	// id is its place in its ledger.
	id int64
	// Entry has no Data. Unless headerSound, it has only its index and perhaps its number.
	Entry
	headerSound bool
}

// restorer puts entries in the place of those that one ledger of a log has lost.
type restorer struct {
	losses *Losses
	loss   ledger.Loss
	// One of these is set, unless the ledger holds no messages of the log.
	segment   *Segment
	compacted *compactedLedger
	count     int64 // of its entries
}

func (ls *Losses) newRestorer(ctx context.Context, id int64) (*restorer, error) {
	loss, err := ls.service.ledgers.Loss(ctx, id)
	r := &restorer{losses: ls, loss: loss}
	if c := ls.chain.compacted.Load(); c.exists() && c.Ledger == id {
		r.compacted, r.count = c, c.Entries
	}
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if i := slices.IndexFunc(ls.chain.segments, func(s *Segment) bool { return s.Ledger == id }); i >= 0 {
		r.segment, r.count = new(*ls.chain.segments[i]), ls.chain.segments[i].Entries
	}
	return r, err
}

// Restore stores again, under their own ids, those lost entries of a ledger that memory, the log or fetch can give.
func (ls *Losses) Restore(ctx context.Context, id int64, fetch Fetch) (restored int64, err error) {
	ls.restoring.Lock()
	defer ls.restoring.Unlock()
	r, err := ls.newRestorer(ctx, id)
	if err != nil || len(r.loss.Entries) == 0 {
		return 0, err
	}
	if name, isStateLog := r.loss.Ledger.Metadata["pulsar/cursor"]; isStateLog {
		return 0, ls.whileOpen(ctx, func(ctx context.Context) error { return ls.rewriteStateLog(ctx, name) })
	}
	if err := r.restoreDirectory(ctx); err != nil {
		return 0, err
	}
	err = r.each(func(lost []lostEntry) error {
		found := r.find(ctx, lost, fetch)
		if err := r.restoreDeliveryTimes(ctx, found); err != nil {
			return err
		}
		if err := r.write(ctx, found); err != nil {
			return err
		}
		restored += int64(len(found))
		return ctx.Err()
	})
	return restored, err
}

// GiveUp counts the lost entries of a ledger, and puts in their place entries that nobody is given. To a
// peer, those are numbers that this region cannot give it. Of a ledger that is not the log's, it only counts.
// Entries that were lost after the listing stay, since no other region has been asked for them.
func (ls *Losses) GiveUp(ctx context.Context, listed Loss) (Loss, error) {
	ls.restoring.Lock()
	defer ls.restoring.Unlock()
	id := listed.Ledger
	r, err := ls.newRestorer(ctx, id)
	r.loss.Entries = slices.DeleteFunc(r.loss.Entries, func(now volume.Range) bool { return !covers(listed.Entries, EntryRange{now.First, now.End - 1}) })
	loss, lacks := describeLoss(r.loss)
	if err != nil || !lacks {
		return loss, err
	}
	if len(loss.UnreachableNodes) > 0 {
		return loss, errors.New("a node that may have a copy is out of reach")
	}
	if c := r.compacted; c != nil && c.directoryLost {
		loss.Count = r.loss.Ledger.Entries
	}
	err = ls.whileOpen(ctx, func(ctx context.Context) error {
		return ls.editLossRecord(ctx, func(record *LossRecord) {
			repeated := record.LastLedger == id && !slices.ContainsFunc(loss.Entries, func(now EntryRange) bool { return !covers(record.LastEntries, now) })
			if !repeated {
				record.GivenUp += loss.Count
			}
			record.LastLedger, record.LastEntries = id, loss.Entries[:min(len(loss.Entries), restoreEntries)]
		})
	})
	if err != nil {
		return loss, err
	}
	ls.service.logger.Warn("giving up entries that have no sound copy", "log", ls.records.name, "ledger", id, "entries", loss.Entries)
	if c := r.compacted; c != nil && c.directoryLost {
		return loss, ls.compactor.Drop()
	}
	err = r.each(func(lost []lostEntry) error {
		r.replaceWithGaps(ctx, lost)
		return r.write(ctx, lost)
	})
	if err == nil && r.segment != nil {
		err = ls.whileOpen(ctx, ls.snapshots.rewrite)
	}
	return loss, err
}

func covers(ranges []EntryRange, r EntryRange) bool {
	return slices.ContainsFunc(ranges, func(outer EntryRange) bool { return outer[0] <= r[0] && r[1] <= outer[1] })
}

// each passes the lost messages to work, some at a time.
func (r *restorer) each(work func([]lostEntry) error) error {
	for _, run := range r.loss.Entries {
		for first, end := run.First, min(run.End, r.count); first < end; first += restoreEntries {
			if err := work(r.describe(first, min(first+restoreEntries, end))); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *restorer) describe(first, end int64) (lost []lostEntry) {
	ls := r.losses
	ls.mu.Lock()
	defer ls.mu.Unlock()
	for id := first; id < end; id++ {
		decode, index := decodeEntry, id
		if r.compacted != nil {
			decode, index = decodeSurvivor, r.compacted.nth(id)
		} else {
			index += r.segment.Start
		}
		e, err := decode(r.loss.Headers[id])
		if err != nil {
			e = Entry{}
			if index >= ls.chain.first {
				e.Origin, e.Sequence = ls.summary.sequenceIndex.numberAt(index)
			}
			e.Local = e.Sequence == 0
		}
		e.Index, e.Data = index, nil
		lost = append(lost, lostEntry{id: id, Entry: e, headerSound: err == nil})
	}
	return lost
}

// find returns those of some lost entries that it could give their content back.
func (r *restorer) find(ctx context.Context, lost []lostEntry, fetch Fetch) (found []lostEntry) {
	take := func(e lostEntry, original Entry) {
		// What compaction had left of a batch cannot be told from the batch.
		if r.compacted != nil && (e.Surviving != nil || !e.headerSound && original.Count > 1) {
			return
		}
		original.Index = e.Index
		if e.headerSound && (original.Kind == e.Kind || original.HasMessages() && e.HasMessages()) {
			e.Data = original.Data
		} else {
			e.Entry = r.asStoredHere(original)
		}
		found = append(found, e)
	}
	wanted := map[Origin][]lostEntry{}
	for _, e := range lost {
		if r.compacted != nil {
			if original, _ := r.losses.entryAt(ctx, e.Index); original != nil && original.Kind == Message {
				take(e, *original)
				continue
			}
		}
		if !e.Local {
			wanted[e.Origin] = append(wanted[e.Origin], e)
		}
	}
	for origin, rest := range wanted {
		for len(rest) > 0 {
			before := len(rest)
			for _, fetched := range fetch(ctx, origin, rest[0].Sequence, rest[len(rest)-1].Sequence) {
				for ; len(rest) > 0 && rest[0].Sequence <= fetched.Sequence; rest = rest[1:] {
					if rest[0].Sequence == fetched.Sequence {
						take(rest[0], fetched)
					}
				}
			}
			if len(rest) == before {
				break
			}
		}
	}
	slices.SortFunc(found, func(a, b lostEntry) int { return cmp.Compare(a.id, b.id) })
	return found
}

// asStoredHere gives an entry whose header is lost what only this log had set in it, or what is safe in place of that.
func (r *restorer) asStoredHere(e Entry) Entry {
	ls := r.losses
	e.Late = e.Stamp != 0 && (e.Late || !ls.origins.StartedHere(&e))
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if rest := ls.summary.duplicateCopies.from(e.Index); r.segment != nil && e.Kind == Message && len(rest) > 0 && rest[0].index == e.Index {
		e.setOriginals(rest[0].originals)
	}
	return e
}

// restoreDeliveryTimes puts in the schedule the times that were lost with some entries' headers. It comes before the
// entries can be read, and saves the snapshot, since no replay will pass them again.
func (r *restorer) restoreDeliveryTimes(ctx context.Context, found []lostEntry) error {
	ls, changed := r.losses, false
	ls.mu.Lock()
	for _, e := range found {
		if r.segment != nil && !e.headerSound && e.Due > 0 {
			ls.summary.schedule.Add(e.Index, e.Due)
			changed = true
		}
	}
	ls.mu.Unlock()
	if !changed {
		return nil
	}
	return ls.whileOpen(ctx, ls.snapshots.rewrite)
}

// replaceWithGaps turns consecutive lost entries into ones that only keep their place, and their number.
func (r *restorer) replaceWithGaps(ctx context.Context, lost []lostEntry) {
	// Searches by time take the log's own entries to be in order, so a time that is unknown must not be too early.
	ls, time := r.losses, int64(0)
	if r.segment != nil {
		time = r.segment.Written
	}
	if before, _ := ls.reader.Read(ctx, lost[0].Index-1, 1, 1); len(before) > 0 && (before[0].Local || before[0].Origin == ls.origins.current()) {
		time = before[0].Time
	}
	for i, e := range lost {
		blank := Entry{Index: e.Index, Kind: Placeholder, Local: true, Time: cmp.Or(e.Time, time)}
		if !e.Local {
			blank.Kind, blank.Local, blank.Origin, blank.GapStart, blank.Sequence = Gap, false, e.Origin, e.Sequence, e.Sequence
		}
		lost[i].Entry = blank
	}
}

// write stores entries, which are in order, and tells the cursors of those that are no messages.
func (r *restorer) write(ctx context.Context, entries []lostEntry) error {
	ls := r.losses
	for len(entries) > 0 {
		var raw [][]byte
		for size := 0; len(raw) < len(entries) && size < replayBytes && entries[len(raw)].id == entries[0].id+int64(len(raw)); {
			e := &entries[len(raw)].Entry
			size += len(e.Data)
			if r.compacted != nil {
				raw = append(raw, encodeSurvivor(e))
			} else {
				raw = append(raw, e.encode())
			}
		}
		if err := ls.service.ledgers.Replace(ctx, r.loss, entries[0].id, raw); err != nil {
			return err
		}
		if r.segment != nil {
			ls.hide(entries[:len(raw)])
		}
		entries = entries[len(raw):]
	}
	return nil
}

func (ls *Losses) hide(entries []lostEntry) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	for i := range entries {
		e := &entries[i].Entry
		if e.Kind == Message {
			continue
		}
		ls.summary.hidden.Add(uint64(e.Index))
		if e.Kind == Gap {
			ls.summary.recordGap(e.Origin, e.Sequence, ls.origins.current())
		}
		ls.cursors.onEntryAppended(e)
	}
}

// restoreDirectory writes again the directory of a compacted ledger, which was read before it was damaged.
func (r *restorer) restoreDirectory(ctx context.Context) error {
	c := r.compacted
	if c == nil || c.directoryLost || r.loss.Entries[len(r.loss.Entries)-1].End <= c.Entries {
		return nil
	}
	pieces := slices.Collect(slices.Chunk(c.directory(), pieceSize))
	return r.losses.service.ledgers.Replace(ctx, r.loss, c.Entries, pieces)
}

// rewriteStateLog saves afresh, from memory, the state whose ledgers go by a name.
func (ls *Losses) rewriteStateLog(ctx context.Context, name string) (err error) {
	switch name {
	case snapshotCursor:
		err = ls.snapshots.rewrite(ctx)
	case subscriptionTombstonesCursor:
		err = ls.tombstones.rewrite(ctx)
	}
	ls.mu.Lock()
	c := ls.cursors.named(name)
	ls.mu.Unlock()
	if err != nil || c == nil {
		return err
	}
	return c.changeAndSave(ctx, func() {})
}
