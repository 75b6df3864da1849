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
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/geminga-mq/geminga/broker/adminapi"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/cli"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/decode"
	"github.com/geminga-mq/geminga/cmd/geminga/internal/nodeclient"
	"github.com/geminga-mq/geminga/internal/batch"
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

// asText writes a number as a TEXT column would store it, since a query that stores no rows must see the same.
func asText(cell any) any {
	switch cell := cell.(type) {
	case nil, string, []byte:
		return cell
	case bool:
		if cell {
			return "1"
		}
		return "0"
	}
	return fmt.Sprint(cell)
}

// rawVersion is what a replicated topic calls the absence of a schema.
const rawVersion = 1 << 51

func (s *scan) messages(ctx context.Context, add func(row ...any) error) error {
	decoders, undecoded := map[int64]*decode.Decoder{rawVersion: decode.New(decode.Schema{}, false)}, 0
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
		return add(m.id, timeOf(m.header.PublishTime), asText(decoder.Key(key)), m.origin, decode.JSON(maps.Collect(m.Properties())), value,
			partition, string(m.header.Producer), timeOf(m.EventTime), version, problem)
	})
	if undecoded > 0 {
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

const maxConcurrentOpens = 16

// page is an answer of a topic's route "entries". A partitioned topic's has only the count.
type page struct {
	adminapi.Page
	Partitions int
}

// message is valid only while it is visited.
type message struct {
	batch.Message
	header    *batch.Header
	id        string
	origin    string
	partition int
	// problem says why the payload is not to be had.
	problem error
}

// scan reads a topic's logs as far as they went when it was opened.
type scan struct {
	region Region
	topic  names.Topic
	logs   []names.Topic
	bounds []page
}

func entriesRoute(topic names.Topic, from, end int64) string {
	return fmt.Sprintf("admin/v2/%s/entries?from=%d&end=%d", topic.Path(), from, end)
}

func (r Region) openScan(ctx context.Context, topic names.Topic) (*scan, error) {
	var whole page
	if err := r.Node.Get(ctx, entriesRoute(topic, 0, 0), &whole); err != nil || whole.Partitions == 0 {
		return &scan{r, topic, []names.Topic{topic}, []page{whole}}, err
	}
	s := &scan{r, topic, make([]names.Topic, whole.Partitions), make([]page, whole.Partitions)}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(maxConcurrentOpens)
	for i := range s.logs {
		s.logs[i] = topic.WithPartition(i)
		group.Go(func() error { return r.Node.Get(ctx, entriesRoute(s.logs[i], 0, 0), &s.bounds[i]) })
	}
	return s, group.Wait()
}

// each visits the messages in order, partition by partition.
func (s *scan) each(ctx context.Context, visit func(*message) error) error {
	var total, passed, messages int64
	for _, b := range s.bounds {
		total += b.End - b.First
	}
	count := func(m *message) error { messages++; return visit(m) }
	for i, log := range s.logs {
		bounds, trimmed := s.bounds[i], false
		chunks := assembler{}
		for next := bounds.First; next < bounds.End; {
			var p page
			if err := s.region.Node.Get(ctx, entriesRoute(log, next, bounds.End), &p); err != nil {
				return err
			}
			if p.Incarnation != bounds.Incarnation || p.Next <= next {
				return fmt.Errorf("%s was deleted while it was being read; run the query again", log)
			}
			// At once, since a LIMIT may end the reading.
			if p.First > next && !trimmed {
				trimmed = true
				s.region.Progress.Notice("Some messages of %s were trimmed before they could be read.", log)
			}
			for _, e := range p.Entries {
				if err := visitEntry(ctx, log, e, &chunks, count); err != nil {
					return err
				}
			}
			passed, next = passed+min(p.Next, bounds.End)-next, p.Next
			s.region.Progress.Show("Reading %s: %d%%, %d messages", s.topic.Local, 100*passed/total, messages)
		}
		if unfinished := chunks.unfinished(); unfinished > 0 {
			s.region.Progress.Notice("Chunked messages of %s that are left out, since not all their chunks are there: %d.", log, unfinished)
		}
	}
	return nil
}

// visitEntry visits the messages of one entry, or a single one that says why it cannot be opened.
func visitEntry(ctx context.Context, log names.Topic, e adminapi.PageEntry, chunks *assembler, visit func(*message) error) error {
	m := message{origin: e.Origin}
	_, m.partition = log.Partition()
	identify := func(index int) { m.id = fmt.Sprintf("%d:%d:%d:%d", e.Ledger, e.Entry, m.partition, index) }
	header, err := batch.ReadHeader(e.Data)
	if err == nil && header.Chunks > 1 {
		e.Data, err = chunks.add(&header)
		if e.Data == nil && err == nil {
			return nil
		}
	}
	var b *batch.Batch
	if err == nil {
		b, err = batch.Open(ctx, e.Data)
	}
	if errors.Is(err, batch.ErrOpaque) {
		err = errors.New("it is encrypted")
	}
	if err != nil {
		identify(-1)
		m.Message, m.header, m.problem = header.Message, &header, err
		return visit(&m)
	}
	defer b.Close()
	for i, single := range b.Messages() {
		if single.CompactedOut || e.Surviving != nil && (i/64 >= len(e.Surviving) || e.Surviving[i/64]>>(i%64)&1 == 0) {
			continue
		}
		if !b.Batched {
			i = -1
		}
		identify(i)
		m.Message, m.header = single, &b.Header
		if err := visit(&m); err != nil {
			return err
		}
	}
	return nil
}

// The bounds on the messages whose chunks are held at one time.
const (
	maxAssembling      = 1000
	maxAssemblingBytes = 256 << 20
)

// assembler joins the chunks of one log's messages.
type assembler struct {
	open      []*assembly // oldest first
	bytes     int
	abandoned int
}

type assembly struct {
	key     string
	payload []byte
	next    int // the chunk that is due
}

// add returns a message's entry once it is given the last chunk. A chunk that was sent twice counts once.
func (a *assembler) add(h *batch.Header) (stored []byte, err error) {
	key := string(h.Producer) + "/" + string(h.ChunkOf)
	i := slices.IndexFunc(a.open, func(m *assembly) bool { return m.key == key })
	if i < 0 {
		i = len(a.open)
		a.open = append(a.open, &assembly{key: key})
	}
	m := a.open[i]
	if h.Chunk == 0 { // perhaps once more, from a producer that has started again
		a.bytes -= len(m.payload)
		m.payload = nil
		m.next = 0
	}
	if h.Chunk == m.next {
		a.bytes += len(h.Payload)
		m.payload = append(m.payload, h.Payload...)
		m.next++
	}
	switch {
	case m.next == h.Chunks:
		a.remove(i)
		return h.Unchunk(m.payload), nil
	case len(m.payload) > maxAssemblingBytes:
		a.remove(i)
		return nil, fmt.Errorf("its chunks have more than %d bytes", maxAssemblingBytes)
	}
	for ; len(a.open) > maxAssembling || a.bytes > maxAssemblingBytes; a.abandoned++ {
		a.remove(0)
	}
	return nil, nil
}

func (a *assembler) remove(i int) {
	a.bytes -= len(a.open[i].payload)
	a.open = slices.Delete(a.open, i, i+1)
}

func (a *assembler) unfinished() int { return a.abandoned + len(a.open) }
