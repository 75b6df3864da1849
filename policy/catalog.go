package policy

import (
	"bytes"
	"cmp"
	"context"
	"log/slog"
	"maps"
	"sync"

	"github.com/geminga-mq/geminga/cluster"
	"github.com/geminga-mq/geminga/internal/hlc"
	"github.com/geminga-mq/geminga/policy/internal/record"
)

// Catalog is one node's access to its region's copy of the catalog. Reads come from memory and return
// values that are the caller's own. A write returns once it is durable and visible to this node's reads.
type Catalog struct {
	region   string
	records  *record.Replica
	patterns sync.Map // of isolation policies, compiled
	watchers watchers
}

// OpenCatalog loads the catalog from the store of the named region, and follows it until Close.
func OpenCatalog(ctx context.Context, store *cluster.Store, region string, logger *slog.Logger) (*Catalog, error) {
	if logger == nil {
		logger = slog.New(slog.DiscardHandler)
	}
	c := &Catalog{region: region}
	var err error
	c.records, err = record.Open(ctx, store, region, parentKey, logger, func(keys []string) {
		c.patterns.Clear()
		c.watchers.notify(keys)
	})
	if err != nil {
		return nil, err
	}
	return c, nil
}

// Close stops following the store, and ends every watch.
func (c *Catalog) Close() {
	c.records.Close()
	c.watchers.stopAll()
}

// Refresh catches up with writes made through the region's other nodes. Call it before refusing a
// request because something was not found.
func (c *Catalog) Refresh(ctx context.Context) error { return c.records.Refresh(ctx) }

// write commits the record that decide returns, provided nothing that decide read has changed.
func (c *Catalog) write(ctx context.Context, decide func() (record.Record, error)) error {
	return c.records.Update(ctx, func() ([]record.Record, error) {
		r, err := decide()
		return []record.Record{r}, cmp.Or(err, c.checkRecordSize(r))
	})
}

// checkRecordSize limits how many field names a record may gather. A removed field keeps its name for ever, and a
// record too large for the store would block every replication batch that contains it.
func (c *Catalog) checkRecordSize(r record.Record) error {
	const maxNameBytes, stampBytes = 512 << 10, 128
	held, _ := c.records.Get(r.Key)
	size := 0
	for name := range r.Fields {
		size += len(marshal(name)) + stampBytes
	}
	return require(size <= maxNameBytes || len(r.Fields) <= len(held.Fields),
		"%s has used too many names of properties, roles or policies, removed ones included: use one of those again", subjectOf(r.Key))
}

// fields are the values of a record by name, ready to be written as JSON.
type fields map[string]any

// setFields returns r with the fields set now.
func (c *Catalog) setFields(r record.Record, values fields) record.Record {
	now := c.records.Clock.Now()
	for name, value := range values {
		r = r.With(name, value, now)
	}
	return r
}

// setChangedFields sets only the fields whose values differ, for a caller that replaces a whole object. Restamping an
// unchanged field would override a concurrent change to it in another region.
func (c *Catalog) setChangedFields(r record.Record, values fields) record.Record {
	maps.DeleteFunc(values, func(name string, value any) bool {
		held, given := r.Fields[name], record.Field{Value: marshal(value)}
		return bytes.Equal(held.Value, given.Value) || held.Value == nil && isEmptyValue(given)
	})
	return c.setFields(r, values)
}

// newRecord creates the record of a key's next generation. Fields that the caller leaves empty get a stamp just above
// a seed's: they override configured values, but lose to whatever an admin set in a region that created the same thing
// concurrently.
func (c *Catalog) newRecord(parent record.Record, key string, values fields) (record.Record, error) {
	r, err := c.records.NewRecord(parent, key)
	r = c.setFields(r, values)
	for name, f := range r.Fields {
		if _, isPolicy := definitionsByName[name]; isEmptyValue(f) && !isPolicy {
			r = r.With(name, f.Value, hlc.Stamp{Millis: seedMillis + 1})
		}
	}
	return r, err
}

func isEmptyValue(f record.Field) bool {
	value := string(f.Value)
	return value == "null" || value == `""` || value == "[]" || value == "0"
}
