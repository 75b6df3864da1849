package storage

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/geminga-mq/geminga/cluster"
)

// LogMetadata is what the metadata says of a log. Any node can read it, whoever has the log open.
type LogMetadata struct {
	Generation string
	Properties map[string]string
	Cursors    []string // the durable ones
}

// LogMetadata returns ErrNoLog for a log that does not exist, or is being deleted.
func (s *Service) LogMetadata(ctx context.Context, name string) (LogMetadata, error) {
	r := s.recordsOf(name, cluster.Guard{})
	found, err := r.load(ctx)
	if err == nil && (!found || r.head.Deleting) {
		err = ErrNoLog
	}
	if err != nil {
		return LogMetadata{}, fmt.Errorf("reading log %s: %w", name, err)
	}
	prefix := r.partKey(cursorPart)
	cursors, err := r.store.List(ctx, prefix)
	if err != nil {
		return LogMetadata{}, fmt.Errorf("reading the cursors of log %s: %w", name, err)
	}
	o := LogMetadata{Generation: r.head.Generation, Properties: r.head.Properties}
	for _, cursor := range cursors {
		o.Cursors = append(o.Cursors, strings.TrimPrefix(cursor.Key, prefix))
	}
	return o, nil
}

// Logs returns the names of the region's logs that start with a prefix.
func (s *Service) Logs(ctx context.Context, prefix string) ([]string, error) {
	records, err := s.store.List(ctx, headPrefix+prefix)
	names := make([]string, len(records))
	for i, record := range records {
		names[i] = strings.TrimPrefix(record.Key, headPrefix)
	}
	return names, err
}

// HasLog reports whether the region has a log of that name.
func (s *Service) HasLog(ctx context.Context, name string) (bool, error) {
	record, err := s.store.Get(ctx, headPrefix+name)
	return record.Revision != 0, err
}

// Generations returns the generation of each log whose name starts with a prefix.
func (s *Service) Generations(ctx context.Context, prefix string) (map[string]string, error) {
	records, err := s.store.List(ctx, headPrefix+prefix)
	generations := make(map[string]string, len(records))
	for _, record := range records {
		var h headRecord
		if err := headFormat.Unmarshal(record.Value, &h); err != nil {
			return nil, err
		}
		generations[strings.TrimPrefix(record.Key, headPrefix)] = h.Generation
	}
	return generations, err
}

// FollowLogs tells seen of the region's logs that start with a prefix, returns, and then
// tells it of each that is made, changed or deleted, from one goroutine until stop.
func (s *Service) FollowLogs(ctx context.Context, prefix string, seen func(name string, exists bool)) (stop func(), err error) {
	return s.store.Watch(ctx, headPrefix+prefix, func(record cluster.Record) {
		seen(strings.TrimPrefix(record.Key, headPrefix), record.Value != nil)
	})
}

// DeletedLogInfo is what the metadata alone says of a log. Marks and GapEnds may be behind, or empty.
type DeletedLogInfo struct {
	Generation     string
	Origin         Origin
	Marks, GapEnds Marks
}

// DeleteLog removes a log without opening it, so that no ledger has to be read. It first passes what it
// knows of the log to before, which may refuse. A Log that is open under that name fails at its next change.
func (s *Service) DeleteLog(ctx context.Context, name string, guard cluster.Guard, before func(DeletedLogInfo) error) error {
	r := s.recordsOf(name, guard)
	if found, err := r.load(ctx); err != nil || !found {
		return cmp.Or(err, ErrNoLog)
	}
	remains := DeletedLogInfo{Generation: r.head.Generation, Origin: Origin{Region: s.node.Region(), Incarnation: r.head.Incarnation}}
	var snapshot stateLogRecord
	if record, err := r.store.Get(ctx, r.partKey(snapshotPart)); err == nil && stateLogFormat.Unmarshal(record.Value, &snapshot) == nil {
		if summary, _, err := decodeSnapshot(snapshot.Inline); err == nil {
			remains.Marks, remains.GapEnds = summary.marks, summary.gapEnds
		}
	}
	if err := before(remains); err != nil {
		return err
	}
	return r.delete(ctx)
}
