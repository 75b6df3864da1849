// Package tables reads a region's topics, and its audit records, as rows for SQL.
//
// [Columns] defines a table, and [Region.Open] returns the [Reader] of its rows. Opening a table fixes its end, so a
// query does not see what is published while it runs. The package only reads, through the admin API, and creates no
// subscription.
package tables

import (
	"context"
	"fmt"
	"time"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/names"
)

const (
	eventsTopic  = "__change_events"
	adminChanges = "__admin_changes"
)

// A value has no type, so that SQLite keeps each as it is given.
var (
	messageColumns = []string{
		"id TEXT", "time TEXT", "key TEXT", "origin TEXT", "properties TEXT", "value",
		"partition INTEGER", "producer TEXT", "event_time TEXT", "schema_version INTEGER", "error TEXT",
	}
	eventColumns  = []string{"id TEXT", "time TEXT", "changed_by TEXT", "region TEXT", "topic TEXT", "scope TEXT", "policy TEXT", "action TEXT", "value TEXT"}
	changeColumns = []string{"time TEXT", "changed_by TEXT", "region TEXT", "tenant TEXT", "namespace TEXT", "policy TEXT", "action TEXT", "value TEXT"}
)

// Columns defines the columns of a table, as in CREATE TABLE.
func Columns(table string) ([]string, error) {
	topic, err := names.ParseTopic(table)
	switch {
	case table == adminChanges:
		return changeColumns, nil
	case err != nil:
		return nil, fmt.Errorf(`%w; name a table like "tenant/namespace/topic"`, err)
	case !topic.Persistent:
		return nil, fmt.Errorf("%s stores no messages; read it with `geminga consume`", topic)
	case topic.Local == eventsTopic:
		return eventColumns, nil
	}
	return messageColumns, nil
}

// Region is where tables come from.
type Region struct {
	Node *nodeclient.Client
	// LittleEndian is how the Go client writes primitive integers. Every other writes them big-endian, under the same schema.
	LittleEndian bool
	Progress     func(format string, args ...any)
	// Notice tells of what is missing from a table.
	Notice func(text string)
}

// Reader adds a table's rows.
type Reader func(ctx context.Context, add func(row ...any) error) error

// Open fixes where a table ends: its reader leaves out what is published later.
func (r Region) Open(ctx context.Context, table string) (Reader, error) {
	if table == adminChanges {
		return r.openAdminChanges(ctx)
	}
	topic, err := names.ParseTopic(table)
	if err != nil {
		return nil, err
	}
	s, err := r.openScan(ctx, topic)
	if err != nil {
		return nil, err
	}
	if topic.Local == eventsTopic {
		return s.events, nil
	}
	return s.messages, nil
}

// timeOf writes a time as SQLite's functions do, so that it compares with theirs. Zero is NULL.
func timeOf(millis int64) any {
	if millis == 0 {
		return nil
	}
	return formatTime(time.UnixMilli(millis))
}

func formatTime(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05.000") }

func textOrNull(text string) any {
	if text == "" {
		return nil
	}
	return text
}
