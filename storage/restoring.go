package storage

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/geminga-mq/geminga/storage/internal/ledger"
	"github.com/geminga-mq/geminga/storage/internal/volume"
)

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
