package storage

import (
	"context"
	"fmt"
	"strings"
)

// LogMetadata is what the metadata says of a log. Any node can read it, whoever has the log open.
type LogMetadata struct {
	Generation string
	Properties map[string]string
	Cursors    []string // the durable ones
}

// LogMetadata returns ErrNoLog for a log that does not exist, or is being deleted.
func (s *Service) LogMetadata(ctx context.Context, name string) (LogMetadata, error) {
	r := &logRecords{store: s.node.Store(), name: name}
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
