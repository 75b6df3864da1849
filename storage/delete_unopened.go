package storage

import (
	"cmp"
	"context"

	"github.com/geminga-mq/geminga/cluster"
)

// DeletedLogInfo is what the metadata alone says of a log. Marks and GapEnds may be behind, or empty.
type DeletedLogInfo struct {
	Generation     string
	Origin         Origin
	Marks, GapEnds Marks
}

// DeleteLog removes a log without opening it, so that no ledger has to be read. It first passes what it
// knows of the log to before, which may refuse. A Log that is open under that name fails at its next change.
func (s *Service) DeleteLog(ctx context.Context, name string, guard cluster.Guard, before func(DeletedLogInfo) error) error {
	l := &Log{service: s, records: &logRecords{store: s.node.Store(), name: name, owner: guard, onFailure: func(error) {}}}
	if found, err := l.records.load(ctx); err != nil || !found {
		return cmp.Or(err, ErrNoLog)
	}
	remains := DeletedLogInfo{Generation: l.records.head.Generation, Origin: Origin{Region: s.node.Region(), Incarnation: l.records.head.Incarnation}}
	var snapshot stateLogRecord
	if record, err := l.records.store.Get(ctx, l.records.partKey(snapshotPart)); err == nil && stateLogFormat.Unmarshal(record.Value, &snapshot) == nil {
		if summary, _, err := decodeSnapshot(snapshot.Inline); err == nil {
			remains.Marks, remains.GapEnds = summary.marks, summary.gapEnds
		}
	}
	if err := before(remains); err != nil {
		return err
	}
	if _, err := l.records.commitHead(ctx, cluster.Change{}, func(h *headRecord) { h.Deleting = true }); err != nil {
		return err
	}
	return l.deleteParts(ctx)
}
