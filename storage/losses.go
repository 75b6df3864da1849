package storage

import (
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

// AbandonCopies stops waiting for the members of a ledger that are out of reach. What only they hold is then lost.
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
