package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/geminga-mq/geminga/cluster"
)

// Orphans are the places where references, ledgers' records and bookies' disks disagree.
type Orphans struct {
	// Unreferenced are records that no log, cursor or schema refers to.
	Unreferenced []int64 `json:"unreferenced"`
	// Dangling are references, by their keys in the metadata, to ledgers that have no record.
	Dangling []LedgerAt `json:"dangling"`
	// Stray is data with no record, by node. A deleted ledger's is here for a second or two.
	Stray []LedgerAt `json:"stray"`
	// Silent has, for each bookie that could not be asked, the reason.
	Silent map[string]string `json:"silent"`
}

// LedgerAt is a ledger and where it was met.
type LedgerAt struct {
	Ledger int64  `json:"ledger"`
	Where  string `json:"where"`
}

// Orphans can run beside any work. A record is written with its reference and deleted with it, and an id is
// never used again. So what seems amiss between two listings is so if a last look at the first finds it unchanged.
func (s *Service) Orphans(ctx context.Context) (Orphans, error) {
	o := Orphans{Unreferenced: []int64{}, Dangling: []LedgerAt{}, Stray: []LedgerAt{}, Silent: map[string]string{}}
	records, err := s.ledgers.List(ctx)
	if err != nil {
		return o, err
	}
	referrers, err := s.referrers(ctx)
	if err != nil {
		return o, err
	}
	listed := map[int64]bool{}
	var failure error
	gone := func(id int64) bool {
		_, err := s.ledgers.Get(ctx, id)
		if !errors.Is(err, ErrNoLedger) {
			failure = cmp.Or(failure, err)
		}
		return err != nil
	}
	for _, record := range records {
		listed[record.ID] = true
		if referrers[record.ID] == "" && !gone(record.ID) {
			o.Unreferenced = append(o.Unreferenced, record.ID)
		}
	}
	for id, key := range referrers {
		// Unreferenced ledgers alone are deleted before the record that names them.
		if listed[id] || strings.HasPrefix(key, unreferencedPrefix) || !gone(id) {
			continue
		}
		referrer, err := s.store.Get(ctx, key)
		if err != nil {
			return o, err
		}
		if ids, _ := referredBy(referrer); slices.Contains(ids, id) {
			o.Dangling = append(o.Dangling, LedgerAt{id, key})
		}
	}
	slices.SortFunc(o.Dangling, func(a, b LedgerAt) int { return cmp.Compare(a.Ledger, b.Ledger) })
	for _, node := range s.node.RegisteredNodes() {
		if !node.Bookie {
			continue
		}
		held, err := s.ledgers.HeldBy(ctx, node.Name)
		if err != nil {
			o.Silent[node.Name] = err.Error()
		}
		for _, id := range held {
			if !listed[id] && gone(id) {
				o.Stray = append(o.Stray, LedgerAt{id, node.Name})
			}
		}
	}
	return o, cmp.Or(failure, ctx.Err())
}

// referrers returns the key of a record that refers to each ledger.
func (s *Service) referrers(ctx context.Context) (map[int64]string, error) {
	keys := map[int64]string{}
	// A blob's ledger is unreferenced, then in a set, then unreferenced again. In this order, no listing misses it.
	for _, prefix := range []string{partsPrefix, unreferencedPrefix, blobSetPrefix, unreferencedPrefix} {
		records, err := s.store.List(ctx, prefix)
		if err != nil {
			return nil, err
		}
		for _, record := range records {
			ids, err := referredBy(record)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", record.Key, err)
			}
			for _, id := range ids {
				keys[id] = record.Key
			}
		}
	}
	// A part whose log has no head is never opened, so its ledgers would stay for ever.
	logs, err := s.Logs(ctx, "")
	heads := map[string]bool{}
	for _, name := range logs {
		heads[url.PathEscape(name)] = true
	}
	for id, key := range keys {
		if rest, isPart := strings.CutPrefix(key, partsPrefix); isPart {
			if log, _, _ := strings.Cut(rest, "/"); !heads[log] {
				delete(keys, id)
			}
		}
	}
	return keys, err
}

// referredBy returns the ledgers that a record names: a log's part, a blob set, or a list of unreferenced ledgers.
func referredBy(record cluster.Record) (ids []int64, err error) {
	_, part, _ := strings.Cut(strings.TrimPrefix(record.Key, partsPrefix), "/")
	switch {
	case strings.HasPrefix(record.Key, blobSetPrefix):
		set, err := parseBlobSet(record)
		return set.Ledgers, err
	case strings.HasPrefix(record.Key, unreferencedPrefix):
		var l unreferencedLedgers
		err = unreferencedFormat.Unmarshal(record.Value, &l)
		return l.Ledgers, err
	case strings.HasPrefix(part, segmentPart):
		var s Segment
		err = segmentFormat.Unmarshal(record.Value, &s)
		return []int64{s.Ledger}, err
	case part == compactedPart:
		var c compactedRecord
		err = compactedFormat.Unmarshal(record.Value, &c)
		return c.ledgers(), err
	}
	var j stateLogRecord
	err = stateLogFormat.Unmarshal(record.Value, &j)
	return j.Ledgers, err
}
