package storage

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage/internal/ledger"
)

const (
	// A state up to smallState is kept in the record itself. One up to
	// largestInline goes there too when no ledger can be written.
	smallState    = 8 << 10
	largestInline = 768 << 10
	// Changes may add up to minChanges, or to the size of the whole, before it is written afresh.
	minChanges = 1 << 20
	pieceSize  = 1 << 20

	// snapshotCursor names the ledger of a large snapshot, as Pulsar names the cursor for its own.
	snapshotCursor = "pulsar.dedup"
)

var stateLogFormat = stored.Format{Name: "cursor or snapshot", Version: 1}

// stateLogRecord says where a state is: it starts as Inline, and each ledger's writes follow in order.
type stateLogRecord struct {
	Inline  []byte  `json:"inline,omitempty"`
	Ledgers []int64 `json:"ledgers,omitempty"`
	// Attributes are a cursor's. Version 1 drops them.
	Attributes *Attributes `json:"attributes,omitempty"`
}

// A write is cut into entries of: u8 version | u8 flags | a piece.
// One whose last piece is missing was never confirmed, and does not count.
const (
	replacesAll = 1 << iota
	continues
)

// stateLog keeps a state of any size durable, such as a cursor's acks or a log's snapshot. It stores a checkpoint of
// the whole state, and appends changes to a ledger. A small checkpoint is kept in the metadata record itself. It is
// not safe for concurrent use.
type stateLog struct {
	*logEnv
	part   string
	cursor string
	record stateLogRecord
	// attributes are for the next write of the record.
	attributes *Attributes
	// lostEntries says that load had to do without some writes.
	lostEntries bool

	// writer is nil unless the last ledger is open.
	writer       *ledger.BlockingWriter
	changeBudget int
}

func (env *logEnv) newStateLog(part, cursor string) *stateLog {
	return &stateLog{logEnv: env, part: part, cursor: cursor}
}

// load recovers the state log's ledgers, and passes each write to apply.
func (s *stateLog) load(ctx context.Context, record []byte, apply func(whole bool, data []byte) error) error {
	if err := stateLogFormat.Unmarshal(record, &s.record); err != nil {
		return err
	}
	s.attributes = s.record.Attributes
	if s.record.Inline != nil {
		if err := apply(true, s.record.Inline); err != nil {
			return err
		}
	}
	for _, id := range s.record.Ledgers {
		if err := s.loadLedger(ctx, id, apply); err != nil {
			return fmt.Errorf("cursor %s: %w", s.cursor, err)
		}
	}
	return nil
}

func (s *stateLog) loadLedger(ctx context.Context, id int64, apply func(whole bool, data []byte) error) error {
	ledgers := s.service.ledgers
	closed, err := ledgers.Recover(ctx, id, s.records.owner)
	if err != nil {
		return err
	}
	s.lostEntries = s.lostEntries || closed.EndUnknown()
	var data []byte
	// After a lost entry, there is no telling whether the next starts a write. Changes merge by union, so any may be left out.
	midWrite := false
	for next := int64(0); next < closed.Entries; {
		entries, err := ledgers.Read(ctx, id, next, closed.Entries, replayBytes)
		if err != nil {
			end, lost := s.service.knownLoss(ctx, id).Run(next)
			if !lost {
				return err
			}
			next, data, midWrite, s.lostEntries = end, nil, true, true
			continue
		}
		next += int64(len(entries))
		for _, entry := range entries {
			fields := stored.Read(entry)
			if err := stateLogFormat.Check(int(fields.Byte())); err != nil {
				return err
			}
			flags := fields.Byte()
			if flags&^(replacesAll|continues) != 0 {
				return fmt.Errorf("the %s has the flags %#x, which this binary does not know", stateLogFormat.Name, flags)
			}
			if midWrite {
				midWrite = flags&continues != 0
				continue
			}
			data = append(data, fields.Rest()...)
			if flags&continues != 0 {
				continue
			}
			if err := apply(flags&replacesAll != 0, data); err != nil {
				return err
			}
			data = nil
		}
	}
	return nil
}

// takesChanges reports whether the next write can be appendChanges.
func (s *stateLog) takesChanges() bool {
	return s.writer != nil && s.changeBudget > 0 && !s.shouldLeave(s.writer.Writer)
}

// appendChanges returns once they are durable. If it fails, the next write must be whole.
func (s *stateLog) appendChanges(ctx context.Context, changes []byte) error {
	s.changeBudget -= len(changes) + 32
	return s.write(ctx, 0, changes)
}

// checkpoint replaces the state, and opens a new ledger for the changes to come. If no ledger can be made, it saves
// the state in the metadata store, so that acks go on while bookies are down or full.
func (s *stateLog) checkpoint(ctx context.Context, whole []byte) error {
	err := s.checkpointToLedger(ctx, whole)
	if err != nil && len(whole) <= largestInline {
		return s.save(ctx, cluster.Change{}, stateLogRecord{Inline: whole})
	}
	return err
}

