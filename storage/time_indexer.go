package storage

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/tasks"
)

// IndexTimes is called once, after SetProducerFormat. A ledger has no timeIndex if it was recovered, or written by a node
// of version 1, and a search must then read all of it. If those are more than one ledger's worth, this indexes them
// in the background, and saves the indexes.
func (l *Log) IndexTimes() {
	l.mu.Lock()
	defer l.mu.Unlock()
	var unindexed []*segment
	var bytes int64
	for _, s := range l.chain.segments {
		if s.Sealed && s.covered() < s.Entries {
			unindexed, bytes = append(unindexed, s), bytes+s.Bytes
		}
	}
	if bytes <= l.service.ledgerSize {
		return
	}
	l.tasks.Go(func(ctx context.Context) {
		for _, s := range unindexed {
			for pause := time.Second; l.indexSegment(ctx, s) != nil; pause = min(2*pause, time.Minute) {
				if !tasks.Sleep(ctx, pause) {
					return
				}
			}
		}
	})
}

// indexSegment leaves a ledger that has lost entries as it is, since they may come back.
func (l *Log) indexSegment(ctx context.Context, s *segment) error {
	leave, err := l.service.readLimiter.acquireBackground(ctx)
	if err != nil {
		return err
	}
	defer leave()
	began := time.Now()
	if _, _, err := l.searchSegment(ctx, s, &timeSearch{millis: math.MaxInt64}); err != nil {
		return err
	}
	tasks.Sleep(ctx, time.Since(began)) // which leaves the disks to clients half of the time
	return l.whileOpen(ctx, func(ctx context.Context) error {
		l.mu.Lock()
		wanted := s.covered() == s.Entries && slices.Contains(l.chain.segments, s)
		record := cluster.Record{Key: l.records.partKey(s.part()), Value: segmentFormat.Marshal(s)}
		l.mu.Unlock()
		if !wanted {
			return nil
		}
		_, err := l.records.commit(ctx, cluster.Change{Puts: []cluster.Record{record}})
		return err
	})
}
