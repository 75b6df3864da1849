// Package tables reads a region's topics, and its audit records, as rows for SQL.
//
// [Columns] defines a table, and [Region.Open] returns the [Reader] of its rows. Opening a table fixes its end, so a
// query does not see what is published while it runs. The package only reads, through the admin API, and creates no
// subscription.
package tables

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/decode"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/names"
	"github.com/geminga-mq/geminga/internal/stored"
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
	// Progress also tells of what is missing from a table.
	Progress *cli.Progress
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
	if topic.Local == eventsTopic {
		return s.events, err
	}
	return s.messages, err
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

// rawVersion is what a replicated topic calls the absence of a schema.
const rawVersion = 1 << 51

func (s *scan) messages(ctx context.Context, add func(row ...any) error) error {
	decoders, undecoded := map[int64]*decode.Decoder{rawVersion: decode.Raw()}, 0
	err := s.each(ctx, func(m *message) (err error) {
		decoder := decoders[rawVersion]
		var version, partition, value, problem any
		if len(m.header.SchemaVersion) == 8 {
			number := int64(binary.BigEndian.Uint64(m.header.SchemaVersion))
			if decoders[number] == nil {
				decoders[number], err = s.decoder(ctx, number)
				if err != nil {
					return err
				}
			}
			version, decoder = number, decoders[number]
		}
		if m.partition >= 0 {
			partition = m.partition
		}
		key := m.Key
		if m.KeyIsBase64 && key != nil {
			if key, err = base64.StdEncoding.DecodeString(string(key)); err != nil {
				key = m.Key
			}
		}
		if m.problem == nil && !m.Null {
			value, m.problem = decoder.Value(key, m.Payload)
			if m.problem != nil {
				value = decode.Bytes(m.Payload)
			}
		}
		if m.problem != nil {
			problem, undecoded = m.problem.Error(), undecoded+1
		}
		return add(m.id, timeOf(m.header.PublishTime), decoder.Key(key), m.origin, decode.JSON(maps.Collect(m.Properties())), value,
			partition, string(m.header.Producer), timeOf(m.EventTime), version, problem)
	})
	if err == nil && undecoded > 0 {
		s.region.Progress.Notice("Messages of %s that could not be decoded: %d. The column error says why.", s.topic, undecoded)
	}
	return err
}

// decoder fails only if the region does not answer. A schema that is gone or cannot be used fails each value instead.
func (s *scan) decoder(ctx context.Context, version int64) (*decode.Decoder, error) {
	topic, _ := s.topic.Partition()
	var schema decode.Schema
	err := s.region.Node.Get(ctx, fmt.Sprintf("admin/v2/schemas/%s/%s/schema/%d", topic.Namespace.Path(), names.Escape(topic.Local), version), &schema)
	if nodeclient.RefusedWith(err, http.StatusNotFound) {
		return decode.Failing(fmt.Errorf("the topic has no schema of version %d", version)), nil
	} else if err != nil {
		return nil, err
	}
	return decode.New(schema, s.region.LittleEndian), nil
}

var eventFormat = stored.Format{Name: "topic policy event", Version: 1}

// events has a row for each policy that an event changed.
func (s *scan) events(ctx context.Context, add func(row ...any) error) error {
	return s.each(ctx, func(m *message) error {
		var e struct {
			ChangedBy, Region  string
			TopicPoliciesEvent struct{ Domain, Topic string }
			Change             struct {
				Global bool
				Fields map[string]struct{ Value json.RawMessage }
				Hides  json.RawMessage
			}
		}
		if err := cmp.Or(m.problem, eventFormat.Unmarshal(m.Payload, &e)); err != nil {
			return fmt.Errorf("event %s of %s: %w", m.id, s.topic, err)
		}
		topic, scope := s.topic.Namespace.String()+"/"+e.TopicPoliciesEvent.Topic, "local"
		if domain := e.TopicPoliciesEvent.Domain; domain != "persistent" {
			topic = domain + "://" + topic
		}
		if e.Change.Global {
			scope = "global"
		}
		row := func(policy any, action string, value any) error {
			return add(m.id, timeOf(m.header.PublishTime), textOrNull(e.ChangedBy), e.Region, topic, scope, policy, action, value)
		}
		for _, policy := range slices.Sorted(maps.Keys(e.Change.Fields)) {
			value, action := string(e.Change.Fields[policy].Value), "set"
			if value == "" {
				action = "remove"
			}
			if err := row(policy, action, textOrNull(value)); err != nil {
				return err
			}
		}
		if e.Change.Hides != nil {
			return row(nil, "hide", nil)
		}
		return nil
	})
}

func (r Region) openAdminChanges(ctx context.Context) (Reader, error) {
	var changes []struct {
		Time                                                        time.Time
		ChangedBy, Region, Tenant, Namespace, Policy, Method, Value string
	}
	err := r.Node.Get(ctx, "geminga/v1/changes", &changes)
	return func(_ context.Context, add func(row ...any) error) error {
		for _, c := range changes {
			action := "set"
			if c.Method == http.MethodDelete {
				action = "remove"
			} else if c.Method == http.MethodPut && c.Policy == "" {
				action = "create"
			}
			err := add(formatTime(c.Time), textOrNull(c.ChangedBy), c.Region, textOrNull(c.Tenant), textOrNull(c.Namespace), textOrNull(c.Policy), action, textOrNull(c.Value))
			if err != nil {
				return err
			}
		}
		return nil
	}, err
}
