package storage

import (
	"cmp"
	"context"

	"github.com/geminga-mq/geminga/cluster"
)

// Remains is what the metadata alone says of a log. Marks and Passed may be behind, or empty.
type Remains struct {
	Generation    string
	Origin        Origin
	Marks, Passed Marks
}

// DeleteLog removes a log without opening it, so that no ledger has to be read. It first passes what it
// knows of the log to before, which may refuse. A Log that is open under that name fails at its next change.
func (s *Service) DeleteLog(ctx context.Context, name string, guard cluster.Guard, before func(Remains) error) error {
	l := &Log{service: s, records: &records{store: s.node.Store(), name: name, owner: guard, lost: func(error) {}}}
	if found, err := l.records.load(ctx); err != nil || !found {
		return cmp.Or(err, ErrNoLog)
	}
	remains := Remains{Generation: l.records.head.Generation, Origin: Origin{Region: s.node.Region(), Life: l.records.head.Life}}
	var snapshot journalRecord
	if record, err := l.records.store.Get(ctx, l.records.partKey(snapshotPart)); err == nil && journalFormat.Unmarshal(record.Value, &snapshot) == nil {
		if summary, _, err := decodeSnapshot(snapshot.Inline); err == nil {
			remains.Marks, remains.Passed = summary.marks, summary.passed
		}
	}
	if err := before(remains); err != nil {
		return err
	}
	if _, err := l.records.commitHead(ctx, cluster.Change{}, func(h *head) { h.Deleting = true }); err != nil {
		return err
	}
	return l.erase(ctx)
}