func (s *stateLog) checkpointToLedger(ctx context.Context, whole []byte) error {
	s.stopWriting()
	fresh, err := s.service.ledgers.Prepare(ctx, s.ledgerMetadata(s.cursor), s.placement(), true)
	if err != nil {
		return err
	}
	// A large state is safe only once it is in the new ledger, and until then the old ones are needed.
	before, after := s.record, stateLogRecord{Ledgers: []int64{fresh.ID}}
	first := stateLogRecord{Inline: whole, Ledgers: after.Ledgers}
	if len(whole) > smallState {
		first = stateLogRecord{Inline: before.Inline, Ledgers: slices.Concat(before.Ledgers, after.Ledgers)}
	}
	fresh.Revision, err = s.commit(ctx, fresh.Save(), first)
	if err != nil {
		return err
	}

	s.changeBudget = max(minChanges, len(whole))
	s.writer = s.service.ledgers.WriteBlocking(fresh, true)
	if len(whole) <= smallState {
		return nil
	}
	if err := s.write(ctx, replacesAll, whole); err != nil {
		_, _ = s.commit(ctx, cluster.Change{}, before) // if this fails, so does the log
		return err
	}
	_, err = s.commit(ctx, cluster.Change{}, after)
	return err
}

// checkpointAndClose replaces the state, and leaves no ledger open.
func (s *stateLog) checkpointAndClose(ctx context.Context, whole []byte) error {
	if len(whole) <= smallState {
		return s.save(ctx, cluster.Change{}, stateLogRecord{Inline: whole})
	}
	if err := s.checkpoint(ctx, whole); err != nil || s.writer == nil {
		return err
	}
	return s.save(ctx, s.writer.Finish().Save(), s.record)
}

// remove deletes the state log and its ledgers.
func (s *stateLog) remove(ctx context.Context) error {
	s.stopWriting()
	_, err := s.records.commit(ctx, cluster.Change{Deletes: append(ledgerKeys(s.record.Ledgers), s.records.partKey(s.part))})
	return err
}

func (s *stateLog) write(ctx context.Context, flags byte, data []byte) error {
	for more := true; more; {
		piece := data[:min(len(data), pieceSize)]
		data = data[len(piece):]
		header := []byte{byte(stateLogFormat.Version), flags}
		more = len(data) > 0
		if more {
			header[1] |= continues
		}
		s.writer.Add(append(header, piece...))
	}
	err := s.writer.Await(ctx, 0)
	if err != nil {
		s.stopWriting()
	}
	return err
}

func (s *stateLog) stopWriting() {
	if s.writer != nil {
		s.writer.Stop()
		s.writer = nil
	}
}

// save is commit for a record that has no open ledger.
func (s *stateLog) save(ctx context.Context, change cluster.Change, record stateLogRecord) error {
	s.stopWriting()
	_, err := s.commit(ctx, change, record)
	return err
}

// commit writes the record, and deletes the ledgers that it no longer names.
// Their writer, which is this state log, has stopped, so they need no closing first.
func (s *stateLog) commit(ctx context.Context, change cluster.Change, record stateLogRecord) (revision int64, err error) {
	record.Attributes = s.attributes
	change.Puts = append(change.Puts, cluster.Record{Key: s.records.partKey(s.part), Value: stateLogFormat.Marshal(record)})
	change.Deletes = append(change.Deletes, ledgerKeys(without(s.record.Ledgers, record.Ledgers))...)
	s.record = record
	return s.records.commit(ctx, change)
}

const (
	subscriptionTombstonesPart = "farewells"
	// subscriptionTombstonesCursor names their ledger, should they need one.
	subscriptionTombstonesCursor = "geminga.farewells"
)

// SubscriptionTombstones holds the tombstones of deleted replicated subscriptions, which keep another region from
// bringing them back. The replicator saves them here because the cursor's own record is gone.
type SubscriptionTombstones struct {
	mu       sync.Mutex // held while saving
	stateLog *stateLog
	data     []byte
}

func (t *SubscriptionTombstones) Get() []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.data
}

// Save durably replaces the tombstones. The log does not look into them.
func (t *SubscriptionTombstones) Save(ctx context.Context, data []byte) error {
	return t.stateLog.runTask(context.WithoutCancel(ctx), func(ctx context.Context) error {
		t.mu.Lock()
		defer t.mu.Unlock()
		err := t.stateLog.checkpointAndClose(ctx, data)
		if err == nil {
			t.data = data
		}
		return err
	})
}

func (t *SubscriptionTombstones) rewrite(ctx context.Context) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.stateLog.checkpointAndClose(ctx, t.data)
}

func (t *SubscriptionTombstones) apply(_ bool, data []byte) error {
	t.data = data
	return nil
}
